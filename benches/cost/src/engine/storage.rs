//! Where the Rust engine keeps its messages: in pooled buffers, or in an arena of its own.

#![allow(unsafe_code)]

use std::slice;

use mlx5_direct::{Access, Completion, Opaque, Pool, ProtectionDomain, Region, Request, Sge, kind};
use zerocopy::IntoBytes;

use super::endpoint::Endpoint;
use super::{BUFFER_BYTES, DEPTH, HEADER_BYTES, Header, MAX_INLINE, Result, SLOTS, body};

pub(super) trait Storage: Sized + 'static {
    fn new(pd: &ProtectionDomain) -> anyhow::Result<Self>;
    /// Fewer than [`SLOTS`] sends are outstanding.
    fn send(&mut self, request: Request<'_, kind::Message>, header: Header) -> Result<()>;
    /// Takes back what a send held.
    fn sent(&mut self, completion: Completion);
    /// Frees a receive's buffer, after `read` has seen its `len` bytes.
    fn received<E: Endpoint, V>(
        &mut self,
        completion: Completion,
        len: usize,
        read: impl FnOnce(&[u8]) -> V,
    ) -> Result<V>;
    fn refill(&mut self, endpoint: &mut impl Endpoint, count: usize) -> Result<()>;
}

/// The safe API: a buffer moves into its request, and comes back in a completion.
pub(super) struct Pooled {
    sends: Pool,
    receives: Pool,
    inline: Vec<u8>,
}

impl Storage for Pooled {
    fn new(pd: &ProtectionDomain) -> anyhow::Result<Self> {
        let pool = |buffers| pd.pool(BUFFER_BYTES).chunk(buffers).quota(buffers).build();
        let mut sends = pool(SLOTS)?;
        for buffer in (0..SLOTS).map(|_| sends.get()).collect::<Vec<_>>() {
            let mut buffer = buffer?;
            buffer.extend_from_slice(&body())?;
            sends.put(buffer);
        }
        Ok(Self { sends, receives: pool(DEPTH)?, inline: body()[..MAX_INLINE].to_vec() })
    }

    fn send(&mut self, request: Request<'_, kind::Message>, header: Header) -> Result<()> {
        let len = header.len as usize;
        if len <= MAX_INLINE {
            self.inline[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            return Ok(request.inline(&self.inline[..len])?);
        }
        let mut buffer = self.sends.get()?;
        buffer.set_len(len)?;
        buffer[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        Ok(request.buffer(buffer)?)
    }

    fn sent(&mut self, completion: Completion) {
        if let Some(buffer) = completion.into_buffer() {
            self.sends.put(buffer);
        }
    }

    fn received<E: Endpoint, V>(
        &mut self,
        completion: Completion,
        _: usize,
        read: impl FnOnce(&[u8]) -> V,
    ) -> Result<V> {
        let buffer = completion.into_buffer().ok_or("a receive has no buffer")?;
        let value = read(&buffer);
        self.receives.put(buffer);
        Ok(value)
    }

    fn refill(&mut self, endpoint: &mut impl Endpoint, count: usize) -> Result<()> {
        endpoint.refill_from(&mut self.receives, count)?;
        Ok(())
    }
}

#[derive(Clone)]
#[repr(C, align(64))]
struct Slot([u8; BUFFER_BYTES]);

/// Raw SGEs, as the C engine has them: a ring of send buffers, and then the receive buffers.
///
/// It must be dropped after the queues that it has posted to, and their CQs.
pub(super) struct Arena {
    pub(super) base: *mut u8,
    pub(super) lkey: u32,
    next_slot: usize,
    /// The receive buffers' offsets, which are their ids.
    free: Vec<u64>,
    _region: Region<Opaque>,
    _memory: Vec<Slot>,
}

impl Storage for Arena {
    fn new(pd: &ProtectionDomain) -> anyhow::Result<Self> {
        let mut memory = vec![Slot(body()); SLOTS + DEPTH];
        let (bytes, base) = (size_of_val(&*memory), memory.as_mut_ptr().cast::<u8>());
        let iova = base.expose_provenance() as u64;
        // SAFETY: the memory is dropped after the region, and is reached only through `base`.
        let region = unsafe { pd.register_raw(base.cast(), bytes, iova, Access::empty()) }?;
        let free = (SLOTS..SLOTS + DEPTH).map(|nth| (nth * BUFFER_BYTES) as u64).collect();
        Ok(Self { base, lkey: region.lkey(), next_slot: 0, free, _region: region, _memory: memory })
    }

    fn send(&mut self, request: Request<'_, kind::Message>, header: Header) -> Result<()> {
        let slot = self.base.wrapping_add(self.next_slot * BUFFER_BYTES);
        self.next_slot = (self.next_slot + 1) % SLOTS;
        // SAFETY: the slot's last send has completed, and this one does before its next. No message
        // is longer than a buffer.
        unsafe {
            slot.cast::<Header>().write(header);
            match header.len as usize {
                len @ ..=MAX_INLINE => request.inline(slice::from_raw_parts(slot, len))?,
                _ => request.gather_raw(&[Sge::new(slot.addr() as u64, header.len, self.lkey)])?,
            }
        }
        Ok(())
    }

    fn sent(&mut self, _: Completion) {}

    fn received<E: Endpoint, V>(
        &mut self,
        completion: Completion,
        len: usize,
        read: impl FnOnce(&[u8]) -> V,
    ) -> Result<V> {
        self.free.push(completion.id());
        let message = self.base.wrapping_add(completion.id() as usize + E::GRH_BYTES);
        // SAFETY: the device has written these bytes of the buffer, and is done with it.
        Ok(read(unsafe { slice::from_raw_parts(message, len) }))
    }

    fn refill(&mut self, endpoint: &mut impl Endpoint, count: usize) -> Result<()> {
        let (base, lkey, first) = (self.base.addr() as u64, self.lkey, self.free.len() - count);
        let sge = |offset| Sge::new(base + offset, BUFFER_BYTES as u32, lkey);
        // SAFETY: the buffers are free, and outlive the queue.
        unsafe { endpoint.refill_raw(self.free[first..].iter().map(|&id| (id, sge(id)))) }?;
        self.free.truncate(first);
        Ok(())
    }
}
