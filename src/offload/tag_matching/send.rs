//! Sending tagged messages. To the sending device, the headers are ordinary data.

use std::fmt;

use mlx5_hwdefs::{Be32, Tmh, TmhOp};

use super::connection::Connection;
use super::{Peer, TagMatcher};
use crate::error::PostError;
use crate::memory::{Buffer, Refused, RemoteRegion};

impl TagMatcher {
    /// Starts an eager message (`IBV_TMH_EAGER`), whose data follows its 16-byte header. If no tag
    /// matches, the whole message must fit in the peer's buffers for unexpected messages.
    #[doc(alias = "IBV_TMH_EAGER")]
    pub fn eager(&mut self, peer: Peer, tag: u64) -> Message<'_> {
        Message { connection: self.peers.sender(peer), tmh: Tmh::new(TmhOp::EAGER, 0, tag), id: 0 }
    }

    /// Starts a message that matches no tag (`IBV_TMH_NO_TAG`). Its header is one zero byte.
    #[doc(alias = "IBV_TMH_NO_TAG")]
    pub fn untagged(&mut self, peer: Peer) -> Message<'_> {
        Message { connection: self.peers.sender(peer), tmh: Tmh::new(TmhOp::NO_TAG, 0, 0), id: 0 }
    }

    /// Sends a rendezvous request (`IBV_TMH_RNDV`), and has the peer read `data` once the tag has
    /// matched.
    ///
    /// `data` names memory of this PD with [`Access::REMOTE_READ`](crate::Access::REMOTE_READ).
    /// Keep its region until [`Sent`](super::Sent) says that the data was read, or the connection
    /// fails.
    ///
    /// # Errors
    /// As for [every request](crate::Request#errors), and
    /// [`Unsupported`](crate::PostError::Unsupported) if the peer is unknown or disconnected.
    #[doc(alias = "IBV_TMH_RNDV")]
    pub fn rendezvous(
        &mut self,
        peer: Peer,
        tag: u64,
        data: RemoteRegion,
        id: u64,
    ) -> Result<(), PostError> {
        let (len, max) = (data.len(), self.max_message);
        if len > max.into() {
            return Err(PostError::MessageTooLong { len, max });
        }
        self.peers.sender(peer)?.send_rendezvous(tag, data, id)
    }
}

/// A message that is being built. The call that names the data sends the message, and a
/// [`Sent`](super::Sent) follows.
#[must_use = "a message is sent only by the call that names its data"]
pub struct Message<'m> {
    connection: Result<&'m mut Connection, PostError>,
    tmh: Tmh,
    id: u64,
}

impl Message<'_> {
    /// Sets the id for the message's [`Sent`](super::Sent). Default 0.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Adds 32 bits for the peer's [`Envelope`](super::Envelope). An untagged message has none.
    pub fn context(self, context: u32) -> Self {
        Self { tmh: Tmh { app_ctx: Be32::new(context), ..self.tmh }, ..self }
    }

    fn header_len(&self) -> usize {
        if self.tmh.opcode == TmhOp::NO_TAG { size_of::<TmhOp>() } else { size_of::<Tmh>() }
    }

    /// Sends bytes by copying them into the WQE.
    ///
    /// # Errors
    /// As for [every request](crate::Request#errors), and
    /// [`Unsupported`](crate::PostError::Unsupported) if the peer is unknown or disconnected.
    pub fn inline(self, bytes: &[u8]) -> Result<(), PostError> {
        let header = &self.tmh.to_bytes()[..self.header_len()];
        self.connection?
            .send(self.id, |qp, id| qp.send().signaled(id).inline_pieces(&[header, bytes]))
    }

    /// Sends the contents of a buffer, which comes back in the [`Sent`](super::Sent).
    ///
    /// # Errors
    /// As for [every request](crate::Request#errors), and
    /// [`Unsupported`](crate::PostError::Unsupported) if the peer is unknown or disconnected.
    pub fn buffer(self, buffer: Buffer) -> Result<(), Refused> {
        let header = &self.tmh.to_bytes()[..self.header_len()];
        match self.connection {
            Ok(connection) => connection
                .send(self.id, |qp, id| qp.send().signaled(id).header(header).buffer(buffer)),
            Err(error) => Err(Refused::new(error, Some(buffer))),
        }
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("header", &self.tmh).field("id", &self.id).finish()
    }
}
