//! The operations that are running to one rank.

use std::collections::VecDeque;

use mlx5_direct::RemoteRegion;

use super::layout::{Cursor, Method};
use super::packed::{Blocks, Malformed, Opcode};
use super::wire::{self, Request};
use crate::links::{Endpoint, LinkError, MemoryId, Piece, Span, Worker};

/// Marks the job's tokens. The messenger has the others.
const JOB_TOKEN: u64 = 1 << 63;
/// The token of a request whose end nobody waits for.
pub(super) const NO_OPERATION: u64 = u64::MAX;
/// The most unfinished operations to one rank.
pub(super) const MAX_OPERATIONS: usize = 256;
/// A long layout goes to the link in requests of this many blocks, and this many at a time.
const BATCH: usize = 64;
const MAX_REQUESTS: usize = 64;
/// The most replies that a rank can owe, and the packets of a put that one reply covers.
const MAX_REPLIES: usize = 16;
const PACKETS_PER_REPLY: usize = 4;

/// A put, get or accumulate between two segments.
#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) blocks: Blocks,
    pub(super) method: Method,
    pub(super) memory: MemoryId,
    /// The remote segment: its slot for the target's CPU, and its rkey and address for the NIC.
    pub(super) slot: u32,
    pub(super) region: RemoteRegion,
}

#[derive(Debug)]
struct Operation {
    /// `None` if the operation is a single request to the link.
    transfer: Option<Transfer>,
    /// The first block that has not been started.
    cursor: Cursor,
    /// The operation's requests and replies that have yet to end.
    awaited: usize,
}

impl Operation {
    fn unstarted(&self) -> Option<&Transfer> {
        self.transfer.as_ref().filter(|transfer| !transfer.blocks.layout.is_done(self.cursor))
    }

    fn is_done(&self) -> bool {
        self.awaited == 0 && self.unstarted().is_none()
    }
}

#[derive(Debug)]
struct Reply {
    operation: u64,
    cursor: Cursor,
    len: usize,
}

/// Buffers to build requests in, which all ranks share.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    pub(super) bytes: Vec<u8>,
    pieces: Vec<Piece>,
}

/// The operations to one rank. They are numbered and start in order, but may end in any order.
#[derive(Debug, Default)]
pub(super) struct Transfers {
    operations: VecDeque<Operation>,
    /// The number of the first entry in `operations`. All earlier operations have succeeded.
    oldest: u64,
    /// The number of the first operation that may have blocks to start.
    next: u64,
    requests: usize,
    replies: VecDeque<Reply>,
    fetched: u64,
}

impl Transfers {
    pub(super) fn len(&self) -> usize {
        self.operations.len()
    }

    pub(super) fn is_done(&self, number: u64) -> bool {
        number < self.oldest
            || self.operations.get((number - self.oldest) as usize).is_some_and(Operation::is_done)
    }

    fn end(&self) -> u64 {
        self.oldest + self.operations.len() as u64
    }

    fn get_mut(&mut self, number: u64) -> Option<&mut Operation> {
        self.operations.get_mut(number.checked_sub(self.oldest)? as usize)
    }

    /// Adds an operation that has made `requests` so far, and returns its number.
    /// [`advance`](Self::advance) starts its `transfer`.
    pub(super) fn push(&mut self, transfer: Option<Transfer>, requests: usize) -> u64 {
        let cursor = Cursor::default();
        self.operations.push_back(Operation { transfer, cursor, awaited: requests });
        self.requests += requests;
        self.end() - 1
    }

    /// Adds an operation that is the one request which `post` makes with the token.
    pub(super) fn post(
        &mut self,
        post: impl FnOnce(u64) -> Result<(), LinkError>,
    ) -> Result<u64, LinkError> {
        post(JOB_TOKEN | self.end())?;
        Ok(self.push(None, 1))
    }

    pub(super) fn on_done(&mut self, token: u64, value: u64) {
        let number = token & !JOB_TOKEN;
        let Some(operation) = self.get_mut(number) else { return };
        operation.awaited -= 1;
        self.requests -= 1;
        if number + 1 == self.end() {
            self.fetched = value;
        }
    }

    /// What the newest operation fetched, if it is an atomic that has ended.
    pub(super) fn fetched(&self) -> u64 {
        self.fetched
    }

    pub(super) fn on_reply(&mut self, links: &mut Worker, bytes: &[u8]) -> Result<(), Malformed> {
        let reply =
            self.replies.pop_front().filter(|reply| reply.len == bytes.len()).ok_or(Malformed)?;
        let operation = self.get_mut(reply.operation).ok_or(Malformed)?;
        let transfer = operation.transfer.as_ref().ok_or(Malformed)?;
        let region = links.shared_mut(transfer.memory).ok_or(Malformed)?;
        transfer.blocks.unpack(reply.cursor, region, bytes);
        operation.awaited -= 1;
        Ok(())
    }

    /// Starts as much as the limits allow, and drops the operations that have ended.
    pub(super) fn advance(
        &mut self,
        links: &mut Worker,
        to: Endpoint,
        scratch: &mut Scratch,
    ) -> Result<(), LinkError> {
        while let Some(operation) = self.operations.get_mut((self.next - self.oldest) as usize) {
            let Some(transfer) = operation.unstarted() else {
                self.next += 1;
                continue;
            };
            let mut cursor = operation.cursor;
            match transfer.method {
                Method::Rdma if self.requests < MAX_REQUESTS => {
                    transfer.post(
                        links,
                        to,
                        &mut cursor,
                        JOB_TOKEN | self.next,
                        &mut scratch.pieces,
                    )?;
                    self.requests += 1;
                }
                Method::Pack if self.replies.len() < MAX_REPLIES => {
                    let len = transfer.send(links, to, &mut cursor, &mut scratch.bytes)?;
                    let reply = Reply { operation: self.next, cursor: operation.cursor, len };
                    self.replies.push_back(reply);
                }
                _ => break,
            }
            (operation.cursor, operation.awaited) = (cursor, operation.awaited + 1);
        }
        while self.oldest < self.next && self.operations.front().is_some_and(Operation::is_done) {
            self.operations.pop_front();
            self.oldest += 1;
        }
        Ok(())
    }
}

impl Transfer {
    /// Posts the next batch of blocks. The link makes gather lists of those that adjoin.
    fn post(
        &self,
        links: &mut Worker,
        to: Endpoint,
        cursor: &mut Cursor,
        token: u64,
        pieces: &mut Vec<Piece>,
    ) -> Result<(), LinkError> {
        let Blocks { opcode, ref layout, local, remote } = self.blocks;
        pieces.clear();
        while pieces.len() < BATCH
            && let Some(run) = layout.take(cursor, BATCH - pieces.len(), usize::MAX)
        {
            let offsets = run.offsets(opcode.remote().other()).zip(run.offsets(opcode.remote()));
            pieces.extend(offsets.map(|(here, there)| {
                let span = Span::new(self.memory, local + here, run.first.len);
                Piece::new(span, self.region.at((remote + there) as u64))
            }));
        }
        match opcode {
            Opcode::Get => links.get(to, pieces, token),
            _ => links.put(to, pieces, token),
        }
    }

    /// Sends the next packets, of which the last wants a reply, and returns that reply's length.
    fn send(
        &self,
        links: &mut Worker,
        to: Endpoint,
        cursor: &mut Cursor,
        packet: &mut Vec<u8>,
    ) -> Result<usize, LinkError> {
        let mut count = 0;
        loop {
            let store = links.shared(self.memory).ok_or(LinkError::BadMemory)?;
            let len = self.blocks.pack(cursor, store, links.max_packed(to), packet);
            count += 1;
            let wants_reply =
                len > 0 || count == PACKETS_PER_REPLY || self.blocks.layout.is_done(*cursor);
            let request =
                Request { slot: self.slot, action: self.blocks.opcode.action(), wants_reply };
            links.send(to, wire::PACKED, request.encode(), packet)?;
            if wants_reply {
                return Ok(len);
            }
        }
    }
}
