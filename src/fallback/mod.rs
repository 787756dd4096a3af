//! The verbs back end: a device that is played in software, on top of `ibv_post_send`.
//!
//! The builder and the poller do not know of it. They work on rings in plain memory; ringing turns
//! new WQEs into work requests, and polling turns work completions into CQEs.

#![allow(unsafe_code)]

mod pump;
mod recv;
mod send;

use std::ffi::c_int;

pub(crate) use pump::Pump;
pub(crate) use recv::RecvTranslator;
pub(crate) use send::{SendTranslator, address_vector};

use crate::ledger::Direction;

/// The most work requests in one call. A longer batch takes several.
const CHAIN: usize = 64;

/// The provider took only the requests before `position`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rejected {
    pub(crate) position: u64,
    pub(crate) errno: c_int,
}

impl Rejected {
    /// `bad` is the provider's pointer to the first of `chain` that it did not take, and `first`
    /// the position of the chain's start.
    #[cold]
    fn new<W>(first: u64, chain: &[W], bad: *const W, errno: c_int) -> Self {
        let taken = chain.iter().position(|request| std::ptr::eq(request, bad)).unwrap_or(0);
        Self { position: first + taken as u64, errno }
    }
}

/// A failed work completion keeps only its `wr_id`, so that carries all that a CQE needs.
#[derive(Clone, Copy)]
struct WrId(u64);

impl WrId {
    #[inline(always)]
    fn new(direction: Direction, counter: u16, opcode: u8) -> Self {
        Self(u64::from(counter) | u64::from(opcode) << 16 | (direction as u64) << 24)
    }

    #[inline(always)]
    fn counter(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    fn opcode(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    fn is_receive(self) -> bool {
        self.0 >> 24 == Direction::Recv as u64
    }
}

fn unsupported(call: &str) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Unsupported, format!("the device's provider has no {call}"))
}
