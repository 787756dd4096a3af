//! Intrusive doubly linked lists through a pool of nodes. A node can be on several lists at once.

use std::hash::{BuildHasher, Hash};
use std::ops::{Index, IndexMut};
use std::{iter, mem};

use foldhash::fast::RandomState;

const NIL: u32 = u32::MAX;

/// A node's neighbours on one list.
#[derive(Clone, Copy, Debug)]
struct Hook {
    prev: u32,
    next: u32,
}

/// A value with a hook for each of the lists that it can be on at once.
#[derive(Debug)]
struct Node<T, const HOOKS: usize> {
    value: T,
    hooks: [Hook; HOOKS],
}

/// The nodes. Unlike a slab's, a free node keeps its value, so that no value is ever moved whole.
#[derive(Debug)]
pub(super) struct Nodes<T, const HOOKS: usize> {
    all: Vec<Node<T, HOOKS>>,
    /// The free nodes, newest first, through `next` of their first hook.
    free: u32,
}

impl<T, const HOOKS: usize> Default for Nodes<T, HOOKS> {
    fn default() -> Self {
        Self { all: Vec::new(), free: NIL }
    }
}

impl<T: Default, const HOOKS: usize> Nodes<T, HOOKS> {
    /// Takes a node, which has the default value or the one that it was freed with.
    #[inline(always)]
    pub(super) fn allocate(&mut self) -> (u32, &mut T) {
        let mut index = self.free;
        if index as usize >= self.all.len() {
            index = self.grow();
        }
        let node = &mut self.all[index as usize];
        self.free = node.hooks[0].next;
        (index, &mut node.value)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> u32 {
        self.all.push(Node { value: T::default(), hooks: [Hook { prev: NIL, next: NIL }; HOOKS] });
        self.all.len() as u32 - 1
    }
}

impl<T, const HOOKS: usize> Nodes<T, HOOKS> {
    /// Frees a node that is on no list, and returns its value for the caller to empty.
    #[inline(always)]
    pub(super) fn free(&mut self, index: u32) -> &mut T {
        let node = &mut self.all[index as usize];
        node.hooks[0].next = mem::replace(&mut self.free, index);
        &mut node.value
    }

    /// A node that may be free.
    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        self.all.get(index as usize).map(|node| &node.value)
    }

    /// All nodes, the free ones too.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(self.all.iter().map(|node| &node.value))
    }

    pub(super) fn capacity(&self) -> usize {
        self.all.len()
    }
}

impl<T, const HOOKS: usize> Index<u32> for Nodes<T, HOOKS> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        &self.all[index as usize].value
    }
}

impl<T, const HOOKS: usize> IndexMut<u32> for Nodes<T, HOOKS> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.all[index as usize].value
    }
}

/// A list, oldest first, through hook `HOOK` of its nodes.
#[derive(Clone, Copy, Debug)]
pub(super) struct List<const HOOK: usize = 0> {
    head: u32,
    tail: u32,
}

impl<const HOOK: usize> Default for List<HOOK> {
    fn default() -> Self {
        Self { head: NIL, tail: NIL }
    }
}

#[inline(always)]
fn some(index: u32) -> Option<u32> {
    (index != NIL).then_some(index)
}

impl<const HOOK: usize> List<HOOK> {
    #[inline(always)]
    pub(super) fn first(&self) -> Option<u32> {
        some(self.head)
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.head == NIL
    }

    #[inline(always)]
    pub(super) fn after<T, const N: usize>(nodes: &Nodes<T, N>, index: u32) -> Option<u32> {
        some(nodes.all[index as usize].hooks[HOOK].next)
    }

    /// The node `from`, and the nodes after it.
    #[inline(always)]
    pub(super) fn iter_from<T, const N: usize>(
        nodes: &Nodes<T, N>,
        from: Option<u32>,
    ) -> impl Iterator<Item = (u32, &T)> {
        iter::successors(from, |&index| Self::after(nodes, index))
            .map(|index| (index, &nodes[index]))
    }

    #[inline(always)]
    pub(super) fn push<T, const N: usize>(&mut self, nodes: &mut Nodes<T, N>, index: u32) {
        // No node has the index `NIL`, so the bounds check also finds the list's ends.
        let (nodes, tail) = (nodes.all.as_mut_slice(), mem::replace(&mut self.tail, index));
        nodes[index as usize].hooks[HOOK] = Hook { prev: tail, next: NIL };
        match nodes.get_mut(tail as usize) {
            Some(tail) => tail.hooks[HOOK].next = index,
            None => self.head = index,
        }
    }

    /// Unlinks the first node if it is `wanted`, and returns its index.
    #[inline(always)]
    pub(super) fn pop_if<T, const N: usize>(
        &mut self,
        nodes: &mut Nodes<T, N>,
        wanted: impl FnOnce(&T) -> bool,
    ) -> Option<u32> {
        let (nodes, index) = (nodes.all.as_mut_slice(), self.head);
        let next = nodes.get(index as usize).filter(|node| wanted(&node.value))?.hooks[HOOK].next;
        self.head = next;
        match nodes.get_mut(next as usize) {
            Some(next) => next.hooks[HOOK].prev = NIL,
            None => self.tail = NIL,
        }
        Some(index)
    }

    /// Unlinks a node that is on this list. The node stays allocated.
    #[inline(always)]
    pub(super) fn unlink<T, const N: usize>(&mut self, nodes: &mut Nodes<T, N>, index: u32) {
        let nodes = nodes.all.as_mut_slice();
        let Hook { prev, next } = nodes[index as usize].hooks[HOOK];
        match nodes.get_mut(prev as usize) {
            Some(prev) => prev.hooks[HOOK].next = next,
            None => self.head = next,
        }
        match nodes.get_mut(next as usize) {
            Some(next) => next.hooks[HOOK].prev = prev,
            None => self.tail = prev,
        }
    }
}

/// A hash table whose buckets are lists, so that the nodes of one key stay in order. The hash is
/// seeded at random, since peers choose the keys.
#[derive(Debug)]
pub(super) struct Table<const HOOK: usize = 0> {
    /// A power of two of them, and no fewer than there are nodes.
    buckets: Box<[List<HOOK>]>,
    len: usize,
    hasher: RandomState,
}

impl<const HOOK: usize> Default for Table<HOOK> {
    fn default() -> Self {
        Self { buckets: [List::default(); 64].into(), len: 0, hasher: RandomState::default() }
    }
}

impl<const HOOK: usize> Table<HOOK> {
    #[inline(always)]
    fn bucket(&self, key: impl Hash) -> usize {
        self.hasher.hash_one(key) as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The oldest node that has `key`, as `key_of` tells.
    #[inline(always)]
    pub(super) fn find<K: Hash + Eq + Copy, T, const N: usize>(
        &self,
        key: K,
        nodes: &Nodes<T, N>,
        key_of: impl Fn(&T) -> K,
    ) -> Option<u32> {
        let mut index = self.buckets[self.bucket(key)].head;
        loop {
            let node = nodes.all.get(index as usize)?;
            if key_of(&node.value) == key {
                return Some(index);
            }
            index = node.hooks[HOOK].next;
        }
    }

    /// Adds a node that has `key`.
    #[inline(always)]
    pub(super) fn push<K: Hash, T, const N: usize>(
        &mut self,
        key: K,
        nodes: &mut Nodes<T, N>,
        index: u32,
        key_of: impl Fn(&T) -> K,
    ) {
        if self.len == self.buckets.len() {
            self.grow(nodes, key_of);
        }
        self.len += 1;
        self.buckets[self.bucket(key)].push(nodes, index);
    }

    #[cold]
    #[inline(never)]
    fn grow<K: Hash, T, const N: usize>(
        &mut self,
        nodes: &mut Nodes<T, N>,
        key_of: impl Fn(&T) -> K,
    ) {
        let more = vec![List::default(); 2 * self.buckets.len()].into();
        for bucket in mem::replace(&mut self.buckets, more) {
            let mut next = bucket.first();
            while let Some(index) = next {
                next = List::<HOOK>::after(nodes, index);
                self.buckets[self.bucket(key_of(&nodes[index]))].push(nodes, index);
            }
        }
    }

    #[inline(always)]
    pub(super) fn unlink<T, const N: usize>(
        &mut self,
        key: impl Hash,
        nodes: &mut Nodes<T, N>,
        index: u32,
    ) {
        self.len -= 1;
        self.buckets[self.bucket(key)].unlink(nodes, index);
    }
}
