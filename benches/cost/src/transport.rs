//! The transport's cases. They measure whole messages: the receive, the send, the match and both
//! ends' progress. Only the device's own work is left out.

use std::hint::black_box;

use anyhow::{Result, ensure};
use mlx5_bench_loops::meter::{Meter, Rig, TIMEOUT, wait_until};
use mlx5_bench_loops::{BATCH, ROUND};
use mlx5_emulator::Nic;
use mlx5_transport::links::{Endpoint, Event, Link, LinkError, MAX_SHORT, Worker};
use mlx5_transport::messages::{Messenger, Pattern};

const AM_ID: u8 = 16;
/// Enough for the ends to connect, to open their windows and to fill their pools.
const WARM_UP_ROUNDS: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) link: Link,
    pub(crate) tagged: bool,
    pub(crate) bytes: usize,
    /// The messages that are sent before the device runs. With none, the case is an idle progress.
    pub(crate) burst: usize,
}

const fn active(name: &'static str, link: Link, bytes: usize) -> Case {
    Case { name, link, tagged: false, bytes, burst: BATCH }
}

const fn tagged(name: &'static str, link: Link, bytes: usize) -> Case {
    Case { tagged: true, ..active(name, link, bytes) }
}

pub(crate) const CASES: [Case; 14] = [
    active("am_rc", Link::Rc, 16),
    active("am_dc", Link::Dc, 16),
    active("am_ud", Link::Ud, 16),
    active("am_rc_1k", Link::Rc, 1000),
    active("am_dc_1k", Link::Dc, 1000),
    active("am_ud_1k", Link::Ud, 1000),
    tagged("tag_rc", Link::Rc, 16),
    tagged("tag_dc", Link::Dc, 16),
    tagged("tag_ud", Link::Ud, 16),
    tagged("tag_rc_1k", Link::Rc, 1000),
    tagged("tag_dc_1k", Link::Dc, 1000),
    tagged("tag_ud_1k", Link::Ud, 1000),
    Case { burst: 1, ..tagged("tag_rc_single", Link::Rc, 16) },
    Case { burst: 0, ..tagged("progress_idle", Link::Rc, 16) },
];

/// A case is slow to set up. These few take each link, each size and each kind of message, and stand
/// for all in the budgets and in the quick tests.
pub(crate) const FEW: [&str; 5] = ["am_dc", "am_ud_1k", "tag_rc", "tag_dc_1k", "progress_idle"];

/// A burst of messages, whose ids count up. It is `struct burst` in c/ucx.c.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Burst {
    pub(crate) first_id: u64,
    pub(crate) count: u64,
    pub(crate) sent: u64,
    pub(crate) arrived: u64,
    /// Of the ids that arrived with the right length, and in a checked round the right bytes.
    pub(crate) sum: u64,
    pub(crate) is_checking: bool,
}

impl Burst {
    fn arrive(&mut self, id: u64, found: &[u8], payload: &[u8]) {
        self.arrived += 1;
        if found.len() == payload.len() && (!self.is_checking || found == payload) {
            self.sum += id;
        }
    }
}

/// Two connected ends in this process, of which one sends.
pub(crate) trait Pair {
    /// Posts the burst's receives, if it needs any.
    fn receive(&mut self, _: &Burst) {}
    /// Sends the rest of the burst, as far as there is room.
    fn send(&mut self, burst: &mut Burst, payload: &[u8]);
    /// Makes progress at both ends until neither has work, and takes what has arrived.
    fn progress(&mut self, burst: &mut Burst, payload: &[u8]);
    /// Calls the receiver's progress [`ROUND`] times.
    fn idle(&mut self);
}

/// The sender, the receiver, and the endpoint from one to the other.
fn connect(link: Link) -> Result<(Worker, Worker, Endpoint)> {
    let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
    // Under callgrind, the default timers would fire.
    let timers = Worker::builder().timeout(60 * TIMEOUT).retransmit_after(TIMEOUT);
    let end = || timers.clone().links(&[link]).build(&pd);
    let (mut sender, receiver) = (end()?, end()?);
    let to = sender.connect(&receiver.address())?;
    Ok((sender, receiver, to))
}

pub(crate) fn pair(case: &Case) -> Result<Box<dyn Pair>> {
    let (sender, receiver, to) = connect(case.link)?;
    if !case.tagged {
        return Ok(Box::new(Active { sender, receiver, to }));
    }
    let [sender, receiver] = [sender, receiver].map(Messenger::new);
    Ok(Box::new(Tagged { sender, receiver, to, rooms: vec![vec![0; case.bytes]; BATCH] }))
}

struct Active {
    sender: Worker,
    receiver: Worker,
    to: Endpoint,
}

impl Pair for Active {
    fn send(&mut self, burst: &mut Burst, payload: &[u8]) {
        while burst.sent < burst.count {
            let id = burst.first_id + burst.sent;
            let result = if payload.len() <= MAX_SHORT {
                self.sender.send_short(self.to, AM_ID, id, payload)
            } else {
                self.sender.send_packed(self.to, AM_ID, id, |room| {
                    room[..payload.len()].copy_from_slice(payload);
                    payload.len()
                })
            };
            match result {
                Ok(()) => burst.sent += 1,
                Err(LinkError::Busy) => break,
                Err(error) => panic!("a send failed: {error}"),
            }
        }
    }

    fn progress(&mut self, burst: &mut Burst, payload: &[u8]) {
        let mut handle = |_: &mut Worker, event: Event<'_>| {
            if let Event::Message(message) = event {
                burst.arrive(message.header(), message.payload(), payload);
            }
        };
        while self.receiver.progress(&mut handle) + self.sender.progress(&mut handle) > 0 {}
    }

    fn idle(&mut self) {
        (0..ROUND).for_each(|_| _ = black_box(self.receiver.progress(|_, _| {})));
    }
}

struct Tagged {
    sender: Messenger,
    receiver: Messenger,
    to: Endpoint,
    rooms: Vec<Vec<u8>>,
}

impl Pair for Tagged {
    fn receive(&mut self, burst: &Burst) {
        for tag in burst.first_id..burst.first_id + burst.count {
            let room = self.rooms.pop().expect("the last burst's rooms came back");
            _ = self.receiver.recv(Pattern::tag(tag), room);
        }
    }

    fn send(&mut self, burst: &mut Burst, payload: &[u8]) {
        for tag in burst.first_id + burst.sent..burst.first_id + burst.count {
            if let Some(request) = self.sender.send(self.to, tag, payload).expect("a send failed") {
                self.sender.detach(request);
            }
        }
        burst.sent = burst.count;
    }

    fn progress(&mut self, burst: &mut Burst, payload: &[u8]) {
        while self.receiver.progress() + self.sender.progress() > 0 {}
        while let Some(done) = self.receiver.next_completed() {
            let tag = done.result().expect("a receive failed").tag();
            let room = done.into_vec().expect("a receive failed");
            burst.arrive(tag, &room, payload);
            self.rooms.push(room);
        }
    }

    fn idle(&mut self) {
        (0..ROUND).for_each(|_| _ = black_box(self.receiver.progress()));
    }
}

pub(crate) struct TransportRig {
    pair: Box<dyn Pair>,
    /// The emulator, if it runs only when it is told to.
    paused: Option<Nic>,
    burst: usize,
    payload: Vec<u8>,
    next_id: u64,
}

impl TransportRig {
    pub(crate) fn new(pair: Box<dyn Pair>, case: &Case, is_paused: bool) -> Result<Self> {
        let (paused, payload) = (is_paused.then(Nic::connect).transpose()?, vec![0; case.bytes]);
        let mut rig = Self { pair, paused, burst: BATCH, payload, next_id: 1 };
        (0..WARM_UP_ROUNDS).try_for_each(|_| rig.round(&mut Meter::default()))?;
        rig.burst = case.burst;
        Ok(rig)
    }

    fn burst(&mut self, meter: &mut Meter) -> Result<()> {
        let Self { pair, paused, payload, .. } = self;
        let (first_id, count) = (self.next_id, self.burst as u64);
        let mut burst =
            Burst { first_id, count, is_checking: meter.is_checking, ..Burst::default() };
        self.next_id += count;
        payload.fill(first_id as u8);
        meter.run(true, &mut || {
            pair.receive(&burst);
            pair.send(&mut burst, payload);
        });
        wait_until(|| {
            paused.iter().for_each(Nic::run_until_idle);
            meter.run(true, &mut || {
                pair.progress(&mut burst, payload);
                if burst.sent < count {
                    pair.send(&mut burst, payload);
                }
            });
            Ok(burst.arrived >= count)
        })?;
        ensure!(burst.sum == (first_id..self.next_id).sum::<u64>(), "the wrong messages arrived");
        Ok(())
    }
}

impl Rig for TransportRig {
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Some(bursts) = ROUND.checked_div(self.burst) else {
            meter.run(true, &mut || self.pair.idle());
            return Ok(());
        };
        (0..bursts).try_for_each(|_| self.burst(meter))
    }
}
