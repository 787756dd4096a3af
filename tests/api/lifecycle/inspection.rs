//! Counters, dumps and traces.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use mlx5_direct::QueueCounters;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    counters_count_each_queue_and_run_on_across_a_reset,
    a_dump_shows_the_outstanding_wqes_decoded,
    a_trace_shows_every_wqe_and_cqe_until_it_is_turned_off,
    a_cq_tracer_that_always_panics_loses_no_completion,
);

fn counters_count_each_queue_and_run_on_across_a_reset(rig: &Rig) {
    let all = |c: QueueCounters| [c.posted, c.completed, c.failed, c.flushed, c.doorbells];
    let (mut a, mut b) = rig.rc(|qp| qp);
    b.refill((0..).zip(rig.pd.buffers(5, 8).unwrap())).unwrap();
    (0..2).for_each(|_| a.send().empty().unwrap());
    a.ring();
    a.send().signaled(0).empty().unwrap();
    assert_eq!(all(a.send_counters()), [3, 0, 0, 0, 1]);
    a.finish();
    b.take(3);
    assert_eq!(
        (all(a.send_counters()), all(b.recv_counters())),
        ([3, 3, 0, 0, 2], [5, 3, 0, 0, 1])
    );
    assert_eq!((a.cq.counters().cqes, b.cq.counters().cqes), (1, 3));

    b.reset().unwrap();
    b.take(2);
    b.receive_empty(0).unwrap();
    assert_eq!((all(b.recv_counters()), all(b.send_counters())), ([6, 5, 0, 2, 2], [0; 5]));
}

fn a_dump_shows_the_outstanding_wqes_decoded(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    a.assert_reaches(&mut b);
    assert!(a.outstanding_wqes().is_empty());
    a.send().id(1).inline(&[0xde, 0xad, 0xbe, 0xef]).unwrap();
    a.ring();
    a.read(target.remote()).id(2).into_buffer(rig.buffer(8), 8).unwrap();

    let [send, read] = a.outstanding_wqes().try_into().unwrap();
    assert_eq!((send.id(), send.bytes().len(), read.id(), read.bytes().len()), (1, 32, 2, 48));
    assert_mentions(&send, &["SEND", &format!("{:#x}", a.qpn()), "deadbeef"]);
    assert_mentions(&read, &["RDMA_READ", &format!("{:#x}", target.iova())]);
    assert_eq!((read.to_string().lines().count(), format!("{read:#}").lines().count()), (1, 3));
    a.abort().unwrap();
    assert!(a.outstanding_wqes().is_empty());
}

fn a_trace_shows_every_wqe_and_cqe_until_it_is_turned_off(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp.send_depth(4)), rig.target(8));
    let ((wqe_log, wqes), (cqe_log, cqes)) = (mpsc::channel(), mpsc::channel());
    a.trace(move |wqe| wqe_log.send(wqe.clone()).unwrap());
    a.cq.trace(move |cqe| cqe_log.send(cqe.to_string()).unwrap());

    // The second is signalled by the driver: its CQE shows in the trace, though not in a poll.
    (1..3).for_each(|id| a.write(target.remote()).id(id).inline(b"x").unwrap());
    a.nop().signaled(3).post().unwrap();
    let posted = a.outstanding_wqes();
    assert_eq!(ids(&a.finish()), [3]);
    assert_eq!(wqes.try_iter().collect::<Vec<_>>(), posted);
    let [hidden, nop] = cqes.try_iter().collect::<Vec<_>>().try_into().unwrap();
    assert_mentions(hidden, &["wqe_counter=1", "RDMA_WRITE", &format!("qpn={:#x}", a.qpn())]);
    assert_mentions(nop, &["wqe_counter=2", "NOP"]);

    a.untrace();
    a.cq.untrace();
    a.assert_reaches(&mut b);
    assert_eq!((wqes.iter().count(), cqes.iter().count()), (0, 0));
}

fn a_cq_tracer_that_always_panics_loses_no_completion(rig: &Rig) {
    let ((mut a, mut b), mut seen) = (rig.rc(|qp| qp), Vec::new());
    b.refill((0..).zip(rig.pd.buffers(3, 8).unwrap())).unwrap();
    (0..3).for_each(|n| a.send().inline(&[n]).unwrap());
    a.finish();
    b.cq.trace(|_| panic!("on purpose"));
    let mut panics = 0;
    eventually(|| {
        let poll = AssertUnwindSafe(|| b.cq.poll(|c| seen.push((c.id(), contents(&c)))));
        panics += usize::from(catch_unwind(poll).is_err());
        (b.recv_outstanding() == 0).then_some(())
    });
    assert_eq!((seen, panics), (vec![(0, vec![0]), (1, vec![1]), (2, vec![2])], 3));
}
