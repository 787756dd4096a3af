//! Dropping anything, in any order, with work in flight.

use mlx5_direct::{Access, Memory, Rc, Status, Wait};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    an_unconnected_qp_and_its_parents_drop_in_every_order,
    a_cq_that_has_taken_an_event_and_its_parents_drop_in_every_order,
    everything_drops_in_every_order_with_work_in_flight,
    a_dropped_qp_s_requests_come_out_of_the_cq,
    a_qp_outlives_its_cq_and_frees_its_buffers,
    children_keep_their_parents_alive,
    a_message_that_was_acknowledged_survives_its_receiver_s_drop,
);
cases!([direct, verbs]:
    stale_cqes_never_reach_a_reused_qp_number on Emulator::new().pedantic(true).reuse_qp_numbers(true),
    dropping_does_not_wait_for_a_silent_peer,
);

fn an_unconnected_qp_and_its_parents_drop_in_every_order(rig: &Rig) {
    in_every_order(|| {
        let device = rig.options().open().unwrap();
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(16).unwrap());
        let qp = pd.rc(&cq).send_depth(8).recv_depth(8).build().unwrap();
        [Box::new(device), Box::new(pd), Box::new(cq), Box::new(qp)]
    });
}

fn a_cq_that_has_taken_an_event_and_its_parents_drop_in_every_order(rig: &Rig) {
    in_every_order(|| {
        let (pd, mut channel) =
            (rig.device.protection_domain().unwrap(), rig.device.completion_channel().unwrap());
        let mut cq = rig.device.cq_builder().channel(&channel).build(16).unwrap();
        let mut qp = looped(pd.rc(&cq).send_depth(8).recv_depth(8));
        // The first event is taken, and the second is left in the channel.
        for taken in [true, false] {
            assert!(cq.arm(Default::default()).unwrap());
            qp.nop().signaled(0).post().unwrap();
            qp.ring();
            assert!(is_readable(std::os::fd::AsFd::as_fd(&channel), PATIENCE));
            if taken {
                channel.acknowledge().unwrap();
                assert!(channel.wait(&mut [&mut cq], Wait::up_to(PATIENCE)).unwrap());
                one(&mut cq);
            }
        }
        [Box::new(channel), Box::new(pd), Box::new(cq), Box::new(qp)]
    });
}

fn everything_drops_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let (pd, cq) = (rig.device.protection_domain().unwrap(), rig.cq(32));
        let mut pool = pd.pool(64).chunk(8).build().unwrap();
        let mut srq = pd.srq(&cq).depth(4).build().unwrap();
        let mut qp = looped(pd.rc(&cq).srq(&srq).send_depth(8));
        let region = pd.shared(Memory::zeroed(64).unwrap(), Access::REMOTE_READ).unwrap();
        srq.refill_from(&mut pool, 2).unwrap();
        qp.read(region.remote()).scatter(&[region.sink(..8).unwrap()]).unwrap();
        // The last of these finds no receive, and stays in flight.
        (0..3).for_each(|_| qp.send().gather(&[region.slice(..).unwrap()]).unwrap());
        qp.ring();
        qp.send().buffer(pool.get().unwrap()).unwrap();
        [Box::new((pd, pool)), Box::new(cq), Box::new(srq), Box::new(qp), Box::new(region)]
    });
}

fn a_dropped_qp_s_requests_come_out_of_the_cq(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    b.receive_empty(0).unwrap();
    a.write(target.remote()).immediate(0).signaled(1).buffer(rig.filled(b"done")).unwrap();
    a.send().id(2).buffer(rig.filled(b"stuck")).unwrap();
    a.ring();
    b.one();
    rig.settle();
    a.send().id(3).buffer(rig.filled(b"not rung")).unwrap();
    let End { qp, mut cq } = a;
    drop(qp);

    let (done, flushed) = (take(&mut cq, 3), Some(Status::Flushed));
    assert_eq!(outcomes(&done), [(1, None), (2, flushed), (3, flushed)]);
    let back: Vec<_> = done.iter().map(|completion| &completion.buffer().unwrap()[..]).collect();
    assert_eq!(back, [&b"done"[..], b"stuck", b"not rung"]);
    rig.assert_idle(&mut cq);
}

fn a_qp_outlives_its_cq_and_frees_its_buffers(rig: &Rig) {
    let ((End { mut qp, cq }, mut b), mut pool) =
        (rig.rc(|qp| qp), rig.pd.pool(8).chunk(2).build().unwrap());
    qp.refill_from(&mut pool, 1).unwrap();
    drop(cq);
    b.receive_empty(1).unwrap();
    qp.send().signaled(0).buffer(pool.get().unwrap()).unwrap();
    qp.ring();
    assert_eq!((ids(&b.take(1)), pool.stats().free), (vec![1], 0));
    drop(qp);
    assert_eq!(pool.stats().free, 2);
}

fn children_keep_their_parents_alive(rig: &Rig) {
    let (mut end, mut buffers) = {
        let device = rig.options().open().unwrap();
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
        (End { qp: looped(pd.rc(&cq)), cq }, pd.buffers(1, 8).unwrap())
    };
    end.receive(0, buffers.remove(0)).unwrap();
    end.send().inline(b"alive").unwrap();
    end.ring();
    assert_eq!(contents(&end.one()), b"alive");
}

/// The receiver goes while messages are pouring in.
fn a_message_that_was_acknowledged_survives_its_receiver_s_drop(rig: &Rig) {
    for _ in 0..10 {
        let (mut a, End { mut qp, mut cq }) = rig.rc(|qp| qp.send_depth(400).recv_depth(400));
        (0..400).for_each(|id| qp.receive_empty(id).unwrap());
        (0..400).for_each(|id| a.send().signaled(id).empty().unwrap());
        a.ring();
        drop(qp);
        rig.settle();
        a.abort().unwrap();
        let succeeded = |all: Vec<_>| all.iter().filter(|c| status(c).is_none()).count();
        let (acknowledged, received) = (succeeded(a.take(400)), succeeded(take(&mut cq, 400)));
        assert!(acknowledged <= received, "{acknowledged} acknowledged, {received} received");
    }
}

fn stale_cqes_never_reach_a_reused_qp_number(rig: &Rig) {
    let (mut cq, target) = (rig.cq(1024), rig.target(8));
    let make = || looped(rig.pd.rc(&cq).send_depth(4).recv_depth(4));
    let mut qp = make();
    let qpn = qp.qpn();
    // Each generation leaves one CQE of each direction behind, and one receive without a CQE.
    for generation in 0..3 {
        (0..2).for_each(|n| qp.receive(10 * generation + n, rig.buffer(8)).unwrap());
        qp.send().signaled(10 * generation + 2).buffer(rig.filled(&[generation as u8])).unwrap();
        qp.ring();
        rig.settle();
        drop(qp);
        qp = make();
        assert_eq!(qp.qpn(), qpn);
    }
    rig.nic().pause();
    qp.receive(30, rig.buffer(8)).unwrap();
    qp.write(target.remote()).signaled(32).buffer(rig.filled(b"flying")).unwrap();
    qp.ring();

    let old = take(&mut cq, 9);
    for (generation, old) in (0..).zip(old.chunks(3)) {
        let mut seen = outcomes(old);
        seen.sort_by_key(|&(id, _)| id);
        let id = 10 * generation;
        assert_eq!(seen, [(id, None), (id + 1, Some(Status::Flushed)), (id + 2, None)]);
    }
    assert_eq!(cq.poll(drop), 0, "a buffer came back while the device had it");
    assert_eq!((qp.send_outstanding(), qp.recv_outstanding(), qp.check().is_ok()), (1, 1, true));
    rig.nic().resume();
    assert_eq!(ids(&take(&mut cq, 1)), [32]);
    rig.assert_idle(&mut cq);
}

fn dropping_does_not_wait_for_a_silent_peer(rig: &Rig) {
    let mut a = rig.end::<Rc>(|qp| qp.ack_timeout(0));
    let b = rig.end::<Rc>(|qp| qp);
    a.connect(&b.address()).unwrap();
    a.send().id(1).buffer(rig.filled(b"for ever")).unwrap();
    a.ring();
    rig.nic().advance(std::time::Duration::from_secs(60));
    rig.assert_idle(&mut a.cq);
    let End { qp, mut cq } = a;
    drop(qp);
    assert_eq!(outcomes(&take(&mut cq, 1)), [(1, Some(Status::Flushed))]);
}

/// Each kind of object holds on to a megabyte of heap, which must all be freed.
#[test]
fn an_unplugged_device_gives_all_memory_back() {
    use mlx5_direct::{Access, Backend, Device, Layout};
    const LEN: usize = 1 << 20;
    let run = |backend, device| {
        let pd = Device::options().name(device).backend(backend).open().unwrap();
        let pd = pd.protection_domain().unwrap();
        let region = || pd.shared(vec![0; LEN], Access::WINDOWS).unwrap();
        let buffer = || pd.buffers_in(vec![0; LEN], LEN).unwrap().remove(0);
        let cq = pd.device().completion_queue(256).unwrap();
        let (mut srq, mut window) = (pd.srq(&cq).depth(4).build().unwrap(), pd.window().unwrap());
        let builder = || pd.rc(&cq).send_depth(8).recv_depth(4);
        let mut qp = looped(builder().windows());
        let mut all: Vec<Box<dyn std::any::Any>> = vec![Box::new((region(), buffer()))];
        srq.receive(0, buffer()).unwrap();
        qp.receive(0, buffer()).unwrap();
        qp.bind(&mut window, region().piece(..).unwrap(), Access::REMOTE_READ).post().unwrap();
        qp.send().gather(&[region().slice(..8).unwrap()]).unwrap();
        if backend == Backend::Direct {
            let (mut qp, mut key) =
                (looped(builder().indirect_keys(1)), pd.indirect_key(1).unwrap());
            let region = region();
            let layout = Layout::alias(region.piece(..).unwrap(), 0);
            qp.map(&mut key, layout, Access::REMOTE_READ).post().unwrap();
            all.push(Box::new((qp, key, pd.dc_target(&srq).build().unwrap())));
        }
        all.push(Box::new(looped(builder().srq(&srq))));
        all.push(Box::new((qp, srq, window, cq)));
        all
    };
    mlx5_emulator::Emulator::new().pedantic(true).devices(2).test(|nic| {
        for (index, backend, name) in
            [(0, Backend::Direct, "mlx5_0"), (1, Backend::Verbs, "mlx5_1")]
        {
            let before = heap::bytes();
            let all = run(backend, name);
            nic.unplug(index);
            drop(all);
            assert!(heap::bytes() - before < LEN as isize / 2, "on {backend}");
        }
    });
}
