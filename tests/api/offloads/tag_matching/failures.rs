//! Refusals, failed connections, bad headers and teardown.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::tag_matching::{TagAddress, TagError};
use mlx5_direct::{Access, Address, ErrorKind, Mtu, PostError, QpState, RemoteRegion, Status};
use mlx5_emulator::{Emulator, Fault, LinkLayer};
use mlx5_hwdefs::{Rendezvous, Tmh, TmhOp};

use super::*;

cases!([verbs, softroce]: the_fallback_refuses = it_is_refused_by_name);
cases!([direct]:
    roce_refuses = it_is_refused_by_name on Emulator::new().link_layer(LinkLayer::Roce),
    a_lacking_device_refuses = it_is_refused_by_name
        on Emulator::new().without(mlx5_emulator::Feature::TagMatching),
    bad_settings_are_named,
    refusals_give_everything_back,
    a_short_message_is_cut_to_its_buffer,
    a_long_message_fails_only_its_connection,
    a_message_above_the_unexpected_buffers_fails_its_connection,
    a_rendezvous_that_cannot_be_read_fails_both_ends,
    a_dead_peer_fails_what_waits_for_it,
    disconnecting_cancels_a_read_of_the_devices,
    a_failed_command_qp_keeps_the_buffers_until_the_close,
    a_busy_peer_does_not_hold_up_the_end_of_another,
    a_tracer_that_panics_holds_no_tag_up,
    a_tracer_that_panics_in_a_poll_loses_no_event,
    bad_headers_are_counted_and_dropped,
    closing_gives_every_buffer_back_once,
    a_dead_device_gives_every_buffer_back on Emulator::new().devices(2),
    dropping_frees_everything_in_any_order,
);

fn it_is_refused_by_name(rig: &Rig) {
    assert_eq!(rig.device.tag_limits(), None);
    assert!(!rig.device.has(mlx5_direct::Feature::TagMatching));
    let parts = ["tag matching", &rig.device.info().name];
    assert_error(rig.pd.tag_matcher().build(), ErrorKind::Unsupported, &parts);
}

fn bad_settings_are_named(rig: &Rig) {
    let (new, limits) = (|| rig.pd.tag_matcher(), rig.device.tag_limits().unwrap());
    assert_eq!((limits.max_tags, limits.max_rendezvous_header), (127, 64));
    assert!(rig.device.has(mlx5_direct::Feature::TagMatching));
    for (builder, kind, part) in [
        (new().tags(0), ErrorKind::InvalidInput, "tags is 0"),
        (new().tags(128), ErrorKind::Limit, "at most 127"),
        (new().unexpected(32), ErrorKind::InvalidInput, "at least 33"),
        (new().unexpected(limits.max_unexpected + 1), ErrorKind::Limit, "unexpected"),
        (new().peers(0), ErrorKind::InvalidInput, "peers"),
        (new().peers(usize::MAX), ErrorKind::Limit, "peers"),
        (new().send_depth(0), ErrorKind::InvalidInput, "send_depth"),
        (new().max_inline(31), ErrorKind::InvalidInput, "at least 32"),
    ] {
        assert_error(builder.build(), kind, &[part]);
    }
    assert_error(
        new().max_inline(1 << 20).build().unwrap().add_peer(),
        ErrorKind::Limit,
        &["inline"],
    );
    let largest = new().unexpected(limits.max_unexpected).build().unwrap();
    assert_eq!(largest.unexpected_free(), limits.max_unexpected);

    let mut matcher = new().build().unwrap();
    let (peer, address) = matcher.add_peer().unwrap();
    assert_error(matcher.add_peer(), ErrorKind::Limit, &["room for 1 peers"]);
    let unconnected = Err(PostError::WrongState(QpState::Unconnected));
    assert_eq!(matcher.eager(peer, 1).inline(&[]), unconnected);
    let nowhere = TagAddress::new(Address::new(1, 2), 3, 4);
    assert_error(matcher.connect(peer, &nowhere), ErrorKind::InvalidInput, &["LID"]);
    matcher.connect(peer, &address).unwrap();
    assert_error(matcher.connect(peer, &address), ErrorKind::WrongState, &["already"]);
}

#[test]
fn an_address_keeps_its_format_and_refuses_damage() {
    let sending = Address::new(0x1a2, 7).with_lid(3).with_mtu(Mtu::B1024);
    let address = TagAddress::new(sending.with_gid("fe80::1".parse().unwrap()), 0x1a3, 0xff_ffff);
    let stored = include_str!("../../../fixtures/tag-address-v1.txt");
    assert_eq!((address.to_string().as_str(), stored.parse().ok()), (stored.trim(), Some(address)));
    assert_eq!((address.matching().qpn(), address.matching().lid()), (0x1a3, 3));

    let bytes = address.to_bytes();
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 4;
        assert!(TagAddress::from_bytes(&damaged).is_err());
        assert_error(TagAddress::from_bytes(&bytes[..at]), ErrorKind::InvalidInput, &["truncated"]);
    }
    let (plain, other) = (sending.to_string(), ["something else"]);
    assert_error(plain.parse::<TagAddress>(), ErrorKind::InvalidInput, &other);
    assert_error(stored.parse::<Address>(), ErrorKind::InvalidInput, &other);
}

fn refusals_give_everything_back(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let foreign = rig.device.protection_domain().unwrap();
    a.deliver(rig, 1, b"kept");
    let mut message = Some(b.unexpected());
    for mut buffer in [foreign.buffer(64).unwrap(), rig.list(&[64, 64])] {
        buffer = b.add(1, EXACT, buffer, 0).unwrap_err().into_buffer().unwrap();
        buffer = b.post_unexpected(buffer).unwrap_err().into_buffer().unwrap();
        let (back, refused) = b.accept(message.take().unwrap(), buffer, 0).unwrap_err();
        assert!(!refused.error().is_retryable() && refused.into_buffer().is_some());
        message = Some(back);
    }
    assert_eq!(message.unwrap().payload(), b"kept");
    let small = b.post_unexpected(rig.buffer(31)).unwrap_err();
    assert_eq!(small.error(), PostError::OutOfBounds { len: 32, room: 31 });

    let long = a.matcher.eager(a.peer, 1).inline(&[0; 4096]);
    assert!(matches!(long, Err(PostError::InlineTooLong { .. })), "{long:?}");
    let huge = a.matcher.rendezvous(a.peer, 1, RemoteRegion::new(0, 1 << 32, 1), 0);
    assert!(matches!(huge, Err(PostError::MessageTooLong { .. })), "{huge:?}");
    let strangers = a.matcher.eager(b.peer, 1).buffer(rig.buffer(8)).unwrap_err();
    assert_mentions(&strangers, &["another matcher"]);
    assert!(strangers.into_buffer().is_some());
    a.assert_idle(rig);
    b.assert_idle(rig);
}

fn a_short_message_is_cut_to_its_buffer(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    b.expect(rig, (1, EXACT), 4, 1);
    a.deliver(rig, 1, b"inside the CQE");
    a.deliver(rig, 2, &[7; 500]);
    let received = b.received();
    assert_eq!(received.result(), Err(TagError::Truncated { len: 14 }));
    assert_eq!(&received.buffer()[..], b"insi");
    let message = b.unexpected();
    b.accept(message, rig.buffer(499), 2).unwrap();
    assert_eq!(b.received().result(), Err(TagError::Truncated { len: 500 }));
    b.matcher.check(b.peer).unwrap();
}

/// Polls until the peer has failed and `count` other events have come, and returns those.
#[track_caller]
fn until_failed(rig: &Rig, side: &mut Side, count: usize) -> Vec<TagEvent> {
    let mut events: Vec<_> = (0..=count).map(|_| side.next_event()).collect();
    events.retain(|event| !matches!(event, TagEvent::PeerFailed(peer) if *peer == side.peer));
    assert_eq!(events.len(), count, "{events:?}");
    side.assert_idle(rig);
    assert_eq!(side.sends_outstanding(), 0);
    events
}

fn error_of(event: &TagEvent) -> Option<TagError> {
    match event {
        TagEvent::Received(received) => received.result().err(),
        TagEvent::Sent(sent) => sent.result().err(),
        _ => None,
    }
}

fn status_of(event: &TagEvent) -> Option<Status> {
    let Some(TagError::Failed(failure)) = error_of(event) else { return None };
    Some(failure.status())
}

fn a_long_message_fails_only_its_connection(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    b.expect(rig, (1, EXACT), 100, 1);
    b.expect(rig, (2, EXACT), 100, 2);
    a.matcher.eager(a.peer, 1).buffer(rig.filled(&[1; 101])).unwrap();
    assert_eq!(status_of(&until_failed(rig, &mut a, 1)[0]), Some(Status::RemoteInvalidRequest));
    assert_eq!(error_of(&until_failed(rig, &mut b, 1)[0]), Some(TagError::Cancelled));
    assert_error(b.matcher.check(b.peer), ErrorKind::Failed, &["longer than its buffer"]);
    assert!(b.matcher.eager(b.peer, 1).inline(&[]).is_err());

    for side in [&mut a, &mut b] {
        side.matcher.disconnect(side.peer).unwrap();
        side.assert_idle(rig);
        assert_error(side.matcher.check(side.peer), ErrorKind::InvalidInput, &["disconnected"]);
    }
    (a.peer, b.peer) = join(&mut a, &mut b);
    a.deliver(rig, 2, b"again");
    assert_eq!(whole(b.received()), (2, b"again".to_vec(), true));
}

fn a_message_above_the_unexpected_buffers_fails_its_connection(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    a.matcher.eager(a.peer, 1).buffer(rig.filled(&[1; UNEXPECTED_BYTES - 15])).unwrap();
    until_failed(rig, &mut b, 0);
    let failure = b.matcher.check(b.peer).unwrap_err().failure().unwrap();
    assert_eq!((failure.status(), b.unexpected_free()), (Status::LocalLength, 0));
}

fn a_rendezvous_that_cannot_be_read_fails_both_ends(rig: &Rig) {
    let closed = rig.pd.frozen(vec![1; 100], Access::empty()).unwrap();
    for is_expected in [true, false] {
        let (mut a, mut b) = sides(rig);
        if is_expected {
            b.expect(rig, (1, EXACT), 100, 1);
        }
        a.matcher.rendezvous(a.peer, 1, closed.remote(), 9).unwrap();
        if !is_expected {
            let message = b.unexpected();
            b.accept(message, rig.buffer(100), 1).unwrap();
        }
        let received = until_failed(rig, &mut b, 1).remove(0);
        assert!(error_of(&received).is_some());
        assert_eq!(status_of(&received), (!is_expected).then_some(Status::RemoteAccess));
        // A READ that the matching QP refuses leaves no CQE, so only this shows it.
        assert!(is_expected || a.matcher.check(a.peer).is_err());
        assert!(error_of(&until_failed(rig, &mut a, 1)[0]).is_some());
    }
}

fn a_dead_peer_fails_what_waits_for_it(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let data = rig.frozen(&[1; 100]);
    a.matcher.rendezvous(a.peer, 1, data.remote(), 1).unwrap();
    let message = b.unexpected();
    b.matcher.disconnect(b.peer).unwrap();
    b.accept(message, rig.buffer(100), 1).unwrap();
    assert_eq!(b.received().result(), Err(TagError::Cancelled));

    a.matcher.eager(a.peer, 1).inline(b"anyone?").unwrap();
    let events = until_failed(rig, &mut a, 2);
    assert!(events.iter().all(|sent| status_of(sent) == Some(Status::RetryExceeded)), "{events:?}");
}

fn disconnecting_cancels_a_read_of_the_devices(rig: &Rig) {
    let mut matcher = matcher(rig, |builder| builder.tags(1));
    let (peer, address) = matcher.add_peer().unwrap();
    matcher.connect(peer, &address).unwrap();
    let mut side = Side { matcher, peer };
    let data = rig.frozen(&[1; 100]);
    rig.nic().inject(address.matching().qpn(), 0, Fault::Delay(PATIENCE * 10));
    let handle = side.expect(rig, (1, EXACT), 100, 1);
    side.rendezvous(peer, 1, data.remote(), 1).unwrap();
    side.assert_idle(rig);
    assert!(!side.remove(handle));
    side.disconnect(peer).unwrap();
    assert!((0..2).all(|_| error_of(&side.next_event()) == Some(TagError::Cancelled)));
    side.assert_idle(rig);
    assert_eq!((side.tags_free(), side.add_peer().is_ok()), (1, true));
}

fn a_failed_command_qp_keeps_the_buffers_until_the_close(rig: &Rig) {
    let (_a, mut b) = sides(rig);
    let (trace, operations) = std::sync::mpsc::channel();
    b.trace(move |wqe| trace.send(wqe.bytes().to_vec()).unwrap());
    b.expect(rig, (1, EXACT), 8, 1);
    let wqe = operations.recv().unwrap();
    rig.nic().fail_qp(u32::from_be_bytes([0, wqe[4], wqe[5], wqe[6]]));
    b.expect(rig, (2, EXACT), 8, 2);
    b.assert_idle(rig);
    assert_error(b.matcher.check(b.peer), ErrorKind::Failed, &["command QP"]);
    let refused = b.add(3, EXACT, rig.buffer(8), 3).unwrap_err();
    assert_eq!(refused.error(), PostError::WrongState(QpState::Failed));
    let errors: Vec<_> = b.matcher.close().iter().filter_map(error_of).collect();
    assert_eq!(errors, [TagError::Removed; 2]);
}

fn a_busy_peer_does_not_hold_up_the_end_of_another(rig: &Rig) {
    let (mut a, mut b) = sides_with(rig, |builder| builder.peers(2).send_depth(1));
    let (_, gone) = join(&mut a, &mut b);
    let data = rig.frozen(&[1]);
    b.rendezvous(gone, 1, data.remote(), 9).unwrap();
    a.unexpected();
    b.assert_idle(rig);
    b.disconnect(gone).unwrap();
    (0..UNEXPECTED_BUFFERS).for_each(|_| a.deliver(rig, 2, b"busy"));
    let ended = (0..4).find_map(|_| error_of(&b.next_event()));
    assert_eq!((ended, b.sends_outstanding()), (Some(TagError::Cancelled), 0));
}

fn a_tracer_that_panics_holds_no_tag_up(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    b.trace(|_| panic!("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(|| b.add(1, EXACT, rig.buffer(8), 7))).is_err());
    b.assert_idle(rig);
    a.deliver(rig, 1, b"matched");
    assert_eq!(whole(b.received()), (7, b"matched".to_vec(), true));
}

fn a_tracer_that_panics_in_a_poll_loses_no_event(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    // A message passes before the tag is added, so the poll that takes it posts a list operation.
    a.deliver(rig, 1, b"one");
    b.expect(rig, (2, EXACT), 8, 2);
    a.deliver(rig, 3, b"three");
    b.trace(|_| panic!("on purpose"));
    let (mut tags, mut panics) = (Vec::new(), 0);
    for _ in 0..8 {
        match catch_unwind(AssertUnwindSafe(|| b.poll())) {
            Ok(Some(TagEvent::Unexpected(message))) => tags.push(message.envelope().tag),
            Ok(event) => assert!(event.is_none(), "{event:?}"),
            Err(_) => panics += 1,
        }
        rig.settle();
    }
    assert_eq!((tags, panics > 0), (vec![1, 3], true));
}

fn bad_headers_are_counted_and_dropped(rig: &Rig) {
    let mut matcher = matcher(rig, |builder| builder);
    let (peer, ours) = matcher.add_peer().unwrap();
    let (mut sender, mut target) =
        (rig.end::<mlx5_direct::Rc>(|qp| qp), rig.end::<mlx5_direct::Rc>(|qp| qp));
    let (sending, matching) = (sender.qp.address(), target.qp.address());
    matcher.connect(peer, &TagAddress::new(sending, matching.qpn(), matching.psn())).unwrap();
    sender.qp.connect(&ours.matching()).unwrap();
    target.qp.connect(&ours.sending()).unwrap();
    let mut side = Side { matcher, peer };
    let mut send = |message: &[u8]| {
        sender.qp.send().signaled(0).inline(message).unwrap();
        sender.qp.ring();
        one(&mut sender.cq).result().unwrap();
    };

    let request = Rendezvous::new(u32::MAX, 1, u64::MAX, 0, u32::MAX);
    let (whole_request, finished) = (request.to_bytes(), request.finished().to_bytes());
    let eager = Tmh::new(TmhOp::EAGER, 0, 1).to_bytes();
    let bad = [&[][..], &[9; 40], &eager[..15], &whole_request[..31], &finished, &finished[..3]];
    // More than there are buffers, so each must have been posted again.
    for (count, message) in bad.iter().cycle().take(2 * UNEXPECTED_BUFFERS).enumerate() {
        send(message);
        eventually(|| {
            assert!(side.poll().is_none());
            (side.strays() == count as u64 + 1).then_some(())
        });
    }
    // A request that is cut off, and one that runs past the end of the address space.
    for message in [&whole_request[..31], &whole_request] {
        side.expect(rig, (1, EXACT), 64, 1);
        send(message);
        assert_eq!(side.received().result(), Err(TagError::Cancelled));
    }
    side.expect(rig, (1, EXACT), 64, 2);
    send(&eager);
    assert_eq!(whole(side.received()), (2, vec![], true));
}

/// Leaves `b` with a buffer in every state, and returns their number.
fn entangle(rig: &Rig, a: &mut Side, b: &mut Side, data: RemoteRegion) -> usize {
    a.deliver(rig, 9, b"unexpected");
    a.matcher.rendezvous(a.peer, 9, data, 0).unwrap();
    let (eager, rendezvous) = (b.unexpected(), b.unexpected());
    let handles: Vec<_> = (0..4).map(|tag| b.expect(rig, (tag, EXACT), 100, tag)).collect();
    a.deliver(rig, 0, b"matched, and not polled");
    a.deliver(rig, 4, b"before its tag");
    a.matcher.rendezvous(a.peer, 1, data, 0).unwrap();
    rig.settle();
    rig.nic().pause();
    b.add(4, EXACT, rig.buffer(100), 4).unwrap();
    assert!(b.remove(handles[2]));
    b.accept(eager, rig.buffer(100), 5).unwrap();
    b.accept(rendezvous, rig.buffer(100), 6).unwrap();
    b.matcher.eager(b.peer, 1).id(7).buffer(rig.filled(b"unsent")).unwrap();
    UNEXPECTED_BUFFERS + 8
}

fn closing_gives_every_buffer_back_once(rig: &Rig) {
    let (mut a, mut b) = sides(rig);
    let data = rig.frozen(&[1; 100]);
    let buffers = entangle(rig, &mut a, &mut b, data.remote());
    let (mut ids, mut addresses) = (Vec::new(), std::collections::BTreeSet::new());
    let back = b.matcher.close().into_iter().map(|event| match event {
        TagEvent::Received(received) => {
            let must_be_whole = [0, 1, 4, 5].contains(&received.id());
            assert!(!must_be_whole || received.result().is_ok(), "{received:?}");
            ids.push(received.id());
            received.into_buffer()
        }
        TagEvent::Sent(sent) => sent.into_buffer().unwrap(),
        TagEvent::Unused(buffer) => buffer,
        other => panic!("{other:?}"),
    });
    let back: Vec<_> = back.collect();
    addresses.extend(back.iter().map(|buffer| buffer.headroom().as_ptr()));
    ids.sort_unstable();
    assert_eq!((back.len(), addresses.len(), ids), (buffers, buffers, (0..7).collect()));
    rig.nic().resume();
}

fn a_dead_device_gives_every_buffer_back(rig: &Rig) {
    let far = rig.second();
    let ((mut a, mut b), data) = (sides(&far), far.frozen(&[1; 100]));
    let buffers = entangle(&far, &mut a, &mut b, data.remote());
    rig.nic().fail_device(1);
    far.await_event(mlx5_direct::Event::DeviceFailed);
    assert_eq!(b.matcher.close().len(), buffers);
    rig.nic().resume();
}

fn dropping_frees_everything_in_any_order(rig: &Rig) {
    for order in [[0, 1, 2], [1, 0, 2], [2, 1, 0], [1, 2, 0]] {
        let own = rig.again();
        let (mut a, mut b) = sides(&own);
        let data = own.frozen(&[1; 100]);
        entangle(&own, &mut a, &mut b, data.remote());
        rig.nic().resume();
        let mut parts: [Option<Box<dyn Send>>; 3] =
            [Some(Box::new(a.matcher)), Some(Box::new(b.matcher)), Some(Box::new(data))];
        order.into_iter().for_each(|part| parts[part] = None);
        own.assert_nothing_is_left(2);
    }
}
