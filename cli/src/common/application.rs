//! Queues on which the NIC runs cross-channel chains.

use std::ffi::c_void;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use mlx5_direct::{CompletionQueue, CqBuilder, QpBuilder, QueuePair, Rc};

pub(crate) struct Set {
    pub(crate) worker: QueuePair<Rc>,
    pub(crate) management: QueuePair<Rc>,
    pub(crate) departures: CompletionQueue,
    pub(crate) arrivals: CompletionQueue,
}

/// The NIC runs chains only on adopted queues. Where every QP has the rights, it does not matter who
/// makes them, so an idle set of the driver's own stands in for an application's.
#[derive(Default)]
pub(crate) struct Application(Option<Set>);

impl Application {
    /// Keeps `set`, which must be unused, and gives the same queues as adopted ones. Those must be
    /// dropped first.
    #[allow(unsafe_code)]
    pub(crate) fn lend(
        &mut self,
        set: Set,
        cq: &CqBuilder,
        worker: impl Fn(&CompletionQueue, &CompletionQueue) -> QpBuilder<Rc>,
        management: impl Fn(&CompletionQueue) -> QpBuilder<Rc>,
    ) -> Result<Set> {
        let set = self.0.insert(set);
        let raw = |pointer: *mut c_void| NonNull::new(pointer).context("a queue has no handle");
        let granted = |qp: QpBuilder<Rc>| qp.scatter_to_cqe(false).cross_channel_rights(true);
        // SAFETY: the queues are fresh and have no scatter-to-CQE. Their first handles are never
        // used again, and are dropped after the adopted ones.
        unsafe {
            let departures = cq.clone().adopt(raw(set.departures.as_raw())?)?;
            let arrivals = cq.clone().adopt(raw(set.arrivals.as_raw())?)?;
            Ok(Set {
                worker: granted(worker(&departures, &arrivals)).adopt(raw(set.worker.as_raw())?)?,
                management: granted(management(&departures))
                    .adopt(raw(set.management.as_raw())?)?,
                departures,
                arrivals,
            })
        }
    }
}
