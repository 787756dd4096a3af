//! A chain is taken whole or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::{PostError, Refused, Ud};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_chain_of_every_operation_takes_one_doorbell,
    a_chain_that_does_not_fit_gives_its_buffers_back_and_goes_out_once_later,
    a_bad_request_undoes_those_before_it,
    a_chain_that_can_never_fit_is_not_retryable,
    half_the_depth_always_fits_in_the_end,
    a_panic_undoes_the_chain,
    a_panic_while_writing_in_place_posts_nothing,
    a_chain_of_datagrams_arrives,
);

fn a_chain_of_every_operation_takes_one_doorbell(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(16));
    let word = target.remote();
    b.receive(0, rig.buffer(8)).unwrap();
    let value = a.chain(|chain| {
        chain.write(word).signaled(0).inline(&5u64.to_ne_bytes())?;
        chain.fetch_add(word, 2).id(1).into_buffer(rig.buffer(8))?;
        chain.compare_swap(word, 7, 11).id(2).into_buffer(rig.buffer(8))?;
        chain.read(word).id(3).into_buffer(rig.buffer(8), 8)?;
        chain.send().signaled(4).inline(b"sent")?;
        chain.nop().signaled(5).post()?;
        Ok("the closure's value")
    });
    assert_eq!(value.unwrap(), "the closure's value");

    let done = a.finish();
    assert_eq!((ids(&done), a.send_counters().doorbells), (vec![0, 1, 2, 3, 4, 5], 1));
    assert_eq!((done[1].fetched(), done[2].fetched()), (Some(5), Some(7)));
    assert_eq!(contents(&done[3]), 11u64.to_ne_bytes());
    assert_eq!(contents(&b.one()), b"sent");
}

fn a_chain_that_does_not_fit_gives_its_buffers_back_and_goes_out_once_later(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(16));
    (0..8).for_each(|id| b.receive(id, rig.buffer(8)).unwrap());
    (0..13).for_each(|id| a.nop().signaled(id).post().unwrap());
    let before = a.outstanding_wqes();
    let post = |a: &mut End<_>, buffers: Vec<_>| {
        a.chain(|chain| buffers.into_iter().try_for_each(|buffer| chain.send().buffer(buffer)))
    };

    let refused = post(&mut a, (0..4).map(|n| rig.filled(&[n])).collect()).unwrap_err();
    assert_eq!(refused.error(), PostError::Full);
    assert_eq!((a.send_free(), a.outstanding_wqes()), (3, before));
    assert_eq!(a.finish().len(), 13);
    rig.assert_idle(&mut b.cq);

    post(&mut a, refused.into_buffer().unwrap().into_list().collect()).unwrap();
    assert_eq!(a.finish().len(), 4);
    assert_eq!(b.take(4).iter().map(contents).collect::<Vec<_>>(), [[0], [1], [2], [3]]);
    rig.assert_idle(&mut b.cq);
}

fn a_bad_request_undoes_those_before_it(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    let refused = a.chain(|chain| {
        chain.write(target.remote()).signaled(1).inline(b"never")?;
        chain.write(target.remote()).buffer(rig.filled(b"first"))?;
        chain.write(target.remote()).buffer(rig.filled(b"too long!"))
    });
    let refused = refused.unwrap_err();
    assert_eq!(refused.error(), PostError::OutOfBounds { len: 9, room: 8 });
    let back: Vec<_> = refused.into_buffer().unwrap().into_list().map(|b| b.to_vec()).collect();
    assert_eq!(back, [&b"first"[..], b"too long!"]);

    assert_eq!(a.send_counters().posted, 0);
    a.assert_reaches(&mut b);
    assert_eq!(bytes_at(&target, 0, 8), [0; 8]);
}

fn nops(end: &mut End<mlx5_direct::Rc>, count: usize) -> Result<(), Refused> {
    end.chain(|chain| Ok((0..count).try_for_each(|_| chain.nop().post())?))
}

fn a_chain_that_can_never_fit_is_not_retryable(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.send_depth(16));
    let error = nops(&mut a, 17).unwrap_err().error();
    assert_eq!((error, error.is_retryable()), (PostError::ChainTooLong, false));

    // No CQE is due for an unsignalled request, so polling would never make room.
    a.nop().post().unwrap();
    assert_eq!(nops(&mut a, 16).unwrap_err().error(), PostError::ChainTooLong);
    a.finish();
    nops(&mut a, 16).unwrap();
    assert!(a.finish().is_empty());
}

fn half_the_depth_always_fits_in_the_end(rig: &Rig) {
    for depth in [2, 7, 16] {
        let (mut a, _b) = rig.rc(|qp| qp.send_depth(depth));
        for count in (1..=depth / 2).flat_map(|count| [count, depth / 2, depth / 2]) {
            eventually(|| {
                let refusal = nops(&mut a, count).err().map(|refused| refused.error());
                assert!(refusal.is_none_or(|error| error.is_retryable()), "{refusal:?}");
                a.ring();
                if refusal.is_some() {
                    assert_eq!(a.cq.poll(drop), 0);
                }
                refusal.is_none().then_some(())
            });
        }
        a.finish();
    }
}

fn a_panic_undoes_the_chain(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    let mut pool = rig.pd.pool(8).chunk(2).build().unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        a.chain::<()>(|chain| {
            chain.write(target.remote()).signaled(1).inline(b"never")?;
            chain.send().buffer(pool.get().unwrap())?;
            panic!("on purpose");
        })
    }));
    assert!(outcome.is_err());
    assert_eq!((a.send_outstanding(), pool.stats().free), (0, 2));
    a.assert_reaches(&mut b);
    assert_eq!(bytes_at(&target, 0, 8), [0; 8]);
}

fn a_panic_while_writing_in_place_posts_nothing(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        a.send().inline_with(64, |room| {
            room.fill(0xff);
            panic!("on purpose");
        })
    }));
    assert!(outcome.is_err());
    assert_eq!(a.send_outstanding(), 0);
    a.assert_reaches(&mut b);
}

fn a_chain_of_datagrams_arrives(rig: &Rig) {
    let (mut a, mut b) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp));
    let to = a.destination(&b.address()).unwrap();
    b.refill((0..).zip(rig.pd.buffers(16, 64).unwrap())).unwrap();
    a.chain(|chain| Ok((0..16).try_for_each(|n| chain.send_to(&to).inline(&[n]))?)).unwrap();
    a.finish();
    assert_eq!(b.take(16).iter().flat_map(contents).collect::<Vec<_>>(), Vec::from_iter(0..16));
}
