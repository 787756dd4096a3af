//! `mlx5-direct pingpong`: the flags and wire protocol of `ibv_rc_pingpong` and its twins.

mod endpoint;
mod payload;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use mlx5_direct::{Rc, Uc, Ud};

use self::endpoint::Endpoint;
use self::payload::{Audit, Payloads};
use crate::common::flags::{self, DeviceFlags};
use crate::common::peer::{Link, PeerFlags, Socket};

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
#[command(args_override_self = true)]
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

impl Args {
    fn size(&self) -> usize {
        self.size.unwrap_or(if self.transport == Transport::Ud { 1024 } else { 4096 }) as usize
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    args.unsupported.refuse()?;
    match args.transport {
        Transport::Rc => play::<Rc>(args),
        Transport::Uc => play::<Uc>(args),
        Transport::Ud => play::<Ud>(args),
    }
}

fn play<T: Link>(args: &Args) -> Result<()> {
    let endpoint = Endpoint::<T>::open(args)?;
    say!("  path:           {}", endpoint.describe(args))?;
    say!("  local address:  {}", endpoint.record())?;
    let socket = args.peer.meet("pingpong")?;
    let is_client = args.peer.socket.host.is_some();
    let elapsed =
        if is_client { client(args, socket, endpoint) } else { server(args, socket, endpoint) };
    args.peer.report(args.size(), elapsed?)?;
    if is_client || args.chk {
        say!("{} messages checked, byte for byte", args.peer.iters)?;
    }
    Ok(())
}

fn client<T: Link>(args: &Args, mut socket: Socket, mut endpoint: Endpoint<T>) -> Result<Duration> {
    socket.send_record(endpoint.record())?;
    let peer = endpoint.connect(socket.receive_record()?)?;
    socket.send_done()?;

    let mut payloads = Payloads::new(args.size(), args.peer.iters);
    let start = Instant::now();
    for round in 0..args.peer.iters {
        let mut bounce = || {
            endpoint.send_copy(&peer, payloads.get(round))?;
            let echo = endpoint.receive()?;
            payloads.verify(&echo).context("the echo is not what was sent")?;
            endpoint.recycle(echo)
        };
        bounce().with_context(|| args.peer.in_round(round))?;
    }
    Ok(start.elapsed())
}

fn server<T: Link>(args: &Args, mut socket: Socket, mut endpoint: Endpoint<T>) -> Result<Duration> {
    // The client sends as soon as it has our record, so we connect first.
    let peer = endpoint.connect(socket.receive_record()?)?;
    socket.send_record(endpoint.record())?;
    socket.receive_done()?;

    let mut audit = args.chk.then(|| Audit::new(args.size(), args.peer.iters));
    let start = Instant::now();
    for round in 0..args.peer.iters {
        let mut echo = || {
            let message = endpoint.receive()?;
            if let Some(audit) = &mut audit {
                audit.verify(round, &message).context("the message is not what a client sends")?;
            }
            endpoint.send(&peer, message)
        };
        echo().with_context(|| args.peer.in_round(round))?;
    }
    endpoint.finish().with_context(|| args.peer.in_round(args.peer.iters - 1))?;
    Ok(start.elapsed())
}
