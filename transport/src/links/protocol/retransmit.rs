//! The retransmission queues, which hold a copy of each unacknowledged datagram.

const NIL: u32 = u32::MAX;
const KEPT_SLOTS: usize = 1024;

pub(super) struct Slot<C> {
    next: u32,
    /// The packet is lost if this sequence number or a later one arrives without it.
    pub(super) overtaken_by: u32,
    pub(super) lost: bool,
    pub(super) copy: C,
}

impl<C> Slot<C> {
    pub(super) fn is_newest(&self) -> bool {
        self.next == NIL
    }
}

/// One connection's copies, oldest first.
#[derive(Clone, Copy)]
pub(super) struct List {
    head: u32,
    tail: u32,
}

impl List {
    pub(super) const EMPTY: Self = Self { head: NIL, tail: NIL };
}

/// The slots of all connections' queues, so that an idle connection holds none.
pub(crate) struct RetransmitQueues<C> {
    slots: Vec<Slot<C>>,
    free: u32,
}

impl<C: Default> RetransmitQueues<C> {
    pub(crate) fn new() -> Self {
        Self { slots: Vec::new(), free: NIL }
    }

    /// Appends a slot, which still holds its previous copy.
    #[inline(always)]
    pub(super) fn push(&mut self, list: &mut List, seq: u32) -> (u32, &mut C) {
        if self.free as usize >= self.slots.len() {
            self.grow();
        }
        // The slice's pointer is loaded once, where the vector's would be reloaded after each
        // store.
        let (slots, index) = (self.slots.as_mut_slice(), self.free);
        let slot = &mut slots[index as usize];
        self.free = std::mem::replace(&mut slot.next, NIL);
        slot.overtaken_by = seq;
        match slots.get_mut(std::mem::replace(&mut list.tail, index) as usize) {
            Some(tail) => tail.next = index,
            None => list.head = index,
        }
        (index, &mut slots[index as usize].copy)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        for _ in 0..self.slots.len().max(64) {
            let next = std::mem::replace(&mut self.free, self.slots.len() as u32);
            self.slots.push(Slot { next, overtaken_by: 0, lost: false, copy: C::default() });
        }
    }

    /// Frees the slots, if they are many and none is in use.
    pub(crate) fn shrink(&mut self) {
        let next = |&index: &u32| self.slots.get(index as usize).map(|slot| slot.next);
        let count = self.slots.len();
        if count > KEPT_SLOTS && std::iter::successors(Some(self.free), next).count() > count {
            *self = Self::new();
        }
    }

    /// Frees the oldest slot, and returns its copy for the caller to empty.
    #[inline]
    pub(super) fn pop(&mut self, list: &mut List) -> Option<&mut C> {
        let index = list.head;
        let slot = self.slots.get_mut(index as usize)?;
        list.head = std::mem::replace(&mut slot.next, std::mem::replace(&mut self.free, index));
        if list.head == NIL {
            list.tail = NIL;
        }
        slot.lost = false;
        Some(&mut slot.copy)
    }

    /// Visits a list's slots while `visit` returns `true`, and returns whether it always did.
    pub(super) fn all(
        &mut self,
        list: List,
        mut visit: impl FnMut(u32, &mut Slot<C>) -> bool,
    ) -> bool {
        let mut index = list.head;
        while let Some(slot) = self.slots.get_mut(index as usize) {
            if !visit(index, slot) {
                return false;
            }
            index = slot.next;
        }
        true
    }

    /// Marks the oldest and the newest packet as lost, and has the arrival of the `newest` show the loss
    /// of any other, even of one that has been sent again since.
    pub(super) fn lose_ends(&mut self, list: List, newest: u32) {
        self.all(list, |_, slot| {
            slot.overtaken_by = newest;
            true
        });
        for index in [list.head, list.tail] {
            if let Some(slot) = self.slots.get_mut(index as usize) {
                slot.lost = true;
            }
        }
    }

    /// The copy in a slot, which may have been freed or used again since.
    pub(crate) fn copy(&mut self, index: u32) -> Option<&mut C> {
        self.slots.get_mut(index as usize).map(|slot| &mut slot.copy)
    }
}
