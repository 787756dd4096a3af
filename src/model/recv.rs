//! A real RQ or SRQ, and the device that reads it.

use std::sync::Arc;

use mlx5_hwdefs::doorbell::DBREC_RECV;
use mlx5_hwdefs::{Be32, CqeOpcode, DS_BYTES, DataSeg, GRH_BYTES, SrqNextSeg, Syndrome};

use super::books::{Books, Outcome, Posted, check_refusal};
use super::cq::{Cq, noisy_cqe};
use super::plain::{self, Plain};
use super::{Dice, world::Owner};
use crate::domain::DomainId;
use crate::ledger::{Direction, Key, Ledger};
use crate::recv::srq::srq_ledger;
use crate::recv::{Publisher, RecvLayout, RecvQueue};
use crate::window::Window;
use crate::{Buffer, Operation, PostError, Refused, Sge};

#[derive(Clone, Copy)]
pub(super) struct RecvShape {
    pub(super) depth: u32,
    pub(super) sges: usize,
    pub(super) scatters: bool,
    /// The first position, and the device's first counter.
    pub(super) start: (u64, u16),
}

impl RecvShape {
    pub(super) fn roll(dice: &mut Dice) -> Self {
        let (depth, sges) = (dice.pick(&[3, 1, 2, 4, 7]), dice.within(1..=4));
        let position = dice.before_wrap(&[0, 16, 32]);
        let start = (position, dice.before_wrap(&[0, 16, 16]).min(position) as u16);
        Self { depth, sges, scatters: dice.one_in(2), start }
    }
}

struct InFlight {
    entry: Posted,
    /// Without its empty entries.
    list: Vec<Sge>,
    /// Its place in the ring, and what was there when it was published.
    index: u16,
    wqe: Vec<u8>,
}

pub(super) struct Receiver {
    pub(super) driver: RecvQueue,
    queue: usize,
    shape: RecvShape,
    domain: DomainId,
    /// Those that the device has not consumed, of which it knows the first `published`.
    requests: Vec<InFlight>,
    published: usize,
    /// The device's count of posts, and the entry that it reads next.
    counter: u16,
    next: u16,
    ring: Plain,
    record: Plain,
}

impl Receiver {
    /// Makes the RQ of `owner`, or else an SRQ. Gives `None` if the CQ has no room for it.
    pub(super) fn open(
        books: &mut Books,
        cq: &Cq,
        owner: Option<&Owner>,
        shape: RecvShape,
    ) -> Option<Self> {
        let (RecvShape { depth, sges, start: (position, counter), .. }, linked) =
            (shape, owner.is_none());
        let targets = if shape.scatters { sges } else { 0 };
        let ledger = match owner {
            Some(owner) => owner.recv_ledger(depth as usize, targets),
            None => srq_ledger(depth as usize, targets),
        };
        ledger.set_tail(position);
        ledger.set_head(position);
        let (entries, stride) = (ledger.slots(), RecvLayout::stride_for(sges, linked));
        let window = Window::open(&cq.mailbox, ledger, depth).ok().map(Arc::new);
        let queue = books.open(depth.into(), cq.shape.credits && !linked, position);
        assert_eq!(window.is_some(), queue.is_some());

        let (ring, record) = (Plain::new(entries as usize * stride, 0xa5), Plain::new(8, 0));
        // SAFETY: the memory is kept beside the queue, and dropped after it.
        let (view, publisher) =
            unsafe { (ring.ring(), Publisher::Direct(record.record(DBREC_RECV))) };
        let (layout, domain) =
            (RecvLayout { ring: view, stride, linked, sges }, DomainId::unique());
        assert!(layout.holds(entries as usize));
        let mut driver = RecvQueue::new(layout, window?, publisher, domain);
        (driver.position, driver.limit) = (position, position);
        driver.origin = position - u64::from(counter);
        let next = if linked { (position % entries) as u16 } else { counter };
        let (queue, requests) = (queue?, Vec::new());
        Some(Self {
            driver,
            queue,
            shape,
            domain,
            requests,
            published: 0,
            counter,
            next,
            ring,
            record,
        })
    }

    /// Posts a batch. `qpn` is 0 for an SRQ.
    pub(super) fn post(&mut self, books: &mut Books, dice: &mut Dice, qpn: u32) {
        for _ in 0..dice.pick(&[1, 2, 1, 5, 0]) {
            self.push(books, dice, qpn);
        }
        // A refill takes its room before it knows whether it has another buffer.
        if dice.one_in(6) {
            let refusal = books.refusal(self.queue);
            assert_eq!(self.driver.reserve().err(), refusal);
            self.driver.release();
        }
        self.publish(books);
    }

    fn push(&mut self, books: &mut Books, dice: &mut Dice, qpn: u32) {
        let (id, max, is_raw) = (books.next_id(), self.shape.sges, dice.one_in(3));
        let (count, is_foreign) =
            (dice.size(max).max((!is_raw).into()), !is_raw && dice.one_in(40));
        let mut buffer =
            plain::buffers(dice, count, if is_foreign { DomainId::unique() } else { self.domain });
        let mut list: Vec<Sge> = plain::list(buffer.as_ref()).map(Buffer::room).collect();
        if is_raw && dice.one_in(4) {
            let len = if dice.one_in(6) { 1 << 31 } else { 0 };
            list.insert(dice.within(0..=count), Sge::new(dice.noise(), len, 7));
        }
        let (count, len, longest) = (list.len(), plain::total(&list), i32::MAX as u32);
        let reasons = [
            (count > max).then_some(PostError::TooManySges { count, max }),
            (len > longest.into()).then_some(PostError::MessageTooLong { len, max: longest }),
            is_foreign.then_some(PostError::WrongDomain),
            books.refusal(self.queue),
        ];

        let lent = buffer.take_if(|_| is_raw);
        let keys = plain::keys(buffer.as_ref());
        let result = match buffer {
            Some(buffer) => self.driver.push(id, buffer),
            // SAFETY: the books keep the memory until the receive is retired.
            None => unsafe { self.driver.push_raw(id, &list) }.map_err(Refused::from),
        };
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();
        check_refusal(result.as_ref().err().map(Refused::error), &reasons);
        if let Err(refused) = result {
            return assert_eq!(plain::keys(refused.into_buffer().as_ref()), keys);
        }
        books.accept(self.queue);
        let (operation, result, contents) = (Operation::Receive, Ok(len as usize), Vec::new());
        let outcome =
            Outcome { id, qpn, operation, result, immediate: None, sender: None, keys, contents };
        list.retain(|sge| sge.len != 0);
        let entry = Posted::new(self.queue, outcome, lent);
        self.requests.push(InFlight { entry, list, index: 0, wqe: Vec::new() });
    }

    /// Publishes, and checks the doorbell record and each new entry. An SRQ's are found by links.
    fn publish(&mut self, books: &mut Books) {
        assert!(self.driver.publish().is_ok());
        let (RecvLayout { stride, linked, .. }, new) =
            (self.driver.layout, &mut self.requests[self.published..]);
        if new.is_empty() {
            return;
        }
        books.queues[self.queue].counters.doorbells += 1;
        self.counter = self.counter.wrapping_add(new.len() as u16);
        assert_eq!(self.record.word(DBREC_RECV), self.counter.into());
        for request in new {
            request.index = self.next;
            request.wqe = self.ring.read(usize::from(self.next) * stride, stride);
            let mut segments = request.wqe.as_chunks::<DS_BYTES>().0.iter().copied();
            self.next = match linked {
                true => SrqNextSeg::from_bytes(segments.next().unwrap()).next_wqe_index.get(),
                false => self.next.wrapping_add(1),
            };
            let list = segments.map(DataSeg::from_bytes).take_while(|&s| s != DataSeg::TERMINATOR);
            let list = list.map(|data| Sge::new(data.addr.get(), data.bytes(), data.lkey.get()));
            assert_eq!(list.collect::<Vec<_>>(), request.list);
        }
        self.published = self.requests.len();
        assert!(self.requests.iter().all(|request| request.index != self.next));
    }

    /// Has a message for `owner` consume an entry, or fail on it. Gives whether there was one.
    pub(super) fn consume(
        &mut self,
        books: &mut Books,
        cq: &mut Cq,
        dice: &mut Dice,
        owner: &Owner,
        mut error: Option<(Syndrome, u8)>,
    ) -> bool {
        let Some(last) = self.published.checked_sub(1) else { return false };
        let RecvLayout { stride, linked, .. } = self.driver.layout;
        let InFlight { mut entry, list, index, wqe } =
            self.requests.remove(if linked { dice.within(0..=last) } else { 0 });
        self.published = last;
        assert_eq!(
            self.ring.read(usize::from(index) * stride, stride),
            wqe,
            "a live entry changed"
        );

        use CqeOpcode as Op;
        let (grh, room) = (usize::from(owner.datagrams) * GRH_BYTES, plain::total(&list) as usize);
        let opcodes = [Op::RESP_SEND, Op::RESP_SEND_IMM, Op::RESP_SEND_INVAL, Op::RESP_WRITE_IMM];
        let opcode = dice.pick(&opcodes[..if owner.datagrams { 2 } else { 4 }]);
        let (mut cqe, is_write) = (noisy_cqe(dice, opcode, owner.qpn, index), opcode == opcodes[3]);
        entry.outcome.qpn = owner.qpn;
        error = error.or((room < grh).then_some((Syndrome::LOCAL_LENGTH, 0x68)));
        if let Some(error) = error {
            cq.write_error(cqe, error);
            books.owe_error(entry, owner.life, error);
            return true;
        }
        let len =
            if is_write { dice.noise() as usize >> 33 } else { dice.size(room).clamp(grh, room) };
        let data = dice.bytes(if is_write { 0 } else { len });
        cqe.byte_cnt = Be32::new(len as u32);
        entry.fill(&data, grh);
        entry.outcome.result = Ok(len - grh);
        entry.outcome.operation =
            if is_write { Operation::ReceiveWrite } else { Operation::Receive };
        entry.outcome.immediate =
            (is_write || opcode == opcodes[1]).then(|| cqe.imm_inval_pkey.get());
        entry.outcome.sender = owner.datagrams.then(|| cqe.flags_rqpn.get() & 0xff_ffff);
        let scatters = self.shape.scatters && !owner.datagrams && !dice.one_in(4);
        // SAFETY: the list is that of the entry, which is outstanding.
        unsafe { cq.deliver(cqe, &list, &data, scatters) };
        books.owe(entry);
        true
    }

    /// Stops the device, and starts the counters again.
    pub(super) fn halt(&mut self, books: &mut Books) {
        self.driver.rewind();
        if self.driver.layout.linked {
            self.requests.sort_by_key(|request| request.index);
        }
        books.flush(self.requests.drain(..).map(|request| request.entry));
        (self.published, self.counter, self.next) = (0, 0, 0);
    }

    pub(super) fn close(mut self, books: &mut Books) {
        self.halt(books);
        books.close(self.queue);
    }

    /// The WQE counters that a CQE could name.
    pub(super) fn exposure(&self) -> Vec<u16> {
        self.requests.iter().map(|request| request.index).chain([self.next]).collect()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Posted> {
        self.requests.iter().map(|request| &request.entry)
    }

    pub(super) fn audit(&self, books: &Books) {
        let queue = &books.queues[self.queue];
        assert_eq!(self.driver.counters(), queue.counters);
        assert_eq!(self.driver.free() as u64, books.free(self.queue));
        assert_eq!(self.driver.outstanding() as u64, queue.outstanding());
    }
}

impl Owner {
    pub(super) fn recv_ledger(&self, depth: usize, targets_each: usize) -> Ledger {
        let key = Key::new(self.qpn, Direction::Recv);
        let mut ledger = Ledger::new(key, depth, targets_each, self.health.clone());
        ledger.grh_bytes = u32::from(self.datagrams) * GRH_BYTES as u32;
        ledger
    }
}
