//! Send requests, in the codes of `struct ibv_send_wr`.

use crate::destination::mlx5d_destination;
use crate::memory::mlx5d_sge;

/// Writes the data to `remote_addr`. The opcodes are IBV_WR_*'s.
pub const MLX5D_WR_RDMA_WRITE: u16 = 0;
/// Writes the data, and consumes a receive at the peer, which gets `imm_data`.
pub const MLX5D_WR_RDMA_WRITE_WITH_IMM: u16 = 1;
/// Sends the data into the peer's next receive.
pub const MLX5D_WR_SEND: u16 = 2;
/// Sends the data, with `imm_data`.
pub const MLX5D_WR_SEND_WITH_IMM: u16 = 3;
/// Reads from `remote_addr` into the data.
pub const MLX5D_WR_RDMA_READ: u16 = 4;
/// Stores `swap` in the aligned 8 bytes at `remote_addr` if they hold `compare_add`. The data, one
/// range of 8 bytes, gets the old value. A device that replies big-endian refuses atomics.
pub const MLX5D_WR_ATOMIC_CMP_AND_SWP: u16 = 5;
/// Adds `compare_add` to the aligned 8 bytes at `remote_addr`. The data gets the old value.
pub const MLX5D_WR_ATOMIC_FETCH_AND_ADD: u16 = 6;

/// Holds the request back until the READs and atomics before it are done. The flags are IBV_SEND_*'s.
pub const MLX5D_SEND_FENCE: u16 = 1;
/// Asks for a completion on success. No request needs it for the queue's sake: the library signals
/// one in every half of the depth by itself, and hides those completions.
pub const MLX5D_SEND_SIGNALED: u16 = 2;
/// On a send or a write, wakes a peer that sleeps with MLX5D_WAKE_SOLICITED.
pub const MLX5D_SEND_SOLICITED: u16 = 4;
/// Copies a send's or a write's data during the call, from up to 32 ranges of any memory. It needs
/// no key, and the list is not held to `send_sges`.
pub const MLX5D_SEND_INLINE: u16 = 8;

/// A send request. Fields that its opcode and flags do not use are ignored.
#[repr(C)]
pub struct mlx5d_send {
    /// Returned in the request's completion.
    pub wr_id: u64,
    /// An MLX5D_WR_*.
    pub opcode: u16,
    /// Any of MLX5D_SEND_*.
    pub flags: u16,
    /// The entries in `sg_list`, or 0 to use `data`.
    pub num_sge: u32,
    /// The local memory, if it is one range. It may be empty.
    pub data: mlx5d_sge,
    /// The peer's memory, for a write, a READ or an atomic.
    pub remote_addr: u64,
    /// The rkey of that memory.
    pub rkey: u32,
    /// The immediate, in network order.
    pub imm_data: u32,
    /// The local memory, if `num_sge` is not 0.
    pub sg_list: *const mlx5d_sge,
    /// Where the request goes, on UD and DC.
    pub destination: *const mlx5d_destination,
    /// What an atomic compares with, or adds.
    pub compare_add: u64,
    /// What a compare-and-swap stores.
    pub swap: u64,
    /// For opcodes and flags to come.
    pub reserved: [u64; 2],
}
