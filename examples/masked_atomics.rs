//! A lock bit and two counters share one remote word, and each changes without the others.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example masked_atomics`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Memory};

const LOCKED: u32 = 1 << 31;
/// The top bits of the counters, which have 8 bits each.
const BOUNDARIES: u32 = 0x8080;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = pd.rc(&cq).masked_atomics().build()?;
    qp.connect(&qp.address())?;
    let region = pd.shared(Memory::zeroed(4)?, Access::REMOTE_ATOMIC)?;
    let word = region.remote();

    qp.swap(word, 0x01ff_u32).into_buffer(pd.buffer(4)?)?;
    // Takes the lock if it is free, whatever the counters hold.
    qp.masked_compare_swap(word, (0, LOCKED), (LOCKED, LOCKED)).into_buffer(pd.buffer(4)?)?;
    // The low counter wraps, and carries nothing into the high one.
    qp.masked_fetch_add(word, 0x0101, BOUNDARIES).into_buffer(pd.buffer(4)?)?;
    qp.swap(word, 0_u32).into_buffer(pd.buffer(4)?)?;

    let mut found = Vec::new();
    qp.drain(&mut cq, Duration::from_secs(5), |done| found.extend(done.fetched()))?;
    println!("the word was {found:08x?}");
    assert_eq!(found, [0, 0x01ff, 0x8000_01ff, 0x8000_0200]);
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
