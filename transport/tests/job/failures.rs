//! Ranks that die, stall, leave or talk nonsense.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, thread};

use mlx5_emulator::Emulator;
use mlx5_transport::ErrorKind;
use mlx5_transport::job::Layout;
use mlx5_transport::links::{Event, Worker, WorkerAddress};

use crate::support::{PATIENCE, RC, UD, VARIANTS, assert_error, bootstraps, domain, read};

const SILENCE: Duration = Duration::from_secs(3);

#[test]
fn a_dead_rank_is_named_by_its_requests_and_collectives_and_the_rest_carry_on() {
    let run = |variant: crate::support::Variant| {
        let gate = Barrier::new(3);
        variant.run_with(
            3,
            |_, builder| builder.worker(Worker::builder().timeout(SILENCE)),
            |mut job| {
                let segment = job.allocate(16).unwrap();
                job.barrier().unwrap();
                job.serve_for(Duration::from_millis(100)).unwrap();
                gate.wait();
                if job.rank() == 2 {
                    return mem::forget(job);
                }
                let (kind, at, word) =
                    (ErrorKind::PeerFailed, segment.at(0), Layout::contiguous(8));
                let sum = job.accumulate(2, at, at, &word, 1_i64).unwrap();
                let message = job.receive(2, 0, vec![0; 8]).unwrap();
                assert_eq!(assert_error(job.wait(sum), kind, "rank 2 was lost").ranks(), [2]);
                assert_error(job.test(sum), kind, "rank 2");
                assert_error(job.finish(message), kind, "rank 2");
                assert_error(job.put(2, at, at, &word), kind, "rank 2");
                assert_error(job.fetch_add(2, at, 1), kind, "rank 2");
                assert_error(
                    job.send(2, 0, b"x").and_then(|sent| job.finish(sent)),
                    kind,
                    "rank 2",
                );
                assert_error(job.barrier(), kind, "rank 2");
                assert_error(job.allocate(8), kind, "rank 2");

                let other = 1 - job.rank();
                assert_eq!(job.fetch_add(other, segment.at(8), 5).unwrap(), 0);
                let (sent, heard) =
                    (job.send(other, 1, b"").unwrap(), job.receive(other, 1, Vec::new()).unwrap());
                job.finish(sent).and_then(|_| job.finish(heard)).unwrap();
                assert_eq!(read(&mut job, segment.at(8), 8), 5_u64.to_ne_bytes());
            },
        );
    };
    Emulator::new().pedantic(true).test(|_| {
        thread::scope(|scope| {
            VARIANTS.into_iter().for_each(|variant| _ = scope.spawn(move || run(variant)))
        })
    });
}

#[test]
fn ranks_that_wait_only_on_each_other_still_name_the_dead_one() {
    Emulator::new().pedantic(true).test(|_| {
        let gate = Barrier::new(4);
        // Only rank 0 notices in time. The others must have it from rank 0.
        let silence =
            |rank| Worker::builder().timeout(if rank == 0 { SILENCE } else { 10 * PATIENCE });
        UD.run_with(
            4,
            |rank, builder| builder.worker(silence(rank)),
            |mut job| {
                job.serve_for(Duration::from_millis(100)).unwrap();
                gate.wait();
                match job.rank() {
                    3 => mem::forget(job),
                    _ => assert_eq!(
                        assert_error(job.barrier(), ErrorKind::PeerFailed, "rank 3 was lost")
                            .ranks(),
                        [3]
                    ),
                }
            },
        );
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    Emulator::new().pedantic(true).test(|_| {
        RC.run_with(
            2,
            |_, builder| builder,
            |mut job| {
                if job.rank() == 0 {
                    assert_error(job.barrier(), ErrorKind::PeerFailed, "rank 1 has left the job");
                }
            },
        );
    });
}

#[test]
fn a_barrier_that_times_out_names_the_straggler_and_not_those_waiting_for_it() {
    Emulator::new().pedantic(true).test(|_| {
        let gate = Barrier::new(4);
        RC.run_with(
            4,
            |_, builder| builder.timeout(Duration::from_secs(4)).progress_thread(true),
            |mut job| {
                let outcome = if job.rank() == 1 { Ok(()) } else { job.barrier() };
                gate.wait();
                if job.rank() != 1 {
                    assert_error(outcome, ErrorKind::TimedOut, "rank 1 has not called barrier");
                }
            },
        );
    });
}

#[test]
fn a_rank_with_a_progress_thread_may_compute_for_longer_than_the_silence() {
    Emulator::new().pedantic(true).test(|_| {
        let worker = Worker::builder().timeout(SILENCE);
        UD.run_with(
            2,
            |rank, builder| builder.worker(worker.clone()).progress_thread(rank == 1),
            |job| {
                if job.rank() == 1 {
                    thread::sleep(SILENCE + SILENCE / 2);
                }
                job.leave().unwrap();
            },
        );
    });
}

/// Plays rank 1 on a bare worker: it joins and allocates by echoing rank 0, then sends one message.
fn play_a_rank_that_sends(id: u8, header: u64, payload: &[u8]) {
    const NOTE: u8 = 16;
    let [honest, mut ours] = bootstraps(2).try_into().unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut worker = Worker::builder().build(&domain(UD.1)).unwrap();
            let addresses = ours
                .all_gather(&[&[1, 0], &worker.address().to_bytes()[..]].concat(), PATIENCE)
                .unwrap();
            let peer =
                worker.connect(&WorkerAddress::from_bytes(&addresses[0][2..]).unwrap()).unwrap();
            while !is_over.load(Ordering::Relaxed) {
                worker.wait(Duration::from_millis(10)).unwrap();
                worker.progress(|worker, event| match event {
                    Event::Message(note) if note.id() == NOTE && note.header() <= 2 => {
                        worker.send(peer, NOTE, note.header(), note.payload()).unwrap();
                    }
                    Event::Message(note) if note.id() == NOTE => {
                        worker.send(peer, id, header, payload).unwrap()
                    }
                    _ => {}
                });
            }
        });
        let outcome = UD.builder(honest).join().and_then(|mut job| {
            let segment = job.allocate(64)?;
            Ok((job.barrier(), read(&mut job, segment.at(0), 64)))
        });
        is_over.store(true, Ordering::Relaxed);
        let (barrier, bytes) = outcome.unwrap();
        assert_error(barrier, ErrorKind::PeerFailed, "rank 1 was lost: it broke the protocol");
        assert_eq!(bytes, [0; 64]);
    });
}

#[test]
fn a_rank_that_talks_nonsense_is_cut_off_and_changes_nothing() {
    const PACKED: u8 = 20;
    let (get, put, add) = (0, 1 << 33, 5 << 33);
    let record = |offset: u64, step: u64, len: u16, count: u16| {
        [&offset.to_le_bytes()[..], &step.to_le_bytes(), &len.to_le_bytes(), &count.to_le_bytes()]
            .concat()
    };
    let with_bytes = |offset, step, len, count| {
        [record(offset, step, len, count), vec![1; (len * count).into()]].concat()
    };
    Emulator::new().pedantic(true).test(|_| {
        for (id, header, payload) in [
            (PACKED, put, [with_bytes(0, 0, 8, 1), with_bytes(57, 0, 8, 1)].concat()),
            (PACKED, put, with_bytes(8, u64::MAX, 1, 2)),
            (PACKED, put, record(0, 0, 8, 1)),
            (PACKED, put | 7, with_bytes(0, 0, 8, 1)),
            (PACKED, add, with_bytes(0, 0, 7, 1)),
            (PACKED, get, record(0, 0, 64, u16::MAX)),
            (PACKED, u64::MAX, Vec::new()),
            (16, u64::MAX, vec![0; 26]),
            (16, 3, vec![0; 3]),
            (19, 0, vec![0xff; 4]),
            (21, 0, vec![1; 8]),
            (200, 0, Vec::new()),
        ] {
            play_a_rank_that_sends(id, header, &payload);
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_may_drop_the_job_and_the_rank_stays() {
    Emulator::new().pedantic(true).test(|_| {
        mlx5_direct::Device::prepare_for_fork().unwrap();
        for has_thread in [false, true] {
            let gate = Barrier::new(2);
            RC.run_with(
                2,
                |rank, builder| builder.progress_thread(has_thread && rank == 0),
                |job| {
                    let mut status = 0;
                    gate.wait();
                    if job.rank() == 0 {
                        // SAFETY: the child only drops the job, and exits.
                        unsafe {
                            let child = libc::fork();
                            if child == 0 {
                                libc::alarm(PATIENCE.as_secs() as u32);
                                let dropped = catch_unwind(AssertUnwindSafe(|| drop(job)));
                                libc::_exit(dropped.is_err().into());
                            }
                            assert_eq!(libc::waitpid(child, &mut status, 0), child);
                        }
                    }
                    gate.wait();
                    assert_eq!(status, 0);
                    job.leave().unwrap();
                },
            );
        }
    });
}
