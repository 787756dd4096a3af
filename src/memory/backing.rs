//! Memory that is about to be registered.

use std::ptr::{self, NonNull};
use std::{fmt, io};

use crate::error::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Host memory to register: fresh pages, a `Vec<u8>`, or someone else's.
pub struct Memory {
    ptr: NonNull<u8>,
    len: usize,
    iova: Option<u64>,
    owner: Owner,
}

enum Owner {
    /// A mapping of this many bytes.
    Mapping(usize),
    /// A `Box<[u8]>`.
    Heap,
    Foreign,
}

// SAFETY: it owns its bytes, or has been promised them, like a `Box<[u8]>`.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives no access to the bytes.
unsafe impl Sync for Memory {}

impl Memory {
    /// Fresh, page-aligned zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::map(len, len.max(1), 0)
            .map_err(|error| Error::os(format_args!("allocate {len} bytes"), error))
    }

    /// Fresh zeros on 2 MiB pages, which the system must have reserved.
    pub fn huge(len: usize) -> Result<Self> {
        let mapped = Self::huge_len(len);
        Self::map(len, mapped, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB).map_err(|error| {
            Error::os(format_args!("allocate {len} bytes on huge pages"), error).note(format_args!(
                "reserve {} more with `sysctl vm.nr_hugepages`",
                mapped / HUGE_PAGE
            ))
        })
    }

    /// `len` rounded up to whole huge pages.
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

    /// Memory that someone else allocated and will free. For memory that the CPU cannot reach,
    /// see [`ProtectionDomain::register_raw`](crate::ProtectionDomain::register_raw).
    ///
    /// # Safety
    /// The range must be initialised, readable and writable. Nothing else may use it until all
    /// that was made from the result has been dropped, and for a region until
    /// [`reclaim`](crate::ProtectionDomain::reclaim) has then given 0.
    pub unsafe fn foreign(ptr: NonNull<u8>, len: usize) -> Self {
        Self { ptr, len, iova: None, owner: Owner::Foreign }
    }

    /// Makes the device and its peers know the first byte as `iova`, not by its virtual address.
    /// Both must have the same offset within a page.
    #[must_use]
    pub fn with_iova(mut self, iova: u64) -> Self {
        self.iova = Some(iova);
        self
    }

    /// The bytes, to fill before they are registered.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised and ours. Once registered, a `Memory` is out of reach.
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
        let ptr = self.ptr.as_ptr();
        match self.owner {
            // SAFETY: `map` made this mapping, and nothing refers to it now.
            Owner::Mapping(mapped) => _ = unsafe { libc::munmap(ptr.cast(), mapped) },
            Owner::Heap => {
                // SAFETY: this is the box that `from` leaked.
                drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(ptr, self.len)) })
            }
            Owner::Foreign => {}
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
