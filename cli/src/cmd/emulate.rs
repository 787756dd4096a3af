//! `mlx5-direct emulate`: runs a program on the software ConnectX.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mlx5_emulator::{Emulator, Error, Feature, Gid};

use crate::common::output::warn;

/// The exit status when the emulator fails or stops the program. With 126 and 127, for a program
/// that cannot be run or found, this follows `env` and `timeout`.
const EMULATOR_FAILED: u8 = 125;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LinkLayer {
    Ib,
    Roce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Scatter {
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Atomics {
    /// Replies in host order
    Host,
    /// Big-endian replies, and no atomic capability reported
    BigEndian,
    /// Big-endian replies, with the capability reported
    BigEndianAdvertised,
    /// No atomics
    None,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The link layer of every port
    #[arg(long, value_enum, default_value = "ib")]
    link_layer: LinkLayer,
    /// How many devices share the fabric
    #[arg(long, value_name = "N", default_value_t = 1)]
    devices: usize,
    /// Share the fabric with this user's other programs that give the same name
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
    /// Print every command, WQE and CQE, decoded
    #[arg(long)]
    trace: bool,
    /// Print a violation of a hardware rule and go on, instead of stopping the program
    #[arg(long)]
    lenient: bool,
    /// Stop the program also for a rule that no source shows a card to mind
    #[arg(long, conflicts_with = "lenient")]
    pedantic: bool,
    /// Record the raw Ethernet frames that are sent (needs --link-layer roce)
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Device traits")]
    traits: DeviceTraits,
    #[command(flatten, next_help_heading = "Set-up")]
    setup: Setup,
    #[command(flatten, next_help_heading = "Faults")]
    faults: Faults,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, help_heading = None::<&str>)]
    command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
struct DeviceTraits {
    /// The active MTU: one for all devices, or one for each
    #[arg(long, value_name = "BYTES", value_delimiter = ',')]
    mtu: Vec<u32>,
    /// The largest message
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 30)]
    max_message: u32,
    /// The largest send WQE, which sets the inline limits
    #[arg(long, value_name = "BYTES", default_value_t = 1024)]
    max_wqe_size: u32,
    /// Offer no BlueFlame registers
    #[arg(long)]
    no_write_combining: bool,
    /// Whether small messages arrive inside their CQE
    #[arg(long, value_enum, default_value = "always")]
    scatter_to_cqe: Scatter,
    /// How atomics are answered
    #[arg(long, value_enum, default_value = "host")]
    atomics: Atomics,
    /// Refuse regions that ask for relaxed ordering
    #[arg(long)]
    no_relaxed_ordering: bool,
    /// Give the next QP the number of the one last destroyed
    #[arg(long)]
    reuse_qp_numbers: bool,
    /// The only GID indexes that carry traffic
    #[arg(long, value_name = "INDEX", value_delimiter = ',')]
    routable_gids: Option<Vec<u8>>,
    /// The memory that each process may pin, root too
    #[arg(long, value_name = "BYTES")]
    memlock: Option<u64>,
    /// Need the first 18 bytes of each Ethernet frame inline, as a ConnectX-4 does
    #[arg(long)]
    inline_headers: bool,
    /// Let every QP post WAIT, ENABLE and CALC
    #[arg(long)]
    cross_channel: bool,
    /// Compress the completions of sends too, on a CQ that asks for compression
    #[arg(long)]
    compress_sends: bool,
    /// The most outstanding reads of a DC initiator: a power of two
    #[arg(long, value_name = "N", default_value_t = 16)]
    dc_read_depth: u8,
    /// Refuse a TCP or UDP flow rule with no IP version, and a NOP on UD with no address vector; loop back no unicast frame but to the port's own MAC
    #[arg(long)]
    cautious: bool,
    /// Features that the devices lack
    #[arg(long, value_name = "FEATURE", value_delimiter = ',', value_parser = feature())]
    without: Vec<Feature>,
}

fn feature() -> impl TypedValueParser<Value = Feature> {
    PossibleValuesParser::new(Feature::ALL.iter().map(|feature| feature.name())).try_map(|name| {
        Feature::ALL.iter().copied().find(|feature| feature.name() == name).ok_or("no such feature")
    })
}

#[derive(Debug, clap::Args)]
struct Setup {
    /// The ports of each device: 1 or 2
    #[arg(long, value_name = "N", default_value_t = 1)]
    ports: u8,
    /// The ports whose links are down, on every device
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    down_port: Vec<u8>,
    /// Need a GRH in every InfiniBand path
    #[arg(long)]
    grh_required: bool,
    /// The entries of each RoCE GID table, such as 1=link-local-v2,4=ipv4-v1,7=ipv6-v2
    #[arg(long, value_name = "INDEX=GID", value_delimiter = ',', value_parser = gid_entry)]
    gids: Option<Vec<(u8, Gid)>>,
    /// The Ethernet devices whose RoCE is off, by number
    #[arg(long, value_name = "DEVICE", value_delimiter = ',')]
    no_roce: Vec<usize>,
    /// Make each device a bond, with DC initiators but no DC targets
    #[arg(long)]
    bond: bool,
    /// The UAR pages of each device, which all programs share
    #[arg(long, value_name = "N")]
    uar_pages: Option<u32>,
    /// Let destroying succeed after an unplug, as Linux 6.12 does
    #[arg(long)]
    destroy_after_unplug: bool,
}

fn gid_entry(text: &str) -> Result<(u8, Gid), String> {
    const NAMES: [(&str, Gid); 6] = [
        ("link-local-v1", Gid::LinkLocalV1),
        ("link-local-v2", Gid::LinkLocalV2),
        ("ipv4-v1", Gid::Ipv4V1),
        ("ipv4-v2", Gid::Ipv4V2),
        ("ipv6-v1", Gid::Ipv6V1),
        ("ipv6-v2", Gid::Ipv6V2),
    ];
    let entry = text.split_once('=').and_then(|(index, name)| {
        Some((index.parse().ok()?, NAMES.iter().find(|(known, _)| *known == name)?.1))
    });
    let names = NAMES.map(|(name, _)| name).join(", ");
    entry.ok_or(format!("expected an index up to 255, then `=`, then one of {names}"))
}

impl Setup {
    fn apply(&self, mut emulator: Emulator) -> Emulator {
        emulator = self.down_port.iter().copied().fold(emulator, Emulator::down_port);
        emulator = self.no_roce.iter().copied().fold(emulator, Emulator::without_roce);
        emulator = self.gids.iter().cloned().fold(emulator, Emulator::gids);
        emulator = self.uar_pages.into_iter().fold(emulator, Emulator::uar_pages);
        emulator
            .ports(self.ports)
            .grh_required(self.grh_required)
            .bond(self.bond)
            .destroy_after_unplug(self.destroy_after_unplug)
    }
}

#[derive(Debug, clap::Args)]
struct Faults {
    /// Lose this fraction of messages
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    loss: f64,
    /// Deliver this fraction of datagrams twice
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    duplicate: f64,
    /// Let others pass this fraction of datagrams
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    reorder: f64,
    /// Flip a bit in the data of this fraction of sends, writes and reads
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    corrupt: f64,
    /// Delay every message
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    delay: u64,
    /// Reorder and delay whatever verbs allows a card to
    #[arg(long)]
    harsh: bool,
    /// Seed the faults and harsh mode
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Serve verbs, but never run a WQE
    #[arg(long)]
    paused: bool,
}

fn emulator(args: &Args) -> Emulator {
    let Args { link_layer, devices, trace, lenient, pcap, traits, setup, faults, .. } = args;
    let mut emulator = setup
        .apply(Emulator::new())
        .link_layer(match link_layer {
            LinkLayer::Ib => mlx5_emulator::LinkLayer::InfiniBand,
            LinkLayer::Roce => mlx5_emulator::LinkLayer::Roce,
        })
        .atomics(match traits.atomics {
            Atomics::Host => mlx5_emulator::Atomics::HostOrder,
            Atomics::BigEndian => mlx5_emulator::Atomics::BigEndian,
            Atomics::BigEndianAdvertised => mlx5_emulator::Atomics::BigEndianAdvertised,
            Atomics::None => mlx5_emulator::Atomics::Absent,
        })
        .devices(*devices)
        .trace(*trace)
        .strict(!lenient)
        .pedantic(args.pedantic)
        .max_message(traits.max_message)
        .max_wqe_size(traits.max_wqe_size)
        .write_combining(!traits.no_write_combining)
        .scatter_to_cqe(traits.scatter_to_cqe == Scatter::Always)
        .relaxed_ordering(!traits.no_relaxed_ordering)
        .reuse_qp_numbers(traits.reuse_qp_numbers)
        .inline_headers(traits.inline_headers)
        .cross_channel(traits.cross_channel)
        .compress_sends(traits.compress_sends)
        .dc_read_depth(traits.dc_read_depth)
        .cautious(traits.cautious)
        .loss(faults.loss)
        .duplication(faults.duplicate)
        .reordering(faults.reorder)
        .corruption(faults.corrupt)
        .delay(Duration::from_micros(faults.delay))
        .seed(faults.seed)
        .paused(faults.paused);
    emulator = traits.without.iter().copied().fold(emulator, Emulator::without);
    emulator = args.fabric.iter().fold(emulator, Emulator::fabric);
    if faults.harsh {
        emulator = emulator.harsh(true);
    }
    if let Some(path) = pcap {
        emulator = emulator.pcap(path);
    }
    if let Some(indexes) = &traits.routable_gids {
        emulator = emulator.routable_gids(indexes.iter().copied());
    }
    if let Some(bytes) = traits.memlock {
        emulator = emulator.memlock_limit(bytes);
    }
    match traits.mtu[..] {
        [mtu] => emulator.mtu(mtu),
        ref mtus => mtus
            .iter()
            .enumerate()
            .fold(emulator, |all, (device, mtu)| all.device_mtu(device, *mtu)),
    }
}

pub(crate) fn run(args: Args) -> ExitCode {
    let (program, arguments) = args.command.split_first().expect("clap requires a command");
    let mut command = Command::new(program);
    command.args(arguments);
    ExitCode::from(emulator(&args).run_in_foreground(command).unwrap_or_else(|error| {
        warn(format_args!("mlx5-direct emulate: {error}"));
        match error {
            Error::Spawn { source, .. } if source.kind() == ErrorKind::NotFound => 127,
            Error::Spawn { .. } => 126,
            _ => EMULATOR_FAILED,
        }
    }))
}
