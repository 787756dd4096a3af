//! The job's active messages. Numbers are little-endian, as the arrays are.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::scale::Number;

/// Ranks compare it when they join.
pub(super) const VERSION: u8 = 1;

/// The sender has reached the collective that the header counts. The payload is a [`SyncInfo`].
pub(super) const SYNC: u8 = 16;
/// Asks for a [`QUERY_REPLY`].
pub(super) const QUERY: u8 = 17;
/// The header counts the collectives that the sender has entered.
pub(super) const QUERY_REPLY: u8 = 18;
/// The header counts the collectives that the sender completed. The payload is empty, or names in 4
/// bytes the rank whose failure made the sender leave.
pub(super) const LEAVE: u8 = 19;
/// The header is a [`Request`]. The payload is [`Record`]s, each followed by its bytes, except in a
/// get.
pub(super) const PACKED: u8 = 20;
/// Answers the oldest [`PACKED`] that wants a reply. The payload is a get's bytes.
pub(super) const REPLY: u8 = 21;

/// What a rank contributes to a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SyncInfo {
    /// The call, and the segment that it names. All ranks must agree on both.
    pub(super) call: u8,
    pub(super) slot: U32,
    /// For an allocation: 1 if it failed on this rank. Otherwise the next fields describe its part.
    pub(super) failed: u8,
    pub(super) addr: U64,
    pub(super) len: U64,
    pub(super) rkey: U32,
}

/// What the target does with packed blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Get,
    Put,
    Add(Number),
}

/// The actions, in the order of their codes.
pub(super) const ACTIONS: [Action; 6] = [
    Action::Get,
    Action::Put,
    Action::Add(Number::I32),
    Action::Add(Number::I64),
    Action::Add(Number::F32),
    Action::Add(Number::F64),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) slot: u32,
    pub(super) action: Action,
    pub(super) wants_reply: bool,
}

impl Request {
    pub(super) fn encode(self) -> u64 {
        let code = ACTIONS.iter().take_while(|&&action| action != self.action).count() as u64;
        code << 33 | u64::from(self.wants_reply) << 32 | u64::from(self.slot)
    }

    pub(super) fn decode(header: u64) -> Option<Self> {
        let action = *ACTIONS.get((header >> 33) as usize)?;
        Some(Self { slot: header as u32, action, wants_reply: header >> 32 & 1 == 1 })
    }
}

/// `count` blocks of `len` bytes in the target's segment, `step` apart.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Record {
    pub(super) offset: U64,
    pub(super) step: U64,
    pub(super) len: U16,
    pub(super) count: U16,
}
