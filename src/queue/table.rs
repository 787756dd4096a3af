//! Finding a QP's queues from the number in a CQE.

#![allow(unsafe_code)]

use std::sync::Arc;

use mlx5_hwdefs::{CqeFormat, CqeOpcode, CqeTail, OpOwn, QUEUE_NUMBER_MASK};

use super::retire::{PolledQueue, ShadowRing};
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

/// The queues of one QP that complete in a CQ. An empty queue stands in for one that completes
/// elsewhere.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct QpEntry {
    /// The [`tail`] of a send CQE of this QP, with a counter of 0. The poller clears a CQE's owner
    /// bit before comparing, and the bit is set here. So a mask that includes the owner bit makes
    /// every comparison fail.
    pub(super) expected: u64,
    /// The mask under which a plain send CQE equals `expected`. Every entry has the same value, but
    /// as a field it is a memory operand of the test, and takes no register in the poll loop.
    send_bits: u64,
    /// The mask under which a plain receive CQE differs from `expected` only by its opcode.
    recv_bits: u64,
    pub(super) sq: PolledQueue,
    pub(super) rq: PolledQueue,
    /// The QP number that the completion of a receive reports.
    pub(super) qpn: u32,
    pub(super) grh_bytes: u32,
    pub(super) carrier: Carrier,
    /// Whether the QP's receives come from an SRQ on a CQ with credits, and so return no credit.
    pub(super) lacks_credits: bool,
}

const _: () = assert!(size_of::<QpEntry>() == 64);

/// SEND and SEND with immediate differ in this bit alone, and take the same path.
const IMMEDIATE: u64 = tail::opcode(CqeOpcode::RESP_SEND) ^ tail::opcode(CqeOpcode::RESP_SEND_IMM);
const PLAIN: u64 = tail::QPN | tail::OPCODE | tail::FORMAT;

/// The kinds of CQE that the poll loop handles itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CqeKind {
    Sent,
    Received,
    /// A WRITE with immediate, or a receive that returns no credit.
    OtherReceive,
}

impl CqeKind {
    /// The kind that takes any success of a direction.
    pub(super) fn any(direction: Direction) -> Self {
        if direction == Direction::Send { Self::Sent } else { Self::OtherReceive }
    }

    /// The last byte of a CQE of this kind, in a form that shows the compiler which opcodes it can
    /// have.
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

impl QpEntry {
    /// Whether a CQE that differs from the expected one by `diff` is the success of one of this
    /// QP's send requests, with no data inside.
    #[inline(always)]
    pub(super) fn is_sent(&self, diff: u64) -> bool {
        diff & self.send_bits == 0
    }

    /// As [`QpEntry::is_sent`], for [`CqeKind::Received`].
    #[inline(always)]
    pub(super) fn is_received(&self, diff: u64) -> bool {
        diff & self.recv_bits == tail::opcode(CqeOpcode::RESP_SEND)
    }

    /// Whether a CQE that is neither a plain send nor a plain receive is a
    /// [`CqeKind::OtherReceive`].
    #[inline(always)]
    pub(super) fn is_other_receive(&self, diff: u64) -> bool {
        diff & self.recv_bits & !(tail::opcode(CqeOpcode::RESP_SEND_IMM) | tail::OWNER) == 0
    }

    /// The slots of the send queue and of the receive queue.
    pub(super) fn queues(&self) -> [ShadowRing<'_>; 2] {
        [self.sq.outstanding(), self.rq.outstanding()]
    }

    pub(super) fn queue_for(&self, kind: CqeKind) -> ShadowRing<'_> {
        self.queues()[usize::from(kind != CqeKind::Sent)]
    }

    /// As [`QpEntry::queues`], through each queue's `fast_path`.
    #[inline(always)]
    pub(super) fn fast_path(&self) -> [ShadowRing<'_>; 2] {
        [CqeKind::Sent, CqeKind::Received].map(|kind| self.fast_path_for(kind))
    }

    #[inline(always)]
    pub(super) fn fast_path_for(&self, kind: CqeKind) -> ShadowRing<'_> {
        // SAFETY: a queue's `fast_path` is set before the queue is put in the table.
        unsafe { if kind == CqeKind::Sent { &self.sq } else { &self.rq }.fast_path() }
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
pub(super) struct QpTable {
    entries: Box<[QpEntry]>,
    /// The offset of the last entry, in bytes.
    mask: usize,
    vacant: QpEntry,
}

impl QpTable {
    /// No QP has this number, which is wider than 24 bits.
    const VACANT: u32 = u32::MAX;

    /// Enough that the CQ of a few QPs never needs a larger table.
    pub(super) const INITIAL_CAPACITY: usize = 8;

    /// Makes a table that stays at least half empty with this many QPs. `empty` is the CQ's empty
    /// queue.
    pub(super) fn with_capacity(qps: usize, empty: &Arc<WorkQueue>) -> Self {
        // SAFETY: the table goes to that CQ's poller, and nothing is ever retired from the queue.
        let none = unsafe { PolledQueue::new(empty.clone()) };
        let mut vacant = QpEntry {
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
            mask: (len - 1) * size_of::<QpEntry>(),
            vacant,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.entries.len() / 2
    }

    /// The first place to look for the QP that a [`tail`] names. Another QP may be there.
    #[inline(always)]
    pub(super) fn bucket(&self, tail: u64) -> &QpEntry {
        let offset =
            (tail >> (tail::QPN_SHIFT - size_of::<QpEntry>().ilog2())) as usize & self.mask;
        // SAFETY: the mask leaves a multiple of an entry's size that is inside the array.
        unsafe { self.at(offset) }
    }

    #[inline(always)]
    pub(super) fn bucket_of(&self, number: u32) -> &QpEntry {
        self.bucket(u64::from(number) << tail::QPN_SHIFT)
    }

    /// # Safety
    /// An entry must start at `offset`.
    #[inline(always)]
    pub(super) unsafe fn at(&self, offset: usize) -> &QpEntry {
        // SAFETY: passed on to the caller.
        unsafe { &*self.entries.as_ptr().byte_add(offset) }
    }

    #[inline(always)]
    pub(super) fn offset_of(&self, entry: &QpEntry) -> usize {
        std::ptr::from_ref(entry).addr() - self.entries.as_ptr().addr()
    }

    /// The index of the entry for `number`, or of the vacant entry where the search ends.
    #[inline]
    fn search(&self, number: u32) -> usize {
        let (mut place, last) = (number as usize, self.entries.len() - 1);
        while ![number, Self::VACANT].contains(&self.entries[place & last].number()) {
            place += 1;
        }
        place & last
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<&QpEntry> {
        Some(&self.entries[self.search(number)]).filter(|entry| entry.number() == number)
    }

    /// The entry whose queue of this direction has this number.
    pub(super) fn find(&self, number: u32, direction: Direction) -> Option<&QpEntry> {
        let has_queue = |entry: &&QpEntry| direction == Direction::Send || !self.is_none(&entry.rq);
        self.get(number).filter(has_queue)
    }

    /// The entry of the CQ's one Ethernet RQ.
    pub(super) fn frames(&self) -> Option<&QpEntry> {
        self.get(0).filter(|entry| entry.carrier == Carrier::Frame)
    }

    fn is_none(&self, polled: &PolledQueue) -> bool {
        std::ptr::eq(polled.queue(), self.vacant.sq.queue())
    }

    /// The number in a queue's CQEs. The flow tag of a frame is 0 unless a rule sets one.
    fn number_of(queue: &WorkQueue) -> u32 {
        if matches!(queue.role, Role::EthernetRq) { 0 } else { queue.qpn }
    }

    /// Adds a queue to its QP's entry. The table must have a vacant entry.
    ///
    /// # Safety
    /// This must be the table of the queue's CQ, and the queue's `fast_path` must have been set.
    pub(super) unsafe fn attach(&mut self, queue: Arc<WorkQueue>, has_credits: bool) {
        let number = Self::number_of(&queue);
        let entry = &mut self.entries[self.search(number)];
        entry.set_number(number);
        // SAFETY: passed on to the caller.
        let polled = |queue: &Arc<WorkQueue>| unsafe { PolledQueue::new(queue.clone()) };
        match &queue.role {
            Role::Sq => return entry.sq = polled(&queue),
            Role::SrqMember(srq) => {
                // An SRQ's counter is an index, so no higher bit of it may be set.
                let beyond = !(srq.free_list.len() - 1) as u16;
                entry.recv_bits |= u64::from(beyond) << tail::COUNTER_SHIFT;
                entry.lacks_credits = has_credits;
                if has_credits {
                    // With the owner bit in the mask no receive is plain, so the poller counts the
                    // credit of each.
                    entry.recv_bits |= tail::OWNER;
                }
            }
            _ => {}
        }
        (entry.rq, entry.qpn) = (polled(&queue), queue.qpn);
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
            Direction::Send => QpEntry { sq: self.vacant.sq.clone(), ..old },
            Direction::Recv => {
                QpEntry { expected: old.expected, sq: old.sq, ..self.vacant.clone() }
            }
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

    fn insert(&mut self, entry: QpEntry) {
        let place = self.search(entry.number());
        self.entries[place] = entry;
    }

    /// Moves the entries into `larger`, which is empty.
    pub(super) fn grow(&mut self, larger: Self) {
        let old = std::mem::replace(&mut self.entries, larger.entries);
        self.mask = larger.mask;
        let taken = old.into_iter().filter(|entry| entry.number() != Self::VACANT);
        taken.for_each(|entry| self.insert(entry));
    }
}
