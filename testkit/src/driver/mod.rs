//! Rigs on the driver, and assertions on its completions and errors.
//!
//! A test module imports all of this one, so it also re-exports what every such module needs.

pub mod application;
pub mod packets;
mod rig;
mod setup;
pub mod tag_matching;

use std::any::Any;
use std::fmt::{Debug, Display};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use mlx5_direct::{
    Completion, CompletionQueue, Error, ErrorKind, Region, Shared, Status, WqeTrace,
};
use mlx5_hwdefs::CtrlSeg;
pub use rig::{DcServer, End, Rig, connect, looped};
pub use setup::{Setup, Variant, ethernet};

pub use crate::{MOMENT, PATIENCE, cases, eventually, heap, pattern};

/// The address of the VM's Soft-RoCE device and of the emulator's first, with any port. It is for
/// the RDMA CM alone: a host may really use it.
pub const GUEST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 0);

/// Polls until at least one completion has gone to `handle`.
#[track_caller]
pub fn poll_some(cq: &mut CompletionQueue, mut handle: impl FnMut(Completion)) {
    eventually(|| (cq.poll(&mut handle) > 0).then_some(()));
}

/// The next `count` completions.
#[track_caller]
pub fn take(cq: &mut CompletionQueue, count: usize) -> Vec<Completion> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let left = count - taken.len();
        eventually(|| (cq.poll_at_most(left, |one| taken.push(one)) > 0).then_some(()));
    }
    taken
}

/// The next completion.
#[track_caller]
pub fn one(cq: &mut CompletionQueue) -> Completion {
    take(cq, 1).remove(0)
}

pub fn status(completion: &Completion) -> Option<Status> {
    completion.result().err().map(|failure| failure.status())
}

/// The id of each completion, and its status if it failed.
pub fn outcomes(completions: &[Completion]) -> Vec<(u64, Option<Status>)> {
    completions.iter().map(|completion| (completion.id(), status(completion))).collect()
}

/// The ids of completions that must all have succeeded.
#[track_caller]
pub fn ids(completions: &[Completion]) -> Vec<u64> {
    assert_eq!(completions.iter().find_map(|completion| completion.result().err()), None);
    completions.iter().map(Completion::id).collect()
}

/// The contents of a successful completion's buffers, end to end.
#[track_caller]
pub fn contents(completion: &Completion) -> Vec<u8> {
    completion.result().unwrap();
    completion.buffer().unwrap().list().flat_map(|buffer| buffer.to_vec()).collect()
}

/// The control segment of a WQE.
pub fn ctrl(wqe: &WqeTrace) -> CtrlSeg {
    CtrlSeg::from_bytes(*wqe.bytes().first_chunk().unwrap())
}

#[track_caller]
pub fn bytes_at(region: &Region<Shared>, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_mentions(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{text:?} does not mention {part:?}");
    }
}

/// Asserts that `result` is an error of `kind`, on one line that mentions all `parts`.
#[track_caller]
pub fn assert_error<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    parts: &[&str],
) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(!error.to_string().contains('\n'), "{error}");
    assert_mentions(error, parts);
}

/// Drops what `make` returns in each possible order.
pub fn in_every_order<const N: usize>(mut make: impl FnMut() -> [Box<dyn Any>; N]) {
    for mut order in 0..(1..=N).product() {
        let mut handles = Vec::from(make());
        while let len @ 1.. = handles.len() {
            drop(handles.remove(order % len));
            order /= len;
        }
    }
}

#[allow(unsafe_code)]
pub fn is_readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    let mut fd = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut fd, 1, timeout.as_millis() as i32) == 1 }
}
