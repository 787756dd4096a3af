//! Handing new WQEs to the device. A lone WQE that fits is copied, and otherwise 8 bytes are written.

#![allow(unsafe_code)]

use mlx5_hwdefs::Be32;

use super::send::{Producer, counter};
use super::verbs::{Rejected, SendTranslator};
use super::{SendQueue, Tracer, WqeTrace};
use crate::hw::{DoorbellRecord, Half, Register, Threads};

/// Where an mlx5 send queue is rung.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    pub(crate) record: DoorbellRecord,
    pub(crate) register: Register,
}

pub(crate) enum Ringer {
    Direct(Doorbell),
    Verbs(Box<SendTranslator>),
}

/// How a queue is rung, and how far it has been.
pub(super) struct Ringing {
    /// The producer's offset at the last doorbell.
    pub(super) rung: usize,
    pub(super) doorbells: u64,
    /// The doorbell, unless ringing takes a call: to verbs, or to a tracer.
    inline: Option<Doorbell>,
    /// The longest WQE that BlueFlame takes there, or 0.
    copy_limit: usize,
    ringer: Ringer,
    tracer: Option<Tracer<WqeTrace>>,
}

impl Ringing {
    pub(super) fn new(ringer: Ringer) -> Self {
        let mut ringing =
            Self { rung: 0, doorbells: 0, inline: None, copy_limit: 0, ringer, tracer: None };
        ringing.set_tracer(None);
        ringing
    }

    fn doorbell(&self) -> Option<Doorbell> {
        if let Ringer::Direct(doorbell) = self.ringer { Some(doorbell) } else { None }
    }

    fn set_tracer(&mut self, tracer: Option<Tracer<WqeTrace>>) {
        self.inline = self.doorbell().filter(|_| tracer.is_none());
        self.copy_limit = self.inline.map_or(0, |doorbell| doorbell.register.copy_limit());
        // Last, since dropping the old one may panic.
        self.tracer = tracer;
    }
}

impl SendQueue {
    /// Hands the device every request posted since the last call, unless that takes a call to
    /// [`SendQueue::ring_all`]. Gives whether it is done.
    #[inline(always)]
    pub(crate) fn ring(&mut self, half: &mut Half, threads: Threads) -> bool {
        let Producer { offset, last, .. } = self.producer;
        if last == self.ringing.rung {
            if offset - last <= self.ringing.copy_limit {
                // SAFETY: a WQE has bytes, so the limit is not 0, and is that of the doorbell.
                unsafe {
                    self.copy(self.ringing.inline.unwrap_unchecked(), self.producer, half, threads)
                };
                return true;
            }
        } else if offset == self.ringing.rung {
            return true;
        }
        let Some(doorbell) = self.ringing.inline else { return false };
        self.announce(doorbell, self.producer, half);
        true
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
    fn announce(&mut self, doorbell: Doorbell, end: Producer, half: &mut Half) {
        self.publish(end, doorbell.record);
        doorbell.register.ring(half, self.ring, end.last);
    }

    #[inline(always)]
    fn note_rung(&mut self, end: Producer) {
        self.ringing.rung = end.offset;
        self.ringing.doorbells += 1;
        // The poller must have the requests before the device can complete them.
        self.queue().set_head(end.seq);
    }

    #[inline(always)]
    fn publish(&mut self, end: Producer, record: DoorbellRecord) {
        self.note_rung(end);
        record.publish(Be32::new(counter(end.offset).into()));
    }

    /// As [`SendQueue::ring`], where that takes a call.
    #[inline(always)]
    pub(crate) fn ring_all(&mut self, half: &mut Half) -> Result<(), Rejected> {
        match self.ringing.tracer {
            None => self.hand_over(self.producer, half),
            Some(_) => self.ring_until(self.seq(), half),
        }
    }

    /// Hands the device the requests before `seq` that it lacks.
    pub(crate) fn ring_until(&mut self, seq: u64, half: &mut Half) -> Result<(), Rejected> {
        let end = self.walk(self.queue().head(), seq);
        self.hand_over(end, half)
    }

    #[inline(always)]
    fn hand_over(&mut self, end: Producer, half: &mut Half) -> Result<(), Rejected> {
        let (first, offset) = (self.queue().head(), self.ringing.rung);
        match &mut self.ringing.ringer {
            _ if first == end.seq => {}
            Ringer::Verbs(_) => self.note_rung(end),
            &mut Ringer::Direct(doorbell) => {
                match end.last == offset && end.offset - offset <= doorbell.register.copy_limit() {
                    // SAFETY: that was just checked.
                    true => unsafe { self.copy(doorbell, end, half, Threads::Any) },
                    false => self.announce(doorbell, end, half),
                }
            }
        }
        match &mut self.ringing.ringer {
            Ringer::Verbs(translator) => translator.post(offset..end.offset, first..end.seq),
            Ringer::Direct(_) => Ok(()),
        }
    }

    /// Finds where the requests from `first` to `seq` end, and shows them to the tracer. That may
    /// panic, and then all this is done again.
    fn walk(&mut self, first: u64, seq: u64) -> Producer {
        let offset = self.ringing.rung;
        let mut end = Producer { seq, offset, ..self.producer };
        for _ in first..seq {
            let trace = self.ringing.tracer.is_some().then(|| self.trace(end.offset));
            if let Some((tracer, trace)) = self.ringing.tracer.as_mut().zip(trace) {
                tracer(&trace);
            }
            (end.last, end.offset) = (end.offset, self.after(end.offset));
        }
        end
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<WqeTrace>>) {
        self.ringing.set_tracer(tracer);
    }

    pub(crate) fn has_blueflame(&self) -> bool {
        self.ringing.doorbell().is_some_and(|doorbell| doorbell.register.copy_limit() != 0)
    }
}
