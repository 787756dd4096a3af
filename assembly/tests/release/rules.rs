//! What the events of a run must show. The orders are those of docs/internals/hardware-rules.md.

use std::collections::HashMap;

use crate::decode::Orders;
use crate::program::Arch;
use crate::trace::Event::{self, Barrier, Call, Load, Locked, StagedCommit, Store};
use crate::trace::Memory::{CqRecord, Cqes, DoorbellPage, RecvRecord, SendRecord, Wqes};
use crate::trace::Run;

/// What is wrong, and the address of the instruction that shows it.
pub(crate) type Verdict = Result<(), (&'static str, u64)>;

fn require(holds: bool, otherwise: &'static str, address: u64) -> Verdict {
    if holds { Ok(()) } else { Err((otherwise, address)) }
}

/// Whether a copy needs no flush after it. UCX too drops that only on x86-64, and only for
/// `UCS_THREAD_MODE_SINGLE`. A QP that is `Send` is like its `SERIALIZED` mode, which keeps it.
fn copies_drain_alone(run: &Run) -> bool {
    run.is_pinned() && run.arch == Arch::X86_64
}

/// Whether it is the last store of a block of the register.
fn ends_block(event: Event) -> bool {
    matches!(event, Store(DoorbellPage, to, bytes) if (to + bytes) % 64 == 0)
}

/// WQEs, a barrier, the doorbell record, a flush, the register, and a flush if that needs one.
pub(crate) fn doorbell_order(run: &Run) -> Verdict {
    #[derive(Clone, Copy, PartialEq)]
    enum Last {
        Nothing,
        Wqe,
        WqeAndBarrier,
        Record,
        RecordAndFlush,
        Register,
        /// Whole blocks of a copy that needs no flush.
        Drained,
    }
    let wqe = if run.arch == Arch::X86_64 { Last::WqeAndBarrier } else { Last::Wqe };
    let (mut last, mut doorbells, mut records) = (Last::Nothing, 0, 0);
    for &(address, event) in &run.events {
        let fault = |what| Err((what, address));
        if last == Last::Drained && !matches!(event, Load(..) | Store(DoorbellPage, ..)) {
            (last, doorbells) = (Last::Nothing, doorbells + 1);
        }
        last = match (last, event) {
            (Last::Wqe, Barrier(Orders { stores: true, .. })) => Last::WqeAndBarrier,
            (Last::Record, Barrier(Orders { flushes: true, .. })) => Last::RecordAndFlush,
            (Last::Register, Barrier(Orders { flushes: true, .. })) => {
                doorbells += 1;
                Last::Nothing
            }
            (Last::RecordAndFlush | Last::Register | Last::Drained, Store(DoorbellPage, ..)) => {
                if copies_drain_alone(run) && ends_block(event) {
                    Last::Drained
                } else {
                    Last::Register
                }
            }
            (Last::Record, Store(DoorbellPage, ..)) => {
                return fault("no flush before the doorbell");
            }
            (_, Store(DoorbellPage, ..)) => return fault("the doorbell is rung before its record"),
            (Last::Register, Store(..)) => return fault("no flush after the doorbell"),
            (Last::Record | Last::RecordAndFlush, Store(..)) => {
                return fault("a store comes between the record and its doorbell");
            }
            (_, Store(Wqes, ..)) => wqe,
            (Last::WqeAndBarrier, Store(record @ (SendRecord | RecvRecord), ..)) => {
                records += 1;
                if record == SendRecord { Last::Record } else { Last::Nothing }
            }
            (Last::Wqe, Store(SendRecord | RecvRecord, ..)) => {
                return fault("no barrier between a WQE and the record");
            }
            (_, Store(SendRecord | RecvRecord, ..)) => {
                return fault("the record comes before its WQE");
            }
            _ => last,
        };
    }
    if last == Last::Drained {
        (last, doorbells) = (Last::Nothing, doorbells + 1);
    }
    let end = run.events.last().map_or(0, |&(address, _)| address);
    require(last != Last::Register, "no flush after the doorbell", end)?;
    require(last == Last::Nothing, "the last WQE is not announced", end)?;
    let is_due = run.is_post && run.messages > 0;
    require(doorbells == run.doorbells && (records > 0) == is_due, "a doorbell was not seen", end)
}

/// A doorbell is one store of 8 bytes, or whole blocks in ascending order with no gap. It starts a
/// half of the register, and a copy never follows a doorbell into the same half.
pub(crate) fn blueflame_stores(run: &Run) -> Verdict {
    const HALF: u64 = 256;
    let (mut copies, mut previous) = (0, None);
    for between_barriers in run.events.split(|(_, event)| matches!(event, Barrier(_))) {
        let mut span: Option<(u64, u64, u64)> = None;
        for &(address, event) in between_barriers {
            let Store(DoorbellPage, to, bytes) = event else { continue };
            let (start, next) = span.map_or((to - to % HALF, to - to % HALF), |it| (it.0, it.1));
            require(to == next, "the stores to the register do not ascend", address)?;
            require(bytes % 8 == 0, "a store to the register is narrower than 8 bytes", address)?;
            span = Some((start, to + bytes, address));
        }
        let Some((start, end, address)) = span else { continue };
        if end - start != 8 {
            let is_whole = (end - start) % 64 == 0 && end - start <= HALF;
            require(is_whole, "a copy is not whole blocks of one half", address)?;
            require(previous != Some(start), "the halves do not take turns", address)?;
            copies += 1;
        }
        previous = Some(start);
    }
    require(copies >= run.copies, "a lone WQE was not copied", 0)
}

/// A flush follows each copy, unless it needs none. Then no barrier may, since on a card that waits.
pub(crate) fn flush_after_copy(run: &Run) -> Verdict {
    let mut copies = 0;
    // What lies between one doorbell record and the next.
    for doorbell in run.events.split(|(_, event)| matches!(event, Store(SendRecord, ..))) {
        let Some(last) = doorbell.iter().rposition(|&(_, event)| ends_block(event)) else {
            continue;
        };
        let mut barriers = doorbell[last..].iter().filter(|(_, event)| matches!(event, Barrier(_)));
        if !copies_drain_alone(run) {
            let is_flushed =
                barriers.any(|(_, it)| matches!(it, Barrier(Orders { flushes: true, .. })));
            require(is_flushed, "no flush after a copy", doorbell[last].0)?;
        } else if let Some(&(address, _)) = barriers.next() {
            return Err(("a pinned QP has a barrier after its copy", address));
        }
        copies += 1;
    }
    require(copies >= run.copies, "a lone WQE was not copied", 0)
}

/// On aarch64 the stores of a block are neighbouring instructions, or they may not combine into one
/// write. Each takes up where the one before it ended.
pub(crate) fn contiguous_stores(run: &Run) -> Verdict {
    const INSTRUCTION_BYTES: u64 = 4;
    let mut previous = None;
    for &(address, event) in run.events.iter().filter(|_| run.arch == Arch::Aarch64) {
        let Store(DoorbellPage, to, bytes) = event else { continue };
        if to % 64 != 0 {
            let (before, end) = previous.unwrap_or_default();
            require(to == end, "the stores of a block do not ascend", address)?;
            let is_next = address == before + INSTRUCTION_BYTES;
            require(is_next, "an instruction comes between the stores of a block", address)?;
        }
        previous = Some((address, to + bytes));
    }
    Ok(())
}

pub(crate) fn doorbell_page_unread(run: &Run) -> Verdict {
    let read = run.events.iter().find(|(_, event)| matches!(event, Load(DoorbellPage, ..)));
    read.map_or(Ok(()), |&(address, _)| Err(("the doorbell page is read", address)))
}

/// A CQE's owner bit, a barrier, the rest of it. Then a barrier, and the CQ's doorbell record.
pub(crate) fn completion_order(run: &Run) -> Verdict {
    let is_implied = run.arch == Arch::X86_64;
    // For each slot whose owner bit was loaded, whether a barrier has followed.
    let mut owned = HashMap::new();
    let (mut is_fenced, mut is_released) = (true, false);
    for &(address, event) in &run.events {
        match event {
            Load(Cqes, from, bytes) => {
                let slot = from / 64;
                // The title of a compressed run vouches for the slots after it.
                let title = owned.get(&owned.keys().copied().min().unwrap_or(0)).copied();
                let vouched = title.filter(|_| run.case == "poll_compressed");
                if (from + bytes) % 64 == 0 && bytes <= 8 {
                    owned.entry(slot).or_insert(is_implied);
                } else {
                    let is_ours = vouched.or(owned.get(&slot).copied());
                    require(is_ours.is_some(), "a CQE is read before its owner bit", address)?;
                    require(is_ours == Some(true), "no barrier after the owner bit", address)?;
                }
                is_fenced = is_implied;
            }
            Barrier(Orders { loads: true, .. }) => {
                owned.values_mut().for_each(|is_fenced| *is_fenced = true);
                is_fenced = true;
            }
            Store(CqRecord, ..) => {
                require(is_fenced, "no barrier between a CQE and the CQ's record", address)?;
                is_released = !owned.is_empty();
            }
            _ => {}
        }
    }
    let is_due = !run.is_post && run.messages > 0;
    require(is_released == is_due, "the CQEs were not seen to be read and released", 0)
}

/// A post may call to commit a staged WQE, as at the ring's end or for a forced signal, but rarely.
pub(crate) fn no_call(run: &Run) -> Verdict {
    const POSTS_PER_COMMIT: usize = 16;
    none(run, Call, "the hot path makes a call")?;
    let mut commits = run.events.iter().filter(|&&(_, event)| event == StagedCommit);
    let excess = commits.nth(run.messages / POSTS_PER_COMMIT);
    excess.map_or(Ok(()), |&(address, _)| Err(("WQEs are staged too often", address)))
}

pub(crate) fn no_lock(run: &Run) -> Verdict {
    none(run, Locked, "the hot path has an atomic read-modify-write")
}

fn none(run: &Run, forbidden: Event, what: &'static str) -> Verdict {
    let found = run.events.iter().find(|&&(_, event)| event == forbidden);
    found.map_or(Ok(()), |&(address, _)| Err((what, address)))
}
