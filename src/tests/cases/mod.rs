//! Properties over random scripts, and the cases that a script cannot reach.

mod any_script;
mod auto_traits;
mod cqes;
mod lifecycle;
mod one_path;
mod posts;
mod views;

use std::convert::identity;

use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, OpOwn};

use super::Dice;
use super::cq::CqShape;
use super::recv::{Receiver, RecvShape};
use super::request::Spec;
use super::send::SendShape;
use super::world::{Receives, World};
use crate::error::{Operation, Status};
use crate::memory::Refused;
use crate::qp::{Chain, Rc};
use crate::queue::{Accounting, Completion, Poller, RecvQueue, SendQueue};

const QPN: u32 = 0x40;
const ENTRIES: u32 = 64;

fn cq_shape() -> CqShape {
    CqShape {
        entries: ENTRIES,
        entry_bytes: 64,
        compressed: false,
        batch: 8,
        accounting: Accounting::Reserved,
        start: 0,
        clock: None,
        sleeper: None,
    }
}

/// With one QP, which the poller has heard of.
fn world(shape: CqShape) -> (World, Poller) {
    let (mut world, mut poller) = World::new(shape);
    world.add(QPN, 0);
    world.poll_all(&mut poller);
    (world, poller)
}

fn sends() -> SendShape {
    SendShape::roll(&mut Dice::default())
}

fn receives() -> RecvShape {
    RecvShape::roll(&mut Dice::default())
}

fn cqe(opcode: CqeOpcode, format: CqeFormat, qpn: u32, counter: u16, bytes: u32) -> Cqe {
    Cqe {
        op_own: OpOwn::new(opcode, format, false, false),
        sop_drop_qpn: Be32::new(qpn),
        wqe_counter: Be16::new(counter),
        byte_cnt: Be32::new(bytes),
        ..Cqe::default()
    }
}

/// Posts a receive of no bytes, which the books do not hear of.
fn receive(queue: &mut RecvQueue, id: u64) {
    // SAFETY: there is no memory.
    unsafe { queue.push_raw(id, &[]) }.unwrap();
    assert!(queue.publish().is_ok());
}

impl World {
    /// Adds an SRQ, and a QP that uses it.
    fn add_srq(&mut self, qpn: u32, shape: RecvShape) -> &mut RecvQueue {
        self.srq = Receiver::open(&mut self.books, &self.cq, None, shape);
        self.create_as(qpn, false, sends(), None);
        &mut self.srq.as_mut().unwrap().driver
    }

    /// Has the device write a CQE that the books do not hear of.
    fn write(&mut self, cqe: Cqe) {
        self.cq.write(cqe, [0; CQE_BYTES]);
    }

    fn add(&mut self, qpn: u32, counter: u16) {
        let sends = SendShape { start: (0, counter), ..sends() };
        self.create_as(qpn, false, sends, Some(receives()));
    }

    fn sender(&mut self) -> &mut SendQueue {
        &mut self.qps.get_mut(&QPN).unwrap().sender.driver
    }

    fn chain(
        &mut self,
        build: impl FnOnce(&mut Chain<'_, Rc>) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        self.sender().chain(|cursor| build(&mut Chain::new(cursor)), Refused::after)
    }

    fn receiver(&mut self) -> &mut RecvQueue {
        let Receives::Own(rq) = &mut self.qps.get_mut(&QPN).unwrap().receives else {
            unreachable!()
        };
        &mut rq.driver
    }

    fn send(&mut self, qpn: u32, operation: Operation) -> u64 {
        let sender = &mut self.qps.get_mut(&qpn).unwrap().sender;
        let id = self.books.next_id();
        assert!(sender.post_spec(&mut self.books, Spec::empty(id, operation)));
        sender.ring(&mut self.books, 0);
        id
    }

    fn complete(&mut self, qpn: u32) -> u64 {
        let id = self.send(qpn, Operation::Send);
        assert!(self.run_device(qpn, &mut Dice::default(), false, None));
        id
    }
}

fn poll(poller: &mut Poller, max: usize, mut handle: impl FnMut(Completion)) -> usize {
    let handle = |completion| {
        handle(completion);
        Ok::<_, ()>(())
    };
    poller.poll(max, identity, handle).unwrap()
}

fn polled(poller: &mut Poller) -> Vec<Completion> {
    let mut completions = Vec::new();
    while poll(poller, usize::MAX, |completion| completions.push(completion)) > 0 {}
    completions
}

fn status(completion: &Completion) -> (u64, Option<Status>) {
    (completion.id(), completion.result().err().map(|failure| failure.status()))
}

fn statuses(poller: &mut Poller) -> Vec<(u64, Option<Status>)> {
    polled(poller).iter().map(status).collect()
}
