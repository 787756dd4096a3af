//! CQEs that a sound device does not write, and some that real ones did.

use std::sync::mpsc;

use mlx5_hwdefs::{Be64, Syndrome};

use super::*;
use crate::error::{Failure, QpState};
use crate::memory::Sge;
use crate::queue::{Clock, Direction, SharedState};
use crate::tests::plain;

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
        let start = u64::from(cqe.op_own.owner()) * u64::from(ENTRIES);
        let (mut world, mut poller) = world(CqShape { start, ..cq_shape() });
        world.add(qpn, counter);
        let id = world.send(qpn, operation);
        world.write(cqe);

        let [completion] = &polled(&mut poller)[..] else { panic!("not one completion") };
        let failure = completion.result().unwrap_err();
        assert_eq!((failure.id(), failure.qpn(), failure.operation()), (id, qpn, operation));
        assert_eq!((failure.status(), failure.vendor_syndrome()), (expected, vendor_syndrome));
        let state = &world.qps[&qpn].owner.state;
        assert_eq!((state.get(), state.cause()), (QpState::Failed, Some(failure)));
    }
}

#[test]
fn a_cqe_that_names_no_request_is_counted_and_completes_nothing() {
    use CqeFormat::{Compressed, Plain};
    let (mut world, mut poller) = world(cq_shape());
    let id = world.send(QPN, Operation::Send);
    receive(world.receiver(), 7);
    let [sent, received] =
        [CqeOpcode::REQ, CqeOpcode::RESP_SEND].map(|op| cqe(op, Plain, QPN, 0, 0));
    let strays = [
        cqe(CqeOpcode::REQ, Plain, QPN + 0x1000, 0, 0),
        cqe(CqeOpcode::REQ, Plain, QPN, 1, 0),
        cqe(CqeOpcode::REQ, Compressed, QPN, 0, 0),
        cqe(CqeOpcode::RESP_SEND, Plain, QPN + 0x1000, 0, 0),
        cqe(CqeOpcode::RESP_SEND, Plain, QPN, 1, 0),
        cqe(CqeOpcode::RESP_SEND, Compressed, QPN, 0, 0),
        cqe(CqeOpcode::RESIZE_CQ, Plain, QPN, 0, 0),
        cqe(CqeOpcode::SIG_ERR, Plain, QPN, 0, 0),
    ];
    strays.iter().for_each(|&stray| world.write(stray));
    assert!(poller.is_ready());
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![], 8));

    [sent, sent, received, received].into_iter().for_each(|cqe| world.write(cqe));
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![(id, None), (7, None)], 10));
}

#[test]
fn data_that_cannot_be_delivered_is_a_length_error() {
    use CqeFormat::{Plain, Scatter32, Scatter64};
    // The receive has room for 40 bytes. In a raw one, the QP must expect data inside the CQE.
    for (format, bytes, expects_data, fits) in [
        (Plain, 40, false, true),
        (Plain, 41, false, false),
        (Scatter32, 32, true, true),
        (Scatter32, 33, true, false),
        (Scatter32, 1, false, false),
        (Scatter64, 1, true, false),
    ] {
        let (mut world, mut poller) = World::new(cq_shape());
        let receives = RecvShape { scatters: expects_data, ..receives() };
        world.create_as(QPN, false, sends(), Some(receives));
        let memory = plain::Plain::new(64, 0);
        let list = [Sge::new(memory.ptr().as_ptr().expose_provenance() as u64, 40, 1)];
        // SAFETY: the memory outlives the poll.
        unsafe { world.receiver().push_raw(7, &list) }.unwrap();
        assert!(world.receiver().publish().is_ok());
        world.write(cqe(CqeOpcode::RESP_SEND, format, QPN, 0, bytes));
        let expected = [(7, (!fits).then_some(Status::LocalLength))];
        assert_eq!(statuses(&mut poller), expected, "{bytes} bytes as {format:?}");
    }
}

#[test]
fn a_tracer_sees_each_cqe_once() {
    let ((mut world, mut poller), (sink, traces)) = (world(cq_shape()), mpsc::channel());
    poller.set_tracer(Some(Box::new(move |cqe| sink.send(cqe.0.wqe_counter.get()).unwrap())));
    let ids = [world.complete(QPN), world.complete(QPN)];
    assert_eq!(statuses(&mut poller), ids.map(|id| (id, None)));
    assert_eq!(traces.try_iter().collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_counter_past_an_srq_s_end_is_not_taken_for_its_first_entry() {
    let (mut world, mut poller) = World::new(cq_shape());
    let (memory, shape) = (plain::Plain::new(64, 0xff), RecvShape { scatters: true, ..receives() });
    let srq = world.add_srq(QPN, shape);
    let list = [Sge::new(memory.ptr().as_ptr().expose_provenance() as u64, 1, 1)];
    // SAFETY: the memory outlives the polls.
    unsafe { srq.push_raw(7, &list) }.unwrap();
    assert!(srq.publish().is_ok());

    for format in [CqeFormat::Plain, CqeFormat::Scatter32] {
        world.write(cqe(CqeOpcode::RESP_SEND, format, QPN, shape.depth as u16 + 1, 1));
    }
    assert_eq!((statuses(&mut poller), poller.unmatched, memory.array(0)), (vec![], 2, [0xff]));
    world.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Scatter32, QPN, 0, 1));
    assert_eq!((statuses(&mut poller), memory.array(0)), (vec![(7, None)], [0]));
}

/// An adopted ring may have only one entry beyond its capacity, and a run frees many slots.
#[test]
fn receives_that_are_reposted_during_a_run_find_room_in_the_cq() {
    const DEPTH: u16 = 10;
    let shape = CqShape { entries: 16, batch: 1, compressed: true, ..cq_shape() };
    let (mut world, mut poller) = World::new(shape);
    let receives = RecvShape { depth: DEPTH.into(), ..receives() };
    world.create_as(QPN, false, sends(), Some(receives));
    world.poll_all(&mut poller);
    let received = |counter| cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, counter, 0);
    (0..DEPTH).for_each(|id| receive(world.receiver(), id.into()));
    world.cq.write_run(received(0), &[0; DEPTH as usize], 0);

    let mut ids = Vec::new();
    poll(&mut poller, 2 * usize::from(DEPTH), |completion| {
        ids.push(completion.id() as u16);
        let next = completion.id() as u16 + DEPTH;
        receive(world.receiver(), next.into());
        world.write(received(next));
    });
    assert_eq!(ids, Vec::from_iter(0..2 * DEPTH));
}

#[test]
fn a_poller_is_idle_only_between_cqes() {
    let (mut world, mut poller) = world(cq_shape());
    for _ in 0..3 * ENTRIES {
        assert!(poller.is_idle());
        world.complete(QPN);
        assert!(!poller.is_idle());
        world.poll_all(&mut poller);
    }
}

#[test]
fn a_timestamp_is_given_in_nanoseconds_and_only_for_a_success() {
    let clock = Some(Clock::Cycles(250_000.try_into().unwrap()));
    let (mut world, mut poller) = world(CqShape { clock, ..cq_shape() });
    for (counter, opcode) in [(0, CqeOpcode::REQ), (1, CqeOpcode::REQ_ERR)] {
        world.send(QPN, Operation::Send);
        world.write(Cqe {
            timestamp: Be64::new(7),
            ..cqe(opcode, CqeFormat::Plain, QPN, counter, 0)
        });
    }
    let stamps: Vec<_> = polled(&mut poller).iter().map(Completion::timestamp).collect();
    assert_eq!(stamps, [Some(28), None]);
}

/// With two CQs, a flush can be polled before the error that caused it.
#[test]
fn the_cause_of_a_failure_is_the_first_error_that_is_no_flush() {
    let failure = |id, syndrome| Failure {
        id,
        qpn: QPN,
        operation: Operation::Send,
        syndrome,
        vendor_syndrome: 0,
    };
    let [flush, later_flush] = [1, 2].map(|id| failure(id, Syndrome::FLUSHED));
    let [error, later_error] = [3, 4].map(|id| failure(id, Syndrome::LOCAL_LENGTH));
    let state = SharedState::new(QpState::Ready);
    let causes = [flush, later_flush, error, later_error, flush].map(|failure| {
        state.observe(Direction::Send, 0, failure);
        state.cause().unwrap()
    });
    assert_eq!(causes, [flush, flush, error, error, error]);

    let aborted = SharedState::new(QpState::Ready);
    aborted.fail(None);
    assert_eq!(aborted.get(), QpState::Failed);
    aborted.observe(Direction::Recv, 0, flush);
    assert_eq!(aborted.cause(), None);
}

#[test]
fn a_signalled_request_whose_cqe_is_missing_completes_with_the_next() {
    let (mut world, mut poller) = world(cq_shape());
    let ids = [(); 3].map(|()| world.send(QPN, Operation::Send));
    world.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN, 2, 0));
    assert_eq!(statuses(&mut poller), ids.map(|id| (id, None)));
}
