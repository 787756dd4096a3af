//! The C interface of mlx5-direct. It is not for use from Rust.
//!
//! `make header` turns these modules into `include/mlx5direct.h`, so their comments are written for
//! a reader of C. The rules that hold for every call, which are also the safety contract of each
//! `unsafe` one, open the header and are kept in `cbindgen.toml`.
//!
//! Released numbers and layouts never change. Options, infos and counters grow at their ends, and
//! the other structs into their reserved fields.
//!
//! The modules are declared from the lowest layer to the highest, which is the header's order too.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

// What every call needs: error codes, checks of arguments, and structs that grow.
pub mod error;

mod arguments;
mod revision;

pub mod options;
pub mod verbs;

// Devices and their resources.
pub mod address;
pub mod device;
pub mod event;
pub mod memory;

// Queues.
pub mod completion;
pub mod cq;
pub mod qp;
pub mod recv;

pub mod qp_setup;

pub mod counters;

// Posting send requests.
pub mod destination;
pub mod send;

pub mod order;

mod request;

pub mod post;

use std::ffi::c_char;

use static_assertions::assert_impl_all;

// What the header promises of threads.
assert_impl_all!(device::mlx5d_device: Send, Sync);
assert_impl_all!(memory::mlx5d_pd: Send, Sync);
assert_impl_all!(memory::mlx5d_mr: Send, Sync);
assert_impl_all!(destination::mlx5d_destination: Send, Sync);
assert_impl_all!(qp_setup::mlx5d_dct: Send);
assert_impl_all!(qp::Qp: Send);
assert_impl_all!(mlx5_direct::ReceiveQueue: Send);
assert_impl_all!(recv::mlx5d_srq: Send);
assert_impl_all!(cq::mlx5d_channel: Send);

/// The revision of this interface. It rises with each addition; nothing is changed or removed.
pub const MLX5D_API_VERSION: u32 = 4;

/// The MLX5D_API_VERSION of the library that is running.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_api_version() -> u32 {
    MLX5D_API_VERSION
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
