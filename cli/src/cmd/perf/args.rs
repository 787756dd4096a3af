//! The command line, under perftest's names.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use mlx5_direct::{Mtu, Route};

use crate::common::flags::{self, BackendChoice, PortFlags, count, number};
use crate::common::socket::SocketFlags;

const EXAMPLES: &str = "\
Start the server, then the client with the same flags. Either end may be perftest's own program.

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

/// Returns a value's name on the command line.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Debug, clap::Args)]
#[command(args_override_self = true, after_help = EXAMPLES)]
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
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = flags::seconds, conflicts_with = "all")]
    pub(super) duration: Option<Duration>,
    /// The time at each end of -D that is not measured [default: a quarter of it]
    #[arg(short = 'f', long, value_name = "SECONDS", value_parser = number::<u32>, requires = "duration")]
    pub(super) margin: Option<u32>,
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
    /// The largest path MTU; the smaller of the two ends' is used [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = flags::mtu)]
    pub(super) mtu: Option<Mtu>,
    /// The service level
    #[arg(short = 'S', long, value_name = "N", value_parser = number::<u8>, default_value_t = 0)]
    sl: u8,
    /// The traffic class in the GRH, which on RoCE v2 holds the DSCP
    #[arg(long, value_name = "N", value_parser = number::<u8>, default_value_t = 0)]
    tclass: u8,
    /// The partition, by its index in the port's P_Key table
    #[arg(long = "pkey_index", value_name = "INDEX", value_parser = number::<u16>, default_value_t = 0)]
    pkey_index: u16,
    /// RC waits 4.096 µs × 2^N for an acknowledgement
    #[arg(short = 'u', long, value_name = "N", value_parser = number::<u8>, default_value_t = 14)]
    pub(super) qp_timeout: u8,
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
        Route::new().service_level(self.sl).traffic_class(class).pkey_index(self.pkey_index)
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
    #[arg(short = 'H', long, conflicts_with_all = ["duration", "json"])]
    pub(super) report_histogram: bool,
    /// Print every latency sample, in the order taken
    #[arg(short = 'U', long, conflicts_with_all = ["duration", "json"])]
    pub(super) report_unsorted: bool,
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
}

fn size(text: &str) -> Result<u32, String> {
    let units = [('K', 1 << 10), ('M', 1 << 20)];
    let scaled = units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (digits, unit) = scaled.unwrap_or((text, 1));
    count(digits)?.checked_mul(unit).ok_or_else(|| "use less than 4096M".into())
}

fn svg(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    is_svg.then_some(path).ok_or_else(|| "the plot is SVG, so use a name that ends in .svg".into())
}
