//! A userspace driver for ConnectX (mlx5) RDMA cards.
//!
//! It makes queues through libibverbs, then writes WQEs straight into the send ring, rings
//! doorbells with BlueFlame and parses CQEs itself. On other InfiniBand and RoCE devices the same
//! API runs on verbs. No physical card has run it yet: it is tested on a software ConnectX and on
//! Soft-RoCE.
//!
//! ```no_run
//! use std::time::Duration;
//! use mlx5_direct::{Access, Device, Memory};
//!
//! let device = Device::open_default()?;
//! let pd = device.protection_domain()?;
//! let mut cq = device.completion_queue(256)?;
//! let mut qp = pd.rc(&cq).send_depth(128).max_inline(64).build()?;
//! let region = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
//!
//! // Peers exchange these as text or bytes. Here the QP is its own peer.
//! let (peer, remote) = (qp.address(), region.remote());
//! qp.connect(&peer)?;
//!
//! qp.write(remote.at(0)).inline(b"hello")?;
//! qp.read(remote.at(0)).signaled(7).into_buffer(pd.buffer(64)?, 5)?;
//! qp.ring(); // one doorbell for both
//!
//! qp.drain(&mut cq, Duration::from_secs(1), |completion| {
//!     assert_eq!((completion.id(), completion.result()), (7, Ok(5)));
//!     assert_eq!(&completion.into_buffer().unwrap()[..], b"hello");
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | set up | [`Device`], [`ProtectionDomain`], [`QpBuilder`], [`Route`], [`Address`] |
//! | post | [`QueuePair`], [`Request`], [`SharedReceiveQueue`], [`Destination`], [`PostSend`], [`PostRecv`] |
//! | poll or sleep | [`CompletionQueue`], [`Completion`], [`CompletionChannel`] |
//! | hold data | [`Buffer`], [`Pool`], [`SendBuffer`], [`Region`], [`RemoteRegion`] |
//! | reach many peers, or the wire itself | [`Dc`], [`DcTarget`], [`Ethernet`], [`Flow`] |
//! | remap memory | [`IndirectKey`], [`Layout`], [`Window`] |
//! | have the device match tags | [`tag_matching`] |
//! | ask what a device has | [`Feature`] |
//! | let completions release requests | [`cross_channel`] |
//! | handle failure | [`Failure`], [`PostError`], [`Error`], [`Event`] |
//!
//! Handles keep their parents alive, so they fit in one struct and drop in any order.
//!
//! # Cargo features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `AsyncChannel`, to await completions |
//! | `serde` | `Serialize` and `Deserialize` for addresses and region tokens |
//! | `rdmacm` | the `rdmacm` module, to connect and listen by IP address |

#![warn(missing_debug_implementations)]

mod address;
mod atomics;
#[cfg(feature = "tokio")]
mod awaiting;
mod backend;
mod capability;
mod completion;
mod cq;
pub mod cross_channel;
mod dc;
mod destination;
mod device;
mod dma;
mod domain;
mod error;
mod ethernet;
mod event;
mod failure;
mod flags;
mod hint;
mod masked;
mod memory;
mod mmio;
#[cfg(any(test, fuzzing))]
pub mod model;
mod port;
mod qp;
mod queue;
#[cfg(feature = "rdmacm")]
pub mod rdmacm;
mod remote;
mod route;
#[cfg(feature = "serde")]
mod serialize;
#[cfg(doctest)]
mod snippets;
mod sync;
mod sys;
pub mod tag_matching;
mod trace;
mod umr;
mod wire;

pub use address::Address;
#[cfg(feature = "tokio")]
pub use awaiting::AsyncChannel;
pub use backend::Backend;
pub use capability::Feature;
pub use completion::{Completion, Operation, Sender};
pub use cq::{CompletionChannel, CompletionQueue, CqBuilder, CqCounters, CqHandle, Wait, WakeOn};
pub use dc::{DcTarget, DcTargetBuilder, Towards};
pub use destination::Destination;
pub use device::{Device, DeviceInfo, DeviceOptions};
pub use domain::ProtectionDomain;
pub use error::{Error, ErrorKind, PostError, Refused, Result};
pub use ethernet::{Checksums, Flow, FlowRule};
pub use event::{Event, QueueId};
pub use failure::{Failure, Status};
pub use masked::Word;
pub use memory::{
    Access, Buffer, Frozen, Memory, Opaque, Pool, PoolBuilder, PoolStats, Region, RegisterError,
    SendBuffer, Sge, Shared, Sink, Slice,
};
pub use port::{GidEntry, GidKind, LinkLayer, Mtu, Port, PortState};
pub use qp::{
    BlueFlameRegister, Chain, Connected, Dc, DoorbellKind, Ethernet, OwnRegister, PostRecv,
    PostSend, QpBuilder, QpLimits, QueuePair, Rc, ReceiveQueue, Reliable, Request,
    SharedReceiveQueue, SharedRegister, SrqBuilder, ThreadRegister, Transport, Uc, Ud, kind,
};
pub use queue::{QpState, QueueCounters};
pub use remote::RemoteRegion;
pub use route::Route;
use static_assertions::{assert_impl_all, assert_not_impl_any};
pub use trace::{CqeTrace, WqeTrace};
pub use umr::{IndirectKey, Layout, MemoryKey, Piece, Strided, Window};

assert_impl_all!(Device: Send, Sync, Clone);
assert_impl_all!(ProtectionDomain: Send, Sync, Clone);
assert_impl_all!(CqHandle: Send, Sync, Clone);
assert_impl_all!(Destination: Send, Sync, Clone);
assert_impl_all!(Region<Frozen>: Send, Sync, Clone);
assert_impl_all!(Region<Shared>: Send, Sync);
assert_impl_all!(Buffer: Send, Sync);
assert_impl_all!(Refused: Send, Sync, std::error::Error);
assert_impl_all!(QueuePair<Rc>: Send);
assert_impl_all!(QueuePair<Ud, SharedRegister>: Send);
assert_impl_all!(CompletionQueue: Send);
assert_impl_all!(CompletionChannel: Send);
assert_impl_all!(SharedReceiveQueue: Send);
assert_impl_all!(ReceiveQueue: Send);
assert_impl_all!(SendBuffer: Send, Sync);
assert_impl_all!(BlueFlameRegister: Send);
assert_impl_all!(Pool: Send);
assert_impl_all!(cross_channel::Manager: Send);
assert_impl_all!(DcTarget: Send);
assert_impl_all!(FlowRule: Send, Sync);
assert_impl_all!(IndirectKey: Send, Sync);
assert_impl_all!(Window: Send, Sync);
assert_not_impl_any!(BlueFlameRegister: Clone);
assert_not_impl_any!(Buffer: Clone);
assert_not_impl_any!(QueuePair<Rc, ThreadRegister>: Send);
assert_not_impl_any!(Region<Shared>: Clone, std::ops::Deref);
