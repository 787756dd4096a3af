//! A real RQ or SRQ, and the device that reads it.

use std::sync::Arc;

use mlx5_hwdefs::doorbell::DBREC_RECV;
use mlx5_hwdefs::{
    Be16, Be32, CqeOpcode, DS_BYTES, DataSeg, GRH_BYTES, QUEUE_NUMBER_MASK, SrqNextSeg, Syndrome,
};

use super::cq::{Cq, random_cqe};
use super::memory::HeapMemory;
use super::model::{Model, Outcome, Posted, Syndromes, check_refusal};
use super::rig::QpContext;
use super::{Input, memory};
use crate::error::{Operation, PostError};
use crate::memory::{Buffer, DomainId, Refused, Sge};
use crate::queue::{RecvBackend, RecvLayout, RecvQueue, Reservation, Role, WorkQueue};

const TOO_SHORT_FOR_GRH: Syndromes = (Syndrome::LOCAL_LENGTH, 0x68);

#[derive(Clone, Copy)]
pub(super) struct RecvShape {
    pub(super) depth: u32,
    pub(super) sges: usize,
    pub(super) scatters: bool,
    /// The first sequence number, and the device's first WQE counter.
    pub(super) start: (u64, u16),
}

impl RecvShape {
    pub(super) fn arbitrary(input: &mut Input) -> Self {
        let (depth, sges) = (input.pick(&[3, 1, 2, 4, 7, 3, 7, 18]), input.within(1..=4));
        let seq = input.before_wrap(&[0, 16, 32]);
        let start = (seq, input.before_wrap(&[0, 16, 16]).min(seq) as u16);
        Self { depth, sges, scatters: input.one_in(2), start }
    }
}

struct InFlight {
    entry: Posted,
    /// The scatter list, without its empty entries.
    list: Vec<Sge>,
    /// The WQE's index, and its bytes when the doorbell record was updated.
    index: u16,
    wqe: Vec<u8>,
}

/// A receive that is about to be posted.
struct Candidate {
    request: InFlight,
    /// The scatter list, with its empty entries.
    list: Vec<Sge>,
    /// Every reason to refuse the receive, apart from a full queue.
    refusals: Vec<PostError>,
}

pub(super) struct Receiver {
    pub(super) driver: RecvQueue,
    queue: usize,
    shape: RecvShape,
    layout: RecvLayout,
    pub(super) domain: DomainId,
    /// The receives that the device has not consumed. The device knows the first `published`.
    requests: Vec<InFlight>,
    published: usize,
    /// The device's count of posted receives, and the index of the next WQE to be posted.
    counter: u16,
    next: u16,
    /// The index after the last failed WQE, where the flush of an SRQ starts.
    flush_from: u16,
    ring: HeapMemory,
    record: HeapMemory,
}

impl Receiver {
    /// Creates the RQ of `owner`, or else an SRQ. Returns `None` if the CQ has no room for the
    /// queue.
    pub(super) fn open(
        model: &mut Model,
        cq: &Cq,
        owner: Option<(&QpContext, Role)>,
        shape: RecvShape,
    ) -> Option<Self> {
        let (RecvShape { depth, sges, start: (seq, counter), .. }, linked) =
            (shape, owner.is_none());
        let stride = RecvLayout::stride_for(sges, linked);
        let entries = (depth as usize + usize::from(linked)).next_power_of_two();
        let (ring, record) = (HeapMemory::new(entries * stride, 0xa5), HeapMemory::new(8, 0));
        // SAFETY: the memory is kept beside the queue, and dropped after it.
        let (view, backend) =
            unsafe { (ring.ring(), RecvBackend::Direct(record.record(DBREC_RECV))) };
        let (layout, domain) =
            (RecvLayout { ring: view, stride, linked, sges }, DomainId::unique());

        let mut shared = match owner {
            Some((owner, role)) => owner.receives(role, layout.entries()),
            None => WorkQueue::srq(depth as usize),
        };
        if shape.scatters {
            shared.expect_scatter(depth as usize, sges, None);
        }
        let next = if linked { (seq % entries as u64) as u16 } else { counter };
        shared.start_at(seq, next);
        let reservation = Reservation::open(&cq.shared, shared, depth).ok().map(Arc::new);
        let queue = model.open(depth.into(), linked, seq);
        assert_eq!(reservation.is_some(), queue.is_some());
        let mut driver = RecvQueue::new(layout, reservation?, backend, domain);
        driver.start_at(counter);
        Some(Self {
            driver,
            queue: queue?,
            shape,
            layout,
            domain,
            requests: Vec::new(),
            published: 0,
            counter,
            next,
            flush_from: next,
            ring,
            record,
        })
    }

    /// Posts a batch, one by one or as a refill. `qpn` is 0 for an SRQ.
    pub(super) fn post(&mut self, model: &mut Model, input: &mut Input, qpn: u32) {
        let count = input.pick(&[1, 2, 1, 5, 0, self.shape.depth]);
        match input.one_in(2) {
            true => self.refill(model, input, qpn, count),
            false => (0..count).for_each(|_| self.push(model, input, qpn)),
        }
        self.publish(model);
    }

    /// Generates a receive into `count` buffers, and returns the buffers too unless it is raw.
    fn candidate(
        &self,
        model: &mut Model,
        input: &mut Input,
        qpn: u32,
        is_raw: bool,
        count: usize,
    ) -> (Candidate, Option<Buffer>) {
        let (id, max, is_foreign) = (model.next_id(), self.shape.sges, !is_raw && input.one_in(40));
        let mut buffer = memory::buffers(
            input,
            count,
            if is_foreign { DomainId::unique() } else { self.domain },
        );
        let mut list: Vec<Sge> = memory::list(buffer.as_ref()).map(Buffer::scatter_sge).collect();
        if is_raw && input.one_in(4) {
            let len = if input.one_in(6) { 1 << 31 } else { 0 };
            list.insert(input.within(0..=count), Sge::new(input.random(), len, 7));
        }
        let (count, len, longest) = (list.len(), memory::total(&list), i32::MAX as u32);
        let refusals = [
            (count > max).then_some(PostError::TooManySges { count, max }),
            (len > longest.into()).then_some(PostError::MessageTooLong { len, max: longest }),
            is_foreign.then_some(PostError::WrongDomain),
        ];

        let raw_memory = buffer.take_if(|_| is_raw);
        let lkeys = memory::lkeys(buffer.as_ref());
        let (operation, result, contents) = (Operation::Receive, Ok(len as usize), Vec::new());
        let outcome =
            Outcome { id, qpn, operation, result, immediate: None, sender: None, lkeys, contents };
        let request = InFlight {
            entry: Posted::new(self.queue, outcome, raw_memory),
            list: list.iter().copied().filter(|sge| sge.len != 0).collect(),
            index: 0,
            wqe: Vec::new(),
        };
        (Candidate { request, list, refusals: refusals.into_iter().flatten().collect() }, buffer)
    }

    fn push(&mut self, model: &mut Model, input: &mut Input, qpn: u32) {
        let is_raw = input.one_in(3);
        let count = input.size(self.shape.sges).max((!is_raw).into());
        let (candidate, buffer) = self.candidate(model, input, qpn, is_raw, count);
        let id = candidate.request.entry.outcome.id;
        let result = match buffer {
            Some(buffer) => self.driver.push(id, buffer),
            // SAFETY: the model keeps the memory until the receive is retired.
            None => unsafe { self.driver.push_raw(id, &candidate.list) }.map_err(Refused::from),
        };
        self.record_post(model, candidate, result.err());
    }

    /// Posts a refill, which must take no more items once the queue is full or an item is refused.
    fn refill(&mut self, model: &mut Model, input: &mut Input, qpn: u32, count: u32) {
        let (is_raw, mut candidates) = (input.one_in(2), Vec::new());
        let items = (0..count).map(|_| {
            loop {
                let most = if is_raw { 1 } else { self.shape.sges };
                let count = input.size(most).max((!is_raw).into());
                let (candidate, buffer) = self.candidate(model, input, qpn, is_raw, count);
                if !is_raw || candidate.list.len() == 1 {
                    let item = (candidate.request.entry.outcome.id, candidate.list[0], buffer);
                    candidates.push(candidate);
                    break item;
                }
            }
        });
        let mut items = items.collect::<Vec<_>>().into_iter();
        let result = match is_raw {
            // SAFETY: the model keeps the memory until the receives are retired.
            true => unsafe {
                let sges = items.by_ref().map(|(id, sge, _)| (id, sge));
                self.driver.push_sges(sges).map_err(Refused::from)
            },
            false => self.driver.push_buffers(items.by_ref().map(|item| (item.0, item.2.unwrap()))),
        };
        candidates.truncate(candidates.len() - items.len());
        let refused = match result {
            Ok(posted) => {
                assert_eq!(posted, candidates.len());
                assert_eq!(posted as u64, model.free(self.queue).min(count.into()));
                None
            }
            Err(refused) => Some((candidates.pop().unwrap(), refused)),
        };
        candidates.into_iter().for_each(|candidate| self.record_post(model, candidate, None));
        if let Some((candidate, refused)) = refused {
            assert_eq!(model.refusal(self.queue), None, "the refill took an item that had no room");
            self.record_post(model, candidate, Some(refused));
        }
    }

    fn record_post(
        &mut self,
        model: &mut Model,
        mut candidate: Candidate,
        refused: Option<Refused>,
    ) {
        candidate.refusals.extend(model.refusal(self.queue));
        check_refusal(refused.as_ref().map(Refused::error), &candidate.refusals);
        if let Some(refused) = refused {
            let lkeys = memory::lkeys(refused.into_buffer().as_ref());
            return assert_eq!(lkeys, candidate.request.entry.outcome.lkeys);
        }
        model.accept(self.queue);
        self.requests.push(candidate.request);
    }

    /// Publishes the receives, and checks the doorbell record and each new WQE. SRQ WQEs are
    /// linked.
    fn publish(&mut self, model: &mut Model) {
        assert!(self.driver.publish().is_ok());
        let (RecvLayout { stride, linked, .. }, new) =
            (self.layout, &mut self.requests[self.published..]);
        if new.is_empty() {
            return;
        }
        model.queues[self.queue].counters.doorbells += 1;
        self.counter = self.counter.wrapping_add(new.len() as u16);
        assert_eq!(self.record.word(DBREC_RECV), u32::from(self.counter));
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

    /// Delivers a message to `owner`, or fails one receive. A compressed run delivers up to `most`
    /// messages. Returns whether the device had a receive.
    pub(super) fn consume(
        &mut self,
        model: &mut Model,
        cq: &mut Cq,
        input: &mut Input,
        owner: &QpContext,
        error: Option<Syndromes>,
        most: usize,
    ) -> bool {
        use CqeOpcode as Op;
        let Some(last) = self.published.checked_sub(1) else { return false };
        // QPs that share an SRQ finish their messages in any order.
        let first = if self.layout.linked && input.one_in(2) { input.within(0..=last) } else { 0 };
        let (index, grh) = (self.requests[first].index, owner.grh_bytes());
        let opcodes = [Op::RESP_SEND, Op::RESP_SEND_IMM, Op::RESP_SEND_INVAL, Op::RESP_WRITE_IMM];
        let opcode = input.pick(&opcodes[..if owner.datagrams { 2 } else { 4 }]);
        let (mut cqe, is_write) =
            (random_cqe(input, opcode, owner.qpn, index), opcode == Op::RESP_WRITE_IMM);

        // A run's entries have consecutive counters.
        let most = if cq.shape.compressed { input.pick(&[most, 1, 2, 3, 9]).min(most) } else { 1 };
        let count = (self.requests[first..self.published].iter().zip(0..most as u16))
            .take_while(|(request, nth)| request.index == index.wrapping_add(*nth))
            .take_while(|(request, _)| memory::total(&request.list) as usize >= grh)
            .count();
        if let Some(error) = error.or((count == 0).then_some(TOO_SHORT_FOR_GRH)) {
            let (entry, _) = self.take(first, owner);
            self.flush_from = index.wrapping_add(1);
            // An RQ's errors come in order, whatever their counters.
            if !self.layout.linked && input.one_in(2) {
                cqe.wqe_counter = Be16::new(input.random() as u16);
            }
            cq.write_error(cqe, error);
            model.expect_error(cq, entry, owner.qp_index, error);
            return true;
        }
        let (start, mut lens) = (cq.produced, Vec::new());
        for index in (start..).take(count) {
            let (mut entry, list) = self.take(first, owner);
            let room = memory::total(&list) as usize;
            let len = if is_write {
                (input.random() as usize) % i32::MAX as usize
            } else {
                input.size(room).clamp(grh, room)
            };
            let data = input.bytes(if is_write { 0 } else { len });
            entry.fill(&data, grh);
            entry.outcome.result = Ok(len - grh);
            entry.outcome.operation =
                if is_write { Operation::ReceiveWrite } else { Operation::Receive };
            entry.outcome.immediate =
                (is_write || opcode == Op::RESP_SEND_IMM).then(|| cqe.imm_inval_pkey.get());
            entry.outcome.sender =
                owner.datagrams.then(|| cqe.flags_rqpn.get() & QUEUE_NUMBER_MASK);
            cqe.byte_cnt = Be32::new(len as u32);
            lens.push(len as u32);
            // SAFETY: the list is that of the entry, which is outstanding.
            unsafe {
                match count {
                    1 => cq.deliver(cqe, &list, &data, self.shape.scatters && !input.one_in(4)),
                    _ => memory::scatter(&list, &data),
                }
            }
            model.expect(index, entry);
        }
        if count > 1 {
            cq.write_run(cqe, &lens, input.random() as u32);
        }
        true
    }

    /// Consumes a receive for `owner`, and checks that its WQE has not changed.
    fn take(&mut self, nth: usize, owner: &QpContext) -> (Posted, Vec<Sge>) {
        let InFlight { mut entry, list, index, wqe } = self.requests.remove(nth);
        let now = self.ring.read(usize::from(index) * self.layout.stride, self.layout.stride);
        assert_eq!(now, wqe, "a live entry changed");
        self.published -= 1;
        entry.outcome.qpn = owner.qpn;
        (entry, list)
    }

    /// Stops the queue, and resets the device's counters.
    pub(super) fn stop(&mut self, model: &mut Model, cq: &Cq) {
        self.driver.rewind();
        if self.layout.linked {
            self.requests.sort_by_key(|request| request.index.wrapping_sub(self.flush_from));
        }
        model.flush(cq, self.requests.drain(..).map(|request| request.entry));
        (self.published, self.counter, self.next) = (0, 0, 0);
    }

    pub(super) fn close(mut self, model: &mut Model, cq: &Cq) {
        self.stop(model, cq);
        model.close(cq, self.queue);
    }

    /// Returns the WQE counters that a CQE could plausibly carry.
    pub(super) fn plausible_counters(&self) -> Vec<u16> {
        self.requests.iter().map(|request| request.index).chain([self.next]).collect()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Posted> {
        self.requests.iter().map(|request| &request.entry)
    }

    pub(super) fn check_state(&self, model: &Model) {
        let queue = &model.queues[self.queue];
        assert_eq!(
            (self.driver.counters(), self.driver.is_srq()),
            (queue.counters, self.layout.linked)
        );
        assert_eq!(self.driver.free() as u64, model.free(self.queue));
        assert_eq!(self.driver.outstanding() as u64, queue.outstanding());
    }
}

impl QpContext {
    fn grh_bytes(&self) -> usize {
        usize::from(self.datagrams) * GRH_BYTES
    }

    /// Creates the work queue of the QP's receive side.
    pub(super) fn receives(&self, role: Role, entries: usize) -> WorkQueue {
        let mut queue = WorkQueue::new(role, self.qpn, entries, self.state.clone());
        queue.grh_bytes = self.grh_bytes() as u32;
        queue
    }
}
