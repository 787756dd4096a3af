//! Keeping registered every region that an mkey may map.
//!
//! An mkey names its regions by their lkeys. If a region were deregistered, the device could reuse
//! its lkey for other memory, which the mkey would then expose. So a region is released only once a
//! later UMR on the mkey is known to have succeeded.

use std::sync::{Arc, Weak};

use crate::error::PostError;
use crate::memory::Registration;
use crate::queue::WorkQueue;
use crate::sys::Mkey;

pub(super) struct Mappings {
    /// `None` only during the drop.
    handle: Option<Mkey>,
    /// The posted mappings, oldest first. The device has one of these, or no mapping.
    posted: Vec<Mapping>,
}

struct Mapping {
    _regions: Vec<Arc<Registration>>,
    queue: Weak<WorkQueue>,
    seq: u64,
    /// The queue's error counts when the UMR was posted.
    errors: (u64, u64),
}

impl Mapping {
    fn has_succeeded(&self) -> bool {
        // An error is counted before its request is retired.
        let succeeded =
            |queue: Arc<WorkQueue>| queue.tail() > self.seq && queue.errors() == self.errors;
        self.queue.upgrade().is_some_and(succeeded)
    }
}

impl Mappings {
    pub(super) fn new(handle: Mkey) -> Self {
        Self { handle: Some(handle), posted: Vec::new() }
    }

    pub(super) fn handle(&self) -> &Mkey {
        self.handle.as_ref().expect("only `drop` takes the handle")
    }

    /// Refuses a UMR while another queue has one outstanding, as the two could run in any order.
    pub(super) fn check_queue(&self, queue: &Arc<WorkQueue>) -> Result<(), PostError> {
        if let Some(last) = self.posted.last()
            && let Some(other) = last.queue.upgrade()
            && !Arc::ptr_eq(&other, queue)
            && other.tail() <= last.seq
        {
            let why = "a request on this key is outstanding on another QP: drain that first";
            return Err(PostError::Invalid(why));
        }
        Ok(())
    }

    /// Records the UMR at `seq`, whose doorbell has not been rung yet.
    pub(super) fn push(
        &mut self,
        queue: &Arc<WorkQueue>,
        seq: u64,
        regions: Vec<Arc<Registration>>,
    ) {
        self.release_replaced();
        let (queue, errors) = (Arc::downgrade(queue), queue.errors());
        self.posted.push(Mapping { _regions: regions, queue, seq, errors });
    }

    pub(super) fn release_replaced(&mut self) {
        if let Some(current) = self.posted.iter().rposition(Mapping::has_succeeded) {
            self.posted.drain(..current);
        }
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        if self.handle.take().is_some_and(|handle| !handle.destroy()) {
            // The device may still reach the regions through the mkey.
            std::mem::forget(std::mem::take(&mut self.posted));
        }
    }
}
