//! Choices from a script's bytes.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::STEP_BYTES;

/// The first choices take one byte each, so that a fuzzer or a shrinker can change them one by
/// one. The later ones follow from those.
#[derive(Default)]
pub(super) struct Dice {
    bytes: [u8; STEP_BYTES],
    used: usize,
    state: u64,
}

impl Dice {
    pub(super) fn new(bytes: [u8; STEP_BYTES]) -> Self {
        Self { bytes, used: 0, state: crc32fast::hash(&bytes).into() }
    }

    /// A value that steers nothing, and so takes no byte.
    pub(super) fn noise(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        self.state ^ self.state >> 32
    }

    pub(super) fn bytes(&mut self, len: usize) -> Vec<u8> {
        static PATTERN: LazyLock<Vec<u8>> =
            LazyLock::new(|| (1..=251).cycle().take(2048).collect());
        PATTERN[self.noise() as usize % 251..][..len].to_vec()
    }

    pub(super) fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        let choices = range.end() - range.start() + 1;
        self.used += 1;
        let roll = match self.bytes.get(self.used - 1) {
            Some(&byte) if choices <= 256 => byte.into(),
            _ => self.noise() as usize,
        };
        range.start() + roll % choices
    }

    pub(super) fn one_in(&mut self, odds: usize) -> bool {
        self.within(1..=odds) == odds
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..=choices.len() - 1)]
    }

    /// A size up to `max`, often at that limit and now and then past it.
    pub(super) fn size(&mut self, max: usize) -> usize {
        match self.within(0..=23) {
            0..=9 => self.within(0..=max.min(20)),
            10..=19 => self.within(0..=max),
            20..=22 => max,
            _ => max + 1,
        }
    }

    /// Where a counter starts: at 0, or just before it carries out of one of `widths` bits.
    pub(super) fn before_wrap(&mut self, widths: &[u32]) -> u64 {
        let wrap = 1u64 << self.pick(widths);
        wrap.saturating_sub(1 + self.noise() % 12)
    }
}
