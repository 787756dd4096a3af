//! The C paths: libmlx5's two interfaces, the floor, and our own C interface.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;

use mlx5_direct::ProtectionDomain;
use mlx5_hwdefs::{Opcode, Transport};

use super::Result;
use super::cases::{Case, Data, Measures, Post};
use super::library::Library;
use super::path::Path;
use super::rings::Rings;
use super::site::{BUFFER_BYTES, Kit, Peer};

type Rig = *mut c_void;
type PostRound = unsafe extern "C" fn(Rig, u64);
type PollRound = unsafe extern "C" fn(Rig) -> u64;

pub(super) fn library() -> Result<Library> {
    let sources = ["rig.c", "rings.c", "post_send.c", "wr.c", "floor.c"];
    Library::build(&sources, &["-libverbs", "-lmlx5"], "libibverbs-dev")
}

/// The path `c`. Cargo builds our shared library beside the benchmark, as a development dependency.
pub(super) fn interface() -> Result<Library> {
    let shared = std::env::current_exe()?.with_file_name("libmlx5direct.so");
    // No file there has its soname, so it must be loaded before what needs it.
    Library::load(&shared)?;
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/capi/include");
    let libraries = [include, &shared.to_string_lossy(), "-lmlx5"];
    Library::build(&["interface.c", "rings.c"], &libraries, "libibverbs-dev")
}

/// # Safety
/// As for [`Rings::export`].
pub(super) unsafe fn rings(library: Library, qp: *mut c_void) -> Result<Rings> {
    // SAFETY: the type is that in c/rings.c, and the rest is passed on to the caller.
    unsafe { Rings::export(library.get("export_rings"), qp) }
}

/// `struct plan` in c/rig.h.
#[derive(Default)]
#[repr(C)]
pub(super) struct Plan {
    pub(super) pd: *mut c_void,
    pub(super) model: *mut c_void,
    pub(super) payload: u64,
    pub(super) sink: u64,
    pub(super) remote: u64,
    pub(super) dc_key: u64,
    pub(super) payload_lkey: u32,
    pub(super) sink_lkey: u32,
    pub(super) rkey: u32,
    pub(super) peer_qpn: u32,
    pub(super) qkey: u32,
    pub(super) qp_type: u32,
    pub(super) qps: u32,
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) max_inline: u32,
    pub(super) recv_bytes: u32,
    pub(super) has_srq: u32,
    pub(super) has_recv_cq: u32,
    pub(super) opcode: u32,
    pub(super) bytes: u32,
    pub(super) sges: u32,
    pub(super) batch: u32,
    pub(super) signal_every: u32,
}

/// `enum ibv_qp_type`
pub(super) fn qp_type(transport: Transport) -> u32 {
    match transport {
        Transport::Ud => 4,
        Transport::Ethernet => 8,
        Transport::Dc => 0xff,
        _ => 2,
    }
}

/// `enum ibv_wr_opcode`
pub(super) fn wr_opcode(opcode: Opcode) -> u32 {
    match opcode {
        Opcode::SEND => 2,
        Opcode::RDMA_READ => 4,
        Opcode::ATOMIC_FA => 6,
        _ => 0,
    }
}

impl Plan {
    fn new(pd: &ProtectionDomain, case: &Case, kit: &Kit, peer: &Peer) -> Self {
        Self {
            pd: pd.as_raw(),
            model: peer.model.as_raw(),
            payload: kit.payload.iova(),
            sink: kit.sink.iova(),
            remote: kit.remote.addr(),
            dc_key: peer.address().dc_key(),
            payload_lkey: kit.payload.lkey(),
            sink_lkey: kit.sink.lkey(),
            rkey: kit.remote.rkey(),
            peer_qpn: peer.address().qpn(),
            qkey: peer.address().qkey(),
            qp_type: qp_type(case.transport()),
            qps: case.qps as u32,
            send_depth: case.depth as u32,
            recv_depth: case.recv_depth() as u32,
            max_inline: if case.data == Data::Inline { case.bytes as u32 } else { 0 },
            recv_bytes: BUFFER_BYTES as u32,
            has_srq: 0,
            has_recv_cq: 0,
            opcode: wr_opcode(case.opcode),
            bytes: case.bytes as u32,
            sges: case.sges() as u32,
            batch: case.batch as u32,
            signal_every: case.signal_every as u32,
        }
    }
}

/// A C path's functions for a case.
#[derive(Clone, Copy)]
pub(super) struct Functions(Option<PostRound>, PollRound);

impl Functions {
    /// Gives `None` if the path cannot do the case.
    pub(super) fn find(library: Library, path: &str, case: &Case) -> Option<Self> {
        // `ibv_start_poll` goes with `ibv_post_recv`, since there is no other.
        let borrows =
            path == "wr" && case.data == Data::Received && case.measures == Measures::Poll;
        let poster = if borrows { "post_send" } else { path };
        // SAFETY: the types are those of `POST` and `POLL` in c/rig.h.
        unsafe {
            let post = match case.post {
                (_, Post::Nothing) => None,
                (name, _) => Some(library.find(&format!("{poster}_{name}"))?),
            };
            let poll = library.find(&format!("{path}_{}", case.poll.0))?;
            (!case.compressed).then_some(Self(post, poll))
        }
    }
}

/// A C path's `struct rig`.
pub(super) struct Queues {
    library: Library,
    pub(super) rig: Rig,
    pub(super) qps: Vec<*mut c_void>,
}

impl Queues {
    /// Makes the queues, and leaves them in the reset state.
    ///
    /// # Safety
    /// All that the plan names must outlive the result.
    pub(super) unsafe fn new(library: Library, plan: &Plan) -> Result<Self> {
        type New = unsafe extern "C" fn(&Plan) -> Rig;
        type Qp = unsafe extern "C" fn(Rig, u32) -> *mut c_void;
        // SAFETY: the types are those in c/rig.c, and the rest is passed on to the caller.
        unsafe {
            let rig = library.get::<New>("rig_new")(plan);
            if rig.is_null() {
                return Err(format!("cannot make queues: {}", io::Error::last_os_error()).into());
            }
            let qp = library.get::<Qp>("rig_qp");
            Ok(Self { library, rig, qps: (0..plan.qps).map(|nth| qp(rig, nth)).collect() })
        }
    }

    pub(super) fn connect(&mut self, nth: usize, peer_qpn: u32) -> Result<()> {
        type Connect = unsafe extern "C" fn(Rig, u32, u32) -> c_int;
        assert!(nth < self.qps.len());
        // SAFETY: the type is that in c/rig.c, and the rig has such a QP.
        match unsafe { self.library.get::<Connect>("rig_connect")(self.rig, nth as u32, peer_qpn) }
        {
            0 => Ok(()),
            errno => Err(format!("cannot connect: {}", io::Error::from_raw_os_error(errno)).into()),
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: the type is that in c/rig.c, and this is the rig's last use.
        unsafe { self.library.get::<unsafe extern "C" fn(Rig)>("rig_free")(self.rig) }
    }
}

/// It must be dropped before the protection domain and the kit that it was made with.
pub(super) struct Baseline {
    functions: Functions,
    pub(super) queues: Queues,
}

impl Baseline {
    pub(super) fn new(
        (library, functions): (Library, Functions),
        pd: &ProtectionDomain,
        case: &Case,
        kit: &Kit,
        peer: &Peer,
    ) -> Result<Self> {
        // SAFETY: the callers keep the PD, the kit and the peer for longer.
        let queues = unsafe { Queues::new(library, &Plan::new(pd, case, kit, peer)) }?;
        Ok(Self { functions, queues })
    }
}

impl Path for Baseline {
    fn post(&mut self, _: &mut Kit, first_id: u64) {
        if let Some(post) = self.functions.0 {
            // SAFETY: the rig is live, and its last round has been polled.
            unsafe { post(self.queues.rig, first_id) }
        }
    }

    fn poll(&mut self, _: &mut Kit) -> u64 {
        // SAFETY: the rig is live.
        unsafe { (self.functions.1)(self.queues.rig) }
    }

    fn qps(&self) -> &[*mut c_void] {
        &self.queues.qps
    }
}
