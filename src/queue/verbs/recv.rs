//! Receives on verbs, where each entry of the ring is a work request and its list.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use super::{MAX_LIST, Rejected, WrId, unsupported};
use crate::error::Result;
use crate::hw::{Ring, Segment};
use crate::memory::{Memory, Sge};
use crate::queue::entries::Entries;
use crate::queue::{RecvBackend, RecvLayout};
use crate::sys::verbs::*;
use crate::sys::{Qp, Srq};
use crate::util::lock;

enum Queue {
    Qp(Arc<Qp>, PostRecv<ibv_qp>),
    Srq(Arc<Srq>, PostRecv<ibv_srq>),
}

pub(crate) struct RecvTranslator {
    queue: Queue,
    /// Whether the QP has been reset, while another thread can do that. No provider allows a reset
    /// and a post at once.
    pub(crate) stopped: Option<Arc<Mutex<bool>>>,
    _ring: Memory,
}

impl RecvTranslator {
    /// Where an entry's list starts.
    pub(in crate::queue) const LIST_OFFSET: usize = size_of::<ibv_recv_wr>();

    pub(crate) fn for_qp(
        qp: &Arc<Qp>,
        depth: usize,
        sges: usize,
    ) -> Result<(RecvLayout, RecvBackend)> {
        let post = qp
            .spec
            .pd
            .context
            .operations()
            .post_recv
            .ok_or_else(|| unsupported("ibv_post_recv"))?;
        Self::with_ring(Queue::Qp(qp.clone(), post), depth, sges)
    }

    pub(crate) fn for_srq(
        srq: &Arc<Srq>,
        depth: usize,
        sges: usize,
    ) -> Result<(RecvLayout, RecvBackend)> {
        let post = srq
            .pd
            .context
            .operations()
            .post_srq_recv
            .ok_or_else(|| unsupported("ibv_post_srq_recv"))?;
        Self::with_ring(Queue::Srq(srq.clone(), post), depth + 1, sges)
    }

    fn with_ring(queue: Queue, entries: usize, sges: usize) -> Result<(RecvLayout, RecvBackend)> {
        let linked = matches!(queue, Queue::Srq(..));
        let (entries, stride) = (
            entries.next_power_of_two(),
            (Self::LIST_OFFSET + sges * size_of::<ibv_sge>()).next_power_of_two(),
        );
        let memory = Memory::zeroed(entries * stride)?;
        // SAFETY: the translator keeps the memory, and its queue keeps the translator.
        let ring = unsafe { Ring::new(memory.ptr().as_ptr(), memory.len()) }
            .expect("fresh pages are aligned");
        for entry in 0..entries {
            let request = ibv_recv_wr {
                wr_id: WrId::receive(entry).0,
                next: ring.at((entry + 1) * stride).cast(),
                sg_list: ring.at(entry * stride + Self::LIST_OFFSET).cast(),
                num_sge: 0,
            };
            // SAFETY: the entry is inside the ring, and aligned.
            unsafe { ring.at(entry * stride).cast::<ibv_recv_wr>().write(request) };
        }
        let translator = Self { queue, stopped: None, _ring: memory };
        Ok((RecvLayout { ring, stride, linked, sges }, RecvBackend::Verbs(Box::new(translator))))
    }

    /// Posts the entries of the receives `new`.
    #[inline(always)]
    pub(in crate::queue) fn post(
        &mut self,
        entries: &Entries,
        mut new: Range<u64>,
    ) -> Result<(), Rejected> {
        let stopped = self.stopped.as_deref().map(lock);
        let at = |seq| request(entries.list(entries.of(seq)));
        while !new.is_empty() && stopped.as_deref() != Some(&true) {
            let list = new.start..new.end.min(new.start + MAX_LIST as u64);
            let (first, last, mut bad) = (at(list.start), at(list.end - 1), ptr::null_mut());
            // SAFETY: the requests are linked in order, the queue is live, and whoever pushed the
            // entries vouched for their memory.
            let errno = unsafe {
                let next = (&raw mut (*last).next).replace(ptr::null_mut());
                let errno = match &self.queue {
                    Queue::Qp(qp, post) => post(qp.as_ptr(), first, &mut bad),
                    Queue::Srq(srq, post) => post(srq.as_ptr(), first, &mut bad),
                };
                (*last).next = next;
                errno
            };
            if errno != 0 {
                let seq = list.clone().find(|&seq| at(seq) == bad).unwrap_or(list.start);
                return Err(Rejected { seq, errno });
            }
            new.start = list.end;
        }
        Ok(())
    }
}

/// The work request before an entry's list.
#[inline(always)]
fn request(list: *mut Segment) -> *mut ibv_recv_wr {
    list.wrapping_byte_sub(RecvTranslator::LIST_OFFSET).cast()
}

/// Fills the entry whose list is at `to`. On an SRQ, `next` is the list of the entry that follows
/// it.
///
/// # Safety
/// The entry must be free, and have room for the list.
#[inline(always)]
pub(in crate::queue) unsafe fn write_receive(
    to: *mut Segment,
    list: impl Iterator<Item = Sge>,
    next: Option<*mut Segment>,
) {
    let mut count = 0;
    // SAFETY: passed on to the caller.
    unsafe {
        for Sge { addr, len, lkey } in list {
            to.cast::<ibv_sge>().add(count).write(ibv_sge { addr, length: len, lkey });
            count += 1;
        }
        (*request(to)).num_sge = count as i32;
        if let Some(next) = next {
            (*request(to)).next = request(next);
        }
    }
}
