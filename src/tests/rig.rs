//! The test rig: one CQ with its QPs and its SRQ, and the steps of a script.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use mlx5_hwdefs::Syndrome;

use super::Input;
use super::cq::{Cq, CqShape};
use super::model::{Model, Outcome, QpModel, Stop, Syndromes};
use super::recv::{Receiver, RecvShape};
use super::send::{SendShape, Sender};
use crate::error::QpState;
use crate::queue::{Accounting, Completion, CqSpace, Poller, Reservation, Role, SharedState};

/// Most of these numbers collide in the poller's QPN table, are adjacent, or take its last slot.
pub(super) const QP_NUMBERS: [u32; 7] = [0x40, 0x1040, 0x41, 0xff_f040, 0xff_ffff, 0x7ff, 0];
const FLUSH: Syndromes = (Syndrome::FLUSHED, 0xf9);

/// What a QP's two queues share.
#[derive(Clone)]
pub(super) struct QpContext {
    pub(super) qpn: u32,
    /// The QP's index in the model.
    pub(super) qp_index: usize,
    pub(super) state: Arc<SharedState>,
    /// Whether the QP's receives start with a GRH.
    pub(super) datagrams: bool,
}

pub(super) enum RecvSide {
    Own(Box<Receiver>),
    Shared(Reservation),
}

pub(super) struct Qp {
    pub(super) owner: QpContext,
    pub(super) sender: Sender,
    pub(super) receives: RecvSide,
    /// Whether the device has put the QP in the error state, which polling may not have shown yet.
    is_in_error: bool,
}

/// What the handler does with a poll's last completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Returns,
    Fails,
    Panics,
    /// The handler never gets the completion, because the conversion panics.
    ConversionPanics,
}

pub(super) struct Rig {
    pub(super) qps: BTreeMap<u32, Qp>,
    pub(super) srq: Option<Receiver>,
    pub(super) cq: Cq,
    pub(super) model: Model,
}

impl Rig {
    pub(super) fn new(shape: CqShape) -> (Self, Poller) {
        let model = Model::new(&shape);
        let (cq, poller) = Cq::new(shape);
        (Self { qps: BTreeMap::new(), srq: None, cq, model }, poller)
    }

    pub(super) fn arbitrary(input: &mut Input) -> (Self, Poller) {
        let (mut rig, poller) = Self::new(CqShape::arbitrary(input));
        if input.one_in(2) {
            rig.srq = Receiver::open(&mut rig.model, &rig.cq, None, RecvShape::arbitrary(input));
        }
        rig.create(QP_NUMBERS[0], input);
        (rig, poller)
    }

    pub(super) fn step(&mut self, poller: &mut Poller, input: &mut Input) {
        use Ending::{ConversionPanics, Fails, Panics, Returns};
        match input.within(0..=63) {
            0..=44 => self.work(input),
            45..=56 => {
                let max = input.pick(&[64, 1, 2, 3, 64, 0, 1]);
                let ending = input.pick(&[
                    Returns,
                    Fails,
                    Returns,
                    Fails,
                    Returns,
                    Panics,
                    Returns,
                    ConversionPanics,
                ]);
                // Credits return only at the end of a batch, which the model does not track.
                let posts = input.one_in(2) && self.cq.shape.accounting != Accounting::Credits;
                let mut steps_left = 0..24;
                self.poll(poller, max, ending, |rig| {
                    if input.one_in(12) {
                        rig.manage(input);
                    }
                    steps_left.by_ref().take(3 * usize::from(posts)).for_each(|_| rig.work(input));
                });
            }
            57 => poller.set_tracer(input.one_in(4).then(|| Box::new(|_: &_| ()) as _)),
            _ => self.manage(input),
        }
        self.check_state(poller);
    }

    /// Creates, drops or resets a QP.
    fn manage(&mut self, input: &mut Input) {
        match input.within(0..=5) {
            0..=2 => self.create(input.pick(&QP_NUMBERS), input),
            3 => self.pick(input).into_iter().for_each(|qpn| self.destroy(qpn)),
            _ => self.pick(input).into_iter().for_each(|qpn| self.reset(qpn)),
        }
    }

    pub(super) fn pick(&self, input: &mut Input) -> Option<u32> {
        self.qps.keys().nth(input.within(0..=self.qps.len().saturating_sub(1))).copied()
    }

    /// Posts to a QP, or lets the device work on it, or both.
    fn work(&mut self, input: &mut Input) {
        let Some(qpn) = self.pick(input) else { return };
        let (qp, model) = (self.qps.get_mut(&qpn).unwrap(), &mut self.model);
        let (what, rings, works) =
            (input.within(0..=7), !input.one_in(3), input.pick(&[1, 0, 0, 9]));
        match (what, &mut qp.receives) {
            (0..=3, _) => qp.sender.post(model, input),
            (4, _) => qp.sender.chain(model, input),
            (5, _) if input.one_in(16) => qp.sender.signal_each(),
            (5, _) if input.one_in(3) => qp.sender.signal_tail(model),
            (5, _) => {}
            (_, RecvSide::Own(rq)) => {
                let has_failed = model.qps[qp.owner.qp_index].state == QpState::Failed;
                assert_eq!(rq.driver.check_state().is_err(), has_failed);
                rq.post(model, input, qpn);
            }
            (_, RecvSide::Shared(_)) => self.srq.as_mut().unwrap().post(model, input, 0),
        }
        if rings {
            qp.sender.ring(model, input.pick(&[0, 0, 0, 0, 0, 1, 2]));
        }
        for _ in 0..works {
            let error =
                input.one_in(60).then(|| (Syndrome(input.random() as u8), input.random() as u8));
            let receives = if what == 5 { input.one_in(2) } else { what > 5 };
            self.run_device(qpn, input, receives, error);
        }
    }

    /// Runs one WQE or consumes one receive, and returns whether there was one.
    pub(super) fn run_device(
        &mut self,
        qpn: u32,
        input: &mut Input,
        receives: bool,
        error: Option<Syndromes>,
    ) -> bool {
        let (qp, model, cq) = (self.qps.get_mut(&qpn).unwrap(), &mut self.model, &mut self.cq);
        let error = if qp.is_in_error { Some(FLUSH) } else { error };
        // Nothing else keeps an unchecked CQ from overrunning.
        let room = match cq.shape.accounting {
            Accounting::Unchecked => model.capacity - (cq.produced - model.consumed(cq)),
            _ => u16::MAX.into(),
        } as usize;
        let (owner, srq) = (&qp.owner, self.srq.as_mut().filter(|_| !qp.is_in_error));
        let worked = match (receives, &mut qp.receives, srq) {
            _ if room == 0 => false,
            (false, ..) => qp.sender.execute(model, cq, input, error),
            (true, RecvSide::Own(rq), _) => rq.consume(model, cq, input, owner, error, room),
            (true, _, Some(srq)) => srq.consume(model, cq, input, owner, error, room),
            _ => false,
        };
        qp.is_in_error |= worked && error.is_some();
        worked
    }

    /// Polls for `last` completions, checks each, and calls `react` from inside the handler.
    pub(super) fn poll(
        &mut self,
        poller: &mut Poller,
        last: usize,
        ending: Ending,
        mut react: impl FnMut(&mut Self),
    ) -> usize {
        // A poll that ends early must be ended by the handler, and not by `max`.
        let max = if ending == Ending::Returns || last == 0 { last } else { usize::MAX };
        let (last, mut seen) = (last.min(CqSpace::BATCH as usize), 0);
        let mut convert = |completion: Completion| {
            self.model.check_next(&self.cq, &Outcome::from(&completion));
            seen += 1;
            react(self);
            if seen == last && ending == Ending::ConversionPanics {
                panic::resume_unwind(Box::new(ending));
            }
            seen == last
        };
        let handle = |is_last| match ending {
            Ending::Fails if is_last => Err(ending),
            Ending::Panics if is_last => panic::resume_unwind(Box::new(ending)),
            _ => Ok(()),
        };
        let poll = || match max {
            1 => Ok(poller.poll_one().map(&mut convert).iter().len()),
            _ => poller.poll(max, convert, handle),
        };
        let result = panic::catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|payload| {
            match payload.downcast() {
                Ok(ending) => Err(*ending),
                Err(payload) => panic::resume_unwind(payload),
            }
        });
        let is_cut = ending != Ending::Returns && seen == last && last != 0;
        assert_eq!(result, if is_cut { Err(ending) } else { Ok(seen) });
        assert!(seen <= last);
        if seen < last {
            self.model.retire_unreported(&self.cq, u64::MAX);
            self.model.apply_releases(&self.cq);
            let left = (self.model.completed.len(), self.model.stops.len());
            assert_eq!(left, (0, 0), "the poll left something behind");
            assert!(!poller.is_ready());
        }
        seen
    }

    /// Creates a QP, in place of any QP that has this number.
    pub(super) fn create(&mut self, qpn: u32, input: &mut Input) {
        let (datagrams, shares) = (input.one_in(4), input.one_in(2));
        let (sends, receives) = (SendShape::arbitrary(input), RecvShape::arbitrary(input));
        self.create_as(
            qpn,
            datagrams,
            sends,
            Some(receives).filter(|_| !shares || self.srq.is_none()),
        );
    }

    /// Creates a QP of these shapes. Without `receives`, the QP uses the SRQ.
    pub(super) fn create_as(
        &mut self,
        qpn: u32,
        datagrams: bool,
        sends: SendShape,
        receives: Option<RecvShape>,
    ) {
        self.destroy(qpn);
        let (model, cq, state) = (&mut self.model, &self.cq, SharedState::new(QpState::Ready));
        let owner = QpContext { qpn, qp_index: model.qps.len(), state: state.into(), datagrams };
        model.qps.push(QpModel { state: QpState::Ready, resets: 0 });
        let Some(sender) = Sender::open(model, cq, owner.clone(), sends) else { return };
        let receives = match receives {
            Some(shape) => match Receiver::open(model, cq, Some((&owner, Role::Rq)), shape) {
                Some(rq) => RecvSide::Own(Box::new(rq)),
                None => return sender.close(model, cq),
            },
            None => {
                let srq = self.srq.as_ref().unwrap().driver.reservation.queue.clone();
                let member = owner.receives(Role::SrqMember(srq), 0);
                RecvSide::Shared(Reservation::open(&cq.shared, member, 0).unwrap())
            }
        };
        self.qps.insert(qpn, Qp { owner, sender, receives, is_in_error: false });
    }

    pub(super) fn destroy(&mut self, qpn: u32) {
        let Some(qp) = self.qps.remove(&qpn) else { return };
        qp.sender.close(&mut self.model, &self.cq);
        if let RecvSide::Own(rq) = qp.receives {
            rq.close(&mut self.model, &self.cq);
        }
    }

    /// Resets a QP and connects it again.
    pub(super) fn reset(&mut self, qpn: u32) {
        let (qp, model) = (self.qps.get_mut(&qpn).unwrap(), &mut self.model);
        qp.owner.state.fail(None);
        qp.sender.stop(model, &self.cq);
        let floors = [
            qp.sender.driver.renew(),
            match &mut qp.receives {
                RecvSide::Own(rq) => {
                    rq.stop(model, &self.cq);
                    rq.driver.renew()
                }
                RecvSide::Shared(member) => member.flush(),
            },
        ];
        assert_eq!(floors, [self.cq.produced; 2]);
        qp.owner.state.restart(floors);
        qp.owner.state.connected();
        let expected = &mut model.qps[qp.owner.qp_index];
        (expected.state, expected.resets, qp.is_in_error) =
            (QpState::Ready, expected.resets + 1, false);
    }

    pub(super) fn check_state(&self, poller: &Poller) {
        let model = &self.model;
        assert_eq!(self.cq.shared.space.available(), model.available());
        self.cq.check_state(poller, model.consumed(&self.cq));
        assert_eq!(poller.unmatched, 0);
        let is_flush = |(_, stop): &(u64, Stop)| matches!(stop, Stop::Flush(_));
        assert!(
            !poller.is_idle() || model.completed.is_empty() && !model.stops.iter().any(is_flush)
        );
        self.srq.iter().for_each(|srq| srq.check_state(&self.model));
        for qp in self.qps.values() {
            assert_eq!(qp.owner.state.get(), self.model.qps[qp.owner.qp_index].state);
            qp.sender.check_state(&self.model);
            if let RecvSide::Own(rq) = &qp.receives {
                rq.check_state(&self.model);
            }
        }
    }

    pub(super) fn poll_all(&mut self, poller: &mut Poller) {
        while self.poll(poller, usize::MAX, Ending::Returns, |_| {}) > 0 {}
        self.check_state(poller);
    }

    /// Lets the device run all the sends of a QP, and polls their completions.
    pub(super) fn run_sends(&mut self, poller: &mut Poller, qpn: u32) {
        self.qps.get_mut(&qpn).unwrap().sender.ring(&mut self.model, 0);
        self.poll_all(poller);
        while self.run_device(qpn, &mut Input::default(), false, None) {
            self.poll_all(poller);
        }
    }

    pub(super) fn destroy_all(&mut self) {
        while let Some(&qpn) = self.qps.keys().next() {
            self.destroy(qpn);
        }
        self.srq.take().into_iter().for_each(|srq| srq.close(&mut self.model, &self.cq));
    }

    /// Drains each send queue with at most one NOP, then drops every queue and polls what is left.
    pub(super) fn drain(mut self, poller: &mut Poller) {
        for qpn in self.qps.keys().copied().collect::<Vec<_>>() {
            self.run_sends(poller, qpn);
            let qp = self.qps.get_mut(&qpn).unwrap();
            qp.sender.signal_tail(&mut self.model);
            self.run_sends(poller, qpn);
            let qp = &self.qps[&qpn];
            let has_failed = qp.owner.state.is(QpState::Failed);
            assert!(qp.sender.is_idle(&self.model) || has_failed, "the send queue cannot drain");
        }
        self.destroy_all();
        self.poll_all(poller);
        assert_eq!(self.model.available(), self.model.capacity);
        assert!(self.model.queues.iter().all(|queue| queue.outstanding() == 0));
    }
}
