//! Active messages: the three kinds, their order, and their buffers.

use mlx5_direct::Access;
use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_transport::links::{Event, Link, LinkError, MAX_SHORT, Span};

use crate::support::*;

cases!(everywhere: every_length_of_every_kind_arrives, both_directions_keep_their_order);
cases!(every_link:
    a_refused_send_sends_nothing,
    a_handler_keeps_buffers_with_headroom,
    a_handler_answers_and_may_call_progress,
    a_handler_that_panics_loses_no_other_message,
);
cases!(remote: on_roce = both_directions_keep_their_order on Emulator::new().link_layer(LinkLayer::Roce));
cases!([ud, ud_verbs]:
    with_loss = both_directions_keep_their_order
        on Emulator::new().loss(0.1).duplication(0.1).reordering(0.1),
    at_a_small_mtu = every_length_of_every_kind_arrives
        on Emulator::new().mtu(1024).link_layer(LinkLayer::Roce),
);
cases!([rc, dc]: with_some_loss = a_handler_answers_and_may_call_progress on Emulator::new().loss(0.03));

fn every_length_of_every_kind_arrives(rig: &Rig) {
    let mut pair = rig.pair();
    let (ab, ba, max) = (pair.ab, pair.ba, pair.a.max_packed(pair.ab));
    let mtu = pair.a.pd().device().port(1).unwrap().active_mtu.bytes() as usize;
    assert_eq!(max + 24, if rig.link == Link::Ud { mtu } else { 4096 });
    assert_eq!(pair.b().max_packed(ba), max);
    let bytes = pattern(1, max);
    let frozen = pair.a.pd().frozen(bytes.clone(), Access::empty()).unwrap();
    let memory = pair.a.attach(frozen);

    let mut expected = Vec::new();
    for len in (0..=MAX_SHORT + 1).chain([500, max - 1, max]) {
        let (payload, header, split) = (&bytes[..len], u64::MAX - len as u64, len.min(5));
        if len <= MAX_SHORT {
            pair.a.send_short(ab, 0, header, payload).unwrap();
            expected.push((ba, 0, header, payload.to_vec()));
        }
        let pack = |room: &mut [u8]| {
            assert_eq!(room.len(), max);
            room[..len].copy_from_slice(payload);
            len
        };
        pair.a.send_packed(ab, 1, header, pack).unwrap();
        pair.a.send(ab, 2, header, payload).unwrap();
        let span = Span::new(memory, split, len - split);
        pair.a.send_zero_copy(ab, 255, header, &payload[..split], span, 7).unwrap();
        expected.extend([1, 2, 255].map(|id| (ba, id, header, payload.to_vec())));
        assert_eq!(pair.done(7), Ok(0));
        pair.until(|_, b| b.seen.messages.len() == expected.len());
    }
    assert!(pair.b().seen.messages == expected);
}

fn both_directions_keep_their_order(rig: &Rig) {
    const COUNT: u64 = 600;
    let mut pair = rig.pair();
    let (ab, ba, bytes) = (pair.ab, pair.ba, pattern(2, 700));
    let payload = |number: u64| &bytes[..number as usize * 37 % 700];
    let (memory, _) = pair.a.expose(&bytes, Access::empty());
    for number in 0..COUNT {
        let span = Span::new(memory, 0, payload(number).len());
        match number % 3 {
            0 => pair.a.send_zero_copy(ab, 0, number, &[], span, number).unwrap(),
            _ => pair.a.send(ab, 0, number, payload(number)).unwrap(),
        }
        pair.b().send(ba, 1, number, payload(number)).unwrap();
    }
    let of = |node: &Node, id: u8| -> Vec<(u64, Vec<u8>)> {
        let messages = node.seen.messages.iter().filter(|message| message.1 == id);
        messages.map(|message| (message.2, message.3.clone())).collect()
    };
    let all = COUNT as usize * if rig.link == Link::Loopback { 2 } else { 1 };
    pair.until(|a, b| a.seen.messages.len().min(b.seen.messages.len()) >= all);
    pair.a.flush(ab, COUNT).unwrap();
    assert_eq!(pair.done(COUNT), Ok(0));

    let expected: Vec<_> = (0..COUNT).map(|number| (number, payload(number).to_vec())).collect();
    assert!(of(pair.b(), 0) == expected && of(&pair.a, 1) == expected);
    assert_eq!(pair.a.seen.done, (0..COUNT).step_by(3).map(|n| (n, Ok(0))).collect::<Vec<_>>());
    assert_eq!(pair.a.counters().malformed, 0);
}

fn a_refused_send_sends_nothing(rig: &Rig) {
    let mut pair = rig.pair();
    let (ab, max) = (pair.ab, pair.a.max_packed(pair.ab));
    let (memory, _) = pair.a.expose(&vec![0; 2 * max], Access::empty());
    let foreign = rig.pd_on(0).frozen(vec![0; 8], Access::empty()).unwrap();
    let foreign = pair.a.attach(foreign);
    let too_long = |max| Err(LinkError::TooLong { len: max + 1, max });
    let (a, long) = (&mut pair.a, vec![0; max + 1]);

    assert_eq!(a.send_short(ab, 0, 0, &long[..=MAX_SHORT]), too_long(MAX_SHORT));
    assert_eq!(a.send(ab, 0, 0, &long), too_long(max));
    assert_eq!(a.send_packed(ab, 0, 0, |room| room.len() + 1), too_long(max));
    let mut zero_copy = |prefix, span| a.send_zero_copy(ab, 0, 0, &long[..prefix], span, 1);
    assert_eq!(zero_copy(1, Span::new(memory, 0, max)), too_long(max));
    assert_eq!(zero_copy(MAX_SHORT + 1, Span::new(memory, 0, 0)), too_long(MAX_SHORT));
    assert_eq!(zero_copy(0, Span::new(memory, 2 * max, 1)), Err(LinkError::OutOfBounds));
    assert_eq!(zero_copy(1, Span::new(memory, 1, usize::MAX)), Err(LinkError::OutOfBounds));
    assert_eq!(zero_copy(0, Span::new(foreign, 0, 8)), Err(LinkError::BadMemory));

    a.send_short(ab, 0, 9, b"only this").unwrap();
    a.flush(ab, 2).unwrap();
    assert_eq!(pair.done(2), Ok(0));
    pair.until(|_, b| !b.seen.messages.is_empty());
    assert_eq!((pair.b().seen.headers(), &pair.a.seen.done), (vec![9], &vec![]));
}

/// More are kept than were ever posted, so the pool must grow and none may be used again.
fn a_handler_keeps_buffers_with_headroom(rig: &Rig) {
    const HEADROOM: usize = 200;
    let mut pair = rig.pair_of(rig.builder().headroom(HEADROOM).recv_depth(16));
    for number in 0..300 {
        pair.a.send(pair.ab, 0, number, &pattern(number, 50 + number as usize)).unwrap();
    }
    let mut kept = Vec::new();
    run(|| {
        let mut work = if pair.b.is_some() { pair.a.step() } else { 0 };
        work += pair.b().progress(|_, event| {
            if let Event::Message(message) = event {
                assert!(message.payload().as_ptr().addr().is_multiple_of(8));
                kept.push(message.keep());
            }
        });
        (kept.len() == 300, work)
    });
    kept.iter_mut().for_each(|buffer| buffer.prepend(&[0xee; HEADROOM]).unwrap());
    for (number, buffer) in kept.into_iter().enumerate() {
        assert_eq!(buffer[HEADROOM..], pattern(number as u64, 50 + number));
        pair.b().release(buffer);
    }
    pair.a.send(pair.ab, 0, 1, b"after").unwrap();
    pair.until(|_, b| b.seen.messages.iter().any(|message| message.3 == b"after"));
}

fn a_handler_answers_and_may_call_progress(rig: &Rig) {
    let mut pair = rig.pair();
    (0..50).for_each(|number| pair.a.send(pair.ab, 0, number, &[]).unwrap());
    fn answer(
        worker: &mut mlx5_transport::links::Worker,
        event: Event<'_>,
        answers: &mut Vec<u64>,
    ) {
        match event {
            Event::Message(message) if message.id() == 0 => {
                worker.send(message.endpoint(), 1, message.header(), &[]).unwrap();
                worker.progress(|worker, event| answer(worker, event, answers));
            }
            Event::Message(message) => answers.push(message.header()),
            event => panic!("{event:?}"),
        }
    }
    let mut answers = Vec::new();
    run(|| {
        let mut work = pair.a.progress(|worker, event| answer(worker, event, &mut answers));
        work += pair.b().progress(|worker, event| answer(worker, event, &mut answers));
        (answers.len() >= 50, work)
    });
    assert_eq!(answers, (0..50).collect::<Vec<_>>());
}

fn a_handler_that_panics_loses_no_other_message(rig: &Rig) {
    const MESSAGES: u64 = 100;
    let mut pair = rig.pair_of(rig.builder().window(8).recv_depth(16));
    let (ab, mut headers) = (pair.ab, Vec::new());
    (0..MESSAGES).for_each(|header| pair.a.send(ab, 1, header, b"x").unwrap());
    run(|| {
        let sent = if pair.b.is_some() { pair.a.step() } else { 0 };
        let progress = std::panic::AssertUnwindSafe(|| {
            pair.b().progress(|_, event| {
                if let Event::Message(message) = event {
                    headers.push(message.header());
                    std::panic::resume_unwind(Box::new(()));
                }
            })
        });
        let received = std::panic::catch_unwind(progress).unwrap_or(1);
        (headers.len() as u64 == MESSAGES, sent + received)
    });
    assert!(headers.into_iter().eq(0..MESSAGES));
}
