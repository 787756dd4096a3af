//! The state of a send queue.

#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DS_BYTES, Opcode, Transport, WQEBB_BYTES, wqebbs};

use super::doorbell::Ringing;
use super::slot::{Held, Metadata, SLOT_BYTES, Slot, SlotFlags, SlotsView};
use super::{Reservation, Ringer, SendLimits, SharedState, Via, WorkQueue, Writer};
use crate::destination::{Origin, Path};
use crate::dma::Ring;
use crate::domain::DomainId;
use crate::hint::refuse;
use crate::{Buffer, Failure, PostError, QpState, QueueCounters, WqeTrace};

/// The producer counter at an offset in the ring.
#[inline(always)]
pub(super) fn counter(offset: usize) -> u16 {
    (offset / WQEBB_BYTES) as u16
}

/// What a post changes.
#[derive(Clone, Copy)]
pub(super) struct Producer {
    /// The sequence number of the next request.
    pub(super) seq: u64,
    /// A request before this needs no more than to be written.
    pub(super) limit: u64,
    /// The bytes of ring that have been used since the last reset, in whole WQEBBs.
    pub(super) offset: usize,
    /// The offset of the newest WQE.
    pub(super) last: usize,
    /// The sequence number after the last request that was signalled.
    pub(super) signaled_end: u64,
    /// The sequence number after the last request whose success gives a completion.
    pub(super) quiet_from: u64,
}

impl Producer {
    fn at(seq: u64, offset: usize) -> Self {
        let last = offset.wrapping_sub(WQEBB_BYTES);
        Self { seq, limit: 0, offset, last, signaled_end: seq, quiet_from: seq }
    }
}

/// All that a post reads or writes of its queue. A chain works on a copy, which the compiler can keep
/// in registers, and which can be dropped whole. So no call may get a cursor's address.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub(super) producer: Producer,
    pub(super) ring: Ring,
    /// The last place in the ring where the largest WQE ends before the ring does.
    pub(super) last_start: usize,
    /// Where the slot of a WQEBB at address 0 would be. A slot is half a WQEBB.
    slot_origin: *const Slot,
    context: NonNull<SendContext>,
    /// In a chain, `signaled_end` at its start. Otherwise above every sequence number.
    pub(super) chain_start: u64,
}

impl Cursor {
    /// The result does not borrow the cursor, and must not outlive its queue.
    #[inline(always)]
    pub(super) fn context<'q>(&self) -> &'q SendContext {
        // SAFETY: a cursor lies in its queue or in a chain that borrows it, and the queue keeps this.
        unsafe { self.context.as_ref() }
    }

    /// The slot of the WQEBB at `offset`.
    #[inline(always)]
    pub(super) fn slot(&self, offset: usize) -> &Slot {
        // SAFETY: that is a block of the ring.
        unsafe { self.slot_of(self.ring.block(offset)) }
    }

    /// # Safety
    /// `block` must be a WQEBB of the ring.
    #[inline(always)]
    unsafe fn slot_of(&self, block: *const u8) -> &Slot {
        // SAFETY: the queue's reservation keeps one slot for each WQEBB.
        unsafe { &*self.slot_origin.wrapping_byte_add(block.addr() / (WQEBB_BYTES / SLOT_BYTES)) }
    }

    /// `slots` must have one for each WQEBB of `ring`.
    fn slot_origin(ring: Ring, slots: SlotsView) -> *const Slot {
        slots.as_ptr().wrapping_byte_sub(ring.block(0).addr() / (WQEBB_BYTES / SLOT_BYTES))
    }

    /// Starts a request in a chain, which has checked the QP's state already.
    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        Writer {
            is_below_limit: self.producer.seq < self.producer.limit,
            cursor: self,
            via: Via::Peer,
        }
    }

    /// Fills the slot of a WQE of `bytes` with these flags, and moves the producer counter past it.
    ///
    /// # Safety
    /// The WQE must `start` in the ring at the producer counter, and the queue must have room for its request.
    #[inline(always)]
    pub(super) unsafe fn advance(
        &mut self,
        start: *const u8,
        bytes: usize,
        flags: CtrlFlags,
        metadata: Metadata,
        held: Held,
    ) {
        let Producer { seq, offset, quiet_from, .. } = self.producer;
        let is_quiet =
            !metadata.flags.contains(SlotFlags::SIGNALED) && !matches!(held, Held::Buffer(_));
        // SAFETY: this is the poster, and the slot is free since there is room.
        unsafe {
            self.slot_of(start).fill(
                seq,
                Metadata { quiet_from: quiet_from as u16, ..metadata },
                held,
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

    pub(crate) fn qpn(&self) -> u32 {
        self.context().queue().qpn
    }

    /// The offset after the WQE at `offset`.
    pub(super) fn after(&self, offset: usize) -> usize {
        offset + wqebbs(CtrlSeg::from_bytes(self.ring.load(offset)).ds()) * WQEBB_BYTES
    }

    pub(super) fn trace(&self, offset: usize) -> WqeTrace {
        let bytes =
            self.ring.to_vec(offset, CtrlSeg::from_bytes(self.ring.load(offset)).ds() * DS_BYTES);
        // SAFETY: this is the poster.
        let id = unsafe { self.slot(offset).metadata() }.id;
        WqeTrace { id, bytes, transport: self.context().transport }
    }
}

#[repr(C, align(64))]
struct Block(UnsafeCell<[u8; WQEBB_BYTES]>);

/// The part of a send queue that a post reads, or changes only on a rare path.
#[repr(C, align(64))]
pub(crate) struct SendContext {
    /// The QP's number, as it lies in the first word of a control segment.
    pub(super) qpn_bits: u64,
    /// The size of the largest WQE.
    pub(super) wqe_bytes: usize,
    pub(crate) domain: DomainId,
    /// That of the destinations that need no more thought. On verbs, none has it.
    pub(super) direct_origin: Origin,
    /// That of the destinations that this QP makes.
    pub(super) origin: Origin,
    /// Every queue takes one SGE, and these types let a list of one skip the test.
    pub(super) sges: NonZeroUsize,
    pub(super) read_sges: NonZeroUsize,
    /// On verbs, requests refer to the provider's objects.
    pub(crate) is_verbs: bool,
    pub(crate) takes_scatter: bool,
    pub(super) transport: Transport,
    pub(crate) limits: SendLimits,
    pub(crate) reservation: Reservation,
    /// Only a CQE frees slots, so one request in this many is signalled whether asked or not.
    pub(super) signal_interval: Cell<u64>,
    /// The request that follows the newest UMR.
    pub(super) after_umr: Cell<Option<u64>>,
    /// The requests before this have taken a credit.
    pub(super) credit_end: Cell<u64>,
    /// The real room of the request whose own is [`DEFERRED`](super::wqe::DEFERRED), and its first fault.
    pub(super) deferred_room: Cell<i64>,
    pub(super) fault: Cell<Option<PostError>>,
    /// Room for the largest WQE.
    staging: Box<[Block]>,
}

impl SendContext {
    #[inline(always)]
    pub(crate) fn queue(&self) -> &Arc<WorkQueue> {
        &self.reservation.queue
    }

    #[inline(always)]
    pub(super) fn staging(&self) -> *mut u8 {
        self.staging.as_ptr().cast_mut().cast()
    }
}

pub(crate) struct SendQueue {
    pub(super) cursor: Cursor,
    pub(super) ringing: Ringing,
    /// The context has these too, but further away.
    state: Arc<SharedState>,
    pub(super) queue: Arc<WorkQueue>,
    /// Where [`SendQueue::offset_of`] last ended.
    found: Cell<usize>,
    /// The sequence number of the first request since the last reset.
    first: u64,
    /// Not a `Box`, which would claim to be the only way there.
    context: Arc<SendContext>,
}

// SAFETY: the cursor points to what the queue keeps, and the context has no other owner.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// The reservation's queue must have a slot for each WQEBB of `ring`.
    pub(crate) fn new(
        ring: Ring,
        ringer: Ringer,
        reservation: Reservation,
        limits: SendLimits,
        transport: Transport,
        domain: DomainId,
    ) -> Self {
        let ((slots, len), queue) = (reservation.slots(), reservation.queue.clone());
        assert!(
            limits.ring_bytes(reservation.depth as u32) <= ring.size(),
            "a full queue must fit in its ring"
        );
        assert!(len * WQEBB_BYTES == ring.size(), "each WQEBB must have a slot");
        let alone = |inline, sges| SendLimits::largest_ds(transport, inline, sges);
        assert!(
            alone(limits.inline, 0).max(alone(0, limits.sges.max(limits.read_sges))) <= limits.ds,
            "a WQE must have room for each limit"
        );
        let [qpn_bits, _]: [u64; 2] =
            zerocopy::transmute!(CtrlSeg::new(Opcode::NOP, 0, queue.qpn, 0, CtrlFlags::empty(), 0));
        let is_verbs = matches!(ringer, Ringer::Verbs(_));
        // On verbs, nothing can stand in for the NOP that signals a raw QP's tail.
        let signals_all = reservation.takes_credits || transport == Transport::Ethernet && is_verbs;
        let mtu = if transport == Transport::Ud { limits.message } else { Origin::DC };
        #[allow(clippy::arc_with_non_send_sync)]
        let context = Arc::new(SendContext {
            qpn_bits,
            wqe_bytes: limits.ds * DS_BYTES,
            takes_scatter: queue.takes_scatter(),
            limits,
            domain,
            origin: Origin::new(domain, mtu),
            direct_origin: Origin::new(domain, if is_verbs { 0 } else { mtu }),
            sges: NonZeroUsize::new(limits.sges).unwrap_or(NonZeroUsize::MIN),
            read_sges: NonZeroUsize::new(limits.read_sges).unwrap_or(NonZeroUsize::MIN),
            is_verbs,
            signal_interval: (if signals_all { 1 } else { reservation.depth.div_ceil(2) }).into(),
            reservation,
            transport,
            after_umr: None.into(),
            credit_end: 0.into(),
            deferred_room: 0.into(),
            fault: None.into(),
            staging: (0..wqebbs(limits.ds)).map(|_| Block([0; WQEBB_BYTES].into())).collect(),
        });
        let (producer, first) = (Producer::at(queue.head(), 0), queue.head());
        let cursor = Cursor {
            producer,
            ring,
            last_start: ring.size() - limits.ring_bytes(1),
            slot_origin: Cursor::slot_origin(ring, slots),
            context: NonNull::from(&*context),
            chain_start: u64::MAX,
        };
        let (ringing, state) = (Ringing::new(ringer), queue.state.clone());
        Self { cursor, ringing, state, queue, found: 0.into(), first, context }
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &SendContext {
        &self.context
    }

    /// The sequence number of the next request.
    #[inline(always)]
    pub(crate) fn seq(&self) -> u64 {
        self.cursor.producer.seq
    }

    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        let Producer { seq, limit, .. } = self.cursor.producer;
        Writer {
            is_below_limit: self.state.admits(seq, limit),
            cursor: &mut self.cursor,
            via: Via::Peer,
        }
    }

    /// Lets `build` post through a copy of the cursor, and keeps what it posted unless it fails. Then
    /// `undone` gets its error, and the buffers that the requests had taken.
    #[inline(always)]
    pub(crate) fn chain<V, E: From<PostError>>(
        &mut self,
        build: impl FnOnce(&mut Cursor) -> Result<V, E>,
        undone: impl FnOnce(E, Option<Buffer>) -> E,
    ) -> Result<V, E> {
        /// Takes the requests back if `build` panics.
        struct Undo<'q>(&'q mut SendQueue);

        impl Drop for Undo<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.undo();
            }
        }

        if !self.state.is(QpState::Ready) {
            return refuse(PostError::WrongState(self.state.get()).into());
        }
        let mut cursor = Cursor { chain_start: self.cursor.producer.signaled_end, ..self.cursor };
        let undo = Undo(self);
        let result = build(&mut cursor);
        std::mem::forget(undo);
        match result {
            Ok(value) => {
                self.cursor.producer = cursor.producer;
                Ok(value)
            }
            Err(error) => Err(undone(error, self.undo())),
        }
    }

    /// Takes back the requests that were written beyond the cursor, and gives their buffers as one list.
    #[cold]
    #[inline(never)]
    fn undo(&mut self) -> Option<Buffer> {
        let (cursor, Producer { seq: first, mut offset, .. }) = (self.cursor, self.cursor.producer);
        self.context.give_back(first);
        self.cursor.producer.limit = 0;
        let taken = (first..).map_while(|seq| {
            let slot = Some(cursor.slot(offset)).filter(|slot| slot.seq() == seq)?;
            slot.clear();
            offset = cursor.after(offset);
            // SAFETY: the slot is the poster's, and what is in it was never rung.
            Some(unsafe { slot.take_buffer() })
        });
        Buffer::join_all(taken.flatten())
    }

    /// From now on, every request is signalled.
    pub(crate) fn signal_each(&mut self) {
        self.context.signal_interval.set(1);
        self.cursor.producer.limit = 0;
    }

    /// Whether no CQE is due for the newest request.
    pub(crate) fn has_unsignaled_tail(&self) -> bool {
        self.cursor.producer.signaled_end < self.seq() && self.outstanding() > 0
    }

    /// Posts a NOP whose CQE gives no completion. On DC it goes where the request before it went.
    pub(crate) fn post_hidden_nop(&mut self) -> Result<(), PostError> {
        let Cursor { ring, producer, .. } = self.cursor;
        let av = [1, 2, 3].map(|ds| ring.load(producer.last.wrapping_add(ds * DS_BYTES)));
        let path = Path { av, origin: self.context.origin, mtu: 0 };
        let via = if self.context.transport == Transport::Dc { Via::Dc(&path) } else { Via::Peer };
        self.writer().via(via).nop().post_hidden()
    }

    /// Where in the ring the request `seq` starts, which has not been retired. The search is quickest
    /// for requests in the order of posting.
    fn offset_of(&self, seq: u64) -> usize {
        let blocks =
            (self.found.get()..).step_by(WQEBB_BYTES).take(self.cursor.ring.size() / WQEBB_BYTES);
        let mut found = blocks.filter(|&offset| self.cursor.slot(offset).seq() == seq);
        self.found.set(found.next().unwrap_or(0));
        self.found.get()
    }

    /// The producer counter at the request `seq`, which has not been retired, or is the next.
    pub(crate) fn counter_at(&self, seq: u64) -> u16 {
        match seq == self.seq() {
            true => counter(self.cursor.producer.offset),
            false => CtrlSeg::from_bytes(self.cursor.ring.load(self.offset_of(seq))).index(),
        }
    }

    /// Notes that verbs refused to post the request `seq`, and gives the failure that it will be.
    pub(crate) fn note_rejected(&self, seq: u64) -> Failure {
        // SAFETY: this is the poster.
        self.queue.reject(seq, unsafe { self.cursor.slot(self.offset_of(seq)).metadata() })
    }

    /// Prepares for the QP's reset, which puts the device's counter back to 0. What was never rung
    /// goes to the poller too, to be flushed.
    pub(crate) fn rewind(&mut self) {
        self.restart_at(0);
    }

    pub(crate) fn restart_at(&mut self, offset: usize) {
        let seq = self.seq();
        self.context.give_back(seq);
        self.context.after_umr.set(None);
        (self.cursor.producer, self.ringing.rung, self.first) =
            (Producer::at(seq, offset), offset, seq);
        self.queue.set_head(seq);
    }

    /// Has the rewound queue flushed, and makes it ready for new requests. Gives the CQ index where
    /// its old CQEs end.
    pub(crate) fn renew(&mut self) -> u64 {
        let floor = self.context.reservation.renew();
        self.cursor.slot_origin =
            Cursor::slot_origin(self.cursor.ring, self.context.reservation.slots().0);
        floor
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.context.reservation.outstanding(self.seq()) as usize
    }

    pub(crate) fn free(&self) -> usize {
        self.context
            .reservation
            .free(self.seq(), self.context.credit_end.get().saturating_sub(self.seq()))
    }

    pub(crate) fn counters(&self) -> QueueCounters {
        self.context.reservation.counters(self.seq(), self.ringing.doorbells)
    }

    /// Leaves out those from before a reset, which may have been overwritten.
    pub(crate) fn outstanding_wqes(&self) -> Vec<WqeTrace> {
        let (cursor, live) = (&self.cursor, self.queue.tail().max(self.first)..self.seq());
        let blocks =
            (cursor.producer.offset..).step_by(WQEBB_BYTES).take(cursor.ring.size() / WQEBB_BYTES);
        blocks
            .filter(|&offset| live.contains(&cursor.slot(offset).seq()))
            .map(|offset| cursor.trace(offset))
            .collect()
    }
}
