//! The two parts of an outgoing packet, and the copy of both that UD keeps.

use mlx5_direct::{Buffer, Destination, PostError, QueuePair, SharedRegister, Ud};

use super::wr_id;
use crate::links::memory::{MemoryTable, Span};
use crate::links::wire::packet::{Header, MAX_INLINE};

/// The start of a packet, which is inlined in the WQE.
#[derive(Clone, Copy)]
pub(crate) struct InlinePart {
    bytes: [u8; MAX_INLINE],
    len: u32,
}

impl Default for InlinePart {
    fn default() -> Self {
        Self { bytes: [0; MAX_INLINE], len: 0 }
    }
}

impl InlinePart {
    #[inline(always)]
    pub(crate) fn set(&mut self, header: &Header, body: &[u8]) {
        self.len = header.write_before(body, &mut self.bytes) as u32;
    }

    #[inline(always)]
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.len as usize..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len() as u32;
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.len as usize]
    }
}

/// The rest of a packet, which the device fetches.
#[derive(Default)]
pub(crate) enum Tail {
    #[default]
    None,
    Span(Span),
    Buffer(Buffer),
    /// A buffer that the UD QP holds now, with the number of that post.
    Posted(u32),
}

/// The copy of a datagram that is kept until it is acknowledged.
#[derive(Default)]
pub(crate) struct Datagram {
    pub(crate) inline: InlinePart,
    pub(crate) tail: Tail,
}

impl Datagram {
    /// Posts or retransmits the datagram. The QP must have room.
    pub(crate) fn post(
        &mut self,
        slot: u32,
        (ud, buffer_posts): (&mut QueuePair<Ud, SharedRegister>, &mut u32),
        destination: &Destination,
        memory: &MemoryTable,
    ) -> Result<(), PostError> {
        let (request, inline) = (ud.send_to(destination), self.inline.as_slice());
        match std::mem::take(&mut self.tail) {
            Tail::None => request.inline(inline),
            Tail::Span(span) => {
                self.tail = Tail::Span(span);
                request.header(inline).gather(memory.slice(span).as_slice())
            }
            Tail::Buffer(buffer) => {
                *buffer_posts = buffer_posts.wrapping_add(wr_id::MASK as u32 + 1);
                self.tail = Tail::Posted(*buffer_posts);
                let id = u64::from(slot) << 32 | u64::from(*buffer_posts) | wr_id::DATAGRAM;
                request.signaled(id).header(inline).buffer(buffer).map_err(|refused| {
                    let error = refused.error();
                    self.tail = refused.into_buffer().map_or(Tail::None, Tail::Buffer);
                    error
                })
            }
            // The last post has not completed, so the packet cannot have been lost.
            posted @ Tail::Posted(_) => {
                self.tail = posted;
                Ok(())
            }
        }
    }

    /// Returns a function that puts an acknowledged copy's buffer back in `pool`.
    #[inline]
    pub(crate) fn release(pool: &mut mlx5_direct::Pool) -> impl FnMut(&mut Self) {
        |sent| {
            if let Tail::Buffer(buffer) = std::mem::take(&mut sent.tail) {
                pool.put(buffer);
            }
        }
    }
}
