//! Noticing that a program means to reach one on another fabric.
//!
//! Separate fabrics have the same addresses and QP numbers, so each end would connect to itself
//! and wait for ever.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::control::ENV_VAR;
use super::seccomp::Syscall;
use super::{orphans, sys};
use crate::config::report;

/// Each search reads all of `/proc`, so a run makes no more than this many.
const SEARCHES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Server {
    /// With its port.
    Tcp(u16),
    /// With its service ID.
    Cm(u64),
}

/// The file that a fabric has in its directory while its CM listens for a service ID.
fn marker(dir: &Path, service: u64) -> PathBuf {
    dir.join(format!("service-{service:x}"))
}

/// The directory of the fabric that a process's environment names.
fn fabric_in(environment: &[u8]) -> Option<&Path> {
    let mut entries = environment.split(|byte| *byte == 0);
    let dir = entries.find_map(|entry| entry.strip_prefix(ENV_VAR.as_bytes())?.strip_prefix(b"="));
    dir.map(|dir| Path::new(OsStr::from_bytes(dir)))
}

/// The sockets that listen on a TCP port, by the names that their descriptors' links have.
fn listening_sockets(port: u16) -> Vec<PathBuf> {
    const LISTEN: &str = "0A";
    let (tables, suffix) = (["tcp", "tcp6"], format!(":{port:04X}"));
    let tables = tables.map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTEN, _, _, _, _, _, inode, ..] if local.ends_with(&suffix) => {
            Some(format!("socket:[{inode}]").into())
        }
        _ => None,
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(socket).collect()
}

/// The address that a call of `connect` names.
fn destination(syscall: &Syscall) -> Option<SocketAddr> {
    let mut bytes = [0; 24];
    syscall.caller().read_some(syscall.args[1], &mut bytes).ok()?;
    let ip: IpAddr = match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
        libc::AF_INET => (*bytes[4..].first_chunk::<4>()?).into(),
        libc::AF_INET6 => (*bytes[8..].first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([bytes[2], bytes[3]])))
}

pub(super) struct Neighbours {
    /// This fabric's directory.
    dir: PathBuf,
    searched: BTreeSet<Server>,
    has_warned: bool,
}

impl Neighbours {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), searched: BTreeSet::new(), has_warned: false }
    }

    /// Lets other fabrics see whether this one's CM listens for a service ID.
    pub(super) fn advertise(&self, service: u64, listens: bool) {
        let path = marker(&self.dir, service);
        // Without the file, only a hint is lost.
        let _ = if listens { fs::write(path, "") } else { fs::remove_file(path) };
    }

    /// A request to this fabric's CM has found nothing listening.
    pub(super) fn check_request(&mut self, service: u64) {
        self.search(Server::Cm(service));
    }

    /// A program connects a socket, on which it may well exchange its QPs' addresses.
    pub(super) fn check_connect(&mut self, syscall: &Syscall) {
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified() || sys::has_address(ip);
        if let Some(to) = destination(syscall)
            && self.may_search(Server::Tcp(to.port()))
            && is_local(to.ip())
        {
            self.search(Server::Tcp(to.port()));
        }
    }

    fn may_search(&self, server: Server) -> bool {
        !self.has_warned && self.searched.len() < SEARCHES && !self.searched.contains(&server)
    }

    fn search(&mut self, server: Server) {
        if !self.may_search(server) {
            return;
        }
        self.searched.insert(server);
        let elsewhere = |wanted: &dyn Fn(&Path) -> bool| {
            orphans::processes("environ", |environment| {
                fabric_in(environment).is_some_and(|dir| dir != self.dir && wanted(dir))
            })
        };
        let found = match server {
            Server::Cm(service) => (!elsewhere(&|dir| marker(dir, service).exists()).is_empty())
                .then(|| format!("the RDMA CM's port {}", service as u16)),
            Server::Tcp(port) => {
                let others = elsewhere(&|_| true);
                let sockets = if others.is_empty() { Vec::new() } else { listening_sockets(port) };
                let listens = |pid: &Pid| {
                    let fds = fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero()));
                    let mut links =
                        fds.into_iter().flatten().flatten().map(|fd| fd.path().read_link());
                    links.any(|link| link.is_ok_and(|link| sockets.contains(&link)))
                };
                (!sockets.is_empty() && others.iter().any(listens))
                    .then(|| format!("TCP port {port}"))
            }
        };
        if let Some(port) = found {
            self.has_warned = true;
            report(format_args!(
                "the server on {port} is on another fabric, which no RDMA from this one reaches; \
                 start both programs with the same `mlx5-direct emulate --fabric NAME`"
            ));
        }
    }
}
