//! A chain answers a number with that number plus two, and the program only posts it.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example cross_channel`. These QPs are the
//! driver's own, so the host runs the chain. Adopted ones with the rights need no other change.

use std::time::Duration;

use mlx5_direct::cross_channel::{Calc, Manager, Operand};
use mlx5_direct::{Access, Device, Memory};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let (mut cq, arrivals) = (device.completion_queue(64)?, device.completion_queue(8)?);
    let small = || pd.rc(&cq).send_depth(8).recv_depth(8).send_sges(2);

    let mut manager = Manager::new(small().build()?)?;
    let qpn = manager.manage(small().recv_cq(&arrivals).build()?)?;
    let (mut qp, mut peer) = (manager.qp(qpn)?, small().build()?);
    qp.connect(&peer.address())?;
    peer.connect(&qp.address())?;

    // Both requests are held. The first operand is whatever the receive will have delivered.
    let mut numbers = pd.shared(Memory::zeroed(32)?, Access::empty())?;
    numbers.write(16, &Operand::from(2i64).to_bytes())?;
    qp.receive_into(0, numbers.sink(..16)?)?;
    qp.calc(Calc::AddIntegers, &numbers, &[0, 16]).send()?;
    manager.chain().enable_receives(qpn, 1).wait(&arrivals, 1).enable_sends(qpn, 1).post()?;

    peer.receive(0, pd.buffer(Operand::BYTES)?)?;
    peer.send().inline(&Operand::from(40i64).to_bytes())?;
    peer.ring();

    let (mut answer, start) = (None, std::time::Instant::now());
    while answer.is_none() && start.elapsed() < Duration::from_secs(30) {
        manager.poll(&mut cq, |completion| answer = completion.into_buffer());
        std::thread::yield_now();
    }
    let answer = Operand::from_bytes(answer.ok_or("no answer came")?[..].try_into()?);
    assert_eq!(answer.to_i64(), 42);
    println!("the {} engine answered {}", manager.engine(), answer.to_i64());
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
