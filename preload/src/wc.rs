//! The fields of a work completion, from its CQE. Those that libmlx5 leaves alone are not written.

use std::mem::offset_of;
use std::ptr;

use mlx5_direct::ffi::hw::Segment;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Cqe, CqeOpcode, DS_BYTES, Opcode};

use crate::cq::Retired;
use crate::lock::cold;
use crate::shuffle::shuffle;

const PATH_BITS: u8 = 0x7f;

#[inline(always)]
pub(crate) fn send_opcode(opcode: Opcode, umr_opcode: u32) -> Option<u32> {
    Some(match opcode {
        Opcode::SEND | Opcode::SEND_IMM | Opcode::SEND_INVAL => IBV_WC_SEND,
        Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM => IBV_WC_RDMA_WRITE,
        Opcode::RDMA_READ => IBV_WC_RDMA_READ,
        Opcode::ATOMIC_CS => IBV_WC_COMP_SWAP,
        Opcode::ATOMIC_FA => IBV_WC_FETCH_ADD,
        Opcode::UMR => umr_opcode,
        Opcode::TSO => IBV_WC_TSO,
        _ => return None,
    })
}

#[inline(always)]
pub(crate) fn receive_opcode(opcode: CqeOpcode) -> u32 {
    if opcode == CqeOpcode::RESP_WRITE_IMM { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV }
}

/// The flags of any CQE but a send's with an immediate, which only `ibv_poll_cq` flags.
#[inline(always)]
pub(crate) fn flags(cqe: &Cqe) -> u32 {
    let with = match cqe.op_own.opcode() {
        CqeOpcode::RESP_WRITE_IMM | CqeOpcode::RESP_SEND_IMM => IBV_WC_WITH_IMM,
        CqeOpcode::RESP_SEND_INVAL => IBV_WC_WITH_INV,
        _ => 0,
    };
    with | grh(cqe)
}

#[inline(always)]
fn grh(cqe: &Cqe) -> u32 {
    if cqe.has_grh() { IBV_WC_GRH } else { 0 }
}

/// An immediate stays in network byte order, and an invalidated rkey does not.
#[inline(always)]
pub(crate) fn immediate(cqe: &Cqe) -> u32 {
    cqe.invalidated_key().unwrap_or(cqe.imm_inval_pkey.raw())
}

#[inline(always)]
fn pkey_index(cqe: &Cqe) -> u16 {
    let [_, _, low @ ..]: &[u8; 4] = zerocopy::transmute_ref!(&cqe.imm_inval_pkey);
    u16::from_be_bytes(*low)
}

#[inline(always)]
pub(crate) fn path_bits(cqe: &Cqe) -> u8 {
    cqe.ml_path & PATH_BITS
}

#[inline(always)]
pub(crate) fn vendor_err(cqe: &Cqe) -> u32 {
    mlx5_hwdefs::ErrCqe::from_bytes(cqe.to_bytes()).vendor_syndrome.into()
}

/// Fills the last 16 bytes of a receive's `wc` with the fields that name the sender, and clears the rest
/// of those bytes.
#[inline(always)]
fn fill_source(wc: &mut ibv_wc, cqe: &Cqe) {
    const FROM: usize = offset_of!(Cqe, ml_path) / DS_BYTES * DS_BYTES;
    const TO: usize = size_of::<ibv_wc>() - DS_BYTES;
    /// For each byte that is filled: its offset in the `ibv_wc`, its offset in the CQE, and its bits.
    const BYTES: [(usize, usize, u8); 7] = [
        (offset_of!(ibv_wc, src_qp), offset_of!(Cqe, flags_rqpn) + 3, 0xff),
        (offset_of!(ibv_wc, src_qp) + 1, offset_of!(Cqe, flags_rqpn) + 2, 0xff),
        (offset_of!(ibv_wc, src_qp) + 2, offset_of!(Cqe, flags_rqpn) + 1, 0xff),
        (offset_of!(ibv_wc, sl), offset_of!(Cqe, flags_rqpn), 0x0f),
        (offset_of!(ibv_wc, slid), offset_of!(Cqe, slid) + 1, 0xff),
        (offset_of!(ibv_wc, slid) + 1, offset_of!(Cqe, slid), 0xff),
        (offset_of!(ibv_wc, dlid_path_bits), offset_of!(Cqe, ml_path), PATH_BITS),
    ];
    let (order, masks) = const {
        let (mut order, mut masks, mut at) = ([0; DS_BYTES], [0; DS_BYTES], 0);
        while at < BYTES.len() {
            let (to, from, mask) = BYTES[at];
            (order[to - TO], masks[to - TO], at) = ((from - FROM) as u8, mask, at + 1);
        }
        (order, masks)
    };
    // SAFETY: both ranges are inside their structs, whose fields are integers.
    unsafe {
        let bytes = ptr::from_ref(cqe).byte_add(FROM).cast::<Segment>().read();
        ptr::from_mut(wc).byte_add(TO).cast::<Segment>().write(shuffle(bytes, order, masks));
    }
}

/// Fills `wc` if the CQE yields a completion, and returns whether it does.
#[inline(always)]
pub(crate) fn fill(wc: &mut ibv_wc, cqe: &Cqe, retired: Retired) -> bool {
    match retired {
        Retired::Sent { wr_id, status, umr_opcode } => {
            let opcode = cqe.wqe_opcode();
            (wc.wr_id, wc.status, wc.qp_num, wc.wc_flags) = (wr_id, status, cqe.qpn(), 0);
            match opcode {
                Opcode::SEND => wc.opcode = IBV_WC_SEND,
                Opcode::RDMA_WRITE => wc.opcode = IBV_WC_RDMA_WRITE,
                Opcode::RDMA_READ => {
                    (wc.opcode, wc.byte_len) = (IBV_WC_RDMA_READ, cqe.byte_cnt.get())
                }
                _ => {
                    wc.opcode = send_opcode(opcode, umr_opcode).unwrap_or(wc.opcode);
                    if opcode.has_immediate() {
                        wc.wc_flags = IBV_WC_WITH_IMM;
                    } else if opcode.is_atomic() {
                        wc.byte_len = size_of::<u64>() as u32;
                    }
                }
            }
        }
        Retired::Received { wr_id, status } => {
            let (qpn, len) = (cqe.qpn(), cqe.byte_cnt.get());
            (wc.wr_id, wc.status, wc.qp_num, wc.byte_len) = (wr_id, status, qpn, len);
            if status != IBV_WC_SUCCESS {
                cold();
                wc.wc_flags = 0;
                return true;
            }
            fill_source(wc, cqe);
            (wc.opcode, wc.pkey_index) = (IBV_WC_RECV, pkey_index(cqe));
            wc.wc_flags = grh(cqe);
            if cqe.op_own.opcode() != CqeOpcode::RESP_SEND {
                let invalidated = cqe.invalidated_key().is_some();
                wc.wc_flags |= if invalidated { IBV_WC_WITH_INV } else { IBV_WC_WITH_IMM };
                (wc.opcode, wc.imm_data) = (receive_opcode(cqe.op_own.opcode()), immediate(cqe));
            }
        }
        Retired::Failed { wr_id, status } => {
            (wc.wr_id, wc.status, wc.qp_num, wc.wc_flags) = (wr_id, status, cqe.qpn(), 0);
            wc.vendor_err = vendor_err(cqe);
        }
        Retired::Hidden | Retired::Theirs | Retired::Stopping => return false,
    }
    true
}
