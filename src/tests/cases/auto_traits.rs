//! Which handles may cross threads or be cloned. The compiler checks these.

use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::cq::{CompletionChannel, CompletionQueue, CqHandle};
use crate::device::Device;
use crate::memory::{Buffer, Frozen, Pool, ProtectionDomain, Refused, Region, Shared};
use crate::offload::{DcTarget, FlowRule, IndirectKey, Window, cross_channel};
use crate::qp::{
    BlueFlameRegister, Destination, QueuePair, Rc, ReceiveQueue, SharedReceiveQueue,
    SharedRegister, ThreadRegister, Ud,
};
use crate::queue::SendBuffer;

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
#[cfg(feature = "rdmacm")]
assert_impl_all!(crate::rdmacm::Connection: Send);
#[cfg(feature = "rdmacm")]
assert_impl_all!(crate::rdmacm::Connector: Send);
#[cfg(feature = "rdmacm")]
assert_impl_all!(crate::rdmacm::Incoming: Send);
#[cfg(feature = "rdmacm")]
assert_impl_all!(crate::rdmacm::Listener: Send);
assert_impl_all!(crate::offload::tag_matching::TagMatcher: Send);
