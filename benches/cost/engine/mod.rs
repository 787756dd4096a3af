//! The cases that run on an engine, which is written as an application is: its methods are not
//! inlined, it learns each length at run time, and it returns its errors.

mod c;
mod cache;
pub(super) mod cases;
mod check;
mod nic;
pub(super) mod rig;
mod rust;
mod store;
mod wire;

use std::ffi::c_void;

use mlx5_direct::Address;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ROUND, Result};

/// The depth of each work queue. The receive queue is kept full.
const DEPTH: usize = 4 * ROUND;
/// The sends that may be outstanding.
const SLOTS: usize = 2 * ROUND;
const MAX_INLINE: usize = 60;
const BUFFER_BYTES: usize = 1088;

const GRH_BYTES: usize = 40;
const HEADER_BYTES: usize = size_of::<Header>();

/// What a send buffer holds before its header is written.
const BODY: [u8; BUFFER_BYTES] = {
    let (mut body, mut at) = ([0; BUFFER_BYTES], 0);
    while at < BUFFER_BYTES {
        body[at] = (at % 251) as u8;
        at += 1;
    }
    body
};

/// The start of a message. `len` includes it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) id: u32,
    pub(super) len: u32,
}

/// A method of [`Engine`] that a round calls in a loop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Send,
    Reap,
    Receive,
    Poll,
    Refill,
    Serve,
}

pub(super) trait Engine {
    /// Posts a send: inline if it fits, and else by pointer. A signalled one has its number as its id.
    fn send(&mut self, header: Header) -> Result<()>;
    /// Rings the doorbell.
    fn flush(&mut self) -> Result<()>;
    /// Polls the send CQ.
    fn reap(&mut self, max: usize) -> Result<()>;
    /// Polls the receive CQ, and frees the buffers.
    fn receive(&mut self, max: usize) -> Result<()>;
    /// Polls a CQ that has both sends and receives.
    fn poll(&mut self, max: usize) -> Result<()>;
    /// Posts free buffers as receives.
    fn refill(&mut self, count: usize) -> Result<()>;
    /// Reaps if a send CQE is due, answers up to `max` requests, rings, and reposts their receives.
    fn serve(&mut self, max: usize) -> Result<()>;

    /// The ids of all sends and the lengths of all receives that it has polled, added up.
    fn sum(&self) -> u64;
    /// Its `struct ibv_qp *`.
    fn qp(&mut self) -> *mut c_void;
    fn connect(&mut self, peer: &Address) -> Result<()>;

    /// The application's loop: one step for all of `messages`, `batch` at a time.
    fn run(&mut self, step: Step, messages: &[Header], batch: usize) -> Result<()> {
        let mut batches = messages.chunks(batch);
        match step {
            Step::Send => batches.try_for_each(|headers| {
                headers.iter().try_for_each(|&header| self.send(header))?;
                self.flush()
            }),
            Step::Reap => batches.try_for_each(|_| self.reap(batch)),
            Step::Receive => batches.try_for_each(|_| self.receive(batch)),
            Step::Poll => batches.try_for_each(|_| self.poll(batch)),
            Step::Refill => batches.try_for_each(|_| self.refill(batch)),
            Step::Serve => batches.try_for_each(|_| self.serve(batch)),
        }
    }
}
