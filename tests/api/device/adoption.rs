//! Driving objects that plain C made, and leaving them alive.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use mlx5_direct::{
    Access, Address, CompletionChannel, CompletionQueue, Dc, Device, DoorbellKind, ErrorKind,
    Memory, PostError, ProtectionDomain, QpState, QueuePair, Rc, Status, Wait,
};
use mlx5_testkit::driver::application::{Application, State, query_path};
use mlx5_testkit::driver::*;

use crate::cq::completions::{SMALL, assert_canary, canary};

cases!([direct, verbs, softroce]:
    a_qp_is_adopted_fresh_initialised_or_connected,
    an_adopted_region_is_a_source_a_sink_and_a_target,
    an_adopted_srq_goes_round,
    small_messages_reach_memory_that_has_an_iova,
    small_replies_reach_the_buffers_of_an_adopted_qp,
    dropping_an_adopted_qp_stops_it_and_gives_its_buffers_back,
    our_own_queues_work_on_adopted_parents,
    an_object_that_does_not_match_is_refused_and_left_alone,
    raw_handles_to_our_objects_can_be_adopted,
    a_header_before_a_full_list_is_sent_or_refused_but_never_fatal,
);
cases!([direct]:
    a_reply_inside_a_cqe_may_outlive_its_region_qp_and_domain,
    an_adopted_ah_leads_to_a_dc_target,
    small_replies_reach_the_buffers_of_an_adopted_qp_in_large_cqes =
        small_replies_reach_the_buffers_of_an_adopted_qp on Setup::env("MLX5_CQE_SIZE", "128"),
);

struct Adopted {
    device: Device,
    pd: ProtectionDomain,
    channel: CompletionChannel,
    cq: CompletionQueue,
}

impl Adopted {
    fn qp(&self, app: &Application) -> QueuePair<Rc> {
        // SAFETY: the QP is fresh, and `with` closes it only after this is gone.
        unsafe { self.pd.rc(&self.cq).adopt(app.qp) }.unwrap()
    }
}

/// Runs `body` on a new application's objects, which must all survive it.
fn with(rig: &Rig, srq: bool, state: State, body: impl FnOnce(&Application, &mut Adopted)) {
    adopt(rig, Application::open(rig, srq, false, state), body);
}

/// As [`with`], for a connected QP with `sq_sig_all`, whose replies may arrive inside CQEs.
fn signalling_all(rig: &Rig, body: impl FnOnce(&Application, &mut Adopted)) {
    adopt(rig, Application::open(rig, false, true, State::ReadyToSend), body);
}

fn adopt(rig: &Rig, app: Application, body: impl FnOnce(&Application, &mut Adopted)) {
    // SAFETY: the objects are fresh, and are closed only after these are gone.
    let mut adopted = unsafe {
        let device = rig.options().adopt(app.context).unwrap();
        let pd = device.adopt_protection_domain(app.pd).unwrap();
        let channel = device.adopt_completion_channel(app.channel).unwrap();
        let cq = device.cq_builder().channel(&channel).adopt(app.cq).unwrap();
        Adopted { device, pd, channel, cq }
    };
    assert_eq!(adopted.device.backend(), rig.device.backend());
    assert_eq!(
        (adopted.device.as_raw(), adopted.cq.as_raw()),
        (app.context.as_ptr(), app.cq.as_ptr())
    );
    body(&app, &mut adopted);
    drop(adopted);
    app.close();
}

/// Sends enough to take both rings round, and sleeps until each message has come.
fn echo(qp: &mut QueuePair<Rc>, Adopted { pd, channel, cq, .. }: &mut Adopted) {
    let mut buffer = pd.buffer(64).unwrap();
    for n in 0..100 {
        qp.receive(n.into(), buffer).unwrap();
        qp.send().inline(&[n; 32]).unwrap();
        qp.ring();
        let mut received = None;
        while received.is_none() || qp.send_free() == 0 {
            assert!(channel.wait(&mut [cq], Wait::up_to(PATIENCE)).unwrap());
            cq.poll(|completion| assert!(received.replace(completion).is_none()));
        }
        let received = received.unwrap();
        assert_eq!((received.id(), contents(&received)), (n.into(), vec![n; 32]));
        buffer = received.into_buffer().unwrap();
    }
    assert_eq!(cq.counters().strays, 0);
}

fn a_qp_is_adopted_fresh_initialised_or_connected(rig: &Rig) {
    for state in [State::Reset, State::Init, State::ReadyToSend] {
        with(rig, false, state, |app, adopted| {
            let mut qp = adopted.qp(app);
            let limits = qp.limits();
            assert!(limits.send_depth >= 16 && limits.recv_depth >= 16 && limits.max_inline >= 32);
            assert_ne!(qp.doorbell(), DoorbellKind::BlueFlame, "its register may be shared");
            if state == State::ReadyToSend {
                assert_eq!((qp.state(), qp.address().mtu().bytes()), (QpState::Ready, 1024));
            } else {
                qp.connect(&qp.address()).unwrap();
            }
            echo(&mut qp, adopted);
        });
    }
}

fn an_adopted_region_is_a_source_a_sink_and_a_target(rig: &Rig) {
    with(rig, false, State::ReadyToSend, |app, adopted| {
        // SAFETY: the MR outlives this, and its memory is read only after the requests have ended.
        let region =
            unsafe { adopted.pd.adopt_region(app.mr, app.memory.addr().get() as u64) }.unwrap();
        let (mut theirs, mut ours) =
            (adopted.qp(app), looped(adopted.pd.rc(&adopted.cq).send_depth(8).recv_depth(0)));
        assert_eq!((region.len(), region.as_raw()), (4096, app.mr.as_ptr()));

        theirs.write(region.remote()).inline(b"ab").unwrap();
        theirs.write(region.remote().at(2)).gather(&[region.slice(..2).unwrap()]).unwrap();
        theirs.drain(&mut adopted.cq, PATIENCE, drop).unwrap();
        if rig.variant == Variant::Direct {
            // Its reply could come inside a CQE, and the CPU may be unable to copy that there.
            let refused = theirs.read(region.remote()).scatter(&[region.sink(4..8).unwrap()]);
            assert!(matches!(refused, Err(PostError::Unsupported(_))), "{refused:?}");
        }
        ours.read(region.remote()).scatter(&[region.sink(4..8).unwrap()]).unwrap();
        ours.drain(&mut adopted.cq, PATIENCE, drop).unwrap();
        // SAFETY: the memory has 4096 bytes, and no request is outstanding.
        assert_eq!(unsafe { app.memory.cast::<[u8; 8]>().read() }, *b"abababab");
    });
}

/// libmlx5 copies a small message to the address in its SGE, so that must not be the iova.
fn small_messages_reach_memory_that_has_an_iova(rig: &Rig) {
    for has_srq in [false, true] {
        with(rig, has_srq, State::ReadyToSend, |app, Adopted { pd, cq, .. }| {
            let memory = || Memory::zeroed(64).unwrap().with_iova(1 << 62);
            let region = pd.shared(memory(), Access::REMOTE_READ).unwrap();
            let mut buffers = pd.buffers_in(memory(), 32).unwrap();
            // SAFETY: the queues are fresh, and `with` closes them only after these are gone.
            let mut srq = app.srq.map(|srq| unsafe { pd.srq(&*cq).adopt(srq) }.unwrap());
            let builder = srq.iter().fold(pd.rc(&*cq), |builder, srq| builder.srq(srq));
            // SAFETY: as above.
            let mut qp = unsafe { builder.adopt(app.qp) }.unwrap();
            let (buffer, sink) = (buffers.remove(1), region.sink(8..16).unwrap());
            match &mut srq {
                Some(srq) => (srq.receive(1, buffer).unwrap(), srq.receive_into(2, sink).unwrap()),
                None => (qp.receive(1, buffer).unwrap(), qp.receive_into(2, sink).unwrap()),
            };
            let mut next = |qp: &mut QueuePair<Rc>, id| {
                qp.ring();
                eventually(|| cq.poll_one().filter(|completion| completion.id() == id))
            };
            qp.send().inline(b"buffer").unwrap();
            assert_eq!(contents(&next(&mut qp, 1)), b"buffer");
            qp.send().inline(b"region").unwrap();
            assert_eq!(next(&mut qp, 2).result(), Ok(6));
            let read = qp.read(region.remote().at(8)).signaled(3);
            read.into_buffer(buffers.remove(0), 6).unwrap();
            assert_eq!(contents(&next(&mut qp, 3)), b"region");
        });
    }
}

fn an_adopted_srq_goes_round(rig: &Rig) {
    with(rig, true, State::ReadyToSend, |app, Adopted { pd, cq, .. }| {
        // SAFETY: both are fresh, and are closed only after these are gone.
        let (mut srq, mut qp) = unsafe {
            let srq = pd.srq(&*cq).adopt(app.srq.unwrap()).unwrap();
            let qp = pd.rc(&*cq).srq(&srq).adopt(app.qp).unwrap();
            (srq, qp)
        };
        let depth = srq.depth();
        assert!(depth >= 16);
        assert_eq!(srq.refill((0..).zip(pd.buffers(depth, 8).unwrap())).unwrap(), depth);
        for n in 0..150 {
            qp.send().signaled(0).inline(&[n]).unwrap();
            qp.ring();
            let got = take(cq, 2).into_iter().find(|c| c.operation().is_receive()).unwrap();
            assert_eq!((got.id(), contents(&got)), (u64::from(n) % depth as u64, vec![n]));
            srq.receive(got.id(), got.into_buffer().unwrap()).unwrap();
        }
    });
}

fn small_replies_reach_the_buffers_of_an_adopted_qp(rig: &Rig) {
    signalling_all(rig, |app, adopted| {
        let (mut qp, Adopted { pd, cq, .. }) = (adopted.qp(app), adopted);
        let bytes = pattern(0, 256);
        let access = mlx5_direct::Access::REMOTE_READ | mlx5_direct::Access::REMOTE_ATOMIC;
        let region = pd.shared(bytes.clone(), access).unwrap();
        let canary = || canary(pd.buffer(128).unwrap());
        for len in SMALL {
            qp.read(region.remote()).into_buffer(canary(), len).unwrap();
            qp.read(region.remote())
                .signaled(0)
                .scatter(&[region.sink(128..128 + len).unwrap()])
                .unwrap();
            qp.ring();
            assert_canary(take(cq, 2).remove(0), &bytes[..len]);
            assert_eq!(
                bytes_at(&region, 128, len + 1),
                [&bytes[..len], &[bytes[128 + len]]].concat()
            );

            qp.receive(0, canary()).unwrap();
            qp.send().gather(&[region.slice(..len).unwrap()]).unwrap();
            qp.ring();
            let mut both = take(cq, 2);
            both.retain(|completion| completion.operation().is_receive());
            assert_canary(both.remove(0), &bytes[..len]);
        }
        qp.fetch_add(region.remote(), 1).into_buffer(canary()).unwrap();
        qp.ring();
        assert_canary(one(cq), &bytes[..8]);
        if rig.variant == Variant::Direct {
            let sizes = if cq.cqe_size() == 64 { 2 } else { 4 };
            assert_eq!(rig.nic().stats().scattered_cqes, 3 * sizes);
        }
    });
}

fn dropping_an_adopted_qp_stops_it_and_gives_its_buffers_back(rig: &Rig) {
    with(rig, false, State::ReadyToSend, |app, adopted| {
        let mut qp = adopted.qp(app);
        qp.receive(1, adopted.pd.buffer(8).unwrap()).unwrap();
        drop(qp);
        assert_eq!(outcomes(&take(&mut adopted.cq, 1)), [(1, Some(Status::Flushed))]);

        // It has been reset, and so is fresh again.
        let mut qp = adopted.qp(app);
        assert_eq!(query_path(&qp).state, State::Init as u32);
        qp.connect(&qp.address()).unwrap();
        echo(&mut qp, adopted);
    });
}

fn our_own_queues_work_on_adopted_parents(rig: &Rig) {
    with(rig, false, State::Reset, |_, adopted| {
        echo(&mut looped(adopted.pd.rc(&adopted.cq).send_depth(8).recv_depth(8)), adopted);
    });
}

fn an_object_that_does_not_match_is_refused_and_left_alone(rig: &Rig) {
    let kind = ErrorKind::InvalidInput;
    // SAFETY: the objects are fresh, and each is refused.
    with(rig, true, State::ReadyToReceive, |app, Adopted { pd, cq, .. }| unsafe {
        assert_error(rig.device.adopt_protection_domain(app.pd), kind, &["another context"]);
        assert_error(rig.device.cq_builder().adopt(app.cq), kind, &["another context"]);
        assert_error(rig.pd.adopt_region(app.mr, 0), kind, &["another PD"]);
        assert_error(rig.pd.srq(rig.cq(256)).adopt(app.srq.unwrap()), kind, &["another context"]);
        assert_error(rig.pd.rc(rig.cq(256)).adopt(app.qp), kind, &["context"]);
        assert_error(pd.ud(&*cq).adopt(app.qp), kind, &["transport"]);
        assert_error(
            pd.rc(pd.device().completion_queue(1).unwrap()).adopt(app.qp),
            kind,
            &["send CQ"],
        );
        assert_error(pd.rc(&*cq).adopt(app.qp), kind, &["SRQ"]);
        let srq = pd.srq(&*cq).adopt(app.srq.unwrap()).unwrap();
        app.fail();
        assert_error(
            pd.rc(&*cq).srq(&srq).adopt(app.qp),
            ErrorKind::WrongState,
            &["RESET, INIT, RTR or RTS"],
        );
    });
}

fn raw_handles_to_our_objects_can_be_adopted(rig: &Rig) {
    let (raw, target) = (|handle| NonNull::new(handle).unwrap(), rig.target(8));
    // SAFETY: the originals outlive these.
    let remote = unsafe {
        let device = rig.options().adopt(raw(rig.device.as_raw())).unwrap();
        let pd = device.adopt_protection_domain(raw(rig.pd.as_raw())).unwrap();
        pd.adopt_region(raw(target.as_raw()), target.iova()).unwrap().remote()
    };
    assert_eq!(remote, target.remote());
    let (mut a, _b) = rig.rc(|qp| qp);
    a.write(remote).inline(b"alive").unwrap();
    a.finish();
    assert_eq!(bytes_at(&target, 0, 5), b"alive");
}

fn a_reply_inside_a_cqe_may_outlive_its_region_qp_and_domain(rig: &Rig) {
    signalling_all(rig, |app, Adopted { device, cq, .. }| {
        // SAFETY: as in `with`. This is the only handle of this adoption, so it can be dropped.
        let (pd, mut qp) = unsafe {
            let pd = device.adopt_protection_domain(app.pd).unwrap();
            (pd.clone(), pd.rc(&cq).adopt(app.qp).unwrap())
        };
        let memory = mlx5_direct::Memory::zeroed(16).unwrap();
        let region = pd.shared(memory, mlx5_direct::Access::REMOTE_READ).unwrap();
        qp.read(region.remote()).signaled(1).scatter(&[region.sink(8..).unwrap()]).unwrap();
        qp.ring();
        rig.settle();
        drop((region, qp, pd));
        assert_eq!((one(cq).result(), rig.nic().stats().scattered_cqes), (Ok(8), 1));
    });
}

fn a_header_before_a_full_list_is_sent_or_refused_but_never_fatal(rig: &Rig) {
    with(rig, false, State::ReadyToSend, |app, adopted| {
        let (mut qp, Adopted { pd, cq, .. }) = (adopted.qp(app), adopted);
        let (count, payload) = (qp.limits().send_sges, pd.frozen(vec![7], Default::default()));
        let payload = payload.unwrap();
        let mut list = vec![payload.slice(..).unwrap(); count];
        qp.receive(0, pd.buffer(64).unwrap()).unwrap();
        if rig.variant != Variant::Direct {
            let refusal = PostError::TooManySges { count, max: count - 1 };
            assert_eq!(qp.send().header(b"h").gather(&list), Err(refusal));
            list.pop();
        }
        qp.send().header(b"h").gather(&list).unwrap();
        qp.ring();
        assert_eq!(one(cq).result(), Ok(1 + list.len()));
    });
}

fn an_adopted_ah_leads_to_a_dc_target(rig: &Rig) {
    let (mut initiator, server, memory) =
        (rig.end::<Dc>(|qp| qp), DcServer::new(rig), rig.target(8));
    let (original, address) = (server.destination(&initiator), server.target.address());
    let (ah, other) = (NonNull::new(original.as_raw()).unwrap(), rig.again());
    let target = Address::new(address.qpn(), 0).with_dc_key(address.dc_key());
    // SAFETY: the AH outlives the one destination that is made.
    let (to, foreign) = unsafe {
        let foreign = other.end::<Dc>(|qp| qp).adopt_destination(ah, &target);
        (initiator.adopt_destination(ah, &target).unwrap(), foreign)
    };
    assert_error(foreign, ErrorKind::InvalidInput, &["another context"]);
    initiator.to(&to).write(memory.remote()).inline(b"adopted").unwrap();
    initiator.finish();
    assert_eq!(bytes_at(&memory, 0, 7), b"adopted");
}
