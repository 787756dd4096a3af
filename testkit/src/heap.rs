//! The system's allocator, with counts for each thread.
//!
//! A program that reads the counts makes [`Counting`] its `#[global_allocator]`.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static COUNTS: Cell<(u64, isize)> = const { Cell::new((0, 0)) };
}

fn counts() -> (u64, isize) {
    assert!(IS_INSTALLED.load(Ordering::Relaxed), "heap::Counting is not the global allocator");
    COUNTS.get()
}

/// How often this thread has allocated.
pub fn allocations() -> u64 {
    counts().0
}

/// The bytes that this thread has allocated, less those that it has freed.
pub fn bytes() -> isize {
    counts().1
}

fn record(allocations: u64, bytes: isize) {
    if !IS_INSTALLED.load(Ordering::Relaxed) {
        IS_INSTALLED.store(true, Ordering::Relaxed);
    }
    let before = COUNTS.get();
    COUNTS.set((before.0 + allocations, before.1 + bytes));
}

pub struct Counting;

// SAFETY: every call is passed on as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(1, layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    /// The default would touch every page of a large allocation.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record(1, layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        record(0, -layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}
