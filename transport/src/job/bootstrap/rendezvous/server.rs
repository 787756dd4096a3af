//! Rank 0's side of the rendezvous.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::{ABSENT, Banner, Connection, GRACE, Hello, Master, RANK_TAKEN, TABLE, TimedStream};
use crate::error::Result;
use crate::job::bootstrap::{Call, MAX_CONTRIBUTION, Table, failed};
use crate::wait::Deadline;

/// The connections that may be silent at once, beyond one for each rank. Then the oldest is
/// dropped.
const SPARE_CONNECTIONS: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(super) fn gather(master: &Master, addresses: &[IpAddr], call: Call<'_>) -> Result<Table> {
    let listener = listen(master, addresses)?;
    let banner = master.banner(call.size);
    let mut table = vec![None; call.size];
    table[0] = Some(call.bytes.to_vec());
    let (mut connections, mut clients) = (VecDeque::new(), Vec::new());
    let mut deadline = call.deadline;

    while clients.len() + 1 < call.size && deadline.left().is_some() {
        thread::sleep(POLL_INTERVAL);
        for _ in 0..SPARE_CONNECTIONS {
            let Some(stream) = accept(&listener, call.size)? else { break };
            if connections.len() >= call.size + SPARE_CONNECTIONS {
                connections.pop_front();
            }
            connections.extend(send_banner(stream, banner).ok());
        }
        for mut connection in std::mem::take(&mut connections) {
            match read_hello(&mut connection, banner) {
                Ok(None) => connections.push_back(connection),
                Ok(Some((rank, ..))) if table[rank].is_some() => {
                    let _ = connection.stream.write_all(&[RANK_TAKEN]);
                }
                Ok(Some((rank, timeout, bytes))) => {
                    table[rank] = Some(bytes);
                    deadline = deadline.within(timeout);
                    clients.push(connection.stream);
                }
                Err(_) => {}
            }
        }
    }
    // A rank that goes straight on to another all-gather must not find this listener.
    drop(listener);

    let mut result = vec![TABLE];
    for entry in &table {
        result.extend(entry.as_ref().map_or(ABSENT, |bytes| bytes.len() as u16).to_be_bytes());
        result.extend(entry.iter().flatten());
    }
    for client in clients {
        // If a rank has died since, the job finds that out when it connects.
        let _ = TimedStream::new(client, Deadline::after(GRACE))
            .and_then(|mut client| client.write_all(&result));
    }
    Ok(table)
}

/// The address to bind: `MASTER_ADDR` itself, unless ranks on other hosts could not reach that.
/// Debian maps a host's own name to a loopback address.
fn bind_address(master: &Master, address: IpAddr) -> IpAddr {
    let is_literal =
        master.host == "localhost" || master.host.trim_matches(['[', ']']).parse() == Ok(address);
    match address {
        _ if !address.is_loopback() || is_literal || !master.spans_hosts => address,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

fn listen(master: &Master, addresses: &[IpAddr]) -> Result<TcpListener> {
    let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for &address in addresses {
        for port in master.ports() {
            let listener = TcpListener::bind((bind_address(master, address), port));
            match listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener)) {
                Ok(listener) => return Ok(listener),
                Err(error) => cause = error,
            }
        }
    }
    let fix = match cause.kind() {
        io::ErrorKind::AddrNotAvailable => "set MASTER_ADDR to an address of rank 0's host",
        _ => "choose another MASTER_PORT",
    };
    Err(failed(format_args!("rank 0 cannot listen at {} ({cause}): {fix}", master.describe())))
}

fn accept(listener: &TcpListener, size: usize) -> Result<Option<TcpStream>> {
    match listener.accept() {
        Ok((stream, _)) => Ok(Some(stream)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(failed(format_args!(
                "rank 0 cannot hold a socket for each of {size} ranks ({error}): raise `ulimit -n`"
            )))
        }
        // No connection is waiting, or its client has already closed it.
        Err(_) => Ok(None),
    }
}

fn send_banner(stream: TcpStream, banner: Banner) -> io::Result<Connection> {
    let mut connection = Connection::new(stream)?;
    connection.stream.write_all(banner.as_bytes()).map(|()| connection)
}

/// A client's rank, remaining time-out and bytes, once they have all arrived.
fn read_hello(
    connection: &mut Connection,
    banner: Banner,
) -> io::Result<Option<(usize, Duration, Vec<u8>)>> {
    const HELLO: usize = size_of::<Hello>();
    let Some(Ok(hello)) = connection.first(HELLO)?.map(Hello::read_from_bytes) else {
        return Ok(None);
    };
    let len = usize::from(hello.len.get());
    if hello.banner != banner || hello.rank >= banner.size || len > MAX_CONTRIBUTION {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let timeout = Duration::from_millis(hello.timeout_ms.get().into());
    let whole = connection.first(HELLO + len)?;
    Ok(whole.map(|whole| (hello.rank.get() as usize, timeout, whole[HELLO..].to_vec())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_hides_the_host_from_other_ranks_widens_the_address() {
        for (host, resolved, spans_hosts, expected) in [
            ("node0", "192.0.2.7", true, "192.0.2.7"),
            ("node0", "127.0.1.1", false, "127.0.1.1"),
            ("node0", "127.0.1.1", true, "0.0.0.0"),
            ("localhost", "127.0.0.1", true, "127.0.0.1"),
            ("127.0.0.1", "127.0.0.1", true, "127.0.0.1"),
            ("[::1]", "::1", true, "::1"),
        ] {
            let master =
                Master { host: host.into(), port: 1, identity: String::new(), spans_hosts };
            assert_eq!(bind_address(&master, resolved.parse().unwrap()).to_string(), expected);
        }
    }

    #[test]
    fn the_ports_never_include_the_masters_or_wrap() {
        let ports = |port| {
            Master { host: String::new(), port, identity: String::new(), spans_hosts: false }
                .ports()
        };
        assert_eq!(
            [ports(29500), ports(65527), ports(65535)],
            [29501..=29508, 65528..=65535, 65527..=65534]
        );
    }
}
