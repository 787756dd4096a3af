//! Doorbell records, and the registers of a UAR page.

use crate::{Be32, Be64, QUEUE_NUMBER_MASK};

/// The word of a QP's doorbell record that counts receive entries. An SRQ has only this one.
pub const DBREC_RECV: usize = 0;
/// The word of a QP's doorbell record that counts send WQEBBs.
pub const DBREC_SEND: usize = 1;
/// The word of a CQ's doorbell record that holds the consumer index.
pub const DBREC_CQ_CONSUMER: usize = 0;
/// The word of a CQ's doorbell record that holds the last [`Arm`].
pub const DBREC_CQ_ARM: usize = 1;

/// The bits of a CQ's consumer index that the device reads.
pub const CQ_INDEX_MASK: u32 = 0x00ff_ffff;

/// Where in a UAR page CQs are armed.
pub const UAR_CQ_ARM: usize = 0x20;
/// Where in a UAR page the BlueFlame registers start.
pub const UAR_BLUEFLAME: usize = 0x800;

/// A request for one event from a CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arm {
    /// The number of events received so far; two bits of it count.
    pub sequence: u8,
    /// Fire only for a solicited or failed completion.
    pub solicited_only: bool,
    /// The CQ's consumer index.
    pub index: u32,
    /// The CQ's number.
    pub cqn: u32,
}

impl Arm {
    /// Returns the word for [`DBREC_CQ_ARM`].
    #[inline]
    pub const fn record(self) -> Be32 {
        let command = (self.sequence as u32 & 3) << 28 | (self.solicited_only as u32) << 24;
        Be32::new(command | self.index & CQ_INDEX_MASK)
    }

    /// Returns the store for [`UAR_CQ_ARM`].
    #[inline]
    pub const fn doorbell(self) -> Be64 {
        Be64::new((self.record().get() as u64) << 32 | (self.cqn & QUEUE_NUMBER_MASK) as u64)
    }

    /// Reads a store to [`UAR_CQ_ARM`].
    #[inline]
    pub const fn from_doorbell(doorbell: Be64) -> Self {
        let record = (doorbell.get() >> 32) as u32;
        Self {
            sequence: (record >> 28 & 3) as u8,
            solicited_only: record & 1 << 24 != 0,
            index: record & CQ_INDEX_MASK,
            cqn: doorbell.get() as u32 & QUEUE_NUMBER_MASK,
        }
    }
}
