//! Receive queues, private and shared.

use std::collections::{BTreeMap, VecDeque};

use mlx5_hwdefs::doorbell::DBREC_RECV;
use mlx5_hwdefs::{DS_BYTES, DataSeg, SrqNextSeg};

use super::Ring;
use super::tag_list::TagList;
use crate::nic::memory::dma::{Dma, Extent};
use crate::nic::rules::{Checked, Rule, ensure};

/// The largest entry of a receive queue.
pub(crate) const MAX_RQ_STRIDE: u32 = 512;

/// The number of a raw packet QP's receive queue, which is an object of its own on a card.
pub(crate) fn rq_number(qpn: u32) -> u32 {
    qpn ^ 1 << 23
}

/// A posted receive.
#[derive(Debug)]
pub(crate) struct Receive {
    /// What its CQE reports: the running count on an RQ, the entry's index on an SRQ.
    counter: u16,
    pub list: Vec<DataSeg>,
}

impl Receive {
    pub(crate) fn capacity(&self) -> u64 {
        self.list.iter().map(|segment| u64::from(segment.bytes())).sum()
    }
}

/// How an SRQ finds its next entry.
#[derive(Debug)]
struct Links {
    next: u16,
    posted: Vec<bool>,
}

#[derive(Debug, Default)]
pub(crate) struct RecvQueue {
    pub ring: Ring,
    dbrec: Extent,
    /// The producer counter of a managed queue, which overrides the record.
    pub enabled: Option<u16>,
    links: Option<Links>,
    /// Whether each entry starts with a link that the NIC does not follow.
    skips_links: bool,
    fetched: u16,
    pub posted: VecDeque<Receive>,
    /// The receives of an SRQ that hold a part of a message, by QP.
    taken: BTreeMap<u32, Receive>,
    /// The NIC's round when the doorbell record was last read.
    round: u64,
    /// A rule was broken on a strict NIC, so no more entries are fetched.
    broken: bool,
    /// An SRQ raises an event once fewer receives than this are left.
    pub limit: u32,
}

impl RecvQueue {
    pub(crate) fn new(ring: Ring, dbrec: Extent) -> Self {
        Self { ring, dbrec, ..Self::default() }
    }

    pub(crate) fn shared(ring: Ring, dbrec: Extent) -> Self {
        let links = Some(Links { next: 0, posted: vec![false; ring.count as usize] });
        Self { links, ..Self::new(ring, dbrec) }
    }

    /// An SRQ whose entries are taken in the order of the ring.
    pub(crate) fn cyclic(ring: Ring, dbrec: Extent) -> Self {
        Self { skips_links: true, ..Self::new(ring, dbrec) }
    }

    /// Fetches new entries if there are none in hand. It also does so once in each `round`, so that
    /// an overrun is seen as it happens.
    pub(crate) fn refresh(&mut self, dma: &mut Dma, round: u64, strict: bool) -> Checked {
        if self.broken || !self.posted.is_empty() && self.round == round {
            return Ok(());
        }
        self.round = round;
        let checked = self.fetch(dma, true);
        self.broken = strict && checked.is_err();
        if checked.is_err() && !strict {
            self.fetch(dma, false)?;
        }
        checked
    }

    /// The receive for the message that is arriving at QP `qpn`.
    pub(crate) fn front(&self, qpn: u32) -> Option<&Receive> {
        self.taken.get(&qpn).or(self.posted.front())
    }

    /// Keeps that receive from other QPs.
    pub(crate) fn take(&mut self, qpn: u32) {
        if !self.taken.contains_key(&qpn) {
            self.taken.extend(self.posted.pop_front().map(|receive| (qpn, receive)));
        }
    }

    /// Undoes [`take`](Self::take). Returns whether the QP had a receive, which is now the oldest.
    pub(crate) fn give_back(&mut self, qpn: u32) -> bool {
        self.taken.remove(&qpn).map(|receive| self.posted.push_front(receive)).is_some()
    }

    /// Consumes the [`front`](Self::front) receive, and returns the counter for its CQE.
    pub(crate) fn pop(&mut self, qpn: u32) -> Option<u16> {
        self.give_back(qpn);
        let counter = self.posted.pop_front()?.counter;
        if let Some(links) = &mut self.links {
            links.posted[usize::from(counter) % self.ring.count as usize] = false;
        }
        Some(counter)
    }

    /// Takes in the entries that the doorbell record has come to cover. If `checks` is off, it
    /// takes as many as fit, whatever they hold.
    fn fetch(&mut self, dma: &mut Dma, checks: bool) -> Checked {
        let Ok(published) = dma.read_record(self.dbrec, DBREC_RECV) else { return Ok(()) };
        let new = self.enabled.unwrap_or(published as u16).wrapping_sub(self.fetched);
        let (outstanding, count) = (self.posted.len() + usize::from(new), self.ring.count);
        let fits = outstanding <= count as usize;
        ensure!(fits || !checks, Rule::RqOverrun, "{outstanding} are posted to a ring of {count}");
        let mut entry = [0; MAX_RQ_STRIDE as usize];
        let entry = &mut entry[..self.ring.stride as usize];
        for _ in self.posted.len()..outstanding.min(count as usize) {
            let counter = self.links.as_ref().map_or(self.fetched, |links| links.next);
            if dma.read(self.ring.entry(counter.into()), entry).is_err() {
                break;
            }
            let segments = entry.as_chunks::<DS_BYTES>().0.iter().copied();
            let mut segments = segments.skip(self.skips_links.into());
            if let Some(links) = &mut self.links {
                let index = usize::from(counter);
                let posted = links.posted.get(index).filter(|_| checks);
                ensure!(posted.is_some() || !checks, Rule::SrqLink, "there is no entry {counter}");
                ensure!(posted != Some(&true), Rule::SrqLink, "entry {counter} is posted twice");
                links.posted[index % count as usize] = true;
                let link = SrqNextSeg::from_bytes(segments.next().unwrap_or_default());
                links.next = link.next_wqe_index.get();
            }
            let list = segments.map(DataSeg::from_bytes).take_while(|seg| !seg.is_terminator());
            let list: Vec<_> = list.collect();
            // libmlx5 itself posts empty segments to an SRQ, where they count as 2 GiB.
            let empty = list.iter().find(|seg| seg.byte_count.get() == 0 && self.links.is_none());
            if let Some(segment) = empty.filter(|_| checks) {
                return Err((Rule::DataLength, format!("receive {counter} holds {segment}")));
            }
            self.posted.push_back(Receive { counter, list });
            self.fetched = self.fetched.wrapping_add(1);
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Srq {
    pub pd: u32,
    pub queue: RecvQueue,
    pub tags: Option<TagList>,
    pub xrc: Option<XrcSrq>,
}

/// What an XRC SRQ has in place of a QP of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct XrcSrq {
    pub xrcd: u32,
    pub cq: u32,
    pub user_index: u32,
}
