//! The order in which the device writes the bytes of one message.

use std::ffi::c_int;

use mlx5_direct::{DataOrder, Operation};

use crate::arguments::required;
use crate::error::{Code, Result, counting};
use crate::qp::{any, mlx5d_qp, send_half_ref};
use crate::qp_setup::mlx5d_dct;
use crate::send::*;

/// A whole message is written in order. The bits are IBV_QUERY_QP_DATA_IN_ORDER_*'s.
pub const MLX5D_IN_ORDER_WHOLE_MSG: u32 = 1;
/// Each aligned block of 128 bytes is written in order.
pub const MLX5D_IN_ORDER_ALIGNED_128_BYTES: u32 = 2;

/// Returns the MLX5D_IN_ORDER_* bits that hold for data which lands at this QP, or a negative code.
/// `opcode` is MLX5D_WR_SEND or MLX5D_WR_RDMA_WRITE for a peer's request, or MLX5D_WR_RDMA_READ for
/// this QP's own. Ask once the QP is connected, as with `ibv_query_qp_data_in_order`.
///
/// With 0, only a completion shows that data has arrived. No bit says anything of two messages, of
/// an MR with MLX5D_ACCESS_RELAXED_ORDERING, or of a reader other than the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_data_in_order(qp: *const mlx5d_qp, opcode: u16) -> c_int {
    counting(|| {
        // SAFETY: this thread has the send half.
        let qp = unsafe { send_half_ref(qp) }?;
        bits(opcode, |operation| any!(qp, qp => qp.data_in_order(operation)))
    })
}

/// As mlx5d_qp_data_in_order, for the requests of initiators.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_dct_data_in_order(dct: Option<&mlx5d_dct>, opcode: u16) -> c_int {
    counting(|| {
        let dct = required(dct, "dct")?;
        bits(opcode, |operation| dct.0.data_in_order(operation))
    })
}

fn bits(opcode: u16, query: impl FnOnce(Operation) -> DataOrder) -> Result<usize> {
    let operation = match opcode {
        MLX5D_WR_SEND | MLX5D_WR_SEND_WITH_IMM => Operation::Send,
        MLX5D_WR_RDMA_WRITE | MLX5D_WR_RDMA_WRITE_WITH_IMM => Operation::Write,
        MLX5D_WR_RDMA_READ => Operation::Read,
        _ => return Err(Code::invalid("`opcode` must be that of a SEND, a WRITE or a READ")),
    };
    let bits = match query(operation) {
        DataOrder::WholeMessage => MLX5D_IN_ORDER_WHOLE_MSG | MLX5D_IN_ORDER_ALIGNED_128_BYTES,
        DataOrder::Aligned128Bytes => MLX5D_IN_ORDER_ALIGNED_128_BYTES,
        _ => 0,
    };
    Ok(bits as usize)
}
