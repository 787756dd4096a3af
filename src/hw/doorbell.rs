//! Doorbell records, and every store to a UAR page.

use std::arch::asm;
use std::ptr::NonNull;

use mlx5_hwdefs::doorbell::{Arm, UAR_CQ_ARM};
use mlx5_hwdefs::{Be32, WQEBB_BYTES};

use super::Ring;
use super::barrier::{from_device_barrier, to_device_barrier, write_combining_barrier};

/// One word of a doorbell record.
#[derive(Clone, Copy)]
pub struct DoorbellRecord(NonNull<Be32>);

// SAFETY: a word has one writer, its queue, which moves as a whole.
unsafe impl Send for DoorbellRecord {}

impl DoorbellRecord {
    /// # Safety
    /// Word `word` of `record` must be ours to write while the result is used.
    pub unsafe fn new(record: *mut u32, word: usize) -> Option<Self> {
        // SAFETY: the caller vouches that the word is part of the record.
        NonNull::new(record).map(|record| Self(unsafe { record.add(word) }.cast()))
    }

    /// Writes the record, after all earlier stores are visible to the device.
    #[inline(always)]
    pub fn publish(self, value: Be32) {
        to_device_barrier();
        self.store(value);
    }

    /// Writes the record, after all earlier loads are done, since the device may then overwrite
    /// what they read.
    #[inline(always)]
    pub fn release(self, value: Be32) {
        from_device_barrier();
        self.store(value);
    }

    #[inline(always)]
    pub fn load(self) -> u32 {
        // SAFETY: the word is live host memory.
        unsafe { self.0.read_volatile() }.get()
    }

    #[inline(always)]
    fn store(self, value: Be32) {
        // SAFETY: the word is live host memory.
        unsafe { self.0.write_volatile(value) }
    }
}

/// One segment in a vector register. A volatile store of it is one instruction, whereas that of an
/// array may be split up and reordered.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;

/// The size of one half of a BlueFlame register on every known device.
const HALF_BYTES: usize = 256;

/// The offset of the half of a register that took the last doorbell. This state belongs to the
/// register, not to a QP.
#[derive(Debug)]
pub struct Half(pub(super) u32);

impl Default for Half {
    /// The first doorbell goes to the first half.
    fn default() -> Self {
        Self(HALF_BYTES as u32)
    }
}

impl Half {
    /// Switches to the other half. With 0 for `half_bytes` nothing changes.
    #[inline(always)]
    fn take_turn(&mut self, half_bytes: usize) -> usize {
        self.0 ^= half_bytes as u32;
        self.0 as usize
    }
}

/// Which threads may write a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// Any thread, one after another. A copy must leave this CPU before the next thread's copy can
    /// begin.
    Any,
    /// Only this thread. On x86-64 a whole cache line leaves the CPU by itself, and the barrier
    /// before the next doorbell keeps the two doorbells in order. UCX makes the same distinction,
    /// between the modes `BF_POST_MT` and `BF_POST` of `uct_ib_mlx5_txwq_ring_doorbell`.
    One,
}

/// A QP's doorbell register. Its page is mapped write-only, so it is never read or referenced.
#[derive(Clone, Copy)]
pub struct Register {
    base: NonNull<u8>,
    /// [`HALF_BYTES`], or 0 if only 8-byte doorbells to the first half may be used.
    half_bytes: usize,
    /// The longest WQE that BlueFlame may copy to the register, or 0.
    copy_limit: usize,
}

// SAFETY: a doorbell ends with a barrier unless one thread keeps the register, so no store is
// pending when another thread takes over.
unsafe impl Send for Register {}

impl Register {
    /// # Safety
    /// `base` must be 64-byte aligned and writable for `2 * half_bytes`, and at least 8, while the
    /// result is used. If `half_bytes` is not 0, only the holder of one [`Half`] may write there.
    pub unsafe fn new(base: NonNull<u8>, half_bytes: usize) -> Self {
        let half_bytes = if half_bytes == HALF_BYTES { HALF_BYTES } else { 0 };
        Self { base, half_bytes, copy_limit: half_bytes }
    }

    /// The same register, for 8-byte doorbells alone.
    pub fn without_blueflame(self) -> Self {
        Self { copy_limit: 0, ..self }
    }

    /// The longest WQE that BlueFlame can copy to the register, or 0.
    #[inline(always)]
    pub fn copy_limit(self) -> usize {
        self.copy_limit
    }

    /// Rings an 8-byte doorbell for the WQE at `offset` in `ring`, and all before it. The doorbell
    /// record must cover the WQE already.
    #[inline(always)]
    pub fn ring(self, half: &mut Half, ring: Ring, offset: usize) {
        let at = half.take_turn(self.half_bytes) & self.half_bytes;
        write_combining_barrier();
        // SAFETY: a half starts there, and the block is inside the ring.
        unsafe { store_word(self.base, at, ring.block(offset).cast::<u64>().read()) };
        write_combining_barrier();
    }

    /// As [`Register::ring`], with a BlueFlame copy of a WQE of `len` bytes that is the only new
    /// one.
    ///
    /// # Safety
    /// `len` must be whole WQEBBs, from 1 to the [limit](Register::copy_limit).
    #[inline(always)]
    pub unsafe fn copy(
        self,
        half: &mut Half,
        ring: Ring,
        offset: usize,
        len: usize,
        threads: Threads,
    ) {
        let to = self.base.as_ptr().wrapping_add(half.take_turn(HALF_BYTES));
        write_combining_barrier();
        for done in (0..HALF_BYTES).step_by(WQEBB_BYTES) {
            // SAFETY: `to` starts a half, and the copy ends with it at the latest.
            unsafe { copy_block(ring.block(offset + done), to.add(done)) };
            if done + WQEBB_BYTES == len {
                break;
            }
        }
        if threads == Threads::Any || !cfg!(target_arch = "x86_64") {
            write_combining_barrier();
        }
    }
}

/// Threads store to a page that is not write-combining without a lock. To Rust two volatile stores
/// would be a data race, and an atomic would need a reference to a page that must not be read.
///
/// # Safety
/// The word at `offset` must be an aligned register.
#[inline(always)]
unsafe fn store_word(base: NonNull<u8>, offset: usize, word: u64) {
    let base = base.as_ptr();
    // SAFETY: passed on to the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [{} + {}], {}", in(reg) base, in(reg) offset, in(reg) word, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("str {}, [{}, {}]", in(reg) word, in(reg) base, in(reg) offset, options(nostack, preserves_flags));
    }
}

/// BlueFlame needs the stores to ascend. On aarch64 they combine into one write only if no other
/// instruction lies between them, as Linux's `arch/arm64/include/asm/io.h` explains.
///
/// # Safety
/// Both addresses must be aligned WQEBBs.
#[inline(always)]
unsafe fn copy_block(from: *const u8, to: *mut u8) {
    // SAFETY: passed on to the caller.
    unsafe {
        let segments = from.cast::<[Vector; 4]>().read();
        // Volatile stores keep their order.
        #[cfg(target_arch = "x86_64")]
        for (ds, segment) in segments.into_iter().enumerate() {
            to.cast::<Vector>().add(ds).write_volatile(segment);
        }
        #[cfg(target_arch = "aarch64")]
        asm!(
            "stp {0:q}, {1:q}, [{to}]",
            "stp {2:q}, {3:q}, [{to}, #32]",
            in(vreg) segments[0],
            in(vreg) segments[1],
            in(vreg) segments[2],
            in(vreg) segments[3],
            to = in(reg) to,
            options(nostack, preserves_flags),
        );
    }
}

/// The UAR page through which a context's CQs are armed.
pub struct ArmRegister(NonNull<u8>);

// SAFETY: an arming is one 8-byte store, which needs no lock.
unsafe impl Send for ArmRegister {}

impl ArmRegister {
    /// # Safety
    /// `uar` must be a UAR page that stays mapped while the result is used.
    pub unsafe fn new(uar: NonNull<u8>) -> Self {
        Self(uar)
    }

    /// The doorbell record must hold the same request already.
    #[inline]
    pub fn arm(&self, arm: Arm) {
        write_combining_barrier();
        // SAFETY: the register is an aligned word of the page.
        unsafe { store_word(self.0, UAR_CQ_ARM, arm.doorbell().raw()) };
        write_combining_barrier();
    }
}
