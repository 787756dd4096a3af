//! Two ways to send many frames with one WQE: TSO, and multi-packet send.
//!
//! It sends real frames, and needs an Ethernet port and `CAP_NET_RAW`. To see them without a card:
//! `mlx5-direct emulate --link-layer roce --pcap frames.pcap -- cargo run --example segmentation`.

use std::time::Duration;

use mlx5_direct::{Access, Device};

/// The device fills in the lengths and checksums, and moves the sequence number on.
#[rustfmt::skip]
const HEADERS: &[u8] = &[
    // Ethernet: to, from, and the type of IPv4.
    2, 0, 0, 0, 0, 2,  2, 0, 0, 0, 0, 1,  8, 0,
    // IPv4: TCP from 198.51.100.1 to 198.51.100.2.
    0x45, 0, 0, 0,  0, 0, 0, 0,  64, 6, 0, 0,  198, 51, 100, 1,  198, 51, 100, 2,
    // TCP: from port 9 to port 9, with sequence number 1 and the ACK flag.
    0, 9, 0, 9,  0, 0, 0, 1,  0, 0, 0, 1,  0x50, 0x10, 0xff, 0xff,  0, 0, 0, 0,
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(256)?);
    let mut qp = pd.ethernet(&cq).tso().multi_packet().send_sges(4).build()?;

    // Seven frames, each with the headers and up to 1460 bytes of the stream.
    let stream = pd.frozen(vec![b'x'; 10_000], Access::empty())?;
    qp.send_segmented(HEADERS, 1460).gather(&[stream.slice(..)?])?;

    // Four whole frames, of the EtherType that is set aside for experiments.
    let frame = pd.frozen([&HEADERS[..12], &[0x88, 0xb5], &[0; 46]].concat(), Access::empty())?;
    qp.send_frames().slices(&[frame.slice(..)?; 4])?;

    qp.drain(&mut cq, Duration::from_secs(5), drop)?;
    println!("two requests sent 11 frames");
    Ok(())
}

#[test]
fn it_runs() {
    use mlx5_emulator::{Emulator, LinkLayer};
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).test(|nic| {
        main().unwrap();
        assert_eq!(nic.stats().frames, 11);
    });
}
