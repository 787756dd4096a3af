//! Doorbell registers, of which a device has few.

use std::thread;

use mlx5_direct::{DoorbellKind, ErrorKind, QpBuilder, QueuePair, Rc};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs]:
    five_hundred_qps_fit_in_sixteen_pages on Emulator::new().uar_pages(16),
    qps_are_made_after_the_pages_have_run_out on Emulator::new().uar_pages(3),
    running_out_of_pages_is_named on Emulator::new().uar_pages(2),
    threads_lose_no_doorbell_on_one_register on Emulator::new().uar_pages(2),
);
cases!([direct]: a_qp_that_asks_for_blueflame_gets_a_register_of_its_own);

fn small(builder: QpBuilder<Rc>) -> QpBuilder<Rc> {
    builder.send_depth(1).recv_depth(0)
}

fn pages(rig: &Rig) -> usize {
    rig.nic().stats().objects.uars
}

fn assert_rings(rig: &Rig, qp: &mut QueuePair<Rc>, cq: &mut mlx5_direct::CompletionQueue) {
    let direct = rig.variant == Variant::Direct;
    assert_eq!(qp.doorbell(), if direct { DoorbellKind::BlueFlame } else { DoorbellKind::Verbs });
    qp.connect(&qp.address()).unwrap();
    qp.nop().signaled(1).post().unwrap();
    qp.ring();
    assert_eq!(ids(&take(cq, 1)), [1]);
}

fn five_hundred_qps_fit_in_sixteen_pages(rig: &Rig) {
    let mut cq = rig.cq(500);
    let mut qps = Vec::from_iter((0..500).map(|_| small(rig.pd.rc(&cq)).build().unwrap()));
    assert!(pages(rig) <= 8, "libmlx5 would take 9, and we took {}", pages(rig));
    qps.iter_mut().step_by(33).for_each(|qp| assert_rings(rig, qp, &mut cq));
}

fn qps_are_made_after_the_pages_have_run_out(rig: &Rig) {
    let mut cq = rig.cq(64);
    let registers = [(); 8].map(|()| rig.pd.blueflame_register());
    assert_eq!(pages(rig), 3);
    let insisting = [(); 8].map(|()| small(rig.pd.rc(&cq)).blueflame(true).build().unwrap());
    insisting.into_iter().for_each(|mut qp| assert_rings(rig, &mut qp, &mut cq));
    small(rig.pd.rc(&cq)).blueflame(false).build().unwrap();
    for register in &registers {
        small(rig.pd.rc(&cq)).build_sharing(register).unwrap();
    }
    if rig.variant == Variant::Direct {
        rig.pd.tag_matcher().build().unwrap().add_peer().unwrap();
    }
}

fn running_out_of_pages_is_named(rig: &Rig) {
    // Each context takes a page when it is opened.
    let (_second, third) = (rig.again(), rig.again());
    let kind = ErrorKind::OutOfMemory;
    let error = small(rig.pd.rc(rig.cq(1))).build().unwrap_err();
    assert!(!error.to_string().contains("MEMLOCK"), "{error}");
    assert_error(Err::<(), _>(error), kind, &["make a QP", "no UAR page left"]);
    assert_error(third.device.completion_queue(1), kind, &["make a CQ", "no UAR page left"]);
}

/// The emulator also reports copies that mix, or that take a half out of turn.
fn threads_lose_no_doorbell_on_one_register(rig: &Rig) {
    let _other_register = rig.pd.blueflame_register();
    let ends = [(); 3].map(|()| (rig.end::<Rc>(|qp| qp.max_inline(200)), rig.target(200)));
    thread::scope(|scope| {
        for (mut end, target) in ends {
            scope.spawn(move || {
                let address = end.address();
                end.connect(&address).unwrap();
                let bytes = pattern(end.qpn().into(), 2200);
                for first in (0..2000).step_by(50) {
                    for n in first..first + 50 {
                        end.write(target.remote()).inline(&bytes[n..][..200]).unwrap();
                        end.ring();
                    }
                    end.finish();
                    assert_eq!(bytes_at(&target, 0, 200), bytes[first + 49..][..200]);
                }
            });
        }
    });
}

fn a_qp_that_asks_for_blueflame_gets_a_register_of_its_own(rig: &Rig) {
    let cq = rig.cq(64);
    let build = |_| small(rig.pd.rc(&cq)).blueflame(true).build().unwrap();
    let qps = Vec::from_iter((0..39).map(build));
    // The context's own page, and 39 registers beside the one in reserve.
    assert_eq!(pages(rig), 1 + 20);
    drop(qps);
    let _qps = Vec::from_iter((0..39).map(build));
    assert_eq!(pages(rig), 1 + 20);
}
