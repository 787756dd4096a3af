//! Memory that is about to be registered.

use std::io;
use std::ptr::{self, NonNull};

use crate::error::{Error, Result};
use crate::sys::os::page_size;

const HUGE_PAGE: usize = 2 << 20;

/// Host memory to register: fresh pages, a `Vec<u8>`, or memory that the caller owns.
///
/// While [fork protection](crate::Device::prepare_for_fork) is on, a child lacks every page that
/// holds a registered byte. So a registration then moves a `Vec` or a `Box` to pages of its own.
///
/// ```
/// use mlx5_direct::{Access, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// let mut memory = Memory::zeroed(4096)?;
/// memory.as_mut_slice()[..5].copy_from_slice(b"hello");
/// let region = pd.frozen(memory.with_iova(0x10_0000), Access::REMOTE_READ)?;
/// assert_eq!((region.remote().addr(), &region[..5]), (0x10_0000, &b"hello"[..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Memory {
    ptr: NonNull<u8>,
    len: usize,
    iova: Option<u64>,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    /// A mapping of this many bytes, which starts with the page of the first byte.
    Mapping(usize),
    /// A `Box<[u8]>`.
    Heap,
    Foreign,
}

// SAFETY: like a `Box<[u8]>`, a `Memory` has exclusive use of its bytes.
unsafe impl Send for Memory {}
// SAFETY: the bytes cannot be reached through a shared reference.
unsafe impl Sync for Memory {}

impl Memory {
    /// Allocates zeroed, page-aligned memory.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the pages cannot be mapped.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::map(len, len.max(1), 0)
            .map_err(|error| Error::os(format_args!("allocate {len} bytes"), error))
    }

    /// Allocates zeroed memory on 2 MiB pages, which the system must have reserved.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if too few huge pages are free.
    pub fn huge(len: usize) -> Result<Self> {
        let mapped = Self::huge_len(len);
        Self::map(len, mapped, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB).map_err(|error| {
            let fix = format!("reserve {} more with `sysctl vm.nr_hugepages`", mapped / HUGE_PAGE);
            Error::os(format_args!("allocate {len} bytes on huge pages"), error).note(fix)
        })
    }

    /// Rounds `len` up to whole huge pages.
    pub(super) fn huge_len(len: usize) -> usize {
        len.div_ceil(HUGE_PAGE).max(1).saturating_mul(HUGE_PAGE)
    }

    fn map(len: usize, mapped: usize, flags: i32) -> io::Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let pages = unsafe { libc::mmap(ptr::null_mut(), mapped, protection, flags, -1, 0) };
        match NonNull::new(pages.cast()) {
            Some(ptr) if pages != libc::MAP_FAILED => {
                Ok(Self { ptr, len, iova: None, owner: Owner::Mapping(mapped) })
            }
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Wraps memory that the caller allocated and will free. For memory that the CPU cannot reach,
    /// see [`ProtectionDomain::register_raw`](crate::ProtectionDomain::register_raw).
    ///
    /// # Safety
    /// The range must be initialised and readable. It must be writable too, unless the result goes
    /// straight to [`frozen`](crate::ProtectionDomain::frozen). Nothing else may use the range until
    /// every buffer or region made from the result has been dropped, and for a region until
    /// [`reclaim`](crate::ProtectionDomain::reclaim) has then returned 0. Under fork protection,
    /// the range's pages must hold nothing that a child needs.
    pub unsafe fn foreign(ptr: NonNull<u8>, len: usize) -> Self {
        Self { ptr, len, iova: None, owner: Owner::Foreign }
    }

    /// Sets the address by which the device and peers know the first byte, as `ibv_reg_mr_iova`
    /// does. `iova` and the virtual address must have the same offset within a page, which has
    /// 64 KiB on some systems.
    ///
    /// On verbs, writable memory is then registered twice, and counts twice as locked memory.
    #[doc(alias = "ibv_reg_mr_iova")]
    #[must_use]
    pub fn with_iova(mut self, iova: u64) -> Self {
        self.iova = Some(iova);
        self
    }

    /// Returns the bytes, so that they can be filled before registration.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised and ours. Registration consumes the `Memory`.
        unsafe { std::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }

    pub(super) fn is_on_heap(&self) -> bool {
        matches!(self.owner, Owner::Heap)
    }

    /// Moves the bytes to pages that hold nothing else. They keep their offset within a page, which
    /// an iova depends on.
    pub(super) fn move_to_own_pages(&mut self) -> Result<()> {
        let offset = self.ptr.addr().get() % page_size();
        let mut pages = Self::zeroed(offset + self.len.max(1))?;
        let moved = &mut pages.as_mut_slice()[offset..][..self.len];
        moved.copy_from_slice(self.as_mut_slice());
        (pages.ptr, pages.len, pages.iova) = (NonNull::from(moved).cast(), self.len, self.iova);
        *self = pages;
        Ok(())
    }

    pub(crate) fn ptr(&self) -> NonNull<u8> {
        self.ptr
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn iova(&self) -> u64 {
        self.iova.unwrap_or(self.ptr.as_ptr().expose_provenance() as u64)
    }
}

impl From<Box<[u8]>> for Memory {
    fn from(bytes: Box<[u8]>) -> Self {
        let len = bytes.len();
        Self { ptr: NonNull::from(Box::leak(bytes)).cast(), len, iova: None, owner: Owner::Heap }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(bytes: Vec<u8>) -> Self {
        bytes.into_boxed_slice().into()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let bytes = ptr::slice_from_raw_parts_mut(self.ptr.as_ptr(), self.len);
        match self.owner {
            Owner::Mapping(mapped) => {
                let start = bytes.map_addr(|addr| addr & !(page_size() - 1));
                // SAFETY: `map` made this mapping, and nothing refers to it now.
                unsafe { libc::munmap(start.cast(), mapped) };
            }
            // SAFETY: this is the box that `from` leaked.
            Owner::Heap => drop(unsafe { Box::from_raw(bytes) }),
            Owner::Foreign => {}
        }
    }
}
