//! A send queue: writing WQEs into libmlx5's ring, ringing, and retiring.
//!
//! A WQE gets the bytes that libmlx5 would give it, and those that libmlx5 leaves alone stay.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use mlx5_direct::ffi::hw::{
    DoorbellRecord, Half, Register, RegisterLock, Ring, Segment, Threads, copy_short,
};
use mlx5_direct::ffi::*;
use mlx5_hwdefs::doorbell::DBREC_SEND;
use mlx5_hwdefs::{
    AddressVector, AtomicSeg, Be32, Be64, CtrlFlags, CtrlSeg, DS_BYTES, InlineSeg, Opcode,
    RaddrSeg, WQEBB_BYTES,
};

use crate::context::{Facts, Settings, slots};
use crate::lock::{Patience, cold};
use crate::report::Reason;
use crate::shuffle::data_segment;

/// The length of an atomic's operand, whatever its SGE says.
pub(crate) const ATOMIC_BYTES: u32 = 8;

/// What is kept of a request, at the index of its first WQEBB.
#[derive(Default)]
pub(crate) struct Slot {
    wr_id: Cell<u64>,
    /// The number of requests up to and including this one.
    end: Cell<u32>,
    /// The `ibv_wc_opcode` of a UMR, whose CQE does not tell a bind from an invalidation.
    pub(crate) umr_opcode: Cell<u32>,
}

/// The segments between a request's control segment and its data. Tests of bits cost less than the
/// jump table of an enum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Header(u8);

impl Header {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const REMOTE: Self = Self(1);
    /// It follows the remote address.
    pub(crate) const ATOMIC: Self = Self(2);
    pub(crate) const DATAGRAM: Self = Self(4);

    #[inline(always)]
    pub(crate) fn has(self, segment: Self) -> bool {
        self.0 & segment.0 != 0
    }
}

/// How one `ibv_wr_opcode` is encoded on this QP.
#[repr(align(16))]
pub(crate) struct Encoding {
    /// The start of the control segment, with the opcode and the QP number.
    pub(crate) ctrl: u64,
    /// All ones if the request has an immediate.
    pub(crate) immediate: u32,
    pub(crate) header: Header,
    /// Whether a request needs more than a look at this table.
    is_rare: bool,
    /// A request with fewer SGEs needs no look at `is_rare`, nor at the queue's `is_ready`, `fence`
    /// and `sges`.
    pub(crate) quick_sges: Cell<u16>,
}

/// The WQE opcode of each `ibv_wr_opcode`.
const OPCODES: [Opcode; IBV_WR_DRIVER1 as usize + 1] = [
    Opcode::RDMA_WRITE,
    Opcode::RDMA_WRITE_IMM,
    Opcode::SEND,
    Opcode::SEND_IMM,
    Opcode::RDMA_READ,
    Opcode::ATOMIC_CS,
    Opcode::ATOMIC_FA,
    Opcode::UMR,
    Opcode::UMR,
    Opcode::SEND_INVAL,
    Opcode::TSO,
    Opcode::UMR,
];

/// How far a queue has been filled.
#[derive(Clone, Copy, Default)]
pub(crate) struct Producer {
    /// In bytes. It never wraps.
    pub(crate) offset: usize,
    pub(crate) requests: u32,
}

impl Producer {
    /// Moves past a WQE whose segments end at `end`.
    #[inline(always)]
    pub(crate) fn past(self, end: usize) -> Self {
        let offset = (end + WQEBB_BYTES - 1) & !(WQEBB_BYTES - 1);
        Self { offset, requests: self.requests.wrapping_add(1) }
    }
}

/// Whether libmlx5 has ever rung under the lock of a register.
static IS_ANY_LENT: AtomicBool = AtomicBool::new(false);

/// A QP's doorbell register, which other QPs may share.
pub(crate) struct Doorbell {
    register: Register,
    pub(crate) lock: Arc<RegisterLock>,
    pub(crate) needs_lock: bool,
    /// The most bytes after the control segment that BlueFlame copies, for any WQE and for an inline one.
    copy_limit: usize,
    inline_copy_limit: usize,
}

impl Doorbell {
    /// # Safety
    /// `export` must describe a QP that lives while the result is used.
    pub(crate) unsafe fn new(
        export: &mlx5dv_qp,
        settings: Settings,
        is_shared: bool,
    ) -> Option<Self> {
        // SAFETY: the register's half is kept in the one lock that its address has.
        let register =
            unsafe { Register::new(NonNull::new(export.bf_reg)?, export.bf_size as usize) };
        // An 8-byte doorbell is one store, so a register that takes no copies needs no lock.
        let has_halves = register.copy_limit() != 0;
        let lock = if has_halves { RegisterLock::of(export.bf_reg.addr()) } else { Arc::default() };
        let limit =
            if has_halves && settings.has_blueflame { register.copy_limit() - DS_BYTES } else { 0 };
        Some(Self {
            register,
            lock,
            needs_lock: has_halves && is_shared,
            copy_limit: if settings.prefers_blueflame { limit } else { 0 },
            inline_copy_limit: limit,
        })
    }

    /// Takes the register, unless another thread has it.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Half> {
        if self.needs_lock { self.lock.try_lock() } else { Some(self.lock.take_unshared()) }
    }

    /// Waits for the register. libmlx5 may hold it while it waits for a CQ that this thread is polling,
    /// and is not writing the register then. So if libmlx5 may be the holder, the wait can fail.
    pub(crate) fn lock(&self) -> Option<Half> {
        let mut patience = Patience::default();
        loop {
            match self.try_lock() {
                None if patience.wait() || !IS_ANY_LENT.load(Relaxed) => {}
                half => return half,
            }
        }
    }

    /// Takes the register for libmlx5.
    pub(crate) fn lend(&self) -> Option<Half> {
        if !IS_ANY_LENT.load(Relaxed) {
            IS_ANY_LENT.store(true, Relaxed);
        }
        self.lock()
    }
}

/// The queue's lock guards its cells, but for the slots of outstanding requests, which are the
/// poller's.
pub(crate) struct Sq {
    pub(crate) ring: Ring,
    slots: Box<[Slot]>,
    pub(crate) producer: Cell<Producer>,
    /// The number of requests at which the queue is full. The poller moves it.
    limit: AtomicU32,
    depth: u32,
    is_ready: Cell<bool>,
    /// What the request after a UMR gets.
    fence: Cell<CtrlFlags>,
    pub(crate) sges: u32,
    pub(crate) inline: usize,
    av: usize,
    record: DoorbellRecord,
    /// By `ibv_send_flags`.
    flags: [CtrlFlags; 8],
    pub(crate) encodings: [Encoding; OPCODES.len()],
    pub(crate) qp_type: u32,
    pub(crate) qpn: u32,
    pub(crate) has_atomics: bool,
}

impl Sq {
    /// # Safety
    /// `export` must describe `qp`, which must be new and live while the result is used.
    pub(crate) unsafe fn new(
        qp: &ibv_qp,
        export: &mlx5dv_qp,
        cap: ibv_qp_cap,
        signals_all: bool,
        facts: &Facts,
    ) -> Result<Self, Reason> {
        let blocks = export.sq_wqe_cnt as usize;
        // SAFETY: passed on to the caller.
        let (ring, record) = unsafe {
            (
                Ring::new(export.sq_buf, blocks * WQEBB_BYTES),
                DoorbellRecord::new(export.dbrec, DBREC_SEND),
            )
        };
        let flags = std::array::from_fn(|bits| {
            let (mut flags, has) = (CtrlFlags::empty(), |flag| bits as u32 & flag != 0);
            flags.set(CtrlFlags::FENCE, has(IBV_SEND_FENCE));
            flags.set(CtrlFlags::SIGNALED, has(IBV_SEND_SIGNALED) || signals_all);
            flags.set(CtrlFlags::SOLICITED, has(IBV_SEND_SOLICITED));
            flags
        });
        let encodings = OPCODES.map(|opcode| {
            // An operation that the transport lacks is posted without its segments, and fails later.
            let header = match (qp.qp_type, opcode) {
                (IBV_QPT_UD, _) => Header::DATAGRAM,
                (IBV_QPT_RC, _) if opcode.is_atomic() => {
                    Header(Header::REMOTE.0 | Header::ATOMIC.0)
                }
                (IBV_QPT_RC, Opcode::RDMA_READ)
                | (_, Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM) => Header::REMOTE,
                _ => Header::NONE,
            };
            let is_rare = matches!(opcode, Opcode::UMR | Opcode::SEND_INVAL | Opcode::TSO)
                || opcode.is_atomic() && !(facts.has_atomics && header.has(Header::ATOMIC));
            let immediate = if opcode.has_immediate() { u32::MAX } else { 0 };
            let [ctrl, _]: [u64; 2] =
                zerocopy::transmute!(CtrlSeg::new(opcode, 0, qp.qp_num, 0, CtrlFlags::empty(), 0));
            Encoding { ctrl, immediate, header, is_rare, quick_sges: 0.into() }
        });
        Ok(Self {
            ring: ring.ok_or(Reason::UnknownLayout)?,
            slots: slots(blocks)?,
            producer: Cell::default(),
            limit: cap.max_send_wr.into(),
            depth: cap.max_send_wr,
            is_ready: false.into(),
            fence: CtrlFlags::empty().into(),
            sges: cap.max_send_sge,
            inline: cap.max_inline_data as usize,
            av: facts.layout.av,
            record: record.ok_or(Reason::UnknownLayout)?,
            flags,
            encodings,
            qp_type: qp.qp_type,
            qpn: qp.qp_num,
            has_atomics: facts.has_atomics,
        })
    }

    /// Whether libmlx5's own state of the queue is still true.
    pub(crate) fn is_unused(&self) -> bool {
        self.producer.get().offset == 0 && self.fence.get().is_empty()
    }

    pub(crate) fn reset(&self) {
        self.producer.take();
        self.limit.store(self.depth, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready.get()
    }

    pub(crate) fn set_ready(&self, is_ready: bool) {
        self.is_ready.set(is_ready);
        self.set_fence(self.fence.get());
    }

    #[inline(always)]
    pub(crate) fn fence(&self) -> CtrlFlags {
        self.fence.get()
    }

    pub(crate) fn set_fence(&self, fence: CtrlFlags) {
        self.fence.set(fence);
        for encoding in &self.encodings {
            let is_quick = self.is_ready() && fence.is_empty() && !encoding.is_rare;
            encoding.quick_sges.set(if is_quick { self.sges as u16 + 1 } else { 0 });
        }
    }

    #[inline(always)]
    pub(crate) fn is_full(&self, producer: Producer) -> bool {
        producer.requests == self.limit.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn flags(&self, send_flags: u32) -> CtrlFlags {
        self.flags[send_flags as usize % self.flags.len()]
    }

    /// As [`Sq::flags`], with the fence that a UMR left for this request. No request is quick again
    /// until the next [`Sq::set_fence`].
    #[inline(always)]
    pub(crate) fn flags_with_fence(&self, send_flags: u32) -> CtrlFlags {
        let (flags, fence) = (self.flags(send_flags), self.fence());
        if fence.is_empty() {
            return flags;
        }
        cold();
        self.fence.take();
        if flags.contains(CtrlFlags::FENCE) { flags } else { flags | fence }
    }

    #[inline(always)]
    pub(crate) fn slot(&self, offset: usize) -> &Slot {
        const BLOCKS_PER_SLOT: usize = WQEBB_BYTES / size_of::<Slot>();
        // SAFETY: there is a slot for each WQEBB.
        unsafe { &*self.slots.as_ptr().byte_add(self.ring.block_offset(offset) / BLOCKS_PER_SLOT) }
    }

    /// Starts the WQE of the next request, for which the queue must have room.
    #[inline(always)]
    pub(crate) fn start(&self, producer: Producer, wr_id: u64) -> Wqe {
        let wqe = Wqe::at(self.ring, producer.offset, producer.offset + DS_BYTES);
        let slot = self.slot(producer.offset);
        slot.wr_id.set(wr_id);
        slot.end.set(producer.requests.wrapping_add(1));
        wqe
    }

    /// Writes the address vector of a datagram.
    ///
    /// # Safety
    /// `ah` must be a live AH of this libmlx5.
    #[inline(always)]
    pub(crate) unsafe fn write_av(&self, wqe: &Wqe, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
        // SAFETY: passed on to the caller.
        wqe.store(DS_BYTES, unsafe { ah.byte_add(self.av).cast::<[Segment; 3]>().read() });
        let named = AddressVector::default().with_destination(0, qkey);
        wqe.store(DS_BYTES + offset_of!(AddressVector, qkey), named.qkey);
        wqe.store(
            DS_BYTES + offset_of!(AddressVector, dqp_dct),
            Be32::new(qpn | named.dqp_dct.get()),
        );
    }

    /// Hands the device the requests up to `producer`, and releases the register. The segments of the
    /// last lie at `last`. A request that goes alone says in `lone` whether it is inline.
    /// Without the register's `half`, it rings with one store.
    #[inline(always)]
    pub(crate) fn ring(
        &self,
        doorbell: &Doorbell,
        half: Option<Half>,
        producer: Producer,
        Range { start: last, end }: Range<usize>,
        lone: Option<impl FnOnce() -> bool>,
    ) {
        self.producer.set(producer);
        self.record.publish(Be32::new((producer.offset / WQEBB_BYTES) as u16 as u32));
        // A control segment alone is no longer than a doorbell.
        let is_copied = lone.is_some_and(|is_inline| {
            let more = (end - last).wrapping_sub(2 * DS_BYTES);
            more < doorbell.copy_limit || more < doorbell.inline_copy_limit && is_inline()
        });
        let Doorbell { register, lock, .. } = doorbell;
        let Some(mut half) = half else {
            return register.ring(&mut Half::default(), self.ring, last);
        };
        if is_copied {
            // SAFETY: the WQE is within the register's limit.
            unsafe {
                register.copy(&mut half, self.ring, last, producer.offset - last, Threads::Any)
            };
        } else {
            register.ring(&mut half, self.ring, last);
        }
        lock.unlock(half);
    }

    /// Frees the slot of the request that a CQE names, and those of all before it. Returns the
    /// request's `wr_id`.
    #[inline(always)]
    pub(crate) fn retire(&self, slot: &Slot) -> u64 {
        let wr_id = slot.wr_id.get();
        self.limit.store(slot.end.get().wrapping_add(self.depth), Release);
        wr_id
    }
}

/// The address and the length of some inline data.
pub(crate) type Piece = (*const u8, usize);

/// A WQE that is being written. Every address is reduced to the ring, so a WQE may wrap.
#[derive(Clone, Copy)]
pub(crate) struct Wqe {
    ring: Ring,
    pub(crate) start: usize,
    /// The offset of the next segment.
    pub(crate) end: usize,
}

impl Wqe {
    #[inline(always)]
    pub(crate) fn at(ring: Ring, start: usize, end: usize) -> Self {
        Self { ring, start, end }
    }

    /// Where the data segments of the READ or the atomic at a WQEBB lie.
    #[inline(always)]
    pub(crate) fn data_segments(ring: Ring, index: usize, is_atomic: bool) -> Range<usize> {
        let (start, header) = (index * WQEBB_BYTES, 2 + usize::from(is_atomic));
        start + header * DS_BYTES..start + Self::at(ring, start, start).ds() * DS_BYTES
    }

    /// Writes into the first WQEBB.
    #[inline(always)]
    fn store<T>(&self, at: usize, value: T) {
        assert!(at + size_of::<T>() <= WQEBB_BYTES);
        // SAFETY: the bytes are inside a WQEBB of the ring.
        unsafe { self.ring.block(self.start).add(at).cast::<T>().write_unaligned(value) };
    }

    #[inline(always)]
    fn ds(&self) -> usize {
        // SAFETY: a WQE starts with a control segment.
        zerocopy::IntoBytes::as_bytes(unsafe {
            &(*self.ring.block(self.start).cast::<CtrlSeg>()).qpn_ds
        })[3]
            .into()
    }

    #[inline(always)]
    pub(crate) fn set_flags(&self, flags: CtrlFlags) {
        self.store(offset_of!(CtrlSeg, signature), [0, 0, 0, flags.bits()]);
    }

    #[inline(always)]
    pub(crate) fn set_immediate(&self, immediate: Be32) {
        self.store(offset_of!(CtrlSeg, imm), immediate);
    }

    #[inline(always)]
    pub(crate) fn push_remote(&mut self, address: u64, rkey: u32) {
        self.store(DS_BYTES, RaddrSeg::new(address, rkey));
        self.end += DS_BYTES;
    }

    /// Follows the remote address. A fetch-and-add has nothing to compare.
    #[inline(always)]
    pub(crate) fn push_atomic(&mut self, swap_or_add: u64, compare: Option<u64>) {
        match compare {
            Some(compare) => self.store(2 * DS_BYTES, AtomicSeg::new(swap_or_add, compare)),
            None => self.store(2 * DS_BYTES, Be64::new(swap_or_add)),
        }
        self.end += DS_BYTES;
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, segment: Segment) {
        // SAFETY: the offset is that of a segment, which is inside the ring.
        unsafe { self.ring.at(self.end).cast::<Segment>().write(segment) };
        self.end += DS_BYTES;
    }

    /// Adds a data segment, unless it would be empty: to the device a length of 0 means 2 GiB. Returns
    /// whether it has.
    #[inline(always)]
    pub(crate) fn push_sge(&mut self, sge: &ibv_sge) -> bool {
        if sge.length == 0 {
            cold();
            return false;
        }
        self.push(data_segment(sge));
        true
    }

    /// Adds an inline segment of at most `max` bytes, unless it would be empty.
    ///
    /// # Safety
    /// Each piece must be readable for its length, and the queue must take `max` inline bytes.
    pub(crate) unsafe fn push_inline(
        &mut self,
        pieces: impl Iterator<Item = Piece>,
        max: usize,
    ) -> Result<(), c_int> {
        let mut total = 0;
        // The address of an empty piece may be null.
        for (from, len) in pieces.filter(|piece| piece.1 != 0) {
            if len > max - total {
                return Err(libc::ENOMEM);
            }
            // SAFETY: passed on to the caller.
            let bytes = unsafe { slice::from_raw_parts(from, len) };
            self.ring.write(self.end + size_of::<InlineSeg>() + total, bytes);
            total += len;
        }
        self.finish_inline(self.ring.at(self.end), total);
        Ok(())
    }

    /// As [`Wqe::push_inline`], with no call. It gives up if the ring ends inside the segment.
    ///
    /// # Safety
    /// As for [`Wqe::push_inline`].
    #[inline(always)]
    pub(crate) unsafe fn try_push_inline(
        &mut self,
        pieces: impl Iterator<Item = Piece>,
        max: usize,
    ) -> Option<()> {
        let (segment, mut total) = (self.ring.at(self.end), 0);
        let max = max.min(self.ring.until_wrap(self.end) - size_of::<InlineSeg>());
        for (from, len) in pieces {
            if len > max - total {
                cold();
                return None;
            } else if len != 0 {
                // SAFETY: the bytes end inside the ring, and the caller vouches for the rest.
                unsafe {
                    copy_short(
                        slice::from_raw_parts(from, len),
                        segment.add(size_of::<InlineSeg>() + total),
                    )
                };
                total += len;
            }
        }
        self.finish_inline(segment, total);
        Some(())
    }

    #[inline(always)]
    fn finish_inline(&mut self, segment: *mut u8, len: usize) {
        if len != 0 {
            // SAFETY: both callers pass the address of the next segment.
            unsafe { segment.cast::<InlineSeg>().write(InlineSeg::new(len as u32)) };
            self.end += (size_of::<InlineSeg>() + len + DS_BYTES - 1) & !(DS_BYTES - 1);
        }
    }

    /// Writes the opcode and the index. The size is 0 until [`Wqe::finish`].
    #[inline(always)]
    pub(crate) fn set_opcode(&self, ctrl: u64) {
        let index = Be32::new((self.start as u32) << (8 - WQEBB_BYTES.ilog2()) & 0xff_ff00);
        self.store(0, ctrl | u64::from(index.raw()));
    }

    /// Writes the size, and returns the offsets of the WQE's segments.
    #[inline(always)]
    pub(crate) fn finish(self) -> Range<usize> {
        self.store(offset_of!(CtrlSeg, qpn_ds) + 3, ((self.end - self.start) / DS_BYTES) as u8);
        self.start..self.end
    }
}
