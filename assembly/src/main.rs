//! The program that the assembly tests trace: the benchmark's own cases, on `plain-verbs.c`.
//!
//! It calls [`mark`] before and after each post and each poll, and describes each on standard error.

#![allow(dead_code, unsafe_code)]

#[path = "../../benches/cost/cases.rs"]
mod cases;
#[path = "../../benches/cost/check.rs"]
mod check;
#[path = "../../benches/cost/driver.rs"]
mod driver;
#[path = "../../benches/cost/nic.rs"]
mod nic;
#[path = "../../benches/cost/ours.rs"]
mod ours;
#[path = "../../benches/cost/path.rs"]
mod path;
mod pinned;
#[path = "../../benches/cost/rings.rs"]
mod rings;
#[path = "../../benches/cost/site.rs"]
mod site;

use std::ffi::c_void;
use std::hint::black_box;
use std::time::Duration;

use cases::{CASES, Case, Data, Measures};
use check::Check;
use driver::Driver;
use mlx5_direct::{Backend, Device, ProtectionDomain};
use mlx5_hwdefs::{CQE_BYTES, Transport, WQEBB_BYTES};
use nic::Nic;
use path::Path;
use pinned::Pinned;
use rings::{Export, Rings};
use site::{Kit, Peer};

/// Shorter than the benchmark's, since each instruction takes a kilobyte of trace.
const ROUND: usize = 16;
const BATCH: usize = 16;
const PATIENCE: Duration = Duration::ZERO;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[inline(never)]
fn mark() {
    black_box(line!());
}

fn marked<T>(work: impl FnOnce() -> T) -> T {
    mark();
    let result = work();
    mark();
    result
}

fn export(qp: *mut c_void) -> Result<Rings> {
    // SAFETY: the driver has loaded the library, whose function has this type. The QP is live.
    unsafe {
        let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW);
        let export: Option<Export> =
            std::mem::transmute(libc::dlsym(library, c"export_rings".as_ptr()));
        Rings::export(export.ok_or("the probe runs only on plain-verbs.c")?, qp)
    }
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

fn run<P: Path>(
    case: &Case,
    make: fn(&ProtectionDomain, &Case, &mut Peer) -> Result<P>,
) -> Result<()> {
    let pd = Device::options().backend(Backend::Direct).open()?.protection_domain()?;
    let mut peer = Peer::new(case)?;
    let mut kit = Kit::new(&pd, case, &peer)?;
    let mut driver = make(&pd, case, &mut peer)?;
    let rings = driver.qps().iter().map(|&qp| export(qp)).collect::<Result<Vec<_>>>()?;
    eprintln!("case {}", case.name);
    rings.iter().for_each(describe);
    let mut nic = Nic::new(true, rings);

    let doorbells = if case.data == Data::Received { 0 } else { case.messages() / case.batch };
    let is_lone = case.batch == 1 && case.qps == 1 && case.transport() != Transport::Ethernet;
    let copies = if is_lone { doorbells } else { 0 };
    for id in [0, ROUND as u64] {
        let heat = |other_half| match id {
            0 => "cold",
            _ if case.measures == other_half => "warm",
            _ => "hot",
        };
        eprintln!("run post {} {} {doorbells} {copies}", heat(Measures::Poll), case.messages());
        marked(|| driver.post(&mut kit, id));
        let mut check = Check::new(case, &kit, peer.address(), id);
        nic.complete(case, Some(&mut check))?;
        check.finish()?;
        eprintln!("run poll {} {} 0 0", heat(Measures::Post), case.messages());
        if marked(|| driver.poll(&mut kit)) != case.sum(id) {
            return Err("the wrong completions came back".into());
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let named = |name| CASES.iter().find(|case| case.name == name).ok_or("a case is missing");
    // Its WQEs take three blocks, so one straddles the end of so small a ring.
    let wrapping = Case { name: "wrapping", depth: ROUND, ..*named("inline128")? };
    for case in CASES.iter().filter(|case| case.qps < 1000).chain([&wrapping]) {
        run(&Case { qps: case.qps.min(2), ..*case }, Driver::new)
            .map_err(|error| format!("{}: {error}", case.name))?;
    }
    for (name, like) in
        [("pinned", "post_ring"), ("pinned_long", "inline128"), ("pinned_batch", "post_batch16")]
    {
        run(&Case { name, ..*named(like)? }, Pinned::new)
            .map_err(|error| format!("{name}: {error}"))?;
    }
    Ok(())
}
