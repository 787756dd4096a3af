//! What goes on beside a run: its time-out, a look at the peer's socket, and the progress line.
//!
//! The last two need system calls, so a second thread sees to them.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::handshake::{Peer, SAME, Sign};
use super::plan::Plan;
use super::queues::{Queues, Verbs};
use crate::common::wait::Patience;

const TICK: Duration = Duration::from_millis(100);
/// What the peer sent before it finished or left has arrived by then.
const SETTLE: Duration = Duration::from_secs(2);
/// A shorter run shows no progress.
const LONG_RUN: Duration = Duration::from_millis(500);
const ERASE_LINE: &str = "\r\x1b[K";

#[derive(Default)]
struct News {
    messages: AtomicU64,
    peer_has_finished: AtomicBool,
    peer_is_gone: AtomicBool,
}

pub(super) struct Watch<'a> {
    news: &'a News,
    patience: Patience,
    is_idle: bool,
}

impl Watch<'_> {
    /// Notes that something has happened, and that `messages` are done.
    #[inline]
    pub(super) fn advance(&mut self, messages: u64) {
        self.news.messages.store(messages, Relaxed);
        self.is_idle = false;
    }

    /// Lets a moment pass in which nothing has happened. Fails once the peer is gone or too late.
    pub(super) fn idle<T: Verbs>(&mut self, queues: &mut Queues<T>) -> Result<()> {
        if !std::mem::replace(&mut self.is_idle, true) {
            self.patience.restart();
        }
        let timeout = self.patience.timeout();
        let in_time = match queues.sleep(TICK.min(timeout))? {
            true => self.patience.left().is_some(),
            false => self.patience.pause(),
        };
        if self.news.peer_is_gone.load(Relaxed) {
            let may_end = in_time && self.patience.waited() < SETTLE;
            ensure!(may_end, "the peer hung up before the end: see what it printed, and {SAME}");
        }
        ensure!(in_time, "nothing came from the peer for {timeout:?}: {SAME}, or raise --timeout");
        Ok(())
    }

    /// Whether messages that may have been lost are no longer worth waiting for.
    pub(super) fn has_run_dry(&self) -> bool {
        let half = self.patience.timeout() / 2;
        let limit = if self.news.peer_has_finished.load(Relaxed) { half.min(SETTLE) } else { half };
        self.is_idle && self.patience.waited() >= limit
    }
}

/// Calls `run`, which the progress line shows as `label`.
pub(super) fn watched<R>(
    plan: &Plan,
    peer: &mut Peer,
    label: &str,
    run: impl FnOnce(&mut Watch) -> Result<R>,
) -> Result<R> {
    let news = &News::default();
    let patience = Patience::new(plan.args.socket.timeout());
    let result = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        let watcher = move || keep_watch(plan, peer, label, news, &ended);
        thread::Builder::new().spawn_scoped(scope, watcher).context("cannot start a thread")?;
        run(&mut Watch { news, patience, is_idle: false })
    });
    result.with_context(|| format!("{label}, after {} messages", news.messages.load(Relaxed)))
}

fn keep_watch(plan: &Plan, peer: &mut Peer, label: &str, news: &News, ended: &Receiver<()>) {
    let (start, is_terminal, mut has_drawn) = (Instant::now(), io::stderr().is_terminal(), false);
    // The run is worth more than its progress line, so a failure to draw is ignored.
    let draw = |text: &str| drop(io::stderr().write_all(format!("{ERASE_LINE}{text}").as_bytes()));
    loop {
        match peer.pulse() {
            Sign::Nothing => {}
            Sign::Finished => news.peer_has_finished.store(true, Relaxed),
            Sign::Gone => news.peer_is_gone.store(true, Relaxed),
        }
        if is_terminal && start.elapsed() >= LONG_RUN {
            let done = news.messages.load(Relaxed);
            let share = match plan.messages() {
                Some(messages) => done as f64 / messages as f64,
                None => start.elapsed().div_duration_f64(plan.duration()),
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
