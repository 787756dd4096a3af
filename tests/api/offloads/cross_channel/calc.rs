//! CALC, against results that were worked out elsewhere.

use mlx5_direct::Operation;
use mlx5_direct::cross_channel::{Calc, Operand};
use mlx5_testkit::driver::*;

use super::{Bench, numbers, operand, operand_at};

on_both_engines!(
    each_calc_gives_the_known_result,
    a_write_takes_only_the_results_room,
    operands_are_read_after_they_arrive,
    an_operand_can_come_from_a_read,
);

fn each_calc_gives_the_known_result(rig: &Rig) {
    let (int, uint, float) =
        (|n: i64| Operand::from(n), |n: u64| Operand::from(n), |x: f64| Operand::from(x));
    let cases: [(Calc, &[Operand], Operand); 14] = [
        (Calc::AddIntegers, &[int(1), int(2)], int(3)),
        (Calc::AddIntegers, &[int(-7), int(2), int(-30), int(400)], int(365)),
        (Calc::AddIntegers, &[int(i64::MAX), int(1)], int(i64::MIN)),
        (Calc::AddIntegers, &[uint(0xffff_ffff), uint(1)], uint(1 << 32)),
        (Calc::AddIntegers, &[uint(9).at(4)], uint(9)),
        (Calc::AddFloats, &[float(0.1), float(0.2)], float(0.300_000_000_000_000_04)),
        (Calc::AddFloats, &[float(1e16), float(1.0), float(-1e16)], float(0.0)),
        (Calc::AddFloats, &[float(f64::INFINITY), float(f64::NEG_INFINITY)], uint(0x7ff8 << 48)),
        (Calc::And, &[uint(0xff00_ff00 << 32), uint(0x0ff0_0ff0 << 32)], uint(0x0f00_0f00 << 32)),
        (Calc::Or, &[uint(0b1100), uint(0b1010), uint(1 << 63)], uint(1 << 63 | 0b1110)),
        (Calc::Xor, &[int(-1), int(5)], int(-6)),
        (Calc::Xor, &[float(2.5), float(-0.0)], float(-2.5)),
        (Calc::MaxLocation, &[uint(3).at(1), uint(1 << 63).at(2), uint(8)], uint(1 << 63).at(2)),
        (Calc::MaxLocation, &[uint(8).at(7), uint(8).at(5), uint(8).at(6)], uint(8).at(5)),
    ];
    let mut bench = Bench::new(rig);
    for (id, (calc, operands, result)) in (0..).zip(cases) {
        let (region, offsets) = (numbers(rig, operands), &[0, 16, 32, 48][..operands.len()]);
        bench.peer.receive(0, rig.buffer(64)).unwrap();
        bench.qp().calc(calc, &region, offsets).signaled(id).send().unwrap();
        bench.manager.chain().enable_sends(bench.qpn, 1).post().unwrap();
        assert_eq!(operand(&contents(&bench.peer.one())), result, "{calc:?} of {operands:?}");
        let sent = one(&mut bench.sends);
        assert_eq!((sent.id(), sent.operation(), sent.result()), (id, Operation::Send, Ok(16)));
    }
}

fn a_write_takes_only_the_results_room(rig: &Rig) {
    let (mut bench, mut target) = (Bench::new(rig), rig.target(48));
    let region = numbers(rig, &[0x0102u64.into(), 0x0300u64.into()]);
    target.write(0, &[0xee; 48]).unwrap();
    let remote = target.remote().at(16).take(16);
    bench.qp().calc(Calc::AddIntegers, &region, &[0, 16]).signaled(1).write(remote).unwrap();
    bench.manager.chain().enable_sends(bench.qpn, 1).post().unwrap();
    let written = one(&mut bench.sends);
    assert_eq!((written.operation(), written.result()), (Operation::Write, Ok(16)));
    let big_endian = [0, 0, 0, 0, 0, 0, 4, 2, 0, 0, 0, 0, 0, 0, 0, 0];
    assert_eq!(bytes_at(&target, 0, 48), [[0xee; 16], big_endian, [0xee; 16]].concat());
}

/// One node of a reduction tree: two children's numbers and its own go to its parent.
fn operands_are_read_after_they_arrive(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let (left, (right, mut child), (up, mut parent)) =
        (bench.qpn, bench.another(), bench.another());
    let region = numbers(rig, &[1000i64.into(), 1000i64.into(), 3i64.into()]);
    parent.receive(0, rig.buffer(16)).unwrap();
    let manager = &mut bench.manager;
    manager.qp(left).unwrap().receive_into(0, region.sink(..16).unwrap()).unwrap();
    manager.qp(right).unwrap().receive_into(1, region.sink(16..32).unwrap()).unwrap();
    manager.qp(up).unwrap().calc(Calc::AddIntegers, &region, &[0, 16, 32]).send().unwrap();
    let chain = manager.chain().enable_receives(left, 1).enable_receives(right, 1);
    chain.wait(&bench.receives, 2).enable_sends(up, 1).post().unwrap();

    bench.peer_sends(&Operand::from(500i64).to_bytes());
    bench.settle();
    rig.assert_idle(&mut parent.cq);
    child.send().inline(&Operand::from(-40i64).to_bytes()).unwrap();
    child.ring();
    bench.finish();
    assert_eq!(operand(&contents(&parent.one())).to_i64(), 463);
    assert_eq!(take(&mut bench.receives, 2).len(), 2);
}

fn an_operand_can_come_from_a_read(rig: &Rig) {
    let (mut bench, far) = (Bench::new(rig), numbers(rig, &[1.5.into(), 0.0.into()]));
    let (near, qpn) = (numbers(rig, &[100.0.into(), 0.25.into()]), bench.qpn);
    bench.qp().read(far.remote()).scatter(&[near.sink(..16).unwrap()]).unwrap();
    bench
        .qp()
        .calc(Calc::AddFloats, &near, &[0, 16])
        .signaled(1)
        .write(far.remote().at(16))
        .unwrap();
    let chain = bench.manager.chain().enable_sends(qpn, 1).wait(&bench.sends, 1);
    chain.enable_sends(qpn, 1).post().unwrap();
    bench.finish();
    assert_eq!(one(&mut bench.sends).result(), Ok(16));
    assert_eq!(operand_at(&far, 16).to_f64(), 1.75);
}
