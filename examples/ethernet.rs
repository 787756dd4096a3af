//! One device sends a UDP packet and fills in its checksums. Another receives it through a rule.
//!
//! It needs two devices on one Ethernet link, and `CAP_NET_RAW`. Without them:
//! `mlx5-direct emulate --link-layer roce --devices 2 --pcap frames.pcap -- cargo run --example ethernet`.

use std::time::Duration;

use mlx5_direct::{Checksums, Device, Flow, Wait};

const PATIENCE: Duration = Duration::from_secs(5);

#[rustfmt::skip]
const FRAME: &[u8] = &[
    // Ethernet: to, from, and the type of IPv4.
    2, 0, 0, 0, 0, 2,  2, 0, 0, 0, 0, 1,  8, 0,
    // IPv4: 33 bytes of UDP from 198.51.100.1 to 198.51.100.2, with no checksum yet.
    0x45, 0, 0, 33,  0, 0, 0, 0,  64, 17, 0, 0,  198, 51, 100, 1,  198, 51, 100, 2,
    // UDP: 13 bytes from port 9 to port 9, with no checksum yet.
    0, 9, 0, 9,  0, 13, 0, 0,
    b'h', b'e', b'l', b'l', b'o',
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let far = Device::options().name("mlx5_1").open()?;
    let (far_pd, mut channel) = (far.protection_domain()?, far.completion_channel()?);
    let mut arrivals = far.cq_builder().channel(&channel).build(256)?;
    let mut receiver = far_pd.ethernet(&arrivals).build()?;
    receiver.receive(0, far_pd.buffer(1518)?)?;
    let _rule =
        receiver.steer(Flow::matching().destination_mac([2, 0, 0, 0, 0, 2]).udp(None, Some(9)))?;

    let near = Device::options().name("mlx5_0").open()?;
    let mut cq = near.completion_queue(256)?;
    let mut sender = near.protection_domain()?.ethernet(&cq).build()?;
    sender.send_frame().checksums().inline(FRAME)?;
    sender.drain(&mut cq, PATIENCE, drop)?;

    let mut arrived = None;
    channel.wait(&mut [&mut arrivals], Wait::up_to(PATIENCE))?;
    arrivals.poll(|frame| arrived = Some(frame));
    let frame = arrived.ok_or("no frame came: are the two ports on one link?")?;
    println!("{} bytes came, with {:?}", frame.result()?, frame.checksums());
    assert_eq!(frame.checksums(), Checksums::IP | Checksums::L4);
    Ok(())
}

#[test]
fn it_runs() {
    use mlx5_emulator::{Emulator, LinkLayer};
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).devices(2).test(|_| main().unwrap());
}
