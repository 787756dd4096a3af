//! The heap that an RC QP takes beside its rings. The driver's includes what libmlx5 keeps for it.

#![allow(unsafe_code)]

use anyhow::Result;
use mlx5_bench_loops::cases::Case;
use mlx5_bench_loops::driver::sized;
use mlx5_bench_loops::peer::Peer;
use mlx5_bench_loops::rings::Rings;
use mlx5_hwdefs::{CQE_BYTES, WQEBB_BYTES};

use crate::c_queues::{Plan, Queues};
use crate::device::open;
use crate::library::Library;

fn heap() -> f64 {
    // SAFETY: it only reads the allocator's counts.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as f64
}

/// The heap that `case.qps` QPs and their CQ take, less the rings.
fn beside_rings(verbs: Library, case: &Case, path: &str) -> Result<f64> {
    let (pd, peer) = (open(path)?, Peer::new(case.transport(), true)?);
    let before = heap();
    let taken = |qp| {
        // SAFETY: the QP is live, and `ENVIRONMENT` sizes the CQEs.
        let rings = unsafe { Rings::export(verbs.export()?, qp, false) }?;
        let wqs =
            rings.sq_blocks as usize * WQEBB_BYTES + (rings.rq_entries * rings.rq_stride) as usize;
        Ok(heap() - before - (case.qps * wqs + rings.cq_entries as usize * CQE_BYTES) as f64)
    };
    if path != "direct" {
        // SAFETY: the PD and the peer are dropped later, and nothing is posted.
        let queues = unsafe { Queues::new(verbs, &Plan::sized(&pd, &peer, case)) }?;
        return taken(queues.qps[0]);
    }
    let mut cq = pd.device().completion_queue(case.qps * case.depth)?;
    let mut qps = Vec::with_capacity(case.qps);
    for _ in 0..case.qps {
        qps.push(sized(pd.rc(&cq), case).build()?);
        cq.poll(drop);
    }
    taken(qps[0].as_raw())
}

/// Returns the bytes for each QP, and for each request of its send depth. Differences between two
/// counts and two depths leave out what is paid only once.
pub(crate) fn measure(verbs: Library, case: &Case, path: &str) -> Result<(u32, u32)> {
    const QPS: usize = 32;
    const DEPTH: usize = 256;
    let per_qp = |depth| -> Result<f64> {
        let [few, many] = [QPS, 2 * QPS].map(|qps| Case { qps, depth, ..*case });
        Ok((beside_rings(verbs, &many, path)? - beside_rings(verbs, &few, path)?) / QPS as f64)
    };
    let (shallow, deep) = (per_qp(DEPTH)?, per_qp(2 * DEPTH)?);
    let per_wqe = ((deep - shallow) / DEPTH as f64).round();
    Ok(((shallow - per_wqe * DEPTH as f64).round() as u32, per_wqe as u32))
}
