//! The transport's cases. They measure a round of sends that all go at once. Then the device runs,
//! and both ends progress, until each message has arrived and has been acknowledged.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mlx5_bench_loops::ROUND;
use mlx5_bench_loops::meter::{Meter, Rig, TIMEOUT, wait_until};
use mlx5_emulator::Nic;
use mlx5_transport::links::{Endpoint, Event, Link, Worker};
use mlx5_transport::messages::{Messenger, Pattern};

use crate::callgrind;

pub(crate) static PAYLOAD: [u8; 16] = *b"sixteen bytes ok";
/// A messenger passes active messages with this id on to its caller.
const AM_ID: u8 = 16;
const FLUSH_ID: u64 = 1 << 63;
/// The rounds that may be cut short, one after another.
const MAX_TRIES: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) link: Link,
    pub(crate) tagged: bool,
}

pub(crate) const CASES: [Case; 3] = [
    Case { name: "am_rc", link: Link::Rc, tagged: false },
    Case { name: "am_ud", link: Link::Ud, tagged: false },
    Case { name: "tag_send", link: Link::Rc, tagged: true },
];

#[inline(never)]
fn am_send(worker: &mut Worker, to: Endpoint, payload: &[u8; 16], id: u64) -> usize {
    // With its end unknown, the loop has one counter, not two.
    let end = black_box(id + ROUND as u64);
    let refused = (id..end).find(|&id| worker.send_short(to, AM_ID, id, payload).is_err());
    (refused.unwrap_or(end) - id) as usize
}

#[inline(never)]
fn tag_send(messenger: &mut Messenger, to: Endpoint, payload: &[u8; 16], id: u64) -> usize {
    for (sent, tag) in (0..ROUND).zip(id..) {
        if let Some(request) = messenger.send(to, tag, payload).expect("the endpoint is open") {
            messenger.detach(request);
            return sent;
        }
    }
    ROUND
}

/// Two connected ends in this process.
pub(crate) trait Pair {
    /// Sends up to a round, and returns the number of messages that went at once.
    fn send(&mut self, first_id: u64) -> usize;
    /// Once the round has ended, returns the sum of the ids that arrived with the right payload.
    fn progress(&mut self) -> Option<u64>;
}

pub(crate) struct Direct {
    sender: Messenger,
    receiver: Messenger,
    to: Endpoint,
    tagged: bool,
    is_flushing: bool,
    sum: u64,
}

impl Direct {
    pub(crate) fn new(case: &Case) -> Result<Self> {
        let end = || -> Result<_> {
            let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
            // Under callgrind, the default timers would fire.
            let timers = Worker::builder().timeout(60 * TIMEOUT).retransmit_after(TIMEOUT);
            let worker = timers.window(4 * ROUND).send_depth(4 * ROUND).recv_depth(8 * ROUND);
            Ok(Messenger::new(worker.build(&pd)?))
        };
        let (mut sender, receiver) = (end()?, end()?);
        let to = sender.links_mut().connect_over(&receiver.address(), case.link)?;
        Ok(Self { sender, receiver, to, tagged: case.tagged, is_flushing: false, sum: 0 })
    }
}

impl Pair for Direct {
    fn send(&mut self, first_id: u64) -> usize {
        match self.tagged {
            true => tag_send(&mut self.sender, self.to, black_box(&PAYLOAD), first_id),
            false => am_send(self.sender.links_mut(), self.to, black_box(&PAYLOAD), first_id),
        }
    }

    fn progress(&mut self) -> Option<u64> {
        let Self { sender, receiver, to, is_flushing, sum, .. } = self;
        if !std::mem::replace(is_flushing, true) {
            sender.links_mut().flush(*to, FLUSH_ID).expect("the endpoint is open");
        }
        let mut arrive = |id, payload: &[u8]| *sum += if payload == PAYLOAD { id } else { 0 };
        let mut handle = |_: &mut Worker, event: Event<'_>| match event {
            Event::Message(message) => arrive(message.header(), message.payload()),
            Event::Done { result: Ok(_), .. } => *is_flushing = false,
            _ => {}
        };
        while receiver.progress_with(&mut handle) + sender.progress_with(&mut handle) > 0 {}
        while let Some(envelope) = receiver.probe(Pattern::any()) {
            let receive = receiver.recv(Pattern::tag(envelope.tag()), vec![0; PAYLOAD.len()]);
            let payload = receiver.wait(receive, Duration::ZERO).and_then(|done| done.into_vec());
            arrive(envelope.tag(), &payload.expect("the message is here"));
        }
        (!*is_flushing).then(|| std::mem::take(sum))
    }
}

pub(crate) struct TransportRig<P> {
    pair: P,
    /// The emulator, if it runs only when it is told to.
    paused: Option<Nic>,
    next_id: u64,
}

impl<P: Pair> TransportRig<P> {
    /// Sends until the ends have connected and their windows are open.
    pub(crate) fn new(pair: P, is_paused: bool) -> Result<Self> {
        let mut rig = Self { pair, paused: is_paused.then(Nic::connect).transpose()?, next_id: 1 };
        (0..4).try_for_each(|_| rig.round(&mut Meter::default()))?;
        Ok(rig)
    }
}

impl<P: Pair> Rig for TransportRig<P> {
    /// Credits may come late and cut a round short. The round is then done again, unless callgrind
    /// has counted it, which cannot be undone.
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let (before, is_counted) = (*meter, meter.instrument.is_some() && callgrind::is_counting());
        // The last send of a short round is queued, and may arrive in the round after it.
        let mut follows_short = false;
        for _ in 0..if is_counted { 1 } else { MAX_TRIES } {
            let (ids, mut sent, mut sum) = (self.next_id..self.next_id + ROUND as u64, 0, None);
            self.next_id = ids.end;
            meter.run(true, &mut || sent = self.pair.send(ids.start));
            wait_until(|| {
                self.paused.iter().for_each(Nic::run_until_idle);
                sum = self.pair.progress();
                Ok(sum.is_some())
            })?;
            if sent == ROUND && !follows_short {
                ensure!(sum == Some(ids.sum()), "the wrong messages arrived");
                return Ok(());
            }
            (*meter, follows_short) = (before, sent < ROUND);
        }
        bail!("a whole round does not go at once")
    }
}
