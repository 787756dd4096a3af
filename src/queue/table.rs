//! Finding a QP's queues from the number in a CQE.

#![allow(unsafe_code)]

use std::sync::Arc;

use mlx5_hwdefs::{CqeFormat, CqeOpcode, CqeTail, OpOwn, QUEUE_NUMBER_MASK};

use super::retire::{Outstanding, Retirer};
use super::{Carrier, Direction, Role, WorkQueue};

/// The last 8 bytes of a CQE as one big-endian number. From the low bits they are `op_own`, the
/// signature, the WQE counter, the QP number and the WQE's opcode.
pub(super) mod tail {
    use super::*;

    pub(crate) const COUNTER_SHIFT: u32 = 16;
    pub(crate) const QPN_SHIFT: u32 = 32;
    pub(crate) const QPN: u64 = (QUEUE_NUMBER_MASK as u64) << QPN_SHIFT;
    pub(crate) const OWNER: u64 =
        OpOwn::new(CqeOpcode::REQ, CqeFormat::Plain, false, true).0 as u64;
    pub(crate) const FORMAT: u64 = format(CqeFormat::Compressed);
    pub(crate) const OPCODE: u64 = opcode(CqeOpcode::INVALID);

    pub(crate) const fn format(format: CqeFormat) -> u64 {
        OpOwn::new(CqeOpcode::REQ, format, false, false).0 as u64
    }

    pub(crate) const fn opcode(opcode: CqeOpcode) -> u64 {
        OpOwn::new(opcode, CqeFormat::Plain, false, false).0 as u64
    }

    #[inline(always)]
    pub(crate) fn bits(tail: CqeTail) -> u64 {
        u64::from_be_bytes(tail.to_bytes())
    }
}

/// The queues of one QP that complete in a CQ. A queue that does not has an empty stand-in.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Entry {
    /// The [`tail`] of a send CQE of this QP, with a counter of 0. A tail is compared with its owner bit
    /// cleared, and here that is set, so no CQE matches in a set of bits that has it.
    pub(super) expected: u64,
    /// The bits of a tail in which a plain send CQE is as expected.
    send_bits: u64,
    /// The bits in which a plain receive CQE differs by only its opcode.
    recv_bits: u64,
    pub(super) sq: Retirer,
    pub(super) rq: Retirer,
    /// What the completion of a receive gives as the QP's number.
    pub(super) qpn: u32,
    pub(super) grh_bytes: u32,
    pub(super) carrier: Carrier,
    /// Whether its receives come from an SRQ on a CQ with credits, and so return none.
    pub(super) lacks_credits: bool,
}

const _: () = assert!(size_of::<Entry>() == 64);

/// SEND and SEND with immediate differ in this bit alone, and take the same path.
const IMMEDIATE: u64 = tail::opcode(CqeOpcode::RESP_SEND) ^ tail::opcode(CqeOpcode::RESP_SEND_IMM);
const PLAIN: u64 = tail::QPN | tail::OPCODE | tail::FORMAT;

/// The CQEs that the poll loop retires for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Sent,
    Received,
    /// A WRITE with immediate, or a receive that returns no credit.
    OtherReceive,
}

impl Kind {
    /// The kind that takes any success of a direction.
    pub(super) fn any(direction: Direction) -> Self {
        if direction == Direction::Send { Self::Sent } else { Self::OtherReceive }
    }

    /// The last byte of a CQE of this kind, in a form that shows the compiler which opcodes it can have.
    #[inline(always)]
    pub(super) fn op_own(self, op_own: OpOwn) -> OpOwn {
        match self {
            Self::Received => {
                OpOwn(op_own.0 & IMMEDIATE as u8 | tail::opcode(CqeOpcode::RESP_SEND) as u8)
            }
            _ => op_own,
        }
    }
}

impl Entry {
    /// Whether a CQE that differs from the expected one by `diff` is a send request's success, and of this
    /// QP, with its data where it belongs.
    #[inline(always)]
    pub(super) fn is_sent(&self, diff: u64) -> bool {
        diff & self.send_bits == 0
    }

    /// As [`Entry::is_sent`], for [`Kind::Received`].
    #[inline(always)]
    pub(super) fn is_received(&self, diff: u64) -> bool {
        diff & self.recv_bits == tail::opcode(CqeOpcode::RESP_SEND)
    }

    /// Whether a CQE that is neither of those is a [`Kind::OtherReceive`].
    #[inline(always)]
    pub(super) fn is_other_receive(&self, diff: u64) -> bool {
        diff & self.recv_bits & !(tail::opcode(CqeOpcode::RESP_SEND_IMM) | tail::OWNER) == 0
    }

    /// The send requests and the receives.
    pub(super) fn queues(&self) -> [Outstanding<'_>; 2] {
        [self.sq.outstanding(), self.rq.outstanding()]
    }

    pub(super) fn queue_for(&self, kind: Kind) -> Outstanding<'_> {
        self.queues()[usize::from(kind != Kind::Sent)]
    }

    /// As [`Entry::queues`], through their gates.
    #[inline(always)]
    pub(super) fn gated(&self) -> [Outstanding<'_>; 2] {
        [Kind::Sent, Kind::Received].map(|kind| self.gated_for(kind))
    }

    #[inline(always)]
    pub(super) fn gated_for(&self, kind: Kind) -> Outstanding<'_> {
        // SAFETY: a queue's gate is set before the queue is put in the table.
        unsafe { if kind == Kind::Sent { &self.sq } else { &self.rq }.gated() }
    }

    /// Whether a receive CQE can have this counter.
    #[inline(always)]
    pub(super) fn holds(&self, counter: u16) -> bool {
        (u64::from(counter) << tail::COUNTER_SHIFT) & self.recv_bits == 0
    }

    #[inline(always)]
    pub(super) fn number(&self) -> u32 {
        (self.expected >> tail::QPN_SHIFT) as u32
    }

    fn set_number(&mut self, number: u32) {
        self.expected = u64::from(number) << tail::QPN_SHIFT | tail::OWNER;
    }
}

/// An open-addressed table. QP numbers are mostly consecutive, so their low bits hash well.
pub(super) struct Table {
    entries: Box<[Entry]>,
    /// The offset of the last entry, in bytes.
    mask: usize,
    vacant: Entry,
}

impl Table {
    /// No QP has this number, which is wider than 24 bits.
    const VACANT: u32 = u32::MAX;

    /// So that the CQ of a few QPs never takes another table.
    pub(super) const FIRST_ROOM: usize = 8;

    /// Makes a table that stays at least half empty with this many QPs. `closed` is the CQ's queue that
    /// has no request.
    pub(super) fn with_room_for(qps: usize, closed: &Arc<WorkQueue>) -> Self {
        // SAFETY: the table goes to that CQ's poller, and nothing is ever retired from the queue.
        let none = unsafe { Retirer::new(closed.clone()) };
        let mut vacant = Entry {
            expected: 0,
            send_bits: PLAIN,
            recv_bits: PLAIN & !IMMEDIATE,
            sq: none.clone(),
            rq: none,
            qpn: 0,
            grh_bytes: 0,
            carrier: Carrier::Connection,
            lacks_credits: false,
        };
        vacant.set_number(Self::VACANT);
        let len = (2 * qps.max(1)).next_power_of_two();
        Self {
            entries: vec![vacant.clone(); len].into(),
            mask: (len - 1) * size_of::<Entry>(),
            vacant,
        }
    }

    pub(super) fn room(&self) -> usize {
        self.entries.len() / 2
    }

    /// The first place to look for the QP that a [`tail`] names. Another QP may be there.
    #[inline(always)]
    pub(super) fn first_choice(&self, tail: u64) -> &Entry {
        let offset = (tail >> (tail::QPN_SHIFT - size_of::<Entry>().ilog2())) as usize & self.mask;
        // SAFETY: the mask leaves a multiple of an entry's size that is inside the array.
        unsafe { self.at(offset) }
    }

    #[inline(always)]
    pub(super) fn first_choice_of(&self, number: u32) -> &Entry {
        self.first_choice(u64::from(number) << tail::QPN_SHIFT)
    }

    /// # Safety
    /// An entry must start at `offset`.
    #[inline(always)]
    pub(super) unsafe fn at(&self, offset: usize) -> &Entry {
        // SAFETY: passed on to the caller.
        unsafe { &*self.entries.as_ptr().byte_add(offset) }
    }

    #[inline(always)]
    pub(super) fn offset_of(&self, entry: &Entry) -> usize {
        std::ptr::from_ref(entry).addr() - self.entries.as_ptr().addr()
    }

    /// The place of `number`, or the vacant one where the search ends.
    #[inline]
    fn search(&self, number: u32) -> usize {
        let (mut place, last) = (number as usize, self.entries.len() - 1);
        while ![number, Self::VACANT].contains(&self.entries[place & last].number()) {
            place += 1;
        }
        place & last
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<&Entry> {
        Some(&self.entries[self.search(number)]).filter(|entry| entry.number() == number)
    }

    /// The entry that takes a CQE with this number. The flow tag of a frame may be any number.
    pub(super) fn find(&self, number: u32, direction: Direction) -> Option<&Entry> {
        let attached = self
            .get(number)
            .filter(|entry| direction == Direction::Send || !self.is_none(&entry.rq));
        let frames = || {
            self.get(0)
                .filter(|entry| direction == Direction::Recv && entry.carrier == Carrier::Frame)
        };
        attached.or_else(frames)
    }

    fn is_none(&self, retirer: &Retirer) -> bool {
        std::ptr::eq(retirer.queue(), self.vacant.sq.queue())
    }

    /// The number in a queue's CQEs. The flow tag of a frame is 0 unless a rule sets one.
    fn number_of(queue: &WorkQueue) -> u32 {
        if matches!(queue.role, Role::EthernetRq) { 0 } else { queue.qpn }
    }

    /// There must be room.
    ///
    /// # Safety
    /// This must be the table of the queue's CQ, and the queue's gate must have been set.
    pub(super) unsafe fn attach(&mut self, queue: Arc<WorkQueue>, has_credits: bool) {
        let number = Self::number_of(&queue);
        let entry = &mut self.entries[self.search(number)];
        entry.set_number(number);
        // SAFETY: passed on to the caller.
        let retirer = |queue: &Arc<WorkQueue>| unsafe { Retirer::new(queue.clone()) };
        match &queue.role {
            Role::Sq => return entry.sq = retirer(&queue),
            Role::SrqMember(srq) => {
                // An SRQ's counter is an index, so no higher bit of it may be set.
                let beyond = !(srq.free_list.len() - 1) as u16;
                entry.recv_bits |= u64::from(beyond) << tail::COUNTER_SHIFT;
                entry.lacks_credits = has_credits;
                if has_credits {
                    // No CQE is plain then, so the poller counts each.
                    entry.recv_bits |= tail::OWNER;
                }
            }
            _ => {}
        }
        (entry.rq, entry.qpn) = (retirer(&queue), queue.qpn);
        entry.grh_bytes = queue.grh_bytes;
        entry.carrier = match queue.role {
            Role::EthernetRq => Carrier::Frame,
            _ if queue.grh_bytes != 0 => Carrier::Datagram,
            _ => Carrier::Connection,
        };
    }

    pub(super) fn detach(&mut self, queue: &WorkQueue) {
        let mut place = self.search(Self::number_of(queue));
        let old = std::mem::replace(&mut self.entries[place], self.vacant.clone());
        let rest = match queue.direction() {
            Direction::Send => Entry { sq: self.vacant.sq.clone(), ..old },
            Direction::Recv => Entry { expected: old.expected, sq: old.sq, ..self.vacant.clone() },
        };
        if !self.is_none(&rest.sq) || !self.is_none(&rest.rq) {
            return self.entries[place] = rest;
        }
        // The gap would hide the entries after it from a search.
        loop {
            place = (place + 1) % self.entries.len();
            if self.entries[place].number() == Self::VACANT {
                return;
            }
            let displaced = std::mem::replace(&mut self.entries[place], self.vacant.clone());
            self.insert(displaced);
        }
    }

    fn insert(&mut self, entry: Entry) {
        let place = self.search(entry.number());
        self.entries[place] = entry;
    }

    /// Moves into `larger`, which is vacant.
    pub(super) fn grow(&mut self, larger: Self) {
        let old = std::mem::replace(&mut self.entries, larger.entries);
        self.mask = larger.mask;
        let taken = old.into_iter().filter(|entry| entry.number() != Self::VACANT);
        taken.for_each(|entry| self.insert(entry));
    }
}
