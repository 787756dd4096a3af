//! Masked atomics and swap, against a model that works one bit at a time.

#![allow(unsafe_code)]

use mlx5_direct::{Dc, Operation, PostError, Status, Word};
use mlx5_emulator::{Atomics, Emulator};
use mlx5_testkit::driver::*;

cases!([direct]:
    each_does_what_the_model_does,
    big_endian_replies_are_corrected = each_does_what_the_model_does on Emulator::new().atomics(Atomics::BigEndian),
    a_carry_stops_at_each_boundary,
    they_go_in_chains_and_over_dc,
    bad_requests_are_refused_and_give_the_buffer_back,
    a_raw_reply_is_in_host_order_or_refused,
    they_need_the_right_to_run_atomics,
);

/// A ripple adder, whose carry a boundary bit drops.
fn masked_sum(a: u64, b: u64, boundaries: u64) -> u64 {
    let (mut sum, mut carry) = (0, 0);
    for bit in 0..64 {
        let column = (a >> bit & 1) + (b >> bit & 1) + carry;
        sum |= (column & 1) << bit;
        carry = column >> 1 & !boundaries >> bit;
    }
    sum
}

fn each_does_what_the_model_does(rig: &Rig) {
    for scatter in [false, true] {
        random_operations(rig, scatter, 8, |word| word);
        random_operations(rig, scatter, 4, |word| word as u32);
        random_operations(rig, scatter, 12, |word| word as u32);
    }
}

/// The ring is short, so the 8-byte compare-and-swap, which takes two blocks, often wraps.
fn random_operations<W: Word>(rig: &Rig, scatter: bool, offset: usize, cut: fn(u64) -> W) {
    let (mut a, _b) =
        rig.rc(|qp| qp.masked_atomics().send_depth(3).max_inline(0).scatter_to_cqe(scatter));
    let (memory, size) = (rig.target(24), size_of::<W>());
    let (remote, bits, mut model) =
        (memory.remote().at(offset as u64), u64::MAX >> (64 - 8 * size), 0);
    let mut buffer = rig.buffer(size);
    for round in 0..120 {
        let noise = pattern(round, 32);
        let [value, mask, other, sparse] =
            [0, 8, 16, 24].map(|at| u64::from_le_bytes(*noise[at..].first_chunk().unwrap()));
        let (before, sparse) = (model, sparse & other);
        let (request, operation, after) = match round % 4 {
            0 => (a.swap(remote, cut(value)), Operation::Swap, value),
            1 => (
                a.masked_fetch_add(remote, cut(value), cut(sparse)),
                Operation::FetchAdd,
                masked_sum(before, value, sparse),
            ),
            turn => {
                // It differs from the word outside the mask, and every other time in one bit inside.
                let expected = before ^ !(sparse | 1) ^ (turn & 1);
                let request = a.masked_compare_swap(
                    remote,
                    (cut(expected), cut(sparse | 1)),
                    (cut(value), cut(mask)),
                );
                (
                    request,
                    Operation::CompareSwap,
                    if turn == 2 { before & !mask | value & mask } else { before },
                )
            }
        };
        request.into_buffer(buffer).unwrap();
        model = after & bits;
        let done = a.finish().remove(0);
        assert_eq!(
            (done.operation(), done.result(), done.fetched()),
            (operation, Ok(size), Some(before))
        );
        buffer = done.into_buffer().unwrap();
        assert_eq!(buffer[..], before.to_le_bytes()[..size]);
    }
    let neighbours =
        [bytes_at(&memory, 0, offset), bytes_at(&memory, offset + size, 24 - offset - size)];
    assert_eq!(neighbours.concat(), vec![0; 24 - size]);
}

fn a_carry_stops_at_each_boundary(rig: &Rig) {
    let ((mut a, _b), mut memory) = (rig.rc(|qp| qp.masked_atomics()), rig.target(16));
    memory.write(0, &0x00ff_ffff_00ff_ffffu64.to_ne_bytes()).unwrap();
    memory.write(8, &0x00ff_ffffu32.to_ne_bytes()).unwrap();
    let remote = memory.remote();
    a.masked_fetch_add(remote, 0x1_0000_0001u64, 0x8000).into_buffer(rig.buffer(8)).unwrap();
    a.masked_fetch_add(remote.at(8), 1u32, 0x80).into_buffer(rig.buffer(4)).unwrap();
    a.finish();
    assert_eq!(memory.load_acquire(0), Ok(0x0100_0000_00ff_0000));
    assert_eq!(bytes_at(&memory, 8, 4), 0x00ff_ff00u32.to_ne_bytes());
}

fn they_go_in_chains_and_over_dc(rig: &Rig) {
    let (mut a, server) =
        (rig.end::<Dc>(|qp| qp.masked_atomics().send_depth(4).max_inline(0)), DcServer::new(rig));
    let (to, memory) = (server.destination(&a), rig.target(8));
    for round in 0..10u64 {
        a.chain(|chain| {
            chain.to(&to).swap(memory.remote(), round << 32).into_buffer(rig.buffer(8))?;
            chain
                .to(&to)
                .masked_compare_swap(memory.remote(), (0u64, 0xff), (7, 0xff))
                .into_buffer(rig.buffer(8))?;
            chain.to(&to).fetch_add(memory.remote(), 1).into_buffer(rig.buffer(8))
        })
        .unwrap();
        let fetched: Vec<_> =
            a.finish().iter().skip(1).map(|done| done.fetched().unwrap()).collect();
        assert_eq!(
            (fetched, memory.load_acquire(0)),
            (vec![round << 32, round << 32 | 7], Ok(round << 32 | 8))
        );
    }
}

fn bad_requests_are_refused_and_give_the_buffer_back(rig: &Rig) {
    let ((mut a, mut b), memory) = (rig.rc(|qp| qp.masked_atomics()), rig.target(14));
    let (at, beyond) =
        (|offset| memory.remote().at(offset), |len, room| PostError::OutOfBounds { len, room });
    for (result, expected) in [
        (a.swap(at(2), 1u32).into_buffer(rig.buffer(4)), PostError::Misaligned),
        (a.swap(at(4), 1u64).into_buffer(rig.buffer(8)), PostError::Misaligned),
        (a.swap(at(12), 1u32).into_buffer(rig.buffer(4)), beyond(4, 2)),
        (a.swap(at(8), 1u64).into_buffer(rig.buffer(8)), beyond(8, 6)),
        (a.swap(at(0), 1u32).into_buffer(rig.buffer(3)), beyond(4, 3)),
        (a.swap(at(0), 1u64).into_buffer(rig.buffer(4)), beyond(8, 4)),
    ] {
        let refused = result.unwrap_err();
        assert_eq!(refused.error(), expected);
        assert!(refused.into_buffer().is_some());
    }
    a.assert_reaches(&mut b);
}

fn a_raw_reply_is_in_host_order_or_refused(rig: &Rig) {
    let ((mut a, _b), memory) = (rig.rc(|qp| qp.masked_atomics()), rig.target(16));
    let (remote, reply, lkey) = (memory.remote(), memory.iova() + 8, memory.lkey());
    // SAFETY: the region outlives the requests.
    unsafe {
        (1..3u64).for_each(|new| a.swap(remote, new).into_raw(reply, lkey).unwrap());
        assert_mentions(
            a.swap(remote, 3u32).into_raw(reply, lkey).unwrap_err(),
            &["big-endian", "into_buffer"],
        );
    }
    a.finish();
    assert_eq!((memory.load_acquire(0), memory.load_acquire(8)), (Ok(2), Ok(1)));
}

fn they_need_the_right_to_run_atomics(rig: &Rig) {
    let ((mut a, _b), memory) = (rig.rc(|qp| qp.masked_atomics()), super::private(rig, &[0; 8]));
    a.swap(memory.remote(), 1u32).into_buffer(rig.buffer(4)).unwrap();
    a.ring();
    let done = a.one();
    assert_eq!(
        (status(&done), done.fetched(), memory.load_acquire(0)),
        (Some(Status::RemoteAccess), None, Ok(0))
    );
    assert_mentions(done.result().unwrap_err(), &["swap"]);
}
