//! What a poll has taken from the CQ, until it is handled.

use std::collections::VecDeque;

use mlx5_direct::{Buffer, Completion};

use super::Arrival;

/// Packets and other completions, in one order. A handler may poll again before all are handled.
#[derive(Default)]
pub(crate) struct Polled {
    /// `None` stands for the next of `others`. Those before `next` have been taken.
    packets: Vec<(Arrival, Option<Buffer>)>,
    next: usize,
    others: VecDeque<Completion>,
    /// The others that are not receives.
    sends: usize,
}

impl Polled {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.packets.len() - self.next
    }

    /// Is 0 only if nothing waits.
    #[inline(always)]
    pub(crate) fn extent(&self) -> usize {
        self.packets.len()
    }

    /// Whether the completion of a send waits, which no later one may overtake.
    #[inline(always)]
    pub(crate) fn has_sends(&self) -> bool {
        self.sends != 0
    }

    #[inline(always)]
    pub(crate) fn push_packet(&mut self, arrival: Arrival, packet: Option<Buffer>) {
        self.packets.push((arrival, packet));
    }

    #[inline(never)]
    pub(crate) fn push_other(&mut self, completion: Completion) {
        self.sends += usize::from(!completion.operation().is_receive());
        self.others.push_back(completion);
        self.packets.push((Arrival::Srq, None));
    }

    /// Takes the next entry. If it has no packet, [`pop_other`](Self::pop_other) must follow.
    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<(Arrival, Option<Buffer>)> {
        let (arrival, packet) = self.packets.get_mut(self.next)?;
        self.next += 1;
        Some((*arrival, packet.take()))
    }

    /// The next entry, unless that is a packet.
    pub(crate) fn peek_other(&self) -> Option<&Completion> {
        self.others.front().filter(|_| matches!(self.packets.get(self.next), Some((_, None))))
    }

    pub(crate) fn pop_other(&mut self) -> Option<Completion> {
        let completion = self.others.pop_front()?;
        self.sends -= usize::from(!completion.operation().is_receive());
        Some(completion)
    }

    /// Frees the room of the entries that have been taken.
    #[inline(always)]
    pub(crate) fn compact(&mut self) {
        let taken = std::mem::take(&mut self.next);
        if taken == self.packets.len() {
            // The entries are empty, so testing each for a buffer to drop would be in vain.
            while let Some(entry) = self.packets.pop() {
                std::mem::forget(entry);
            }
        } else {
            self.remove(taken);
        }
    }

    #[cold]
    #[inline(never)]
    fn remove(&mut self, taken: usize) {
        self.packets.drain(..taken);
    }
}
