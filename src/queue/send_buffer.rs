//! Buffers that requests borrow instead of taking.

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::WorkQueue;
use crate::error::PostError;
use crate::memory::{Buffer, ProtectionDomain, Sge};

/// A [`Buffer`] whose [ranges](crate::Request::range) can be in any number of send requests at
/// once: the packets of one message, and their retransmissions. The type derefs to the buffer, and
/// can be written again once no request is in flight.
///
/// A request is in flight until it, or a later one of its QP, has been polled. So signal the last
/// packet, or call [`signal_tail`](crate::QueuePair::signal_tail). If the buffer is dropped before
/// then, it is freed later: see [`ProtectionDomain::reclaim`].
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # qp.refill(pd.buffers(2, 64)?.into_iter().map(|buffer| (0, buffer)))?;
/// let mut message = pd.buffer(64)?;
/// message.extend_from_slice(b"two packets")?;
/// let mut message = pd.send_buffer(message);
///
/// qp.send().range(&mut message, ..4)?;
/// qp.send().range(&mut message, 4..)?;
/// assert!(message.get_mut().is_none());
///
/// qp.drain(&mut cq, timeout, drop)?;
/// message.get_mut().unwrap().clear();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SendBuffer {
    /// `None` only while the buffer is being taken out or dropped.
    buffer: Option<Buffer>,
    /// Each queue that has sent from the buffer, with the sequence number after its last such
    /// request.
    queues: Vec<(Arc<WorkQueue>, u64)>,
    pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// Wraps a buffer of this PD so that it can be sent in ranges. To avoid an allocation and two
    /// atomic operations for each message, keep the result and
    /// [fill it again](SendBuffer::get_mut).
    pub fn send_buffer(&self, buffer: Buffer) -> SendBuffer {
        SendBuffer { buffer: Some(buffer), queues: Vec::new(), pd: self.clone() }
    }
}

/// The sequence number after the last request that may read the buffer, if any such request is
/// outstanding. A chain may have taken that request back, which lowers the queue's own mark.
#[inline]
fn in_flight_until((queue, end): &(Arc<WorkQueue>, u64)) -> Option<u64> {
    let end = queue.borrowed_until()?.min(*end);
    (queue.tail() < end && !queue.is_destroyed.load(Acquire)).then_some(end)
}

impl SendBuffer {
    /// Returns whether the device may still read the buffer.
    #[inline]
    pub fn is_in_flight(&self) -> bool {
        self.queues.iter().any(|queue| in_flight_until(queue).is_some())
    }

    /// Returns the buffer for writing, unless it is in flight.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut Buffer> {
        if self.is_in_flight() {
            return None;
        }
        self.queues.iter_mut().for_each(|(_, end)| *end = 0);
        self.buffer.as_mut()
    }

    /// Takes the buffer out.
    ///
    /// # Errors
    /// If the buffer is in flight, the send buffer is returned as the error.
    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        let is_free = !self.is_in_flight();
        self.buffer.take_if(|_| is_free).ok_or(self)
    }

    /// A range of the contents. The caller must [note](SendBuffer::note) the request that posts the
    /// range.
    #[inline(always)]
    pub(crate) fn part(&self, range: impl RangeBounds<usize>) -> Result<Sge, PostError> {
        // The PD that would free the buffer later must be the queue's, since the queue keeps that
        // PD alive.
        if self.domain() != self.pd.id() {
            return Err(PostError::WrongDomain);
        }
        let contents = self.local_sge();
        Sge::within(contents.addr, contents.len as usize, contents.lkey, range)
    }

    /// Notes that the requests of `queue` before `end` may read the buffer.
    #[inline(always)]
    pub(crate) fn note(&mut self, queue: &Arc<WorkQueue>, end: u64) {
        queue.borrow_until(end);
        match self.queues.last_mut() {
            Some((last, until)) if Arc::ptr_eq(last, queue) => *until = end,
            _ => self.note_another(queue, end),
        }
    }

    #[inline(never)]
    fn note_another(&mut self, queue: &Arc<WorkQueue>, end: u64) {
        // The list is pruned only before it would grow, so that sending to many QPs takes linear
        // time.
        if self.queues.len() == self.queues.capacity() {
            self.queues.retain(|queue| in_flight_until(queue).is_some());
            self.queues.reserve(self.queues.len());
        }
        self.queues.push((queue.clone(), end));
    }
}

impl Deref for SendBuffer {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        self.buffer.as_ref().expect("only its end takes the buffer")
    }
}

impl Drop for SendBuffer {
    fn drop(&mut self) {
        if self.buffer.is_some() && self.is_in_flight() {
            let waits = self
                .queues
                .iter()
                .filter_map(|queue| Some((Arc::downgrade(&queue.0) as _, in_flight_until(queue)?)));
            self.pd.free_after(waits.collect(), self.buffer.take());
        }
    }
}

impl fmt::Debug for SendBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendBuffer")
            .field("buffer", &**self)
            .field("is_in_flight", &self.is_in_flight())
            .finish()
    }
}
