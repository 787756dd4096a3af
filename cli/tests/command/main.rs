//! `mlx5-direct info`, `demo` and `pingpong`, as a user meets them.

mod bad_input;
mod bad_peer;
mod demo;
mod info;
mod process;
mod soft_roce;
mod stock;
