//! An MR, its access flags, and the memory behind it.

use std::io;
use std::sync::OnceLock;

use super::{Memory, ProtectionDomain};
use crate::device::Feature;
use crate::error::{Error, Result, at_most};
use crate::sys::os::page_size;
use crate::sys::verbs::*;
use crate::sys::{Mr, Verbs};
use crate::util::flags;

flags! {
    /// The access flags of a region, as `enum ibv_access_flags`. The default is no remote access.
    #[doc(alias = "ibv_access_flags")]
    Access: u32 {
        /// Peers may write the region (`IBV_ACCESS_REMOTE_WRITE`).
        #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
        REMOTE_WRITE = IBV_ACCESS_REMOTE_WRITE;
        /// Peers may read the region (`IBV_ACCESS_REMOTE_READ`).
        #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
        REMOTE_READ = IBV_ACCESS_REMOTE_READ;
        /// Peers may run atomics on the region (`IBV_ACCESS_REMOTE_ATOMIC`).
        #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
        REMOTE_ATOMIC = IBV_ACCESS_REMOTE_ATOMIC;
        /// [Memory windows](crate::Window) may be bound to the region (`IBV_ACCESS_MW_BIND`),
        /// unless it is a dma-buf.
        #[doc(alias = "IBV_ACCESS_MW_BIND")]
        WINDOWS = IBV_ACCESS_MW_BIND;
        /// The device may reorder its writes (`IBV_ACCESS_RELAXED_ORDERING`), which is faster on
        /// some hosts. No [order](crate::DataOrder) then holds: only a completion shows that data
        /// has arrived. If the device refuses this flag, it is left out.
        #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
        RELAXED_ORDERING = IBV_ACCESS_RELAXED_ORDERING;
        /// The region uses on-demand paging (`IBV_ACCESS_ON_DEMAND`): nothing is pinned or counted
        /// as locked memory, and the device takes a page fault when it first touches a page. It
        /// needs [`Feature::OnDemandPaging`], and suits RC. See also
        /// [`Region::prefetch`](crate::Region::prefetch).
        #[doc(alias = "IBV_ACCESS_ON_DEMAND")]
        ON_DEMAND = IBV_ACCESS_ON_DEMAND;
    }
}

impl Access {
    /// The flags that let nothing write a region.
    pub(super) const READS: Self =
        Self::REMOTE_READ.union(Self::RELAXED_ORDERING).union(Self::ON_DEMAND);

    /// Returns the bits, which are those of `enum ibv_access_flags`.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Returns the flags with these bits, or `None` if any bit has no name here.
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if Self::all().contains(Self(bits)) { Some(Self(bits)) } else { None }
    }

    /// Returns the flags with these bits. Bits with no name here are passed on to the device.
    pub const fn from_bits_retain(bits: u32) -> Self {
        Self(bits)
    }
}

/// A refused registration, with the memory that the call had taken.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct RegisterError {
    error: Error,
    memory: Memory,
}

impl RegisterError {
    pub(super) fn new(error: Error, memory: Memory) -> Self {
        Self { error, memory }
    }

    /// Returns why the registration was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Takes the memory back.
    pub fn into_memory(self) -> Memory {
        self.memory
    }
}

impl From<RegisterError> for Error {
    fn from(refused: RegisterError) -> Self {
        refused.error
    }
}

pub(crate) struct Registration {
    /// `None` only during the drop, and in tests.
    mr: Option<Mr>,
    /// See [`Registration::local`].
    local: Option<Box<Registration>>,
    memory: Option<Memory>,
    pub(crate) iova: u64,
    pub(crate) len: usize,
    pub(crate) lkey: u32,
    pub(super) rkey: u32,
    /// The access flags that the device granted.
    pub(super) access: Access,
    /// Whether the device may write the memory.
    pub(crate) is_writable: bool,
}

impl Registration {
    /// Registers `memory` and owns it from then on. The device may write it only if `writable`.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        mut memory: Memory,
        access: Access,
        writable: bool,
    ) -> Result<Self, RegisterError> {
        // SAFETY: the result owns the memory, and frees it only after deregistering it.
        match unsafe { Self::register(pd, &mut memory, access, writable) } {
            Ok(mut registration) => {
                registration.memory = Some(memory);
                Ok(registration)
            }
            Err(error) => Err(RegisterError { error, memory }),
        }
    }

    /// # Safety
    /// The device may use the memory until the result is dropped.
    unsafe fn register(
        pd: &ProtectionDomain,
        memory: &mut Memory,
        access: Access,
        writable: bool,
    ) -> Result<Self> {
        static PROTECTS_FROM_FORK: OnceLock<bool> = OnceLock::new();
        let verbs = Verbs::get()?;
        let ask = || verbs.may_protect_from_fork();
        // A child that lacked a page of the heap would die in the allocator.
        if memory.is_on_heap() && PROTECTS_FROM_FORK.get().copied().unwrap_or_else(ask) {
            memory.move_to_own_pages()?;
        }
        let (addr, len, iova) = (memory.ptr().as_ptr(), memory.len(), memory.iova());
        let own = addr.expose_provenance() as u64;
        // SAFETY: passed on to the caller.
        let register = |iova, access| unsafe { Self::raw(pd, addr, len, iova, access, writable) };
        // The second MR is made first, since a failure must leave none that a peer can reach.
        let needs_local = writable && iova != own && pd.device().direct().is_none();
        let kept = Access(access.0 & (IBV_ACCESS_RELAXED_ORDERING | IBV_ACCESS_ON_DEMAND));
        let local = needs_local.then(|| register(own, kept).map(Box::new)).transpose()?;
        let mut registration = register(iova, access)?;
        registration.local = local;
        PROTECTS_FROM_FORK.get_or_init(ask);
        Ok(registration)
    }

    /// # Safety
    /// The device may use the range until the result is dropped.
    pub(super) unsafe fn raw(
        pd: &ProtectionDomain,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
        writable: bool,
    ) -> Result<Self> {
        check_iova(iova, "address", addr.addr() as u64, page_size())?;
        // SAFETY: passed on to the caller.
        let register = |flags| unsafe { Mr::new(pd.raw(), addr, len, iova, flags) };
        Self::with(pd, len, iova, access, writable, register).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EFAULT) => error.note(
                    "the whole range must be mapped, and be writable if the device may write it or \
                     bind windows to it",
                ),
                _ => error,
            }
        })
    }

    pub(super) fn with(
        pd: &ProtectionDomain,
        len: usize,
        iova: u64,
        mut access: Access,
        writable: bool,
        register: impl Fn(u32) -> io::Result<Mr>,
    ) -> Result<Self> {
        let info = pd.device().info();
        if len == 0 {
            return Err(Error::invalid(
                "cannot register 0 bytes: an empty message needs no memory",
            ));
        }
        let max_len = info.max_region.min(u64::MAX - iova);
        at_most("the region's length", len as u64, max_len, &info.name)?;
        pd.reclaim_some();
        let local = if writable { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let mut mr = register(access.bits() | local);
        if mr.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM)) {
            pd.reclaim();
            mr = register(access.bits() | local);
        }
        if mr.is_err() && access.contains(Access::RELAXED_ORDERING) {
            access.set(Access::RELAXED_ORDERING, false);
            mr = register(access.bits() | local);
        }
        let mr = mr.map_err(|error| match pd.device().offers(Feature::OnDemandPaging) {
            _ if !access.contains(Access::ON_DEMAND) => {
                Error::pinning("register memory", len, error)
            }
            Ok(()) => Error::os("register memory on demand", error),
            Err(lacking) => lacking,
        })?;
        Ok(Self::wrap(mr, iova, access, writable))
    }

    pub(super) fn wrap(mr: Mr, iova: u64, access: Access, is_writable: bool) -> Self {
        let Mr { len, lkey, rkey, .. } = mr;
        Self { iova, len, lkey, rkey, access, is_writable, mr: Some(mr), local: None, memory: None }
    }

    /// The MR that SGEs name. A provider may copy a small message to the address in an SGE, so on
    /// verbs, writable memory with an iova has a second MR at its own address.
    pub(super) fn local(&self) -> &Self {
        self.local.as_deref().unwrap_or(self)
    }

    /// Has the device fault in `len` bytes from `offset`, which lie within the MR.
    pub(super) fn prefetch(&self, offset: usize, len: usize) -> io::Result<()> {
        // An SGE's length has 32 bits.
        const STEP: usize = 1 << 30;
        self.local.iter().try_for_each(|local| local.prefetch(offset, len))?;
        let Some(mr) = &self.mr else { return Ok(()) };
        (0..len).step_by(STEP).try_for_each(|done| {
            let addr = self.iova.wrapping_add((offset + done) as u64);
            mr.prefetch(addr, STEP.min(len - done) as u32, self.is_writable)
        })
    }

    /// The access flags of an adopted MR are unknown, so only the device can refuse a bind to it.
    pub(crate) fn takes_windows(&self) -> bool {
        self.access.contains(Access::WINDOWS) || self.mr.as_ref().is_some_and(Mr::is_adopted)
    }

    /// Wraps memory under a made-up lkey, for queues that no device reads.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn unregistered(memory: Memory, lkey: u32) -> Self {
        let (iova, len, access) = (memory.iova(), memory.len(), Access::empty());
        let (mr, memory) = (None, Some(memory));
        Self { mr, local: None, memory, iova, len, lkey, rkey: lkey, access, is_writable: true }
    }

    /// Returns the first byte, or null if the CPU cannot reach the memory.
    pub(crate) fn ptr(&self) -> *mut u8 {
        self.memory.as_ref().map_or(std::ptr::null_mut(), |memory| memory.ptr().as_ptr())
    }

    pub(crate) fn as_raw(&self) -> *mut ibv_mr {
        self.mr.as_ref().map_or(std::ptr::null_mut(), Mr::as_ptr)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mrs = [self.mr.take(), self.local.as_mut().and_then(|local| local.mr.take())];
        if mrs.map(|mr| mr.is_none_or(Mr::deregister)).contains(&false) {
            // The device may still reach the memory, so it must never be reused.
            std::mem::forget(self.memory.take());
        }
    }
}

/// Linux wants an iova to have the offset within a page that its first byte has.
pub(super) fn check_iova(iova: u64, what: &str, first: u64, page: usize) -> Result<()> {
    if iova.wrapping_sub(first).is_multiple_of(page as u64) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the iova {iova:#x} and the {what} {first:#x} have different offsets in their pages of \
         {page} bytes: make them equal"
    )))
}

#[cfg(test)]
mod tests {
    use super::{Access, check_iova};

    #[test]
    fn an_iova_agrees_with_its_address_at_the_size_of_a_page() {
        let check = |page| check_iova(0x1008, "address", 0x7f00_0008, page);
        assert!(check(4096).is_ok());
        assert!(check(65536).unwrap_err().to_string().contains("pages of 65536 bytes"));
    }

    #[test]
    fn flags_combine_and_print_and_keep_unknown_bits_only_when_told() {
        let both = Access::REMOTE_READ | Access::REMOTE_WRITE;
        assert_eq!(both - Access::REMOTE_WRITE, Access::REMOTE_READ);
        assert!(Access::REMOTE_READ.intersects(both) && !Access::REMOTE_READ.contains(both));
        assert_eq!((Access::from_bits(both.bits()), Access::from_bits(1)), (Some(both), None));
        let unknown = both | Access::from_bits_retain(0x80);
        assert_eq!(format!("{unknown:?}"), "{REMOTE_WRITE, REMOTE_READ, 0x80}");
    }
}
