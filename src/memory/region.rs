//! Regions: registered memory that requests borrow instead of taking.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::registration::check_iova;
use super::{
    Access, BorrowId, Borrows, Deferred, DomainId, Memory, ProtectionDomain, RegisterError,
    Registration, RemoteRegion, Sge,
};
use crate::error::{Error, PostError, Result};
use crate::hw;
use crate::sys::Mr;
use crate::sys::os::page_size;

/// Marks a [`Region`] that nothing writes. Such a region derefs to `[u8]`, and can be cloned.
#[derive(Clone, Copy, Debug)]
pub enum Frozen {}

/// Marks a [`Region`] that peers or READs may write at any time, so its bytes are only copied.
#[derive(Debug)]
pub enum Shared {}

/// Marks a [`Region`] that this crate never touches: a dma-buf, a GPU's memory or an adopted MR.
#[derive(Clone, Copy, Debug)]
pub enum Opaque {}

/// A memory region (MR), as `struct ibv_mr`. Any number of requests can use its
/// [slices](Self::slice) at once.
///
/// Dropping a region deregisters the MR. That is deferred while an outstanding request names the
/// region (see [`ProtectionDomain::reclaim`]), or an indirect key or a memory window may map it.
///
/// A [`Frozen`] region is never written, and a [`Shared`] region may be written at any time:
///
/// ```
/// use mlx5_direct::{Access, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// # let timeout = std::time::Duration::from_secs(30);
/// let source = pd.frozen(b"hello, world".to_vec(), Access::empty())?;
/// let target = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_WRITE)?;
///
/// // `target.remote()` is what a peer needs: the address, the length and the rkey.
/// qp.write(target.remote().at(100)).gather(&[source.slice(7..)?])?;
/// qp.drain(&mut cq, timeout, drop)?;
///
/// let mut word = [0; 5];
/// target.read(100, &mut word)?;
/// assert_eq!(&word, b"world");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_mr", "MR"))]
#[derive(Clone)]
pub struct Region<K> {
    ptr: *mut u8,
    addr: u64,
    len: usize,
    lkey: u32,
    /// The address and the lkey for SGEs: see [`Registration::local`].
    local: (u64, u32),
    id: BorrowId,
    /// The inner `Arc` counts the mkeys that map the region.
    registration: Arc<Deferred<Arc<Registration>>>,
    kind: PhantomData<K>,
}

// SAFETY: `ptr` points into memory that `registration` owns. Rust code writes it only through
// `&mut self`; the poller's copy out of a CQE stands in for the device, and is as opaque.
unsafe impl<K> Send for Region<K> {}
// SAFETY: as above.
unsafe impl<K> Sync for Region<K> {}

impl ProtectionDomain {
    /// Registers read-only memory with `ibv_reg_mr`, so that it can be sent again and to many
    /// peers. `access` may have any flag but [`Access::REMOTE_WRITE`] and
    /// [`Access::REMOTE_ATOMIC`].
    ///
    /// # Errors
    /// As for [`shared`](Self::shared), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if
    /// `access` lets peers write.
    #[doc(alias = "ibv_reg_mr")]
    pub fn frozen(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<Region<Frozen>, RegisterError> {
        if !(Access::READS | Access::WINDOWS).contains(access) {
            let error = Error::invalid(
                "a frozen region can only be read: make a shared one for peers to write",
            );
            return Err(RegisterError::new(error, memory.into()));
        }
        Ok(Region::new(self, Registration::new(self, memory.into(), access, false)?))
    }

    /// Registers memory with `ibv_reg_mr`, for peers or for this side's READs to write.
    ///
    /// # Errors
    /// The error returns the memory. Its kind is:
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the memory is empty, or its iova has
    ///   another offset within a page.
    /// - [`Limit`](crate::ErrorKind::Limit) if the memory is larger than the device's largest MR.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the memory cannot be pinned, usually
    ///   because of `RLIMIT_MEMLOCK`.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for [`Access::ON_DEMAND`] on a device
    ///   without on-demand paging.
    #[doc(alias("register", "ibv_reg_mr"))]
    pub fn shared(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<Region<Shared>, RegisterError> {
        Ok(Region::new(self, Registration::new(self, memory.into(), access, true)?))
    }

    /// Returns whether `region` was registered in this PD.
    pub fn owns<K>(&self, region: &Region<K>) -> bool {
        region.registration.borrows.domain == self.id()
    }

    /// Registers `len` bytes of a dma-buf from `offset` at `iova`, as `ibv_reg_dmabuf_mr` does.
    /// `iova` and `offset` must have the same offset within a page.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len` is 0, the page offsets differ,
    ///   or `access` has [`Access::WINDOWS`] or [`Access::ON_DEMAND`].
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) or [`Os`](crate::ErrorKind::Os) if the
    ///   kernel, rdma-core or the device cannot import the dma-buf.
    ///
    /// # Safety
    /// While requests or peers can reach the range, no Rust reference may point into it. On verbs,
    /// the rule for sinks of [`Self::register_raw`] holds.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub unsafe fn register_dmabuf(
        &self,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Region<Opaque>> {
        check_iova(iova, "offset", offset, page_size())?;
        if access.contains(Access::WINDOWS) {
            return Err(Error::invalid(
                "Linux binds no memory windows to a dma-buf: leave out Access::WINDOWS",
            ));
        } else if access.contains(Access::ON_DEMAND) {
            return Err(Error::invalid(
                "its exporter pages a dma-buf: leave out Access::ON_DEMAND",
            ));
        }
        // SAFETY: passed on to the caller.
        let register = |flags| unsafe { Mr::dmabuf(self.raw(), dmabuf, offset, len, iova, flags) };
        let registration =
            Registration::with(self, len, iova, access, true, register).map_err(|error| {
                error.guess(
                    "a dma-buf needs Linux 5.12, rdma-core 34 and a device that imports them",
                )
            })?;
        Ok(Region::new(self, registration))
    }

    /// Registers any range, such as a GPU's, as `ibv_reg_mr_iova` does. `iova` is usually `addr`.
    ///
    /// The device may write the range if the process may. A read-only mapping takes no flag but
    /// [`Access::REMOTE_READ`] and [`Access::RELAXED_ORDERING`], and a request to fill it fails.
    ///
    /// With [`Access::ON_DEMAND`] the region follows its addresses, whatever is mapped there, and a
    /// request for an unmapped page fails. A null `addr`, a `len` of `usize::MAX` and an `iova` of 0
    /// then make an implicit region, whose offsets are the addresses of the whole process.
    ///
    /// # Errors
    /// The kinds of [`shared`](Self::shared), and [`Os`](crate::ErrorKind::Os) with `EFAULT` if the
    /// range is not mapped with the protection that `access` needs.
    ///
    /// # Safety
    /// The range must stay mapped until the result and every mkey that maps it are dropped, and
    /// [`Self::reclaim`] has returned 0. On demand it need not: what holds for the range then
    /// holds for whatever is mapped there. While requests or peers can reach a part of the range, no
    /// Rust reference may point into that part.
    ///
    /// On verbs, a provider may copy a small message to the address in its SGE, as libmlx5 does for
    /// an adopted QP. With such a provider, take a [sink](Region::sink) only if the CPU can write
    /// the range at `iova`.
    #[doc(alias = "ibv_reg_mr_iova")]
    pub unsafe fn register_raw(
        &self,
        addr: *mut c_void,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Region<Opaque>> {
        // SAFETY: passed on to the caller.
        let register =
            |writable| unsafe { Registration::raw(self, addr.cast(), len, iova, access, writable) };
        let registration = register(true).or_else(|error| match error.raw_os_error() {
            Some(libc::EFAULT) if Access::READS.contains(access) => register(false),
            _ => Err(error),
        });
        Ok(Region::new(self, registration?))
    }

    /// Adopts an application's `struct ibv_mr *`, and never deregisters it. `iova` is the address
    /// of the first byte for the device: `mr->addr`, unless the MR was registered with another.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the MR belongs to another PD.
    ///
    /// # Safety
    /// `mr` must stay registered until the result and every mkey that maps it are dropped, and
    /// [`Self::reclaim`] has returned 0. While requests can reach a part of the MR, no Rust
    /// reference may point into that part. On verbs, the rule for sinks of [`Self::register_raw`]
    /// holds.
    pub unsafe fn adopt_region(&self, mr: NonNull<c_void>, iova: u64) -> Result<Region<Opaque>> {
        // SAFETY: passed on to the caller.
        let mr = unsafe { Mr::adopt(self.raw(), mr.cast()) };
        let mr =
            mr.ok_or_else(|| Error::invalid("the MR belongs to another PD: adopt that PD first"))?;
        Ok(Region::new(self, Registration::wrap(mr, iova, Access::empty(), true)))
    }
}

impl<K> Region<K> {
    fn new(pd: &ProtectionDomain, registration: Registration) -> Self {
        let local = (registration.local().iova, registration.local().lkey);
        let key = local.1.to_be_bytes();
        let registration = Arc::new(pd.defer_drop(Arc::new(registration), key));
        Self {
            ptr: registration.ptr(),
            addr: registration.iova,
            len: registration.len,
            lkey: registration.lkey,
            local,
            id: registration.borrows.id,
            registration,
            kind: PhantomData,
        }
    }

    /// Returns the region's length in bytes, which is never 0.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the address by which the device knows the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.addr
    }

    /// Returns the MR's local key (`lkey`).
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// Returns the access flags that the device granted, or no flags for an adopted MR.
    pub fn access(&self) -> Access {
        self.registration.access
    }

    /// Returns the address, length and rkey with which a peer reaches the region.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.addr, self.len as u64, self.registration.rkey)
    }

    /// Returns the `struct ibv_mr *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.registration.as_raw().cast()
    }

    /// Has the device fault in a range of an [on-demand](Access::ON_DEMAND) region, as
    /// `ibv_advise_mr` does, and waits for that. The pages must be writable, unless the region is
    /// frozen. They are not pinned, so a request may still meet a page fault later.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is outside the region or the
    /// region is pinned, and [`Os`](crate::ErrorKind::Os) if the range is not mapped as it must be.
    #[doc(alias = "ibv_advise_mr")]
    pub fn prefetch(&self, range: impl RangeBounds<usize>) -> Result<()> {
        let (offset, len) = bounds(self.len, range)?;
        self.registration.prefetch(offset, len).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => Error::invalid(
                "the region is pinned: only one with Access::ON_DEMAND can be prefetched",
            ),
            Some(libc::EFAULT) => Error::os("prefetch memory", error).note(
                "the whole range must be mapped, and be writable unless the region is frozen",
            ),
            _ => Error::os("prefetch memory", error),
        })
    }

    /// Returns a range of the region as an SGE, for a SEND or a WRITE to
    /// [gather](crate::Request::gather) from.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the region, and
    /// [`MessageTooLong`](crate::PostError::MessageTooLong) if it has 4 GiB or more.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_>, PostError> {
        let sge = Sge::within(self.local.0, self.len, self.local.1, range)?;
        Ok(Slice { sge, id: self.id, borrows: &self.registration.borrows })
    }

    /// Returns a range of the region to map with an [indirect key](crate::IndirectKey) or a [memory
    /// window](crate::Window).
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the region, and
    /// [`MessageTooLong`](crate::PostError::MessageTooLong) if it has 4 GiB or more.
    pub fn piece(&self, range: impl RangeBounds<usize>) -> Result<Piece<'_>, PostError> {
        let sge = Sge::within(self.addr, self.len, self.lkey, range)?;
        Ok(Piece {
            sge,
            domain: self.registration.borrows.domain,
            registration: &self.registration,
        })
    }

    #[inline]
    fn writable(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>, PostError> {
        let slice = self.slice(range)?;
        let offset = slice.sge.addr.wrapping_sub(self.local.0) as usize;
        let host = if self.ptr.is_null() { 0 } else { self.ptr.expose_provenance() + offset };
        Ok(Sink { slice, host })
    }
}

/// Returns the start and length of `range`, if it lies within `total` bytes.
#[inline]
fn bounds(total: usize, range: impl RangeBounds<usize>) -> Result<(usize, usize), PostError> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => total,
    };
    if start > end || end > total {
        let room = if start > end { 0 } else { total.saturating_sub(start) };
        return Err(PostError::OutOfBounds { len: end.abs_diff(start) as u64, room: room as u64 });
    }
    Ok((start, end - start))
}

impl Deref for Region<Frozen> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the region owns these bytes, and its MR does not let the device write them.
        unsafe { std::slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl Region<Opaque> {
    /// Returns a range of the region as an SGE, for a READ or a receive to fill.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the region, and
    /// [`MessageTooLong`](crate::PostError::MessageTooLong) if it has 4 GiB or more.
    #[inline]
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>, PostError> {
        self.writable(range)
    }
}

impl Region<Shared> {
    /// Returns a range of the region as an SGE, for a READ or a receive to fill.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the region, and
    /// [`MessageTooLong`](crate::PostError::MessageTooLong) if it has 4 GiB or more.
    #[inline]
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>, PostError> {
        self.writable(range)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<*mut u8, PostError> {
        bounds(self.len, offset..offset.saturating_add(len)).map(|_| self.ptr.wrapping_add(offset))
    }

    /// Copies bytes out of the region. Bytes that a peer is writing at the time may be old or new.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the bytes would run past the region's end.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), PostError> {
        let from = self.at(offset, out.len())?;
        // SAFETY: the range is inside the region, and `&self` excludes `write`.
        unsafe { hw::copy_out(from, out) };
        Ok(())
    }

    /// Copies bytes into the region.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the bytes would run past the region's end.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), PostError> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: the range is inside the region, and this is its only handle.
        unsafe { hw::copy_in(bytes, to) };
        Ok(())
    }

    /// Loads an aligned word, for spinning on it. The CPU makes no later read before this one.
    ///
    /// The device may write the bytes of a message, and two messages, in any order. So the word
    /// shows that the bytes before it in its own message have arrived only where
    /// [`data_in_order`](crate::QueuePair::data_in_order) says so, and shows nothing of another
    /// message. A WRITE with immediate yields a completion, which shows it on every device.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the word is outside the region, and
    /// [`Misaligned`](crate::PostError::Misaligned) if its address is not a multiple of 8.
    #[inline]
    pub fn load_acquire(&self, offset: usize) -> Result<u64, PostError> {
        let word = self.at(offset, size_of::<u64>())?.cast::<u64>();
        if !word.is_aligned() {
            return Err(PostError::Misaligned);
        }
        // SAFETY: the word is aligned and inside the region, and `&self` excludes `write`.
        let value = unsafe { word.read_volatile() };
        hw::from_device_barrier();
        Ok(value)
    }
}

impl<K> fmt::Debug for Region<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region {{ iova: {:#x}, len: {}, lkey: {:#x} }}", self.addr, self.len, self.lkey)
    }
}

/// A range of a [`Region`] for the device to read: a checked `struct ibv_sge`. The borrow ends with
/// the post.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub(crate) sge: Sge,
    /// A copy of the id in `borrows`, which saves the post a load.
    pub(crate) id: BorrowId,
    pub(crate) borrows: &'a Borrows,
}

impl<'a> Slice<'a> {
    pub(crate) fn new(sge: Sge, borrows: &'a Borrows) -> Self {
        Self { sge, id: borrows.id, borrows }
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Slice").field(&self.sge).finish()
    }
}

impl Sge {
    /// Takes a range of the `total` bytes at `addr`.
    #[inline]
    pub(crate) fn within(
        addr: u64,
        total: usize,
        lkey: u32,
        range: impl RangeBounds<usize>,
    ) -> Result<Self, PostError> {
        let (start, len) = bounds(total, range)?;
        let len = u32::try_from(len)
            .map_err(|_| PostError::MessageTooLong { len: len as u64, max: i32::MAX as u32 })?;
        Ok(Self::new(addr.wrapping_add(start as u64), len, lkey))
    }
}

/// A range of a [`Region`] for the device to write: a checked `struct ibv_sge`. The borrow ends
/// with the post.
#[derive(Clone, Copy, Debug)]
pub struct Sink<'a> {
    pub(crate) slice: Slice<'a>,
    /// The virtual address of the range, or 0 if the CPU cannot reach it.
    pub(crate) host: usize,
}

impl Sink<'_> {
    /// The error of a queue with scatter-to-CQE for a sink that the CPU cannot write.
    pub(crate) const UNREACHABLE: PostError = PostError::Unsupported(
        "this queue may put data inside a CQE, from where it cannot be copied to opaque memory: \
         create it without scatter-to-CQE, and say so when adopting it; on an SRQ use receive_raw",
    );
}

/// A range of a [`Region`] for an mkey to map, from [`piece`](Region::piece).
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub(crate) sge: Sge,
    pub(crate) domain: DomainId,
    pub(crate) registration: &'a Arc<Registration>,
}

impl fmt::Debug for Piece<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Piece").field(&self.sge).finish()
    }
}
