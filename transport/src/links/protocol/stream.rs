//! Sequence numbers, credits, acknowledgements and retransmission.

use super::retransmit::RetransmitQueues;
use super::{Connection, REPLY_CREDITS, State, Time, distance};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Ack, BaseHeader, Header, Sack, Sequence, kind};

/// What the connection did with a sequenced packet.
pub(crate) enum Arrival<P> {
    /// The packet is the next in order. More may follow from [`Connection::next_early`].
    Next(P),
    /// The packet is kept until those before it have arrived.
    Early,
    Duplicate(P),
    /// The packet lies beyond the window, or acknowledges what was never sent. Nothing has changed.
    Invalid(P),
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
        let counts = self.counts;
        self.reported = counts;
        self.counts.next = counts.next.wrapping_add(1);
        Header::new(self.remote, base, counts)
    }

    /// As [`send`](Self::send) on a lossy link. Also returns the slot for the packet's copy.
    #[inline(always)]
    pub(crate) fn send_lossy<'o, C: Default>(
        &mut self,
        base: BaseHeader,
        copies: &'o mut RetransmitQueues<C>,
    ) -> (Header, u32, &'o mut C) {
        let (seq, header) = (self.counts.next, self.send(base));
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

    /// Handles a sequenced packet. `release` is called on each copy that the packet acknowledges.
    #[inline]
    pub(crate) fn on_data<C: Default>(
        &mut self,
        Sequence { seq, consumed, urgent }: Sequence,
        packet: P,
        now: Time,
        copies: &mut RetransmitQueues<C>,
        release: impl FnMut(&mut C),
    ) -> Arrival<P> {
        let ahead = distance(seq, self.received);
        let room =
            i32::from(self.window) + REPLY_CREDITS - distance(self.received, self.counts.consumed);
        if self.state == State::Connecting || ahead >= room || ahead != 0 && !self.lossy {
            return Arrival::Invalid(packet);
        }
        if ahead < 0 {
            self.owed.control = true;
            return Arrival::Duplicate(packet);
        }
        if distance(consumed, self.counts.next) > 0 {
            return Arrival::Invalid(packet);
        }
        self.on_heard(now);
        self.advance(consumed, consumed, copies, release);
        if ahead == 0 && self.early.is_none() {
            self.received = seq.wrapping_add(1);
            self.owed.control |= urgent && self.lossy;
            return Arrival::Next(packet);
        }
        self.reorder(ahead as usize, packet)
    }

    /// Records a packet that only an open peer sends.
    #[inline]
    fn on_heard(&mut self, now: Time) {
        self.timer.last_heard = now;
        self.state = self.state.max(State::Open);
    }

    #[cold]
    fn reorder(&mut self, ahead: usize, packet: P) -> Arrival<P> {
        self.owed.control = true;
        let early = self.early.get_or_insert_default();
        if early.len() <= ahead {
            early.resize_with(ahead + 1, || None);
        }
        if early[ahead].is_some() {
            return Arrival::Duplicate(packet);
        }
        early[ahead] = Some(packet);
        self.next_early().map_or(Arrival::Early, Arrival::Next)
    }

    /// Takes the next packet, if it came early.
    #[inline]
    pub(crate) fn next_early(&mut self) -> Option<P> {
        let early = self.early.as_mut()?;
        let packet = early.front_mut()?.take()?;
        early.pop_front();
        if early.is_empty() {
            self.early = None;
        }
        self.received = self.received.wrapping_add(1);
        Some(packet)
    }

    /// Counts one packet as consumed, so that the peer can have its credit back.
    #[inline]
    pub(crate) fn consume(&mut self) {
        self.counts.consumed = self.counts.consumed.wrapping_add(1);
    }

    /// Whether credits need a packet of their own: a quarter of the window is free, or the peer has
    /// none.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        let window = i32::from(self.window);
        let unreported = distance(self.counts.consumed, self.reported.consumed);
        unreported > 0
            && (unreported >= window / 4
                || distance(self.received, self.reported.consumed) >= window)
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
        now: Time,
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
        self.on_heard(now);
        self.owed.control |= kind != kind::ACK;
        self.advance(received, consumed, copies, release);
        if early != 0 && received == self.acked {
            self.find_lost(early, received.wrapping_add(span as u32 - 1), copies);
        }
        true
    }

    /// Applies the peer's counts, which are not beyond `next` but may be out of date.
    #[inline]
    fn advance<C: Default>(
        &mut self,
        received: u32,
        consumed: u32,
        copies: &mut RetransmitQueues<C>,
        mut release: impl FnMut(&mut C),
    ) {
        // Compare ages: a count from half the number space ago would look newer than `limit`.
        let (next, window) = (self.counts.next, u32::from(self.window));
        let age = |count: u32| next.wrapping_sub(count);
        if age(consumed) < age(self.limit.wrapping_sub(window)) {
            self.limit = consumed.wrapping_add(window);
        }
        while self.lossy && age(received) < age(self.acked) {
            self.acked = self.acked.wrapping_add(1);
            copies.pop(&mut self.unacked).map(&mut release);
        }
    }

    /// Marks as lost each missing packet that was sent before `newest`.
    fn find_lost<C: Default>(
        &mut self,
        mut early: u128,
        newest: u32,
        copies: &mut RetransmitQueues<C>,
    ) {
        copies.all(self.unacked, |_, slot| {
            if early & 1 == 0 && distance(newest, slot.overtaken_by) >= 0 {
                (slot.lost, self.owed.resend) = (true, true);
            }
            early >>= 1;
            early != 0
        });
    }

    /// Calls `send` with the slot and copy of each lost packet, until it returns `false` for no
    /// room.
    pub(crate) fn resend<C: Default>(
        &mut self,
        copies: &mut RetransmitQueues<C>,
        mut send: impl FnMut(u32, &mut C) -> bool,
    ) {
        if self.owed.resend {
            self.owed.resend = !copies.all(self.unacked, |index, slot| {
                if slot.lost && send(index, &mut slot.copy) {
                    (slot.lost, slot.overtaken_by) = (false, self.counts.next);
                }
                !slot.lost
            });
        }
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
