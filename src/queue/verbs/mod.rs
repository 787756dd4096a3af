//! The verbs back end.
//!
//! Requests are written as on a card, into rings in plain memory. Ringing turns the new WQEs into work
//! requests, and polling retires the slot that each work completion names.

#![allow(unsafe_code)]

mod offloads;
mod poll;
mod reader;
mod recv;
mod send;

use std::ffi::c_int;
use std::ops::Range;
use std::{ptr, slice};

use mlx5_hwdefs::{CtrlSeg, Opcode};

use super::Direction;
use super::slot::SLOT_BYTES;
use crate::sys::verbs::ibv_sge;

pub(crate) use offloads::bind_objects;
pub(crate) use poll::VerbsCq;
pub(super) use poll::{Fetched, arrival, as_cqe, decode};
pub(crate) use reader::{Reader, address_vector};
pub(crate) use recv::RecvTranslator;
pub(crate) use send::SendTranslator;

/// The most work requests in one call. A longer batch takes several.
const CHAIN: usize = 64;

/// The provider took only the requests before `seq`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rejected {
    pub(crate) seq: u64,
    pub(crate) errno: c_int,
}

impl Rejected {
    /// `bad` is the provider's pointer to the first of `chain` that it did not take, and `first`
    /// the sequence number of the chain's start.
    #[cold]
    fn new<W>(first: u64, chain: &[W], bad: *const W, errno: c_int) -> Self {
        let taken = chain.iter().position(|request| ptr::eq(request, bad)).unwrap_or(0);
        Self { seq: first + taken as u64, errno }
    }
}

/// A failed work completion keeps only its `wr_id`, so that has the counter and the direction. It is laid
/// out as the first word of a control segment, whose opcode a tracer is shown.
#[derive(Clone, Copy)]
struct WrId(u64);

impl WrId {
    const COUNTER_SHIFT: u32 = 8;
    const RECEIVE: u64 = 1 << 32;

    #[inline(always)]
    fn send(ctrl: CtrlSeg) -> Self {
        Self(ctrl.opmod_idx_opcode.get().into())
    }

    #[inline(always)]
    fn receive(entry: usize) -> Self {
        Self(((entry as u64) << Self::COUNTER_SHIFT) + Self::RECEIVE)
    }

    #[inline(always)]
    fn direction(self) -> Direction {
        if self.0 < Self::RECEIVE { Direction::Send } else { Direction::Recv }
    }

    /// As [`Found::offset`](super::poll::Found::offset).
    #[inline(always)]
    fn offset(self) -> usize {
        (self.0 >> (Self::COUNTER_SHIFT - SLOT_BYTES.ilog2())) as usize
    }

    fn counter(self) -> u16 {
        (self.0 >> Self::COUNTER_SHIFT) as u16
    }

    fn opcode(self) -> Opcode {
        Opcode(self.0 as u8)
    }
}

/// Work requests that are linked in order once and for all, so that the last few are a chain as they
/// stand. Each has a list of its own.
struct Chain<W> {
    requests: Vec<W>,
    _sges: Vec<ibv_sge>,
}

// SAFETY: the pointers are into the chain's own vectors, and only `&mut self` follows them.
unsafe impl<W> Send for Chain<W> {}

impl<W> Chain<W> {
    /// `make` gets the next request, or null, and the list.
    fn new(depth: usize, sges_each: usize, make: impl Fn(*mut W, *mut ibv_sge) -> W) -> Self {
        let len = depth.clamp(1, CHAIN);
        let (mut requests, mut sges) =
            (Vec::<W>::with_capacity(len), vec![ibv_sge::default(); len * sges_each]);
        for index in 0..len {
            let next = if index + 1 < len {
                requests.as_mut_ptr().wrapping_add(index + 1)
            } else {
                ptr::null_mut()
            };
            requests.push(make(next, sges.as_mut_ptr().wrapping_add(index * sges_each)));
        }
        Self { requests, _sges: sges }
    }

    /// Has `fill` write a request for each of `new`, in order, and `post` hand them to the provider.
    #[inline(always)]
    fn post(
        &mut self,
        mut new: Range<u64>,
        mut fill: impl FnMut(u64, &mut W),
        post: impl Fn(*mut W, &mut *mut W) -> c_int,
    ) -> Result<(), Rejected> {
        while !new.is_empty() {
            let (len, mut bad) = (self.requests.len(), ptr::null_mut());
            let count = len.min((new.end - new.start) as usize);
            let first = self.requests.as_mut_ptr().wrapping_add(len - count);
            // SAFETY: they are the last `count` requests.
            let requests = unsafe { slice::from_raw_parts_mut(first, count) };
            for (seq, request) in (new.start..).zip(requests) {
                fill(seq, request);
            }
            match post(first, &mut bad) {
                0 => new.start += count as u64,
                errno => {
                    return Err(Rejected::new(
                        new.start,
                        &self.requests[len - count..],
                        bad,
                        errno,
                    ));
                }
            }
        }
        Ok(())
    }
}

fn unsupported(call: &str) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Unsupported, format!("the device's provider has no {call}"))
}
