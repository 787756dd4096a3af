//! What goes wrong on the wire.

use std::time::Duration;

use mlx5_hwdefs::Transport;
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// A fault that is injected into one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// The message never arrives. RC sends it again after its timeout.
    Lose,
    /// The message arrives, but its RC acknowledgement does not. UC and UD have none to lose.
    LoseAck,
    /// A datagram arrives twice. RC and UC discard the copy.
    Duplicate,
    /// A datagram waits until the next one from its QP has passed it. RC and UC keep their order.
    Reorder,
    /// The message is late, by the NIC's clock. Datagrams pass it; RC and UC messages wait for it.
    Delay(Duration),
}

/// A randomly reordered datagram is late by up to this much: there may be no next one to wait for.
const REORDER_WINDOW: Duration = Duration::from_millis(1);

/// The faults of one QP's messages. Each QP draws from its own generator, so its faults do not
/// depend on how the others are scheduled.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    rng: fastrand::Rng,
    sent: u64,
    /// Faults that a test asked for, by the value of `sent` at which they occur.
    injected: Vec<(u64, Fault)>,
    /// Whether all traffic to and from the QP is lost.
    pub drops_all: bool,
}

impl Faults {
    pub(crate) fn new(seed: u64, qpn: u32) -> Self {
        let seed = fastrand::Rng::with_seed(seed).u64(..) ^ u64::from(qpn);
        Self {
            rng: fastrand::Rng::with_seed(seed),
            sent: 0,
            injected: Vec::new(),
            drops_all: false,
        }
    }

    pub(crate) fn inject(&mut self, skip: u64, fault: Fault) {
        self.injected.push((self.sent.saturating_add(skip), fault));
    }

    /// Whether the data of the next message is corrupted.
    pub(crate) fn corrupts(&mut self, config: &Config) -> bool {
        config.corruption > 0.0 && self.rng.f64() < config.corruption
    }

    /// The fault of the next message, if it has one.
    pub(crate) fn next(&mut self, config: &Config, transport: Transport) -> Option<Fault> {
        let (number, datagram) = (self.sent, transport == Transport::Ud);
        self.sent += 1;
        if let Some(found) = self.injected.iter().position(|(at, _)| *at == number) {
            return Some(self.injected.remove(found).1);
        }
        let mut occurs = |rate: f64| rate > 0.0 && self.rng.f64() < rate;
        if occurs(config.loss) {
            let loses_ack = transport.is_reliable() && self.rng.bool();
            Some(if loses_ack { Fault::LoseAck } else { Fault::Lose })
        } else if datagram && occurs(config.duplication) {
            Some(Fault::Duplicate)
        } else if datagram && occurs(config.reordering) {
            Some(Fault::Delay(config.delay.saturating_add(REORDER_WINDOW.mul_f64(self.rng.f64()))))
        } else {
            (!config.delay.is_zero()).then_some(Fault::Delay(config.delay))
        }
    }
}
