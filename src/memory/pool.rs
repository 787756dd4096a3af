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
    /// Starts a pool of buffers that each hold `capacity` bytes.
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
    /// Bytes before each buffer's contents, for [`Buffer::prepend`]. Default 0.
    pub fn headroom(self, headroom: usize) -> Self {
        Self { headroom, ..self }
    }

    /// Puts the byte at `offset` in each buffer's contents on a multiple of `align`, a power of
    /// two up to 4096. With an offset of 40, a datagram's payload is aligned. Default 64 and 0.
    pub fn align(self, align: usize, offset: usize) -> Self {
        Self { align, align_offset: offset, ..self }
    }

    /// The buffers that each growth adds. By default 256, or as many as fit in 1 MiB.
    pub fn chunk(self, buffers: usize) -> Self {
        Self { chunk: buffers, ..self }
    }

    /// The most buffers that the pool may ever have. By default there is no limit.
    pub fn quota(self, buffers: usize) -> Self {
        Self { quota: buffers, ..self }
    }

    /// Takes each chunk from [huge pages](Memory::huge), and fills those with buffers.
    pub fn huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// Registers each chunk with [`Access::RELAXED_ORDERING`].
    pub fn relaxed_ordering(self) -> Self {
        Self { access: Access::RELAXED_ORDERING, ..self }
    }

    /// Runs once on each new buffer's headroom and capacity, to write what never changes.
    pub fn initializer(self, initializer: impl FnMut(&mut [u8]) + Send + 'static) -> Self {
        Self { initializer: Some(Box::new(initializer)), ..self }
    }

    /// Makes the pool, with its first chunk.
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

/// What a [`Pool`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The buffers that it has made.
    pub buffers: usize,
    /// Those that are in the pool now.
    pub free: usize,
    /// The chunks that it has registered.
    pub chunks: usize,
    /// The bytes that it has registered.
    pub bytes: usize,
    /// The calls to [`Pool::get`] that failed.
    pub refusals: u64,
}

/// Registered buffers of one size, for one thread.
///
/// [`get`](Self::get) and [`put`](Self::put) take constant time and no lock. A buffer that is
/// dropped instead, on any thread, finds its way back through a lock. Buffers may outlive the pool.
#[derive(Debug)]
pub struct Pool {
    // First, so that the free buffers do not come back here when the pool is dropped.
    dropped: Arc<DroppedBuffers>,
    /// The address of `dropped`, by which a buffer knows its pool.
    id: usize,
    domain: DomainId,
    /// With the contents that they came back with.
    free: Vec<Buffer>,
    stats: PoolStats,
    settings: PoolBuilder,
}

impl Pool {
    /// Takes an empty buffer. If there is none, the pool registers another chunk, which is slow.
    #[inline(always)]
    pub fn get(&mut self) -> Result<Buffer> {
        let buffer = match self.free.pop() {
            Some(buffer) => buffer,
            None => self.replenish()?,
        };
        Ok(cleared(buffer))
    }

    /// Takes an empty buffer if one is free, and never grows.
    #[inline]
    pub fn try_get(&mut self) -> Option<Buffer> {
        self.take(1).next().map(cleared)
    }

    /// Gives back a buffer and all that are linked to it. One from elsewhere is dropped.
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

    /// Takes free buffers one by one, up to `count`. None is linked, and none is cleared.
    #[inline(always)]
    pub(crate) fn take(&mut self, count: usize) -> impl Iterator<Item = Buffer> {
        if self.free.len() < count {
            self.collect_dropped();
        }
        let kept = self.free.len().saturating_sub(count);
        iter::from_fn(move || if self.free.len() > kept { self.free.pop() } else { None })
    }

    /// What it holds now.
    pub fn stats(&self) -> PoolStats {
        PoolStats { free: self.free.len() + lock(&self.dropped).len(), ..self.stats }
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
        // Room for every buffer, so that `put` never allocates.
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
