//! The fields of a work completion, from its CQE. Those that libmlx5 leaves alone are not written.

use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Cqe, CqeOpcode, Opcode};

use crate::cq::Retired;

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
    with | if cqe.has_grh() { IBV_WC_GRH } else { 0 }
}

/// An immediate stays in network byte order, and an invalidated rkey does not.
#[inline(always)]
pub(crate) fn immediate(cqe: &Cqe) -> u32 {
    cqe.invalidated_key().unwrap_or(cqe.imm_inval_pkey.raw())
}

#[inline(always)]
pub(crate) fn path_bits(cqe: &Cqe) -> u8 {
    cqe.ml_path & 0x7f
}

#[inline(always)]
pub(crate) fn vendor_err(cqe: &Cqe) -> u32 {
    mlx5_hwdefs::ErrCqe::from_bytes(cqe.to_bytes()).vendor_syndrome.into()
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
            (wc.wr_id, wc.status, wc.qp_num, wc.byte_len) =
                (wr_id, status, cqe.qpn(), cqe.byte_cnt.get());
            if status != IBV_WC_SUCCESS {
                wc.wc_flags = 0;
                return true;
            }
            if cqe.op_own.opcode() == CqeOpcode::RESP_SEND {
                (wc.opcode, wc.wc_flags) = (IBV_WC_RECV, flags(cqe));
            } else {
                (wc.opcode, wc.wc_flags, wc.imm_data) =
                    (receive_opcode(cqe.op_own.opcode()), flags(cqe), immediate(cqe));
            }
            (wc.src_qp, wc.slid, wc.sl) = (cqe.source_qpn(), cqe.slid.get(), cqe.sl());
            (wc.pkey_index, wc.dlid_path_bits) = (cqe.imm_inval_pkey.get() as u16, path_bits(cqe));
        }
        Retired::Failed { wr_id, status } => {
            (wc.wr_id, wc.status, wc.qp_num, wc.wc_flags) = (wr_id, status, cqe.qpn(), 0);
            wc.vendor_err = vendor_err(cqe);
        }
        Retired::Hidden | Retired::Theirs | Retired::Stopping => return false,
    }
    true
}
