//! A server lends part of a region for one reply, and the reply's last message takes it back.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example windows`.

use std::time::Duration;

use mlx5_direct::{Access, Device, Memory};

const PATIENCE: Duration = Duration::from_secs(5);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(512)?;
    let (mut server, mut client) = (pd.rc(&cq).windows().build()?, pd.rc(&cq).build()?);
    server.connect(&client.address())?;
    client.connect(&server.address())?;

    let region = pd.shared(Memory::zeroed(4096)?, Access::WINDOWS)?;
    let mut window = pd.window()?;
    server.receive_empty(1)?;
    server.bind(&mut window, region.piece(64..128)?, Access::REMOTE_WRITE).post()?;
    server.drain(&mut cq, PATIENCE, drop)?;

    // The server would send this token to the client.
    let token = window.remote();
    client.write(token).inline(b"reply")?;
    client.send_invalidating(token).empty()?;
    client.write(token).inline(b"late!")?;
    let mut invalidated = None;
    let late =
        client.drain(&mut cq, PATIENCE, |done| invalidated = invalidated.or(done.invalidated()));
    println!("{}", late.expect_err("the window is closed"));

    let mut reply = [0; 5];
    region.read(64, &mut reply)?;
    assert_eq!((&reply, invalidated), (b"reply", Some(token.rkey())));
    Ok(())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}
