//! Choices that are drawn from the bytes of a script.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::STEP_BYTES;

/// The input of one step. The first choices take one byte each, so that a fuzzer or a shrinker can
/// change them one by one. Later choices come from a generator that those bytes seed.
#[derive(Default)]
pub(super) struct Input {
    bytes: [u8; STEP_BYTES],
    used: usize,
    state: u64,
}

impl Input {
    pub(super) fn new(bytes: [u8; STEP_BYTES]) -> Self {
        Self { bytes, used: 0, state: crc32fast::hash(&bytes).into() }
    }

    /// Returns a value that does not affect control flow, and so takes no byte of the script.
    pub(super) fn random(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        self.state ^ self.state >> 32
    }

    pub(super) fn bytes(&mut self, len: usize) -> Vec<u8> {
        static PATTERN: LazyLock<Vec<u8>> =
            LazyLock::new(|| (1..=251).cycle().take(2048).collect());
        PATTERN[self.random() as usize % 251..][..len].to_vec()
    }

    pub(super) fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        let choices = range.end() - range.start() + 1;
        self.used += 1;
        let value = match self.bytes.get(self.used - 1) {
            Some(&byte) if choices <= 256 => byte.into(),
            _ => self.random() as usize,
        };
        range.start() + value % choices
    }

    pub(super) fn one_in(&mut self, odds: usize) -> bool {
        self.within(1..=odds) == odds
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..=choices.len() - 1)]
    }

    /// Returns a size up to `max`, often at that limit, and sometimes one past it.
    pub(super) fn size(&mut self, max: usize) -> usize {
        match self.within(0..=23) {
            0..=9 => self.within(0..=max.min(20)),
            10..=19 => self.within(0..=max),
            20..=22 => max,
            _ => max + 1,
        }
    }

    /// Returns a counter's first value: 0, or just before a carry out of one of `widths` bits.
    pub(super) fn before_wrap(&mut self, widths: &[u32]) -> u64 {
        let wrap = 1u64 << self.pick(widths);
        wrap.saturating_sub(1 + self.random() % 12)
    }
}
