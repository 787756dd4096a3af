//! The formats that a ConnectX (mlx5) card reads and writes: WQE segments, CQEs, doorbell records.
//!
//! This crate is pure data: no `unsafe`, no allocation, no I/O. Every multi-byte field is
//! big-endian and typed so, and every size and offset is asserted at compile time. Decoding never
//! panics, whatever the bytes, and codes that have no name here are kept as numbers.
//!
//! The hardware fixes each layout, so its fields are public. The layouts implement the traits of
//! zerocopy 0.8 and the flags those of bitflags 2, but `from_bytes`, `to_bytes` and `bits` need neither.
//!
//! ```
//! use mlx5_hwdefs::{Cqe, CqeOpcode, Syndrome};
//!
//! let mut bytes = [0; 64];
//! bytes[54..].copy_from_slice(&[0x88, 0x13, 0x10, 0x01, 0x2a, 0xbe, 0x0d, 0xd0, 0xc1, 0xd3]);
//! let cqe = Cqe::from_bytes(bytes);
//! assert_eq!(cqe.op_own.opcode(), CqeOpcode::REQ_ERR);
//! assert_eq!(cqe.error().unwrap().syndrome, Syndrome::REMOTE_ACCESS);
//! ```
//!
//! | Word | Meaning |
//! |---|---|
//! | WQE | work queue entry: one request, made of segments |
//! | ds | data segment: the 16-byte unit in which a WQE is measured |
//! | WQEBB | WQE basic block: the 64-byte unit of the send ring |
//! | CQE | completion queue entry |
//! | DC | dynamically connected: a reliable transport whose every WQE names its target |
//! | UMR | user-mode memory registration: a WQE that changes a key |
//! | KLM | key, length and memory address: one range of an indirect key |
//! | dbrec | doorbell record: a queue's counters, in host memory |
//! | UAR | user access region: the mapped page of doorbell registers |

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::missing_errors_doc)]

#[macro_use]
mod macros;

mod av;
mod clock;
mod compression;
mod cqe;
mod cross_channel;
pub mod doorbell;
mod endian;
mod eth;
mod masked;
mod opcode;
mod segment;
mod syndrome;
mod tag_matching;
mod translation;
mod umr;
mod wqe;

pub use av::AddressVector;
pub use clock::ClockInfo;
pub use compression::MiniCqe;
pub use cqe::{Cqe, CqeFormat, CqeOpcode, CqeTail, ErrCqe, OpOwn};
pub use cross_channel::{CalcOperand, CalcOpmod, WaitEnableSeg};
pub use endian::{Be16, Be32, Be64};
pub use eth::{ChecksumFlags, ChecksumVerdict, Eth, EthSeg, L3Header, L4Header};
pub use masked::{
    MaskedAtomic, MaskedCs32Seg, MaskedCs64Seg, MaskedFa32Seg, MaskedFa64Seg, MaskedOperation,
};
pub use opcode::Opcode;
pub use segment::{AtomicSeg, CtrlFlags, CtrlSeg, DataSeg, InlineSeg, RaddrSeg, SrqNextSeg};
pub use syndrome::Syndrome;
pub use tag_matching::{Rendezvous, Rvh, TmCqe, TmEvent, TmFlags, TmOp, TmSeg, TmWqe, Tmh, TmhOp};
pub use translation::{Entries, KlmSeg, RepeatEntrySeg, RepeatHeaderSeg, Translation};
pub use umr::{MkeyAccess, MkeyContextSeg, MkeyMask, Umr, UmrCtrlSeg, UmrFlags};
pub use wqe::{DecodeError, Payload, Segments, Transport, Wqe, WqeDump};

/// Bytes in one ds, the unit in which a WQE is measured.
pub const DS_BYTES: usize = 16;
/// Bytes in one WQEBB, the unit of the send ring.
pub const WQEBB_BYTES: usize = 64;
/// The most ds that a control segment can count.
pub const MAX_DS: usize = 63;
/// Bytes in the CQE proper, which is the second half of a 128-byte entry.
pub const CQE_BYTES: usize = 64;
/// Bytes reserved for the GRH at the start of every UD receive buffer.
pub const GRH_BYTES: usize = 40;
/// The bits of a QP, CQ or SRQ number.
pub const QUEUE_NUMBER_MASK: u32 = 0x00ff_ffff;

/// Returns the WQEBBs that a WQE of `ds` segments takes in the send ring.
#[inline(always)]
pub const fn wqebbs(ds: usize) -> usize {
    ds.div_ceil(WQEBB_BYTES / DS_BYTES)
}
