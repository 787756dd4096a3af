//! Harsh mode: each liberty is taken, and a program that keeps the rules never sees it.
//!
//! Each WQE meets other liberties, so a test tries several rounds. The NIC is paused, so they repeat.

use std::process::Command;

use mlx5_emulator::{Emulator, Error, Fault, Nic};
use mlx5_testkit::verbs::access::{ON_DEMAND, RELAXED_ORDERING};
use mlx5_testkit::verbs::flag::{FENCE, INLINE, SIGNALED};
use mlx5_testkit::verbs::status::{REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS, WR_FLUSH_ERR};
use mlx5_testkit::verbs::{ALL_ACCESS, RC, UC, event, op, state};

use crate::pair::{
    BUFFER, DEFAULT, End, Request, Setup, TIMEOUT, on, pattern, paused, with_pair_on,
};

const DEEP: Setup = Setup { read_depth: 4, responder_depth: 4, ..DEFAULT };
/// Three packets.
const LONG: u64 = 3000;

fn harsh() -> Emulator {
    paused().harsh(true)
}

/// Whether `sees` is true in any of 16 rounds. Each starts with ones at `a` and zeros at `b`.
fn ever(nic: &Nic, [a, b]: [&End; 2], sees: impl Fn() -> bool) -> bool {
    let round = |_: &u8| {
        a.write(0, &[1; LONG as usize]);
        b.write(0, &[0; LONG as usize]);
        let seen = sees();
        nic.run_until_idle();
        assert!([a, b].iter().flat_map(|end| end.statuses()).all(|status| status == SUCCESS));
        seen
    };
    (0..16).filter(round).count() > 0
}

/// Steps until `is_done`, which must come to hold.
fn step_until(nic: &Nic, is_done: impl Fn() -> bool) {
    while !is_done() {
        assert!(nic.step());
    }
}

#[test]
fn a_request_overtakes_a_read_or_an_atomic_unless_it_is_fenced() {
    for is_harsh in [false, true] {
        with_pair_on(paused().harsh(is_harsh), DEEP, |nic, a, b| {
            for (first, second) in
                [(op::READ, op::WRITE), (op::FETCH_ADD, op::WRITE), (op::READ, op::FETCH_ADD)]
            {
                for fence in [0, FENCE] {
                    let overtakes = ever(nic, [&a, &b], || {
                        a.start(first, 8);
                        let sges = vec![a.sge(8, 8)];
                        a.post(Request { flags: SIGNALED | fence, sges, ..a.request(second, 8) });
                        nic.run_until_idle();
                        a.read(0, 8) != [0; 8]
                    });
                    assert_eq!(overtakes, is_harsh && fence == 0, "{first} {second} {fence}");
                }
            }
        });
    }
}

#[test]
fn a_source_is_read_late_unless_it_is_inline() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        for inline in [0, INLINE] {
            let reuse_shows = ever(nic, [&a, &b], || {
                a.post(Request { flags: SIGNALED | inline, ..a.request(op::WRITE, 32) });
                nic.step();
                a.write(0, &[2; 32]);
                nic.run_until_idle();
                b.read(0, 32).contains(&2)
            });
            assert_eq!(reuse_shows, inline == 0);
        }
    });
}

#[test]
fn a_loss_strikes_one_packet_and_the_retry_reads_the_rest_again() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        assert!(ever(nic, [&a, &b], || {
            nic.inject(a.qpn, 0, Fault::Lose);
            a.start(op::WRITE, LONG);
            nic.run_until_idle();
            a.write(0, &[2; LONG as usize]);
            nic.advance(TIMEOUT);
            let arrived = b.read(0, LONG);
            assert!(arrived.contains(&2) && !arrived.contains(&0));
            arrived.contains(&1)
        }));
    });
}

#[test]
fn a_flag_comes_before_its_data_but_a_completion_does_not() {
    for (transport, len) in [(RC, 16), (RC, LONG), (UC, LONG)] {
        with_pair_on(harsh(), on(transport), |nic, a, b| {
            assert!(ever(nic, [&a, &b], || {
                a.start(op::WRITE, len);
                step_until(nic, || b.read(len - 8, 8) != [0; 8]);
                assert_eq!(b.read(len - 8, 8), [1; 8]);
                b.read(0, len).contains(&0)
            }));
            for (opcode, end) in [(op::WRITE_IMM, &b), (op::SEND, &b), (op::WRITE, &a)] {
                assert!(!ever(nic, [&a, &b], || {
                    b.receive((opcode != op::WRITE).into());
                    a.start(opcode, len);
                    step_until(nic, || !end.poll().is_empty());
                    b.read(0, len).contains(&0)
                }));
            }
        });
    }
}

#[test]
fn a_second_write_passes_the_first_only_with_relaxed_ordering() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        let args = [b.pd, b.buffer, BUFFER, b.buffer, ALL_ACCESS | RELAXED_ORDERING];
        let [_, relaxed] = b.verbs.call("mr", &args);
        for (keys, passes) in [([relaxed; 2], true), ([relaxed, b.key], false), ([b.key; 2], false)]
        {
            let passed = ever(nic, [&a, &b], || {
                a.post(Request {
                    flags: 0,
                    remote: [b.buffer, keys[0]],
                    ..a.request(op::WRITE, 8)
                });
                a.post(Request { remote: [b.buffer + 8, keys[1]], ..a.request(op::WRITE, 8) });
                step_until(nic, || b.read(8, 1) == [1]);
                let passed = b.read(0, 1) == [0];
                step_until(nic, || !a.poll().is_empty());
                assert_eq!(b.read(0, 16), [1; 16]);
                passed
            });
            assert_eq!(passed, passes);
        }
    });
}

#[test]
fn either_ends_completion_can_come_first() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        for (first, second) in [(&a, &b), (&b, &a)] {
            assert!(ever(nic, [&a, &b], || {
                b.receive(1);
                a.start(op::SEND, 8);
                step_until(nic, || !first.poll().is_empty());
                second.poll().is_empty()
            }));
        }
    });
}

/// Two senders, and an end whose two QPs serve them from one SRQ. Its `qp` is the second.
fn shared_receiver() -> ([End; 2], End) {
    let mut b = End::new(Setup { srq: true, ..DEFAULT });
    let senders = [(); 2].map(|()| {
        let mut a = End::new(DEFAULT);
        b.new_qp();
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTS);
        a
    });
    (senders, b)
}

#[test]
fn messages_to_an_srq_interleave_and_each_keeps_its_receive() {
    harsh().test(|nic| {
        let ([a, c], b) = shared_receiver();
        c.write(0, &pattern(LONG - 1));
        assert!(ever(nic, [&a, &b], || {
            (0..2).for_each(|id| b.receive_into(id, &[b.sge(id * LONG, LONG)]));
            a.start(op::SEND, LONG);
            c.start(op::SEND, LONG - 1);
            nic.run_until_idle();
            let received = b.poll();
            for wc in &received {
                let sender = if wc.len == LONG { &a } else { &c };
                assert_eq!(b.read(wc.id * LONG, wc.len), sender.read(0, wc.len));
            }
            assert_eq!((received.len(), c.statuses()), (2, vec![SUCCESS]));
            received[0].id == 1
        }));
    });
}

#[test]
fn a_qp_that_fails_in_mid_message_flushes_the_receive_that_it_took() {
    harsh().test(|nic| {
        let ([_, a], b) = shared_receiver();
        b.receive(2);
        a.start(op::SEND, LONG);
        nic.step();
        b.move_to(state::ERR);
        nic.run_until_idle();
        assert_eq!(
            (b.statuses(), b.events()),
            (vec![WR_FLUSH_ERR], vec![(event::QP_LAST_WQE_REACHED, b.qp)])
        );
    });
}

#[test]
fn libmlx5_hides_the_page_fault_of_an_srq() {
    harsh().test(|nic| {
        let ([a, _], b) = shared_receiver();
        let [_, key] =
            b.verbs.call("mr", &[b.pd, b.buffer, BUFFER, b.buffer, ALL_ACCESS | ON_DEMAND]);
        b.receive_into(7, &[[b.buffer, LONG, key]]);
        a.start(op::SEND, LONG);
        nic.run_until_idle();
        assert_eq!((nic.stats().error_cqes, b.poll()), (1, vec![]));
        nic.advance(TIMEOUT);
        assert_eq!((a.statuses(), b.lengths()), (vec![SUCCESS], vec![LONG]));
    });
}

#[test]
fn a_read_whose_key_goes_before_its_reply_fails_and_flushes_what_overtook_it() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        a.start(op::READ, 8);
        a.post(Request { flags: 0, ..a.request(op::WRITE, 0) });
        step_until(nic, || nic.stats().wqes == 2);
        b.verbs.run("free_mr", &[b.mr]);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [REM_ACCESS_ERR, WR_FLUSH_ERR]);
    });
}

#[test]
fn a_responder_rejects_more_reads_than_its_depth() {
    for (responder_depth, third) in [(4, SUCCESS), (2, REM_INV_REQ_ERR)] {
        with_pair_on(harsh(), Setup { responder_depth, ..DEEP }, |nic, a, _b| {
            (0..3).for_each(|_| a.start(op::READ, LONG));
            nic.run_until_idle();
            assert_eq!(a.statuses(), [SUCCESS, SUCCESS, third]);
        });
    }
}

#[test]
fn an_atomic_acts_once_whatever_is_lost() {
    with_pair_on(harsh().loss(0.3), DEEP, |nic, a, b| {
        for round in 0..8 {
            a.post(Request { sges: vec![a.sge(800, 8)], ..a.request(op::READ, 8) });
            (0..2).for_each(|nth| {
                a.post(Request {
                    sges: vec![a.sge(16 * round + 8 * nth, 8)],
                    ..a.request(op::FETCH_ADD, 8)
                })
            });
            nic.advance(100 * TIMEOUT);
            assert_eq!(a.statuses(), [SUCCESS; 3]);
        }
        assert_eq!(a.read(0, 128), Vec::from_iter((0..16).flat_map(u64::to_ne_bytes)));
        assert_eq!(b.read(0, 8), 16u64.to_ne_bytes());
    });
}

#[test]
fn a_queue_is_drained_only_once_its_message_has_arrived() {
    with_pair_on(harsh(), DEFAULT, |nic, a, b| {
        a.write(0, &pattern(LONG));
        a.start(op::WRITE, LONG);
        nic.step();
        a.move_to(state::SQD);
        assert_eq!((a.statuses(), b.read(0, LONG)), (vec![SUCCESS], pattern(LONG)));
    });
}

#[test]
fn a_seed_repeats_its_run_and_another_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let runs = [(0, 1), (1, 1), (2, 2)].map(|(run, seed)| {
        let log = folder.path().join(run.to_string());
        with_pair_on(harsh().seed(seed).env("LOG", &log), DEFAULT, |nic, a, b| {
            a.write(0, &[1; LONG as usize]);
            let mut placed = Vec::new();
            for _ in 0..4 {
                b.write(0, &[0; LONG as usize]);
                a.start(op::WRITE, LONG);
                while nic.step() {
                    placed.extend(b.read(0, LONG));
                }
            }
            std::fs::write(std::env::var_os("LOG").unwrap(), placed).unwrap();
        });
        log
    });
    let [first, again, other] = runs.map(|log| std::fs::read(log).unwrap());
    assert!(first == again && first != other);
}

#[test]
fn the_environment_turns_it_on_for_a_test_that_does_not_choose() {
    const NAME: &str = "harsh::the_environment_turns_it_on_for_a_test_that_does_not_choose";
    const VARIABLE: &str = "MLX5_EMULATOR_HARSH";
    match std::env::var(VARIABLE).as_deref() {
        Ok("on") => {
            let refusal = Emulator::new().run(Command::new("true"));
            assert!(matches!(refusal, Err(Error::Config(why)) if why.contains(VARIABLE)));
        }
        Ok(_) => {
            for (emulator, is_whole) in [(paused(), false), (paused().harsh(false), true)] {
                with_pair_on(emulator, DEFAULT, |nic, a, _b| {
                    a.start(op::WRITE, LONG);
                    nic.step();
                    assert_eq!(a.poll().len(), usize::from(is_whole));
                });
            }
        }
        Err(_) => {
            for value in ["5", "on"] {
                let mut test = Command::new(std::env::current_exe().unwrap());
                let report = mlx5_testkit::process::output(
                    test.args([NAME, "--exact"]).env(VARIABLE, value),
                );
                assert!(report.contains("1 passed"), "{report}");
            }
        }
    }
}
