//! Bytes that both ends can make, so that each one that arrives can be checked.

use anyhow::{Result, bail};

/// SplitMix64, spelled out since both ends must agree whatever they were built with.
pub(crate) fn words(mut state: u64) -> impl FnMut() -> u64 {
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }
}

pub(crate) fn fill(bytes: &mut [u8], seed: u64) {
    let mut next = words(seed);
    for chunk in bytes.chunks_mut(8) {
        chunk.copy_from_slice(&next().to_le_bytes()[..chunk.len()]);
    }
}

pub(crate) fn compare(message: &[u8], expected: &[u8]) -> Result<()> {
    if message == expected {
        return Ok(());
    }
    match message.iter().zip(expected).position(|(got, wanted)| got != wanted) {
        Some(at) => bail!(
            "byte {at} of {} is {:#04x}, not {:#04x}",
            message.len(),
            message[at],
            expected[at]
        ),
        None => bail!("it has {} bytes, not {}", message.len(), expected.len()),
    }
}
