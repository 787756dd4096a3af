//! Writing a request into the send ring.
//!
//! Starting a request writes the segments before its data, so little is left to carry until the
//! data is named. A WQE lies beyond the producer counter and counts only once the counter moves
//! past it, so a refusal leaves the queue as it was.
//!
//! The code here never wraps. A request that needs the slow path, or that might cross the end of
//! the ring, is written to the queue's staging area by the same code. [`SendQueue::commit_staged`]
//! then posts or refuses the request.

#![allow(unsafe_code)]

use std::iter;

use mlx5_hwdefs::{
    AddressVector, Be32, CtrlFlags, CtrlSeg, DS_BYTES, EthSeg, InlineSeg, Opcode, WQEBB_BYTES,
};

use super::send::Producer;
use super::slot::{Metadata, SlotMemory};
use super::{Path, SendQueue, SlotFlags};
use crate::error::{Operation, PostError};
use crate::hw::{Segment, copy_short};
use crate::memory::{Buffer, DomainId, Refused, Sge, Slice};
use crate::util::cold;

const INLINE_HEADER: usize = size_of::<InlineSeg>();
/// The `room` of a request that is staged or has a fault. No message fits in it, so the test of a
/// message's length also sends those requests to the slow path.
pub(super) const DEFERRED: i64 = i64::MIN;

/// A send queue or a chain, about to take one request.
pub(crate) struct Writer<'q> {
    pub(crate) sq: &'q mut SendQueue,
    pub(super) is_below_limit: bool,
    pub(super) via: Via<'q>,
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub(crate) enum Via<'q> {
    /// To the QP's peer, or to the wire.
    Peer,
    Datagram(&'q Path),
    Dc(&'q Path),
}

impl SendQueue {
    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        // One comparison tests both that the QP is ready and that the request is below the limit.
        let Producer { seq, limit, .. } = self.producer;
        let is_below_limit = self.state.code() | seq < limit;
        Writer { sq: self, is_below_limit, via: Via::Peer }
    }

    /// As [`SendQueue::writer`], in a chain, which has checked the QP's state already.
    #[inline(always)]
    pub(crate) fn chain_writer(&mut self) -> Writer<'_> {
        let is_below_limit = self.producer.seq < self.producer.limit;
        Writer { sq: self, is_below_limit, via: Via::Peer }
    }

    /// Whether a datagram to `path` can take the fast path. On verbs this borrows the AH, since some
    /// providers look it up only when the packet leaves. A new AH, and another PD or MTU, are left
    /// to the slow path: a call here would cost every datagram a stack frame.
    #[inline(always)]
    fn takes_at_once(&self, path: &Path) -> bool {
        if path.pd_and_mtu == self.direct_pd_and_mtu {
            return true;
        }
        cold();
        path.pd_and_mtu == self.pd_and_mtu && self.note_at_once(path.ah_id)
    }

    /// Fills the slot of a WQE of `bytes` with these flags, and moves the producer counter past it.
    ///
    /// # Safety
    /// The WQE must `start` in the ring at the producer counter, and the queue must have a free
    /// slot for the request.
    #[inline(always)]
    pub(super) unsafe fn advance(
        &mut self,
        start: *const u8,
        bytes: usize,
        flags: CtrlFlags,
        metadata: Metadata,
        memory: SlotMemory,
    ) {
        let Producer { seq, offset, quiet_from, .. } = self.producer;
        let is_quiet = !metadata.flags.contains(SlotFlags::SIGNALED)
            && !matches!(memory, SlotMemory::Buffer(_));
        // SAFETY: this thread is the poster, and the caller vouches that the slot is free.
        unsafe {
            self.slot_of(start).fill(
                seq,
                Metadata { quiet_from: quiet_from as u16, ..metadata },
                memory,
            )
        };
        let producer = &mut self.producer;
        if flags.contains(CtrlFlags::SIGNALED) {
            producer.signaled_end = seq + 1;
        }
        if !is_quiet {
            producer.quiet_from = seq + 1;
        }
        (producer.seq, producer.last) = (seq + 1, offset);
        producer.offset = offset + ((bytes + WQEBB_BYTES - 1) & !(WQEBB_BYTES - 1));
    }
}

impl<'q> Writer<'q> {
    /// The `room` of a target that takes any message.
    pub(crate) const ANY: i64 = i64::MAX;

    #[inline(always)]
    pub(crate) fn via(self, via: Via<'q>) -> Self {
        Self { via, ..self }
    }

    #[inline(always)]
    pub(crate) fn nop(self) -> Wqe<'q> {
        self.start(Operation::Nop, Opcode::NOP, Self::ANY, &[])
    }

    /// Every WQE of a UD QP has an address vector. A NOP sends nothing, so its vector names no peer.
    #[inline(always)]
    pub(crate) fn datagram_nop(self) -> Wqe<'q> {
        let av: [Segment; 3] =
            zerocopy::transmute!(AddressVector::default().with_destination(0, 0));
        self.start(Operation::Nop, Opcode::NOP, Self::ANY, &av)
    }

    /// Writes the control segment, the address vector and then `segments`, which must be among
    /// those that the queue's limits count. `room` is the longest message that the target takes.
    #[inline(always)]
    pub(crate) fn start(
        self,
        operation: Operation,
        opcode: Opcode,
        mut room: i64,
        segments: &[Segment],
    ) -> Wqe<'q> {
        let Self { sq, is_below_limit, via } = self;
        let offset = sq.producer.offset;
        room = match via {
            Via::Datagram(path) => path.mtu.into(),
            _ => room.min(sq.limits.message.into()),
        };
        let mut start = sq.ring.block(offset);
        if !is_below_limit || sq.ring.block_offset(offset) > sq.last_start {
            cold();
            sq.defer(room);
            (start, room) = (sq.staging(), DEFERRED);
        }
        let flags = CtrlFlags::empty();
        let mut wqe = Wqe { sq, start, room, id: 0, len: 0, flags, operation };
        let index = Be32::new((offset as u32) << (8 - WQEBB_BYTES.ilog2()) & 0xff_ff00);
        let [first, _]: [u64; 2] = zerocopy::transmute!(CtrlSeg::new(opcode, 0, 0, 0, flags, 0));
        wqe.push(zerocopy::transmute!([first | u64::from(index.raw()) | wqe.sq.qpn_bits, 0]));
        if let Via::Datagram(path) | Via::Dc(path) = via {
            path.av.iter().for_each(|&segment| wqe.push(segment));
        }
        match via {
            Via::Datagram(path) if !wqe.sq.takes_at_once(path) => {
                cold();
                if wqe.room != DEFERRED {
                    wqe.sq.defer(std::mem::replace(&mut wqe.room, DEFERRED));
                }
                wqe.sq.unchecked = path;
            }
            Via::Dc(path) => {
                wqe.require(path.pd_and_mtu == wqe.sq.pd_and_mtu, PostError::WrongDomain)
            }
            _ => {}
        }
        segments.iter().for_each(|&segment| wqe.push(segment));
        wqe
    }
}

/// A request whose segments are written up to its data.
pub(crate) struct Wqe<'q> {
    pub(crate) sq: &'q mut SendQueue,
    /// There is room for the queue's largest WQE from here on. Each writer first checks the limits
    /// that keep the WQE inside.
    start: *mut u8,
    /// The longest message that the fast path takes, which is below 2^31.
    room: i64,
    pub(crate) id: u64,
    /// The bytes that have been written, in whole segments.
    len: usize,
    /// With [`CtrlFlags::SIGNALED`] only if the caller wants a completion.
    pub(crate) flags: CtrlFlags,
    pub(crate) operation: Operation,
}

/// What a request's last call adds to it.
#[derive(Clone, Copy)]
pub(crate) struct Data {
    /// The inline bytes that are in the WQE already.
    pub(crate) header: u32,
    /// Whether the device writes the list.
    pub(crate) fills: bool,
    /// Whether the request has a CQE even though it yields no completion.
    pub(crate) is_hidden: bool,
    pub(crate) flags: SlotFlags,
}

impl Data {
    pub(crate) const GATHER: Self =
        Self { header: 0, fills: false, is_hidden: false, flags: SlotFlags::empty() };
    pub(crate) const SCATTER: Self = Self { fills: true, ..Self::GATHER };
}

/// The part of a buffer's list that a request names.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// The contents, without this many bytes at the start of the first buffer.
    ContentsFrom(u32),
    /// This many bytes for the device to fill, which then are the contents.
    Room(usize),
}

/// The entries of [`Part::ContentsFrom`].
#[inline(always)]
fn contents<'b>(
    list: impl Iterator<Item = &'b Buffer>,
    mut skip: u32,
) -> impl Iterator<Item = Sge> {
    list.map(move |buffer| contents_from(buffer, std::mem::take(&mut skip)))
}

#[inline(always)]
fn contents_from(buffer: &Buffer, skip: u32) -> Sge {
    let sge = buffer.local_sge();
    let skipped = skip.min(sge.len);
    Sge::new(sge.addr + u64::from(skipped), sge.len - skipped, sge.lkey)
}

/// The number of entries in a list, and their total length.
#[inline(always)]
pub(super) fn extent(list: impl Iterator<Item = Sge>) -> (usize, u64) {
    list.fold((0, 0), |(count, bytes), sge| (count + 1, bytes.wrapping_add(sge.len.into())))
}

/// The bytes of WQE that an inline segment takes. An empty one is left out.
#[inline(always)]
pub(super) fn inline_bytes(len: usize) -> usize {
    if len == 0 { 0 } else { (len + INLINE_HEADER + DS_BYTES - 1) & !(DS_BYTES - 1) }
}

impl Wqe<'_> {
    /// The same request, for a caller that needs the queue again after posting it.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Wqe<'_> {
        Wqe { sq: self.sq, ..*self }
    }

    /// The request's sequence number.
    #[inline(always)]
    pub(crate) fn seq(&self) -> u64 {
        self.sq.producer.seq
    }

    #[inline(always)]
    fn ctrl(&mut self) -> &mut CtrlSeg {
        // SAFETY: the segment has been written, and is beyond the producer counter.
        unsafe { &mut *self.start.cast() }
    }

    /// The first word of the control segment: the modifier, the index and the opcode.
    #[inline(always)]
    fn first_word(&mut self) -> &mut [u8; 4] {
        zerocopy::transmute_mut!(&mut self.ctrl().opmod_idx_opcode)
    }

    #[inline(always)]
    pub(crate) fn set_opcode(&mut self, opcode: Opcode) {
        self.first_word()[3] = opcode.0;
    }

    #[inline(always)]
    pub(crate) fn set_opmod(&mut self, opmod: u8) {
        self.first_word()[0] = opmod;
    }

    /// Sets the control segment's last word: an immediate, or the mkey that the request is about.
    #[inline(always)]
    pub(crate) fn set_immediate(&mut self, immediate: u32) {
        self.ctrl().imm = Be32::new(immediate);
    }

    #[inline(always)]
    fn end(&self) -> *mut u8 {
        self.start.wrapping_add(self.len)
    }

    #[inline(always)]
    fn push(&mut self, segment: Segment) {
        // SAFETY: the caller has checked that the largest WQE has room for it.
        unsafe { self.end().cast::<Segment>().write(segment) };
        self.len += DS_BYTES;
    }

    /// Adds a data segment for each entry, and returns their total length.
    #[inline(always)]
    fn push_list(&mut self, list: impl Iterator<Item = Sge>) -> u64 {
        let mut bytes = 0;
        for sge in list {
            bytes += u64::from(sge.len);
            // To the device a length of 0 means 2 GiB.
            if sge.len != 0 {
                self.push(sge.segment().to_bytes());
            } else {
                cold();
            }
        }
        bytes
    }

    /// Adds an inline segment, unless there are no bytes. `len` is that of all the pieces.
    #[inline(always)]
    fn push_inline(&mut self, pieces: &[&[u8]], len: usize) {
        let mut to = self.end().wrapping_add(INLINE_HEADER);
        for piece in pieces {
            // SAFETY: as in `push`. No reference points into a ring.
            unsafe { copy_short(piece, to) };
            to = to.wrapping_add(piece.len());
        }
        self.close_inline(len);
    }

    /// Puts the header before `len` inline bytes, unless there are none.
    #[inline(always)]
    fn close_inline(&mut self, len: usize) {
        if len != 0 {
            // SAFETY: as in `push`.
            unsafe { self.end().cast::<InlineSeg>().write(InlineSeg::new(len as u32)) };
            self.len += inline_bytes(len);
        }
    }

    /// Has the post refused with `fault`, unless the `condition` holds.
    #[inline(always)]
    pub(crate) fn require(&mut self, condition: bool, fault: PostError) {
        if !condition {
            cold();
            self.sq.note_fault(self.room, fault);
            self.room = DEFERRED;
        }
    }

    /// The refusal of a request that is being posted: `error`, unless an earlier fault is known.
    #[inline(always)]
    pub(crate) fn refuse<T>(&self, error: PostError) -> Result<T, PostError> {
        Err(self.sq.refusal(self.room, error))
    }

    #[inline(always)]
    pub(crate) fn check_domain(&self, domain: DomainId) -> Result<(), PostError> {
        if domain == self.sq.domain { Ok(()) } else { self.refuse(PostError::WrongDomain) }
    }

    /// Whether a header fits the queue. A header that does not fit has the post refused.
    #[inline(always)]
    fn takes(&mut self, header: &[u8]) -> bool {
        let (len, max) = (header.len(), self.sq.limits.inline);
        self.require(len <= max, PostError::InlineTooLong { len, max });
        len <= max
    }

    /// Writes inline bytes that a list will follow, and returns their number.
    #[inline(always)]
    pub(crate) fn header(&mut self, header: &[u8]) -> u32 {
        if self.takes(header) {
            self.push_inline(&[header], header.len());
        }
        header.len() as u32
    }

    /// Writes an Ethernet segment with the first bytes of a frame, and returns their number.
    #[inline(always)]
    pub(crate) fn ethernet(&mut self, segment: EthSeg, header: &[u8]) -> u32 {
        let to = self.end().wrapping_add(EthSeg::HEADER_OFFSET);
        self.push(segment.to_bytes());
        if !self.takes(header) {
            return 0;
        }
        // SAFETY: the segment takes no more room than an inline segment after the queue's prefix
        // would.
        unsafe { copy_short(header, to) };
        self.len += (EthSeg::ds(header.len()) - 1) * DS_BYTES;
        header.len() as u32
    }

    /// Makes sure that a message of `len` bytes will be taken, before a step that cannot be undone.
    #[inline(always)]
    fn admit(&self, len: u64) -> Result<(), PostError> {
        if len.cast_signed() > self.room {
            self.sq.admit(len, self.room)?;
        }
        Ok(())
    }

    /// Ends the control segment, and posts the request or refuses it.
    #[inline(always)]
    fn commit(mut self, len: u64, data: Data, memory: SlotMemory) -> Result<(), Refused> {
        let slot_flags = data.flags | SlotFlags::from_ctrl(self.flags);
        // A reply that arrives inside a CQE needs a CQE.
        if data.is_hidden || data.fills && self.sq.takes_scatter {
            self.flags |= CtrlFlags::SIGNALED;
        }
        let Self { start, room, id, flags, operation, .. } = self;
        let bytes = self.len;
        self.ctrl().flags = flags;
        let qpn_ds: &mut [u8; 4] = zerocopy::transmute_mut!(&mut self.ctrl().qpn_ds);
        qpn_ds[3] = (bytes / DS_BYTES) as u8;
        let metadata =
            || Metadata { id, len: len as u32, operation, flags: slot_flags, quiet_from: 0 };
        if len.cast_signed() > room {
            // SAFETY: the WQE is whole.
            unsafe { self.sq.commit_staged(start, len, room, metadata(), memory) }?;
        } else {
            // SAFETY: the request started below the limit, and its WQE is in the ring.
            unsafe { self.sq.advance(start, bytes, flags, metadata(), memory) };
        }
        Ok(())
    }

    #[inline(always)]
    fn commit_alone(self, len: u64, data: Data) -> Result<(), PostError> {
        self.commit(len, data, SlotMemory::Nothing).map_err(Refused::into_error)
    }

    /// Checks a message of `len` inline bytes, after `header` that are in the WQE already.
    #[inline(always)]
    fn check_inline(&self, header: u32, len: usize) -> Result<u64, PostError> {
        let (len, max) = (len.saturating_add(header as usize), self.sq.limits.inline);
        if len > max {
            return self.refuse(PostError::InlineTooLong { len, max });
        }
        Ok(len as u64)
    }

    #[inline(always)]
    pub(crate) fn post_inline(mut self, header: u32, pieces: &[&[u8]]) -> Result<(), PostError> {
        let len = pieces.iter().fold(0usize, |len, piece| len.saturating_add(piece.len()));
        let total = self.check_inline(header, len)?;
        self.push_inline(pieces, len);
        self.commit_alone(total, Data::GATHER)
    }

    /// Posts a request with no data that has a CQE, but yields no completion.
    pub(super) fn post_hidden(self) -> Result<(), PostError> {
        self.commit_alone(0, Data { is_hidden: true, ..Data::GATHER })
    }

    #[inline(always)]
    pub(crate) fn post_in_place(
        mut self,
        max: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), PostError> {
        self.admit(self.check_inline(0, max)?)?;
        // SAFETY: the bytes are initialised and inside the largest WQE, unless there are none. The
        // request borrows its queue exclusively, so this is the only way to them.
        let len = fill(unsafe {
            std::slice::from_raw_parts_mut(self.end().wrapping_add(INLINE_HEADER), max)
        });
        if len > max {
            return self.refuse(PostError::InlineTooLong { len, max });
        }
        self.close_inline(len);
        self.commit_alone(len as u64, Data::GATHER)
    }

    /// Posts each packet as an inline segment of its own.
    #[inline(always)]
    pub(crate) fn post_packets(mut self, packets: &[&[u8]]) -> Result<(), PostError> {
        let padded =
            packets.iter().map(|packet| inline_bytes(packet.len().min(InlineSeg::MAX_LEN))).sum();
        let max = self.sq.wqe_bytes - self.len;
        if padded > max {
            return self.refuse(PostError::InlineTooLong { len: padded, max });
        }
        packets.iter().for_each(|packet| self.push_inline(&[packet], packet.len()));
        self.commit_alone(packets.iter().map(|packet| packet.len() as u64).sum(), Data::GATHER)
    }

    /// Posts a request that has no data, but these segments.
    ///
    /// # Safety
    /// What the segments make the device do must be sound.
    pub(crate) unsafe fn post_segments(
        mut self,
        segments: impl Iterator<Item = Segment>,
    ) -> Result<(), PostError> {
        for segment in segments {
            if self.len == self.sq.wqe_bytes {
                return self
                    .refuse(PostError::Unsupported("the QP was not built for a WQE of this size"));
            }
            self.push(segment);
        }
        self.commit_alone(0, Data::GATHER)
    }

    /// As [`Wqe::post_segments`]. The next request is fenced.
    ///
    /// # Safety
    /// As for [`Wqe::post_segments`].
    pub(crate) unsafe fn post_umr(
        mut self,
        segments: impl Iterator<Item = Segment>,
    ) -> Result<(), PostError> {
        // A UMR always takes the slow path, which fences the next request.
        if self.room != DEFERRED {
            self.sq.defer(std::mem::replace(&mut self.room, DEFERRED));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.post_segments(segments) }
    }

    /// Checks that the WQE has room for a list of `count` entries.
    #[inline(always)]
    fn check_count(&self, data: Data, count: usize) -> Result<(), PostError> {
        let limits = &self.sq.limits;
        let max = if data.fills { self.sq.read_sges } else { self.sq.sges }.get();
        if count > max {
            return self.refuse(PostError::TooManySges { count, max });
        }
        // Only an adopted QP can lack the room for a header and a list at their limits.
        if data.header != 0
            && (count > limits.sges_after_header || self.len + count * DS_BYTES > self.sq.wqe_bytes)
        {
            return self.refuse(self.sq.no_room_after_header(
                self.len,
                data.header as usize,
                count,
            ));
        }
        Ok(())
    }

    /// Posts a list that the request does not own. Each entry comes with the CPU's address of it.
    /// The objects behind `borrowed` are kept until the request has been retired.
    ///
    /// # Safety
    /// The device may use the entries until the request has been retired. So may the poller, if the
    /// device fills them.
    #[inline(always)]
    pub(crate) unsafe fn post_list<'s>(
        mut self,
        mut data: Data,
        list: impl ExactSizeIterator<Item = (Sge, usize)> + Clone,
        borrowed: impl Iterator<Item = Slice<'s>> + Clone,
    ) -> Result<(), PostError> {
        self.check_count(data, list.len())?;
        let len = u64::from(data.header) + self.push_list(list.clone().map(|(sge, _)| sge));
        self.borrow_all(len, borrowed)?;
        if !data.fills {
            return self.commit_alone(len, data);
        }
        // The targets belong to an earlier request until this one is known to have a free slot.
        if list.len() > 1 {
            self.admit(len)?;
        }
        let memory = self.sq.queue().set_targets(self.seq(), list, &mut data.flags);
        self.commit(len, data, memory).map_err(Refused::into_error)
    }

    /// Posts a list that the device reduces to a message of `len` bytes. The regions behind it are
    /// kept until the request has been retired.
    pub(crate) fn post_reduced<'s>(
        mut self,
        list: impl Iterator<Item = Slice<'s>> + Clone,
        len: u32,
    ) -> Result<(), PostError> {
        self.check_count(Data::GATHER, list.clone().count())?;
        self.push_list(list.clone().map(|slice| slice.sge));
        self.borrow_all(len.into(), list)?;
        self.commit_alone(len.into(), Data::GATHER)
    }

    /// Borrows the objects behind `slices`, unless a message of `len` bytes is refused.
    #[inline(always)]
    fn borrow_all<'s>(
        &mut self,
        len: u64,
        mut slices: impl Iterator<Item = Slice<'s>> + Clone,
    ) -> Result<(), PostError> {
        let Some(first) = slices.next() else { return Ok(()) };
        // Most lists lie in one region. This loop has no call, so the compiler can fold it away.
        let is_one_object = slices.clone().fold(true, |is, slice| is & (slice.id == first.id));
        self.admit(len)?;
        if !self.sq.borrow(first.id, first.borrows) {
            return self.refuse(PostError::WrongDomain);
        }
        if !is_one_object {
            for slice in slices {
                if !self.sq.borrow(slice.id, slice.borrows) {
                    return self.refuse(PostError::WrongDomain);
                }
            }
        }
        Ok(())
    }

    /// Posts a buffer's list.
    #[inline(always)]
    pub(crate) fn post_buffer(self, data: Data, buffer: Buffer, part: Part) -> Result<(), Refused> {
        // A lone buffer gets its own copy of the code, in which the loops fold away.
        if buffer.is_linked() {
            cold();
            return self.post_first(usize::MAX, data, buffer, part);
        }
        self.post_first(1, data, buffer, part)
    }

    /// Posts a list that has at most `count` buffers.
    #[inline(always)]
    fn post_first(
        mut self,
        count: usize,
        data: Data,
        mut buffer: Buffer,
        part: Part,
    ) -> Result<(), Refused> {
        if let Err(error) = self.check_buffers(data, buffer.list().take(count), part) {
            return Err(Refused::new(error, Some(buffer)));
        }
        let bytes = match part {
            Part::Room(len) if count == 1 => {
                // SAFETY: the length was checked against the buffer's capacity.
                unsafe { buffer.set_contents(0, len as u32) };
                self.push_list(iter::once(Sge { len: len as u32, ..buffer.scatter_sge() }))
            }
            Part::Room(len) => {
                buffer.set_filled(len as u32, 0);
                self.push_list(buffer.list().map(Buffer::local_sge))
            }
            // A caller with several posts may not inline the list's iterator.
            Part::ContentsFrom(skip) if count == 1 => {
                self.push_list(iter::once(contents_from(&buffer, skip)))
            }
            Part::ContentsFrom(skip) => self.push_list(contents(buffer.list(), skip)),
        };
        self.commit(u64::from(data.header) + bytes, data, SlotMemory::Buffer(buffer))
    }

    #[inline(always)]
    fn check_buffers<'b>(
        &self,
        data: Data,
        list: impl Iterator<Item = &'b Buffer> + Clone,
        part: Part,
    ) -> Result<(), PostError> {
        for buffer in list.clone() {
            self.check_domain(buffer.domain())?;
        }
        let (count, room) = extent(list.map(Buffer::scatter_sge));
        let Part::Room(len) = part else { return self.check_count(data, count) };
        if len as u64 > room {
            return self.refuse(PostError::OutOfBounds { len: len as u64, room });
        }
        // A refusal must leave the contents as they are.
        self.check_count(data, count)?;
        self.admit(len as u64)
    }
}
