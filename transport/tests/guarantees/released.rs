//! Today's messenger takes either part in a conversation that was recorded from the first release.
//!
//! The other part is played from the recording. What differs from run to run is replaced: the ids
//! of workers, endpoints and requests, the QP's address, and the address and rkey of the memory.

use mlx5_direct::{
    Access, Address, CompletionQueue, Destination, Device, Memory, Pool, ProtectionDomain,
    QueuePair, RemoteRegion, Ud,
};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::packets::{ACK, FIRST, HELLO, MESSAGE, REPLY, RESET, word};
use mlx5_testkit::{PATIENCE, eventually};
use mlx5_transport::links::{
    Atomic, Endpoint, Event, Link, LinkError, Piece, Span, Worker, WorkerAddress,
};
use mlx5_transport::messages::{Messenger, Pattern};

const RECORDING: &str = include_str!("samples/conversation-v1.txt");
const TAGGED: [(u64, usize); 3] = [(1, 16), (2, 300), (3, 400)];
const TOKEN: u64 = 1 << 63;
const CLOSE: u8 = 19;
const URGENT: u8 = 0x80;
/// The ids of tagged packets.
const ANNOUNCE: u8 = 3;
const PULL: u8 = 4;
const DATA: u8 = 5;
const STATUS: u8 = 6;

fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|at| at as u8).collect()
}

fn recorded(sender: &str) -> Vec<Vec<u8>> {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let lines = RECORDING.lines().filter_map(|line| line.strip_prefix(sender));
    lines.map(|hex| hex.trim().as_bytes().chunks(2).map(byte).collect()).collect()
}

fn kind(packet: &[u8]) -> u8 {
    packet[1] & !URGENT
}

fn is_tagged(packet: &[u8], id: u8) -> bool {
    (kind(packet), packet[0]) == (MESSAGE, id)
}

/// What the receiver acts on, of each sequenced packet. Credit may come at any time, and the ids of
/// requests are the sender's own.
fn essence(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let sequenced = packets.iter().filter(|it| kind(it) <= REPLY && !is_tagged(it, STATUS));
    let essence = |packet: &Vec<u8>| {
        let mut essence = [&[packet[0], kind(packet)], &packet[16..]].concat();
        if is_tagged(packet, ANNOUNCE) {
            essence[18..26].fill(0);
        } else if is_tagged(packet, PULL) {
            essence[10..18].fill(0);
        }
        essence
    };
    sequenced.map(essence).collect()
}

/// A messenger, and a bare UD QP that plays its peer.
struct Stage {
    messenger: Messenger,
    events: Events,
    ud: QueuePair<Ud>,
    cq: CompletionQueue,
    pool: Pool,
    destination: Destination,
    /// The messenger's endpoint, as packets name it.
    to: [u8; 6],
    /// The messenger's sequenced packets, in order, and its others.
    sequenced: Vec<Vec<u8>>,
    control: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Events {
    messages: Vec<(u8, u64, Vec<u8>)>,
    done: Vec<Result<u64, LinkError>>,
    connected: Option<Endpoint>,
    closed: Option<LinkError>,
}

impl Stage {
    fn new(pd: &ProtectionDomain) -> Self {
        let worker = Worker::builder().links(&[Link::Ud]).packet_size(256).timeout(10 * PATIENCE);
        let worker = worker.retransmit_after(PATIENCE).build(pd).unwrap();
        let messenger = Messenger::builder().eager_limit(300).build(worker).unwrap();
        let cq = pd.device().completion_queue(512).unwrap();
        let (mut ud, mut pool) = (pd.ud(&cq).build().unwrap(), pd.pool(512).build().unwrap());
        ud.refill_from(&mut pool, 128).unwrap();
        let qpn = word(&messenger.address().to_bytes(), 26) as u32;
        let destination =
            ud.destination(&Address::new(qpn, 0).with_lid(ud.address().lid())).unwrap();
        let (events, sequenced, control) = Default::default();
        Self { messenger, events, ud, cq, pool, destination, to: [0; 6], sequenced, control }
    }

    /// A recorded hello, from this QP to this messenger.
    fn hello(&self, recorded: &[u8]) -> Vec<u8> {
        let (mut hello, ours) = (recorded.to_vec(), self.ud.address());
        hello[48..52].copy_from_slice(&ours.qpn().to_le_bytes());
        hello[52..54].copy_from_slice(&ours.lid().to_le_bytes());
        hello[62..70].copy_from_slice(&self.messenger.address().id().to_le_bytes());
        hello
    }

    /// Sends a packet that acknowledges all that has come.
    fn play(&mut self, recorded: &[u8]) {
        let mut packet = recorded.to_vec();
        let count = FIRST.wrapping_add(self.sequenced.len() as u32).to_le_bytes();
        packet[2..8].copy_from_slice(&self.to);
        packet[12..16].copy_from_slice(&count);
        if (ACK..RESET).contains(&packet[1]) {
            packet[24..28].copy_from_slice(&count);
        }
        let mut buffer = self.pool.get().unwrap();
        buffer.extend_from_slice(&packet).unwrap();
        self.ud.send_to(&self.destination).signaled(0).buffer(buffer).unwrap();
        self.ud.ring();
    }

    #[track_caller]
    fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        eventually(|| {
            let Self { messenger, events, cq, sequenced, control, .. } = self;
            messenger.progress_with(|_, event| match event {
                Event::Message(it) => {
                    events.messages.push((it.id(), it.header(), it.payload().into()))
                }
                Event::Done { result, .. } => events.done.push(result),
                Event::Connected(endpoint) => events.connected = Some(endpoint),
                Event::Closed { cause, .. } => events.closed = Some(cause),
                _ => {}
            });
            cq.poll(|completion| {
                let is_packet = completion.operation().is_receive();
                let Some(packet) = completion.into_buffer().filter(|_| is_packet) else { return };
                assert!(
                    matches!(kind(&packet), MESSAGE..=REPLY | HELLO..=RESET),
                    "the release cannot read it"
                );
                if kind(&packet) > REPLY {
                    control.push(packet.to_vec());
                } else {
                    let number = (word(&packet, 8) as u32).wrapping_sub(FIRST);
                    assert_eq!(number as usize, sequenced.len());
                    sequenced.push(packet.to_vec());
                }
            });
            attempt(self)
        })
    }

    /// The release refuses a hello of another version or length.
    fn take_hello(&mut self, like: &[u8]) {
        let hello = self.until(|stage| stage.control.iter().find(|it| it[1] == HELLO).cloned());
        assert_eq!((&hello[..2], hello.len()), (&like[..2], like.len()));
        self.to.copy_from_slice(&hello[18..24]);
    }

    #[track_caller]
    fn tagged(&mut self, id: u8) -> Vec<u8> {
        self.until(|stage| stage.sequenced.iter().find(|it| is_tagged(it, id)).cloned())
    }

    fn end(&mut self, expected: &[Vec<u8>]) {
        assert_eq!(self.until(|stage| stage.events.closed), LinkError::Closed);
        assert_eq!(essence(&self.sequenced), essence(expected));
        assert_eq!(self.messenger.links().counters().malformed, 0);
    }
}

fn with_stage(case: fn(&mut Stage, &ProtectionDomain)) {
    Emulator::new().pedantic(true).test(|_| {
        let pd = Device::open_default().unwrap().protection_domain().unwrap();
        case(&mut Stage::new(&pd), &pd);
    });
}

#[test]
fn a_released_client_is_served() {
    with_stage(|stage, pd| {
        let (client, server) = (recorded("A"), recorded("B"));
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let exposed = pd.shared(Memory::zeroed(24).unwrap(), access).unwrap();
        let remote = exposed.remote();
        stage.messenger.links_mut().attach(exposed);
        let receives = TAGGED.map(|(tag, _)| stage.messenger.recv(Pattern::tag(tag), vec![0; 400]));
        stage.play(&stage.hello(&client[0]));
        stage.take_hello(&server[0]);
        stage.play(&stage.hello(&client[1]));

        for mut packet in client.into_iter().skip(2).filter(|it| it[1] != RESET) {
            if (MESSAGE + 1..REPLY).contains(&packet[1]) {
                packet[16..24].copy_from_slice(&remote.addr().to_le_bytes());
                packet[24..28].copy_from_slice(&remote.rkey().to_le_bytes());
            } else if is_tagged(&packet, DATA) {
                packet[16..24].copy_from_slice(&stage.tagged(PULL)[24..32]);
            } else if packet[1] > REPLY {
                for (receive, (_, len)) in receives.into_iter().zip(TAGGED) {
                    let done = stage.until(|stage| stage.messenger.test(receive).unwrap());
                    assert_eq!(done.into_vec().unwrap(), bytes(len));
                }
            }
            stage.play(&packet);
        }
        stage.end(&server);
        assert_eq!(stage.events.messages, [(16, 0x0102_0304_0506_0708, bytes(16))]);
    });
}

/// The calls that were recorded.
fn call(stage: &mut Stage, to: Endpoint, remote: RemoteRegion, sink: Span) {
    let links = stage.messenger.links_mut();
    links.send(to, 16, 0x0102_0304_0506_0708, &bytes(16)).unwrap();
    links.put_bytes(to, remote, &bytes(24)).unwrap();
    links.get(to, &[Piece::new(sink, remote)], TOKEN).unwrap();
    links.atomic(to, remote, Atomic::FetchAdd(1), TOKEN).unwrap();
    let swap = Atomic::CompareSwap { expected: 0x0706_0504_0302_0101, new: 9 };
    links.atomic(to, remote, swap, TOKEN).unwrap();
    for (tag, len) in TAGGED {
        let send = stage.messenger.send(to, tag, &bytes(len)).unwrap();
        send.into_iter().for_each(|send| stage.messenger.detach(send));
    }
}

#[test]
fn a_released_server_is_called() {
    with_stage(|stage, pd| {
        let (client, server) = (recorded("A"), recorded("B"));
        let mut address = [b"W\x01", &stage.hello(&server[0])[24..62]].concat();
        address.extend(crc32fast::hash(&address).to_le_bytes());
        let to = stage.messenger.connect(&WorkerAddress::from_bytes(&address).unwrap()).unwrap();
        stage.take_hello(&client[0]);
        stage.play(&stage.hello(&server[0]));
        stage.play(&server[1]);
        assert_eq!(stage.until(|stage| stage.events.connected), to);

        let put = &client[3];
        let remote = RemoteRegion::new(word(put, 16), 24, word(put, 24) as u32);
        let sink = pd.shared(Memory::zeroed(24).unwrap(), Access::empty()).unwrap();
        let sink = stage.messenger.links_mut().attach(sink);
        call(stage, to, remote, Span::new(sink, 0, 24));
        stage.until(|stage| (stage.sequenced.len() >= 5).then_some(()));
        for mut packet in server.into_iter().skip(2) {
            if is_tagged(&packet, PULL) {
                packet[16..24].copy_from_slice(&stage.tagged(ANNOUNCE)[32..40]);
            } else if packet[1] == ACK {
                let count = essence(&client).len();
                stage.until(|stage| (essence(&stage.sequenced).len() >= count).then_some(()));
                stage.messenger.close(to).unwrap();
            } else if packet[1] == RESET {
                stage.until(|stage| stage.control.iter().any(|it| it[1] == CLOSE).then_some(()));
            }
            stage.play(&packet);
        }
        stage.end(&client);
        let found = [0, 0x0706_0504_0302_0100, 0x0706_0504_0302_0101];
        assert_eq!(stage.events.done, found.map(Ok));
        let mut got = [0; 24];
        stage.messenger.links().shared(sink).unwrap().read(0, &mut got).unwrap();
        assert_eq!(got[..], bytes(24));
    });
}
