//! One connection, from the exchange of addresses to the last barrier, in perftest's order.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::rdmacm::Connection;

use super::cpu::CpuTimes;
use super::dest::Dest;
use super::handshake::{Peer, SAME_FLAGS};
use super::measure;
use super::monitor::monitored;
use super::plan::{Plan, Verb};
use super::queues::{Post, Queues};
use super::report::Table;
use super::stats::{Bandwidth, Latency, Row, Stats};

/// Under `-R`, the longest wait for perftest's last write. Some versions never disconnect first.
const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Session<'a, T: Post> {
    plan: &'a Plan<'a>,
    queues: Queues<'a, T>,
    peer: Peer<'a>,
    /// The peer's first QP, which each barrier must name again.
    first: Dest,
    /// Those of the QPs, under `-R`.
    connections: Vec<Connection>,
    /// Under `--report-both`, this end's and the peer's part of the last size's bandwidth.
    directions: Option<[Bandwidth; 2]>,
}

impl<'a, T: Post> Session<'a, T> {
    pub(super) fn connect(
        mut queues: Queues<'a, T>,
        mut peer: Peer<'a>,
        connections: Vec<Connection>,
    ) -> Result<Self> {
        let (plan, ours) = (queues.plan, queues.dests.clone());
        let exchange_all = |peer: &mut Peer| -> Result<Vec<Dest>> {
            ours.iter().map(|dest| peer.exchange_dests(dest)).collect()
        };
        if plan.is_latency && plan.verb != Verb::Send {
            peer.exchange_dests(&ours[0])?;
        }
        let theirs = exchange_all(&mut peer)?;
        ensure_same_qps(!theirs[1..].contains(&theirs[0]))?;
        queues.connect(&theirs)?;
        let mut session =
            Self { plan, queues, peer, first: theirs[0], connections, directions: None };
        if plan.verb == Verb::Send {
            session.barrier()?;
        }
        ensure_same_qps(exchange_all(&mut session.peer)? == theirs)?;
        Table(plan).addresses(&ours, &theirs)?;
        if plan.verb != Verb::Send {
            session.barrier()?;
        }
        Ok(session)
    }

    fn barrier(&mut self) -> Result<()> {
        ensure_same_qps(self.peer.exchange_dests(&self.queues.dests[0])? == self.first)
    }

    /// Runs each size, and closes the connection.
    pub(super) fn run(mut self) -> Result<Vec<Row>> {
        let (plan, sizes) = (self.plan, self.plan.sizes(self.queues.settings.mtu)?);
        Table(plan).heading()?;
        let (mut rows, mut bandwidths) = (Vec::new(), Vec::new());
        let mut cpu = plan.args.output.cpu_util.then(CpuTimes::now).transpose()?;
        let mut print = |row| {
            let row = Row { cpu_util: cpu.as_mut().map(CpuTimes::lap).transpose()?, ..row };
            Table(plan).row(&row).map(|()| row)
        };
        if plan.args.run.run_infinitely {
            self.run_infinitely(sizes[0], |bandwidth| print(bandwidth.row(plan.unit)).map(drop))?;
            return Ok(rows);
        }
        let mut add = |row| print(row).map(|row| rows.push(row));
        for &size in sizes.iter().filter(|_| plan.posts() || plan.receives()) {
            self.queues.begin(size)?;
            if plan.verb == Verb::Send || plan.args.run.bidirectional {
                self.barrier()?;
            }
            if plan.is_latency {
                add(self.latency(size)?)?;
            } else {
                let bandwidth = self.bandwidth(size)?;
                bandwidths.push(bandwidth);
                add(bandwidth.row(plan.unit))?;
            }
        }
        self.peer.is_running = true;
        if !plan.is_latency && !plan.both_post() && plan.verb != Verb::Send {
            self.barrier()?;
            // The server has measured nothing, so the client sends its rows. perftest exchanges
            // only the last.
            for index in if self.peer.is_ours { 0 } else { sizes.len() - 1 }..sizes.len() {
                let ours = bandwidths.get(index).copied();
                let theirs = self.peer.exchange_reports(ours.unwrap_or_default())?;
                if ours.is_none() {
                    add(checked(theirs)?.row(plan.unit))?;
                }
            }
        }
        if plan.is_latency && plan.verb == Verb::Write && !self.peer.is_ours {
            match self.connections.first_mut() {
                Some(connection) => _ = connection.wait_closed(LINGER),
                None => self.peer.linger(),
            }
        } else {
            self.barrier()?;
        }
        self.directions.map_or(Ok(()), |directions| Table(plan).directions(directions))?;
        Table(plan).footer(&rows)?;
        thread::sleep(Duration::from_secs(plan.args.run.wait_destroy.into()));
        Ok(rows)
    }

    /// Returns once the peer has left, if this end only serves it.
    fn run_infinitely(
        &mut self,
        size: usize,
        report: impl FnMut(Bandwidth) -> Result<()>,
    ) -> Result<()> {
        let plan = self.plan;
        if plan.posts() || plan.receives() {
            Table(plan).emulated()?;
            self.queues.begin(size)?;
            if plan.verb == Verb::Send {
                self.barrier()?;
            }
            monitored(&mut self.queues, &mut self.peer, |queues, monitor| {
                measure::warm_up(queues, monitor)?;
                measure::stream_infinitely(queues, monitor, report)
            })?;
        } else if self.peer.outlast()? {
            // perftest's last report is not a measurement.
            self.barrier()?;
            self.peer.exchange_reports(Bandwidth::default())?;
            self.barrier()?;
        }
        Table(plan).note(" The peer has ended the run.")
    }

    fn bandwidth(&mut self, size: usize) -> Result<Bandwidth> {
        let (plan, run, is_send) = (self.plan, &self.plan.args.run, self.plan.verb == Verb::Send);
        let mut ours = monitored(&mut self.queues, &mut self.peer, |queues, monitor| {
            measure::warm_up(queues, monitor)?;
            match plan.iters {
                Some(iters) => measure::stream(queues, monitor, iters),
                None => measure::stream_timed(queues, monitor),
            }
        })?;
        if run.all && run.bidirectional && !is_send {
            self.barrier()?;
        }
        // Under -D, each end of `send_bw` has counted both directions itself.
        if run.bidirectional && !(is_send && run.duration.is_some()) {
            let theirs = checked(self.peer.exchange_reports(ours)?)?;
            self.directions = plan.args.output.report_both.then_some([ours, theirs]);
            (ours.rate, ours.peak) = (ours.rate + theirs.rate, ours.peak + theirs.peak);
        }
        if run.all && is_send {
            self.barrier()?;
        }
        if let Some(sent) = plan.messages().filter(|_| plan.receives()) {
            Table(plan).losses(size, sent, self.queues.counts.received)?;
        }
        Ok(ours)
    }

    fn latency(&mut self, size: usize) -> Result<Row> {
        let Self { plan, queues, peer, .. } = self;
        // Sends and writes go there and back, and are reported one way.
        let legs = if plan.verb.fetches() { 1.0 } else { 2.0 };
        let per_microsecond = plan.time_unit.1;
        let Some(iterations) = plan.iters else {
            let (iterations, time) = monitored(queues, peer, measure::round_trips_timed)?;
            let tps_average = iterations as f64 / time.as_secs_f64();
            let stats = Stats::TimedLatency {
                t_avg: per_microsecond * 1e6 / tps_average / legs,
                tps_average,
            };
            return Ok(Row { size, iterations, stats, cpu_util: None });
        };
        let mut samples = monitored(queues, peer, |queues, monitor| {
            measure::round_trips(queues, monitor, iterations)
        })?;
        let in_unit = |nanos| per_microsecond * nanos as f64 / 1e3 / legs;
        if plan.args.output.report_unsorted {
            Table(plan).samples(samples.iter().copied().map(in_unit))?;
        }
        samples.sort_unstable();
        if plan.args.output.report_histogram {
            Table(plan).samples(samples.iter().copied().map(in_unit))?;
        }
        let stats = Stats::Latency(Latency::new(&samples, in_unit));
        Ok(Row { size, iterations, stats, cpu_util: None })
    }
}

fn ensure_same_qps(are_same: bool) -> Result<()> {
    ensure!(are_same, "the peer's QPs are not those of this test and -q: {SAME_FLAGS}");
    Ok(())
}

/// Checks that a peer's report can be printed.
fn checked(report: Bandwidth) -> Result<Bandwidth> {
    let has_rates = [report.rate, report.peak].iter().all(|rate| (0.0..1e15).contains(rate));
    let has_size = u32::try_from(report.size).is_ok_and(|size| size > 0);
    ensure!(has_rates && has_size, "the peer's report makes no sense: see what it printed");
    Ok(report)
}
