//! The state of a send queue.

#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::num::NonZeroUsize;
use std::sync::Arc;

use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DS_BYTES, Opcode, Transport, WQEBB_BYTES, wqebbs};

use super::borrows::Notes;
use super::doorbell::DoorbellState;
use super::slot::{SLOT_BYTES, Slot, SlotFlags, SlotsView};
use super::{
    Path, PdAndMtu, QueueCounters, Reservation, SendBackend, SendLimits, SharedState, Via,
    WorkQueue, WqeTrace,
};
use crate::error::{Failure, PostError};
use crate::hw::Ring;
use crate::memory::{Buffer, DomainId};

/// Above every sequence number. An `Option` in its place would cost each chain another store.
const NO_CHAIN: u64 = u64::MAX;

/// The producer counter at an offset in the ring.
#[inline(always)]
pub(super) fn counter(offset: usize) -> u16 {
    (offset / WQEBB_BYTES) as u16
}

/// The fields of a send queue that a post changes.
#[derive(Clone, Copy)]
pub(super) struct Producer {
    /// The sequence number of the next request.
    pub(super) seq: u64,
    /// A request before this sequence number takes the fast path.
    pub(super) limit: u64,
    /// The bytes of ring that have been used since the last reset, in whole WQEBBs.
    pub(super) offset: usize,
    /// The offset of the newest WQE.
    pub(super) last: usize,
    /// The sequence number after the last request that was signalled.
    pub(super) signaled_end: u64,
    /// The sequence number after the last request whose success yields a completion.
    pub(super) quiet_from: u64,
}

impl Producer {
    fn at(seq: u64, offset: usize) -> Self {
        let last = offset.wrapping_sub(WQEBB_BYTES);
        Self { seq, limit: 0, offset, last, signaled_end: seq, quiet_from: seq }
    }
}

#[repr(C, align(64))]
struct Block(UnsafeCell<[u8; WQEBB_BYTES]>);

/// A send queue. The fields that every post uses come first, so that they share cache lines.
#[repr(C, align(64))]
pub(crate) struct SendQueue {
    pub(super) producer: Producer,
    pub(super) ring: Ring,
    /// The last place in the ring where the largest WQE ends before the ring does.
    pub(super) last_start: usize,
    /// Where the slot of a WQEBB at address 0 would be. A slot has half the size of a WQEBB, so a
    /// shift and an add find a WQEBB's slot.
    slot_base: *const Slot,
    pub(super) state: Arc<SharedState>,
    /// The QP's number, as it lies in the first word of a control segment.
    pub(super) qpn_bits: u64,
    /// The value in a destination that needs no further check. On verbs, no destination has it.
    pub(super) direct_pd_and_mtu: PdAndMtu,
    /// Copies of the limits. Every queue takes one SGE, and the nonzero type lets a list of one
    /// skip the test.
    pub(super) sges: NonZeroUsize,
    pub(super) read_sges: NonZeroUsize,
    pub(crate) domain: DomainId,
    pub(crate) limits: SendLimits,
    pub(crate) takes_scatter: bool,
    /// On verbs, requests refer to the provider's objects.
    pub(crate) is_verbs: bool,
    pub(super) transport: Transport,
    /// Dropped before `doorbell_state`, which on verbs owns the ring.
    pub(super) notes: Notes,
    pub(super) doorbell_state: DoorbellState,
    pub(crate) reservation: Reservation,
    /// The value in the destinations that this QP makes.
    pub(super) pd_and_mtu: PdAndMtu,
    /// The size of the largest WQE.
    pub(super) wqe_bytes: usize,
    /// In a chain, the producer at its start. Otherwise its `signaled_end` is [`NO_CHAIN`].
    pub(super) chain_start: Producer,
    /// Only a CQE frees slots, so one request in this many is signalled whether asked or not.
    pub(super) signal_interval: u64,
    /// The flags that such a request gains. With `SIGNALED` it yields a completion too.
    pub(super) forced_flags: SlotFlags,
    /// The request that follows the newest UMR.
    pub(super) after_umr: Option<u64>,
    /// The requests before this have taken a credit.
    pub(super) credit_end: Cell<u64>,
    /// The real `room` of a [`DEFERRED`](super::wqe::DEFERRED) request, and the request's first
    /// fault.
    pub(super) deferred_room: i64,
    pub(super) fault: Option<PostError>,
    /// The destination of a deferred datagram that the slow path must check, or null.
    pub(super) unchecked: *const Path,
    /// The staging area, which holds the largest WQE.
    staging: Box<[Block]>,
    /// Where [`SendQueue::offset_of`] last ended.
    found: Cell<usize>,
    /// The sequence number of the first request since the last reset.
    pub(super) first: u64,
}

// SAFETY: the slots are kept by the reservation, and only this queue's owner fills them.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// The reservation's queue must have a slot for each WQEBB of `ring`.
    pub(crate) fn new(
        ring: Ring,
        backend: SendBackend,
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
        let is_verbs = matches!(backend, SendBackend::Verbs(_));
        // On verbs, nothing can stand in for the NOP that signals a raw QP's tail.
        let signals_all = reservation.takes_credits || transport == Transport::Ethernet && is_verbs;
        let mtu = if transport == Transport::Ud { limits.message } else { PdAndMtu::DC };
        let producer = Producer::at(queue.head(), 0);
        Self {
            producer,
            ring,
            last_start: ring.size() - limits.ring_bytes(1),
            slot_base: Self::slot_base(ring, slots),
            state: queue.state.clone(),
            qpn_bits,
            direct_pd_and_mtu: PdAndMtu::new(domain, if is_verbs { 0 } else { mtu }),
            sges: NonZeroUsize::new(limits.sges).unwrap_or(NonZeroUsize::MIN),
            read_sges: NonZeroUsize::new(limits.read_sges).unwrap_or(NonZeroUsize::MIN),
            domain,
            limits,
            takes_scatter: queue.takes_scatter(),
            is_verbs,
            transport,
            doorbell_state: DoorbellState::new(backend),
            notes: Notes::new(&queue, ring, reservation.shared_slots()),
            pd_and_mtu: PdAndMtu::new(domain, mtu),
            wqe_bytes: limits.ds * DS_BYTES,
            chain_start: Producer { signaled_end: NO_CHAIN, ..producer },
            signal_interval: if signals_all { 1 } else { reservation.depth.div_ceil(2) },
            forced_flags: SlotFlags::empty(),
            after_umr: None,
            credit_end: 0.into(),
            deferred_room: 0,
            fault: None,
            unchecked: std::ptr::null(),
            staging: (0..wqebbs(limits.ds)).map(|_| Block([0; WQEBB_BYTES].into())).collect(),
            found: 0.into(),
            first: producer.seq,
            reservation,
        }
    }

    #[inline(always)]
    pub(crate) fn queue(&self) -> &Arc<WorkQueue> {
        &self.reservation.queue
    }

    #[inline(always)]
    pub(super) fn staging(&self) -> *mut u8 {
        self.staging.as_ptr().cast_mut().cast()
    }

    /// The sequence number of the next request.
    #[inline(always)]
    pub(crate) fn seq(&self) -> u64 {
        self.producer.seq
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
    pub(super) unsafe fn slot_of(&self, block: *const u8) -> &Slot {
        // SAFETY: the queue's reservation keeps one slot for each WQEBB.
        unsafe { &*self.slot_base.wrapping_byte_add(block.addr() / (WQEBB_BYTES / SLOT_BYTES)) }
    }

    /// `slots` must have one for each WQEBB of `ring`.
    fn slot_base(ring: Ring, slots: SlotsView) -> *const Slot {
        slots.as_ptr().wrapping_byte_sub(ring.block(0).addr() / (WQEBB_BYTES / SLOT_BYTES))
    }

    fn ctrl_at(&self, offset: usize) -> CtrlSeg {
        CtrlSeg::from_bytes(self.ring.load(offset))
    }

    /// The offset of each WQEBB of the ring, once, from `start` on.
    fn blocks_from(&self, start: usize) -> impl Iterator<Item = usize> {
        (start..).step_by(WQEBB_BYTES).take(self.ring.size() / WQEBB_BYTES)
    }

    /// The offset after the WQE at `offset`.
    pub(super) fn after(&self, offset: usize) -> usize {
        offset + wqebbs(self.ctrl_at(offset).ds()) * WQEBB_BYTES
    }

    pub(super) fn trace(&self, offset: usize) -> WqeTrace {
        let bytes = self.ring.to_vec(offset, self.ctrl_at(offset).ds() * DS_BYTES);
        // SAFETY: this thread is the poster.
        let id = unsafe { self.slot(offset).metadata() }.id;
        WqeTrace { id, bytes, transport: self.transport }
    }

    /// Lets `build` post, and keeps the requests unless `build` fails. In that case `undone` gets
    /// the error, and the buffers that the requests had taken. `build` must not ring.
    #[inline(always)]
    pub(crate) fn chain<V, E: From<PostError>>(
        &mut self,
        build: impl FnOnce(&mut Self) -> Result<V, E>,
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

        self.state.check_ready()?;
        self.chain_start = self.producer;
        let undo = Undo(self);
        let result = build(undo.0);
        std::mem::forget(undo);
        match result {
            Ok(value) => {
                self.chain_start.signaled_end = NO_CHAIN;
                Ok(value)
            }
            Err(error) => Err(undone(error, self.undo())),
        }
    }

    /// Takes back the requests of the chain, and returns their buffers as one list.
    #[cold]
    #[inline(never)]
    fn undo(&mut self) -> Option<Buffer> {
        let (requests, mut offset) = (self.chain_start.seq..self.seq(), self.chain_start.offset);
        self.release_from(requests.start);
        self.producer = Producer { limit: 0, ..self.chain_start };
        self.chain_start.signaled_end = NO_CHAIN;
        self.end_unposted_borrows();
        Buffer::join_all(requests.filter_map(|_| {
            let slot = self.slot(offset);
            slot.clear();
            offset = self.after(offset);
            // SAFETY: the slot is the poster's, and what is in it was never rung.
            unsafe { slot.take_buffer() }
        }))
    }

    /// From now on, one request in `interval` is signalled whether asked or not.
    pub(crate) fn set_signal_interval(&mut self, interval: u64) {
        self.signal_interval = interval;
        self.producer.limit = 0;
    }

    /// From now on every request yields a completion, as with `sq_sig_all`.
    pub(crate) fn complete_all(&mut self) {
        self.forced_flags = SlotFlags::SIGNALED;
        self.set_signal_interval(1);
    }

    /// Whether no CQE is due for the newest request.
    pub(crate) fn has_unsignaled_tail(&self) -> bool {
        self.producer.signaled_end < self.seq() && self.outstanding() > 0
    }

    /// Posts a NOP whose CQE yields no completion. On DC the NOP goes where the request before it
    /// went.
    pub(crate) fn post_hidden_nop(&mut self) -> Result<(), PostError> {
        if self.transport == Transport::Ud {
            return self.writer().datagram_nop().post_hidden();
        }
        let Self { ring, producer, .. } = *self;
        let av = [1, 2, 3].map(|ds| ring.load(producer.last.wrapping_add(ds * DS_BYTES)));
        let path = Path::without_ah(av, self.pd_and_mtu, 0);
        let via = if self.transport == Transport::Dc { Via::Dc(&path) } else { Via::Peer };
        self.writer().via(via).nop().post_hidden()
    }

    /// The offset in the ring of the outstanding request `seq`. The search is quickest for requests
    /// in the order of posting.
    fn offset_of(&self, seq: u64) -> usize {
        let found =
            self.blocks_from(self.found.get()).find(|&offset| self.slot(offset).seq() == seq);
        self.found.set(found.unwrap_or(0));
        self.found.get()
    }

    /// The producer counter at the request `seq`, which is outstanding or the next.
    pub(crate) fn counter_at(&self, seq: u64) -> u16 {
        match seq == self.seq() {
            true => counter(self.producer.offset),
            false => self.ctrl_at(self.offset_of(seq)).index(),
        }
    }

    /// Notes that verbs refused to post the request `seq`, and returns the failure that the request
    /// will complete with.
    pub(crate) fn note_rejected(&self, seq: u64) -> Failure {
        // SAFETY: this thread is the poster.
        self.queue().reject(seq, unsafe { self.slot(self.offset_of(seq)).metadata() })
    }

    /// Prepares for the QP's reset, which puts the device's counter back to 0. Requests that were
    /// never rung go to the poller too, to be flushed.
    pub(crate) fn rewind(&mut self) {
        self.restart_at(0);
    }

    pub(crate) fn restart_at(&mut self, offset: usize) {
        let seq = self.seq();
        self.release_from(seq);
        self.end_unposted_borrows();
        self.after_umr = None;
        (self.producer, self.doorbell_state.rung, self.first) =
            (Producer::at(seq, offset), offset, seq);
        self.queue().set_head(seq);
    }

    /// Has the rewound queue flushed, and makes it ready for new requests. Returns the CQ index
    /// where its old CQEs end.
    pub(crate) fn renew(&mut self) -> u64 {
        let end = self.reservation.renew();
        self.slot_base = Self::slot_base(self.ring, self.reservation.slots().0);
        self.notes.show(self.ring, self.reservation.shared_slots());
        end
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.reservation.outstanding(self.seq()) as usize
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.reservation.free(self.seq(), self.credit_end.get().saturating_sub(self.seq()))
    }

    pub(crate) fn counters(&self) -> QueueCounters {
        self.reservation.counters(self.seq(), self.doorbell_state.doorbells)
    }

    /// The offsets of the outstanding WQEs, oldest first. Leaves out those from before a reset,
    /// which may have been overwritten.
    pub(super) fn outstanding_offsets(&self) -> impl Iterator<Item = usize> {
        let live = self.queue().tail().max(self.first)..self.seq();
        self.blocks_from(self.producer.offset)
            .filter(move |&offset| live.contains(&self.slot(offset).seq()))
    }

    pub(crate) fn outstanding_wqes(&self) -> Vec<WqeTrace> {
        self.outstanding_offsets().map(|offset| self.trace(offset)).collect()
    }
}
