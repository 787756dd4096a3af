//! An indirect key shows a peer one column of a matrix as a plain range.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example layouts`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Layout};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = pd.rc(&cq).indirect_keys(1).build()?;
    qp.connect(&qp.address())?;

    // Four rows of four bytes, which peers cannot reach by themselves.
    let matrix = pd.frozen([*b"ac..", *b"bo..", *b"cl..", *b"d!.."].concat(), Access::empty())?;
    let mut key = pd.indirect_key(1)?;
    let second_column = [matrix.piece(1..)?.strided(1, 4)];
    qp.map(&mut key, Layout::interleaved(&second_column, 4), Access::REMOTE_READ).post()?;
    // The driver fences this request, so it finds the key mapped.
    qp.read(key.remote()).into_buffer(pd.buffer(4)?, 4)?;

    let mut column = None;
    qp.drain(&mut cq, Duration::from_secs(5), |done| column = done.into_buffer())?;
    assert_eq!(column.as_deref(), Some(&b"col!"[..]));
    println!("read a column through {key:?}");
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
