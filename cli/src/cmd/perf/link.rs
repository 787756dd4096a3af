//! The RC QP that takes the place of the TCP connection under `-R` and `-z`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::Result;
use mlx5_direct::rdmacm::Connection;
use mlx5_direct::{Buffer, CompletionChannel, CompletionQueue, Device, QueuePair, Rc, Route, Wait};

use crate::common::socket::Stream;
use crate::common::wait::Deadline;

/// The messages that may be on their way in each direction.
const DEPTH: usize = 16;
/// More than the longest message of the protocol.
const CAPACITY: usize = 256;
const SEND: u64 = 0;
const RECEIVE: u64 = 1;
/// The longest sleep between two looks at whether the peer has gone.
const SLEEP: Duration = Duration::from_millis(20);

/// Each write is one SEND, as perftest expects, and what arrives is read as a stream.
pub(super) struct Link {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    channel: CompletionChannel,
    connection: Connection,
    timeout: Duration,
    /// The buffers that are free for sending.
    spare: Vec<Buffer>,
    /// The messages that have arrived, and how much of the first has been read.
    inbox: VecDeque<Buffer>,
    offset: usize,
    is_closed: bool,
}

impl Link {
    /// Makes the QP, posts its receives, and has `connect` connect it.
    pub(super) fn new(
        device: &Device,
        route: Route,
        timeout: Duration,
        connect: impl FnOnce(&mut QueuePair<Rc>) -> Result<Connection>,
    ) -> Result<Self> {
        let (pd, channel) = (device.protection_domain()?, device.completion_channel()?);
        let cq = device.cq_builder().channel(&channel).build(4 * DEPTH)?;
        let mut qp = pd.rc(&cq).route(route).send_depth(DEPTH).recv_depth(DEPTH).build()?;
        let mut spare = Vec::new();
        for _ in 0..DEPTH {
            qp.receive(RECEIVE, pd.buffer(CAPACITY)?)?;
            spare.push(pd.buffer(CAPACITY)?);
        }
        let (connection, inbox) = (connect(&mut qp)?, VecDeque::new());
        Ok(Self { qp, cq, channel, connection, timeout, spare, inbox, offset: 0, is_closed: false })
    }

    /// Takes completions until `is_done`, and returns whether that came within `wait`.
    fn wait_until(&mut self, wait: Duration, is_done: fn(&Self) -> bool) -> io::Result<bool> {
        let deadline = Deadline::new(wait);
        loop {
            // This comes first, since the peer's last message precedes its disconnect.
            self.is_closed |=
                self.connection.wait_closed(Duration::ZERO).map_err(io::Error::other)?;
            while let Some(completion) = self.cq.poll_one() {
                let (id, failed) = (completion.id(), completion.result().is_err());
                self.is_closed |= failed;
                match completion.into_buffer() {
                    Some(buffer) if id == RECEIVE && !failed => self.inbox.push_back(buffer),
                    buffer => self.spare.extend(buffer),
                }
            }
            if is_done(self) {
                return Ok(true);
            } else if self.is_closed {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let Some(left) = deadline.left() else { return Ok(false) };
            let wait = Wait::up_to(left.min(SLEEP));
            self.channel.wait(&mut [&mut self.cq], wait).map_err(io::Error::other)?;
        }
    }

    fn unread(&self) -> &[u8] {
        self.inbox.front().map_or(&[], |message| &message[self.offset..])
    }
}

impl Stream for Link {
    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.wait_until(self.timeout, |link| !link.is_closed && !link.spare.is_empty())?;
        let mut buffer = self.spare.pop().ok_or(ErrorKind::TimedOut)?;
        buffer.clear();
        buffer.extend_from_slice(message).map_err(io::Error::other)?;
        self.qp
            .send()
            .signaled(SEND)
            .buffer(buffer)
            .map_err(|refused| io::Error::other(refused.to_string()))?;
        self.qp.ring();
        Ok(())
    }

    fn peek(&mut self, wait: Duration) -> io::Result<Option<u8>> {
        let has_come = self.wait_until(wait, |link| !link.inbox.is_empty())?;
        // Neither program sends an empty message.
        has_come
            .then(|| self.unread().first().copied().ok_or(ErrorKind::InvalidData.into()))
            .transpose()
    }

    fn take(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.unread().len().min(into.len());
        into[..len].copy_from_slice(&self.unread()[..len]);
        self.offset += len;
        if self.unread().is_empty()
            && let Some(mut buffer) = self.inbox.pop_front()
        {
            buffer.clear();
            self.offset = 0;
            self.is_closed |= self.qp.receive(RECEIVE, buffer).is_err();
        }
        Ok(len)
    }
}

impl Drop for Link {
    /// Unlike a socket, a QP sends nothing once it is closed.
    fn drop(&mut self) {
        let _ = self.wait_until(self.timeout, |link| link.spare.len() >= DEPTH);
    }
}
