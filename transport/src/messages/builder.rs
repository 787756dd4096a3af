//! A messenger's settings.

use super::engine::Limits;
use super::messenger::Messenger;
use crate::error::{Result, within};
use crate::links::{MAX_SHORT, Worker};

/// The credit that a sender starts with, and so the least that a receiver may allow.
const FIRST_CREDIT: u32 = 64 << 10;
const DEFAULT_UNEXPECTED_LIMIT: usize = 256 << 10;

/// Settings for a [`Messenger`]. Peers need not agree on them.
#[derive(Clone, Debug)]
#[must_use]
pub struct MessengerBuilder {
    eager_limit: usize,
    unexpected_limit: Option<usize>,
}

impl Default for MessengerBuilder {
    fn default() -> Self {
        Self { eager_limit: 8 << 10, unexpected_limit: None }
    }
}

impl Messenger {
    /// Creates a messenger with the default settings, on top of the worker `links`.
    pub fn new(links: Worker) -> Self {
        Self::with_limits(links, Self::builder().limits())
    }

    /// Starts building a messenger, from the default settings.
    pub fn builder() -> MessengerBuilder {
        MessengerBuilder::default()
    }
}

impl MessengerBuilder {
    /// Sets the longest message that is sent before its receive is posted: from 96 bytes to 32 KiB,
    /// and 8 KiB by default. A longer message waits at its sender.
    pub fn eager_limit(self, bytes: usize) -> Self {
        Self { eager_limit: bytes, ..self }
    }

    /// Sets the most bytes of unexpected messages to hold for each peer: from 64 KiB to 1 GiB. A
    /// message counts as 256 bytes, plus its length if it is eager. By default the limit is 256
    /// KiB, and grows within the worker's [budget](crate::links::WorkerBuilder::memory_budget)
    /// while receives keep asking for messages from behind it.
    pub fn unexpected_limit(self, bytes: usize) -> Self {
        Self { unexpected_limit: Some(bytes), ..self }
    }

    /// Creates the messenger, on top of the worker `links`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of range. The worker is
    /// then dropped.
    pub fn build(&self, links: Worker) -> Result<Messenger> {
        let first = FIRST_CREDIT as usize;
        within("eager_limit", self.eager_limit, MAX_SHORT..=first / 2)?;
        within("unexpected_limit", self.unexpected_limit.unwrap_or(first), first..=1 << 30)?;
        Ok(Messenger::with_limits(links, self.limits()))
    }

    fn limits(&self) -> Limits {
        let unexpected = self.unexpected_limit.unwrap_or(DEFAULT_UNEXPECTED_LIMIT) as u32;
        let may_grow = self.unexpected_limit.is_none();
        Limits { eager: self.eager_limit, unexpected, may_grow, first_credit: FIRST_CREDIT }
    }
}
