//! One end of a pingpong: a QP that has at most one message on its way in each direction.

use anyhow::{Result, bail, ensure};
use mlx5_direct::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, ErrorKind, Port, QueuePair,
};

use super::Args;
use crate::common::peer::{self, GRH_BYTES, Link, Record};
use crate::common::wait::Patience;

const SEND_DEPTH: usize = 16;
const MAX_INLINE: usize = 256;
/// The stock programs post one buffer many times. Each of our receives owns one, so bound them.
const RECEIVE_BYTES: usize = 4 << 20;
/// In a fresh buffer, so that a message that was never delivered cannot pass for zeros.
const POISON: u8 = 0xa5;

pub(super) struct Endpoint<T> {
    device: Device,
    qp: QueuePair<T>,
    cq: CompletionQueue,
    channel: Option<CompletionChannel>,
    patience: Patience,
    size: usize,
    port: Port,
    /// Told a GID, a stock peer adds a GRH, which it cannot do without a `-g` of its own.
    tells_gid: bool,
    peer_qpn: u32,
    /// There is one buffer more than the receive queue holds.
    spare: Vec<Buffer>,
    sending: bool,
    arrived: Option<Buffer>,
}

impl<T: Link> Endpoint<T> {
    pub(super) fn open(args: &Args) -> Result<Self> {
        let device = args.device.open()?;
        let size = args.size();
        let port = peer::port(&device, args.device.port.ib_port, size)?;
        let mut route = args.device.route().port(port.number);
        if T::DATAGRAM {
            check_datagram(args, &port)?;
        } else {
            route = args.peer.connected(route, &port)?;
        }

        let capacity = size.max(1) + if T::DATAGRAM { GRH_BYTES } else { 0 };
        let depth = (args.rx_depth as usize)
            .min((RECEIVE_BYTES / capacity).max(1))
            .min(device.info().max_depth as usize);
        let channel = args.peer.events.then(|| device.completion_channel()).transpose()?;
        let cq = match &channel {
            Some(channel) => device.cq_builder().channel(channel).build(SEND_DEPTH + depth)?,
            None => device.completion_queue(SEND_DEPTH + depth)?,
        };
        let pd = device.protection_domain()?;
        let builder = || {
            let builder = pd.qp::<T>(&cq).route(route).scatter_to_cqe(true);
            builder.send_depth(SEND_DEPTH).recv_depth(depth)
        };
        let qp = match builder().max_inline(if size <= MAX_INLINE { size } else { 0 }).build() {
            Err(error) if error.kind() == ErrorKind::Limit => builder().max_inline(0).build()?,
            qp => qp?,
        };
        let mut spare = pd.buffers(depth + 1, capacity)?;
        for buffer in &mut spare {
            buffer.set_len(capacity)?;
            buffer.fill(POISON);
        }

        let mut endpoint = Self {
            device,
            qp,
            cq,
            channel,
            patience: Patience::new(args.peer.socket.timeout()),
            size,
            tells_gid: port.needs_grh || args.device.gid_idx.is_some(),
            port,
            peer_qpn: 0,
            spare,
            sending: false,
            arrived: None,
        };
        endpoint.refill()?;
        Ok(endpoint)
    }

    pub(super) fn describe(&self, args: &Args) -> String {
        peer::describe(&self.device, self.qp.doorbell(), &self.cq, args.peer.events)
    }

    pub(super) fn record(&self) -> Record {
        Record::new(&self.qp.address(), self.tells_gid)
    }

    pub(super) fn connect(&mut self, record: Record) -> Result<T::Peer> {
        let address = record.address(&self.port)?;
        self.peer_qpn = address.qpn();
        Ok(T::connect(&mut self.qp, &address)?)
    }

    /// Sends a message that was received.
    pub(super) fn send(&mut self, peer: &T::Peer, message: Buffer) -> Result<()> {
        // On UC and UD, an answer that finds no receive is lost.
        self.refill()?;
        let inline = message.len() <= self.qp.limits().max_inline;
        let request = T::message(&mut self.qp, peer).signaled(0);
        if inline {
            request.inline(&message)?;
            self.spare.push(message);
        } else {
            request.buffer(message)?;
        }
        self.qp.ring();
        self.sending = true;
        Ok(())
    }

    pub(super) fn send_copy(&mut self, peer: &T::Peer, bytes: &[u8]) -> Result<()> {
        let Some(mut message) = self.spare.pop() else { bail!("no buffer is free to send from") };
        message.clear();
        message.extend_from_slice(bytes)?;
        self.send(peer, message)
    }

    /// Waits for the peer's next message, and for our last one to have left.
    pub(super) fn receive(&mut self) -> Result<Buffer> {
        self.finish()?;
        loop {
            match self.arrived.take() {
                Some(message) => return Ok(message),
                None => self.progress()?,
            }
        }
    }

    /// Waits for our last message to have left.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.patience.restart();
        while self.sending {
            self.progress()?;
        }
        Ok(())
    }

    pub(super) fn recycle(&mut self, buffer: Buffer) -> Result<()> {
        self.spare.push(buffer);
        self.refill()
    }

    fn refill(&mut self) -> Result<()> {
        while self.qp.recv_free() > 0
            && let Some(mut buffer) = self.spare.pop()
        {
            buffer.clear();
            self.qp.receive(0, buffer)?;
        }
        Ok(())
    }

    /// Takes one completion, or waits a while for one.
    fn progress(&mut self) -> Result<()> {
        let mut next = None;
        self.cq.poll_at_most(1, |completion| next = Some(completion));
        let in_time = match next {
            Some(completion) => self.take(completion)? || self.patience.left().is_some(),
            None => self.patience.idle(self.channel.as_mut(), &mut [&mut self.cq])?,
        };
        ensure!(
            in_time,
            "nothing came from the peer for {:?}: it has stopped, a message was lost, or its \
             --transport, -s, -m or -n differs",
            self.patience.timeout()
        );
        Ok(())
    }

    /// Gives `false` for a datagram from a stranger, which is dropped.
    fn take(&mut self, completion: Completion) -> Result<bool> {
        let len = completion.result()?;
        if !completion.operation().is_receive() {
            self.sending = false;
            self.spare.extend(completion.into_buffer());
        } else if completion.sender().is_some_and(|sender| sender.qpn != self.peer_qpn) {
            self.spare.extend(completion.into_buffer());
            return self.refill().map(|()| false);
        } else {
            let size = self.size;
            ensure!(len == size, "the peer sent {len} bytes, not {size}: give both the same -s");
            ensure!(self.arrived.is_none(), "the peer sent a message out of turn");
            self.arrived = completion.into_buffer();
        }
        Ok(true)
    }
}

fn check_datagram(args: &Args, port: &Port) -> Result<()> {
    let (size, active) = (args.size(), port.active_mtu);
    ensure!(args.peer.mtu.is_none(), "UD has no path MTU: leave -m out");
    ensure!(
        size <= active.bytes() as usize,
        "a datagram of {size} bytes is above the port's MTU: use -s {active} or less"
    );
    Ok(())
}
