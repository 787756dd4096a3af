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
    /// A lone WQE of up to 256 bytes is copied to the device, which saves a DMA read. Larger WQEs
    /// and batches take the 8-byte doorbell.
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

/// Marks a QP that has a register of its own.
#[derive(Debug, Default)]
pub struct OwnRegister(pub(super) Half);

/// Marks a QP that has a register of its own, and
/// [stays on its thread](crate::QueuePair::pin_to_thread).
#[derive(Debug)]
pub struct ThreadRegister(pub(super) Half, pub(super) PhantomData<*const ()>);

/// A register that a QP has to itself. No other crate can name this trait.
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
pub struct SharedRegister(pub(super) Arc<RegisterId>);

pub(super) struct RegisterId {
    pub(super) pd: ProtectionDomain,
    pub(super) thread_domain: Option<Arc<ThreadDomain>>,
}

impl fmt::Debug for RegisterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&std::ptr::from_ref(self), f)
    }
}

/// One register for many QPs, since a context has only about a thousand.
///
/// The register is not `Clone`, and ringing any of its QPs borrows it mutably, so only one thread
/// at a time can ring them.
#[derive(Debug)]
pub struct BlueFlameRegister {
    pub(super) id: Arc<RegisterId>,
    pub(super) half: Half,
}

impl ProtectionDomain {
    /// Takes a register to [share](crate::QpBuilder::build_sharing). If the device has no register
    /// left, the QPs that share the result use the 8-byte doorbell.
    pub fn blueflame_register(&self) -> BlueFlameRegister {
        let id = RegisterId { pd: self.clone(), thread_domain: self.thread_domain() };
        BlueFlameRegister { id: Arc::new(id), half: Half::default() }
    }

    pub(super) fn thread_domain(&self) -> Option<Arc<ThreadDomain>> {
        is_allowed().then(|| ThreadDomain::new(self.raw().clone()).ok().map(Arc::new))?
    }
}

/// Whether `MLX5_SHUT_UP_BF` allows BlueFlame. libmlx5 does not always show that switch in what it
/// exports.
pub(super) fn is_allowed() -> bool {
    std::env::var_os("MLX5_SHUT_UP_BF").is_none_or(|value| value == "0")
}
