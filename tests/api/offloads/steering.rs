//! Flow steering: which QP gets a frame.

use mlx5_direct::{ErrorKind, Ethernet, Flow};
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::{Frame, HERE, THERE};

cases!([direct, verbs]:
    each_field_tells_frames_apart on ethernet(),
    a_frame_goes_to_the_best_rule_and_to_sniffers on ethernet(),
    a_cq_takes_the_frames_of_one_qp_beside_any_other_completions on ethernet(),
    bad_rules_are_refused on ethernet(),
    ports_are_matched_above_each_ip_version on ethernet().cautious(true),
);

/// A sender on the first device, and receivers on the second.
struct Wire<'a> {
    sender: End<Ethernet>,
    qps: Vec<End<Ethernet>>,
    far: Rig<'a>,
}

impl<'a> Wire<'a> {
    fn new(rig: &Rig<'a>, qps: usize) -> Self {
        let (far, sender) = (rig.second(), rig.end(|qp| qp.max_inline(128)));
        let mut qps: Vec<End<Ethernet>> = (0..qps).map(|_| far.end(|qp| qp)).collect();
        qps.iter_mut().for_each(|qp| qp.receive(0, far.buffer(128)).unwrap());
        Self { sender, qps, far }
    }

    /// The indexes of the QPs that get `frame`.
    fn takers(&mut self, frame: Frame) -> Vec<usize> {
        self.sender.send_frame().checksums().inline(&frame.with(b"x")).unwrap();
        self.sender.finish();
        self.far.settle();
        let mut takers = Vec::new();
        for (index, End { qp, cq }) in self.qps.iter_mut().enumerate() {
            cq.poll(|got| {
                assert_eq!((got.qpn(), frame.payload(&contents(&got))), (qp.qpn(), &b"x"[..]));
                qp.receive(0, got.into_buffer().unwrap()).unwrap();
                takers.push(index);
            });
        }
        takers
    }
}

fn each_field_tells_frames_apart(rig: &Rig) {
    let mut wire = Wire::new(rig, 1);
    let [udp, tcp, udp6, _] = Frame::kinds();
    let (any, source, port) = (Flow::matching(), Some(Frame::SOURCE_PORT), Some(udp.port));
    let ([from, to], [from6, to6]) = (udp.addresses(), udp6.addresses());
    let tagged = Frame { vlan: Some(5), ..udp };
    for (frame, taker, other) in [
        (udp, any.destination_mac(THERE), any.destination_mac(HERE)),
        (udp, any.source_mac(HERE), any.source_mac(THERE)),
        (udp6, any.ether_type(0x86dd), any.ether_type(0x0800)),
        (tagged, any.vlan(5), any.vlan(5 << 8)),
        (udp, any.source_ip(from), any.source_ip(to)),
        (udp, any.destination_ip(to), any.destination_ip(to6)),
        (
            udp6,
            any.source_ip(from6).destination_ip(to6),
            any.source_ip(from6).destination_ip(from6),
        ),
        (udp, any.udp(source, None), any.udp(port, None)),
        (udp6, any.udp(None, port), any.udp(None, source)),
        (tcp, any.tcp(source, port), any.udp(source, port)),
        (udp, any.udp(None, None), any.tcp(None, None)),
    ] {
        for (flow, expected) in [(taker, &[0][..]), (other, &[])] {
            let _rule = wire.qps[0].steer(flow).unwrap();
            assert_eq!(wire.takers(frame), expected, "{flow:?}");
        }
    }
    assert!(wire.takers(udp).is_empty(), "a rule ends when it is dropped");
}

fn a_frame_goes_to_the_best_rule_and_to_sniffers(rig: &Rig) {
    let mut wire = Wire::new(rig, 4);
    let udp = Flow::matching().udp(None, None);
    let flows = [udp.priority(1), udp.udp(None, Some(53)), Flow::leftovers(), Flow::sniffer()];
    let _rules: Vec<_> =
        wire.qps.iter().zip(flows).map(|(qp, flow)| qp.steer(flow).unwrap()).collect();
    assert_eq!(wire.takers(Frame::UDP), [0, 3]);
    assert_eq!(wire.takers(Frame { port: 53, ..Frame::UDP }), [1, 3]);
    assert_eq!(wire.takers(Frame::TCP), [2, 3]);
}

fn bad_rules_are_refused(rig: &Rig) {
    let (a, invalid) = (rig.end::<Ethernet>(|qp| qp), ErrorKind::InvalidInput);
    let [from, to] = [Frame::kinds()[0], Frame::kinds()[2]].map(|kind| kind.addresses()[0]);
    assert_error(
        a.steer(Flow::matching().source_ip(from).destination_ip(to)),
        invalid,
        &["IPv4 and IPv6"],
    );
    assert_error(a.steer(Flow::sniffer().udp(None, None)), invalid, &["Flow::matching"]);
    assert_error(a.steer(Flow::matching().vlan(4096)), ErrorKind::Limit, &["VLAN", "4095"]);
    assert_error(a.steer(Flow::matching().priority(16)), ErrorKind::Limit, &["priority", "15"]);
    drop(a.steer(Flow::matching().priority(15)).unwrap());
    let sender = rig.end::<Ethernet>(|qp| qp.recv_depth(0));
    assert_error(sender.steer(Flow::matching()), invalid, &["recv_depth"]);
}

fn a_cq_takes_the_frames_of_one_qp_beside_any_other_completions(rig: &Rig) {
    let (mut near, far) = (rig.end::<Ethernet>(|qp| qp), rig.second());
    let mut cq = far.cq(1024);
    let first = far.pd.ethernet(&cq).build().unwrap();
    assert_error(far.pd.ethernet(&cq).build(), ErrorKind::InvalidInput, &["recv_cq"]);
    drop(first);
    rig.assert_idle(&mut cq);

    let mut receiver = far.pd.ethernet(&cq).build().unwrap();
    let (mut sender, mut rc) =
        (far.pd.ethernet(&cq).recv_depth(0).build().unwrap(), looped(far.pd.rc(&cq)));
    let _rule = receiver.steer(Flow::matching().destination_mac(THERE)).unwrap();
    receiver.receive(1, far.buffer(64)).unwrap();
    near.send_frame().inline(&Frame::UDP.with(b"x")).unwrap();
    near.finish();
    sender.send_frame().signaled(2).inline(&[0; 60]).unwrap();
    sender.ring();
    rc.receive_empty(3).unwrap();
    rc.send().empty().unwrap();
    rc.ring();
    let mut done: Vec<_> =
        take(&mut cq, 3).iter().map(|done| (done.id(), done.qpn(), status(done))).collect();
    done.sort_by_key(|done| done.0);
    assert_eq!(done, [(1, receiver.qpn(), None), (2, sender.qpn(), None), (3, rc.qpn(), None)]);
}

fn ports_are_matched_above_each_ip_version(rig: &Rig) {
    let (mut wire, [udp, _, udp6, _]) = (Wire::new(rig, 1), Frame::kinds());
    let ports = Flow::matching().udp(None, Some(udp.port));
    for (flow, taken) in
        [(ports, [1, 1]), (ports.ether_type(0x0800), [1, 0]), (ports.ether_type(0x86dd), [0, 1])]
    {
        let _rule = wire.qps[0].steer(flow).unwrap();
        assert_eq!(rig.nic().stats().objects.flows, taken.iter().sum::<usize>());
        assert_eq!([udp, udp6].map(|frame| wire.takers(frame).len()), taken);
    }
}
