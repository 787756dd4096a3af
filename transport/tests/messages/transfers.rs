//! Every length and every kind of memory, on each protocol.

use mlx5_direct::{Access, Memory};
use mlx5_transport::links::{Link, MAX_SHORT, Worker};
use mlx5_transport::messages::{Data, MessageError, Messenger, Pattern, Sent};

use crate::support::*;

cases!(every_link:
    any_length_arrives_whether_it_was_expected_or_not,
    pieces_are_gathered_and_scattered,
    a_short_receive_keeps_the_first_bytes_and_says_so,
    the_nic_reads_between_regions_where_it_can,
);
cases!([rc]: the_best_link_that_both_allow_is_picked, peers_may_differ_in_their_limits);

const EAGER: usize = 8 << 10;

fn any_length_arrives_whether_it_was_expected_or_not(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    assert_eq!(net[0].links().link(to), Some(rig.link));
    let packet = net[0].links().max_packed(to);
    let edges = [1, MAX_SHORT, packet, 2 * packet - 4, EAGER, 3 * packet];
    let lengths = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1).chain([1 << 20]);
    for (len, expected) in lengths.flat_map(|len| [(len, true), (len, false)]) {
        let (message, tag) = (pattern(len as u64, len), !(len as u64) - 1);
        let early = expected.then(|| net[1].recv(Pattern::tag(tag), vec![0; len]));
        let send = net[0].send(to, tag, &message).unwrap();
        let receive = early.unwrap_or_else(|| {
            assert_eq!(net.until(|net| net[1].probe(Pattern::any())).len(), len);
            net[1].recv(Pattern::tag(tag), vec![0; len + 1])
        });
        let received = net.wait(1, receive);
        let envelope = received.result().unwrap();
        assert_eq!((envelope.peer(), envelope.tag()), (net.endpoint(1, 0), tag));
        assert!(received.into_vec().unwrap() == message, "{len} bytes");
        assert!(send.is_some() || len <= EAGER);
        if let Some(send) = send {
            assert_eq!(net.wait(0, send).result().unwrap().len(), len);
        }
    }
}

fn pieces_are_gathered_and_scattered(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.endpoint(0, 1);
    let cut = |bytes: &[u8], n| -> Vec<_> {
        bytes.chunks(n).flat_map(|it| [vec![], it.to_vec()]).collect()
    };
    for (len, owned) in
        [0, 50, 7000, 50_000].into_iter().flat_map(|len| [(len, true), (len, false)])
    {
        let message = pattern(1, len);
        let pieces = cut(&message, 13);
        let receive = net[1].recv(Pattern::any(), cut(&vec![0; len], 4999));
        if owned {
            let sent = match net[0].send_owned(to, 0, pieces.clone()) {
                Sent::Done(sent) => sent,
                Sent::Pending(request) => net.wait(0, request),
            };
            assert!(matches!(sent.into_data(), Data::Pieces(back) if back == pieces));
        } else {
            let slices: Vec<_> = pieces.iter().map(Vec::as_slice).collect();
            net[0].send_pieces(to, 0, &slices).unwrap();
        }
        let filled = net.wait(1, receive).into_data();
        assert!(matches!(filled, Data::Pieces(filled) if filled == cut(&message, 4999)));
    }
}

fn a_short_receive_keeps_the_first_bytes_and_says_so(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.endpoint(0, 1);
    for len in [16, EAGER, 40_000] {
        for room in [0, 1, len / 2, len - 1] {
            let message = pattern(room as u64, len);
            let send = net[0].send(to, 1, &message).unwrap();
            net.send(0, to, 1, b"next");
            let receive = net[1].recv(Pattern::tag(1), vec![0; room]);
            let received = net.wait(1, receive);
            let Err(MessageError::Truncated { envelope, room: kept }) = received.result() else {
                panic!("{len} bytes fitted in {room}");
            };
            assert_eq!((envelope.len(), kept), (len, room));
            assert!(matches!(received.into_data(), Data::Bytes(it) if it == message[..room]));
            assert_eq!(net.recv(1, Pattern::tag(1), 4), b"next");
            assert!(send.is_none_or(|send| net.wait(0, send).result().is_ok()));
        }
    }
}

fn the_nic_reads_between_regions_where_it_can(rig: &Rig) {
    const LEN: usize = 400_000;
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let message = pattern(3, LEN + 10);
    for (access, room) in
        [(Access::REMOTE_READ, LEN), (Access::REMOTE_READ, 99), (Access::empty(), LEN)]
    {
        let source = net[0].links().pd().frozen(message.clone(), access).unwrap();
        let sink = net[1].links().pd().shared(vec![0xaa; LEN + 6], Access::empty()).unwrap();
        let send = net[0].send_frozen(to, 0, &source, 10..LEN + 10).unwrap().unwrap();
        drop(source);
        net.until(|net| net[1].probe(Pattern::any()));
        let receive = net[1].recv(Pattern::any(), Data::Region(sink, 3..3 + room));
        let received = if matches!(rig.link, Link::Rc | Link::Dc) && !access.is_empty() {
            // The sender's CPU takes no part.
            net[1].wait(receive, PATIENCE).unwrap()
        } else {
            net.wait(1, receive)
        };
        assert_eq!(received.result().is_ok(), room == LEN);
        net.wait(0, send).result().unwrap();

        let Data::Region(sink, range) = received.into_data() else { panic!("another kind") };
        let (mut found, mut due) = (vec![0; LEN + 6], vec![0xaa; LEN + 6]);
        sink.read(0, &mut found).unwrap();
        due[range].copy_from_slice(&message[10..][..room]);
        assert!(found == due);
    }

    // A shared region can be sent too, and either kind of memory can meet the other.
    for len in [5, LEN] {
        let source = net[0].links().pd().shared(message.clone(), Access::REMOTE_READ).unwrap();
        let _ = net[0].send_owned(to, 0, Data::Region(source, 1..1 + len));
        assert!(net.recv(1, Pattern::any(), len) == message[1..][..len]);

        let sink = net[1].links().pd().shared(Memory::zeroed(LEN).unwrap(), Access::empty());
        let receive = net[1].recv(Pattern::any(), sink.unwrap());
        net.send(0, to, 0, &message[..len]);
        assert!(net.wait(1, receive).into_vec().unwrap() == message[..len]);
    }
}

fn the_best_link_that_both_allow_is_picked(rig: &Rig) {
    let builders = [Worker::builder(), Worker::builder(), Worker::builder().links(&[Link::Ud])];
    let nodes = builders.into_iter().map(|it| Messenger::new(it.build(&rig.pd(0)).unwrap()));
    let mut net = Net(nodes.collect());
    for (peer, link) in [(0, Link::Loopback), (1, Link::Rc), (2, Link::Ud)] {
        let to = net.open(0, peer);
        assert_eq!(net[0].links().link(to), Some(link));
    }
}

fn peers_may_differ_in_their_limits(rig: &Rig) {
    let worker = |device| rig.builder().build(&rig.pd(device)).unwrap();
    let bold = Messenger::builder().eager_limit(32 << 10).unexpected_limit(1 << 30);
    let meek = Messenger::builder().eager_limit(96).unexpected_limit(64 << 10);
    let mut net = Net(vec![bold.build(worker(0)).unwrap(), meek.build(worker(1)).unwrap()]);
    for (from, peer) in [(0, 1), (1, 0)] {
        let to = net.endpoint(from, peer);
        (0..6).for_each(|n| net.send(from, to, n as u64, &pattern(n as u64, 32 << 10)));
        for n in (0..6).rev() {
            assert!(
                net.recv(peer, Pattern::tag(n as u64), 32 << 10) == pattern(n as u64, 32 << 10)
            );
        }
    }
    for wrong in
        [meek.clone().eager_limit(95), meek.clone().eager_limit(32769), meek.unexpected_limit(0)]
    {
        let error = wrong.build(worker(0)).unwrap_err().to_string();
        assert!(error.contains("_limit is") && error.contains("must be from"), "{error}");
    }
}
