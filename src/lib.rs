//! A userspace driver for ConnectX (mlx5) RDMA cards.
//!
//! It makes queues through libibverbs, then writes WQEs straight into the send ring, rings
//! doorbells with BlueFlame and parses CQEs itself. On other InfiniBand and RoCE devices the same
//! API runs on verbs. No physical card has run it yet: it is tested on a software ConnectX and on
//! Soft-RoCE.
//!
//! ```
//! use std::time::Duration;
//! use mlx5_direct::{Access, Device, Memory};
//!
//! # mlx5_emulator::Emulator::new().timeout(Duration::from_secs(60)).enter()?;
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
//! qp.drain(&mut cq, Duration::from_secs(30), |completion| {
//!     assert_eq!((completion.id(), completion.result()), (7, Ok(5)));
//!     assert_eq!(&completion.into_buffer().unwrap()[..], b"hello");
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! At run time the crate loads libibverbs and libmlx5 (`libibverbs1` and `ibverbs-providers` on
//! Debian and Ubuntu). Building needs no header and no C compiler. Without a card, run a program
//! under `mlx5-direct emulate --` from the crate `mlx5-direct-cli`, or use `mlx5-emulator` in tests.
//!
//! # Coming from verbs
//!
//! Search these pages for a name of verbs, such as `ibv_post_send` or `max_inline_data`, to find its
//! twin. Four things differ:
//!
//! - Posting only writes the WQE. [`QueuePair::ring`] rings one doorbell for all that were posted.
//! - A [`Buffer`] moves into the queue with its request, and comes back in the [`Completion`].
//! - Each queue reserves its depth in its CQ when it is built, so a CQ cannot overrun.
//! - Handles keep their parents alive, so they fit in one struct and drop in any order.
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
//! | let completions release requests (experimental) | [`cross_channel`] |
//! | handle failure | [`Failure`], [`PostError`], [`Error`], [`Event`] |
//!
//! # Cargo features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `AsyncChannel`, to await completions |
//! | `serde` | `Serialize` and `Deserialize` for addresses and remote regions |
//! | `rdmacm` | the `rdmacm` module, to connect and listen by IP address |
//!
//! # Layers
//!
//! To read the source, start at the top of this table. A module imports only from those above it.
//!
//! | Module | Holds |
//! |---|---|
//! | `util` | helpers with no RDMA in them |
//! | `error` | errors of set-up, refused posts and failed completions |
//! | `sys` | libibverbs, libmlx5 and librdmacm, loaded at run time |
//! | `hw` | what the CPU shares with the card: rings, doorbells and barriers |
//! | `device` | devices, ports, addresses, events and capabilities |
//! | `memory` | protection domains, memory regions, buffers and pools |
//! | `queue` | the data path: writing WQEs, ringing doorbells and polling CQEs, on a card or on verbs |
//! | `cq` | completion queues and channels |
//! | `qp` | QPs and SRQs: creating, connecting, and the calls that post |
//! | `offload` | DC targets, UMR, raw Ethernet, tag matching and cross-channel |
//! | `rdmacm` | connecting by IP address |
//!
//! The layouts of WQEs and CQEs are in the crate `mlx5-hwdefs`.

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

// From the lowest layer to the highest, which `tests/layers.rs` enforces.
mod util;

mod error;

mod sys;

mod hw;

mod device;

mod memory;

mod queue;

mod cq;

mod qp;

mod offload;

#[cfg(feature = "rdmacm")]
pub mod rdmacm;

#[cfg(doctest)]
mod snippets;
#[cfg(any(test, fuzzing))]
pub mod tests;

#[cfg(feature = "tokio")]
pub use cq::AsyncChannel;
pub use cq::{CompletionChannel, CompletionQueue, CqBuilder, CqCounters, CqHandle, Wait, WakeOn};
pub use device::{
    Address, Backend, Device, DeviceInfo, DeviceOptions, Event, Feature, GidEntry, GidKind,
    LinkLayer, Mtu, Port, PortState, QueueId, Route,
};
pub use error::{Error, ErrorKind, Failure, Operation, PostError, QpState, Result, Status};
pub use memory::{
    Access, Buffer, Frozen, Memory, Opaque, Piece, Pool, PoolBuilder, PoolStats, ProtectionDomain,
    Refused, Region, RegisterError, RemoteRegion, Sge, Shared, Sink, Slice,
};
pub use offload::{
    DcTarget, DcTargetBuilder, Flow, FlowRule, IndirectKey, Layout, MemoryKey, Strided, Window,
    cross_channel, tag_matching,
};
pub use qp::{
    BlueFlameRegister, Chain, Connected, DataOrder, Dc, Destination, DoorbellKind, Ethernet,
    OwnRegister, PostRecv, PostSend, QpBuilder, QpLimits, QueuePair, Rc, ReceiveQueue, Reliable,
    Request, SharedReceiveQueue, SharedRegister, SrqBuilder, ThreadRegister, Towards, Transport,
    Uc, Ud, Word,
};
pub use queue::{Checksums, Completion, CqeTrace, QueueCounters, SendBuffer, Sender, WqeTrace};

// The transport reads its addresses with it. It is not part of the API.
#[doc(hidden)]
pub use device::encoding::parse_hex;

/// The kinds of [`Request`], which decide what data it can take.
pub mod kind {
    pub use crate::offload::{Change, Frame, Frames};
    pub use crate::qp::kind::{Atomic, Message, Nop, Payload, Plain, Read};
}

/// The C declarations and the views of device memory that the `mlx5-direct` command and the
/// preloaded library use. They are not part of the API, and may change in any release.
#[doc(hidden)]
pub mod ffi {
    pub mod hw {
        pub use crate::hw::{
            ArmRegister, CqRing, CqeRef, DoorbellRecord, Half, Register, RegisterLock, Ring,
            Segment, Threads, copy_short, from_device_barrier, to_device_barrier,
        };
    }
    pub use crate::sys::mlx5dv::*;
    pub use crate::sys::verbs::*;
    pub use crate::sys::{Mlx5, Verbs};
}
