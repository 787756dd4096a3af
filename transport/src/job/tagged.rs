//! Tagged messages between ranks.

use super::Job;
use crate::error::{Error, ErrorKind, Result};
use crate::links::Endpoint;
use crate::messages::{MessageError, Pattern, Request};

/// A tagged send or receive that has been started.
#[derive(Debug)]
#[must_use = "it holds memory until it is given to `Job::finish`"]
pub struct Transit {
    job: u32,
    rank: usize,
    /// `None` for a send that ended at once.
    request: Option<Request>,
    is_send: bool,
}

impl Job {
    /// Starts to send a copy of `bytes` to `rank`. Messages of one rank and tag arrive in order.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn send(&mut self, rank: usize, tag: u64, bytes: &[u8]) -> Result<Transit> {
        let endpoint = self.endpoint(rank)?;
        match self.with(|engine| engine.messages.send(endpoint, tag, bytes)) {
            Ok(request) => Ok(Transit { job: self.id, rank, request, is_send: true }),
            Err(error) => Err(self.message_error(rank, error)),
        }
    }

    /// Starts to receive a message of up to `room.len()` bytes from `rank`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such rank.
    pub fn receive(&mut self, rank: usize, tag: u64, room: Vec<u8>) -> Result<Transit> {
        let pattern = Pattern::tag(tag).source(self.endpoint(rank)?);
        let request = self.with(|engine| engine.messages.recv(pattern, room));
        Ok(Transit { job: self.id, rank, request: Some(request), is_send: false })
    }

    /// Waits for a send or receive to end. Returns a receive's message, or no bytes for a send. A
    /// time-out abandons the transit, though a send that the rank has heard of can still be
    /// received.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the message is longer than the receive.
    pub fn finish(&mut self, transit: Transit) -> Result<Vec<u8>> {
        self.check_job(transit.job, "message")?;
        let Transit { rank, request: Some(request), is_send, .. } = transit else {
            return Ok(Vec::new());
        };
        let ended = self.wait_on(rank, "matched a tagged message", |engine| {
            engine.messages.test(request).transpose()
        });
        let ended = ended.inspect_err(|_| {
            self.with(|engine| {
                engine.messages.cancel(request);
                engine.messages.detach(request);
            });
        })?;
        let bytes = ended.and_then(|completed| match is_send {
            true => completed.result().map(|_| Vec::new()),
            false => completed.into_vec(),
        });
        bytes.map_err(|error| self.message_error(rank, error))
    }

    fn endpoint(&mut self, rank: usize) -> Result<Endpoint> {
        self.check_rank(rank)?;
        Ok(self.with(|engine| engine.state.peers[rank].endpoint))
    }

    fn message_error(&mut self, rank: usize, error: MessageError) -> Error {
        match error {
            MessageError::Link(error) => self.link_error(rank, error),
            error => Error::new(ErrorKind::InvalidInput, format_args!("{error}, with rank {rank}")),
        }
    }
}
