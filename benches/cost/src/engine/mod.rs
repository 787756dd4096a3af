//! The cases that run on an engine, which is written as an application is: its methods are not
//! inlined, it learns each length at run time, and it returns its errors.

mod c;
pub(crate) mod cases;
mod endpoint;
pub(crate) mod rig;
mod rust;
mod storage;

use std::ffi::c_void;

use mlx5_bench_loops::ROUND;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An application's usual error type, whose cost is part of the measurement.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The depth of each work queue. The receive queue is kept full.
const DEPTH: usize = 4 * ROUND;
/// The sends that may be outstanding.
const SLOTS: usize = 2 * ROUND;
const MAX_INLINE: usize = 60;
const BUFFER_BYTES: usize = 1088;
const HEADER_BYTES: usize = size_of::<Header>();

/// What a send buffer holds before its header is written.
fn body() -> [u8; BUFFER_BYTES] {
    std::array::from_fn(|at| (at % 251) as u8)
}

/// The start of a message. `len` includes it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub id: u32,
    pub len: u32,
}

/// What an engine does to each batch of messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// Posts each inline if it fits, and else by pointer, and rings. A send's id is its number.
    Send,
    /// Polls the send CQ.
    Reap,
    /// Polls the receive CQ, and frees the buffers.
    Receive,
    /// Polls a CQ that has both sends and receives.
    Poll,
    /// Posts free buffers as receives.
    Refill,
    /// Reaps if a send CQE is due, answers the requests, rings, and reposts their receives.
    Serve,
}

pub(crate) trait Engine {
    /// The application's loop: one step for all of `messages`, `batch` at a time.
    fn run(&mut self, step: Step, messages: &[Header], batch: usize) -> Result<()>;
    /// The ids of all sends and the lengths of all receives that it has polled, added up.
    fn sum(&self) -> u64;
    /// Its `struct ibv_qp *`.
    fn qp(&mut self) -> *mut c_void;
}
