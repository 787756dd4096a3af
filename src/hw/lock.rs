//! The lock of a doorbell register that several QPs share.
//!
//! Stores to a write-combining page wait in their CPU's buffers. So a doorbell must have left one
//! CPU before another CPU writes the register, as in libmlx5's `post_send_db`.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use super::Half;
use crate::util::lock;

/// No [`Half`] has this value.
const LOCKED: u32 = u32::MAX;

static LOCKS: Mutex<BTreeMap<usize, Weak<RegisterLock>>> = Mutex::new(BTreeMap::new());

/// A spin lock whose word is the register's [`Half`].
#[repr(align(64))]
pub struct RegisterLock(AtomicU32);

impl Default for RegisterLock {
    fn default() -> Self {
        Self(Half::default().0.into())
    }
}

impl RegisterLock {
    /// The one lock in this process for the register that `address` names. An application may adopt
    /// a context more than once, so the lock cannot belong to a device.
    pub fn of(address: usize) -> Arc<Self> {
        let locks = &mut *lock(&LOCKS);
        locks.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::default();
            locks.insert(address, Arc::downgrade(&new));
            new
        })
    }

    /// Takes the register, unless another thread has it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Half> {
        Some(Half(self.0.swap(LOCKED, Acquire))).filter(|half| half.0 != LOCKED)
    }

    #[inline]
    pub fn lock(&self) -> Half {
        loop {
            match self.try_lock() {
                Some(half) => return half,
                None => std::thread::yield_now(),
            }
        }
    }

    /// Takes a register that no other thread uses, without an atomic exchange.
    #[inline(always)]
    pub fn take_unshared(&self) -> Half {
        Half(self.0.load(Relaxed))
    }

    #[inline(always)]
    pub fn unlock(&self, half: Half) {
        self.0.store(half.0, Release);
    }
}

impl Drop for RegisterLock {
    fn drop(&mut self) {
        // A forked child must not wait for the map. The next drop removes what this one leaves.
        let Ok(mut locks) = LOCKS.try_lock() else { return };
        let live = std::mem::take(&mut *locks).into_iter();
        *locks = live.filter(|(_, lock)| lock.strong_count() > 0).collect();
    }
}
