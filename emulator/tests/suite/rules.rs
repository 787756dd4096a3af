//! Each rule, broken by hand on queues that libmlx5 has exported.

use mlx5_emulator::{Nic, Rule};
use mlx5_hwdefs::doorbell::{Arm, UAR_CQ_ARM};
use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DataSeg, InlineSeg, Opcode, SrqNextSeg};
use mlx5_testkit::verbs::status::{LOC_QP_OP_ERR, RNR_RETRY_EXC_ERR};
use mlx5_testkit::verbs::{UD, op, state};

use crate::pair::{DEFAULT, End, Setup, paused, with_pair, with_pair_on};
use crate::raw::Raw;

const SETUP: Setup = Setup { thread_domain: true, ..DEFAULT };

fn breaks(rule: Rule, action: impl FnOnce(&Nic, &Raw, &End)) {
    with_pair(SETUP, |nic, a, b| {
        nic.expect_breach(rule, || action(nic, &Raw::new(&a), &b));
    });
}

/// `bytes` with some replaced.
fn patched(mut bytes: Vec<u8>, offset: usize, patch: &[u8]) -> Vec<u8> {
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn nothing_runs_without_a_doorbell() {
    with_pair(SETUP, |nic, a, _b| {
        let raw = Raw::new(&a);
        raw.place(0, &raw.write(0));
        raw.publish(1);
        nic.advance(std::time::Duration::from_secs(1));
        assert_eq!(nic.stats().wqes, 0);
        raw.ring(0, &raw.write(0));
        nic.run_until_idle();
        assert_eq!((nic.stats().cqes, nic.stats().error_cqes), (1, 0));
    });
}

#[test]
fn a_malformed_wqe_is_reported_and_fails_in_its_turn() {
    let cases: [(Rule, usize, &[u8]); 7] = [
        (Rule::WqeIndex, 2, &[0]),
        (Rule::WqeQpn, 4, &[9]),
        (Rule::WqeSize, 7, &[0]),
        (Rule::WqeSize, 7, &[1]),
        (Rule::WqeSize, 7, &[64 + 3]),
        (Rule::WqeSize, 32, &InlineSeg::new(13).to_bytes()),
        (Rule::DataLength, 32, &[0; 4]),
    ];
    paused().test(|nic| {
        for (rule, offset, patch) in cases {
            let (a, _b) = End::pair(SETUP, SETUP);
            let (raw, before) = (Raw::new(&a), nic.stats());
            let wqe = patched(raw.write(1), offset, patch);
            raw.place(0, &raw.write(0));
            let report = nic.expect_breach(rule, || raw.post(1, &wqe, &wqe[..8])).to_string();
            assert!(report.starts_with(&format!("QP {:#x} broke rule {rule} ", a.qpn)), "{report}");
            assert!(report.contains("the WQE at block 1: RDMA_WRITE qpn="), "{report}");
            let after = nic.stats();
            assert_eq!(
                (after.cqes - before.cqes, after.error_cqes - before.error_cqes, a.state()),
                (2, 1, state::ERR)
            );
        }
    });
}

#[test]
fn a_wqe_above_the_devices_limit_is_reported() {
    with_pair_on(paused().max_wqe_size(256), SETUP, |nic, a, _b| {
        let nop = CtrlSeg::new(Opcode::NOP, 0, a.qpn, 17, CtrlFlags::empty(), 0).to_bytes();
        let raw = Raw::new(&a);
        raw.place(0, &nop);
        raw.publish(5);
        nic.expect_breach(Rule::WqeSize, || raw.ring(0, &nop[..8]));
    });
}

#[test]
fn an_unknown_opcode_is_an_error_cqe_and_no_violation() {
    with_pair(SETUP, |nic, a, _b| {
        a.start(op::WRITE, 8);
        let raw = Raw::new(&a);
        let wqe = patched(raw.write(0), 3, &[0x77]);
        raw.post(0, &wqe, &wqe);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [LOC_QP_OP_ERR]);
    });
}

#[test]
fn blocks_that_no_cqe_has_freed_stay_live() {
    breaks(Rule::SqOverrun, |nic, raw, _| {
        // They all run, but none is signalled.
        for index in 0..=raw.blocks as u16 {
            assert_eq!(nic.stats().wqes, index.into());
            let wqe = patched(raw.write(index), 11, &[0]);
            raw.post(index, &wqe, &wqe[..8]);
            nic.run_until_idle();
        }
    });
    breaks(Rule::WqeLive, |nic, raw, _| {
        let unsignalled = patched(raw.write(0), 11, &[0]);
        raw.post(0, &unsignalled, &unsignalled[..8]);
        nic.run_until_idle();
        raw.place(0, &patched(unsignalled, 35, &[4]));
        raw.post(1, &raw.write(1), &raw.write(1)[..8]);
    });
}

#[test]
fn a_doorbell_must_agree_with_the_ring() {
    breaks(Rule::DoorbellRecord, |_, raw, _| {
        raw.place(0, &raw.write(0));
        raw.ring(0, &raw.write(0)[..8]);
    });
    breaks(Rule::DoorbellValue, |_, raw, _| {
        raw.post(0, &raw.write(0), &patched(raw.write(0), 7, &[2])[..8])
    });
    breaks(Rule::DoorbellPage, |_, raw, _| {
        let other_page = raw.end.verbs.call::<3>("export_cq", &[raw.end.cq])[2];
        raw.place(0, &raw.write(0));
        raw.publish(1);
        raw.end.verbs.poke(other_page + 0x800, &raw.write(0)[..8]);
    });
}

#[test]
fn a_doorbell_that_outlives_its_memory_is_no_violation() {
    with_pair(SETUP, |nic, a, _b| {
        a.start(op::WRITE, 8);
        // As when a process dies, which loses its memory before its device is closed.
        a.verbs.run("unmap", &[Raw::new(&a).dbrec & !0xfff, 4096]);
        assert_eq!((nic.catch_breaches(|| ()), nic.stats().wqes), (vec![], 0));
    });
}

#[test]
fn a_blueflame_copy_is_judged() {
    breaks(Rule::BlueFlameCopy, |_, raw, _| {
        raw.post(0, &raw.write(0), &patched(raw.write(0), 35, &[4]))
    });
    breaks(Rule::BlueFlameHalf, |nic, raw, _| {
        for index in 0..2 {
            raw.post(index, &raw.write(index), &raw.write(index));
            nic.run_until_idle();
        }
    });
    with_pair_on(paused().write_combining(false), DEFAULT, |nic, a, _b| {
        let raw = Raw::new(&a);
        nic.expect_breach(Rule::BlueFlamePage, || raw.post(0, &raw.write(0), &raw.write(0)));
    });
    with_pair(SETUP, |nic, a, _b| {
        let raw = Raw::new(&a);
        raw.post(0, &raw.write(0), &patched(raw.write(0), 48, &[7; 16]));
        nic.run_until_idle();
        assert_eq!(nic.stats().blueflame_doorbells, 1, "bytes past the WQE's end are free");
    });
}

#[test]
fn a_receive_queue_is_judged_when_a_message_comes() {
    let empty = [DataSeg::new(0, 0, 0x4200).to_bytes(), DataSeg::TERMINATOR.to_bytes()].concat();
    for (rule, overfill) in [(Rule::RqOverrun, true), (Rule::DataLength, false)] {
        breaks(rule, |_, raw, peer| {
            raw.end.verbs.poke(raw.rq, &empty);
            raw.end
                .verbs
                .poke(raw.dbrec, &(if overfill { raw.entries + 1 } else { 1 }).to_be_bytes());
            peer.send_lengths([8]);
        });
    }
}

#[test]
fn an_srq_is_walked_by_its_links() {
    for (link, broken) in [(5, false), (0, true), (1000, true)] {
        with_pair(Setup { srq: true, rnr_retries: 0, ..DEFAULT }, |nic, a, b| {
            let [dbrec, ring, stride] = b.verbs.call("export_srq", &[b.srq]);
            for (entry, next) in [(0, link), (5, 6)] {
                let data = DataSeg::new(b.buffer + 100 * entry, 100, b.key as u32);
                b.verbs.poke(
                    ring + entry * stride,
                    &[SrqNextSeg::new(next).to_bytes(), data.to_bytes()].concat(),
                );
            }
            b.verbs.poke(dbrec, &2u32.to_be_bytes());
            a.write(0, &[9; 100]);
            let rules: Vec<_> = nic
                .catch_breaches(|| a.send_lengths([100; 2]))
                .iter()
                .map(|breach| breach.rule())
                .collect();
            assert_eq!(rules, if broken { vec![Rule::SrqLink] } else { vec![] });
            assert_eq!(
                (b.read(500, 1) == [9], a.statuses()[1] == RNR_RETRY_EXC_ERR),
                (!broken, broken)
            );
        });
    }
}

#[test]
fn a_consumer_index_ahead_of_the_producer_is_reported() {
    with_pair(Setup { cq_depth: 1, ..DEFAULT }, |nic, a, _b| {
        a.verbs.poke(a.verbs.create("export_cq", &[a.cq]), &5u32.to_be_bytes());
        nic.expect_breach(Rule::CqConsumer, || (0..2).for_each(|_| a.start(op::WRITE, 8)));
    });
}

#[test]
fn an_arming_is_judged() {
    for (rule, sequence, recorded, cqn_error) in
        [(Rule::CqArm, 1, true, 0), (Rule::CqArm, 0, false, 0), (Rule::DoorbellPage, 0, true, 64)]
    {
        breaks(rule, |_, raw, _| {
            let verbs = &raw.end.verbs;
            let [dbrec, _, page, cqn] = verbs.call("export_cq", &[raw.end.cq]);
            let arm =
                Arm { sequence, solicited_only: false, index: 0, cqn: cqn as u32 ^ cqn_error };
            if recorded {
                verbs.poke(dbrec + 4, &arm.record().get().to_be_bytes());
            }
            verbs.poke(page + UAR_CQ_ARM as u64, &arm.doorbell().get().to_be_bytes());
        });
    }
}

/// Posts a write with some bytes replaced and then a good one, and checks that both succeed.
fn goes_on(nic: &Nic, a: &End, offset: usize, patch: &[u8]) {
    let (raw, before) = (Raw::new(a), nic.stats());
    raw.place(0, &patched(raw.write(0), offset, patch));
    raw.post(1, &raw.write(1), &raw.write(1)[..8]);
    nic.run_until_idle();
    let after = nic.stats();
    assert_eq!((after.cqes - before.cqes, after.error_cqes, a.state()), (2, 0, state::RTS));
}

#[test]
#[should_panic(expected = "broke rule wqe-index")]
fn a_rule_that_a_card_minds_stops_the_run() {
    with_pair_on(paused().pedantic(false), SETUP, |nic, a, _b| goes_on(nic, &a, 2, &[9]));
}

#[test]
#[should_panic(expected = "broke rule wqe-reserved")]
fn a_pedantic_emulator_stops_for_any_rule() {
    with_pair(SETUP, |nic, a, _b| goes_on(nic, &a, 8, &[1]));
}

#[test]
fn old_bytes_in_a_control_segment_do_no_harm() {
    with_pair_on(paused().pedantic(false), SETUP, |nic, a, _b| goes_on(nic, &a, 8, &[1, 2, 3]));
}

#[test]
fn a_doorbell_may_be_early_or_hold_only_the_producer_count() {
    with_pair_on(paused().pedantic(false), SETUP, |nic, a, _b| {
        let raw = Raw::new(&a);
        raw.ring(0, &raw.write(0)[..8]);
        nic.run_until_idle();
        raw.post(0, &raw.write(0), &raw.write(0)[..8]);
        nic.run_until_idle();
        let count = [(2u32 << 8).to_be_bytes(), (a.qpn << 8).to_be_bytes()].concat();
        assert_eq!(nic.catch_breaches(|| raw.post(1, &raw.write(1), &count)), []);
        assert_eq!((nic.stats().cqes, nic.stats().error_cqes), (2, 0));
    });
}

#[test]
fn a_wqe_that_is_half_published_waits_for_its_end() {
    with_pair(SETUP, |nic, a, _b| {
        let nop = CtrlSeg::new(Opcode::NOP, 0, a.qpn, 5, CtrlFlags::SIGNALED, 0).to_bytes();
        let raw = Raw::new(&a);
        nic.expect_breach(Rule::DoorbellRecord, || raw.post(0, &nop, &nop[..8]));
        assert_eq!(nic.stats().cqes, 0);
        raw.publish(2);
        raw.ring(1, &nop[..8]);
        nic.run_until_idle();
        assert_eq!((nic.stats().cqes, nic.stats().error_cqes), (1, 0));
    });
}

#[test]
fn a_lenient_emulator_runs_what_breaks_a_rule() {
    paused().strict(false).test(|nic| {
        for (offset, patch) in [(2, 9), (4, 9), (8, 1)] {
            let (a, _b) = End::pair(SETUP, SETUP);
            goes_on(nic, &a, offset, &[patch]);
        }

        let (a, b) = End::pair(SETUP, SETUP);
        let (raw, before) = (Raw::new(&a), nic.stats().wqes);
        for index in 0..=raw.blocks as u16 {
            let unsignalled = patched(raw.write(index), 11, &[0]);
            raw.post(index, &unsignalled, &unsignalled[..8]);
            nic.run_until_idle();
        }
        assert_eq!(nic.stats().wqes - before, u64::from(raw.blocks) + 1);

        let entry = [DataSeg::new(a.buffer, 8, a.key as u32), DataSeg::TERMINATOR];
        a.verbs.poke(raw.rq, &entry.map(|segment| segment.to_bytes()).concat());
        a.verbs.poke(raw.dbrec, &(raw.entries + 1).to_be_bytes());
        b.send_lengths([8]);
        nic.run_until_idle();
        assert_eq!((b.statuses(), a.state()), (vec![0], state::RTS));
    });
}

#[test]
fn every_rule_is_documented() {
    let docs = include_str!("../../../docs/internals/hardware-rules.md");
    for rule in Rule::ALL {
        assert!(docs.contains(&format!("| `{rule}` ")), "the manual lacks {rule}");
    }
}

/// Posts a WQE of `ds` segments, whose control segment and remote address are followed by SGEs.
fn post_of_size(end: &End, opcode: Opcode, ds: u8) {
    let raw = Raw::new(end);
    let ctrl = CtrlSeg::new(opcode, 0, end.qpn, ds, CtrlFlags::SIGNALED, 0).to_bytes();
    let write = raw.write(0);
    let wqe = [&ctrl[..], &write[16..32], &write[32..48].repeat(ds.into())].concat();
    raw.place(0, &wqe[..usize::from(ds) * 16]);
    raw.publish(u32::from(ds).div_ceil(4));
    raw.ring(0, &ctrl[..8]);
}

#[test]
fn a_read_has_at_most_512_bytes_and_a_cautious_datagram_at_least_64() {
    let ud = Setup { transport: UD, ..SETUP };
    let cases = [
        (SETUP, Opcode::RDMA_WRITE, 33, [true, true]),
        (SETUP, Opcode::RDMA_READ, 32, [true, true]),
        (SETUP, Opcode::RDMA_READ, 33, [false, false]),
        (ud, Opcode::NOP, 4, [true, true]),
        (ud, Opcode::NOP, 3, [true, false]),
    ];
    for cautious in [false, true] {
        paused().cautious(cautious).test(|nic| {
            for (setup, opcode, ds, allowed) in cases {
                let (a, _b) = End::pair(setup, setup);
                let breaches = nic.catch_breaches(|| post_of_size(&a, opcode, ds));
                let expected = (!allowed[usize::from(cautious)]).then_some(Rule::WqeSize);
                assert_eq!(breaches.first().map(|breach| breach.rule()), expected, "{opcode} {ds}");
            }
        });
    }
}
