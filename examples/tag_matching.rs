//! A matcher, connected to itself, takes an eager message, a rendezvous and an unexpected message.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example tag_matching`.

use std::time::{Duration, Instant};

use mlx5_direct::tag_matching::TagEvent;
use mlx5_direct::{Access, Device};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pd = Device::open_default()?.protection_domain()?;
    let mut matcher = pd.tag_matcher().build()?;
    for buffer in pd.buffers(64, 4096)? {
        matcher.post_unexpected(buffer)?;
    }
    // Peers exchange the address as text or bytes. Here the matcher is its own peer.
    let (peer, address) = matcher.add_peer()?;
    matcher.connect(peer, &address)?;

    matcher.add(0x100, 0xf00, pd.buffer(64)?, 1)?; // any tag from 0x100 to 0x1ff
    matcher.add(0x200, u64::MAX, pd.buffer(1 << 20)?, 2)?;

    let large = pd.frozen(vec![7; 1 << 20], Access::REMOTE_READ)?;
    matcher.eager(peer, 0x1ab).inline(b"hello")?;
    matcher.rendezvous(peer, 0x200, large.remote(), 0)?;
    matcher.eager(peer, 0x300).inline(b"surprise")?;

    let (mut lengths, start) = (Vec::new(), Instant::now());
    while lengths.len() < 3 || matcher.sends_outstanding() > 0 {
        match matcher.poll() {
            Some(TagEvent::Received(received)) => {
                let (id, len) = (received.id(), received.result()?);
                let by = if received.is_offloaded() { "the device" } else { "software" };
                println!("receive {id} got {len} bytes from {by}");
                lengths.push((id, len));
            }
            Some(TagEvent::Unexpected(message)) => {
                let buffer = pd.buffer(message.data_len().max(1))?;
                matcher.accept(message, buffer, 3).map_err(|(_, refused)| refused)?;
            }
            Some(TagEvent::Sent(sent)) => sent.result()?,
            Some(TagEvent::PeerFailed(peer)) => matcher.check(peer)?,
            _ if start.elapsed() > Duration::from_secs(30) => return Err("timed out".into()),
            _ => std::thread::yield_now(),
        }
    }
    lengths.sort_unstable();
    assert_eq!(lengths, [(1, 5), (2, 1 << 20), (3, 8)]);
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
