//! What `pingpong` and `calc-pingpong` take from `ibv_rc_pingpong`: flags, handshake and output.
//!
//! The client sends its address, the server connects its QP and answers with its own, and the
//! client sends `done`. Size, MTU and count are not exchanged.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::{Address, Mtu};

use super::endpoint::Iface;
use super::flags;
use super::socket::{Connector, Socket, SocketFlags, hex_fields};

/// The LID, QPN, PSN and GID. The GID is all zeros if packets carry no GRH.
const ADDRESS_FORM: &str = "####:######:######:################################\0";
pub(crate) const DONE: &str = "done\0";
pub(crate) const DEFAULT_MTU: Mtu = Mtu::B1024;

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
    /// Connects to the server, or waits for a client. The peer must be running `program` too.
    pub(crate) fn connect(&self, program: &'static str, local: &Address) -> Result<Socket> {
        say!("  local address:  {}", display(local))?;
        Connector::new(&self.socket, program).connect(|address| say!("  listening on:   {address}"))
    }

    pub(crate) fn in_round(&self, round: u32) -> String {
        format!("round {} of {}", round + 1, self.iters)
    }

    /// Prints the two result lines of `ibv_rc_pingpong`, which scripts parse.
    pub(crate) fn report(&self, size: usize, elapsed: Duration) -> Result<()> {
        let (iters, seconds) = (self.iters, elapsed.as_secs_f64());
        let bytes = 2 * size as u128 * u128::from(iters);
        let (mbits, micros) = (bytes as f64 * 8.0 / 1e6, seconds * 1e6);
        say!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", mbits / seconds)?;
        say!("{iters} iters in {seconds:.2} seconds = {:.2} usec/iter", micros / f64::from(iters))
    }
}

pub(crate) fn check_size(iface: &Iface, size: usize) -> Result<()> {
    let max = iface.port.max_message;
    ensure!(size <= max as usize, "-s {size} is more than the port carries: use {max} or less");
    Ok(())
}

pub(crate) fn encode(address: &Address) -> String {
    let gid = address.gid().map_or(0, Ipv6Addr::to_bits);
    format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", address.lid(), address.qpn(), address.psn())
}

fn display(address: &Address) -> String {
    let (lid, qpn, psn) = (address.lid(), address.qpn(), address.psn());
    let gid = address.gid().unwrap_or(Ipv6Addr::UNSPECIFIED);
    format!("LID {lid:#06x}, QPN {qpn:#08x}, PSN {psn:#08x}, GID {gid}")
}

/// Receives and prints the peer's address, and checks that a QP of `iface` can reach it.
pub(crate) fn receive_address(socket: &mut Socket, iface: &Iface) -> Result<Address> {
    let message = socket.receive(ADDRESS_FORM)?;
    let [lid, qpn, psn, gid] = hex_fields(&message)[..] else {
        return Err(socket.protocol_error(&message));
    };
    let address = Address::new(qpn as u32, psn as u32).with_lid(lid as u16).with_gid(gid.into());
    say!("  remote address: {}", display(&address))?;
    ensure!(
        gid != 0 || !iface.port.needs_grh,
        "the peer sent no GID, and this port needs one: start the peer with -g"
    );
    Ok(address)
}
