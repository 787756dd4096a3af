//! Many chains: counters that wrap, and no allocation.

use mlx5_direct::cross_channel::{Calc, Operand};
use mlx5_direct::{CompletionQueue, Region, Shared};
use mlx5_testkit::driver::*;

use super::{Bench, DEPTH, numbers};

on_both_engines!(chains_do_not_allocate);

mod wrap {
    use super::*;
    cases!([direct, verbs]: host = every_counter_wraps);
    cases!([direct]: nic = every_counter_wraps on crate::offloads::cross_channel::granting());
}

#[track_caller]
fn consume(cq: &mut CompletionQueue, cqes: u64) {
    eventually(|| {
        while cq.poll(|completion| assert!(completion.result().is_ok(), "{completion:?}")) > 0 {}
        (cq.counters().cqes == cqes).then_some(())
    });
}

/// Receives `batch` empty messages, and then writes `start + 3` to the peer, in a WQE of two blocks
/// after `batch - 1` of one. Every request has a step of its own.
fn run_batch(bench: &mut Bench, region: &mut Region<Shared>, start: u64, batch: u64) {
    let Bench { manager, qpn, steps, sends, receives, peer, .. } = bench;
    let (end, result) = (start + batch, region.remote().at(32));
    region.write(0, &Operand::from(start).to_bytes()).unwrap();
    let mut qp = manager.qp(*qpn).unwrap();
    (0..batch).for_each(|id| qp.receive_empty(id).unwrap());
    (1..batch).for_each(|_| qp.write(result).empty().unwrap());
    qp.calc(Calc::AddIntegers, region, &[0, 16, 16, 16]).write(result).unwrap();

    let chain = manager.chain().enable_receives(*qpn, batch as usize).wait(&*receives, end);
    (0..batch).fold(chain, |chain, _| chain.enable_sends(*qpn, 1)).post().unwrap();
    (0..batch).for_each(|_| peer.send().empty().unwrap());
    peer.qp.drain(&mut peer.cq, PATIENCE, drop).unwrap();
    manager.drain(steps, PATIENCE, drop).unwrap();
    consume(sends, end);
    consume(receives, end);
    let mut bytes = [0; Operand::BYTES];
    region.read(32, &mut bytes).unwrap();
    assert_eq!(Operand::from_bytes(bytes).to_u64(), start + 3);
}

fn chains_do_not_allocate(rig: &Rig) {
    const BATCH: u64 = DEPTH as u64 / 2;
    let (mut bench, mut region) = (Bench::new(rig), numbers(rig, &[1u64.into(); 3]));
    let before = heap::allocations();
    (0..5).for_each(|round| run_batch(&mut bench, &mut region, round * BATCH, BATCH));
    assert_eq!(heap::allocations(), before);
}

fn every_counter_wraps(rig: &Rig) {
    const BATCH: u64 = 1000;
    let (mut bench, mut region) = (Bench::with_depth(rig, 1024), numbers(rig, &[1u64.into(); 3]));
    (0..67).for_each(|round| run_batch(&mut bench, &mut region, round * BATCH, BATCH));
    assert!(bench.manager.management_qp().send_counters().completed > 1 << 16);
    assert_eq!([&bench.steps, &bench.sends].map(|cq| cq.counters().strays), [0; 2]);
}
