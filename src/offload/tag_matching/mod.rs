//! Hardware tag matching: the device puts each message in the oldest buffer whose tag matches.
//!
//! A [`TagMatcher`] holds a list of tags for any number of peers. Matches keep MPI's order, provided
//! that before each [`add`](TagMatcher::add) you look through the [`Unexpected`] messages that you
//! hold, oldest first. The matcher settles every race with the messages that you have not seen.
//!
//! ```no_run
//! use mlx5_direct::Device;
//! use mlx5_direct::tag_matching::TagEvent;
//!
//! let pd = Device::open_default()?.protection_domain()?;
//! let mut matcher = pd.tag_matcher().build()?;
//! for buffer in pd.buffers(64, 4096)? {
//!     matcher.post_unexpected(buffer)?;
//! }
//! let (peer, address) = matcher.add_peer()?;
//! matcher.connect(peer, &address)?; // here it is its own peer
//!
//! matcher.add(0x4200, 0xff00, pd.buffer(64)?, 1)?;
//! matcher.eager(peer, 0x42ab).inline(b"hello")?;
//! loop {
//!     if let Some(TagEvent::Received(received)) = matcher.poll() {
//!         assert_eq!(&received.buffer()[..], b"hello");
//!         break;
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod builder;
mod event;
mod link;
mod list;
mod matching;
mod peers;
mod queues;
mod send;
mod spares;
#[cfg(test)]
mod tests;

use std::{fmt, iter};

pub use crate::device::TagLimits;
pub use address::TagAddress;
pub use builder::TagMatcherBuilder;
pub use event::{Envelope, Received, Sent, TagError, TagEvent, Unexpected};
use matching::Outcome;
use mlx5_hwdefs::Rendezvous;
pub use peers::Peer;
use peers::Peers;
use queues::{Custody, Queues};
pub use send::Message;

use crate::cq::CompletionQueue;
use crate::device::Egress;
use crate::error::{PostError, QpState};
use crate::memory::{Buffer, ProtectionDomain, Refused};
use crate::qp::{QpBuilder, Rc};
use crate::queue::WqeTrace;
use crate::sys::Mlx5;

/// The most CQEs that one poll takes without finding anything to report.
const CQES_PER_POLL: usize = 64;

/// Names a tag for [`TagMatcher::remove`]. It never comes to name another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagHandle {
    index: u16,
    serial: u64,
}

/// A tag-matching SRQ with its list, its connections and their CQs.
///
/// Every buffer that moves in comes back exactly once: in an event, or from [`close`](Self::close).
/// Dropping the matcher stops it, and then frees them.
pub struct TagMatcher {
    // All QPs go before the SRQ, and that before the buffers.
    peers: Peers,
    queues: Queues,
    custody: Custody,
    /// Where the sending QPs complete.
    cq: CompletionQueue,
    /// The two CQs take turns, so that neither starves.
    sends_first: bool,
    serial: u64,
    sending: QpBuilder<Rc>,
    egress: Egress,
    mlx5: &'static Mlx5,
    pd: ProtectionDomain,
}

impl TagMatcher {
    /// Adds a tag at the end of the list. It takes the first message whose tag agrees with `tag` in
    /// the bits of `mask`, and ends in a [`Received`] with this id.
    ///
    /// An eager message that is longer than `buffer` may fail its connection.
    pub fn add(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: Buffer,
        id: u64,
    ) -> Result<TagHandle, Refused> {
        let (receive, serial) = (Received::new(id, self.admit(buffer, 0)?), self.next_serial());
        let appended = self.custody.matching.list.append((tag, mask), receive, serial);
        let index =
            appended.map_err(|receive| Refused::new(PostError::Full, Some(receive.buffer)))?;
        self.publish();
        Ok(TagHandle { index, serial })
    }

    /// Asks for a tag to be removed, and says whether it was still waiting as far as polling has
    /// shown. Its [`Received`] then has [`TagError::Removed`], or a message that came first.
    pub fn remove(&mut self, handle: TagHandle) -> bool {
        let asked = self.custody.matching.list.remove(handle.index, handle.serial);
        self.publish();
        asked
    }

    /// Posts a buffer of at least 32 bytes for a message that matches no tag, headers included.
    ///
    /// It comes back only in an [`Unexpected`] or [`TagEvent::Untagged`]. After any other use the
    /// matcher posts it again. While none is posted, such messages wait at their senders.
    pub fn post_unexpected(&mut self, buffer: Buffer) -> Result<(), Refused> {
        let buffer = self.admit(buffer, size_of::<Rendezvous>())?;
        if self.unexpected_free() == 0 {
            return Err(Refused::new(PostError::Full, Some(buffer)));
        }
        self.custody.matching.spares.push(buffer);
        self.publish();
        Ok(())
    }

    /// Receives an unexpected message into `buffer`: by a copy, or for a rendezvous by a READ. It
    /// ends in a [`Received`] with this id. A refusal gives the message back too.
    #[allow(clippy::result_large_err)]
    pub fn accept(
        &mut self,
        message: Unexpected,
        buffer: Buffer,
        id: u64,
    ) -> Result<(), (Unexpected, Refused)> {
        if message.buffer.domain() != self.pd.id() {
            return Err((message, Refused::new(PostError::WrongDomain, Some(buffer))));
        }
        match self.admit(buffer, 0) {
            Ok(buffer) => self.custody.matching.accept(message, Received::new(id, buffer)),
            Err(refused) => return Err((message, refused)),
        }
        // A READ starts now, and not at the next poll.
        let newest = self.custody.matching.outcomes.pop_back();
        if let Some(event) = newest.and_then(|outcome| self.resolve(outcome)) {
            self.custody.matching.emit(event);
        }
        self.publish();
        Ok(())
    }

    fn admit(&self, buffer: Buffer, least: usize) -> Result<Buffer, Refused> {
        let error = match (buffer.list().count(), buffer.capacity()) {
            _ if self.custody.matching.failure.is_some() => PostError::WrongState(QpState::Failed),
            _ if buffer.domain() != self.pd.id() => PostError::WrongDomain,
            (2.., _) => {
                PostError::Unsupported("tag matching takes single buffers: unlink the list")
            }
            (_, room) if room < least => {
                PostError::OutOfBounds { len: least as u64, room: room as u64 }
            }
            _ => return Ok(buffer),
        };
        Err(Refused::new(error, Some(buffer)))
    }

    /// Gives the next event, if one is ready. It never waits for a peer.
    ///
    /// Polling is also what keeps the device matching after an unexpected message, and what moves
    /// a rendezvous on that the device has left to software.
    pub fn poll(&mut self) -> Option<TagEvent> {
        self.next_event(CQES_PER_POLL)
    }

    fn next_event(&mut self, mut budget: usize) -> Option<TagEvent> {
        let event = loop {
            // No CQE is taken while an earlier message has yet to meet the tags.
            match self.custody.matching.outcomes.pop_front() {
                Some(outcome) => match self.resolve(outcome) {
                    None => {}
                    event => break event,
                },
                None if budget > 0 && self.step() => budget -= 1,
                None => break None,
            }
        };
        self.publish();
        event
    }

    fn step(&mut self) -> bool {
        self.sends_first ^= true;
        // A stopped link comes first, or the traffic of the others could hold it up for ever.
        self.peers.settle(self.queues.polled, &mut self.custody.matching)
            || self.sends_first && self.poll_sends()
            || self.poll_srq()
            || !self.sends_first && self.poll_sends()
    }

    fn poll_srq(&mut self) -> bool {
        let Some(entry) = self.queues.poll() else { return false };
        self.custody.matching.handle(&entry, self.peers.of_qpn(entry.cqe.qpn()));
        true
    }

    fn poll_sends(&mut self) -> bool {
        let mut next = None;
        self.cq.poll_at_most(1, |completion| next = Some(completion));
        let Some(completion) = next else { return false };
        if let Some(link) = self.peers.at(completion.id())
            && let Some(failure) = link.complete(completion, &mut self.custody.matching)
        {
            let peer = link.peer;
            self.fail(peer, Some(failure));
        }
        true
    }

    fn resolve(&mut self, outcome: Outcome) -> Option<TagEvent> {
        let matching = &mut self.custody.matching;
        match outcome {
            Outcome::Event(event) => return Some(event),
            Outcome::Unmatched(message, is_counted) => {
                return matching.offer(message, is_counted).map(TagEvent::Unexpected);
            }
            Outcome::Fetch(receive, request) => {
                match receive.envelope.and_then(|envelope| self.peers.get(envelope.peer)) {
                    Some(link) => link.fetch(receive, request, matching),
                    None => return Some(receive.fail(TagError::Cancelled)),
                }
            }
            Outcome::Finished(peer, tmh) => self.peers.get(peer)?.finished(Some(tmh), matching),
            Outcome::Suspect(peer, failure) => {
                if failure.is_some() || self.peers.get(peer)?.is_broken() {
                    self.fail(peer, failure);
                }
            }
        }
        None
    }

    fn publish(&mut self) {
        self.queues.publish(&mut self.custody.matching);
    }

    fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Stops every connection at once, and gives the last events, which hold every buffer.
    ///
    /// If the kernel refuses to destroy the SRQ, the buffers that it can reach are leaked instead.
    pub fn close(mut self) -> Vec<TagEvent> {
        for peer in self.peers.links().map(|link| link.peer).collect::<Vec<_>>() {
            // One that cannot be stopped is destroyed below.
            let _ = self.disconnect(peer);
        }
        let mut events: Vec<_> = iter::from_fn(|| self.next_event(usize::MAX)).collect();
        let Self { peers, queues, mut custody, .. } = self;
        drop((peers, queues));
        if custody.release() {
            let matching = &mut custody.matching;
            matching.end_all();
            events.extend(matching.outcomes.drain(..).filter_map(|outcome| match outcome {
                Outcome::Event(event) => Some(event),
                Outcome::Fetch(receive, _) => Some(receive.fail(TagError::Cancelled)),
                _ => None,
            }));
            events.extend(matching.spares.drain().map(TagEvent::Unused));
        }
        events
    }

    /// The tags that it has room for now.
    pub fn tags_free(&self) -> usize {
        self.custody.matching.list.free()
    }

    /// The buffers for unexpected messages that it has room for now.
    pub fn unexpected_free(&self) -> usize {
        self.custody.matching.spares.free()
    }

    /// The CQEs and messages that made no sense, and were dropped.
    pub fn strays(&self) -> u64 {
        self.custody.matching.strays
    }

    /// Shows `tracer` each list operation as it is posted.
    pub fn trace(&mut self, tracer: impl FnMut(&WqeTrace) + Send + 'static) {
        self.queues.tracer = Some(Box::new(tracer));
    }
}

impl fmt::Debug for TagMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagMatcher")
            .field("peers", &self.peers.links().count())
            .field("tags_free", &self.tags_free())
            .field("unexpected_free", &self.unexpected_free())
            .finish_non_exhaustive()
    }
}
