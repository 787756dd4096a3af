//! Rendezvous, by the device and by software.

use mlx5_direct::PostError;
use mlx5_direct::tag_matching::TagError;
use mlx5_emulator::{Emulator, Fault};

use super::*;

cases!([direct]:
    the_device_reads_and_answers_while_the_receiver_does_nothing,
    software_finishes_one_that_was_unexpected,
    software_reads_what_fits_of_one_that_is_too_long,
    too_long_without_scatter = software_reads_what_fits_of_one_that_is_too_long
        on Emulator::new().scatter_to_cqe(false),
    more_can_be_accepted_than_the_send_queue_holds,
    the_device_sends_a_lost_read_and_a_lost_answer_again,
);

fn the_device_reads_and_answers_while_the_receiver_does_nothing(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let data = rig.frozen(&pattern(1, 100_000));
    for len in [0, 1, 64, 100_000] {
        b.expect(rig, (3, EXACT), len.max(1), 1);
        a.matcher.rendezvous(a.peer, 3, data.remote().take(len as u64), 9).unwrap();
        let sent = a.sent();
        // The answer may come before the CQE of the request.
        a.assert_idle(rig);
        assert_eq!((sent.id(), sent.result(), a.sends_outstanding()), (9, Ok(()), 0));
        let received = b.received();
        assert_eq!(received.envelope().unwrap().tag, 3);
        assert_eq!(whole(received), (1, data[..len].to_vec(), true));
    }
}

fn software_finishes_one_that_was_unexpected(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let data = rig.frozen(&pattern(1, 100_000));
    for len in [0, 100_000] {
        a.matcher.rendezvous(a.peer, 3, data.remote().take(len as u64), 9).unwrap();
        let message = b.unexpected();
        assert_eq!((message.is_rendezvous(), message.data_len()), (true, len));
        a.assert_idle(rig);
        assert_eq!(a.sends_outstanding(), 1);
        b.accept(message, rig.buffer(100_000), 1).unwrap();
        // The answer follows the READ with no further poll at the receiver.
        assert_eq!(a.sent().result(), Ok(()));
        assert_eq!(whole(b.received()), (1, data[..len].to_vec(), false));
    }
    assert_eq!((a.unexpected_free(), b.unexpected_free()), (0, 0));
}

fn software_reads_what_fits_of_one_that_is_too_long(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let data = rig.frozen(&pattern(1, 5000));
    for room in [32, 4999] {
        b.expect(rig, (3, EXACT), room, 1);
        a.matcher.rendezvous(a.peer, 3, data.remote(), 9).unwrap();
        let received = b.received();
        assert_eq!(received.result(), Err(TagError::Truncated { len: 5000 }));
        assert_eq!((&received.buffer()[..], received.is_offloaded()), (&data[..room], false));
        assert_eq!(a.sent().result(), Ok(()));
    }
    b.assert_idle(rig);
}

fn more_can_be_accepted_than_the_send_queue_holds(rig: &Rig) {
    let mut a = matcher(rig, |builder| builder.send_depth(8));
    let mut b = matcher(rig, |builder| builder.send_depth(1));
    let (to_b, to_a) = join(&mut a, &mut b);
    let (mut a, mut b) = (Side { matcher: a, peer: to_b }, Side { matcher: b, peer: to_a });
    let data = rig.frozen(&pattern(1, 8));
    (0..8).for_each(|id| a.matcher.rendezvous(to_b, id, data.remote().at(id), id).unwrap());
    let messages: Vec<_> = (0..8).map(|_| b.unexpected()).collect();
    a.assert_idle(rig);
    assert_eq!(a.rendezvous(to_b, 0, data.remote(), 0), Err(PostError::Full));
    for message in messages.into_iter().rev() {
        let id = message.envelope().tag;
        b.accept(message, rig.buffer(8), id).unwrap();
    }
    for id in (0..8).rev() {
        assert_eq!(whole(b.received()), (id, data[id as usize..].to_vec(), false));
        assert_eq!(a.sent().id(), id);
    }
}

fn the_device_sends_a_lost_read_and_a_lost_answer_again(rig: &Rig) {
    let mut matcher = matcher(rig, |builder| builder);
    let (peer, address) = matcher.add_peer().unwrap();
    matcher.connect(peer, &address).unwrap();
    let mut side = Side { matcher, peer };
    let data = rig.frozen(&pattern(1, 9000));
    for (skip, fault) in [(0, Fault::Lose), (1, Fault::Lose), (1, Fault::LoseAck)] {
        let dropped = rig.nic().stats().dropped;
        rig.nic().inject(address.matching().qpn(), skip, fault);
        side.expect(rig, (3, EXACT), 9000, 1);
        side.rendezvous(peer, 3, data.remote(), 9).unwrap();
        for event in [side.next_event(), side.next_event()] {
            match event {
                TagEvent::Received(one) => assert_eq!(whole(one), (1, data.to_vec(), true)),
                TagEvent::Sent(sent) => assert_eq!(sent.result(), Ok(())),
                other => panic!("{other:?}"),
            }
        }
        rig.nic().advance(std::time::Duration::from_secs(1));
        side.assert_idle(rig);
        assert_eq!(rig.nic().stats().dropped, dropped + 1);
    }
}
