//! Each operation of the connected transports, at the safe and at the raw level.

#![allow(unsafe_code)]

use mlx5_direct::{Connected, Operation, PostError, Rc, Region, Sge, Shared, Uc};
use mlx5_emulator::{Atomics, Emulator, LinkLayer};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    rc_sends_and_writes_with_and_without_an_immediate,
    uc_sends_and_writes_with_and_without_an_immediate,
    a_read_fills_a_buffer_or_ranges_of_a_region,
    atomics_give_the_old_value_in_host_order,
    a_nop_completes_and_the_peer_sees_nothing,
    empty_messages_and_empty_list_entries_move_no_bytes,
    lists_of_sixteen_gather_and_scatter,
    linked_buffers_gather_and_scatter,
    a_message_of_many_packets_arrives_whole,
    raw_addresses_serve_every_operation,
    a_fenced_write_sends_what_the_read_before_it_fetched,
);
cases!([direct]:
    big_endian_atomic_replies_are_corrected = atomics_give_the_old_value_in_host_order
        on Emulator::new().atomics(Atomics::BigEndian),
    a_raw_atomic_is_refused_if_its_reply_would_be_big_endian
        on Emulator::new().atomics(Atomics::BigEndian),
);
// libmlx5 itself posts no atomics to a device that replies big-endian.
cases!([verbs]:
    a_big_endian_device_has_no_atomics = a_device_without_atomics_says_so
        on Emulator::new().atomics(Atomics::BigEndian),
);
cases!([direct, verbs]:
    a_device_without_atomics_says_so on Emulator::new().atomics(Atomics::Absent),
    rc_works_on_roce = rc_sends_and_writes_with_and_without_an_immediate
        on Emulator::new().link_layer(LinkLayer::Roce),
);

fn rc_sends_and_writes_with_and_without_an_immediate(rig: &Rig) {
    sends_and_writes::<Rc>(rig);
}

fn uc_sends_and_writes_with_and_without_an_immediate(rig: &Rig) {
    sends_and_writes::<Uc>(rig);
}

fn sends_and_writes<T: Connected>(rig: &Rig) {
    use Operation::*;
    let ((mut a, mut b), target) = (rig.pair::<T>(|qp| qp), rig.target(64));
    (10..13).for_each(|id| b.receive(id, rig.filled(b"stale")).unwrap());
    a.send().signaled(1).inline(b"one").unwrap();
    a.send().signaled(2).immediate(0x0102_0304).buffer(rig.filled(b"two!")).unwrap();
    a.write(target.remote().at(3)).signaled(3).inline(b"three").unwrap();
    a.write(target.remote().at(8)).signaled(u64::MAX).immediate(0).inline(b"fourth").unwrap();

    let summary = |c: &mlx5_direct::Completion| (c.id(), c.operation(), c.result().unwrap());
    let sent = a.finish();
    let expected = [(1, Send, 3), (2, Send, 4), (3, Write, 5), (u64::MAX, Write, 6)];
    assert_eq!(sent.iter().map(summary).collect::<Vec<_>>(), expected);
    assert!(sent.iter().all(|c| c.qpn() == a.qpn() && c.immediate().is_none()));
    assert_eq!(contents(&sent[1]), b"two!");

    let got = b.take(3);
    let expected = [(10, Receive, 3), (11, Receive, 4), (12, ReceiveWrite, 6)];
    assert_eq!(got.iter().map(summary).collect::<Vec<_>>(), expected);
    let immediates: Vec<_> = got.iter().map(|c| c.immediate()).collect();
    assert_eq!(immediates, [None, Some(0x0102_0304), Some(0)]);
    assert_eq!(got.iter().map(contents).collect::<Vec<_>>(), [&b"one"[..], b"two!", b""]);
    assert!(got.iter().all(|c| c.qpn() == b.qpn() && c.sender().is_none()));
    assert_eq!(bytes_at(&target, 0, 16), b"\0\0\0threefourth\0\0");
    rig.assert_idle(&mut b.cq);
}

fn a_read_fills_a_buffer_or_ranges_of_a_region(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.send_sges(2));
    let (source, sink) = (rig.frozen(&pattern(1, 300)), rig.target(64));
    a.read(source.remote().at(7)).id(1).into_buffer(rig.buffer(256), 200).unwrap();
    let ranges = [sink.sink(40..50).unwrap(), sink.sink(1..4).unwrap()];
    a.read(source.remote()).signaled(2).scatter(&ranges).unwrap();

    let done = a.finish();
    assert_eq!(ids(&done), [1, 2]);
    assert_eq!((done[0].operation(), done[0].fetched()), (Operation::Read, None));
    assert_eq!((done[0].result(), done[1].result()), (Ok(200), Ok(13)));
    assert_eq!(contents(&done[0]), source[7..207]);
    let mut expected = [0; 64];
    expected[40..50].copy_from_slice(&source[..10]);
    expected[1..4].copy_from_slice(&source[10..13]);
    assert_eq!(bytes_at(&sink, 0, 64), expected);
}

fn atomics_give_the_old_value_in_host_order(rig: &Rig) {
    const START: u64 = 0x0102_0304_0506_0708;
    let ((mut a, _b), mut target) = (rig.rc(|qp| qp), rig.target(24));
    assert!(rig.device.has_atomics());
    target.write(8, &START.to_ne_bytes()).unwrap();
    let word = target.remote().at(8);

    let misaligned = a.fetch_add(word.at(4), 1).into_buffer(rig.buffer(8)).unwrap_err();
    assert_eq!(misaligned.error(), PostError::Misaligned);
    a.fetch_add(word, 1).into_buffer(misaligned.into_buffer().unwrap()).unwrap();
    a.compare_swap(word, START + 1, 0xabcd).into_buffer(rig.buffer(64)).unwrap();
    a.compare_swap(word, START, 5).into_buffer(rig.buffer(8)).unwrap();

    let seen: Vec<_> = a.finish().iter().map(|c| (c.operation(), c.fetched().unwrap())).collect();
    let (add, swap) = (Operation::FetchAdd, Operation::CompareSwap);
    assert_eq!(seen, [(add, START), (swap, START + 1), (swap, 0xabcd)]);
    assert_eq!([0, 8, 16].map(|at| target.load_acquire(at).unwrap()), [0, 0xabcd, 0]);
}

fn a_raw_atomic_is_refused_if_its_reply_would_be_big_endian(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(16));
    // SAFETY: the region outlives the QP's work, and is never lent as a slice.
    let posted =
        unsafe { a.fetch_add(target.remote(), 1).into_raw(target.iova() + 8, target.lkey()) };
    assert_mentions(posted.unwrap_err(), &["big-endian", "into_buffer"]);
}

fn a_device_without_atomics_says_so(rig: &Rig) {
    assert!(!rig.device.has_atomics());
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.frozen(&[0; 8]));
    let refused = a.fetch_add(target.remote(), 1).into_buffer(rig.buffer(8)).unwrap_err();
    assert!(matches!(refused.error(), PostError::Unsupported(_)), "{refused}");
    assert!(refused.into_buffer().is_some());
    a.assert_reaches(&mut b);
}

fn a_nop_completes_and_the_peer_sees_nothing(rig: &Rig) {
    fn check<T: Connected>(rig: &Rig) {
        let (mut a, mut b) = rig.pair::<T>(|qp| qp);
        a.nop().post().unwrap();
        a.nop().signaled(4).post().unwrap();
        let [nop] = a.finish().try_into().unwrap();
        assert_eq!((nop.id(), nop.operation(), nop.result()), (4, Operation::Nop, Ok(0)));
        a.assert_reaches(&mut b);
    }
    check::<Rc>(rig);
    check::<Uc>(rig);
}

fn empty_messages_and_empty_list_entries_move_no_bytes(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_sges(3).recv_sges(3));
    let (source, target) = (rig.frozen(&pattern(2, 16)), rig.target(16));
    let [first, none, last] = [0..8, 8..8, 8..16].map(|range| source.slice(range).unwrap());
    (0..3).for_each(|id| b.receive_empty(id).unwrap());
    // SAFETY: the region outlives the receive, and is never lent as a slice.
    unsafe { b.receive_raw(3, &[(0, 4), (4, 0), (4, 12)].map(|(at, len)| sge(&target, at, len))) }
        .unwrap();

    a.send().signaled(0).gather(&[none]).unwrap();
    a.send().signaled(1).buffer(rig.buffer(8)).unwrap();
    a.write(target.remote().at(16)).signaled(2).immediate(7).gather(&[]).unwrap();
    a.send().signaled(3).immediate(8).gather(&[first, none, last]).unwrap();
    a.read(source.remote()).signaled(4).into_buffer(rig.filled(b"stale"), 0).unwrap();
    a.read(source.remote()).signaled(5).scatter(&[]).unwrap();

    let sent = a.finish();
    assert_eq!(sent.iter().map(|c| c.result().unwrap()).collect::<Vec<_>>(), [0, 0, 0, 16, 0, 0]);
    assert_eq!(contents(&sent[4]), b"");
    let got: Vec<_> = b.take(4).iter().map(|c| (c.result().unwrap(), c.immediate())).collect();
    assert_eq!(got, [(0, None), (0, None), (0, Some(7)), (16, Some(8))]);
    assert_eq!(bytes_at(&target, 0, 16), source[..]);
}

fn lists_of_sixteen_gather_and_scatter(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(2).send_sges(16).recv_sges(16));
    let (source, sink) = (rig.frozen(&pattern(3, 1600)), rig.target(1600));
    for count in 1..=16 {
        let ranges = (0..count).rev().map(|entry| entry * 100..entry * 101 + 1);
        let slices: Vec<_> = ranges.clone().map(|range| source.slice(range).unwrap()).collect();
        let sinks: Vec<_> = ranges.clone().map(|range| sink.sink(range).unwrap()).collect();
        let gathered: Vec<u8> = ranges.clone().flat_map(|range| source[range].to_vec()).collect();

        b.receive(0, rig.list(&vec![9; count])).unwrap();
        a.send().gather(&slices).unwrap();
        a.read(source.remote()).scatter(&sinks).unwrap();
        assert!(a.finish().is_empty());
        assert_eq!(contents(&b.one()), gathered);
        let read: Vec<u8> = ranges.flat_map(|at| bytes_at(&sink, at.start, at.len())).collect();
        assert_eq!(read, source[..gathered.len()]);
    }
}

fn linked_buffers_gather_and_scatter(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_sges(3).recv_sges(3));
    let source = rig.frozen(&pattern(4, 100));
    let lens = |c: &mlx5_direct::Completion| -> Vec<usize> {
        c.buffer().unwrap().list().map(|buffer| buffer.len()).collect()
    };
    let mut message = rig.filled(b"gather");
    message.link(rig.buffer(8));
    message.link(rig.filled(b" list"));
    b.receive(0, rig.list(&[4, 20, 4])).unwrap();
    a.send().buffer(message).unwrap();
    a.read(source.remote()).into_buffer(rig.list(&[30, 30, 30]), 45).unwrap();

    let ([sent, read], got) = (a.finish().try_into().unwrap(), b.one());
    assert_eq!(
        (lens(&sent), lens(&got), lens(&read)),
        (vec![6, 0, 5], vec![4, 7, 0], vec![30, 15, 0])
    );
    assert_eq!(contents(&got), b"gather list");
    assert_eq!(contents(&read), source[..45]);
}

fn a_message_of_many_packets_arrives_whole(rig: &Rig) {
    const LEN: usize = 200_001;
    let ((mut a, mut b), source, target) =
        (rig.rc(|qp| qp), rig.frozen(&pattern(5, LEN)), rig.target(LEN));
    b.receive(0, rig.buffer(LEN)).unwrap();
    a.send().gather(&[source.slice(..).unwrap()]).unwrap();
    a.write(target.remote()).gather(&[source.slice(..).unwrap()]).unwrap();
    a.read(target.remote()).into_buffer(rig.buffer(LEN), LEN).unwrap();
    assert!(contents(&a.finish()[0]) == source[..] && contents(&b.one()) == source[..]);
}

fn sge(region: &Region<Shared>, offset: u64, len: u32) -> Sge {
    Sge::new(region.iova() + offset, len, region.lkey())
}

fn raw_addresses_serve_every_operation(rig: &Rig) {
    let ((mut a, mut b), mut memory) = (rig.rc(|qp| qp.send_sges(2)), rig.target(128));
    memory.write(0, b"raw data").unwrap();
    memory.write(48, &40u64.to_ne_bytes()).unwrap();
    let (at, remote) = (|offset, len| sge(&memory, offset, len), memory.remote());

    // SAFETY: the region outlives all these requests, and is never lent as a slice.
    unsafe {
        b.receive_raw(0, &[at(8, 8)]).unwrap();
        assert_eq!(b.refill_raw([(1, at(16, 8))]), Ok(1));
        a.send().gather_raw(&[at(0, 8)]).unwrap();
        a.send().header(b"new ").gather_raw(&[at(4, 4)]).unwrap();
        a.write(remote.at(24)).gather_raw(&[at(4, 4), at(0, 4)]).unwrap();
        a.read(remote).scatter_raw(&[at(36, 4), at(32, 4)]).unwrap();
        a.fetch_add(remote.at(48), 2).into_raw(memory.iova() + 56, memory.lkey()).unwrap();
        a.compare_swap(remote.at(48), 42, 9).into_raw(memory.iova() + 64, memory.lkey()).unwrap();
    }
    assert!(a.finish().is_empty());
    assert_eq!(ids(&b.take(2)), [0, 1]);
    assert_eq!(bytes_at(&memory, 8, 32), b"raw datanew datadataraw dataraw ");
    assert_eq!([48, 56, 64].map(|at| memory.load_acquire(at).unwrap()), [9, 40, 42]);
}

fn a_fenced_write_sends_what_the_read_before_it_fetched(rig: &Rig) {
    let ((mut a, _b), source) = (rig.rc(|qp| qp), rig.frozen(&pattern(6, 20_000)));
    let (relay, target) = (rig.target(20_000), rig.target(20_000));
    a.read(source.remote()).scatter(&[relay.sink(..).unwrap()]).unwrap();
    a.write(target.remote()).fence().gather(&[relay.slice(..).unwrap()]).unwrap();
    let wqes = a.outstanding_wqes();
    let is_fenced = |wqe: &mlx5_direct::WqeTrace| wqe.to_string().to_lowercase().contains("fence");
    assert_eq!(wqes.iter().map(is_fenced).collect::<Vec<_>>(), [false, true]);
    a.finish();
    assert!(bytes_at(&target, 0, 20_000) == source[..]);
}
