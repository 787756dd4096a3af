//! Two processes on upstream verbs, with a QP each, connected to each other.

use mlx5_emulator::{Emulator, Nic};
use mlx5_testkit::VerbsProcess;
use mlx5_testkit::verbs::{ALL_ACCESS, RC, UD, flag, op, required_masks, state};

/// The size of each end's buffer.
pub(crate) const BUFFER: u64 = 1 << 20;
pub(crate) const QKEY: u64 = 0x1111;
/// What `Setup::timeout` stands for by default: 4.096 µs times 2^14.
pub(crate) const TIMEOUT: std::time::Duration = std::time::Duration::from_nanos(4096 << 14);

/// A paused NIC, so that each test decides when it runs.
pub(crate) fn paused() -> Emulator {
    Emulator::new().paused(true).pedantic(true)
}

/// Runs `body` on a fresh pair under a paused NIC.
pub(crate) fn with_pair(setup: Setup, body: impl FnOnce(&Nic, End, End)) {
    with_pair_on(paused(), setup, body);
}

pub(crate) fn with_pair_on(emulator: Emulator, setup: Setup, body: impl FnOnce(&Nic, End, End)) {
    emulator.test(|nic| {
        let (a, b) = End::pair(setup, setup);
        body(nic, a, b);
    });
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub transport: u64,
    pub device: u64,
    pub port: u64,
    /// The source GID index, which also makes the path global.
    pub gid: Option<u64>,
    pub depth: u64,
    pub cq_depth: u64,
    pub srq: bool,
    pub thread_domain: bool,
    pub signal_all: bool,
    pub mtu: u64,
    pub access: u64,
    pub psn: u64,
    pub timeout: u64,
    pub retries: u64,
    pub rnr_retries: u64,
    pub read_depth: u64,
    pub responder_depth: u64,
    pub qkey: u64,
}

pub(crate) const DEFAULT: Setup = Setup {
    transport: RC,
    device: 0,
    port: 1,
    gid: None,
    depth: 16,
    cq_depth: 255,
    srq: false,
    thread_domain: false,
    signal_all: false,
    mtu: 1024,
    access: ALL_ACCESS,
    psn: 0,
    timeout: 14,
    retries: 7,
    rnr_retries: 7,
    read_depth: 1,
    responder_depth: 1,
    qkey: QKEY,
};

pub(crate) fn on(transport: u64) -> Setup {
    Setup { transport, ..DEFAULT }
}

/// What one end knows of the other.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peer {
    pub qpn: u32,
    pub buffer: u64,
    pub key: u64,
    pub path: [u64; 5],
}

pub(crate) struct End {
    pub verbs: VerbsProcess,
    pub setup: Setup,
    pub context: u64,
    pub pd: u64,
    pub channel: u64,
    pub cq: u64,
    pub srq: u64,
    pub qp: u64,
    pub qpn: u32,
    pub buffer: u64,
    pub mr: u64,
    pub key: u64,
    pub peer: Peer,
    ah: u64,
}

/// A send request. [`End::request`] returns a valid one to change.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub id: u64,
    pub opcode: u64,
    pub flags: u64,
    /// Address and key; on UD, the address handle and the QP.
    pub remote: [u64; 2],
    /// The compare or add value, and the swap value; on UD, the Q_Key.
    pub operands: [u64; 2],
    /// Address, length and key of each.
    pub sges: Vec<[u64; 3]>,
}

pub(crate) const IMMEDIATE: u64 = 0x1234_5678;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Completion {
    pub id: u64,
    pub status: u64,
    pub len: u64,
    pub immediate: u64,
    pub source_qpn: u32,
    pub slid: u64,
    pub has_grh: bool,
}

impl End {
    /// An end whose QP is in RESET.
    pub(crate) fn new(setup: Setup) -> Self {
        let verbs = VerbsProcess::spawn();
        let context = verbs.create("open", &[setup.device]);
        verbs.run("use_port", &[setup.port]);
        let pd = verbs.create("pd", &[context]);
        let pd = if setup.thread_domain { verbs.create("thread_domain", &[pd]) } else { pd };
        let channel = verbs.create("channel", &[context]);
        let cq = verbs.create("cq", &[context, setup.cq_depth, channel]);
        let srq = if setup.srq { verbs.create("srq", &[pd, setup.depth]) } else { 0 };
        let buffer = verbs.create("map", &[BUFFER, 3]);
        let [mr, key] = verbs.call("mr", &[pd, buffer, BUFFER, buffer, ALL_ACCESS]);
        let peer = Peer::default();
        let mut end = Self {
            verbs,
            setup,
            context,
            pd,
            channel,
            cq,
            srq,
            qp: 0,
            qpn: 0,
            buffer,
            mr,
            key,
            peer,
            ah: 0,
        };
        end.new_qp();
        end
    }

    pub(crate) fn pair(a: Setup, b: Setup) -> (Self, Self) {
        let (mut a, mut b) = (Self::new(a), Self::new(b));
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTS);
        (a, b)
    }

    /// Makes another QP, and forgets the last.
    pub(crate) fn new_qp(&mut self) {
        let Setup { transport, depth, signal_all, .. } = self.setup;
        let [qp, qpn] = self
            .verbs
            .call("qp", &[self.pd, self.cq, self.srq, transport, depth, 60, signal_all.into()]);
        (self.qp, self.qpn) = (qp, qpn as u32);
    }

    /// The path to this end from one that is set up as `source`.
    pub(crate) fn path_from(&self, source: Setup) -> [u64; 5] {
        let [_, _, lid] = self.verbs.call("port", &[self.context]);
        let [high, low] = self.verbs.call("gid", &[self.context, self.setup.gid.unwrap_or(0)]);
        [lid, source.gid.is_some().into(), source.gid.unwrap_or(0), high, low]
    }

    /// Learns the other end's address, and takes the QP from RESET as far as `last`.
    pub(crate) fn connect(&mut self, other: &Self, last: u64) {
        let path = other.path_from(self.setup);
        self.peer = Peer { qpn: other.qpn, buffer: other.buffer, key: other.key, path };
        if self.setup.transport == UD {
            self.ah = self.verbs.create("ah", &[&[self.pd][..], &path].concat());
        }
        for (state, mask) in (state::INIT..=last).zip(required_masks(self.setup.transport)) {
            self.modify(state, mask).unwrap();
        }
    }

    pub(crate) fn modify(&self, state: u64, mask: u64) -> Result<(), i32> {
        let Setup { mtu, access, psn, timeout, retries, rnr_retries, read_depth, qkey, .. } =
            self.setup;
        let (peer, mtu) = (self.peer.qpn.into(), u64::from(mtu.ilog2()) - 7);
        let args =
            [self.qp, mask, state, peer, mtu, access, qkey, psn, timeout, retries, rnr_retries];
        self.verbs
            .try_call(
                "modify",
                &[&args[..], &self.peer.path, &[read_depth, self.setup.responder_depth]].concat(),
            )
            .map(drop)
    }

    pub(crate) fn move_to(&self, state: u64) {
        self.modify(state, 1).unwrap();
    }

    pub(crate) fn state(&self) -> u64 {
        self.verbs.create("state", &[self.qp])
    }

    pub(crate) fn sge(&self, offset: u64, len: u64) -> [u64; 3] {
        [self.buffer + offset, len, self.key]
    }

    /// A signalled request with id 1, between the starts of the two buffers.
    pub(crate) fn request(&self, opcode: u64, len: u64) -> Request {
        let (remote, operands) = match self.setup.transport {
            UD => ([self.ah, self.peer.qpn.into()], [QKEY, 0]),
            _ => ([self.peer.buffer, self.peer.key], [1, 0]),
        };
        let sges = if len == 0 { Vec::new() } else { vec![self.sge(0, len)] };
        Request { id: 1, opcode, flags: flag::SIGNALED, remote, operands, sges }
    }

    #[track_caller]
    pub(crate) fn post(&self, request: Request) {
        let Request { id, opcode, flags, remote, operands, sges } = request;
        let args =
            [&[self.qp, id, opcode, flags, IMMEDIATE][..], &remote, &operands, sges.as_flattened()];
        self.verbs.run("send", &args.concat());
    }

    #[track_caller]
    pub(crate) fn start(&self, opcode: u64, len: u64) {
        self.post(self.request(opcode, len));
    }

    /// Sends `len` bytes for each id. A receiver tells them apart by their lengths.
    pub(crate) fn send_lengths(&self, lengths: impl IntoIterator<Item = u64>) {
        lengths.into_iter().for_each(|id| self.post(Request { id, ..self.request(op::SEND, id) }));
    }

    #[track_caller]
    pub(crate) fn receive_into(&self, id: u64, sges: &[[u64; 3]]) {
        self.verbs.run("recv", &[&[self.qp, id][..], sges.as_flattened()].concat());
    }

    /// Posts receives of 8 KiB at the start of the buffer, with ids from 0.
    pub(crate) fn receive(&self, count: u64) {
        (0..count).for_each(|id| self.receive_into(id, &[self.sge(0, 8192)]));
    }

    pub(crate) fn poll(&self) -> Vec<Completion> {
        let completion = |wc: Vec<u64>| Completion {
            id: wc[0],
            status: wc[1],
            len: wc[2],
            immediate: wc[3],
            source_qpn: wc[4] as u32,
            slid: wc[5],
            has_grh: wc[6] & 1 != 0,
        };
        self.verbs.drain("poll", self.cq).into_iter().map(completion).collect()
    }

    pub(crate) fn statuses(&self) -> Vec<u64> {
        self.poll().iter().map(|completion| completion.status).collect()
    }

    /// The payload lengths of the receives that have completed.
    pub(crate) fn lengths(&self) -> Vec<u64> {
        let header = if self.setup.transport == UD { 40 } else { 0 };
        self.poll()
            .iter()
            .inspect(|wc| assert_eq!(wc.status, 0))
            .map(|wc| wc.len - header)
            .collect()
    }

    /// The type and the object of each asynchronous event.
    pub(crate) fn events(&self) -> Vec<(u64, u64)> {
        self.verbs
            .drain("async_event", self.context)
            .iter()
            .map(|event| (event[0], event[1]))
            .collect()
    }

    /// The CQ of each completion event.
    pub(crate) fn cq_events(&self) -> Vec<u64> {
        self.verbs.drain("cq_event", self.channel).concat()
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) {
        self.verbs.poke(self.buffer + offset, bytes);
    }

    pub(crate) fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        self.verbs.peek(self.buffer + offset, len)
    }
}

/// Bytes that repeat at no power of two, and include no zero.
pub(crate) fn pattern(len: u64) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}
