//! Calls the engine of c/engine.h: on either interface of libmlx5, or on our C interface.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use mlx5_direct::{Address, ProtectionDomain, QueuePair, Rc};
use mlx5_hwdefs::{Opcode, Transport};

use super::super::baselines::{Plan, Queues, qp_type, wr_opcode};
use super::super::library::Library;
use super::super::site::model;
use super::cases::{Case, Traffic};
use super::store::{Arena, Store};
use super::{BUFFER_BYTES, DEPTH, Engine, Header, MAX_INLINE, ROUND, Result};

type Method<T> = unsafe extern "C" fn(*mut c_void, T) -> c_int;

/// `struct methods` in c/engine.h.
#[derive(Clone, Copy)]
#[repr(C)]
struct Methods {
    start: unsafe extern "C" fn(*mut c_void),
    sum: unsafe extern "C" fn(*mut c_void) -> u64,
    send: Method<Header>,
    flush: unsafe extern "C" fn(*mut c_void) -> c_int,
    reap: Method<usize>,
    receive: Method<usize>,
    poll: Method<usize>,
    refill: Method<usize>,
    serve: Method<usize>,
}

pub(super) struct C {
    queues: Queues,
    methods: Methods,
    _arena: Arena,
    _model: QueuePair<Rc>,
}

impl C {
    /// Gives `None` if the path has no engine.
    pub(super) fn new(
        library: Library,
        path: &str,
        pd: &ProtectionDomain,
        case: &Case,
        (peer_pd, peer): (&ProtectionDomain, Address),
    ) -> Result<Option<Self>> {
        // SAFETY: the symbol is a `struct methods`, and the library stays loaded.
        let Some(&methods) = (unsafe { library.find::<&Methods>(&format!("{path}_engine")) })
        else {
            return Ok(None);
        };
        let (arena, model) = (Arena::new(pd)?, model(peer_pd)?);
        let plan = Plan {
            pd: pd.as_raw(),
            model: model.as_raw(),
            payload: arena.base.addr() as u64,
            payload_lkey: arena.lkey,
            sink: arena.base.addr() as u64,
            sink_lkey: arena.lkey,
            peer_qpn: peer.qpn(),
            qkey: peer.qkey(),
            qp_type: qp_type(case.transport),
            qps: 1,
            send_depth: DEPTH as u32,
            recv_depth: DEPTH as u32,
            max_inline: MAX_INLINE as u32,
            recv_bytes: BUFFER_BYTES as u32,
            has_srq: u32::from(case.transport == Transport::Rc),
            has_recv_cq: u32::from(case.traffic != Traffic::Mixed),
            opcode: wr_opcode(Opcode::SEND),
            sges: 1,
            batch: ROUND as u32,
            signal_every: case.signal_every as u32,
            ..Plan::default()
        };
        // SAFETY: the engine keeps the arena and the model, and the arena the PD.
        let queues = unsafe { Queues::new(library, &plan) }?;
        // SAFETY: the rig is live, and of the path's library.
        unsafe { (methods.start)(queues.rig) };
        Ok(Some(Self { queues, methods, _arena: arena, _model: model }))
    }

    #[inline(always)]
    fn call<T>(&mut self, method: Method<T>, argument: T) -> Result<()> {
        // SAFETY: the rig is live. No case has a batch above `BATCH`, or a poll above `ROUND`.
        outcome(unsafe { method(self.queues.rig, argument) })
    }
}

#[inline(always)]
fn outcome(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(format!("the C engine failed with {code}").into()) }
}

impl Engine for C {
    #[inline(always)]
    fn send(&mut self, header: Header) -> Result<()> {
        self.call(self.methods.send, header)
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<()> {
        // SAFETY: the rig is live.
        outcome(unsafe { (self.methods.flush)(self.queues.rig) })
    }

    #[inline(always)]
    fn reap(&mut self, max: usize) -> Result<()> {
        self.call(self.methods.reap, max)
    }

    #[inline(always)]
    fn receive(&mut self, max: usize) -> Result<()> {
        self.call(self.methods.receive, max)
    }

    #[inline(always)]
    fn poll(&mut self, max: usize) -> Result<()> {
        self.call(self.methods.poll, max)
    }

    #[inline(always)]
    fn refill(&mut self, count: usize) -> Result<()> {
        self.call(self.methods.refill, count)
    }

    #[inline(always)]
    fn serve(&mut self, max: usize) -> Result<()> {
        self.call(self.methods.serve, max)
    }

    fn sum(&self) -> u64 {
        // SAFETY: the rig is live.
        unsafe { (self.methods.sum)(self.queues.rig) }
    }

    fn qp(&mut self) -> *mut c_void {
        self.queues.qps[0]
    }

    fn connect(&mut self, peer: &Address) -> Result<()> {
        self.queues.connect(0, peer.qpn())
    }
}
