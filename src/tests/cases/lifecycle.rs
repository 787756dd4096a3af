//! Queues that stop, and handlers and chains that do not run to their end.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};

use super::*;
use crate::error::PostError;
use crate::memory::buffer::BufferLayout;
use crate::memory::{Progress, Registration};
use crate::queue::{Checksums, CqSpace, Reservation, Role, WorkQueue};
use crate::sys::os::Notifier;

/// The new QP's first CQE has the very number and counter that the old one's request waits for.
#[test]
fn a_qp_number_that_is_reused_in_the_middle_of_a_poll_finds_its_new_owner() {
    let (mut world, mut poller) = world(cq_shape());
    world.add(QPN + 1, 0);
    world.poll_all(&mut poller);
    let (old, other) = (world.send(QPN, Operation::Send), world.complete(QPN + 1));

    let (mut seen, mut new) = (Vec::new(), None);
    poll(&mut poller, usize::MAX, |completion| {
        seen.push(status(&completion));
        new.get_or_insert_with(|| {
            world.add(QPN, 0);
            world.complete(QPN)
        });
    });
    seen.extend(statuses(&mut poller));
    assert_eq!(seen, [(other, None), (old, Some(Status::Flushed)), (new.unwrap(), None)]);
}

#[test]
fn a_handler_that_panics_loses_and_repeats_nothing() {
    let (mut world, mut poller) = world(cq_shape());
    let ids = [world.complete(QPN), world.complete(QPN)];
    let panics = || poll(&mut poller, usize::MAX, |_| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!(world.cq.unreleased(), 1);
    assert_eq!(statuses(&mut poller), [(ids[1], None)]);
}

#[test]
fn a_chain_that_panics_gives_its_credits_back() {
    let (mut world, poller) = world(CqShape { accounting: Accounting::Credits, ..cq_shape() });
    let chain = || {
        world.chain(|chain| {
            chain.send().empty()?;
            panic::resume_unwind(Box::new(()))
        })
    };
    assert!(panic::catch_unwind(AssertUnwindSafe(chain)).is_err());
    world.audit(&poller);
}

/// A region that is dropped waits for this position, so it must be neither early nor out of reach.
#[test]
fn a_loan_ends_with_the_last_request_that_borrows() {
    let (mut world, mut poller) = world(cq_shape());
    let queue = world.sender().queue().clone();
    let borrow = |world: &mut World, result: Result<(), PostError>| {
        let chain = world.chain(|chain| {
            chain.send().gather(&[])?;
            Ok(result?)
        });
        assert_eq!(chain.is_ok(), result.is_ok());
        queue.borrowed_until()
    };
    assert_eq!(borrow(&mut world, Err(PostError::Misaligned)), None);
    assert_eq!(borrow(&mut world, Ok(())), Some(1));
    assert_eq!(borrow(&mut world, Err(PostError::Misaligned)), Some(1));
    world.chain(|chain| Ok(chain.send().empty()?)).unwrap();
    assert!(world.chain(|_| Err(PostError::Misaligned.into())).is_err());
    assert_eq!(queue.borrowed_until(), Some(1));

    world.sender().rewind();
    world.sender().reservation.flush();
    assert!(poller.is_ready());
    assert_eq!(poll(&mut poller, 1, drop), 1);
    assert_eq!(queue.borrowed_until(), None);
}

#[test]
fn a_flush_wakes_a_sleeper_only_if_it_has_completions() {
    let (events, _peer) = UnixStream::pair().unwrap();
    let sleeper = Arc::new(Notifier::new(events.as_fd()).unwrap());
    let is_awake = || {
        let fd = std::os::fd::AsRawFd::as_raw_fd(&sleeper.as_fd());
        // SAFETY: the pointer is to one live entry.
        unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
    };
    let (mut world, _poller) = world(CqShape { sleeper: Some(sleeper.clone()), ..cq_shape() });
    world.reset(QPN);
    assert!(!is_awake());
    world.send(QPN, Operation::Send);
    world.reset(QPN);
    assert!(is_awake());
}

#[test]
fn what_a_running_device_may_still_use_is_never_returned() {
    let (mut world, mut poller) = world(cq_shape());
    world.send(QPN, Operation::Send);
    let queue = Arc::downgrade(world.sender().queue());
    world.sender().reservation.abandon();
    world.qps.clear();
    assert_eq!(statuses(&mut poller), []);
    drop((world, poller));
    assert_eq!(queue.strong_count(), 1);
}

#[test]
fn queues_that_outlive_their_poller_leave_nothing_behind() {
    let (mut world, poller) = world(cq_shape());
    let queue = Arc::downgrade(world.sender().queue());
    world.reset(QPN);
    drop(poller);
    world.qps.clear();
    assert_eq!(queue.strong_count(), 0);
}

#[test]
fn srq_entries_that_verbs_refused_fail_alone() {
    let (mut world, mut poller) = World::new(cq_shape());
    let shape = receives();
    let srq = &mut Receiver::open(&mut world.books, &world.cq, None, shape).unwrap().driver;
    // SAFETY: there is no memory.
    (1..=3).for_each(|id| unsafe { srq.push_raw(id, &[]) }.unwrap());
    assert!(srq.publish().is_ok());
    srq.reservation.reject(1..2);
    assert_eq!((statuses(&mut poller), srq.free()), (vec![(2, Some(Status::General))], 1));
}

#[test]
fn a_chain_that_needs_more_credits_than_there_are_is_not_told_to_retry() {
    let (mut world, _poller) =
        world(CqShape { entries: 8, batch: 4, accounting: Accounting::Credits, ..cq_shape() });
    let mut chain = |len| {
        let build = |chain: &mut Chain<'_, Rc>| (0..len).try_for_each(|_| chain.send().empty());
        world.chain(|chain| Ok(build(chain)?)).map_err(|refused| refused.error())
    };
    assert_eq!(
        [4, 2, 2].map(&mut chain),
        [Err(PostError::ChainTooLong), Ok(()), Err(PostError::CqFull)]
    );
}

#[test]
fn qps_that_come_and_go_do_not_grow_the_table() {
    let (mut world, mut poller) = world(cq_shape());
    let mut room_after_a_visit = |qpn| {
        world.add(qpn, 0);
        world.destroy(qpn);
        world.poll_all(&mut poller);
        poller.table_capacity()
    };
    let room = room_after_a_visit(QPN + 1);
    assert!((QPN + 2..QPN + 50).all(|qpn| room_after_a_visit(qpn) == room));
}

#[test]
fn many_qps_with_colliding_numbers_share_a_cq() {
    let (mut world, mut poller) = World::new(CqShape { entries: 512, ..cq_shape() });
    let qpns: Vec<u32> = (0..40).map(|nth| nth / 2 + nth % 2 * 0x1000).collect();
    for (count, &qpn) in (1..).zip(&qpns) {
        world.add(qpn, 0);
        world.complete(qpns[count / 2]);
        world.poll_all(&mut poller);
        assert!((count..=(8 * count)).contains(&poller.table_capacity()));
    }
    for (&gone, &qpn) in qpns.iter().zip(&qpns[1..]) {
        world.destroy(gone);
        world.poll_all(&mut poller);
        world.complete(qpn);
        world.poll_all(&mut poller);
    }
}

/// A QP's two queues may be dropped apart, and in either order.
#[test]
fn a_queue_completes_after_the_other_of_its_qp_is_gone() {
    let (mut world, mut poller) = world(cq_shape());
    world.add(QPN + 1, 0);
    let id = world.send(QPN, Operation::Send);
    let [first, second] = [QPN, QPN + 1].map(|qpn| world.qps.remove(&qpn).unwrap());
    drop((first.receives, second.sender));
    let Receives::Own(mut rq) = second.receives else { unreachable!() };
    receive(&mut rq.driver, 7);
    assert_eq!(statuses(&mut poller), []);

    world.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN, 0, 0));
    world.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN + 1, 0, 0));
    assert_eq!(statuses(&mut poller), [(id, None), (7, None)]);
}

/// Its flow tag may be any number, even that of a QP whose sends complete in the CQ.
#[test]
fn a_frame_finds_the_ethernet_rq_whatever_its_flow_tag() {
    const CHECKED: u8 = 0x06;
    let frame = |tag, counter| Cqe {
        hds_ip_ext: CHECKED,
        ..cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, tag, counter, 0)
    };
    let (mut world, mut poller) = world(cq_shape());
    let qp = world.qps.remove(&QPN).unwrap();
    drop(qp.receives);
    assert!(!world.cq.shared.has_ethernet_rq());

    let mut rq = Receiver::open(
        &mut world.books,
        &world.cq,
        Some((&qp.owner, Role::EthernetRq)),
        receives(),
    )
    .unwrap();
    // Another queue that comes and goes changes nothing.
    let other = WorkQueue::new(Role::Rq, QPN + 1, 0, qp.owner.state.clone());
    drop(Reservation::open(&world.cq.shared, other, 0));
    assert!(world.cq.shared.has_ethernet_rq());
    world.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN + 2, 0, 0));
    for (counter, tag) in (0..).zip([0, 0x1234, QPN]) {
        receive(&mut rq.driver, counter.into());
        world.write(frame(tag, counter));
    }
    let seen =
        polled(&mut poller).into_iter().map(|frame| (frame.id(), frame.qpn(), frame.checksums()));
    assert_eq!(Vec::from_iter(seen), [0, 1, 2].map(|id| (id, QPN, Checksums::new(CHECKED))));
    drop(rq);
    assert!(!world.cq.shared.has_ethernet_rq());
}

#[test]
fn a_qp_numbered_0_gets_no_other_number_s_receives() {
    let (mut world, mut poller) = World::new(cq_shape());
    receive(world.add_srq(0, receives()), 7);
    world.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, 0, 0));
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![], 1));
}

#[test]
fn a_request_that_verbs_refused_fails_and_the_others_are_flushed() {
    let (mut world, mut poller) = world(cq_shape());
    let [a, b, c] = [(); 3].map(|()| world.send(QPN, Operation::Send));
    (1..=3).for_each(|id| receive(world.receiver(), id));
    let seq = world.receiver().seq() - 1;
    let failures = [world.sender().note_rejected(1), world.receiver().note_rejected(seq)];
    assert_eq!(
        failures.map(|failure| (failure.id(), failure.status())),
        [b, 3].map(|id| (id, Status::General))
    );

    world.reset(QPN);
    let status =
        |id| (id, Some(if id == b || id == 3 { Status::General } else { Status::Flushed }));
    assert_eq!(statuses(&mut poller), [a, b, c, 1, 2, 3].map(status));
}

/// A region that is dropped waits for this.
#[test]
fn a_queue_has_retired_its_first_requests_only_when_each_of_them_is_back() {
    let (mut world, mut poller) = world(cq_shape());
    let srq = world.add_srq(QPN + 1, receives());
    (0..2).for_each(|id| receive(srq, id));
    let srq = srq.reservation.queue.clone();
    (0..2).for_each(|id| receive(world.receiver(), id));
    let rq = world.receiver().reservation.queue.clone();

    let mut retired_after = |qpn, counter, queue: &WorkQueue| {
        world.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, qpn, counter, 0));
        assert_eq!(statuses(&mut poller), [(counter.into(), None)]);
        [1, 2].map(|end| queue.has_retired(end))
    };
    assert_eq!([0, 1].map(|counter| retired_after(QPN, counter, &rq)), [[true, false], [true; 2]]);
    assert_eq!(
        [1, 0].map(|counter| retired_after(QPN + 1, counter, &srq)),
        [[false; 2], [true; 2]]
    );
}

#[test]
fn buffers_that_no_poll_gave_back_are_freed_with_their_queue() {
    let (mut world, poller) = world(cq_shape());
    let (strays, domain) = (Arc::new(Mutex::default()), world.sender().domain);
    let memory = Registration::unregistered(vec![0; 16].into(), 1);
    for buffer in BufferLayout::plain(8, 8).split(memory, domain, Arc::downgrade(&strays)) {
        world.sender().writer().send().buffer(buffer).unwrap();
    }
    drop(poller);
    assert_eq!(strays.lock().unwrap().len(), 0);
    drop(world);
    assert_eq!(strays.lock().unwrap().len(), 2);
}

#[test]
fn a_cq_that_is_too_small_names_the_size_that_would_fit() {
    // One in 64 of an adopted CQ's entries is kept back, and at most 64.
    for (adopted, depth, advice) in [
        (false, 491, "make a CQ of 501 entries"),
        (true, 491, "create the CQ with 509 entries"),
        (true, 9990, "create the CQ with 10064 entries"),
    ] {
        let mut space = CqSpace::new(100, Accounting::Reserved);
        space.adopted = adopted;
        space.reserve(10).unwrap();
        assert_eq!(space.reservable(), 90);
        let refusal = space.reserve(depth).unwrap_err().to_string();
        assert!(refusal.contains(advice), "{refusal}");
    }
    assert_eq!(CqSpace::new(100, Accounting::Unchecked).reservable(), u64::MAX);
}
