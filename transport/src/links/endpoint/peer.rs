//! The state of one endpoint.

use mlx5_direct::{Buffer, Destination};

use super::request::{Backlog, DoneWhen, Request};
use crate::links::lane::Lane;
use crate::links::memory::Usage;
use crate::links::protocol::{Connection, State, distance};
use crate::links::wire::address::Links;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::HEADER;

bitflags::bitflags! {
    #[derive(Clone, Copy)]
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
        /// These three say which of the ready lists the endpoint is on.
        const TICKING = 1 << 7;
        const OWES_CONTROL = 1 << 8;
        const SCHEDULED = 1 << 9;
    }
}

/// An endpoint's state. What only a busy endpoint needs is in its [`Backlog`].
pub(crate) struct Peer {
    /// The endpoint's handle while a send may go at once, and otherwise `NONE`. One compare with a
    /// caller's handle then checks everything.
    pub(crate) fast_path: Endpoint,
    pub(crate) connection: Connection<Buffer>,
    pub(crate) lane: Lane,
    /// The address handle of the peer's UD QP, which takes the control packets of every link.
    pub(crate) destination: Destination,
    pub(crate) backlog: Option<Box<Backlog>>,
    pub(crate) worker: u64,
    pub(crate) epoch: u64,
    pub(crate) packet_size: u32,
    /// How many counted WQEs have been posted, and how many of them have completed.
    pub(crate) posted: u32,
    pub(crate) completed: u32,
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
    #[inline]
    pub(crate) fn consume(&mut self) {
        self.connection.consume();
        if let Lane::Loopback = self.lane {
            self.connection.acknowledge_self();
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

    /// Whether a request that has been sent is done.
    pub(crate) fn is_done(&self, request: &Request) -> bool {
        match request.done_when {
            DoneWhen::Now => true,
            DoneWhen::Arrived(next_seq) => self.connection.has_arrived(next_seq),
            DoneWhen::Completed(count) => distance(self.completed, count) >= 0,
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

    /// Until the endpoint is open, its link may turn out to be one that copies with the CPU.
    pub(crate) fn usage(&self, fills: bool) -> Usage {
        Usage { fills, by_cpu: !(self.lane.has_rdma() && self.has(Flags::CONNECTED)) }
    }
}
