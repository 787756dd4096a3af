//! Hardware tag matching: the device puts each message in the oldest buffer whose tag matches.
//!
//! A [`TagMatcher`] holds a list of tags for any number of peers. Matches keep MPI's order,
//! provided that before each [`add`](TagMatcher::add) you look through the [`Unexpected`] messages
//! that you hold, oldest first. The matcher settles every race with the messages that you have not
//! seen.
//!
//! ```
//! use mlx5_direct::Device;
//! use mlx5_direct::tag_matching::TagEvent;
//!
//! # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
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
mod connection;
mod event;
mod list;
mod matching;
mod peers;
mod send;
mod srq;
#[cfg(test)]
mod tests;

use std::{fmt, iter};

pub use crate::device::TagLimits;
pub use address::TagAddress;
pub use builder::TagMatcherBuilder;
pub use event::{Envelope, Received, Sent, TagError, TagEvent, Unexpected};
use matching::{Matching, Outcome};
use mlx5_hwdefs::Rendezvous;
pub use peers::Peer;
use peers::Peers;
pub use send::Message;
use srq::TagSrq;

use crate::cq::CompletionQueue;
use crate::error::{PostError, QpState};
use crate::memory::{Buffer, ProtectionDomain, Refused};
use crate::qp::{QpBuilder, Rc};
use crate::queue::WqeTrace;

/// The most CQEs that one poll takes without finding anything to report.
const CQES_PER_POLL: usize = 64;

/// Names a tag for [`TagMatcher::remove`]. A handle is never reused for another tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagHandle {
    index: u16,
    serial: u64,
}

/// A tag-matching SRQ (`IBV_SRQT_TM`) with its tag list, its connections and their CQs. The
/// [module](crate::tag_matching) has an example.
///
/// Every buffer that moves in comes back exactly once: in an event, or from [`close`](Self::close).
/// Dropping the matcher stops it, and then frees its buffers.
pub struct TagMatcher {
    peers: Peers,
    srq: TagSrq,
    matching: Matching,
    /// The CQ of the sending QPs.
    cq: CompletionQueue,
    /// The two CQs take turns, so that neither starves.
    sends_first: bool,
    serial: u64,
    sending: QpBuilder<Rc>,
    max_message: u32,
    pd: ProtectionDomain,
}

impl TagMatcher {
    /// Adds a tag at the end of the list, as `IBV_WR_TAG_ADD` does. The tag takes the first message
    /// whose own agrees with `tag` in the bits of `mask`, and ends in a [`Received`] with this id.
    ///
    /// An eager message that is longer than `buffer` may fail its connection.
    ///
    /// # Errors
    /// The error returns the buffer. Its cause is [`Full`](crate::PostError::Full) if the tag list
    /// is full, [`WrongDomain`](crate::PostError::WrongDomain) if the buffer belongs to another PD,
    /// [`Unsupported`](crate::PostError::Unsupported) if it is linked, or
    /// [`WrongState`](crate::PostError::WrongState) if the matcher has failed.
    #[doc(alias("IBV_WR_TAG_ADD", "ibv_post_srq_ops"))]
    pub fn add(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: Buffer,
        id: u64,
    ) -> Result<TagHandle, Refused> {
        let (receive, serial) = (Received::new(id, self.admit(buffer, 0)?), self.next_serial());
        let appended = self.matching.list.append((tag, mask), receive, serial);
        let index =
            appended.map_err(|receive| Refused::new(PostError::Full, Some(receive.buffer)))?;
        self.publish();
        Ok(TagHandle { index, serial })
    }

    /// Asks for a tag to be removed, as `IBV_WR_TAG_DEL` does. Returns whether the tag was still
    /// waiting, as far as polling has shown. The tag's [`Received`] then has [`TagError::Removed`],
    /// or a message that came first.
    #[doc(alias("IBV_WR_TAG_DEL"))]
    pub fn remove(&mut self, handle: TagHandle) -> bool {
        let asked = self.matching.list.remove(handle.index, handle.serial);
        self.publish();
        asked
    }

    /// Posts a buffer of at least 32 bytes for a message that matches no tag, headers included.
    ///
    /// The buffer comes back only in an [`Unexpected`] or [`TagEvent::Untagged`]. After any other
    /// use the matcher posts the buffer again. While no buffer is posted, unexpected messages wait
    /// at their senders.
    ///
    /// # Errors
    /// As for [`add`](Self::add), with [`Full`](crate::PostError::Full) if the SRQ is full, and
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the buffer is too small.
    pub fn post_unexpected(&mut self, buffer: Buffer) -> Result<(), Refused> {
        let buffer = self.admit(buffer, size_of::<Rendezvous>())?;
        if self.unexpected_free() == 0 {
            return Err(Refused::new(PostError::Full, Some(buffer)));
        }
        self.matching.unposted.push_back(buffer);
        self.publish();
        Ok(())
    }

    /// Receives an unexpected message into `buffer`: by a copy, or for a rendezvous by a READ. The
    /// transfer ends in a [`Received`] with this id. A refusal returns the message too.
    ///
    /// # Errors
    /// As for [`add`](Self::add), except that no free tag is needed.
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
            Ok(buffer) => self.matching.accept(message, Received::new(id, buffer)),
            Err(refused) => return Err((message, refused)),
        }
        // A READ starts now, and not at the next poll.
        let newest = self.matching.outcomes.pop_back();
        if let Some(event) = newest.and_then(|outcome| self.resolve(outcome)) {
            self.matching.emit(event);
        }
        self.publish();
        Ok(())
    }

    fn admit(&self, buffer: Buffer, least: usize) -> Result<Buffer, Refused> {
        let error = match (buffer.list().count(), buffer.capacity()) {
            _ if self.matching.failure.is_some() => PostError::WrongState(QpState::Failed),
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

    /// Returns the next event, if one is ready. A poll never waits for a peer.
    ///
    /// Polling also keeps the device matching after an unexpected message, and advances each
    /// rendezvous that the device has left to software.
    pub fn poll(&mut self) -> Option<TagEvent> {
        self.next_event(CQES_PER_POLL)
    }

    fn next_event(&mut self, mut budget: usize) -> Option<TagEvent> {
        let event = loop {
            // No CQE is taken while an earlier message has yet to be compared with the tags.
            match self.matching.outcomes.pop_front() {
                Some(outcome) => match self.resolve(outcome) {
                    None => {}
                    event => break event,
                },
                None if budget > 0 && self.step() => budget -= 1,
                None => break None,
            }
        };
        if event.is_none() || self.srq.tracer.is_none() {
            self.publish();
            return event;
        }
        // The event waits in the queue while the tracer runs, so that a panic does not lose it.
        self.matching.outcomes.push_front(Outcome::Event(event?));
        self.publish();
        self.matching.outcomes.pop_front().and_then(|outcome| self.resolve(outcome))
    }

    fn step(&mut self) -> bool {
        self.sends_first ^= true;
        // A stopped connection comes first, or the traffic of the others could delay it for ever.
        self.peers.finish(self.srq.cq.poller.consumed(), &mut self.matching)
            || self.sends_first && self.poll_sends()
            || self.poll_srq()
            || !self.sends_first && self.poll_sends()
    }

    fn poll_srq(&mut self) -> bool {
        let Some(polled) = self.srq.poll() else { return false };
        let peer = self.peers.of_qpn(polled.cqe.qpn());
        self.matching.handle(polled, peer);
        true
    }

    fn poll_sends(&mut self) -> bool {
        let mut next = None;
        self.cq.poll_at_most(1, |completion| next = Some(completion));
        let Some(completion) = next else { return false };
        if let Some(connection) = self.peers.at(completion.id())
            && let Some(failure) = connection.complete(completion, &mut self.matching)
        {
            let peer = connection.peer;
            self.fail(peer, Some(failure));
        }
        true
    }

    fn resolve(&mut self, outcome: Outcome) -> Option<TagEvent> {
        let matching = &mut self.matching;
        match outcome {
            Outcome::Event(event) => return Some(event),
            Outcome::Unmatched(message, is_counted) => {
                return matching.match_in_software(message, is_counted).map(TagEvent::Unexpected);
            }
            Outcome::Read(receive, request) => {
                match receive.envelope.and_then(|envelope| self.peers.get(envelope.peer)) {
                    Some(connection) => connection.read(receive, request, matching),
                    None => return Some(receive.fail(TagError::Cancelled)),
                }
            }
            Outcome::Finished(peer, tmh) => self.peers.get(peer)?.finished(Some(tmh), matching),
            Outcome::CheckPeer(peer, failure) => {
                if failure.is_some() || self.peers.get(peer)?.is_in_error() {
                    self.fail(peer, failure);
                }
            }
        }
        None
    }

    fn publish(&mut self) {
        self.srq.post(&mut self.matching);
    }

    fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Stops every connection at once, and returns the last events, which hold every buffer.
    ///
    /// If the kernel refuses to stop a QP, the buffers that the device can still write are leaked
    /// instead.
    pub fn close(mut self) -> Vec<TagEvent> {
        // A tracer that panicked would take the events with it.
        self.srq.tracer = None;
        for peer in self.peers.connections().map(|connection| connection.peer).collect::<Vec<_>>() {
            // `stop` tries again for a connection that cannot be stopped here.
            let _ = self.disconnect(peer);
        }
        let mut events: Vec<_> = iter::from_fn(|| self.next_event(usize::MAX)).collect();
        if self.stop() {
            self.matching.end_all();
            events.extend(self.matching.outcomes.drain(..).filter_map(|outcome| match outcome {
                Outcome::Event(event) => Some(event),
                Outcome::Read(receive, _) => Some(receive.fail(TagError::Cancelled)),
                _ => None,
            }));
            let unused = self.srq.flush().chain(self.matching.unposted.drain(..));
            events.extend(unused.map(TagEvent::Unused));
        }
        events
    }

    /// Stops every QP of the SRQ. Returns whether the device has lost its access to the buffers.
    fn stop(&mut self) -> bool {
        self.peers = Peers::new(0);
        let srq = &self.srq.srq.core;
        !srq.raw.is_inherited()
            && !srq.reservation.is_closed()
            && self.srq.command_qp.abort().is_ok()
    }

    /// Returns the number of tags that can be added now.
    pub fn tags_free(&self) -> usize {
        self.matching.list.free()
    }

    /// Returns the number of buffers for unexpected messages that can be posted now.
    pub fn unexpected_free(&self) -> usize {
        self.srq.srq.free().saturating_sub(self.matching.unposted.len())
    }

    /// Returns the number of CQEs and messages that made no sense, and were dropped.
    pub fn strays(&self) -> u64 {
        self.matching.unmatched_cqes
    }

    /// Shows `tracer` each list operation as it is posted.
    pub fn trace(&mut self, tracer: impl FnMut(&WqeTrace) + Send + 'static) {
        self.srq.tracer = Some(Box::new(tracer));
    }
}

impl Drop for TagMatcher {
    fn drop(&mut self) {
        if !self.stop() {
            self.matching.list.leak();
        }
    }
}

impl fmt::Debug for TagMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagMatcher")
            .field("peers", &self.peers.connections().count())
            .field("tags_free", &self.tags_free())
            .field("unexpected_free", &self.unexpected_free())
            .finish_non_exhaustive()
    }
}
