//! The order in which the device writes the bytes of one message.

use super::QueuePair;
use crate::error::Operation;
use crate::sys::Qp;
use crate::sys::verbs::*;

/// What the CPU may infer from seeing one byte of a message, before the message's completion.
///
/// No value says anything of two messages, of memory that has
/// [`Access::RELAXED_ORDERING`](crate::Access::RELAXED_ORDERING), or of a reader such as a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DataOrder {
    /// Nothing is promised: only a completion shows that data has arrived.
    Unordered,
    /// Each aligned block of 128 bytes is written in order.
    #[doc(alias = "IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES")]
    Aligned128Bytes,
    /// The whole message is written in order, so its last byte can serve as a flag.
    #[doc(alias = "IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG")]
    WholeMessage,
}

impl DataOrder {
    pub(crate) fn query(qp: &Qp, operation: Operation) -> Self {
        // Debian 12's header is older than these two.
        const RETURN_CAPS: u32 = 1;
        const ALIGNED_128_BYTES: i32 = 1 << 1;
        let opcode = match operation {
            Operation::Send | Operation::Receive => IBV_WR_SEND,
            Operation::Write | Operation::ReceiveWrite => IBV_WR_RDMA_WRITE,
            Operation::Read => IBV_WR_RDMA_READ,
            _ => return Self::Unordered,
        };
        // A libibverbs that does not know the flag answers 0, so the plain question comes first.
        if qp.data_in_order(opcode, 0) == 1 {
            Self::WholeMessage
        } else if qp.data_in_order(opcode, RETURN_CAPS) & ALIGNED_128_BYTES != 0 {
            Self::Aligned128Bytes
        } else {
            Self::Unordered
        }
    }
}

impl<T, R> QueuePair<T, R> {
    /// Asks in which order data lands at this QP, as `ibv_query_qp_data_in_order` does. The data
    /// is that of a peer's [SEND](Operation::Send) or [WRITE](Operation::Write), or of this QP's
    /// own [READ](Operation::Read).
    ///
    /// Ask once the QP is connected. The answer is [`DataOrder::Unordered`] on every CPU but x86,
    /// with a libibverbs that lacks the call, and on an mlx5 device whose context has no DEVX.
    #[doc(alias = "ibv_query_qp_data_in_order")]
    pub fn data_in_order(&self, operation: Operation) -> DataOrder {
        DataOrder::query(self.placement().0, operation)
    }
}
