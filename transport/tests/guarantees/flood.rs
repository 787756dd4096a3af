//! The scale benchmark's flood, with few senders and a small budget.

use mlx5_emulator::Emulator;
use mlx5_transport::links::Link;

use self::rig::Flood;

#[path = "../../benches/scale/flood.rs"]
mod rig;

/// The senders' credits together are more than the budget.
fn stays_within_the_budget(link: Link, is_tagged: bool) {
    let flood = Flood { link, is_tagged, senders: 10, messages: 80, bytes: 4072, budget: 2 << 20 };
    Emulator::new().pedantic(true).test(|nic| {
        let outcome = flood.run(nic).unwrap();
        assert!(flood.is_kept_by(&outcome) && outcome.held > flood.budget / 4, "{outcome:?}");
        assert!(outcome.after.above(outcome.before) < outcome.peak.above(outcome.before));
    });
}

#[test]
fn paused_endpoints_on_dc() {
    stays_within_the_budget(Link::Dc, false);
}

#[test]
fn paused_endpoints_on_ud() {
    stays_within_the_budget(Link::Ud, false);
}

#[test]
fn unexpected_messages_on_dc() {
    stays_within_the_budget(Link::Dc, true);
}

#[test]
fn unexpected_messages_on_ud() {
    stays_within_the_budget(Link::Ud, true);
}
