//! The queues of the C paths: libmlx5's two interfaces, the floor, and the driver's C interface.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Error;

use anyhow::{Result, ensure};
use mlx5_bench_loops::cases::{Case, Data, Measures};
use mlx5_bench_loops::direct::Mem;
use mlx5_bench_loops::peer::Peer;
use mlx5_bench_loops::rig::{BUFFER_BYTES, Path};
use mlx5_bench_loops::rings::Rings;
use mlx5_direct::ProtectionDomain;
use mlx5_hwdefs::{CqeFormat, Opcode, Transport};

use crate::library::Library;

/// A `struct rig *`.
pub(crate) type CRig = *mut c_void;

/// `struct plan` in c/rig.h, which describes the fields.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Plan {
    pub pd: *mut c_void,
    pub template: *mut c_void,
    pub payload: u64,
    pub sink: u64,
    pub remote: u64,
    pub dc_key: u64,
    pub payload_lkey: u32,
    pub sink_lkey: u32,
    pub rkey: u32,
    pub peer_qpn: u32,
    pub qkey: u32,
    pub qp_type: u32,
    pub qps: u32,
    pub send_depth: u32,
    pub recv_depth: u32,
    pub max_inline: u32,
    pub recv_bytes: u32,
    pub has_srq: u32,
    pub has_recv_cq: u32,
    pub is_locked: u32,
    pub opcode: u32,
    pub bytes: u32,
    pub sges: u32,
    pub batch: u32,
    pub signal_every: u32,
}

impl Plan {
    /// A plan with no memory and no sizes.
    pub(crate) fn new(pd: &ProtectionDomain, peer: &Peer, opcode: Opcode) -> Self {
        Self {
            pd: pd.as_raw(),
            template: peer.template.as_raw(),
            peer_qpn: peer.address().qpn(),
            qkey: peer.address().qkey(),
            dc_key: peer.address().dc_key(),
            // `enum ibv_qp_type`
            qp_type: match peer.transport {
                Transport::Ud => 4,
                Transport::Ethernet => 8,
                Transport::Dc => 0xff,
                _ => 2,
            },
            // `enum ibv_wr_opcode`
            opcode: match opcode {
                Opcode::SEND => 2,
                Opcode::RDMA_READ => 4,
                Opcode::ATOMIC_FA => 6,
                _ => 0,
            },
            ..Self::default()
        }
    }

    /// A plan with no memory.
    pub(crate) fn sized(pd: &ProtectionDomain, peer: &Peer, case: &Case) -> Self {
        Self {
            qps: case.qps as u32,
            send_depth: case.depth as u32,
            recv_depth: case.recv_depth() as u32,
            max_inline: case.max_inline() as u32,
            recv_bytes: BUFFER_BYTES as u32,
            bytes: case.bytes as u32,
            sges: case.sges() as u32,
            batch: case.batch as u32,
            signal_every: case.signal_every as u32,
            ..Self::new(pd, peer, case.opcode)
        }
    }
}

pub(crate) struct Queues {
    library: Library,
    free: unsafe extern "C" fn(CRig),
    rig: CRig,
    pub qps: Vec<*mut c_void>,
}

impl Queues {
    /// Makes the queues, and leaves them in the reset state.
    ///
    /// # Safety
    /// All that the plan names must outlive the result.
    pub(crate) unsafe fn new(library: Library, plan: &Plan) -> Result<Self> {
        // SAFETY: the types are those in c/rig.c, and the rest is passed on to the caller.
        unsafe {
            let rig = library.get::<unsafe extern "C" fn(&Plan) -> CRig>("rig_new")?(plan);
            ensure!(!rig.is_null(), "cannot make queues: {}", Error::last_os_error());
            let qp: unsafe extern "C" fn(CRig, u32) -> *mut c_void = library.get("rig_qp")?;
            let qps = (0..plan.qps).map(|nth| qp(rig, nth)).collect();
            Ok(Self { library, free: library.get("rig_free")?, rig, qps })
        }
    }

    pub(crate) fn rig(&self) -> CRig {
        self.rig
    }

    /// Whether the preloaded library has the queues.
    pub(crate) fn is_preloaded(&self) -> Result<bool> {
        // SAFETY: the type is that in c/rig.c, and the rig is live.
        Ok(unsafe {
            self.library.get::<unsafe extern "C" fn(CRig) -> bool>("rig_is_preloaded")?(self.rig)
        })
    }

    pub(crate) fn connect(self, peer: &mut Peer) -> Result<Self> {
        type Connect = unsafe extern "C" fn(CRig, u32, u32) -> c_int;
        for (nth, &qp) in (0..).zip(&self.qps) {
            // SAFETY: the type is that in c/rig.c, the QP is live, and `ENVIRONMENT` sizes the CQEs.
            let errno = unsafe {
                let qpn = Rings::export(self.library.export()?, qp, false)?.qpn;
                self.library.get::<Connect>("rig_connect")?(self.rig, nth, peer.accept(qpn)?.qpn())
            };
            ensure!(errno == 0, "cannot connect: {}", Error::from_raw_os_error(errno));
        }
        Ok(self)
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: this is the rig's last use.
        unsafe { (self.free)(self.rig) }
    }
}

/// Returns what makes a C path for a loop case, or `None` if the path cannot do the case.
///
/// # Safety
/// The PD, the memory and the peer must outlive the path that is made.
pub(crate) unsafe fn loop_path(
    library: Library,
    path: &str,
    pd: &ProtectionDomain,
    case: &Case,
) -> Option<impl FnOnce(&Mem, &mut Peer) -> Result<Path>> {
    // `ibv_start_poll` goes with `ibv_post_recv`, since verbs has no other way to post a receive.
    let is_wr_poll = path == "wr" && case.data == Data::Received && case.measures == Measures::Poll;
    let post = format!("{}_{}", if is_wr_poll { "post_send" } else { path }, case.post.0);
    // SAFETY: the type is that of `POST` in c/rig.h.
    let post = unsafe { library.get::<unsafe extern "C" fn(CRig, u64)>(&post) }.ok();
    let poll = format!("{path}_{}", case.poll.0);
    // SAFETY: the type is that of `POLL` in c/rig.h.
    let poll = unsafe { library.get::<unsafe extern "C" fn(CRig) -> u64>(&poll) }.ok()?;
    let is_able = (post.is_some() || case.messages == 0) && case.format == CqeFormat::Plain;
    is_able.then_some(move |mem: &Mem, peer: &mut Peer| {
        let plan = Plan {
            payload: mem.payload.iova(),
            payload_lkey: mem.payload.lkey(),
            sink: mem.sink.iova(),
            sink_lkey: mem.sink.lkey(),
            remote: mem.remote.addr(),
            rkey: mem.remote.rkey(),
            ..Plan::sized(pd, peer, case)
        };
        // SAFETY: passed on to the caller.
        let queues = unsafe { Queues::new(library, &plan) }?.connect(peer)?;
        let rig = queues.rig();
        Ok(Path {
            qps: queues.qps.clone(),
            // SAFETY: the other closure keeps the rig live, and its last round has been polled.
            post: Box::new(move |_, id| post.map_or((), |post| unsafe { post(rig, id) })),
            // SAFETY: the rig is live.
            poll: Box::new(move |_| unsafe { poll(queues.rig()) }),
        })
    })
}
