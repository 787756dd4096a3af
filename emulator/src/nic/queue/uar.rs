//! UAR pages: the doorbell registers, which here are memory shared with the program.
//!
//! A card sees every store to a register. The emulator sees only what a register holds when it is
//! polled, and the program may be writing it then. So a doorbell is read by swapping a blank in,
//! word by word: any word that is not blank was stored by the program since the last poll.

use std::sync::atomic::{AtomicU64, Ordering};

use mlx5_hwdefs::doorbell::{Arm, UAR_BLUEFLAME, UAR_CQ_ARM};
use mlx5_hwdefs::{Be64, CtrlSeg, DS_BYTES};

/// The bytes in a UAR page.
pub(crate) const UAR_BYTES: usize = 4096;
/// The bytes in one half of a BlueFlame register.
pub(crate) const HALF_BYTES: usize = 256;
/// Two registers of two halves.
pub(crate) const HALVES: usize = 4;
const HALF_WORDS: usize = HALF_BYTES / 8;
/// A word that the program has not written. As a doorbell it would have ds = 0.
pub(crate) const BLANK: u64 = u64::from_ne_bytes(*b"\xffblank\xff\0");

pub(crate) type UarWords = [AtomicU64; UAR_BYTES / 8];
pub(crate) type UarMemory = Box<dyn std::ops::Deref<Target = UarWords>>;

/// What one half held. Its words may come from several stores, and some may be blank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Doorbell(pub [u64; HALF_WORDS]);

impl Doorbell {
    /// The first 8 bytes, as a control segment.
    pub(crate) fn ctrl(&self) -> CtrlSeg {
        let mut bytes = [0; DS_BYTES];
        bytes[..8].copy_from_slice(&self.0[0].to_ne_bytes());
        CtrlSeg::from_bytes(bytes)
    }

    pub(crate) fn has_body(&self) -> bool {
        self.0[1..].iter().any(|word| *word != BLANK)
    }
}

/// A doorbell that was matched with its WQE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Located {
    pub qpn: u32,
    pub index: u64,
    pub end: u64,
    pub blueflame: bool,
}

pub(crate) struct Uar {
    memory: UarMemory,
    pub device: usize,
    pub write_combining: bool,
    /// The QPs that were created on this page.
    pub qps: Vec<u32>,
    /// Doorbells taken from the registers, and not yet acted on.
    pub pending: [Option<Box<Doorbell>>; HALVES],
    pub armed: Option<Arm>,
    /// The registers from which a doorbell was discarded, one bit each.
    pub discarded: u8,
    /// The same for the arm register.
    pub arm_discarded: bool,
    /// The last doorbell in each half.
    pub last: [Option<Located>; HALVES],
}

/// Reads a word of a register, and leaves it blank.
fn take(word: &AtomicU64) -> u64 {
    // The plain load leaves the cache line alone while nothing happens.
    match word.load(Ordering::Relaxed) {
        BLANK => BLANK,
        _ => word.swap(BLANK, Ordering::AcqRel),
    }
}

impl Uar {
    pub(crate) fn new(memory: UarMemory, device: usize, write_combining: bool) -> Self {
        memory.iter().for_each(|word| word.store(BLANK, Ordering::Relaxed));
        let (qps, pending, armed, discarded, arm_discarded, last) = Default::default();
        Self {
            memory,
            device,
            write_combining,
            qps,
            pending,
            armed,
            discarded,
            arm_discarded,
            last,
        }
    }

    fn first_word(half: usize) -> usize {
        UAR_BLUEFLAME / 8 + half * HALF_WORDS
    }

    /// Takes what the registers hold. Returns whether anything waits to be acted on.
    pub(crate) fn latch(&mut self) -> bool {
        let words: &UarWords = &self.memory;
        for half in 0..HALVES {
            let start = Self::first_word(half);
            let first = take(&words[start]);
            if first != BLANK {
                let word = |index| if index == 0 { first } else { take(&words[start + index]) };
                self.pending[half] = Some(Box::new(Doorbell(std::array::from_fn(word))));
            }
        }
        let arm = take(&words[UAR_CQ_ARM / 8]);
        if arm != BLANK {
            self.armed = Some(Arm::from_doorbell(Be64::from_raw(arm)));
        }
        let discarded = self.discarded != 0 || self.arm_discarded;
        discarded || self.armed.is_some() || self.pending.iter().any(Option::is_some)
    }

    /// Drops a pending arming of a CQ that is being destroyed.
    pub(crate) fn forget_cq(&mut self, cqn: u32) {
        self.latch();
        self.arm_discarded |= self.armed.take_if(|arm| arm.cqn == cqn).is_some();
    }

    /// Drops all that a QP has stored here, since it is being reset or destroyed.
    pub(crate) fn forget_qp(&mut self, qpn: u32) {
        self.latch();
        for half in 0..HALVES {
            if self.pending[half].take_if(|doorbell| doorbell.ctrl().qpn() == qpn).is_some() {
                self.discarded |= 1 << (half / 2);
            }
            if let Some(doorbell) = &mut self.pending[half] {
                doorbell.0[1..].fill(BLANK);
            }
            // The tail of a copy may have landed after its first word was taken.
            let tail = &self.memory[Self::first_word(half)..][1..HALF_WORDS];
            tail.iter().for_each(|word| _ = take(word));
            self.last[half] = None;
        }
    }
}
