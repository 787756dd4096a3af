//! Completions, in the shape and the codes of `struct ibv_wc`.

use std::mem::MaybeUninit;

use mlx5_direct::{Completion, Operation, Status};

/// The request succeeded. The statuses are IBV_WC_*'s.
pub const MLX5D_WC_SUCCESS: u32 = 0;
/// The message is longer than the receive.
pub const MLX5D_WC_LOC_LEN_ERR: u32 = 1;
/// The device found the request malformed.
pub const MLX5D_WC_LOC_QP_OP_ERR: u32 = 2;
/// A local key is wrong, or the range lies outside it.
pub const MLX5D_WC_LOC_PROT_ERR: u32 = 4;
/// The QP had failed or was stopped. The cause is elsewhere: see mlx5d_qp_check.
pub const MLX5D_WC_WR_FLUSH_ERR: u32 = 5;
/// A memory window could not be bound.
pub const MLX5D_WC_MW_BIND_ERR: u32 = 6;
/// The responder's answer made no sense.
pub const MLX5D_WC_BAD_RESP_ERR: u32 = 7;
/// An incoming write with immediate violated the access flags of local memory.
pub const MLX5D_WC_LOC_ACCESS_ERR: u32 = 8;
/// The responder found the request invalid.
pub const MLX5D_WC_REM_INV_REQ_ERR: u32 = 9;
/// The responder refused the key, the range or the kind of access.
pub const MLX5D_WC_REM_ACCESS_ERR: u32 = 10;
/// The responder failed on its own side.
pub const MLX5D_WC_REM_OP_ERR: u32 = 11;
/// The responder never answered.
pub const MLX5D_WC_RETRY_EXC_ERR: u32 = 12;
/// The responder never posted a receive.
pub const MLX5D_WC_RNR_RETRY_EXC_ERR: u32 = 13;
/// The peer gave the operation up.
pub const MLX5D_WC_REM_ABORT_ERR: u32 = 16;
/// Any other failure.
pub const MLX5D_WC_GENERAL_ERR: u32 = 21;

/// A SEND has completed. The opcodes are IBV_WC_*'s too.
pub const MLX5D_WC_SEND: u32 = 0;
/// A WRITE has completed.
pub const MLX5D_WC_RDMA_WRITE: u32 = 1;
/// A READ has completed.
pub const MLX5D_WC_RDMA_READ: u32 = 2;
/// A compare-and-swap has completed.
pub const MLX5D_WC_COMP_SWAP: u32 = 3;
/// A fetch-and-add has completed.
pub const MLX5D_WC_FETCH_ADD: u32 = 4;
/// A receive took a SEND, or failed.
pub const MLX5D_WC_RECV: u32 = 128;
/// A WRITE with immediate consumed a receive.
pub const MLX5D_WC_RECV_RDMA_WITH_IMM: u32 = 129;
/// In `wc_flags`: the first 40 bytes of the datagram's buffer hold a GRH.
pub const MLX5D_WC_GRH: u32 = 1;
/// In `wc_flags`: the message had an immediate.
pub const MLX5D_WC_WITH_IMM: u32 = 2;

const GRH_BYTES: u32 = 40;

/// A request that has ended, laid out as `struct ibv_wc`. There is one for each receive, and for
/// each send request that was signalled or failed.
#[derive(Default)]
#[repr(C)]
pub struct mlx5d_wc {
    /// The request's `wr_id`.
    pub wr_id: u64,
    /// MLX5D_WC_SUCCESS, or an MLX5D_WC_*_ERR.
    pub status: u32,
    /// What the request was. Unlike in verbs, it is valid after a failure too.
    pub opcode: u32,
    /// After a failure, the vendor's own code.
    pub vendor_err: u32,
    /// The bytes that were sent, read or received. A received datagram counts 40 more for its GRH.
    pub byte_len: u32,
    /// With MLX5D_WC_WITH_IMM, the immediate in network order.
    pub imm_data: u32,
    /// The QP's number; 0 for a receive flushed from a destroyed SRQ.
    pub qp_num: u32,
    /// A datagram's sending QP.
    pub src_qp: u32,
    /// MLX5D_WC_GRH and MLX5D_WC_WITH_IMM.
    pub wc_flags: u32,
    /// Always 0.
    pub pkey_index: u16,
    /// A datagram's source LID.
    pub slid: u16,
    /// A datagram's service level.
    pub sl: u8,
    /// The path bits of the LID that a datagram was sent to.
    pub dlid_path_bits: u8,
    /// Zero. In verbs it is padding.
    pub reserved: u16,
}

impl mlx5d_wc {
    #[inline(always)]
    pub(crate) fn write(place: &mut MaybeUninit<Self>, completion: &Completion) {
        let wc = place.write(Self {
            wr_id: completion.id(),
            opcode: opcode(completion.operation()),
            qp_num: completion.qpn(),
            ..Self::default()
        });
        match completion.result() {
            Ok(len) => wc.byte_len = len as u32,
            Err(failure) => {
                (wc.status, wc.vendor_err) =
                    (status(failure.status()), failure.vendor_syndrome().into());
            }
        }
        if let Some(sender) = completion.sender() {
            wc.byte_len += GRH_BYTES;
            wc.wc_flags = if sender.has_grh { MLX5D_WC_GRH } else { 0 };
            (wc.src_qp, wc.slid) = (sender.qpn, sender.lid);
            (wc.sl, wc.dlid_path_bits) = (sender.service_level, sender.path_bits);
        }
        if let Some(immediate) = completion.immediate() {
            wc.imm_data = immediate.to_be();
            wc.wc_flags |= MLX5D_WC_WITH_IMM;
        }
    }
}

#[inline(always)]
fn opcode(operation: Operation) -> u32 {
    const OPCODES: [u8; 256] = {
        let mut opcodes = [MLX5D_WC_SEND as u8; 256];
        opcodes[Operation::Write as usize] = MLX5D_WC_RDMA_WRITE as u8;
        opcodes[Operation::Read as usize] = MLX5D_WC_RDMA_READ as u8;
        opcodes[Operation::CompareSwap as usize] = MLX5D_WC_COMP_SWAP as u8;
        opcodes[Operation::FetchAdd as usize] = MLX5D_WC_FETCH_ADD as u8;
        opcodes[Operation::Receive as usize] = MLX5D_WC_RECV as u8;
        opcodes[Operation::ReceiveWrite as usize] = MLX5D_WC_RECV_RDMA_WITH_IMM as u8;
        opcodes
    };
    OPCODES[operation as usize].into()
}

fn status(status: Status) -> u32 {
    match status {
        Status::LocalLength => MLX5D_WC_LOC_LEN_ERR,
        Status::LocalQpOperation => MLX5D_WC_LOC_QP_OP_ERR,
        Status::LocalProtection => MLX5D_WC_LOC_PROT_ERR,
        Status::Flushed => MLX5D_WC_WR_FLUSH_ERR,
        Status::MemoryWindowBind => MLX5D_WC_MW_BIND_ERR,
        Status::BadResponse => MLX5D_WC_BAD_RESP_ERR,
        Status::LocalAccess => MLX5D_WC_LOC_ACCESS_ERR,
        Status::RemoteInvalidRequest => MLX5D_WC_REM_INV_REQ_ERR,
        Status::RemoteAccess => MLX5D_WC_REM_ACCESS_ERR,
        Status::RemoteOperation => MLX5D_WC_REM_OP_ERR,
        Status::RetryExceeded => MLX5D_WC_RETRY_EXC_ERR,
        Status::RnrRetryExceeded => MLX5D_WC_RNR_RETRY_EXC_ERR,
        Status::RemoteAborted => MLX5D_WC_REM_ABORT_ERR,
        _ => MLX5D_WC_GENERAL_ERR,
    }
}
