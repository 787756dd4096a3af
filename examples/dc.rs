//! A DC initiator meets a wrong key, recovers, and takes a ticket through each of three targets.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example dc`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Memory};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;

    // Each peer would make one target, and hand out its address. Here all are in one process.
    let srq = pd.srq(&cq).depth(16).build()?;
    let targets =
        [pd.dc_target(&srq).build()?, pd.dc_target(&srq).build()?, pd.dc_target(&srq).build()?];
    let counter = pd.shared(Memory::zeroed(8)?, Access::REMOTE_ATOMIC)?;

    let mut qp = pd.dc(&cq).build()?;
    let wrong = targets[0].address().with_dc_key(!targets[0].address().dc_key());
    let stranger = qp.destination(&wrong)?;
    qp.to(&stranger).fetch_add(counter.remote(), 100).into_buffer(pd.buffer(8)?)?;
    println!("{}", qp.drain(&mut cq, PATIENCE, drop).expect_err("the key is wrong"));
    qp.reset()?;

    for target in &targets {
        let peer = qp.destination(&target.address())?;
        qp.to(&peer).fetch_add(counter.remote(), 1).into_buffer(pd.buffer(8)?)?;
    }
    qp.drain(&mut cq, PATIENCE, |done| println!("ticket {:?}", done.fetched()))?;
    assert_eq!(counter.load_acquire(0)?, 3);
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
