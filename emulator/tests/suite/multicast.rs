//! Multicast groups.

use std::net::Ipv6Addr;

use mlx5_emulator::{Feature, LinkLayer, Nic, Objects};
use mlx5_testkit::verbs::{UD, op, state};

use crate::pair::{DEFAULT, End, Request, Setup, on, paused};

const MLID: u64 = 0xc001;
const ALL_QPS: u64 = 0xff_ffff;

fn halves(gid: &str) -> [u64; 2] {
    let bits = gid.parse::<Ipv6Addr>().unwrap().to_bits();
    [(bits >> 64) as u64, bits as u64]
}

impl End {
    /// Readies a UD QP, with receives posted.
    fn listening(mut self) -> Self {
        self.connect(&Self::new(self.setup), state::RTS);
        self.receive(8);
        self
    }

    fn group(&self, command: &str, gid: &str, lid: u64) -> Result<(), i32> {
        let [high, low] = halves(gid);
        self.verbs.try_call(command, &[self.qp, high, low, lid]).map(drop)
    }

    fn multicast(&self, nic: &Nic, gid: &str, [lid, qpn]: [u64; 2], len: u64) {
        let [high, low] = halves(gid);
        let ah =
            self.verbs.create("ah", &[self.pd, lid, 1, self.setup.gid.unwrap_or(0), high, low]);
        self.post(Request { flags: 0, remote: [ah, qpn], ..self.request(op::SEND, len) });
        nic.run_until_idle();
    }
}

#[test]
fn each_attached_qp_gets_one_copy() {
    for (link_layer, gid, group, other) in [
        (LinkLayer::InfiniBand, None, "ff12::1", "ff12::2"),
        (LinkLayer::Roce, Some(1), "ff0e::1", "ff0e::2"),
        (LinkLayer::Roce, Some(2), "ff0e::ffff:239.0.0.1", "ff0e::ffff:239.0.0.2"),
        (LinkLayer::Roce, Some(3), "::ffff:239.0.0.1", "::ffff:239.0.0.2"),
    ] {
        paused().link_layer(link_layer).devices(2).test(|nic| {
            let ends =
                [0, 0, 1].map(|device| End::new(Setup { device, gid, ..on(UD) }).listening());
            let [a, b, c] = &ends;
            for (end, group) in [(a, group), (b, other), (c, group), (c, group)] {
                end.group("attach", group, MLID).unwrap();
            }
            a.multicast(nic, group, [MLID, ALL_QPS], 1);
            a.multicast(nic, other, [MLID, ALL_QPS], 2);
            a.multicast(nic, group, [MLID, c.qpn.into()], 3);
            a.multicast(nic, group, [MLID + 1, ALL_QPS], 4);
            c.group("detach", group, MLID).unwrap();
            b.multicast(nic, group, [MLID, ALL_QPS], 5);
            // Only InfiniBand has LIDs.
            let wrong_lid = Vec::from_iter(gid.map(|_| 4));
            let expected =
                [[&[1], &wrong_lid[..], &[5]].concat(), vec![2], [vec![1], wrong_lid].concat()];
            assert_eq!(ends.each_ref().map(End::lengths), expected, "{group}");
            drop(ends);
            assert_eq!(nic.stats().objects, Objects::default());
        });
    }
}

#[test]
fn a_qp_can_block_its_own_multicasts() {
    paused().test(|nic| {
        let mut a = End::new(on(UD));
        let [qp, qpn] = a.verbs.call("no_loopback_qp", &[a.pd, a.cq]);
        (a.qp, a.qpn) = (qp, qpn as u32);
        let ends = [a, End::new(on(UD))].map(End::listening);
        ends.iter().for_each(|end| end.group("attach", "ff12::1", MLID).unwrap());
        ends[0].multicast(nic, "ff12::1", [MLID, ALL_QPS], 1);
        ends[1].multicast(nic, "ff12::1", [MLID, ALL_QPS], 2);
        assert_eq!(ends.each_ref().map(End::lengths), [vec![2], vec![1, 2]]);
    });
}

#[test]
fn attaching_is_refused_as_in_linux() {
    paused().test(|_| {
        let end = End::new(on(UD));
        for (gid, lid) in [("fe80::1", MLID), ("ff12::1", 0xbfff), ("ff12::1", 0xffff)] {
            assert_eq!(end.group("attach", gid, lid), Err(libc::EINVAL));
        }
        assert_eq!(End::new(DEFAULT).group("attach", "ff12::1", MLID), Err(libc::EINVAL));
        end.group("attach", "ff12::1", MLID).unwrap();
        assert_eq!(end.group("detach", "ff12::1", MLID + 1), Err(libc::EINVAL));
        assert_eq!(end.verbs.try_call("free_qp", &[end.qp]), Err(libc::EBUSY));
        end.group("detach", "ff12::1", MLID).unwrap();
        end.verbs.run("free_qp", &[end.qp]);
    });
    paused().without(Feature::Multicast).test(|_| {
        assert_eq!(End::new(on(UD)).group("attach", "ff12::1", MLID), Err(libc::EOPNOTSUPP));
    });
}

#[test]
fn a_group_takes_240_qps_of_a_device() {
    paused().test(|_| {
        let mut end = End::new(Setup { depth: 1, ..on(UD) });
        for _ in 0..240 {
            end.group("attach", "ff12::1", MLID).unwrap();
            end.new_qp();
        }
        assert_eq!(end.group("attach", "ff12::1", MLID), Err(libc::ENOMEM));
    });
}
