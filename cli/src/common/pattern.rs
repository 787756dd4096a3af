//! Test data that both ends can generate, and checks of what arrives.

use std::fmt::Debug;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{Buffer, Completion};

/// SplitMix64. It is written out because both ends must agree, whatever they were built with.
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

/// Returns `len` bytes that differ from seed to seed.
pub(crate) fn data(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

/// Fails with the first byte of `message` that is wrong.
pub(crate) fn compare(message: &[u8], expected: &[u8]) -> Result<()> {
    if message == expected {
        return Ok(());
    }
    let len = message.len();
    match message.iter().zip(expected).position(|(got, wanted)| got != wanted) {
        Some(at) => bail!("byte {at} of {len} is {:#04x}, not {:#04x}", message[at], expected[at]),
        None => bail!("it has {len} bytes, not {}", expected.len()),
    }
}

/// Fails unless the request succeeded and its buffers hold `expected`.
pub(crate) fn ensure_data(completion: &Completion, expected: &[u8]) -> Result<()> {
    let len = completion.result()?;
    ensure!(len == expected.len(), "{len} bytes arrived, not {}", expected.len());
    let pieces: Vec<&[u8]> =
        completion.buffer().into_iter().flat_map(Buffer::list).map(|piece| &piece[..]).collect();
    compare(&pieces.concat(), expected).context("the data is wrong")
}

pub(crate) fn ensure_eq<V: PartialEq + Debug>(what: &str, got: V, expected: V) -> Result<()> {
    ensure!(got == expected, "{what} is {got:x?}, not {expected:x?}");
    Ok(())
}
