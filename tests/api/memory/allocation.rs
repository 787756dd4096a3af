//! Posting and polling neither allocate nor free.

#![allow(unsafe_code)]

use std::hint::black_box;

use mlx5_direct::{CompletionQueue, Pool, PostError, QueuePair, Rc, Sge, Uc, Ud};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    no_request_on_a_connection_allocates,
    datagrams_and_srqs_do_not_allocate,
    refusals_and_failures_do_not_allocate,
    a_send_buffer_and_a_region_allocate_only_when_they_first_meet_a_queue,
);

#[track_caller]
pub(crate) fn assert_no_allocation(body: impl FnOnce()) {
    let before = (heap::allocations(), heap::bytes());
    body();
    assert_eq!((heap::allocations(), heap::bytes()), before, "calls to the allocator");
}

#[test]
#[should_panic(expected = "calls to the allocator")]
fn an_allocation_is_noticed() {
    assert_no_allocation(|| drop(black_box(Box::new(1))));
}

/// The poll that learns of a new QP may free a table that has been outgrown, but allocates nothing.
pub(crate) fn attach(cq: &mut CompletionQueue) {
    let before = heap::allocations();
    assert_eq!((cq.poll(drop), heap::allocations()), (0, before));
}

/// Takes `count` completions, puts their buffers back, and returns the number that failed.
#[track_caller]
pub(crate) fn retire(cq: &mut CompletionQueue, pool: &mut Pool, mut count: usize) -> usize {
    let mut failed = 0;
    while count > 0 {
        poll_some(cq, |completion| {
            failed += usize::from(completion.result().is_err());
            black_box((completion.fetched(), completion.reply_address()));
            completion.into_buffer().into_iter().for_each(|buffer| pool.put(buffer));
            count -= 1;
        });
    }
    failed
}

/// Both kinds of accounting, and both sizes of entry.
fn cqs(rig: &Rig) -> [CompletionQueue; 2] {
    [rig.cq(512), rig.device.cq_builder().credits().cqe_size(128).build(512).unwrap()]
}

fn no_request_on_a_connection_allocates(rig: &Rig) {
    for (mut cq, scatter) in cqs(rig).into_iter().zip([false, true]) {
        let builder = rig.pd.rc(&cq).send_depth(20).send_sges(2).recv_sges(2).max_inline(200);
        let mut qp = looped(builder.scatter_to_cqe(scatter));
        let (mut pool, memory) = (rig.pd.pool(256).build().unwrap(), rig.target(1024));
        let (remote, raw) = (memory.remote(), Sge::new(memory.iova() + 512, 200, memory.lkey()));

        attach(&mut cq);
        assert_no_allocation(|| {
            // Enough for inline data to wrap at the end of the ring.
            for len in 100..160 {
                let (bytes, slice) = (&[7; 200][..len], memory.slice(256..280).unwrap());
                let mut list = pool.get().unwrap();
                list.link(pool.get().unwrap());
                qp.receive(0, list).unwrap();
                qp.refill_from(&mut pool, 3).unwrap();
                // SAFETY: the region outlives the requests, and is never lent as a slice.
                unsafe {
                    qp.receive_raw(0, &[raw]).unwrap();
                    qp.refill_raw([(0, raw)]).unwrap();
                    qp.write(remote).gather_raw(&[raw]).unwrap();
                    qp.read(remote).scatter_raw(&[raw]).unwrap();
                    qp.fetch_add(remote, 1).into_raw(raw.addr, raw.lkey).unwrap();
                }
                qp.receive_empty(0).unwrap();
                qp.send().inline(&bytes[..8]).unwrap();
                qp.ring();
                qp.send().solicited().inline(bytes).unwrap();
                qp.send().immediate(1).inline_pieces(&[bytes, b"more"]).unwrap();
                qp.send().inline_with(200, |_| len).unwrap();
                qp.send().header(bytes).gather(&[slice]).unwrap();
                qp.send().buffer(pool.get().unwrap()).unwrap();
                qp.chain(|chain| {
                    chain.write(remote).immediate(2).fence().gather(&[slice, slice])?;
                    chain.read(remote).scatter(&[memory.sink(768..)?])?;
                    chain.read(remote).into_buffer(pool.get().unwrap(), len)?;
                    chain.fetch_add(remote, 1).into_buffer(pool.get().unwrap())?;
                    chain.compare_swap(remote, 1, 2).into_buffer(pool.get().unwrap())?;
                    Ok(chain.nop().signaled(0).post()?)
                })
                .unwrap();
                qp.ring();
                assert_eq!(retire(&mut cq, &mut pool, 7 + 5), 0);
                qp.write(remote).empty().unwrap();
                qp.drain(&mut cq, PATIENCE, drop).unwrap();
            }
        });
    }
}

fn datagrams_and_srqs_do_not_allocate(rig: &Rig) {
    for mut cq in cqs(rig) {
        let (mut srq, mut register) =
            (rig.pd.srq(&cq).build().unwrap(), rig.pd.blueflame_register());
        let mut ud: QueuePair<Ud, _> = rig.pd.ud(&cq).srq(&srq).build_sharing(&register).unwrap();
        let mut uc: QueuePair<Uc> = rig.pd.uc(&cq).recv_depth(1).build().unwrap();
        uc.connect(&uc.address()).unwrap();
        let (to, mut pool) =
            (ud.destination(&ud.address()).unwrap(), rig.pd.pool(64).build().unwrap());

        attach(&mut cq);
        assert_no_allocation(|| {
            for _ in 0..20 {
                srq.refill_from(&mut pool, 2).unwrap();
                ud.send_to(&to).inline(b"datagram").unwrap();
                ud.send_to(&to).buffer(pool.get().unwrap()).unwrap();
                ud.signal_tail_on(&mut register).unwrap();
                uc.receive(0, pool.get().unwrap()).unwrap();
                uc.send().signaled(0).inline(b"unreliable").unwrap();
                uc.ring();
                assert_eq!(retire(&mut cq, &mut pool, 5), 0);
            }
        });
    }
}

fn refusals_and_failures_do_not_allocate(rig: &Rig) {
    let (mut a, _b): (End<Rc>, _) = rig.rc(|qp| qp.send_depth(4));
    let (mut pool, forged) = (rig.pd.pool(8).build().unwrap(), rig.deregistered());
    attach(&mut a.cq);
    assert_no_allocation(|| {
        let refused = a.chain::<()>(|chain| {
            loop {
                chain.send().buffer(pool.get().unwrap())?;
            }
        });
        pool.put(refused.unwrap_err().into_buffer().unwrap());
        assert!(matches!(a.send().inline(&[0; 65]), Err(PostError::InlineTooLong { .. })));

        a.refill_from(&mut pool, 2).unwrap();
        (0..4).for_each(|_| a.read(forged).into_buffer(pool.get().unwrap(), 8).unwrap());
        assert_eq!(a.nop().post(), Err(PostError::Full));
        a.ring();
        assert_eq!(retire(&mut a.cq, &mut pool, 6), 6);
    });
}

fn a_send_buffer_and_a_region_allocate_only_when_they_first_meet_a_queue(rig: &Rig) {
    let (mut cq, inbox) = (rig.cq(256), rig.target(8));
    let (mut qp, mut message) = (looped(rig.pd.rc(&cq)), rig.pd.send_buffer(rig.filled(b"x")));
    let mut receives = qp.take_receive_queue().unwrap();
    let mut round = || {
        message.get_mut().unwrap()[0] += 1;
        receives.receive_into(0, inbox.sink(..).unwrap()).unwrap();
        qp.send().signaled(0).range(&mut message, ..).unwrap();
        qp.ring();
        (0..2).for_each(|_| assert_eq!(eventually(|| cq.poll_one()).result(), Ok(1)));
    };
    round();
    assert_no_allocation(|| (0..5).for_each(|_| round()));
}
