//! One QP and its CQ, which libmlx5 and our driver both believe to be theirs.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};

use mlx5_direct::{
    Access, Address, Buffer, CompletionQueue, Destination, Device, LinkLayer, Memory, QueuePair,
    Region, Route, Sge, Shared, SharedReceiveQueue,
};
use mlx5_testkit::pattern;
use mlx5_testkit::verbs;

use super::libmlx5::{Area, Handle, MAX_SGES, Rings, SHIM};
use super::ours::Subject;
use super::receives::Receives;
use super::script::{PART_BYTES, Shape, Step};
use super::sends::Outstanding;

pub(crate) struct Rig<T> {
    pub(crate) qp: QueuePair<T>,
    _adopted: Option<VerbsQp>,
    pub(crate) srq: Option<SharedReceiveQueue>,
    pub(crate) cq: CompletionQueue,
    pub(crate) shape: Shape,
    pub(crate) rings: Rings,
    pub(crate) destination: Destination,
    /// The same destination, made by verbs alone.
    pub(crate) ah: Handle,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) region: Region<Shared>,
    pub(crate) last_id: u64,
    pub(crate) cqes: usize,
    pub(crate) sends: VecDeque<Outstanding>,
    /// The WQEBBs posted, the doorbells rung, and the requests since the last that has a CQE.
    pub(crate) blocks: usize,
    pub(crate) doorbells: usize,
    pub(crate) unsignaled: usize,
    pub(crate) receives: Receives,
}

impl<T> Drop for Rig<T> {
    /// Otherwise a QP with an SRQ would wait for an event that the paused device never raises.
    fn drop(&mut self) {
        // SAFETY: the QP is alive.
        unsafe { (SHIM.reset_qp)(self.qp.as_raw()) };
    }
}

struct VerbsQp(NonNull<std::ffi::c_void>);

impl Drop for VerbsQp {
    fn drop(&mut self) {
        // SAFETY: the driver has let go of it.
        unsafe { (SHIM.destroy_qp)(self.0.as_ptr()) };
    }
}

impl<T: Subject> Rig<T> {
    /// Each has a context of its own, so that libmlx5 too starts on a register's first half.
    pub(crate) fn new(mut shape: Shape) -> Self {
        let Shape { depth, sges, inline, .. } = shape;
        let device = Device::open_default().unwrap();
        let pd = match shape.adopted {
            // SAFETY: the domain is new, and lives as long as the context.
            true => unsafe {
                device
                    .adopt_protection_domain(NonNull::new((SHIM.domain)(device.as_raw())).unwrap())
            },
            false => device.protection_domain(),
        };
        let pd = pd.unwrap();
        let cq = device.cq_builder().cqe_size(shape.cqe_size).build(2 * depth).unwrap();
        // libmlx5 has no SRQs for UC.
        let srq = (shape.has_srq && T::QP_TYPE != verbs::UC)
            .then(|| pd.srq(&cq).depth(depth).sges(sges).build().unwrap());
        let mut builder = pd.qp::<T>(&cq).send_depth(depth).blueflame(true).scatter_to_cqe(true);
        builder = match &srq {
            Some(srq) => builder.srq(srq),
            None => builder.recv_depth(depth).recv_sges(sges),
        };
        let adopted = shape.adopted.then(|| {
            let srq = srq.as_ref().map_or(ptr::null_mut(), SharedReceiveQueue::as_raw);
            let cap = [depth, depth, sges, sges, inline].map(|limit| limit as u32);
            // SAFETY: the handles are alive.
            let qp =
                unsafe { (SHIM.create_qp)(pd.as_raw(), cq.as_raw(), srq, T::QP_TYPE as u32, &cap) };
            VerbsQp(NonNull::new(qp).unwrap())
        });
        let qp = match &adopted {
            // SAFETY: it is fresh, alone in its thread domain, and dropped after the result.
            Some(qp) => unsafe { builder.adopt(qp.0) },
            None => builder.send_sges(sges).max_inline(inline).build(),
        };
        let mut qp = qp.unwrap();
        T::connect(&mut qp);

        if device.port(1).unwrap().link_layer != LinkLayer::InfiniBand {
            let gid = qp.address().gid().unwrap().octets();
            shape.route = super::libmlx5::Route { has_grh: true, gid, gid_index: 3, ..shape.route };
        }
        let mut rings = Rings::default();
        // SAFETY: the handles are alive.
        let (exported, ah) = unsafe {
            ((SHIM.export)(qp.as_raw(), &mut rings), (SHIM.create_ah)(pd.as_raw(), &shape.route))
        };
        assert!(exported == 0 && !ah.is_null());
        // So that a byte which only one of them writes will show.
        rings.sq.write(0, &pattern(1, rings.sq.len));
        if srq.is_none() {
            rings.rq.write(0, &pattern(2, rings.rq.len));
        }
        let (route, peer) = shape.destination();
        Self {
            destination: pd.destination(route, &peer).unwrap(),
            buffers: pd.buffers(2 * depth * MAX_SGES, PART_BYTES).unwrap(),
            region: pd.shared(Memory::zeroed(4096).unwrap(), Access::empty()).unwrap(),
            receives: Receives::new(&rings),
            sends: VecDeque::new(),
            last_id: 0,
            cqes: 0,
            blocks: 0,
            doorbells: 0,
            unsignaled: 0,
            _adopted: adopted,
            qp,
            srq,
            cq,
            shape,
            rings,
            ah,
        }
    }

    pub(crate) fn step(&mut self, step: &Step) {
        match step {
            Step::Send { batch, chained, through_wr } => self.send(batch, *chained, *through_wr),
            Step::Complete(report) => self.complete(*report),
            Step::Receive { lens, raw } => self.receive(lens, *raw),
            Step::Arrive(report) => self.arrive(*report),
        }
    }

    pub(crate) fn is_datagram(&self) -> bool {
        T::QP_TYPE == verbs::UD
    }

    pub(crate) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id.wrapping_mul(0x0101_0101_0101_0101)
    }

    /// A list of buffers whose contents have these lengths.
    pub(crate) fn take_buffers(&mut self, lens: &[usize]) -> Buffer {
        let buffers = lens.iter().map(|&len| {
            let mut buffer = self.buffers.pop().unwrap();
            buffer.clear();
            buffer.set_len(len).unwrap();
            buffer
        });
        let link = |mut list: Buffer, buffer| {
            list.link(buffer);
            list
        };
        buffers.reduce(link).unwrap()
    }

    /// Ranges of the region with these lengths, in reverse order and with gaps between them.
    pub(crate) fn ranges(&self, lens: &[usize]) -> Vec<Sge> {
        let addr = |part| self.region.iova() + ((MAX_SGES - part) * (PART_BYTES + 8)) as u64;
        let range = |(part, &len)| Sge::new(addr(part), len as u32, self.region.lkey());
        lens.iter().enumerate().map(range).collect()
    }
}

impl Shape {
    pub(crate) fn destination(&self) -> (Route, Address) {
        let (path, (qpn, qkey)) = (self.route, self.peer);
        let route = Route::new()
            .service_level(path.sl)
            .traffic_class(path.traffic_class)
            .hop_limit(path.hop_limit)
            .flow_label(path.flow_label);
        let peer =
            Address::new(qpn, 0).with_qkey(qkey).with_lid(path.lid).with_gid(path.gid.into());
        (if path.has_grh { route.gid_index(path.gid_index) } else { route }, peer)
    }
}

/// Runs `act`, returns what the areas then hold, and puts back what they held before.
pub(crate) fn run_and_undo(areas: &[Area], act: impl FnOnce()) -> Vec<Vec<u8>> {
    let before = contents(areas);
    act();
    let after = contents(areas);
    areas.iter().zip(before).for_each(|(area, bytes)| area.write(0, &bytes));
    after
}

pub(crate) fn contents(areas: &[Area]) -> Vec<Vec<u8>> {
    areas.iter().map(|area| area.read()).collect()
}

/// Names the first segment that differs.
#[track_caller]
pub(crate) fn assert_same(what: &str, ours: &[u8], theirs: &[u8]) {
    if ours != theirs {
        let mut segments = ours.chunks(16).zip(theirs.chunks(16)).enumerate();
        let (ds, (ours, theirs)) = segments.find(|(_, (ours, theirs))| ours != theirs).unwrap();
        panic!("{what} differs at byte {}:\n   ours {ours:02x?}\nlibmlx5 {theirs:02x?}", ds * 16);
    }
}
