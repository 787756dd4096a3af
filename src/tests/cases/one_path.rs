//! Every success stays in the poll loop.
//!
//! The slow path would give the same completions. But it releases each entry by itself, so the doorbell
//! record moves while the handler runs.

use CqeFormat::{Plain, Scatter32};

use super::*;
use crate::memory::Sge;
use crate::queue::CqSpace;
use crate::tests::plain;

/// The first has the table's first choice for its number, and the second has not.
const QPNS: [u32; 2] = [QPN + 5, QPN + 0x1005];

/// On an even and an odd lap, for each of those QPs, `write` must give two completions that stay.
fn check(accounting: Accounting, has_srq: bool, write: impl Fn(&mut World, u32)) {
    for (qpn, start) in QPNS.into_iter().flat_map(|qpn| [(qpn, 0), (qpn, 192)]) {
        let batch = CqSpace::BATCH;
        let shape =
            CqShape { entries: 128, batch, compressed: true, accounting, start, ..cq_shape() };
        let (mut world, mut poller) = World::new(shape);
        let receives = RecvShape { scatters: true, ..receives() };
        let memory = plain::Plain::new(64, 0);
        let list = [Sge::new(memory.ptr().as_ptr().expose_provenance() as u64, 1, 1)];
        let fill = |queue: &mut RecvQueue| {
            // SAFETY: the memory outlives the polls.
            (0..3).for_each(|id| unsafe { queue.push_raw(id, &list) }.unwrap());
            assert!(queue.publish().is_ok());
        };
        if has_srq {
            fill(world.add_srq(QPN, receives));
        }
        for qpn in QPNS {
            world.create_as(qpn, false, sends(), (!has_srq).then_some(receives));
            if let Receives::Own(rq) = &mut world.qps.get_mut(&qpn).unwrap().receives {
                fill(&mut rq.driver);
            }
        }
        assert_eq!(statuses(&mut poller), []);

        write(&mut world, qpn);
        let mut released = Vec::new();
        poll(&mut poller, usize::MAX, |completion| {
            released.push(completion.result().map(|_| world.cq.released()));
        });
        assert_eq!(released, [Ok(start); 2], "QP {qpn:#x}");
    }
}

#[test]
fn sends_stay_whether_or_not_they_are_signalled() {
    check(Accounting::Reserved, false, |world, qpn| {
        let sender = &mut world.qps.get_mut(&qpn).unwrap().sender;
        for signaled in [false, true, false, true] {
            let mut spec = Spec::empty(7, Operation::Send);
            spec.signaled = signaled;
            assert!(sender.post_spec(&mut world.books, spec));
        }
        sender.ring(&mut world.books, 0);
        [1, 3]
            .into_iter()
            .for_each(|counter| world.write(cqe(CqeOpcode::REQ, Plain, qpn, counter, 0)));
    });
}

#[test]
fn receives_stay_on_any_queue_and_with_data_inside_the_cqe() {
    use Accounting::{Credits, Reserved};
    for (accounting, has_srq) in
        [(Reserved, false), (Reserved, true), (Credits, false), (Credits, true)]
    {
        for opcode in [CqeOpcode::RESP_SEND, CqeOpcode::RESP_SEND_IMM, CqeOpcode::RESP_WRITE_IMM] {
            for format in [Plain, Scatter32] {
                check(accounting, has_srq, |world, qpn| {
                    let counters = if has_srq { [2, 0] } else { [0, 1] };
                    counters
                        .into_iter()
                        .for_each(|nth| world.write(cqe(opcode, format, qpn, nth, 1)));
                });
            }
        }
    }
}

#[test]
fn compressed_runs_stay() {
    for has_srq in [false, true] {
        check(Accounting::Reserved, has_srq, |world, qpn| {
            world.cq.write_run(cqe(CqeOpcode::RESP_SEND, Plain, qpn, 0, 0), &[0; 2], 0);
        });
    }
}

/// What the doorbell record has released at each completion of five sends.
fn released_during(start: u64, signaled: [bool; 5]) -> Vec<u64> {
    let (mut world, mut poller) = World::new(CqShape { start, ..cq_shape() });
    world.create_as(QPN, false, SendShape { depth: 8, ..sends() }, Some(receives()));
    world.poll_all(&mut poller);
    for signaled in signaled {
        let sender = &mut world.qps.get_mut(&QPN).unwrap().sender;
        let mut spec = Spec::empty(7, Operation::Send);
        spec.signaled = signaled;
        sender.signal_each();
        assert!(sender.post_spec(&mut world.books, spec));
        sender.ring(&mut world.books, 0);
        assert!(world.run_device(QPN, &mut Dice::default(), false, None));
    }
    let mut released = Vec::new();
    poll(&mut poller, usize::MAX, |_| released.push(world.cq.released()));
    released
}

#[test]
fn the_loop_goes_on_after_a_batch_and_after_a_cqe_that_gives_no_completion() {
    assert_eq!(released_during(6, [true; 5]), [6, 6, 8, 8, 8]);
    assert_eq!(released_during(0, [true, false, true, true, true]), [0, 2, 2, 2]);
}
