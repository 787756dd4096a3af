//! BlueFlame against the 8-byte doorbell, as the emulator counts them.

use mlx5_direct::{DoorbellKind, PostError, QueuePair, Rc, SharedRegister};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct]:
    a_lone_small_wqe_takes_blueflame_and_all_else_the_plain_doorbell,
    blueflame_can_be_turned_off,
    without_write_combining_every_doorbell_is_plain = every_doorbell_is_plain
        on Emulator::new().write_combining(false),
    mlx5_shut_up_bf_makes_every_doorbell_plain = every_doorbell_is_plain
        on Setup::env("MLX5_SHUT_UP_BF", "1"),
    qps_that_share_a_register_take_its_halves_in_turn,
    a_reset_keeps_the_register_s_half,
    a_sharer_without_blueflame_leaves_the_halves_alone,
);
cases!([direct, verbs, softroce]:
    nothing_leaves_before_the_ring,
    a_shared_register_rings_only_its_own_qps,
);

/// Rings on a paused NIC, and returns how many BlueFlame and plain doorbells it then saw.
fn doorbells(rig: &Rig, ring: impl FnOnce()) -> (u64, u64) {
    rig.nic().pause();
    let before = rig.nic().stats();
    ring();
    rig.nic().run_until_idle();
    let after = rig.nic().stats();
    let blueflame = after.blueflame_doorbells - before.blueflame_doorbells;
    (blueflame, after.plain_doorbells - before.plain_doorbells)
}

const BLUEFLAME: (u64, u64) = (1, 0);
const PLAIN: (u64, u64) = (0, 1);

/// Writes messages of these lengths under one doorbell, and checks that they arrive.
fn write(rig: &Rig, end: &mut End<Rc>, lens: &[usize]) -> (u64, u64) {
    let (target, bytes) = (rig.target(512), pattern(lens[0] as u64, 512));
    for &len in lens {
        end.write(target.remote()).signaled(0).inline(&bytes[..len]).unwrap();
    }
    let seen = doorbells(rig, || end.ring());
    assert_eq!(ids(&end.take(lens.len())).len(), lens.len());
    assert_eq!(bytes_at(&target, 0, lens[0]), bytes[..lens[0]]);
    seen
}

fn a_lone_small_wqe_takes_blueflame_and_all_else_the_plain_doorbell(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.send_depth(2).max_inline(400));
    assert_eq!(a.doorbell(), DoorbellKind::BlueFlame);
    // 220 bytes fill the register's 256. The rounds move each size across the ring's end.
    for _ in 0..16 {
        for len in [0, 28, 29, 150, 220] {
            assert_eq!(write(rig, &mut a, &[len]), BLUEFLAME, "{len} bytes");
        }
        assert_eq!(write(rig, &mut a, &[221]), PLAIN);
        assert_eq!(write(rig, &mut a, &[8, 29]), PLAIN);
        assert_eq!(write(rig, &mut a, &[8]), BLUEFLAME);
    }
    assert_eq!(doorbells(rig, || a.ring()), (0, 0));
}

fn blueflame_can_be_turned_off(rig: &Rig) {
    assert_plain(rig, rig.rc(|qp| qp.blueflame(false)));
}

fn every_doorbell_is_plain(rig: &Rig) {
    assert_plain(rig, rig.rc(|qp| qp));
    let (cq, register) = (rig.cq(256), rig.pd.blueflame_register());
    assert_eq!(rig.pd.rc(&cq).build_sharing(&register).unwrap().doorbell(), DoorbellKind::Plain);
}

fn assert_plain(rig: &Rig, (mut a, _b): (End<Rc>, End<Rc>)) {
    assert_eq!(a.doorbell(), DoorbellKind::Plain);
    (1..4).for_each(|len| assert_eq!(write(rig, &mut a, &[len]), PLAIN));
}

/// The emulator reports a violation if a half is used out of turn.
fn qps_that_share_a_register_take_its_halves_in_turn(rig: &Rig) {
    let (mut cq, mut register, target) = (rig.cq(1024), rig.pd.blueflame_register(), rig.target(8));
    let pages = rig.nic().stats().objects.uars;
    let build = |_| {
        let builder = rig.pd.rc(&cq).send_depth(8).recv_depth(0);
        let mut qp = builder.build_sharing(&register).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp
    };
    let mut qps: Vec<QueuePair<Rc, SharedRegister>> = (0..40).map(build).collect();
    assert_eq!(rig.nic().stats().objects.uars, pages);
    for id in 0..100 {
        let qp = &mut qps[id as usize * id as usize % 40];
        assert_eq!(qp.doorbell(), DoorbellKind::BlueFlame);
        qp.write(target.remote()).signaled(id).inline(&id.to_ne_bytes()).unwrap();
        assert_eq!(doorbells(rig, || qp.ring_on(&mut register).unwrap()), BLUEFLAME);
        assert_eq!((ids(&take(&mut cq, 1)), target.load_acquire(0)), (vec![id], Ok(id)));
    }
}

fn a_sharer_without_blueflame_leaves_the_halves_alone(rig: &Rig) {
    let (cq, mut register) = (rig.cq(512), rig.pd.blueflame_register());
    let build = |on| rig.pd.rc(&cq).blueflame(on).build_sharing(&register).unwrap();
    let [mut with, mut without] = [true, false].map(build);
    connect(&mut with, &mut without);
    for _ in 0..3 {
        with.nop().post().unwrap();
        assert_eq!(doorbells(rig, || with.ring_on(&mut register).unwrap()), BLUEFLAME);
        without.nop().post().unwrap();
        assert_eq!(doorbells(rig, || without.ring_on(&mut register).unwrap()), PLAIN);
    }
}

fn a_reset_keeps_the_register_s_half(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    for _ in 0..3 {
        assert_eq!(write(rig, &mut a, &[8]), BLUEFLAME);
        a.reset().unwrap();
        b.reset().unwrap();
        connect(&mut a, &mut b);
    }
}

fn nothing_leaves_before_the_ring(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    assert_eq!(a.doorbell() == DoorbellKind::Verbs, rig.variant != Variant::Direct);
    a.write(target.remote()).signaled(1).inline(&[1; 8]).unwrap();
    rig.assert_idle(&mut a.cq);
    assert_eq!(target.load_acquire(0), Ok(0));
    a.ring();
    a.ring();
    assert_eq!((ids(&a.take(1)), a.send_counters().doorbells), (vec![1], 1));
}

fn a_shared_register_rings_only_its_own_qps(rig: &Rig) {
    let (mut cq, target) = (rig.cq(512), rig.target(8));
    let (mut register, mut other) = (rig.pd.blueflame_register(), rig.pd.blueflame_register());
    let [mut a, mut b] = [(); 2].map(|()| rig.pd.rc(&cq).build_sharing(&register).unwrap());
    connect(&mut a, &mut b);
    a.write(target.remote()).id(1).buffer(rig.filled(b"from a")).unwrap();
    b.write(target.remote().at(6)).id(2).buffer(rig.filled(b"&b")).unwrap();

    assert_eq!(a.ring_on(&mut other), Err(PostError::WrongRegister));
    assert_eq!(a.signal_tail_on(&mut other), Err(PostError::WrongRegister));
    assert!(a.drain_on(&mut other, &mut cq, MOMENT, drop).is_err());
    rig.assert_idle(&mut cq);

    let mut done = Vec::new();
    a.drain_on(&mut register, &mut cq, PATIENCE, |completion| done.push(completion)).unwrap();
    b.signal_tail_on(&mut register).unwrap();
    done.push(one(&mut cq));
    assert_eq!((ids(&done), bytes_at(&target, 0, 8)), (vec![1, 2], b"from a&b".to_vec()));
}
