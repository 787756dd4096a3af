//! An array that any counter can index.

#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};

/// A power of two of values, indexed modulo their number, so that indexing cannot panic.
pub(crate) struct Slots<T> {
    values: Box<[T]>,
    mask: usize,
}

impl<T> Slots<T> {
    /// At least `len` values, and at least one.
    pub(crate) fn new(len: usize, make: impl FnMut(usize) -> T) -> Self {
        let len = len.next_power_of_two();
        Self { values: (0..len).map(make).collect(), mask: len - 1 }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    /// The place of `index`, from 0 to the length.
    #[inline(always)]
    pub(crate) fn reduce(&self, index: u64) -> usize {
        index as usize & self.mask
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.values.iter()
    }
}

impl<T> Index<u64> for Slots<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u64) -> &T {
        // SAFETY: the mask is less than the length.
        unsafe { self.values.get_unchecked(self.reduce(index)) }
    }
}

impl<T> IndexMut<u64> for Slots<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u64) -> &mut T {
        let index = self.reduce(index);
        // SAFETY: the mask is less than the length.
        unsafe { self.values.get_unchecked_mut(index) }
    }
}
