//! Tagged messages, through the public API alone.
//!
//! A case is a function of a [`support::Rig`], and becomes one test on the emulator for each link
//! and back end. `ud_lossy` loses, repeats and reorders datagrams.

#[macro_use]
mod support;

mod delivery;
mod failures;
mod matching;
mod pressure;
mod requests;
mod transfers;

#[global_allocator]
static ALLOCATOR: mlx5_testkit::heap::Counting = mlx5_testkit::heap::Counting;
