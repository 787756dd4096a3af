//! How messages are matched once their sender has no credit.
//!
//! A receiver may be waiting for a message that stands behind more than the receiver will hold.
//! Credit alone would then deadlock. So the sender *offers* the envelopes of its backlog, in order
//! and a packet at a time. The receiver pulls those that match a receive, and keeps nothing of the
//! others.
//!
//! A receive that was posted in the middle of such a *pass* has missed earlier offers, and would
//! take a message out of order. So it takes none, and the receiver asks for a new pass.

use zerocopy::IntoBytes;

use super::Engine;
use crate::links::{Endpoint, LinkError};
use crate::messages::error::Result;
use crate::messages::link_layer::LinkLayer;
use crate::messages::list::List;
use crate::messages::packet::{Offer, Violation, id, length};
use crate::messages::pattern::{Envelope, Pattern};
use crate::messages::request::State;

/// The most patterns that are probed for among offers at one time.
const PROBES: usize = 64;

/// A probe that found nothing here while some peer was holding messages back.
#[derive(Debug)]
struct Probe {
    pattern: Pattern,
    order: u64,
    seen: Option<Envelope>,
}

/// The probes, oldest first. If one is dropped, the caller's next try adds it again.
#[derive(Debug, Default)]
pub(super) struct Probes(Vec<Probe>);

impl Probes {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops the probes whose message may have gone.
    pub(super) fn forget(&mut self, is_gone: impl Fn(&Envelope) -> bool) {
        self.0.retain(|probe| !probe.seen.as_ref().is_some_and(&is_gone));
    }

    /// Shows the probes an offer that was not pulled. A `claimed` offer will be pulled by a later
    /// pass unless its receive is cancelled, so no message behind it can be reported yet.
    fn show(&mut self, offer: Envelope, pass: u64, claimed: bool) {
        self.0.retain_mut(|probe| {
            let wants = probe.seen.is_none() && probe.order < pass && probe.pattern.accepts(&offer);
            if wants {
                probe.seen = Some(offer);
            }
            !(wants && claimed)
        });
    }
}

impl Engine {
    #[inline]
    pub(super) fn next_order(&mut self) -> u64 {
        self.order += 1;
        self.order - 1
    }

    pub(crate) fn probe(&mut self, pattern: Pattern) -> Option<Envelope> {
        if let Some(message) = self.unexpected.find(&pattern) {
            return Some(self.unexpected.envelope(message));
        }
        if let Some(probe) = self.probes.0.iter().find(|probe| probe.pattern == pattern) {
            return probe.seen;
        }
        if self.rewind(pattern.source) {
            if self.probes.0.len() == PROBES {
                self.probes.0.remove(0);
            }
            let order = self.next_order();
            self.probes.0.push(Probe { pattern, order, seen: None });
        }
        None
    }

    /// Asks one source, or all, for a new pass. Returns whether any had to be asked.
    #[inline]
    pub(super) fn rewind(&mut self, source: Option<Endpoint>) -> bool {
        !self.stalled.is_empty() && self.rewind_stalled(source)
    }

    #[cold]
    fn rewind_stalled(&mut self, source: Option<Endpoint>) -> bool {
        let ask = |from| {
            let peer = self.peers.at(from);
            peer.owes_rewind = true;
            if self.limits.may_grow {
                peer.raise_target();
            }
            self.peers.wake(from);
        };
        match source {
            Some(source) => self.stalled.take(&source).map(ask).is_some(),
            None => {
                self.stalled.drain().for_each(ask);
                true
            }
        }
    }

    pub(super) fn send_offers(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
    ) -> Result<bool, LinkError> {
        let (peer, requests) = (self.peers.at(to), &mut self.requests);
        // A pass first offers all that was queued when the next pass was asked for. If it stopped
        // at once, a receiver that kept posting would never see the end of the backlog.
        if peer.rewind_in.is_some_and(|left| left == 0 || peer.cursor.is_none()) {
            peer.cursor = peer.backlog.first();
        }
        let Some(start) = peer.cursor else { return Ok(false) };
        let first = peer.cursor == peer.backlog.first();
        let count = List::<0>::iter_from(&requests.slots, Some(start))
            .take(link.max_payload(to) / size_of::<Offer>())
            .count();
        let mut next = Some(start);
        link.pack(to, id::OFFERS, first.into(), count * size_of::<Offer>(), |out| {
            for out in out.chunks_exact_mut(size_of::<Offer>()) {
                let key = next.expect("the offers were counted");
                let Envelope { tag, len, .. } = requests[key].envelope();
                let send = requests.request(key).to_wire().into();
                let offer = Offer { tag: tag.into(), len: (len as u64).into(), send };
                out.copy_from_slice(offer.as_bytes());
                next = List::<0>::after(&requests.slots, key);
            }
        })?;
        let mut offered = Some(start);
        while let Some(key) = offered.filter(|_| offered != next) {
            requests[key].state = State::Queued { offered: true };
            offered = List::<0>::after(&requests.slots, key);
        }
        (peer.cursor, peer.offering) = (next, true);
        peer.rewind_in =
            peer.rewind_in.filter(|_| !first).map(|left| left.saturating_sub(count as u32));
        Ok(true)
    }

    pub(super) fn on_offers(
        &mut self,
        from: Endpoint,
        first: bool,
        offers: &[Offer],
    ) -> Result<(), Violation> {
        let peer = self.peers.at(from);
        if peer.owes_answer || peer.assembly.is_some() {
            return Err("offers out of turn");
        }
        peer.owes_answer = true;
        if first {
            (peer.pass, peer.owes_rewind) = (self.order, false);
            (peer.has_matched_offer, peer.offered_in_vain) = (false, 0);
            self.stalled.insert(from);
        }
        let pass = peer.pass;
        for offer in offers {
            let envelope = Envelope { peer: from, tag: offer.tag.get(), len: length(offer.len) };
            match self.posted.find(&mut self.requests, &envelope) {
                Some(key) if self.requests[key].order() < pass => {
                    self.posted.remove(&mut self.requests, key);
                    self.fetch(key, envelope, offer.send.get(), None);
                    self.peers.at(from).has_matched_offer = true;
                }
                receive => {
                    self.probes.show(envelope, pass, receive.is_some());
                    let (cost, peer) = (self.cost(envelope.len), self.peers.at(from));
                    peer.offered_in_vain = peer.offered_in_vain.saturating_add(cost);
                }
            }
        }
        self.peers.wake(from);
        Ok(())
    }
}
