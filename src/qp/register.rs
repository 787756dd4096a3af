//! Who may write a BlueFlame register.
//!
//! Two copies that interleave in one register corrupt each other, and its two halves must take
//! turns. So whoever rings needs `&mut` to the register's one [`Half`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::device::Backend;
use crate::hw::{Half, Threads};
use crate::memory::ProtectionDomain;
use crate::sys::ThreadDomain;

/// How a QP's requests reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DoorbellKind {
    /// A lone WQE of up to 256 bytes is copied to the device, which saves it a DMA read. Larger
    /// ones and batches take the 8-byte doorbell.
    BlueFlame,
    /// Always the 8-byte doorbell: BlueFlame is off, or there is no register to own.
    Plain,
    /// `ibv_post_send`.
    Verbs,
}

impl DoorbellKind {
    pub(super) fn new(backend: Backend, has_blueflame: bool) -> Self {
        match backend {
            Backend::Direct if has_blueflame => Self::BlueFlame,
            Backend::Direct => Self::Plain,
            Backend::Verbs => Self::Verbs,
        }
    }
}

impl fmt::Display for DoorbellKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BlueFlame => "BlueFlame",
            Self::Plain => "8-byte doorbell",
            Self::Verbs => "ibv_post_send",
        })
    }
}

/// Marks a QP that rings by itself.
#[derive(Debug, Default)]
pub struct OwnRegister(pub(super) Half);

/// Marks a QP that rings by itself, and [stays on its thread](crate::QueuePair::pin_to_thread).
#[derive(Debug)]
pub struct ThreadRegister(pub(super) Half, pub(super) PhantomData<*const ()>);

/// A register that a QP has to itself. No other crate can name this.
pub trait Exclusive {
    const THREADS: Threads;

    fn half(&mut self) -> &mut Half;
}

impl Exclusive for OwnRegister {
    const THREADS: Threads = Threads::Any;

    #[inline(always)]
    fn half(&mut self) -> &mut Half {
        &mut self.0
    }
}

impl Exclusive for ThreadRegister {
    const THREADS: Threads = Threads::One;

    #[inline(always)]
    fn half(&mut self) -> &mut Half {
        &mut self.0
    }
}

/// Marks a QP that rings through a [`BlueFlameRegister`].
#[derive(Debug)]
pub struct SharedRegister(pub(super) Arc<Identity>);

pub(super) struct Identity {
    pub(super) pd: ProtectionDomain,
    pub(super) thread_domain: Option<Arc<ThreadDomain>>,
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&std::ptr::from_ref(self), f)
    }
}

/// One register for many QPs, since a context has only about a thousand.
///
/// It is not `Clone`, and ringing any of its QPs borrows it mutably, so only one thread can.
#[derive(Debug)]
pub struct BlueFlameRegister {
    pub(super) identity: Arc<Identity>,
    pub(super) half: Half,
}

impl ProtectionDomain {
    /// Takes a register to [share](crate::QpBuilder::build_sharing). If the device has none to
    /// give, its QPs use the 8-byte doorbell.
    pub fn blueflame_register(&self) -> BlueFlameRegister {
        let identity = Identity { pd: self.clone(), thread_domain: self.thread_domain() };
        BlueFlameRegister { identity: Arc::new(identity), half: Half::default() }
    }

    pub(super) fn thread_domain(&self) -> Option<Arc<ThreadDomain>> {
        is_allowed().then(|| ThreadDomain::new(self.raw().clone()).ok().map(Arc::new))?
    }
}

/// libmlx5's switch, which it does not always show in what it exports.
pub(super) fn is_allowed() -> bool {
    std::env::var_os("MLX5_SHUT_UP_BF").is_none_or(|value| value == "0")
}
