//! Sequence numbers, credits, acknowledgements and retransmission.

use super::retransmit::RetransmitQueues;
use super::{Connection, REPLY_CREDITS, State, distance};
use crate::hint::cold;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Ack, BaseHeader, Header, Sack, Sequence, kind};

/// Where a sequenced packet stands in its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// The packet is the next in order. More may follow from [`Connection::next_early`].
    Next,
    /// Packets before it are missing. It is kept until they arrive, if there is room.
    Early,
    Duplicate,
    /// The packet lies beyond the window, or acknowledges what was never sent. Nothing has changed.
    Invalid,
}

impl<P> Connection<P> {
    /// How many packets may be sent now. Replies can make this negative.
    #[inline(always)]
    pub(crate) fn credits(&self) -> i32 {
        distance(self.limit, self.counts.next)
    }

    /// Whether [`credits`](Self::credits) is above 0, in a form that takes one compare.
    #[inline(always)]
    pub(crate) fn has_credit(&self) -> bool {
        distance(self.counts.next, self.limit) < 0
    }

    /// The header of the next packet.
    #[inline(always)]
    pub(crate) fn header(&self, base: BaseHeader) -> Header {
        Header::new(self.remote, base, self.counts)
    }

    /// Returns the next header and counts its packet as sent, on a reliable link.
    #[inline(always)]
    pub(crate) fn send(&mut self, base: BaseHeader) -> Header {
        let header = self.header(base);
        self.count_sent();
        header
    }

    /// Counts the packet that has the next [`header`](Self::header) as sent.
    #[inline(always)]
    pub(crate) fn count_sent(&mut self) {
        self.reported = self.counts.consumed;
        self.counts.next = self.counts.next.wrapping_add(1);
    }

    /// As [`send`](Self::send) on a lossy link. Also returns the slot for the packet's copy.
    #[inline(always)]
    pub(crate) fn send_lossy<'o, C: Default>(
        &mut self,
        base: BaseHeader,
        copies: &'o mut RetransmitQueues<C>,
    ) -> (Header, u32, &'o mut C) {
        // A peer delays its acknowledgement for half of the full window, which may never come.
        let is_last = self.congestion.packets < self.window && self.credits() <= 1;
        let (seq, header) = (self.counts.next, self.send(base.urgent_if(is_last)));
        let (slot, copy) = copies.push(&mut self.unacked, seq);
        (header, slot, copy)
    }

    /// The next sequence number, to pass to [`has_arrived`](Self::has_arrived) later.
    pub(crate) fn next_seq(&self) -> u32 {
        self.counts.next
    }

    pub(crate) fn has_arrived(&self, next_seq: u32) -> bool {
        distance(self.acked, next_seq) >= 0
    }

    /// The sequence numbers that the peer has credit to send next.
    #[inline(always)]
    pub(crate) fn expected(&self) -> (u32, u32) {
        let credits = u32::from(self.window) + REPLY_CREDITS as u32;
        (self.received, self.counts.consumed.wrapping_add(credits))
    }

    /// Takes a packet of an open connection if it is valid and the next in order, and no later one has
    /// come before it. Its credit is not checked. `release` is called on each copy that it acknowledges.
    ///
    /// Returns whether the connection may now [owe](Self::owes) something, or `None` if nothing changed.
    #[inline(always)]
    pub(crate) fn take_next<C: Default>(
        &mut self,
        sequence: Sequence,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) -> Option<bool> {
        if sequence.seq != self.received || self.early.is_some() {
            return None;
        }
        if sequence.consumed != self.peer_consumed {
            if distance(sequence.consumed, self.counts.next) > 0 {
                return None;
            }
            self.advance(sequence.consumed, sequence.consumed, copies, release);
            if self.owed.resend {
                cold();
                self.on_next(sequence);
                return Some(true);
            }
        }
        Some(self.on_next(sequence))
    }

    /// Counts the next packet, and returns whether an acknowledgement may be due.
    #[inline(always)]
    fn on_next(&mut self, Sequence { seq, urgent, .. }: Sequence) -> bool {
        let received = seq.wrapping_add(1);
        (self.received, self.timer.has_heard) = (received, true);
        if urgent {
            cold();
            self.owed.control |= self.lossy;
            return true;
        }
        received.wrapping_sub(self.reported) >= self.return_at.into()
    }

    /// Handles any sequenced packet. `keep` copies one that has come early, if there is room.
    pub(crate) fn on_data<C: Default>(
        &mut self,
        sequence @ Sequence { seq, consumed, .. }: Sequence,
        keep: impl FnOnce() -> Option<P>,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) -> Order {
        let (next, end) = self.expected();
        let ahead = distance(seq, next);
        if self.state == State::Connecting
            || ahead >= distance(end, next)
            || ahead != 0 && !self.lossy
        {
            return Order::Invalid;
        }
        if ahead < 0 {
            self.owed.control = true;
            return Order::Duplicate;
        }
        if distance(consumed, self.counts.next) > 0 {
            return Order::Invalid;
        }
        self.on_heard();
        self.owed.control |= ahead > 0 || self.early.is_some();
        self.advance(consumed, consumed, copies, release);
        if ahead == 0 {
            self.pop_early();
            self.on_next(sequence);
            return Order::Next;
        }
        let ahead = ahead as usize;
        if self.early.as_ref().and_then(|early| early.get(ahead)).is_some_and(Option::is_some) {
            return Order::Duplicate;
        }
        if let Some(packet) = keep() {
            let early = self.early.get_or_insert_default();
            early.resize_with(early.len().max(ahead + 1), || None);
            early[ahead] = Some(packet);
        }
        Order::Early
    }

    /// Records a packet that only an open peer sends.
    fn on_heard(&mut self) {
        (self.timer.has_heard, self.state) = (true, self.state.max(State::Open));
    }

    fn pop_early(&mut self) -> Option<P> {
        let packet = self.early.as_mut()?.pop_front();
        self.early.take_if(|early| early.is_empty());
        packet?
    }

    /// Takes the next packet, if it came early.
    #[inline]
    pub(crate) fn next_early(&mut self) -> Option<P> {
        self.early.as_ref()?.front()?.as_ref()?;
        self.received = self.received.wrapping_add(1);
        self.pop_early()
    }

    /// Counts one packet as consumed, so that the peer can have its credit back.
    #[inline]
    pub(crate) fn consume(&mut self) {
        self.counts.consumed = self.counts.consumed.wrapping_add(1);
    }

    /// Whether credits need a packet of their own: enough are free, or the peer has
    /// none.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        let window = i32::from(self.window);
        let unreported = distance(self.counts.consumed, self.reported);
        unreported > 0
            && (unreported >= self.return_at.into()
                || distance(self.received, self.reported) >= window)
    }

    pub(super) fn sack(&self) -> Sack {
        let early = self.early.iter().flat_map(|early| early.iter()).take(u128::BITS as usize);
        let early = early.enumerate().map(|(bit, packet)| u128::from(packet.is_some()) << bit);
        Sack { received: self.received.into(), early: early.sum::<u128>().into() }
    }

    /// Handles an acknowledgement, a probe or a close. Returns `false` and changes nothing if the
    /// packet is of another connection, or acknowledges what was never sent.
    pub(crate) fn on_ack<C: Default>(
        &mut self,
        from: Endpoint,
        Ack { kind, consumed, sack }: Ack<'_>,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) -> bool {
        let (received, early) = (sack.received.get(), sack.early.get());
        let (in_flight, unconsumed) =
            (distance(self.counts.next, received), distance(self.counts.next, consumed));
        let span = (u128::BITS - early.leading_zeros()) as i32;
        if self.state == State::Connecting
            || from != self.remote
            || in_flight < span
            || unconsumed < in_flight
        {
            return false;
        }
        self.on_heard();
        self.owed.control |= kind != kind::ACK;
        self.advance(received, consumed, copies, release);
        if early != 0 && received == self.acked {
            self.find_lost(early, received.wrapping_add(span as u32 - 1), copies);
        }
        true
    }

    /// Learns by other means than an acknowledgement that the packets before `received` have arrived.
    pub(crate) fn on_arrived<C: Default>(
        &mut self,
        received: u32,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) {
        self.advance(received, self.peer_consumed, copies, release);
    }

    /// Applies the peer's counts, and ignores those that are out of date or beyond `next`.
    #[inline(always)]
    fn advance<C: Default>(
        &mut self,
        received: u32,
        consumed: u32,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) {
        // Compare ages: a count from half the number space ago would look newer.
        let next = self.counts.next;
        let age = |count: u32| next.wrapping_sub(count);
        if age(consumed) < age(self.peer_consumed) {
            self.peer_consumed = consumed;
        }
        if age(received) < age(self.acked) {
            if self.lossy {
                self.release_copies(received, copies, release);
            }
            self.acked = received;
        }
        self.update_limit();
    }

    #[inline(never)]
    fn release_copies<C: Default>(
        &mut self,
        received: u32,
        copies: &mut RetransmitQueues<C>,
        mut release: impl FnMut(&mut C),
    ) {
        let count = received.wrapping_sub(self.acked);
        (0..count).for_each(|_| _ = copies.pop(&mut self.unacked).map(&mut release));
        self.congestion.on_acknowledged(received, self.window);
        self.owed.resend |= self.has_deferred;
    }

    #[inline(always)]
    pub(super) fn update_limit(&mut self) {
        let credit = self.peer_consumed.wrapping_add(self.window.into());
        let congestion = self.acked.wrapping_add(self.congestion.packets.into());
        self.limit =
            if self.lossy && distance(congestion, credit) < 0 { congestion } else { credit };
    }

    /// Marks as lost each missing packet that was sent before `newest`.
    fn find_lost<C: Default>(
        &mut self,
        mut early: u128,
        newest: u32,
        copies: &mut RetransmitQueues<C>,
    ) {
        let mut seq = self.acked;
        copies.all(self.unacked, |_, slot| {
            if early & 1 != 0 {
                slot.lost = false;
            } else if distance(newest, slot.overtaken_by) >= 0 {
                (slot.lost, self.owed.resend) = (true, true);
                self.congestion.on_loss(seq, self.counts.next);
            }
            (early, seq) = (early >> 1, seq.wrapping_add(1));
            early != 0
        });
        self.update_limit();
    }

    /// Calls `send` with the slot and copy of each lost packet that the congestion window allows,
    /// until it returns `false` for no room. The newest always goes, since its answer shows each gap.
    pub(crate) fn resend<C: Default>(
        &mut self,
        copies: &mut RetransmitQueues<C>,
        mut send: impl FnMut(u32, &mut C) -> bool,
    ) {
        if !self.owed.resend {
            return;
        }
        let mut position = 0;
        self.has_deferred = false;
        self.owed.resend = !copies.all(self.unacked, |index, slot| {
            position += 1;
            if slot.lost && position > self.congestion.packets && !slot.is_newest() {
                self.has_deferred = true;
                return true;
            }
            if slot.lost && send(index, &mut slot.copy) {
                (slot.lost, slot.overtaken_by) = (false, self.counts.next);
            }
            !slot.lost
        });
    }

    /// Visits the copy of each unacknowledged packet.
    pub(crate) fn for_each_copy<C: Default>(
        &self,
        copies: &mut RetransmitQueues<C>,
        mut visit: impl FnMut(&mut C),
    ) {
        copies.all(self.unacked, |_, slot| {
            visit(&mut slot.copy);
            true
        });
    }

    /// Releases every copy and early packet, when the connection ends.
    pub(crate) fn clear<C: Default>(
        &mut self,
        copies: &mut RetransmitQueues<C>,
        mut release: impl FnMut(&mut C),
    ) {
        while let Some(copy) = copies.pop(&mut self.unacked) {
            release(copy);
        }
        self.early = None;
    }
}
