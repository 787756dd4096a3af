//! How much each peer may send before it is matched, within the worker's budget.
//!
//! A peer's *allowance* is its credit, what it has spent on messages that are held or on their way,
//! and what is owed back to it. Every sender starts with the first credit. An allowance grows past
//! that only while all allowances together fit in half of the budget, and shrinks back when they do
//! not. The other half is for the first credit of peers that are still to come.

use super::Engine;
use crate::links::Endpoint;
use crate::messages::packet::Violation;
use crate::messages::peer::{ENVELOPE_COST, Peer};

/// The largest allowance.
const MAX_ALLOWANCE: u32 = 1 << 30;
/// How often a receiver may look behind a peer's held messages before that peer's allowance grows.
const PASSES_BEFORE_GROWTH: u8 = 8;

impl Peer {
    /// Checks that a new message of `bytes` is in order and within the peer's credit, and returns its
    /// cost.
    #[inline(never)]
    pub(super) fn charge(&self, bytes: usize) -> Result<u32, Violation> {
        if self.assembly.is_some() {
            return Err("a message in the middle of another");
        }
        let cost = bytes.saturating_add(ENVELOPE_COST as usize);
        if cost > (self.allowance - self.held).saturating_sub(self.owed) as usize {
            return Err("more than its credit");
        }
        Ok(cost as u32)
    }

    /// Frees credit, and returns whether the peer should get it back now.
    pub(super) fn release(&mut self, cost: u32) -> bool {
        self.owed += cost;
        self.owed >= self.return_at
    }

    /// Notes that a receive needs another pass over the peer's offers.
    ///
    /// A receiver that keeps looking behind the messages that it holds would pay a pass for each.
    /// So after a few, the peer may send what the last pass offered in vain.
    pub(super) fn raise_target(&mut self) {
        let is_behind = self.has_matched_offer && self.held >= self.allowance / 2;
        self.passes_behind = self.passes_behind.saturating_add(is_behind.into());
        if is_behind && self.passes_behind >= PASSES_BEFORE_GROWTH {
            self.target = self.allowance.saturating_add(self.offered_in_vain).min(MAX_ALLOWANCE);
        }
    }
}

impl Engine {
    /// Counts an unexpected message.
    pub(super) fn add_held(&mut self, from: Endpoint, cost: u32) {
        self.held += u64::from(cost);
        self.budget.held.add(cost as usize);
        let peer = self.peers.at(from);
        peer.held += cost;
        if peer.release(0) {
            self.peers.wake(from);
        }
    }

    /// Stops counting an unexpected message, whose peer may have ended.
    pub(super) fn remove_held(&mut self, from: Endpoint, cost: u32) {
        self.held -= u64::from(cost);
        self.budget.held.sub(cost as usize);
        let Some(peer) = self.peers.live(from) else { return self.promised -= u64::from(cost) };
        peer.held -= cost;
        if peer.release(cost) {
            self.peers.wake(from);
        }
    }

    /// Moves a peer's allowance towards its target as far as the budget allows. Returns whether the
    /// peer should then get its credit back.
    pub(super) fn update_allowance(&mut self, to: Endpoint) -> bool {
        let (peer, limits) = (self.peers.at(to), self.limits);
        if peer.owed < peer.return_at && !peer.owes_answer && !peer.owes_rewind {
            return false;
        }
        if peer.held < limits.unexpected / 4 {
            (peer.target, peer.passes_behind) = (limits.unexpected, 0);
        }
        let of_links = self.budget.held.get() as i64 - self.held as i64;
        let available = self.budget.shareable() as i64 / 2 - of_links - self.promised as i64;
        let most_to_cut = peer.owed.min(peer.allowance - limits.first_credit.max(peer.held));
        let wanted = i64::from(peer.target) - i64::from(peer.allowance);
        let change = wanted.min(available).max(-i64::from(most_to_cut));
        self.promised = self.promised.wrapping_add_signed(change);
        peer.allowance = peer.allowance.wrapping_add_signed(change as i32);
        peer.owed = peer.owed.wrapping_add_signed(change as i32);
        // Credit returns about half at a time. The rest is enough for any eager message.
        peer.return_at = peer.allowance.min(limits.unexpected) / 2 - ENVELOPE_COST;
        peer.owed >= peer.return_at
    }
}
