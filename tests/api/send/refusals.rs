//! A refused post has its own error, gives its buffer back, and leaves the queue as it was.

#![allow(unsafe_code)]

use mlx5_direct::{Access, Error, ErrorKind, Memory, PostError, QpState, Rc, Refused, Sge, Ud};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    the_three_limits_have_distinct_errors_and_only_a_full_queue_is_retryable,
    a_refusal_leaves_the_wqes_of_a_full_ring_alone,
    an_unconnected_qp_takes_receives_but_no_sends,
    a_failed_qp_takes_nothing,
    accesses_past_the_end_of_a_token_or_a_buffer_are_refused,
    memory_and_destinations_of_another_domain_are_refused,
    a_receive_queue_refuses_what_it_cannot_hold,
    lengths_that_overflow_are_refused,
    refusals_and_failures_become_errors_of_their_kind,
);
cases!([direct, verbs]:
    a_message_above_the_port_limit_is_refused on Emulator::new().max_message(1 << 16),
);

/// The error of a refusal that must have given a buffer back.
#[track_caller]
fn with_buffer(result: Result<(), Refused>) -> PostError {
    let refused = result.unwrap_err();
    let error = refused.error();
    assert!(refused.into_buffer().is_some(), "{error}");
    error
}

fn the_three_limits_have_distinct_errors_and_only_a_full_queue_is_retryable(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(16).send_sges(2).max_inline(64));
    let source = rig.frozen(&[1; 65]);
    let slice = source.slice(..1).unwrap();
    (0..2).for_each(|id| b.receive(id, rig.buffer(8)).unwrap());

    let too_many = PostError::TooManySges { count: 3, max: 2 };
    assert_eq!(a.send().gather(&[slice; 3]), Err(too_many));
    assert_eq!(with_buffer(a.send().buffer(rig.list(&[1; 3]))), too_many);
    assert_eq!(with_buffer(a.read(source.remote()).into_buffer(rig.list(&[1; 3]), 3)), too_many);
    let too_long = PostError::InlineTooLong { len: 65, max: 64 };
    assert_eq!(a.send().inline(&source), Err(too_long));
    assert_eq!(a.send().inline_pieces(&[&source[..33], &source[33..]]), Err(too_long));
    assert_eq!(a.send().inline_with(65, |_| unreachable!()), Err(too_long));
    assert_eq!(a.send().header(&source).gather(&[slice]), Err(too_long));

    (0..16).for_each(|id| a.nop().signaled(id).post().unwrap());
    let refused = a.send().buffer(rig.filled(b"once")).unwrap_err();
    assert_eq!(refused.error(), PostError::Full);
    assert_eq!(
        [refused.error(), too_many, too_long].map(|e| e.is_retryable()),
        [true, false, false]
    );

    assert_eq!(ids(&a.finish()), Vec::from_iter(0..16));
    a.send().buffer(refused.into_buffer().unwrap()).unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), b"once");
    rig.assert_idle(&mut b.cq);
}

/// Every request here is as large as can be, so the next would land on the oldest.
fn a_refusal_leaves_the_wqes_of_a_full_ring_alone(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.send_depth(4).max_inline(76));
    let (source, target) = (rig.frozen(&pattern(0, 320)), rig.target(320));
    for at in (0..320).step_by(80) {
        let request = a.write(target.remote().at(at as u64)).header(&source[at..at + 76]);
        request.gather(&[source.slice(at + 76..at + 80).unwrap()]).unwrap();
    }
    let (wqes, counters, full) = (a.outstanding_wqes(), a.send_counters(), PostError::Full);

    assert_eq!(a.send().inline(&[0xff; 76]), Err(full));
    assert_eq!(a.send().inline_pieces(&[&[0xff; 76]]), Err(full));
    assert_eq!(a.send().inline_with(76, |_| unreachable!()), Err(full));
    assert_eq!(a.send().header(&[0xff; 76]).gather(&[source.slice(..).unwrap()]), Err(full));
    assert_eq!(with_buffer(a.read(source.remote()).into_buffer(rig.buffer(8), 8)), full);
    assert_eq!(with_buffer(a.fetch_add(target.remote(), 1).into_buffer(rig.buffer(8))), full);
    assert_eq!(a.nop().post(), Err(full));

    assert_eq!((a.outstanding_wqes(), a.send_counters()), (wqes, counters));
    a.finish();
    assert_eq!(bytes_at(&target, 0, 320), source[..]);
}

fn an_unconnected_qp_takes_receives_but_no_sends(rig: &Rig) {
    let (mut a, mut b) = (rig.end::<Rc>(|qp| qp), rig.end(|qp| qp));
    let unconnected = PostError::WrongState(QpState::Unconnected);
    assert_eq!(with_buffer(a.send().buffer(rig.buffer(1))), unconnected);
    assert_eq!(a.chain(|chain| Ok(chain.nop().post()?)).unwrap_err().error(), unconnected);
    assert_mentions(unconnected, &["connect"]);
    b.receive(1, rig.buffer(8)).unwrap();

    connect(&mut a, &mut b);
    a.send().inline(b"early").unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), b"early");
}

fn a_failed_qp_takes_nothing(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    a.assert_reaches(&mut b);
    a.abort().unwrap();
    let failed = PostError::WrongState(QpState::Failed);
    assert_eq!(with_buffer(a.send().buffer(rig.buffer(1))), failed);
    assert_eq!(with_buffer(a.receive(0, rig.buffer(1))), failed);
    assert_eq!(a.receive_empty(0), Err(failed));
    assert_eq!(a.chain(|chain| Ok(chain.nop().post()?)).unwrap_err().error(), failed);
    assert!(!failed.is_retryable());
    rig.assert_idle(&mut a.cq);
}

fn accesses_past_the_end_of_a_token_or_a_buffer_are_refused(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(16));
    let (remote, past) = (target.remote(), |len, room| PostError::OutOfBounds { len, room });
    assert_eq!(a.write(remote.at(9)).inline(&[1; 8]), Err(past(8, 7)));
    assert_eq!(a.write(remote.take(4)).inline(&[1; 8]), Err(past(8, 4)));
    assert_eq!(a.write(remote.at(u64::MAX)).inline(&[1]), Err(past(1, 0)));
    assert_eq!(
        with_buffer(a.write(remote).header(&[1; 9]).buffer(rig.filled(&[1; 8]))),
        past(17, 16)
    );
    assert_eq!(with_buffer(a.read(remote).into_buffer(rig.buffer(64), 17)), past(17, 16));
    assert_eq!(with_buffer(a.read(remote).into_buffer(rig.buffer(8), 9)), past(9, 8));
    assert_eq!(with_buffer(a.fetch_add(remote.at(16), 1).into_buffer(rig.buffer(8))), past(8, 0));
    assert_eq!(with_buffer(a.fetch_add(remote, 1).into_buffer(rig.buffer(7))), past(8, 7));
    assert_eq!(target.slice(9..17).unwrap_err(), past(8, 7));
    assert!(target.sink(..=usize::MAX).is_err());
    a.assert_reaches(&mut b);
    assert_eq!(bytes_at(&target, 0, 16), [0; 16]);
}

fn memory_and_destinations_of_another_domain_are_refused(rig: &Rig) {
    let ((mut a, mut b), other) =
        (rig.rc(|qp| qp.send_sges(2)), rig.device.protection_domain().unwrap());
    let region = other.shared(Memory::zeroed(8).unwrap(), Access::empty()).unwrap();
    let (foreign, wrong) = (|| other.buffer(8).unwrap(), PostError::WrongDomain);
    let mut mixed = rig.buffer(8);
    mixed.link(foreign());

    assert_eq!(with_buffer(a.send().buffer(mixed)), wrong);
    assert_eq!(with_buffer(a.receive(0, foreign())), wrong);
    assert_eq!(with_buffer(a.read(region.remote()).into_buffer(foreign(), 8)), wrong);
    assert_eq!(a.send().gather(&[region.slice(..).unwrap()]), Err(wrong));
    assert_eq!(a.read(region.remote()).scatter(&[region.sink(..).unwrap()]), Err(wrong));
    let mut datagrams = rig.end::<Ud>(|qp| qp);
    let to = other.destination(Default::default(), &datagrams.address()).unwrap();
    assert_eq!(datagrams.send_to(&to).empty(), Err(wrong));
    a.assert_reaches(&mut b);
}

fn a_receive_queue_refuses_what_it_cannot_hold(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.recv_depth(3).recv_sges(2));
    let too_many = PostError::TooManySges { count: 3, max: 2 };
    assert_eq!(with_buffer(b.receive(9, rig.list(&[1; 3]))), too_many);
    (0..3).for_each(|id| b.receive(id, rig.buffer(1)).unwrap());
    assert_eq!(with_buffer(b.receive(9, rig.buffer(1))), PostError::Full);
    (0..3).for_each(|n| a.send().inline(&[n]).unwrap());
    a.finish();
    assert_eq!(ids(&b.take(3)), [0, 1, 2]);

    let mut sender = rig.end::<Rc>(|qp| qp.recv_depth(0));
    assert_mentions(with_buffer(sender.receive(0, rig.buffer(1))), &["recv_depth"]);
}

fn lengths_that_overflow_are_refused(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_sges(2).recv_sges(2));
    let too_long = |result| matches!(result, Err(PostError::MessageTooLong { .. }));
    let entry = |len| Sge::new(0, len, 0);
    for list in [&[entry(1 << 31)][..], &[entry(u32::MAX), entry(1)], &[entry(1 << 30); 2]] {
        // SAFETY: a refused list never reaches the device.
        unsafe { assert!(too_long(a.send().gather_raw(list)) && too_long(a.receive_raw(0, list))) };
    }
    a.assert_reaches(&mut b);
}

fn a_message_above_the_port_limit_is_refused(rig: &Rig) {
    const MAX: usize = 1 << 16;
    let ((mut a, _b), memory) = (rig.rc(|qp| qp), rig.target(MAX + 1));
    let error = PostError::MessageTooLong { len: MAX as u64 + 1, max: MAX as u32 };
    assert_eq!(a.write(memory.remote()).gather(&[memory.slice(..).unwrap()]), Err(error));
    a.write(memory.remote()).signaled(0).gather(&[memory.slice(..MAX).unwrap()]).unwrap();
    assert_eq!(a.finish()[0].result(), Ok(MAX));
}

fn refusals_and_failures_become_errors_of_their_kind(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.max_inline(64));
    let too_long = a.send().inline(&[0; 65]).map_err(Error::from);
    assert_error(too_long, ErrorKind::Limit, &["65 inline bytes", "max_inline"]);
    let target = rig.target(8);
    let past_the_end = a.read(target.remote()).into_buffer(rig.buffer(9), 9).map_err(Error::from);
    assert_error(past_the_end, ErrorKind::InvalidInput, &["9 bytes"]);

    a.receive_empty(7).unwrap();
    a.abort().unwrap();
    let failure = a.one().result().unwrap_err();
    let error = Error::from(failure);
    assert_eq!((error.kind(), error.failure()), (ErrorKind::Failed, Some(failure)));
    assert_eq!(Error::from(a.send().empty().unwrap_err()).kind(), ErrorKind::WrongState);
}
