//! A view of a buffer or of the send ring cannot outlive the post.

#![allow(unused)]

use mlx5_direct::*;

fn view_of_a_buffer(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
    let view = &buffer[..];
    rc.receive(0, buffer);
    view[0];
}

fn view_of_a_send_buffer(mut rc: QueuePair<Rc>, mut message: SendBuffer) {
    let view = message.get_mut().unwrap();
    rc.send().range(&mut message, ..);
    view[0] = 1;
}

fn view_of_the_ring(mut rc: QueuePair<Rc>) {
    let mut kept = None;
    rc.send().inline_with(8, |room| {
        kept = Some(room);
        8
    });
}

fn main() {}
