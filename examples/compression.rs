//! A burst of messages lands in a compressed CQ, and polling gives each as usual.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example compression`.

use std::time::Duration;

use mlx5_direct::Device;

const MESSAGES: u64 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.cq_builder().compressed().build(256)?;
    let mut qp = pd.rc(&cq).build()?;
    qp.connect(&qp.address())?;

    qp.refill((0..).zip(pd.buffers(MESSAGES as usize, 8)?))?;
    for number in 0..MESSAGES {
        qp.send().inline(&number.to_le_bytes())?;
    }
    // The QP is its own peer, so each receive completes before its send.
    let mut received = 0;
    qp.drain(&mut cq, Duration::from_secs(5), |message| {
        assert_eq!(message.into_buffer().as_deref(), Some(&u64::to_le_bytes(received)[..]));
        received += 1;
    })?;
    assert_eq!(received, MESSAGES);
    println!("received {received} messages in order");
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|nic| {
        main().unwrap();
        assert!(nic.stats().compressed_cqes > 0);
    });
}
