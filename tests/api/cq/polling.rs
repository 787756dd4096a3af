//! The ways to take completions, and handlers that end a poll early.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use mlx5_direct::{Completion, CompletionQueue, Rc, Status};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    every_way_to_poll_gives_the_same_completions,
    a_poll_gives_no_more_than_was_asked_for_or_64,
    a_handler_that_fails_or_panics_loses_nothing,
    a_cq_with_a_completion_to_give_is_never_idle,
);
cases!([direct]: a_handler_may_end_a_poll_inside_a_compressed_run);

/// Polls once, and appends what it gets.
trait Poll: FnMut(&mut CompletionQueue, &mut Vec<Completion>) {}

impl<F: FnMut(&mut CompletionQueue, &mut Vec<Completion>)> Poll for F {}

/// The completions of [`mixed`].
const MIXED: usize = 12;

/// Leaves completions of every kind in the CQ: signalled requests, buffers that a later CQE returns,
/// receives, and flushes. Returns a test of what was polled.
fn mixed(rig: &Rig, cq: &CompletionQueue) -> impl FnOnce(Vec<Completion>) + use<> {
    let (mut qp, target) = (looped(rig.pd.rc(cq).send_depth(16).recv_depth(8)), rig.target(8));
    qp.refill((100..).zip(rig.pd.buffers(6, 8).unwrap())).unwrap();
    for id in 0..3 {
        qp.write(target.remote()).inline(b"quiet").unwrap();
        qp.send().id(2 * id).buffer(rig.filled(&[id as u8])).unwrap();
        qp.write(target.remote()).signaled(2 * id + 1).inline(&(id + 1).to_ne_bytes()).unwrap();
    }
    qp.ring();
    eventually(|| (target.load_acquire(0) == Ok(3)).then_some(()));
    rig.settle();
    drop(qp);
    |all| {
        let (receives, sends): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.operation().is_receive());
        let has_buffer = |one: &Completion| (one.id(), one.buffer().is_some());
        assert!(sends.iter().map(has_buffer).eq((0..6).map(|id| (id, id % 2 == 0))), "{sends:?}");
        assert!(receives.iter().map(has_buffer).eq((100..106).map(|id| (id, true))));
        assert_eq!(receives[..3].iter().map(contents).collect::<Vec<_>>(), [[0], [1], [2]]);
        assert!(receives[3..].iter().all(|one| status(one) == Some(Status::Flushed)));
    }
}

/// Calls `poll` until it has given all of [`mixed`].
fn collect(rig: &Rig, cq: &mut CompletionQueue, mut poll: impl Poll) {
    let (check, mut all) = (mixed(rig, cq), Vec::new());
    eventually(|| {
        poll(cq, &mut all);
        (all.len() >= MIXED).then_some(())
    });
    check(all);
    assert_eq!((cq.poll(drop), cq.counters().strays, cq.available()), (0, 0, cq.capacity()));
}

fn every_way_to_poll_gives_the_same_completions(rig: &Rig) {
    let mut cq = rig.cq(24);
    assert_loses_nothing(rig, &mut cq, |cq, all| all.extend(cq.poll_one()));
    assert_loses_nothing(rig, &mut cq, |cq, all| {
        let before = all.len();
        assert_eq!(cq.poll_into(all, 5), all.len() - before);
    });
    assert_loses_nothing(rig, &mut cq, failing(usize::MAX));
    assert!(cq.poll_one().is_none());
    assert_eq!(cq.try_poll(5, |_| Err("called")), Ok(0));
}

fn a_poll_gives_no_more_than_was_asked_for_or_64(rig: &Rig) {
    let mut end = rig.end::<Rc>(|qp| qp.recv_depth(200));
    (0..200).for_each(|id| end.receive_empty(id).unwrap());
    end.abort().unwrap();
    let (cq, mut all) = (&mut end.cq, VecDeque::new());
    let counts = [0, 1, 7, 64, usize::MAX].map(|max| cq.poll_into(&mut all, max));
    assert_eq!(counts, [0, 1, 7, 64, 64]);
    assert_eq!(cq.try_poll(0, |_| Err("called")), Ok(0));
    assert_eq!(cq.poll_at_most(1000, |completion| all.push_back(completion)), 64);
    assert!(all.iter().map(Completion::id).eq(0..200));
}

/// Polls with a handler that returns an error at every `nth` completion.
fn failing(nth: usize) -> impl Poll {
    move |cq, all| {
        let before = all.len();
        let result = cq.try_poll(64, |completion| {
            all.push(completion);
            if all.len().is_multiple_of(nth) { Err(all.len()) } else { Ok(()) }
        });
        assert!([Ok(all.len() - before), Err(all.len())].contains(&result), "{result:?}");
    }
}

/// Polls with a handler that panics at every `nth` completion.
fn panicking(nth: usize) -> impl Poll {
    move |cq, all| {
        let handle = |completion| {
            all.push(completion);
            if all.len().is_multiple_of(nth) {
                panic::resume_unwind(Box::new(()));
            }
        };
        let _ = panic::catch_unwind(AssertUnwindSafe(|| cq.poll(handle)));
    }
}

/// Polls into a collection that panics at every `nth` completion.
fn overflowing(nth: usize) -> impl Poll {
    struct Overflowing<'a>(&'a mut Vec<Completion>, usize);

    impl Extend<Completion> for Overflowing<'_> {
        fn extend<I: IntoIterator<Item = Completion>>(&mut self, completions: I) {
            self.0.extend(completions);
            if self.0.len().is_multiple_of(self.1) {
                panic::resume_unwind(Box::new(()));
            }
        }
    }

    move |cq: &mut CompletionQueue, all: &mut Vec<Completion>| {
        let mut all = Overflowing(all, nth);
        let _ = panic::catch_unwind(AssertUnwindSafe(|| cq.poll_into(&mut all, 64)));
    }
}

/// As [`collect`], but the QP lives on, so no flush is waiting behind the CQEs.
fn collect_live(rig: &Rig, cq: &mut CompletionQueue, mut poll: impl Poll) {
    let mut qp = looped(rig.pd.rc(&*cq).send_depth(12).recv_depth(12));
    let mut buffers = rig.pd.buffers(24, 8).unwrap();
    // Enough to take the CQ's ring round.
    for _ in 0..if rig.variant == Variant::SoftRoce { 1 } else { 10 } {
        assert_eq!(qp.refill((100..).zip(buffers.drain(12..))).unwrap(), 12);
        for (id, buffer) in (0..).zip(buffers.drain(..)) {
            let request = if id % 3 == 2 { qp.send().signaled(id) } else { qp.send().id(id) };
            request.buffer(buffer).unwrap();
        }
        qp.ring();
        rig.settle();
        let mut all = Vec::new();
        eventually(|| {
            poll(cq, &mut all);
            (all.len() >= 24).then_some(())
        });
        all.sort_by_key(|completion| completion.operation().is_receive());
        assert!(ids(&all).into_iter().eq((0..12).chain(100..112)), "{all:?}");
        buffers.extend(all.into_iter().filter_map(Completion::into_buffer));
    }
    drop(qp);
    assert_eq!((cq.poll(drop), cq.counters().strays, cq.available()), (0, 0, cq.capacity()));
}

fn assert_loses_nothing(rig: &Rig, cq: &mut CompletionQueue, mut poll: impl Poll) {
    // Only the emulator can tell that a request has completed before it is polled.
    if rig.variant != Variant::SoftRoce {
        collect(rig, cq, &mut poll);
    }
    collect_live(rig, cq, poll);
}

fn a_handler_that_fails_or_panics_loses_nothing(rig: &Rig) {
    for mut cq in [rig.cq(24), rig.device.cq_builder().credits().build(24).unwrap()] {
        for nth in [1, 2, 5] {
            assert_loses_nothing(rig, &mut cq, failing(nth));
            assert_loses_nothing(rig, &mut cq, panicking(nth));
            assert_loses_nothing(rig, &mut cq, overflowing(nth));
        }
    }
}

fn a_handler_may_end_a_poll_inside_a_compressed_run(rig: &Rig) {
    let cq = rig.device.cq_builder().compressed().build(48).unwrap();
    let (mut a, mut b) =
        (rig.end::<Rc>(|qp| qp), rig.end_on(cq, |qp| qp.send_depth(1).recv_depth(40)));
    connect(&mut a, &mut b);
    let (mut fail, mut panic) = (failing(3), panicking(7));
    for _ in 0..5 {
        b.refill((0..).zip(rig.pd.buffers(40, 64).unwrap())).unwrap();
        (0..40).for_each(|len| a.send().inline(&pattern(0, len)).unwrap());
        a.finish();
        rig.settle();
        let mut all = Vec::new();
        while all.len() < 40 {
            assert!(!b.cq.is_idle());
            fail(&mut b.cq, &mut all);
            panic(&mut b.cq, &mut all);
        }
        assert!(ids(&all).into_iter().eq(0..40));
        assert!(all.iter().map(contents).eq((0..40).map(|len| pattern(0, len))));
        rig.assert_idle(&mut b.cq);
    }
    assert!(rig.nic().stats().compressed_cqes > 0);
}

fn a_cq_with_a_completion_to_give_is_never_idle(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp);
    let (target, can_tell) = (rig.target(8), rig.variant == Variant::Direct);
    rig.assert_idle(&mut a.cq);
    assert_eq!(a.cq.is_idle(), can_tell);

    // One CQE completes both.
    a.write(target.remote()).id(0).buffer(rig.filled(b"x")).unwrap();
    a.write(target.remote()).signaled(1).empty().unwrap();
    a.ring();
    rig.settle();
    for id in 0..2 {
        assert!(!a.cq.is_idle());
        assert_eq!(eventually(|| a.cq.poll_one()).id(), id);
    }
    assert_eq!(a.cq.is_idle(), can_tell);

    // This completion has no CQE.
    a.receive_empty(2).unwrap();
    a.abort().unwrap();
    assert!(!a.cq.is_idle());
    assert_eq!(outcomes(&[a.cq.poll_one().unwrap()]), [(2, Some(Status::Flushed))]);
    assert!(a.cq.poll_one().is_none());
    assert_eq!(a.cq.is_idle(), can_tell);
}
