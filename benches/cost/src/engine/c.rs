//! Calls the engine of c/engine.h: on either interface of libmlx5, or on the driver's C interface.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use mlx5_bench_loops::peer::Peer;
use mlx5_direct::ProtectionDomain;
use mlx5_hwdefs::{Opcode, Transport};

use super::cases::{Case, Traffic};
use super::storage::{Arena, Storage};
use super::{BUFFER_BYTES, DEPTH, Engine, Header, MAX_INLINE, ROUND, Result, Step};
use crate::c_queues::{CRig, Plan, Queues};
use crate::library::Library;
use crate::preload::Variant;

/// `struct methods` in c/engine.h.
#[derive(Clone, Copy)]
#[repr(C)]
struct Methods {
    start: unsafe extern "C" fn(CRig),
    sum: unsafe extern "C" fn(CRig) -> u64,
    send: unsafe extern "C" fn(CRig, Header) -> c_int,
    flush: unsafe extern "C" fn(CRig) -> c_int,
    /// The steps after [`Step::Send`], in their order.
    steps: [unsafe extern "C" fn(CRig, usize) -> c_int; 5],
}

pub(super) struct C {
    queues: Queues,
    methods: Methods,
    _arena: Arena,
}

impl C {
    /// Returns `None` if the path has no engine.
    pub(super) fn new(
        library: Library,
        path: &str,
        pd: &ProtectionDomain,
        case: &Case,
        peer: &mut Peer,
    ) -> anyhow::Result<Option<Self>> {
        let Variant { code, is_preloaded, is_locked } = Variant::of(path);
        // SAFETY: the symbol is a `struct methods`, and the library stays loaded.
        let methods = unsafe { library.get::<&Methods>(&format!("{code}_engine")) };
        let (Ok(&methods), arena) = (methods, Arena::new(pd)?) else { return Ok(None) };
        let plan = Plan {
            payload: arena.base.addr() as u64,
            payload_lkey: arena.lkey,
            sink: arena.base.addr() as u64,
            sink_lkey: arena.lkey,
            qps: 1,
            send_depth: DEPTH as u32,
            recv_depth: DEPTH as u32,
            max_inline: MAX_INLINE as u32,
            recv_bytes: BUFFER_BYTES as u32,
            has_srq: u32::from(case.transport == Transport::Rc),
            has_recv_cq: u32::from(case.traffic != Traffic::Mixed),
            is_locked: is_locked.into(),
            sges: 1,
            batch: ROUND as u32,
            signal_every: case.signal_every as u32,
            ..Plan::new(pd, peer, Opcode::SEND)
        };
        // SAFETY: the engine keeps the arena, the arena keeps the PD, and the rig keeps the peer.
        let queues = unsafe { Queues::new(library, &plan) }?.connect(peer)?;
        let is_right = code == "c" || queues.is_preloaded()? == is_preloaded;
        anyhow::ensure!(
            is_right,
            "the wrong library has the queues: run with MLX5_DIRECT_REPORT=1"
        );
        // SAFETY: the rig is live, and of the path's library.
        unsafe { (methods.start)(queues.rig()) };
        Ok(Some(Self { queues, methods, _arena: arena }))
    }
}

#[inline(always)]
fn outcome(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(format!("the C engine failed with {code}").into()) }
}

impl Engine for C {
    fn run(&mut self, step: Step, messages: &[Header], batch: usize) -> Result<()> {
        let (Methods { send, flush, steps, .. }, rig) = (&self.methods, self.queues.rig());
        let mut batches = messages.chunks(batch);
        // SAFETY: the rig is live. No case has a batch above `BATCH`, or a poll above `ROUND`.
        unsafe {
            match step {
                Step::Send => batches.try_for_each(|headers| {
                    headers.iter().try_for_each(|&header| outcome(send(rig, header)))?;
                    outcome(flush(rig))
                }),
                _ => batches.try_for_each(|_| outcome(steps[step as usize - 1](rig, batch))),
            }
        }
    }

    fn sum(&self) -> u64 {
        // SAFETY: the rig is live.
        unsafe { (self.methods.sum)(self.queues.rig()) }
    }

    fn qp(&mut self) -> *mut c_void {
        self.queues.qps[0]
    }
}
