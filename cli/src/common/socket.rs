//! The connection on which a client and a server exchange addresses. Every wait has a time-out.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use socket2::{Domain, Type};

use super::flags;
use super::wait::{Deadline, with_timeout};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A server waits longer for its client, which a person may have yet to start.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(300);
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(20);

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
    pub(crate) bind: Option<IpAddr>,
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

    /// Returns how long a server waits for its client.
    pub(crate) fn client_timeout(&self) -> Duration {
        self.timeout.unwrap_or(CLIENT_TIMEOUT)
    }

    /// Looks a client's server up.
    pub(crate) fn server_addresses(&self) -> Result<Vec<SocketAddr>> {
        let host = self.host.as_deref().unwrap_or_default();
        let name = (host.to_owned(), self.port);
        let addresses = with_timeout(self.timeout(), move || name.to_socket_addrs());
        Ok(addresses.with_context(|| format!("cannot find the host {host:?}"))?.collect())
    }

    /// Returns where a server may listen, the best first.
    pub(crate) fn listening_addresses(&self) -> Vec<SocketAddr> {
        // An IPv6 wildcard takes IPv4 too. The second is for a host without IPv6.
        let all = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        self.bind.map_or(all, |ip| vec![ip]).into_iter().map(|ip| (ip, self.port).into()).collect()
    }
}

/// What carries a [`Socket`]'s bytes.
pub(crate) trait Stream: Send {
    /// Sends in one write, since the upstream programs expect a message in one read.
    fn send(&mut self, message: &[u8]) -> io::Result<()>;
    /// Waits up to `wait` for a byte, and leaves it unread. An error means that the peer is gone.
    fn peek(&mut self, wait: Duration) -> io::Result<Option<u8>>;
    /// Reads some of what has come, once `peek` has found a byte.
    fn take(&mut self, into: &mut [u8]) -> io::Result<usize>;
}

impl Stream for TcpStream {
    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.write_all(message)
    }

    fn peek(&mut self, wait: Duration) -> io::Result<Option<u8>> {
        let mut byte = [0];
        self.set_nonblocking(wait.is_zero())?;
        self.set_read_timeout(Some(wait).filter(|wait| !wait.is_zero()))?;
        let peeked = TcpStream::peek(self, &mut byte);
        self.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(Some(byte[0])),
            Err(error) if is_no_data(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn take(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read(into)
    }
}

/// Makes a client's or a server's TCP connections.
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
            Some(host) => connect(host, flags, self.has_connected)?,
            None => {
                let listener = self.listener.take().map_or_else(|| listen(flags), Ok)?;
                announce(listener.local_addr()?)?;
                accept(self.listener.insert(listener), flags.client_timeout())?
            }
        };
        self.has_connected = true;
        stream.set_write_timeout(Some(flags.timeout()))?;
        stream.set_nodelay(true)?;
        Ok(Socket::new(Box::new(stream), peer, flags, program))
    }
}

fn listen(flags: &SocketFlags) -> Result<TcpListener> {
    let (ip, port) = (flags.bind, flags.port);
    TcpListener::bind(&flags.listening_addresses()[..]).map_err(|error| match (ip, error.kind()) {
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
fn connect(host: &str, flags: &SocketFlags, retry: bool) -> Result<(TcpStream, SocketAddr)> {
    let (addresses, port, timeout) = (flags.server_addresses()?, flags.port, flags.timeout());
    let deadline = Deadline::new(timeout);
    loop {
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for &address in &addresses {
            match call(address, flags) {
                Ok(stream) => return Ok((stream, address)),
                Err(error) => failure = error,
            }
        }
        if let Some(source) = flags.bind.filter(|_| failure.kind() != ErrorKind::ConnectionRefused)
        {
            bail!("cannot call {host} from {source}: {failure}: give an address of this host");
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

fn call(server: SocketAddr, flags: &SocketFlags) -> io::Result<TcpStream> {
    let socket = socket2::Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    flags.bind.map_or(Ok(()), |source| socket.bind(&SocketAddr::new(source, 0).into()))?;
    socket.connect_timeout(&server.into(), flags.timeout()).map(|()| socket.into())
}

pub(crate) struct Socket {
    program: &'static str,
    stream: Box<dyn Stream>,
    pub(crate) peer: SocketAddr,
    is_client: bool,
    pub(crate) deadline: Deadline,
}

impl Socket {
    pub(crate) fn new(
        stream: Box<dyn Stream>,
        peer: SocketAddr,
        flags: &SocketFlags,
        program: &'static str,
    ) -> Self {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let (is_client, deadline) = (flags.is_client(), Deadline::new(flags.timeout()));
        Self { program, stream, peer, is_client, deadline }
    }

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

    pub(crate) fn send(&mut self, message: impl AsRef<[u8]>) -> Result<()> {
        let sent = self.stream.send(message.as_ref());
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
            let stream = &mut self.stream;
            match stream
                .peek(left)
                .and_then(|byte| byte.map_or(Ok(0), |_| stream.take(&mut message[len..])))
            {
                Ok(read) => len += read,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    bail!("{peer} hung up during the handshake: see what it printed")
                }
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
        self.stream.peek(wait)
    }

    /// Drops the byte that [`peek`](Self::peek) returned.
    pub(crate) fn skip(&mut self) -> io::Result<()> {
        self.stream.take(&mut [0]).map(drop)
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
