//! RSS: a hash of each frame's headers chooses its work queue.

use mlx5_emulator::Feature;

use super::ethernet::{SNIFFER, ethernet, ip, packet};
use crate::pair::{DEFAULT, End};

const DST_PORT_TCP: u64 = 1 << 5;
const DST_PORT_UDP: u64 = 1 << 7;

#[test]
fn the_hash_of_the_chosen_fields_picks_the_queue() {
    ethernet().test(|nic| {
        let (a, b) = (End::raw_packet(0), End::new(DEFAULT));
        let queues = [0, 1].map(|id| {
            let wq = b.verbs.create("wq", &[b.pd, b.cq]);
            (0..8).for_each(|_| b.verbs.run("wq_recv", &[&[wq, id][..], &b.sge(0, 999)].concat()));
            wq
        });
        // Bit 46 alone makes the hash's last bit that of the first 16 bits hashed.
        let mut key = [0; 40];
        key[5] = 2;
        let rss_qp = |fields, key: &[u64]| {
            b.verbs.try_call("rss_qp", &[&[b.pd, fields][..], &queues, key].concat())
        };
        for (fields, key) in
            [(DST_PORT_TCP | DST_PORT_UDP, &key[..]), (0, &key), (DST_PORT_UDP, &key[1..])]
        {
            assert_eq!(rss_qp(fields, key), Err(libc::EINVAL));
        }
        b.verbs.run("flow", &[rss_qp(DST_PORT_UDP, &key).unwrap()[0], SNIFFER, 0, 0, 0]);
        for (tcp, port) in [(false, 80), (false, 53), (true, 53), (false, 7)] {
            a.send_frame(nic, &packet(ip(true, false, 0), tcp, port, b"data"), 0);
        }
        assert_eq!(Vec::from_iter(b.poll().iter().map(|wc| wc.id)), [0, 1, 0, 1]);
        assert_eq!(b.verbs.try_call("free_wq", &[queues[0]]), Err(libc::EBUSY));
    });
    ethernet().without(Feature::Rss).test(|_| {
        let end = End::new(DEFAULT);
        assert_eq!(end.verbs.try_call("wq", &[end.pd, end.cq]), Err(libc::EOPNOTSUPP));
    });
}
