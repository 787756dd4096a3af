//! Flow-steering rules.

use mlx5_emulator::Nic;

use super::ethernet::{MAC, SNIFFER, ethernet, ip, packet};
use crate::pair::End;

const NORMAL: u64 = 0;
const ALL_DEFAULT: u64 = 1;
const MULTICAST_DEFAULT: u64 = 2;
const DONT_TRAP: u64 = 2;

/// The kind of an `ibv_flow_spec`, and the size of its filter.
type Kind = (u32, usize);
const ETH: Kind = (0x20, 16);
const IPV4: Kind = (0x30, 8);
const IPV6: Kind = (0x31, 40);
const IPV4_EXT: Kind = (0x32, 12);
const TCP: Kind = (0x40, 4);
const UDP: Kind = (0x41, 4);

/// A spec whose filter must have `value` at `offset`.
fn spec((kind, len): Kind, offset: usize, value: &[u8]) -> Vec<u8> {
    // The filters follow the kind and the size, as soon as they are aligned.
    let start = if [ETH.0, TCP.0, UDP.0].contains(&kind) { 6 } else { 8 };
    let mut bytes = vec![0; (start + 2 * len).next_multiple_of(4)];
    let size = bytes.len() as u16;
    bytes[..6].copy_from_slice(&[&kind.to_ne_bytes()[..], &size.to_ne_bytes()].concat());
    bytes[start + offset..][..value.len()].copy_from_slice(value);
    bytes[start + len + offset..][..value.len()].fill(0xff);
    bytes
}

/// `rule` is its kind, priority and flags.
fn steer(end: &End, rule: [u64; 3], specs: &[Vec<u8>]) -> Result<u64, i32> {
    let mut args = [&[end.qp][..], &rule, &[specs.len() as u64]].concat();
    args.extend(specs.concat().into_iter().map(u64::from));
    end.verbs.try_call("flow", &args).map(|made| made[0])
}

#[test]
fn each_spec_selects_on_its_header() {
    ethernet().devices(2).test(|nic| {
        let (a, b) = (End::raw_packet(0), End::raw_packet(1));
        let frames = [
            packet(ip(true, false, 0), true, 80, b"IPv4 and TCP"),
            packet(ip(true, true, 0), false, 53, b"a VLAN, IPv4 and UDP"),
            packet(ip(false, false, 0), false, 80, b"IPv6 and UDP"),
            [&[0xff; 12][..], b"\x08\x06 and not IP"].concat(),
        ];
        let cases: [(&[Vec<u8>], &[usize]); 12] = [
            (&[], &[0, 1, 2, 3]),
            (&[spec(ETH, 0, &MAC)], &[0, 1, 2]),
            (&[spec(ETH, 12, &[8, 0])], &[0, 1]),
            (&[spec(ETH, 14, &[0, 5])], &[1]),
            (&[spec(ETH, 14, &[0, 0])], &[]),
            (&[spec(IPV4, 4, &[10, 0, 0, 2])], &[0, 1]),
            (&[spec(IPV4, 0, &[10, 0, 0, 2])], &[]),
            (&[spec(IPV4_EXT, 8, &[17, 0, 64])], &[1]),
            (&[spec(IPV6, 16, &[0xb2; 16])], &[2]),
            (&[spec(TCP, 0, &[0, 80])], &[0]),
            (&[spec(UDP, 2, &1000u16.to_be_bytes())], &[1, 2]),
            (&[spec(IPV4, 0, &[]), spec(UDP, 0, &[0, 80])], &[]),
        ];
        for (specs, expected) in cases {
            let flow = steer(&b, [NORMAL, 0, 0], specs).unwrap();
            frames.iter().for_each(|frame| a.send_frame(nic, frame, 0));
            let got =
                b.frames().into_iter().map(|(got, _)| frames.iter().position(|sent| *sent == got));
            assert_eq!(got.collect::<Option<Vec<_>>>().unwrap(), expected, "{specs:x?}");
            assert_eq!(b.verbs.try_call("free_qp", &[b.qp]), Err(libc::EBUSY));
            b.verbs.run("free_flow", &[flow]);
        }
        assert_eq!(steer(&b, [NORMAL, 0, 0], &[spec((0x50, 4), 0, &[])]), Err(libc::EOPNOTSUPP));
        assert_eq!(steer(&b, [ALL_DEFAULT, 0, DONT_TRAP], &[]), Err(libc::EINVAL));
        assert_eq!(steer(&b, [NORMAL, 16, 0], &[]), Err(libc::ENOMEM));
        assert_eq!(nic.stats().objects.flows, 0);
        steer(&b, [NORMAL, 15, 0], &[]).unwrap();
    });
}

#[test]
fn priorities_and_kinds_decide_who_gets_a_frame() {
    let rules = [
        ([NORMAL, 2, 0], vec![spec(UDP, 0, &[])]),
        ([NORMAL, 1, 0], vec![spec(UDP, 0, &[0, 53])]),
        ([NORMAL, 1, 0], vec![spec(UDP, 0, &[0, 53])]),
        ([NORMAL, 2, DONT_TRAP], vec![]),
        ([ALL_DEFAULT, 0, 0], vec![]),
        ([MULTICAST_DEFAULT, 0, 0], vec![]),
        ([SNIFFER, 0, 0], vec![]),
    ];
    ethernet().test(|nic: &Nic| {
        let (a, ends) = (End::raw_packet(0), rules.each_ref().map(|_| End::raw_packet(0)));
        ends.iter()
            .zip(&rules)
            .for_each(|(end, (rule, specs))| _ = steer(end, *rule, specs).unwrap());
        let takers = |frame: &[u8]| {
            a.send_frame(nic, frame, 0);
            (0..ends.len()).filter(|nth| ends[*nth].frames().len() == 1).collect::<Vec<_>>()
        };
        let unicast = |tcp, port| packet(ip(true, false, 0), tcp, port, &[]);
        assert_eq!(takers(&unicast(false, 53)), [1, 2, 6]);
        assert_eq!(takers(&unicast(false, 54)), [0, 3, 6]);
        assert_eq!(takers(&unicast(true, 53)), [3, 4, 6]);
        assert_eq!(takers(&[0xff; 60]), [3, 4, 5, 6]);
    });
}

#[test]
fn a_receive_reports_its_rules_tag_and_not_its_qp() {
    ethernet().test(|nic| {
        let (a, b) = (End::raw_packet(0), End::raw_packet(0));
        let [_, ring] = b.verbs.call("export_cq", &[b.cq]);
        let action = |kind: u32, rest: &[u32]| {
            let size = 8 + size_of_val(rest) as u32;
            [&[kind, size], rest].concat().into_iter().flat_map(u32::to_ne_bytes).collect()
        };
        let (tag, drop) = (action(0x1000, &[0xab_cdef]), action(0x1001, &[]));
        for (priority, specs) in [(3, vec![]), (2, vec![tag]), (1, vec![drop])] {
            steer(&b, [NORMAL, priority, 0], &specs).unwrap();
            a.send_frame(nic, &[0xff; 60], 0);
        }
        let words = [0, 64].map(|cqe| b.verbs.peek(ring + cqe + 56, 4));
        assert_eq!((words, b.frames().len()), ([vec![0; 4], vec![0, 0xab, 0xcd, 0xef]], 2));
    });
}

#[test]
fn a_cautious_device_needs_an_ip_version_below_a_port() {
    ethernet().cautious(true).test(|_| {
        let end = End::raw_packet(0);
        let below = |below| steer(&end, [NORMAL, 0, 0], &[below, spec(UDP, 0, &[0, 53])]).map(drop);
        assert_eq!(below(spec(ETH, 0, &MAC)), Err(libc::EINVAL));
        assert_eq!([below(spec(ETH, 12, &[8, 0])), below(spec(IPV6, 0, &[]))], [Ok(()); 2]);
    });
}
