//! Finding devices, and making queues of the size that was asked for.

use mlx5_direct::{Device, ErrorKind, LinkLayer, PortState, PostError, QpState, Rc, Route, Ud};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_device_tells_which_transports_it_has,
    a_listed_device_opens_by_name_and_has_an_active_port,
    a_missing_device_or_port_is_named_with_those_that_exist,
    a_qp_has_exactly_the_limits_that_were_asked_for,
    a_setting_above_a_limit_is_named,
    a_meaningless_setting_is_named,
    objects_of_different_parents_do_not_mix,
    a_qp_connects_once,
);
cases!([direct, verbs]:
    the_default_device_is_the_first_with_an_active_port on Emulator::new().devices(2),
    a_port_that_is_down_is_named_with_the_fix,
    the_default_inline_size_shrinks_to_what_the_device_allows on Emulator::new().max_wqe_size(256),
);
cases!([direct]:
    an_inline_size_above_the_device_limit_is_named on Emulator::new().max_wqe_size(256),
    a_bad_cqe_size_in_the_environment_is_named on Setup::env("MLX5_CQE_SIZE", "96"),
);
cases!([verbs]:
    inline_data_above_the_device_limit_is_sent_from_the_ring on Emulator::new().max_wqe_size(256),
);

fn a_listed_device_opens_by_name_and_has_an_active_port(rig: &Rig) {
    let (name, link_layer) = match rig.variant {
        Variant::SoftRoce => ("rxe0", LinkLayer::Ethernet),
        _ => ("mlx5_0", LinkLayer::InfiniBand),
    };
    assert_eq!(Device::list().unwrap(), [name]);
    let device = Device::open(name).unwrap();
    assert_eq!(device.info(), rig.device.info());
    assert!(device.has_atomics());

    let [port] = device.ports().unwrap().try_into().unwrap();
    assert_eq!((port.number, port.state, port.link_layer), (1, PortState::Active, link_layer));
    assert_eq!(port.active_mtu.bytes(), 4096);
    assert_eq!(port.needs_grh, link_layer == LinkLayer::Ethernet);
    assert_eq!(port.lid == 0, link_layer == LinkLayer::Ethernet);
}

fn a_missing_device_or_port_is_named_with_those_that_exist(rig: &Rig) {
    let name = &rig.device.info().name;
    assert_error(Device::open("mlx5_9"), ErrorKind::NotFound, &["mlx5_9", name]);
    for port in [0, 2] {
        let parts = [name, &format!("no port {port}"), "from 1 to 1"];
        assert_error(rig.device.port(port), ErrorKind::NotFound, &parts);
        let builder = rig.pd.rc(rig.cq(256)).route(Route::new().port(port));
        assert_error(builder.build(), ErrorKind::NotFound, &parts);
    }
}

fn a_qp_has_exactly_the_limits_that_were_asked_for(rig: &Rig) {
    let (mut a, mut b) =
        rig.rc(|qp| qp.send_depth(5).recv_depth(3).send_sges(6).recv_sges(7).max_inline(101));
    let limits = a.limits();
    assert_eq!((limits.send_depth, limits.recv_depth, limits.max_inline), (5, 3, 101));
    assert_eq!((limits.send_sges, limits.recv_sges), (6, 7));
    assert_eq!((a.send_free(), a.recv_free(), a.cq.available()), (5, 3, 1024 - 8));
    a.assert_reaches(&mut b);

    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(1).recv_depth(1).max_inline(0));
    (0..3).for_each(|_| a.assert_reaches(&mut b));
    assert_eq!(a.send().inline(b"x"), Err(PostError::InlineTooLong { len: 1, max: 0 }));
}

fn a_setting_above_a_limit_is_named(rig: &Rig) {
    let (cq, huge) = (rig.cq(1024), usize::MAX);
    let qp = || rig.pd.rc(&cq);
    for (setting, builder) in [
        ("send_depth", qp().send_depth(huge)),
        ("recv_depth", qp().recv_depth(huge)),
        ("send_sges", qp().send_sges(huge)),
        ("recv_sges", qp().recv_sges(huge)),
        ("max_inline", qp().max_inline(huge)),
        ("max_inline", qp().max_inline(1020)),
        ("send_depth", qp().max_inline(400).send_depth(1 << 14)),
        ("psn", qp().psn(1 << 24)),
        ("ack_timeout", qp().ack_timeout(32)),
        ("retries", qp().retries(8)),
        ("rnr_retries", qp().rnr_retries(8)),
        ("rnr_timer", qp().rnr_timer(32)),
        ("read_depth", qp().read_depth(u8::MAX)),
    ] {
        assert_error(builder.build(), ErrorKind::Limit, &[setting, "at most"]);
    }
    assert_error(rig.device.completion_queue(huge), ErrorKind::Limit, &["CQ's size"]);
    assert_error(rig.pd.srq(&cq).depth(huge).build(), ErrorKind::Limit, &["SRQ's depth"]);
    assert_error(rig.pd.srq(&cq).sges(huge).build(), ErrorKind::Limit, &["SGE count"]);
    assert_eq!(cq.available(), 1024);
}

fn a_meaningless_setting_is_named(rig: &Rig) {
    let (cq, kind) = (rig.cq(1024), ErrorKind::InvalidInput);
    assert_error(rig.pd.rc(&cq).send_depth(0).build(), kind, &["send_depth"]);
    assert_error(rig.pd.rc(&cq).read_depth(0).build(), kind, &["read_depth"]);
    assert_error(rig.pd.srq(&cq).depth(0).build(), kind, &["depth"]);
    assert_error(rig.device.completion_queue(0), kind, &["at least one entry"]);
    assert_error(rig.device.cq_builder().cqe_size(96).build(1), kind, &["64 or 128"]);
}

fn objects_of_different_parents_do_not_mix(rig: &Rig) {
    let (device, pd) = (rig.options().open().unwrap(), rig.device.protection_domain().unwrap());
    let (cq, foreign_cq) = (rig.cq(1024), device.completion_queue(1024).unwrap());
    let (srq, kind) = (pd.srq(&cq).build().unwrap(), ErrorKind::InvalidInput);

    assert_error(rig.pd.rc(&foreign_cq).build(), kind, &["another device"]);
    assert_error(rig.pd.rc(&cq).recv_cq(&foreign_cq).build(), kind, &["another device"]);
    assert_error(rig.pd.srq(&foreign_cq).build(), kind, &["another device"]);
    assert_error(rig.pd.rc(&cq).srq(&srq).build(), kind, &["another protection domain"]);
    assert_error(pd.rc(&cq).srq(&srq).recv_cq(rig.cq(1)).build(), kind, &["SRQ's CQ"]);
    let sharing = rig.pd.rc(&cq).build_sharing(&pd.blueflame_register());
    assert_error(sharing, kind, &["another protection domain"]);
    let channel = device.completion_channel().unwrap();
    assert_error(rig.device.cq_builder().channel(&channel).build(1), kind, &["another device"]);
    let drained = rig.end::<Rc>(|qp| qp).drain(&mut rig.cq(1), MOMENT, drop);
    assert_error(drained, kind, &["CQ that the QP's sends complete in"]);
}

fn a_qp_connects_once(rig: &Rig) {
    let (mut a, mut b) = (rig.end::<Rc>(|qp| qp), rig.end(|qp| qp));
    assert_eq!(a.state(), QpState::Unconnected);
    a.connect(&b.address().to_string().parse().unwrap()).unwrap();
    b.connect(&a.address()).unwrap();
    assert_error(a.connect(&b.address()), ErrorKind::WrongState, &["connected already"]);
    assert_eq!(a.state(), QpState::Ready);
    a.assert_reaches(&mut b);
}

fn the_default_device_is_the_first_with_an_active_port(rig: &Rig) {
    let default = || rig.options().open().unwrap().info().name.clone();
    let names = Device::list().unwrap();
    assert_eq!(default(), names[0]);
    let first: usize = names[0].trim_start_matches("mlx5_").parse().unwrap();
    rig.nic().link_down(first);
    assert_eq!(default(), names[1]);
    rig.nic().link_down(1 - first);
    assert_eq!(default(), names[0]);
}

fn a_port_that_is_down_is_named_with_the_fix(rig: &Rig) {
    rig.nic().link_down(0);
    let parts = ["port 1 of mlx5_0 is down", "cable"];
    assert_error(rig.pd.rc(rig.cq(256)).build(), ErrorKind::PortDown, &parts);
}

fn the_default_inline_size_shrinks_to_what_the_device_allows(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_sges(11));
    let message = pattern(0, a.limits().max_inline);
    // The ring of the verbs back end has room for any header.
    assert_eq!(message.len() < 64, rig.variant == Variant::Direct, "{:?}", a.limits());
    b.receive(0, rig.buffer(64)).unwrap();
    a.send().inline(&message).unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), message);
}

/// The limit is read from the error, and so is shown to be the true one.
fn an_inline_size_above_the_device_limit_is_named(rig: &Rig) {
    let limit = |error: mlx5_direct::Error| -> usize {
        assert_mentions(&error, &["max_inline is 220"]);
        let text = error.to_string();
        text.split_once("at most ").unwrap().1.split_once(':').unwrap().0.parse().unwrap()
    };
    let cq = rig.cq(256);
    let rc = limit(rig.pd.rc(&cq).max_inline(220).build().unwrap_err());
    let ud = limit(rig.pd.ud(&cq).max_inline(220).build().unwrap_err());
    assert!(ud < rc, "an address vector takes room: {ud} and {rc}");
    assert_error(rig.pd.rc(&cq).max_inline(rc + 1).build(), ErrorKind::Limit, &["max_inline"]);
    assert_error(rig.pd.ud(&cq).max_inline(ud + 1).build(), ErrorKind::Limit, &["max_inline"]);
    carries_inline_up_to(rig, rc, ud);
}

fn inline_data_above_the_device_limit_is_sent_from_the_ring(rig: &Rig) {
    carries_inline_up_to(rig, 220, 220);
}

fn carries_inline_up_to(rig: &Rig, rc: usize, ud: usize) {
    let too_long = |max| Err(PostError::InlineTooLong { len: max + 1, max });
    let (mut a, mut b) = rig.rc(|qp| qp.max_inline(rc));
    let mut datagrams = rig.end::<Ud>(|qp| qp.max_inline(ud));
    let to = datagrams.destination(&datagrams.address()).unwrap();
    let bytes = pattern(0, 256);

    assert_eq!(a.send().inline(&bytes[..=rc]), too_long(rc));
    assert_eq!(a.send().inline_pieces(&[&bytes[..rc], b"x"]), too_long(rc));
    assert_eq!(datagrams.send_to(&to).inline(&bytes[..=ud]), too_long(ud));
    assert_eq!(datagrams.send_to(&to).inline_pieces(&[&bytes[..ud], b"x"]), too_long(ud));
    for (rc, ud) in [(0, 0), (rc, ud)] {
        b.receive(0, rig.buffer(256)).unwrap();
        a.send().inline(&bytes[..rc]).unwrap();
        a.ring();
        assert_eq!(contents(&b.one()), bytes[..rc]);
        datagrams.receive(0, rig.buffer(300)).unwrap();
        datagrams.send_to(&to).inline(&bytes[..ud]).unwrap();
        datagrams.ring();
        assert_eq!(contents(&datagrams.one()), bytes[..ud]);
    }
}

fn a_bad_cqe_size_in_the_environment_is_named(rig: &Rig) {
    assert_mentions(rig.device.completion_queue(1).unwrap_err(), &["MLX5_CQE_SIZE", "64 or 128"]);
}

fn a_device_tells_which_transports_it_has(rig: &Rig) {
    use mlx5_direct::{Rc, Uc, Ud};
    let device = &rig.device;
    let has =
        [device.has_transport::<Rc>(), device.has_transport::<Uc>(), device.has_transport::<Ud>()];
    assert_eq!(has.map(Result::unwrap), [true; 3]);
}

#[test]
#[allow(unsafe_code)]
fn a_lack_of_descriptors_is_named_and_passes() {
    Setup::from(Emulator::new()).emulate(|_| {
        let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        // SAFETY: the pointer is to a live local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
        assert_eq!(Device::list().unwrap_err().raw_os_error(), Some(libc::EMFILE));
        let device = loop {
            match Device::open_default() {
                Ok(device) => break device,
                Err(error) => assert!(error.to_string().ends_with("`ulimit -n`"), "{error}"),
            }
            files.pop().unwrap();
        };
        assert_eq!(device.backend(), mlx5_direct::Backend::Direct);
        files.extend(std::iter::from_fn(|| std::fs::File::open("/").ok()));
        assert_mentions(device.completion_channel().unwrap_err(), &["out of file descriptors"]);
    });
}
