//! One CQ with its QPs and its SRQ, and the steps of a script.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use mlx5_hwdefs::Syndrome;

use super::Dice;
use super::books::{Books, Cause, Life, Outcome, Stop};
use super::cq::{Cq, CqShape};
use super::recv::{Receiver, RecvShape};
use super::send::{SendShape, Sender};
use crate::error::QpState;
use crate::queue::{Accounting, Completion, CqSpace, Poller, Reservation, Role, SharedState};

/// Most of these share a slot of the poller's table, or a neighbour's, or its last.
pub(super) const QP_NUMBERS: [u32; 7] = [0x40, 0x1040, 0x41, 0xff_f040, 0xff_ffff, 0x7ff, 0];
const FLUSH: Cause = (Syndrome::FLUSHED, 0xf9);

/// What a QP's two queues share.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) qpn: u32,
    /// Its place in the books.
    pub(super) life: usize,
    pub(super) state: Arc<SharedState>,
    /// Whether its receives have a GRH.
    pub(super) datagrams: bool,
}

pub(super) enum Receives {
    Own(Box<Receiver>),
    Shared(Reservation),
}

pub(super) struct Qp {
    pub(super) owner: Owner,
    pub(super) sender: Sender,
    pub(super) receives: Receives,
    /// Whether the device has failed it, which polling may not have shown yet.
    broken: bool,
}

/// What the handler does with a poll's last completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Returns,
    Fails,
    Panics,
    /// It never gets it, since converting it panics.
    ConversionPanics,
}

pub(super) struct World {
    pub(super) qps: BTreeMap<u32, Qp>,
    pub(super) srq: Option<Receiver>,
    pub(super) cq: Cq,
    pub(super) books: Books,
}

impl World {
    pub(super) fn new(shape: CqShape) -> (Self, Poller) {
        let books = Books::new(&shape);
        let (cq, poller) = Cq::new(shape);
        (Self { qps: BTreeMap::new(), srq: None, cq, books }, poller)
    }

    pub(super) fn roll(dice: &mut Dice) -> (Self, Poller) {
        let (mut world, poller) = Self::new(CqShape::roll(dice));
        if dice.one_in(2) {
            world.srq = Receiver::open(&mut world.books, &world.cq, None, RecvShape::roll(dice));
        }
        world.create(QP_NUMBERS[0], dice);
        (world, poller)
    }

    pub(super) fn step(&mut self, poller: &mut Poller, dice: &mut Dice) {
        use Ending::{ConversionPanics, Fails, Panics, Returns};
        match dice.within(0..=63) {
            0..=44 => self.work(dice),
            45..=56 => {
                let max = dice.pick(&[64, 1, 2, 3, 64, 0, 1]);
                let ending = dice.pick(&[
                    Returns,
                    Fails,
                    Returns,
                    Fails,
                    Returns,
                    Panics,
                    Returns,
                    ConversionPanics,
                ]);
                // A credit comes back only when its batch ends, which the books do not follow.
                let posts = dice.one_in(2) && self.cq.shape.accounting != Accounting::Credits;
                let mut reactions = 0..24;
                self.poll(poller, max, ending, |world| {
                    if dice.one_in(12) {
                        world.manage(dice);
                    }
                    reactions.by_ref().take(3 * usize::from(posts)).for_each(|_| world.work(dice));
                });
            }
            57 => poller.set_tracer(dice.one_in(4).then(|| Box::new(|_: &_| ()) as _)),
            _ => self.manage(dice),
        }
        self.audit(poller);
    }

    /// Makes, drops or resets a QP.
    fn manage(&mut self, dice: &mut Dice) {
        match dice.within(0..=5) {
            0..=2 => self.create(dice.pick(&QP_NUMBERS), dice),
            3 => self.pick(dice).into_iter().for_each(|qpn| self.destroy(qpn)),
            _ => self.pick(dice).into_iter().for_each(|qpn| self.reset(qpn)),
        }
    }

    fn pick(&self, dice: &mut Dice) -> Option<u32> {
        self.qps.keys().nth(dice.within(0..=self.qps.len().saturating_sub(1))).copied()
    }

    /// Posts to a QP, or lets the device work on it, or both.
    fn work(&mut self, dice: &mut Dice) {
        let Some(qpn) = self.pick(dice) else { return };
        let (qp, books) = (self.qps.get_mut(&qpn).unwrap(), &mut self.books);
        let (what, rings, works) = (dice.within(0..=7), !dice.one_in(3), dice.pick(&[1, 0, 0, 9]));
        match (what, &mut qp.receives) {
            (0..=3, _) => qp.sender.post(books, dice),
            (4, _) => qp.sender.chain(books, dice),
            (5, _) if dice.one_in(16) => qp.sender.signal_each(),
            (5, _) if dice.one_in(3) => qp.sender.signal_tail(books),
            (5, _) => {}
            (_, Receives::Own(rq)) => {
                let has_failed = books.lives[qp.owner.life].state == QpState::Failed;
                assert_eq!(rq.driver.check_state().is_err(), has_failed);
                rq.post(books, dice, qpn);
            }
            (_, Receives::Shared(_)) => self.srq.as_mut().unwrap().post(books, dice, 0),
        }
        if rings {
            qp.sender.ring(books, dice.pick(&[0, 0, 0, 0, 0, 1, 2]));
        }
        for _ in 0..works {
            let error = dice.one_in(60).then(|| (Syndrome(dice.noise() as u8), dice.noise() as u8));
            let receives = if what == 5 { dice.one_in(2) } else { what > 5 };
            self.run_device(qpn, dice, receives, error);
        }
    }

    /// Runs one WQE or consumes one receive, and gives whether there was one.
    pub(super) fn run_device(
        &mut self,
        qpn: u32,
        dice: &mut Dice,
        receives: bool,
        error: Option<Cause>,
    ) -> bool {
        let (qp, books, cq) = (self.qps.get_mut(&qpn).unwrap(), &mut self.books, &mut self.cq);
        let error = if qp.broken { Some(FLUSH) } else { error };
        // Nothing else keeps an unchecked CQ from overrunning.
        let room = match cq.shape.accounting {
            Accounting::Unchecked => books.capacity - (cq.produced - books.consumed(cq)),
            _ => u16::MAX.into(),
        } as usize;
        let (owner, srq) = (&qp.owner, self.srq.as_mut().filter(|_| !qp.broken));
        let worked = match (receives, &mut qp.receives, srq) {
            _ if room == 0 => false,
            (false, ..) => qp.sender.execute(books, cq, dice, error),
            (true, Receives::Own(rq), _) => rq.consume(books, cq, dice, owner, error, room),
            (true, _, Some(srq)) => srq.consume(books, cq, dice, owner, error, room),
            _ => false,
        };
        qp.broken |= worked && error.is_some();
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
        // Only the handler is to stop a poll that does not run to its end.
        let max = if ending == Ending::Returns || last == 0 { last } else { usize::MAX };
        let (last, mut seen) = (last.min(CqSpace::BATCH as usize), 0);
        let mut convert = |completion: Completion| {
            self.books.settle(&self.cq, &Outcome::from(&completion));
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
            self.books.settle_quiet(&self.cq, u64::MAX);
            self.books.settle_releases(&self.cq);
            let left = (self.books.due.len(), self.books.stops.len());
            assert_eq!(left, (0, 0), "the poll left something behind");
            assert!(!poller.is_ready());
        }
        seen
    }

    /// Makes a QP, in place of any that has this number.
    pub(super) fn create(&mut self, qpn: u32, dice: &mut Dice) {
        let (datagrams, shares) = (dice.one_in(4), dice.one_in(2));
        let (sends, receives) = (SendShape::roll(dice), RecvShape::roll(dice));
        self.create_as(
            qpn,
            datagrams,
            sends,
            Some(receives).filter(|_| !shares || self.srq.is_none()),
        );
    }

    /// Without `receives`, it uses the SRQ.
    pub(super) fn create_as(
        &mut self,
        qpn: u32,
        datagrams: bool,
        sends: SendShape,
        receives: Option<RecvShape>,
    ) {
        self.destroy(qpn);
        let (books, cq, state) = (&mut self.books, &self.cq, SharedState::new(QpState::Ready));
        let owner = Owner { qpn, life: books.lives.len(), state: state.into(), datagrams };
        books.lives.push(Life { state: QpState::Ready, number: 0 });
        let Some(sender) = Sender::open(books, cq, owner.clone(), sends) else { return };
        let receives = match receives {
            Some(shape) => match Receiver::open(books, cq, Some((&owner, Role::Rq)), shape) {
                Some(rq) => Receives::Own(Box::new(rq)),
                None => return sender.close(books, cq),
            },
            None => {
                let srq = self.srq.as_ref().unwrap().driver.reservation.queue.clone();
                let member = owner.receives(Role::SrqMember(srq), 0);
                Receives::Shared(Reservation::open(&cq.shared, member, 0).unwrap())
            }
        };
        self.qps.insert(qpn, Qp { owner, sender, receives, broken: false });
    }

    pub(super) fn destroy(&mut self, qpn: u32) {
        let Some(qp) = self.qps.remove(&qpn) else { return };
        qp.sender.close(&mut self.books, &self.cq);
        if let Receives::Own(rq) = qp.receives {
            rq.close(&mut self.books, &self.cq);
        }
    }

    /// Resets a QP and connects it again.
    pub(super) fn reset(&mut self, qpn: u32) {
        let (qp, books) = (self.qps.get_mut(&qpn).unwrap(), &mut self.books);
        qp.owner.state.fail(None);
        qp.sender.halt(books, &self.cq);
        let floors = [
            qp.sender.driver.renew(),
            match &mut qp.receives {
                Receives::Own(rq) => {
                    rq.halt(books, &self.cq);
                    rq.driver.renew()
                }
                Receives::Shared(member) => member.flush(),
            },
        ];
        assert_eq!(floors, [self.cq.produced; 2]);
        qp.owner.state.restart(floors);
        qp.owner.state.connected();
        let life = &mut books.lives[qp.owner.life];
        (life.state, life.number, qp.broken) = (QpState::Ready, life.number + 1, false);
    }

    pub(super) fn audit(&self, poller: &Poller) {
        let books = &self.books;
        assert_eq!(self.cq.shared.space.available(), books.available());
        self.cq.audit(poller, books.consumed(&self.cq));
        assert_eq!(poller.unmatched, 0);
        let is_flush = |(_, stop): &(u64, Stop)| matches!(stop, Stop::Flush(_));
        assert!(!poller.is_idle() || books.due.is_empty() && !books.stops.iter().any(is_flush));
        self.srq.iter().for_each(|srq| srq.audit(&self.books));
        for qp in self.qps.values() {
            assert_eq!(qp.owner.state.get(), self.books.lives[qp.owner.life].state);
            qp.sender.audit(&self.books);
            if let Receives::Own(rq) = &qp.receives {
                rq.audit(&self.books);
            }
        }
    }

    pub(super) fn poll_all(&mut self, poller: &mut Poller) {
        while self.poll(poller, usize::MAX, Ending::Returns, |_| {}) > 0 {}
        self.audit(poller);
    }

    /// Lets the device run all the sends of a QP, and polls them.
    pub(super) fn run_sends(&mut self, poller: &mut Poller, qpn: u32) {
        self.qps.get_mut(&qpn).unwrap().sender.ring(&mut self.books, 0);
        self.poll_all(poller);
        while self.run_device(qpn, &mut Dice::default(), false, None) {
            self.poll_all(poller);
        }
    }

    pub(super) fn destroy_all(&mut self) {
        while let Some(&qpn) = self.qps.keys().next() {
            self.destroy(qpn);
        }
        self.srq.take().into_iter().for_each(|srq| srq.close(&mut self.books, &self.cq));
    }

    /// Drains each send queue with no more than one NOP, then drops all and polls what is left.
    pub(super) fn settle(mut self, poller: &mut Poller) {
        for qpn in self.qps.keys().copied().collect::<Vec<_>>() {
            self.run_sends(poller, qpn);
            let qp = self.qps.get_mut(&qpn).unwrap();
            qp.sender.signal_tail(&mut self.books);
            self.run_sends(poller, qpn);
            let qp = &self.qps[&qpn];
            let has_failed = qp.owner.state.is(QpState::Failed);
            assert!(qp.sender.is_idle(&self.books) || has_failed, "it cannot drain");
        }
        self.destroy_all();
        self.poll_all(poller);
        assert_eq!(self.books.available(), self.books.capacity);
        assert!(self.books.queues.iter().all(|queue| queue.outstanding() == 0));
    }
}
