//! CQEs that a sound device does not write, and some that real ones did.

use std::sync::mpsc;

use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, OpOwn};

use super::*;
use crate::model::plain;
use crate::model::recv::Receiver;
use crate::{QpState, Sge};

fn cqe(opcode: CqeOpcode, format: CqeFormat, qpn: u32, counter: u16, bytes: u32) -> Cqe {
    Cqe {
        op_own: OpOwn::new(opcode, format, false, false),
        sop_drop_qpn: Be32::new(qpn),
        wqe_counter: Be16::new(counter),
        byte_cnt: Be32::new(bytes),
        ..Cqe::default()
    }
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
        let start = u64::from(cqe.op_own.owner()) * u64::from(ENTRIES);
        let (mut world, mut poller) = world(CqShape { start, ..cq_shape() });
        world.add(qpn, counter);
        let id = world.send(qpn, operation);
        world.cq.write(cqe, [0; CQE_BYTES]);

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
    world.receive(7);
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
    strays.iter().for_each(|&stray| world.cq.write(stray, [0; CQE_BYTES]));
    assert!(poller.is_ready());
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![], 8));

    [sent, sent, received, received]
        .into_iter()
        .for_each(|cqe| world.cq.write(cqe, [0; CQE_BYTES]));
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
        let receives =
            RecvShape { scatters: expects_data, ..RecvShape::roll(&mut Dice::default()) };
        world.create_as(QPN, false, SendShape::roll(&mut Dice::default()), Some(receives));
        let memory = plain::Plain::new(64, 0);
        let list = [Sge::new(memory.ptr().as_ptr().expose_provenance() as u64, 40, 1)];
        // SAFETY: the memory outlives the poll.
        unsafe { world.receiver().push_raw(7, &list) }.unwrap();
        assert!(world.receiver().publish().is_ok());
        world.cq.write(cqe(CqeOpcode::RESP_SEND, format, QPN, 0, bytes), [0; CQE_BYTES]);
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

/// The slow path would give the same completions, but release each entry by itself.
#[test]
fn plain_cqes_take_the_fast_path() {
    let (mut world, mut poller) = world(cq_shape());
    (0..2).for_each(|_| _ = world.complete(QPN));
    for counter in 0..2 {
        world.receive(7);
        world
            .cq
            .write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, counter, 0), [0; CQE_BYTES]);
    }
    let mut unreleased = Vec::new();
    poll(&mut poller, usize::MAX, |_| unreleased.push(world.cq.unreleased()));
    assert_eq!(unreleased, [4; 4]);
}

#[test]
fn a_counter_past_an_srq_s_end_is_not_taken_for_its_first_entry() {
    let (mut world, mut poller) = World::new(cq_shape());
    let shape = RecvShape::roll(&mut Dice::default());
    world.srq = Receiver::open(&mut world.books, &world.cq, None, shape);
    world.create_as(QPN, false, SendShape::roll(&mut Dice::default()), None);
    let srq = &mut world.srq.as_mut().unwrap().driver;
    // SAFETY: there is no memory.
    unsafe { srq.push_raw(7, &[]) }.unwrap();
    assert!(srq.publish().is_ok());

    for (counter, expected) in [(shape.depth as u16 + 1, vec![]), (0, vec![(7, None)])] {
        world
            .cq
            .write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, counter, 0), [0; CQE_BYTES]);
        assert_eq!((statuses(&mut poller), poller.unmatched), (expected, 1));
    }
}

/// An adopted ring may have only one entry beyond its capacity, and a run frees many slots.
#[test]
fn receives_that_are_reposted_during_a_run_find_room_in_the_cq() {
    const DEPTH: u16 = 10;
    let shape = CqShape { entries: 16, batch: 1, compressed: true, ..cq_shape() };
    let (mut world, mut poller) = World::new(shape);
    let receives = RecvShape { depth: DEPTH.into(), ..RecvShape::roll(&mut Dice::default()) };
    world.create_as(QPN, false, SendShape::roll(&mut Dice::default()), Some(receives));
    world.poll_all(&mut poller);
    let received = |counter| cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, counter, 0);
    (0..DEPTH).for_each(|id| world.receive(id.into()));
    world.cq.write_run(received(0), &[0; DEPTH as usize], 0);

    let mut ids = Vec::new();
    poll(&mut poller, 2 * usize::from(DEPTH), |completion| {
        ids.push(completion.id() as u16);
        let next = completion.id() as u16 + DEPTH;
        world.receive(next.into());
        world.cq.write(received(next), [0; CQE_BYTES]);
    });
    assert_eq!(ids, Vec::from_iter(0..2 * DEPTH));
}
