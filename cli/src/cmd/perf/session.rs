//! One connection, from its keys to its closing swap. The order of the swaps is perftest's.

use anyhow::{Result, ensure};

use super::figures::{Bandwidth, Latency, Row, TimedLatency};
use super::handshake::{Peer, SAME};
use super::key::Key;
use super::measure;
use super::plan::{Length, Plan, Verb};
use super::queues::{Queues, Verbs};
use super::report::Table;
use super::watch::{Watch, watched};

pub(super) struct Session<'a, T: Verbs> {
    plan: &'a Plan<'a>,
    table: &'a Table<'a>,
    queues: Queues<'a, T>,
    peer: Peer<'a>,
    /// The first key of each end, which a barrier swaps again.
    keys: [Key; 2],
}

impl<'a, T: Verbs> Session<'a, T> {
    pub(super) fn connect(
        plan: &'a Plan,
        table: &'a Table,
        mut queues: Queues<'a, T>,
        mut peer: Peer<'a>,
    ) -> Result<Self> {
        let ours = queues.keys();
        let swap_all = |peer: &mut Peer| -> Result<Vec<Key>> {
            ours.iter().map(|key| peer.swap_keys(key)).collect()
        };
        if plan.is_latency && plan.verb != Verb::Send {
            peer.swap_keys(&ours[0])?;
        }
        let theirs = swap_all(&mut peer)?;
        in_step(!theirs[1..].contains(&theirs[0]))?;
        queues.connect(&theirs, peer.mtu)?;
        if plan.verb == Verb::Send {
            in_step(peer.swap_keys(&ours[0])? == theirs[0])?;
        }
        in_step(swap_all(&mut peer)? == theirs)?;
        table.addresses(&ours, &theirs)?;
        let mut session = Self { plan, table, queues, peer, keys: [ours[0], theirs[0]] };
        if plan.verb != Verb::Send {
            session.barrier()?;
        }
        Ok(session)
    }

    fn barrier(&mut self) -> Result<()> {
        in_step(self.peer.swap_keys(&self.keys[0])? == self.keys[1])
    }

    /// Runs each size, and closes the connection.
    pub(super) fn run(mut self) -> Result<Vec<Row>> {
        let (plan, sizes) = (self.plan, self.plan.sizes(self.peer.mtu)?);
        self.table.heading()?;
        let mut rows = Vec::new();
        for &size in sizes.iter().filter(|_| plan.posts() || plan.receives()) {
            self.queues.begin(size)?;
            if plan.verb == Verb::Send || plan.args.run.bidirectional {
                self.barrier()?;
            }
            let row = if plan.is_latency { self.latency(size) } else { self.bandwidth(size) }?;
            self.table.row(&row)?;
            rows.push(row);
        }
        self.peer.allow_for_run();
        if !plan.is_latency && !plan.is_mutual() && plan.verb != Verb::Send {
            self.barrier()?;
            self.share(&mut rows, sizes.len())?;
        }
        if plan.is_latency && plan.verb == Verb::Write && !self.peer.is_ours {
            self.peer.linger();
        } else {
            self.barrier()?;
        }
        self.table.footer(&rows)?;
        Ok(rows)
    }

    fn timed<R>(
        &mut self,
        size: usize,
        run: impl FnOnce(&Plan, &mut Queues<T>, &mut Watch) -> Result<R>,
    ) -> Result<R> {
        let Self { plan, queues, peer, .. } = self;
        let label = format!("{} of {size} bytes", super::args::name(plan.args.test));
        let result = watched(plan, peer, &label, |watch| run(plan, queues, watch));
        peer.allow_for_run();
        result
    }

    fn bandwidth(&mut self, size: usize) -> Result<Row> {
        let (run, is_send) = (&self.plan.args.run, self.plan.verb == Verb::Send);
        let mut row =
            self.timed(size, |plan, queues, watch| measure::bandwidth(plan, queues, watch, size))?;
        if run.all && run.bidirectional && !is_send {
            self.barrier()?;
        }
        // Under -D, each end of `send_bw` has counted both directions itself.
        if run.bidirectional && !(is_send && run.duration.is_some()) {
            row = row.plus(self.peer.swap_reports(row, self.table.unit)?.checked()?);
        }
        if run.all && is_send {
            self.barrier()?;
        }
        if let Some(sent) = self.plan.messages().filter(|_| self.plan.receives()) {
            self.table.losses(size, sent, self.queues.counts.received)?;
        }
        Ok(Row::Bandwidth(row))
    }

    fn latency(&mut self, size: usize) -> Result<Row> {
        // Sends and writes go there and back, and are reported one way.
        let legs = if self.plan.verb.fetches() { 1.0 } else { 2.0 };
        match self.plan.length {
            Length::Iterations(iters) => {
                let mut samples = self.timed(size, |plan, queues, watch| {
                    measure::round_trips(plan, queues, watch, iters)
                })?;
                let micros = |nanos| nanos as f64 / 1e3 / legs;
                let output = &self.plan.args.output;
                if output.report_unsorted {
                    self.table.samples(samples.iter().copied().map(micros))?;
                }
                samples.sort_unstable();
                if output.report_histogram {
                    self.table.samples(samples.iter().copied().map(micros))?;
                }
                Ok(Row::Latency(Latency::new(size, &samples, micros)))
            }
            Length::Timed { duration, margin } => {
                let (iterations, time) = self.timed(size, |plan, queues, watch| {
                    measure::round_trips_for(plan, queues, watch, duration, margin)
                })?;
                let rate = iterations as f64 / time.as_secs_f64();
                let average = 1e6 / rate / legs;
                Ok(Row::TimedLatency(TimedLatency { size, iterations, average, rate }))
            }
        }
    }

    /// Gives a server that has measured nothing the client's rows. perftest passes on only the last.
    fn share(&mut self, rows: &mut Vec<Row>, sizes: usize) -> Result<()> {
        let first = if self.peer.is_ours { 0 } else { sizes - 1 };
        for index in first..sizes {
            if let Some(&Row::Bandwidth(ours)) = rows.get(index) {
                self.peer.swap_reports(ours, self.table.unit)?;
            } else {
                let theirs = self.peer.swap_reports(Bandwidth::default(), self.table.unit)?;
                let row = Row::Bandwidth(theirs.checked()?);
                self.table.row(&row)?;
                rows.push(row);
            }
        }
        Ok(())
    }
}

fn in_step(holds: bool) -> Result<()> {
    ensure!(holds, "the peer's QPs are not those of this test and -q: {SAME}");
    Ok(())
}
