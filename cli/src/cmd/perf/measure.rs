//! The timed loops.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::Connection;
use super::monitor::Monitor;
use super::plan::{Plan, Verb};
use super::queues::{Counts, Post, Queues};
use super::stats::{self, Bandwidth, Sample};

/// Times a run of `-D` from its first message, and counts those between the margins.
#[derive(Default)]
struct Stopwatch {
    start: Option<Instant>,
    /// The count and the time at the end of the first margin.
    opened: Option<(u64, Instant)>,
    result: Option<(u64, Duration)>,
}

impl Stopwatch {
    /// Once the run is over, returns the messages that were counted, and their time.
    fn read(&mut self, plan: &Plan, messages: u64) -> Option<(u64, Duration)> {
        let now = (messages > 0).then(Instant::now)?;
        let elapsed = now - *self.start.get_or_insert(now);
        if elapsed < plan.margin {
            return None;
        }
        let &mut (before, opened) = self.opened.get_or_insert((messages, now));
        if self.result.is_none() && elapsed >= plan.duration - plan.margin && messages > before {
            self.result = Some((messages - before, now - opened));
        }
        self.result.filter(|_| elapsed >= plan.duration)
    }
}

/// Measures `iters` messages on each QP: those that this end sends, or else those that it receives.
pub(super) fn stream<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
    iters: u64,
) -> Result<Bandwidth> {
    let plan = queues.plan;
    let total = iters * plan.qps as u64;
    let [to_send, to_receive] = [plan.posts(), plan.receives()].map(|does| total * u64::from(does));
    let may_lose = plan.args.run.connection != Connection::Rc;
    let measures_peak = plan.posts() && plan.measures_peak();
    let mut samples = Vec::with_capacity(if measures_peak { total as usize + 1 } else { 1 });
    let sample = |counts: Counts| Sample {
        time: Instant::now(),
        posted: counts.posted,
        completed: if to_send > 0 { counts.completed } else { counts.received },
    };
    samples.push(sample(queues.counts));
    let (mut first, mut last, mut has_room) = (None, samples[0], true);
    loop {
        let before = queues.counts;
        if has_room && before.posted < to_send {
            queues.post(iters)?;
        }
        has_room = false;
        if queues.poll()? {
            let counts = queues.counts;
            has_room = counts.completed > before.completed;
            let sent = counts.completed == to_send;
            if to_send == 0 || has_room && (measures_peak || sent) {
                last = sample(counts);
                first.get_or_insert(last);
                samples.extend(measures_peak.then_some(last));
            }
            monitor.advance(counts.completed.max(counts.received));
            if sent && counts.received >= to_receive {
                break;
            }
        } else if may_lose
            && before.completed == to_send
            && before.received > 0
            && monitor.rest_is_lost(&queues.waiter.deadline)
        {
            break;
        } else {
            monitor.idle(queues)?;
        }
    }
    // A receiver does not know when the first message left, so it counts from its arrival.
    let start = first.filter(|first| to_send == 0 && first.completed < last.completed);
    let start = start.unwrap_or(samples[0]);
    let rate = (last.completed - start.completed) as f64 / (last.time - start.time).as_secs_f64();
    Ok(Bandwidth {
        size: queues.size,
        iterations: last.completed,
        rate,
        peak: stats::peak(&samples),
    })
}

/// Measures a run of `-D`. Requests stay outstanding, since the peer may have stopped receiving.
pub(super) fn stream_timed<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
) -> Result<Bandwidth> {
    let (plan, mut stopwatch) = (queues.plan, Stopwatch::default());
    loop {
        if plan.posts() {
            queues.post(u64::MAX)?;
        }
        let polled = queues.poll()?;
        let messages = queues.counts.completed + queues.counts.received;
        match stopwatch.read(plan, messages) {
            Some((iterations, time)) => {
                let rate = iterations as f64 / time.as_secs_f64();
                return Ok(Bandwidth { size: queues.size, iterations, rate, peak: 0.0 });
            }
            None if polled => monitor.advance(messages),
            None => monitor.idle(queues)?,
        }
    }
}

/// Passes the bandwidth of each period of `-D` to `report`. It ends only with an error, or at a
/// receiver whose sender has left.
pub(super) fn stream_infinitely<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
    mut report: impl FnMut(Bandwidth) -> Result<()>,
) -> Result<()> {
    let (plan, mut before, mut start) = (queues.plan, 0, Instant::now());
    loop {
        if plan.posts() {
            queues.post(u64::MAX)?;
        }
        let polled = queues.poll()?;
        let (messages, time) = (queues.counts.completed + queues.counts.received, start.elapsed());
        if polled {
            monitor.advance(messages);
        } else if !plan.posts() && monitor.peer_has_left() {
            return Ok(());
        } else {
            monitor.idle(queues)?;
        }
        if time >= plan.duration {
            let iterations = messages - before;
            let rate = iterations as f64 / time.as_secs_f64();
            report(Bandwidth { size: queues.size, iterations, rate, peak: 0.0 })?;
            (before, start) = (messages, start + time);
        }
    }
}

/// Under `--perform_warm_up`, fills each send queue once and waits for it to empty.
pub(super) fn warm_up<T: Post>(queues: &mut Queues<T>, monitor: &mut Monitor) -> Result<()> {
    let plan = queues.plan;
    // A SEND would be counted by its receiver.
    if plan.args.run.perform_warm_up && plan.verb != Verb::Send {
        stream(queues, monitor, plan.tx_depth as u64)?;
        queues.begin(queues.size)?;
    }
    Ok(())
}

/// Returns the nanoseconds from each request to the next.
pub(super) fn round_trips<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
    iters: u64,
) -> Result<Vec<u64>> {
    // The vector is filled now, so that no page fault lands in a sample.
    let mut times = vec![u64::MAX; iters as usize];
    let start = Instant::now();
    for (round, time) in (1..).zip(&mut times) {
        let stamp = || *time = start.elapsed().as_nanos() as u64;
        round_trip(queues, monitor, round, stamp, || false)?;
    }
    for index in 1..times.len() {
        times[index - 1] = times[index] - times[index - 1];
    }
    times.pop();
    Ok(times)
}

/// Returns the round trips between the margins of `-D`, and their time.
pub(super) fn round_trips_timed<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
) -> Result<(u64, Duration)> {
    let (plan, mut stopwatch, mut done) = (queues.plan, Stopwatch::default(), 0);
    loop {
        // The peer stops by its own clock, so the last answer may never come.
        let is_over = || stopwatch.read(plan, done).is_some();
        done += u64::from(round_trip(queues, monitor, done + 1, || (), is_over)?);
        if let Some(result) = stopwatch.read(plan, done) {
            return Ok(result);
        }
    }
}

/// Runs one round, and calls `stamp` just before its request. Returns `false` if it gave up.
#[inline]
fn round_trip<T: Post>(
    queues: &mut Queues<T>,
    monitor: &mut Monitor,
    round: u64,
    stamp: impl FnOnce(),
    mut give_up: impl FnMut() -> bool,
) -> Result<bool> {
    let plan = queues.plan;
    // In perftest's `write_lat` it is the server that starts.
    let starts = plan.is_client != (plan.verb == Verb::Write);
    let mut wait = |queues: &mut Queues<T>, for_request: bool, for_peer: bool| -> Result<bool> {
        loop {
            let has_heard = match plan.verb {
                Verb::Send if for_peer => queues.counts.received >= round,
                Verb::Write if for_peer => queues.flag()? == round as u8,
                _ => true,
            };
            if has_heard && (!for_request || queues.counts.completed == round) {
                monitor.advance(round - u64::from(!for_request));
                return Ok(true);
            }
            if !queues.poll()? {
                if give_up() {
                    return Ok(false);
                }
                monitor.idle(queues)?;
            }
        }
    };
    if !starts && !wait(queues, false, true)? {
        return Ok(false);
    }
    stamp();
    if plan.verb == Verb::Write {
        queues.set_flag(round as u8)?;
    }
    queues.post(round)?;
    wait(queues, true, starts)
}
