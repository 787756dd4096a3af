//! libibverbs and libmlx5, loaded at run time, and owning wrappers of their objects.
//!
//! Nothing above this module calls C, except the verbs fallback's data path.

#![allow(unsafe_code)]

#[macro_use]
mod declare;

mod context;
mod domain;
mod handle;
#[cfg(test)]
mod header_check;
mod library;
pub(crate) mod mlx5dv;
pub(crate) mod os;
mod queue;
pub(crate) mod verbs;

pub(crate) use context::{Channel, Context, DeviceList, RawEvent};
pub(crate) use domain::{Ah, Mr, Pd, ThreadDomain};
pub(crate) use library::{Mlx5, Verbs};
pub(crate) use queue::{Cq, Qp, QpSpec, Srq};
