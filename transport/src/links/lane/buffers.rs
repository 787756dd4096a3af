//! A pool of registered buffers that shrinks again.

use mlx5_direct::{Buffer, Error, Pool, PostRecv};

use crate::hint::cold;

pub(crate) struct Buffers {
    pool: Pool,
    /// How many more buffers are in use than at the last shrink, and the most since then.
    taken: isize,
    peak: isize,
    /// Why growing has failed. Each try takes system calls, so the next waits for a tick.
    pub(crate) starved: Option<Error>,
}

impl Buffers {
    pub(crate) fn new(pool: Pool) -> Self {
        Self { pool, taken: 0, peak: 0, starved: None }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self) -> Option<Buffer> {
        let buffer = match self.starved {
            None => self.pool.get().map_err(|error| self.starved = Some(error)).ok()?,
            Some(_) => self.get_free()?,
        };
        self.taken += 1;
        if self.taken > self.peak {
            cold();
            self.peak = self.taken;
        }
        Some(buffer)
    }

    /// Fills a receive queue, and leaves one buffer in which to deliver queued messages. Returns
    /// whether the queue is full.
    #[inline]
    pub(crate) fn refill<Q: PostRecv>(
        &mut self,
        queue: &mut Q,
        free: impl Fn(&Q) -> usize,
    ) -> bool {
        while let wanted @ 1.. = free(queue) {
            // The second grows the pool if it must.
            let (Some(spare), next) = (self.get(), self.get()) else { return false };
            next.into_iter().for_each(|next| self.put(next));
            let posted = queue.refill_from(&mut self.pool, wanted).unwrap_or(0);
            self.taken += posted as isize;
            self.peak = self.peak.max(self.taken);
            self.put(spare);
            if posted == 0 {
                return false;
            }
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn get_free(&mut self) -> Option<Buffer> {
        self.pool.try_get()
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, buffer: Buffer) {
        self.taken -= 1;
        self.pool.put(buffer);
    }

    /// Frees what has not been needed since the last call.
    pub(crate) fn shrink(&mut self) {
        self.pool.shrink((self.peak - self.taken).max(1) as usize);
        (self.taken, self.peak) = (0, 0);
    }
}
