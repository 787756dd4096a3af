//! Queues that stop, and handlers and chains that do not run to their end.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};

use mlx5_hwdefs::ChecksumVerdict;

use super::*;
use crate::error::{PostError, QpState};
use crate::memory::buffer::BufferLayout;
use crate::memory::{Borrows, Progress, Registration, Sge, Slice};
use crate::queue::{Checksums, CqSpace, Reservation, Role, SharedState, WorkQueue};
use crate::sys::os::Notifier;
use crate::tests::rig::QpContext;

/// The new QP's first CQE has the QP number and the counter that the old QP's request waits for.
#[test]
fn a_qp_number_that_is_reused_in_the_middle_of_a_poll_finds_its_new_owner() {
    let (mut rig, mut poller) = rig(cq_shape());
    rig.add(QPN + 1, 0);
    rig.poll_all(&mut poller);
    let (old, other) = (rig.send(QPN, Operation::Send), rig.complete(QPN + 1));

    let (mut seen, mut new) = (Vec::new(), None);
    poll(&mut poller, usize::MAX, |completion| {
        seen.push(status(&completion));
        new.get_or_insert_with(|| {
            rig.add(QPN, 0);
            rig.complete(QPN)
        });
    });
    seen.extend(statuses(&mut poller));
    assert_eq!(seen, [(other, None), (old, Some(Status::Flushed)), (new.unwrap(), None)]);
}

#[test]
fn a_handler_that_panics_loses_and_repeats_nothing() {
    let (mut rig, mut poller) = rig(cq_shape());
    let ids = [rig.complete(QPN), rig.complete(QPN)];
    let panics = || poll(&mut poller, usize::MAX, |_| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!(rig.cq.unreleased(), 1);
    assert_eq!(statuses(&mut poller), [(ids[1], None)]);
}

#[test]
fn a_chain_that_panics_returns_its_credits() {
    let (mut rig, poller) = rig(CqShape { accounting: Accounting::Credits, ..cq_shape() });
    let chain = || {
        rig.chain(|chain| {
            chain.send().empty()?;
            panic::resume_unwind(Box::new(()))
        })
    };
    assert!(panic::catch_unwind(AssertUnwindSafe(chain)).is_err());
    rig.check_state(&poller);
}

/// A dropped region waits for its note, which must be neither early nor unreachable.
#[test]
fn a_borrow_ends_with_the_last_request_that_names_its_object() {
    let (mut rig, mut poller) = rig(cq_shape());
    let (queue, domain) = (rig.sender().queue().clone(), rig.sender().domain);
    // So many objects make the table grow, and some share their first place in it.
    let lkeys = 0x7a7a_0000..0x7a7a_0100u32;
    let all = Vec::from_iter(lkeys.map(|lkey| Borrows::new(domain, lkey.to_be_bytes())));
    let borrow = |rig: &mut Rig, borrows: &Borrows, result: Result<(), PostError>| {
        let slice = Slice::new(Sge::new(8, 1, u32::from_be_bytes(borrows.key)), borrows);
        let chain = rig.chain(|chain| {
            chain.send().gather(&[slice])?;
            Ok(result?)
        });
        assert_eq!(chain.is_ok(), result.is_ok());
    };
    let in_use = || Vec::from_iter((0..all.len()).filter(|&nth| !queue.forget(all[nth].id)));
    borrow(&mut rig, &all[0], Ok(()));
    borrow(&mut rig, &all[64], Ok(()));
    for borrows in all.iter().chain(&all) {
        borrow(&mut rig, borrows, Err(PostError::Misaligned));
    }
    assert_eq!(in_use(), [0, 64]);

    rig.sender().rewind();
    rig.sender().reservation.flush();
    assert!(poller.is_ready());
    assert_eq!((poll(&mut poller, 1, drop), in_use()), (1, vec![64]));
    assert_eq!((poll(&mut poller, 1, drop), in_use()), (1, vec![]));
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
    let (mut rig, _poller) = rig(CqShape { sleeper: Some(sleeper.clone()), ..cq_shape() });
    rig.reset(QPN);
    assert!(!is_awake());
    rig.send(QPN, Operation::Send);
    rig.reset(QPN);
    assert!(is_awake());
}

#[test]
fn what_a_running_device_may_still_use_is_never_returned() {
    let (mut rig, mut poller) = rig(cq_shape());
    rig.send(QPN, Operation::Send);
    let queue = Arc::downgrade(rig.sender().queue());
    rig.sender().reservation.abandon();
    rig.qps.clear();
    assert_eq!(statuses(&mut poller), []);
    drop((rig, poller));
    assert_eq!(queue.strong_count(), 1);
}

#[test]
fn queues_that_outlive_their_poller_leave_nothing_behind() {
    let (mut rig, poller) = rig(cq_shape());
    let queue = Arc::downgrade(rig.sender().queue());
    rig.reset(QPN);
    drop(poller);
    rig.qps.clear();
    assert_eq!(queue.strong_count(), 0);
}

#[test]
fn srq_entries_that_verbs_refused_fail_alone() {
    let (mut rig, mut poller) = Rig::new(cq_shape());
    let shape = receives();
    let srq = &mut Receiver::open(&mut rig.model, &rig.cq, None, shape).unwrap().driver;
    // SAFETY: there is no memory.
    (1..=3).for_each(|id| unsafe { srq.push_raw(id, &[]) }.unwrap());
    assert!(srq.publish().is_ok());
    srq.reservation.reject(1..2);
    assert_eq!((statuses(&mut poller), srq.free()), (vec![(2, Some(Status::General))], 1));
}

#[test]
fn a_chain_that_needs_more_credits_than_there_are_is_not_told_to_retry() {
    let (mut rig, _poller) =
        rig(CqShape { entries: 8, batch: 4, accounting: Accounting::Credits, ..cq_shape() });
    let mut chain = |len| {
        let build = |chain: &mut Chain<'_, Rc>| (0..len).try_for_each(|_| chain.send().empty());
        rig.chain(|chain| Ok(build(chain)?)).map_err(|refused| refused.error())
    };
    assert_eq!(
        [4, 2, 2].map(&mut chain),
        [Err(PostError::ChainTooLong), Ok(()), Err(PostError::CqFull)]
    );
}

#[test]
fn qps_that_come_and_go_do_not_grow_the_table() {
    let (mut rig, mut poller) = rig(cq_shape());
    let mut capacity_after = |qpn| {
        rig.add(qpn, 0);
        rig.destroy(qpn);
        rig.poll_all(&mut poller);
        poller.table_capacity()
    };
    let room = capacity_after(QPN + 1);
    assert!((QPN + 2..QPN + 50).all(|qpn| capacity_after(qpn) == room));
}

#[test]
fn many_qps_with_colliding_numbers_share_a_cq() {
    let (mut rig, mut poller) = Rig::new(CqShape { entries: 512, ..cq_shape() });
    let qpns: Vec<u32> = (0..40).map(|nth| nth / 2 + nth % 2 * 0x1000).collect();
    for (count, &qpn) in (1..).zip(&qpns) {
        rig.add(qpn, 0);
        rig.complete(qpns[count / 2]);
        rig.poll_all(&mut poller);
        assert!((count..=(8 * count)).contains(&poller.table_capacity()));
    }
    for (&gone, &qpn) in qpns.iter().zip(&qpns[1..]) {
        rig.destroy(gone);
        rig.poll_all(&mut poller);
        rig.complete(qpn);
        rig.poll_all(&mut poller);
    }
}

/// A QP's two queues may be dropped apart, and in either order.
#[test]
fn a_queue_completes_after_the_other_of_its_qp_is_gone() {
    let (mut rig, mut poller) = rig(cq_shape());
    rig.add(QPN + 1, 0);
    let id = rig.send(QPN, Operation::Send);
    let [first, second] = [QPN, QPN + 1].map(|qpn| rig.qps.remove(&qpn).unwrap());
    drop((first.receives, second.sender));
    let RecvSide::Own(mut rq) = second.receives else { unreachable!() };
    receive(&mut rq.driver, 7);
    assert_eq!(statuses(&mut poller), []);

    rig.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN, 0, 0));
    rig.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN + 1, 0, 0));
    assert_eq!(statuses(&mut poller), [(id, None), (7, None)]);
}

fn frame(tag: u32, counter: u16) -> Cqe {
    Cqe {
        hds_ip_ext: (ChecksumVerdict::L3_OK | ChecksumVerdict::L4_OK).bits(),
        ..cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, tag, counter, 0)
    }
}

fn ethernet_rq(rig: &mut Rig) -> Option<Receiver> {
    let state = SharedState::new(QpState::Ready).into();
    let owner = QpContext { qpn: QPN, qp_index: 0, state, datagrams: false };
    Receiver::open(&mut rig.model, &rig.cq, Some((&owner, Role::EthernetRq)), receives())
}

/// A frame's flow tag may be any number, even that of a QP whose sends complete in the CQ.
#[test]
fn a_frame_finds_a_lone_ethernet_rq_whatever_its_flow_tag() {
    let (mut rig, mut poller) = Rig::new(cq_shape());
    let mut rq = ethernet_rq(&mut rig).unwrap();
    let state = rq.driver.reservation.queue.state.clone();
    let sends = WorkQueue::new(Role::Sq, QPN, 1, state.clone());
    let _sends = Reservation::open(&rig.cq.shared, sends, 0).unwrap();
    let shared = rig.cq.shared.clone();
    let takes_another = || {
        let queue = WorkQueue::new(Role::EthernetRq, QPN + 1, 1, state.clone());
        Reservation::open(&shared, queue, 1).is_ok()
    };
    assert!(!takes_another(), "two Ethernet RQs could not be told apart");
    rig.write(cqe(CqeOpcode::REQ, CqeFormat::Plain, QPN + 2, 0, 0));
    for (counter, tag) in (0..).zip([0, 0x1234, QPN]) {
        receive(&mut rq.driver, counter.into());
        rig.write(frame(tag, counter));
    }
    let seen =
        polled(&mut poller).into_iter().map(|frame| (frame.id(), frame.qpn(), frame.checksums()));
    assert_eq!(Vec::from_iter(seen), [0, 1, 2].map(|id| (id, QPN, Checksums::IP | Checksums::L4)));
    drop(rq);
    assert!(takes_another());
}

#[test]
fn beside_other_receives_an_unknown_number_takes_no_frame_s_buffer() {
    let (mut rig, mut poller) = Rig::new(cq_shape());
    let mut rq = ethernet_rq(&mut rig).unwrap();
    receive(&mut rq.driver, 7);
    let _srq = Reservation::open(&rig.cq.shared, WorkQueue::srq(1), 1).unwrap();
    rig.write(frame(QPN + 1, 0));
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![], 1));
    rig.write(frame(0, 0));
    assert_eq!(statuses(&mut poller), [(7, None)]);
}

#[test]
fn a_cqe_that_comes_while_its_dc_target_starts_waits_for_the_target() {
    let (mut rig, mut poller) = Rig::new(cq_shape());
    let mut frames = ethernet_rq(&mut rig).unwrap();
    receive(&mut frames.driver, 7);
    let srq = rig.add_srq(QPN + 1, receives());
    receive(srq, 8);
    let (srq, shared) = (srq.reservation.queue.clone(), rig.cq.shared.clone());
    let _target = Reservation::open_target(&shared, || {
        rig.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN + 2, 0, 0));
        assert_eq!(statuses(&mut poller), []);
        Ok(WorkQueue::new(Role::SrqMember(srq.clone()), QPN + 2, 0, srq.state.clone()))
    });
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![(8, None)], 0));
}

#[test]
fn a_qp_numbered_0_gets_no_other_number_s_receives() {
    let (mut rig, mut poller) = Rig::new(cq_shape());
    receive(rig.add_srq(0, receives()), 7);
    rig.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, QPN, 0, 0));
    assert_eq!((statuses(&mut poller), poller.unmatched), (vec![], 1));
}

#[test]
fn a_request_that_verbs_refused_fails_and_the_others_are_flushed() {
    let (mut rig, mut poller) = rig(cq_shape());
    let [a, b, c] = [(); 3].map(|()| rig.send(QPN, Operation::Send));
    (1..=3).for_each(|id| receive(rig.receiver(), id));
    let seq = rig.receiver().seq() - 1;
    let failures = [rig.sender().note_rejected(1), rig.receiver().note_rejected(seq)];
    assert_eq!(
        failures.map(|failure| (failure.id(), failure.status())),
        [b, 3].map(|id| (id, Status::General))
    );

    rig.reset(QPN);
    let status =
        |id| (id, Some(if id == b || id == 3 { Status::General } else { Status::Flushed }));
    assert_eq!(statuses(&mut poller), [a, b, c, 1, 2, 3].map(status));
}

/// A dropped region waits for `has_retired`.
#[test]
fn a_queue_has_retired_its_first_requests_only_when_each_of_them_is_back() {
    let (mut rig, mut poller) = rig(cq_shape());
    let srq = rig.add_srq(QPN + 1, receives());
    (0..2).for_each(|id| receive(srq, id));
    let srq = srq.reservation.queue.clone();
    (0..2).for_each(|id| receive(rig.receiver(), id));
    let rq = rig.receiver().reservation.queue.clone();

    let mut retired_after = |qpn, counter, queue: &WorkQueue| {
        rig.write(cqe(CqeOpcode::RESP_SEND, CqeFormat::Plain, qpn, counter, 0));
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
fn buffers_that_no_poll_returned_are_freed_with_their_queue() {
    let (mut rig, poller) = rig(cq_shape());
    let (dropped, domain) = (Arc::new(Mutex::default()), rig.sender().domain);
    let memory = Registration::unregistered(vec![0; 16].into(), 1);
    for buffer in BufferLayout::plain(8, 8).split(memory, domain, Arc::downgrade(&dropped)) {
        rig.sender().writer().send().buffer(buffer).unwrap();
    }
    drop(poller);
    assert_eq!(dropped.lock().unwrap().len(), 0);
    drop(rig);
    assert_eq!(dropped.lock().unwrap().len(), 2);
}

#[test]
fn a_cq_that_is_too_small_names_the_smallest_size_that_would_fit() {
    let cq = |entries: u32, adopted| {
        let kept_back = if adopted { CqSpace::adopted_batch(entries) } else { 0 };
        let mut space = CqSpace::new(entries - kept_back, Accounting::Reserved);
        space.adopted = adopted;
        space.reserve(10).unwrap();
        space
    };
    for (adopted, advice) in [(false, "make a CQ of "), (true, "create the CQ with ")] {
        for depth in [91, 117, 491, 4022, 9990] {
            let refusal = cq(100, adopted).reserve(depth).unwrap_err().to_string();
            let size = refusal.split_once(advice).unwrap().1.split_once(" entries").unwrap().0;
            let size: u32 = size.parse().unwrap();
            let fits = [size - 1, size].map(|size| cq(size, adopted).reserve(depth).is_ok());
            assert_eq!(fits, [false, true], "{refusal}");
        }
    }
    assert_eq!(cq(100, false).reservable(), 90);
    assert_eq!(CqSpace::new(100, Accounting::Unchecked).reservable(), u64::MAX);
}

#[test]
fn an_adopted_cq_keeps_back_one_entry_in_64_and_at_most_64() {
    assert_eq!([64, 65, 509, 10064].map(CqSpace::adopted_batch), [1, 2, 8, 64]);
}
