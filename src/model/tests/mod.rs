//! Properties over random scripts, and the cases that a script cannot reach.

mod any_script;
mod cqes;
mod lifecycle;
mod views;

use super::Dice;
use super::cq::CqShape;
use super::recv::RecvShape;
use super::send::SendShape;
use super::world::{Receives, World};
use crate::cq::Poller;
use crate::recv::RecvQueue;
use crate::send::SendQueue;
use crate::{Completion, Operation, Status};

const QPN: u32 = 0x40;
const ENTRIES: u32 = 64;

fn cq_shape() -> CqShape {
    CqShape { entries: ENTRIES, entry_bytes: 64, batch: 8, credits: false, start: 0, sleeper: None }
}

/// With one QP, which the poller has heard of.
fn world(shape: CqShape) -> (World, Poller) {
    let (mut world, mut poller) = World::new(shape);
    world.add(QPN, 0);
    world.poll_all(&mut poller);
    (world, poller)
}

impl World {
    fn add(&mut self, qpn: u32, counter: u16) {
        let sends = SendShape { start: (0, counter), ..SendShape::roll(&mut Dice::default()) };
        self.create_as(qpn, false, sends, Some(RecvShape::roll(&mut Dice::default())));
    }

    fn sender(&mut self) -> &mut SendQueue {
        &mut self.qps.get_mut(&QPN).unwrap().sender.driver
    }

    fn receiver(&mut self) -> &mut RecvQueue {
        let Receives::Own(rq) = &mut self.qps.get_mut(&QPN).unwrap().receives else {
            unreachable!()
        };
        &mut rq.driver
    }

    fn send(&mut self, qpn: u32, operation: Operation) -> u64 {
        let sender = &mut self.qps.get_mut(&qpn).unwrap().sender;
        let id = sender.post_empty(&mut self.books, operation).unwrap();
        sender.ring(&mut self.books);
        id
    }

    fn complete(&mut self, qpn: u32) -> u64 {
        let id = self.send(qpn, Operation::Send);
        assert!(self.run_device(qpn, &mut Dice::default(), false, None));
        id
    }
}

fn polled(poller: &mut Poller) -> Vec<Completion> {
    let mut completions = Vec::new();
    while poller.poll(usize::MAX, |completion| completions.push(completion)) > 0 {}
    completions
}

fn status(completion: &Completion) -> (u64, Option<Status>) {
    (completion.id(), completion.result().err().map(|failure| failure.status()))
}

fn statuses(poller: &mut Poller) -> Vec<(u64, Option<Status>)> {
    polled(poller).iter().map(status).collect()
}
