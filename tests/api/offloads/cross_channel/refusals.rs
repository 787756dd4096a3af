//! Bad input, which changes nothing.

use mlx5_direct::cross_channel::{Calc, Manager};
use mlx5_direct::{ErrorKind, PostError};
use mlx5_testkit::driver::*;

use super::{Bench, DEPTH, SGES, numbers};

on_both_engines!(a_chain_is_taken_whole_or_not_at_all, a_bad_calc_is_refused);
cases!([direct, verbs, softroce]: an_unfit_qp_is_refused);
cases!([direct]: scatter_to_cqe_is_refused, a_compressed_cq_is_refused);

fn a_chain_is_taken_whole_or_not_at_all(rig: &Rig) {
    let (mut bench, foreign) = (Bench::new(rig), rig.again().cq(1));
    let qpn = bench.qpn;
    bench.peer.receive_empty(7).unwrap();
    bench.qp().send().empty().unwrap();
    let Bench { manager, sends, .. } = &mut bench;
    let own = manager.management_qp().qpn();

    let refused = manager.chain().enable_sends(qpn, 1).enable_sends(qpn, 1).post();
    assert_eq!(refused, Err(PostError::NotHeld { count: 1, held: 0 }));
    let refused = manager.chain().enable_sends(qpn, 1).enable_receives(qpn, usize::MAX).post();
    assert_eq!(refused, Err(PostError::NotHeld { count: usize::MAX, held: 0 }));
    let refused = manager.chain().enable_sends(qpn, 1).enable_sends(own, 0).post();
    assert_eq!(refused, Err(PostError::NotManaged { qpn: own }));
    assert_eq!(manager.qp(own).unwrap_err(), PostError::NotManaged { qpn: own });
    assert_mentions(manager.chain().signaled(1).post().unwrap_err(), &["no step"]);
    assert_mentions(manager.chain().wait(&foreign, 0).post().unwrap_err(), &["own Device"]);
    assert_mentions(manager.chain().wait(&*sends, (1 << 23) + 1).post().unwrap_err(), &["2^23"]);

    let long = |manager: &mut Manager, waits| {
        (0..waits)
            .fold(manager.chain(), |chain, _| chain.wait(&*sends, 0))
            .enable_sends(qpn, 1)
            .post()
    };
    assert_eq!(long(manager, DEPTH), Err(PostError::ChainTooLong));
    manager.chain().wait(&*sends, 0).post().unwrap();
    assert_eq!(long(manager, DEPTH - 1), Err(PostError::Full));
    assert_error(manager.drain(sends, MOMENT, drop), ErrorKind::InvalidInput, &["management QP"]);
    bench.finish();
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);

    bench.manager.chain().post().unwrap();
    let chain = bench.manager.chain().enable_sends(qpn, 1);
    chain.wait(&bench.sends, 1 << 23).signaled(1).post().unwrap();
    assert_eq!(ids(&bench.peer.take(1)), [7]);
    bench.settle();
    rig.assert_idle(&mut bench.steps);
}

fn a_bad_calc_is_refused(rig: &Rig) {
    let (mut bench, region) = (Bench::new(rig), numbers(rig, &[1u64.into(); 2]));
    let (foreign, mut qp) = (rig.again().target(16), bench.qp());
    let mut send =
        |region, offsets: &[usize]| qp.calc(Calc::Or, region, offsets).send().unwrap_err();
    assert_mentions(send(&region, &[]), &["at least one operand"]);
    assert_mentions(send(&region, &[0, 8]), &["16-byte boundary"]);
    assert_eq!(send(&region, &[32]), PostError::OutOfBounds { len: 16, room: 0 });
    assert!(matches!(send(&region, &[usize::MAX & !15]), PostError::OutOfBounds { .. }));
    assert!(matches!(send(&region, &[0; 64]), PostError::TooManySges { count: 64, max: SGES.. }));
    assert_eq!(send(&foreign, &[0]), PostError::WrongDomain);
    let short = qp.calc(Calc::Or, &region, &[0]).write(region.remote().at(17));
    assert_eq!(short, Err(PostError::OutOfBounds { len: 16, room: 15 }));
    assert_eq!(qp.receive_into(0, foreign.sink(..).unwrap()), Err(PostError::WrongDomain));
    assert_eq!((qp.held_sends(), qp.held_receives()), (0, 0));

    (0..DEPTH).for_each(|_| qp.calc(Calc::Or, &region, &[0]).send().unwrap());
    assert_eq!(qp.calc(Calc::Or, &region, &[0]).send(), Err(PostError::Full));
}

fn an_unfit_qp_is_refused(rig: &Rig) {
    let (mut bench, other, cq) = (Bench::new(rig), rig.again(), rig.cq(1024));
    let busy = || {
        let mut qp = looped(rig.pd.rc(&cq));
        qp.receive_empty(0).unwrap();
        qp
    };
    assert_error(Manager::new(busy()), ErrorKind::InvalidInput, &["1 request(s) outstanding"]);
    assert_error(bench.manager.manage(busy()), ErrorKind::InvalidInput, &["outstanding"]);
    let mut halved = rig.pd.rc(&cq).build().unwrap();
    let receives = halved.take_receive_queue();
    assert_error(bench.manager.manage(halved), ErrorKind::InvalidInput, &["restore it"]);
    drop(receives);
    let mut failed = rig.pd.rc(&cq).build().unwrap();
    failed.abort().unwrap();
    assert_error(bench.manager.manage(failed), ErrorKind::Failed, &["reset it"]);
    let foreign = other.pd.rc(other.cq(256)).build().unwrap();
    assert_error(bench.manager.manage(foreign), ErrorKind::InvalidInput, &["another device"]);

    let deaf = bench.manager.manage(rig.pd.rc(&cq).recv_depth(0).build().unwrap()).unwrap();
    let refused = bench.manager.chain().enable_receives(deaf, 0).post();
    assert_mentions(refused.unwrap_err(), &["no receive queue"]);
}

fn scatter_to_cqe_is_refused(rig: &Rig) {
    let qp = rig.pd.rc(rig.cq(256)).scatter_to_cqe(true).build().unwrap();
    assert_error(Bench::new(rig).manager.manage(qp), ErrorKind::InvalidInput, &["scatter-to-CQE"]);
}

fn a_compressed_cq_is_refused(rig: &Rig) {
    let cq = rig.device.cq_builder().compressed().build(64).unwrap();
    let refused = Bench::new(rig).manager.chain().wait(&cq, 0).post();
    assert_mentions(refused.unwrap_err(), &["compressed"]);
}
