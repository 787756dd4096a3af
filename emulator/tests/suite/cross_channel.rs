//! WAIT, ENABLE and CALC, as words written straight into rings that libmlx5 has exported.

use mlx5_emulator::{Emulator, Nic, Rule};
use mlx5_hwdefs::{Cqe, OpOwn};
use mlx5_testkit::verbs::state;

use crate::pair::{DEFAULT, End, paused, with_pair_on};
use crate::raw::Raw;

const SEND: u32 = 0x0a;
const WRITE: u32 = 0x08;
const READ: u32 = 0x10;
const WAIT: u32 = 0x0f;
const RECV_ENABLE: u32 = 0x16;
const SEND_ENABLE: u32 = 0x17;
/// The opmods of a CALC run from this one to `XOR`.
const INT_ADD: u32 = 1;
const XOR: u32 = 6;
/// Marks a segment as inline data.
const INLINE: u32 = 1 << 31;
const LOCAL_LENGTH: u8 = 1;
const LOCAL_QP_OPERATION: u8 = 2;
const FLUSHED: u8 = 5;

fn granting() -> Emulator {
    paused().cross_channel(true)
}

fn calc(opmod: u32, opcode: u32) -> u32 {
    opmod << 24 | opcode
}

/// A signalled WQE. `operation` is an opcode, or the result of [`calc`].
fn wqe(qpn: u32, index: u16, operation: u32, segments: &[[u32; 4]]) -> Vec<u8> {
    let ctrl = [operation | u32::from(index) << 8, qpn << 8 | (1 + segments.len() as u32), 8, 0];
    [&[ctrl], segments].concat().as_flattened().iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn run(nic: &Nic, end: &End, index: u16, operation: u32, segments: &[[u32; 4]]) {
    let wqe = wqe(end.qpn, index, operation, segments);
    Raw::new(end).post(index, &wqe, &wqe[..8]);
    nic.run_until_idle();
}

fn data(end: &End, offset: u64, len: u32) -> [u32; 4] {
    let addr = end.buffer + offset;
    [len, end.key as u32, (addr >> 32) as u32, addr as u32]
}

fn target(end: &End) -> [u32; 4] {
    [(end.peer.buffer >> 32) as u32, end.peer.buffer as u32, end.peer.key as u32, 0]
}

fn cqn(end: &End) -> u32 {
    end.verbs.call::<4>("export_cq", &[end.cq])[3] as u32
}

/// The syndrome of each CQE so far, or 0 for a success.
fn syndromes(end: &End) -> Vec<u8> {
    let ring = end.verbs.peek(end.verbs.call::<4>("export_cq", &[end.cq])[1], 16 * 64);
    let cqes = ring.as_chunks().0.iter().map(|bytes| Cqe::from_bytes(*bytes));
    let written = cqes.take_while(|cqe| cqe.op_own.opcode() != OpOwn::FRESH.opcode());
    written.map(|cqe| cqe.error().map_or(0, |error| error.syndrome.0)).collect()
}

/// Gives `a` a second QP to post steps to. Returns its first QP's number, and a writer of that ring.
fn add_management_qp(a: &mut End, b: &End) -> (u32, impl Fn(&End, u16, &[u8]) + use<>) {
    let [_, sq] = a.verbs.call("export_qp", &[a.qp]);
    let managed = a.qpn;
    a.new_qp();
    a.connect(b, state::RTS);
    (managed, move |a: &End, index: u16, wqe: &[u8]| a.verbs.poke(sq + 64 * u64::from(index), wqe))
}

#[test]
fn without_the_rights_each_fails() {
    paused().test(|nic| {
        for operation in [WAIT, SEND_ENABLE, RECV_ENABLE, calc(INT_ADD, SEND)] {
            let (a, b) = End::pair(DEFAULT, DEFAULT);
            b.receive(1);
            let segment = match operation {
                WAIT => [0, 0, 5, cqn(&a)],
                SEND_ENABLE | RECV_ENABLE => [0, 0, 1, a.qpn],
                _ => data(&a, 0, 16),
            };
            run(nic, &a, 0, operation, &[segment]);
            assert_eq!((syndromes(&a), a.state()), (vec![LOCAL_QP_OPERATION], state::ERR));
        }
    });
}

#[test]
fn a_wait_ends_with_the_cqe_of_its_index_or_with_a_failure() {
    with_pair_on(granting(), DEFAULT, |nic, a, b| {
        a.receive(2);
        // OFED's index for no CQE at all.
        run(nic, &a, 0, WAIT, &[[0, 0, u32::MAX, cqn(&a)]]);
        run(nic, &a, 1, WAIT, &[[0, 0, 2, cqn(&a)]]);
        run(nic, &a, 2, WAIT, &[[0, 0, 9, cqn(&a)]]);
        for cqes in [2, 4] {
            b.send_lengths([100]);
            nic.run_until_idle();
            assert_eq!(syndromes(&a), vec![0; cqes]);
        }
        assert!(!nic.step(), "waiting is not work");
        nic.fail_qp(a.qpn);
        nic.run_until_idle();
        assert_eq!(syndromes(&a), [0, 0, 0, 0, FLUSHED]);
    });
}

#[test]
fn an_enable_takes_the_place_of_the_doorbell_record() {
    with_pair_on(granting(), DEFAULT, |nic, mut a, b| {
        a.receive(2);
        b.receive(2);
        let (managed, place) = add_management_qp(&mut a, &b);
        place(&a, 0, &wqe(managed, 0, SEND, &[data(&a, 0, 20); 4]));
        place(&a, 2, &wqe(managed, 2, SEND, &[data(&a, 0, 99)]));
        run(nic, &a, 0, SEND_ENABLE, &[[0, 0, 2, managed]]);
        assert_eq!(b.lengths(), [80]);
        run(nic, &a, 1, SEND_ENABLE, &[[0, 0, 3, managed]]);
        assert_eq!(b.lengths(), [99]);

        // The record says 2.
        run(nic, &a, 2, RECV_ENABLE, &[[0, 0, 1, managed]]);
        b.send_lengths([100, 101]);
        nic.run_until_idle();
        assert_eq!((b.statuses(), nic.stats().rnr_naks), (vec![0], 1));
        run(nic, &a, 3, RECV_ENABLE, &[[0, 0, 2, managed]]);
        nic.advance(std::time::Duration::from_millis(1));
        assert_eq!(b.statuses(), [0]);
    });
}

#[test]
fn an_enable_is_judged_as_a_doorbell_record_is() {
    for (rule, producer) in [(Rule::DoorbellRecord, 1), (Rule::SqOverrun, 0xffff)] {
        with_pair_on(granting(), DEFAULT, |nic, mut a, b| {
            let (managed, place) = add_management_qp(&mut a, &b);
            place(&a, 0, &wqe(managed, 0, SEND, &[data(&a, 0, 20); 4]));
            nic.expect_breach(rule, || run(nic, &a, 0, SEND_ENABLE, &[[0, 0, producer, managed]]));
        });
    }
}

#[test]
fn a_calc_sends_one_result() {
    with_pair_on(granting(), DEFAULT, |nic, a, b| {
        let operand = |value: u64, location: u64| [value, location].map(u64::to_be_bytes).concat();
        // As doubles, 1.25 and 1.5.
        let (less, more) = (0x3ff4 << 48, 0x3ff8 << 48);
        a.write(0, &[operand(less, 7), operand(more, 8)].concat());
        let results =
            [0x7fec << 48, 2.75f64.to_bits(), more, 0x3ff0 << 48, 0x3ffc << 48, 0xc << 48];
        for (opmod, result) in (1..).zip(results) {
            b.write(0, &[0xee; 32]);
            let segments = [target(&a), data(&a, 0, 16), data(&a, 16, 16)];
            run(nic, &a, opmod as u16 - 1, calc(opmod, WRITE), &segments);
            let result = operand(result, if opmod == 3 { 8 } else { 0 });
            assert_eq!(b.read(0, 32), [result, vec![0xee; 16]].concat(), "opmod {opmod}");
        }
        b.receive(1);
        run(nic, &a, 6, calc(XOR, SEND), &[data(&a, 0, 16); 3]);
        assert_eq!((b.lengths(), b.read(0, 16)), (vec![16], operand(less, 0)));
    });
}

#[test]
fn a_bad_one_gets_an_error_cqe() {
    type Case = fn(&End, &End) -> (u32, Vec<[u32; 4]>);
    let cases: [(u8, Case); 12] = [
        (LOCAL_QP_OPERATION, |_, _| (WAIT, vec![[0, 0, 0, 0xff_fff0]])),
        (LOCAL_QP_OPERATION, |_, b| (WAIT, vec![[0, 0, 0, cqn(b)]])),
        (LOCAL_QP_OPERATION, |a, _| (WAIT, vec![[1, 0, 0, cqn(a)]])),
        (LOCAL_QP_OPERATION, |a, _| (calc(INT_ADD, WAIT), vec![[0, 0, 0, cqn(a)]])),
        (LOCAL_QP_OPERATION, |_, _| (SEND_ENABLE, vec![[0, 0, 0, 0xff_fff0]])),
        (LOCAL_QP_OPERATION, |_, b| (RECV_ENABLE, vec![[0, 0, 0, b.qpn]])),
        (LOCAL_QP_OPERATION, |a, _| (calc(XOR + 1, SEND), vec![data(a, 0, 16)])),
        (LOCAL_QP_OPERATION, |a, _| (calc(INT_ADD, READ), vec![target(a), data(a, 0, 16)])),
        (LOCAL_QP_OPERATION, |a, _| (calc(INT_ADD, SEND), vec![data(a, 8, 16)])),
        (LOCAL_QP_OPERATION, |_, _| (calc(INT_ADD, SEND), vec![[INLINE | 16, 0, 0, 0], [0; 4]])),
        (LOCAL_LENGTH, |a, _| (calc(INT_ADD, SEND), vec![data(a, 0, 32)])),
        (LOCAL_LENGTH, |_, _| (calc(INT_ADD, SEND), vec![])),
    ];
    granting().test(|nic| {
        for (syndrome, case) in cases {
            let (a, b) = End::pair(DEFAULT, DEFAULT);
            let (operation, segments) = case(&a, &b);
            run(nic, &a, 0, operation, &segments);
            assert_eq!(syndromes(&a), [syndrome], "{operation:#x} {segments:x?}");
        }
    });
}
