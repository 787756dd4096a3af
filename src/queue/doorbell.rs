//! Ringing the doorbell for new WQEs. BlueFlame copies a lone WQE that fits, and otherwise 8 bytes
//! are written.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::Be32;

use super::send::{Producer, counter};
use super::verbs::{Rejected, SendTranslator};
use super::{SendQueue, Tracer, WqeTrace};
use crate::hw::{DoorbellRecord, Half, Register, RegisterLock, Threads};
use crate::util::cold;

/// The doorbell record and the register of an mlx5 send queue.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    pub(crate) record: DoorbellRecord,
    pub(crate) register: Register,
}

pub(crate) enum SendBackend {
    Direct(Doorbell),
    Verbs(Box<SendTranslator>),
}

/// How a queue is rung, and how far it has been rung.
pub(super) struct DoorbellState {
    /// The producer's offset at the last doorbell.
    pub(super) rung: usize,
    pub(super) doorbells: u64,
    /// The doorbell, unless ringing takes a call: to verbs, or to a tracer.
    inline: Option<Doorbell>,
    /// The longest WQE that BlueFlame can copy without a call, or 0.
    copy_limit: usize,
    /// As `inline`, for a QP without BlueFlame on a register that other QPs share.
    shared_inline: Option<(Doorbell, NonNull<RegisterLock>)>,
    /// Whether ringing is only the back end's call: there is no lock and no tracer.
    is_bare: bool,
    backend: SendBackend,
    /// Present if other QPs share the register.
    lock: Option<Arc<RegisterLock>>,
    tracer: Option<Tracer<WqeTrace>>,
}

impl DoorbellState {
    pub(super) fn new(backend: SendBackend) -> Self {
        let (inline, copy_limit, shared_inline, is_bare, lock, tracer) = Default::default();
        let mut doorbell_state = Self {
            rung: 0,
            doorbells: 0,
            inline,
            copy_limit,
            shared_inline,
            is_bare,
            backend,
            lock,
            tracer,
        };
        doorbell_state.choose_path(None);
        doorbell_state
    }

    fn doorbell(&self) -> Option<Doorbell> {
        if let SendBackend::Direct(doorbell) = self.backend { Some(doorbell) } else { None }
    }

    /// Derives the fields that select the doorbell's path from the lock and a new `tracer`.
    fn choose_path(&mut self, tracer: Option<Tracer<WqeTrace>>) {
        let doorbell = self.doorbell().filter(|_| tracer.is_none());
        self.inline = doorbell.filter(|_| self.lock.is_none());
        let plain = doorbell.filter(|doorbell| doorbell.register.copy_limit() == 0);
        self.shared_inline = plain.zip(self.lock.as_deref().map(NonNull::from));
        self.is_bare = self.lock.is_none() && tracer.is_none();
        self.copy_limit = self.inline.map_or(0, |doorbell| doorbell.register.copy_limit());
        // The tracer is replaced last, since dropping the old one may panic.
        self.tracer = tracer;
    }
}

impl SendQueue {
    /// Has every doorbell take `lock`. Call this before the first.
    pub(crate) fn share_register(&mut self, lock: Arc<RegisterLock>) {
        self.doorbell_state.lock = Some(lock);
        self.doorbell_state.choose_path(None);
    }

    /// Rings for every request posted since the last call. Returns `false` if that needs
    /// [`SendQueue::ring_all`] instead.
    #[inline(always)]
    pub(crate) fn ring(&mut self, half: &mut Half, threads: Threads) -> bool {
        let Producer { offset, last, .. } = self.producer;
        if last == self.doorbell_state.rung {
            if offset - last <= self.doorbell_state.copy_limit {
                // SAFETY: a WQE is never empty, so the limit is not 0, and only an inline doorbell
                // has such a limit.
                unsafe {
                    let doorbell = self.doorbell_state.inline.unwrap_unchecked();
                    self.copy(doorbell, self.producer, half, threads);
                }
                return true;
            }
        } else if offset == self.doorbell_state.rung {
            return true;
        }
        if let Some(doorbell) = self.doorbell_state.inline {
            self.ring_plain(doorbell, self.producer, half);
            return true;
        }
        let Some((doorbell, lock)) = self.doorbell_state.shared_inline else { return false };
        // SAFETY: the queue keeps the lock.
        let lock = unsafe { lock.as_ref() };
        // A record of 0 may be the trace of a reset.
        if doorbell.record.load() != 0
            && let Some(mut half) = lock.try_lock()
        {
            self.ring_plain(doorbell, self.producer, &mut half);
            lock.unlock(half);
            return true;
        }
        cold();
        false
    }

    #[inline(always)]
    fn ring_direct(&mut self, doorbell: Doorbell, end: Producer, half: &mut Half) {
        let rung = self.doorbell_state.rung;
        match end.offset - rung <= doorbell.register.copy_limit() && end.last == rung {
            // SAFETY: that was just checked.
            true => unsafe { self.copy(doorbell, end, half, Threads::Any) },
            false => self.ring_plain(doorbell, end, half),
        }
    }

    /// # Safety
    /// The WQE before `end` must be the only new one, and within the register's limit.
    #[inline(always)]
    unsafe fn copy(
        &mut self,
        doorbell: Doorbell,
        end: Producer,
        half: &mut Half,
        threads: Threads,
    ) {
        self.publish(end, doorbell.record);
        // SAFETY: passed on to the caller.
        unsafe {
            doorbell.register.copy(half, self.ring, end.last, end.offset - end.last, threads)
        };
    }

    #[inline(always)]
    fn ring_plain(&mut self, doorbell: Doorbell, end: Producer, half: &mut Half) {
        self.publish(end, doorbell.record);
        doorbell.register.ring(half, self.ring, end.last);
    }

    #[inline(always)]
    fn note_rung(&mut self, end: Producer) {
        self.doorbell_state.rung = end.offset;
        self.doorbell_state.doorbells += 1;
        // The poller must have the requests before the device can complete them.
        self.queue().set_head(end.seq);
    }

    #[inline(always)]
    fn publish(&mut self, end: Producer, record: DoorbellRecord) {
        self.note_rung(end);
        record.publish(Be32::new(counter(end.offset).into()));
    }

    /// As [`SendQueue::ring`], in every case. There must be a new request.
    #[inline(always)]
    pub(crate) fn ring_all(&mut self, half: &mut Half) -> Result<(), Rejected> {
        match self.doorbell_state.is_bare {
            true => self.ring_to(self.producer, half),
            false if self.doorbell_state.tracer.is_none() => self.ring_locked(self.producer, half),
            false => self.ring_until(self.seq(), half),
        }
    }

    /// Rings for the requests before `seq` that have not been rung.
    #[inline(never)]
    pub(crate) fn ring_until(&mut self, seq: u64, half: &mut Half) -> Result<(), Rejected> {
        let first = self.queue().head();
        if first == seq {
            return Ok(());
        }
        let end = self.walk(first, seq);
        self.ring_locked(end, half)
    }

    /// As [`SendQueue::ring_to`], under the register's lock if it has one.
    #[inline(always)]
    fn ring_locked(&mut self, end: Producer, half: &mut Half) -> Result<(), Rejected> {
        // SAFETY: the queue keeps the lock, and ringing does not replace it.
        let lock = self.doorbell_state.lock.as_ref().map(|lock| unsafe { &*Arc::as_ptr(lock) });
        let mut shared = lock.map(RegisterLock::lock);
        let result = self.ring_to(end, shared.as_mut().unwrap_or(half));
        lock.zip(shared).into_iter().for_each(|(lock, half)| lock.unlock(half));
        result
    }

    #[inline(always)]
    fn ring_to(&mut self, end: Producer, half: &mut Half) -> Result<(), Rejected> {
        let (first, offset) = (self.queue().head(), self.doorbell_state.rung);
        match &mut self.doorbell_state.backend {
            SendBackend::Verbs(_) => self.note_rung(end),
            // After a reset the device would run the ring's old WQEs again.
            SendBackend::Direct(doorbell)
                if doorbell.record.load() == 0 && counter(offset) != 0 =>
            {
                self.note_rung(end);
                return Err(Rejected { seq: first, errno: Rejected::RESET });
            }
            &mut SendBackend::Direct(doorbell) => self.ring_direct(doorbell, end, half),
        }
        match &mut self.doorbell_state.backend {
            SendBackend::Verbs(translator) => translator.post(offset..end.offset, first..end.seq),
            SendBackend::Direct(_) => Ok(()),
        }
    }

    /// Finds where the requests from `first` to `seq` end, and shows them to the tracer. If the
    /// tracer panics, the next doorbell walks them again.
    fn walk(&mut self, first: u64, seq: u64) -> Producer {
        let offset = self.doorbell_state.rung;
        let mut end = Producer { seq, offset, ..self.producer };
        for _ in first..seq {
            let trace = self.doorbell_state.tracer.is_some().then(|| self.trace(end.offset));
            if let Some((tracer, trace)) = self.doorbell_state.tracer.as_mut().zip(trace) {
                tracer(&trace);
            }
            (end.last, end.offset) = (end.offset, self.after(end.offset));
        }
        end
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<WqeTrace>>) {
        self.doorbell_state.choose_path(tracer);
    }

    pub(crate) fn has_blueflame(&self) -> bool {
        self.doorbell_state.doorbell().is_some_and(|doorbell| doorbell.register.copy_limit() != 0)
    }
}
