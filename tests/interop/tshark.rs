//! Wireshark's verdict on the frames that the emulator sends for us.

use std::path::PathBuf;
use std::process::Command;

use mlx5_direct::Ethernet;
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

#[test]
#[ignore = "outside: tshark"]
fn checksums_are_right_with_the_offload_and_wrong_without() {
    for variant in ["direct", "verbs"] {
        Rig::run(variant, recording(), send_every_kind_of_frame);
    }
}

/// tshark's values for a checksum's status.
const WRONG: &str = "0";
const RIGHT: &str = "1";
const MSS: usize = 1399;
const CAPTURE: &str = "MLX5_TEST_CAPTURE";

/// The emulator makes the file, and the case, which runs in another process, reads and removes it.
fn recording() -> Emulator {
    let name = format!("{}-{:?}.pcap", std::process::id(), std::thread::current().id());
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    ethernet().pcap(&path).env(CAPTURE, &path)
}

/// A line for each frame: the three checksums' statuses, then TCP's sequence number and length.
fn tshark() -> String {
    let path = std::env::var_os(CAPTURE).unwrap();
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-Tfields", "-Eseparator=,", "-r"]).arg(&path);
    for protocol in ["ip", "tcp", "udp"] {
        tshark.args([
            format!("-o{protocol}.check_checksum:TRUE"),
            format!("-e{protocol}.checksum.status"),
        ]);
    }
    let fields = mlx5_testkit::process::output(tshark.args(["-etcp.seq_raw", "-etcp.len"]));
    std::fs::remove_file(path).unwrap();
    fields
}

/// What tshark should say of a frame with `len` bytes from `offset` of a payload.
fn line(kind: Frame, status: &str, offset: usize, len: usize) -> String {
    let ip = if kind.is_ipv6 { "" } else { status };
    match kind.is_tcp {
        true => format!("{ip},{status},,{},{len}\n", Frame::SEQUENCE.wrapping_add(offset as u32)),
        false => format!("{ip},,{status},,\n"),
    }
}

fn send_every_kind_of_frame(rig: &Rig) {
    let is_direct = rig.variant == Variant::Direct;
    let mut a = rig.end::<Ethernet>(|qp| {
        if is_direct { qp.multi_packet().tso() } else { qp }.send_sges(2).max_inline(128)
    });
    let mut expected = String::new();
    for kind in Frame::kinds().into_iter().flat_map(|kind| [kind, Frame { vlan: Some(5), ..kind }])
    {
        for len in [0, 1, 2, 33, 1400] {
            let (frame, payload) = (kind.with(&pattern(1, len)), rig.filled(&pattern(2, len)));
            a.send_frame().buffer(rig.filled(&frame)).unwrap();
            a.send_frame().checksums().buffer(rig.filled(&frame)).unwrap();
            a.send_frame().checksums().header(&kind.headers(len)).buffer(payload).unwrap();
            expected.extend([WRONG, RIGHT, RIGHT].map(|status| line(kind, status, 0, len)));
        }
        if is_direct {
            let frame = rig.frozen(&kind.with(b"batch"));
            a.send_frames().slices(&[frame.slice(..).unwrap(); 2]).unwrap();
            a.send_frames().checksums().slices(&[frame.slice(..).unwrap(); 2]).unwrap();
            expected.extend([WRONG, WRONG, RIGHT, RIGHT].map(|status| line(kind, status, 0, 5)));
        }
        // The last is more than an IP header can count.
        for len in [1, MSS, 10_000, 100_000].into_iter().filter(|_| is_direct && kind.is_tcp) {
            a.send_segmented(&kind.headers(len), MSS as u16)
                .buffer(rig.filled(&pattern(3, len)))
                .unwrap();
            expected
                .extend((0..len).step_by(MSS).map(|at| line(kind, RIGHT, at, MSS.min(len - at))));
        }
        a.finish();
    }
    assert_eq!(rig.nic().stats().frames, expected.lines().count() as u64);
    assert_eq!(tshark(), expected);
}
