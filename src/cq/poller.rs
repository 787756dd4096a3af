//! The fast path of polling: a CQE that completes the oldest request of its queue, with no error.

#![allow(unsafe_code)]

use std::sync::Arc;

use mlx5_hwdefs::doorbell::CQ_INDEX_MASK;
use mlx5_hwdefs::{Be32, Cqe, CqeFormat, CqeOpcode, CqeTail, OpOwn};

use super::mailbox::{Attention, Mailbox};
use super::slow::SlowPath;
use super::table::Table;
use crate::dma::{CqRing, DoorbellRecord};
use crate::ledger::{Direction, Key, Ledger, Tag};
use crate::{Buffer, Completion, Operation, Sender, mmio};

pub(crate) struct Poller {
    /// The consumer index.
    pub(super) index: u64,
    pub(super) ring: CqRing,
    pub(super) table: Table,
    /// Slots are freed as their CQEs are read, but the device hears of it only after this many. The
    /// ring is larger than its account by as much.
    batch: usize,
    /// The requests retired, less the CQEs consumed, as far as they hold credits.
    pub(super) credit_bias: u64,
    /// Absent on verbs.
    record: Option<DoorbellRecord>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) slow: SlowPath,
}

impl Poller {
    pub(crate) fn new(mailbox: Arc<Mailbox>, record: Option<DoorbellRecord>, batch: usize) -> Self {
        let (ring, table, slow) = (mailbox.ring, Table::with_room_for(0), SlowPath::default());
        Self { index: 0, ring, table, batch, credit_bias: 0, record, mailbox, slow }
    }

    pub(crate) fn index(&self) -> u64 {
        self.index
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self, max: usize, mut handle: impl FnMut(Completion)) -> usize {
        let max = max.min(self.batch);
        let mut fast = true;
        if !self.mailbox.attention().is_empty() {
            fast = self.prepare(max);
        } else if !self.ring.is_ready(self.index) {
            return 0;
        }
        let mut done = 0;
        loop {
            if fast {
                let (count, blocked) = self.run(max - done, &mut handle);
                done += count;
                if !blocked {
                    return done;
                }
            }
            match if done < max { self.step() } else { None } {
                Some(completion) => handle(completion),
                None => return done,
            }
            done += 1;
        }
    }

    /// Handles up to `max` plain CQEs. Gives their number, and whether it met one that is not.
    #[inline(always)]
    fn run(&mut self, max: usize, handle: &mut impl FnMut(Completion)) -> (usize, bool) {
        let (ring, start) = (self.ring, self.index);
        let mut run = Run { index: start, poller: self };
        let (end, mut blocked) = (start + max as u64, false);
        while run.index != end {
            let (tail, table) = (ring.tail(run.index), &run.poller.table);
            let completion = if tail.op_own
                == OpOwn::new(CqeOpcode::REQ, CqeFormat::Plain, false, ring.lap(run.index))
            {
                plain_send(table, tail)
            } else if tail.op_own.is_ready(run.index as u32, ring.entries()) {
                // SAFETY: the entry is ready, and is released only when `run` drops.
                plain_receive(table, tail, unsafe { ring.load(run.index) })
            } else {
                break;
            };
            let Some(completion) = completion else {
                blocked = true;
                break;
            };
            run.index += 1;
            handle(completion);
        }
        ((run.index - start) as usize, blocked)
    }

    /// Gives whether the fast path may be used.
    #[inline(never)]
    fn prepare(&mut self, max: usize) -> bool {
        self.fetch(max);
        !self.mailbox.attention().intersects(Attention::NOTICES | Attention::TRACE)
    }

    /// Whether the next CQE is ready. On verbs, an empty ring first gets up to `max` more.
    pub(super) fn fetch(&self, max: usize) -> bool {
        if let Some(pump) = self.mailbox.pump.as_ref().filter(|_| !self.ring.is_ready(self.index)) {
            pump.run(&self.mailbox, max);
        }
        self.ring.is_ready(self.index)
    }

    /// Releases the entries before `index`.
    #[inline(always)]
    pub(super) fn advance(&mut self, index: u64) {
        self.index = index;
        // Before the device can reuse an entry, so that `Mailbox::produced` can tell when it has.
        self.mailbox.account.publish(index, index.wrapping_add(self.credit_bias));
        if let Some(record) = self.record {
            mmio::to_device_barrier();
            record.release(Be32::new(index as u32 & CQ_INDEX_MASK));
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}

/// Keeps the consumer index in a register, and stores it even if the handler panics.
struct Run<'a> {
    index: u64,
    poller: &'a mut Poller,
}

impl Drop for Run<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.poller.advance(self.index);
    }
}

/// The oldest outstanding request of the queue `key`, if that is at its home in the table.
#[inline(always)]
fn oldest(table: &Table, key: Key) -> Option<(&Ledger, u64, Tag)> {
    let ledger = table.home(key);
    let position = ledger.tail();
    (ledger.key == key && position != ledger.head())
        .then(|| (ledger, position, ledger.tag(position)))
}

#[inline(always)]
fn plain_send(table: &Table, tail: CqeTail) -> Option<Completion> {
    mmio::from_device_barrier();
    let (ledger, position, tag) = oldest(table, Key::new(tail.qpn(), Direction::Send))?;
    if !tag.is_plain(tail.wqe_counter.get()) {
        return None;
    }
    // SAFETY: the record is the poller's, and the device has completed its request.
    let completion =
        sent(tail.qpn(), ledger.id(position), tag, unsafe { ledger.take_buffer(position, tag) });
    ledger.set_tail(position + 1);
    Some(completion)
}

#[inline(always)]
fn plain_receive(table: &Table, tail: CqeTail, cqe: Cqe) -> Option<Completion> {
    let (ledger, position, tag) = oldest(table, Key::new(tail.qpn(), Direction::Recv))?;
    let is_plain = tail.op_own.opcode().is_receive()
        && tail.op_own.format() == CqeFormat::Plain
        && tag.is_plain(tail.wqe_counter.get() & ledger.counter_mask)
        && fits(&cqe, tag, ledger.grh_bytes);
    if !is_plain {
        return None;
    }
    // SAFETY: the record is the poller's, and the device has completed its request.
    let completion = received(&cqe, ledger.id(position), ledger.grh_bytes, unsafe {
        ledger.take_buffer(position, tag)
    });
    ledger.set_tail(position + 1);
    Some(completion)
}

/// Whether a receive CQE's byte count is one that the receive could have taken.
#[inline(always)]
pub(super) fn fits(cqe: &Cqe, tag: Tag, grh_bytes: u32) -> bool {
    let capacity =
        if cqe.op_own.opcode() == CqeOpcode::RESP_WRITE_IMM { u32::MAX } else { tag.len() };
    (grh_bytes..=capacity).contains(&cqe.byte_cnt.get())
}

#[inline(always)]
pub(super) fn sent(qpn: u32, id: u64, tag: Tag, buffer: Option<Buffer>) -> Completion {
    Completion {
        id,
        qpn,
        operation: tag.operation(),
        len: tag.len(),
        immediate: None,
        sender: None,
        failure: None,
        buffer,
    }
}

/// The CQE must [fit](fits).
#[inline(always)]
pub(super) fn received(
    cqe: &Cqe,
    id: u64,
    grh_bytes: u32,
    mut buffer: Option<Buffer>,
) -> Completion {
    let (opcode, bytes) = (cqe.op_own.opcode(), cqe.byte_cnt.get());
    let is_write = opcode == CqeOpcode::RESP_WRITE_IMM;
    if let Some(buffer) = &mut buffer {
        buffer.set_filled(if is_write { 0 } else { bytes }, grh_bytes);
    }
    Completion {
        id,
        qpn: cqe.qpn(),
        operation: if is_write { Operation::ReceiveWrite } else { Operation::Receive },
        len: bytes - grh_bytes,
        immediate: (is_write || opcode == CqeOpcode::RESP_SEND_IMM)
            .then(|| cqe.imm_inval_pkey.get()),
        sender: (grh_bytes != 0).then(|| Sender::new(cqe)),
        failure: None,
        buffer,
    }
}
