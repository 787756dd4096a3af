//! The device's own clock times a READ, from the NOP before it to its completion.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example timestamps`. The figure is then the
//! emulator's.

use std::time::Duration;

use mlx5_direct::{Access, Device};

const BYTES: usize = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.cq_builder().timestamps().build(256)?;
    let mut qp = pd.rc(&cq).build()?;
    qp.connect(&qp.address())?;
    let (source, buffer) = (pd.frozen(vec![7; BYTES], Access::REMOTE_READ)?, pd.buffer(BYTES)?);

    // Only a request with a CQE of its own has a timestamp, so both are signalled.
    qp.nop().signaled(0).post()?;
    qp.read(source.remote()).signaled(1).into_buffer(buffer, BYTES)?;
    let mut stamps = Vec::new();
    qp.drain(&mut cq, Duration::from_secs(5), |done| stamps.extend(done.timestamp()))?;

    let [start, end] = stamps[..] else { return Err("a completion had no timestamp".into()) };
    println!("the READ ended at {end} ns, after {:?}", Duration::from_nanos(end - start));
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
