//! The program that the assembly tests trace: the benchmark's loop cases, on `plain-verbs.c`.
//!
//! It calls [`mark`] before and after each post and each poll, and describes each on standard error.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use mlx5_bench_loops::cases::{self, Case, Data, Measures};
use mlx5_bench_loops::direct::Mem;
use mlx5_bench_loops::driver;
use mlx5_bench_loops::meter::{Meter, Rig};
use mlx5_bench_loops::peer::Peer;
use mlx5_bench_loops::rig::{LoopRig, Path};
use mlx5_bench_loops::rings::Rings;
use mlx5_direct::{Backend, Device, ProtectionDomain, QueuePair, Rc, ThreadRegister};
use mlx5_hwdefs::{CQE_BYTES, Transport, WQEBB_BYTES};

/// Shorter than the benchmark's, since each instruction takes a kilobyte of trace.
const ROUND: usize = 16;

#[inline(never)]
fn mark() {
    black_box(line!());
}

fn marked(step: &mut dyn FnMut()) -> Duration {
    mark();
    step();
    mark();
    Duration::ZERO
}

#[inline(never)]
fn post_pinned(qp: &mut QueuePair<Rc, ThreadRegister>, case: &Case, mem: &Mem, id: u64) {
    for (i, payload) in (0..ROUND).zip(mem.payload.chunks_exact(case.bytes)) {
        let write = qp.write(mem.remote.at((case.bytes * i) as u64));
        write.signaled(id + i as u64).inline(payload).expect("the queue has room");
        if (i + 1) % case.batch == 0 {
            qp.ring();
        }
    }
}

/// A case of inline writes, on a QP that stays on its thread.
fn pinned(pd: &ProtectionDomain, &case: &Case, peer: &mut Peer) -> Result<Path> {
    let mut cq = pd.device().completion_queue(case.depth)?;
    let mut qp = driver::sized(pd.rc(&cq), &case).build()?.pin_to_thread();
    qp.connect(&peer.accept(qp.qpn())?)?;
    Ok(Path {
        qps: vec![qp.as_raw()],
        post: Box::new(move |mem, id| post_pinned(&mut qp, &case, mem, id)),
        poll: Box::new(move |mem| case.poll.1(&mut cq, &mut mem.pool)),
    })
}

fn describe(rings: &Rings) {
    let (dbrec, cq_bytes) = (rings.dbrec.addr(), rings.cq_entries as usize * CQE_BYTES);
    for (name, start, len) in [
        ("wqes", rings.sq.addr(), rings.sq_blocks as usize * WQEBB_BYTES),
        ("wqes", rings.rq.addr(), (rings.rq_entries * rings.rq_stride) as usize),
        ("recv-record", dbrec, 4),
        ("send-record", dbrec + 4, 4),
        ("doorbell-page", rings.bf.addr() & !0xfff, 0x1000),
        ("cqes", rings.cq.addr(), cq_bytes),
        ("cq-record", rings.cq_dbrec.addr(), 4),
    ] {
        eprintln!("memory {name} {start} {len}");
    }
}

fn run(case: Case, path: fn(&ProtectionDomain, &Case, &mut Peer) -> Result<Path>) -> Result<()> {
    let pd = Device::options().backend(Backend::Direct).open()?.protection_domain()?;
    let traced = Case { measures: Measures::Both, qps: case.qps.min(2), ..case };
    // SAFETY: the driver keeps the library loaded, whose function is an `Export`. The path's QPs
    // are the only ones of a new context.
    let mut rig = unsafe {
        let export = *libloading::Library::new("libmlx5.so.1")?.get(b"export_rings")?;
        LoopRig::new(&pd, &traced, export, true, |_, peer| path(&pd, &traced, peer))?
    };
    eprintln!("case {}", case.name);
    rig.nic.sqs.iter().for_each(|(rings, _)| describe(rings));

    let Case { messages, batch, .. } = case;
    let doorbells = if case.data == Data::Received { 0 } else { messages / batch };
    let is_lone = batch == 1 && case.qps == 1 && case.transport() != Transport::Ethernet;
    let copies = if is_lone { doorbells } else { 0 };
    let heat = |other_half| if case.measures == other_half { "warm" } else { "hot" };
    for (post, poll) in [("cold", "cold"), (heat(Measures::Poll), heat(Measures::Post))] {
        eprintln!(
            "run post {post} {messages} {doorbells} {copies}\nrun poll {poll} {messages} 0 0"
        );
        let mut meter = Meter { instrument: Some(marked), is_checking: true, ..Meter::default() };
        rig.round(&mut meter).context(case.name)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let cases = cases::all::<ROUND>();
    let copy = |name, of| Case { name, ..*cases.iter().find(|case| case.name == of).expect(of) };
    cases.iter().filter(|case| case.qps < 1000).try_for_each(|&case| run(case, driver::path))?;
    // Its WQEs take three WQEBBs, so one straddles the end of so small a ring.
    run(Case { depth: ROUND, ..copy("wrapping", "inline128") }, driver::path)?;
    run(copy("pinned", "post_ring"), pinned)?;
    run(copy("pinned_long", "inline128"), pinned)?;
    run(copy("pinned_batch", "post_batch16"), pinned)
}
