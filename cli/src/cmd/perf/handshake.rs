//! perftest's socket protocol: a series of swaps, in each of which the client speaks first.
//!
//! We announce version 6.20. Every perftest from 5.70 on takes that, and none then asks for the raw
//! C struct that 6.28 added. Our name follows the version's NUL, where perftest does not look. Two
//! ends of ours thus know each other, compare their flags, and send heartbeats while they run.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::Mtu;

use super::figures::{Bandwidth, Unit};
use super::key::Key;
use super::plan::{Plan, Verb};
use crate::common::peer::Socket;
use crate::common::wait::Patience;

const VERSION: &[u8; 16] = b"6.20\0mlx5-direct";
const OLDEST: f64 = 5.70;
/// Opens what only two ends of ours exchange. The number is the version of all that.
const TAG: &str = "perf/1";
/// No other message starts with it.
const HEARTBEAT: u8 = b'.';
/// The most that one look at the socket takes, so that a flood of them cannot keep it looking.
const MAX_HEARTBEATS: usize = 256;
/// A stock peer says nothing while it runs, and its READs leave no trace here.
const STOCK_RUN: Duration = Duration::from_secs(3600);
/// A stock peer does not tell its flags, so most failures have this cure.
pub(super) const SAME: &str = "give both ends the same test and flags";
const MAX_CYCLE: usize = 1 << 20;

/// Small messages take turns at the cache lines of one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cycle {
    pub(super) bytes: usize,
    pub(super) line: usize,
}

impl Cycle {
    pub(super) const USUAL: Self = Self { bytes: 4096, line: 64 };
}

/// What the socket shows of the peer while a run goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sign {
    Nothing,
    /// It has ended its part, and begun the next swap.
    Finished,
    Gone,
}

pub(super) struct Peer<'a> {
    plan: &'a Plan<'a>,
    socket: Socket,
    /// The program and its version.
    pub(super) program: String,
    pub(super) is_ours: bool,
    /// Whether it wants one more run after this.
    pub(super) continues: bool,
    pub(super) cycle: Cycle,
    pub(super) mtu: Mtu,
    next_wait: Option<Duration>,
}

impl<'a> Peer<'a> {
    /// Swaps versions, flags, page and line sizes, and MTUs.
    pub(super) fn greet(socket: Socket, plan: &'a Plan, mtu: Mtu, continues: bool) -> Result<Self> {
        let (program, cycle) = (String::new(), Cycle::USUAL);
        let mut peer = Self {
            plan,
            socket,
            program,
            is_ours: false,
            continues: false,
            cycle,
            mtu,
            next_wait: None,
        };
        peer.swap_versions()?;
        if peer.is_ours {
            peer.socket.agree(TAG, &plan.terms())?;
            peer.continues = peer.socket.swap_words(TAG, &[continues.into()])? != [0];
        }
        peer.cycle = Cycle { bytes: peer.larger(cycle.bytes)?, line: peer.larger(cycle.line)? };

        let code = mtu.bytes().ilog2() - 7;
        let theirs: [u8; 2] = peer.swap(format!("{code}\0").as_bytes(), "#\0")?;
        let code = char::from(theirs[0]).to_digit(10);
        let theirs = code
            .and_then(|code| Mtu::from_bytes(128 << code))
            .ok_or_else(|| peer.socket.foreign(&theirs))?;
        peer.mtu = mtu.min(theirs);
        Ok(peer)
    }

    fn swap_versions(&mut self) -> Result<()> {
        let theirs: [u8; 16] = self.swap(VERSION, "#???????????????")?;
        let text = theirs.split(|&byte| byte == 0).next().unwrap_or_default();
        let text = str::from_utf8(text).ok().filter(|text| text.contains('.'));
        let Some((text, version)) = text.and_then(|text| Some((text, text.parse::<f64>().ok()?)))
        else {
            return Err(self.socket.foreign(&theirs));
        };
        ensure!(version >= OLDEST, "the peer is perftest {text}: use {OLDEST:.2} or later");
        self.is_ours = theirs == *VERSION;
        self.program = if self.is_ours { "mlx5-direct".into() } else { format!("perftest {text}") };
        Ok(())
    }

    /// Swaps a size, and gives the larger.
    fn larger(&mut self, ours: usize) -> Result<usize> {
        let bytes = self.swap(&(ours as u32).to_be_bytes(), "????")?;
        let larger = ours.max(u32::from_be_bytes(bytes) as usize);
        let is_sound = larger.is_power_of_two() && larger <= MAX_CYCLE;
        is_sound.then_some(larger).ok_or_else(|| self.socket.foreign(&bytes))
    }

    fn swap<const N: usize>(&mut self, ours: &[u8], form: &str) -> Result<[u8; N]> {
        let theirs = self.in_turn(ours, |socket| socket.receive(form))?;
        Ok(theirs.as_slice().try_into()?)
    }

    fn in_turn<T>(
        &mut self,
        ours: &[u8],
        receive: impl FnOnce(&mut Socket) -> Result<T>,
    ) -> Result<T> {
        self.socket.restart();
        if self.plan.is_client {
            self.socket.send(ours)?;
        }
        let theirs = receive(&mut self.socket)?;
        if !self.plan.is_client {
            self.socket.send(ours)?;
        }
        Ok(theirs)
    }

    /// Swaps key records, which are also the protocol's barrier.
    pub(super) fn swap_keys(&mut self, ours: &Key) -> Result<Key> {
        let wait = self.wait();
        let theirs = self.in_turn(ours.encode().as_bytes(), |socket| {
            wait.for_message(socket)?;
            Key::receive(socket)
        })?;
        ensure!(
            theirs.gid.is_some() == ours.gid.is_some(),
            "only one end uses a GID: give -x to both or to neither, on the same link layer"
        );
        Ok(theirs)
    }

    /// Swaps bandwidth figures.
    pub(super) fn swap_reports(&mut self, ours: Bandwidth, unit: Unit) -> Result<Bandwidth> {
        let [peak, average] = [ours.peak, ours.rate].map(|rate| unit.of(rate, ours.size));
        let [peak, average, rate] = [peak, average, ours.rate / 1e6].map(f64::to_bits);
        let (mut words, wait) =
            ([ours.size as u64, ours.iterations, peak, average, rate], self.wait());
        for (index, word) in words.iter_mut().enumerate() {
            let theirs = self.in_turn(&word.to_be_bytes(), |socket| {
                // Only the size, whose first byte is 0, can be told from a heartbeat.
                if index == 0 {
                    wait.for_message(socket)?;
                }
                socket.receive("????????")
            })?;
            *word = u64::from_be_bytes(theirs.as_slice().try_into()?);
        }
        let [size, iterations, figures @ ..] = words;
        let [peak, average, rate] = figures.map(f64::from_bits);
        // The peer's unit may not be ours, but its message rate has none.
        let peak = if average > 0.0 { rate * 1e6 * peak / average } else { 0.0 };
        Ok(Bandwidth { size: size as usize, iterations, peak, rate: rate * 1e6 })
    }

    /// Lets the next swap wait for the end of the peer's run.
    pub(super) fn allow_for_run(&mut self) {
        let flags = &self.plan.args.socket;
        let keeps_own_pace = !self.plan.posts() || self.plan.args.run.bidirectional;
        let unseen = !self.is_ours && keeps_own_pace && self.plan.verb != Verb::Send;
        let limit = if unseen { flags.timeout_or(STOCK_RUN) } else { flags.timeout() };
        self.next_wait = Some(limit + self.plan.duration());
    }

    fn wait(&mut self) -> Wait {
        match self.next_wait.take() {
            Some(limit) => Wait { limit, heartbeats: self.is_ours },
            // Only a run has heartbeats, so elsewhere they cannot put the time-out off.
            None => Wait { limit: self.plan.args.socket.timeout(), heartbeats: false },
        }
    }

    /// Tells the peer that we are running, and looks at what it has sent. It never waits for it.
    pub(super) fn pulse(&mut self) -> Sign {
        if self.is_ours && self.socket.send([HEARTBEAT]).is_err() {
            return Sign::Gone;
        }
        for _ in 0..MAX_HEARTBEATS {
            match self.socket.peek(Duration::ZERO) {
                Ok(None) => break,
                Ok(Some(HEARTBEAT)) if self.is_ours && self.socket.skip().is_ok() => {}
                Ok(Some(_)) => return Sign::Finished,
                Err(_) => return Sign::Gone,
            }
        }
        Sign::Nothing
    }

    /// Gives a peer that has no closing swap the time to finish while our QP is still there.
    pub(super) fn linger(&mut self) {
        // However this ends, our own run is complete.
        let _ = self.socket.peek(self.plan.args.socket.timeout());
    }
}

struct Wait {
    limit: Duration,
    heartbeats: bool,
}

impl Wait {
    /// Returns once the start of a message can be read.
    fn for_message(&self, socket: &mut Socket) -> Result<()> {
        let (peer, mut patience) = (socket.peer(), Patience::new(self.limit));
        while let Some(left) = patience.left() {
            match socket.peek(left) {
                Ok(None) => {}
                Ok(Some(HEARTBEAT)) if self.heartbeats => {
                    socket.skip().with_context(|| format!("lost {peer}"))?;
                    patience.restart();
                }
                Ok(Some(_)) => {
                    socket.restart();
                    return Ok(());
                }
                Err(_) => bail!("{peer} hung up before the end: see what it printed, and {SAME}"),
            }
        }
        bail!("{peer} was silent for {:?}: {SAME}, or raise --timeout", self.limit)
    }
}
