//! Which engine runs, and what only one of them does.

use mlx5_direct::WqeTrace;
use mlx5_direct::cross_channel::{Calc, Engine, Manager, Operand};
use mlx5_direct::{ErrorKind, Feature, Status};
use mlx5_emulator::Emulator;
use mlx5_hwdefs::{CalcOpmod, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, Opcode, WaitEnableSeg};
use mlx5_testkit::driver::*;

use super::{Bench, Maker, granting, numbers, operand};

cases!([direct]:
    the_nic_runs_a_chain_while_the_host_does_nothing on granting().paused(true),
    the_nic_gets_the_wqes_of_ofed on granting(),
    rights_must_be_all_or_none on granting(),
    a_card_without_the_rights_fails_the_step on Emulator::new().env("MLX5_SCATTER_TO_CQE", "0"),
);
cases!([direct, verbs]: only_adopted_qps_with_rights_get_the_nic on granting());
cases!([direct, verbs, softroce]: the_host_runs_a_chain_only_when_called);

/// Posts enable, wait and enable, so that 40 from the peer is answered with 42.
fn post_answer(bench: &mut Bench) {
    let (rig, qpn) = (bench.maker.rig, bench.qpn);
    let region = numbers(rig, &[0u64.into(), 2u64.into()]);
    bench.peer.receive(0, rig.buffer(16)).unwrap();
    bench.qp().receive_into(0, region.sink(..16).unwrap()).unwrap();
    bench.qp().calc(Calc::AddIntegers, &region, &[0, 16]).send().unwrap();
    let chain = bench.manager.chain().enable_receives(qpn, 1).signaled(1);
    chain.wait(&bench.receives, 1).signaled(2).enable_sends(qpn, 1).signaled(3).post().unwrap();
}

fn the_nic_runs_a_chain_while_the_host_does_nothing(rig: &Rig) {
    rig.nic().resume();
    let mut bench = Bench::new(rig);
    assert_eq!(bench.manager.engine(), Engine::Nic);
    rig.nic().pause();
    let before = rig.nic().stats();
    post_answer(&mut bench);

    // From here on nothing touches the manager or its CQs until the answer is in.
    rig.nic().run_until_idle();
    assert_eq!(rig.nic().stats().wqes - before.wqes, 1, "only the first step can run");
    bench.peer_sends(&Operand::from(40u64).to_bytes());
    rig.nic().run_until_idle();
    assert_eq!(operand(&contents(&bench.peer.one())).to_u64(), 42);

    assert_eq!(rig.nic().stats().wqes - before.wqes, 5);
    assert_eq!(ids(&take(&mut bench.steps, 3)), [1, 2, 3]);
    let doorbells = bench.manager.management_qp().send_counters().doorbells;
    let (sends, receives) = (bench.qp().send_counters(), bench.qp().recv_counters());
    assert_eq!((doorbells, sends.doorbells, receives.doorbells), (1, 0, 0));
}

fn the_host_runs_a_chain_only_when_called(rig: &Rig) {
    let mut bench = Bench::new(rig);
    assert_eq!(bench.manager.engine(), Engine::Host);
    post_answer(&mut bench);
    bench.peer_sends(&Operand::from(40u64).to_bytes());
    assert_eq!(one(&mut bench.receives).result(), Ok(16));
    rig.assert_idle(&mut bench.peer.cq);
    bench.manager.progress();
    assert_eq!(operand(&contents(&bench.peer.one())).to_u64(), 42);
    assert_eq!(ids(&take(&mut bench.steps, 3)), [1, 2, 3]);
}

fn the_nic_gets_the_wqes_of_ofed(rig: &Rig) {
    let mut bench = Bench::new(rig);
    post_answer(&mut bench);
    let (own, managed) = (bench.manager.management_qp().qpn(), bench.qpn);
    let steps = bench.manager.management_qp().outstanding_wqes();
    let heads: Vec<_> = steps.iter().map(ctrl).collect();
    let step = |opcode, index| CtrlSeg::new(opcode, index, own, 2, CtrlFlags::SIGNALED, 0);
    let expected =
        [step(Opcode::RECV_ENABLE, 0), step(Opcode::WAIT, 1), step(Opcode::SEND_ENABLE, 2)];
    assert_eq!(heads, expected);
    let body =
        |wqe: &WqeTrace| WaitEnableSeg::from_bytes(wqe.bytes()[DS_BYTES..].try_into().unwrap());
    let [receive, wait, send] = [0, 1, 2].map(|step| body(&steps[step]));
    assert_eq!([receive, send], [WaitEnableSeg::enable(managed, 1); 2]);
    // The public API does not show a CQ's number.
    assert_eq!(wait, WaitEnableSeg::wait(wait.number(), 1));

    let calc = bench.qp().outstanding_wqes().remove(0);
    let head = ctrl(&calc);
    assert_eq!((head.opcode(), head.index(), head.qpn()), (Opcode::SEND, 0, managed));
    assert_eq!(head.opmod(), CalcOpmod::INT_ADD.0);
    let (operands, []) = calc.bytes()[DS_BYTES..].as_chunks() else { panic!("{calc:?}") };
    let lengths: Vec<_> = operands.iter().map(|it| DataSeg::from_bytes(*it).bytes()).collect();
    assert_eq!(lengths, [Operand::BYTES as u32; 2]);
}

fn only_adopted_qps_with_rights_get_the_nic(rig: &Rig) {
    let (mut maker, cq, is_direct) = (Maker::new(rig), rig.cq(64), rig.variant == Variant::Direct);
    assert_eq!(rig.device.has(Feature::CrossChannel), is_direct);
    let engine = |qp| Manager::new(qp).unwrap().engine();
    let own = maker.builder(&cq, &cq).cross_channel_rights(true).build().unwrap();
    assert_eq!(engine(own), Engine::Host);
    assert_eq!(engine(maker.adopted(&cq, &cq, |qp| qp)), Engine::Host);
    let granted = engine(maker.adopted(&cq, &cq, |qp| qp.cross_channel_rights(true)));
    assert_eq!(granted, if is_direct { Engine::Nic } else { Engine::Host });
    assert_eq!(format!("{} {}", Engine::Nic, Engine::Host), "NIC host");
}

fn rights_must_be_all_or_none(rig: &Rig) {
    let Bench { manager, maker, sends, .. } = &mut Bench::new(rig);
    let refused = manager.manage(maker.builder(sends, sends).build().unwrap());
    assert_error(refused, ErrorKind::InvalidInput, &["rights", "both or neither"]);
    let mut host =
        Manager::new(maker.builder(sends, sends).recv_depth(0).build().unwrap()).unwrap();
    assert_error(host.manage(maker.qp(sends, &rig.cq(16))), ErrorKind::InvalidInput, &["rights"]);
}

fn a_card_without_the_rights_fails_the_step(rig: &Rig) {
    let (mut maker, mut cq) = (Maker::new(rig), rig.cq(64));
    assert!(!rig.device.has(Feature::CrossChannel));
    let claimed = maker.adopted(&cq, &cq, |qp| qp.cross_channel_rights(true));
    let mut manager = Manager::new(claimed).unwrap();
    manager.chain().wait(&cq, 0).post().unwrap();
    let failure = manager.drain(&mut cq, PATIENCE, drop).unwrap_err().failure().unwrap();
    assert_eq!(failure.status(), Status::LocalQpOperation);
}
