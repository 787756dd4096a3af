//! The cases that a script cannot reach.

use std::panic::{self, AssertUnwindSafe};

use mlx5_hwdefs::{CQE_BYTES, Cqe};

use super::Dice;
use super::cq::CqShape;
use super::recv::RecvShape;
use super::send::SendShape;
use super::world::World;
use crate::cq::Poller;
use crate::{Completion, Operation, QpState, Status};

const QPN: u32 = 0x40;
const ENTRIES: u32 = 64;

fn world(start: u64) -> (World, Poller) {
    World::new(CqShape { entries: ENTRIES, entry_bytes: 64, batch: 8, credits: false, start })
}

impl World {
    fn add(&mut self, qpn: u32, counter: u16) {
        let sends = SendShape { start: (0, counter), ..SendShape::roll(&mut Dice::default()) };
        self.create_as(qpn, false, sends, Some(RecvShape::roll(&mut Dice::default())));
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

#[test]
fn error_cqes_from_real_cards_fail_the_request_that_they_name() {
    let read = [0, 0, 0, 0, 2 << 32, 0, 0x8813, 0x1001_2abe_0dd0_c1d3];
    let send = [0x73_6565_6e00_0000, 0, 0, 0, 0x13 << 32, 0, 0x9d00_5304, 0x0a00_1542_0019_b0d2];
    let dumps = [
        (read, 0x01_2abe, 0x0dd0, Operation::Read, Status::RemoteAccess, 0x88),
        (send, 0x00_1542, 0x0019, Operation::Send, Status::LocalProtection, 0x53),
    ];
    for (words, qpn, counter, operation, expected, vendor_syndrome) in dumps {
        let cqe = Cqe::from_bytes(zerocopy::transmute!(words.map(u64::to_be_bytes)));
        // On the lap that the card was on, so that not a bit of the entry changes.
        let (mut world, mut poller) = world(u64::from(cqe.op_own.owner()) * u64::from(ENTRIES));
        world.add(qpn, counter);
        let id = world.send(qpn, operation);
        world.cq.write(cqe, [0; CQE_BYTES]);

        let [completion] = &polled(&mut poller)[..] else { panic!("not one completion") };
        let failure = completion.result().unwrap_err();
        assert_eq!((failure.id(), failure.qpn(), failure.operation()), (id, qpn, operation));
        assert_eq!((failure.status(), failure.vendor_syndrome()), (expected, vendor_syndrome));
        let health = &world.qps[&qpn].owner.health;
        assert_eq!((health.state(), health.cause()), (QpState::Failed, Some(failure)));
    }
}

/// The new QP's first CQE has the very number and counter that the old one's request waits for.
#[test]
fn a_qp_number_that_is_reused_in_the_middle_of_a_poll_finds_its_new_owner() {
    let (mut world, mut poller) = world(0);
    world.add(QPN, 0);
    world.add(QPN + 1, 0);
    world.poll_all(&mut poller);
    let (old, other) = (world.send(QPN, Operation::Send), world.complete(QPN + 1));

    let (mut seen, mut new) = (Vec::new(), None);
    poller.poll(usize::MAX, |completion| {
        seen.push(status(&completion));
        new.get_or_insert_with(|| {
            world.add(QPN, 0);
            world.complete(QPN)
        });
    });
    seen.extend(polled(&mut poller).iter().map(status));
    assert_eq!(seen, [(other, None), (old, Some(Status::Flushed)), (new.unwrap(), None)]);
}

#[test]
fn a_handler_that_panics_loses_and_repeats_nothing() {
    let (mut world, mut poller) = world(0);
    world.add(QPN, 0);
    world.poll_all(&mut poller);
    let ids = [world.complete(QPN), world.complete(QPN)];
    let poll = || poller.poll(usize::MAX, |_| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(poll)).is_err());
    assert_eq!(world.cq.unreleased(), 1);
    assert_eq!(polled(&mut poller).iter().map(status).collect::<Vec<_>>(), [(ids[1], None)]);
}
