//! A real send queue, and the device that reads it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};

use mlx5_hwdefs::doorbell::DBREC_SEND;
use mlx5_hwdefs::{CQE_BYTES, CqeOpcode, CtrlSeg, DS_BYTES, Transport, WQEBB_BYTES, Wqe};

use super::cq::{Cq, random_cqe};
use super::memory::HeapMemory;
use super::model::{Model, Posted, Syndromes, check_refusal};
use super::request::Spec;
use super::rig::QpContext;
use super::{Input, memory};
use crate::device::AtomicReplies;
use crate::error::{Operation, PostError, QpState};
use crate::hw::{Half, Register, Threads};
use crate::memory::{Buffer, DomainId, Refused};
use crate::queue::{
    Doorbell, Reservation, Role, SendBackend, SendLimits, SendQueue, WorkQueue, WqeTrace, Writer,
};

const HALF_BYTES: usize = 256;
pub(super) const UNWRITTEN: u8 = 0xa5;

pub(super) struct SendShape {
    pub(super) depth: u32,
    /// The scripted device knows only RC.
    pub(super) transport: Transport,
    pub(super) limits: SendLimits,
    pub(super) scatters: bool,
    pub(super) blueflame: bool,
    pub(super) traced: bool,
    /// The first sequence number, and the first WQE counter.
    pub(super) start: (u64, u16),
}

impl SendShape {
    pub(super) fn arbitrary(input: &mut Input) -> Self {
        use AtomicReplies::{BigEndian, HostOrder, None};
        let (depth, sges) = (input.pick(&[4, 1, 2, 3, 5, 8]), input.within(1..=4));
        let inline = input.pick(&[64, 0, 12, 28, 92, 220, 700]);
        let ds = |inline, sges| SendLimits::largest_ds(Transport::Rc, inline, sges);
        let limits = SendLimits {
            inline,
            sges,
            read_sges: sges.min(3),
            sges_after_header: sges,
            // An adopted QP has room for inline data or for a list.
            ds: if input.one_in(4) { ds(inline, 0).max(ds(0, sges)) } else { ds(inline, sges) },
            message: input.pick(&[1000, i32::MAX as u32]),
            atomics: input.pick(&[HostOrder, BigEndian, HostOrder, BigEndian, None]),
            offloads: Default::default(),
        };
        Self {
            depth,
            transport: Transport::Rc,
            limits,
            scatters: input.one_in(2),
            blueflame: !input.one_in(3),
            traced: input.one_in(5),
            start: (input.before_wrap(&[0, 16, 32]), input.before_wrap(&[0, 16, 16]) as u16),
        }
    }
}

struct InFlight {
    spec: Spec,
    entry: Posted,
    has_cqe: bool,
    /// The bytes of the WQE at its doorbell.
    wqe: Vec<u8>,
}

impl InFlight {
    fn counter(&self) -> u16 {
        CtrlSeg::from_bytes(*self.wqe.first_chunk().unwrap()).index()
    }
}

/// The model of one send queue.
struct SqModel {
    owner: QpContext,
    queue: usize,
    shape: SendShape,
    domain: DomainId,
    /// The requests that no CQE has retired. The device has the first `rung`, and has run the first
    /// `executed`, which wait for the CQE of a later request.
    requests: VecDeque<InFlight>,
    rung: usize,
    executed: usize,
    /// The sequence number after the last request that has a CQE.
    signaled_end: u64,
    /// At least one request in this many has a CQE, whether or not the caller asked for one.
    interval: u64,
}

impl SqModel {
    /// Posts a request. In a chain, `chain` has the sequence number and `signaled_end` at its
    /// start.
    fn post(
        &mut self,
        model: &mut Model,
        writer: Writer<'_>,
        (spec, mut buffer): (Spec, Option<Buffer>),
        chain: Option<(u64, u64)>,
    ) -> Result<(), Refused> {
        let (mut reasons, queue) = (spec.refusals(&self.shape.limits), &model.queues[self.queue]);
        let (seq, state) = (queue.counters.posted, model.qps[self.owner.qp_index].state);
        reasons.extend((state != QpState::Ready).then_some(PostError::WrongState(state)));
        reasons.extend(model.refusal(self.queue).map(|refusal| match (refusal, chain) {
            (PostError::Full, Some((start, end))) if queue.counters.completed >= end => {
                assert!(seq - start >= queue.depth / 2, "a short chain can never fit");
                PostError::ChainTooLong
            }
            (PostError::CqFull, Some((start, _))) if seq - start >= model.capacity => {
                PostError::ChainTooLong
            }
            _ => refusal,
        }));

        let entry = spec.entry(self.queue, self.owner.qpn, &mut buffer);
        // SAFETY: the model keeps the entry, and so the memory, until the request is retired.
        let result = unsafe { spec.post(writer, buffer) };
        check_refusal(result.as_ref().err().map(Refused::error), &reasons);
        if let Err(refused) = result {
            let (error, buffer) = (refused.error(), refused.into_buffer());
            assert_eq!(memory::lkeys(buffer.as_ref()), entry.outcome.lkeys);
            assert_eq!(memory::contents(buffer.as_ref()), entry.outcome.contents);
            return Err(Refused::new(error, buffer));
        }
        model.accept(self.queue);
        let has_cqe = spec.signaled
            || seq + 1 - self.signaled_end >= self.interval
            || spec.has_reply() && self.shape.scatters;
        if has_cqe {
            self.signaled_end = seq + 1;
        }
        self.requests.push_back(InFlight { spec, entry, has_cqe, wqe: Vec::new() });
        Ok(())
    }

    fn arbitrary(&self, model: &mut Model, input: &mut Input) -> (Spec, Option<Buffer>) {
        Spec::arbitrary(input, model.next_id(), &self.shape.limits, self.domain)
    }
}

pub(super) struct Sender {
    pub(super) driver: SendQueue,
    half: Half,
    sq: SqModel,
    traces: Receiver<WqeTrace>,
    /// The device's WQE counter, and the number of doorbells so far.
    counter: u16,
    doorbells: usize,
    pub(super) ring: HeapMemory,
    record: HeapMemory,
    register: HeapMemory,
}

impl Sender {
    /// Returns `None` if the CQ has no room for the queue.
    pub(super) fn open(
        model: &mut Model,
        cq: &Cq,
        owner: QpContext,
        shape: SendShape,
    ) -> Option<Self> {
        let SendShape { depth, limits, start: (seq, counter), .. } = shape;
        let ring = HeapMemory::new(limits.ring_bytes(depth).next_power_of_two(), UNWRITTEN);
        let mut shared =
            WorkQueue::new(Role::Sq, owner.qpn, ring.len() / WQEBB_BYTES, owner.state.clone());
        if shape.scatters {
            shared.expect_scatter(depth as usize, limits.sges, None);
        }
        shared.start_at(seq, counter);
        let reservation = Reservation::open(&cq.shared, shared, depth).ok();
        let queue = model.open(depth.into(), false, seq);
        assert_eq!(reservation.is_some(), queue.is_some());

        let (record, register) =
            (HeapMemory::new(8, 0), HeapMemory::new(2 * HALF_BYTES, UNWRITTEN));
        // SAFETY: the memory is kept beside the queue, and dropped after it.
        let (view, doorbell) = unsafe {
            let register = Register::new(register.ptr(), usize::from(shape.blueflame) * HALF_BYTES);
            (ring.ring(), Doorbell { record: record.record(DBREC_SEND), register })
        };
        doorbell.record.publish(mlx5_hwdefs::Be32::new(counter.into()));
        let (domain, backend) = (DomainId::unique(), SendBackend::Direct(doorbell));
        let mut driver =
            SendQueue::new(view, backend, reservation?, limits, shape.transport, domain);
        driver.restart_at(usize::from(counter) * WQEBB_BYTES);
        assert_eq!(driver.has_blueflame(), shape.blueflame);
        let (sink, traces) = mpsc::channel();
        if shape.traced {
            driver.set_tracer(Some(Box::new(move |wqe| sink.send(wqe.clone()).unwrap())));
        }
        let (queue, requests, signaled_end) = (queue?, VecDeque::new(), seq);
        // The documented rule: the driver signals once in each half of the depth.
        let interval = if model.queues[queue].takes_credits { 1 } else { depth.div_ceil(2).into() };
        let sq = SqModel {
            owner,
            queue,
            shape,
            domain,
            requests,
            rung: 0,
            executed: 0,
            signaled_end,
            interval,
        };
        let half = Half::default();
        Some(Self { driver, half, sq, traces, counter, doorbells: 0, ring, record, register })
    }

    pub(super) fn post(&mut self, model: &mut Model, input: &mut Input) {
        let request = self.sq.arbitrary(model, input);
        _ = self.sq.post(model, self.driver.writer(), request, None);
    }

    /// Posts a request that has no buffer, and returns whether it was accepted.
    #[cfg(test)]
    pub(super) fn post_spec(&mut self, model: &mut Model, spec: Spec) -> bool {
        self.sq.post(model, self.driver.writer(), (spec, None), None).is_ok()
    }

    /// Posts the hidden NOP that ends a drain, if the queue needs one and the QP is ready.
    pub(super) fn signal_tail(&mut self, model: &mut Model) {
        let sq = &mut self.sq;
        if !self.driver.has_unsignaled_tail()
            || model.qps[sq.owner.qp_index].state != QpState::Ready
        {
            return;
        }
        let refusal = self.driver.post_hidden_nop().err();
        assert_eq!(refusal, model.refusal(sq.queue));
        if refusal.is_none() {
            model.accept(sq.queue);
            let spec = Spec::empty(0, Operation::Nop);
            let entry = Posted { reported: false, ..spec.entry(sq.queue, sq.owner.qpn, &mut None) };
            sq.signaled_end = model.queues[sq.queue].counters.posted;
            sq.requests.push_back(InFlight { spec, entry, has_cqe: true, wqe: Vec::new() });
        }
    }

    pub(super) fn signal_each(&mut self) {
        self.driver.set_signal_interval(1);
        self.sq.interval = 1;
    }

    /// Posts a chain, which may stop at a refusal, continue after one, or be cancelled.
    pub(super) fn chain(&mut self, model: &mut Model, input: &mut Input) {
        let (Self { driver, sq, .. }, mut ran, mut refused_lkeys) = (self, false, Vec::new());
        let (before, signaled_end) = (sq.requests.len(), sq.signaled_end);
        let start = model.queues[sq.queue].counters.posted;
        let (len, ignores_refusals, is_cancelled) =
            (input.within(0..=9), input.one_in(2), input.one_in(4));
        let build = |chain: &mut SendQueue| {
            ran = true;
            for _ in 0..len {
                let request = sq.arbitrary(model, input);
                match sq.post(model, chain.chain_writer(), request, Some((start, signaled_end))) {
                    Err(refused) if !ignores_refusals => {
                        let (error, buffer) = (refused.error(), refused.into_buffer());
                        refused_lkeys = memory::lkeys(buffer.as_ref());
                        return Err(Refused::new(error, buffer));
                    }
                    _ => {}
                }
            }
            if is_cancelled { Err(PostError::Misaligned.into()) } else { Ok(()) }
        };
        let result = driver.chain(build, Refused::after);
        assert_eq!(ran, model.qps[sq.owner.qp_index].state == QpState::Ready);
        if let Some(refused) = result.err().filter(|_| ran) {
            let undone = sq.requests.drain(before..).flat_map(|sent| sent.entry.outcome.lkeys);
            let lkeys: Vec<u32> = undone.chain(refused_lkeys).collect();
            assert_eq!(memory::lkeys(refused.into_buffer().as_ref()), lkeys);
            (model.queues[sq.queue].counters.posted, sq.signaled_end) = (start, signaled_end);
        }
    }

    fn wqe_at(&self, counter: u16) -> Vec<u8> {
        let offset = usize::from(counter) * WQEBB_BYTES;
        self.ring.read(offset, CtrlSeg::from_bytes(self.ring.array(offset)).ds() * DS_BYTES)
    }

    /// Rings for all but the last `held` requests, and checks each new WQE, the doorbell record and
    /// all of the register.
    pub(super) fn ring(&mut self, model: &mut Model, held: usize) {
        let held = held.min(self.sq.requests.len() - self.sq.rung);
        let (end, threads) = (self.driver.seq() - held as u64, [Threads::Any, Threads::One]);
        if held != 0 {
            assert!(self.driver.ring_until(end, &mut self.half).is_ok());
        } else if !self.driver.ring(&mut self.half, threads[self.doorbells / 2 % 2]) {
            assert!(self.sq.shape.traced, "a plain doorbell took a call");
            assert!(self.driver.ring_all(&mut self.half).is_ok());
        }
        let (new, mut last) = (self.sq.rung..self.sq.requests.len() - held, self.counter);
        for index in new.clone() {
            let (bytes, sq) = (self.wqe_at(self.counter), &mut self.sq);
            let (wqe, sent) = (Wqe::parse(&bytes, Transport::Rc).unwrap(), &mut sq.requests[index]);
            sent.spec.check(&wqe, sent.has_cqe);
            assert_eq!((wqe.ctrl.index(), wqe.ctrl.qpn()), (self.counter, sq.owner.qpn));
            assert!(wqe.ctrl.ds() <= sq.shape.limits.ds);
            let trace = self.traces.try_recv().ok().map(|trace| (trace.id(), trace.bytes));
            assert_eq!(trace, sq.shape.traced.then(|| (sent.spec.id, bytes.clone())));
            last = self.counter;
            self.counter = last.wrapping_add(bytes.len().div_ceil(WQEBB_BYTES) as u16);
            sent.wqe = bytes;
        }
        self.sq.rung = new.end;
        assert_eq!(self.driver.counter_at(end), self.counter);
        assert!(self.traces.try_recv().is_err(), "a WQE was traced that was not rung");

        let mut register = vec![UNWRITTEN; 2 * HALF_BYTES];
        if !new.is_empty() {
            assert_eq!(self.record.word(DBREC_SEND), u32::from(self.counter));
            let blocks = usize::from(self.counter.wrapping_sub(last)) * WQEBB_BYTES;
            let blueflame = self.sq.shape.blueflame;
            let len = if blueflame && new.len() == 1 && blocks <= HALF_BYTES { blocks } else { 8 };
            let half = if blueflame { self.doorbells % 2 * HALF_BYTES } else { 0 };
            let copy = self.ring.read(usize::from(last) * WQEBB_BYTES, len);
            register[half..half + len].copy_from_slice(&copy);
            self.doorbells += 1;
            model.queues[self.sq.queue].counters.doorbells += 1;
        }
        assert_eq!(self.register.read(0, register.len()), register);
        self.register.write(0, &[UNWRITTEN; 2 * HALF_BYTES]);
    }

    /// Has the device run its next WQE, or fail it. Returns whether there was one.
    pub(super) fn execute(
        &mut self,
        model: &mut Model,
        cq: &mut Cq,
        input: &mut Input,
        error: Option<Syndromes>,
    ) -> bool {
        let Some(sent) = self.sq.requests.range(self.sq.executed..self.sq.rung).next() else {
            return false;
        };
        let counter = sent.counter();
        assert_eq!(self.wqe_at(counter), sent.wqe, "a live WQE was overwritten");
        let sq = &mut self.sq;
        let InFlight { spec, entry, has_cqe, .. } = &mut sq.requests[sq.executed];
        let (cqe, ends_run) = (random_cqe(input, CqeOpcode::REQ, sq.owner.qpn, counter), *has_cqe);
        if let Some(error) = error {
            cq.write_error(cqe, error);
        } else if spec.has_reply() {
            let mut reply = input.bytes(spec.len as usize);
            entry.fill(&reply, 0);
            if spec.is_atomic() && sq.shape.limits.atomics == AtomicReplies::BigEndian {
                reply.reverse();
            }
            let scatters = sq.shape.scatters && !input.one_in(4);
            // SAFETY: the list is that of the WQE, which is outstanding.
            unsafe {
                match has_cqe {
                    true => cq.deliver(cqe, &spec.list, &reply, scatters),
                    false => memory::scatter(&spec.list, &reply),
                }
            }
        } else if *has_cqe {
            cq.write(cqe, [0; CQE_BYTES]);
        }
        sq.executed += 1;
        if ends_run || error.is_some() {
            let count = std::mem::take(&mut sq.executed);
            sq.rung -= count;
            sq.requests
                .drain(..count - 1)
                .for_each(|sent| model.expect(cq.produced - 1, sent.entry));
            let entry = sq.requests.pop_front().unwrap().entry;
            match error {
                Some(error) => model.expect_error(cq, entry, sq.owner.qp_index, error),
                None => model.expect(cq.produced - 1, entry),
            }
        }
        true
    }

    /// Stops the queue, and resets the device's counters.
    pub(super) fn stop(&mut self, model: &mut Model, cq: &Cq) {
        self.driver.rewind();
        let sq = &mut self.sq;
        model.flush(cq, sq.requests.drain(..).map(|sent| sent.entry));
        sq.signaled_end = model.queues[sq.queue].counters.posted;
        (sq.rung, sq.executed, self.counter) = (0, 0, 0);
    }

    pub(super) fn close(mut self, model: &mut Model, cq: &Cq) {
        self.stop(model, cq);
        model.close(cq, self.sq.queue);
    }

    /// Returns the WQE counters that a CQE could plausibly carry.
    pub(super) fn plausible_counters(&self) -> Vec<u16> {
        let rung = self.sq.requests.range(..self.sq.rung);
        rung.map(InFlight::counter).chain([self.counter]).collect()
    }

    /// Returns the `wr_id`s that the device has not been given, which no CQE may retire.
    pub(super) fn unrung_ids(&self) -> Vec<u64> {
        self.sq.requests.range(self.sq.rung..).map(|sent| sent.spec.id).collect()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Posted> {
        self.sq.requests.iter().map(|sent| &sent.entry)
    }

    pub(super) fn is_idle(&self, model: &Model) -> bool {
        model.queues[self.sq.queue].outstanding() == 0
    }

    pub(super) fn check_state(&self, model: &Model) {
        let (driver, sq, queue) = (&self.driver, &self.sq, &model.queues[self.sq.queue]);
        assert_eq!(driver.counters(), queue.counters);
        assert_eq!(driver.free() as u64, model.free(sq.queue));
        assert_eq!(driver.outstanding() as u64, queue.outstanding());
        let unsignaled = sq.signaled_end < queue.counters.posted && queue.outstanding() > 0;
        assert_eq!(driver.has_unsignaled_tail(), unsignaled);
        let is_stuck =
            queue.outstanding() == queue.depth && queue.counters.completed >= sq.signaled_end;
        assert!(!is_stuck, "the queue is full, and no CQE is due");

        let shown = driver.outstanding_wqes();
        assert!((sq.requests.len()..=driver.outstanding()).contains(&shown.len()));
        for (trace, sent) in shown.iter().rev().zip(sq.requests.iter().rev()) {
            assert_eq!(trace.id(), sent.spec.id);
            assert!(sent.wqe.is_empty() || trace.bytes() == sent.wqe, "a live WQE has changed");
        }
    }
}
