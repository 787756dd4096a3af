//! perftest's socket protocol: a series of exchanges, in each of which the client sends first.
//!
//! We announce version 6.20. Every perftest from 5.70 on accepts that, and none then asks for the
//! raw C struct that 6.28 added. Our name follows the version's NUL, where perftest does not look.
//! So two `mlx5-direct` ends recognise each other, compare their flags, and send heartbeats.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::Mtu;

use super::dest::Dest;
use super::plan::{CycleBuffer, Plan, Verb};
use super::stats::Bandwidth;
use crate::common::socket::Socket;
use crate::common::wait::Deadline;

const VERSION: &[u8; 16] = b"6.20\0mlx5-direct";
const OLDEST: f64 = 5.70;
/// From these versions, which are releases 25.10 and 25.01, perftest turns on `OOO_DP` unless it is
/// given this flag. Only the exchange that 6.28 added would turn it off for us.
const OOO_DP_FLAGS: [(f64, &str); 2] = [(6.27, "--no_enhanced_reorder"), (6.24, "--no_ddp")];
/// Starts the messages that only two `mlx5-direct` ends exchange. The number is their version.
const TAG: &str = "perf/1";
/// No other message starts with this byte.
const HEARTBEAT: u8 = b'.';
/// The most heartbeats to read at a time, so that a flood of them cannot hold the reader up.
const MAX_HEARTBEATS: usize = 256;
/// The wait for perftest to finish a run: it sends nothing meanwhile, and its READs do not show.
const UPSTREAM_RUN: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// perftest does not send its flags, so this is the fix for most failures.
pub(super) const SAME_FLAGS: &str = "give both ends the same test and flags";
const MAX_CYCLE_BUFFER: usize = 1 << 20;

/// What the socket shows of the peer during a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PeerState {
    Running,
    /// The peer has begun the next exchange.
    Finished,
    Disconnected,
}

/// The result of the handshake.
pub(super) struct Agreed {
    /// The peer's program and version.
    pub(super) program: String,
    /// Whether either end wants a second run.
    pub(super) compares: bool,
    /// The flag that the peer needs if its card has `OOO_DP`.
    pub(super) ooo_dp_flag: Option<&'static str>,
    pub(super) cycle: CycleBuffer,
    pub(super) mtu: Mtu,
}

pub(super) struct Peer<'a> {
    plan: &'a Plan<'a>,
    socket: Socket,
    /// Whether the peer is `mlx5-direct`, rather than perftest.
    pub(super) is_ours: bool,
    /// Makes the next exchange wait for the end of the peer's run.
    pub(super) is_running: bool,
}

impl<'a> Peer<'a> {
    /// Exchanges versions, flags, page and cache line sizes, and MTUs.
    pub(super) fn handshake(
        mut socket: Socket,
        plan: &'a Plan,
        mtu: Mtu,
        mut compares: bool,
    ) -> Result<(Self, Agreed)> {
        let theirs = socket.exchange(VERSION, |socket| socket.receive("#???????????????"))?;
        let text =
            String::from_utf8_lossy(theirs.split(|&byte| byte == 0).next().unwrap_or_default());
        let version = text.parse::<f64>().ok().filter(|_| text.contains('.'));
        let version = version.ok_or_else(|| socket.protocol_error(&theirs))?;
        ensure!(version >= OLDEST, "the peer is perftest {text}: use {OLDEST:.2} or later");
        let is_ours = theirs == VERSION;
        let program = if is_ours { "mlx5-direct".into() } else { format!("perftest {text}") };
        if is_ours {
            socket.agree(TAG, &plan.shared_flags())?;
            compares |= socket.exchange_words(TAG, &[compares.into()])? != [0];
        }

        if is_ours && plan.args.path.exchanges_by_cm() {
            socket.agree(TAG, &[("-R", plan.args.path.rdma_cm.into())])?;
        }

        let mut larger = |ours: usize| {
            let theirs = socket.exchange((ours as u32).to_be_bytes(), Socket::receive_bytes)?;
            let larger = ours.max(u32::from_be_bytes(theirs) as usize);
            let is_valid = larger.is_power_of_two() && larger <= MAX_CYCLE_BUFFER;
            is_valid.then_some(larger).ok_or_else(|| socket.protocol_error(&theirs))
        };
        let CycleBuffer { bytes, line } = CycleBuffer::DEFAULT;
        let cycle = CycleBuffer { bytes: larger(bytes)?, line: larger(line)? };

        // The MTU goes as an `enum ibv_mtu`.
        let ours = format!("{}\0", mtu.bytes().ilog2() - 7);
        let code = socket.exchange(ours, |socket| socket.receive("#\0"))?;
        let theirs = char::from(code[0]).to_digit(10).and_then(|code| Mtu::from_bytes(128 << code));
        let mtu = mtu.min(theirs.ok_or_else(|| socket.protocol_error(&code))?);
        let peer = Self { plan, socket, is_ours, is_running: false };
        let ooo_dp = OOO_DP_FLAGS.iter().find(|(since, _)| version >= *since);
        let ooo_dp_flag = ooo_dp.filter(|_| plan.args.allow_ooo_dp()).map(|(_, flag)| *flag);
        Ok((peer, Agreed { program, compares, ooo_dp_flag, cycle, mtu }))
    }

    /// This exchange is also the protocol's barrier.
    pub(super) fn exchange_dests(&mut self, ours: &Dest) -> Result<Dest> {
        let path = &self.plan.args.path;
        let theirs = match path.exchanges_by_cm() {
            true => self.exchange(ours.encode_struct(), Dest::receive_struct)?,
            false => self.exchange(ours.encode(), Dest::receive)?,
        };
        ensure!(
            path.rdma_cm || theirs.address.gid().is_some() == ours.address.gid().is_some(),
            "only one end uses a GID: give -x to both or to neither, on the same link layer"
        );
        Ok(theirs)
    }

    /// Exchanges bandwidth figures, one word at a time. The result is not checked.
    pub(super) fn exchange_reports(&mut self, ours: Bandwidth) -> Result<Bandwidth> {
        // Only the size, whose first byte is 0, can be told from a heartbeat.
        let size = self.exchange((ours.size as u64).to_be_bytes(), Socket::receive_bytes)?;
        let mut next = |word| self.socket.exchange(word, Socket::receive_bytes::<8>);
        let iterations = u64::from_be_bytes(next(ours.iterations.to_be_bytes())?);
        let mut figures = ours.figures(self.plan.unit);
        for figure in &mut figures {
            *figure = f64::from_be_bytes(next(figure.to_be_bytes())?);
        }
        // The peer's unit of bandwidth may not be ours, so only its peak-to-average ratio is used.
        let [peak, average, mpps] = figures;
        let peak = if average > 0.0 { mpps * 1e6 * peak / average } else { 0.0 };
        let size = u64::from_be_bytes(size) as usize;
        Ok(Bandwidth { size, iterations, peak, rate: mpps * 1e6 })
    }

    /// Like [`Socket::exchange`], but waits for a peer that is still running.
    fn exchange<T>(
        &mut self,
        ours: impl AsRef<[u8]>,
        receive: impl FnOnce(&mut Socket) -> Result<T>,
    ) -> Result<T> {
        let (plan, is_running) = (self.plan, std::mem::take(&mut self.is_running));
        let mut limit = plan.args.socket.timeout();
        if is_running {
            let has_own_pace = !plan.posts() || plan.args.run.bidirectional;
            if !self.is_ours && has_own_pace && plan.verb != Verb::Send {
                limit = plan.args.socket.timeout.unwrap_or(UPSTREAM_RUN);
            }
            limit += plan.duration;
        }
        // Only a run has heartbeats, so elsewhere they cannot put the time-out off.
        let heartbeats = is_running && self.is_ours;
        self.socket.exchange(ours, |socket| {
            wait_for_message(socket, limit, heartbeats)?;
            socket.deadline.restart();
            receive(socket)
        })
    }

    /// Sends a heartbeat, and reads the peer's without blocking.
    pub(super) fn heartbeat(&mut self) -> PeerState {
        if self.is_ours && self.socket.send([HEARTBEAT]).is_err() {
            return PeerState::Disconnected;
        }
        for _ in 0..MAX_HEARTBEATS {
            match self.socket.peek(Duration::ZERO) {
                Ok(None) => break,
                Ok(Some(HEARTBEAT)) if self.is_ours && self.socket.skip().is_ok() => {}
                Ok(Some(_)) => return PeerState::Finished,
                Err(_) => return PeerState::Disconnected,
            }
        }
        PeerState::Running
    }

    /// Waits for the peer to leave a run of `--run_infinitely`. Returns `true` if it has begun the
    /// closing exchanges instead, as perftest does when it is interrupted.
    pub(super) fn outlast(&mut self) -> Result<bool> {
        let flags = &self.plan.args.socket;
        // perftest sends no heartbeats, so only the user can say how long is too long.
        let limit = if self.is_ours { flags.timeout() } else { flags.timeout.unwrap_or(YEAR) };
        match wait_for_message(&mut self.socket, limit, self.is_ours) {
            Err(_) if self.socket.peek(Duration::ZERO).is_err() => Ok(false),
            waited => waited.map(|()| true),
        }
    }

    /// Keeps our QP alive until a peer that has no closing exchange has finished.
    pub(super) fn linger(&mut self) {
        // Our own run is complete, so an error does not matter.
        let _ = self.socket.peek(self.plan.args.socket.timeout());
    }
}

/// Returns once the start of a message can be read.
fn wait_for_message(socket: &mut Socket, limit: Duration, heartbeats: bool) -> Result<()> {
    let (peer, mut deadline) = (socket.peer, Deadline::new(limit));
    while let Some(left) = deadline.left() {
        match socket.peek(left) {
            Ok(None) => {}
            Ok(Some(HEARTBEAT)) if heartbeats => {
                socket.skip().with_context(|| format!("lost {peer}"))?;
                deadline.restart();
            }
            Ok(Some(_)) => return Ok(()),
            Err(_) => bail!("{peer} hung up before the end: see what it printed, and {SAME_FLAGS}"),
        }
    }
    bail!("{peer} was silent for {limit:?}: {SAME_FLAGS}, or raise --timeout")
}
