//! What no emulator can see: barriers, the order and width of stores, and what the hot path is made of.
//!
//! The tests follow the instructions that the probe's release build really runs, so it does not
//! matter where the compiler puts them. `PROBE` may name a build for another architecture.

mod decode;
mod mutants;
mod program;
mod rules;
mod trace;

use std::sync::LazyLock;

use program::Program;
use rules::Verdict;
use trace::{Event, Run};

static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
    Program::read(std::env::var_os("PROBE").unwrap_or(env!("CARGO_BIN_EXE_probe").into()).into())
});
static RUNS: LazyLock<Vec<Run>> = LazyLock::new(|| trace::trace(&PROGRAM));

/// The cases that may make more calls, and whether in their post or their poll.
const CALLERS: &[(&str, bool)] = &[
    // Its queue is so short that many of its WQEs are staged.
    ("wrapping", true),
    // Its first round polls one CQE, which leaves the first batch for this one to open.
    ("signal64", false),
    // A call opens each run.
    ("poll_compressed", false),
];

macro_rules! release_tests {
    ($(fn $name:ident() $body:block)+) => {$(
        #[test]
        #[cfg_attr(debug_assertions, ignore = "needs a release build: run `make test-assembly`")]
        fn $name() $body
    )+};
}

pub(crate) use release_tests;

fn place(address: u64) -> String {
    let Some(instruction) = PROGRAM.instructions.get(&address) else { return String::new() };
    let what = PROGRAM.callee(instruction).map_or(instruction, |callee| &callee.name);
    format!(", at {address:#x} `{what}` of {}", PROGRAM.source(address))
}

#[track_caller]
fn hold(rule: fn(&Run) -> Verdict, applies: fn(&Run) -> bool) {
    let runs: Vec<_> = RUNS.iter().filter(|run| applies(run)).collect();
    let fault =
        |run: &&Run| rule(run).err().map(|(what, at)| format!("\n{run}: {what}{}", place(at)));
    let faults: String = runs.iter().filter_map(fault).collect();
    assert!(faults.is_empty() && !runs.is_empty(), "{faults}");
}

/// Unwinding's own aborts are not panics of the code.
fn is_panic(name: &str) -> bool {
    let is_abort = name.ends_with("panic_in_cleanup") || name.ends_with("panic_cannot_unwind");
    name.starts_with("core::") && (name.contains("panic") || name.contains("_fail")) && !is_abort
}

release_tests! {
    fn each_step_of_a_doorbell_has_its_barrier() {
        hold(rules::doorbell_order, |_| true);
    }

    fn blueflame_stores_ascend() {
        hold(rules::blueflame_stores, |_| true);
    }

    fn only_a_pinned_qp_on_x86_64_has_no_barrier_after_a_copy() {
        hold(rules::flush_after_copy, |run| run.copies > 0 && run.is_pinned());
        hold(rules::flush_after_copy, |run| run.copies > 0 && !run.is_pinned());
    }

    fn on_aarch64_nothing_comes_between_the_stores_of_a_block() {
        hold(rules::contiguous_stores, |run| run.copies > 0);
    }

    fn the_doorbell_page_is_never_read() {
        hold(rules::doorbell_page_unread, |_| true);
    }

    fn each_step_of_a_poll_has_its_barrier() {
        hold(rules::completion_order, |_| true);
    }

    fn the_hot_path_makes_no_call() {
        hold(rules::no_call, |run| run.is_hot && !CALLERS.contains(&(&run.case, run.is_post)));
    }

    fn the_rules_see_a_staged_wqe() {
        let is_staged = |run: &Run| run.events.iter().any(|(_, it)| *it == Event::StagedCommit);
        assert!(RUNS.iter().any(|run| run.case == "wrapping" && is_staged(run)));
    }

    fn the_hot_path_takes_no_lock() {
        hold(rules::no_lock, |run| run.is_warm);
    }

    fn the_hot_path_has_no_branch_to_a_panic() {
        let cases = PROGRAM.functions.iter().filter(|function| function.is_case());
        let panics = cases.flat_map(|function| function.addresses.clone()).filter(|address| {
            let callee = PROGRAM.instructions.get(address).and_then(|text| PROGRAM.callee(text));
            callee.is_some_and(|callee| is_panic(&callee.name))
        });
        let is_own = |place: &String| place.contains("benches/loops/") || place.contains("assembly/src/");
        let (cases_own, drivers): (Vec<_>, Vec<_>) = panics.map(place).partition(is_own);
        assert!(!cases_own.is_empty(), "not even the cases' own `expect`s were found");
        assert!(drivers.is_empty(), "the driver may panic{}", drivers.join("\nand"));
    }
}
