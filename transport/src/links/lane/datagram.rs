//! The copy of a datagram that is kept until the peer acknowledges it.

use std::mem;
use std::sync::Arc;

use mlx5_direct::{Buffer, Destination, PostError, QueuePair, SharedRegister, Ud};

use super::buffers::Buffers;
use super::wr_id;
use crate::links::budget::{Budget, Held};
use crate::links::protocol::retransmit::RetransmitQueues;
use crate::links::wire::packet::Header;

/// The longest datagram whose WQE fits in one BlueFlame copy.
pub(crate) const MAX_INLINE_UD: usize = 188;

/// Where a datagram's bytes are.
#[derive(Default)]
enum Storage {
    #[default]
    Inline,
    Buffer(Buffer),
    /// In a buffer that the UD QP holds now, with the number of that post.
    Posted(u32),
    /// In unregistered memory, because the peer is slow to acknowledge it.
    Spilled(Held),
}

pub(crate) struct Datagram {
    storage: Storage,
    inline: [u8; MAX_INLINE_UD],
    len: u32,
}

impl Default for Datagram {
    fn default() -> Self {
        Self { storage: Storage::Inline, inline: [0; MAX_INLINE_UD], len: 0 }
    }
}

impl Datagram {
    /// Stores a packet that fits in the WQE, in a copy that has been released.
    #[inline(always)]
    pub(crate) fn set_inline(&mut self, header: &Header, body: [&[u8]; 2]) -> &[u8] {
        let len = header.write_before(body, &mut self.inline);
        self.len = len as u32;
        &self.inline[..len]
    }

    /// Posts the datagram in `slot` from `buffer`. The copy must be empty, and the QP have room.
    #[inline(always)]
    pub(crate) fn post_buffer(
        &mut self,
        buffer: Buffer,
        slot: u32,
        (ud, buffer_posts): (&mut QueuePair<Ud, SharedRegister>, &mut u32),
        destination: &Destination,
    ) -> Result<(), PostError> {
        *buffer_posts = buffer_posts.wrapping_add(wr_id::MASK as u32 + 1);
        self.fill(Storage::Posted(*buffer_posts));
        let id = u64::from(slot) << 32 | u64::from(*buffer_posts) | wr_id::DATAGRAM;
        ud.send_to(destination).signaled(id).buffer(buffer).map_err(|refused| {
            let error = refused.error();
            self.fill(refused.into_buffer().map_or(Storage::Inline, Storage::Buffer));
            error
        })
    }

    /// Replaces a storage that owns nothing, without the test that dropping it would take.
    #[inline(always)]
    fn fill(&mut self, storage: Storage) {
        mem::forget(mem::replace(&mut self.storage, storage));
    }

    /// Puts the buffer of the post `id` back in its copy, unless the datagram has been acknowledged.
    #[inline(always)]
    pub(crate) fn on_sent(
        id: u64,
        buffer: Option<Buffer>,
        copies: &mut RetransmitQueues<Self>,
        buffers: &mut Buffers,
    ) {
        let (number, Some(buffer)) = ((id & !wr_id::MASK) as u32, buffer) else { return };
        match copies.copy((id >> 32) as u32) {
            Some(copy) if matches!(copy.storage, Storage::Posted(post) if post == number) => {
                copy.fill(Storage::Buffer(buffer));
            }
            _ => buffers.put(buffer),
        }
    }

    /// Retransmits the datagram in `slot`, from a new `buffer` if it was spilled. The QP must have room.
    pub(crate) fn resend(
        &mut self,
        slot: u32,
        (ud, buffer_posts): (&mut QueuePair<Ud, SharedRegister>, &mut u32),
        destination: &Destination,
        buffer: impl FnOnce() -> Option<Buffer>,
    ) -> Result<(), PostError> {
        match mem::take(&mut self.storage) {
            Storage::Inline => ud.send_to(destination).inline(&self.inline[..self.len as usize]),
            Storage::Buffer(buffer) => {
                self.post_buffer(buffer, slot, (ud, buffer_posts), destination)
            }
            // The last post has not completed, so the packet cannot have been lost.
            posted @ Storage::Posted(_) => {
                self.storage = posted;
                Ok(())
            }
            Storage::Spilled(bytes) => {
                // With no buffer to spare, the packet counts as lost again.
                let posted = buffer().map_or(Ok(()), |mut buffer| {
                    buffer.extend_from_slice(&bytes)?;
                    let request = ud.send_to(destination).signaled(wr_id::UNCOUNTED);
                    request.buffer(buffer).map_err(|refused| refused.error())
                });
                self.storage = Storage::Spilled(bytes);
                posted
            }
        }
    }

    /// Frees the datagram's registered buffer for other peers, if the budget has room for a copy.
    pub(crate) fn spill(&mut self, buffers: &mut Buffers, budget: &Arc<Budget>) {
        if let Storage::Buffer(buffer) = &self.storage
            && let Some(bytes) = Held::if_room(buffer, budget)
        {
            Self::release(buffers)(self);
            self.storage = Storage::Spilled(bytes);
        }
    }

    /// Returns a function that empties an acknowledged copy.
    #[inline]
    pub(crate) fn release(buffers: &mut Buffers) -> impl FnMut(&mut Self) {
        |sent| match sent.storage {
            Storage::Inline => {}
            _ => match mem::take(&mut sent.storage) {
                Storage::Buffer(buffer) => buffers.put(buffer),
                other => drop(other),
            },
        }
    }
}
