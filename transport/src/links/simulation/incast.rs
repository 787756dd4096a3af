//! Many senders on UD, and one receiver whose queue drops what it has no room for.

use std::collections::VecDeque;

use super::{Bytes, Side, TIMERS};
use crate::links::protocol::timer::Tick;

/// The receiver's queue, and the datagrams that it takes from that in each step.
const QUEUE: usize = 256;
const RATE: usize = 32;
const STEPS_IN_TICK: u64 = 8;

/// Returns the retransmissions for each message, and the share of the receiver's time that went to
/// new messages.
fn incast(senders: usize, each: u64) -> (f64, f64) {
    let mut pairs: Vec<_> = (0..senders).map(|_| [Side::new(0, 64), Side::new(1, 64)]).collect();
    let (mut queue, mut rng) = (VecDeque::<(usize, Bytes)>::new(), fastrand::Rng::with_seed(1));
    let (total, mut handled, mut step) = (senders as u64 * each, vec![0; senders], 0);
    while handled.iter().sum::<u64>() < total {
        step += 1;
        let mut arriving = Vec::new();
        for (at, [sender, receiver]) in pairs.iter_mut().enumerate() {
            receiver.output.drain(..).for_each(|datagram| sender.receive(&datagram));
            while sender.sent < each && sender.send(sender.sent) {}
            for side in [&mut *sender, receiver] {
                let now = step / STEPS_IN_TICK * TIMERS.fast();
                assert!(step % STEPS_IN_TICK != 0 || side.tick(now) != Tick::Silent);
                side.send_control();
            }
            arriving.push((at, std::mem::take(&mut sender.output)));
        }
        rng.shuffle(&mut arriving);
        for (at, datagrams) in arriving {
            queue.extend(datagrams.into_iter().take(QUEUE - queue.len()).map(|it| (at, it)));
        }
        for (at, datagram) in queue.drain(..RATE.min(queue.len())) {
            pairs[at][1].receive(&datagram);
            for header in pairs[at][1].handle() {
                assert_eq!(header, handled[at]);
                handled[at] += 1;
            }
        }
        assert!(step < total, "it has collapsed");
    }
    let resent: u64 = pairs.iter().map(|[sender, _]| sender.retransmissions).sum();
    (resent as f64 / total as f64, total as f64 / (step * RATE as u64) as f64)
}

/// The windows together are 4 times the queue, and then 25 times.
#[test]
fn an_incast_keeps_the_receiver_busy_with_new_messages() {
    for (senders, each) in [(16, 2000), (100, 500)] {
        let (resent, useful) = incast(senders, each);
        println!(
            "{senders} senders: {resent:.2} retransmissions for each message, {useful:.2} useful"
        );
        assert!(resent < 0.5 && useful > 0.6, "{senders} senders: {resent}, {useful}");
    }
}
