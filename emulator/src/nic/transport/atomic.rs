//! Atomics, plain and masked. The target word is in host order.

use mlx5_hwdefs::{MaskedOperation, Opcode, Wqe};

use crate::config::{Atomics, Config, Feature};

/// The size of the word that a WQE acts on and what it does to it, if it is an atomic. A plain
/// atomic is a masked one that takes the whole word.
pub(super) fn operation(wqe: &Wqe) -> Option<(u64, MaskedOperation)> {
    let Some(plain) = wqe.atomic else {
        return wqe.masked.map(|masked| (masked.bytes.into(), masked.operation));
    };
    let (operand, compare) = (plain.swap_add.get(), plain.compare.get());
    Some(match wqe.ctrl.opcode() {
        Opcode::ATOMIC_FA => (8, MaskedOperation::FetchAdd { add: operand, boundary: 0 }),
        _ => {
            let (swap, swap_mask, compare_mask) = (operand, !0, !0);
            (8, MaskedOperation::CompareSwap { swap, compare, swap_mask, compare_mask })
        }
    })
}

/// Whether the device can run an atomic WQE.
pub(super) fn is_offered(config: &Config, wqe: &Wqe) -> bool {
    config.atomics != Atomics::Absent
        && (wqe.masked.is_none() || config.has(Feature::MaskedAtomics))
}

/// The word that `old` becomes, or `None` if a comparison fails.
pub(super) fn apply(operation: MaskedOperation, old: u64) -> Option<u64> {
    match operation {
        MaskedOperation::CompareSwap { swap, compare, swap_mask, compare_mask } => {
            ((old ^ compare) & compare_mask == 0).then_some(old & !swap_mask | swap & swap_mask)
        }
        // With the boundary bits clear, a carry ends in one. Their own sum is then an XOR.
        MaskedOperation::FetchAdd { add, boundary } => {
            Some((old & !boundary).wrapping_add(add & !boundary) ^ (old ^ add) & boundary)
        }
    }
}

/// The reply to an atomic of `len` bytes, at the start of the array. Only a reply of 8 bytes can
/// be in host order.
pub(super) fn reply_bytes(config: &Config, old: u64, len: u64) -> [u8; 8] {
    match len {
        8 if config.atomics == Atomics::HostOrder => old.to_ne_bytes(),
        _ => (old << (64 - 8 * len)).to_be_bytes(),
    }
}
