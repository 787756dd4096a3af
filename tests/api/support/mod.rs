//! What the cases share.

#[macro_use]
mod ways;

pub(crate) mod application;
mod fixtures;
pub(crate) mod heap;
mod rig;
mod softroce;

use std::fmt::{Debug, Display};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use mlx5_direct::{Completion, CompletionQueue, Error, ErrorKind, Region, Shared, Status};
pub(crate) use rig::{End, Rig, connect, looped};
pub(crate) use ways::{Setup, Way};

/// How long to wait for what must happen. Only a failing test ever waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// How long to wait for what must not happen.
pub(crate) const MOMENT: Duration = Duration::from_millis(20);

const WORKSPACE: &str = env!("CARGO_MANIFEST_DIR");

/// Builds what the Soft-RoCE guest cannot.
fn prepare_guest() {
    let _ = (fixtures::application(), fixtures::lacking());
}

/// Calls `attempt` until it gives a value, and leaves the CPU to the device in between.
#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it did not happen within {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Polls until at least one completion has gone to `handle`.
#[track_caller]
pub(crate) fn poll_some(cq: &mut CompletionQueue, mut handle: impl FnMut(Completion)) {
    eventually(|| (cq.poll(&mut handle) > 0).then_some(()));
}

/// The next `count` completions.
#[track_caller]
pub(crate) fn take(cq: &mut CompletionQueue, count: usize) -> Vec<Completion> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let left = count - taken.len();
        eventually(|| (cq.poll_at_most(left, |one| taken.push(one)) > 0).then_some(()));
    }
    taken
}

/// The next completion.
#[track_caller]
pub(crate) fn one(cq: &mut CompletionQueue) -> Completion {
    take(cq, 1).remove(0)
}

pub(crate) fn status(completion: &Completion) -> Option<Status> {
    completion.result().err().map(|failure| failure.status())
}

/// The id of each completion, and its status if it failed.
pub(crate) fn outcomes(completions: &[Completion]) -> Vec<(u64, Option<Status>)> {
    completions.iter().map(|completion| (completion.id(), status(completion))).collect()
}

/// The ids of completions that must all have succeeded.
#[track_caller]
pub(crate) fn ids(completions: &[Completion]) -> Vec<u64> {
    assert_eq!(completions.iter().find_map(|completion| completion.result().err()), None);
    completions.iter().map(Completion::id).collect()
}

/// The contents of a successful completion's buffers, end to end.
#[track_caller]
pub(crate) fn contents(completion: &Completion) -> Vec<u8> {
    completion.result().unwrap();
    completion.buffer().unwrap().list().flat_map(|buffer| buffer.to_vec()).collect()
}

/// Bytes that differ from place to place, and from seed to seed.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let byte = |at: u64| (seed.wrapping_mul(8191) ^ at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    (1..=len as u64).map(|at| byte(at) as u8).collect()
}

#[track_caller]
pub(crate) fn bytes_at(region: &Region<Shared>, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{text:?} does not mention {part:?}");
    }
}

/// Asserts that `result` is an error of `kind`, on one line that mentions all `parts`.
#[track_caller]
pub(crate) fn assert_error<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    parts: &[&str],
) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(!error.to_string().contains('\n'), "{error}");
    assert_mentions(error, parts);
}

#[allow(unsafe_code)]
pub(crate) fn is_readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    let mut fd = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut fd, 1, timeout.as_millis() as i32) == 1 }
}
