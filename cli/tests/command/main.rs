//! The command, as a user meets it.

mod alltoall;
mod bad_input;
mod bad_peer;
mod calc_pingpong;
mod completions;
mod decode;
mod demo;
mod emulate;
mod fabric;
mod info;
mod perf;
mod pingpong;
mod selftest;
mod softroce;
mod stored;

const PROGRAM: &str = env!("CARGO_BIN_EXE_mlx5-direct");
