//! The workloads through this driver.

use anyhow::{Context, Result};
use mlx5_direct::{Completion, Operation, Pool, QueuePair, Rc, Refused, RemoteRegion};

use super::workload::{self, BATCH, BUFFER_BYTES, ID_BYTES, ROUND, Server, Writer};
use crate::common::endpoint::Endpoint;

pub(super) struct DriverWriter {
    pub(super) endpoint: Endpoint<Rc>,
    pub(super) to: RemoteRegion,
}

impl Writer for DriverWriter {
    #[inline]
    fn post<const N: usize>(&mut self, first: u64) -> Result<()> {
        let (qp, to) = (&mut self.endpoint.qp, self.to);
        if N == 1 {
            qp.write(to).signaled(first).inline(&first.to_ne_bytes())?;
        } else {
            qp.chain(|chain| {
                for id in first..first + N as u64 {
                    chain.write(to).signaled(id).inline(&id.to_ne_bytes())?;
                }
                Ok::<_, Refused>(())
            })?;
        }
        qp.ring();
        Ok(())
    }

    #[inline]
    fn poll(&mut self, sum: &mut u64) -> Result<usize> {
        Ok(self.endpoint.cq.poll_at_most(BATCH, |completion| {
            *sum += if completion.result().is_ok() { completion.id() } else { 0 };
        }))
    }
}

pub(super) struct DriverServer {
    endpoint: Endpoint<Rc>,
    responder: Responder,
}

/// Like the baseline, this reads only a request's id, and keeps responses apart from receives.
struct Responder {
    receives: Pool,
    responses: Pool,
    max_inline: usize,
    answered: u64,
}

impl DriverServer {
    pub(super) fn new(mut endpoint: Endpoint<Rc>) -> Result<Self> {
        let responses = endpoint.iface.pd.pool(BUFFER_BYTES).chunk(2 * ROUND as usize).build()?;
        let receives = workload::post_receives(&mut endpoint)?;
        let max_inline = workload::max_inline(&endpoint);
        Ok(Self { endpoint, responder: Responder { receives, responses, max_inline, answered: 0 } })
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

impl Server for DriverServer {
    #[inline(never)]
    fn serve(&mut self) -> Result<usize> {
        let Self { endpoint: Endpoint { cq, qp, .. }, responder } = self;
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
