//! Against a program on upstream libmlx5: the emulator alone, traffic both ways, and the same bytes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use mlx5_direct::Address;
use mlx5_direct::tag_matching::{TagAddress, TagError, TagEvent};
use mlx5_testkit::c;
use mlx5_testkit::driver::tag_matching::*;
use mlx5_testkit::driver::*;

cases!([direct]:
    the_emulator_holds_tags_back_until_the_counts_agree,
    the_emulator_leaves_some_rendezvous_to_software,
    the_emulator_scatters_to_large_cqes on Setup::env("MLX5_CQE_SIZE", "128"),
    our_messages_reach_its_list,
    its_messages_reach_our_list,
    list_operations_have_its_bytes,
);

const NO_TAG: u8 = 0;
const RENDEZVOUS: u8 = 1;
const FINISHED: u8 = 2;
const EAGER: u8 = 3;
/// Where the program keeps the data of a rendezvous.
const DATA: u64 = 0x80000;

/// Written out here, so that a fault in the driver's own headers cannot hide itself.
fn header(opcode: u8, context: u32, tag: u64) -> Vec<u8> {
    [&[opcode, 0, 0, 0][..], &context.to_be_bytes(), &tag.to_be_bytes()].concat()
}

/// The program `peer.c`.
struct Upstream {
    child: Child,
    replies: BufReader<ChildStdout>,
    address: TagAddress,
    /// Its region's address and key.
    region: (u64, u32),
    /// Where the next message goes, since earlier ones may not have left.
    send_offset: u64,
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

impl Upstream {
    fn new(tags: u64) -> Self {
        let mut command = Command::new(c::program(&["tests/interop/tag_matching/peer.c"]));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let address = TagAddress::new(Address::new(0, 0), 0, 0);
        let mut upstream = Self { child, replies, address, region: (0, 0), send_offset: 0x40000 };
        let [lid, sending, matching, addr, rkey] = upstream.ask("open", &[tags])[..] else {
            panic!()
        };
        let sending = Address::new(sending as u32, 0).with_lid(lid as u16);
        upstream.address = TagAddress::new(sending, matching as u32, 0);
        upstream.region = (addr, rkey as u32);
        upstream
    }

    fn connected(rig: &Rig) -> (Self, Side) {
        let (mut upstream, mut matcher) = (Self::new(8), matcher(rig, |builder| builder));
        let (peer, ours) = matcher.add_peer().unwrap();
        matcher.connect(peer, &upstream.address).unwrap();
        upstream.connect(ours.matching(), ours.sending());
        (upstream, Side { matcher, peer })
    }

    fn looped(tags: u64) -> Self {
        let mut upstream = Self::new(tags);
        upstream.connect(upstream.address.matching(), upstream.address.sending());
        upstream
    }

    fn connect(&mut self, of_sending: Address, of_matching: Address) {
        let (a, b) = (of_sending, of_matching);
        self.ask("connect", &[a.lid().into(), a.qpn(), a.psn(), b.qpn(), b.psn()].map(u64::from));
    }

    fn line(&mut self, verb: &str, arguments: &[u64]) -> String {
        let words: String = arguments.iter().map(|number| format!(" {number}")).collect();
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{verb}{words}\n").as_bytes())
            .unwrap();
        let mut reply = String::new();
        assert!(self.replies.read_line(&mut reply).unwrap() > 0, "the program died on {verb}");
        reply
    }

    fn ask(&mut self, verb: &str, arguments: &[u64]) -> Vec<u64> {
        numbers(&self.line(verb, arguments))
    }

    fn bytes(&mut self, verb: &str, arguments: &[u64]) -> Vec<u8> {
        self.ask(verb, arguments).into_iter().map(|byte| byte as u8).collect()
    }

    fn put(&mut self, offset: u64, bytes: &[u8]) {
        let words = std::iter::once(offset).chain(bytes.iter().map(|&byte| byte.into()));
        self.ask("put", &words.collect::<Vec<_>>());
    }

    fn send(&mut self, parts: &[&[u8]]) {
        let (message, at) = (parts.concat(), self.send_offset);
        self.send_offset += message.len() as u64;
        self.put(at, &message);
        self.ask("send", &[at, message.len() as u64]);
    }

    /// Sends a request for `data`, and returns it.
    fn offer(&mut self, tag: u64, data: &[u8], extra: &[u8]) -> Vec<u8> {
        self.put(DATA, data);
        let (addr, rkey, len) = (self.region.0 + DATA, self.region.1, data.len() as u32);
        let rvh = [&addr.to_be_bytes()[..], &rkey.to_be_bytes(), &len.to_be_bytes()].concat();
        let request = [&header(RENDEZVOUS, 5, tag), &rvh, extra].concat();
        self.send(&[&request]);
        request
    }

    /// Checks the kind of the next completion, and returns its id, length, tag and context.
    #[track_caller]
    fn poll(&mut self, kind: &str) -> [u64; 4] {
        let reply = self.line("poll", &[]);
        let (found, rest) = reply.split_once(':').unwrap();
        assert_eq!(found, kind, "{reply}");
        numbers(rest).try_into().unwrap()
    }

    /// The message of the next completion.
    #[track_caller]
    fn take(&mut self, kind: &str) -> Vec<u8> {
        let [offset, len, ..] = self.poll(kind);
        self.bytes("get", &[offset, len])
    }

    /// Adds a tag that is in step with the device, and returns its handle.
    #[track_caller]
    fn expect(&mut self, count: u64, tag: u64, room: u64) -> u64 {
        let handle = self.ask("add", &[count, tag, EXACT, 0, room])[0];
        self.poll("add");
        handle
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        // It ends with its input.
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}

fn finished(request: &[u8]) -> Vec<u8> {
    [&[FINISHED], &request[1..32]].concat()
}

fn the_emulator_holds_tags_back_until_the_counts_agree(_: &Rig) {
    let mut upstream = Upstream::looped(4);
    let [first, second] = [1, 2].map(|tag| header(EAGER, 0, tag));
    let older = upstream.expect(0, 1, 64);
    upstream.send(&[&second, b"a"]);
    assert_eq!(upstream.take("recv"), [&second[..], b"a"].concat());
    upstream.ask("add", &[0, 2, EXACT, 64, 64]);
    upstream.poll("add sync-req");
    upstream.send(&[&second]);
    upstream.poll("recv");
    // The tag from before the unexpected message matches all along.
    upstream.send(&[&first, b"b"]);
    assert_eq!(upstream.take("recv match data"), b"b");
    upstream.ask("del", &[1, older]);
    upstream.poll("del sync-req failed");
    upstream.send(&[&[NO_TAG]]);
    upstream.poll("no-tag");
    upstream.ask("sync", &[2]);
    upstream.poll("sync");
    upstream.send(&[&second, b"c"]);
    assert_eq!(upstream.poll("recv match data"), [64, 1, 2, 0]);

    // A tag needs no buffer, and a message of several packets has two completions.
    upstream.expect(2, 1, 0);
    upstream.send(&[&first]);
    assert_eq!(upstream.take("recv match data"), b"");
    upstream.expect(2, 1, 5000);
    upstream.send(&[&first, &pattern(1, 5000)]);
    assert_eq!(upstream.poll("recv match")[2], 1);
    assert_eq!(upstream.take("recv data"), pattern(1, 5000));
}

fn the_emulator_leaves_some_rendezvous_to_software(_: &Rig) {
    let mut upstream = Upstream::looped(4);
    // The data is too long for the buffer, or the request for the device.
    for (len, extra) in [(101, 0), (100, 33)] {
        upstream.expect(0, 1, 100);
        let request = upstream.offer(1, &pattern(1, len), &pattern(2, extra));
        assert_eq!(upstream.take("recv match data incomplete"), request);
    }
    // The QP has a send queue.
    let mut upstream = Upstream::new(4);
    upstream.connect(upstream.address.sending(), upstream.address.matching());
    upstream.expect(0, 1, 100);
    let request = upstream.offer(1, &pattern(1, 100), &[]);
    assert_eq!(upstream.take("recv match data incomplete"), request);
}

fn the_emulator_scatters_to_large_cqes(rig: &Rig) {
    let mut upstream = Upstream::looped(4);
    for (count, len) in [1, 16, 17, 48, 49, 64, 65].into_iter().enumerate() {
        let (before, data) = (rig.nic().stats().scattered_cqes, pattern(len as u64, len));
        let message = [header(EAGER, 3, 1), data.clone()].concat();
        upstream.expect(count as u64, 1, 100);
        upstream.send(&[&message]);
        assert_eq!(upstream.poll("recv match data"), [0, len as u64, 1, 3]);
        assert_eq!(upstream.bytes("get", &[0, len as u64]), data);
        upstream.send(&[&message]);
        assert_eq!(upstream.take("recv"), message);
        let scattered = u64::from(len <= 64) + u64::from(message.len() <= 64);
        assert_eq!(rig.nic().stats().scattered_cqes - before, scattered);
    }
}

fn our_messages_reach_its_list(rig: &Rig) {
    let (mut upstream, mut ours) = Upstream::connected(rig);
    let (peer, data) = (ours.peer, rig.frozen(&pattern(1, 20_000)));
    upstream.expect(0, 0x0102_0304_0506_0708, 64);
    ours.eager(peer, 0x0102_0304_0506_0708).context(0xabcd).inline(b"eager").unwrap();
    assert_eq!(upstream.poll("recv match data"), [0, 5, 0x0102_0304_0506_0708, 0xabcd]);
    assert_eq!(upstream.bytes("get", &[0, 5]), b"eager");
    ours.untagged(peer).inline(b"plain").unwrap();
    assert_eq!(upstream.take("no-tag"), b"\0plain");
    ours.eager(peer, 2).context(1).inline(b"early").unwrap();
    assert_eq!(upstream.take("recv"), [&header(EAGER, 1, 2)[..], b"early"].concat());
    assert!((0..3).all(|_| ours.sent().result().is_ok()));

    upstream.expect(1, 3, 20_000);
    ours.rendezvous(peer, 3, data.remote(), 30).unwrap();
    assert_eq!(upstream.poll("recv match")[2], 3);
    assert_eq!(upstream.take("recv data"), data[..]);
    assert_eq!(ours.sent().id(), 30);

    ours.rendezvous(peer, 4, data.remote().at(7), 40).unwrap();
    let request = upstream.take("recv");
    let field = |at: usize, len| request[at..][..len].iter().fold(0, |n, &b| n << 8 | u64::from(b));
    assert_eq!((request.len(), request[0], field(8, 8)), (32, RENDEZVOUS, 4));
    upstream.ask("read", &[0, field(28, 4), field(16, 8), field(24, 4)]);
    assert_eq!(upstream.take("other"), data[7..]);
    upstream.send(&[&finished(&request)]);
    let sent = ours.sent();
    assert_eq!((sent.id(), sent.result()), (40, Ok(())));
    ours.assert_idle(rig);
}

fn its_messages_reach_our_list(rig: &Rig) {
    let ((mut upstream, mut ours), data) = (Upstream::connected(rig), pattern(1, 20_000));
    ours.expect(rig, (0x0102_0304_0506_0708, EXACT), 64, 1);
    upstream.send(&[&header(EAGER, 0xabcd, 0x0102_0304_0506_0708), b"eager"]);
    let received = ours.received();
    assert_eq!(received.envelope().unwrap().context, 0xabcd);
    assert_eq!(whole(received), (1, b"eager".to_vec(), true));
    upstream.send(&[&[NO_TAG], b"plain"]);
    assert!(matches!(ours.next_event(), TagEvent::Untagged(_, buffer) if buffer[..] == *b"plain"));

    // The device serves the first, and leaves the second, whose request is too long, to software.
    for (extra, by_device) in [(32, true), (33, false)] {
        ours.expect(rig, (3, EXACT), 20_000, 2);
        let request = upstream.offer(3, &data, &pattern(2, extra));
        assert_eq!(whole(ours.received()), (2, data.clone(), by_device));
        assert_eq!(upstream.take("no-tag"), finished(&request));
    }

    let request = upstream.offer(4, &data, b"more");
    let message = ours.unexpected();
    assert_eq!((message.data_len(), message.payload()), (20_000, &b"more"[..]));
    ours.accept(message, rig.buffer(20_000), 3).unwrap();
    assert_eq!(whole(ours.received()), (3, data, false));
    assert_eq!(upstream.take("no-tag"), finished(&request));
    ours.assert_idle(rig);
}

/// Both go through the same history, in which entries come back out of order.
fn list_operations_have_its_bytes(rig: &Rig) {
    const TAGS: [(u64, u64); 3] = [(1, EXACT), (0xfedc_ba98 << 32, u64::MAX << 32), (3, 0xff)];
    let mut upstream = Upstream::looped(3);
    let (mut a, mut b) = sides_with(rig, |builder| builder.tags(3));
    let (trace, operations) = std::sync::mpsc::channel();
    b.trace(move |wqe| trace.send(wqe.bytes().to_vec()).unwrap());
    // For each append, our data segment and the one that the program's should be.
    let mut segments = Vec::new();
    let segment = |len: u64, key: u32, addr: u64| {
        [&(len as u32).to_be_bytes()[..], &key.to_be_bytes(), &addr.to_be_bytes()].concat()
    };

    for round in 0..4 {
        // An unexpected message comes just before the appends, so a no-op must report it.
        a.deliver(rig, 9, b"");
        upstream.send(&[&header(EAGER, 0, 9)]);
        upstream.poll("recv");
        let mut handles = Vec::new();
        for (room, (tag, mask)) in (100 + round..).zip(TAGS) {
            let buffer = rig.buffer(room as usize);
            let (sge, (addr, key)) = (buffer.sge(), upstream.region);
            segments.push((segment(room, sge.lkey, sge.addr), segment(room, key, addr)));
            let theirs = upstream.ask("add", &[round, tag, mask, 0, room])[0];
            upstream.poll("add sync-req");
            handles.push((b.add(tag, mask, buffer, 0).unwrap(), theirs));
        }
        b.unexpected();
        b.assert_idle(rig);
        upstream.ask("sync", &[round + 1]);
        upstream.poll("sync");

        a.deliver(rig, 3, b"");
        b.received().result().unwrap();
        upstream.send(&[&header(EAGER, 0, 3)]);
        upstream.poll("recv match data");
        for (ours, theirs) in [handles[round as usize % 2], handles[1 - round as usize % 2]] {
            assert!(b.remove(ours));
            assert_eq!(b.received().result(), Err(TagError::Removed));
            upstream.ask("del", &[round + 1, theirs]);
            upstream.poll("del sync-req");
        }
    }

    let (ours, mut segments): (Vec<_>, _) = (operations.try_iter().collect(), segments.into_iter());
    assert_eq!(ours.len(), 4 * 6);
    let ring = upstream.bytes("ring", &[64 * ours.len() as u64]);
    for (mut ours, theirs) in ours.into_iter().zip(ring.chunks(64)) {
        // Only the QP number and the buffer's key and address may differ.
        ours[4..7].copy_from_slice(&theirs[4..7]);
        if ours.len() == 64 {
            let (our_segment, their_segment) = segments.next().unwrap();
            assert_eq!(ours.splice(48.., their_segment).collect::<Vec<_>>(), our_segment);
        }
        assert_eq!(ours, theirs[..ours.len()]);
    }
}
