//! Makes the driver's queues for a loop case.

use anyhow::Result;
use mlx5_direct::{ProtectionDomain, QpBuilder, QueuePair, Transport};
use mlx5_hwdefs::CqeFormat;

use crate::BATCH;
use crate::cases::{Case, Post};
use crate::peer::Peer;
use crate::rig::{Path, PostRound};

pub fn sized<T: Transport>(builder: QpBuilder<T>, case: &Case) -> QpBuilder<T> {
    let builder = builder.send_depth(case.depth).recv_depth(case.recv_depth());
    builder.send_sges(case.sges()).max_inline(case.max_inline()).psn(0)
}

pub fn path(pd: &ProtectionDomain, case: &Case, peer: &mut Peer) -> Result<Path> {
    let builder = pd.device().cq_builder();
    let builder = if case.format == CqeFormat::Plain { builder } else { builder.compressed() };
    let mut cq = builder.build(case.qps * (case.depth + case.recv_depth()))?;
    let mut connected = || -> Result<QueuePair<_>> {
        let mut qp = sized(pd.rc(&cq), case).blueflame(case.qps == 1).build()?;
        qp.connect(&peer.accept(qp.qpn())?)?;
        Ok(qp)
    };
    let (qps, post): (_, PostRound) = match case.post.1 {
        Post::Rc(post) => {
            let mut qp = connected()?;
            (vec![qp.as_raw()], Box::new(move |mem, id| post(&mut qp, mem, id)))
        }
        Post::Many(post) => {
            let mut qps = (0..case.qps).map(|_| connected()).collect::<Result<Vec<_>>>()?;
            let raw = qps.iter().map(QueuePair::as_raw).collect();
            (raw, Box::new(move |mem, id| post(&mut qps, mem, id)))
        }
        Post::Ud(post) => {
            let mut qp = sized(pd.ud(&cq), case).build()?;
            let to = qp.destination(&peer.address())?;
            (vec![qp.as_raw()], Box::new(move |mem, id| post(&mut qp, &to, mem, id)))
        }
        Post::Dc(post) => {
            let mut qp = sized(pd.dc(&cq), case).build()?;
            let to = qp.destination(&peer.address())?;
            (vec![qp.as_raw()], Box::new(move |mem, id| post(&mut qp, &to, mem, id)))
        }
        Post::Ethernet(post) => {
            let builder = sized(pd.ethernet(&cq), case).send_depth(case.depth / BATCH);
            let mut qp = builder.send_sges(BATCH).multi_packet().build()?;
            (vec![qp.as_raw()], Box::new(move |mem, id| post(&mut qp, mem, id)))
        }
    };
    let poll = case.poll.1;
    Ok(Path { post, poll: Box::new(move |mem| poll(&mut cq, &mut mem.pool)), qps })
}
