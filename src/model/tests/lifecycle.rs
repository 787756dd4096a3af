//! Queues that stop, and handlers and chains that do not run to their end.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use super::*;
use crate::model::recv::Receiver;
use crate::sys::os::Notifier;
use crate::{Chain, PostError, Rc};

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
    let queue = world.sender().context().queue().clone();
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
    world.sender().context().reservation.flush();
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
    let queue = Arc::downgrade(world.sender().context().queue());
    world.sender().context().reservation.abandon();
    world.qps.clear();
    assert_eq!(statuses(&mut poller), []);
    drop((world, poller));
    assert_eq!(queue.strong_count(), 1);
}

#[test]
fn queues_that_outlive_their_poller_leave_nothing_behind() {
    let (mut world, poller) = world(cq_shape());
    let queue = Arc::downgrade(world.sender().context().queue());
    world.reset(QPN);
    drop(poller);
    world.qps.clear();
    assert_eq!(queue.strong_count(), 0);
}

#[test]
fn srq_entries_that_verbs_refused_fail_alone() {
    let (mut world, mut poller) = World::new(cq_shape());
    let shape = RecvShape::roll(&mut Dice::default());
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
        poller.table_room()
    };
    let room = room_after_a_visit(QPN + 1);
    assert!((QPN + 2..QPN + 50).all(|qpn| room_after_a_visit(qpn) == room));
}
