//! The TCP connection on which a client and a server exchange addresses. Every wait has a time-out.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::flags;
use super::wait::{Deadline, with_timeout};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A server waits longer for its client, which a person may have yet to start.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Where the server is, and how long the two ends wait for each other.
#[derive(Debug, clap::Args)]
pub(crate) struct SocketFlags {
    /// The server to connect to. Without it, be the server
    host: Option<String>,
    /// The TCP port of the handshake. With 0, a server takes a free one and prints it
    #[arg(short, long, value_parser = flags::number::<u16>, default_value_t = 18515)]
    port: u16,
    /// The IP address on which a server listens [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    bind: Option<IpAddr>,
    /// The longest wait for a silent peer [default: 10, and 300 for a client to call]
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds)]
    pub(crate) timeout: Option<Duration>,
}

impl SocketFlags {
    pub(crate) fn is_client(&self) -> bool {
        self.host.is_some()
    }

    /// Returns the longest wait for a peer that has connected.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(TIMEOUT)
    }
}

/// Makes a client's or a server's connections.
pub(crate) struct Connector<'a> {
    flags: &'a SocketFlags,
    /// What the peer must be running.
    program: &'static str,
    listener: Option<TcpListener>,
    has_connected: bool,
}

impl<'a> Connector<'a> {
    pub(crate) fn new(flags: &'a SocketFlags, program: &'static str) -> Self {
        Self { flags, program, listener: None, has_connected: false }
    }

    /// Makes one connection. A server first passes the address that it listens on to `announce`.
    pub(crate) fn connect(
        &mut self,
        announce: impl Fn(SocketAddr) -> Result<()>,
    ) -> Result<Socket> {
        let Self { flags, program, .. } = *self;
        let (stream, peer) = match &flags.host {
            Some(host) => connect(host, flags.port, flags.timeout(), self.has_connected)?,
            None => {
                let listener =
                    self.listener.take().map_or_else(|| listen(flags.bind, flags.port), Ok)?;
                announce(listener.local_addr()?)?;
                accept(self.listener.insert(listener), flags.timeout.unwrap_or(CLIENT_TIMEOUT))?
            }
        };
        self.has_connected = true;
        stream.set_write_timeout(Some(flags.timeout()))?;
        stream.set_nodelay(true)?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let (is_client, deadline) = (flags.is_client(), Deadline::new(flags.timeout()));
        Ok(Socket { program, stream, peer, is_client, deadline })
    }
}

fn listen(ip: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let listener = match ip {
        Some(ip) => TcpListener::bind((ip, port)),
        // An IPv6 socket accepts IPv4 too. The fallback is for a host without IPv6.
        None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
    };
    listener.map_err(|error| match (ip, error.kind()) {
        (Some(ip), ErrorKind::AddrNotAvailable) => {
            anyhow!("cannot listen on {ip}: give --bind an address of this host")
        }
        _ => anyhow!("cannot listen on port {port}: {error}: choose another with -p"),
    })
}

fn accept(listener: &TcpListener, wait: Duration) -> Result<(TcpStream, SocketAddr)> {
    let listener = listener.try_clone()?;
    match with_timeout(wait, move || listener.accept()) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            bail!("no client called within {wait:?}: start one sooner, or raise --timeout")
        }
        accepted => accepted.context("cannot accept a client"),
    }
}

/// With `retry`, waits for the server to listen again after an earlier connection.
fn connect(
    host: &str,
    port: u16,
    timeout: Duration,
    retry: bool,
) -> Result<(TcpStream, SocketAddr)> {
    let name = (host.to_owned(), port);
    let addresses = with_timeout(timeout, move || name.to_socket_addrs())
        .with_context(|| format!("cannot find the host {host:?}"))?;
    let deadline = Deadline::new(timeout);
    loop {
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for &address in addresses.as_slice() {
            match TcpStream::connect_timeout(&address, timeout) {
                Ok(stream) => return Ok((stream, address)),
                Err(error) => failure = error,
            }
        }
        ensure!(retry, "cannot connect to {host}, port {port}: {failure}: start the server first");
        ensure!(
            deadline.left().is_some(),
            "{host} did not listen on port {port} again within {timeout:?}: an upstream server takes \
             one run, so start it twice in a row"
        );
        thread::sleep(RETRY_INTERVAL);
    }
}

pub(crate) struct Socket {
    program: &'static str,
    stream: TcpStream,
    pub(crate) peer: SocketAddr,
    is_client: bool,
    pub(crate) deadline: Deadline,
}

impl Socket {
    /// Sends `ours` and calls `receive`, in the upstream programs' order: the client sends first.
    pub(crate) fn exchange<T>(
        &mut self,
        ours: impl AsRef<[u8]>,
        receive: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.deadline.restart();
        if self.is_client {
            self.send(ours)?;
            return receive(self);
        }
        let theirs = receive(self)?;
        self.send(ours).map(|()| theirs)
    }

    /// Checks that the peer was given the same value for each flag. `tag` names the protocol.
    pub(crate) fn agree(&mut self, tag: &str, flags: &[(&str, u64)]) -> Result<()> {
        let ours: Vec<_> = flags.iter().map(|&(_, value)| value).collect();
        for (&(flag, ours), theirs) in flags.iter().zip(self.exchange_words(tag, &ours)?) {
            ensure!(ours == theirs, "the peer's {flag} differs: give both ends the same");
        }
        Ok(())
    }

    /// Sends `words` after a tag, and returns as many words that the peer sent after the same tag.
    pub(crate) fn exchange_words(&mut self, tag: &str, words: &[u64]) -> Result<Vec<u64>> {
        let ours: String = words.iter().map(|word| format!(":{word:016x}")).collect();
        self.send(format!("{tag}{ours}"))?;
        let theirs = self.receive(&format!("{tag}{}", ":################".repeat(words.len())))?;
        Ok(hex_fields(&theirs[tag.len()..]).into_iter().map(|word| word as u64).collect())
    }

    /// Sends in one write, since the upstream programs expect a message in one read.
    pub(crate) fn send(&mut self, message: impl AsRef<[u8]>) -> Result<()> {
        let sent = self.stream.write_all(message.as_ref());
        sent.with_context(|| format!("lost {} during the handshake", self.peer))
    }

    /// Reads a message of this form, and fails at the first byte that does not match. A `#`
    /// stands for a hexadecimal digit, and a `?` for any byte.
    pub(crate) fn receive(&mut self, form: &str) -> Result<Vec<u8>> {
        let Self { peer, program, .. } = *self;
        let mut message = vec![0; form.len()];
        let mut len = 0;
        while len < form.len() {
            let Some(left) = self.deadline.left() else {
                bail!(
                    "{peer} did not finish the handshake within {:?}: check that it is a \
                     {program} program",
                    self.deadline.timeout
                );
            };
            self.stream.set_read_timeout(Some(left))?;
            match self.stream.read(&mut message[len..]) {
                Ok(0) => bail!("{peer} hung up during the handshake: see what it printed"),
                Ok(read) => len += read,
                Err(error) if is_no_data(&error) => {}
                Err(error) => bail!("lost {peer} during the handshake: {error}"),
            }
            let fits = |(byte, wanted): (&u8, u8)| match wanted {
                b'#' => byte.is_ascii_hexdigit(),
                b'?' => true,
                _ => *byte == wanted,
            };
            if !message[..len].iter().zip(form.bytes()).all(fits) {
                return Err(self.protocol_error(&message[..len]));
            }
        }
        Ok(message)
    }

    pub(crate) fn receive_bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.receive(&"?".repeat(N))?[..].try_into()?)
    }

    /// Returns the error for a message that the expected program would not send.
    pub(crate) fn protocol_error(&self, message: &[u8]) -> anyhow::Error {
        let (Self { peer, program, .. }, text) = (self, message.escape_ascii());
        anyhow!("{peer} is not a {program} program: it sent \"{text}\"; check the port")
    }

    /// Waits up to `wait` for a byte, and leaves it unread. An error means that the peer is gone.
    pub(crate) fn peek(&mut self, wait: Duration) -> io::Result<Option<u8>> {
        let mut byte = [0];
        self.stream.set_nonblocking(wait.is_zero())?;
        self.stream.set_read_timeout(Some(wait).filter(|wait| !wait.is_zero()))?;
        let peeked = self.stream.peek(&mut byte);
        self.stream.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(Some(byte[0])),
            Err(error) if is_no_data(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Drops the byte that [`peek`](Self::peek) returned.
    pub(crate) fn skip(&mut self) -> io::Result<()> {
        self.stream.read_exact(&mut [0])
    }
}

/// Returns the hexadecimal numbers between the colons of a message.
pub(crate) fn hex_fields(message: &[u8]) -> Vec<u128> {
    let text = String::from_utf8_lossy(message);
    text.split([':', '\0']).filter_map(|field| u128::from_str_radix(field, 16).ok()).collect()
}

fn is_no_data(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
