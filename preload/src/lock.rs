//! The spin lock of a queue.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

const HELD: u8 = 1;
/// The program has said that one thread at a time uses the queue.
const UNSHARED: u8 = 2;
const LEFT: u8 = 4;
/// A holder that takes longer is in a system call, or has lost its CPU.
const SPINS: u32 = 1000;

/// Its word also says whether the queue is left to libmlx5, so the fast path needs no other test.
pub(crate) struct Lock(AtomicU8);

impl Lock {
    pub(crate) fn new(is_shared: bool) -> Self {
        Self(AtomicU8::new(if is_shared { 0 } else { UNSHARED }))
    }

    /// Takes the lock if it is free and the queue is ours.
    #[inline(always)]
    pub(crate) fn try_lock_ours(&self) -> bool {
        if self.0.load(Relaxed) != UNSHARED
            && self.0.compare_exchange(0, HELD, Acquire, Relaxed).is_err()
        {
            cold();
            return false;
        }
        true
    }

    pub(crate) fn try_lock(&self) -> bool {
        let word = self.0.load(Relaxed);
        word & UNSHARED != 0
            || word & HELD == 0
                && self.0.compare_exchange(word, word | HELD, Acquire, Relaxed).is_ok()
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn lock(&self) {
        for _ in 0..SPINS {
            if self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        while !self.try_lock() {
            std::thread::yield_now();
        }
    }

    /// Takes the lock, and returns whether the queue is ours.
    #[inline(always)]
    pub(crate) fn lock_ours(&self) -> bool {
        self.try_lock_ours() || {
            self.lock();
            !self.is_left()
        }
    }

    /// Takes the lock only if the queue is ours, and returns whether it is.
    #[inline(always)]
    pub(crate) fn lock_if_ours(&self) -> bool {
        !self.is_left()
            && (self.lock_ours() || {
                self.unlock();
                false
            })
    }

    /// Only the holder changes the word, so this needs no atomic exchange.
    #[inline(always)]
    pub(crate) fn unlock(&self) {
        self.0.store(self.0.load(Relaxed) & !HELD, Release);
    }

    /// The wait is bounded, since this thread may be the holder.
    pub(crate) fn wait_for_holder(&self) {
        let mut patience = Patience::default();
        while self.0.load(Acquire) & HELD != 0 && patience.wait() {}
    }

    pub(crate) fn with<T>(&self, critical: impl FnOnce() -> T) -> T {
        self.lock();
        let result = critical();
        self.unlock();
        result
    }

    #[inline(always)]
    pub(crate) fn is_left(&self) -> bool {
        self.0.load(Relaxed) & LEFT != 0
    }

    /// The caller holds the lock, or no other thread knows the queue.
    pub(crate) fn set_left(&self, is_left: bool) {
        self.0.store(self.0.load(Relaxed) & !LEFT | if is_left { LEFT } else { 0 }, Relaxed);
    }
}

/// Bounds a wait for a thread that is inside libmlx5, where it may itself be waiting for this one.
#[derive(Default)]
pub(crate) struct Patience(Option<Instant>);

impl Patience {
    const LIMIT: Duration = Duration::from_millis(100);

    /// Lets other threads run, and returns whether there is time left.
    #[cold]
    #[inline(never)]
    pub(crate) fn wait(&mut self) -> bool {
        std::thread::yield_now();
        self.0.get_or_insert_with(Instant::now).elapsed() < Self::LIMIT
    }
}

/// Marks the path that calls it as rare.
#[cold]
#[inline(always)]
pub(crate) const fn cold() {}
