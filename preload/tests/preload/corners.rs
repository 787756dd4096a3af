//! Rare but correct programs, each of which must end as it does on libmlx5.

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::run;

use crate::setup::{Report, preloaded, program};

/// Runs one of `c/corners.c` on libmlx5 and under the library, which must take this many QPs.
fn check(emulator: Emulator, name: &str, accelerated: u32) {
    let line = format!("{} {name}", program("corners"));
    emulator.test(|_| {
        run(&line).says(&["done"]);
        let outcome = run(&preloaded(&line)).says(&["done"]);
        assert_eq!(Report::read(&outcome.stderr).accelerated, accelerated);
    });
}

#[test]
fn a_destruction_that_waits_for_an_event_holds_up_no_other_verb() {
    check(Emulator::new().reuse_qp_numbers(true), "unacknowledged", 3);
}

#[test]
fn nor_does_that_of_a_qp_that_is_left() {
    check(Emulator::new().reuse_qp_numbers(true), "unacknowledged-left", 0);
}

#[test]
fn an_open_poll_passes_the_cqes_of_a_qp_that_is_stopping() {
    check(Emulator::new(), "open-poll", 4);
}

#[test]
fn a_new_qp_works_while_the_last_owner_of_its_index_is_destroyed() {
    check(Emulator::new(), "reused-index", 3);
}

fn check_preloaded(name: &str) {
    let line = preloaded(&format!("{} {name}", program("corners")));
    Emulator::new().test(|_| _ = run(&line).says(&["done"]));
}

#[test]
fn a_cq_becomes_mixed_only_once_libmlx5_has_moved_its_cqes() {
    check_preloaded("becomes-mixed");
}

/// The libmlx5 of rdma-core 44 fails this by itself.
#[test]
fn an_open_poll_forgets_a_left_qp_that_is_destroyed() {
    check_preloaded("destroyed-in-poll");
}

#[test]
fn a_poller_can_post_while_libmlx5_holds_its_register() {
    check(Emulator::new(), "shared-register", 0);
}

#[test]
fn a_flow_tag_is_not_taken_for_a_qp_number() {
    check(Emulator::new().link_layer(LinkLayer::Roce), "flow-tag", 1);
}

#[test]
fn a_qp_follows_the_states_that_devx_gives_it() {
    check(Emulator::new().paused(true).strict(false), "devx-states", 1);
}
