//! Finding our state from a verbs object, with one load.
//!
//! The context fields of an object belong to the program. But each object has a `pthread_mutex_t`,
//! and glibc uses the two list pointers in that only for a robust mutex, which libibverbs never
//! makes. One of them points to our state. `pthread_mutex_init` clears it.

use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The offset of `__data.__list` in glibc's `pthread_mutex_t`, on every 64-bit architecture.
const LIST: usize = 24;

/// The state that belongs to a verbs object.
pub(crate) trait Attached: Sized {
    type Object;
    /// The offset of the object's mutex.
    const MUTEX: usize;

    /// # Safety
    /// The object must be live while the result is used.
    #[inline(always)]
    unsafe fn word<'o>(object: *mut Self::Object) -> &'o AtomicPtr<Self> {
        // SAFETY: the word is aligned and inside the object, and only this library uses it.
        unsafe { AtomicPtr::from_ptr(object.byte_add(Self::MUTEX + LIST).cast()) }
    }

    /// # Safety
    /// As for [`Attached::word`].
    #[inline(always)]
    unsafe fn of<'o>(object: *mut Self::Object) -> Option<&'o Self> {
        // SAFETY: the word holds a reference count until the object is destroyed.
        unsafe { Self::word(object).load(Acquire).as_ref() }
    }

    /// # Safety
    /// As for [`Attached::word`].
    unsafe fn clone_of(object: *mut Self::Object) -> Option<Arc<Self>> {
        // SAFETY: the pointer came from `Arc::into_raw`, and its count is still held.
        unsafe {
            let state = Self::word(object).load(Acquire);
            (!state.is_null()).then(|| {
                Arc::increment_strong_count(state);
                Arc::from_raw(state)
            })
        }
    }

    /// # Safety
    /// The object must be live, with its mutex initialised for the last time.
    unsafe fn attach(self: &Arc<Self>, object: *mut Self::Object) {
        // SAFETY: passed on to the caller.
        unsafe { Self::word(object) }.store(Arc::into_raw(self.clone()).cast_mut(), Release);
    }

    /// Drops the reference that [`Attached::attach`] took.
    ///
    /// # Safety
    /// The object must have been destroyed, and this called only once.
    unsafe fn detach(self: Arc<Self>) {
        // SAFETY: nothing can reach the object's reference any more.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&self)) };
    }
}
