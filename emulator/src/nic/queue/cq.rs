//! Completion queues, and the CQEs that wait to be written to them.

use std::time::Duration;

use mlx5_hwdefs::doorbell::CQ_INDEX_MASK;
use mlx5_hwdefs::{
    Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, CtrlFlags, CtrlSeg, ErrCqe, Opcode, Syndrome,
};

use super::Ring;
use crate::nic::memory::dma::{Dma, Extent};

pub(crate) type CqeBytes = [u8; CQE_BYTES];

/// What the first word of a receive's mini CQE holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MiniFormat {
    /// The RSS hash, which is 0 without RSS.
    Hash,
    Checksum,
    /// The checksum, then the index of the receive.
    ChecksumAndIndex,
}

#[derive(Debug, Default)]
pub(crate) struct CqSpec {
    pub ring: Ring,
    pub dbrec: Extent,
    pub page: u32,
    pub ignore_overrun: bool,
    pub has_channel: bool,
    /// Whether all of a 128-byte entry is written.
    pub padded: bool,
    pub compression: Option<MiniFormat>,
}

#[derive(Debug, Default)]
pub(crate) struct Cq {
    pub spec: CqSpec,
    pub produced: u32,
    /// The furthest consumer index seen. Just after a resize, the record is one behind it.
    pub consumed: u32,
    /// `produced` just after the last solicited or failed completion.
    pub last_solicited: Option<u32>,
    pub arm_word: u32,
    /// While the CQ is armed, whether only a solicited completion raises an event.
    pub armed: Option<bool>,
    pub events: u8,
    pub overrun: bool,
    /// How many CQEs harsh mode has held back, and when the last of them is due.
    pub late: (u64, Duration),
}

/// A CQE whose owner bit, format and timestamp are not yet set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub cqe: Cqe,
    pub opcode: CqeOpcode,
    pub solicited: bool,
    /// Whether the header of a tag match takes the place of 32-byte scatter.
    pub has_tag_header: bool,
    /// Data to deliver within the entry, and its length.
    pub data: Option<([u8; CQE_BYTES], usize)>,
}

impl Completion {
    pub(crate) fn new(opcode: CqeOpcode, cqe: Cqe) -> Self {
        Self { cqe, opcode, solicited: false, has_tag_header: false, data: None }
    }

    /// The completion of a message of `len` bytes that has consumed a receive.
    pub(crate) fn receive(ctrl: &CtrlSeg, len: u64, slid: u16) -> Self {
        let (opcode, imm_inval_pkey) = match ctrl.opcode() {
            Opcode::RDMA_WRITE_IMM => (CqeOpcode::RESP_WRITE_IMM, ctrl.imm),
            Opcode::SEND_IMM => (CqeOpcode::RESP_SEND_IMM, ctrl.imm),
            Opcode::SEND_INVAL => (CqeOpcode::RESP_SEND_INVAL, ctrl.imm),
            _ => (CqeOpcode::RESP_SEND, Be32::new(0)),
        };
        let cqe = Cqe { slid: Be16::new(slid), imm_inval_pkey, ..Self::of_len(len).cqe };
        Self { solicited: ctrl.flags.contains(CtrlFlags::SOLICITED), ..Self::new(opcode, cqe) }
    }

    /// A receive completion that reports nothing but a length.
    pub(crate) fn of_len(len: u64) -> Self {
        Self::new(CqeOpcode::RESP_SEND, Cqe { byte_cnt: Be32::new(len as u32), ..Cqe::default() })
    }

    /// The error form of `cqe`, which keeps only the fields that name the WQE.
    pub(crate) fn error(opcode: CqeOpcode, cqe: Cqe, syndrome: Syndrome) -> Self {
        let Cqe { srqn_uidx, sop_drop_qpn, wqe_counter, .. } = cqe;
        let vendor_syndrome = match syndrome {
            // The codes that cards commonly show. Their meaning is not published.
            Syndrome::FLUSHED => 0xf9,
            Syndrome::RETRY_EXCEEDED => 0x81,
            Syndrome::RNR_RETRY_EXCEEDED => 0x87,
            Syndrome::REMOTE_ACCESS => 0x88,
            // libmlx5 knows a page fault on an SRQ by this one.
            Syndrome::REMOTE_ABORTED => 0x93,
            _ => 0,
        };
        let error = ErrCqe { srqn_uidx, sop_drop_qpn, wqe_counter, ..ErrCqe::default() };
        Self::new(opcode, ErrCqe { syndrome, vendor_syndrome, ..error }.into())
    }
}

impl Cq {
    /// How far `index` lies behind the producer. Indexes have 24 bits.
    pub(crate) fn behind(&self, index: u32) -> u32 {
        self.produced.wrapping_sub(index) & CQ_INDEX_MASK
    }

    pub(crate) fn is_full(&self) -> bool {
        self.behind(self.consumed) >= self.spec.ring.count - 1
    }
}

/// Writes the 64-byte CQE at the end of an entry, with the owner byte last.
pub(crate) fn store_cqe(dma: &mut Dma, entry: Extent, bytes: CqeBytes) {
    let (body, op_own) = bytes.split_at(CQE_BYTES - 1);
    dma.write(entry.slice(entry.len - CQE_BYTES as u64, body.len() as u64), body);
    dma.write_last(entry.slice(entry.len - 1, 1), op_own);
}
