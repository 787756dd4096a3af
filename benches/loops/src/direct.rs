//! The driver's side of each loop case, through its public and safe API.
//!
//! A post sends a round of `N` messages, whose ids start at `id`. A poll takes their completions,
//! and returns the sum of the ids, or of the lengths received.

use std::array;

use mlx5_direct::{
    Completion, CompletionQueue, Dc, Destination, Ethernet, Frozen, Pool, QueuePair, Rc, Region,
    RemoteRegion, Shared, Ud,
};

use crate::BATCH;

type Cq = CompletionQueue;
type RcQp = QueuePair<Rc>;

const ROOM: &str = "the queue has room";
const INSIDE: &str = "the range is inside the region";

/// The memory of a path. Message `i` of `n` bytes is at offset `i * n` in each region.
pub struct Mem {
    pub payload: Region<Frozen>,
    pub sink: Region<Shared>,
    pub pool: Pool,
    pub remote: RemoteRegion,
}

#[inline(always)]
fn payloads<const N: usize, const LEN: usize>(mem: &Mem) -> &[[u8; LEN]] {
    &mem.payload.as_chunks().0[..N]
}

#[inline(never)]
pub(crate) fn write<const N: usize, const LEN: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    let remote = mem.remote;
    for (i, payload) in (0..).zip(payloads::<N, LEN>(mem)) {
        qp.write(remote.at(LEN as u64 * i)).signaled(id + i).inline(payload).expect(ROOM);
        qp.ring();
    }
}

/// Signals every write, or only the round's last.
#[inline(never)]
pub(crate) fn write_chains<const N: usize, const ALL: bool>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    let (remote, payloads) = (mem.remote, payloads::<N, 8>(mem));
    for batch in 0..N / BATCH {
        let posted = qp.chain(|chain| {
            for i in (0..BATCH).map(|i| batch * BATCH + i) {
                let (payload, i) = (&payloads[i], i as u64);
                let write = chain.write(remote.at(8 * i));
                let is_signaled = ALL || i == N as u64 - 1;
                if is_signaled { write.signaled(id + i) } else { write }.inline(payload)?;
            }
            Ok(())
        });
        posted.expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn send_pointer<const N: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    for (i, id) in (0..N).zip(id..) {
        let payload = mem.payload.slice(64 * i..64 * (i + 1)).expect(INSIDE);
        qp.send().signaled(id).gather(&[payload]).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn gather4<const N: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    for (i, id) in (0..N).zip(id..) {
        let piece =
            |j: usize| mem.payload.slice(64 * i + 16 * j..64 * i + 16 * (j + 1)).expect(INSIDE);
        qp.send().signaled(id).gather(&[piece(0), piece(1), piece(2), piece(3)]).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn read<const N: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    for (i, id) in (0..N).zip(id..) {
        let sink = mem.sink.sink(64 * i..64 * (i + 1)).expect(INSIDE);
        qp.read(mem.remote.at(64 * i as u64)).signaled(id).scatter(&[sink]).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn fetch_add<const N: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    for i in 0..N as u64 {
        let reply = mem.pool.get().expect(ROOM);
        qp.fetch_add(mem.remote.at(8 * i), 1).signaled(id + i).into_buffer(reply).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn ud_send<const N: usize>(
    qp: &mut QueuePair<Ud>,
    to: &Destination,
    mem: &mut Mem,
    id: u64,
) {
    for (id, payload) in (id..).zip(payloads::<N, 8>(mem)) {
        qp.send_to(to).signaled(id).inline(payload).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn dc_write<const N: usize>(
    qp: &mut QueuePair<Dc>,
    to: &Destination<Dc>,
    mem: &mut Mem,
    id: u64,
) {
    let remote = mem.remote;
    for (i, payload) in (0..).zip(payloads::<N, 8>(mem)) {
        qp.to(to).write(remote.at(8 * i)).signaled(id + i).inline(payload).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn ethernet16<const N: usize>(qp: &mut QueuePair<Ethernet>, mem: &mut Mem, id: u64) {
    for first in (0..N).step_by(BATCH) {
        let frame =
            |i: usize| mem.payload.slice(64 * (first + i)..64 * (first + i + 1)).expect(INSIDE);
        let (frames, last) = (array::from_fn::<_, BATCH, _>(frame), (first + BATCH - 1) as u64);
        qp.send_frames().signaled(id + last).slices(&frames).expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn pooled<const N: usize>(qp: &mut RcQp, mem: &mut Mem, id: u64) {
    for first in (id..id + N as u64).step_by(BATCH) {
        let posted = qp.chain(|chain| {
            for id in first..first + BATCH as u64 {
                let mut buffer = mem.pool.get().expect(ROOM);
                buffer.extend_from_slice(&id.to_ne_bytes())?;
                chain.send().signaled(id).buffer(buffer)?;
            }
            Ok(())
        });
        posted.expect(ROOM);
        qp.ring();
    }
}

#[inline(never)]
pub(crate) fn refill<const N: usize>(qp: &mut RcQp, mem: &mut Mem, _: u64) {
    for _ in 0..N / BATCH {
        qp.refill_from(&mut mem.pool, BATCH).expect(ROOM);
    }
}

/// Posts one write on each QP in turn.
pub(crate) fn post_to_each<const N: usize>(qps: &mut [RcQp], mem: &mut Mem, id: u64) {
    for (i, payload) in (0..).zip(payloads::<N, 8>(mem)) {
        let qp = &mut qps[(id + i) as usize % qps.len()];
        qp.write(mem.remote.at(8 * i)).signaled(id + i).inline(payload).expect(ROOM);
        qp.ring();
    }
}

#[inline(always)]
fn id_and_status(completion: &Completion) -> u64 {
    completion.id() + u64::from(completion.result().is_err())
}

/// Takes `cqes` completions, up to 16 at a time, and sums what `handle` returns.
#[inline(always)]
fn poll(cq: &mut Cq, cqes: usize, mut handle: impl FnMut(Completion) -> u64) -> u64 {
    let (mut sum, batch) = (0, cqes.min(BATCH));
    for _ in 0..cqes / batch {
        assert!(cq.poll_at_most(batch, |completion| sum += handle(completion)) == batch);
    }
    sum
}

/// Polls a round in which one send in `EVERY` is signalled.
#[inline(never)]
pub(crate) fn poll_ids<const N: usize, const EVERY: usize>(cq: &mut Cq, _: &mut Pool) -> u64 {
    poll(cq, N / EVERY, |completion| id_and_status(&completion))
}

#[inline(never)]
pub(crate) fn poll_pooled<const N: usize>(cq: &mut Cq, pool: &mut Pool) -> u64 {
    poll(cq, N, |completion| {
        let id = id_and_status(&completion);
        pool.put(completion.into_buffer().expect("the request had a buffer"));
        id
    })
}

#[inline(never)]
pub(crate) fn poll_receive<const N: usize>(cq: &mut Cq, pool: &mut Pool) -> u64 {
    poll(cq, N, |completion| {
        let len = completion.result().unwrap_or(0);
        pool.put(completion.into_buffer().expect("the receive had a buffer"));
        len as u64
    })
}

#[inline(never)]
pub(crate) fn poll_empty<const N: usize>(cq: &mut Cq, _: &mut Pool) -> u64 {
    (0..N).map(|_| cq.poll_at_most(BATCH, drop) as u64).sum()
}
