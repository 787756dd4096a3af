//! A QP's receive queue, on another thread than its send queue.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::QueuePair;
use crate::error::PostError;
use crate::memory::ProtectionDomain;
use crate::queue::verbs::Rejected;
use crate::queue::{QueueCounters, RecvQueue};
use crate::sys::Qp;
use crate::sys::verbs::IBV_QPS_ERR;
use crate::util::lock;

/// The receive queue of a [`QueuePair`], [taken out](QueuePair::take_receive_queue) so that another
/// thread can post to it. On a card the halves share no lock.
///
/// When the QP is aborted or dropped, the queue refuses further receives, and its outstanding
/// receives are flushed. A receive that is posted at that very moment is flushed when the queue is
/// restored, or when both halves have been dropped.
///
/// On verbs, a receive that the provider refuses fails the QP, and completes after the earlier
/// receives have been flushed.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// let mut receives = qp.take_receive_queue().unwrap();
/// let buffer = pd.buffer(64)?;
/// std::thread::scope(|scope| scope.spawn(|| receives.receive(1, buffer)).join().unwrap())?;
///
/// qp.send().inline(b"hello")?;
/// qp.ring();
/// while cq.poll(|completion| assert_eq!(completion.id(), 1)) == 0 {}
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ReceiveQueue {
    /// Boxed, so that a refusal can return the queue cheaply. `None` once the queue has been
    /// restored.
    queue: Option<Box<RecvQueue>>,
    stopped: Arc<Mutex<bool>>,
    /// Declared after the queue, so that the poller learns of the queue's end before the QP's
    /// number is free.
    raw: Arc<Qp>,
    /// Keeps dropped regions registered while receives may write them.
    _pd: ProtectionDomain,
}

impl<T, R> QueuePair<T, R> {
    /// Takes out the receive queue, which leaves the send half. Returns `None` if the QP has no
    /// receive queue of its own, or if the queue is out already.
    ///
    /// The QP cannot be [reset](Self::reset) until the queue is
    /// [restored](Self::restore_receive_queue) or dropped. An [adopted](crate::QpBuilder::adopt) QP
    /// must stay alive until both halves are dropped.
    pub fn take_receive_queue(&mut self) -> Option<ReceiveQueue> {
        let (mut queue, stopped) = (Box::new(self.core.rq.take()?), Arc::<Mutex<bool>>::default());
        queue.share_stop(Some(stopped.clone()));
        self.core.taken = Some(stopped.clone());
        let (raw, _pd) = (self.core.control.raw.clone(), self.core.control.settings.pd.clone());
        Some(ReceiveQueue { queue: Some(queue), stopped, raw, _pd })
    }

    /// Puts back the receive queue that was taken out.
    ///
    /// # Errors
    /// If the queue belongs to another QP, it is returned as the error.
    pub fn restore_receive_queue(&mut self, mut half: ReceiveQueue) -> Result<(), ReceiveQueue> {
        let is_ours = Arc::ptr_eq(&half.raw, &self.core.control.raw);
        let Some(mut queue) = half.queue.take_if(|_| is_ours) else { return Err(half) };
        queue.share_stop(None);
        if *lock(&half.stopped) {
            queue.rewind();
            queue.reservation.flush();
        }
        (self.core.rq, self.core.taken) = (Some(*queue), None);
        Ok(())
    }
}

impl ReceiveQueue {
    #[inline(always)]
    pub(super) fn recv_queue(&mut self) -> Result<&mut RecvQueue, PostError> {
        let queue = self.queue.as_deref_mut().ok_or(super::NO_RECEIVE_QUEUE)?;
        queue.check_state().map(|()| queue)
    }

    #[inline(always)]
    pub(super) fn publish_receives(&mut self) {
        if let Some(Err(rejected)) = self.queue.as_deref_mut().map(RecvQueue::publish) {
            self.reject(rejected);
        }
    }

    /// Fails the QP, because verbs took only the receives before `seq`. Only the other half can
    /// stop the QP, but a thread that only polls must still see the failure.
    #[cold]
    #[inline(never)]
    fn reject(&self, Rejected { seq, errno }: Rejected) {
        let Some(queue) = &self.queue else { return };
        let (reservation, stopped) = (&queue.reservation, lock(&self.stopped));
        reservation.queue.state.reject(queue.note_rejected(seq), errno);
        if !*stopped {
            // The provider then flushes its receives. If this call fails too, an abort still
            // flushes them.
            let _ = self.raw.set_state(IBV_QPS_ERR);
        }
        // If the provider has yet to flush earlier receives, the poller asks again after the last.
        reservation.cq.flush_rejected(&reservation.queue);
    }

    /// Returns the number of receives that can be posted now.
    pub fn free(&self) -> usize {
        self.queue.as_deref().map_or(0, RecvQueue::free)
    }

    /// Returns the queue's counters.
    pub fn counters(&self) -> QueueCounters {
        self.queue.as_deref().map(RecvQueue::counters).unwrap_or_default()
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        if let Some(queue) = &mut self.queue {
            queue.rewind();
            if self.raw.is_inherited() {
                // A forked child may not even have the CQ's ring mapped.
                queue.reservation.abandon();
            }
        }
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("qpn", &format_args!("{:#x}", self.raw.number()))
            .field("counters", &self.counters())
            .finish()
    }
}
