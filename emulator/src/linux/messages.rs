//! Messages with descriptors, between a named fabric and its members.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MOST_FDS: usize = 3;
const LONGEST_MESSAGE: usize = 1 << 16;

/// A Unix socket that keeps its messages apart. Every wait on it is bounded.
#[derive(Debug)]
pub(super) struct Socket(pub OwnedFd);

impl Socket {
    pub(super) fn new(fd: OwnedFd, timeout: Duration) -> io::Result<Self> {
        for direction in [Timeout::Recv, Timeout::Send] {
            sockopt::set_socket_timeout(&fd, direction, Some(timeout))?;
        }
        Ok(Self(fd))
    }

    pub(super) fn unconnected(timeout: Duration) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        Self::new(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?, timeout)
    }

    pub(super) fn pair(timeout: Duration) -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (one, other) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self::new(one, timeout)?, Self::new(other, timeout)?))
    }

    /// Whether the process at the other end runs as the same user as this one.
    pub(super) fn is_same_user(&self) -> bool {
        let peer =
            nix::sys::socket::getsockopt(&self.0, nix::sys::socket::sockopt::PeerCredentials);
        peer.is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
    }

    pub(super) fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let bytes = postcard::to_allocvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(fds));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The other end's closing is an error of the kind `UnexpectedEof`.
    pub(super) fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut bytes = vec![0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            rustix::net::recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let fds = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(fds)) => fds.collect(),
            _ => Vec::new(),
        };
        match &bytes[..received.bytes] {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => Ok((postcard::from_bytes(bytes).map_err(io::Error::other)?, fds)),
        }
    }
}
