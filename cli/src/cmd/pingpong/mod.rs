//! `mlx5-direct pingpong`: the flags and wire protocol of the `ibv_*_pingpong` programs.

mod payload;
mod queues;

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use mlx5_direct::{Address, Rc, Uc, Ud};

use self::payload::{ClientCheck, Payloads};
use self::queues::Queues;
use crate::common::endpoint::{Endpoint, Iface};
use crate::common::flags::{self, DeviceFlags};
use crate::common::pingpong::{self, DEFAULT_MTU, DONE, PeerFlags};
use crate::common::qp_type::QpType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Transport {
    /// Reliable connected, as ibv_rc_pingpong
    Rc,
    /// Unreliable connected, as ibv_uc_pingpong
    Uc,
    /// Unreliable datagram, as ibv_ud_pingpong
    Ud,
}

#[derive(Debug, clap::Args)]
#[command(args_override_self = true, infer_long_args = true)]
pub(crate) struct Args {
    #[command(flatten)]
    peer: PeerFlags,
    /// The kind of QP, which must be the peer's too
    #[arg(long, value_enum, default_value = "rc")]
    transport: Transport,
    /// The size of a message [default: 4096, and 1024 on UD]
    #[arg(short, long, value_name = "BYTES", value_parser = flags::number::<u32>)]
    size: Option<u32>,
    /// The receives to keep posted, as far as they fit in 4 MiB
    #[arg(short, long, value_name = "N", value_parser = flags::count, default_value_t = 500)]
    rx_depth: u32,
    /// Have the server check every byte too. The client always does
    #[arg(short, long)]
    chk: bool,

    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    unsupported: Unsupported,
}

/// The flags of `ibv_rc_pingpong` that cannot be honoured.
#[derive(Debug, clap::Args)]
struct Unsupported {
    #[arg(short = 'o', long, hide = true)]
    odp: bool,
    #[arg(short = 'O', long, hide = true)]
    iodp: bool,
    #[arg(short = 'P', long, hide = true)]
    prefetch: bool,
    #[arg(short = 't', long, hide = true)]
    ts: bool,
    #[arg(short = 'j', long, hide = true)]
    dm: bool,
    #[arg(short = 'N', long = "new_send", hide = true)]
    new_send: bool,
    #[arg(short = 'U', long, hide = true)]
    allow_cc_unprotected: bool,
}

impl Unsupported {
    fn refuse(&self) -> Result<()> {
        let flags = [
            (self.odp, "-o", "on-demand paging"),
            (self.iodp, "-O", "on-demand paging"),
            (self.prefetch, "-P", "on-demand paging"),
            (self.ts, "-t", "completion time stamps"),
            (self.dm, "-j", "device memory"),
            (self.new_send, "-N", "the ibv_wr_* interface"),
            (self.allow_cc_unprotected, "-U", "a confidential guest's unprotected memory"),
        ];
        match flags.into_iter().find(|(given, ..)| *given) {
            Some((_, flag, feature)) => bail!(
                "{flag} asks for {feature}, which this driver does not use: leave it out at this end"
            ),
            None => Ok(()),
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    args.unsupported.refuse()?;
    let is_ud = args.transport == Transport::Ud;
    let size = args.size.unwrap_or(if is_ud { 1024 } else { 4096 }) as usize;
    let mut iface = args.device.open(args.peer.socket.timeout())?;
    pingpong::check_size(&iface, size)?;
    if is_ud {
        let mtu = iface.port.active_mtu;
        ensure!(args.peer.mtu.is_none(), "UD has no path MTU: leave -m out");
        ensure!(
            size <= mtu.bytes() as usize,
            "a datagram of {size} bytes is above the port's MTU: use -s {mtu} or less"
        );
    } else {
        iface.set_mtu(args.peer.mtu, DEFAULT_MTU)?;
    }
    match args.transport {
        Transport::Rc => run_on::<Rc>(args, &iface, size),
        Transport::Uc => run_on::<Uc>(args, &iface, size),
        Transport::Ud => run_on::<Ud>(args, &iface, size),
    }
}

fn run_on<T: QpType>(
    Args { peer, chk, rx_depth, .. }: &Args,
    iface: &Iface,
    size: usize,
) -> Result<()> {
    let mut queues = Queues::<T>::new(iface, size, *rx_depth as usize, peer.events)?;
    let Endpoint { qp, cq, .. } = &queues.endpoint;
    say!("  path:           {}", iface.describe(qp, cq, peer.events))?;
    let local = iface.address(qp);
    let mut socket = peer.connect("pingpong", &local)?;
    // The server connects before it answers, since the client sends as soon as it has the answer.
    let ah = socket.exchange(pingpong::encode(&local), |socket| {
        let remote = pingpong::receive_address(socket, iface)?;
        let is_ipv4 = |address: Address| address.gid().map(|gid| gid.to_ipv4_mapped().is_some());
        if !peer.socket.is_client()
            && is_ipv4(local).zip(is_ipv4(remote)).is_some_and(|(a, b)| a != b)
        {
            // The connection is about to be refused. With the answer, the client can say why too.
            socket.send(pingpong::encode(&local))?;
        }
        queues.connect(&remote)
    })?;
    let is_client = peer.socket.is_client();
    if is_client { socket.send(DONE) } else { socket.receive(DONE).map(drop) }?;

    let mut payloads = Payloads::new(size, peer.iters);
    let mut check = chk.then(|| ClientCheck::new(size, peer.iters));
    let mut round_trip = |round| {
        if is_client {
            let message = queues.buffer(payloads.get(round))?;
            queues.send(&ah, message)?;
            let echo = queues.receive()?;
            payloads.verify(&echo).context("the echo is not what was sent")?;
            queues.refill(Some(echo))
        } else {
            let message = queues.receive()?;
            if let Some(check) = &mut check {
                check.verify(round, &message).context("the message is not what a client sends")?;
            }
            queues.send(&ah, message)
        }
    };
    let start = Instant::now();
    (0..peer.iters)
        .try_for_each(|round| round_trip(round).with_context(|| peer.in_round(round)))?;
    queues.flush().with_context(|| peer.in_round(peer.iters - 1))?;
    peer.report(size, start.elapsed())?;
    if is_client || *chk {
        say!("{} messages checked, byte for byte", peer.iters)?;
    }
    Ok(())
}
