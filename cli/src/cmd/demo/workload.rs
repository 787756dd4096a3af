//! The two timed workloads: small writes, and RPCs at their server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Pool, Rc, Region, Shared};

use crate::common::endpoint::{Endpoint, Iface, connect};
use crate::common::wait::Deadline;

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
/// The messages between two readings of the clock.
pub(super) const ROUND: u64 = 64;
pub(super) const BATCH: usize = 16;
/// The size of an RPC's buffers.
pub(super) const BUFFER_BYTES: usize = 128;
/// An RPC's messages start with its id.
pub(super) const ID_BYTES: usize = size_of::<u64>();

/// Connects two endpoints that can receive one round, and send two.
pub(super) fn pair(ifaces: [&Iface; 2]) -> Result<[Endpoint<Rc>; 2]> {
    let round = ROUND as usize;
    let [a, b] = ifaces.map(|iface| {
        let cq = iface.device().completion_queue(3 * round)?;
        iface.endpoint(cq, |qp| qp.send_depth(2 * round).recv_depth(round))
    });
    let (mut a, mut b) = (a?, b?);
    connect(&mut a.qp, &mut b.qp).map(|()| [a, b])
}

/// Calls `done` until it returns `true`.
pub(super) fn until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    Deadline::new(TIMEOUT).until(|| Ok(done()?.then_some(())))
}

/// Waits for the CQE of the last message, so that no timed poll has to wait.
fn settle() -> Result<()> {
    let start = Instant::now();
    until(|| Ok(start.elapsed() > Duration::from_micros(100)))
}

/// Posts signalled 8-byte inline writes, each of its own `wr_id`, and polls for them.
pub(super) trait Writer {
    /// Posts the `N` ids from `first` with one doorbell.
    fn post<const N: usize>(&mut self, first: u64) -> Result<()>;
    /// Polls once for up to `BATCH` completions, and returns their number. Adds the ids of the
    /// successes to `sum`.
    fn poll(&mut self, sum: &mut u64) -> Result<usize>;
}

/// Times the posting of a round of writes, `N` to a doorbell.
#[inline(never)]
pub(super) fn post<const N: usize>(writer: &mut impl Writer, first: u64) -> Result<Duration> {
    let start = Instant::now();
    for id in (first..first + ROUND).step_by(N) {
        writer.post::<N>(id)?;
    }
    Ok(start.elapsed())
}

/// Polls for that round. Returns the time only if all its completions were ready from the start.
#[inline(never)]
pub(super) fn poll(
    writer: &mut impl Writer,
    target: &Region<Shared>,
    first: u64,
) -> Result<Option<Duration>> {
    until(|| Ok(target.load_acquire(0)? == first + ROUND - 1))?;
    settle()?;

    let (mut polled, mut sum) = (0, 0);
    let start = Instant::now();
    for _ in 0..ROUND as usize / BATCH {
        polled += writer.poll(&mut sum)?;
    }
    let time = Some(start.elapsed()).filter(|_| polled == ROUND as usize);
    until(|| {
        polled += writer.poll(&mut sum)?;
        Ok(polled >= ROUND as usize)
    })?;
    let expected: u64 = (first..first + ROUND).sum();
    ensure!(sum == expected, "a write failed or came back with another id");
    Ok(time)
}

/// Answers each request with the same id and length: inline if that fits, and otherwise by pointer.
/// A server signals one response in each round, and keeps a round of receives posted.
pub(super) trait Server {
    /// Polls once for up to `BATCH` completions, answers with one doorbell, and reposts the
    /// receives. Returns the number of completions.
    fn serve(&mut self) -> Result<usize>;
    fn answered(&self) -> u64;
}

/// Returns the length of the longest response that goes inline.
pub(super) fn max_inline(server: &Endpoint<Rc>) -> usize {
    server.qp.limits().max_inline.min(BUFFER_BYTES / 2)
}

/// Creates a pool, and posts a round of receives from it.
pub(super) fn post_receives(endpoint: &mut Endpoint<Rc>) -> Result<Pool> {
    let mut pool = endpoint.iface.pd.pool(BUFFER_BYTES).chunk(4 * ROUND as usize).build()?;
    endpoint.qp.refill_from(&mut pool, ROUND as usize)?;
    Ok(pool)
}

/// The RPC client, which is not timed.
pub(super) struct Client {
    endpoint: Endpoint<Rc>,
    pool: Pool,
}

/// Returns a pseudo-random length from `ID_BYTES` to `BUFFER_BYTES`.
fn len(id: u64) -> usize {
    let random = id.wrapping_mul(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    ID_BYTES + random as usize % (BUFFER_BYTES - ID_BYTES + 1)
}

impl Client {
    pub(super) fn new(mut endpoint: Endpoint<Rc>) -> Result<Self> {
        Ok(Self { pool: post_receives(&mut endpoint)?, endpoint })
    }

    /// Runs a round. Returns the server's time only if all requests were ready from the start.
    pub(super) fn round(&mut self, server: &mut impl Server) -> Result<Option<Duration>> {
        let Self { endpoint: Endpoint { cq, qp, .. }, pool } = self;
        let mut ids = server.answered()..server.answered() + ROUND;
        for id in ids.clone() {
            let mut request = pool.get()?;
            request.extend_from_slice(&id.to_ne_bytes())?;
            request.set_len(len(id))?;
            qp.send().buffer(request)?;
        }
        qp.drain(cq, TIMEOUT, |sent| sent.into_buffer().into_iter().for_each(|it| pool.put(it)))?;
        settle()?;

        let start = Instant::now();
        while server.answered() < ids.end && server.serve()? > 0 {}
        let time = Some(start.elapsed()).filter(|_| server.answered() == ids.end);
        until(|| Ok(server.answered() == ids.end || server.serve().map(|_| false)?))?;

        let mut responses = Vec::new();
        until(|| {
            cq.poll(|completion| responses.push(completion));
            Ok(responses.len() >= ROUND as usize)
        })?;
        for response in responses {
            response.result()?;
            let (id, response) =
                ids.next().zip(response.into_buffer()).context("an unmatched CQE")?;
            let is_correct = response.len() == len(id) && response.starts_with(&id.to_ne_bytes());
            ensure!(is_correct, "the response to request {id} arrived damaged");
            pool.put(response);
        }
        qp.refill_from(pool, ROUND as usize)?;
        Ok(time)
    }
}
