//! The settings of a worker.

use std::sync::Arc;
use std::time::Duration;

use mlx5_direct::Route;

use super::budget::{Budget, PACKET_OVERHEAD};
use super::protocol::timer::Timers;
use super::wire::MIN_PACKET;
use super::wire::address::{Link, Links};
use super::wire::id::MAX_ENDPOINTS;
use super::wire::packet::MAX_WINDOW;
use crate::error::{Result, within};

/// Settings for a [`Worker`](super::Worker).
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    pub(super) links: Links,
    pub(super) route: Route,
    timeout: Duration,
    retransmit_after: Duration,
    keep_alive: bool,
    pub(super) window: usize,
    pub(super) headroom: usize,
    pub(super) packet_size: usize,
    pub(super) max_rc: usize,
    pub(super) max_endpoints: usize,
    pub(super) max_pending: usize,
    pub(super) send_depth: usize,
    pub(super) recv_depth: usize,
    pub(super) dc_initiators: usize,
    memory_budget: usize,
    max_copied: usize,
}

impl Default for WorkerBuilder {
    fn default() -> Self {
        Self {
            links: Links::of(&Link::ALL),
            route: Route::new(),
            timeout: Duration::from_secs(30),
            retransmit_after: Duration::from_millis(10),
            keep_alive: true,
            window: 64,
            headroom: 0,
            packet_size: 4096,
            max_rc: 64,
            max_endpoints: 65536,
            max_pending: 16384,
            send_depth: 128,
            recv_depth: 256,
            dc_initiators: 8,
            memory_budget: 256 << 20,
            max_copied: usize::MAX,
        }
    }
}

impl WorkerBuilder {
    /// Sets the links that endpoints may use. By default, all that the device has.
    pub fn links(self, links: &[Link]) -> Self {
        Self { links: Links::of(links), ..self }
    }

    /// Sets the worker's port, source GID and quality of service.
    pub fn route(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// Sets how long a peer may leave probes unanswered before its endpoint ends, on every link. RC
    /// and DC spread the device's seven retries over this time. Default 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the shortest wait for an acknowledgement. A longer round trip lengthens the wait, and
    /// each retransmission doubles it, up to a sixteenth of the time-out. Default 10 ms.
    pub fn retransmit_after(self, retransmit_after: Duration) -> Self {
        Self { retransmit_after, ..self }
    }

    /// Sets whether to probe idle peers too. If not, a peer times out only while an answer is due.
    /// Default on.
    pub fn keep_alive(self, keep_alive: bool) -> Self {
        Self { keep_alive, ..self }
    }

    /// Sets the credits of each endpoint: the packets that it may send before its peer has handled
    /// the first. The smaller of the two sides' windows applies, and RC and DC endpoints get less
    /// once the [budget](Self::memory_budget) runs short. Up to 1024; default 64.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Sets the number of free bytes before each received payload, for a handler that
    /// [keeps](super::Message::keep) the buffer to prepend to. Default 0.
    pub fn headroom(self, headroom: usize) -> Self {
        Self { headroom, ..self }
    }

    /// Sets the longest packet, with its 24 bytes of header. UD is also limited to the MTU. From
    /// 256 bytes to 1 MiB; default 4096.
    pub fn packet_size(self, packet_size: usize) -> Self {
        Self { packet_size, ..self }
    }

    /// Sets how many endpoints may have an RC QP. Further endpoints use DC or UD. Default 64.
    pub fn max_rc(self, max_rc: usize) -> Self {
        Self { max_rc, ..self }
    }

    /// Sets the most endpoints at once, including those that peers opened. Up to 2^20; default
    /// 65,536.
    pub fn max_endpoints(self, max_endpoints: usize) -> Self {
        Self { max_endpoints, ..self }
    }

    /// Sets the most unfinished requests of one endpoint, pending or in flight. Default 16,384.
    pub fn max_pending(self, max_pending: usize) -> Self {
        Self { max_pending, ..self }
    }

    /// Sets the depth of each send queue. Default 128.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// Sets the number of receives that are kept posted for UD, and again for RC and DC together.
    /// Default 256.
    pub fn recv_depth(self, recv_depth: usize) -> Self {
        Self { recv_depth, ..self }
    }

    /// Sets how many DC endpoints can have requests in flight at once. While stalled peers hold all
    /// of these initiators, the worker adds small ones, to 255 in all. Default 8.
    pub fn dc_initiators(self, dc_initiators: usize) -> Self {
        Self { dc_initiators, ..self }
    }

    /// Sets the most bytes that peers can make the worker hold, in messages that wait for a handler
    /// or for a receive. At the budget, senders wait and nothing is lost. At least 1 MiB; default
    /// 256 MiB.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: bytes, ..self }
    }

    /// Sets the most bytes to hold in copies of sends that wait, for all endpoints together. A send
    /// that would pass the limit returns [`Busy`](super::LinkError::Busy), unless it is the only
    /// copy. By default there is no limit.
    pub fn max_copied(self, bytes: usize) -> Self {
        Self { max_copied: bytes, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let times = Duration::from_micros(10)..=Duration::from_secs(365 * 24 * 3600);
        within("timeout", self.timeout, Duration::from_millis(1)..=*times.end())?;
        within("retransmit_after", self.retransmit_after, times)?;
        within("window", self.window, 1..=MAX_WINDOW.into())?;
        within("headroom", self.headroom, 0..=1 << 20)?;
        within("packet_size", self.packet_size, MIN_PACKET..=1 << 20)?;
        within("max_rc", self.max_rc, 0..=MAX_ENDPOINTS)?;
        within("max_endpoints", self.max_endpoints, 1..=MAX_ENDPOINTS)?;
        within("max_pending", self.max_pending, 1..=1 << 30)?;
        within("send_depth", self.send_depth, 2..=1 << 15)?;
        within("recv_depth", self.recv_depth, 1..=1 << 15)?;
        within("memory_budget", self.memory_budget, 1 << 20..=usize::MAX)?;
        within("dc_initiators", self.dc_initiators, 1..=255)
    }

    /// The most that one held packet takes of the budget.
    pub(super) fn packet_cost(&self) -> usize {
        self.packet_size + PACKET_OVERHEAD
    }

    pub(super) fn budget(&self) -> Arc<Budget> {
        // The receives that are posted can still be filled once the worker has stopped taking more.
        let posted = (self.recv_depth * self.packet_cost()).min(self.memory_budget / 2);
        Budget::new((self.memory_budget - posted).min(isize::MAX as usize), self.max_copied)
    }

    /// The exponent for `ack_timeout` with which seven retries span the time-out.
    pub(super) fn ack_timeout(&self) -> u8 {
        let periods = (self.timeout.as_nanos() as u64).div_ceil(7 * 4096);
        periods.next_power_of_two().ilog2().clamp(14, 31) as u8
    }

    pub(super) fn timers(&self) -> Timers {
        Timers {
            retransmit: self.retransmit_after.as_nanos() as u64,
            timeout: self.timeout.as_nanos() as u64,
            keep_alive: self.keep_alive,
        }
    }
}
