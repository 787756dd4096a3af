//! Joining, allocation and barriers.

use std::sync::atomic::{AtomicUsize, Ordering};

use mlx5_emulator::Emulator;
use mlx5_transport::ErrorKind;
use mlx5_transport::job::{Bootstrap, Layout};
use mlx5_transport::links::Link;

use crate::support::{RC, UD, assert_error, every_variant, pattern, read};

#[test]
fn every_pair_is_on_the_chosen_link_and_exchanges_messages() {
    every_variant(|variant| {
        variant.run(3, |job| {
            let rank = job.rank();
            for (peer, len) in (0..3).flat_map(|peer| [(peer, 0), (peer, 100_000)]) {
                assert_eq!(
                    job.link(peer),
                    Some(if peer == rank { Link::Loopback } else { variant.0 })
                );
                let sent = job.send((rank + peer) % 3, 9, &pattern(len, rank)).unwrap();
                let from = (rank + 3 - peer) % 3;
                let message = job.receive(from, 9, vec![0; len + 1]).unwrap();
                assert!(job.finish(message).unwrap() == pattern(len, from));
                assert!(job.finish(sent).unwrap().is_empty());
            }
        });
    });
}

#[test]
fn no_rank_passes_a_barrier_before_all_have_reached_it() {
    Emulator::new().pedantic(true).test(|_| {
        for size in [1, 2, 5] {
            let arrivals = AtomicUsize::new(0);
            UD.run(size, |job| {
                for round in 1..=30 {
                    arrivals.fetch_add(1, Ordering::SeqCst);
                    job.barrier().unwrap();
                    assert!(arrivals.load(Ordering::SeqCst) >= round * size);
                }
            });
        }
    });
}

#[test]
fn parts_differ_in_length_and_a_freed_segment_is_refused() {
    every_variant(|variant| {
        variant.run(3, |job| {
            let rank = job.rank();
            let old = job.register(pattern(10 * rank, rank)).unwrap();
            assert_eq!([0, 1, 2].map(|rank| job.len(rank, old).unwrap()), [0, 10, 20]);
            let copy = job.allocate(20).unwrap();
            job.get(2, old.at(0), copy.at(0), &Layout::contiguous(20)).unwrap();
            job.free(old).unwrap();
            assert_eq!(read(job, copy.at(0), 20), pattern(20, 2));

            let new = job.allocate(20).unwrap();
            assert_error(job.put_bytes(1, b"a", old.at(0)), ErrorKind::InvalidInput, "freed");
            assert_error(job.free(old), ErrorKind::InvalidInput, "freed");
            assert_eq!(read(job, new.at(0), 20), [0; 20]);
        });
    });
}

#[test]
fn an_allocation_that_fails_on_one_rank_fails_on_all_and_the_next_works() {
    Emulator::new().pedantic(true).test(|_| {
        RC.run(3, |job| {
            let (len, phrase) = match job.rank() {
                1 => (usize::MAX / 2, "cannot allocate"),
                _ => (64, "rank 1 could not allocate"),
            };
            assert_error(job.allocate(len), ErrorKind::OutOfMemory, phrase);
            let segment = job.allocate(8).unwrap();
            assert!(job.fetch_add(1, segment.at(0), 1).unwrap() < 3);
        });
    });
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    Emulator::new().pedantic(true).test(|_| {
        RC.run_with(
            2,
            |_, builder| builder,
            |mut job| {
                let outcome =
                    if job.rank() == 0 { job.barrier() } else { job.allocate(8).map(drop) };
                let phrase = [
                    "rank 1 called allocate where this one called barrier",
                    "rank 0 called barrier",
                ][job.rank()];
                assert_error(outcome, ErrorKind::InvalidInput, phrase);
                assert!(job.barrier().is_err());
            },
        );
    });
}

#[test]
fn a_lone_process_is_a_job_and_one_job_refuses_anothers_names() {
    Emulator::new().pedantic(true).test(|_| {
        let join = || RC.builder(Bootstrap::from_variables(|_| None).unwrap()).join().unwrap();
        let (mut a, mut b) = (join(), join());
        assert_eq!((a.rank(), a.size()), (0, 1));
        let (segment, _) = (a.allocate(8).unwrap(), b.allocate(8).unwrap());
        let handle = a.put_bytes(0, b"a", segment.at(0)).unwrap();
        assert_error(b.wait(handle), ErrorKind::InvalidInput, "another job's");
        assert_error(b.write(segment.at(0), b"b"), ErrorKind::InvalidInput, "another job's");
        a.wait(handle).unwrap();
        assert_eq!(read(&mut a, segment.at(0), 1), b"a");
    });
}
