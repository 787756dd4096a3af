//! What the commands that have a server and a client have in common.

mod handshake;
mod link;
mod socket;

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::{CompletionQueue, Device, DoorbellKind, Mtu, Port, PortState, Route};

pub(crate) use self::handshake::Record;
pub(crate) use self::link::{GRH_BYTES, Link};
pub(crate) use self::socket::{Meeting, Socket, SocketFlags};
use crate::common::flags;

/// Who the peer is, and how messages go there and back.
#[derive(Debug, clap::Args)]
pub(crate) struct PeerFlags {
    #[command(flatten)]
    pub(crate) socket: SocketFlags,
    /// The path MTU of a connection [default: 1024]
    #[arg(short, long, value_name = "BYTES", value_parser = flags::mtu)]
    pub(crate) mtu: Option<Mtu>,
    /// The number of round trips
    #[arg(short = 'n', long, value_name = "N", value_parser = flags::count, default_value_t = 1000)]
    pub(crate) iters: u32,
    /// Sleep on CQ events instead of polling
    #[arg(short, long)]
    pub(crate) events: bool,
}

impl PeerFlags {
    /// Calls the server, or waits for a client. The other end must be running `program` too.
    pub(crate) fn meet(&self, program: &'static str) -> Result<Socket> {
        let mut meeting = Meeting::arrange(&self.socket, program)?;
        if let Some(address) = meeting.listens_on() {
            say!("  listening on:   {address}")?;
        }
        meeting.meet()
    }

    /// `route` with the path MTU of a connection from `port`.
    pub(crate) fn connected(&self, route: Route, port: &Port) -> Result<Route> {
        Ok(route.mtu(mtu(self.mtu, port)?.unwrap_or(Mtu::B1024)))
    }

    pub(crate) fn in_round(&self, round: u32) -> String {
        format!("round {} of {}", round + 1, self.iters)
    }

    /// Prints the stock programs' two lines, which scripts read.
    pub(crate) fn report(&self, size: usize, elapsed: Duration) -> Result<()> {
        let (iters, seconds) = (self.iters, elapsed.as_secs_f64());
        let bytes = 2 * size as u128 * u128::from(iters);
        let (mbits, micros) = (bytes as f64 * 8.0 / 1e6, seconds * 1e6);
        say!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", mbits / seconds)?;
        say!("{iters} iters in {seconds:.2} seconds = {:.2} usec/iter", micros / f64::from(iters))
    }
}

/// The port that is to carry messages of `size` bytes. With none active this is the first, and
/// making a QP then says what is wrong with it.
pub(crate) fn port(device: &Device, number: Option<u8>, size: usize) -> Result<Port> {
    let active = device.ports()?.into_iter().find(|port| port.state == PortState::Active);
    let port = device.port(number.or(active.map(|port| port.number)).unwrap_or(1))?;
    let max = port.max_message;
    ensure!(size <= max as usize, "-s {size} is more than the port carries: use {max} or less");
    Ok(port)
}

/// The MTU that `-m` asks for, if `port` can carry it.
pub(crate) fn mtu(asked: Option<Mtu>, port: &Port) -> Result<Option<Mtu>> {
    if let Some(mtu) = asked {
        let active = port.active_mtu;
        ensure!(mtu <= active, "-m {mtu} is above the port's MTU: use {active} or less");
    }
    Ok(asked)
}

/// The way that requests and completions take, in words.
pub(crate) fn describe(
    device: &Device,
    doorbell: DoorbellKind,
    cq: &CompletionQueue,
    events: bool,
) -> String {
    let (name, backend) = (&device.info().name, device.backend());
    let emulated = if mlx5_emulator::is_emulated() { " (emulated)" } else { "" };
    let waiting = if events { "sleeping on events" } else { "polling" };
    let how = match doorbell {
        DoorbellKind::Verbs => device.backend_reason().to_owned(),
        doorbell => format!("{doorbell}, {}-byte CQEs", cq.cqe_size()),
    };
    format!("{name}{emulated}, {backend} ({how}), {waiting}")
}
