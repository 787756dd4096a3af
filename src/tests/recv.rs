//! A real RQ or SRQ, and the device that reads it.

use std::sync::Arc;

use mlx5_hwdefs::doorbell::DBREC_RECV;
use mlx5_hwdefs::{Be16, Be32, CqeOpcode, DS_BYTES, DataSeg, GRH_BYTES, SrqNextSeg, Syndrome};

use super::books::{Books, Cause, Outcome, Posted, check_refusal};
use super::cq::{Cq, noisy_cqe};
use super::plain::Plain;
use super::world::Owner;
use super::{Dice, plain};
use crate::error::{Operation, PostError};
use crate::memory::{Buffer, DomainId, Refused, Sge};
use crate::queue::{RecvBackend, RecvLayout, RecvQueue, Reservation, Role, WorkQueue};

#[derive(Clone, Copy)]
pub(super) struct RecvShape {
    pub(super) depth: u32,
    pub(super) sges: usize,
    pub(super) scatters: bool,
    /// The first position, and the device's first counter.
    pub(super) start: (u64, u16),
}

impl RecvShape {
    pub(super) fn roll(dice: &mut Dice) -> Self {
        let (depth, sges) = (dice.pick(&[3, 1, 2, 4, 7, 3, 7, 18]), dice.within(1..=4));
        let position = dice.before_wrap(&[0, 16, 32]);
        let start = (position, dice.before_wrap(&[0, 16, 16]).min(position) as u16);
        Self { depth, sges, scatters: dice.one_in(2), start }
    }
}

struct InFlight {
    entry: Posted,
    /// Without its empty entries.
    list: Vec<Sge>,
    /// Its place in the ring, and what was there when it was published.
    index: u16,
    wqe: Vec<u8>,
}

/// A receive that is about to be posted.
struct Offer {
    request: InFlight,
    /// With its empty entries.
    list: Vec<Sge>,
    /// Every reason to refuse it, but for the queue's room.
    faults: Vec<PostError>,
}

pub(super) struct Receiver {
    pub(super) driver: RecvQueue,
    queue: usize,
    shape: RecvShape,
    layout: RecvLayout,
    pub(super) domain: DomainId,
    /// Those that the device has not consumed, of which it knows the first `published`.
    requests: Vec<InFlight>,
    published: usize,
    /// The device's count of posts, and the entry that it reads next.
    counter: u16,
    next: u16,
    /// The entry after the last that failed, where the flush of an SRQ starts.
    flush_from: u16,
    ring: Plain,
    record: Plain,
}

impl Receiver {
    /// Makes the RQ of `owner`, or else an SRQ. Gives `None` if the CQ has no room for it.
    pub(super) fn open(
        books: &mut Books,
        cq: &Cq,
        owner: Option<(&Owner, Role)>,
        shape: RecvShape,
    ) -> Option<Self> {
        let (RecvShape { depth, sges, start: (position, counter), .. }, linked) =
            (shape, owner.is_none());
        let stride = RecvLayout::stride_for(sges, linked);
        let entries = (depth as usize + usize::from(linked)).next_power_of_two();
        let (ring, record) = (Plain::new(entries * stride, 0xa5), Plain::new(8, 0));
        // SAFETY: the memory is kept beside the queue, and dropped after it.
        let (view, backend) =
            unsafe { (ring.ring(), RecvBackend::Direct(record.record(DBREC_RECV))) };
        let (layout, domain) =
            (RecvLayout { ring: view, stride, linked, sges }, DomainId::unique());

        let mut shared = match owner {
            Some((owner, role)) => owner.receives(role, layout.entries()),
            None => WorkQueue::srq(depth as usize),
        };
        if shape.scatters {
            shared.expect_scatter(depth as usize, sges, None);
        }
        let next = if linked { (position % entries as u64) as u16 } else { counter };
        shared.start_at(position, next);
        let reservation = Reservation::open(&cq.shared, shared, depth).ok().map(Arc::new);
        let queue = books.open(depth.into(), linked, position);
        assert_eq!(reservation.is_some(), queue.is_some());
        let mut driver = RecvQueue::new(layout, reservation?, backend, domain);
        driver.start_at(counter);
        Some(Self {
            driver,
            queue: queue?,
            shape,
            layout,
            domain,
            requests: Vec::new(),
            published: 0,
            counter,
            next,
            flush_from: next,
            ring,
            record,
        })
    }

    /// Posts a batch, one by one or as a refill. `qpn` is 0 for an SRQ.
    pub(super) fn post(&mut self, books: &mut Books, dice: &mut Dice, qpn: u32) {
        let count = dice.pick(&[1, 2, 1, 5, 0, self.shape.depth]);
        match dice.one_in(2) {
            true => self.refill(books, dice, qpn, count),
            false => (0..count).for_each(|_| self.push(books, dice, qpn)),
        }
        self.publish(books);
    }

    /// Rolls a receive into `count` buffers, and gives those unless it is raw.
    fn offer(
        &self,
        books: &mut Books,
        dice: &mut Dice,
        qpn: u32,
        is_raw: bool,
        count: usize,
    ) -> (Offer, Option<Buffer>) {
        let (id, max, is_foreign) = (books.next_id(), self.shape.sges, !is_raw && dice.one_in(40));
        let mut buffer =
            plain::buffers(dice, count, if is_foreign { DomainId::unique() } else { self.domain });
        let mut list: Vec<Sge> = plain::list(buffer.as_ref()).map(Buffer::room).collect();
        if is_raw && dice.one_in(4) {
            let len = if dice.one_in(6) { 1 << 31 } else { 0 };
            list.insert(dice.within(0..=count), Sge::new(dice.noise(), len, 7));
        }
        let (count, len, longest) = (list.len(), plain::total(&list), i32::MAX as u32);
        let faults = [
            (count > max).then_some(PostError::TooManySges { count, max }),
            (len > longest.into()).then_some(PostError::MessageTooLong { len, max: longest }),
            is_foreign.then_some(PostError::WrongDomain),
        ];

        let lent = buffer.take_if(|_| is_raw);
        let keys = plain::keys(buffer.as_ref());
        let (operation, result, contents) = (Operation::Receive, Ok(len as usize), Vec::new());
        let outcome =
            Outcome { id, qpn, operation, result, immediate: None, sender: None, keys, contents };
        let request = InFlight {
            entry: Posted::new(self.queue, outcome, lent),
            list: list.iter().copied().filter(|sge| sge.len != 0).collect(),
            index: 0,
            wqe: Vec::new(),
        };
        (Offer { request, list, faults: faults.into_iter().flatten().collect() }, buffer)
    }

    fn push(&mut self, books: &mut Books, dice: &mut Dice, qpn: u32) {
        let is_raw = dice.one_in(3);
        let count = dice.size(self.shape.sges).max((!is_raw).into());
        let (offer, buffer) = self.offer(books, dice, qpn, is_raw, count);
        let id = offer.request.entry.outcome.id;
        let result = match buffer {
            Some(buffer) => self.driver.push(id, buffer),
            // SAFETY: the books keep the memory until the receive is retired.
            None => unsafe { self.driver.push_raw(id, &offer.list) }.map_err(Refused::from),
        };
        self.enter(books, offer, result.err());
    }

    /// A refill stops when the queue has no room, and at the first refusal. It takes no more items.
    fn refill(&mut self, books: &mut Books, dice: &mut Dice, qpn: u32, count: u32) {
        let (is_raw, mut offers) = (dice.one_in(2), Vec::new());
        let items = (0..count).map(|_| {
            loop {
                let most = if is_raw { 1 } else { self.shape.sges };
                let count = dice.size(most).max((!is_raw).into());
                let (offer, buffer) = self.offer(books, dice, qpn, is_raw, count);
                if !is_raw || offer.list.len() == 1 {
                    let item = (offer.request.entry.outcome.id, offer.list[0], buffer);
                    offers.push(offer);
                    break item;
                }
            }
        });
        let mut items = items.collect::<Vec<_>>().into_iter();
        let result = match is_raw {
            // SAFETY: the books keep the memory until the receives are retired.
            true => unsafe {
                let sges = items.by_ref().map(|(id, sge, _)| (id, sge));
                self.driver.push_sges(sges).map_err(Refused::from)
            },
            false => self.driver.push_buffers(items.by_ref().map(|item| (item.0, item.2.unwrap()))),
        };
        offers.truncate(offers.len() - items.len());
        let refused = match result {
            Ok(posted) => {
                assert_eq!(posted, offers.len());
                assert_eq!(posted as u64, books.free(self.queue).min(count.into()));
                None
            }
            Err(refused) => Some((offers.pop().unwrap(), refused)),
        };
        offers.into_iter().for_each(|offer| self.enter(books, offer, None));
        if let Some((offer, refused)) = refused {
            assert_eq!(books.refusal(self.queue), None, "it took an item that had no room");
            self.enter(books, offer, Some(refused));
        }
    }

    fn enter(&mut self, books: &mut Books, mut offer: Offer, refused: Option<Refused>) {
        offer.faults.extend(books.refusal(self.queue));
        check_refusal(refused.as_ref().map(Refused::error), &offer.faults);
        if let Some(refused) = refused {
            let keys = plain::keys(refused.into_buffer().as_ref());
            return assert_eq!(keys, offer.request.entry.outcome.keys);
        }
        books.accept(self.queue);
        self.requests.push(offer.request);
    }

    /// Publishes, and checks the doorbell record and each new entry. An SRQ's are found by links.
    fn publish(&mut self, books: &mut Books) {
        assert!(self.driver.publish().is_ok());
        let (RecvLayout { stride, linked, .. }, new) =
            (self.layout, &mut self.requests[self.published..]);
        if new.is_empty() {
            return;
        }
        books.queues[self.queue].counters.doorbells += 1;
        self.counter = self.counter.wrapping_add(new.len() as u16);
        assert_eq!(self.record.word(DBREC_RECV), u32::from(self.counter));
        for request in new {
            request.index = self.next;
            request.wqe = self.ring.read(usize::from(self.next) * stride, stride);
            let mut segments = request.wqe.as_chunks::<DS_BYTES>().0.iter().copied();
            self.next = match linked {
                true => SrqNextSeg::from_bytes(segments.next().unwrap()).next_wqe_index.get(),
                false => self.next.wrapping_add(1),
            };
            let list = segments.map(DataSeg::from_bytes).take_while(|&s| s != DataSeg::TERMINATOR);
            let list = list.map(|data| Sge::new(data.addr.get(), data.bytes(), data.lkey.get()));
            assert_eq!(list.collect::<Vec<_>>(), request.list);
        }
        self.published = self.requests.len();
        assert!(self.requests.iter().all(|request| request.index != self.next));
    }

    /// Has up to `most` messages for `owner` consume entries, or one fail. Gives whether there was an
    /// entry. Only a compressed run takes more than one.
    pub(super) fn consume(
        &mut self,
        books: &mut Books,
        cq: &mut Cq,
        dice: &mut Dice,
        owner: &Owner,
        error: Option<Cause>,
        most: usize,
    ) -> bool {
        use CqeOpcode as Op;
        let Some(last) = self.published.checked_sub(1) else { return false };
        // QPs that share an SRQ finish their messages in any order.
        let first = if self.layout.linked && dice.one_in(2) { dice.within(0..=last) } else { 0 };
        let (index, grh) = (self.requests[first].index, owner.grh_bytes());
        let opcodes = [Op::RESP_SEND, Op::RESP_SEND_IMM, Op::RESP_SEND_INVAL, Op::RESP_WRITE_IMM];
        let opcode = dice.pick(&opcodes[..if owner.datagrams { 2 } else { 4 }]);
        let (mut cqe, is_write) = (noisy_cqe(dice, opcode, owner.qpn, index), opcode == opcodes[3]);

        // A run's entries have consecutive counters.
        let most = if cq.shape.compressed { dice.pick(&[most, 1, 2, 3, 9]).min(most) } else { 1 };
        let count = (self.requests[first..self.published].iter().zip(0..most as u16))
            .take_while(|(request, nth)| request.index == index.wrapping_add(*nth))
            .take_while(|(request, _)| plain::total(&request.list) as usize >= grh)
            .count();
        if let Some(error) = error.or((count == 0).then_some((Syndrome::LOCAL_LENGTH, 0x68))) {
            let (entry, _) = self.take(first, owner);
            self.flush_from = index.wrapping_add(1);
            // An RQ's errors come in order, whatever their counters.
            if !self.layout.linked && dice.one_in(2) {
                cqe.wqe_counter = Be16::new(dice.noise() as u16);
            }
            cq.write_error(cqe, error);
            books.owe_error(cq, entry, owner.life, error);
            return true;
        }
        let (start, mut lens) = (cq.produced, Vec::new());
        for index in (start..).take(count) {
            let (mut entry, list) = self.take(first, owner);
            let room = plain::total(&list) as usize;
            let len = if is_write {
                dice.noise() as usize >> 33
            } else {
                dice.size(room).clamp(grh, room)
            };
            let data = dice.bytes(if is_write { 0 } else { len });
            entry.fill(&data, grh);
            entry.outcome.result = Ok(len - grh);
            entry.outcome.operation =
                if is_write { Operation::ReceiveWrite } else { Operation::Receive };
            entry.outcome.immediate =
                (is_write || opcode == opcodes[1]).then(|| cqe.imm_inval_pkey.get());
            entry.outcome.sender = owner.datagrams.then(|| cqe.flags_rqpn.get() & 0xff_ffff);
            cqe.byte_cnt = Be32::new(len as u32);
            lens.push(len as u32);
            // SAFETY: the list is that of the entry, which is outstanding.
            unsafe {
                match count {
                    1 => cq.deliver(cqe, &list, &data, self.shape.scatters && !dice.one_in(4)),
                    _ => plain::scatter(&list, &data),
                }
            }
            books.owe(index, entry);
        }
        if count > 1 {
            cq.write_run(cqe, &lens, dice.noise() as u32);
        }
        true
    }

    /// Has the device read an entry again, for a message of `owner`.
    fn take(&mut self, place: usize, owner: &Owner) -> (Posted, Vec<Sge>) {
        let InFlight { mut entry, list, index, wqe } = self.requests.remove(place);
        let now = self.ring.read(usize::from(index) * self.layout.stride, self.layout.stride);
        assert_eq!(now, wqe, "a live entry changed");
        self.published -= 1;
        entry.outcome.qpn = owner.qpn;
        (entry, list)
    }

    /// Stops the device, and starts the counters again.
    pub(super) fn halt(&mut self, books: &mut Books, cq: &Cq) {
        self.driver.rewind();
        if self.layout.linked {
            self.requests.sort_by_key(|request| request.index.wrapping_sub(self.flush_from));
        }
        books.flush(cq, self.requests.drain(..).map(|request| request.entry));
        (self.published, self.counter, self.next) = (0, 0, 0);
    }

    pub(super) fn close(mut self, books: &mut Books, cq: &Cq) {
        self.halt(books, cq);
        books.close(cq, self.queue);
    }

    /// The WQE counters that a CQE could name.
    pub(super) fn exposure(&self) -> Vec<u16> {
        self.requests.iter().map(|request| request.index).chain([self.next]).collect()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Posted> {
        self.requests.iter().map(|request| &request.entry)
    }

    pub(super) fn audit(&self, books: &Books) {
        let queue = &books.queues[self.queue];
        assert_eq!(
            (self.driver.counters(), self.driver.is_srq()),
            (queue.counters, self.layout.linked)
        );
        assert_eq!(self.driver.free() as u64, books.free(self.queue));
        assert_eq!(self.driver.outstanding() as u64, queue.outstanding());
    }
}

impl Owner {
    fn grh_bytes(&self) -> usize {
        usize::from(self.datagrams) * GRH_BYTES
    }

    /// Its receive side.
    pub(super) fn receives(&self, role: Role, entries: usize) -> WorkQueue {
        let mut queue = WorkQueue::new(role, self.qpn, entries, self.state.clone());
        queue.grh_bytes = self.grh_bytes() as u32;
        queue
    }
}
