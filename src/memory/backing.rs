//! Memory that is about to be registered.

use std::io;
use std::ptr::{self, NonNull};

use crate::error::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Host memory to register: fresh pages, a `Vec<u8>`, or memory that the caller owns.
#[derive(Debug)]
pub struct Memory {
    ptr: NonNull<u8>,
    len: usize,
    iova: Option<u64>,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    /// A mapping of this many bytes.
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
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::map(len, len.max(1), 0)
            .map_err(|error| Error::os(format_args!("allocate {len} bytes"), error))
    }

    /// Allocates zeroed memory on 2 MiB pages, which the system must have reserved.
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
    /// The range must be initialised, readable and writable. Nothing else may use the range until
    /// every buffer or region made from the result has been dropped, and for a region until
    /// [`reclaim`](crate::ProtectionDomain::reclaim) has then returned 0.
    pub unsafe fn foreign(ptr: NonNull<u8>, len: usize) -> Self {
        Self { ptr, len, iova: None, owner: Owner::Foreign }
    }

    /// Sets the address by which the device and peers know the first byte, as `ibv_reg_mr_iova`
    /// does. `iova` and the virtual address must have the same offset within a page.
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
            // SAFETY: `map` made this mapping, and nothing refers to it now.
            Owner::Mapping(mapped) => _ = unsafe { libc::munmap(bytes.cast(), mapped) },
            // SAFETY: this is the box that `from` leaked.
            Owner::Heap => drop(unsafe { Box::from_raw(bytes) }),
            Owner::Foreign => {}
        }
    }
}
