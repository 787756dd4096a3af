//! A device that stops, dies or is unplugged, and so writes no more CQEs.

use std::time::Duration;

use mlx5_direct::cross_channel::Manager;
use mlx5_direct::{Device, ErrorKind, Ethernet, Feature, Rc, Status, Ud, Wait};
use mlx5_emulator::{Emulator, Nic};
use mlx5_testkit::driver::*;

const FOR_EVER: Duration = Duration::MAX;
/// Too short for the case below, if each drop were to wait for a second.
const TIME_LIMIT: Duration = Duration::from_secs(50);

cases!([direct, verbs]:
    many_qps_on_an_srq_drop_while_the_device_is_stopped on Emulator::new().timeout(TIME_LIMIT),
    a_dead_device_ends_every_wait on ethernet(),
    an_unplugged_device_ends_every_wait on ethernet().destroy_after_unplug(true),
    so_does_one_that_refuses_to_destroy = an_unplugged_device_ends_every_wait on ethernet(),
);

fn many_qps_on_an_srq_drop_while_the_device_is_stopped(rig: &Rig) {
    let mut cq = rig.cq(256);
    let mut srq = rig.pd.srq(&cq).depth(4).build().unwrap();
    (0..4).for_each(|id| srq.receive(id, rig.buffer(8)).unwrap());
    let member = || looped(rig.pd.rc(&cq).srq(&srq).send_depth(2).blueflame(false));
    let (qps, mut last) = ((0..64).map(|_| member()).collect::<Vec<_>>(), member());
    rig.nic().pause();
    drop(qps);
    rig.nic().resume();
    rig.assert_idle(&mut cq);
    for id in 0..4 {
        last.send().inline(b"x").unwrap();
        let mut received = Vec::new();
        last.drain(&mut cq, PATIENCE, |completion| received.push(completion)).unwrap();
        received.extend(take(&mut cq, 1 - received.len()));
        assert_eq!(ids(&received), [id]);
    }
}

fn a_dead_device_ends_every_wait(rig: &Rig) {
    ends_every_wait(&rig.second(), Nic::kill_device);
    assert_mentions(Device::open("mlx5_1").unwrap_err(), &["has failed"]);
}

fn an_unplugged_device_ends_every_wait(rig: &Rig) {
    ends_every_wait(&rig.second(), Nic::unplug);
}

fn ends_every_wait(rig: &Rig, end: fn(&Nic, usize)) {
    let mut channel = rig.device.completion_channel().unwrap();
    let mut cq = rig.device.cq_builder().channel(&channel).build(256).unwrap();
    let mut srq = rig.pd.srq(&cq).depth(4).build().unwrap();
    let (mut qp, mut datagrams) = (looped(rig.pd.rc(&cq).srq(&srq)), rig.end::<Ud>(|qp| qp));
    let (mut unconnected, mut steps) = (rig.end::<Rc>(|qp| qp), rig.cq(256));
    let mut manager = Manager::new(rig.pd.rc(&steps).build().unwrap()).unwrap();
    manager.chain().wait(&cq, 1).post().unwrap();
    let mut frames = rig.end::<Ethernet>(|qp| qp);
    let target = (rig.variant == Variant::Direct).then(|| rig.pd.dc_target(&srq).build().unwrap());
    rig.nic().pause();
    frames.receive(4, rig.buffer(64)).unwrap();
    srq.receive(1, rig.buffer(8)).unwrap();
    datagrams.receive(2, rig.buffer(64)).unwrap();
    qp.send().id(3).buffer(rig.filled(b"x")).unwrap();
    qp.ring();
    end(rig.nic(), 1);
    rig.nic().resume();

    let parts = ["failed", "removed"];
    assert_mentions(channel.wait(&mut [&mut cq], Wait::up_to(FOR_EVER)).unwrap_err(), &parts);
    let mut back = Vec::new();
    let drained = qp.drain(&mut cq, FOR_EVER, |completion| back.push(completion));
    assert_error(drained, ErrorKind::Failed, &parts);
    assert_error(manager.drain(&mut steps, FOR_EVER, drop), ErrorKind::Failed, &parts);

    assert_mentions(unconnected.connect(&qp.address()).unwrap_err(), &parts);
    assert_mentions(datagrams.reset().unwrap_err(), &parts);
    assert!(Feature::ALL.iter().all(|&feature| !rig.device.has(feature)));
    drop((qp, target, srq));
    back.extend([one(&mut cq), datagrams.one()]);
    frames.abort().unwrap();
    back.push(frames.one());
    back.retain(|completion| completion.buffer().is_some());
    assert_eq!(outcomes(&back), [3, 1, 2, 4].map(|id| (id, Some(Status::Flushed))));
}
