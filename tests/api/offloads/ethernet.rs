//! Raw Ethernet: every way to send a frame, and what its receiver is told.

use mlx5_direct::{
    Checksums, Completion, ErrorKind, Ethernet, Flow, FlowRule, PostError, QpBuilder, QpState,
    Status,
};
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

cases!([direct, verbs]:
    a_frame_arrives_unchanged_in_every_form on ethernet(),
    the_l2_header_is_inline_in_every_form = a_frame_arrives_unchanged_in_every_form on ethernet().inline_headers(true),
    the_receiver_is_told_which_checksums_are_right on ethernet(),
    a_frame_that_is_too_long_for_the_link_is_lost on ethernet(),
    a_context_hears_itself_only_with_self_loopback on ethernet(),
    frames_go_in_chains on ethernet(),
    bad_frames_are_refused on ethernet(),
    a_frame_that_finds_no_receive_is_lost on ethernet(),
    a_short_receive_fails_the_qp_and_a_reset_keeps_its_rule on ethernet(),
    a_bad_key_fails_the_sender_which_recovers on ethernet(),
    a_dropped_qp_gives_back_what_it_had_received on ethernet(),
    everything_drops_in_every_order_with_work_in_flight on ethernet(),
);
cases!([direct]:
    tso_cuts_a_packet_into_frames on ethernet(),
    bad_packets_for_tso_are_refused on ethernet(),
    one_wqe_carries_many_frames on ethernet(),
    bad_batches_are_refused on ethernet(),
);

/// Takes every frame that reaches the second device.
pub(super) struct Listener<'a> {
    pub(super) end: End<Ethernet>,
    _rule: FlowRule,
    pub(super) rig: Rig<'a>,
}

impl<'a> Listener<'a> {
    pub(super) fn new(near: &Rig<'a>) -> Self {
        let rig = near.second();
        let end = rig.end::<Ethernet>(|qp| qp);
        Self { _rule: end.steer(Flow::matching()).unwrap(), end, rig }
    }

    /// Runs `send`, and returns the `count` frames that it must cause.
    #[track_caller]
    fn hear(&mut self, count: usize, send: impl FnOnce()) -> Vec<Completion> {
        self.end.refill((0..).zip(self.rig.pd.buffers(count, 1600).unwrap())).unwrap();
        send();
        self.end.take(count)
    }
}

fn sender(rig: &Rig, tune: impl Fn(QpBuilder<Ethernet>) -> QpBuilder<Ethernet>) -> End<Ethernet> {
    rig.end(|qp| tune(qp.recv_depth(0)))
}

fn a_frame_arrives_unchanged_in_every_form(rig: &Rig) {
    let (mut a, mut far) =
        (sender(rig, |qp| qp.send_depth(6).send_sges(2).max_inline(200)), Listener::new(rig));
    assert_eq!(a.state(), QpState::Ready);
    // The header and the inline data break at every place in a short ring.
    for len in (18..=200).step_by(7).chain([19, 30, 31, 200]) {
        let frame = pattern(len as u64, len);
        let (region, cut) = (rig.frozen(&frame), 18.max(len / 2));
        let mut list = rig.filled(&frame[..cut]);
        list.link(rig.filled(&frame[cut..]));
        let padded = rig.frozen(&[&[0; 3][..], &frame, &[0; 5]].concat());
        let got = far.hear(6, || {
            a.send_frame().frozen(&padded, 3..3 + len).unwrap();
            a.send_frame().inline(&frame).unwrap();
            a.send_frame().id(1).buffer(rig.filled(&frame)).unwrap();
            a.send_frame().id(2).buffer(list).unwrap();
            a.send_frame().header(&frame[..cut]).gather(&[region.slice(cut..).unwrap()]).unwrap();
            a.send_frame().id(3).header(&frame[..18]).buffer(rig.filled(&frame[18..])).unwrap();
            let sent = a.finish();
            assert_eq!(ids(&sent), [1, 2, 3]);
            assert_eq!((contents(&sent[0]), contents(&sent[1])), (frame.clone(), frame.clone()));
            assert!(sent.iter().all(|sent| sent.result() == Ok(len)), "{sent:?}");
        });
        for got in got {
            assert_eq!(
                (got.result(), got.qpn(), &contents(&got)),
                (Ok(len), far.end.qpn(), &frame)
            );
            assert_eq!((got.sender(), got.immediate()), (None, None));
        }
    }
}

fn the_receiver_is_told_which_checksums_are_right(rig: &Rig) {
    let (mut a, mut far) = (sender(rig, |qp| qp), Listener::new(rig));
    for kind in Frame::kinds() {
        let mut echo = |frame: &[u8], offload: bool| {
            let request = a.send_frame();
            if offload { request.checksums() } else { request }.buffer(rig.filled(frame)).unwrap();
            far.hear(1, || drop(a.finish())).remove(0)
        };
        let unfilled = kind.with(&pattern(1, 101));
        let filled = echo(&unfilled, true);
        let mut corrupted = contents(&filled);
        assert_eq!(kind.payload(&corrupted), kind.payload(&unfilled));
        *corrupted.last_mut().unwrap() ^= 1;
        let verdicts =
            [filled, echo(&corrupted, false), echo(&unfilled, false)].map(|got| got.checksums());

        let (both, ip, none) = (Checksums::all(), Checksums::IP, Checksums::empty());
        let expected = match (rig.variant, kind.is_ipv6) {
            (Variant::Direct, false) => [both, ip, none],
            (Variant::Direct, true) => [both, ip, ip],
            (_, false) => [both, none, none],
            (_, true) => [none; 3],
        };
        assert_eq!(verdicts, expected, "{kind:?}");
    }
}

fn tso_cuts_a_packet_into_frames(rig: &Rig) {
    let (mut a, mut far) =
        (sender(rig, |qp| qp.tso().send_depth(3).send_sges(2)), Listener::new(rig));
    let kinds =
        [Frame::TCP, Frame { is_ipv6: true, ..Frame::TCP }, Frame { vlan: Some(5), ..Frame::TCP }];
    for (len, mss) in [(1, 1400), (1400, 1400), (1401, 1400), (60_000, 1400), (100, 1), (5000, 999)]
    {
        for kind in kinds {
            let (headers, payload) = (kind.headers(len), pattern(len as u64, len));
            let mut list = rig.filled(&payload[..len / 3]);
            list.link(rig.filled(&payload[len / 3..]));
            let got = far.hear(len.div_ceil(mss), || {
                a.send_segmented(&headers, mss as u16).buffer(list).unwrap();
                a.finish();
            });
            assert!(
                got.iter().map(|got| kind.payload(got.buffer().unwrap())).eq(payload.chunks(mss))
            );
            assert!(got.iter().all(|got| got.checksums() == Checksums::all()));
        }
    }
    rig.assert_idle(&mut far.end.cq);
}

fn a_context_hears_itself_only_with_self_loopback(rig: &Rig) {
    let mut a = sender(rig, |qp| qp);
    let (mut deaf, mut open) = (rig.end::<Ethernet>(|qp| qp), rig.end(QpBuilder::self_loopback));
    let _rules = [&deaf, &open].map(|end| end.steer(Flow::sniffer()).unwrap());
    deaf.receive(0, rig.buffer(60)).unwrap();
    // Unicast, and then multicast.
    for frame in [[2; 60], [1; 60]] {
        open.receive(0, rig.buffer(60)).unwrap();
        a.send_frame().inline(&frame).unwrap();
        a.finish();
        assert_eq!(contents(&open.one()), frame);
    }
    rig.assert_idle(&mut deaf.cq);
}

fn frames_go_in_chains(rig: &Rig) {
    let (mut a, mut far) = (sender(rig, |qp| qp), Listener::new(rig));
    let mut post = |first: &[u8], second: &[u8]| {
        a.chain(|chain| {
            chain.send_frame().inline(first)?;
            chain.send_frame().buffer(rig.filled(second))
        })
    };
    assert_mentions(post(&[1; 60], &[2; 17]).unwrap_err(), &["18 bytes"]);
    post(&[3; 60], &[4; 60]).unwrap();
    assert!(far.hear(2, || drop(a.finish())).iter().map(contents).eq([[3; 60], [4; 60]]));
    assert_eq!(rig.nic().stats().frames, 2);
}

fn bad_frames_are_refused(rig: &Rig) {
    let (mut a, long) = (sender(rig, |qp| qp.max_inline(100)), vec![0; (1 << 16) + 20]);
    let payload = || rig.filled(b"payload");
    assert_mentions(a.send_frame().inline(&long[..17]).unwrap_err(), &["18 bytes"]);
    let region = rig.frozen(&long[..60]);
    assert_mentions(a.send_frame().frozen(&region, 43..).unwrap_err(), &["18 bytes"]);
    let beyond = a.send_frame().frozen(&region, 1..61);
    assert_eq!(beyond, Err(PostError::OutOfBounds { len: 60, room: 59 }));
    assert_eq!(
        a.send_frame().inline(&long[..101]),
        Err(PostError::InlineTooLong { len: 101, max: 100 })
    );
    for (result, complaint) in [
        (a.send_frame().buffer(rig.filled(&long[..17])), "18 bytes"),
        (a.send_frame().header(&long[..17]).buffer(payload()), "18 bytes"),
        (a.send_frame().header(&long[..101]).buffer(payload()), "limit of 100"),
        (a.send_frame().header(&long).buffer(payload()), "limit of 100"),
    ] {
        let refused = result.expect_err(complaint);
        assert_mentions(&refused, &[complaint]);
        assert!(refused.into_buffer().is_some());
    }
    assert_eq!(a.send_outstanding(), 0);
    let builder = rig.pd.ethernet(&a.cq);
    let srq = rig.pd.srq(&a.cq).build().unwrap();
    assert_error(builder.srq(&srq).build(), ErrorKind::InvalidInput, &["raw Ethernet", "SRQ"]);
}

fn bad_packets_for_tso_are_refused(rig: &Rig) {
    let (mut a, most) = (sender(rig, |qp| qp.tso().max_inline(100)), 256 << 10);
    for (headers, mss, len, complaint) in [
        (17, 1, 1, "18 bytes"),
        (101, 1, 1, "limit of 100"),
        (54, 0, 1, "MSS"),
        (54, 1400, most + 1, "262144"),
    ] {
        let refused =
            a.send_segmented(&vec![0; headers], mss).buffer(rig.filled(&vec![0; len])).unwrap_err();
        assert_mentions(&refused, &[complaint]);
        assert!(refused.into_buffer().is_some());
    }
    a.chain(|chain| {
        chain.send_segmented(&Frame::TCP.headers(0), 1024).buffer(rig.filled(&vec![0; most - 1024]))
    })
    .unwrap();
    a.finish();
    assert_eq!(rig.nic().stats().frames, 255);
}

fn a_frame_that_is_too_long_for_the_link_is_lost(rig: &Rig) {
    let (mut a, mut far) = (sender(rig, |qp| qp), Listener::new(rig));
    far.end.receive(0, far.rig.buffer(10_000)).unwrap();
    [9019, 9018]
        .into_iter()
        .for_each(|len| a.send_frame().buffer(rig.filled(&pattern(1, len))).unwrap());
    a.finish();
    assert_eq!(contents(&far.end.one()), pattern(1, 9018));
}

fn a_frame_that_finds_no_receive_is_lost(rig: &Rig) {
    let (mut a, mut far) = (sender(rig, |qp| qp), Listener::new(rig));
    let mut send = |byte| {
        a.send_frame().inline(&[byte; 60]).unwrap();
        a.finish();
    };
    send(1);
    assert_eq!(contents(&far.hear(1, || send(2))[0]), [2; 60]);
}

fn a_short_receive_fails_the_qp_and_a_reset_keeps_its_rule(rig: &Rig) {
    let (mut a, mut far) = (sender(rig, |qp| qp), Listener::new(rig));
    let mut send = || {
        a.send_frame().inline(&[1; 60]).unwrap();
        a.finish();
    };
    far.end.refill([(1, far.rig.buffer(59)), (2, far.rig.buffer(60))]).unwrap();
    send();
    let failed = far.end.take(2);
    assert_eq!(outcomes(&failed), [(1, Some(Status::LocalLength)), (2, Some(Status::Flushed))]);
    assert_eq!((failed[0].qpn(), far.end.state()), (far.end.qpn(), QpState::Failed));
    far.end.reset().unwrap();
    assert_eq!(contents(&far.hear(1, send)[0]), [1; 60]);
}

#[allow(unsafe_code)]
fn a_bad_key_fails_the_sender_which_recovers(rig: &Rig) {
    let (mut a, mut far, frame) = (sender(rig, |qp| qp), Listener::new(rig), [1; 60]);
    let stale = mlx5_direct::Sge::new(8, 8, 0x7777);
    // SAFETY: no region has this key, so the device reads nothing.
    unsafe { a.send_frame().id(1).header(&frame).gather_raw(&[stale]) }.unwrap();
    a.send_frame().id(2).buffer(rig.filled(&frame)).unwrap();
    a.ring();
    assert_eq!(
        outcomes(&a.take(2)),
        [(1, Some(Status::LocalProtection)), (2, Some(Status::Flushed))]
    );
    a.reset().unwrap();
    a.send_frame().inline(&frame).unwrap();
    assert_eq!(contents(&far.hear(1, || drop(a.finish()))[0]), frame);
}

fn a_dropped_qp_gives_back_what_it_had_received(rig: &Rig) {
    let (mut a, Listener { end: End { mut qp, mut cq }, _rule, rig: far }) =
        (sender(rig, |qp| qp), Listener::new(rig));
    qp.refill([(1, far.buffer(60)), (2, far.buffer(60))]).unwrap();
    a.send_frame().inline(&[1; 60]).unwrap();
    a.finish();
    // The rule outlives the QP, but may no longer fill its buffers.
    drop(qp);
    a.send_frame().inline(&[2; 60]).unwrap();
    a.finish();
    let back = take(&mut cq, 2);
    assert_eq!(
        (outcomes(&back), contents(&back[0])),
        (vec![(1, None), (2, Some(Status::Flushed))], vec![1; 60])
    );
    rig.assert_idle(&mut cq);
}

fn everything_drops_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let (pd, cq) = (rig.device.protection_domain().unwrap(), rig.cq(256));
        let mut qp = pd.ethernet(&cq).self_loopback().build().unwrap();
        let rule = qp.steer(Flow::sniffer()).unwrap();
        qp.refill((0..).zip(pd.buffers(4, 64).unwrap())).unwrap();
        (0..2).for_each(|_| qp.send_frame().inline(&[0; 60]).unwrap());
        qp.ring();
        [Box::new(pd), Box::new(cq), Box::new(qp), Box::new(rule)]
    });
}

fn one_wqe_carries_many_frames(rig: &Rig) {
    let mut a = sender(rig, |qp| qp.multi_packet().send_depth(3).send_sges(8).max_inline(600));
    let mut far = Listener::new(rig);
    for count in (1..=8).cycle().take(20) {
        let frames: Vec<_> =
            (0..count).map(|n| Frame::UDP.with(&pattern(n as u64, 3 * n))).collect();
        let regions: Vec<_> = frames.iter().map(|frame| rig.frozen(frame)).collect();
        let mut list = rig.filled(&frames[0]);
        frames[1..].iter().for_each(|frame| list.link(rig.filled(frame)));
        let before = rig.nic().stats().wqes;
        let got = far.hear(3 * count, || {
            a.send_frames().inline(&frames.iter().map(Vec::as_slice).collect::<Vec<_>>()).unwrap();
            a.send_frames()
                .slices(&regions.iter().map(|region| region.slice(..).unwrap()).collect::<Vec<_>>())
                .unwrap();
            a.send_frames().checksums().signaled(0).buffers(list).unwrap();
            assert_eq!(contents(&a.finish()[0]), frames.concat());
        });
        assert_eq!(rig.nic().stats().wqes - before, 3);
        let (plain, filled) = got.split_at(2 * count);
        assert!(plain.iter().map(contents).eq([frames.clone(), frames].concat()));
        assert!(filled.iter().all(|got| got.checksums() == Checksums::all()));
    }
}

fn bad_batches_are_refused(rig: &Rig) {
    let (mut a, region) =
        (sender(rig, |qp| qp.multi_packet().send_sges(2).max_inline(64)), rig.frozen(&[0; 60]));
    let (frame, slice) = (&region[..60], region.slice(..60).unwrap());
    for (result, complaint) in [
        (a.send_frames().inline(&[]), "at least one frame"),
        (a.send_frames().slices(&[]), "at least one frame"),
        (a.send_frames().inline(&[frame, &frame[..17]]), "18 bytes"),
        (a.send_frames().slices(&[slice, region.slice(..0).unwrap()]), "18 bytes"),
        (a.send_frames().inline(&[frame; 4]), "max_inline"),
        (a.send_frames().slices(&[slice; 3]), "limit of 2"),
    ] {
        assert_mentions(result.expect_err(complaint), &[complaint]);
    }
    assert_eq!(a.send_outstanding(), 0);
}
