//! Checking a request, and writing it into the ring.
//!
//! Everything here is inlined into the caller, where most of a request is constant, so the matches
//! and the unused parts fold away. A WQE is written beyond the producer counter and counts only
//! once the cursor moves past it, so a refusal leaves the queue as it was.

#![allow(unsafe_code)]

use mlx5_hwdefs::{
    AtomicSeg, CtrlFlags, CtrlSeg, DS_BYTES, InlineSeg, Opcode, WQEBB_BYTES, wqebbs,
};

use super::chain::Room;
use super::queue::{Cursor, Lane, SendRing};
use crate::dma::{SHORT_INLINE, Segment, Width};
use crate::domain::DomainId;
use crate::ledger::{Marks, Tag};
use crate::{Buffer, Destination, Operation, PostError, QpState, Refused, RemoteRegion, Sge};

const INLINE_HEADER: usize = size_of::<InlineSeg>();

/// A send queue, or a chain's copy of one.
pub(crate) struct Poster<'q> {
    pub(super) cursor: &'q mut Cursor,
    pub(super) queue: &'q SendRing,
    pub(super) lane: Lane<'q>,
    /// Present in a chain, which has checked the QP's state and taken its room already.
    pub(super) room: Option<Room>,
}

/// The segments between the control segment and the data.
#[derive(Clone, Copy)]
pub(crate) enum Prefix<'q> {
    None,
    Remote(RemoteRegion),
    Atomic(RemoteRegion, AtomicSeg),
    Datagram(&'q Destination),
}

/// A request, but for its data.
pub(super) struct Wqe<'q> {
    poster: Poster<'q>,
    /// The cursor before this request. A copy need not be loaded again after each store.
    start: Cursor,
    prefix: Prefix<'q>,
    pub(super) operation: Operation,
    pub(super) flags: CtrlFlags,
    pub(super) immediate: Option<u32>,
    pub(super) id: u64,
    /// Whether the caller wants to hear of its success.
    pub(super) reported: bool,
    pub(super) header: &'q [u8],
}

/// The size of a gather or scatter list.
#[derive(Clone, Copy, Default)]
struct Extent {
    sges: usize,
    bytes: u64,
}

impl Extent {
    #[inline(always)]
    fn of(list: impl Iterator<Item = Sge>) -> Self {
        list.fold(Self::default(), |sum, sge| Self {
            sges: sum.sges + 1,
            bytes: sum.bytes.wrapping_add(sge.len.into()),
        })
    }
}

impl<'q> Wqe<'q> {
    #[inline(always)]
    pub(super) fn new(poster: Poster<'q>, operation: Operation, prefix: Prefix<'q>) -> Self {
        Self {
            start: *poster.cursor,
            poster,
            prefix,
            operation,
            flags: CtrlFlags::empty(),
            immediate: None,
            id: 0,
            reported: false,
            header: &[],
        }
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &'q SendRing {
        self.poster.queue
    }

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        match (self.operation, self.immediate) {
            (Operation::Send, None) => Opcode::SEND,
            (Operation::Send, Some(_)) => Opcode::SEND_IMM,
            (Operation::Write, None) => Opcode::RDMA_WRITE,
            (Operation::Write, Some(_)) => Opcode::RDMA_WRITE_IMM,
            (Operation::Read, _) => Opcode::RDMA_READ,
            (Operation::CompareSwap, _) => Opcode::ATOMIC_CS,
            (Operation::FetchAdd, _) => Opcode::ATOMIC_FA,
            _ => Opcode::NOP,
        }
    }

    /// The ds before the data.
    #[inline(always)]
    fn prefix_ds(&self) -> usize {
        match self.prefix {
            Prefix::None => 1,
            Prefix::Remote(_) => 2,
            Prefix::Atomic(..) => 3,
            Prefix::Datagram(_) => 4,
        }
    }

    /// Where in the ring the WQE starts.
    #[inline(always)]
    fn offset(&self) -> usize {
        usize::from(self.start.counter) * WQEBB_BYTES
    }

    #[inline(always)]
    pub(super) fn check_domain(&self, domain: DomainId) -> Result<(), PostError> {
        if domain == self.queue().domain { Ok(()) } else { Err(PostError::WrongDomain) }
    }

    /// Checks the size of a message of `inline` bytes and then `list`, and gives its length.
    #[inline(always)]
    fn check_size(&self, inline: usize, list: Extent) -> Result<u32, PostError> {
        let limits = &self.queue().limits;
        let max_sges =
            if self.operation == Operation::Read { limits.read_sges } else { limits.sges };
        if inline > self.poster.lane.max_inline {
            return Err(PostError::InlineTooLong { len: inline, max: limits.inline });
        }
        // Every queue takes one, and saying so lets a list of one skip the test.
        if list.sges > 1 && list.sges > max_sges {
            return Err(PostError::TooManySges { count: list.sges, max: max_sges });
        }
        // Only an adopted QP can lack the room for both at their limits.
        if inline != 0 && list.sges != 0 {
            if list.sges > limits.sges_after_header {
                return Err(PostError::TooManySges {
                    count: list.sges,
                    max: limits.sges_after_header,
                });
            }
            let max = (limits.ds.saturating_sub(self.prefix_ds() + list.sges) * DS_BYTES)
                .saturating_sub(INLINE_HEADER);
            if inline > max {
                return Err(PostError::InlineTooLong { len: inline, max });
            }
        }
        let len = inline as u64 + list.bytes;
        match self.prefix {
            Prefix::Datagram(destination) if len > destination.mtu.min(limits.message).into() => {
                Err(PostError::AboveMtu { len, mtu: destination.mtu.min(limits.message) })
            }
            _ if list.sges != 0 && len > limits.message.into() => {
                Err(PostError::MessageTooLong { len, max: limits.message })
            }
            _ => Ok(len as u32),
        }
    }

    #[inline(always)]
    fn check_target(&self, len: u32) -> Result<(), PostError> {
        match self.prefix {
            Prefix::None => Ok(()),
            Prefix::Atomic(remote, _) if remote.addr() % 8 != 0 => Err(PostError::Misaligned),
            Prefix::Remote(remote) | Prefix::Atomic(remote, _) => remote.check(len.into()),
            Prefix::Datagram(destination) => self.check_domain(destination.domain),
        }
    }

    /// Checks everything, takes a slot, and gives the message's length.
    #[inline(always)]
    fn admit(&mut self, inline: usize, list: Extent) -> Result<u32, PostError> {
        let len = self.check_size(inline, list)?;
        self.check_target(len)?;
        let (queue, position) = (self.queue(), self.start.position);
        match self.poster.room {
            Some(room) if position == room.limit => return Err(room.refusal(queue)),
            Some(_) => {}
            None => {
                if position == queue.limit.get() || !queue.health.is(QpState::Ready) {
                    queue.make_room(position)?;
                }
                // Loading these again is cheaper than keeping them across that call.
                (self.poster.lane, self.start) = (queue.lane(), *self.poster.cursor);
            }
        }
        Ok(len)
    }

    #[inline(always)]
    fn width(&self) -> Width {
        if self.poster.room.is_some() { Width::Words } else { Width::Vector }
    }

    #[inline(always)]
    fn store(&self, ds: usize, segment: Segment) {
        self.poster.lane.ring.store_in(self.offset(), ds, segment, self.width());
    }

    /// Writes an inline segment, unless there are no bytes, and gives the ds after it.
    #[inline(always)]
    fn write_inline(&self, bytes: &[u8]) -> usize {
        if bytes.len() > SHORT_INLINE {
            self.poster.lane.ring.write(self.inline_offset(), bytes);
            return self.close_inline(bytes.len());
        }
        if !bytes.is_empty() {
            self.poster.lane.ring.store_short_inline(
                self.offset(),
                self.prefix_ds(),
                bytes,
                self.width(),
            );
        }
        self.prefix_ds() + usize::from(!bytes.is_empty())
    }

    /// Where in the ring inline bytes start.
    #[inline(always)]
    fn inline_offset(&self) -> usize {
        self.offset() + self.prefix_ds() * DS_BYTES + INLINE_HEADER
    }

    /// Puts the header before `len` inline bytes, unless there are none, and gives the ds after them.
    #[inline(always)]
    fn close_inline(&self, len: usize) -> usize {
        if len == 0 {
            return self.prefix_ds();
        }
        self.poster
            .lane
            .ring
            .write(self.inline_offset() - INLINE_HEADER, &InlineSeg::new(len as u32).to_bytes());
        self.prefix_ds() + InlineSeg::ds(len)
    }

    /// Writes the header and then the list, and gives the ds after them.
    #[inline(always)]
    fn write_list(&self, list: impl Iterator<Item = Sge>) -> usize {
        let mut ds = self.write_inline(self.header);
        // To the device a length of 0 means 2 GiB.
        for sge in list.filter(|sge| sge.len != 0) {
            self.store(ds, sge.segment().to_bytes());
            ds += 1;
        }
        ds
    }

    /// Writes the segments before the data, records the request, and moves the cursor past it.
    #[inline(always)]
    fn commit(self, ds: usize, len: u32, mut marks: Marks) {
        let (opcode, queue, lane) = (self.opcode(), self.queue(), self.poster.lane);
        let Cursor { position, counter, signaled_end } = self.start;
        let (ledger, end, mut flags) = (queue.ledger(), position + 1, self.flags);

        // A reply that arrives inside a CQE needs a CQE.
        let asked = self.reported || flags.contains(CtrlFlags::SIGNALED);
        let signaled = asked
            || end - signaled_end >= queue.signal_interval
            || self.operation.fills() && ledger.takes_scatter();
        flags.set(CtrlFlags::SIGNALED, signaled);
        marks.set(Marks::QUIET, !self.reported && !marks.contains(Marks::BUFFER));

        // Or-ing three partial segments leaves one swap to do: that of the counter.
        let bits = |ctrl: CtrlSeg| u128::from_le_bytes(ctrl.to_bytes());
        let fixed = CtrlSeg::new(opcode, 0, 0, ds as u8, flags, self.immediate.unwrap_or(0));
        let index = CtrlSeg::new(Opcode::NOP, counter, 0, 0, CtrlFlags::empty(), 0);
        self.store(0, (bits(fixed) | u128::from(lane.qpn_bits) | bits(index)).to_le_bytes());
        if let Prefix::Remote(remote) | Prefix::Atomic(remote, _) = self.prefix {
            self.store(1, remote.segment());
        }
        match self.prefix {
            Prefix::Atomic(_, operands) => self.store(2, operands.to_bytes()),
            Prefix::Datagram(Destination { av: [first, second, third], .. }) => {
                self.store(1, *first);
                self.store(2, *second);
                self.store(3, *third);
                // Some providers look the address handle up only when the packet leaves.
                if queue.borrows_destinations {
                    ledger.borrow_until(end);
                }
            }
            _ => {}
        }

        lane.records.get(position).set(self.id, Tag::new(counter, marks, self.operation, len));

        // Last, so that a doorbell that follows finds them in registers.
        let cursor = self.poster.cursor;
        if signaled {
            cursor.signaled_end = end;
        }
        (cursor.position, cursor.counter) = (end, counter.wrapping_add(wqebbs(ds) as u16));
    }

    #[inline(always)]
    pub(super) fn post_inline(mut self, bytes: &[u8]) -> Result<(), PostError> {
        let len = self.admit(bytes.len(), Extent::default())?;
        let ds = self.write_inline(bytes);
        self.commit(ds, len, Marks::empty());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_pieces(mut self, pieces: &[&[u8]]) -> Result<(), PostError> {
        let total = pieces.iter().fold(0usize, |total, piece| total.saturating_add(piece.len()));
        let len = self.admit(total, Extent::default())?;
        let mut offset = self.inline_offset();
        for piece in pieces {
            self.poster.lane.ring.write(offset, piece);
            offset += piece.len();
        }
        let ds = self.close_inline(total);
        self.commit(ds, len, Marks::empty());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_in_place(
        mut self,
        max: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), PostError> {
        self.admit(max, Extent::default())?;
        // SAFETY: the request borrows its queue exclusively, so `fill` cannot reach the ring.
        let len = unsafe { self.poster.lane.ring.fill(self.inline_offset(), max, fill) };
        if len > max {
            // A chain gives back its unused room when it ends.
            if self.poster.room.is_none() {
                self.queue().shrink_to(self.start.position);
            }
            return Err(PostError::InlineTooLong { len, max });
        }
        let ds = self.close_inline(len);
        self.commit(ds, len as u32, Marks::empty());
        Ok(())
    }

    /// Posts a list that the request does not own. Each entry comes with the CPU's address of it.
    /// If `borrows`, the regions behind it are kept until the request has been retired.
    ///
    /// # Safety
    /// The device, and for a READ or atomic the poller, may use the entries until then.
    #[inline(always)]
    pub(super) unsafe fn post_list(
        mut self,
        list: impl Iterator<Item = (Sge, usize)> + Clone,
        borrows: bool,
    ) -> Result<(), PostError> {
        let sges = list.clone().map(|(sge, _)| sge);
        let len = self.admit(self.header.len(), Extent::of(sges.clone()))?;
        let (ledger, position) = (self.queue().ledger(), self.start.position);
        if self.operation.fills() && ledger.takes_scatter() {
            ledger.set_targets(position, list.map(|(sge, host)| (host, sge.len)));
        }
        if borrows {
            ledger.borrow_until(position + 1);
        }
        let ds = self.write_list(sges);
        self.commit(ds, len, Marks::empty());
        Ok(())
    }

    /// Posts the contents of a buffer's list. With `fill`, makes those that many bytes first.
    #[inline(always)]
    pub(super) fn post_buffer(
        mut self,
        mut buffer: Buffer,
        fill: Option<usize>,
        marks: Marks,
    ) -> Result<(), Refused> {
        let len = match self.admit_buffer(&buffer, fill) {
            Ok(len) => len,
            Err(error) => return Err(Refused::new(error, Some(buffer))),
        };
        if fill.is_some() {
            buffer.set_filled(len, 0);
        }
        let ds = self.write_list(buffer.list().map(Buffer::sge));
        // SAFETY: this is the poster, and `admit` found the slot free.
        unsafe { self.queue().ledger().put_buffer(self.start.position, buffer) };
        self.commit(ds, len, marks | Marks::BUFFER);
        Ok(())
    }

    #[inline(always)]
    fn admit_buffer(&mut self, buffer: &Buffer, fill: Option<usize>) -> Result<u32, PostError> {
        buffer.list().try_for_each(|buffer| self.check_domain(buffer.domain()))?;
        let Some(len) = fill.map(|len| len as u64) else {
            return self.admit(self.header.len(), Extent::of(buffer.list().map(Buffer::sge)));
        };
        let room = Extent::of(buffer.list().map(Buffer::room));
        if len > room.bytes {
            return Err(PostError::OutOfBounds { len, room: room.bytes });
        }
        self.admit(0, Extent { bytes: len, ..room })
    }
}
