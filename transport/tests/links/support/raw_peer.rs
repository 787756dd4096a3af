//! A peer on a bare UD QP, which writes its packets from the documented format and can corrupt them.

use mlx5_direct::{Address, CompletionQueue, Destination, Pool, QueuePair, Rc, Ud};
pub(crate) use mlx5_testkit::driver::packets::*;
use mlx5_transport::links::{Endpoint, Link};

use super::{Node, Rig, run};

pub(crate) struct RawPeer {
    ud: QueuePair<Ud>,
    rc: Option<QueuePair<Rc>>,
    cq: CompletionQueue,
    pool: Pool,
    node: Destination,
    node_id: u64,
    epoch: u64,
    /// The node's endpoint, as packets name it.
    pub(crate) to: u64,
    pub(crate) inbox: Vec<Vec<u8>>,
}

impl RawPeer {
    pub(crate) fn new(rig: &Rig, node: &Node) -> Self {
        let pd = rig.pd_on(0);
        let cq = pd.device().completion_queue(1024).unwrap();
        let mut ud = pd.ud(&cq).build().unwrap();
        let mut pool = pd.pool(8192).build().unwrap();
        ud.refill_from(&mut pool, 128).unwrap();
        let address = node.address().to_bytes();
        let place = Address::new(word(&address, 26) as u32, 0).with_lid(ud.address().lid());
        let (node, node_id) = (ud.destination(&place).unwrap(), word(&address, 2));
        let rc = (rig.link == Link::Rc).then(|| pd.rc(&cq).build().unwrap());
        Self { ud, rc, cq, pool, node, node_id, epoch: 0, to: 0, inbox: Vec::new() }
    }

    /// Its own endpoint.
    pub(crate) fn from(&self) -> u64 {
        self.epoch << 16
    }

    pub(crate) fn hello(&self, to: u64, bound: bool) -> Vec<u8> {
        let (ud, rc) = (self.ud.address(), self.rc.as_ref().map(QueuePair::address));
        Handshake { id: 77, target: self.node_id, epoch: self.epoch, ud, rc, dc: None }
            .hello(to, bound)
    }

    /// Begins a new connection, with a window of 16, and returns the node's endpoint.
    pub(crate) fn connect(&mut self, node: &mut Node) -> Endpoint {
        self.epoch += 1;
        self.rc.iter_mut().for_each(|rc| rc.reset().unwrap());
        self.datagram(&self.hello(0, false));
        let from = self.from();
        let hello = self.expect(node, |it| it[1] == HELLO && addressee(it) == from);
        self.to = word(&hello, 16);
        if let Some(rc) = &mut self.rc {
            let peer = Address::new(word(&hello, 81) as u32, word(&hello, 85) as u32);
            rc.connect(&peer.with_lid(self.ud.address().lid())).unwrap();
        }
        let known = node.seen.connected.len();
        self.datagram(&self.hello(self.to, true));
        node.until(|node| node.seen.connected.len() > known);
        node.seen.connected[known]
    }

    pub(crate) fn datagram(&mut self, bytes: &[u8]) {
        run(|| (self.poll() == 0 && self.ud.send_free() > 0, 0));
        let mut buffer = self.pool.get().unwrap();
        buffer.extend_from_slice(bytes).unwrap();
        self.ud.send_to(&self.node).signaled(0).buffer(buffer).unwrap();
        self.ud.ring();
    }

    /// Sends on the link that it connected over.
    pub(crate) fn send(&mut self, bytes: &[u8]) {
        let Some(rc) = &mut self.rc else { return self.datagram(bytes) };
        let mut buffer = self.pool.get().unwrap();
        buffer.extend_from_slice(bytes).unwrap();
        rc.send().signaled(0).buffer(buffer).unwrap();
        rc.ring();
    }

    /// Sends the packet that is `number` in its stream, and acknowledges nothing.
    pub(crate) fn data(&mut self, kind: u8, number: u32, word: u64, body: &[u8]) {
        self.send(&packet(self.to, [kind, 0], [FIRST.wrapping_add(number), FIRST], word, body));
    }

    pub(crate) fn status(&self, kind: u8, count: u32) -> Vec<u8> {
        status(self.to, self.from(), kind, count)
    }

    fn poll(&mut self) -> usize {
        let polled = self.cq.poll(|completion| {
            let is_packet = completion.operation().is_receive() && completion.result().is_ok();
            let buffer = completion.into_buffer().unwrap();
            self.inbox.extend(is_packet.then(|| buffer.to_vec()));
            self.pool.put(buffer);
        });
        self.ud.refill_from(&mut self.pool, 128).unwrap();
        polled
    }

    /// Runs until the node sends a datagram that is `wanted`, and drops those before it.
    #[track_caller]
    pub(crate) fn expect(&mut self, node: &mut Node, wanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        let mut found = None;
        run(|| {
            let work = node.step() + self.poll();
            found = self.inbox.drain(..).find(|packet| wanted(packet));
            (found.is_some(), work)
        });
        found.unwrap()
    }

    /// Runs until the node has dealt with every datagram so far, as its denial of one more shows.
    pub(crate) fn sync(&mut self, node: &mut Node) {
        const NOBODY: u64 = u64::MAX << 16;
        self.datagram(&packet(NOBODY, [PROBE, 0], [0; 2], 1 << 16, &[0; 20]));
        self.expect(node, |packet| packet[1] == RESET && word(packet, 16) == NOBODY);
    }
}
