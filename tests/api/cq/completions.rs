//! Polling: batches, shared CQs, both sizes of entry, and data inside CQEs.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::{Buffer, Completion, Rc, Sge, Ud};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_poll_gives_at_most_a_batch,
    a_limit_holds_when_one_cqe_retires_many_buffers,
    many_qps_share_a_cq_and_each_keeps_its_order,
    sends_and_receives_can_complete_in_different_cqs,
    a_small_cq_of_either_entry_size_goes_round,
    a_panic_in_the_handler_loses_no_other_completion,
    a_handler_may_post,
    small_messages_fill_their_buffers_and_no_more,
    small_messages_fill_raw_lists_and_srq_entries,
);
cases!([direct]:
    mlx5_cqe_size_chooses_the_entry_size on Setup::env("MLX5_CQE_SIZE", "128"),
    data_arrives_inside_cqes_only_when_asked,
);

fn a_poll_gives_at_most_a_batch(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    (0..100).for_each(|id| b.receive_empty(id).unwrap());
    (0..100).for_each(|_| a.send().empty().unwrap());
    a.finish();
    rig.settle();
    let mut seen = Vec::new();
    let counts = [0, 1, 5, usize::MAX, 64, 64].map(|max| b.cq.poll_at_most(max, |c| seen.push(c)));
    assert_eq!((counts, ids(&seen)), ([0, 1, 5, 64, 30, 0], Vec::from_iter(0..100)));
}

fn a_limit_holds_when_one_cqe_retires_many_buffers(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.send_depth(256)), rig.target(8));
    for (id, buffer) in (0..).zip(rig.pd.buffers(100, 8).unwrap()) {
        a.write(target.remote()).id(id).buffer(buffer).unwrap();
    }
    a.signal_tail().unwrap();
    let mut seen = a.take(1);
    let counts = [3, 1000, 1000, 1].map(|max| a.cq.poll_at_most(max, |c| seen.push(c)));
    assert_eq!((counts, ids(&seen)), ([3, 64, 32, 0], Vec::from_iter(0..100)));
    assert_eq!((a.cq.counters().cqes, a.send_outstanding()), (1, 0));
}

fn many_qps_share_a_cq_and_each_keeps_its_order(rig: &Rig) {
    let mut cq = rig.cq(24 * 8);
    let mut qps: Vec<_> =
        (0..24).map(|_| looped(rig.pd.rc(&cq).send_depth(4).recv_depth(4))).collect();
    for id in 0..4 {
        for qp in &mut qps {
            let qpn = qp.qpn();
            qp.receive_empty(id).unwrap();
            qp.send().signaled(id).immediate(qpn).empty().unwrap();
            qp.ring();
        }
    }
    let all = take(&mut cq, 24 * 8);
    for qpn in qps.iter().map(|qp| qp.qpn()) {
        for immediate in [None, Some(qpn)] {
            let own = all.iter().filter(|c| c.qpn() == qpn && c.immediate() == immediate);
            assert_eq!(own.map(Completion::id).collect::<Vec<_>>(), [0, 1, 2, 3]);
        }
    }
    rig.assert_idle(&mut cq);
}

fn sends_and_receives_can_complete_in_different_cqs(rig: &Rig) {
    let (mut sends, mut receives) = (rig.cq(4), rig.cq(2));
    let mut qp = looped(rig.pd.rc(&sends).recv_cq(&receives).send_depth(4).recv_depth(2));
    qp.receive_empty(1).unwrap();
    qp.send().signaled(2).empty().unwrap();
    qp.ring();
    assert_eq!((ids(&take(&mut receives, 1)), ids(&take(&mut sends, 1))), (vec![1], vec![2]));
    rig.assert_idle(&mut sends);
}

fn a_small_cq_of_either_entry_size_goes_round(rig: &Rig) {
    for size in [64, 128] {
        let cq = rig.device.cq_builder().cqe_size(size).build(14).unwrap();
        assert_eq!(cq.cqe_size(), if rig.variant == Variant::Direct { size } else { 64 });
        go_round(rig, cq);
    }
}

fn mlx5_cqe_size_chooses_the_entry_size(rig: &Rig) {
    let cq = rig.cq(14);
    assert_eq!(cq.cqe_size(), 128);
    go_round(rig, cq);
}

/// Takes the ring, of 128 entries, round several times, so that the owner bit flips.
fn go_round(rig: &Rig, mut cq: mlx5_direct::CompletionQueue) {
    let mut qp = looped(rig.pd.rc(&cq).send_depth(7).recv_depth(7));
    for round in 0..40 {
        for id in round * 7..round * 7 + 7 {
            qp.receive_empty(id).unwrap();
            qp.send().signaled(id).immediate(id as u32).empty().unwrap();
        }
        qp.ring();
        let (received, sent): (Vec<_>, Vec<_>) =
            take(&mut cq, 14).into_iter().partition(|c| c.operation().is_receive());
        assert_eq!((ids(&received), ids(&sent)[0]), (ids(&sent), round * 7));
        assert!(received.iter().all(|c| c.immediate() == Some(c.id() as u32)));
    }
    rig.assert_idle(&mut cq);
}

fn a_panic_in_the_handler_loses_no_other_completion(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    let mut pool = rig.pd.pool(8).chunk(12).build().unwrap();
    // The first six have a CQE each, and the rest share one.
    for id in 0..12 {
        let request = a.write(target.remote()).id(id);
        let request = if id < 6 || id == 11 { request.signaled(id) } else { request };
        request.buffer(pool.get().unwrap()).unwrap();
    }
    a.ring();
    let mut seen = Vec::new();
    eventually(|| {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            a.cq.poll(|completion| {
                seen.push(completion.id());
                assert!(completion.id() % 3 != 2, "on purpose");
            })
        }));
        (seen.len() >= 12).then_some(())
    });
    assert_eq!((seen, pool.stats().free, a.send_outstanding()), (Vec::from_iter(0..12), 12, 0));
    a.assert_reaches(&mut b);
}

fn a_handler_may_post(rig: &Rig) {
    let mut cq = rig.cq(1);
    let mut qp = looped(rig.pd.rc(&cq).send_depth(1).recv_depth(0));
    qp.nop().signaled(0).post().unwrap();
    qp.ring();
    let mut next = 0;
    while next < 300 {
        poll_some(&mut cq, |completion| {
            assert_eq!(ids(&[completion]), [next]);
            next += 1;
            qp.nop().signaled(next).post().unwrap();
            qp.ring();
        });
    }
}

pub(crate) const SMALL: [usize; 5] = [1, 32, 33, 64, 65];

/// A buffer of 128 bytes of 0xAA.
pub(crate) fn canary(mut buffer: Buffer) -> Buffer {
    buffer.extend_from_slice(&[0xaa; 128]).unwrap();
    buffer
}

/// Asserts that a canary holds `expected`, and is untouched after it.
#[track_caller]
pub(crate) fn assert_canary(completion: Completion, expected: &[u8]) {
    assert_eq!(contents(&completion), expected);
    let mut buffer = completion.into_buffer().unwrap();
    buffer.set_len(128).unwrap();
    assert!(buffer[expected.len()..].iter().all(|&byte| byte == 0xaa), "{:x?}", &buffer[..]);
}

fn scattering<T: mlx5_direct::Transport>(rig: &Rig, size: usize) -> End<T> {
    let cq = rig.device.cq_builder().cqe_size(size).build(512).unwrap();
    rig.end_on(cq, |qp| qp.scatter_to_cqe(true).max_inline(65).recv_sges(3))
}

fn small_messages_fill_their_buffers_and_no_more(rig: &Rig) {
    let (source, word) = (rig.frozen(&pattern(0, 65)), rig.target(8));
    for (added, size) in [(0, 64), (3, 128)] {
        let (mut a, mut b) = (scattering::<Rc>(rig, size), scattering(rig, size));
        connect(&mut a, &mut b);
        for len in SMALL {
            b.receive(0, canary(rig.buffer(128))).unwrap();
            a.send().inline(&source[..len]).unwrap();
            a.read(source.remote()).into_buffer(canary(rig.buffer(128)), len).unwrap();
            assert_canary(a.finish().remove(0), &source[..len]);
            assert_canary(b.one(), &source[..len]);
        }
        a.fetch_add(word.remote(), 3).into_buffer(canary(rig.buffer(128))).unwrap();
        assert_canary(a.finish().remove(0), &u64::to_ne_bytes(added));

        let mut ud = scattering::<Ud>(rig, size);
        let to = ud.destination(&ud.address()).unwrap();
        for len in [0, 24, 25] {
            ud.receive(0, rig.buffer(128)).unwrap();
            ud.send_to(&to).inline(&source[..len]).unwrap();
            ud.ring();
            assert_eq!(contents(&ud.one()), source[..len]);
        }
    }
}

fn small_messages_fill_raw_lists_and_srq_entries(rig: &Rig) {
    for (size, len) in [64, 128].into_iter().flat_map(|size| SMALL.map(|len| (size, len))) {
        let (mut a, mut b) = (scattering::<Rc>(rig, size), scattering(rig, size));
        connect(&mut a, &mut b);
        let mut srq = rig.pd.srq(&b.cq).sges(2).build().unwrap();
        let mut shared = looped(rig.pd.rc(&b.cq).srq(&srq).scatter_to_cqe(true).max_inline(65));
        let (memory, bytes) = (rig.target(256), pattern(len as u64, len));
        let entry = |at, len| Sge::new(memory.iova() + at, len, memory.lkey());

        // SAFETY: the region outlives the receive, and is never lent as a slice.
        unsafe { b.receive_raw(0, &[entry(200, 20), entry(0, 0), entry(3, 100)]) }.unwrap();
        a.send().inline(&bytes).unwrap();
        a.ring();
        assert_eq!(b.one().result(), Ok(len));
        let mut landed = [bytes_at(&memory, 200, 20), bytes_at(&memory, 3, 100)].concat();
        assert!(landed.split_off(len).iter().all(|&byte| byte == 0));
        assert_eq!(landed, bytes);

        srq.receive(0, rig.list(&[20, 100])).unwrap();
        shared.send().inline(&bytes).unwrap();
        shared.ring();
        assert_eq!(contents(&b.one()), bytes);
    }
}

fn data_arrives_inside_cqes_only_when_asked(rig: &Rig) {
    let scattered = |(mut a, mut b): (End<Rc>, End<Rc>)| {
        let before = rig.nic().stats().scattered_cqes;
        for len in SMALL {
            b.receive(0, rig.buffer(128)).unwrap();
            a.send().inline(&pattern(0, len)).unwrap();
        }
        a.finish();
        rig.nic().stats().scattered_cqes - before
    };
    assert_eq!(scattered(rig.rc(|qp| qp.max_inline(65))), 0);
    for (size, expected) in [(64, 2), (128, 4)] {
        let (mut a, mut b) = (scattering(rig, size), scattering(rig, size));
        connect(&mut a, &mut b);
        assert_eq!(scattered((a, b)), expected);
    }
}
