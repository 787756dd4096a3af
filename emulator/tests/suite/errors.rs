//! Each completion error, provoked through upstream verbs, with the status that the emulator's page
//! gives it.

use std::time::{Duration, Instant};

use mlx5_emulator::Emulator;
use mlx5_testkit::verbs::status::*;
use mlx5_testkit::verbs::{ALL_ACCESS, UC, UD, access, op, state};

use crate::pair::{BUFFER, DEFAULT, End, Request, Setup, on};

struct Case {
    name: &'static str,
    setups: [Setup; 2],
    provoke: fn(&End, &End),
    /// The first status at the requester, and at the responder if it gets one.
    expected: (u64, Option<u64>),
}

/// Few and short retries, so that a case takes milliseconds.
const QUICK: Setup = Setup { timeout: 10, retries: 1, rnr_retries: 1, ..DEFAULT };

fn case(
    name: &'static str,
    requester: u64,
    responder: Option<u64>,
    provoke: fn(&End, &End),
) -> Case {
    Case { name, setups: [QUICK; 2], provoke, expected: (requester, responder) }
}

impl Case {
    fn between(self, a: Setup, b: Setup) -> Self {
        Self { setups: [a, b], ..self }
    }

    fn run(&self, gid: Option<u64>) -> (Option<u64>, Option<u64>) {
        let [a, b] = self.setups.map(|setup| Setup { gid, ..setup });
        let (a, b) = End::pair(a, b);
        (self.provoke)(&a, &b);
        let first = |end: &End| {
            let deadline = Instant::now() + Duration::from_secs(10);
            std::iter::from_fn(|| (Instant::now() < deadline).then(|| end.statuses()))
                .flatten()
                .next()
        };
        (
            first(&a),
            if self.expected.1.is_some() { first(&b) } else { b.statuses().first().copied() },
        )
    }
}

/// A key to the whole buffer, with other access flags or in another protection domain.
fn key(end: &End, pd: u64, access: u64) -> u64 {
    end.verbs.call::<2>("mr", &[pd, end.buffer, BUFFER, end.buffer, access])[1]
}

fn with_key(a: &End, opcode: u64, key: u64) {
    a.post(Request { sges: vec![[a.buffer, 64, key]], ..a.request(opcode, 0) });
}

fn with_remote(a: &End, opcode: u64, offset: u64, key: u64) {
    a.post(Request { remote: [a.peer.buffer + offset, key], ..a.request(opcode, 8) });
}

fn short_receive(a: &End, b: &End) {
    b.receive_into(0, &[b.sge(0, 199)]);
    a.start(op::SEND, if a.setup.transport == UD { 160 } else { 200 });
}

fn cases() -> Vec<Case> {
    let write_only = Setup { access: access::REMOTE_WRITE, ..QUICK };
    let small_mtu = Setup { mtu: 256, ..QUICK };
    vec![
        case("wrong local key", LOC_PROT_ERR, None, |a, _| with_key(a, op::WRITE, a.key ^ 1)),
        case("local key of another PD", LOC_PROT_ERR, None, |a, _| {
            with_key(a, op::WRITE, key(a, a.verbs.create("pd", &[a.context]), ALL_ACCESS));
        }),
        case("gather past the region", LOC_PROT_ERR, None, |a, _| {
            a.post(Request { sges: vec![a.sge(BUFFER - 7, 8)], ..a.request(op::WRITE, 0) });
        }),
        case("read into read-only memory", LOC_PROT_ERR, None, |a, _| {
            with_key(a, op::READ, key(a, a.pd, 0))
        }),
        case("datagram above the MTU", SUCCESS, None, |a, _| a.start(op::SEND, 4097))
            .between(on(UD), on(UD)),
        case("read on UC", LOC_QP_OP_ERR, None, |a, _| a.start(op::READ, 8))
            .between(on(UC), on(UC)),
        case("receive too short", REM_INV_REQ_ERR, Some(LOC_LEN_ERR), short_receive),
        case("UC receive too short", SUCCESS, Some(LOC_LEN_ERR), short_receive)
            .between(on(UC), on(UC)),
        case("UD receive too short", SUCCESS, Some(LOC_LEN_ERR), short_receive)
            .between(on(UD), on(UD)),
        case("wrong key in a receive", REM_OP_ERR, Some(LOC_PROT_ERR), |a, b| {
            b.receive_into(0, &[[b.buffer, 200, b.key ^ 1]]);
            a.start(op::SEND, 200);
        }),
        case("wrong remote key", REM_ACCESS_ERR, None, |a, b| {
            with_remote(a, op::WRITE, 0, b.key ^ 1)
        }),
        case("remote key of another PD", REM_ACCESS_ERR, None, |a, b| {
            with_remote(a, op::READ, 0, key(b, b.verbs.create("pd", &[b.context]), ALL_ACCESS));
        }),
        case("deregistered remote key", REM_ACCESS_ERR, None, |a, b| {
            b.verbs.run("free_mr", &[b.mr]);
            a.start(op::WRITE, 8);
        }),
        case("write past the region", REM_ACCESS_ERR, None, |a, b| {
            with_remote(a, op::WRITE, BUFFER - 7, b.key)
        }),
        case("region without the right", REM_ACCESS_ERR, None, |a, b| {
            with_remote(
                a,
                op::FETCH_ADD,
                0,
                key(b, b.pd, access::LOCAL_WRITE | access::REMOTE_WRITE),
            );
        }),
        case("write with immediate, wrong key", REM_ACCESS_ERR, Some(LOC_ACCESS_ERR), |a, b| {
            b.receive(1);
            with_remote(a, op::WRITE_IMM, 0, b.key ^ 1);
        }),
        case("QP without the right", REM_INV_REQ_ERR, None, |a, _| a.start(op::READ, 8))
            .between(QUICK, write_only),
        case("misaligned atomic", REM_INV_REQ_ERR, None, |a, b| {
            with_remote(a, op::FETCH_ADD, 4, b.key)
        }),
        case("write, MTUs differ", REM_INV_REQ_ERR, None, |a, _| a.start(op::WRITE, 2048))
            .between(QUICK, small_mtu),
        case("read, MTUs differ", BAD_RESP_ERR, None, |a, _| a.start(op::READ, 2048))
            .between(QUICK, small_mtu),
        case("no receive", RNR_RETRY_EXC_ERR, None, |a, _| a.start(op::SEND, 8)),
        case("peer in RESET", RETRY_EXC_ERR, None, |a, b| {
            b.move_to(state::RESET);
            a.start(op::WRITE, 8);
        }),
        case("PSN ahead of the peer's", RETRY_EXC_ERR, None, |a, _| a.start(op::WRITE, 8))
            .between(Setup { psn: 100, ..QUICK }, QUICK),
        case("posted to a failed QP", WR_FLUSH_ERR, Some(WR_FLUSH_ERR), |a, b| {
            b.receive(1);
            [a, b].into_iter().for_each(|end| end.move_to(state::ERR));
            a.start(op::WRITE, 8);
        }),
    ]
}

#[test]
fn each_error_has_its_documented_status() {
    Emulator::new().test(|_| {
        for case in cases() {
            assert_eq!(case.run(None), (Some(case.expected.0), case.expected.1), "{}", case.name);
        }
    });
}

/// The differences are explained in `docs/reference/emulator.md`.
#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn softroce_differs_only_where_documented() {
    mlx5_testkit::softroce::test(compare_with_soft_roce);
}

fn compare_with_soft_roce() {
    let docs = include_str!("../../../docs/reference/emulator.md");
    let mut surprises = Vec::new();
    for case in cases() {
        let outcome = std::panic::catch_unwind(|| case.run(Some(1))).ok();
        println!("{}: {outcome:?}, against {:?}", case.name, case.expected);
        let differs = outcome != Some((Some(case.expected.0), case.expected.1));
        if differs != docs.contains(&format!("| {} |", case.name)) {
            surprises.push(case.name);
        }
    }
    assert_eq!(surprises, [""; 0]);
}
