//! Sleeping on the completion channel, and the progress thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use mlx5_direct::Access;
use mlx5_emulator::Emulator;
use mlx5_transport::links::{
    Atomic, Event, LinkError, Piece, Progress, ProgressThread, Span, Worker,
};

use crate::support::*;

cases!([rc, dc, ud, rc_verbs, ud_verbs, rc_softroce, ud_softroce]: two_sleepers_lose_no_wake_up);
cases!(remote: a_rank_that_computes_past_the_time_out_lives_on, the_thread_runs_a_handler);
cases!([ud]:
    a_sleeper_retransmits = two_sleepers_lose_no_wake_up on Emulator::new().loss(0.1),
    a_long_absence_of_our_own_condemns_nobody,
    an_idle_worker_sleeps,
);
cases!([loopback]: a_wait_does_not_sleep_on_work, a_panic_on_the_thread_comes_out_of_stop);

/// No timer would end a sleep in time, unless a packet is outstanding.
fn two_sleepers_lose_no_wake_up(rig: &Rig) {
    let mut pair = rig.pair_of(rig.builder().timeout(PATIENCE * 100));
    let rally = |node: &mut Node| {
        let (start, mut is_closed) = (Instant::now(), false);
        while !is_closed {
            assert!(start.elapsed() < PATIENCE);
            node.wait(PATIENCE).unwrap();
            node.progress(|worker, event| match event {
                Event::Message(ball) if ball.header() == 100 => {
                    worker.close(ball.endpoint(), 0).unwrap()
                }
                Event::Message(ball) => {
                    worker.send(ball.endpoint(), 0, ball.header() + 1, &[]).unwrap()
                }
                Event::Closed { cause, .. } => is_closed = cause == LinkError::Closed,
                _ => {}
            });
        }
        assert!(start.elapsed() < PATIENCE);
    };
    pair.a.send(pair.ab, 0, 0, &[]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| rally(&mut pair.a));
        rally(pair.b.as_mut().unwrap());
    });
}

fn a_wait_does_not_sleep_on_work(rig: &Rig) {
    let mut pair =
        rig.pair_of(rig.builder().timeout(PATIENCE * 100).retransmit_after(PATIENCE * 6).window(2));
    (0..10).for_each(|header| pair.a.send(pair.ab, 0, header, &[]).unwrap());
    run(|| {
        pair.a.wait(PATIENCE * 2).unwrap();
        let work = pair.a.step();
        (pair.a.seen.messages.len() == 10, work)
    });
}

fn an_idle_worker_sleeps(rig: &Rig) {
    let mut pair = rig.pair();
    let (is_over, mut wake_ups) = (elapsed(10 * MOMENT), 0);
    while !is_over() {
        pair.a.wait(MOMENT).unwrap();
        pair.a.step();
        wake_ups += 1;
    }
    assert!(wake_ups < 20, "{wake_ups}");
}

/// The peer's time-out is long enough for a loaded machine to schedule the thread in.
fn a_rank_that_computes_past_the_time_out_lives_on(rig: &Rig) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let Pair { mut a, b, ab, .. } = rig.pair_of(rig.builder().timeout(TIMEOUT).window(8));
    let mut b = b.unwrap();
    let (_, remote) = b.expose_all(&[0; 50_000]);
    let (local, _) = a.expose(&[0; 50_000], Access::empty());
    let Node { worker, seen } = b;
    let thread = ProgressThread::spawn(worker).unwrap();

    a.put_bytes(ab, remote, &[3; 50_000]).unwrap();
    a.get(ab, &[Piece::new(Span::new(local, 0, 50_000), remote)], 1).unwrap();
    a.fence(ab).unwrap();
    a.atomic(ab, remote, Atomic::FetchAdd(1), 2).unwrap();
    (0..50).for_each(|header| a.send(ab, 0, header, &[]).unwrap());
    let is_over = elapsed(TIMEOUT * 3 / 2);
    run(|| {
        a.wait(MOMENT).unwrap();
        a.step();
        (is_over() && a.seen.done.len() == 2, 1)
    });
    assert_eq!(a.seen.done, [(1, Ok(0)), (2, Ok(u64::from_ne_bytes([3; 8])))]);
    assert!(a.bytes(local) == [3; 50_000] && a.seen.closed.is_empty());

    let mut b = Node { worker: thread.stop(), seen };
    run_all(&mut [&mut a, &mut b], |nodes| nodes[1].seen.messages.len() == 50);
    assert_eq!((b.seen.headers(), b.seen.closed.len()), ((0..50).collect(), 0));
}

fn a_long_absence_of_our_own_condemns_nobody(rig: &Rig) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let mut pair = rig.pair_of(rig.builder().timeout(TIMEOUT));
    thread::sleep(TIMEOUT * 3 / 2);
    pair.a.send(pair.ab, 0, 0, &[]).unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    assert_eq!(pair.done(1), Ok(0));
}

struct Adder {
    worker: Worker,
    sum: u64,
}

impl Progress for Adder {
    fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn progress(&mut self) -> usize {
        self.worker.progress(|worker, event| {
            if let Event::Message(message) = event {
                self.sum += message.header();
                worker.send(message.endpoint(), 0, self.sum, &[]).unwrap();
            }
        })
    }
}

/// The application makes progress too at first, and then leaves it to the thread.
fn the_thread_runs_a_handler(rig: &Rig) {
    let Pair { mut a, b, ab, .. } = rig.pair();
    let thread = ProgressThread::spawn(Adder { worker: b.unwrap().worker, sum: 0 }).unwrap();
    (0..500).for_each(|_| a.send(ab, 0, 1, &[]).unwrap());
    run(|| {
        let work =
            a.step() + if a.seen.messages.len() < 200 { thread.lock().progress() } else { 0 };
        (a.seen.messages.len() == 500, work)
    });
    assert_eq!((a.seen.headers(), thread.stop().sum), ((1..=500).collect(), 500));
}

fn a_panic_on_the_thread_comes_out_of_stop(rig: &Rig) {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    struct Faulty(Worker);
    impl Progress for Faulty {
        fn worker(&mut self) -> &mut Worker {
            &mut self.0
        }

        fn progress(&mut self) -> usize {
            HAS_RUN.store(true, Ordering::Relaxed);
            panic!("in the handler");
        }
    }
    let thread = ProgressThread::spawn(Faulty(rig.node(rig.builder()).worker)).unwrap();
    run(|| (HAS_RUN.load(Ordering::Relaxed), 0));
    let panic =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| thread.stop())).err().unwrap();
    assert_eq!(panic.downcast_ref(), Some(&"in the handler"));
}
