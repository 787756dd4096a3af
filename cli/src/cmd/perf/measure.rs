//! The timed loops.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::Connection;
use super::figures::{self, Bandwidth, Mark};
use super::plan::{Length, Plan, Verb};
use super::queues::{Counts, Queues, Verbs};
use super::watch::Watch;

/// Times a run of `-D` from its first message, and counts those between the margins.
struct Stopwatch {
    duration: Duration,
    margin: Duration,
    start: Option<Instant>,
    opened: Option<(u64, Instant)>,
    sample: Option<(u64, Duration)>,
}

impl Stopwatch {
    fn new(duration: Duration, margin: Duration) -> Self {
        Self { duration, margin, start: None, opened: None, sample: None }
    }

    /// Once the run is over, gives the messages that were counted, and their time.
    fn read(&mut self, messages: u64) -> Option<(u64, Duration)> {
        let now = (messages > 0).then(Instant::now)?;
        let elapsed = now - *self.start.get_or_insert(now);
        if elapsed < self.margin {
            return None;
        }
        let &mut (before, opened) = self.opened.get_or_insert((messages, now));
        if self.sample.is_none() && elapsed >= self.duration - self.margin && messages > before {
            self.sample = Some((messages - before, now - opened));
        }
        self.sample.filter(|_| elapsed >= self.duration)
    }
}

/// Gives this end's figures: of what it sends, or if it only receives, of that.
pub(super) fn bandwidth<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    size: usize,
) -> Result<Bandwidth> {
    let (iterations, rate, peak) = match plan.length {
        Length::Iterations(iters) => stream(plan, queues, watch, iters)?,
        Length::Timed { duration, margin } => {
            let (messages, time) =
                stream_for(plan, queues, watch, Stopwatch::new(duration, margin))?;
            (messages, messages as f64 / time.as_secs_f64(), 0.0)
        }
    };
    Ok(Bandwidth { size, iterations, rate, peak })
}

/// Gives the messages, and their average and peak rates.
fn stream<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    iters: u64,
) -> Result<(u64, f64, f64)> {
    let total = iters * plan.qps as u64;
    let [to_send, to_receive] = [plan.posts(), plan.receives()].map(|does| total * u64::from(does));
    let may_lose = plan.args.run.connection != Connection::Rc;
    let seeks_peak = plan.posts() && plan.seeks_peak();
    let mut marks = Vec::with_capacity(if seeks_peak { total as usize + 1 } else { 1 });
    let mark = |counts: Counts| Mark {
        time: Instant::now(),
        posted: counts.posted,
        completed: if to_send > 0 { counts.completed } else { counts.received },
    };
    marks.push(mark(queues.counts));
    let (mut first, mut last, mut has_room) = (None, marks[0], true);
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
            if to_send == 0 || has_room && (seeks_peak || sent) {
                last = mark(counts);
                first.get_or_insert(last);
                marks.extend(seeks_peak.then_some(last));
            }
            watch.advance(counts.completed.max(counts.received));
            if sent && counts.received >= to_receive {
                break;
            }
        } else if may_lose
            && before.completed == to_send
            && before.received > 0
            && watch.has_run_dry()
        {
            break;
        } else {
            watch.idle(queues)?;
        }
    }
    // A receiver does not know when the first message left, so it counts from its arrival.
    let start = first.filter(|first| to_send == 0 && first.completed < last.completed);
    let start = start.unwrap_or(marks[0]);
    let rate = (last.completed - start.completed) as f64 / (last.time - start.time).as_secs_f64();
    Ok((last.completed, rate, figures::peak(&marks)))
}

/// It leaves requests outstanding, since by its end the peer may have stopped receiving.
fn stream_for<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    mut stopwatch: Stopwatch,
) -> Result<(u64, Duration)> {
    loop {
        if plan.posts() {
            queues.post(u64::MAX)?;
        }
        let polled = queues.poll()?;
        let messages = queues.counts.completed + queues.counts.received;
        match stopwatch.read(messages) {
            Some(sample) => return Ok(sample),
            None if polled => watch.advance(messages),
            None => watch.idle(queues)?,
        }
    }
}

/// Gives the nanoseconds from each request to the next.
pub(super) fn round_trips<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    iters: u64,
) -> Result<Vec<u64>> {
    // Filled now, so that no page fault lands in a sample.
    let mut times = vec![u64::MAX; iters as usize];
    let start = Instant::now();
    for (round, time) in (1..).zip(&mut times) {
        let stamp = || *time = start.elapsed().as_nanos() as u64;
        round_trip(plan, queues, watch, round, stamp, || false)?;
    }
    for index in 1..times.len() {
        times[index - 1] = times[index] - times[index - 1];
    }
    times.pop();
    Ok(times)
}

/// Gives the round trips between the margins, and their time.
pub(super) fn round_trips_for<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    duration: Duration,
    margin: Duration,
) -> Result<(u64, Duration)> {
    let (mut stopwatch, mut done) = (Stopwatch::new(duration, margin), 0);
    loop {
        // The peer stops by its own clock, so the last answer may never come.
        let is_over = || stopwatch.read(done).is_some();
        done += u64::from(round_trip(plan, queues, watch, done + 1, || (), is_over)?);
        if let Some(sample) = stopwatch.read(done) {
            return Ok(sample);
        }
    }
}

/// Plays one round, and calls `stamp` just before its request. Gives `false` if it gave up.
#[inline]
fn round_trip<T: Verbs>(
    plan: &Plan,
    queues: &mut Queues<T>,
    watch: &mut Watch,
    round: u64,
    stamp: impl FnOnce(),
    mut give_up: impl FnMut() -> bool,
) -> Result<bool> {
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
                watch.advance(round - u64::from(!for_request));
                return Ok(true);
            }
            if !queues.poll()? {
                if give_up() {
                    return Ok(false);
                }
                watch.idle(queues)?;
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
