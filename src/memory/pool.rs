//! A pool of equal buffers that grows on demand.

#![deny(unsafe_code)]

use std::sync::Arc;
use std::{fmt, iter};

use super::buffer::{BufferLayout, DroppedBuffers, check_capacity};
use super::{Access, Buffer, DomainId, Memory, ProtectionDomain, Registration};
use crate::error::{Error, ErrorKind, Result};
use crate::util::lock;

const MAX_ALIGN: usize = 4096;

type Initializer = Box<dyn FnMut(&mut [u8]) + Send>;

/// Settings for a [`Pool`].
#[must_use]
pub struct PoolBuilder {
    pd: ProtectionDomain,
    capacity: usize,
    headroom: usize,
    align: usize,
    align_offset: usize,
    chunk: usize,
    quota: usize,
    huge_pages: bool,
    access: Access,
    initializer: Option<Initializer>,
}

impl ProtectionDomain {
    /// Starts building a [`Pool`] of buffers that each hold `capacity` bytes.
    pub fn pool(&self, capacity: usize) -> PoolBuilder {
        PoolBuilder {
            pd: self.clone(),
            capacity,
            headroom: 0,
            align: 64,
            align_offset: 0,
            chunk: ((1 << 20) / capacity.max(1)).clamp(1, 256),
            quota: usize::MAX,
            huge_pages: false,
            access: Access::empty(),
            initializer: None,
        }
    }
}

impl PoolBuilder {
    /// Sets the room before each buffer's contents, for [`Buffer::prepend`]. Default 0.
    pub fn headroom(self, headroom: usize) -> Self {
        Self { headroom, ..self }
    }

    /// Puts the byte at `offset` in each buffer's contents on a multiple of `align`, a power of
    /// two up to 4096. With an offset of 40, a datagram's payload is aligned. Default 64 and 0.
    pub fn align(self, align: usize, offset: usize) -> Self {
        Self { align, align_offset: offset, ..self }
    }

    /// Sets the number of buffers that each growth adds. Default 256, or as many as fit in 1 MiB.
    pub fn chunk(self, buffers: usize) -> Self {
        Self { chunk: buffers, ..self }
    }

    /// Sets the most buffers that the pool may ever have. By default there is no limit.
    pub fn quota(self, buffers: usize) -> Self {
        Self { quota: buffers, ..self }
    }

    /// Allocates each chunk on [huge pages](Memory::huge), and fills those pages with buffers.
    pub fn huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// Registers each chunk with [`Access::RELAXED_ORDERING`].
    pub fn relaxed_ordering(self) -> Self {
        Self { access: Access::RELAXED_ORDERING, ..self }
    }

    /// Runs `initializer` once on each new buffer's headroom and capacity, to write constant bytes.
    pub fn initializer(self, initializer: impl FnMut(&mut [u8]) + Send + 'static) -> Self {
        Self { initializer: Some(Box::new(initializer)), ..self }
    }

    /// Creates the pool, and registers its first chunk.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the capacity, chunk or quota is 0, or
    ///   the alignment is invalid.
    /// - [`Limit`](crate::ErrorKind::Limit) if a buffer would have 2 GiB or more.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the first chunk cannot be allocated or
    ///   pinned.
    pub fn build(self) -> Result<Pool> {
        check_capacity(self.capacity, self.headroom)?;
        if !self.align.is_power_of_two() || self.align > MAX_ALIGN {
            let message =
                format!("the alignment is {}: use a power of two up to {MAX_ALIGN}", self.align);
            return Err(Error::invalid(message));
        }
        if self.chunk == 0 || self.quota == 0 {
            return Err(Error::invalid(
                "a pool's chunk and quota must each be at least one buffer",
            ));
        }
        let dropped = Arc::<DroppedBuffers>::default();
        let mut pool = Pool {
            id: Arc::as_ptr(&dropped).addr(),
            domain: self.pd.id(),
            free: Vec::new(),
            dropped,
            stats: PoolStats::default(),
            settings: self,
        };
        pool.grow()?;
        Ok(pool)
    }

    fn layout(&self) -> BufferLayout {
        let Self { headroom, capacity, align, .. } = *self;
        let offset = headroom.wrapping_add(self.align_offset).wrapping_neg() % align;
        BufferLayout {
            offset,
            stride: (headroom + capacity).next_multiple_of(align),
            headroom,
            capacity,
        }
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

/// The counters of a [`Pool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The number of buffers that the pool has, in use or free.
    pub buffers: usize,
    /// The number of buffers that are in the pool now.
    pub free: usize,
    /// The number of chunks that the pool has registered.
    pub chunks: usize,
    /// The number of bytes that the pool has registered.
    pub bytes: usize,
    /// The number of calls to [`Pool::get`] that failed.
    pub refusals: u64,
}

/// A pool of registered [`Buffer`]s of one size, for one thread. It grows by chunks, each of which
/// is one memory region (MR).
///
/// [`get`](Self::get) and [`put`](Self::put) take constant time and no lock. A buffer that is
/// dropped instead, on any thread, returns to the pool under a lock. Buffers may outlive the pool.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// let mut pool = pd.pool(2048).headroom(16).quota(256).build()?;
/// assert_eq!(qp.refill_from(&mut pool, 32)?, 32); // posts 32 receives
///
/// let mut message = pool.get()?;
/// message.extend_from_slice(b"payload")?;
/// message.prepend(b"header ")?;
/// qp.send().signaled(0).buffer(message)?;
/// qp.ring();
///
/// let mut polled = 0;
/// while polled < 2 {
///     polled += cq.poll(|completion| pool.put(completion.into_buffer().unwrap()));
/// }
/// assert_eq!(pool.stats().free, 256 - 31);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Pool {
    // This field is dropped first, so that the free buffers are not recycled into it.
    dropped: Arc<DroppedBuffers>,
    /// The address of `dropped`, which identifies the pool to its buffers.
    id: usize,
    domain: DomainId,
    /// The free buffers, which are cleared only when they are taken.
    free: Vec<Buffer>,
    stats: PoolStats,
    settings: PoolBuilder,
}

impl Pool {
    /// Takes an empty buffer. If there is none, the pool registers another chunk, which is slow.
    ///
    /// # Errors
    /// [`Limit`](crate::ErrorKind::Limit) if every buffer of the [quota](PoolBuilder::quota) is in
    /// use, and [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if another chunk cannot be allocated
    /// or pinned.
    #[inline(always)]
    pub fn get(&mut self) -> Result<Buffer> {
        let buffer = match self.free.pop() {
            Some(buffer) => buffer,
            None => self.replenish()?,
        };
        Ok(cleared(buffer))
    }

    /// Takes an empty buffer if one is free. This call never grows the pool.
    #[inline]
    pub fn try_get(&mut self) -> Option<Buffer> {
        self.take(1).next().map(cleared)
    }

    /// Puts back a buffer and the buffers linked to it. A buffer from elsewhere is dropped.
    #[inline(always)]
    pub fn put(&mut self, buffer: Buffer) {
        if buffer.is_lone_from(self.id) && self.free.len() < self.free.capacity() {
            self.free.push(buffer);
        } else {
            self.put_list(buffer);
        }
    }

    #[cold]
    #[inline(never)]
    fn put_list(&mut self, list: Buffer) {
        self.free.extend(list.into_list().filter(|buffer| buffer.is_lone_from(self.id)));
    }

    #[inline(always)]
    pub(crate) fn domain(&self) -> DomainId {
        self.domain
    }

    /// Takes up to `count` free buffers, one by one. The buffers are unlinked, and are not cleared.
    #[inline(always)]
    pub(crate) fn take(&mut self, count: usize) -> impl Iterator<Item = Buffer> {
        if self.free.len() < count {
            self.collect_dropped();
        }
        let kept = self.free.len().saturating_sub(count);
        iter::from_fn(move || if self.free.len() > kept { self.free.pop() } else { None })
    }

    /// Returns the pool's counters.
    pub fn stats(&self) -> PoolStats {
        PoolStats { free: self.free.len() + lock(&self.dropped).len(), ..self.stats }
    }

    /// Deregisters and frees chunks whose buffers are all in the pool, as long as `keep` free
    /// buffers remain.
    pub fn shrink(&mut self, keep: usize) {
        self.collect_dropped();
        if self.free.len().saturating_sub(keep) < self.settings.chunk {
            return;
        }
        self.free.sort_unstable_by_key(Buffer::chunk_id);
        let (mut surplus, mut unused) = (self.free.len().saturating_sub(keep), Vec::new());
        for free in self.free.chunk_by(|a, b| a.chunk_id() == b.chunk_id()) {
            let (buffers, bytes) = free[0].chunk_size();
            if free.len() == buffers && buffers <= surplus {
                unused.push(free[0].chunk_id());
                surplus -= buffers;
                self.stats.buffers -= buffers;
                self.stats.chunks -= 1;
                self.stats.bytes -= bytes;
            }
        }
        let is_unused = |buffer: &mut Buffer| unused.binary_search(&buffer.chunk_id()).is_ok();
        self.free.extract_if(.., is_unused).for_each(Buffer::discard);
        self.free.shrink_to(self.stats.buffers);
    }

    #[cold]
    fn collect_dropped(&mut self) {
        self.free.append(&mut lock(&self.dropped));
    }

    #[cold]
    fn replenish(&mut self) -> Result<Buffer> {
        loop {
            if let Some(buffer) = self.try_get() {
                return Ok(buffer);
            }
            self.grow().inspect_err(|_| self.stats.refusals += 1)?;
        }
    }

    fn grow(&mut self) -> Result<()> {
        let settings = &mut self.settings;
        let allowed = settings.quota - self.stats.buffers;
        if allowed == 0 {
            let message = format!(
                "all {} buffers of the pool's quota are in use: put some back, or raise it",
                settings.quota
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let layout = settings.layout();
        let bytes =
            |buffers: usize| layout.stride.saturating_mul(buffers).saturating_add(layout.offset);
        let len = bytes(settings.chunk.min(allowed));
        let memory = match settings.huge_pages {
            true => Memory::huge(Memory::huge_len(len).min(bytes(allowed)))?,
            false => Memory::zeroed(len)?,
        };
        let len = memory.len();
        let registration = Registration::new(&settings.pd, memory, settings.access, true)?;
        let mut buffers =
            layout.split(registration, settings.pd.id(), Arc::downgrade(&self.dropped));
        self.stats.buffers += buffers.len();
        self.stats.chunks += 1;
        self.stats.bytes += len;
        if let Some(initializer) = &mut settings.initializer {
            buffers.iter_mut().for_each(|buffer| initializer(buffer.whole()));
        }
        // The list gets room for every buffer, so that `put` never allocates.
        self.free.reserve(self.stats.buffers - self.free.len());
        self.free.extend(buffers.into_iter().rev());
        Ok(())
    }
}

#[inline(always)]
fn cleared(mut buffer: Buffer) -> Buffer {
    buffer.clear();
    buffer
}
