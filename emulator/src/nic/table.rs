//! Numbered objects.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

/// Objects under numbers that the table hands out. Iteration is in number order, so runs repeat.
///
/// Indexing is for numbers that an invariant keeps alive, such as a QP's CQ. A number that came
/// from a program goes through `get`.
#[derive(Debug)]
pub(crate) struct Table<T> {
    entries: BTreeMap<u32, T>,
    numbers: Range<u32>,
    next: u32,
    /// Whether a freed number is the next to be handed out.
    pub reuse: bool,
}

impl<T> Table<T> {
    /// A table that reuses a number only after all the others, so that a stale one stays invalid.
    pub(crate) fn new(numbers: Range<u32>) -> Self {
        Self { entries: BTreeMap::new(), next: numbers.start, numbers, reuse: false }
    }

    /// Adds the object that `make` builds from its number. Callers bound the number of objects.
    pub(crate) fn insert(&mut self, make: impl FnOnce(u32) -> T) -> u32 {
        let mut candidates = (self.next..self.numbers.end).chain(self.numbers.clone());
        let number = candidates.find(|number| !self.entries.contains_key(number));
        let number = number.expect("object limits are below the range of numbers");
        self.entries.insert(number, make(number));
        self.next = number + 1;
        number
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        if self.reuse {
            self.next = number;
        }
        self.entries.remove(&number)
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.entries.get(&number)
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.entries.get_mut(&number)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.entries.iter().map(|(number, entry)| (*number, entry))
    }

    /// The objects whose numbers are at least `first`.
    pub(crate) fn iter_mut_from(&mut self, first: u32) -> impl Iterator<Item = (u32, &mut T)> {
        self.entries.range_mut(first..).map(|(number, entry)| (*number, entry))
    }

    /// The numbers of the objects that `wanted` accepts.
    pub(crate) fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        self.iter().filter(|(_, entry)| wanted(entry)).map(|(number, _)| number).collect()
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new(1..u32::MAX)
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.entries[&number]
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        self.get_mut(number).expect("an object outlives those that name it")
    }
}
