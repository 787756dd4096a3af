//! What a run is to do: the flags, checked against each other, with perftest's defaults filled in.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mlx5_direct::Mtu;

use super::args::{Args, Atomic, Connection, Figure, Test, name};
use super::cpu;
use super::stats::Unit;

/// The sizes of `-a` are these powers of two.
const SWEEP: std::ops::RangeInclusive<u32> = 1..=23;
const ATOMIC_BYTES: u32 = 8;
/// The statistics drop two samples, and the first message yields none.
const MIN_ITERS: u32 = 5;
/// Each sample takes 8 bytes.
const MAX_SAMPLES: u32 = 100_000_000;
const MAX_QPS: u32 = 16384;
/// Above this size perftest signals every request.
const MODERATED_BYTES: usize = 8192;
/// Longer runs have no peak, as in perftest.
const PEAK_ITERS: u64 = 20_000;
const PEAK_MESSAGES: u64 = 1 << 20;
const RX_DEPTH: u64 = 512;
/// UC and UD have no flow control, so a message that finds no receive is lost.
const UNRELIABLE_RX_DEPTH: u64 = 16_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Send,
    Write,
    Read,
    Atomic(Atomic),
}

impl Verb {
    /// Whether the responder's device answers with data.
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic(_))
    }
}

/// perftest's cycle buffer: small messages use the cache lines of one page in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CycleBuffer {
    pub(super) bytes: usize,
    pub(super) line: usize,
}

impl CycleBuffer {
    pub(super) const DEFAULT: Self = Self { bytes: 4096, line: 64 };
}

#[derive(Debug)]
pub(super) struct Plan<'a> {
    pub(super) args: &'a Args,
    pub(super) verb: Verb,
    pub(super) is_latency: bool,
    /// Whether this end has the client's part in the test, which `--reversed` gives to the server.
    pub(super) is_client: bool,
    pub(super) unit: Unit,
    /// The unit of latency, and how many of it make a microsecond.
    pub(super) time_unit: (&'static str, f64),
    /// The messages on each QP, or `None` under `-D`.
    pub(super) iters: Option<u64>,
    /// The value of `-D`, or zero, and the time at each end of it that is not measured.
    pub(super) duration: Duration,
    pub(super) margin: Duration,
    /// The one size, or the largest of a sweep. A datagram may have to be smaller.
    size: usize,
    pub(super) qps: usize,
    pub(super) tx_depth: usize,
    pub(super) rx_depth: usize,
    pub(super) post_list: usize,
    pub(super) recv_post_list: usize,
    pub(super) cq_mod: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self> {
        let Args { test, run, queues, .. } = args;
        let verb = match test {
            Test::SendLat | Test::SendBw => Verb::Send,
            Test::WriteLat | Test::WriteBw => Verb::Write,
            Test::ReadLat | Test::ReadBw => Verb::Read,
            Test::AtomicLat | Test::AtomicBw => Verb::Atomic(run.atomic_type),
        };
        let is_latency = name(*test).ends_with("_lat");
        check_flags(args, verb, is_latency)?;
        let size = match verb {
            Verb::Atomic(_) => ATOMIC_BYTES,
            _ if run.all => 1 << SWEEP.end(),
            _ => run.size.unwrap_or(if is_latency { 2 } else { 65536 }),
        } as usize;
        let duration = run.duration.unwrap_or_default();
        let margin = run.margin.map_or(duration / 4, |secs| Duration::from_secs(secs.into()));
        let iters = run.iters.unwrap_or(if *test == Test::WriteBw { 5000 } else { 1000 });
        if run.duration.is_some() {
            ensure!(
                2 * margin < duration,
                "-f leaves nothing of -D to measure: use less than half"
            );
        } else {
            ensure!(iters >= MIN_ITERS, "-n {iters} is too few: use {MIN_ITERS} or more");
            ensure!(
                !is_latency || iters <= MAX_SAMPLES,
                "a latency test keeps each sample: use -n {MAX_SAMPLES} or less, or -D"
            );
        }
        let iters = run.duration.is_none().then_some(iters.into());
        let most = iters.unwrap_or(u64::MAX);

        let tx_depth = if is_latency { 1 } else { most.min(queues.tx_depth.into()) as usize };
        let post_list = queues.post_list as usize;
        ensure!(post_list <= tx_depth, "-l {post_list} is above -t or -n: use {tx_depth} or less");
        let large = size > MODERATED_BYTES && !run.all && run.connection != Connection::Ud;
        let cq_mod = match queues.cq_mod {
            Some(asked) => asked as usize,
            None if post_list > 1 => post_list,
            None if large && !queues.events => 1,
            None => 100,
        };
        let cq_mod = cq_mod.min(tx_depth);
        // Otherwise a full send queue could hold no signalled request.
        ensure!(
            post_list == 1 || post_list.is_multiple_of(cq_mod),
            "-l {post_list} is not a multiple of -Q {cq_mod}: leave -Q out"
        );

        let may_lose = run.connection != Connection::Rc && !is_latency && run.qps == 1;
        let default = if may_lose { UNRELIABLE_RX_DEPTH } else { RX_DEPTH };
        let rx_depth = queues.rx_depth.map_or(default, u64::from);
        let rx_depth = rx_depth.min(most.saturating_mul(run.qps.into())) as usize;
        let recv_post_list = queues.recv_post_list as usize;
        ensure!(
            recv_post_list <= rx_depth,
            "--recv_post_list {recv_post_list} is above -r or -n: use {rx_depth} or less"
        );
        Ok(Self {
            args,
            verb,
            is_latency,
            is_client: args.socket.is_client() != run.reversed,
            time_unit: match args.output.report_cycles {
                true => ("cycles", cpu::cycles_per_microsecond()),
                false => ("usec", 1.0),
            },
            unit: if args.output.report_gbits { Unit::Gigabits } else { Unit::Mebibytes },
            iters,
            duration,
            margin,
            size,
            qps: run.qps as usize,
            tx_depth,
            rx_depth,
            post_list,
            recv_post_list,
            cq_mod,
        })
    }

    /// Returns the largest message on a path of this MTU.
    pub(super) fn largest(&self, mtu: Mtu) -> Result<usize> {
        let (run, fits) = (&self.args.run, mtu.bytes() as usize);
        if run.connection != Connection::Ud || self.size <= fits {
            return Ok(self.size);
        }
        ensure!(
            run.all || run.size.is_none(),
            "a datagram of {} bytes is above the MTU: use -s {fits} or less",
            self.size
        );
        Ok(fits)
    }

    pub(super) fn sizes(&self, mtu: Mtu) -> Result<Vec<usize>> {
        let largest = self.largest(mtu)?;
        Ok(match self.args.run.all {
            true => SWEEP.map(|power| 1 << power).filter(|&size| size <= largest).collect(),
            false => vec![largest],
        })
    }

    pub(super) fn default_inline(&self) -> usize {
        match (self.is_latency, self.verb, self.args.run.connection) {
            (true, Verb::Write, _) => 220,
            (true, Verb::Send, Connection::Ud) => 188,
            (true, Verb::Send, _) => 236,
            _ => 0,
        }
    }

    pub(super) fn both_post(&self) -> bool {
        self.args.run.bidirectional || self.is_latency && !self.verb.fetches()
    }

    pub(super) fn posts(&self) -> bool {
        self.is_client || self.both_post()
    }

    pub(super) fn receives(&self) -> bool {
        self.verb == Verb::Send && (!self.is_client || self.both_post())
    }

    /// Returns the number of messages of each size in one direction, or `None` under `-D`.
    pub(super) fn messages(&self) -> Option<u64> {
        self.iters.map(|iters| iters * self.qps as u64)
    }

    pub(super) fn measures_peak(&self) -> bool {
        let most = PEAK_MESSAGES.min(PEAK_ITERS * self.qps as u64);
        !self.args.output.no_peak && self.messages().is_some_and(|messages| messages <= most)
    }

    /// Returns the flags that two `mlx5-direct` ends compare.
    pub(super) fn shared_flags(&self) -> [(&'static str, u64); 9] {
        let Args { test, run, .. } = self.args;
        // The message has no more words, so two later flags take values that the others cannot.
        [
            match run.reversed {
                true => ("test or --reversed", !(*test as u64)),
                false => ("test", *test as u64),
            },
            ("-c", run.connection as u64),
            ("-a", run.all.into()),
            ("-s", self.size as u64),
            ("-q", run.qps.into()),
            ("-D", self.duration.as_millis() as u64),
            match run.run_infinitely {
                true => ("--run_infinitely", u64::MAX),
                false => ("-n", self.messages().unwrap_or(0)),
            },
            ("-b", run.bidirectional.into()),
            ("-A", run.atomic_type as u64),
        ]
    }
}

/// Refuses flags that the test cannot honour.
fn check_flags(args: &Args, verb: Verb, is_latency: bool) -> Result<()> {
    let Args { run, queues, output, path, .. } = args;
    let test = name(args.test);
    ensure!(path.rdma_cm || path.tos.is_none(), "-T is for the RDMA CM: add -R, or set --tclass");
    ensure!(
        !path.rdma_cm || run.connection == Connection::Rc,
        "-R connects only RC QPs: use -c RC, or -z in place of -R"
    );
    match run.connection {
        Connection::Uc if verb.fetches() => bail!("UC cannot run {test}: use -c RC"),
        Connection::Ud if verb != Verb::Send => bail!("UD cannot run {test}: use -c RC"),
        _ => {}
    }
    ensure!(run.qps <= MAX_QPS, "-q {} is too many: use {MAX_QPS} or less", run.qps);

    let is_atomic = matches!(verb, Verb::Atomic(_));
    let inapplicable = [
        ("-a", is_atomic && run.all),
        ("-s", is_atomic && run.size.is_some_and(|size| size != ATOMIC_BYTES)),
        ("-A", !is_atomic && run.atomic_type != Atomic::FetchAndAdd),
        ("-q", is_latency && run.qps > 1),
        ("-b", is_latency && run.bidirectional),
        ("-l", is_latency && queues.post_list > 1),
        ("--run_infinitely", is_latency && run.run_infinitely),
        ("--run_infinitely with -b", verb == Verb::Send && run.run_infinitely && run.bidirectional),
        ("--output=latency", !is_latency && output.figure == Some(Figure::Latency)),
        ("--output=bandwidth", is_latency && output.figure == Some(Figure::Bandwidth)),
        ("--output=message_rate", is_latency && output.figure == Some(Figure::MessageRate)),
        ("--limit_bw", is_latency && output.limit_bw.is_some()),
        ("--limit_msgrate", is_latency && output.limit_msgrate.is_some()),
        ("-C", !is_latency && output.report_cycles),
        ("-H", !is_latency && output.report_histogram),
        ("-U", !is_latency && output.report_unsorted),
        ("-I", verb.fetches() && queues.inline_size.is_some_and(|bytes| bytes > 0)),
        ("-o", !verb.fetches() && queues.outs.is_some()),
        ("-e", args.test == Test::WriteLat && queues.events),
        ("--use-srq", verb != Verb::Send && queues.use_srq),
        ("--recv_post_list", args.test != Test::SendBw && queues.recv_post_list > 1),
    ];
    match inapplicable.into_iter().find(|&(_, given)| given) {
        Some((flag, _)) => bail!("{flag} does not apply to {test}: leave it out"),
        None => Ok(()),
    }
}
