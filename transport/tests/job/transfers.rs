//! Puts, gets and accumulates, against plain loops.

use std::cell::RefCell;
use std::sync::mpsc;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use mlx5_emulator::Emulator;
use mlx5_transport::ErrorKind;
use mlx5_transport::job::{Job, Layout, Method, Piece, Scale, Stride};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use zerocopy::{Immutable, IntoBytes};

use crate::support::{PATIENCE, RC, UD, Variant, assert_error, every_variant, pattern, read};

/// A layout, and its blocks as nested loops give them.
type Case = (Layout, Vec<(usize, usize, usize)>);

/// Each dimension starts a gap after the end of the last, often of 0, so no blocks overlap.
fn strided() -> impl Strategy<Value = Case> {
    let gap = || prop_oneof![Just(0), 1..9_usize];
    let deep = (1..20_usize, vec((1..3_usize, gap(), gap()), 0..=8));
    let long = (1..40_usize, vec((0..24_usize, gap(), gap()), 1..=2));
    let wide = (1..9000_usize, vec((1..4_usize, gap(), gap()), 0..=1));
    prop_oneof![deep, long, wide].prop_map(|(block, dimensions)| {
        let (mut blocks, mut strides, mut from, mut to) =
            (vec![(0, 0, block)], Vec::new(), block, block);
        for (count, from_gap, to_gap) in dimensions {
            (from, to) = (from + from_gap, to + to_gap);
            strides.push(Stride::new(count, from, to));
            let inner = &blocks;
            blocks = (0..count)
                .flat_map(|n| inner.iter().map(move |b| (b.0 + n * from, b.1 + n * to, b.2)))
                .collect();
            (from, to) = (from * count, to * count);
        }
        (Layout::strided(block, &strides).unwrap(), blocks)
    })
}

/// Sources anywhere, and destinations that do not overlap, in order or shuffled.
fn vector() -> impl Strategy<Value = Case> {
    let len = prop_oneof![30 => 0..50_usize, 1 => 0..6000_usize];
    let pieces =
        vec((0..5000_usize, prop_oneof![Just(0), 0..9_usize], len), 0..150).prop_map(|pieces| {
            let place = |end: &mut usize, (from, gap, len)| {
                *end += gap + len;
                Some((from, *end - len, len))
            };
            pieces.into_iter().scan(0, place).collect::<Vec<_>>()
        });
    prop_oneof![pieces.clone(), pieces.prop_shuffle()].prop_map(|blocks| {
        (
            Layout::vector(blocks.iter().map(|&(from, to, len)| Piece::new(from, to, len)))
                .unwrap(),
            blocks,
        )
    })
}

/// Rank 0 puts to and gets from rank 1 and itself, by each method, while rank 1 waits in a barrier.
pub(crate) fn transfers_match_a_plain_copy(variant: Variant, cases: u32) {
    const ROOM: usize = 256 << 10;
    let bytes = pattern(ROOM, 0);
    variant.run(2, |job| {
        let (source, target) = (job.register(bytes.clone()).unwrap(), job.allocate(ROOM).unwrap());
        if job.rank() != 0 {
            return;
        }
        let job = RefCell::new(job);
        let strategy = (
            prop_oneof![strided(), vector()],
            0..9_usize,
            0..9_usize,
            prop_oneof![4 => Just(1), 1 => Just(0)],
        );
        let check = |((layout, blocks), from, to, rank): (Case, usize, usize, usize)| {
            let job = &mut **job.borrow_mut();
            let end = blocks.iter().map(|block| block.1 + block.2).max().unwrap_or(0) + to + 16;
            let mut expected = vec![0; end];
            for (here, there, len) in blocks {
                expected[to + there..][..len].copy_from_slice(&bytes[from + here..][..len]);
            }
            for layout in [
                layout.clone().with_method(Method::Rdma),
                layout.clone().with_method(Method::Pack),
                layout,
            ] {
                let mut found = vec![0; end];
                job.put_bytes(rank, &found, target.at(0))?;
                job.fence(rank)?;
                let put = job.put(rank, source.at(from), target.at(to), &layout)?;
                job.wait(put)?;
                job.get_bytes(rank, target.at(0), &mut found)?;
                prop_assert!(found == expected, "put of {layout:?}");

                job.write(target.at(0), &vec![0; end])?;
                let get = job.get(rank, source.at(from), target.at(to), &layout)?;
                job.wait(get)?;
                prop_assert!(read(job, target.at(0), end) == expected, "get of {layout:?}");
            }
            Ok(())
        };
        let config =
            Config { cases, failure_persistence: None, max_shrink_iters: 50, ..Config::default() };
        TestRunner::new(config).run(&strategy, check).unwrap();
    });
}

#[test]
fn strided_and_vector_transfers_match_a_plain_copy() {
    every_variant(|variant| transfers_match_a_plain_copy(variant, 24));
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_strided_and_vector_transfers_match_a_plain_copy() {
    every_variant(|variant| transfers_match_a_plain_copy(variant, 500));
}

#[test]
fn transfers_survive_a_bad_fabric() {
    let emulator = Emulator::new().pedantic(true).loss(0.05).duplication(0.05).reordering(0.05);
    emulator.test(|_| transfers_match_a_plain_copy(UD, 6));
}

#[test]
fn more_operations_and_blocks_than_the_windows_hold_all_arrive() {
    const BLOCKS: usize = 6000;
    every_variant(|variant| {
        variant.run(2, |job| {
            let (peer, len) = (1 - job.rank(), 64 * BLOCKS);
            let (source, target) = (
                job.register(pattern(len, job.rank())).unwrap(),
                job.allocate(len + BLOCKS + 600).unwrap(),
            );
            let rows = Layout::strided(63, &[Stride::new(BLOCKS, 64, 64)])
                .unwrap()
                .with_method(Method::Pack);
            let column = Layout::strided(1, &[Stride::new(BLOCKS, 64, 1)])
                .unwrap()
                .with_method(Method::Rdma);
            let first = job.get(peer, source.at(0), target.at(0), &rows).unwrap();
            job.put(peer, source.at(0), target.at(len), &column).unwrap();
            for at in 0..600 {
                job.put(peer, source.at(at), target.at(len + BLOCKS + at), &Layout::contiguous(1))
                    .unwrap();
            }
            job.barrier().unwrap();
            assert!(job.test(first).unwrap());

            let theirs = pattern(len, peer);
            let mut expected = theirs.clone();
            expected.iter_mut().skip(63).step_by(64).for_each(|gap| *gap = 0);
            expected.extend(theirs.iter().step_by(64).chain(&theirs[..600]));
            assert!(read(job, target.at(0), expected.len()) == expected);
        });
    });
}

#[test]
fn blocks_that_adjoin_on_the_target_share_wqes_and_all_share_doorbells() {
    Emulator::new().pedantic(true).test(|nic| {
        RC.run(2, |job| {
            let segment = job.allocate(4096).unwrap();
            if job.rank() == 0 {
                let doorbells =
                    |stats: mlx5_emulator::Stats| stats.blueflame_doorbells + stats.plain_doorbells;
                let mut cost = |to, method| {
                    let layout =
                        Layout::strided(8, &[Stride::new(64, 16, to)]).unwrap().with_method(method);
                    let before = nic.stats();
                    job.put(1, segment.at(0), segment.at(0), &layout).unwrap();
                    job.fence(1).unwrap();
                    let after = nic.stats();
                    (after.wqes - before.wqes, doorbells(after) - doorbells(before))
                };
                let (chain, gather, pack) =
                    (cost(16, Method::Rdma), cost(8, Method::Rdma), cost(16, Method::Pack));
                assert!(
                    chain.0 >= 64 && chain.1 < 16 && gather.0 < 32 && pack.0 < 16,
                    "{chain:?} {gather:?} {pack:?}"
                );
            }
        });
    });
}

/// All ranks add `scale` times every other one of `terms`, 3 times, to zeros on rank 0.
fn accumulate<T: IntoBytes + Immutable + Copy + Into<Scale>>(
    job: &mut Job,
    scale: T,
    term: impl Fn(i32) -> T,
    sum: impl Fn(i32) -> T,
) {
    const COUNT: usize = 700;
    let size = size_of::<T>();
    let terms: Vec<T> = (0..2 * COUNT as i32).map(term).collect();
    let (source, target) =
        (job.register(terms.as_bytes().to_vec()).unwrap(), job.allocate(COUNT * size).unwrap());
    let layout = Layout::strided(size, &[Stride::new(COUNT, 2 * size, size)]).unwrap();
    for _ in 0..3 {
        job.accumulate(0, source.at(0), target.at(0), &layout, scale).unwrap();
    }
    job.barrier().unwrap();
    if job.rank() == 0 {
        let sums: Vec<T> = (0..2 * COUNT as i32).step_by(2).map(sum).collect();
        assert!(read(job, target.at(0), COUNT * size) == sums.as_bytes(), "{:?}", scale.into());
    }
}

#[test]
fn accumulates_from_all_ranks_add_up_in_every_type() {
    every_variant(|variant| {
        variant.run(3, |job| {
            accumulate(job, i32::MAX, |n| n, |n| i32::MAX.wrapping_mul(9 * n));
            accumulate(job, -1_i64 << 33, i64::from, |n| -i64::from(9 * n) << 33);
            accumulate(job, 0.5_f32, |n| n as f32, |n| 4.5 * n as f32);
            accumulate(job, 0.25_f64, f64::from, |n| 2.25 * f64::from(n));
            // (2 + 3i)(n + i) = 2n - 3 + (3n + 2)i
            accumulate(
                job,
                [2.0_f32, 3.0],
                |n| [n as f32, 1.0],
                |n| [18 * n - 27, 27 * n + 18].map(|x| x as f32),
            );
            accumulate(
                job,
                [2.0_f64, 3.0],
                |n| [n.into(), 1.0],
                |n| [18 * n - 27, 27 * n + 18].map(f64::from),
            );
        });
    });
}

#[test]
fn a_long_accumulate_is_cut_between_elements() {
    Emulator::new().pedantic(true).mtu(256).test(|_| {
        UD.run(2, |job| {
            let terms: Vec<[f64; 2]> = (1..500).map(|n| [n.into(), 1.0]).collect();
            let len = terms.as_bytes().len();
            let (source, target) =
                (job.register(terms.as_bytes().to_vec()).unwrap(), job.allocate(len + 3).unwrap());
            job.accumulate(
                1 - job.rank(),
                source.at(0),
                target.at(3),
                &Layout::contiguous(len),
                [0.0, 1.0],
            )
            .unwrap();
            job.barrier().unwrap();
            let turned: Vec<[f64; 2]> = terms.iter().map(|&[x, y]| [-y, x]).collect();
            assert!(read(job, target.at(3), len) == turned.as_bytes());
        });
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Serving {
    Polling,
    Asleep,
    Thread,
}

#[test]
fn an_accumulate_is_served_while_polling_asleep_or_by_the_thread() {
    every_variant(|variant| {
        for serving in [Serving::Polling, Serving::Asleep, Serving::Thread] {
            let (done, is_done) = mpsc::channel();
            let is_done = Mutex::new(is_done);
            variant.run_with(
                2,
                |_, builder| builder.progress_thread(serving == Serving::Thread),
                |mut job| {
                    let segment = job.register(7_i64.to_ne_bytes().to_vec()).unwrap();
                    if job.rank() == 0 {
                        let handle = job
                            .accumulate(
                                1,
                                segment.at(0),
                                segment.at(0),
                                &Layout::contiguous(8),
                                5_i64,
                            )
                            .unwrap();
                        job.wait(handle).unwrap();
                        done.send(()).unwrap();
                    } else {
                        let is_done = is_done.lock().unwrap();
                        match serving {
                            Serving::Thread => is_done.recv_timeout(PATIENCE).unwrap(),
                            Serving::Polling => {
                                while is_done.recv_timeout(Duration::from_millis(1)).is_err() {
                                    job.progress();
                                }
                            }
                            Serving::Asleep => {
                                while is_done.try_recv().is_err() {
                                    job.serve_for(Duration::from_millis(50)).unwrap();
                                }
                            }
                        }
                        assert_eq!(read(&mut job, segment.at(0), 8), 42_i64.to_ne_bytes());
                    }
                    job.leave().unwrap();
                },
            );
        }
    });
}

#[test]
fn rdma_needs_nothing_of_the_target_and_an_accumulate_waits_for_it() {
    Emulator::new().pedantic(true).test(|_| {
        let gate = Barrier::new(2);
        RC.run(2, |job| {
            let segment = job.allocate(8192).unwrap();
            job.barrier().unwrap();
            gate.wait();
            if job.rank() == 0 {
                let sum = job
                    .accumulate(1, segment.at(0), segment.at(0), &Layout::contiguous(8), 1)
                    .unwrap();
                let small = Layout::strided(4, &[Stride::new(500, 8, 8)]).unwrap();
                let put = job.put(1, segment.at(8), segment.at(8), &small).unwrap();
                job.wait(put).unwrap();
                assert_eq!(job.fetch_add(1, segment.at(8000), 1).unwrap(), 0);
                assert!(!job.test(sum).unwrap());
            }
            gate.wait();
        });
    });
}

#[test]
fn a_call_outside_a_segment_is_refused_and_the_job_goes_on() {
    Emulator::new().pedantic(true).test(|_| {
        RC.run(2, |job| {
            let segment = job.allocate(100 * (1 + job.rank())).unwrap();
            let (kind, at) = (ErrorKind::InvalidInput, |offset| segment.at(offset));
            if job.rank() == 0 {
                let spread = Layout::strided(10, &[Stride::new(10, 10, 20)]).unwrap();
                assert_error(job.put(1, at(1), at(0), &spread), kind, "outside rank 0's part");
                assert_error(job.put(1, at(0), at(11), &spread), kind, "outside rank 1's part");
                assert_error(job.get(1, at(0), at(0), &spread), kind, "outside rank 0's part");
                assert_error(job.put(2, at(0), at(0), &spread), kind, "no rank 2");
                assert_error(job.put_bytes(1, b"ab", at(usize::MAX)), kind, "outside");
                assert_error(job.get_bytes(1, at(200), &mut [0]), kind, "outside");
                assert_error(job.write(at(100), b"a"), kind, "outside");
                assert_error(job.accumulate(1, at(0), at(0), &spread, 1.0), kind, "multiple of 8");
                assert_error(job.fetch_add(1, at(4), 1), kind, "aligned");
                assert_error(job.swap(1, at(200), 1), kind, "outside");
                job.put(1, at(0), at(10), &spread).unwrap();
                job.put(1, at(100), at(200), &Layout::contiguous(0)).unwrap();
                job.put_bytes(1, b"", at(200)).unwrap();
            }
        });
    });
}
