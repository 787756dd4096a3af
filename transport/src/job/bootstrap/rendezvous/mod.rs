//! The all-gather over TCP, at `MASTER_ADDR`.
//!
//! `MASTER_PORT` is torchrun's, and is never touched. Rank 0 listens on the first free port of the
//! few after it, and sends a banner to each client. The other ranks try those ports, and send
//! nothing until they have read their own job's banner.

mod client;
mod server;

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Call, failed};
use crate::error::Result;
use crate::wait::Deadline;

const MAGIC: [u8; 7] = *b"mlx5job";
const VERSION: u8 = 1;
/// How many ports after `MASTER_PORT` rank 0 may take.
const PORTS: u16 = 8;
/// The time that rank 0 has to send the result to the other ranks.
const GRACE: Duration = Duration::from_secs(5);

/// Where a job's rendezvous is.
#[derive(Debug)]
pub(super) struct Master {
    pub(super) host: String,
    pub(super) port: u16,
    /// The launcher's name for the job, which may be empty.
    pub(super) identity: String,
    /// Whether the launcher says that there are ranks on other hosts.
    pub(super) spans_hosts: bool,
}

/// What rank 0 sends first.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Banner {
    magic: [u8; 7],
    version: u8,
    job: U64,
    size: U32,
}

/// A rank's answer to the banner. `len` bytes follow it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Hello {
    banner: Banner,
    rank: U32,
    /// How much longer the rank will wait. Rank 0 stops in time to tell it which ranks are missing.
    timeout_ms: U32,
    len: U16,
}

/// Rank 0's result starts with one of these bytes. After `TABLE` come each rank's length and bytes.
const TABLE: u8 = 0;
const RANK_TAKEN: u8 = 1;
/// The length of a rank that never joined.
const ABSENT: u16 = u16::MAX;

impl Master {
    pub(super) fn all_gather(&self, call: Call<'_>) -> Result<Vec<Vec<u8>>> {
        let addresses = self.resolve(call.deadline)?;
        call.complete(match call.rank {
            0 => server::gather(self, &addresses, call)?,
            _ => client::join(self, &addresses, call)?,
        })
    }

    /// The ports after `MASTER_PORT`, or before it where there are too few.
    fn ports(&self) -> std::ops::RangeInclusive<u16> {
        match self.port.checked_add(PORTS) {
            Some(last) => self.port + 1..=last,
            None => self.port - PORTS..=self.port - 1,
        }
    }

    fn describe(&self) -> String {
        let (first, last) = self.ports().into_inner();
        format!("MASTER_ADDR {:?}, ports {first} to {last}", self.host)
    }

    fn banner(&self, size: usize) -> Banner {
        // FNV-1a, spelled out since all ranks must agree whatever they were built with.
        let bytes = self.port.to_be_bytes().into_iter().chain(self.identity.bytes());
        let job = bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Banner { magic: MAGIC, version: VERSION, job: job.into(), size: (size as u32).into() }
    }

    /// The resolver has no time-out, so it runs on a thread that can be abandoned.
    fn resolve(&self, deadline: Deadline) -> Result<Vec<IpAddr>> {
        let host = self.host.trim_start_matches('[').trim_end_matches(']').to_owned();
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        let (sender, receiver) = mpsc::channel();
        let resolve = move || sender.send((host, 0).to_socket_addrs()).ok();
        let resolved = thread::Builder::new().spawn(resolve).and_then(|_| {
            receiver.recv_timeout(time_left(deadline)?).map_err(|_| io::ErrorKind::TimedOut)?
        });
        resolved.map(|all| all.map(|address| address.ip()).collect()).map_err(|error| {
            failed(format_args!(
                "cannot resolve MASTER_ADDR {:?} ({error}): set it to the name or address of rank 0's host",
                self.host
            ))
        })
    }
}

fn time_left(deadline: Deadline) -> io::Result<Duration> {
    deadline.left().ok_or_else(|| io::ErrorKind::TimedOut.into())
}

/// A non-blocking connection whose first message is still arriving.
struct Connection {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, received: Vec::new() })
    }

    /// The first `len` bytes, if they have arrived. It never waits.
    fn first(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        let missing = len.saturating_sub(self.received.len());
        match (&self.stream).take(missing as u64).read_to_end(&mut self.received) {
            Ok(_) => self.received.get(..len).map(Some).ok_or(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// A blocking connection with one deadline for all its calls, so that a slow peer cannot extend it.
struct TimedStream(TcpStream, Deadline);

impl TimedStream {
    fn new(stream: TcpStream, deadline: Deadline) -> io::Result<Self> {
        stream.set_nonblocking(false).map(|()| Self(stream, deadline))
    }
}

impl Read for TimedStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(time_left(self.1)?))?;
        self.0.read(bytes)
    }
}

impl Write for TimedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(Some(time_left(self.1)?))?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
