//! Connecting through the RDMA CM: the control QP under `-R` and `-z`, and the test's under `-R`.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mlx5_direct::rdmacm::{Connection, Connector, Incoming, Listener};
use mlx5_direct::{Device, ErrorKind, QueuePair, Rc, Route};

use super::args::Args;
use super::handshake::SAME_FLAGS;
use super::link::Link;
use crate::common::flags::{BackendChoice, PortFlags};
use crate::common::socket::{RETRY_INTERVAL, Socket};
use crate::common::wait::Deadline;

/// Returns the first success, or else the last failure.
fn first_that_works<T>(
    addresses: Vec<SocketAddr>,
    attempt: impl Fn(SocketAddr) -> Result<T>,
) -> Result<T> {
    let none = Err(anyhow!("the host has no address"));
    addresses.into_iter().fold(none, |result, address| result.or_else(|_| attempt(address)))
}

/// A client's or a server's way to its peer. Every QP is connected on the one port of `-p`.
pub(super) struct Cm<'a> {
    args: &'a Args,
    listener: Option<Listener>,
    /// The address at which a client has found its server.
    server: Option<SocketAddr>,
}

impl<'a> Cm<'a> {
    pub(super) fn new(args: &'a Args) -> Self {
        Self { args, listener: None, server: None }
    }

    /// Makes the control connection, and returns it with the port that its address has chosen. A
    /// server first passes the address that it listens on to `announce`.
    pub(super) fn meet(
        &mut self,
        backend: BackendChoice,
        announce: impl Fn(SocketAddr) -> Result<()>,
    ) -> Result<(Socket, PortFlags)> {
        let (flags, timeout) = (&self.args.socket, self.args.socket.timeout());
        let (link, peer, port) = if flags.is_client() {
            let resolve = |address| Ok((address, self.resolve(address)?));
            // perftest listens on IPv4 alone, unless it is told otherwise.
            let mut addresses = flags.server_addresses()?;
            addresses.sort_by_key(|address| address.is_ipv6() != self.args.path.ipv6_addr);
            let (server, connector) = first_that_works(addresses, resolve)?;
            let (device, port) = self.open(connector.device(), connector.route(), backend)?;
            // A server that has had one run takes a while to listen again.
            let retries = self.server.replace(server).is_some();
            let link = Link::new(&device, connector.route(), timeout, |qp| self.call(qp, retries))?;
            (link, server, port)
        } else {
            let listen =
                || first_that_works(flags.listening_addresses(), |at| Ok(Listener::bind(at)?));
            let listener = self.listener.take().map_or_else(listen, Ok)?;
            announce(listener.local_addr())?;
            self.listener = Some(listener);
            let wait = flags.client_timeout();
            let request = self.next_request(wait)?.with_context(|| {
                format!("no client called within {wait:?}: start one sooner, or raise --timeout")
            })?;
            let (peer, route) = (request.peer_addr(), request.route());
            let (device, port) = self.open(request.device(), route, backend)?;
            (
                Link::new(&device, route, timeout, |qp| Ok(request.accept(qp, b"", timeout)?))?,
                peer,
                port,
            )
        };
        Ok((Socket::new(Box::new(link), peer, flags, "perftest"), port))
    }

    /// Opens the device that an address has led to, unless `-d` or `-i` names another.
    fn open(
        &self,
        name: &str,
        route: Route,
        backend: BackendChoice,
    ) -> Result<(Device, PortFlags)> {
        let PortFlags { ib_dev, ib_port } = &self.args.path.port;
        let number = (1..=u8::MAX).find(|number| route.port(*number) == route);
        ensure!(
            ib_dev.as_ref().is_none_or(|wanted| wanted == name) && ib_port.or(number) == number,
            "the address leads to port {} of {name}: leave -d and -i out, or use another address",
            number.unwrap_or(1)
        );
        let port = PortFlags { ib_dev: Some(name.into()), ib_port: number };
        Ok((port.open(backend)?, port))
    }

    /// Connects one of the test's QPs, after [`meet`](Self::meet).
    pub(super) fn connect(&mut self, qp: &mut QueuePair<Rc>) -> Result<Connection> {
        if self.server.is_some() {
            // perftest's server listens for these only after it has said that it is ready.
            return self.call(qp, true);
        }
        let timeout = self.args.socket.timeout();
        let request = self.next_request(timeout)?;
        let request =
            request.with_context(|| format!("the peer connected too few QPs: {SAME_FLAGS}"))?;
        Ok(request.accept(qp, b"", timeout)?)
    }

    fn resolve(&self, server: SocketAddr) -> mlx5_direct::Result<Connector> {
        let flags = &self.args.socket;
        match flags.bind {
            Some(source) => Connector::resolve_from((source, 0).into(), server, flags.timeout()),
            None => Connector::resolve(server, flags.timeout()),
        }
    }

    fn next_request(&mut self, wait: Duration) -> Result<Option<Incoming>> {
        self.listener.as_mut().map_or(Ok(None), |listener| Ok(listener.next_request(wait)?))
    }

    /// With `retries`, waits for the server to listen.
    fn call(&self, qp: &mut QueuePair<Rc>, retries: bool) -> Result<Connection> {
        let (server, timeout) = (self.server.context("no server")?, self.args.socket.timeout());
        let deadline = Deadline::new(timeout);
        loop {
            match self.resolve(server)?.connect(qp, b"", timeout) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                Err(_) if retries && deadline.left().is_some() => thread::sleep(RETRY_INTERVAL),
                result => return result.map_err(|error| anyhow!("{error}, and {SAME_FLAGS}")),
            }
        }
    }
}
