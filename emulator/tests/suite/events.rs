//! Completion channels, asynchronous events, and the end of a process.

use std::time::Duration;

use mlx5_emulator::{Nic, Objects};
use mlx5_testkit::verbs::status::{RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};
use mlx5_testkit::verbs::{RC, event, flag, op, state};

use crate::pair::{DEFAULT, End, Request, Setup, paused, with_pair};

fn write(nic: &Nic, end: &End) {
    end.start(op::WRITE, 8);
    nic.run_until_idle();
}

#[test]
fn one_arming_gives_one_event() {
    with_pair(DEFAULT, |nic, a, _b| {
        for _ in 0..6 {
            a.verbs.run("arm", &[a.cq, 0]);
            nic.run_until_idle();
            assert_eq!(a.cq_events(), []);
            write(nic, &a);
            write(nic, &a);
            assert_eq!((a.cq_events(), a.statuses()), (vec![a.cq], vec![SUCCESS; 2]));
        }
    });
}

#[test]
fn arming_behind_the_producer_fires_at_once_but_not_twice() {
    with_pair(DEFAULT, |nic, a, _b| {
        write(nic, &a);
        for _ in 0..2 {
            a.verbs.run("arm", &[a.cq, 0]);
            nic.run_until_idle();
        }
        assert_eq!(a.cq_events(), [a.cq]);
    });
}

#[test]
fn a_solicited_arming_waits_for_a_solicited_message_or_an_error() {
    with_pair(DEFAULT, |nic, a, b| {
        b.receive(3);
        b.verbs.run("arm", &[b.cq, 1]);
        for (flags, events) in [(0, 0), (flag::SOLICITED, 1)] {
            a.post(Request { flags, ..a.request(op::SEND, 8) });
            nic.run_until_idle();
            assert_eq!((b.cq_events().len(), b.lengths()), (events, vec![8]));
        }
        b.verbs.run("arm", &[b.cq, 1]);
        b.move_to(state::ERR);
        nic.run_until_idle();
        assert_eq!(b.cq_events(), [b.cq]);
    });
}

#[test]
fn an_arming_survives_being_overwritten_by_another() {
    with_pair(DEFAULT, |nic, a, _b| {
        let others = [0; 2].map(|_| a.verbs.create("cq", &[a.context, 4, a.channel]));
        [a.cq, others[0], others[1]].into_iter().for_each(|cq| a.verbs.run("arm", &[cq, 0]));
        a.verbs.run("free_cq", &[others[1]]);
        write(nic, &a);
        assert_eq!(a.cq_events(), [a.cq]);
    });
}

#[test]
fn destroying_an_object_withdraws_its_unread_events() {
    with_pair(DEFAULT, |nic, a, _b| {
        a.verbs.run("arm", &[a.cq, 0]);
        write(nic, &a);
        nic.link_down(0);
        nic.fail_qp(a.qpn);
        nic.link_up(0);
        a.verbs.run("free_qp", &[a.qp]);
        a.verbs.run("free_cq", &[a.cq]);
        assert_eq!(a.events(), [(event::PORT_ERR, 1), (event::PORT_ACTIVE, 1)]);
        assert_eq!(a.cq_events(), []);
    });
}

#[test]
fn more_events_than_a_fresh_pipe_holds_are_kept() {
    const OUTAGES: usize = 2100;
    paused().test(|nic| {
        let end = End::new(DEFAULT);
        for _ in 0..OUTAGES {
            nic.link_down(0);
            nic.link_up(0);
        }
        assert_eq!(end.events().len(), 2 * OUTAGES);
    });
}

#[test]
fn an_overrun_kills_the_cq_and_its_qps() {
    with_pair(Setup { cq_depth: 7, ..DEFAULT }, |nic, a, _b| {
        for polled in [true, false] {
            (0..7).for_each(|_| write(nic, &a));
            assert_eq!(a.events(), []);
            if polled {
                assert_eq!(a.statuses(), [SUCCESS; 7]);
            }
        }
        write(nic, &a);
        assert_eq!(a.events(), [(event::CQ_ERR, a.cq), (event::QP_FATAL, a.qp)]);
        assert_eq!((a.statuses(), a.state()), (vec![SUCCESS; 7], state::ERR));
    });
}

#[test]
fn a_responder_that_refuses_a_request_fails_with_an_event() {
    for (offset, key_error, expected) in [(0, 1, event::QP_ACCESS_ERR), (4, 0, event::QP_REQ_ERR)] {
        with_pair(DEFAULT, |nic, a, b| {
            b.receive(1);
            a.post(Request {
                remote: [b.buffer + offset, b.key ^ key_error],
                ..a.request(op::FETCH_ADD, 8)
            });
            nic.run_until_idle();
            assert_eq!((b.events(), b.statuses()), (vec![(expected, b.qp)], vec![WR_FLUSH_ERR]));
            assert_eq!([a.state(), b.state()], [state::ERR; 2]);
        });
    }
}

#[test]
fn the_first_request_in_rtr_establishes_communication() {
    paused().test(|nic| {
        let (mut a, mut b) = (End::new(DEFAULT), End::new(DEFAULT));
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTR);
        write(nic, &a);
        write(nic, &a);
        assert_eq!(b.events(), [(event::COMM_EST, b.qp)]);
    });
}

#[test]
fn an_srq_warns_once_at_its_limit_and_outlives_a_failed_qp() {
    with_pair(Setup { srq: true, ..DEFAULT }, |nic, mut a, mut b| {
        b.receive(5);
        b.verbs.run("srq_limit", &[b.srq, 4]);
        for events in [vec![], vec![(event::SRQ_LIMIT_REACHED, b.srq)], vec![]] {
            a.send_lengths([8]);
            nic.run_until_idle();
            assert_eq!((b.events(), b.lengths()), (events, vec![8]));
        }
        b.move_to(state::ERR);
        nic.run_until_idle();
        assert_eq!((b.events(), b.statuses()), (vec![(event::QP_LAST_WQE_REACHED, b.qp)], vec![]));

        a.new_qp();
        b.new_qp();
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTS);
        a.send_lengths([8, 8]);
        nic.run_until_idle();
        assert_eq!(b.poll().iter().map(|wc| wc.id).collect::<Vec<_>>(), [3, 4]);
    });
}

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    paused().test(|nic| {
        let end = End::new(Setup { srq: true, ..DEFAULT });
        let users = [("free_pd", end.pd), ("free_cq", end.cq), ("free_srq", end.srq)];
        for (command, object) in users {
            assert_eq!(end.verbs.try_call(command, &[object]), Err(libc::EBUSY), "{command}");
        }
        let other = end.verbs.create("pd", &[end.verbs.create("open", &[0])]);
        assert!(
            end.verbs.try_call("qp", &[other, end.cq, 0, RC, 1, 0, 0]).is_err(),
            "it took another context's CQ"
        );
        for (command, object) in
            [("free_qp", end.qp), ("free_mr", end.mr)].into_iter().chain(users.into_iter().rev())
        {
            end.verbs.run(command, &[object]);
        }
        let left = nic.stats().objects;
        assert_eq!(
            [left.pds, left.mrs, left.cqs, left.qps, left.srqs, left.locked_bytes as usize],
            [1, 0, 0, 0, 0, 0]
        );
    });
}

#[test]
fn closing_a_device_or_dying_frees_everything() {
    with_pair(DEFAULT, |nic, a, b| {
        b.start(op::WRITE, 8);
        drop(b);
        let left = nic.stats().objects;
        assert_eq!([left.contexts, left.pds, left.mrs, left.cqs, left.qps, left.channels], [1; 6]);
        a.start(op::WRITE, 8);
        nic.advance(Duration::from_secs(1));
        assert_eq!(a.statuses(), [RETRY_EXC_ERR]);
        a.verbs.run("close", &[a.context]);
        assert_eq!((nic.stats().objects.contexts, nic.stats().objects.qps), (0, 0));
        drop(a);
        assert_eq!(nic.stats().objects, Objects::default());
    });
}
