//! Awaiting completions.

use std::pin::pin;
use std::task::{Context, Waker};

use mlx5_direct::{AsyncChannel, CompletionQueue, ErrorKind, Rc, Status, Wait, WakeOn};
use mlx5_testkit::driver::*;
use tokio::runtime::Builder;
use tokio::task::{spawn, yield_now};
use tokio::time::timeout;

cases!([direct, verbs, softroce]:
    two_runtimes_lose_no_wake_up_though_waits_are_cancelled,
    a_future_that_is_dropped_after_its_event_loses_nothing,
    one_task_awaits_many_cqs,
    a_task_is_woken_by_a_qp_that_another_drops,
);
cases!([direct, verbs]:
    a_solicited_only_task_sleeps_through_other_messages,
    a_cq_that_is_never_empty_starves_no_task,
    misuse_is_an_error,
);

/// Runs `body` on a runtime of its own.
fn block_on<V>(body: impl Future<Output = V>) -> V {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        // A time-out polls once more, which must not hide a lost wake-up.
        let start = std::time::Instant::now();
        let value = timeout(PATIENCE, body).await;
        value.ok().filter(|_| start.elapsed() < PATIENCE).expect("a wake-up was lost")
    })
}

fn channel(rig: &Rig) -> AsyncChannel {
    AsyncChannel::new(rig.device.completion_channel().unwrap()).unwrap()
}

fn cq_on(rig: &Rig, channel: &AsyncChannel) -> CompletionQueue {
    rig.device.cq_builder().channel(channel.get_ref()).build(512).unwrap()
}

/// A sender, and a receiver on `channel` with 100 receives.
fn ends(rig: &Rig, channel: &AsyncChannel) -> (End<Rc>, End<Rc>) {
    let (mut a, mut b) = (rig.end(|qp| qp), rig.end_on(cq_on(rig, channel), |qp| qp));
    connect(&mut a, &mut b);
    (0..100).for_each(|id| b.receive_empty(id).unwrap());
    (a, b)
}

fn deliver(sender: &mut End<Rc>) {
    sender.send().empty().unwrap();
    sender.finish();
}

/// Polls it once, and drops it.
fn is_pending(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn two_runtimes_lose_no_wake_up_though_waits_are_cancelled(rig: &Rig) {
    const ROUNDS: u32 = 300;
    let side = || {
        let channel = rig.device.completion_channel().unwrap();
        let cq = rig.device.cq_builder().channel(&channel).build(512).unwrap();
        let mut end = rig.end_on::<Rc>(cq, |qp| qp);
        end.receive_empty(0).unwrap();
        (end, channel)
    };
    let (mut a, mut b) = (side(), side());
    connect(&mut a.0, &mut b.0);
    a.0.send().immediate(0).empty().unwrap();
    a.0.ring();

    let answer = |(mut end, channel): (End<Rc>, _), first: u32| {
        block_on(async move {
            let mut channel = AsyncChannel::new(channel).unwrap();
            for expected in (first..ROUNDS).step_by(2) {
                if expected % 3 == 0 {
                    is_pending(channel.ready(&mut [&mut end.cq], WakeOn::Any));
                    yield_now().await;
                }
                assert_eq!(channel.next(&mut end.cq).await.unwrap().immediate(), Some(expected));
                end.receive_empty(0).unwrap();
                end.send().immediate(expected + 1).empty().unwrap();
                end.ring();
            }
            end
        })
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| answer(b, 0));
        let _ends = (answer(a, 1), other.join().unwrap());
    });
}

fn a_future_that_is_dropped_after_its_event_loses_nothing(rig: &Rig) {
    block_on(async {
        let mut channel = channel(rig);
        let (mut a, mut b) = ends(rig, &channel);
        for round in 0..5 {
            assert!(timeout(MOMENT, channel.next(&mut b.cq)).await.is_err());
            let mut cancelled = Box::pin(channel.next(&mut b.cq));
            assert!(is_pending(&mut cancelled));
            deliver(&mut a);
            yield_now().await;
            drop(cancelled);
            assert_eq!(channel.next(&mut b.cq).await.unwrap().id(), round);
        }
        // Off the runtime, it sleeps as before.
        deliver(&mut a);
        assert!(channel.into_inner().wait(&mut [&mut b.cq], Wait::up_to(PATIENCE)).unwrap());
        assert_eq!(b.one().id(), 5);
    });
}

fn one_task_awaits_many_cqs(rig: &Rig) {
    block_on(async {
        let mut channel = channel(rig);
        let ((a, mut b), (c, mut d)) = (ends(rig, &channel), ends(rig, &channel));
        let mut senders = [a, c];
        for round in 0..6 {
            let mut cqs = [&mut b.cq, &mut d.cq];
            let mut ready = Box::pin(channel.ready(&mut cqs, WakeOn::Any));
            assert!(is_pending(&mut ready));
            deliver(&mut senders[round % 2]);
            ready.await.unwrap();
            assert_eq!(cqs.map(|cq| cq.poll(drop)), [1 - round % 2, round % 2]);
        }
    });
}

fn a_task_is_woken_by_a_qp_that_another_drops(rig: &Rig) {
    block_on(async {
        let mut channel = channel(rig);
        let (_a, End { qp, mut cq }) = ends(rig, &channel);
        let sleeper = spawn(async move { status(&channel.next(&mut cq).await.unwrap()) });
        tokio::time::sleep(MOMENT).await;
        assert!(!sleeper.is_finished());
        drop(qp);
        assert_eq!(sleeper.await.unwrap(), Some(Status::Flushed));
    });
}

fn a_solicited_only_task_sleeps_through_other_messages(rig: &Rig) {
    block_on(async {
        let mut channel = channel(rig);
        let (mut a, mut b) = ends(rig, &channel);
        let sleeper = spawn(async move {
            channel.ready(&mut [&mut b.cq], WakeOn::Solicited).await.unwrap();
            ids(&b.take(2))
        });
        yield_now().await;
        deliver(&mut a);
        tokio::time::sleep(MOMENT).await;
        assert!(!sleeper.is_finished());
        a.send().solicited().empty().unwrap();
        a.finish();
        assert_eq!(sleeper.await.unwrap(), [0, 1]);
    });
}

fn a_cq_that_is_never_empty_starves_no_task(rig: &Rig) {
    block_on(async {
        let mut channel = channel(rig);
        let (mut a, mut b) = ends(rig, &channel);
        deliver(&mut a);
        rig.settle();
        let other = spawn(async {});
        for _ in 0..10_000 {
            channel.ready(&mut [&mut b.cq], WakeOn::Any).await.unwrap();
        }
        assert!(other.is_finished());
    });
}

fn misuse_is_an_error(rig: &Rig) {
    let kind = ErrorKind::InvalidInput;
    let outside = AsyncChannel::new(rig.device.completion_channel().unwrap());
    assert_error(outside, kind, &["no Tokio runtime"]);
    block_on(async {
        assert_error(channel(rig).next(&mut rig.cq(8)).await, kind, &["not on this channel"]);
    });
}
