//! A whole RPC at its server: the request is polled, the response posted, and the receive reposted.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Completion, Operation, Pool, QueuePair, Rc};

use super::cost::{BATCH, ROUND, settle};
use super::peer::{Peer, TIMEOUT, until};

pub(super) const BUFFER_BYTES: usize = 128;
/// A message starts with its id.
pub(super) const ID_BYTES: usize = size_of::<u64>();

/// It answers a request with the same id and length: inline if that fits, and else by pointer. It
/// signals one response in each round, and has a round of receives posted.
pub(super) trait Server {
    /// Polls once for up to `BATCH`, answers with one doorbell, and reposts the receives. Gives the
    /// number of completions.
    fn serve(&mut self) -> Result<usize>;
    fn answered(&self) -> u64;
}

pub(super) fn max_inline(peer: &Peer) -> usize {
    peer.qp.limits().max_inline.min(BUFFER_BYTES / 2)
}

/// Makes a pool for sends and receives, and posts a round of receives from it.
fn stock(peer: &mut Peer) -> Result<Pool> {
    let mut pool = peer.pd.pool(BUFFER_BYTES).chunk(4 * ROUND as usize).build()?;
    peer.qp.refill_from(&mut pool, ROUND as usize)?;
    Ok(pool)
}

pub(super) struct Driver<'a> {
    peer: &'a mut Peer,
    responder: Responder,
}

/// Like the baseline, it reads only a request's id, and keeps its responses apart from its receives.
struct Responder {
    receives: Pool,
    responses: Pool,
    max_inline: usize,
    answered: u64,
}

impl<'a> Driver<'a> {
    pub(super) fn new(peer: &'a mut Peer) -> Result<Self> {
        let responses = peer.pd.pool(BUFFER_BYTES).chunk(2 * ROUND as usize).build()?;
        let responder = Responder {
            receives: stock(peer)?,
            responses,
            max_inline: max_inline(peer),
            answered: 0,
        };
        Ok(Self { peer, responder })
    }
}

impl Responder {
    fn handle(&mut self, qp: &mut QueuePair<Rc>, completion: Completion) -> Result<()> {
        completion.result()?;
        let is_request = completion.operation() == Operation::Receive;
        let Some(buffer) = completion.into_buffer() else { return Ok(()) };
        if is_request {
            self.answer(qp, &buffer)?;
            self.receives.put(buffer);
        } else {
            self.responses.put(buffer);
        }
        Ok(())
    }

    fn answer(&mut self, qp: &mut QueuePair<Rc>, request: &[u8]) -> Result<()> {
        let id = request.get(..ID_BYTES).context("a request has no id")?;
        self.answered += 1;
        let mut send = qp.send();
        if self.answered.is_multiple_of(ROUND) {
            send = send.signaled(self.answered);
        }
        if request.len() <= self.max_inline {
            return Ok(send.inline_pieces(&[id, &[0; BUFFER_BYTES][ID_BYTES..request.len()]])?);
        }
        let mut response = self.responses.get()?;
        response.extend_from_slice(id)?;
        response.set_len(request.len())?;
        Ok(send.buffer(response)?)
    }
}

impl Server for Driver<'_> {
    #[inline(never)]
    fn serve(&mut self) -> Result<usize> {
        let (Peer { cq, qp, .. }, responder) = (&mut *self.peer, &mut self.responder);
        let (before, mut outcome) = (responder.answered, Ok(()));
        let count = cq.poll_at_most(BATCH, |completion| {
            if let Err(error) = responder.handle(qp, completion) {
                outcome = Err(error);
            }
        });
        outcome?;
        qp.ring();
        qp.refill_from(&mut responder.receives, (responder.answered - before) as usize)?;
        Ok(count)
    }

    fn answered(&self) -> u64 {
        self.responder.answered
    }
}

/// The other end, which is not timed.
pub(super) struct Client<'a> {
    peer: &'a mut Peer,
    pool: Pool,
}

/// From `ID_BYTES` to `BUFFER_BYTES`, in no order.
fn len(id: u64) -> usize {
    let random = id.wrapping_mul(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    ID_BYTES + random as usize % (BUFFER_BYTES - ID_BYTES + 1)
}

impl<'a> Client<'a> {
    pub(super) fn new(peer: &'a mut Peer) -> Result<Self> {
        Ok(Self { pool: stock(peer)?, peer })
    }

    /// Runs a round. Gives the server's time only if all the requests were there from the start.
    pub(super) fn round(&mut self, server: &mut impl Server) -> Result<Option<Duration>> {
        let (Peer { cq, qp, .. }, pool) = (&mut *self.peer, &mut self.pool);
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
            let (id, response) = ids.next().zip(response.into_buffer()).context("a stray CQE")?;
            let is_right = response.len() == len(id) && response.starts_with(&id.to_ne_bytes());
            ensure!(is_right, "the response to request {id} arrived damaged");
            pool.put(response);
        }
        qp.refill_from(pool, ROUND as usize)?;
        Ok(time)
    }
}
