//! The state of one endpoint.

use mlx5_direct::Destination;

use super::request::{Backlog, DoneWhen, Request};
use crate::links::budget::Held;
use crate::links::lane::Lane;
use crate::links::lane::dc::Initiators;
use crate::links::memory::Usage;
use crate::links::protocol::{Connection, State, distance};
use crate::links::wire::address::Links;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::HEADER;

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Flags: u16 {
        /// The application has the handle, and so must get `Event::Closed`.
        const KNOWN = 1;
        /// `Event::Connected` has been queued.
        const CONNECTED = 1 << 1;
        /// The endpoint takes no more requests.
        const CLOSING = 1 << 2;
        const PEER_CLOSED = 1 << 3;
        const PAUSED = 1 << 4;
        /// `Event::Writable` has been asked for, and not yet delivered.
        const WANTS_WRITABLE = 1 << 5;
        /// Both devices have atomics, so they need no emulation.
        const ATOMICS = 1 << 6;
        /// These four say which of the ready lists the endpoint is on.
        const TICKING = 1 << 7;
        const OWES_CONTROL = 1 << 8;
        const SCHEDULED = 1 << 9;
        const HAS_HAD_TAIL = 1 << 10;
        /// The peer speaks revision 2 or a later one.
        const REVISED = 1 << 11;
    }
}

/// An endpoint's state. What only a busy endpoint needs is in its [`Backlog`].
pub(crate) struct Peer {
    /// The endpoint's handle while a send may go at once, and otherwise `NONE`. One compare with a
    /// caller's handle then checks everything.
    pub(crate) fast_path: Endpoint,
    /// The endpoint's bits and its lane's `Arrival` while a message may go straight to the handler,
    /// and otherwise what no packet has. One compare with a packet's header then checks everything.
    pub(crate) receives_at_once: u64,
    pub(crate) connection: Connection<Held>,
    pub(crate) lane: Lane,
    /// The address handle of the peer's UD QP, which takes the control packets of every link.
    pub(crate) destination: Destination,
    pub(crate) backlog: Option<Box<Backlog>>,
    pub(crate) worker: u64,
    pub(crate) epoch: u64,
    pub(crate) packet_size: u32,
    /// The longest packet that goes in the WQE.
    pub(crate) max_inline: u16,
    /// The endpoint's part of the worker's reserved packets.
    pub(crate) reserved: u16,
    /// How many counted WQEs have been posted, and how many of them have completed.
    pub(crate) posted: u32,
    pub(crate) completed: u32,
    /// The unsignalled messages since the last counted WQE that keep a buffer or a DC initiator. If
    /// no counted WQE follows them, the worker posts one when those run short, or after a second.
    pub(crate) tail: u8,
    pub(crate) offer: Links,
    pub(crate) flags: Flags,
}

impl Peer {
    #[inline(always)]
    pub(crate) fn endpoint(&self) -> Endpoint {
        self.connection.local()
    }

    #[inline(always)]
    pub(crate) fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    /// Sets a flag, and returns whether it was clear.
    #[inline(always)]
    pub(crate) fn set_if_clear(&mut self, flag: Flags) -> bool {
        let was_clear = !self.has(flag);
        self.flags |= flag;
        was_clear
    }

    /// The longest payload of a message.
    #[inline]
    pub(crate) fn max_packed(&self) -> usize {
        self.packet_size as usize - HEADER
    }

    /// Counts one of the peer's packets as consumed.
    #[inline(always)]
    pub(crate) fn consume(&mut self) {
        self.connection.consume();
        if let Lane::Loopback = self.lane {
            self.connection.acknowledge_self();
        }
    }

    /// Counts the completion of a counted request, and releases a DC initiator that is now idle.
    #[inline(always)]
    pub(crate) fn count_completion(&mut self, initiators: &mut Initiators) {
        self.completed = self.completed.wrapping_add(1);
        if let Lane::Dc(lane) = &mut self.lane
            && self.completed == self.posted
            && self.tail == 0
        {
            initiators.release(lane);
        }
    }

    pub(crate) fn has_pending(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.has_pending())
    }

    pub(crate) fn update_fast_path(&mut self) {
        let is_open = self.connection.state() == State::Open && !self.has(Flags::CLOSING);
        self.fast_path =
            if is_open && !self.has_pending() { self.endpoint() } else { Endpoint::NONE };
    }

    /// Sets or clears a flag on which it depends whether messages go straight to the handler.
    pub(crate) fn set_delivery(&mut self, flag: Flags, value: bool) {
        self.flags.set(flag, value);
        let at_once = self.has(Flags::CONNECTED) && !self.has(Flags::PAUSED);
        let key = self.endpoint().bits() | self.lane.arrival() as u64;
        self.receives_at_once = if at_once { key } else { u64::MAX };
    }

    /// Whether a request that has been sent is done.
    pub(crate) fn is_done(&self, request: &Request) -> bool {
        match request.done_when {
            DoneWhen::Now => true,
            DoneWhen::Arrived(next_seq) => self.connection.has_arrived(next_seq),
            DoneWhen::Completed(count) => distance(self.completed, count) >= 0,
            DoneWhen::Confirmed { count, next_seq } => {
                distance(self.completed, count) >= 0 && self.connection.has_arrived(next_seq)
            }
            DoneWhen::Replied => !request.work.awaits_reply(),
        }
    }

    /// The condition for the arrival of the last request sent, which must be counted or urgent.
    pub(crate) fn arrival(&self) -> DoneWhen {
        match self.lane.has_rdma() {
            true => DoneWhen::Completed(self.posted),
            false => DoneWhen::Arrived(self.connection.next_seq()),
        }
    }

    /// Whether the peer's device stops serving READs once the peer's endpoint has ended, or its
    /// status can show that end.
    pub(crate) fn has_safe_reads(&self) -> bool {
        match &self.lane {
            Lane::Rc(_) => self.has(Flags::CONNECTED),
            Lane::Dc(lane) => self.has(Flags::CONNECTED) && lane.status.is_some(),
            Lane::Ud | Lane::Loopback => false,
        }
    }

    /// Until the endpoint is open, its link may turn out to be one that copies with the CPU.
    pub(crate) fn usage(&self, fills: bool) -> Usage {
        Usage { fills, by_cpu: !(self.lane.has_rdma() && self.has(Flags::CONNECTED)) }
    }
}
