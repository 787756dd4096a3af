//! Intrusive doubly linked lists through a slab. A node can be on several lists at once.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::iter;

use foldhash::HashMap;
use slab::Slab;

const NIL: u32 = u32::MAX;

/// A node's neighbours on one list.
#[derive(Clone, Copy, Debug)]
struct Hook {
    prev: u32,
    next: u32,
}

/// A value with a hook for each of the lists that it can be on at once.
#[derive(Debug)]
pub(super) struct Node<T, const HOOKS: usize> {
    pub(super) value: T,
    hooks: [Hook; HOOKS],
}

impl<T, const HOOKS: usize> Node<T, HOOKS> {
    pub(super) fn new(value: T) -> Self {
        Self { value, hooks: [Hook { prev: NIL, next: NIL }; HOOKS] }
    }
}

pub(super) type Nodes<T, const HOOKS: usize> = Slab<Node<T, HOOKS>>;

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

fn some(index: u32) -> Option<u32> {
    (index != NIL).then_some(index)
}

impl<const HOOK: usize> List<HOOK> {
    pub(super) fn first(&self) -> Option<u32> {
        some(self.head)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == NIL
    }

    pub(super) fn after<T, const N: usize>(nodes: &Nodes<T, N>, index: u32) -> Option<u32> {
        some(nodes[index as usize].hooks[HOOK].next)
    }

    /// The node `from`, and the nodes after it.
    pub(super) fn iter_from<T, const N: usize>(
        nodes: &Nodes<T, N>,
        from: Option<u32>,
    ) -> impl Iterator<Item = (u32, &T)> {
        iter::successors(from, |&index| Self::after(nodes, index))
            .map(|index| (index, &nodes[index as usize].value))
    }

    pub(super) fn push<T, const N: usize>(&mut self, nodes: &mut Nodes<T, N>, index: u32) {
        nodes[index as usize].hooks[HOOK] = Hook { prev: self.tail, next: NIL };
        match self.tail {
            NIL => self.head = index,
            tail => nodes[tail as usize].hooks[HOOK].next = index,
        }
        self.tail = index;
    }

    /// Unlinks a node that is on this list. The node stays in the slab.
    pub(super) fn unlink<T, const N: usize>(&mut self, nodes: &mut Nodes<T, N>, index: u32) {
        let Hook { prev, next } = nodes[index as usize].hooks[HOOK];
        match prev {
            NIL => self.head = next,
            prev => nodes[prev as usize].hooks[HOOK].next = next,
        }
        match next {
            NIL => self.tail = prev,
            next => nodes[next as usize].hooks[HOOK].prev = prev,
        }
    }
}

/// A list for each key that has nodes. The hash is seeded at random, since peers choose the keys.
#[derive(Debug)]
pub(super) struct Lists<K, const HOOK: usize = 0>(HashMap<K, List<HOOK>>);

impl<K, const HOOK: usize> Default for Lists<K, HOOK> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, const HOOK: usize> Lists<K, HOOK> {
    pub(super) fn first(&self, key: &K) -> Option<u32> {
        self.0.get(key)?.first()
    }

    pub(super) fn push<T, const N: usize>(&mut self, key: K, nodes: &mut Nodes<T, N>, index: u32) {
        self.0.entry(key).or_default().push(nodes, index);
    }

    pub(super) fn unlink<T, const N: usize>(
        &mut self,
        key: K,
        nodes: &mut Nodes<T, N>,
        index: u32,
    ) {
        if let Entry::Occupied(mut list) = self.0.entry(key) {
            list.get_mut().unlink(nodes, index);
            if list.get().is_empty() {
                list.remove();
            }
        }
    }
}
