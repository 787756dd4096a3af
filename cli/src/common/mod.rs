//! What the subcommands share, from the lowest layer to the highest.

#[macro_use]
pub(crate) mod output;

pub(crate) mod application;
pub(crate) mod flags;
pub(crate) mod pattern;
pub(crate) mod peer;
pub(crate) mod wait;
