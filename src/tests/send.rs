//! A real send queue, and the device that reads it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};

use mlx5_hwdefs::doorbell::DBREC_SEND;
use mlx5_hwdefs::{CQE_BYTES, CqeOpcode, CtrlSeg, DS_BYTES, Transport, WQEBB_BYTES, Wqe};

use super::books::{Books, Cause, Posted, check_refusal};
use super::cq::{Cq, noisy_cqe};
use super::plain::Plain;
use super::request::Spec;
use super::world::Owner;
use super::{Dice, plain};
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
    /// The first position, and the first WQE counter.
    pub(super) start: (u64, u16),
}

impl SendShape {
    pub(super) fn roll(dice: &mut Dice) -> Self {
        use AtomicReplies::{BigEndian, HostOrder, None};
        let (depth, sges) = (dice.pick(&[4, 1, 2, 3, 5, 8]), dice.within(1..=4));
        let inline = dice.pick(&[64, 0, 12, 28, 92, 220, 700]);
        let ds = |inline, sges| SendLimits::largest_ds(Transport::Rc, inline, sges);
        let limits = SendLimits {
            inline,
            sges,
            read_sges: sges.min(3),
            sges_after_header: sges,
            // An adopted QP has room for inline data or for a list.
            ds: if dice.one_in(4) { ds(inline, 0).max(ds(0, sges)) } else { ds(inline, sges) },
            message: dice.pick(&[1000, i32::MAX as u32]),
            atomics: dice.pick(&[HostOrder, BigEndian, HostOrder, BigEndian, None]),
            offloads: Default::default(),
        };
        Self {
            depth,
            transport: Transport::Rc,
            limits,
            scatters: dice.one_in(2),
            blueflame: !dice.one_in(3),
            traced: dice.one_in(5),
            start: (dice.before_wrap(&[0, 16, 32]), dice.before_wrap(&[0, 16, 16]) as u16),
        }
    }
}

struct InFlight {
    spec: Spec,
    entry: Posted,
    has_cqe: bool,
    /// The WQE as it was when rung.
    wqe: Vec<u8>,
}

/// The model of one send queue.
struct Model {
    owner: Owner,
    queue: usize,
    shape: SendShape,
    domain: DomainId,
    /// Those that polling does not owe yet. The first `rung` are the device's, and the first
    /// `executed` of those wait for a later one's CQE.
    requests: VecDeque<InFlight>,
    rung: usize,
    executed: usize,
    /// The position after the last request that has a CQE.
    signaled_end: u64,
    /// One request in this many has a CQE, asked for or not.
    interval: u64,
}

impl Model {
    /// `chain` gives the position and `signaled_end` at the start of the chain, if in one.
    fn post(
        &mut self,
        books: &mut Books,
        writer: Writer<'_>,
        (spec, mut buffer): (Spec, Option<Buffer>),
        chain: Option<(u64, u64)>,
    ) -> Result<(), Refused> {
        let (mut reasons, queue) = (spec.faults(&self.shape.limits), &books.queues[self.queue]);
        let (position, state) = (queue.counters.posted, books.lives[self.owner.life].state);
        reasons.extend((state != QpState::Ready).then_some(PostError::WrongState(state)));
        reasons.extend(books.refusal(self.queue).map(|refusal| match (refusal, chain) {
            (PostError::Full, Some((start, end))) if queue.counters.completed >= end => {
                assert!(position - start >= queue.depth / 2, "a short chain can never fit");
                PostError::ChainTooLong
            }
            (PostError::CqFull, Some((start, _))) if position - start >= books.capacity => {
                PostError::ChainTooLong
            }
            _ => refusal,
        }));

        let entry = spec.entry(self.queue, self.owner.qpn, &mut buffer);
        // SAFETY: the entry keeps the memory, and the books keep that until it is retired.
        let result = unsafe { spec.post(writer, buffer) };
        check_refusal(result.as_ref().err().map(Refused::error), &reasons);
        if let Err(refused) = result {
            let (error, buffer) = (refused.error(), refused.into_buffer());
            assert_eq!(plain::keys(buffer.as_ref()), entry.outcome.keys);
            assert_eq!(plain::contents(buffer.as_ref()), entry.outcome.contents);
            return Err(Refused::new(error, buffer));
        }
        books.accept(self.queue);
        let has_cqe = spec.signaled
            || position + 1 - self.signaled_end >= self.interval
            || spec.has_reply() && self.shape.scatters;
        if has_cqe {
            self.signaled_end = position + 1;
        }
        self.requests.push_back(InFlight { spec, entry, has_cqe, wqe: Vec::new() });
        Ok(())
    }

    fn roll(&self, books: &mut Books, dice: &mut Dice) -> (Spec, Option<Buffer>) {
        Spec::roll(dice, books.next_id(), &self.shape.limits, self.domain)
    }
}

pub(super) struct Sender {
    pub(super) driver: SendQueue,
    half: Half,
    model: Model,
    traces: Receiver<WqeTrace>,
    /// The device's WQE counter, and the doorbells that it has had.
    counter: u16,
    doorbells: usize,
    pub(super) ring: Plain,
    record: Plain,
    register: Plain,
}

impl Sender {
    /// Gives `None` if the CQ has no room for it.
    pub(super) fn open(books: &mut Books, cq: &Cq, owner: Owner, shape: SendShape) -> Option<Self> {
        let SendShape { depth, limits, start: (position, counter), .. } = shape;
        let ring = Plain::new(limits.ring_bytes(depth).next_power_of_two(), UNWRITTEN);
        let mut shared =
            WorkQueue::new(Role::Sq, owner.qpn, ring.len() / WQEBB_BYTES, owner.state.clone());
        if shape.scatters {
            shared.expect_scatter(depth as usize, limits.sges, None);
        }
        shared.start_at(position, counter);
        let reservation = Reservation::open(&cq.shared, shared, depth).ok();
        let queue = books.open(depth.into(), false, position);
        assert_eq!(reservation.is_some(), queue.is_some());

        let (record, register) = (Plain::new(8, 0), Plain::new(2 * HALF_BYTES, UNWRITTEN));
        // SAFETY: the memory is kept beside the queue, and dropped after it.
        let (view, doorbell) = unsafe {
            let register = Register::new(register.ptr(), usize::from(shape.blueflame) * HALF_BYTES);
            (ring.ring(), Doorbell { record: record.record(DBREC_SEND), register })
        };
        let (domain, backend) = (DomainId::unique(), SendBackend::Direct(doorbell));
        let mut driver =
            SendQueue::new(view, backend, reservation?, limits, shape.transport, domain);
        driver.restart_at(usize::from(counter) * WQEBB_BYTES);
        assert_eq!(driver.has_blueflame(), shape.blueflame);
        let (sink, traces) = mpsc::channel();
        if shape.traced {
            driver.set_tracer(Some(Box::new(move |wqe| sink.send(wqe.clone()).unwrap())));
        }
        let (queue, requests, signaled_end) = (queue?, VecDeque::new(), position);
        let interval = if books.queues[queue].takes_credits { 1 } else { depth.div_ceil(2).into() };
        let model = Model {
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
        Some(Self { driver, half, model, traces, counter, doorbells: 0, ring, record, register })
    }

    pub(super) fn post(&mut self, books: &mut Books, dice: &mut Dice) {
        let request = self.model.roll(books, dice);
        _ = self.model.post(books, self.driver.writer(), request, None);
    }

    /// Posts a request that has no buffer, and gives whether it was accepted.
    #[cfg(test)]
    pub(super) fn post_spec(&mut self, books: &mut Books, spec: Spec) -> bool {
        self.model.post(books, self.driver.writer(), (spec, None), None).is_ok()
    }

    /// Posts the hidden NOP that a drain ends with, if it needs one and the QP takes it.
    pub(super) fn signal_tail(&mut self, books: &mut Books) {
        let model = &mut self.model;
        if !self.driver.has_unsignaled_tail()
            || books.lives[model.owner.life].state != QpState::Ready
        {
            return;
        }
        let refusal = self.driver.post_hidden_nop().err();
        assert_eq!(refusal, books.refusal(model.queue));
        if refusal.is_none() {
            books.accept(model.queue);
            let spec = Spec::empty(0, Operation::Nop);
            let entry =
                Posted { reported: false, ..spec.entry(model.queue, model.owner.qpn, &mut None) };
            model.signaled_end = books.queues[model.queue].counters.posted;
            model.requests.push_back(InFlight { spec, entry, has_cqe: true, wqe: Vec::new() });
        }
    }

    pub(super) fn signal_each(&mut self) {
        self.driver.signal_each();
        self.model.interval = 1;
    }

    /// Posts a chain, which may give up at a refusal, go on after one, or be called off.
    pub(super) fn chain(&mut self, books: &mut Books, dice: &mut Dice) {
        let (Self { driver, model, .. }, mut ran, mut refused_keys) = (self, false, Vec::new());
        let (before, signaled_end) = (model.requests.len(), model.signaled_end);
        let start = books.queues[model.queue].counters.posted;
        let (len, stubborn, called_off) = (dice.within(0..=9), dice.one_in(2), dice.one_in(4));
        let build = |chain: &mut SendQueue| {
            ran = true;
            for _ in 0..len {
                let request = model.roll(books, dice);
                match model.post(books, chain.chain_writer(), request, Some((start, signaled_end)))
                {
                    Err(refused) if !stubborn => {
                        let (error, buffer) = (refused.error(), refused.into_buffer());
                        refused_keys = plain::keys(buffer.as_ref());
                        return Err(Refused::new(error, buffer));
                    }
                    _ => {}
                }
            }
            if called_off { Err(PostError::Misaligned.into()) } else { Ok(()) }
        };
        let result = driver.chain(build, Refused::after);
        assert_eq!(ran, books.lives[model.owner.life].state == QpState::Ready);
        if let Some(refused) = result.err().filter(|_| ran) {
            let undone = model.requests.drain(before..).flat_map(|sent| sent.entry.outcome.keys);
            let keys: Vec<u32> = undone.chain(refused_keys).collect();
            assert_eq!(plain::keys(refused.into_buffer().as_ref()), keys);
            (books.queues[model.queue].counters.posted, model.signaled_end) = (start, signaled_end);
        }
    }

    fn wqe_at(&self, counter: u16) -> Vec<u8> {
        let offset = usize::from(counter) * WQEBB_BYTES;
        self.ring.read(offset, CtrlSeg::from_bytes(self.ring.array(offset)).ds() * DS_BYTES)
    }

    /// Rings for all but the last `held` requests, and checks each new WQE, the doorbell record and
    /// all of the register.
    pub(super) fn ring(&mut self, books: &mut Books, held: usize) {
        let held = held.min(self.model.requests.len() - self.model.rung);
        let (end, threads) = (self.driver.seq() - held as u64, [Threads::Any, Threads::One]);
        if held != 0 {
            assert!(self.driver.ring_until(end, &mut self.half).is_ok());
        } else if !self.driver.ring(&mut self.half, threads[self.doorbells / 2 % 2]) {
            assert!(self.model.shape.traced, "a plain doorbell took a call");
            assert!(self.driver.ring_all(&mut self.half).is_ok());
        }
        let (new, mut last) = (self.model.rung..self.model.requests.len() - held, self.counter);
        for index in new.clone() {
            let (bytes, model) = (self.wqe_at(self.counter), &mut self.model);
            let (wqe, sent) =
                (Wqe::parse(&bytes, Transport::Rc).unwrap(), &mut model.requests[index]);
            sent.spec.check(&wqe, sent.has_cqe);
            assert_eq!((wqe.ctrl.index(), wqe.ctrl.qpn()), (self.counter, model.owner.qpn));
            assert!(wqe.ctrl.ds() <= model.shape.limits.ds);
            let trace = self.traces.try_recv().ok().map(|trace| (trace.id(), trace.bytes));
            assert_eq!(trace, model.shape.traced.then(|| (sent.spec.id, bytes.clone())));
            last = self.counter;
            self.counter = last.wrapping_add(bytes.len().div_ceil(WQEBB_BYTES) as u16);
            sent.wqe = bytes;
        }
        self.model.rung = new.end;
        assert_eq!(self.driver.counter_at(end), self.counter);
        assert!(self.traces.try_recv().is_err(), "a WQE was traced that was not rung");

        let mut register = vec![UNWRITTEN; 2 * HALF_BYTES];
        if !new.is_empty() {
            assert_eq!(self.record.word(DBREC_SEND), u32::from(self.counter));
            let blocks = usize::from(self.counter.wrapping_sub(last)) * WQEBB_BYTES;
            let blueflame = self.model.shape.blueflame;
            let len = if blueflame && new.len() == 1 && blocks <= HALF_BYTES { blocks } else { 8 };
            let half = if blueflame { self.doorbells % 2 * HALF_BYTES } else { 0 };
            let copy = self.ring.read(usize::from(last) * WQEBB_BYTES, len);
            register[half..half + len].copy_from_slice(&copy);
            self.doorbells += 1;
            books.queues[self.model.queue].counters.doorbells += 1;
        }
        assert_eq!(self.register.read(0, register.len()), register);
        self.register.write(0, &[UNWRITTEN; 2 * HALF_BYTES]);
    }

    /// Has the device run its next WQE, or fail it. Gives whether there was one.
    pub(super) fn execute(
        &mut self,
        books: &mut Books,
        cq: &mut Cq,
        dice: &mut Dice,
        error: Option<Cause>,
    ) -> bool {
        let Some(sent) = self.model.requests.range(self.model.executed..self.model.rung).next()
        else {
            return false;
        };
        let counter = CtrlSeg::from_bytes(*sent.wqe.first_chunk().unwrap()).index();
        assert_eq!(self.wqe_at(counter), sent.wqe, "a live WQE was overwritten");
        let model = &mut self.model;
        let InFlight { spec, entry, has_cqe, .. } = &mut model.requests[model.executed];
        let (cqe, ends_run) = (noisy_cqe(dice, CqeOpcode::REQ, model.owner.qpn, counter), *has_cqe);
        if let Some(error) = error {
            cq.write_error(cqe, error);
        } else if spec.has_reply() {
            let mut reply = dice.bytes(spec.len as usize);
            entry.fill(&reply, 0);
            if spec.is_atomic() && model.shape.limits.atomics == AtomicReplies::BigEndian {
                reply.reverse();
            }
            let scatters = model.shape.scatters && !dice.one_in(4);
            // SAFETY: the list is that of the WQE, which is outstanding.
            unsafe {
                match has_cqe {
                    true => cq.deliver(cqe, &spec.list, &reply, scatters),
                    false => plain::scatter(&spec.list, &reply),
                }
            }
        } else if *has_cqe {
            cq.write(cqe, [0; CQE_BYTES]);
        }
        model.executed += 1;
        if ends_run || error.is_some() {
            let count = std::mem::take(&mut model.executed);
            model.rung -= count;
            model
                .requests
                .drain(..count - 1)
                .for_each(|sent| books.owe(cq.produced - 1, sent.entry));
            let entry = model.requests.pop_front().unwrap().entry;
            match error {
                Some(error) => books.owe_error(cq, entry, model.owner.life, error),
                None => books.owe(cq.produced - 1, entry),
            }
        }
        true
    }

    /// Stops the device, and starts the counters again.
    pub(super) fn halt(&mut self, books: &mut Books, cq: &Cq) {
        self.driver.rewind();
        let model = &mut self.model;
        books.flush(cq, model.requests.drain(..).map(|sent| sent.entry));
        model.signaled_end = books.queues[model.queue].counters.posted;
        (model.rung, model.executed, self.counter) = (0, 0, 0);
    }

    pub(super) fn close(mut self, books: &mut Books, cq: &Cq) {
        self.halt(books, cq);
        books.close(cq, self.model.queue);
    }

    /// The WQE counters that a CQE could name, and the ids of the requests that none may retire.
    pub(super) fn exposure(&self) -> (Vec<u16>, Vec<u64>) {
        let (requests, rung) = (&self.model.requests, self.model.rung);
        let counter = |sent: &InFlight| u16::from_be_bytes([sent.wqe[1], sent.wqe[2]]);
        let counters = requests.range(..rung).map(counter).chain([self.counter]).collect();
        (counters, requests.range(rung..).map(|sent| sent.spec.id).collect())
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Posted> {
        self.model.requests.iter().map(|sent| &sent.entry)
    }

    pub(super) fn is_idle(&self, books: &Books) -> bool {
        books.queues[self.model.queue].outstanding() == 0
    }

    pub(super) fn audit(&self, books: &Books) {
        let (driver, model, queue) = (&self.driver, &self.model, &books.queues[self.model.queue]);
        assert_eq!(driver.counters(), queue.counters);
        assert_eq!(driver.free() as u64, books.free(model.queue));
        assert_eq!(driver.outstanding() as u64, queue.outstanding());
        let unsignaled = model.signaled_end < queue.counters.posted && queue.outstanding() > 0;
        assert_eq!(driver.has_unsignaled_tail(), unsignaled);
        let is_wedged =
            queue.outstanding() == queue.depth && queue.counters.completed >= model.signaled_end;
        assert!(!is_wedged, "the queue is full, and no CQE is due");

        let shown = driver.outstanding_wqes();
        assert!((model.requests.len()..=driver.outstanding()).contains(&shown.len()));
        for (trace, sent) in shown.iter().rev().zip(model.requests.iter().rev()) {
            assert_eq!(trace.id(), sent.spec.id);
            assert!(sent.wqe.is_empty() || trace.bytes() == sent.wqe, "a live WQE has changed");
        }
    }
}
