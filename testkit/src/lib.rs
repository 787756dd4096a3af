//! What the workspace's tests share. `docs/internals/testing.md` describes the tests themselves.

// The crate is not published, so an item whose name says everything has no comment.
#![allow(missing_docs)]

pub mod c;
mod cases;
#[cfg(feature = "driver")]
pub mod driver;
pub mod frames;
pub mod heap;
pub mod mpi;
pub mod net;
pub mod process;
pub mod softroce;
pub mod verbs;
mod verbs_process;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use fastrand::Rng;
pub use verbs_process::VerbsProcess;

/// How long to wait for what must happen. Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long to wait for what must not happen.
pub const MOMENT: Duration = Duration::from_millis(30);

/// Calls `attempt` until it returns a value, and leaves the CPU to the device in between.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it did not happen within {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Pseudo-random bytes. With the same seed, a shorter pattern is the start of a longer one.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(size_of::<u64>())];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes.truncate(len);
    bytes
}

/// The folder of the profile that this program was built in, such as `target/debug`.
fn profile_dir() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}
