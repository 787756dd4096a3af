//! The command line, under perftest's names.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::error::ErrorKind;
use mlx5_direct::{Mtu, Route};

use crate::common::flags::{self, BackendChoice, PortFlags, count, number};
use crate::common::socket::SocketFlags;

/// The time from one row of `--run_infinitely` to the next.
const PERIOD: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Start the server, then the client with the same flags. Either end may be perftest's own program.
As there, any unambiguous start of a long flag will do.

  mlx5-direct perf write_bw -a                         # the server
  mlx5-direct perf write_bw -a --plot bw.svg SERVER    # our client
  ib_write_bw -a SERVER                                # or perftest's";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Test {
    /// Half the round trip of a SEND
    SendLat,
    /// The bandwidth and message rate of SENDs
    SendBw,
    /// Half the round trip of an RDMA WRITE
    WriteLat,
    /// The bandwidth and message rate of RDMA WRITEs
    WriteBw,
    /// The time that an RDMA READ takes
    ReadLat,
    /// The bandwidth and message rate of RDMA READs
    ReadBw,
    /// The time that an atomic takes
    AtomicLat,
    /// The message rate of atomics
    AtomicBw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub(super) enum Connection {
    Rc,
    Uc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum Atomic {
    FetchAndAdd,
    CmpAndSwap,
}

/// The one figure that `--output` prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Link {
    #[value(name = "IB")]
    InfiniBand,
    #[value(name = "Ethernet")]
    Ethernet,
}

/// Returns a value's name on the command line.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Debug, clap::Args)]
#[command(args_override_self = true, infer_long_args = true, version, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// What to measure, as perftest's ib_TEST does
    pub(super) test: Test,
    #[command(flatten)]
    pub(super) socket: SocketFlags,
    #[command(flatten, next_help_heading = "The run (give both ends the same)")]
    pub(super) run: RunFlags,
    #[command(flatten, next_help_heading = "Queues")]
    pub(super) queues: QueueFlags,
    #[command(flatten, next_help_heading = "Device and path")]
    pub(super) path: PathFlags,
    #[command(flatten, next_help_heading = "Output")]
    pub(super) output: OutputFlags,
    #[command(flatten)]
    upstream: UpstreamFlags,
}

impl Args {
    /// Applies the flags that override others, and refuses the conflict that then remains.
    pub(crate) fn settle(mut self) -> Result<Self, clap::Error> {
        if self.run.run_infinitely {
            (self.run.all, self.run.margin) = (false, None);
            self.run.duration.get_or_insert(PERIOD);
        }
        self.output.cpu_util &= self.run.duration.is_some();
        self.socket.bind = self.path.bind_source_ip.or(self.socket.bind);
        if self.run.all && self.run.duration.is_some() {
            let message = "the argument '--all' cannot be used with '--duration'";
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        }
        Ok(self)
    }

    /// Whether perftest, given these flags, would ask for `MLX5DV_QP_CREATE_OOO_DP`.
    pub(super) fn allow_ooo_dp(&self) -> bool {
        let UpstreamFlags { use_old_post_send, no_enhanced_reorder, .. } = self.upstream;
        self.run.connection == Connection::Rc
            && !(self.path.rdma_cm || use_old_post_send || no_enhanced_reorder)
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct RunFlags {
    /// The kind of QP. UC has only sends and writes, and UD only sends
    #[arg(short, long, value_name = "TYPE", value_enum, ignore_case = true, default_value = "RC")]
    pub(super) connection: Connection,
    /// The size of a message; K and M stand for KiB and MiB [default: 65536, and 2 for latency]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    pub(super) size: Option<u32>,
    /// Run every power of two from 2 bytes to 8 MiB, whatever -s says
    #[arg(short, long)]
    pub(super) all: bool,
    /// The messages of each size on each QP [default: 1000, and 5000 for write_bw]
    #[arg(short = 'n', long, value_name = "N", value_parser = count)]
    pub(super) iters: Option<u32>,
    /// Run for this long, whatever -n says
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = flags::seconds)]
    pub(super) duration: Option<Duration>,
    /// The time at each end of -D that is not measured [default: a quarter of it]
    #[arg(short = 'f', long, value_name = "SECONDS", value_parser = number::<u32>, requires = "duration")]
    pub(super) margin: Option<u32>,
    /// Print a row of a bandwidth test every -D seconds, or 5, until the run is interrupted
    #[arg(long = "run_infinitely", conflicts_with_all = ["compare", "json", "out_json", "out_json_file", "plot"])]
    pub(super) run_infinitely: bool,
    /// Post -t writes, reads or atomics on each QP before a bandwidth is measured
    #[arg(long = "perform_warm_up")]
    pub(super) perform_warm_up: bool,
    /// Let the server post the requests, in place of the client
    #[arg(long)]
    pub(super) reversed: bool,
    /// Keep the QPs for this long after the run
    #[arg(long = "wait_destroy", value_name = "SECONDS", value_parser = number::<u32>, default_value_t = 0)]
    pub(super) wait_destroy: u32,
    /// The QPs of a bandwidth test
    #[arg(short, long = "qp", value_name = "N", value_parser = count, default_value_t = 1)]
    pub(super) qps: u32,
    /// Load both directions at once, and report their sum
    #[arg(short, long)]
    pub(super) bidirectional: bool,
    /// The operation of an atomic test
    #[arg(
        short = 'A',
        long = "atomic_type",
        value_name = "TYPE",
        value_enum,
        ignore_case = true,
        default_value = "FETCH_AND_ADD"
    )]
    pub(super) atomic_type: Atomic,
    /// Run twice, direct and then through verbs, and show the ratio. Start a perftest peer twice
    #[arg(long, conflicts_with = "backend")]
    pub(super) compare: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct QueueFlags {
    /// The requests that a bandwidth test keeps outstanding on each QP
    #[arg(short, long, value_name = "N", value_parser = count, default_value_t = 128)]
    pub(super) tx_depth: u32,
    /// The receives that a send test keeps posted [default: 512, and more on UC and UD]
    #[arg(short, long, value_name = "N", value_parser = count)]
    pub(super) rx_depth: Option<u32>,
    /// The longest message that goes inline [default: 0, and about 200 for latency]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = number::<u16>)]
    pub(super) inline_size: Option<u16>,
    /// The requests to a doorbell
    #[arg(short = 'l', long = "post_list", value_name = "N", value_parser = count, default_value_t = 1)]
    pub(super) post_list: u32,
    /// The receives to repost at a time
    #[arg(long = "recv_post_list", value_name = "N", value_parser = count, default_value_t = 1)]
    pub(super) recv_post_list: u32,
    /// Signal one request in this many [default: 100, or -l, and 1 above 8192 bytes]
    #[arg(short = 'Q', long, value_name = "N", value_parser = count)]
    pub(super) cq_mod: Option<u32>,
    /// The READs or atomics on the wire at once [default: the device's limit]
    #[arg(short, long, value_name = "N", value_parser = count)]
    pub(super) outs: Option<u32>,
    /// Receive through one shared receive queue
    #[arg(long)]
    pub(super) use_srq: bool,
    /// Sleep on CQ events instead of polling
    #[arg(short, long)]
    pub(super) events: bool,
    /// Put the messages in huge pages
    #[arg(long = "use_hugepages")]
    pub(super) use_hugepages: bool,
    /// Register memory without PCIe relaxed ordering
    #[arg(long = "disable_pcie_relaxed")]
    pub(super) disable_pcie_relaxed: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct PathFlags {
    /// How requests reach the device
    #[arg(long, value_enum, default_value = "auto")]
    pub(super) backend: BackendChoice,
    #[command(flatten)]
    pub(super) port: PortFlags,
    /// The source GID [default: none on InfiniBand, the best RoCE v2 one on Ethernet]
    #[arg(short = 'x', long, value_name = "INDEX", value_parser = number::<u8>)]
    pub(super) gid_index: Option<u8>,
    /// Without -x, prefer an IPv6 GID to an IPv4 one
    #[arg(long)]
    pub(super) ipv6: bool,
    /// Call the server's IPv6 address before its IPv4 one through the RDMA CM
    #[arg(long)]
    pub(super) ipv6_addr: bool,
    /// The IP address on which a server listens, or from which a client calls
    #[arg(
        long = "bind_source_ip",
        alias = "source_ip",
        value_name = "ADDRESS",
        conflicts_with = "bind"
    )]
    bind_source_ip: Option<IpAddr>,
    /// Refuse a port that has the other link layer
    #[arg(long, value_name = "LINK", value_enum, ignore_case = true)]
    pub(super) force_link: Option<Link>,
    /// The largest path MTU; the smaller of the two ends' is used [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = flags::mtu)]
    pub(super) mtu: Option<Mtu>,
    /// The service level
    #[arg(short = 'S', long, value_name = "N", value_parser = number::<u8>, default_value_t = 0)]
    sl: u8,
    /// The traffic class in the GRH, which on RoCE v2 holds the DSCP
    #[arg(long, value_name = "N", value_parser = number::<u8>, default_value_t = 0)]
    tclass: u8,
    /// The hop limit in the GRH [default: 64]
    #[arg(short = 'L', long = "hop_limit", value_name = "N", value_parser = number::<u8>)]
    hop_limit: Option<u8>,
    /// The flow label in the GRH, which on RoCE v2 picks the UDP source port
    #[arg(long = "flow_label", value_name = "N", value_parser = number::<u32>)]
    flow_label: Option<u32>,
    /// The partition, by its index in the port's P_Key table
    #[arg(long = "pkey_index", value_name = "INDEX", value_parser = number::<u16>, default_value_t = 0)]
    pkey_index: u16,
    /// RC waits 4.096 µs × 2^N for an acknowledgement
    #[arg(short = 'u', long, value_name = "N", value_parser = number::<u8>, default_value_t = 14)]
    pub(super) qp_timeout: u8,
    /// The times that RC sends a request again
    #[arg(long = "retry_count", value_name = "N", value_parser = number::<u8>, default_value_t = 7)]
    pub(super) retry_count: u8,
    /// Connect the QPs through the RDMA CM, whose address decides the device, the GID and the MTU
    #[arg(short = 'R', long = "rdma_cm")]
    pub(super) rdma_cm: bool,
    /// Exchange addresses over a QP that the RDMA CM connects, instead of TCP
    #[arg(short = 'z', long = "comm_rdma_cm", alias = "com_rdma_cm")]
    comm_rdma_cm: bool,
    /// The type of service of the QPs that -R connects
    #[arg(short = 'T', long, value_name = "N", value_parser = number::<u8>)]
    pub(super) tos: Option<u8>,
}

impl PathFlags {
    pub(super) fn route(&self) -> Route {
        let class = self.tos.unwrap_or(self.tclass);
        let route =
            Route::new().service_level(self.sl).traffic_class(class).pkey_index(self.pkey_index);
        let route = self.hop_limit.into_iter().fold(route, Route::hop_limit);
        self.flow_label.into_iter().fold(route, Route::flow_label)
    }

    /// Whether the two ends talk over a QP, and not over TCP.
    pub(super) fn exchanges_by_cm(&self) -> bool {
        self.rdma_cm || self.comm_rdma_cm
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct OutputFlags {
    /// Give bandwidth in Gb/sec instead of MiB/sec
    #[arg(long = "report_gbits")]
    pub(super) report_gbits: bool,
    /// Leave out the peak bandwidth, and the clock readings that it takes
    #[arg(short = 'N', long = "noPeak")]
    pub(super) no_peak: bool,
    /// Print every latency sample, sorted
    #[arg(short = 'H', long, alias = "report-histogrm", conflicts_with_all = ["duration", "json"])]
    pub(super) report_histogram: bool,
    /// Print every latency sample, in the order taken
    #[arg(short = 'U', long, conflicts_with_all = ["duration", "json"])]
    pub(super) report_unsorted: bool,
    /// Give latency in the cycles of the CPU's counter instead of microseconds
    #[arg(short = 'C', long, conflicts_with_all = ["plot", "compare"])]
    pub(super) report_cycles: bool,
    /// With -b, also print each direction's bandwidth
    #[arg(long)]
    pub(super) report_both: bool,
    /// With -D, add a column with the load of all CPUs
    #[arg(long = "cpu_util")]
    pub(super) cpu_util: bool,
    /// Print only this average, on a line for each size
    #[arg(long = "output", value_name = "FIGURE", value_enum, conflicts_with = "json")]
    pub(super) figure: Option<Figure>,
    /// Fail unless some size reaches this average bandwidth, in the table's unit
    #[arg(short = 'w', long = "limit_bw", value_name = "BANDWIDTH", value_parser = limit)]
    pub(super) limit_bw: Option<f64>,
    /// Fail unless some size reaches this message rate
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = limit)]
    pub(super) limit_msgrate: Option<f64>,
    /// Print one JSON object instead of the table
    #[arg(long)]
    pub(super) json: bool,
    /// Save that object as perftest_out.json
    #[arg(long = "out_json")]
    out_json: bool,
    /// Save it under this name
    #[arg(long = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
    /// Draw the size sweep of -a, or else the latency distribution or the average
    #[arg(long, value_name = "FILE.svg", value_parser = svg)]
    pub(super) plot: Option<PathBuf>,
}

impl OutputFlags {
    pub(super) fn json_file(&self) -> Option<PathBuf> {
        self.out_json_file.clone().or_else(|| self.out_json.then(|| "perftest_out.json".into()))
    }
}

/// The flags that perftest's users have in their scripts, and that do nothing here.
#[derive(Debug, clap::Args)]
struct UpstreamFlags {
    /// Our clock does not depend on the CPU's frequency.
    #[arg(short = 'F', long = "CPU-freq", hide = true)]
    cpu_freq: bool,
    /// The verbs back end always calls `ibv_post_send`.
    #[arg(long = "use_old_post_send", hide = true)]
    use_old_post_send: bool,
    /// Our QPs never have `OOO_DP`.
    #[arg(long = "no_enhanced_reorder", alias = "no_ddp", hide = true)]
    no_enhanced_reorder: bool,
    /// One thread owns the queues, which take no lock.
    #[arg(long = "no_lock", hide = true)]
    no_lock: bool,
    /// Each poll takes a batch of the same size.
    #[arg(long = "disable_dynamic_polling", hide = true)]
    disable_dynamic_polling: bool,
    /// We bind to no NUMA node.
    #[arg(long = "disable_numa", hide = true)]
    disable_numa: bool,
}

fn size(text: &str) -> Result<u32, String> {
    let units = [('K', 1 << 10), ('M', 1 << 20)];
    let scaled = units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (digits, unit) = scaled.unwrap_or((text, 1));
    count(digits)?.checked_mul(unit).ok_or_else(|| "use less than 4096M".into())
}

fn limit(text: &str) -> Result<f64, String> {
    let limit = text.parse().ok().filter(|limit| (0.0..f64::INFINITY).contains(limit));
    limit.ok_or_else(|| "use a number that is not negative, such as 12.5".into())
}

fn svg(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    is_svg.then_some(path).ok_or_else(|| "the plot is SVG, so use a name that ends in .svg".into())
}
