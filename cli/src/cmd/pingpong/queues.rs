//! One end of a pingpong: a QP with at most one message in flight in each direction.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Address, Buffer, Completion};

use crate::common::endpoint::{Endpoint, Iface, fit_inline};
use crate::common::qp_type::QpType;
use crate::common::wait::Waiter;

const SEND_DEPTH: usize = 16;
const MAX_INLINE: usize = 256;
/// The limit on receive memory. Each receive owns a buffer, whereas upstream's share one.
const RECEIVE_BYTES: usize = 4 << 20;
/// Fills a new buffer, so that a message that was never delivered cannot pass for zeros.
const POISON: u8 = 0xa5;

pub(super) struct Queues<T> {
    pub(super) endpoint: Endpoint<T>,
    waiter: Waiter,
    size: usize,
    peer_qpn: u32,
    /// There is one buffer more than the receive queue holds.
    free: Vec<Buffer>,
    sending: bool,
    received: Option<Buffer>,
}

impl<T: QpType> Queues<T> {
    pub(super) fn new(iface: &Iface, size: usize, rx_depth: usize, events: bool) -> Result<Self> {
        let (device, capacity) = (iface.device(), size.max(1) + T::GRH_BYTES);
        let depth =
            rx_depth.min((RECEIVE_BYTES / capacity).max(1)).min(device.info().max_depth as usize);
        let waiter = iface.waiter(events)?;
        let endpoint = fit_inline(&mut if size <= MAX_INLINE { size } else { 0 }, |inline| {
            iface.endpoint(waiter.cq_builder(device).build(SEND_DEPTH + depth)?, |qp| {
                qp.scatter_to_cqe(true).max_inline(inline).send_depth(SEND_DEPTH).recv_depth(depth)
            })
        })?;
        let mut free = iface.pd.buffers(depth + 1, capacity)?;
        for buffer in &mut free {
            buffer.set_len(capacity)?;
            buffer.fill(POISON);
        }
        let mut queues =
            Self { endpoint, waiter, size, peer_qpn: 0, free, sending: false, received: None };
        queues.refill(None).map(|()| queues)
    }

    pub(super) fn connect(&mut self, peer: &Address) -> Result<T::Ah> {
        self.peer_qpn = peer.qpn();
        Ok(T::connect(&mut self.endpoint.qp, peer)?)
    }

    /// Returns a free buffer that holds `bytes`.
    pub(super) fn buffer(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let mut message = self.free.pop().context("no buffer is free to send from")?;
        message.clear();
        message.extend_from_slice(bytes)?;
        Ok(message)
    }

    pub(super) fn send(&mut self, ah: &T::Ah, message: Buffer) -> Result<()> {
        // On UC and UD, an answer that finds no receive is lost.
        self.refill(None)?;
        let qp = &mut self.endpoint.qp;
        let inline = message.len() <= qp.limits().max_inline;
        let request = T::send(qp, ah).signaled(0);
        if inline {
            request.inline(&message)?;
            self.free.push(message);
        } else {
            request.buffer(message)?;
        }
        qp.ring();
        self.sending = true;
        Ok(())
    }

    /// Waits for our last send to complete, and for the peer's next message.
    pub(super) fn receive(&mut self) -> Result<Buffer> {
        self.flush()?;
        loop {
            match self.received.take() {
                Some(message) => return Ok(message),
                None => self.progress()?,
            }
        }
    }

    /// Waits for our last send to complete.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.waiter.deadline.restart();
        while self.sending {
            self.progress()?;
        }
        Ok(())
    }

    /// Frees `buffer`, and posts as many receives as fit.
    pub(super) fn refill(&mut self, buffer: Option<Buffer>) -> Result<()> {
        self.free.extend(buffer);
        while self.endpoint.qp.recv_free() > 0
            && let Some(mut buffer) = self.free.pop()
        {
            buffer.clear();
            self.endpoint.qp.receive(0, buffer)?;
        }
        Ok(())
    }

    /// Takes one completion, or waits a while for one.
    fn progress(&mut self) -> Result<()> {
        let in_time = match self.endpoint.cq.poll_one() {
            Some(completion) => self.handle(completion)? || self.waiter.deadline.left().is_some(),
            None => self.waiter.idle(&mut [&mut self.endpoint.cq])?,
        };
        ensure!(
            in_time,
            "nothing came from the peer for {:?}: it has stopped, a message was lost, or its \
             --transport, -s, -m or -n differs",
            self.waiter.deadline.timeout
        );
        Ok(())
    }

    /// Returns `false` for a datagram from another QP than the peer's, which is dropped.
    fn handle(&mut self, completion: Completion) -> Result<bool> {
        let (len, size) = (completion.result()?, self.size);
        if !completion.operation().is_receive() {
            self.sending = false;
            self.free.extend(completion.into_buffer());
        } else if completion.sender().is_some_and(|sender| sender.qpn != self.peer_qpn) {
            return self.refill(completion.into_buffer()).map(|()| false);
        } else {
            ensure!(len == size, "the peer sent {len} bytes, not {size}: give both the same -s");
            ensure!(self.received.is_none(), "the peer sent a message out of turn");
            self.received = completion.into_buffer();
        }
        Ok(true)
    }
}
