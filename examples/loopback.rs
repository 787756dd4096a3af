//! One QP, connected to itself, writes to its own memory and reads it back.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example loopback`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Memory};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = pd.rc(&cq).send_depth(128).max_inline(64).build()?;
    let region = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_READ | Access::REMOTE_WRITE)?;

    // Peers exchange these as text or bytes. Here the QP is its own peer.
    let (peer, remote) = (qp.address(), region.remote());
    qp.connect(&peer)?;

    qp.write(remote.at(0)).inline(b"hello")?;
    qp.read(remote.at(0)).signaled(7).into_buffer(pd.buffer(64)?, 5)?;
    qp.ring();
    for wqe in qp.outstanding_wqes() {
        println!("{wqe}");
    }

    let mut reply = None;
    qp.drain(&mut cq, Duration::from_secs(5), |completion| reply = completion.into_buffer())?;
    assert_eq!(reply.as_deref(), Some(&b"hello"[..]));
    println!("read it back on {} through {}", device.info().name, qp.doorbell());
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
