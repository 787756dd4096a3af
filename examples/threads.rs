//! One thread posts while another sleeps on a completion channel and polls.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example threads`.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use mlx5_direct::{Buffer, CompletionChannel, CompletionQueue, Device, QueuePair, Rc, Wait};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MESSAGES: u64 = 1000;
const WINDOW: usize = 16;

/// Sends one message for each buffer that comes free, and receives it in that buffer.
fn post(qp: &mut QueuePair<Rc>, free: Receiver<Buffer>) -> Result<()> {
    for (number, buffer) in (0..MESSAGES).zip(free) {
        qp.receive(number, buffer)?;
        qp.send().inline(&number.to_le_bytes())?;
        qp.ring();
    }
    Ok(())
}

/// Checks each message, and hands its buffer back.
fn poll(
    cq: &mut CompletionQueue,
    mut channel: CompletionChannel,
    free: Sender<Buffer>,
) -> Result<()> {
    let wait = Wait::up_to(Duration::from_secs(10)).spin(Duration::from_micros(20));
    let (mut batch, mut received) = (Vec::new(), 0);
    while received < MESSAGES {
        if !channel.wait(&mut [&mut *cq], wait)? {
            return Err("nothing has arrived for ten seconds".into());
        }
        cq.poll(|completion| batch.push(completion));
        for completion in batch.drain(..) {
            completion.result()?;
            let buffer = completion.into_buffer().ok_or("a receive came without its buffer")?;
            assert_eq!(*buffer, received.to_le_bytes());
            received += 1;
            // The poster leaves after its last message, and the buffer is then just freed.
            let _ = free.send(buffer);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::open_default()?;
    let pd = device.protection_domain()?;
    let channel = device.completion_channel()?;
    let mut cq = device.cq_builder().channel(&channel).build(256)?;
    // The send queue is much deeper than the window, so the poster never finds it full.
    let mut qp = pd.rc(&cq).send_depth(8 * WINDOW).recv_depth(2 * WINDOW).build()?;
    qp.connect(&qp.address())?;

    let (give, take) = mpsc::channel();
    pd.buffers(WINDOW, 8)?.into_iter().try_for_each(|buffer| give.send(buffer))?;
    thread::scope(|scope| {
        let poller = scope.spawn(|| poll(&mut cq, channel, give));
        post(&mut qp, take)?;
        poller.join().expect("the poller panicked")
    })?;
    println!("{MESSAGES} messages arrived in order, with {} wake-ups", cq.counters().events);
    Ok(())
}

#[test]
fn it_runs_on_both_back_ends() {
    for backend in ["direct", "verbs"] {
        let emulator =
            mlx5_emulator::Emulator::new().pedantic(true).env("MLX5_DIRECT_BACKEND", backend);
        emulator.test(|_| main().unwrap());
    }
}
