//! What the cases share.

mod node;
pub(crate) mod raw_peer;
mod rig;
mod star;

pub(crate) use mlx5_testkit::{MOMENT, PATIENCE, pattern};

pub(crate) use node::{Node, elapsed, run, run_all};
pub(crate) use rig::{Pair, Rig};
pub(crate) use star::{Spoke, Star};

/// As [`mlx5_testkit::cases!`], with names for the usual sets of variants.
macro_rules! cases {
    (every_link: $($cases:tt)+) => { cases!([loopback, rc, dc, ud, rc_verbs, ud_verbs]: $($cases)+); };
    (everywhere: $($cases:tt)+) => {
        cases!([loopback, rc, dc, ud, rc_verbs, ud_verbs, rc_softroce, ud_softroce]: $($cases)+);
    };
    (remote: $($cases:tt)+) => { cases!([rc, dc, ud, rc_verbs, ud_verbs]: $($cases)+); };
    ($($all:tt)+) => { mlx5_testkit::cases!($($all)+); };
}
