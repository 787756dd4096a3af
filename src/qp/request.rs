//! The builder of one send request.

#![allow(unsafe_code)]

use std::ops::RangeBounds;
use std::{fmt, iter};

use mlx5_hwdefs::{CtrlFlags, Opcode};

use crate::device::AtomicReplies;
use crate::error::{Operation, PostError};
use crate::memory::{Buffer, Refused, Sge, Sink, Slice};
use crate::queue::{Data, Part, SendBuffer, SlotFlags, Wqe};

pub(crate) mod kind {
    use super::AtomicReplies;

    /// A SEND or a WRITE.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Message;
    /// A SEND that can have no immediate.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Plain;
    /// A request that has an inline header, and needs its payload.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Payload {
        pub(crate) header: u32,
    }
    /// A READ.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Read;
    /// An atomic.
    #[derive(Debug)]
    pub struct Atomic {
        pub(crate) bytes: u8,
        pub(crate) replies: AtomicReplies,
    }
    /// A NOP.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Nop;
}

/// A send request that is being built, in place of an `ibv_send_wr`. The call that names the data
/// posts the request: the WQE is then in the ring, and leaves with the next
/// [`ring`](crate::QueuePair::ring). The first segments are in the ring already, so a request is
/// cheap to pass to a function.
#[doc(alias("ibv_send_wr"))]
#[must_use = "a request is posted only by the call that names its data"]
pub struct Request<'q, K> {
    pub(crate) wqe: Wqe<'q>,
    pub(crate) kind: K,
}

const _: () = assert!(size_of::<Request<'_, kind::Message>>() <= size_of::<[usize; 6]>());

impl<'q, K> Request<'q, K> {
    /// Asks for a completion with this `wr_id`, as `IBV_SEND_SIGNALED` does.
    ///
    /// An unsignalled request yields no completion when it succeeds. The driver signals one request
    /// in every half of the queue's depth by itself, so that slots are freed, and hides those
    /// completions.
    #[doc(alias("IBV_SEND_SIGNALED"))]
    #[inline(always)]
    pub fn signaled(mut self, id: u64) -> Self {
        self.wqe.flags |= CtrlFlags::SIGNALED;
        self.id(id)
    }

    /// Sets the `wr_id` without asking for a completion. The id shows if the request fails, or when
    /// its buffer comes back.
    #[doc(alias("wr_id"))]
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.wqe.id = id;
        self
    }

    /// Holds the request back until the READs and atomics before it have completed, as
    /// `IBV_SEND_FENCE` does.
    #[doc(alias("IBV_SEND_FENCE"))]
    #[inline(always)]
    pub fn fence(mut self) -> Self {
        self.wqe.flags |= CtrlFlags::FENCE;
        self
    }
}

impl<'q> Request<'q, kind::Message> {
    /// Adds 32 bits of immediate data for the peer's completion. With an immediate, a WRITE
    /// consumes a receive too.
    #[doc(alias("imm_data"))]
    #[inline(always)]
    pub fn immediate(mut self, immediate: u32) -> Self {
        self.wqe.set_opcode(match self.wqe.operation {
            Operation::Write => Opcode::RDMA_WRITE_IMM,
            _ => Opcode::SEND_IMM,
        });
        self.wqe.set_immediate(immediate);
        self
    }
}

macro_rules! messages {
    ($($kind:ty),+) => {$(
        impl<'q> Request<'q, $kind> {
            /// Wakes a peer that sleeps until a [solicited](crate::WakeOn::Solicited) message
            /// arrives, as `IBV_SEND_SOLICITED` does.
            #[doc(alias("IBV_SEND_SOLICITED"))]
            #[inline(always)]
            pub fn solicited(mut self) -> Self {
                self.wqe.flags |= CtrlFlags::SOLICITED;
                self
            }

            /// Starts the message with inline bytes, to be followed by a payload that is not
            /// copied.
            #[inline(always)]
            pub fn header(mut self, header: &'q [u8]) -> Request<'q, kind::Payload> {
                let header = self.wqe.header(header);
                Request { wqe: self.wqe, kind: kind::Payload { header } }
            }

            /// Posts a message of no bytes.
            #[inline(always)]
            pub fn empty(self) -> Result<(), PostError> {
                self.inline(&[])
            }

            /// Posts bytes by copying them into the WQE, as `IBV_SEND_INLINE` does.
            #[doc(alias("IBV_SEND_INLINE", "ibv_wr_set_inline_data"))]
            #[inline(always)]
            pub fn inline(self, bytes: &[u8]) -> Result<(), PostError> {
                self.wqe.post_inline(0, &[bytes])
            }

            /// Posts several pieces as one inline message.
            #[inline(always)]
            pub fn inline_pieces(self, pieces: &[&[u8]]) -> Result<(), PostError> {
                self.wqe.post_inline(0, pieces)
            }

            /// Posts an inline message that `fill` writes in place. `fill` gets `max` bytes with
            /// leftovers of earlier WQEs in them, and returns the number that it wrote. `fill` is
            /// not called if the post is refused.
            #[inline(always)]
            pub fn inline_with(
                self,
                max: usize,
                fill: impl FnOnce(&mut [u8]) -> usize,
            ) -> Result<(), PostError> {
                self.wqe.post_in_place(max, fill)
            }
        }
    )+};
}

messages!(kind::Message, kind::Plain);

macro_rules! payloads {
    ($($kind:ty: $header:expr),+) => {$(
        impl Request<'_, $kind> {
            #[inline(always)]
            fn data(&self) -> Data {
                let header: fn(&$kind) -> u32 = $header;
                Data { header: header(&self.kind), ..Data::GATHER }
            }

            /// Posts the contents of a buffer, and of those linked to it. The buffer comes back in
            /// a completion, signalled or not, when a later CQE shows that the request has ended.
            #[inline(always)]
            pub fn buffer(self, buffer: Buffer) -> Result<(), Refused> {
                let data = self.data();
                self.wqe.post_buffer(data, buffer, Part::ContentsFrom(0))
            }

            /// Posts slices of regions.
            #[inline(always)]
            pub fn gather(self, list: &[Slice<'_>]) -> Result<(), PostError> {
                let (data, sges) = (self.data(), list.iter().map(|slice| (slice.sge, 0)));
                // SAFETY: a region may be read at any time, and is kept while it is borrowed.
                unsafe { self.wqe.post_list(data, sges, list.iter().copied()) }
            }

            /// Posts a range of a send buffer's contents, and leaves the buffer with the caller.
            #[inline(always)]
            pub fn range(mut self, buffer: &mut SendBuffer, range: impl RangeBounds<usize>) -> Result<(), PostError> {
                let sge = buffer.part(range).or_else(|error| self.wqe.refuse(error))?;
                self.wqe.check_domain(buffer.domain())?;
                // SAFETY: once it has noted the request, the buffer is neither written nor freed.
                unsafe { Request { wqe: self.wqe.reborrow(), kind: self.kind }.gather_raw(&[sge]) }?;
                buffer.note(self.wqe.sq.queue(), self.wqe.sq.seq());
                Ok(())
            }

            /// Posts raw addresses.
            ///
            /// # Safety
            /// The entries must stay registered and unchanged until this request, or a later one,
            /// has completed, or the QP has been reset or dropped.
            #[doc(alias("ibv_wr_set_sge_list"))]
            #[inline(always)]
            pub unsafe fn gather_raw(self, list: &[Sge]) -> Result<(), PostError> {
                let data = self.data();
                // SAFETY: passed on to the caller.
                unsafe { self.wqe.post_list(data, list.iter().map(|&sge| (sge, 0)), iter::empty()) }
            }
        }
    )+};
}

payloads!(kind::Message: |_| 0, kind::Plain: |_| 0, kind::Payload: |kind| kind.header);

impl Request<'_, kind::Read> {
    /// Reads `len` bytes into a buffer and those linked to it. The buffer comes back in a
    /// completion, signalled or not.
    #[inline(always)]
    pub fn into_buffer(self, buffer: Buffer, len: usize) -> Result<(), Refused> {
        self.wqe.post_buffer(Data::SCATTER, buffer, Part::Room(len))
    }

    /// Reads as many bytes as the ranges hold.
    #[inline(always)]
    pub fn scatter(self, list: &[Sink<'_>]) -> Result<(), PostError> {
        if self.wqe.sq.takes_scatter && list.iter().any(|sink| sink.host == 0) {
            return self.wqe.refuse(Sink::UNREACHABLE);
        }
        // SAFETY: a sink's memory is never lent to Rust code, and is kept while it is borrowed.
        unsafe {
            self.wqe.post_list(
                Data { flags: SlotFlags::REGION, ..Data::SCATTER },
                list.iter().map(|sink| (sink.slice.sge, sink.host)),
                list.iter().map(|sink| sink.slice),
            )
        }
    }

    /// Reads as many bytes as the entries hold.
    ///
    /// # Safety
    /// The entries must stay registered, and no reference may point into them, until this request
    /// or a later one has been polled, or both the QP and its CQ have been dropped. On an adopted
    /// QP with scatter-to-CQE, the CPU must be able to write them at these addresses.
    #[inline(always)]
    pub unsafe fn scatter_raw(self, list: &[Sge]) -> Result<(), PostError> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.wqe.post_list(
                Data::SCATTER,
                list.iter().map(|&sge| (sge, sge.addr as usize)),
                iter::empty(),
            )
        }
    }
}

const NO_ATOMICS: PostError =
    PostError::Unsupported("this device has no atomics: see Device::has_atomics");

impl Request<'_, kind::Atomic> {
    /// Posts the atomic with a buffer that has room for the old value. The completion reports that
    /// value as [`fetched`](crate::Completion::fetched), in host order on every device.
    #[inline(always)]
    pub fn into_buffer(self, buffer: Buffer) -> Result<(), Refused> {
        let Self { wqe, kind: kind::Atomic { bytes, replies } } = self;
        let (len, room) = (bytes.into(), buffer.capacity() as u64);
        let refusal = match replies {
            AtomicReplies::None => wqe.refuse(NO_ATOMICS),
            _ if len > room => wqe.refuse(PostError::OutOfBounds { len, room }),
            _ => Ok(()),
        };
        if let Err(error) = refusal {
            return Err(Refused::new(error, Some(buffer)));
        }
        let flags =
            if replies == AtomicReplies::BigEndian { SlotFlags::SWAP } else { SlotFlags::empty() };
        wqe.post_buffer(Data { flags, ..Data::SCATTER }, buffer, Part::Room(bytes.into()))
    }

    /// Posts the atomic with a raw address for the old value. This form is refused where the device
    /// replies big-endian, since the driver may not touch the address to correct the value. Every
    /// known device replies big-endian to an atomic of 4 bytes.
    ///
    /// # Safety
    /// As for a READ's `scatter_raw`.
    #[inline(always)]
    pub unsafe fn into_raw(self, addr: u64, lkey: u32) -> Result<(), PostError> {
        let Self { wqe, kind: kind::Atomic { bytes, replies } } = self;
        let swapped = PostError::Unsupported("this device replies big-endian: use into_buffer");
        match replies {
            AtomicReplies::HostOrder => {}
            AtomicReplies::BigEndian => return wqe.refuse(swapped),
            AtomicReplies::None => return wqe.refuse(NO_ATOMICS),
        }
        let reply = (Sge::new(addr, bytes.into(), lkey), addr as usize);
        // SAFETY: passed on to the caller.
        unsafe { wqe.post_list(Data::SCATTER, iter::once(reply), iter::empty()) }
    }
}

impl Request<'_, kind::Nop> {
    /// Posts the NOP.
    #[inline(always)]
    pub fn post(self) -> Result<(), PostError> {
        self.wqe.post_inline(0, &[])
    }
}

impl<K> fmt::Debug for Request<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("operation", &self.wqe.operation)
            .field("id", &self.wqe.id)
            .finish_non_exhaustive()
    }
}
