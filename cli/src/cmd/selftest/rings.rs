//! The rings and their doorbells: wrapping, sharing, waking, and each form of CQE.

use std::convert::identity;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Completion, CompletionQueue, CqBuilder, DoorbellKind, QueuePair, Rc, SharedReceiveQueue, Wait,
    WakeOn,
};

use super::raw;
use super::rig::{QUIET, Rig, endpoint, send_checked, skip};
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

const NOT_COMPRESSED: &str = "every completion was right, but the device compressed none";

/// Gives the device the time to fall behind, and returns whether it has then compressed.
fn compresses(rig: &Rig, cq: &CompletionQueue) -> Result<bool> {
    let run = rig.deadline.poll_for(QUIET, || Ok(raw::has_compressed_run(cq)?.then_some(())))?;
    Ok(run.is_some())
}

/// The counters of a run's WQEs are not consecutive: some WQEs are long, and some unsignalled.
pub(super) fn compressed_sends(rig: &Rig) -> Result<String> {
    let [mut a, b] =
        rig.pair_on::<Rc>([&CqBuilder::compressed, &identity], |qp| qp.max_inline(MAX_INLINE))?;
    let (target, mut has_compressed) = (b.iface.region(&[0; MAX_INLINE])?, false);
    let is_signaled = |id: &u64| id % 5 != 1;
    for round in 0..4 {
        let (ids, mut last) = (48 * round..48 * (round + 1), Vec::new());
        for id in ids.clone() {
            let request = a.qp.write(target.remote());
            last = data(id, if id + 1 == ids.end { MAX_INLINE } else { LENGTHS[id as usize % 7] });
            if is_signaled(&id) { request.signaled(id) } else { request }.inline(&last)?;
        }
        a.qp.nop().signaled(u64::MAX).post()?;
        a.qp.ring();
        has_compressed |= compresses(rig, &a.cq)?;
        ids.filter(is_signaled).chain([u64::MAX]).try_for_each(|id| a.done(id).map(drop))?;
        rig.ensure_memory(&target, &last)?;
    }
    ensure!(has_compressed, skip(NOT_COMPRESSED));
    Ok("compressed send CQEs each complete their own request".into())
}

/// The SRQ is refilled in parts, so that its entries wrap inside a burst.
pub(super) fn compressed_srq(rig: &Rig) -> Result<String> {
    const BURST: u64 = 5;
    let cq = rig.responder.device().cq_builder().compressed().build(2 * DEPTH)?;
    let (mut pairs, mut has_compressed) = (SrqPairs::on(rig, cq)?, false);
    for round in 0..6 {
        let (sender, ids) =
            (&mut pairs.senders[round as usize % 2], BURST * round..BURST * (round + 1));
        ids.clone().try_for_each(|id| sender.qp.send().signaled(id).inline(&data(id, 40)))?;
        ids.clone().try_for_each(|id| sender.done(id).map(drop))?;
        has_compressed |= compresses(rig, &pairs.cq)?;
        for id in ids {
            let received = rig.deadline.until(|| poll(&mut pairs.cq))?;
            ensure_data(&received, &data(id, 40)).with_context(|| format!("in message {id}"))?;
            pairs.srq.receive(id, received.into_buffer().context("no buffer came back")?)?;
        }
    }
    ensure!(has_compressed, skip(NOT_COMPRESSED));
    Ok("compressed receives of an SRQ each return their own buffer".into())
}

/// A run that the device held back across the reset would complete the new connection's receives.
pub(super) fn compressed_reset(rig: &Rig) -> Result<String> {
    const BURST: u64 = 20;
    let mut ends = rig.pair_on::<Rc>([&identity, &CqBuilder::compressed], identity)?;
    let [a, b] = &mut ends;
    b.qp.refill((0..).zip(b.iface.pd.buffers(BURST as usize, 40)?))?;
    (0..BURST).try_for_each(|id| a.qp.send().signaled(id).inline(&data(id, 40)))?;
    (0..BURST).try_for_each(|id| a.done(id).map(drop))?;
    b.qp.reset()?;
    let has_compressed = compresses(rig, &b.cq)?;
    for id in 0..BURST {
        ensure_data(&b.done(id).context("a receive from before the reset")?, &data(id, 40))?;
    }
    a.qp.reset()?;
    connect(&mut a.qp, &mut b.qp)?;
    send_checked(&mut ends, BURST, 40)?;
    ensure!(has_compressed, skip(NOT_COMPRESSED));
    Ok("a reset right after a compressed burst loses no completion, and adds none".into())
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
        Self::on(rig, rig.responder.cq()?)
    }

    fn on(rig: &Rig, cq: CompletionQueue) -> Result<Self> {
        let iface = &rig.responder;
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
