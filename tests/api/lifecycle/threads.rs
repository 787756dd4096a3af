//! The three ways to use threads.

use std::collections::HashMap;
use std::thread;

use mlx5_direct::{CompletionQueue, PostError, QueuePair, Rc, Status};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    one_thread_posts_while_another_polls,
    many_threads_take_credits_from_one_cq,
    threads_drive_their_own_qps_on_their_own_registers,
    a_connection_thread_makes_and_retires_qps_while_the_poller_runs,
);
cases!([direct, verbs]:
    the_first_and_seventeenth_qp_of_a_context_never_mix_their_wqes,
    qps_on_a_shared_page_never_mix_their_wqes,
);

/// The guest has one slow CPU.
fn scaled(rig: &Rig, count: u64) -> u64 {
    if rig.variant == Variant::SoftRoce { count / 10 } else { count }
}

/// Posts until it is accepted, and rings meanwhile.
fn persist(
    qp: &mut QueuePair<Rc>,
    mut post: impl FnMut(&mut QueuePair<Rc>) -> Result<(), PostError>,
) {
    eventually(|| {
        let refusal = post(qp).err();
        assert!(refusal.is_none_or(|error| error.is_retryable()), "{refusal:?}");
        if refusal.is_some() {
            qp.ring();
        }
        refusal.is_none().then_some(())
    });
}

fn one_thread_posts_while_another_polls(rig: &Rig) {
    let ((End { mut qp, mut cq }, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    let (count, mut pool) = (scaled(rig, 10_000), rig.pd.pool(8).build().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..count {
                persist(&mut qp, |qp| {
                    let request = qp.fetch_add(target.remote(), 1).id(id);
                    request.into_buffer(pool.get().unwrap()).map_err(|refused| refused.error())
                });
            }
            persist(&mut qp, QueuePair::<Rc>::signal_tail);
        });
        let mut next = 0;
        while next < count {
            poll_some(&mut cq, |completion| {
                assert_eq!((completion.id(), completion.fetched()), (next, Some(next)));
                next += 1;
            });
        }
    });
    assert_eq!(pool.stats().free, pool.stats().buffers);
}

fn many_threads_take_credits_from_one_cq(rig: &Rig) {
    let (mut cq, count) = (rig.device.cq_builder().credits().build(48).unwrap(), scaled(rig, 2000));
    let mut qps: Vec<_> = (0..3).map(|_| looped(rig.pd.rc(&cq))).collect();
    let mut next: HashMap<u32, u64> = qps.iter().map(|qp| (qp.qpn(), 0)).collect();
    thread::scope(|scope| {
        for qp in &mut qps {
            scope.spawn(move || {
                (0..count).for_each(|id| persist(qp, |qp| qp.nop().signaled(id).post()));
                qp.ring();
            });
        }
        while next.values().any(|&next| next < count) {
            poll_some(&mut cq, |completion| {
                let next = next.get_mut(&completion.qpn()).unwrap();
                assert_eq!(ids(&[completion]), [*next]);
                *next += 1;
            });
        }
    });
    assert_eq!(cq.available(), 48);
}

fn threads_drive_their_own_qps_on_their_own_registers(rig: &Rig) {
    let rounds = scaled(rig, 100);
    let drive = || {
        let (mut cq, mut register, target) =
            (rig.cq(1024), rig.pd.blueflame_register(), rig.target(32));
        let mut qps = [(); 4].map(|()| rig.pd.rc(&cq).build_sharing(&register).unwrap());
        qps.iter_mut().for_each(|qp| qp.connect(&qp.address()).unwrap());
        for round in 1..=rounds {
            for (at, qp) in (0..).step_by(8).zip(&mut qps) {
                qp.write(target.remote().at(at))
                    .signaled(round)
                    .inline(&round.to_ne_bytes())
                    .unwrap();
                qp.ring_on(&mut register).unwrap();
            }
            assert_eq!(ids(&take(&mut cq, 4)), [round; 4]);
            assert_eq!([0, 8, 16, 24].map(|at| target.load_acquire(at)), [Ok(round); 4]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(drive))));
}

fn a_connection_thread_makes_and_retires_qps_while_the_poller_runs(rig: &Rig) {
    let (mut cq, generations) = (rig.cq(4096), scaled(rig, 120));
    let mut steady = looped(rig.pd.rc(&cq));
    let (handle, steady_qpn) = (cq.handle(), steady.qpn());
    // How often each request has completed. A generation has four.
    let mut completed = vec![0; 4 * generations as usize];

    thread::scope(|scope| {
        scope.spawn(move || {
            // Enough live at once for the poller's table to grow.
            let mut live = std::collections::VecDeque::new();
            for id in (0..generations).map(|generation| 4 * generation) {
                let mut qp = looped(rig.pd.rc(&handle).send_depth(2).recv_depth(2));
                (id..id + 2).for_each(|id| qp.receive(id, rig.buffer(8)).unwrap());
                qp.send().signaled(id + 2).inline(&id.to_ne_bytes()).unwrap();
                qp.ring();
                qp.nop().signaled(id + 3).post().unwrap();
                if id % 8 == 0 {
                    live.push_back(qp);
                }
                live.drain(..live.len().saturating_sub(9));
            }
        });

        let (mut sent, mut next) = (0, 0);
        while completed.contains(&0) {
            if steady.nop().signaled(sent).post().is_ok() {
                sent += 1;
                steady.ring();
            }
            poll_some(&mut cq, |completion| {
                if completion.qpn() == steady_qpn {
                    assert_eq!(ids(&[completion]), [next]);
                    return next += 1;
                }
                completed[completion.id() as usize] += 1;
                match status(&completion) {
                    None if completion.operation().is_receive() => {
                        assert_eq!(contents(&completion), completion.id().to_ne_bytes());
                    }
                    status => {
                        assert!(matches!(status, None | Some(Status::Flushed)), "{completion:?}")
                    }
                }
            });
        }
    });
    steady.drain(&mut cq, PATIENCE, |completion| assert_eq!(completion.qpn(), steady_qpn)).unwrap();
    rig.assert_idle(&mut cq);
    assert!(completed.iter().all(|&times| times == 1));
    assert_eq!(cq.available(), 4096 - 256);
}

/// Left to itself, libmlx5 gives these two the same register.
fn the_first_and_seventeenth_qp_of_a_context_never_mix_their_wqes(rig: &Rig) {
    two_threads_send(rig, true, 100_000);
}

fn qps_on_a_shared_page_never_mix_their_wqes(rig: &Rig) {
    two_threads_send(rig, false, 10_000);
}

fn two_threads_send(rig: &Rig, blueflame: bool, count: u64) {
    let end = |_| {
        let cq = rig.cq(512);
        End { qp: looped(rig.pd.rc(&cq).send_depth(256).max_inline(100).blueflame(blueflame)), cq }
    };
    let mut ends: [End<Rc>; 17] = std::array::from_fn(end);
    let [first, .., last] = &mut ends;
    thread::scope(|scope| {
        for End { qp, cq } in [first, last] {
            scope.spawn(move || send_to_self(rig, qp, cq, count));
        }
    });
}

fn send_to_self(rig: &Rig, qp: &mut QueuePair<Rc>, cq: &mut CompletionQueue, count: u64) {
    let (mut pool, bytes) = (rig.pd.pool(100).build().unwrap(), pattern(qp.qpn().into(), 1100));
    let message = |n: u64| &bytes[(n % 1000) as usize..][..100];
    let (mut sent, mut received) = (0, 0);
    while received < count {
        qp.refill_from(&mut pool, usize::MAX).unwrap();
        while sent < count.min(received + 64) && qp.send_free() > 0 {
            qp.send().inline(message(sent)).unwrap();
            qp.ring();
            sent += 1;
        }
        // The CQE that frees send slots may come after all the receives, and yields no completion.
        if sent == received {
            mlx5_testkit::eventually(|| {
                assert_eq!(cq.poll(drop), 0);
                (qp.send_free() > 0).then_some(())
            });
            continue;
        }
        poll_some(cq, |completion| {
            let buffer = completion.into_buffer().unwrap();
            assert_eq!(&buffer[..], message(received));
            pool.put(buffer);
            received += 1;
        });
    }
}
