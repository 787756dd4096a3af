//! Failure in the middle of a chain, recovery, and teardown.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::cross_channel::{Calc, Manager, Operand};
use mlx5_direct::{ErrorKind, PostError, QpState, RemoteRegion, Status};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::application::limit_posts;
use mlx5_testkit::driver::*;

use super::{Bench, Maker, granting, numbers, operand};

const FLUSHED: Option<Status> = Some(Status::Flushed);

on_both_engines!(
    a_failed_request_ends_a_wait_and_flushes_its_qp,
    aborting_gives_everything_back,
    a_reset_leaves_no_step_behind,
    held_requests_keep_their_regions,
    a_tracer_that_panics_holds_no_step_up,
    everything_drops_in_any_order,
);

mod emulated {
    use super::a_failed_management_qp_runs_no_more_steps as failed;
    use super::*;
    cases!([direct, verbs]: a_failed_management_qp_on_the_host = failed, a_forgotten_chain_is_harmless);
    cases!([direct]: a_failed_management_qp_on_the_nic = failed on granting());
}

cases!([verbs, softroce]: a_request_that_verbs_refuses_takes_the_held_ones_with_it);
cases!([direct]: a_neglected_manager_goes_on_with_its_memory_kept on granting());
cases!([direct]: a_reset_that_fails_gives_everything_back on Emulator::new().devices(2));

/// Until its last line, this is a manager that was forgotten.
fn a_neglected_manager_goes_on_with_its_memory_kept(rig: &Rig) {
    let (mut bench, region) = (Bench::new(rig), numbers(rig, &[0u64.into(), 2u64.into()]));
    let qpn = bench.qpn;
    bench.peer.receive(0, rig.buffer(16)).unwrap();
    bench.qp().receive_into(0, region.sink(..16).unwrap()).unwrap();
    bench.qp().calc(Calc::AddIntegers, &region, &[0, 16]).send().unwrap();
    let chain = bench.manager.chain().enable_receives(qpn, 1);
    chain.wait(&bench.receives, 1).enable_sends(qpn, 1).post().unwrap();

    let Bench { manager, maker, steps, sends, receives, mut peer, .. } = bench;
    drop((steps, sends, receives, region));
    assert_eq!(rig.pd.reclaim(), 1);
    peer.send().inline(&Operand::from(40u64).to_bytes()).unwrap();
    peer.ring();
    assert_eq!(operand(&contents(&peer.one())).to_u64(), 42);
    drop((manager, maker));
}

fn a_request_that_verbs_refuses_takes_the_held_ones_with_it(rig: &Rig) {
    limit_posts(&rig.device, u32::MAX);
    let mut bench = Bench::new(rig);
    let qpn = bench.qpn;
    bench.qp().send().id(1).empty().unwrap();
    bench.qp().calc(Calc::Or, &numbers(rig, &[7u64.into()]), &[0]).id(2).send().unwrap();
    limit_posts(&rig.device, 0);
    bench.manager.chain().enable_sends(qpn, 1).enable_sends(qpn, 1).post().unwrap();
    limit_posts(&rig.device, u32::MAX);
    assert_eq!(outcomes(&take(&mut bench.sends, 2)), [(1, Some(Status::General)), (2, FLUSHED)]);
    assert_eq!(outcomes(&take(&mut bench.steps, 2)), [(0, Some(Status::General)), (0, FLUSHED)]);
    assert_eq!((rig.pd.reclaim(), bench.qp().state()), (0, QpState::Failed));
}

fn a_failed_request_ends_a_wait_and_flushes_its_qp(rig: &Rig) {
    let (mut bench, target) = (Bench::new(rig), rig.target(8));
    let (bad, (good, mut peer)) = (bench.qpn, bench.another());
    let stale = RemoteRegion::new(target.iova(), 8, target.remote().rkey() ^ 0x100);
    peer.receive_empty(7).unwrap();
    bench.qp().write(stale).id(1).inline(b"no").unwrap();
    bench.qp().send().id(2).buffer(rig.filled(b"never")).unwrap();
    bench.manager.qp(good).unwrap().send().signaled(3).empty().unwrap();
    let chain = bench.manager.chain().enable_sends(bad, 1).wait(&bench.sends, 1);
    chain.enable_sends(bad, 1).wait(&bench.sends, 2).enable_sends(good, 1).post().unwrap();
    bench.finish();

    let sends = take(&mut bench.sends, 3);
    assert_eq!(outcomes(&sends), [(1, Some(Status::RemoteAccess)), (2, FLUSHED), (3, None)]);
    assert_eq!(&sends[1].buffer().unwrap()[..], b"never");
    assert_eq!(peer.one().id(), 7);
    assert_eq!(bench.qp().send().empty(), Err(PostError::WrongState(QpState::Failed)));
}

fn a_failed_management_qp_runs_no_more_steps(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let qpn = bench.qpn;
    bench.peer.receive_empty(0).unwrap();
    bench.qp().receive_empty(0).unwrap();
    bench.qp().send().empty().unwrap();
    rig.nic().fail_qp(bench.manager.management_qp().qpn());
    let chain = bench.manager.chain().wait(&bench.sends, 0).signaled(1);
    chain.wait(&bench.receives, 1).signaled(2).enable_sends(qpn, 1).signaled(3).post().unwrap();

    let mut steps = Vec::new();
    let drained = bench.manager.drain(&mut bench.steps, PATIENCE, |step| steps.push(step));
    assert_error(drained, ErrorKind::Failed, &["wait 1"]);
    assert_eq!(outcomes(&steps), [(1, FLUSHED), (2, FLUSHED), (3, FLUSHED)]);
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);
    let refused = bench.manager.chain().enable_receives(qpn, 1).post();
    assert_eq!(refused, Err(PostError::WrongState(QpState::Failed)));
}

/// Leaves a send and a receive behind a wait that never ends, and a CALC that no step enables.
fn stall(bench: &mut Bench) {
    let (rig, qpn) = (bench.maker.rig, bench.qpn);
    bench.qp().receive(1, rig.buffer(8)).unwrap();
    bench.qp().send().id(2).buffer(rig.filled(b"stale")).unwrap();
    bench.qp().calc(Calc::Or, &numbers(rig, &[7u64.into()]), &[0]).id(3).send().unwrap();
    let chain = bench.manager.chain().wait(&bench.receives, 1).signaled(4);
    chain.enable_receives(qpn, 1).signaled(5).enable_sends(qpn, 1).signaled(6).post().unwrap();
    bench.settle();
}

fn assert_flushed(bench: &mut Bench) {
    assert_eq!(outcomes(&take(&mut bench.steps, 3)), [(4, FLUSHED), (5, FLUSHED), (6, FLUSHED)]);
    let (sends, receive) = (take(&mut bench.sends, 2), one(&mut bench.receives));
    assert_eq!(outcomes(&sends), [(2, FLUSHED), (3, FLUSHED)]);
    assert_eq!(&sends[0].buffer().unwrap()[..], b"stale");
    assert_eq!((receive.id(), receive.buffer().unwrap().capacity()), (1, 8));
}

fn aborting_gives_everything_back(rig: &Rig) {
    let mut bench = Bench::new(rig);
    bench.peer.receive(0, rig.buffer(16)).unwrap();
    stall(&mut bench);
    bench.manager.abort().unwrap();
    assert_flushed(&mut bench);
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);
    assert_eq!((bench.qp().state(), bench.qp().held_sends()), (QpState::Failed, 0));
    assert_eq!(rig.pd.reclaim(), 0);
}

fn a_reset_that_fails_gives_everything_back(rig: &Rig) {
    let far = rig.second();
    let mut bench = Bench::new(&far);
    stall(&mut bench);
    rig.nic().fail_device(1);
    far.await_event(mlx5_direct::Event::DeviceFailed);
    assert!(bench.manager.reset().is_err());
    assert_eq!((bench.qp().state(), bench.qp().held_sends()), (QpState::Failed, 0));
    assert_flushed(&mut bench);
}

fn a_tracer_that_panics_holds_no_step_up(rig: &Rig) {
    let (mut maker, mut steps) = (Maker::new(rig), rig.cq(64));
    let (mut qp, mut is_first) = (maker.qp(&steps, &steps), true);
    qp.trace(move |_| assert!(!std::mem::take(&mut is_first), "on purpose"));
    let mut manager = Manager::new(qp).unwrap();
    let post = || manager.chain().wait(&steps, 0).signaled(1).post();
    assert!(catch_unwind(AssertUnwindSafe(post)).is_err());
    let mut done = Vec::new();
    manager.drain(&mut steps, PATIENCE, |step| done.push(step)).unwrap();
    assert_eq!(outcomes(&done), [(1, None)]);
}

fn a_reset_leaves_no_step_behind(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let (qpn, region) = (bench.qpn, numbers(rig, &[0u64.into(), 0b100u64.into()]));
    stall(&mut bench);
    bench.manager.reset().unwrap();
    bench.peer.reset().unwrap();
    bench.connect();

    // The old requests are still to be polled, and the new ones have their counters.
    bench.peer.receive(0, rig.buffer(16)).unwrap();
    bench.qp().receive_into(10, region.sink(..16).unwrap()).unwrap();
    bench.qp().calc(Calc::Xor, &region, &[0, 16]).signaled(11).send().unwrap();
    bench.manager.chain().enable_receives(qpn, 1).post().unwrap();
    assert_flushed(&mut bench);
    bench.peer_sends(&[[0, 0, 0, 0, 0, 0, 0, 0b110], [0; 8]].concat());
    assert_eq!(ids(&[one(&mut bench.receives)]), [10]);
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);
    bench.manager.chain().enable_sends(qpn, 1).post().unwrap();
    assert_eq!(operand(&contents(&bench.peer.one())).to_u64(), 0b010);
    assert_eq!(ids(&[one(&mut bench.sends)]), [11]);
}

fn held_requests_keep_their_regions(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let (qpn, inbox) = (bench.qpn, rig.target(8));
    bench.qp().receive_into(1, inbox.sink(..).unwrap()).unwrap();
    drop(inbox);
    assert_eq!(rig.pd.reclaim(), 1);
    let region = numbers(rig, &[5u64.into(), 6u64.into()]);
    bench.qp().calc(Calc::AddIntegers, &region, &[0, 16]).signaled(2).send().unwrap();
    drop(region);
    assert_eq!(rig.pd.reclaim(), 2);

    bench.peer.receive(0, rig.buffer(16)).unwrap();
    bench.manager.chain().enable_receives(qpn, 1).post().unwrap();
    bench.peer_sends(b"arrives");
    assert_eq!((one(&mut bench.receives).result(), rig.pd.reclaim()), (Ok(7), 1));
    bench.manager.chain().enable_sends(qpn, 1).post().unwrap();
    assert_eq!(operand(&contents(&bench.peer.one())).to_u64(), 11);
    assert_eq!((one(&mut bench.sends).result(), rig.pd.reclaim()), (Ok(16), 0));
}

fn everything_drops_in_any_order(rig: &Rig) {
    for mut order in 0..24 {
        let (mut bench, watched) = (Bench::new(rig), rig.cq(1));
        stall(&mut bench);
        bench.manager.chain().wait(&watched, 1).post().unwrap();
        let Bench { manager, steps, sends, receives, peer, maker, .. } = bench;
        let mut parts: Vec<Box<dyn Any>> = vec![
            Box::new(manager),
            Box::new((steps, watched)),
            Box::new((sends, receives)),
            Box::new(peer),
        ];
        while let left @ 1.. = parts.len() {
            drop(parts.remove(order % left));
            order /= left;
            rig.settle();
        }
        drop(maker);
        rig.assert_nothing_is_left(1);
    }
}

fn a_forgotten_chain_is_harmless(rig: &Rig) {
    let mut bench = Bench::new(rig);
    bench.peer.receive_empty(0).unwrap();
    bench.qp().send().empty().unwrap();
    std::mem::forget(bench.manager.chain().enable_sends(bench.qpn, 1));
    bench.manager.chain().wait(&bench.sends, 0).post().unwrap();
    bench.finish();
    rig.assert_idle(&mut bench.peer.cq);
    assert_eq!(bench.qp().held_sends(), 1);
}
