//! Buffers: registered memory with one owner, which moves into a queue and back.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io, iter, mem, slice};

use mlx5_hwdefs::DataSeg;

use super::{Access, DomainId, Memory, ProtectionDomain, RegisterError, Registration, Sge};
use crate::error::{Error, PostError, Result, at_most};
use crate::hw;
use crate::util::lock;

/// The longest length that a data segment can state.
pub(super) const MAX_CAPACITY: usize = i32::MAX as usize;

/// A piece of a memory region (MR) that has one owner, in place of an `ibv_sge` and the memory
/// behind it.
///
/// Posting moves a buffer into the queue, and the request's completion moves it back, so nothing
/// can touch the buffer while the device does. A buffer derefs to its *contents*: the bytes to
/// send, or the bytes that a receive or READ delivered. A new buffer is empty.
///
/// ```text
/// |<- headroom ->|<------------ capacity ------------>|
///                |<-- contents -->|
/// ```
///
/// Buffers can be [linked](Self::link) into a gather or scatter list, which is posted as one.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// let mut message = pd.buffer(64)?;
/// message.extend_from_slice(b"hello")?;
/// qp.receive(1, pd.buffer(64)?)?;
/// qp.send().signaled(2).buffer(message)?; // `message` has moved into the queue
/// qp.ring();
///
/// let mut buffers = Vec::new();
/// while buffers.len() < 2 {
///     cq.poll(|completion| buffers.extend(completion.into_buffer()));
/// }
/// assert!(buffers.iter().all(|buffer| &buffer[..] == b"hello"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Buffer(ManuallyDrop<Box<Descriptor>>);

#[repr(C)]
struct Descriptor {
    /// The first byte after the headroom.
    ptr: *mut u8,
    /// The address for `ptr` in the MR that requests name: see [`Registration::local`].
    iova: u64,
    /// The contents, counted from `ptr`: `-headroom <= start` and `start + len <= capacity`.
    start: i32,
    len: u32,
    capacity: u32,
    lkey: u32,
    /// The whole capacity as a data segment, ready to store in a receive WQE.
    room: DataSeg,
    domain: DomainId,
    /// The address of the chunk's `pool`, which no other pool can have while the chunk lives, or
    /// [`LINKED`] if there is a `next`.
    pool: usize,
    next: Option<Buffer>,
    headroom: u32,
    /// As `iova` and `lkey`, in the MR that the caller asked for.
    public_iova: u64,
    public_lkey: u32,
    chunk: Arc<Chunk>,
}

/// No pool has this address, so one comparison shows that a buffer is both unlinked and a pool's.
const LINKED: usize = 0;
/// Nor has any pool this address. It marks a buffer that its pool has given up.
const DISCARDED: usize = 1;

// SAFETY: a buffer alone owns its headroom and its capacity, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

/// The buffers of a pool that were dropped instead of put back.
pub(super) type DroppedBuffers = Mutex<Vec<Buffer>>;

/// One MR that is split into buffers.
struct Chunk {
    registration: Registration,
    pool: Weak<DroppedBuffers>,
}

/// How a chunk is split into buffers.
#[derive(Clone, Copy)]
pub(crate) struct BufferLayout {
    /// Where the first buffer's headroom starts.
    pub(crate) offset: usize,
    pub(crate) stride: usize,
    pub(crate) headroom: usize,
    pub(crate) capacity: usize,
}

impl BufferLayout {
    pub(crate) fn plain(capacity: usize, stride: usize) -> Self {
        Self { offset: 0, stride, headroom: 0, capacity }
    }

    /// Splits `registration` into as many buffers as fit.
    pub(crate) fn split(
        self,
        registration: Registration,
        domain: DomainId,
        pool: Weak<DroppedBuffers>,
    ) -> Vec<Buffer> {
        let size = self.headroom + self.capacity;
        let (base, &Registration { iova, lkey, len, .. }) =
            (registration.ptr(), registration.local());
        let (public_iova, public_lkey) = (registration.iova, registration.lkey);
        assert!(
            !base.is_null() && size <= self.stride.min(MAX_CAPACITY),
            "buffers must not overlap"
        );
        let pool_id = pool.as_ptr().addr();
        let chunk = Arc::new(Chunk { registration, pool });
        let (capacity, headroom) = (self.capacity as u32, self.headroom as u32);
        let buffer = |offset: usize| {
            let offset = offset + self.headroom;
            let (ptr, iova, chunk) =
                (base.wrapping_add(offset), iova + offset as u64, chunk.clone());
            Buffer::new(Descriptor {
                ptr,
                iova,
                start: 0,
                len: 0,
                capacity,
                lkey,
                room: DataSeg::new(iova, capacity, lkey),
                headroom,
                public_iova: public_iova + offset as u64,
                public_lkey,
                domain,
                pool: pool_id,
                next: None,
                chunk,
            })
        };
        (self.offset..len)
            .step_by(self.stride)
            .take_while(|offset| len - offset >= size)
            .map(buffer)
            .collect()
    }
}

pub(super) fn check_capacity(capacity: usize, headroom: usize) -> Result<()> {
    if capacity == 0 {
        return Err(Error::invalid(
            "a buffer cannot have a capacity of 0: an empty message needs none",
        ));
    }
    at_most("a buffer's size", capacity.saturating_add(headroom), MAX_CAPACITY, "a data segment")
        .map(drop)
}

impl ProtectionDomain {
    /// Allocates one buffer and registers it with `ibv_reg_mr`. For many, use [`Self::buffers`].
    ///
    /// # Errors
    /// As for [`buffers`](Self::buffers).
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.buffers(1, capacity)?.remove(0))
    }

    /// Allocates `count` buffers and registers them with one `ibv_reg_mr`, each on its own cache
    /// lines. Registering is slow.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `capacity` is 0.
    /// - [`Limit`](crate::ErrorKind::Limit) if `capacity` is 2 GiB or more, or the MR would be too
    ///   large for the device.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the memory cannot be allocated or
    ///   pinned.
    pub fn buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        check_capacity(capacity, 0)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let stride = capacity.next_multiple_of(64);
        let memory = Memory::zeroed(stride.saturating_mul(count))?;
        let registration = Registration::new(self, memory, Access::empty(), true)?;
        Ok(BufferLayout::plain(capacity, stride).split(registration, self.id(), Weak::new()))
    }

    /// Registers `memory` and splits it into as many buffers as fit, end to end. The buffers start
    /// empty, and [`Buffer::set_len`] uncovers what the memory held.
    ///
    /// # Errors
    /// As for [`buffers`](Self::buffers), and [`Limit`](crate::ErrorKind::Limit) if `memory` is
    /// shorter than `capacity`. The error returns the memory.
    pub fn buffers_in(
        &self,
        memory: impl Into<Memory>,
        capacity: usize,
    ) -> Result<Vec<Buffer>, RegisterError> {
        let memory = memory.into();
        let fits = at_most("a buffer's size", capacity, memory.len(), "the memory's length");
        if let Err(error) = check_capacity(capacity, 0).and(fits) {
            return Err(RegisterError::new(error, memory));
        }
        let registration = Registration::new(self, memory, Access::empty(), true)?;
        Ok(BufferLayout::plain(capacity, capacity).split(registration, self.id(), Weak::new()))
    }
}

impl Buffer {
    fn new(descriptor: Descriptor) -> Self {
        Self(ManuallyDrop::new(Box::new(descriptor)))
    }

    /// Returns the most bytes that a receive or READ can put in the buffer.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Returns the number of bytes from the start of the contents to the end of the capacity.
    #[inline(always)]
    fn span(&self) -> u32 {
        self.0.capacity.wrapping_sub(self.0.start.cast_unsigned())
    }

    /// Returns the number of bytes before the contents.
    #[inline(always)]
    fn before(&self) -> u32 {
        self.0.headroom.wrapping_add_signed(self.0.start)
    }

    #[inline(always)]
    fn first(&self) -> *mut u8 {
        self.0.ptr.wrapping_offset(self.0.start as isize)
    }

    /// Empties the buffer, and moves the start of the contents back to the end of the headroom.
    #[inline]
    pub fn clear(&mut self) {
        (self.0.start, self.0.len) = (0, 0);
    }

    /// Sets the length of the contents. Uncovered bytes keep their previous values.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the contents would end beyond the
    /// capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), PostError> {
        self.0.len = fit(len, self.span())?;
        Ok(())
    }

    /// Appends `bytes` to the buffer's contents.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the bytes do not fit. Nothing is appended
    /// then.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), PostError> {
        let end = self.0.len;
        self.0.len += fit(bytes.len(), self.span() - end)?;
        // SAFETY: the bytes fit after the old contents, in memory that `bytes` cannot overlap.
        unsafe {
            self.first().add(end as usize).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// Puts a header before the contents, in the headroom.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the header is longer than the
    /// [headroom](Self::headroom).
    #[inline]
    pub fn prepend(&mut self, header: &[u8]) -> Result<(), PostError> {
        let len = fit(header.len(), self.before())?;
        (self.0.start, self.0.len) = (self.0.start - len.cast_signed(), self.0.len + len);
        self[..header.len()].copy_from_slice(header);
        Ok(())
    }

    /// Drops the first `len` bytes from the contents, or all if there are fewer.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        let len = len.min(self.len()) as u32;
        (self.0.start, self.0.len) = (self.0.start + len.cast_signed(), self.0.len - len);
    }

    /// Returns the bytes before the contents: the headroom, and after a UD receive the 40-byte GRH.
    #[inline]
    pub fn headroom(&self) -> &[u8] {
        // SAFETY: the buffer owns these initialised bytes.
        unsafe {
            slice::from_raw_parts(self.0.ptr.sub(self.0.headroom as usize), self.before() as usize)
        }
    }

    /// Returns the address, length and lkey of the contents, as a `struct ibv_sge`.
    #[inline]
    pub fn sge(&self) -> Sge {
        let Descriptor { public_iova, public_lkey, start, len, .. } = **self.0;
        Sge::new(public_iova.wrapping_add_signed(start.into()), len, public_lkey)
    }

    /// Returns the contents as the SGE that a request names.
    #[inline(always)]
    pub(crate) fn local_sge(&self) -> Sge {
        Sge::new(self.0.iova.wrapping_add_signed(self.0.start.into()), self.0.len, self.0.lkey)
    }

    /// Appends `next`, and the buffers that are linked to it, to this buffer's list.
    #[inline]
    pub fn link(&mut self, next: Buffer) {
        let mut last = &mut **self.0;
        while let Some(ref mut buffer) = last.next {
            last = &mut buffer.0;
        }
        (last.next, last.pool) = (Some(next), LINKED);
    }

    /// Detaches and returns the rest of the list.
    #[inline]
    pub fn unlink(&mut self) -> Option<Buffer> {
        let rest = self.0.next.take()?;
        self.0.pool = self.0.chunk.pool.as_ptr().addr();
        Some(rest)
    }

    /// Iterates over this buffer and the buffers that are linked to it.
    #[inline]
    pub fn list(&self) -> impl Iterator<Item = &Buffer> + Clone {
        let mut next = Some(self);
        iter::from_fn(move || next.inspect(|buffer| next = buffer.0.next.as_ref()))
    }

    /// Splits the list into single buffers.
    #[inline]
    pub fn into_list(self) -> impl Iterator<Item = Buffer> {
        let mut next = Some(self);
        iter::from_fn(move || {
            let mut buffer = next.take()?;
            next = buffer.unlink();
            Some(buffer)
        })
    }

    /// Links lists end to end, in linear time.
    pub(crate) fn join_all(mut lists: impl Iterator<Item = Self>) -> Option<Self> {
        let mut first = lists.next()?;
        let mut last = &mut first;
        for list in lists {
            last.link(list);
            while last.is_linked() {
                last = last.0.next.as_mut().expect("it is linked");
            }
        }
        Some(first)
    }

    pub(crate) fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        match (first, second) {
            (Some(mut first), Some(second)) => {
                first.link(second);
                Some(first)
            }
            (first, second) => first.or(second),
        }
    }

    #[inline(always)]
    pub(crate) fn domain(&self) -> DomainId {
        self.0.domain
    }

    #[inline(always)]
    pub(crate) fn is_linked(&self) -> bool {
        self.0.pool == LINKED
    }

    /// Returns [`Buffer::scatter_sge`] as a data segment, whose length is never 0.
    #[inline(always)]
    pub(crate) fn scatter_segment(&self) -> DataSeg {
        self.0.room
    }

    /// Returns the whole capacity as an SGE, for the device to fill.
    #[inline(always)]
    pub(crate) fn scatter_sge(&self) -> Sge {
        Sge::new(self.0.iova, self.0.capacity, self.0.lkey)
    }

    #[inline(always)]
    fn for_each(&mut self, mut visit: impl FnMut(&mut Self)) {
        let mut next = Some(self);
        while let Some(buffer) = next {
            visit(buffer);
            next = buffer.0.next.as_mut();
        }
    }

    /// Sets the contents to `len` bytes, from `start` bytes after the headroom.
    ///
    /// # Safety
    /// The contents must end inside the capacity.
    #[inline(always)]
    pub(crate) unsafe fn set_contents(&mut self, start: u32, len: u32) {
        (self.0.start, self.0.len) = (start.cast_signed(), len);
    }

    /// Sets the list's contents to the first `len` bytes of its capacity, without the first `skip`.
    /// Returns whether the list has room for `len` bytes.
    #[inline(always)]
    pub(crate) fn set_filled(&mut self, mut len: u32, mut skip: u32) -> bool {
        self.for_each(|buffer| {
            let filled = len.min(buffer.0.capacity);
            let skipped = skip.min(filled);
            // SAFETY: `filled` is inside the capacity.
            unsafe { buffer.set_contents(skipped, filled - skipped) };
            (len, skip) = (len - filled, skip - skipped);
        });
        len == 0
    }

    /// Scatters `bytes` over the list, as the device would have. Returns whether they all fit.
    #[inline]
    pub(crate) fn scatter(&mut self, mut bytes: &[u8]) -> bool {
        self.for_each(|buffer| {
            let (part, rest) = bytes.split_at(bytes.len().min(buffer.capacity()));
            // SAFETY: the part fits in the capacity, which the buffer alone owns.
            unsafe {
                buffer.set_contents(0, part.len() as u32);
                hw::copy_short(part, buffer.0.ptr);
            }
            bytes = rest;
        });
        bytes.is_empty()
    }

    /// Returns whether the buffer is unlinked and belongs to the pool whose ID is `pool`.
    #[inline(always)]
    pub(super) fn is_lone_from(&self, pool: usize) -> bool {
        self.0.pool == pool
    }

    /// Identifies the buffer's chunk.
    pub(super) fn chunk_id(&self) -> usize {
        Arc::as_ptr(&self.0.chunk).addr()
    }

    /// Returns the buffers and the bytes in the buffer's chunk.
    pub(super) fn chunk_size(&self) -> (usize, usize) {
        (Arc::strong_count(&self.0.chunk), self.0.chunk.registration.len)
    }

    /// Drops the buffer without returning it to its pool.
    pub(super) fn discard(mut self) {
        self.0.pool = DISCARDED;
    }

    /// Returns the headroom and the capacity together.
    pub(super) fn whole(&mut self) -> &mut [u8] {
        let Descriptor { ptr, headroom, capacity, .. } = **self.0;
        // SAFETY: the buffer alone owns these initialised bytes.
        unsafe {
            slice::from_raw_parts_mut(ptr.sub(headroom as usize), (headroom + capacity) as usize)
        }
    }
}

#[inline]
fn fit(len: usize, room: u32) -> Result<u32, PostError> {
    let fitted = u32::try_from(len).ok().filter(|&len| len <= room);
    fitted.ok_or(PostError::OutOfBounds { len: len as u64, room: room.into() })
}

impl Drop for Buffer {
    /// The body is one call, so a completion's drop inlines, and vanishes where there is no buffer.
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        #[allow(clippy::boxed_local)]
        fn free(_: Box<Descriptor>) {}
        // SAFETY: this is the last use.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // The list is dropped in a loop, because recursion would overflow the stack on a long list.
        self.next.take().into_iter().flat_map(Buffer::into_list).for_each(mem::drop);
        if let Some(dropped) = self.chunk.pool.upgrade().filter(|_| self.pool != DISCARDED) {
            let recycled = Descriptor {
                pool: Arc::as_ptr(&dropped).addr(),
                next: None,
                chunk: self.chunk.clone(),
                ..*self
            };
            lock(&dropped).push(Buffer::new(recycled));
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the contents are initialised bytes that the buffer owns, and the device only reads.
        unsafe { slice::from_raw_parts(self.first(), self.0.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and no other buffer overlaps this one.
        unsafe { slice::from_raw_parts_mut(self.first(), self.0.len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl io::Write for Buffer {
    /// Appends as much as fits.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min((self.span() - self.0.len) as usize);
        self.extend_from_slice(&bytes[..len]).map(|()| len).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, capacity, linked) = (self.len(), self.capacity(), self.list().count() - 1);
        f.debug_struct("Buffer")
            .field("len", &len)
            .field("capacity", &capacity)
            .field("linked", &linked)
            .finish()
    }
}
