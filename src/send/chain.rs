//! Posting several requests, all or none.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::queue::{Cursor, SendQueue, SendRing};
use super::wqe::Poster;
use crate::{Buffer, Refused};

/// A QP inside [`chain`](crate::QueuePair::chain), with the same operations.
pub struct Chain<'q, T> {
    cursor: &'q mut Cursor,
    queue: &'q SendRing,
    after: u64,
    transport: PhantomData<T>,
}

impl<T> Chain<'_, T> {
    #[inline(always)]
    pub(super) fn poster(&mut self) -> Poster<'_> {
        Poster { cursor: self.cursor, queue: self.queue, chained_after: Some(self.after) }
    }
}

impl<T> fmt::Debug for Chain<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").field("qpn", &self.queue.qpn).finish_non_exhaustive()
    }
}

/// A copy of the cursor, which the compiler can keep in registers. Dropped, it undoes the chain.
struct Draft<'q> {
    cursor: Cursor,
    committed: &'q mut Cursor,
    queue: &'q SendRing,
}

impl Drop for Draft<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        undo(self.queue, self.committed, self.cursor.position, self.cursor.limit);
    }
}

impl SendQueue {
    #[inline(always)]
    pub(crate) fn chain<T, V>(
        &mut self,
        build: impl FnOnce(&mut Chain<'_, T>) -> Result<V, Refused>,
    ) -> Result<V, Refused> {
        let (queue, start) = (&self.ring, self.cursor);
        queue.check_state()?;
        let mut draft = Draft { cursor: start, committed: &mut self.cursor, queue };
        let result = build(&mut Chain {
            cursor: &mut draft.cursor,
            queue,
            after: start.signaled_end,
            transport: PhantomData,
        });
        let end = ManuallyDrop::new(draft).cursor;
        match result {
            Ok(value) => {
                self.cursor = end;
                Ok(value)
            }
            Err(refused) => {
                Err(refused.after(undo(queue, &mut self.cursor, end.position, end.limit)))
            }
        }
    }
}

/// Takes back the requests from `committed` to `end`, and gives their buffers as one list.
#[cold]
#[inline(never)]
fn undo(queue: &SendRing, committed: &mut Cursor, end: u64, limit: u64) -> Option<Buffer> {
    let ledger = queue.ledger();
    committed.limit = queue.window.shrink(committed.position, limit);
    if ledger.borrowing_until().is_some_and(|until| until > committed.position) {
        ledger.borrow_until(committed.position);
    }
    (committed.position..end).rev().fold(None, |later, position| {
        // SAFETY: the request was never rung, so its slot is still the poster's.
        Buffer::join(unsafe { ledger.take_buffer(position, ledger.tag(position)) }, later)
    })
}
