//! A send queue's state, and its doorbell.

use std::cell::Cell;

use std::sync::Arc;

use mlx5_hwdefs::{
    Be32, CtrlFlags, CtrlSeg, DS_BYTES, InlineSeg, Opcode, Transport, WQEBB_BYTES, wqebbs,
};

use super::wqe::Poster;
use crate::atomics::AtomicReplies;
use crate::dma::{DoorbellRecord, Ring};
use crate::domain::DomainId;
use crate::fallback::{Rejected, SendTranslator};
use crate::health::Health;
use crate::ledger::{Ledger, Marks, Record};
use crate::mmio::{BlueFlame, Half, Register};
use crate::slots::View;
use crate::trace::Tracer;
use crate::window::Window;
use crate::{PostError, QpState, QueueCounters, WqeTrace};

/// What one request may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendLimits {
    pub(crate) inline: usize,
    pub(crate) sges: usize,
    pub(crate) read_sges: usize,
    pub(crate) sges_after_header: usize,
    /// The ring has room for the queue's depth in WQEs of this size, so only requests are counted.
    pub(crate) ds: usize,
    /// Below 2^31. For datagrams, the MTU.
    pub(crate) message: u32,
    pub(crate) atomics: AtomicReplies,
}

impl SendLimits {
    /// The most ds before a WQE's data: control, and a remote address or an address vector.
    pub(crate) fn prefix_ds(transport: Transport) -> usize {
        if transport == Transport::Ud { 4 } else { 2 }
    }

    /// The size of a WQE with `inline` bytes and then `sges` pointers, or of an atomic.
    pub(crate) fn largest_ds(transport: Transport, inline: usize, sges: usize) -> usize {
        let inline_ds = if inline == 0 { 0 } else { InlineSeg::ds(inline) };
        (Self::prefix_ds(transport) + inline_ds + sges).max(WQEBB_BYTES / DS_BYTES)
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.atomics != AtomicReplies::None
    }

    /// The bytes of ring that `depth` requests can take.
    pub(crate) fn ring_bytes(&self, depth: u32) -> usize {
        depth as usize * wqebbs(self.ds) * WQEBB_BYTES
    }
}

/// What posting changes. A chain works on a copy, and so can be dropped whole.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The position of the next request.
    pub(crate) position: u64,
    /// The position after the last request that was signalled.
    pub(super) signaled_end: u64,
    /// The producer counter, in WQEBBs.
    pub(crate) counter: u16,
}

/// What every request reads, by value, so that a chain loads it once.
#[derive(Clone, Copy)]
pub(super) struct Lane<'q> {
    pub(super) ring: Ring,
    pub(super) records: View<'q, Record>,
    /// The start of a control segment that has only the QP's number.
    pub(super) qpn_bits: u64,
    pub(super) max_inline: usize,
}

/// What a chain shares with its queue.
pub(crate) struct SendRing {
    ring: Ring,
    qpn_bits: u64,
    /// The first position that is not known to have room.
    pub(crate) limit: Cell<u64>,
    pub(crate) limits: SendLimits,
    pub(super) domain: DomainId,
    /// Only a CQE frees slots, so one request in this many is signalled whether asked or not.
    pub(super) signal_interval: u64,
    pub(super) borrows_destinations: bool,
    pub(super) health: Arc<Health>,
    pub(crate) window: Window,
    transport: Transport,
}

impl SendRing {
    pub(crate) fn new(
        ring: Ring,
        window: Window,
        limits: SendLimits,
        transport: Transport,
        domain: DomainId,
    ) -> Self {
        assert!(
            limits.ring_bytes(window.depth as u32) <= ring.size(),
            "a full queue must fit in its ring"
        );
        let signal_interval = if window.takes_credits { 1 } else { window.depth.div_ceil(2) };
        let health = window.ledger.health.clone();
        let qpn = CtrlSeg::new(Opcode::NOP, 0, window.ledger.key.qpn(), 0, CtrlFlags::empty(), 0);
        let borrows_destinations = window.cq.pump.is_some();
        Self {
            ring,
            qpn_bits: u128::from_le_bytes(qpn.to_bytes()) as u64,
            limit: Cell::new(0),
            limits,
            domain,
            signal_interval,
            borrows_destinations,
            health,
            window,
            transport,
        }
    }

    #[inline(always)]
    pub(super) fn ledger(&self) -> &Ledger {
        &self.window.ledger
    }

    #[inline(always)]
    pub(super) fn lane(&self) -> Lane<'_> {
        let Self { ring, qpn_bits, .. } = *self;
        Lane { ring, records: self.ledger().records(), qpn_bits, max_inline: self.limits.inline }
    }

    /// Raises the limit above `position`.
    #[cold]
    #[inline(never)]
    pub(super) fn make_room(&self, position: u64) -> Result<(), PostError> {
        self.check_state()?;
        self.limit.set(self.window.extend(position)?);
        Ok(())
    }

    /// Gives up the room from `position` on.
    pub(super) fn shrink_to(&self, position: u64) {
        self.limit.set(self.window.shrink(position, self.limit.get()));
    }

    #[inline(always)]
    pub(super) fn check_state(&self) -> Result<(), PostError> {
        if self.health.is(QpState::Ready) {
            Ok(())
        } else {
            Err(PostError::WrongState(self.health.state()))
        }
    }

    fn wqe_at(&self, position: u64) -> WqeTrace {
        let offset = bytes(self.ledger().tag(position).counter());
        let bytes =
            self.ring.to_vec(offset, CtrlSeg::from_bytes(self.ring.load(offset)).ds() * DS_BYTES);
        WqeTrace { id: self.ledger().id(position), bytes, transport: self.transport }
    }
}

/// Where an mlx5 send queue is rung.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    pub(crate) record: DoorbellRecord,
    pub(crate) register: Register,
}

impl Doorbell {
    fn shortcut(self) -> Option<(DoorbellRecord, BlueFlame)> {
        Some((self.record, self.register.blueflame()?))
    }
}

pub(crate) struct SendQueue {
    pub(crate) cursor: Cursor,
    /// The producer counter at the last doorbell.
    pub(crate) rung: u16,
    doorbells: u64,
    /// The doorbell, if it has BlueFlame and nothing is traced.
    shortcut: Option<(DoorbellRecord, BlueFlame)>,
    pub(crate) ring: SendRing,
    doorbell: Option<Doorbell>,
    translator: Option<Box<SendTranslator>>,
    tracer: Option<Tracer<WqeTrace>>,
}

impl SendQueue {
    /// It needs a doorbell or a translator.
    pub(crate) fn new(
        ring: SendRing,
        doorbell: Option<Doorbell>,
        translator: Option<SendTranslator>,
    ) -> Self {
        let (cursor, translator) = (Cursor::default(), translator.map(Box::new));
        Self {
            cursor,
            rung: 0,
            doorbells: 0,
            shortcut: doorbell.and_then(Doorbell::shortcut),
            ring,
            doorbell,
            translator,
            tracer: None,
        }
    }

    #[inline(always)]
    pub(crate) fn poster(&mut self) -> Poster<'_> {
        Poster { cursor: &mut self.cursor, queue: &self.ring, lane: self.ring.lane(), room: None }
    }

    /// Hands the device every request posted since the last call.
    #[inline(always)]
    pub(crate) fn ring(&mut self, half: &mut Half) -> Result<(), Rejected> {
        let blocks = self.cursor.counter.wrapping_sub(self.rung);
        match self.shortcut {
            // The commonest case needs no look at a record: one block is one WQE.
            Some((record, register)) if blocks == 1 => {
                let first = self.publish(record);
                register.ring_block(half, self.ring.ring, bytes(first));
            }
            _ if blocks == 0 => {}
            _ if self.tracer.is_some() => return self.ring_traced(half),
            _ => match self.doorbell {
                Some(doorbell) => self.ring_doorbell(doorbell, half),
                None => return self.ring_verbs(),
            },
        }
        Ok(())
    }

    /// The poller must have the records before the device can complete them. Gives the counter of
    /// the first new WQE.
    #[inline(always)]
    fn hand_over(&mut self) -> u16 {
        let Cursor { position, counter, .. } = self.cursor;
        self.ring.ledger().set_head(position);
        std::mem::replace(&mut self.rung, counter)
    }

    /// As [`SendQueue::hand_over`], and then to the device too.
    #[inline(always)]
    fn publish(&mut self, record: DoorbellRecord) -> u16 {
        let (counter, first) = (self.cursor.counter, self.hand_over());
        self.doorbells += 1;
        record.publish(Be32::new(counter.into()));
        first
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, Doorbell { record, register }: Doorbell, half: &mut Half) {
        let Cursor { position, counter, .. } = self.cursor;
        let (last, first) = (self.ring.ledger().tag(position - 1).counter(), self.publish(record));
        register.ring(
            half,
            self.ring.ring,
            bytes(last),
            bytes(counter.wrapping_sub(last)),
            last == first,
        );
    }

    #[inline(always)]
    fn ring_verbs(&mut self) -> Result<(), Rejected> {
        let new = self.ring.ledger().head()..self.cursor.position;
        self.doorbells += 1;
        let first = self.hand_over();
        self.translator.as_mut().map_or(Ok(()), |translator| translator.post(first, new))
    }

    #[cold]
    #[inline(never)]
    fn ring_traced(&mut self, half: &mut Half) -> Result<(), Rejected> {
        if let Some(tracer) = &mut self.tracer {
            let new = self.ring.ledger().head()..self.cursor.position;
            new.for_each(|position| tracer(&self.ring.wqe_at(position)));
        }
        let Some(doorbell) = self.doorbell else { return self.ring_verbs() };
        self.ring_doorbell(doorbell, half);
        Ok(())
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<WqeTrace>>) {
        self.shortcut = self.doorbell.filter(|_| tracer.is_none()).and_then(Doorbell::shortcut);
        self.tracer = tracer;
    }

    /// Prepares for the QP's reset, which puts the device's counter back to 0. What was never rung
    /// goes to the poller too, to be flushed.
    pub(crate) fn rewind(&mut self) {
        self.hand_over();
        let position = self.cursor.position;
        self.ring.shrink_to(position);
        (self.cursor, self.rung) = (Cursor { position, signaled_end: position, counter: 0 }, 0);
    }

    pub(crate) fn has_blueflame(&self) -> bool {
        self.doorbell.and_then(Doorbell::shortcut).is_some()
    }

    /// Whether no CQE is due for the newest request.
    pub(crate) fn has_unsignaled_tail(&self) -> bool {
        self.cursor.signaled_end < self.cursor.position && self.outstanding() > 0
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.ring.window.outstanding(self.cursor.position) as usize
    }

    pub(crate) fn free(&self) -> usize {
        self.ring.window.free(self.cursor.position, self.ring.limit.get())
    }

    pub(crate) fn counters(&self) -> QueueCounters {
        self.ring.window.counters(self.cursor.position, self.doorbells)
    }

    /// Leaves out those from before a reset, which may have been overwritten.
    pub(crate) fn outstanding_wqes(&self) -> Vec<WqeTrace> {
        let ledger = self.ring.ledger();
        let live = (ledger.tail()..self.cursor.position)
            .filter(|&position| !ledger.tag(position).has(Marks::STALE));
        live.map(|position| self.ring.wqe_at(position)).collect()
    }
}

#[inline(always)]
fn bytes(blocks: u16) -> usize {
    usize::from(blocks) * WQEBB_BYTES
}
