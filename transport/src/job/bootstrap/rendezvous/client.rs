//! The other ranks' side of the rendezvous.

use std::io::{self, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::{
    ABSENT, Banner, Connection, GRACE, Hello, MAGIC, Master, RANK_TAKEN, TABLE, TimedStream,
    time_left,
};
use crate::error::{Error, ErrorKind, Result};
use crate::job::bootstrap::{Call, MAX_CONTRIBUTION, Table, failed};
use crate::wait::Deadline;

/// Long enough for one lost SYN. A port that drops every SYN delays the other ports by this much.
const CONNECT: Duration = Duration::from_millis(1500);
/// How long a listener has to send its banner before the next port is tried as well.
const HEAD_START: Duration = Duration::from_millis(50);
const FIRST_SLEEP: Duration = Duration::from_millis(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

pub(super) fn join(master: &Master, addresses: &[IpAddr], call: Call<'_>) -> Result<Table> {
    let banner = master.banner(call.size);
    let stream = find_rank_0(master, addresses, banner, call.deadline)?;
    let (rank, table) = (call.rank, exchange(stream, banner, call));
    let table = table.map_err(|error| {
        let predicate = format!("was lost during the exchange of addresses: {error}");
        Error::of_rank(ErrorKind::PeerFailed, 0, predicate)
    })?;
    table.ok_or_else(|| {
        let message = format!("another process has joined as rank {rank}: give each its own rank");
        Error::new(ErrorKind::Environment, message)
    })
}

/// A port where rank 0 may be.
struct Candidate {
    address: SocketAddr,
    connection: Option<Connection>,
}

impl Candidate {
    /// Returns the listener's banner, if it has arrived. A silent listener stays connected, and is
    /// not waited for again.
    fn read_banner(&mut self, deadline: Deadline) -> io::Result<Option<(Banner, TcpStream)>> {
        let (mut connection, wait) = match self.connection.take() {
            Some(connection) => (connection, Duration::ZERO),
            None => {
                let stream =
                    TcpStream::connect_timeout(&self.address, time_left(deadline)?.min(CONNECT))?;
                // A free port in the ephemeral range can connect to itself, and so keep rank 0 out.
                if stream.local_addr()? == self.address {
                    return Ok(None);
                }
                (Connection::new(stream)?, HEAD_START)
            }
        };
        let wait = deadline.within(wait);
        loop {
            match connection.first(size_of::<Banner>())?.map(Banner::read_from_bytes) {
                Some(Ok(banner)) => return Ok(Some((banner, connection.stream))),
                _ if wait.left().is_some() => thread::sleep(FIRST_SLEEP),
                _ => break,
            }
        }
        self.connection = Some(connection);
        Ok(None)
    }
}

fn find_rank_0(
    master: &Master,
    addresses: &[IpAddr],
    ours: Banner,
    deadline: Deadline,
) -> Result<TcpStream> {
    let mut candidates: Vec<_> = master
        .ports()
        .flat_map(|port| addresses.iter().map(move |&address| SocketAddr::new(address, port)))
        .map(|address| Candidate { address, connection: None })
        .collect();
    let mut sleep = FIRST_SLEEP;
    while let Some(left) = deadline.left() {
        for candidate in &mut candidates {
            let Ok(Some((theirs, stream))) = candidate.read_banner(deadline) else { continue };
            if theirs == ours {
                return Ok(stream);
            }
            if theirs.magic == MAGIC && theirs.job == ours.job {
                return Err(failed(format_args!(
                    "rank 0 has a job of {} ranks and protocol {}, and this rank one of {} and {}: \
                     start all ranks alike, and give each job its own MASTER_PORT",
                    theirs.size, theirs.version, ours.size, ours.version
                )));
            }
        }
        thread::sleep(sleep.min(left));
        sleep = LONGEST_SLEEP.min(2 * sleep);
    }
    let predicate = format!(
        "never joined (the time-out is {:?}): see whether it started, and can be reached at {}",
        deadline.timeout,
        master.describe()
    );
    Err(Error::of_rank(ErrorKind::Absent, 0, predicate))
}

/// Sends this rank's entry, and reads the table. Returns `None` if the rank is taken.
fn exchange(stream: TcpStream, banner: Banner, call: Call<'_>) -> io::Result<Option<Table>> {
    let timeout = call.deadline.left().unwrap_or_default().as_millis();
    let hello = Hello {
        banner,
        rank: (call.rank as u32).into(),
        timeout_ms: u32::try_from(timeout).unwrap_or(u32::MAX).into(),
        len: (call.bytes.len() as u16).into(),
    };
    let mut stream = TimedStream::new(stream, call.deadline.extended(GRACE))?;
    stream.write_all(&[hello.as_bytes(), call.bytes].concat())?;

    let mut stream = BufReader::new(stream);
    let mut read = |len: usize| {
        let mut bytes = vec![0; len];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    match read(1)?[0] {
        TABLE => {}
        RANK_TAKEN => return Ok(None),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    }
    let entry = |_| {
        let len = read(2)?;
        match u16::from_be_bytes([len[0], len[1]]) {
            ABSENT => Ok(None),
            len if usize::from(len) <= MAX_CONTRIBUTION => read(len.into()).map(Some),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    };
    (0..call.size).map(entry).collect::<io::Result<_>>().map(Some)
}
