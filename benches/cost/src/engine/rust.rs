//! The engine on the driver's Rust API. c/engine.h is its twin.

use std::ffi::c_void;

use mlx5_bench_loops::peer::Peer;
use mlx5_direct::{Completion, CompletionQueue, Operation, ProtectionDomain};
use zerocopy::FromBytes;

use super::cases::{Case, Traffic};
use super::endpoint::Endpoint;
use super::storage::Storage;
use super::{DEPTH, Engine, Header, ROUND, Result, SLOTS, Step};

pub(super) struct Rust<E, S> {
    send_cq: CompletionQueue,
    recv_cq: CompletionQueue,
    state: State<E, S>,
}

/// All but the CQs, so that a poll's handler can borrow it.
struct State<E, S> {
    endpoint: E,
    storage: S,
    signal_mask: u64,
    sent: u64,
    retired: u64,
    sum: u64,
}

impl<E: Endpoint, S: Storage> State<E, S> {
    #[inline(never)]
    fn send(&mut self, header: Header) -> Result<()> {
        if self.sent - self.retired == SLOTS as u64 {
            return Err("too many sends are outstanding".into());
        }
        self.sent += 1;
        let mut request = self.endpoint.send();
        if self.sent & self.signal_mask == 0 {
            request = request.signaled(self.sent);
        }
        self.storage.send(request, header)
    }

    fn on_send(&mut self, completion: Completion) -> Result<()> {
        completion.result()?;
        // An unsignalled send's buffer comes back with the id 0.
        self.retired = self.retired.max(completion.id());
        self.sum += completion.id();
        self.storage.sent(completion);
        Ok(())
    }

    fn on_receive(&mut self, completion: Completion) -> Result<()> {
        let len = completion.result()?;
        self.sum += len as u64;
        self.storage.received::<E, _>(completion, len, |_| ())
    }

    fn on_request(&mut self, completion: Completion) -> Result<()> {
        let len = completion.result()?;
        self.sum += len as u64;
        let header = self.storage.received::<E, _>(completion, len, header_of)?;
        self.send(header.filter(|header| header.len as usize == len).ok_or("a request is damaged")?)
    }
}

fn header_of(message: &[u8]) -> Option<Header> {
    Header::read_from_prefix(message).ok().map(|(header, _)| header)
}

/// Returns the number of completions, or an error of `handle`.
fn poll(
    cq: &mut CompletionQueue,
    max: usize,
    mut handle: impl FnMut(Completion) -> Result<()>,
) -> Result<usize> {
    let mut outcome = Ok(());
    let count = cq.poll_at_most(max, |completion| {
        if let Err(error) = handle(completion) {
            outcome = Err(error);
        }
    });
    outcome.map(|()| count)
}

impl<E: Endpoint, S: Storage> Rust<E, S> {
    pub(super) fn new(pd: &ProtectionDomain, case: &Case, peer: &mut Peer) -> anyhow::Result<Self> {
        let cq = || pd.device().completion_queue(2 * DEPTH);
        let (send_cq, recv_cq) = (cq()?, cq()?);
        let receives = if case.traffic == Traffic::Mixed { &send_cq } else { &recv_cq };
        let state = State {
            endpoint: E::new(pd, [&send_cq, receives], peer)?,
            storage: S::new(pd)?,
            signal_mask: case.signal_every as u64 - 1,
            sent: 0,
            retired: 0,
            sum: 0,
        };
        Ok(Self { send_cq, recv_cq, state })
    }

    #[inline(never)]
    fn flush(&mut self) -> Result<()> {
        self.state.endpoint.qp().ring();
        Ok(())
    }

    #[inline(never)]
    fn reap(&mut self, max: usize) -> Result<()> {
        poll(&mut self.send_cq, max, |completion| self.state.on_send(completion)).map(drop)
    }

    #[inline(never)]
    fn receive(&mut self, max: usize) -> Result<()> {
        poll(&mut self.recv_cq, max, |completion| self.state.on_receive(completion)).map(drop)
    }

    #[inline(never)]
    fn poll(&mut self, max: usize) -> Result<()> {
        let handle = |completion: Completion| match completion.operation() {
            Operation::Receive => self.state.on_receive(completion),
            _ => self.state.on_send(completion),
        };
        poll(&mut self.send_cq, max, handle).map(drop)
    }

    #[inline(never)]
    fn refill(&mut self, count: usize) -> Result<()> {
        self.state.storage.refill(&mut self.state.endpoint, count)
    }

    #[inline(never)]
    fn serve(&mut self, max: usize) -> Result<()> {
        if self.state.sent - self.state.retired > self.state.signal_mask {
            self.reap(ROUND)?;
        }
        let count = poll(&mut self.recv_cq, max, |completion| self.state.on_request(completion))?;
        self.flush()?;
        self.refill(count)
    }
}

impl<E: Endpoint, S: Storage> Engine for Rust<E, S> {
    fn run(&mut self, step: Step, messages: &[Header], batch: usize) -> Result<()> {
        let mut batches = messages.chunks(batch);
        match step {
            Step::Send => batches.try_for_each(|headers| {
                headers.iter().try_for_each(|&header| self.state.send(header))?;
                self.flush()
            }),
            Step::Reap => batches.try_for_each(|_| self.reap(batch)),
            Step::Receive => batches.try_for_each(|_| self.receive(batch)),
            Step::Poll => batches.try_for_each(|_| self.poll(batch)),
            Step::Refill => batches.try_for_each(|_| self.refill(batch)),
            Step::Serve => batches.try_for_each(|_| self.serve(batch)),
        }
    }

    fn sum(&self) -> u64 {
        self.state.sum
    }

    fn qp(&mut self) -> *mut c_void {
        self.state.endpoint.qp().as_raw()
    }
}
