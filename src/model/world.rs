//! One CQ with its QPs and its SRQ, and the steps of a script.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlx5_hwdefs::Syndrome;

use super::Dice;
use super::books::{Books, Life, Outcome};
use super::cq::{Cq, CqShape};
use super::recv::{Receiver, RecvShape};
use super::send::{SendShape, Sender};
use crate::cq::Poller;
use crate::health::Health;
use crate::ledger::Order;
use crate::window::Window;
use crate::{Operation, QpState};

/// Most of these share a slot of the poller's table, or a neighbour's, or its last.
pub(super) const QP_NUMBERS: [u32; 7] = [0x40, 0x1040, 0x41, 0xff_f040, 0xff_ffff, 0x7ff, 0];
const FLUSH: (Syndrome, u8) = (Syndrome::FLUSHED, 0xf9);

/// What a QP's two queues share.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) qpn: u32,
    /// Its place in the books.
    pub(super) life: usize,
    pub(super) health: Arc<Health>,
    /// Whether its receives have a GRH.
    pub(super) datagrams: bool,
}

pub(super) enum Receives {
    Own(Box<Receiver>),
    Shared(Window),
}

pub(super) struct Qp {
    pub(super) owner: Owner,
    pub(super) sender: Sender,
    pub(super) receives: Receives,
    /// Whether the device has failed it, which polling may not have shown yet.
    broken: bool,
}

pub(super) struct World {
    pub(super) qps: BTreeMap<u32, Qp>,
    pub(super) srq: Option<Receiver>,
    pub(super) cq: Cq,
    pub(super) books: Books,
}

impl World {
    pub(super) fn new(shape: CqShape) -> (Self, Poller) {
        let books = Books { capacity: shape.capacity().into(), ..Books::default() };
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
        match dice.within(0..=63) {
            0..=45 => self.work(dice),
            46..=57 => {
                let max = dice.pick(&[64, 1, 2, 3, 64, 0]);
                // A credit comes back only when its batch ends, which the books do not follow.
                let reacts = dice.one_in(2) && !self.cq.shape.credits;
                self.poll(poller, max, |world| {
                    (0..3 * usize::from(reacts)).for_each(|_| world.work(dice))
                });
            }
            58..=60 => self.create(dice.pick(&QP_NUMBERS), dice),
            61 => self.pick(dice).into_iter().for_each(|qpn| self.destroy(qpn)),
            _ => self.pick(dice).into_iter().for_each(|qpn| self.reset(qpn)),
        }
        self.audit(poller);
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
            (5, _) => {}
            (_, Receives::Own(rq)) => {
                let has_failed = books.lives[qp.owner.life].state == QpState::Failed;
                assert_eq!(rq.driver.check_state().is_err(), has_failed);
                rq.post(books, dice, qpn);
            }
            (_, Receives::Shared(_)) => self.srq.as_mut().unwrap().post(books, dice, 0),
        }
        if rings {
            qp.sender.ring(books);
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
        error: Option<(Syndrome, u8)>,
    ) -> bool {
        let (qp, books, cq) = (self.qps.get_mut(&qpn).unwrap(), &mut self.books, &mut self.cq);
        let error = if qp.broken { Some(FLUSH) } else { error };
        let worked = match (receives, &mut qp.receives, &mut self.srq) {
            (false, ..) => qp.sender.execute(books, cq, dice, error),
            (true, Receives::Own(rq), _) => rq.consume(books, cq, dice, &qp.owner, error),
            (true, _, Some(srq)) if !qp.broken => srq.consume(books, cq, dice, &qp.owner, error),
            _ => false,
        };
        qp.broken |= worked && error.is_some();
        worked
    }

    /// Polls once, checks each completion, and calls `react` from inside the handler.
    pub(super) fn poll(
        &mut self,
        poller: &mut Poller,
        max: usize,
        mut react: impl FnMut(&mut Self),
    ) -> usize {
        let mut seen = 0;
        let count = poller.poll(max, |completion| {
            assert_eq!(Some(Outcome::from(&completion)), self.books.next_outcome());
            seen += 1;
            react(self);
        });
        let max = max.min(self.cq.shape.batch);
        assert!(count == seen && count <= max);
        if count < max {
            assert_eq!(self.books.next_outcome(), None, "the poll left a completion behind");
            assert_eq!(poller.index(), self.cq.produced);
            assert!(!poller.is_ready());
        }
        count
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
        let (books, cq, health) = (&mut self.books, &self.cq, Health::new(QpState::Ready));
        let owner = Owner { qpn, life: books.lives.len(), health: health.into(), datagrams };
        books.lives.push(Life { state: QpState::Ready, number: 0 });
        let Some(sender) = Sender::open(books, cq, owner.clone(), sends) else { return };
        let receives = match receives {
            Some(shape) => match Receiver::open(books, cq, Some(&owner), shape) {
                Some(rq) => Receives::Own(Box::new(rq)),
                None => return sender.close(books),
            },
            None => {
                let (mut ledger, srq) = (owner.recv_ledger(0, 0), self.srq.as_ref().unwrap());
                ledger.order = Order::Through(srq.driver.window.ledger.clone());
                Receives::Shared(Window::open(&cq.mailbox, ledger, 0).unwrap())
            }
        };
        self.qps.insert(qpn, Qp { owner, sender, receives, broken: false });
    }

    pub(super) fn destroy(&mut self, qpn: u32) {
        let Some(qp) = self.qps.remove(&qpn) else { return };
        qp.sender.close(&mut self.books);
        if let Receives::Own(rq) = qp.receives {
            rq.close(&mut self.books);
        }
    }

    /// Resets a QP and connects it again.
    pub(super) fn reset(&mut self, qpn: u32) {
        let (qp, books) = (self.qps.get_mut(&qpn).unwrap(), &mut self.books);
        qp.owner.health.fail(None);
        qp.sender.halt(books);
        let window = match &mut qp.receives {
            Receives::Own(rq) => {
                rq.halt(books);
                &rq.driver.window
            }
            Receives::Shared(window) => &*window,
        };
        let floors = [qp.sender.driver.ring.window.flush(), window.flush()];
        assert_eq!(floors, [self.cq.produced; 2]);
        qp.owner.health.restart(floors);
        qp.owner.health.connected();
        let life = &mut books.lives[qp.owner.life];
        (life.state, life.number, qp.broken) = (QpState::Ready, life.number + 1, false);
    }

    pub(super) fn audit(&self, poller: &Poller) {
        assert_eq!(self.cq.mailbox.account.available(), self.books.available());
        assert_eq!(u64::from(self.cq.unreleased()), self.cq.produced - poller.index());
        assert_eq!(poller.slow.strays, 0);
        self.srq.iter().for_each(|srq| srq.audit(&self.books));
        for qp in self.qps.values() {
            assert_eq!(qp.owner.health.state(), self.books.lives[qp.owner.life].state);
            qp.sender.audit(&self.books);
            if let Receives::Own(rq) = &qp.receives {
                rq.audit(&self.books);
            }
        }
    }

    pub(super) fn poll_all(&mut self, poller: &mut Poller) {
        while self.poll(poller, usize::MAX, |_| {}) > 0 {}
        self.audit(poller);
    }

    /// Lets the device run all the sends of a QP, and polls them.
    pub(super) fn run_sends(&mut self, poller: &mut Poller, qpn: u32) {
        self.qps.get_mut(&qpn).unwrap().sender.ring(&mut self.books);
        while self.run_device(qpn, &mut Dice::default(), false, None) {}
        self.poll_all(poller);
    }

    pub(super) fn destroy_all(&mut self) {
        while let Some(&qpn) = self.qps.keys().next() {
            self.destroy(qpn);
        }
        self.srq.take().into_iter().for_each(|srq| srq.close(&mut self.books));
    }

    /// Drains each send queue with no more than one NOP, then drops all and polls what is left.
    pub(super) fn settle(mut self, poller: &mut Poller) {
        for qpn in self.qps.keys().copied().collect::<Vec<_>>() {
            self.run_sends(poller, qpn);
            let qp = self.qps.get_mut(&qpn).unwrap();
            if !qp.sender.is_idle(&self.books) {
                let has_failed = qp.owner.health.is(QpState::Failed);
                let nop = qp.sender.post_empty(&mut self.books, Operation::Nop);
                assert!(nop.is_some() || has_failed, "it cannot drain");
                self.run_sends(poller, qpn);
                assert!(self.qps[&qpn].sender.is_idle(&self.books) || has_failed);
            }
        }
        self.destroy_all();
        self.poll_all(poller);
        assert_eq!(self.books.available(), self.books.capacity);
        assert!(self.books.queues.iter().all(|queue| queue.outstanding() == 0));
    }
}
