//! The NIC's clock, its timers, and each fault.

use std::time::{Duration, Instant};

use mlx5_emulator::{Emulator, Fault, Nic};
use mlx5_testkit::verbs::status::{RETRY_EXC_ERR, RNR_RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};
use mlx5_testkit::verbs::{RC, UC, UD, event, op, required_masks, state};

use crate::pair::{DEFAULT, End, Request, Setup, TIMEOUT, on, paused, with_pair, with_pair_on};

const INSTANT: Duration = Duration::from_nanos(1);
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_paused_nic_runs_one_wqe_a_step_until_it_is_resumed() {
    with_pair(DEFAULT, |nic, a, b| {
        b.receive(3);
        a.send_lengths([1, 2]);
        assert_eq!(nic.stats().wqes, 0);
        for len in [1, 2] {
            assert!(nic.step());
            assert_eq!(b.lengths(), [len]);
        }
        assert!(!nic.step());
        nic.resume();
        a.send_lengths([3]);
        nic.pause();
        assert_eq!(b.lengths(), [3]);
    });
}

#[test]
fn retries_run_out_on_time_and_only_for_the_qp_that_is_cut_off() {
    with_pair(DEFAULT, |nic, a, b| {
        let (other, _peer) = End::pair(DEFAULT, DEFAULT);
        nic.drop_traffic(b.qpn, true);
        [1, 2]
            .into_iter()
            .for_each(|id| a.post(Request { id, flags: 0, ..a.request(op::WRITE, 8) }));
        other.start(op::WRITE, 8);
        nic.advance(8 * TIMEOUT - INSTANT);
        assert_eq!(
            (a.statuses(), other.statuses(), nic.stats().dropped),
            (vec![], vec![SUCCESS], 8)
        );
        nic.advance(INSTANT);
        assert_eq!((a.statuses(), a.state()), (vec![RETRY_EXC_ERR, WR_FLUSH_ERR], state::ERR));
    });
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    with_pair(Setup { timeout: 0, ..DEFAULT }, |nic, a, _b| {
        nic.inject(a.qpn, 0, Fault::Lose);
        a.start(op::WRITE, 8);
        nic.advance(Duration::MAX);
        assert_eq!((a.statuses(), a.state()), (vec![], state::RTS));
    });
}

#[test]
fn the_clock_goes_on_after_the_longest_advance() {
    with_pair(DEFAULT, |nic, a, _b| {
        nic.advance(Duration::MAX);
        nic.inject(a.qpn, 0, Fault::Lose);
        a.start(op::WRITE, 8);
        nic.advance(TIMEOUT);
        assert_eq!(a.statuses(), [SUCCESS]);
    });
}

#[test]
fn rnr_retries_wait_for_the_responders_timer() {
    const RNR_TIMER: Duration = Duration::from_micros(640);
    with_pair(Setup { rnr_retries: 2, ..DEFAULT }, |nic, a, _b| {
        a.send_lengths([8]);
        nic.advance(2 * RNR_TIMER - INSTANT);
        assert_eq!(a.statuses(), []);
        nic.advance(INSTANT);
        assert_eq!((a.statuses(), nic.stats().rnr_naks), (vec![RNR_RETRY_EXC_ERR], 3));
    });
    with_pair(DEFAULT, |nic, a, b| {
        a.send_lengths([8]);
        nic.advance(SECOND);
        b.receive(2);
        nic.advance(RNR_TIMER);
        assert_eq!((a.statuses(), b.lengths()), (vec![SUCCESS], vec![8]));
    });
}

#[test]
fn each_transport_shows_only_its_own_faults() {
    let delay = Fault::Delay(SECOND);
    // What has arrived at once, and what arrives later.
    let cases: [(u64, Fault, &[u64], &[u64]); 13] = [
        (UD, Fault::Lose, &[1, 3], &[]),
        (UD, Fault::Duplicate, &[1, 2, 2, 3], &[]),
        (UD, Fault::Reorder, &[1, 3, 2], &[]),
        (UD, delay, &[1, 3], &[2]),
        (UC, Fault::Lose, &[1, 3], &[]),
        (UC, Fault::Duplicate, &[1, 2, 3], &[]),
        (UC, Fault::Reorder, &[1, 2, 3], &[]),
        (UC, delay, &[1], &[2, 3]),
        (RC, Fault::Lose, &[1], &[2, 3]),
        (RC, Fault::LoseAck, &[1, 2], &[3]),
        (RC, Fault::Duplicate, &[1, 2, 3], &[]),
        (RC, Fault::Reorder, &[1, 2, 3], &[]),
        (RC, delay, &[1], &[2, 3]),
    ];
    paused().test(|nic| {
        for (transport, fault, at_once, later) in cases {
            let (a, b) = End::pair(on(transport), on(transport));
            b.receive(8);
            nic.inject(a.qpn, 1, fault);
            a.send_lengths([1, 2, 3]);
            nic.run_until_idle();
            assert_eq!(b.lengths(), at_once, "{transport} {fault:?}");
            nic.advance(SECOND);
            assert_eq!(
                (&b.lengths()[..], a.statuses()),
                (later, vec![SUCCESS; 3]),
                "{transport} {fault:?}"
            );
        }
    });
}

#[test]
fn an_atomic_whose_reply_is_lost_happens_once() {
    with_pair(DEFAULT, |nic, a, b| {
        b.write(0, &5u64.to_ne_bytes());
        nic.inject(a.qpn, 0, Fault::LoseAck);
        a.start(op::FETCH_ADD, 8);
        nic.advance(TIMEOUT);
        assert_eq!(a.statuses(), [SUCCESS]);
        assert_eq!([a.read(0, 8), b.read(0, 8)], [5u64, 6].map(u64::to_ne_bytes));
    });
}

/// The order in which 200 numbered messages arrive on fresh QPs.
fn arrivals(nic: &Nic, setup: Setup) -> Vec<u64> {
    let setup = Setup { depth: 512, cq_depth: 1023, ..setup };
    let (a, b) = End::pair(setup, setup);
    b.receive(400);
    a.send_lengths(1..=200);
    nic.advance(60 * SECOND);
    assert_eq!(a.statuses(), [SUCCESS; 200]);
    b.lengths()
}

#[test]
fn random_faults_repeat_with_their_seed() {
    // Each closure has a process of its own, so they meet in a file that the parent names.
    let dir = tempfile::tempdir().unwrap();
    for (run, seed) in ["first", "again", "other"].into_iter().zip([1, 1, 2]) {
        let emulator = paused().seed(seed).loss(0.1).duplication(0.1).reordering(0.1);
        emulator.env("RECORD", dir.path().join(run)).test(|nic| {
            let lengths = arrivals(nic, on(UD));
            let times = |len| lengths.iter().filter(|other| **other == len).count();
            let [lost, doubled] =
                [0, 2].map(|count| (1..=200).filter(|len| times(*len) == count).count());
            assert!(
                (5..40).contains(&lost) && (5..40).contains(&doubled) && !lengths.is_sorted(),
                "{lengths:?}"
            );
            std::fs::write(std::env::var_os("RECORD").unwrap(), format!("{lengths:?}")).unwrap();
        });
    }
    let [first, again, other] =
        ["first", "again", "other"].map(|run| std::fs::read(dir.path().join(run)).unwrap());
    assert!(first == again && first != other);
}

#[test]
fn rc_hides_random_faults() {
    paused().loss(0.2).duplication(0.2).reordering(0.2).test(|nic| {
        assert!(arrivals(nic, DEFAULT).into_iter().eq(1..=200));
        assert!(nic.stats().dropped > 20);
    });
}

#[test]
fn corruption_flips_one_bit_and_reports_nothing() {
    with_pair_on(paused().corruption(1.0), DEFAULT, |nic, a, b| {
        for (opcode, from, to) in [(op::WRITE, &a, &b), (op::READ, &b, &a)] {
            from.write(0, &[6; 3]);
            a.start(opcode, 3);
            nic.run_until_idle();
            assert_eq!((to.read(0, 4), a.statuses()), (vec![6, 6, 7, 0], vec![SUCCESS]));
        }
    });
}

#[test]
fn a_delay_holds_every_message_back() {
    with_pair_on(paused().delay(SECOND), on(UD), |nic, a, b| {
        b.receive(2);
        a.send_lengths([1, 2]);
        nic.advance(SECOND - INSTANT);
        assert_eq!((a.statuses(), b.lengths()), (vec![SUCCESS; 2], vec![]));
        nic.advance(INSTANT);
        assert_eq!(b.lengths(), [1, 2]);
    });
}

#[test]
fn timers_follow_real_time_while_the_nic_runs() {
    with_pair_on(Emulator::new(), DEFAULT, |nic, a, _b| {
        // The NIC reads the time after each request, so its timer cannot start before this.
        let started = Instant::now();
        nic.inject(a.qpn, 0, Fault::Lose);
        a.start(op::WRITE, 8);
        assert_eq!(std::iter::repeat_with(|| a.statuses()).flatten().next(), Some(SUCCESS));
        assert!(started.elapsed() >= TIMEOUT);
    });
}

#[test]
fn rc_rides_out_a_short_outage_but_not_a_long_one() {
    paused().devices(2).test(|nic| {
        let (a, b) = End::pair(DEFAULT, Setup { device: 1, ..DEFAULT });
        for (outage, status) in [(3 * TIMEOUT, SUCCESS), (SECOND, RETRY_EXC_ERR)] {
            nic.link_down(1);
            assert_eq!(b.verbs.create("port", &[b.context]), 1);
            a.start(op::WRITE, 8);
            nic.advance(outage);
            nic.link_up(1);
            nic.advance(TIMEOUT);
            assert_eq!((a.statuses(), a.events()), (vec![status], vec![]));
            assert_eq!(b.events(), [(event::PORT_ERR, 1), (event::PORT_ACTIVE, 1)]);
        }
    });
}

#[test]
fn a_failed_qp_says_so_and_flushes() {
    with_pair(DEFAULT, |nic, a, _b| {
        a.receive(1);
        a.start(op::WRITE, 8);
        nic.fail_qp(a.qpn);
        nic.run_until_idle();
        assert_eq!(
            (a.events(), a.statuses()),
            (vec![(event::QP_FATAL, a.qp)], vec![WR_FLUSH_ERR; 2])
        );
    });
}

#[test]
fn a_failed_device_can_only_be_cleaned_up() {
    with_pair(DEFAULT, |nic, a, _b| {
        a.receive(1);
        nic.fail_device(0);
        nic.run_until_idle();
        assert_eq!((a.events()[0].0, a.statuses()), (event::DEVICE_FATAL, vec![WR_FLUSH_ERR]));
        assert_eq!(a.verbs.try_call("pd", &[a.context]), Err(libc::EIO));
        [("free_qp", a.qp), ("free_cq", a.cq), ("free_mr", a.mr)]
            .into_iter()
            .for_each(|(free, object)| a.verbs.run(free, &[object]));
    });
}

#[test]
fn a_dead_device_writes_nothing_more_and_can_be_cleaned_up() {
    paused().devices(2).test(|nic| {
        let (a, b) = End::pair(DEFAULT, Setup { device: 1, ..DEFAULT });
        a.receive(1);
        a.start(op::WRITE, 8);
        nic.kill_device(0);
        a.start(op::WRITE, 8);
        b.start(op::SEND, 8);
        a.move_to(state::ERR);
        nic.advance(Duration::from_secs(5));
        assert_eq!((a.events(), a.statuses()), (vec![(event::DEVICE_FATAL, 0)], vec![]));
        assert_eq!((b.events(), b.statuses()), (vec![], vec![RETRY_EXC_ERR]));

        a.move_to(state::RESET);
        assert_eq!(a.modify(state::INIT, required_masks(RC)[0]), Err(libc::ENOLINK));
        let refused: [(_, &[u64], _); 7] = [
            ("pd", &[a.context], libc::ENOLINK),
            ("port", &[a.context], libc::ENOLINK),
            ("cq", &[a.context, 1, 0], libc::ENOLINK),
            ("qp", &[a.pd, a.cq, 0, RC, 1, 0, 0], libc::ENOLINK),
            ("state", &[a.qp], libc::ENOLINK),
            ("mr", &[a.pd, a.buffer, 8, a.buffer, 0], libc::EIO),
            ("open", &[0], libc::EAGAIN),
        ];
        for (command, args, errno) in refused {
            assert_eq!(a.verbs.try_call(command, args), Err(errno), "{command}");
        }
        a.verbs.run("gid", &[a.context, 0]);
        [("free_qp", a.qp), ("free_cq", a.cq), ("free_mr", a.mr), ("free_pd", a.pd)]
            .into_iter()
            .for_each(|(free, object)| a.verbs.run(free, &[object]));
    });
}

#[test]
fn an_unplugged_device_takes_its_objects_with_it() {
    for (succeeds, destroyed) in [(false, Err(libc::EIO)), (true, Ok(vec![]))] {
        paused().devices(2).destroy_after_unplug(succeeds).test(|nic| {
            let mut b = End::new(Setup { device: 1, ..DEFAULT });
            let (mut others, mut a) = (nic.stats().objects, End::new(DEFAULT));
            a.connect(&b, state::RTS);
            b.connect(&a, state::RTS);
            // Destroying the CQ must count this event, or the library would wait for ever.
            a.verbs.run("arm", &[a.cq, 0]);
            a.start(op::WRITE, 8);
            nic.run_until_idle();
            assert_eq!((a.cq_events(), a.statuses()), (vec![a.cq], vec![SUCCESS]));
            a.receive(1);
            a.start(op::WRITE, 8);

            nic.unplug(0);
            others.contexts += 1;
            assert_eq!(nic.stats().objects, others);
            a.start(op::WRITE, 8);
            b.start(op::WRITE, 8);
            nic.advance(Duration::from_secs(5));
            assert_eq!((a.events(), a.statuses()), (vec![(event::DEVICE_FATAL, 0)], vec![]));
            assert_eq!((b.events(), b.statuses()), (vec![], vec![RETRY_EXC_ERR]));
            assert_eq!(a.verbs.try_call("cq_event", &[a.channel]), Err(libc::EPIPE));
            assert_eq!(a.verbs.create("cycles", &[a.context]), 0);
            assert_eq!(a.modify(state::ERR, 1), Err(libc::EIO));
            for command in ["pd", "port", "gid"] {
                assert_eq!(a.verbs.try_call(command, &[a.context, 0]), Err(libc::EIO), "{command}");
            }
            for (free, object) in [("free_qp", a.qp), ("free_cq", a.cq), ("free_mr", a.mr)] {
                assert_eq!(a.verbs.try_call(free, &[object]), destroyed, "{free}");
            }
            assert_eq!(a.verbs.try_call("open", &[0]), Err(libc::ENODEV));
            a.verbs.run("close", &[a.context]);
            assert_eq!(nic.stats().objects.contexts, 1);
            a.verbs.create("open", &[1]);
        });
    }
}
