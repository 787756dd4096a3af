//! Eager messages: masks, order, removal and the phase count.

use std::collections::VecDeque;
use std::sync::mpsc;

use mlx5_direct::PostError;
use mlx5_direct::tag_matching::{TagError, Unexpected};
use mlx5_emulator::Emulator;

use super::*;

cases!([direct]:
    every_size_lands_without_its_header,
    every_size_without_scatter = every_size_lands_without_its_header
        on Emulator::new().scatter_to_cqe(false),
    the_oldest_tag_that_fits_its_mask_wins,
    peers_share_one_list,
    untagged_messages_pass_every_tag_and_are_not_counted,
    a_tag_that_comes_too_late_still_gets_its_message,
    a_tag_is_removed_unless_a_message_came_first,
    a_full_list_refuses_until_an_entry_is_polled,
    messages_wait_for_a_buffer,
    the_count_wraps,
    any_interleaving_keeps_mpi_order,
    mpi_order_despite_loss = any_interleaving_keeps_mpi_order on Emulator::new().loss(0.01),
);

fn every_size_lands_without_its_header(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    // Around both kinds of scatter to CQE, and the end of the first packet.
    for len in [0, 1, 16, 17, 32, 33, 48, 49, 64, 65, 4080, 4081, 8000] {
        let (data, id) = (pattern(len as u64, len), len as u64);
        b.expect(rig, (7, EXACT), len.max(1), id);
        a.deliver(rig, 7, &data);
        assert_eq!(whole(b.received()), (id, data.clone(), true));

        a.deliver(rig, 8, &data);
        let message = b.unexpected();
        assert_eq!((message.payload(), message.data_len()), (&data[..], len));
        b.accept(message, rig.buffer(8000), id).unwrap();
        assert_eq!(whole(b.received()), (id, data, false));
    }
    assert_eq!(b.unexpected_free(), 0);
    b.assert_idle(rig);
}

fn the_oldest_tag_that_fits_its_mask_wins(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    // The second has bits outside its mask, which must not count.
    let tags = [(0x1234, EXACT), (0x12ff, 0xff00), (1 << 63, 1 << 63), (0x1234, EXACT), (9, 0)];
    for (id, tag) in tags.into_iter().enumerate() {
        b.expect(rig, tag, 8, id as u64);
    }
    for (tag, id) in [(0x1234, 0), (0x1234, 1), (5, 4), (u64::MAX, 2), (0x1234, 3)] {
        a.matcher.eager(a.peer, tag).context(77).id(id).inline(b"x").unwrap();
        let (received, sent) = (b.received(), a.sent());
        let envelope = received.envelope().unwrap();
        assert_eq!((envelope.peer, envelope.tag, envelope.context), (b.peer, tag, 77));
        assert_eq!((sent.id(), sent.peer(), sent.result()), (id, a.peer, Ok(())));
        assert_eq!(whole(received), (id, b"x".to_vec(), true));
    }
    b.assert_idle(rig);
}

fn peers_share_one_list(rig: &Rig) {
    let (mut a, mut b) = sides_with(rig, |builder| builder.peers(2));
    let mut other = matcher(rig, |builder| builder);
    let (to_b, to_other) = join(&mut other, &mut b);
    let mut other = Side { matcher: other, peer: to_b };
    (0..2).for_each(|id| _ = b.expect(rig, (1, EXACT), 8, id));
    other.deliver(rig, 1, b"first");
    a.deliver(rig, 1, b"second");
    let senders = [b.received(), b.received()].map(|one| (one.id(), one.envelope().unwrap().peer));
    assert_eq!(senders, [(0, to_other), (1, b.peer)]);
}

fn untagged_messages_pass_every_tag_and_are_not_counted(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    b.expect(rig, (0, 0), 64, 1);
    for data in [vec![], vec![3; 40], pattern(1, 5000)] {
        a.matcher.untagged(a.peer).buffer(rig.filled(&data)).unwrap();
        assert_eq!(a.sent().into_buffer().as_deref(), Some(&data[..]));
        let TagEvent::Untagged(peer, buffer) = b.next_event() else { panic!("not untagged") };
        assert_eq!((peer, &buffer[..]), (b.peer, &data[..]));
    }
    b.expect(rig, (0, 0), 64, 2);
    for id in [1, 2] {
        a.deliver(rig, 5, b"tagged");
        assert_eq!(whole(b.received()), (id, b"tagged".to_vec(), true));
    }
}

fn a_tag_that_comes_too_late_still_gets_its_message(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    a.deliver(rig, 1, b"first");
    // The device has seen a message that the driver has not, so it holds these back.
    (0..3).for_each(|id| _ = b.expect(rig, (1, EXACT), 8, id));
    a.deliver(rig, 1, b"second");
    assert_eq!(whole(b.received()), (0, b"first".to_vec(), false));
    assert_eq!(whole(b.received()), (1, b"second".to_vec(), false));
    b.assert_idle(rig);
    a.deliver(rig, 1, b"third");
    assert_eq!(whole(b.received()), (2, b"third".to_vec(), true));

    // Here no remove reports the count, so the driver must do that by itself.
    a.deliver(rig, 2, b"other");
    b.expect(rig, (1, EXACT), 8, 3);
    assert_eq!(b.unexpected().envelope().tag, 2);
    b.assert_idle(rig);
    a.deliver(rig, 1, b"fourth");
    assert_eq!(whole(b.received()), (3, b"fourth".to_vec(), true));
}

fn a_tag_is_removed_unless_a_message_came_first(rig: &Rig) {
    let (mut a, mut b) = sides_with(rig, |builder| builder.tags(1));
    let removed = b.expect(rig, (1, EXACT), 8, 1);
    assert!(b.remove(removed) && !b.remove(removed));
    let received = b.received();
    assert_eq!((received.result(), received.envelope()), (Err(TagError::Removed), None));
    a.deliver(rig, 1, b"late");
    assert_eq!(b.unexpected().payload(), b"late");

    // Both entries come round again, and the old handle names neither.
    for id in 2..5 {
        let beaten = b.expect(rig, (1, EXACT), 8, id);
        assert!(!b.remove(removed) && !a.remove(beaten));
        a.deliver(rig, 1, b"early");
        assert!(b.remove(beaten));
        assert_eq!(whole(b.received()), (id, b"early".to_vec(), true));
        b.assert_idle(rig);
        assert_eq!((b.remove(beaten), b.tags_free()), (false, 1));
    }

    // A tag that is on its way out does not take a message that it was too late for.
    a.deliver(rig, 1, b"kept");
    let late = b.expect(rig, (1, EXACT), 8, 5);
    assert!(b.remove(late));
    assert_eq!(b.unexpected().payload(), b"kept");
    assert_eq!(b.received().result(), Err(TagError::Removed));
}

fn a_full_list_refuses_until_an_entry_is_polled(rig: &Rig) {
    let (_a, mut b) = sides(rig);
    let most = rig.device.tag_limits().unwrap().max_tags;
    // With the device paused, this is the most that the command QP and the CQ must ever hold.
    rig.nic().pause();
    let mut buffers = rig.pd.buffers(most + 1, 8).unwrap();
    let mut add = |id| b.add(id, EXACT, buffers.pop().unwrap(), id);
    let handles: Vec<_> = (0..most as u64).map(|id| add(id).unwrap()).collect();
    let refused = add(0).unwrap_err();
    assert_eq!((refused.error(), refused.into_buffer().is_some()), (PostError::Full, true));
    assert!(handles.into_iter().rev().all(|handle| b.remove(handle)));
    assert_eq!(b.tags_free(), 0);
    rig.nic().resume();
    assert!((0..most as u64).rev().all(|id| b.received().id() == id));
    assert_eq!(b.tags_free(), most);
}

fn messages_wait_for_a_buffer(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    (0..=UNEXPECTED_BUFFERS as u64)
        .for_each(|tag| a.matcher.eager(a.peer, tag).inline(&[]).unwrap());
    let mut held: Vec<_> = (0..UNEXPECTED_BUFFERS).map(|_| b.unexpected()).collect();
    b.assert_idle(rig);
    b.post_unexpected(held.pop().unwrap().into_buffer()).unwrap();
    assert_eq!(b.unexpected().envelope().tag, UNEXPECTED_BUFFERS as u64);

    // Accepting posts a buffer again even when others have taken its place.
    rig.pd
        .buffers(UNEXPECTED_BUFFERS, 64)
        .unwrap()
        .into_iter()
        .for_each(|new| b.post_unexpected(new).unwrap());
    b.accept(held.pop().unwrap(), rig.buffer(8), 1).unwrap();
    assert_eq!(b.post_unexpected(rig.buffer(64)).unwrap_err().error(), PostError::Full);
    let unused = b.matcher.close().into_iter().filter(|event| matches!(event, TagEvent::Unused(_)));
    assert_eq!(unused.count(), UNEXPECTED_BUFFERS + 1);
}

fn the_count_wraps(rig: &Rig) {
    const BATCH: usize = 1024;
    let (mut a, mut b) = sides_with(rig, |builder| builder.unexpected(BATCH).send_depth(BATCH));
    let (trace, operations) = mpsc::channel();
    b.trace(move |wqe| trace.send(wqe.to_string()).unwrap());
    b.expect(rig, (2, EXACT), 8, 0);
    for _ in 0..(1 << 16) / BATCH + 1 {
        (0..BATCH).for_each(|_| a.matcher.eager(a.peer, 1).inline(&[]).unwrap());
        for _ in 0..BATCH {
            let buffer = b.unexpected().into_buffer();
            b.post_unexpected(buffer).unwrap();
            a.sent().result().unwrap();
        }
    }
    b.expect(rig, (2, EXACT), 8, 1);
    for id in [0, 1] {
        a.deliver(rig, 2, b"x");
        assert_eq!(whole(b.received()), (id, b"x".to_vec(), true));
    }
    let operations: Vec<_> = operations.try_iter().collect();
    let counts =
        ["count=0 ", "NOP count=16384", "NOP count=32768", "NOP count=49152", "NOP count=0 "];
    assert_eq!(operations.len(), counts.len() + 1, "{operations:#?}");
    operations.iter().zip(counts).for_each(|(wqe, count)| assert_mentions(wqe, &[count]));
    assert_mentions(&operations[counts.len()], &["APPEND", "count=1024 "]);
}

/// With one sender, MPI's pairing does not depend on timing: each receive, in turn, gets the first
/// message that fits it and is not taken.
fn any_interleaving_keeps_mpi_order(rig: &Rig) {
    const COUNT: usize = 400;
    const MASKS: [u64; 4] = [3, 3, 1, 0];
    let (mut a, mut b) = sides_with(rig, |builder| builder.tags(7).unexpected(COUNT));
    let data: Vec<u8> = (0..COUNT as u16).flat_map(u16::to_be_bytes).collect();
    let data = rig.frozen(&data);
    let (tags, masks) = (pattern(1, COUNT), pattern(2, COUNT));
    let mut dice = pattern(3, 1 << 16).into_iter().cycle();

    let mut untaken: Vec<usize> = (0..COUNT).collect();
    let mut receives = VecDeque::new();
    let mut expected = Vec::new();
    for mask in masks {
        let aim = untaken[usize::from(mask / 4) % untaken.len().min(4)];
        let (tag, mask) = (u64::from(tags[aim]), MASKS[usize::from(mask) % 4]);
        let first = untaken.iter().position(|&sent| (u64::from(tags[sent]) ^ tag) & mask == 0);
        receives.push_back((tag, mask, expected.len() as u64));
        expected.push(Some(untaken.remove(first.unwrap())));
    }

    let (mut buffers, mut held) = (rig.pd.buffers(COUNT, 8).unwrap(), Vec::<Unexpected>::new());
    let (mut got, mut sent, mut ended, mut offloaded) = (vec![None; COUNT], 0, 0, 0);
    eventually(|| {
        match dice.next().unwrap() % 8 {
            roll @ (0 | 1) if sent < COUNT => {
                let (tag, at) = (tags[sent].into(), 2 * sent);
                let posted = match roll {
                    0 => a.matcher.eager(a.peer, tag).inline(&data[at..at + 2]),
                    _ => a.matcher.rendezvous(a.peer, tag, data.remote().at(at as u64).take(2), 0),
                };
                sent += usize::from(posted.is_ok());
            }
            2 | 3 if b.tags_free() > 0 && !receives.is_empty() => {
                let ((tag, mask, id), buffer) = (receives.pop_front()?, buffers.pop()?);
                match held.iter().position(|message| (message.envelope().tag ^ tag) & mask == 0) {
                    Some(oldest) => b.accept(held.remove(oldest), buffer, id).unwrap(),
                    None => _ = b.add(tag, mask, buffer, id).unwrap(),
                }
            }
            4 => rig.settle(),
            _ => match b.poll() {
                Some(TagEvent::Unexpected(message)) => held.push(message),
                Some(TagEvent::Received(received)) => {
                    let (id, bytes, by_device) = whole(received);
                    let number = u16::from_be_bytes(bytes.try_into().unwrap());
                    assert_eq!(got[id as usize].replace(usize::from(number)), None);
                    offloaded += usize::from(by_device);
                }
                other => assert!(other.is_none(), "{other:?}"),
            },
        }
        match a.poll() {
            Some(TagEvent::Sent(one)) if one.result().is_ok() => ended += 1,
            other => assert!(other.is_none(), "{other:?}"),
        }
        (ended == COUNT && got.iter().all(Option::is_some)).then_some(())
    });
    assert_eq!(got, expected);
    assert!(0 < offloaded && offloaded < COUNT, "{offloaded} were offloaded");
    b.assert_idle(rig);
}
