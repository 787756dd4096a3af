//! Finding a queue's ledger from a CQE.

use std::sync::Arc;

use crate::QpState;
use crate::health::Health;
use crate::ledger::{Key, Ledger};
use crate::slots::{Slots, View};

pub(crate) type Homes<'a> = View<'a, Arc<Ledger>>;

/// An open-addressed table. QP numbers are mostly consecutive, so their low bits hash well.
pub(crate) struct Table {
    slots: Slots<Arc<Ledger>>,
    /// Fills the empty slots, so that a look-up has no null to test.
    vacant: Arc<Ledger>,
}

impl Table {
    /// A QP with one direction on this CQ uses every other slot, so this keeps it half empty.
    const SLOTS_EACH: usize = 4;

    pub(crate) fn with_room_for(ledgers: usize) -> Self {
        let vacant = Arc::new(Ledger::new(Key::NONE, 0, 0, Arc::new(Health::new(QpState::Failed))));
        Self { slots: Slots::new(ledgers.max(1) * Self::SLOTS_EACH, |_| vacant.clone()), vacant }
    }

    pub(crate) fn room(&self) -> usize {
        self.slots.len() / Self::SLOTS_EACH
    }

    /// The slots, for looking at a key's first choice, which may hold another's ledger.
    #[inline(always)]
    pub(crate) fn homes(&self) -> Homes<'_> {
        self.slots.view()
    }

    /// The slot that holds `key`, or the vacant one where the search ends.
    fn search(&self, key: Key) -> u64 {
        let mut slot = key.index();
        while self.slots[slot].key != key && self.slots[slot].key != Key::NONE {
            slot += 1;
        }
        slot
    }

    pub(crate) fn get(&self, key: Key) -> Option<&Ledger> {
        Some(&*self.slots[self.search(key)]).filter(|ledger| ledger.key == key)
    }

    /// There must be room.
    pub(crate) fn insert(&mut self, ledger: Arc<Ledger>) {
        let slot = self.search(ledger.key);
        self.slots[slot] = ledger;
    }

    pub(crate) fn remove(&mut self, key: Key) {
        let mut slot = self.search(key);
        self.slots[slot] = self.vacant.clone();
        // The gap would hide the rest of the run from a search.
        loop {
            slot += 1;
            if self.slots[slot].key == Key::NONE {
                return;
            }
            let displaced = std::mem::replace(&mut self.slots[slot], self.vacant.clone());
            self.insert(displaced);
        }
    }

    pub(crate) fn move_to(&mut self, mut larger: Self) {
        self.slots
            .iter()
            .filter(|ledger| ledger.key != Key::NONE)
            .for_each(|ledger| larger.insert(ledger.clone()));
        *self = larger;
    }
}
