//! The TCP connection on which two ends find each other. Every wait on it is bounded.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::common::flags;
use crate::common::wait::{Patience, within};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A person has yet to start the client.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(300);
const REDIAL: Duration = Duration::from_millis(20);

/// Where the server is, and how long the two ends wait for each other.
#[derive(Debug, clap::Args)]
pub(crate) struct SocketFlags {
    /// The server to connect to. Without it, be the server
    pub(crate) host: Option<String>,
    /// The TCP port of the handshake. With 0, a server takes a free one and prints it
    #[arg(short, long, value_parser = flags::number::<u16>, default_value_t = 18515)]
    port: u16,
    /// The IP address on which a server listens [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    bind: Option<IpAddr>,
    /// The longest wait for a silent peer [default: 10, and 300 for a client to call]
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds)]
    timeout: Option<Duration>,
}

impl SocketFlags {
    /// The longest wait for a peer that has called.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout_or(TIMEOUT)
    }

    /// The limit of a wait that needs another default.
    pub(crate) fn timeout_or(&self, default: Duration) -> Duration {
        self.timeout.unwrap_or(default)
    }
}

enum Role<'a> {
    Client { host: &'a str, has_met: bool },
    Server { listener: TcpListener, address: SocketAddr },
}

/// A server that listens, or a client that knows whom to call.
pub(crate) struct Meeting<'a> {
    flags: &'a SocketFlags,
    /// What the peer must be running.
    program: &'static str,
    role: Role<'a>,
}

impl<'a> Meeting<'a> {
    pub(crate) fn arrange(flags: &'a SocketFlags, program: &'static str) -> Result<Self> {
        let role = match &flags.host {
            Some(host) => Role::Client { host, has_met: false },
            None => {
                let listener = listen(flags.bind, flags.port)?;
                Role::Server { address: listener.local_addr()?, listener }
            }
        };
        Ok(Self { flags, program, role })
    }

    pub(crate) fn listens_on(&self) -> Option<SocketAddr> {
        match self.role {
            Role::Client { .. } => None,
            Role::Server { address, .. } => Some(address),
        }
    }

    /// Makes one connection. For a later one, a client waits for the server to listen again.
    pub(crate) fn meet(&mut self) -> Result<Socket> {
        let timeout = self.flags.timeout();
        let (stream, peer) = match &mut self.role {
            Role::Server { listener, .. } => {
                accept(listener, self.flags.timeout_or(CLIENT_TIMEOUT))?
            }
            Role::Client { host, has_met } => {
                let again = std::mem::replace(has_met, true);
                call(host, self.flags.port, timeout, again)?
            }
        };
        stream.set_write_timeout(Some(timeout))?;
        stream.set_nodelay(true)?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        Ok(Socket { program: self.program, stream, peer, patience: Patience::new(timeout) })
    }
}

fn listen(ip: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let listener = match ip {
        Some(ip) => TcpListener::bind((ip, port)),
        // The first takes IPv4 too. The second is for a host without IPv6.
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
    match within(wait, move || listener.accept()) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            bail!("no client called within {wait:?}: start one sooner, or raise --timeout")
        }
        accepted => accepted.context("cannot accept a client"),
    }
}

fn call(host: &str, port: u16, timeout: Duration, again: bool) -> Result<(TcpStream, SocketAddr)> {
    let name = (host.to_owned(), port);
    let addresses = within(timeout, move || name.to_socket_addrs())
        .with_context(|| format!("cannot find the host {host:?}"))?;
    let patience = Patience::new(timeout);
    loop {
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for &address in addresses.as_slice() {
            match TcpStream::connect_timeout(&address, timeout) {
                Ok(stream) => return Ok((stream, address)),
                Err(error) => failure = error,
            }
        }
        ensure!(again, "cannot connect to {host}, port {port}: {failure}: start the server first");
        ensure!(
            patience.left().is_some(),
            "{host} did not listen on port {port} again within {timeout:?}: a stock server takes \
             one run, so start it twice in a row"
        );
        thread::sleep(REDIAL);
    }
}

pub(crate) struct Socket {
    program: &'static str,
    stream: TcpStream,
    peer: SocketAddr,
    patience: Patience,
}

impl Socket {
    pub(crate) fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Starts the handshake's time-out anew.
    pub(crate) fn restart(&mut self) {
        self.patience.restart();
    }

    /// Makes sure that the peer was given the same value for each flag. `tag` names the protocol.
    pub(crate) fn agree(&mut self, tag: &str, terms: &[(&str, u64)]) -> Result<()> {
        let ours: Vec<_> = terms.iter().map(|&(_, value)| value).collect();
        for (&(flag, ours), theirs) in terms.iter().zip(self.swap_words(tag, &ours)?) {
            ensure!(ours == theirs, "the peer's {flag} differs: give both ends the same");
        }
        Ok(())
    }

    /// Sends `words` after a tag, and gives as many that the peer sent after the same.
    pub(crate) fn swap_words(&mut self, tag: &str, words: &[u64]) -> Result<Vec<u64>> {
        let ours: String = words.iter().map(|word| format!(":{word:016x}")).collect();
        self.send(format!("{tag}{ours}"))?;
        let theirs = self.receive(&format!("{tag}{}", ":################".repeat(words.len())))?;
        let words = str::from_utf8(&theirs)?.split(':').skip(1);
        words.map(|word| Ok(u64::from_str_radix(word, 16)?)).collect()
    }

    /// One write, since the stock programs take a message in one read.
    pub(crate) fn send(&mut self, message: impl AsRef<[u8]>) -> Result<()> {
        let sent = self.stream.write_all(message.as_ref());
        sent.with_context(|| format!("lost {} during the handshake", self.peer))
    }

    /// Reads a message of this form, and gives up at the first byte that departs from it. A `#`
    /// stands for a hexadecimal digit, and a `?` for any byte.
    pub(crate) fn receive(&mut self, form: &str) -> Result<Vec<u8>> {
        let Self { peer, program, .. } = *self;
        let mut message = vec![0; form.len()];
        let mut len = 0;
        while len < form.len() {
            let Some(left) = self.patience.left() else {
                bail!(
                    "{peer} did not finish the handshake within {:?}: check that it is a \
                     {program} program",
                    self.patience.timeout()
                );
            };
            self.stream.set_read_timeout(Some(left))?;
            match self.stream.read(&mut message[len..]) {
                Ok(0) => bail!("{peer} hung up during the handshake: see what it printed"),
                Ok(read) => len += read,
                Err(error) if is_silence(&error) => {}
                Err(error) => bail!("lost {peer} during the handshake: {error}"),
            }
            let fits = |(byte, wanted): (&u8, u8)| match wanted {
                b'#' => byte.is_ascii_hexdigit(),
                b'?' => true,
                _ => *byte == wanted,
            };
            if !message[..len].iter().zip(form.bytes()).all(fits) {
                return Err(self.foreign(&message[..len]));
            }
        }
        Ok(message)
    }

    /// The error for a peer that sent what its program would not.
    pub(crate) fn foreign(&self, message: &[u8]) -> anyhow::Error {
        let (Self { peer, program, .. }, text) = (self, message.escape_ascii());
        anyhow!("{peer} is not a {program} program: it sent \"{text}\"; check the port")
    }

    /// Waits up to `wait` for a byte, and leaves it to be read. An error means that the peer is gone.
    pub(crate) fn peek(&mut self, wait: Duration) -> io::Result<Option<u8>> {
        let mut byte = [0];
        self.stream.set_nonblocking(wait.is_zero())?;
        self.stream.set_read_timeout(Some(wait).filter(|wait| !wait.is_zero()))?;
        let peeked = self.stream.peek(&mut byte);
        self.stream.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(Some(byte[0])),
            Err(error) if is_silence(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Drops the byte that [`peek`](Self::peek) gave.
    pub(crate) fn skip(&mut self) -> io::Result<()> {
        self.stream.read_exact(&mut [0])
    }
}

fn is_silence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
