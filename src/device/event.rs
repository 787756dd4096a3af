//! Asynchronous events.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use crate::error::{Error, Result};
use crate::sys::os::Notifier;
use crate::sys::verbs::*;
use crate::sys::{Context, RawEvent, os};
use crate::util::{Deadline, lock};

/// The most unread events that are kept while a QP's teardown waits for its own event.
const BACKLOG: usize = 4096;

/// How long a teardown waits for its QP's last WQE. The device has already carried out the move to
/// the error state, so only the event is still on its way.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(100);

/// Identifies a CQ or an SRQ in an [`Event`], for as long as that queue lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub(crate) usize);

/// An asynchronous event of a device, a port or a queue, as `struct ibv_async_event`.
#[doc(alias("ibv_async_event", "ibv_event_type"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The device has failed. Drop every object of the device, and open the device again.
    DeviceFailed,
    /// This port became active.
    PortActive(u8),
    /// This port lost its link.
    PortDown(u8),
    /// This port's LID, GIDs, P_Keys or subnet manager changed, so addresses may be stale.
    PortChanged(u8),
    /// The QP of this number failed in a way that no completion can report.
    QpFailed(u32),
    /// The QP of this number failed on an invalid request from its peer.
    QpInvalidRequest(u32),
    /// The QP of this number failed because its peer violated an MR's range or access flags.
    QpAccessViolation(u32),
    /// The failed QP of this number will consume no more entries of its SRQ.
    QpLastWqeReached(u32),
    /// This CQ overran or failed, and delivers no more completions.
    CqFailed(QueueId),
    /// This SRQ failed.
    SrqFailed(QueueId),
    /// This SRQ fell below its [limit](crate::SharedReceiveQueue::set_limit).
    SrqLimitReached(QueueId),
    /// Another event, by its value in `enum ibv_event_type`. A later release may name it.
    Other(u32),
}

impl Event {
    fn new(RawEvent { kind, element, qpn }: RawEvent) -> Self {
        let (port, queue) = (element as u8, QueueId(element));
        match kind {
            IBV_EVENT_DEVICE_FATAL => Self::DeviceFailed,
            IBV_EVENT_PORT_ACTIVE => Self::PortActive(port),
            IBV_EVENT_PORT_ERR => Self::PortDown(port),
            IBV_EVENT_LID_CHANGE
            | IBV_EVENT_PKEY_CHANGE
            | IBV_EVENT_SM_CHANGE
            | IBV_EVENT_CLIENT_REREGISTER
            | IBV_EVENT_GID_CHANGE => Self::PortChanged(port),
            IBV_EVENT_QP_FATAL => Self::QpFailed(qpn),
            IBV_EVENT_QP_REQ_ERR => Self::QpInvalidRequest(qpn),
            IBV_EVENT_QP_ACCESS_ERR => Self::QpAccessViolation(qpn),
            IBV_EVENT_QP_LAST_WQE_REACHED => Self::QpLastWqeReached(qpn),
            IBV_EVENT_CQ_ERR => Self::CqFailed(queue),
            IBV_EVENT_SRQ_ERR => Self::SrqFailed(queue),
            IBV_EVENT_SRQ_LIMIT_REACHED => Self::SrqLimitReached(queue),
            other => Self::Other(other),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DeviceFailed => f.write_str("the device failed"),
            Self::PortActive(port) => write!(f, "port {port} is active"),
            Self::PortDown(port) => write!(f, "port {port} is down"),
            Self::PortChanged(port) => write!(f, "the addresses of port {port} changed"),
            Self::QpFailed(qpn) => write!(f, "QP {qpn:#x} failed"),
            Self::QpInvalidRequest(qpn) => write!(f, "QP {qpn:#x} got an invalid request"),
            Self::QpAccessViolation(qpn) => {
                write!(f, "QP {qpn:#x} refused its peer's memory access")
            }
            Self::QpLastWqeReached(qpn) => write!(f, "QP {qpn:#x} took its last SRQ entry"),
            Self::CqFailed(_) => f.write_str("a CQ overran or failed"),
            Self::SrqFailed(_) => f.write_str("an SRQ failed"),
            Self::SrqLimitReached(_) => f.write_str("an SRQ fell below its limit"),
            Self::Other(kind) => write!(f, "asynchronous event {kind}"),
        }
    }
}

/// A context's events. The application and a QP's teardown both need events, so each reader records
/// what it reads for the other.
pub(crate) struct Events {
    context: Arc<Context>,
    notifier: OnceLock<Notifier>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unread: VecDeque<Event>,
    /// QPs that have reached their last WQE and have not been reset since.
    last_wqe_reached: BTreeSet<u32>,
    /// Whether a teardown has waited in vain, and no QP has reached its last WQE since. The device
    /// has then stopped, or its provider never raises the event.
    is_silent: bool,
    has_failed: bool,
    port_events: u64,
}

impl Events {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, notifier: OnceLock::new(), state: Mutex::default() }
    }

    fn notifier(&self) -> io::Result<&Notifier> {
        if let Some(notifier) = self.notifier.get() {
            return Ok(notifier);
        }
        let notifier = Notifier::new(self.context.async_fd())?;
        Ok(self.notifier.get_or_init(|| notifier))
    }

    pub(crate) fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.notifier().map(Notifier::as_fd).map_err(|error| Error::os("watch for events", error))
    }

    /// Reads every event that the kernel has, and then calls `pick` on the state.
    fn take<T>(&self, pick: impl FnOnce(&mut State) -> T) -> io::Result<T> {
        let (notifier, mut state) = (self.notifier()?, lock(&self.state));
        loop {
            let event = match self.context.next_event() {
                Ok(Some(event)) => Event::new(event),
                // A removed device fails every read that follows the event of its removal.
                Err(error) if state.unread.is_empty() => return Err(error),
                _ => break,
            };
            // No teardown waits on an adopted context, so nothing would remove the entry.
            if let Event::QpLastWqeReached(qpn) = event
                && !self.context.is_adopted()
            {
                state.last_wqe_reached.insert(qpn);
                state.is_silent = false;
            }
            state.has_failed |= event == Event::DeviceFailed;
            if let Event::PortActive(_) | Event::PortDown(_) | Event::PortChanged(_) = event {
                state.port_events += 1;
            }
            if state.unread.len() == BACKLOG {
                state.unread.pop_front();
            }
            state.unread.push_back(event);
        }
        let picked = pick(&mut state);
        if state.unread.is_empty() {
            notifier.clear()
        } else {
            notifier.wake()
        }
        Ok(picked)
    }

    pub(crate) fn next(&self, timeout: Duration) -> Result<Option<Event>> {
        let deadline = Deadline::after(timeout);
        let failed = |error| Error::os("read an event", error);
        loop {
            match (self.take(|state| state.unread.pop_front()).map_err(failed)?, deadline.left()) {
                (None, Some(left)) => os::sleep_on(self.fd()?, left).map_err(failed)?,
                (event, _) => return Ok(event),
            }
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        let _ = self.take(|_| ());
        lock(&self.state).has_failed
    }

    pub(crate) fn port_events(&self) -> u64 {
        lock(&self.state).port_events
    }

    /// Waits until a failed QP consumes no more SRQ entries. No peer can delay this wait.
    ///
    /// Safety does not rest on the wait, since a reset follows. Without the event, the buffer of a
    /// message that was half received may stay posted until the SRQ is dropped.
    pub(crate) fn await_last_wqe(&self, qpn: u32) {
        // Another thread may read the event, so the wait checks again at this interval.
        const TICK: Duration = Duration::from_millis(1);
        if self.context.is_adopted() {
            // Only the owner of an adopted context may read its events.
            return std::thread::sleep(TICK);
        }
        let timeout = if lock(&self.state).is_silent { TICK } else { LAST_WQE_TIMEOUT };
        let deadline = Deadline::after(timeout);
        let is_over = |state: &mut State| {
            state.unread.retain(|&event| event != Event::QpLastWqeReached(qpn));
            if state.last_wqe_reached.remove(&qpn) || state.has_failed {
                return true;
            }
            let is_late = deadline.left().is_none();
            state.is_silent |= is_late;
            is_late
        };
        while matches!(self.take(is_over), Ok(false))
            && os::sleep_on(self.context.async_fd(), TICK).is_ok()
        {}
    }
}
