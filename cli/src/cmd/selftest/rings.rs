//! The rings and their doorbells: wrapping, sharing, waking, and each form of CQE.

use std::convert::identity;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{CqBuilder, DoorbellKind, Rc, SharedReceiveQueue, Wait, WakeOn};

use super::rig::{DEPTH, End, Rig, Skip, TimedOut, connect, data, exchange, holds, poll, same};
use crate::common::pattern;

/// Makes WQEs of one to three blocks, so that some straddle the ring's end.
const MAX_INLINE: usize = 150;
const LENGTHS: [usize; 7] = [8, 50, 1, MAX_INLINE, 44, 45, 109];

/// Sends `count` messages, in bursts of changing length.
fn stream([a, b]: &mut [End<Rc>; 2], count: u64, lengths: &[usize]) -> Result<String> {
    let message = |id| data(id, lengths[id as usize % lengths.len()]);
    let mut spare = b.side.pd.buffers(DEPTH, MAX_INLINE)?;
    let (mut start, mut bursts) = (0, [1, DEPTH as u64, 3, DEPTH as u64 - 1].into_iter().cycle());
    while start < count {
        let end = count.min(start + bursts.next().unwrap_or(1));
        for id in start..end {
            b.qp.receive(id, spare.pop().context("a buffer did not come back")?)?;
            a.qp.send().signaled(id).inline(&message(id))?;
        }
        for id in start..end {
            a.done(id)?;
            let received = b.done(id)?;
            holds(&received, &message(id)).with_context(|| format!("in message {id}"))?;
            spare.extend(received.into_buffer());
        }
        start = end;
    }
    Ok(format!("{count} messages, each once and in order"))
}

pub(super) fn wrap(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair(|qp| qp.max_inline(MAX_INLINE))?, 700, &LENGTHS)
}

/// Past the 16 bits of the send and receive counters.
pub(super) fn counter_wrap(rig: &Rig) -> Result<String> {
    stream(&mut rig.rc()?, (1 << 16) + 500, &[8, 8, 50])
}

pub(super) fn plain_doorbell(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair(|qp| qp.max_inline(MAX_INLINE).blueflame(false))?, 300, &LENGTHS)
}

pub(super) fn wide_cqes(rig: &Rig) -> Result<String> {
    let mut ends = rig.pair_on(|cq| cq.cqe_size(128), |qp| qp.scatter_to_cqe(true))?;
    stream(&mut ends, 700, &[1, 32, 33, 64])
}

/// A card compresses only when it falls behind, so a pass does not show that it did.
pub(super) fn compression(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair_on(CqBuilder::compressed, identity)?, 2000, &[40, 48])
}

pub(super) fn scatter(rig: &Rig) -> Result<String> {
    const FIT: usize = 32;
    let [mut a, mut b] = rig.pair(|qp| qp.scatter_to_cqe(true))?;
    let (sender, traces) = mpsc::channel();
    b.cq.trace(move |cqe| drop(sender.send(cqe.to_string())));
    for len in 1..=FIT + 1 {
        exchange(&mut a, &mut b, len as u64, len)?;
    }
    let inside = traces.try_iter().filter(|cqe| cqe.contains("data-in-CQE")).count();
    Ok(format!("{inside} of {FIT} messages that fit arrived inside their CQE"))
}

/// After an odd number of copies, a new QP starts at the half that was used last.
pub(super) fn recycled_register(rig: &Rig) -> Result<String> {
    for id in 0..16 {
        let [mut a, mut b] = rig.rc()?;
        ensure!(a.qp.doorbell() == DoorbellKind::BlueFlame, Skip::new("the QP has no BlueFlame"));
        exchange(&mut a, &mut b, id, 8)?;
    }
    Ok("16 QPs in turn each sent one copy to the first half".into())
}

/// Two senders, whose peers share one SRQ.
struct Shared {
    senders: [End<Rc>; 2],
    /// Its CQ is the SRQ's, and its QP is idle.
    host: End<Rc>,
    receivers: Vec<mlx5_direct::QueuePair<Rc>>,
    srq: SharedReceiveQueue,
}

impl Shared {
    const RECEIVES: usize = 8;

    fn new(rig: &Rig) -> Result<Self> {
        let host = rig.responder.end(|qp| qp.send_depth(1).recv_depth(1))?;
        let mut srq = host.side.pd.srq(&host.cq).depth(Self::RECEIVES).build()?;
        srq.refill((0..).zip(host.side.pd.buffers(Self::RECEIVES, 64)?))?;
        let mut senders = [rig.requester.end(identity)?, rig.requester.end(identity)?];
        let mut receivers = Vec::new();
        for sender in &mut senders {
            let receiver = host.side.pd.rc(&host.cq).route(host.side.route);
            let mut receiver = receiver.send_depth(1).srq(&srq).build()?;
            connect(&mut sender.qp, &mut receiver)?;
            receivers.push(receiver);
        }
        Ok(Self { senders, host, receivers, srq })
    }

    fn send(&mut self, from: usize, id: u64) -> Result<mlx5_direct::Completion> {
        let bytes = data(id, 40);
        self.senders[from].qp.send().signaled(id).inline(&bytes)?;
        self.senders[from].done(id)?;
        let received = self.host.side.next(&mut self.host.cq)?;
        holds(&received, &bytes)?;
        same("the receiving QP", received.qpn(), self.receivers[from].qpn())?;
        Ok(received)
    }
}

pub(super) fn srq(rig: &Rig) -> Result<String> {
    let (mut shared, mut dice) = (Shared::new(rig)?, pattern::words(1));
    for id in 0..100 {
        let received = shared.send(dice() as usize % 2, id)?;
        shared
            .srq
            .receive(received.id(), received.into_buffer().context("no buffer came back")?)?;
    }
    Ok(format!("100 messages to two QPs, through {} receives", Shared::RECEIVES))
}

pub(super) fn srq_teardown(rig: &Rig) -> Result<String> {
    let mut shared = Shared::new(rig)?;
    shared.send(0, 0)?;
    shared.receivers[0].abort()?;
    for id in 1..Shared::RECEIVES as u64 {
        shared.send(1, id)?;
    }
    ensure!(poll(&mut shared.host.cq)?.is_none(), "the SRQ gave more receives than it had");
    Ok("a failed QP left every other receive to the next".into())
}

/// More rounds than the two bits of the arming's sequence number count.
pub(super) fn wake_up(rig: &Rig) -> Result<String> {
    let mut channel = rig.responder.pd.device().completion_channel()?;
    let mut a = rig.requester.end::<Rc>(identity)?;
    let mut b = rig.responder.end_on(|cq| cq.channel(&channel), identity)?;
    connect(&mut a.qp, &mut b.qp)?;
    for (id, wake_on) in (1..=10).zip([WakeOn::Any, WakeOn::Solicited].into_iter().cycle()) {
        b.qp.receive_empty(id)?;
        ensure!(b.cq.arm(wake_on)?, "an empty CQ has something to poll");
        let request = a.qp.send().signaled(id);
        if wake_on == WakeOn::Solicited { request.solicited() } else { request }.empty()?;
        a.done(id)?;
        let event = b.side.until(|| {
            channel.acknowledge()?;
            Ok((b.cq.counters().events >= id).then_some(()))
        });
        event.with_context(|| format!("event {id} did not come"))?;
        let patience = b.side.patience;
        let wait = Wait::up_to(patience.left().unwrap_or_default());
        ensure!(channel.wait(&mut [&mut b.cq], wait)?, TimedOut(patience.timeout()));
        b.done(id)?;
    }
    Ok("an event for each of 10 armings, plain and solicited".into())
}
