//! The verbs back end.
//!
//! Send requests are written as on a card, into a ring in plain memory, and ringing turns the new
//! WQEs into work requests. Receives are written as work requests. Polling retires the slot that
//! each work completion names.

#![allow(unsafe_code)]

mod offloads;
mod poll;
mod reader;
mod recv;
mod send;

use std::ffi::c_int;

use mlx5_hwdefs::{CtrlSeg, Opcode};

use super::Direction;
use super::slot::SLOT_BYTES;
use crate::error::{Error, ErrorKind};

pub(crate) use offloads::bind_objects;
pub(crate) use poll::VerbsCq;
pub(super) use poll::{WcBatch, as_cqe, decode, receive_cqe};
pub(crate) use reader::{WqeReader, address_vector, ah_key};
pub(crate) use recv::RecvTranslator;
pub(super) use recv::write_receive;
pub(crate) use send::SendTranslator;

/// The most work requests in one call. A longer batch takes several calls.
const MAX_LIST: usize = 64;

/// The provider took only the requests before `seq`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rejected {
    pub(crate) seq: u64,
    pub(crate) errno: c_int,
}

impl Rejected {
    /// The `errno` of a post to a QP that its application has reset through verbs.
    pub(crate) const RESET: c_int = libc::ESTALE;
}

/// A failed work completion keeps only its `wr_id`, so the `wr_id` holds the counter and the
/// direction. The value is laid out as the first word of a control segment, so that a tracer can be
/// shown the opcode.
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

    /// As [`Success::offset`](super::retire::Success::offset).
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

fn unsupported(call: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the device's provider has no {call}"))
}
