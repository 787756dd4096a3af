//! The rings and their doorbells: wrapping, sharing, waking, and each form of CQE.

use std::convert::identity;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Completion, CompletionQueue, CqBuilder, DoorbellKind, QueuePair, Rc, SharedReceiveQueue, Wait,
    WakeOn,
};

use super::rig::{Rig, endpoint, send_checked, skip};
use crate::common::endpoint::{DEPTH, Endpoint, connect, poll};
use crate::common::pattern::{self, data, ensure_data, ensure_eq};
use crate::common::wait::TimedOut;

/// Makes WQEs of one to three WQEBBs, so that some straddle the ring's end.
const MAX_INLINE: usize = 150;
const LENGTHS: [usize; 7] = [8, 50, 1, MAX_INLINE, 44, 45, 109];

/// Sends `count` messages, in bursts of changing length.
fn stream([a, b]: &mut [Endpoint<Rc>; 2], count: u64, lengths: &[usize]) -> Result<String> {
    let message = |id| data(id, lengths[id as usize % lengths.len()]);
    let mut free = b.iface.pd.buffers(DEPTH, MAX_INLINE)?;
    let (mut start, mut bursts) = (0, [1, DEPTH as u64, 3, DEPTH as u64 - 1].into_iter().cycle());
    while start < count {
        let end = count.min(start + bursts.next().unwrap_or(1));
        for id in start..end {
            b.qp.receive(id, free.pop().context("a buffer did not come back")?)?;
            a.qp.send().signaled(id).inline(&message(id))?;
        }
        for id in start..end {
            a.done(id)?;
            let received = b.done(id)?;
            ensure_data(&received, &message(id)).with_context(|| format!("in message {id}"))?;
            free.extend(received.into_buffer());
        }
        start = end;
    }
    Ok(format!("{count} messages, each once and in order"))
}

pub(super) fn wrap(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair(|qp| qp.max_inline(MAX_INLINE))?, 700, &LENGTHS)
}

/// Runs past the 16 bits of the send and receive counters.
pub(super) fn counter_wrap(rig: &Rig) -> Result<String> {
    stream(&mut rig.rc()?, (1 << 16) + 500, &[8, 8, 50])
}

pub(super) fn plain_doorbell(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair(|qp| qp.max_inline(MAX_INLINE).blueflame(false))?, 300, &LENGTHS)
}

pub(super) fn wide_cqes(rig: &Rig) -> Result<String> {
    let mut ends =
        rig.pair_on([&|cq: CqBuilder| cq.cqe_size(128); 2], |qp| qp.scatter_to_cqe(true))?;
    stream(&mut ends, 700, &[1, 32, 33, 64])
}

/// A card compresses only when it falls behind, so a pass does not show that it did.
pub(super) fn compression(rig: &Rig) -> Result<String> {
    stream(&mut rig.pair_on([&CqBuilder::compressed; 2], identity)?, 2000, &[40, 48])
}

pub(super) fn scatter(rig: &Rig) -> Result<String> {
    const FIT: usize = 32;
    let mut ends = rig.pair(|qp| qp.scatter_to_cqe(true))?;
    let (sender, traces) = mpsc::channel();
    ends[1].cq.trace(move |cqe| drop(sender.send(cqe.to_string())));
    for len in 1..=FIT + 1 {
        send_checked(&mut ends, len as u64, len)?;
    }
    let inside = traces.try_iter().filter(|cqe| cqe.contains("data-in-CQE")).count();
    Ok(format!("{inside} of {FIT} messages that fit arrived inside their CQE"))
}

/// After an odd number of BlueFlame copies, a new QP starts at the register half last used.
pub(super) fn recycled_register(rig: &Rig) -> Result<String> {
    for id in 0..16 {
        let mut ends = rig.rc()?;
        ensure!(ends[0].qp.doorbell() == DoorbellKind::BlueFlame, skip("the QP has no BlueFlame"));
        send_checked(&mut ends, id, 8)?;
    }
    Ok("16 QPs in turn each sent one copy to the first half".into())
}

/// Two senders, whose peers share one SRQ.
struct SrqPairs {
    senders: [Endpoint<Rc>; 2],
    receivers: Vec<QueuePair<Rc>>,
    srq: SharedReceiveQueue,
    cq: CompletionQueue,
}

impl SrqPairs {
    const RECEIVES: usize = 8;

    fn new(rig: &Rig) -> Result<Self> {
        let (iface, cq) = (&rig.responder, rig.responder.cq()?);
        let mut srq = iface.pd.srq(&cq).depth(Self::RECEIVES).build()?;
        srq.refill((0..).zip(iface.pd.buffers(Self::RECEIVES, 64)?))?;
        let mut senders =
            [endpoint(&rig.requester, identity)?, endpoint(&rig.requester, identity)?];
        let mut receivers = Vec::new();
        for sender in &mut senders {
            let mut receiver =
                iface.pd.rc(&cq).route(iface.route).send_depth(1).srq(&srq).build()?;
            connect(&mut sender.qp, &mut receiver)?;
            receivers.push(receiver);
        }
        Ok(Self { senders, receivers, srq, cq })
    }

    fn send(&mut self, from: usize, id: u64) -> Result<Completion> {
        let bytes = data(id, 40);
        self.senders[from].qp.send().signaled(id).inline(&bytes)?;
        self.senders[from].done(id)?;
        let received = self.senders[from].iface.deadline.until(|| poll(&mut self.cq))?;
        ensure_data(&received, &bytes)?;
        ensure_eq("the receiving QP", received.qpn(), self.receivers[from].qpn())?;
        Ok(received)
    }
}

pub(super) fn srq(rig: &Rig) -> Result<String> {
    let (mut pairs, mut random) = (SrqPairs::new(rig)?, pattern::words(1));
    for id in 0..100 {
        let received = pairs.send(random() as usize % 2, id)?;
        let (id, buffer) = (received.id(), received.into_buffer());
        pairs.srq.receive(id, buffer.context("no buffer came back")?)?;
    }
    Ok(format!("100 messages to two QPs, through {} receives", SrqPairs::RECEIVES))
}

pub(super) fn srq_teardown(rig: &Rig) -> Result<String> {
    let mut pairs = SrqPairs::new(rig)?;
    pairs.send(0, 0)?;
    pairs.receivers[0].abort()?;
    for id in 1..SrqPairs::RECEIVES as u64 {
        pairs.send(1, id)?;
    }
    ensure!(poll(&mut pairs.cq)?.is_none(), "the SRQ gave more receives than it had");
    Ok("a failed QP left every other receive to the next".into())
}

/// Runs enough rounds to wrap the two-bit arm sequence number.
pub(super) fn wake_up(rig: &Rig) -> Result<String> {
    let mut channel = rig.responder.device().completion_channel()?;
    let with_channel = |cq: CqBuilder| cq.channel(&channel);
    let [mut a, mut b] = rig.pair_on::<Rc>([&identity, &with_channel], identity)?;
    for (id, wake_on) in (1..=10).zip([WakeOn::Any, WakeOn::Solicited].into_iter().cycle()) {
        b.qp.receive_empty(id)?;
        ensure!(b.cq.arm(wake_on)?, "an empty CQ has something to poll");
        let request = a.qp.send().signaled(id);
        if wake_on == WakeOn::Solicited { request.solicited() } else { request }.empty()?;
        a.done(id)?;
        let event = rig.deadline.until(|| {
            channel.acknowledge()?;
            Ok((b.cq.counters().events >= id).then_some(()))
        });
        event.with_context(|| format!("event {id} did not come"))?;
        let wait = Wait::up_to(rig.deadline.left().unwrap_or_default());
        ensure!(channel.wait(&mut [&mut b.cq], wait)?, TimedOut(rig.deadline.timeout));
        b.done(id)?;
    }
    Ok("an event for each of 10 armings, plain and solicited".into())
}
