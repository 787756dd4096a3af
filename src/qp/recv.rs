//! Posting receives, to a QP, to its receive queue alone and to an SRQ alike.

#![allow(unsafe_code)]

use super::{QueuePair, ReceiveQueue, SharedReceiveQueue};
use crate::error::PostError;
use crate::memory::{Buffer, Pool, Refused, Sge, Sink};
use crate::queue::RecvQueue;
use crate::util::refuse;

/// The queue must have `recv_queue`, which also checks its state, and `publish_receives`.
macro_rules! receives {
    ($queue:ident $(<$($parameter:ident),+>)?, is_srq: $is_srq:literal) => {
        impl$(<$($parameter),+>)? $queue$(<$($parameter),+>)? {
            #[inline(always)]
            fn receives(&mut self) -> Result<&mut RecvQueue, PostError> {
                let queue = self.recv_queue()?;
                // The check always passes. It lets the compiler drop the code for the other kind of
                // queue.
                if queue.is_srq() == $is_srq { Ok(queue) } else { refuse(super::NO_RECEIVE_QUEUE) }
            }

            /// Posts a receive into a buffer and those linked to it, as `ibv_post_recv` does. The
            /// receive takes effect at once, with no doorbell. A datagram needs 40 bytes for its
            /// GRH before the payload.
            ///
            /// # Errors
            /// The error returns the buffer. Its cause is:
            ///
            /// - [`Full`](crate::PostError::Full) or [`CqFull`](crate::PostError::CqFull) until a
            ///   poll has freed a slot or a credit.
            /// - [`WrongState`](crate::PostError::WrongState) if the QP has failed.
            /// - [`WrongDomain`](crate::PostError::WrongDomain) if a buffer belongs to another PD.
            /// - [`TooManySges`](crate::PostError::TooManySges) if the list is longer than the
            ///   queue was built for.
            /// - [`Unsupported`](crate::PostError::Unsupported) if the QP has no receive queue of
            ///   its own.
            #[doc(alias("recv", "post_recv", "ibv_post_recv", "ibv_post_srq_recv"))]
            #[inline]
            pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused> {
                match self.receives() {
                    Ok(queue) => queue.push(id, buffer)?,
                    Err(error) => return Err(Refused::new(error, Some(buffer))),
                }
                self.publish_receives();
                Ok(())
            }

            /// Posts a receive into a range of a memory region, as `ibv_post_recv` does. If the
            /// region is dropped, it is kept until the receive has been polled.
            ///
            /// On the direct path, an SRQ and a QP with scatter-to-CQE refuse an
            /// [opaque](crate::Opaque) region, since the CPU may have to copy the message there.
            ///
            /// # Errors
            /// As for [`receive`](Self::receive), and
            /// [`Unsupported`](crate::PostError::Unsupported) for such an opaque region.
            #[inline]
            pub fn receive_into(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError> {
                self.receives()?.push_sink(id, sink)?;
                self.publish_receives();
                Ok(())
            }

            /// Posts a receive with no buffer, for a WRITE with immediate or an empty SEND.
            ///
            /// # Errors
            /// As for [`receive`](Self::receive).
            #[inline]
            pub fn receive_empty(&mut self, id: u64) -> Result<(), PostError> {
                // SAFETY: there is no memory.
                unsafe { self.receive_raw(id, &[]) }
            }

            /// Posts a receive into a list of raw SGEs, exactly as `ibv_post_recv` takes them.
            ///
            /// # Errors
            /// As for [`receive`](Self::receive).
            ///
            /// # Safety
            /// The entries must stay registered and mapped, and no reference may point into them,
            /// until the completion has been polled, or until the queue, its CQ and for an SRQ all
            /// its QPs have been dropped. With scatter-to-CQE, which an SRQ may always have, the
            /// poll writes them at these addresses, whatever their lkeys allow.
            #[inline]
            pub unsafe fn receive_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError> {
                // SAFETY: passed on to the caller.
                unsafe { self.receives()?.push_raw(id, list) }?;
                self.publish_receives();
                Ok(())
            }

            /// Posts receives from pairs of `wr_id` and buffer as one batch, as a list for
            /// `ibv_post_recv` does, and returns their number. The call stops taking pairs when the
            /// queue is full. If a buffer is refused, the receives before it stay posted. They also
            /// stay if the iterator panics, and then take effect with the next receive.
            ///
            /// # Errors
            /// As for [`receive`](Self::receive), except that a full queue is no error.
            #[inline]
            pub fn refill(&mut self, buffers: impl IntoIterator<Item = (u64, Buffer)>) -> Result<usize, Refused> {
                let result = self.receives()?.push_buffers(buffers.into_iter());
                self.publish_receives();
                result
            }

            /// Posts up to `count` of a pool's free buffers as receives with `wr_id` 0, and returns
            /// their number. The pool does not grow.
            ///
            /// # Errors
            /// As for [`refill`](Self::refill).
            #[inline]
            pub fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Result<usize, Refused> {
                let result = self.receives()?.push_pooled(pool, count);
                self.publish_receives();
                result
            }

            /// Posts receives from pairs of `wr_id` and raw SGE as one batch, and returns their
            /// number.
            ///
            /// # Errors
            /// As for [`refill`](Self::refill).
            ///
            /// # Safety
            /// As for [`receive_raw`](Self::receive_raw).
            #[inline]
            pub unsafe fn refill_raw(&mut self, entries: impl IntoIterator<Item = (u64, Sge)>) -> Result<usize, PostError> {
                // SAFETY: passed on to the caller.
                let result = unsafe { self.receives()?.push_sges(entries.into_iter()) };
                self.publish_receives();
                result
            }
        }

        impl$(<$($parameter),+>)? sealed::Sealed for $queue$(<$($parameter),+>)? {}

        impl$(<$($parameter),+>)? PostRecv for $queue$(<$($parameter),+>)? {
            #[inline]
            fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused> {
                Self::receive(self, id, buffer)
            }

            #[inline]
            fn receive_into(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError> {
                Self::receive_into(self, id, sink)
            }

            #[inline]
            unsafe fn receive_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError> {
                // SAFETY: passed on to the caller.
                unsafe { Self::receive_raw(self, id, list) }
            }

            #[inline]
            fn refill(&mut self, buffers: impl IntoIterator<Item = (u64, Buffer)>) -> Result<usize, Refused> {
                Self::refill(self, buffers)
            }

            #[inline]
            fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Result<usize, Refused> {
                Self::refill_from(self, pool, count)
            }

            #[inline]
            unsafe fn refill_raw(&mut self, entries: impl IntoIterator<Item = (u64, Sge)>) -> Result<usize, PostError> {
                // SAFETY: passed on to the caller.
                unsafe { Self::refill_raw(self, entries) }
            }
        }
    };
}

receives!(QueuePair<T, R>, is_srq: false);
receives!(ReceiveQueue, is_srq: false);
receives!(SharedReceiveQueue, is_srq: true);

mod sealed {
    pub trait Sealed {}
}

/// A [`QueuePair`], a [`ReceiveQueue`] or a [`SharedReceiveQueue`], for code that posts receives to
/// any of them, as `ibv_post_recv` and `ibv_post_srq_recv` do.
#[doc(alias("ibv_post_recv", "ibv_post_srq_recv"))]
pub trait PostRecv: sealed::Sealed {
    /// Posts a receive into a buffer and those linked to it.
    ///
    /// # Errors
    /// As for [`QueuePair::receive`].
    fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused>;

    /// Posts a receive into a range of a memory region.
    ///
    /// # Errors
    /// As for [`QueuePair::receive_into`].
    fn receive_into(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError>;

    /// Posts a receive with no buffer, for a WRITE with immediate or an empty SEND.
    ///
    /// # Errors
    /// As for [`QueuePair::receive`].
    #[inline]
    fn receive_empty(&mut self, id: u64) -> Result<(), PostError> {
        // SAFETY: there is no memory.
        unsafe { self.receive_raw(id, &[]) }
    }

    /// Posts a receive into a list of raw SGEs.
    ///
    /// # Errors
    /// As for [`QueuePair::receive`].
    ///
    /// # Safety
    /// As for [`QueuePair::receive_raw`].
    unsafe fn receive_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError>;

    /// Posts receives from pairs of `wr_id` and buffer as one batch, and returns their number.
    ///
    /// # Errors
    /// As for [`QueuePair::refill`].
    fn refill(
        &mut self,
        buffers: impl IntoIterator<Item = (u64, Buffer)>,
    ) -> Result<usize, Refused>;

    /// Posts up to `count` of a pool's free buffers as receives, and returns their number.
    ///
    /// # Errors
    /// As for [`QueuePair::refill`].
    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Result<usize, Refused>;

    /// Posts receives from pairs of `wr_id` and raw SGE as one batch, and returns their number.
    ///
    /// # Errors
    /// As for [`QueuePair::refill`].
    ///
    /// # Safety
    /// As for [`QueuePair::refill_raw`].
    unsafe fn refill_raw(
        &mut self,
        entries: impl IntoIterator<Item = (u64, Sge)>,
    ) -> Result<usize, PostError>;
}
