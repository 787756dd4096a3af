//! A QP of ours, and its mirror: a QP of the same kind on which libmlx5 posts the same requests.
//!
//! libmlx5 posts these offloads only on a QP that was made for them, so the two cannot share one.
//! Each WQE is compared whole, but for the QP's number. Our ring is short, and wraps.

use std::ops::Range;
use std::ptr;

use mlx5_direct::{
    CompletionQueue, Device, ProtectionDomain, QpBuilder, QueuePair, Sge, Transport,
};
use mlx5_hwdefs::{
    Be16, Be32, Cqe, CqeFormat, CqeOpcode, CtrlSeg, DS_BYTES, OpOwn, Opcode, WQEBB_BYTES,
};
use mlx5_testkit::verbs::{flag, op};

use super::libmlx5::{Area, Handle, Rings, SHIM};
use super::rig::assert_same;

/// The most requests for one pair of QPs, which keeps libmlx5's ring from filling.
pub(crate) const MOST_REQUESTS: usize = 60;
/// What both rings hold before a request, so that a byte which is not written shows.
const STALE: u8 = 0xa5;

const FENCE: u32 = flag::FENCE as u32;
const SIGNALED: u32 = flag::SIGNALED as u32;
pub(crate) const INLINE: u32 = flag::INLINE as u32;
pub(crate) const CHECKSUMS: u32 = flag::IP_CSUM as u32;

/// The layout of `struct request` in `mirror.c`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) remote_addr: u64,
    pub(crate) operands: [u64; 2],
    pub(crate) dc_key: u64,
    pub(crate) ah: Handle,
    pub(crate) list: *const Sge,
    pub(crate) skips: *const u32,
    pub(crate) header: *const u8,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    pub(crate) immediate: u32,
    pub(crate) rkey: u32,
    pub(crate) dctn: u32,
    pub(crate) count: u32,
    pub(crate) header_len: u32,
    pub(crate) mss: u32,
    pub(crate) key: u32,
    pub(crate) new_key: u32,
    pub(crate) access: u32,
    pub(crate) repeats: u32,
}

impl Request {
    /// `opcode` is a value of `enum ibv_wr_opcode`, and `list` must outlive the result's use.
    pub(crate) fn new(opcode: u64, list: &[Sge]) -> Self {
        Self {
            opcode: opcode as u32,
            list: list.as_ptr(),
            count: list.len() as u32,
            ..Self::default()
        }
    }
}

/// The options that every kind of request has.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    fence: bool,
    signaled: bool,
}

impl Options {
    pub(crate) fn on<K>(self, request: mlx5_direct::Request<'_, K>) -> mlx5_direct::Request<'_, K> {
        let request = if self.fence { request.fence() } else { request };
        if self.signaled { request.signaled(0) } else { request }
    }
}

pub(crate) struct Mirror<T> {
    pub(crate) qp: QueuePair<T>,
    pub(crate) pd: ProtectionDomain,
    cq: CompletionQueue,
    rings: Rings,
    /// The layout of `struct mirror`.
    theirs: [Handle; 2],
    their_rings: Rings,
    blocks: usize,
    cqes: usize,
    owes_cqe: bool,
}

impl<T: Transport> Mirror<T> {
    /// `qp_type` is a value of `enum ibv_qp_type`.
    pub(crate) fn new(qp_type: u64, tune: impl FnOnce(QpBuilder<T>) -> QpBuilder<T>) -> Self {
        let device = Device::open_default().unwrap();
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(8).unwrap());
        let qp = tune(pd.qp(&cq).send_depth(5).recv_depth(0).send_sges(3).max_inline(200))
            .build()
            .unwrap();
        let (mut theirs, mut rings, mut their_rings) =
            ([ptr::null_mut(); 2], Rings::default(), Rings::default());
        // SAFETY: the handles are alive.
        unsafe {
            assert_eq!((SHIM.mirror_open)(&mut theirs, pd.as_raw(), qp_type as u32), 0);
            assert_eq!((SHIM.export)(qp.as_raw(), &mut rings), 0);
            assert_eq!((SHIM.export)(theirs[0], &mut their_rings), 0);
        }
        Self { qp, pd, cq, rings, theirs, their_rings, blocks: 0, cqes: 0, owes_cqe: false }
    }

    /// Has `ours` post a request and describe it, has libmlx5 post the same, and compares the two.
    /// libmlx5 must leave the bytes that we have `cleared`, and the `padding` for a WQE's length.
    pub(crate) fn compare(
        &mut self,
        (fence, signaled): (bool, bool),
        cleared: impl IntoIterator<Item = Range<usize>>,
        padding: impl FnOnce(usize) -> Range<usize>,
        ours: impl FnOnce(&mut QueuePair<T>, Options) -> Request,
    ) {
        // Every other request is signalled, so the driver never has to signal one by itself.
        let signaled = signaled || self.owes_cqe;
        self.owes_cqe = !signaled;
        let start = self.blocks * WQEBB_BYTES;
        self.rings.sq.write(0, &vec![STALE; self.rings.sq.len]);
        self.their_rings.sq.write(start, &[STALE; 16 * WQEBB_BYTES]);

        let mut request = ours(&mut self.qp, Options { fence, signaled });
        self.qp.ring();
        request.flags |= if fence { FENCE } else { 0 } | if signaled { SIGNALED } else { 0 };
        // SAFETY: the caller keeps what the request points to alive.
        assert_eq!(unsafe { (SHIM.mirror_post)(&mut self.theirs, &request) }, 0);

        let (ours, mut theirs) = (wqe_at(self.rings.sq, start), wqe_at(self.their_rings.sq, start));
        let ctrl = CtrlSeg::from_bytes(*theirs.first_chunk().unwrap());
        let qpn = &self.qp.qpn().to_be_bytes()[1..];
        theirs[4..7].copy_from_slice(qpn);
        if u64::from(request.opcode) == op::BIND_MW {
            theirs[68..71].copy_from_slice(qpn);
        }
        // Difference 1: bytes that mean nothing.
        let has_word = ctrl.opcode().has_immediate()
            || matches!(ctrl.opcode(), Opcode::SEND_INVAL | Opcode::UMR);
        let immediate = (!has_word).then_some(12..16);
        let padding = padding(theirs.len());
        for byte in cleared.into_iter().chain(immediate).flatten().chain(padding.clone()) {
            assert_eq!(theirs[byte], STALE, "libmlx5 wrote byte {byte} of {ctrl}");
            theirs[byte] = if padding.contains(&byte) { ours[byte] } else { 0 };
        }
        assert_same(&ctrl.to_string(), &ours, &theirs);
        assert_same(
            "the doorbell record",
            &self.rings.qp_record.read(),
            &self.their_rings.qp_record.read(),
        );
        self.blocks += theirs.len().div_ceil(WQEBB_BYTES);
        if signaled {
            self.complete(ctrl);
        }
    }

    fn complete(&mut self, ctrl: CtrlSeg) {
        let (at, ring) = (self.cqes * self.rings.cq_stride, self.rings.cq);
        let cqe = Cqe {
            sop_drop_qpn: Be32::new(u32::from(ctrl.opcode().0) << 24 | self.qp.qpn()),
            wqe_counter: Be16::new(ctrl.index()),
            op_own: OpOwn::new(CqeOpcode::REQ, CqeFormat::Plain, false, at / ring.len % 2 == 1),
            ..Cqe::default()
        };
        ring.write(at % ring.len, &cqe.to_bytes());
        self.cqes += 1;
        self.cq.poll(|completion| assert!(completion.result().is_ok()));
        assert_eq!(self.qp.send_outstanding(), 0);
    }
}

/// The WQE that starts `start` bytes into a ring's history.
fn wqe_at(ring: Area, start: usize) -> Vec<u8> {
    let start = start % ring.len;
    let bytes = |len| (start..start + len).map(|at| ring.byte(at % ring.len)).collect::<Vec<_>>();
    bytes(CtrlSeg::from_bytes(bytes(DS_BYTES).try_into().unwrap()).ds() * DS_BYTES)
}
