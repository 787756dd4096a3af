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

    /// Marks a SEND or an RDMA WRITE.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Message;
    /// Marks a SEND that can have no immediate.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Plain;
    /// Marks a request that has an inline header, and still needs its payload.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Payload {
        pub(crate) header: u32,
    }
    /// Marks an RDMA READ.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Read;
    /// Marks an atomic.
    #[derive(Debug)]
    pub struct Atomic {
        pub(crate) bytes: u8,
        pub(crate) replies: AtomicReplies,
    }
    /// Marks a NOP.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Nop;
}

/// A send request that is being built, in place of a `struct ibv_send_wr`. The call that names the
/// data posts the request: the WQE is then in the ring, and leaves with the next
/// [`ring`](crate::QueuePair::ring). The first segments are in the ring already, so a request is
/// cheap to pass to a function.
///
/// ```
/// # use mlx5_direct::{Access, Memory};
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
/// # let region = pd.shared(Memory::zeroed(4096)?, access)?;
/// # let remote = region.remote();
/// // The operation comes first, then the flags, and last the data.
/// qp.write(remote.at(0)).inline(&40u64.to_ne_bytes())?;
/// qp.fetch_add(remote.at(0), 2).into_buffer(pd.buffer(8)?)?;
/// qp.read(remote.at(0)).fence().signaled(7).into_buffer(pd.buffer(8)?, 8)?;
///
/// let mut completions = Vec::new();
/// qp.drain(&mut cq, timeout, |completion| completions.push(completion))?;
/// assert_eq!(completions[0].fetched(), Some(40));
/// assert_eq!(completions[1].buffer().unwrap()[..], 42u64.to_ne_bytes());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// The call that posts a request can refuse it. The queue is then unchanged, and a [`Refused`]
/// returns the buffer. These causes are common to all requests:
///
/// - [`Full`](crate::PostError::Full) or [`CqFull`](crate::PostError::CqFull) until a poll has
///   freed a slot or a credit.
/// - [`WrongState`](crate::PostError::WrongState) if the QP is not connected, or has failed.
/// - [`WrongDomain`](crate::PostError::WrongDomain) if the memory or the AH belongs to another PD.
/// - [`OutOfBounds`](crate::PostError::OutOfBounds) if the data runs past the end of the remote
///   region.
/// - [`MessageTooLong`](crate::PostError::MessageTooLong) or
///   [`AboveMtu`](crate::PostError::AboveMtu) if the port or a datagram cannot carry so much.
/// - [`TooManySges`](crate::PostError::TooManySges) or
///   [`InlineTooLong`](crate::PostError::InlineTooLong) if the QP was built for less.
///
/// What only the device or the peer can find is reported later, as a [`Failure`](crate::Failure).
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
    /// Adds 32 bits of immediate data (`imm_data`) for the peer's completion, as
    /// `IBV_WR_SEND_WITH_IMM` and `IBV_WR_RDMA_WRITE_WITH_IMM` do. With an immediate, a WRITE
    /// consumes a receive too.
    #[doc(alias("imm_data", "IBV_WR_SEND_WITH_IMM", "IBV_WR_RDMA_WRITE_WITH_IMM"))]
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
            ///
            /// # Errors
            /// As for [every request](Request#errors).
            #[inline(always)]
            pub fn empty(self) -> Result<(), PostError> {
                self.inline(&[])
            }

            /// Posts bytes by copying them into the WQE, as `IBV_SEND_INLINE` does.
            ///
            /// # Errors
            /// As for [every request](Request#errors).
            #[doc(alias("IBV_SEND_INLINE", "ibv_wr_set_inline_data"))]
            #[inline(always)]
            pub fn inline(self, bytes: &[u8]) -> Result<(), PostError> {
                self.wqe.post_inline(0, &[bytes])
            }

            /// Posts several pieces as one inline message, as `ibv_wr_set_inline_data_list` does.
            ///
            /// # Errors
            /// As for [every request](Request#errors).
            #[doc(alias = "ibv_wr_set_inline_data_list")]
            #[inline(always)]
            pub fn inline_pieces(self, pieces: &[&[u8]]) -> Result<(), PostError> {
                self.wqe.post_inline(0, pieces)
            }

            /// Posts an inline message that `fill` writes in place. `fill` gets `max` bytes with
            /// leftovers of earlier WQEs in them, and returns the number that it wrote. `fill` is
            /// not called if the post is refused.
            ///
            /// # Errors
            /// As for [every request](Request#errors).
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

            /// Posts the contents of a buffer and of those linked to it, as `ibv_wr_set_sge` does.
            /// The buffer comes back in a completion, signalled or not, when a later CQE shows that
            /// the request has ended.
            ///
            /// # Errors
            /// As for [every request](Request#errors). The error returns the buffer.
            #[doc(alias = "ibv_wr_set_sge")]
            #[inline(always)]
            pub fn buffer(self, buffer: Buffer) -> Result<(), Refused> {
                let data = self.data();
                self.wqe.post_buffer(data, buffer, Part::ContentsFrom(0))
            }

            /// Posts slices of memory regions as a gather list, as `ibv_wr_set_sge_list` does.
            ///
            /// # Errors
            /// As for [every request](Request#errors).
            #[doc(alias = "sg_list")]
            #[inline(always)]
            pub fn gather(self, list: &[Slice<'_>]) -> Result<(), PostError> {
                let (data, sges) = (self.data(), list.iter().map(|slice| (slice.sge, 0)));
                // SAFETY: a region may be read at any time, and is kept while it is borrowed.
                unsafe { self.wqe.post_list(data, sges, list.iter().copied()) }
            }

            /// Posts a range of a send buffer's contents, and leaves the buffer with the caller.
            ///
            /// # Errors
            /// As for [every request](Request#errors), and
            /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the contents.
            #[inline(always)]
            pub fn range(mut self, buffer: &mut SendBuffer, range: impl RangeBounds<usize>) -> Result<(), PostError> {
                let sge = buffer.part(range).or_else(|error| self.wqe.refuse(error))?;
                self.wqe.check_domain(buffer.domain())?;
                // SAFETY: once it has noted the request, the buffer is neither written nor freed.
                unsafe { Request { wqe: self.wqe.reborrow(), kind: self.kind }.gather_raw(&[sge]) }?;
                buffer.note(self.wqe.sq.queue(), self.wqe.sq.seq());
                Ok(())
            }

            /// Posts a gather list of raw SGEs, exactly as `ibv_wr_set_sge_list` takes them.
            ///
            /// # Errors
            /// As for [every request](Request#errors).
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
    /// Posts the READ, for `len` bytes into a buffer and those linked to it. The buffer comes back
    /// in a completion, signalled or not.
    ///
    /// # Errors
    /// As for [every request](Request#errors). The error returns the buffer.
    #[inline(always)]
    pub fn into_buffer(self, buffer: Buffer, len: usize) -> Result<(), Refused> {
        self.wqe.post_buffer(Data::SCATTER, buffer, Part::Room(len))
    }

    /// Posts the READ, for as many bytes as the ranges of the scatter list hold.
    ///
    /// # Errors
    /// As for [every request](Request#errors), and [`Unsupported`](crate::PostError::Unsupported)
    /// if the QP has scatter-to-CQE and a range is one that the CPU cannot write.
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

    /// Posts the READ, for as many bytes as the raw SGEs hold.
    ///
    /// # Errors
    /// As for [every request](Request#errors).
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
    ///
    /// # Errors
    /// As for [every request](Request#errors), and [`Misaligned`](crate::PostError::Misaligned) if
    /// the remote word is not aligned, [`OutOfBounds`](crate::PostError::OutOfBounds) if the buffer
    /// is too small, or [`Unsupported`](crate::PostError::Unsupported) if the QP lacks the atomic.
    /// The error returns the buffer.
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
    /// # Errors
    /// As for [every request](Request#errors), and [`Misaligned`](crate::PostError::Misaligned) if
    /// the remote word is not aligned, or [`Unsupported`](crate::PostError::Unsupported) if the QP
    /// lacks the atomic or the device replies big-endian.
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
    ///
    /// # Errors
    /// As for [every request](Request#errors).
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
