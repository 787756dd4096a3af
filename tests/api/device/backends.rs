//! Choosing a back end, missing libraries, and a provider that takes only part of a chain.

use mlx5_direct::{Backend, Device, ErrorKind, QpState, Status};
use mlx5_testkit::driver::application::limit_posts;
use mlx5_testkit::driver::*;

cases!([softroce]: another_vendor_s_device_gets_verbs_and_refuses_direct);
cases!([verbs, softroce]:
    verbs_needs_no_libmlx5 on Setup::lacking("libmlx5.so.1"),
    a_partly_posted_chain_fails_the_qp_and_completes_each_request_once,
    partly_posted_receives_fail_the_qp_and_come_back_once,
    receives_that_an_srq_s_provider_refuses_fail_alone,
);

const VARIABLE: &str = "MLX5_DIRECT_BACKEND";

fn choice(options: mlx5_direct::DeviceOptions) -> (Backend, String) {
    let device = options.open().unwrap();
    (device.backend(), device.backend_reason().to_owned())
}

#[test]
fn the_variable_chooses_unless_the_program_does() {
    for (value, expected, reason) in [
        ("", Backend::Direct, "libmlx5"),
        ("auto", Backend::Direct, "libmlx5"),
        ("direct", Backend::Direct, "libmlx5"),
        ("verbs", Backend::Verbs, VARIABLE),
        (" Verbs\n", Backend::Verbs, VARIABLE),
    ] {
        Setup::env(VARIABLE, value).emulate(|_| {
            let (backend, why) = choice(Device::options());
            assert_eq!(backend, expected);
            assert_mentions(why, &[reason]);
            assert_eq!(choice(Device::options().backend(Backend::Direct)).0, Backend::Direct);
            let forced = choice(Device::options().backend(Backend::Verbs));
            assert_eq!(forced, (Backend::Verbs, "the program asks for verbs".to_owned()));
        });
    }
}

#[test]
fn an_unknown_back_end_in_the_variable_is_named() {
    Setup::env(VARIABLE, "fast").emulate(|_| {
        let parts = ["\"fast\"", "direct or verbs", VARIABLE];
        assert_error(Device::open_default(), ErrorKind::InvalidInput, &parts);
    });
}

#[test]
fn wqe_signatures_rule_out_the_direct_path() {
    Setup::env("MLX5_QP_SIGNATURE", "1").emulate(|_| {
        let (backend, why) = choice(Device::options());
        assert_eq!(backend, Backend::Verbs);
        assert_mentions(why, &["MLX5_QP_SIGNATURE"]);
    });
}

#[test]
fn a_missing_libibverbs_is_named_with_its_package() {
    Setup::lacking("libibverbs.so.1").emulate(|_| {
        let parts = ["libibverbs", "apt install libibverbs1"];
        assert_error(Device::list(), ErrorKind::MissingLibrary, &parts);
        assert_error(Device::open_default(), ErrorKind::MissingLibrary, &parts);
    });
}

fn another_vendor_s_device_gets_verbs_and_refuses_direct(rig: &Rig) {
    assert_mentions(rig.device.backend_reason(), &["rxe0 is not an mlx5 device"]);
    let forced = Device::options().backend(Backend::Direct).open();
    assert_error(forced, ErrorKind::Unsupported, &["rxe0", "only verbs"]);
}

fn verbs_needs_no_libmlx5(rig: &Rig) {
    let (backend, why) = choice(Device::options());
    assert_eq!(backend, Backend::Verbs);
    assert_mentions(why, &["cannot load libmlx5"]);
    let forced = Device::options().backend(Backend::Direct).open();
    assert_error(forced, ErrorKind::MissingLibrary, &["ibverbs-providers"]);
    let (mut a, mut b) = rig.rc(|qp| qp);
    a.assert_reaches(&mut b);
}

fn a_partly_posted_chain_fails_the_qp_and_completes_each_request_once(rig: &Rig) {
    let target = rig.target(8);
    // The last two stop in the first and in the second call of a long batch.
    for (count, taken) in [(5, 0), (5, 2), (100, 63), (100, 70)] {
        limit_posts(&rig.device, taken);
        let (mut a, mut b) = rig.rc(|qp| qp);
        for (id, buffer) in (0..).zip(rig.pd.buffers(count, 8).unwrap()) {
            a.write(target.remote()).id(id).buffer(buffer).unwrap();
        }
        a.ring();
        assert_eq!(a.state(), QpState::Failed);
        let error = a.check().unwrap_err();
        assert_eq!(error.failure().map(|failure| failure.id()), Some(taken.into()));
        assert_mentions(error, &["verbs refused it", "os error 12"]);

        for (id, completion) in (0..).zip(a.take(count)) {
            assert_eq!((completion.id(), completion.buffer().is_some()), (id.into(), true));
            match (id.cmp(&taken), status(&completion)) {
                (std::cmp::Ordering::Less, None) => {}
                (std::cmp::Ordering::Equal, status) => assert_eq!(status, Some(Status::General)),
                (_, status) => assert_eq!(status, Some(Status::Flushed)),
            }
        }
        rig.assert_idle(&mut a.cq);

        limit_posts(&rig.device, u32::MAX);
        a.reset().unwrap();
        b.reset().unwrap();
        connect(&mut a, &mut b);
        a.assert_reaches(&mut b);
    }
}

fn partly_posted_receives_fail_the_qp_and_come_back_once(rig: &Rig) {
    limit_posts(&rig.device, 1);
    let (mut a, _b) = rig.rc(|qp| qp);
    a.refill((0..).zip(rig.pd.buffers(3, 8).unwrap())).unwrap();
    assert_eq!(a.check().unwrap_err().failure().unwrap().id(), 1);
    let (flushed, back) = (Some(Status::Flushed), a.take(3));
    assert_eq!(outcomes(&back), [(0, flushed), (1, Some(Status::General)), (2, flushed)]);
    assert!(back.iter().all(|completion| completion.buffer().is_some()));
    rig.assert_idle(&mut a.cq);
}

fn receives_that_an_srq_s_provider_refuses_fail_alone(rig: &Rig) {
    limit_posts(&rig.device, 1);
    let mut cq = rig.cq(256);
    let mut srq = rig.pd.srq(&cq).depth(3).build().unwrap();
    let mut qp = looped(rig.pd.rc(&cq).srq(&srq));
    srq.refill((0..).zip(rig.pd.buffers(3, 8).unwrap())).unwrap();
    assert_eq!(outcomes(&take(&mut cq, 2)), [1, 2].map(|id| (id, Some(Status::General))));

    limit_posts(&rig.device, u32::MAX);
    for id in 0..10 {
        srq.receive(id + 1, rig.buffer(8)).unwrap();
        qp.send().inline(&[id as u8]).unwrap();
        qp.ring();
        let got = one(&mut cq);
        assert_eq!((got.id(), contents(&got)), (id, vec![id as u8]));
    }
}
