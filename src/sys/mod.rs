//! rdma-core's libraries, loaded at run time, and owning wrappers of their objects.
//!
//! Nothing above this module calls C, except the verbs fallback's data path.

#![allow(unsafe_code)]
// These are for the C declarations, which `ffi` exports.
#![allow(missing_docs, missing_debug_implementations, unreachable_pub)]

#[macro_use]
mod declare;

#[cfg(feature = "rdmacm")]
mod cm_id;
mod context;
mod cq;
mod domain;
mod flow;
mod handle;
#[cfg(test)]
mod header_check;
mod key;
mod library;
pub(crate) mod mlx5dv;
mod multicast;
pub(crate) mod os;
mod queue;
#[cfg(feature = "rdmacm")]
pub(crate) mod rdma_cma;
mod thread_domain;
pub(crate) mod verbs;

#[cfg(feature = "rdmacm")]
pub(crate) use cm_id::{CmEvent, CmId};
pub(crate) use context::{Channel, Context, DeviceList, RawEvent};
pub(crate) use cq::{Cq, CqKind, Timestamps};
pub(crate) use domain::{Ah, Mr, Pd};
pub(crate) use flow::{Flow, FlowSpecs};
pub(crate) use key::Mkey;
pub use library::{Mlx5, Verbs};
pub(crate) use multicast::Attachment;
pub(crate) use queue::{Qp, QpSpec, Srq};
pub(crate) use thread_domain::{ParentDomain, ThreadDomain};
