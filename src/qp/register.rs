//! Who may write a BlueFlame register.
//!
//! Two copies that interleave in one register corrupt each other, and its two halves must take
//! turns. So whoever rings needs `&mut` to the register's one [`Half`]. Where QPs share a
//! register without their owners' knowledge, a lock holds the `Half`.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, io};

use crate::device::Backend;
use crate::hw::{Half, Threads};
use crate::memory::ProtectionDomain;
use crate::sys::{ParentDomain, ThreadDomain};

/// The kind of doorbell through which a QP's requests reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DoorbellKind {
    /// A lone WQE of up to 256 bytes is copied to the device, which saves a DMA read. Larger WQEs
    /// and batches take the 8-byte doorbell.
    BlueFlame,
    /// Every request takes the 8-byte doorbell, because BlueFlame is off or the device has none.
    Plain,
    /// The QP is on the verbs back end, and ringing calls `ibv_post_send`.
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

/// Marks a QP that rings by itself: on a register of its own, or on one that it locks.
#[derive(Debug, Default)]
pub struct OwnRegister(pub(super) Half);

/// Marks a QP that rings by itself, and
/// [stays on its thread](crate::QueuePair::pin_to_thread).
#[derive(Debug)]
pub struct ThreadRegister(pub(super) Half, pub(super) PhantomData<*const ()>);

/// A QP's way to a register that needs no argument. No other crate can name this trait.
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

/// A BlueFlame register for the many QPs of one thread, as a thread domain (`struct ibv_td`) has.
/// It takes no lock, and half a UAR page.
///
/// The register is not `Clone`, and ringing any of its QPs borrows it mutably, so only one thread
/// at a time can ring them.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// let mut register = pd.blueflame_register();
/// let mut qp = pd.rc(&cq).build_sharing(&register)?;
/// qp.connect(&qp.address())?;
///
/// qp.nop().signaled(1).post()?;
/// qp.ring_on(&mut register)?;
/// while cq.poll(|completion| assert_eq!(completion.id(), 1)) == 0 {}
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "ibv_td")]
#[derive(Debug)]
pub struct BlueFlameRegister {
    pub(super) id: Arc<RegisterId>,
    pub(super) half: Half,
}

impl ProtectionDomain {
    /// Allocates a BlueFlame register for QPs to [share](crate::QpBuilder::build_sharing), as
    /// `ibv_alloc_td` does. If the device has no register left, the QPs that share the result ring
    /// as other QPs do, under a lock.
    #[doc(alias = "ibv_alloc_td")]
    pub fn blueflame_register(&self) -> BlueFlameRegister {
        let id = RegisterId { pd: self.clone(), thread_domain: self.device().own_register(true) };
        BlueFlameRegister { id: Arc::new(id), half: Half::default() }
    }

    /// Joins the PD to a register of the caller's own, or else to a shared one.
    pub(super) fn on_register(
        &self,
        own: Option<Arc<ThreadDomain>>,
    ) -> io::Result<Arc<ParentDomain>> {
        let thread_domain = own.map_or_else(|| self.device().shared_register(), Ok)?;
        ParentDomain::new(self.raw(), thread_domain).map(Arc::new)
    }
}
