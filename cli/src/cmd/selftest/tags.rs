//! Hardware tag matching.

use anyhow::{Context, Result, bail};
use mlx5_direct::Access;
use mlx5_direct::tag_matching::{Peer, Received, TagEvent, TagMatcher};

use super::rig::Rig;
use crate::common::pattern::{compare, data};

/// The size of the buffers for unexpected messages.
const UNEXPECTED_BYTES: usize = 256;

/// Two matchers, with two connections between them.
struct Matchers<'r> {
    rig: &'r Rig,
    sender: TagMatcher,
    receiver: TagMatcher,
    peers: Vec<Peer>,
}

impl<'r> Matchers<'r> {
    fn new(rig: &'r Rig) -> Result<Self> {
        let [sender, receiver] = [&rig.requester, &rig.responder].map(|iface| -> Result<_> {
            let mut matcher = iface.pd.tag_matcher().route(iface.route).peers(2).build()?;
            for buffer in iface.pd.buffers(matcher.unexpected_free(), UNEXPECTED_BYTES)? {
                matcher.post_unexpected(buffer)?;
            }
            Ok(matcher)
        });
        let (mut sender, mut receiver, mut peers) = (sender?, receiver?, Vec::new());
        for _ in 0..2 {
            let ((ours, our_address), (theirs, their_address)) =
                (sender.add_peer()?, receiver.add_peer()?);
            sender.connect(ours, &their_address)?;
            receiver.connect(theirs, &our_address)?;
            peers.push(ours);
        }
        Ok(Self { rig, sender, receiver, peers })
    }

    /// Returns the receiver's next event, once the sender has nothing outstanding.
    fn next(&mut self) -> Result<TagEvent> {
        let mut event = None;
        self.rig.deadline.until(|| {
            while self.sender.poll().is_some() {}
            event = event.take().or_else(|| self.receiver.poll());
            Ok(event.take_if(|_| self.sender.sends_outstanding() == 0))
        })
    }

    fn received(&mut self) -> Result<Received> {
        match self.next()? {
            TagEvent::Received(received) => Ok(received),
            other => bail!("a tag waits, but the event is {other:?}"),
        }
    }

    /// Sends until the device makes the match. A message that overtakes its tag goes to software.
    fn offloaded(&mut self, peer: Peer, len: usize, is_eager: bool) -> Result<()> {
        let Rig { requester, responder, .. } = self.rig;
        let bytes = data(len as u64, len);
        let source = requester.region_with(&bytes, Access::REMOTE_READ)?;
        let matched = self.rig.deadline.until(|| {
            self.receiver.add(0x100, 0xf00, responder.pd.buffer(len)?, 1)?;
            match is_eager {
                true => self.sender.eager(peer, 0x1ab).buffer(requester.buffer(&bytes)?)?,
                false => self.sender.rendezvous(peer, 0x1ab, source.remote(), 0)?,
            }
            let received = self.received()?;
            let is_offloaded = received.is_offloaded();
            received.result()?;
            compare(&received.into_buffer(), &bytes)?;
            Ok(is_offloaded.then_some(()))
        });
        matched.with_context(|| format!("the device did not deliver a match of {len} bytes"))
    }
}

pub(super) fn matching(rig: &Rig) -> Result<String> {
    let (mut both, bytes) = (Matchers::new(rig)?, data(1, 50));
    let peer = both.peers[0];
    both.sender.eager(peer, 0x200).inline(&bytes)?;
    match both.next()? {
        TagEvent::Unexpected(message) => compare(message.payload(), &bytes)?,
        other => bail!("no tag waits, but the event is {other:?}"),
    }
    both.offloaded(peer, 8, true)?;
    both.offloaded(peer, 200, true)?;
    both.offloaded(peer, 64 << 10, false)?;
    Ok("an unexpected message, then eager and rendezvous matches by the device".into())
}

pub(super) fn phase(rig: &Rig) -> Result<String> {
    let mut both = Matchers::new(rig)?;
    both.sender
        .eager(both.peers[0], 0x200)
        .buffer(rig.requester.buffer(&[0; 2 * UNEXPECTED_BYTES])?)?;
    match both.next()? {
        TagEvent::PeerFailed(_) => both.offloaded(both.peers[1], 8, true)?,
        other => bail!("an unexpected message is too long, but the event is {other:?}"),
    }
    Ok("an unexpected message that fails is not counted".into())
}

pub(super) fn too_long(rig: &Rig) -> Result<String> {
    let mut both = Matchers::new(rig)?;
    both.receiver.add(0x200, !0, rig.responder.pd.buffer(100)?, 1)?;
    // Tags are appended in order, so after this match the one above is in the device's list.
    both.offloaded(both.peers[1], 8, true)?;
    both.sender.eager(both.peers[0], 0x200).buffer(rig.requester.buffer(&[0; 200])?)?;
    let received = loop {
        if let TagEvent::Received(received) = both.next()? {
            break received;
        }
    };
    let error = received.result().err().context("200 bytes were received into 100")?;
    Ok(format!("an eager message that is too long ends its tag as {error:?}"))
}
