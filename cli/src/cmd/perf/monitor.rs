//! A run's time-out, its heartbeats and its progress line.
//!
//! The last two need system calls, so they run on a second thread.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::args::name;
use super::handshake::{Peer, PeerState, SAME_FLAGS};
use super::plan::Plan;
use super::queues::{Post, Queues};
use crate::common::wait::Deadline;

const TICK: Duration = Duration::from_millis(100);
/// The time within which the last messages of a peer that has finished or left will arrive.
const SETTLE: Duration = Duration::from_secs(2);
/// A shorter run shows no progress.
const LONG_RUN: Duration = Duration::from_millis(500);
const ERASE_LINE: &str = "\r\x1b[K";

/// What the two threads tell each other.
#[derive(Default)]
struct Status {
    messages: AtomicU64,
    peer_has_finished: AtomicBool,
    peer_has_disconnected: AtomicBool,
}

pub(super) struct Monitor<'a> {
    status: &'a Status,
    is_idle: bool,
}

impl Monitor<'_> {
    /// Records progress: `messages` are now done.
    #[inline]
    pub(super) fn advance(&mut self, messages: u64) {
        self.status.messages.store(messages, Relaxed);
        self.is_idle = false;
    }

    /// Waits a while after an empty poll. Fails once the peer has disconnected or timed out.
    pub(super) fn idle<T: Post>(
        &mut self,
        Queues { waiter, cq, .. }: &mut Queues<T>,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_idle, true) {
            waiter.deadline.restart();
        }
        let (in_time, timeout) = (waiter.idle(&mut [cq])?, waiter.deadline.timeout);
        if self.status.peer_has_disconnected.load(Relaxed) {
            let may_end = in_time && waiter.deadline.elapsed() < SETTLE;
            ensure!(
                may_end,
                "the peer hung up before the end: see what it printed, and {SAME_FLAGS}"
            );
        }
        ensure!(
            in_time,
            "nothing came from the peer for {timeout:?}: {SAME_FLAGS}, or raise --timeout"
        );
        Ok(())
    }

    pub(super) fn peer_has_left(&self) -> bool {
        self.status.peer_has_disconnected.load(Relaxed)
    }

    /// Whether the run has been idle for so long that the missing messages must be lost.
    pub(super) fn rest_is_lost(&self, deadline: &Deadline) -> bool {
        let half = deadline.timeout / 2;
        let limit =
            if self.status.peer_has_finished.load(Relaxed) { half.min(SETTLE) } else { half };
        self.is_idle && deadline.elapsed() >= limit
    }
}

/// Calls `run` on `queues`, with the second thread beside it.
pub(super) fn monitored<T: Post, R>(
    queues: &mut Queues<T>,
    peer: &mut Peer,
    run: impl FnOnce(&mut Queues<T>, &mut Monitor) -> Result<R>,
) -> Result<R> {
    let (plan, status) = (queues.plan, &Status::default());
    let label = &format!("{} of {} bytes", name(plan.args.test), queues.size);
    peer.is_running = true;
    let result = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        let background = move || tick(plan, peer, label, status, &ended);
        thread::Builder::new().spawn_scoped(scope, background).context("cannot start a thread")?;
        run(queues, &mut Monitor { status, is_idle: false })
    });
    result.with_context(|| format!("{label}, after {} messages", status.messages.load(Relaxed)))
}

/// Sends heartbeats and draws the progress line, until the sender of `ended` is dropped.
fn tick(plan: &Plan, peer: &mut Peer, label: &str, status: &Status, ended: &Receiver<()>) {
    let (start, is_terminal, mut has_drawn) = (Instant::now(), io::stderr().is_terminal(), false);
    // A failure to draw must not end the run.
    let draw = |text: &str| drop(io::stderr().write_all(format!("{ERASE_LINE}{text}").as_bytes()));
    loop {
        match peer.heartbeat() {
            PeerState::Running => {}
            PeerState::Finished => status.peer_has_finished.store(true, Relaxed),
            PeerState::Disconnected => status.peer_has_disconnected.store(true, Relaxed),
        }
        if is_terminal && !plan.args.run.run_infinitely && start.elapsed() >= LONG_RUN {
            let done = status.messages.load(Relaxed);
            let share = match plan.messages() {
                Some(messages) => done as f64 / messages as f64,
                None => start.elapsed().div_duration_f64(plan.duration),
            };
            draw(&format!(" {label}: {:.0}%, {done} messages", 100.0 * share.min(1.0)));
            has_drawn = true;
        }
        if ended.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    if has_drawn {
        draw("");
    }
}
