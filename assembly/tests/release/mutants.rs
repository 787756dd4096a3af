//! Each kind of fault, put into a real run, is caught and named.

use crate::decode::Orders;
use crate::program::Arch;
use crate::rules::{self, Verdict};
use crate::trace::Event::{self, Barrier, Call, Load, Locked, StagedCommit, Store};
use crate::trace::Memory::{CqRecord, Cqes, DoorbellPage, SendRecord, Wqes};
use crate::trace::Run;
use crate::{RUNS, release_tests};

type Events = Vec<(u64, Event)>;

#[track_caller]
fn catches(
    rule: fn(&Run) -> Verdict,
    (case, is_post): (&str, bool),
    complaint: &str,
    mutate: impl FnOnce(&mut Events),
) {
    let run = RUNS.iter().find(|run| run.case == case && run.is_post == is_post && run.is_warm);
    let mut run = run.unwrap().clone();
    assert_eq!(rule(&run), Ok(()));
    mutate(&mut run.events);
    assert_eq!(rule(&run).map_err(|(what, _)| what), Err(complaint));
}

const POST: (&str, bool) = ("post_ring", true);
const PINNED: (&str, bool) = ("pinned", true);
const POLL: (&str, bool) = ("poll_receive", false);

macro_rules! first {
    ($events:expr, $pattern:pat $(if $guard:expr)?) => {
        $events.iter().position(|&(_, event)| matches!(event, $pattern $(if $guard)?)).unwrap()
    };
}

/// Takes from the barriers in `events` the order that `weaken` clears.
fn weaken(events: &mut [(u64, Event)], weaken: fn(&mut Orders)) {
    for (_, event) in events {
        if let Barrier(orders) = event {
            weaken(orders);
        }
    }
}

release_tests! {
    fn a_missing_barrier_is_caught() {
        catches(rules::doorbell_order, POST, "no flush before the doorbell", |events| {
            let doorbell = first!(events, Store(DoorbellPage, ..));
            weaken(&mut events[..doorbell], |orders| orders.flushes = false);
        });
        catches(rules::doorbell_order, POST, "no flush after the doorbell", |events| {
            let doorbell = first!(events, Store(DoorbellPage, ..));
            weaken(&mut events[doorbell..], |orders| orders.flushes = false);
        });
        if RUNS[0].arch == Arch::X86_64 {
            return;
        }
        for case in [POST, ("refill", true)] {
            catches(rules::doorbell_order, case, "no barrier between a WQE and the record", |events| {
                weaken(events, |orders| orders.stores = false);
            });
        }
        catches(rules::completion_order, POLL, "no barrier after the owner bit", |events| {
            weaken(events, |orders| orders.loads = false);
        });
        let complaint = "no barrier between a CQE and the CQ's record";
        catches(rules::completion_order, POLL, complaint, |events| {
            let (owner, record) = (first!(events, Load(Cqes, ..)), first!(events, Store(CqRecord, ..)));
            events.insert(record, events[owner]);
        });
    }

    fn a_store_or_a_load_out_of_its_place_is_caught() {
        let complaint = "a store comes between the record and its doorbell";
        catches(rules::doorbell_order, POST, complaint, |events| {
            let (wqe, record) = (first!(events, Store(Wqes, ..)), first!(events, Store(SendRecord, ..)));
            events[wqe..=record].rotate_left(1);
        });
        catches(rules::doorbell_order, POST, "the doorbell is rung before its record", |events| {
            let record = first!(events, Store(SendRecord, ..));
            let doorbell = first!(events, Store(DoorbellPage, ..));
            events.swap(record, doorbell);
        });
        catches(rules::doorbell_order, POST, "a doorbell was not seen", Vec::clear);
        catches(rules::completion_order, POLL, "a CQE is read before its owner bit", |events| {
            let body = first!(events, Load(Cqes, from, _) if from % 64 < 56);
            events[..=body].rotate_right(1);
        });
    }

    fn a_bad_blueflame_copy_is_caught() {
        let complaint = "the stores to the register do not ascend";
        catches(rules::blueflame_stores, ("inline128", true), complaint, |events| {
            let first = first!(events, Store(DoorbellPage, ..));
            let second = first + 1 + first!(events[first + 1..], Store(DoorbellPage, ..));
            events.swap(first, second);
        });
        catches(rules::blueflame_stores, POST, "a copy is not whole blocks of one half", |events| {
            events.retain(|(_, event)| !matches!(event, Store(DoorbellPage, to, _) if to % 64 >= 32));
        });
        catches(rules::blueflame_stores, POST, "the halves do not take turns", |events| {
            for (_, event) in events {
                if let Store(DoorbellPage, to, _) = event {
                    *to &= !256;
                }
            }
        });
    }

    fn a_wrong_barrier_after_a_copy_is_caught() {
        let unflush = |events: &mut Events| {
            let doorbell = first!(events, Store(DoorbellPage, ..));
            weaken(&mut events[doorbell..], |orders| orders.flushes = false);
        };
        catches(rules::flush_after_copy, POST, "no flush after a copy", unflush);
        // Pinning spares no 8-byte doorbell its flush.
        catches(rules::doorbell_order, ("pinned_batch", true), "no flush after the doorbell", unflush);
        catches(rules::doorbell_order, PINNED, "no flush before the doorbell", |events| {
            weaken(events, |orders| orders.flushes = false);
        });
        if RUNS[0].arch == Arch::Aarch64 {
            return catches(rules::flush_after_copy, PINNED, "no flush after a copy", unflush);
        }
        catches(rules::flush_after_copy, PINNED, "a pinned QP has a barrier after its copy", |events| {
            let flush = first!(events, Barrier(_));
            let last = first!(events, Store(DoorbellPage, to, bytes) if (to + bytes) % 64 == 0);
            events.insert(last + 1, events[flush]);
        });
    }

    fn a_broken_run_of_stores_is_caught_on_aarch64() {
        if RUNS[0].arch == Arch::X86_64 {
            return;
        }
        let complaint = "an instruction comes between the stores of a block";
        catches(rules::contiguous_stores, POST, complaint, |events| {
            let second = first!(events, Store(DoorbellPage, to, _) if to % 64 != 0);
            // A load takes the store's place, and moves it on.
            events.insert(second, (events[second].0, Load(Wqes, 0, 32)));
            events[second + 1].0 += 4;
        });
        catches(rules::contiguous_stores, POST, "the stores of a block do not ascend", |events| {
            let second = first!(events, Store(DoorbellPage, to, _) if to % 64 != 0);
            (events[second - 1].1, events[second].1) = (events[second].1, events[second - 1].1);
        });
    }

    fn a_read_of_the_page_a_call_and_a_lock_are_caught() {
        let add = |event| move |events: &mut Events| events.push((0, event));
        let read = Load(DoorbellPage, 0, 8);
        catches(rules::doorbell_page_unread, POST, "the doorbell page is read", add(read));
        catches(rules::no_call, POST, "the hot path makes a call", add(Call));
        catches(rules::no_call, POST, "WQEs are staged too often", |events| {
            let records = events.iter_mut().filter(|(_, it)| matches!(it, Store(SendRecord, ..)));
            records.step_by(8).for_each(|(_, event)| *event = StagedCommit);
        });
        catches(rules::no_lock, POST, "the hot path has an atomic read-modify-write", add(Locked));
    }
}
