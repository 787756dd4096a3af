//! What each operation does when all goes well, and the QP state machine.

use mlx5_emulator::LinkLayer;
use mlx5_testkit::verbs::status::{LOC_PROT_ERR, SUCCESS, WR_FLUSH_ERR};
use mlx5_testkit::verbs::{RC, UC, UD, attr, event, flag, op, required_masks, state};

use crate::pair::{
    BUFFER, DEFAULT, End, IMMEDIATE, Request, Setup, on, pattern, paused, with_pair, with_pair_on,
};

#[test]
fn a_send_is_gathered_and_scattered() {
    for transport in [RC, UC] {
        with_pair(on(transport), |nic, a, b| {
            let data = pattern(3000);
            a.write(0, &data[..1000]);
            a.write(5000, &data[1000..]);
            b.receive_into(7, &[b.sge(100, 1500), b.sge(8000, 4000)]);
            a.post(Request {
                sges: vec![a.sge(0, 1000), a.sge(5000, 2000)],
                ..a.request(op::SEND_IMM, 0)
            });
            nic.run_until_idle();
            let [arrival] = b.poll()[..] else { panic!("not one completion") };
            assert_eq!((arrival.id, arrival.len, arrival.immediate), (7, 3000, IMMEDIATE));
            assert_eq!(b.read(99, 1502), [&[0], &data[..1500], &[0]].concat());
            assert_eq!(b.read(8000, 1501), [&data[1500..], &[0]].concat());
            assert_eq!(a.statuses(), [SUCCESS]);
        });
    }
}

#[test]
fn a_large_write_and_read_move_every_chunk() {
    with_pair(DEFAULT, |nic, a, b| {
        let places = [0, BUFFER / 4 - 500, BUFFER / 2 - 1, BUFFER - 1003];
        places.iter().for_each(|offset| a.write(*offset, &pattern(1000)));
        a.start(op::WRITE, BUFFER - 3);
        nic.run_until_idle();
        for offset in places {
            assert_eq!(b.read(offset, 1001), [pattern(1000), vec![0]].concat());
            b.write(offset, &[9; 1000]);
        }
        a.start(op::READ, BUFFER - 3);
        nic.run_until_idle();
        places.iter().for_each(|offset| assert_eq!(a.read(*offset, 1000), [9; 1000]));
        assert_eq!(a.poll()[1].len, BUFFER - 3);
    });
}

#[test]
fn requests_in_one_batch_see_each_other() {
    with_pair(DEFAULT, |nic, a, _b| {
        a.write(0, &pattern(8));
        let read_to = |offset| Request { sges: vec![a.sge(offset, 8)], ..a.request(op::READ, 0) };
        a.post(read_to(16));
        a.start(op::WRITE, 8);
        a.post(read_to(24));
        nic.run_until_idle();
        assert_eq!(a.read(16, 16), [vec![0; 8], pattern(8)].concat());
    });
}

#[test]
fn an_empty_write_needs_no_key_and_its_immediate_takes_a_receive() {
    with_pair(DEFAULT, |nic, a, b| {
        b.receive_into(3, &[]);
        a.post(Request { remote: [0, 0], ..a.request(op::WRITE_IMM, 0) });
        nic.run_until_idle();
        assert_eq!(
            b.poll().iter().map(|wc| (wc.id, wc.len, wc.immediate)).collect::<Vec<_>>(),
            [(3, 0, IMMEDIATE)]
        );
        assert_eq!(a.statuses(), [SUCCESS]);
    });
}

#[test]
fn atomics_return_the_old_value() {
    with_pair(DEFAULT, |nic, a, b| {
        b.write(0, &40u64.to_ne_bytes());
        let steps =
            [(op::FETCH_ADD, [2, 0]), (op::COMPARE_SWAP, [41, 7]), (op::COMPARE_SWAP, [42, 9])];
        for (slot, (opcode, operands)) in (0..).zip(steps) {
            a.post(Request { operands, sges: vec![a.sge(8 * slot, 8)], ..a.request(opcode, 8) });
        }
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS; 3]);
        assert_eq!(a.read(0, 24), [40u64, 42, 42].map(u64::to_ne_bytes).concat());
        assert_eq!(b.read(0, 8), 9u64.to_ne_bytes());
    });
}

#[test]
fn only_signalled_requests_complete() {
    with_pair(DEFAULT, |nic, a, _b| {
        for (id, flags) in [(1, 0), (2, flag::INLINE), (3, flag::SIGNALED), (4, 0)] {
            a.post(Request { id, flags, ..a.request(op::WRITE, 8) });
        }
        nic.run_until_idle();
        assert_eq!(a.poll().iter().map(|wc| wc.id).collect::<Vec<_>>(), [3]);
        assert_eq!((nic.stats().wqes, nic.stats().cqes), (4, 1));
    });
}

#[test]
fn a_datagram_without_a_grh_skips_its_forty_bytes() {
    with_pair(on(UD), |nic, a, b| {
        a.write(0, &pattern(100));
        b.write(0, &[7; 40]);
        b.receive(2);
        a.post(Request { operands: [0xbad, 0], ..a.request(op::SEND, 5) });
        a.start(op::SEND, 100);
        nic.run_until_idle();
        let [arrival] = b.poll()[..] else { panic!("the wrong Q_Key was let in") };
        assert_eq!(
            (arrival.len, arrival.source_qpn, arrival.slid, arrival.has_grh),
            (140, a.qpn, 1, false)
        );
        assert_eq!(b.read(0, 140), [vec![7; 40], pattern(100)].concat());
        assert_eq!(a.statuses(), [SUCCESS; 2]);
    });
}

#[test]
fn libibverbs_finds_the_sender_in_each_kind_of_grh() {
    for (link_layer, gid) in [
        (LinkLayer::InfiniBand, 0),
        (LinkLayer::Roce, 0),
        (LinkLayer::Roce, 1),
        (LinkLayer::Roce, 3),
    ] {
        paused().link_layer(link_layer).devices(2).test(|nic| {
            let setup = Setup { gid: Some(gid), ..on(UD) };
            let (a, b) = End::pair(setup, Setup { device: 1, ..setup });
            b.receive(1);
            a.start(op::SEND, 33);
            nic.run_until_idle();
            assert!(b.poll()[0].has_grh);
            let [high, low] = a.verbs.call("gid", &[a.context, gid]);
            assert_eq!(b.verbs.call("sender", &[b.context, b.buffer]), [gid, high, low]);
        });
    }
}

#[test]
fn unreliable_transports_drop_what_finds_no_receive() {
    for transport in [UC, UD] {
        with_pair(on(transport), |nic, a, b| {
            a.send_lengths([1]);
            nic.run_until_idle();
            b.receive(2);
            a.send_lengths([2]);
            nic.run_until_idle();
            assert_eq!(
                (a.statuses(), b.lengths(), nic.stats().dropped),
                (vec![SUCCESS; 2], vec![2], 1)
            );
        });
    }
}

#[test]
fn each_step_requires_its_attributes_and_refuses_others() {
    for transport in [RC, UC, UD] {
        paused().test(|_| {
            let mut end = End::new(on(transport));
            end.connect(&End::new(on(transport)), state::RESET);
            let masks = required_masks(transport);
            assert_eq!(end.modify(state::RTS, masks[2]), Err(libc::EINVAL));
            for (next, mask) in (state::INIT..).zip(masks) {
                for bit in (1..21).map(|bit| 1 << bit).filter(|bit| mask & bit != 0) {
                    assert_eq!(
                        end.modify(next, mask & !bit),
                        Err(libc::EINVAL),
                        "{next} without {bit:#x}"
                    );
                }
                let foreign = if transport == UD { attr::ACCESS_FLAGS } else { attr::QKEY };
                assert_eq!(end.modify(next, mask | foreign), Err(libc::EINVAL));
                assert!(end.modify(next, mask | attr::CAP).is_err());
                assert_eq!(end.state(), next - 1);
                end.modify(next, mask).unwrap();
            }
        });
    }
}

#[test]
fn a_drained_queue_holds_its_sends_back() {
    const ASYNC_NOTIFY: u64 = 1 << 2;
    with_pair(DEFAULT, |nic, a, _b| {
        a.modify(state::SQD, 1 | ASYNC_NOTIFY).unwrap();
        a.start(op::WRITE, 8);
        nic.run_until_idle();
        assert_eq!((a.statuses(), a.events()), (vec![], vec![(event::SQ_DRAINED, a.qp)]));
        a.move_to(state::RTS);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS]);
    });
}

#[test]
fn a_datagram_above_the_mtu_is_dropped_without_an_error() {
    with_pair_on(paused().mtu(1024), on(UD), |nic, a, b| {
        b.receive(2);
        a.send_lengths([1025, 8]);
        nic.run_until_idle();
        assert_eq!((a.statuses(), b.lengths()), (vec![SUCCESS; 2], vec![8]));
        assert_eq!(nic.stats().dropped, 1);
    });
}

#[test]
fn a_failed_datagram_stops_the_send_queue_only() {
    with_pair_on(paused().mtu(1024), on(UD), |nic, a, b| {
        a.post(Request { sges: vec![[a.buffer, 8, 0xbad]], ..a.request(op::SEND, 0) });
        a.send_lengths([8]);
        nic.run_until_idle();
        assert_eq!((a.statuses(), a.state()), (vec![LOC_PROT_ERR, WR_FLUSH_ERR], state::SQE));
        a.receive(1);
        b.send_lengths([1024]);
        nic.run_until_idle();
        assert_eq!(a.lengths(), [1024]);
        a.move_to(state::RTS);
        a.send_lengths([8]);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS]);
    });
}

#[test]
fn a_failed_qp_flushes_what_it_has_and_what_it_gets_then_starts_afresh() {
    with_pair(DEFAULT, |nic, mut a, mut b| {
        a.receive(2);
        a.post(Request { flags: 0, ..a.request(op::SEND, 8) });
        a.move_to(state::ERR);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [WR_FLUSH_ERR; 3]);
        a.receive(1);
        a.start(op::WRITE, 8);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [WR_FLUSH_ERR; 2]);

        a.start(op::WRITE, 8);
        [&a, &b].into_iter().for_each(|end| end.move_to(state::RESET));
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTS);
        b.receive(1);
        a.send_lengths([5]);
        nic.run_until_idle();
        assert_eq!((a.statuses(), b.lengths()), (vec![SUCCESS], vec![5]));
    });
}

#[test]
fn a_resized_cq_keeps_its_entries() {
    with_pair(Setup { cq_depth: 3, ..DEFAULT }, |nic, a, _b| {
        let write = |ids: std::ops::Range<u64>| {
            ids.for_each(|id| a.post(Request { id, ..a.request(op::WRITE, 8) }));
            nic.run_until_idle();
        };
        write(0..3);
        assert_eq!(a.verbs.try_call("resize_cq", &[a.cq, 1]), Err(libc::EINVAL));
        a.verbs.run("resize_cq", &[a.cq, 15]);
        write(3..15);
        assert!(a.poll().iter().map(|wc| wc.id).eq(0..15));
    });
}
