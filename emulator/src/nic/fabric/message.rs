//! Requests, their replies, and datagrams.

use std::ops::Range;

use mlx5_hwdefs::{CtrlSeg, Syndrome, Wqe};

use super::course::Course;
use super::faults::Fault;
use super::port::{Path, PortId};
use crate::nic::memory::dma::{Extent, Piece};
use crate::nic::memory::keys::Extents;

pub(crate) const PSN_MASK: u32 = 0x00ff_ffff;

/// The bytes of a message that move in one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub bytes: Range<u64>,
    /// How many parts are still to come.
    pub left: u64,
}

impl Part {
    /// The only part of any message outside harsh mode.
    pub(crate) const WHOLE: Self = Self { bytes: 0..u64::MAX, left: 0 };

    pub(crate) fn is_last(&self) -> bool {
        self.left == 0
    }
}

/// A message on its way.
#[derive(Debug)]
pub(crate) struct Request<'a> {
    /// The requester's QP number.
    pub from: u32,
    pub wqe: &'a Wqe<'a>,
    pub psn: u32,
    pub len: u64,
    pub payload: &'a [Piece<'a>],
    /// Where the reply to a read or an atomic goes.
    pub targets: &'a [Extent],
    pub fault: Option<Fault>,
    pub part: Part,
    /// In harsh mode. A READ or an atomic that has one is only checked, and is answered later.
    pub course: Option<&'a Course>,
}

impl Request<'_> {
    pub(crate) fn next_psn(&self, mtu: u32) -> u32 {
        let packets = if self.len <= mtu.into() { 1 } else { self.len.div_ceil(mtu.into()) };
        self.psn.wrapping_add(packets as u32) & PSN_MASK
    }
}

#[derive(Debug)]
pub(crate) enum Reply {
    Ack,
    /// The memory that a read asked for, or that an atomic will act on later.
    Data(Extents),
    /// The value that an atomic found.
    Atomic(u64),
    /// No receive is posted; try again after this RNR timer.
    RnrNak(u8),
    Nak(Syndrome),
    /// Nothing comes back.
    Dropped,
}

/// The requester's own memory could not be read.
pub(crate) const SOURCE_UNMAPPED: Syndrome = Syndrome::LOCAL_PROTECTION;

#[derive(Debug)]
pub(crate) struct Datagram {
    pub ctrl: CtrlSeg,
    pub source_port: PortId,
    pub source_qpn: u32,
    pub path: Path,
    pub dest_qpn: u32,
    pub qkey: u32,
    pub payload: Vec<u8>,
}
