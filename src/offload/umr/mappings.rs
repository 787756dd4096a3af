//! Keeping registered whatever a key may map.
//!
//! A key names its regions by their local keys. Were one freed, the device could give its number to
//! other memory, which the key would then expose. So a region is let go only once a later request
//! on the key is known to have succeeded.

use std::sync::{Arc, Weak};

use crate::error::PostError;
use crate::memory::Registration;
use crate::queue::WorkQueue;
use crate::sys::KeyHandle;

pub(super) struct Mappings {
    /// Present until the drop.
    handle: Option<KeyHandle>,
    /// Oldest first. The device has any one of these, or none.
    posted: Vec<Mapping>,
}

struct Mapping {
    _regions: Vec<Arc<Registration>>,
    queue: Weak<WorkQueue>,
    seq: u64,
    /// The queue's count of errors when it was posted.
    errors: (u64, u64),
}

impl Mapping {
    fn has_succeeded(&self) -> bool {
        // An error is counted before its request is retired.
        let is_clean =
            |queue: Arc<WorkQueue>| queue.tail() > self.seq && queue.errors() == self.errors;
        self.queue.upgrade().is_some_and(is_clean)
    }
}

impl Mappings {
    pub(super) fn new(handle: KeyHandle) -> Self {
        Self { handle: Some(handle), posted: Vec::new() }
    }

    pub(super) fn handle(&self) -> &KeyHandle {
        self.handle.as_ref().expect("only `drop` takes the handle")
    }

    /// Requests on two queues may run in any order, so a key must be with one at a time.
    pub(super) fn check_turn(&self, queue: &Arc<WorkQueue>) -> Result<(), PostError> {
        let last = self.posted.last().and_then(|last| Some((last.queue.upgrade()?, last.seq)));
        match last {
            Some((other, seq)) if !Arc::ptr_eq(&other, queue) && other.tail() <= seq => {
                Err(PostError::Invalid(
                    "a request on this key is outstanding on another QP: drain that first",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Notes the request at `seq`, which has not been rung yet.
    pub(super) fn push(
        &mut self,
        queue: &Arc<WorkQueue>,
        seq: u64,
        regions: Vec<Arc<Registration>>,
    ) {
        self.settle();
        let (queue, errors) = (Arc::downgrade(queue), queue.errors());
        self.posted.push(Mapping { _regions: regions, queue, seq, errors });
    }

    pub(super) fn settle(&mut self) {
        if let Some(current) = self.posted.iter().rposition(Mapping::has_succeeded) {
            self.posted.drain(..current);
        }
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        if self.handle.take().is_some_and(|handle| !handle.destroy()) {
            // The device may still reach the regions through the key.
            std::mem::forget(std::mem::take(&mut self.posted));
        }
    }
}
