//! A job's state, and its handling of each event. The caller or the progress thread runs it.

use std::fmt::Display;

use mlx5_direct::RemoteRegion;
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::packed::{self, Malformed};
use super::transfers::{Scratch, Transfers};
use super::wire::{self, Request, SyncInfo};
use crate::error::{Error, ErrorKind, Result};
use crate::links::{Endpoint, Event, LinkError, MemoryId, Message, Progress, Worker};
use crate::messages::Messenger;

pub(super) struct Engine {
    pub(super) messages: Messenger,
    pub(super) state: State,
}

impl Progress for Engine {
    fn worker(&mut self) -> &mut Worker {
        self.messages.links_mut()
    }

    fn progress(&mut self) -> usize {
        self.messages.progress_with(|links, event| self.state.on_event(links, event))
    }
}

/// Another rank, or this one.
pub(super) struct Peer {
    pub(super) endpoint: Endpoint,
    pub(super) has_progress_thread: bool,
    pub(super) transfers: Transfers,
    /// The rank's records, with their collectives' numbers, by parity: it can be one collective
    /// ahead.
    pub(super) infos: [(u64, SyncInfo); 2],
    /// How many collectives the rank is known to have entered.
    pub(super) entered: u64,
    /// Why the rank has gone, or is going.
    pub(super) failure: Option<Error>,
    /// Nothing more will arrive from the rank.
    pub(super) is_gone: bool,
}

impl Peer {
    pub(super) fn new(endpoint: Endpoint, has_progress_thread: bool) -> Self {
        let (transfers, infos) = Default::default();
        Self {
            endpoint,
            has_progress_thread,
            transfers,
            infos,
            entered: 0,
            failure: None,
            is_gone: false,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.is_gone.then(|| self.failure.clone()).flatten().map_or(Ok(()), Err)
    }
}

/// A segment, at the same slot on every rank.
pub(super) struct Allocation {
    /// The number of the collective that created the segment.
    pub(super) serial: u64,
    /// `None` if this rank's part is empty.
    pub(super) memory: Option<MemoryId>,
    pub(super) parts: Vec<RemoteRegion>,
}

#[derive(Default)]
pub(super) struct State {
    /// The job's id, which its segments carry.
    pub(super) job: u32,
    pub(super) peers: Vec<Peer>,
    /// The rank of each endpoint, by its index.
    ranks: Vec<Option<usize>>,
    pub(super) segments: Vec<Option<Allocation>>,
    /// The collectives that this rank has entered, and completed.
    pub(super) entered: u64,
    pub(super) completed: u64,
    /// The last collective that can complete, and why later ones cannot.
    pub(super) collective_error: Option<(u64, Error)>,
    /// The first rank that failed, which this rank names when it leaves.
    pub(super) failed_rank: Option<usize>,
    scratch: Scratch,
}

impl State {
    pub(super) fn new(job: u32, peers: Vec<Peer>) -> Result<Self> {
        let mut ranks = Vec::new();
        for (rank, peer) in peers.iter().enumerate() {
            let index = peer.endpoint.index();
            ranks.resize(ranks.len().max(index + 1), None);
            if let Some(other) = ranks[index].replace(rank) {
                let ranks = vec![other, rank];
                return Err(Error::of_ranks(ErrorKind::Exchange, ranks, "gave the same address"));
            }
        }
        Ok(Self { job, peers, ranks, ..Self::default() })
    }

    /// Anyone with our address can connect, so not every endpoint is a rank's.
    fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.ranks.get(endpoint.index())?.filter(|&rank| self.peers[rank].endpoint == endpoint)
    }

    fn on_event(&mut self, links: &mut Worker, event: Event<'_>) {
        let endpoint = match &event {
            Event::Message(message) => message.endpoint(),
            Event::Done { endpoint: Some(endpoint), .. }
            | Event::Closed { endpoint, .. }
            | Event::Connected(endpoint) => *endpoint,
            _ => return,
        };
        let Some(rank) = self.rank_of(endpoint) else { return links.abort(endpoint) };
        match event {
            _ if self.peers[rank].is_gone => {}
            Event::Message(message) => {
                if let Err(Malformed) = self.on_message(links, rank, &message) {
                    let cause =
                        format!("it broke the protocol in a message of id {}", message.id());
                    self.disconnect(links, rank, cause);
                }
            }
            Event::Done { token, result: Ok(value), .. } => {
                self.peers[rank].transfers.on_done(token, value);
                self.advance(links, rank);
            }
            Event::Done { result: Err(cause), .. } | Event::Closed { cause, .. } => {
                self.disconnect(links, rank, cause)
            }
            _ => {}
        }
    }

    fn on_message(
        &mut self,
        links: &mut Worker,
        rank: usize,
        message: &Message<'_>,
    ) -> Result<(), Malformed> {
        let (header, payload, peer) = (message.header(), message.payload(), &mut self.peers[rank]);
        match message.id() {
            wire::SYNC if header > self.entered + 1 => return Err(Malformed),
            wire::SYNC => {
                peer.infos[header as usize % 2] =
                    (header, SyncInfo::read_from_bytes(payload).map_err(|_| Malformed)?);
                peer.entered = peer.entered.max(header);
            }
            wire::QUERY => self.send(links, rank, wire::QUERY_REPLY, self.entered, &[]),
            wire::QUERY_REPLY => peer.entered = peer.entered.max(header),
            wire::LEAVE => self.on_leave(rank, header, payload)?,
            wire::PACKED => {
                self.serve(links, rank, Request::decode(header).ok_or(Malformed)?, payload)?
            }
            wire::REPLY => {
                peer.transfers.on_reply(links, payload)?;
                self.advance(links, rank);
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }

    fn serve(
        &mut self,
        links: &mut Worker,
        rank: usize,
        request: Request,
        packet: &[u8],
    ) -> Result<(), Malformed> {
        let segment = self.segments.get(request.slot as usize).and_then(Option::as_ref);
        let memory = segment.and_then(|segment| segment.memory).ok_or(Malformed)?;
        let endpoint = self.peers[rank].endpoint;
        let (room, reply) = (links.max_packed(endpoint), &mut self.scratch.bytes);
        let region = links.shared_mut(memory).ok_or(Malformed)?;
        packed::serve(request.action, packet, region, room, reply)?;
        if request.wants_reply {
            let sent = links.send(endpoint, wire::REPLY, 0, reply);
            self.check_post(links, rank, sent);
        }
        Ok(())
    }

    /// A rank that aborts the job names the rank at fault, so that the error does not name the wrong one.
    fn on_leave(&mut self, rank: usize, completed: u64, payload: &[u8]) -> Result<(), Malformed> {
        let failure = match payload {
            [] => Error::of_rank(ErrorKind::PeerFailed, rank, "has left the job"),
            _ => {
                let failed = U32::read_from_bytes(payload).map_err(|_| Malformed)?.get() as usize;
                self.peers.get(failed).ok_or(Malformed)?;
                self.failed_rank.get_or_insert(failed);
                let predicate = format!("was lost to rank {rank}, which has left the job");
                Error::of_rank(ErrorKind::PeerFailed, failed, predicate)
            }
        };
        self.fail_collectives_after(completed, &failure);
        self.peers[rank].failure.get_or_insert(failure);
        Ok(())
    }

    pub(super) fn fail_collectives_after(&mut self, collective: u64, cause: &Error) {
        // Completed collectives cannot fail any more. Among equal limits, keep the first cause.
        let collective = collective.max(self.completed);
        if self.collective_error.as_ref().is_none_or(|(last, _)| collective < *last) {
            self.collective_error = Some((collective, cause.clone()));
        }
    }

    pub(super) fn record_failed_rank(&mut self, error: &Error) {
        if matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::TimedOut) {
            self.failed_rank = self.failed_rank.or(error.ranks().first().copied());
        }
    }

    fn disconnect(&mut self, links: &mut Worker, rank: usize, cause: impl Display) {
        if self.peers[rank].failure.is_none() {
            let failure = Error::of_rank(ErrorKind::PeerFailed, rank, format!("was lost: {cause}"));
            self.fail_collectives_after(0, &failure);
            self.record_failed_rank(&failure);
            self.peers[rank].failure = Some(failure);
        }
        self.peers[rank].is_gone = true;
        links.abort(self.peers[rank].endpoint);
    }

    /// Handles a refusal by the link. A correct rank stays far from the limit on pending requests,
    /// so `Busy` means that it asks for replies and takes none. If the endpoint is ending, an event
    /// will say why.
    fn check_post(&mut self, links: &mut Worker, rank: usize, posted: Result<(), LinkError>) {
        match posted {
            Err(LinkError::Busy) => {
                self.disconnect(links, rank, "it asks for more replies than it takes")
            }
            Err(error) if !error.ends_endpoint() => self.disconnect(links, rank, error),
            _ => {}
        }
    }

    pub(super) fn send(
        &mut self,
        links: &mut Worker,
        rank: usize,
        id: u8,
        header: u64,
        payload: &[u8],
    ) {
        if !self.peers[rank].is_gone {
            let sent = links.send(self.peers[rank].endpoint, id, header, payload);
            self.check_post(links, rank, sent);
        }
    }

    pub(super) fn advance(&mut self, links: &mut Worker, rank: usize) {
        let peer = &mut self.peers[rank];
        let posted = peer.transfers.advance(links, peer.endpoint, &mut self.scratch);
        self.check_post(links, rank, posted);
    }
}
