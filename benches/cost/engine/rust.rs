//! The engine on the driver's Rust API. c/engine.h is its twin.

use std::ffi::c_void;

use mlx5_direct::{Address, Completion, CompletionQueue, Operation, ProtectionDomain};

use super::cases::{Case, Traffic};
use super::store::{Store, header_of};
use super::wire::Wire;
use super::{DEPTH, Engine, Header, ROUND, Result, SLOTS};

pub(super) struct Rust<W, S> {
    send_cq: CompletionQueue,
    recv_cq: CompletionQueue,
    state: State<W, S>,
}

/// All but the CQs, so that a poll's handler can borrow it.
struct State<W, S> {
    wire: W,
    store: S,
    signal_mask: u64,
    sent: u64,
    retired: u64,
    sum: u64,
}

impl<W: Wire, S: Store> State<W, S> {
    #[inline(never)]
    fn send(&mut self, header: Header) -> Result<()> {
        if self.sent - self.retired == SLOTS as u64 {
            return Err("too many sends are outstanding".into());
        }
        self.sent += 1;
        let mut request = self.wire.send();
        if self.sent & self.signal_mask == 0 {
            request = request.signaled(self.sent);
        }
        self.store.send(request, header)
    }

    fn on_send(&mut self, completion: Completion) -> Result<()> {
        completion.result()?;
        // An unsignalled send's buffer comes back with the id 0.
        self.retired = self.retired.max(completion.id());
        self.sum += completion.id();
        self.store.sent(completion);
        Ok(())
    }

    fn on_receive(&mut self, completion: Completion) -> Result<()> {
        let len = completion.result()?;
        self.sum += len as u64;
        self.store.received::<W, _>(completion, len, |_| ())
    }

    fn on_request(&mut self, completion: Completion) -> Result<()> {
        let len = completion.result()?;
        self.sum += len as u64;
        let header = self.store.received::<W, _>(completion, len, header_of)?;
        self.send(header.filter(|header| header.len as usize == len).ok_or("a request is damaged")?)
    }
}

/// Gives the number of completions, or an error of `handle`.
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

impl<W: Wire, S: Store> Rust<W, S> {
    pub(super) fn new(pd: &ProtectionDomain, case: &Case) -> Result<Self> {
        let cq = || pd.device().completion_queue(2 * DEPTH);
        let (send_cq, recv_cq) = (cq()?, cq()?);
        let receives = if case.traffic == Traffic::Mixed { &send_cq } else { &recv_cq };
        let state = State {
            wire: W::new(pd, [&send_cq, receives])?,
            store: S::new(pd)?,
            signal_mask: case.signal_every as u64 - 1,
            sent: 0,
            retired: 0,
            sum: 0,
        };
        Ok(Self { send_cq, recv_cq, state })
    }

    pub(super) fn address(&mut self) -> Address {
        self.state.wire.qp().address()
    }
}

impl<W: Wire, S: Store> Engine for Rust<W, S> {
    fn send(&mut self, header: Header) -> Result<()> {
        self.state.send(header)
    }

    #[inline(never)]
    fn flush(&mut self) -> Result<()> {
        self.state.wire.qp().ring();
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
        self.state.store.refill(&mut self.state.wire, count)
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

    fn sum(&self) -> u64 {
        self.state.sum
    }

    fn qp(&mut self) -> *mut c_void {
        self.state.wire.qp().as_raw()
    }

    fn connect(&mut self, peer: &Address) -> Result<()> {
        self.state.wire.connect(peer)
    }
}
