//! Sending and receiving raw Ethernet frames. etherparse's builder says what each should be.

use std::path::Path;
use std::process::Command;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep};
use mlx5_emulator::{Emulator, Fault, LinkLayer, Nic, Rule};
use mlx5_hwdefs::{ChecksumFlags, EthSeg, InlineSeg, Opcode};
use mlx5_testkit::process::output;
use mlx5_testkit::verbs::flag::IP_CSUM;
use mlx5_testkit::verbs::status::{LOC_LEN_ERR, LOC_QP_OP_ERR, SUCCESS};
use mlx5_testkit::verbs::{RC, flag, op, required_masks, state};

use super::RAW_PACKET;
use crate::pair::{DEFAULT, End, Request, Setup, pattern, paused};

pub(super) const SNIFFER: u64 = 3;
const IP_CSUM_OK: u64 = 1 << 2;
/// Receive N is this far into its end's buffer, N + 1 times.
const SLOT: u64 = 16 << 10;
pub(super) const MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

pub(super) fn ethernet() -> Emulator {
    paused().link_layer(LinkLayer::Roce)
}

impl End {
    /// A raw packet QP in RTS, with receives posted.
    pub(super) fn raw_packet(device: u64) -> Self {
        let mut end = Self::new(Setup { device, ..DEFAULT });
        end.new_dv_qp(RAW_PACKET, [0; 2]).unwrap();
        for (state, mask) in [(state::INIT, 0x21), (state::RTR, 1), (state::RTS, 1)] {
            end.modify(state, mask).unwrap();
        }
        (0..60).for_each(|id| end.receive_into(id, &[end.sge((id + 1) * SLOT, 4000)]));
        end
    }

    pub(super) fn send_frame(&self, nic: &Nic, frame: &[u8], flags: u64) {
        self.write(0, frame);
        let flags = flags | flag::SIGNALED;
        self.post(Request { flags, ..self.request(op::SEND, frame.len() as u64) });
        assert_eq!(self.outcome(nic), SUCCESS);
    }

    /// The frames that have arrived, each with libmlx5's verdict on its checksums.
    pub(super) fn frames(&self) -> Vec<(Vec<u8>, bool)> {
        let frame = |wc: Vec<u64>| {
            assert_eq!(wc[1], SUCCESS);
            (self.read((wc[0] + 1) * SLOT, wc[2]), wc[6] & IP_CSUM_OK != 0)
        };
        self.verbs.drain("poll", self.cq).into_iter().map(frame).collect()
    }
}

pub(super) fn sniffed_pair() -> (End, End) {
    let (a, b) = (End::raw_packet(0), End::raw_packet(0));
    b.verbs.run("flow", &[b.qp, SNIFFER, 0, 0, 0]);
    (a, b)
}

pub(super) fn ip(v4: bool, vlan: bool, id: u16) -> PacketBuilderStep<IpHeaders> {
    let header = Ipv4Header::new(0, 64, IpNumber::TCP, [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
    let header = IpHeaders::Ipv4(Ipv4Header { identification: id, ..header }, Default::default());
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], MAC);
    match (v4, vlan) {
        (true, false) => link.ip(header),
        (true, true) => link.single_vlan(5.try_into().unwrap()).ip(header),
        (false, _) => link.ipv6([0xa1; 16], [0xb2; 16], 64),
    }
}

pub(super) fn packet(
    ip: PacketBuilderStep<IpHeaders>,
    tcp: bool,
    port: u16,
    payload: &[u8],
) -> Vec<u8> {
    let mut frame = Vec::new();
    match tcp {
        true => ip.tcp(1000, port, 7, 512).write(&mut frame, payload).unwrap(),
        false => ip.udp(1000, port).write(&mut frame, payload).unwrap(),
    }
    frame
}

#[test]
fn checksums_are_filled_in_on_request_and_judged_on_arrival() {
    for inline_headers in [false, true] {
        ethernet().inline_headers(inline_headers).test(|nic| {
            let (a, b) = sniffed_pair();
            for (v4, vlan, l3) in [(true, false, 14), (true, true, 18), (false, false, 14)] {
                for tcp in [false, true] {
                    // Padding after the IP packet is outside its checksums.
                    let right =
                        [packet(ip(v4, vlan, 1), tcp, 2000, &pattern(33)), vec![9; 3]].concat();
                    let (mut wrong, l4) = (right.clone(), l3 + if v4 { 20 } else { 40 });
                    wrong[l4 + if tcp { 16 } else { 6 }] ^= 0x55;
                    a.send_frame(nic, &wrong, 0);
                    assert_eq!(b.frames(), [(wrong.clone(), false)]);
                    wrong[l3 + 10] ^= u8::from(v4);
                    a.send_frame(nic, &wrong, IP_CSUM);
                    // libmlx5 gives no verdict on IPv6.
                    assert_eq!(b.frames(), [(right, v4)]);
                }
            }
        });
    }
}

/// Posts a TSO of `payload` in pieces of 1000 bytes, and returns the frames that it should make.
pub(super) fn post_tso(end: &End, v4: bool, payload: &[u8], flags: u64) -> Vec<Vec<u8>> {
    let segment = |nth: u16, first: bool, last: bool, payload: &[u8]| {
        let sequence = (u32::MAX - 1500).wrapping_add(1000 * u32::from(nth));
        let tcp = ip(v4, false, nth.wrapping_sub(2)).tcp(1000, 2000, sequence, 512).ack(3);
        let tcp = if first { tcp.cwr() } else { tcp };
        let mut frame = Vec::new();
        (if last { tcp.psh().fin() } else { tcp }).write(&mut frame, payload).unwrap();
        frame
    };
    let header = segment(0, true, true, &[]);
    end.write(0, &[&header, payload].concat());
    let (start, len) = (header.len() as u64, payload.len() as u64);
    end.verbs.run(
        "tso",
        &[&[end.qp, flags, 1000, end.buffer, start][..], &end.sge(start, len)].concat(),
    );
    let last = payload.len().div_ceil(1000) as u16 - 1;
    (0..)
        .zip(payload.chunks(1000))
        .map(|(nth, piece)| segment(nth, nth == 0, nth == last, piece))
        .collect()
}

#[test]
fn tso_cuts_a_payload_into_whole_tcp_segments() {
    ethernet().test(|nic| {
        let (a, b) = sniffed_pair();
        for (v4, len) in [(true, 3001), (false, 4000), (true, 1)] {
            let expected = post_tso(&a, v4, &pattern(len), IP_CSUM);
            assert_eq!(a.outcome(nic), SUCCESS);
            assert_eq!(
                b.frames(),
                expected.into_iter().map(|frame| (frame, v4)).collect::<Vec<_>>()
            );
        }
        assert_eq!(nic.stats().frames, 9);

        for (tcp, mss, len, status) in [
            (false, 1000, 100, LOC_QP_OP_ERR),
            (true, 0, 100, LOC_QP_OP_ERR),
            (true, 1, 4096, SUCCESS),
            (true, 1, 4097, LOC_LEN_ERR),
        ] {
            let (a, header) = (End::raw_packet(0), packet(ip(true, false, 0), tcp, 1, &[]));
            a.write(0, &header);
            let args = [a.qp, 0, mss, a.buffer, header.len() as u64];
            a.verbs.run("tso", &[&args[..], &a.sge(0, len)].concat());
            assert_eq!(a.outcome(nic), status);
        }
    });
}

/// Posts one WQE of two frames by pointer with one inline between them, and returns them.
pub(super) fn post_three_frames(end: &End) -> [Vec<u8>; 3] {
    let frames = [30, 3, 700].map(|len| packet(ip(true, false, 0), false, 1, &pattern(len)));
    let mut body = EthSeg::new(ChecksumFlags::L3 | ChecksumFlags::L4, 0, 0).to_bytes().to_vec();
    for (offset, mut frame) in (0..).step_by(1000).zip(frames.clone()) {
        frame[24..26].fill(0);
        end.write(offset, &frame);
        if offset == 1000 {
            body.extend(InlineSeg::new(frame.len() as u32).to_bytes().into_iter().chain(frame));
            body.resize(body.len().next_multiple_of(16), 0);
        } else {
            body.extend(end.data_seg(offset, frame.len()));
        }
    }
    end.post_raw(Opcode::ENHANCED_MPSW, 0, &body);
    frames
}

#[test]
fn a_multi_packet_wqe_sends_a_frame_for_each_segment() {
    ethernet().test(|nic| {
        let (a, b) = sniffed_pair();
        let frames = post_three_frames(&a);
        assert_eq!(
            (a.outcome(nic), b.frames()),
            (SUCCESS, frames.map(|frame| (frame, true)).into())
        );
    });
}

#[test]
fn a_device_that_needs_inline_headers_reports_a_frame_without() {
    ethernet().inline_headers(true).test(|nic| {
        let a = End::raw_packet(0);
        let body = [EthSeg::default().to_bytes(), a.data_seg(0, 60)].concat();
        nic.expect_breach(Rule::EthInline, || a.post_raw(Opcode::SEND, 0, &body));
    });
}

#[test]
fn a_frame_must_fit_the_port_and_its_receive() {
    ethernet().test(|nic| {
        let (a, b) = sniffed_pair();
        a.send_frame(nic, &pattern(9019), 0);
        assert_eq!((nic.stats().frames, nic.stats().dropped, b.frames()), (0, 1, vec![]));
        a.send_frame(nic, &pattern(9018), 0);
        assert_eq!(b.statuses()[0], LOC_LEN_ERR);
    });
}

#[test]
fn faults_befall_frames_too() {
    ethernet().test(|nic| {
        let (a, b) = sniffed_pair();
        let late = Fault::Delay(std::time::Duration::from_secs(1));
        for (fault, arrivals) in [(Fault::Lose, 0), (Fault::Duplicate, 2), (late, 1)] {
            nic.inject(a.qpn, 0, fault);
            a.send_frame(nic, &pattern(60), 0);
            assert_eq!(b.frames(), vec![(pattern(60), false); arrivals]);
        }
        nic.link_down(0);
        a.send_frame(nic, &pattern(60), 0);
        assert_eq!(b.frames(), []);
    });
}

#[test]
#[ignore = "outside: tshark"]
fn tshark_reads_the_capture_and_agrees_on_every_checksum() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator-checksums.pcap");
    ethernet().pcap(&path).test(|nic| {
        let a = End::raw_packet(0);
        for (v4, flags) in [(true, IP_CSUM), (false, IP_CSUM), (true, 0), (false, 0)] {
            post_tso(&a, v4, &pattern(1500), flags);
            assert_eq!(a.outcome(nic), SUCCESS);
        }
        let mut tshark = Command::new("tshark");
        tshark.args("-o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -T fields".split(' '));
        tshark.args(
            "-e frame.time_relative -e tcp.len -e ip.checksum.status -e tcp.checksum.status -r"
                .split(' '),
        );
        let output = output(tshark.arg(&path));
        let expected =
            [(0, "1\t1"), (5, "\t1"), (10, "0\t0"), (15, "\t0")].map(|(time, verdicts)| {
                [1000, 500].map(|len| format!("{time}.000000000\t{len}\t{verdicts}\n"))
            });
        assert_eq!(output, expected.as_flattened().concat());
    });
}

#[test]
fn with_roce_off_there_are_frames_and_nothing_else() {
    ethernet().devices(2).without_roce(0).test(|nic| {
        let (a, b) = sniffed_pair();
        a.send_frame(nic, &pattern(60), 0);
        assert_eq!(b.frames().len(), 1);

        for (device, gids, grh, init) in [(0, 0, 0, Err(libc::EOPNOTSUPP)), (1, 8, 1, Ok(()))] {
            let end = End::new(Setup { device, ..DEFAULT });
            assert_eq!(end.verbs.call::<6>("port", &[end.context])[4..], [gids, grh]);
            assert_eq!(end.modify(state::INIT, required_masks(RC)[0]), init);
        }
        let table = |room| a.verbs.try_call("gid_table", &[a.context, room]);
        assert_eq!((table(0), table(1)), (Err(libc::EINVAL), Ok(vec![])));
        assert_eq!(a.verbs.try_call("gid", &[a.context, 0]), Err(libc::EINVAL));
    });
}

#[test]
fn a_cautious_port_loops_back_only_what_is_for_it() {
    ethernet().cautious(true).devices(2).test(|nic| {
        let ((a, near), far) = (sniffed_pair(), End::raw_packet(1));
        far.verbs.run("flow", &[far.qp, SNIFFER, 0, 0, 0]);
        for (to, looped_back) in [(MAC, 0), ([2, 2, 0xc9, 0, 0, 1], 1), ([0xff; 6], 1)] {
            let frame = packet(ip(true, false, 1), false, 2000, &pattern(33));
            a.send_frame(nic, &[&to, &frame[6..]].concat(), 0);
            assert_eq!([near.frames().len(), far.frames().len()], [looped_back, 1], "{to:x?}");
        }
    });
}
