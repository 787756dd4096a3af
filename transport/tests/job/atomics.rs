//! Atomics, with every rank at the same word, its owner too.

use std::sync::Mutex;

use mlx5_emulator::{Atomics, Emulator};

use crate::support::{RC, UD, Variant, every_variant};

const RANKS: usize = 3;
const TURNS: u64 = 20;
const TOTAL: u64 = RANKS as u64 * TURNS;

pub(crate) fn nothing_is_lost_or_seen_twice(variant: Variant) {
    let (tickets, batons) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    variant.run(RANKS, |job| {
        let words = job.allocate(24).unwrap();
        let (counter, baton, sum) = (words.at(0), words.at(8), words.at(16));
        for _ in 0..TURNS {
            let ticket = job.fetch_add(0, counter, 1).unwrap();
            let last = job.swap(0, baton, ticket + 1).unwrap();
            tickets.lock().unwrap().push(ticket);
            batons.lock().unwrap().push(last);
            let mut expected = 0;
            loop {
                match job.compare_swap(0, sum, expected, expected + (1 << 40)).unwrap() {
                    found if found == expected => break,
                    found => expected = found,
                }
            }
        }
        job.barrier().unwrap();
        assert_eq!(job.fetch_add(0, sum, 0).unwrap(), TOTAL << 40);
        if job.rank() == 0 {
            let last = job.swap(0, baton, 0).unwrap();
            batons.lock().unwrap().push(last);
        }
    });
    for (values, end) in [(tickets, TOTAL), (batons, TOTAL + 1)] {
        let mut values = values.into_inner().unwrap();
        values.sort_unstable();
        assert_eq!(values, Vec::from_iter(0..end));
    }
}

#[test]
fn atomics_are_atomic() {
    every_variant(nothing_is_lost_or_seen_twice);
}

#[test]
fn an_atomic_runs_once_however_often_it_is_resent() {
    Emulator::new()
        .pedantic(true)
        .loss(0.03)
        .duplication(0.1)
        .test(|_| nothing_is_lost_or_seen_twice(UD));
}

#[test]
fn atomics_work_whatever_the_device_offers() {
    for atomics in [Atomics::BigEndian, Atomics::Absent] {
        Emulator::new().pedantic(true).atomics(atomics).test(|_| nothing_is_lost_or_seen_twice(RC));
    }
}
