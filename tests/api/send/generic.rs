//! Code that is generic over queues, and chains with an error type of the caller's.

use mlx5_direct::{
    Completion, CompletionQueue, Connected, Destination, Operation, PostError, PostRecv, PostSend,
    QpState, Rc, Refused, RemoteRegion, Sge, Uc, Ud,
};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    one_function_posts_to_a_qp_and_to_a_chain,
    one_function_posts_receives_to_any_queue,
    a_chain_gives_the_caller_s_own_error_and_posts_nothing,
    a_qp_that_is_pinned_to_its_thread_goes_on_as_it_was,
);

fn messages<T: Connected>(queue: &mut impl PostSend<T>, to: RemoteRegion) -> Result<(), PostError> {
    queue.write(to).signaled(0).inline(&5u64.to_ne_bytes())?;
    queue.send().signaled(1).inline(b"sent")
}

fn fetches(rig: &Rig, queue: &mut impl PostSend<Rc>, to: RemoteRegion) -> Result<(), Refused> {
    queue.fetch_add(to, 2).into_buffer(rig.buffer(8))?;
    queue.compare_swap(to, 7, 9).into_buffer(rig.buffer(8))?;
    queue.read(to).fence().into_buffer(rig.buffer(8), 8)
}

fn datagram(queue: &mut impl PostSend<Ud>, to: &Destination) -> Result<(), PostError> {
    queue.send_to(to).inline(b"sent")
}

fn one_function_posts_to_a_qp_and_to_a_chain(rig: &Rig) {
    let (mut rc, mut uc) = (rig.rc(|qp| qp), rig.pair::<Uc>(|qp| qp));
    let (mut ud, mut peer) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp));
    let (targets, destination) = ([rig.target(8), rig.target(8)], ud.destination(&peer.address()));
    let ([to, uc_to], destination) =
        (targets.each_ref().map(|one| one.remote()), destination.unwrap());
    for chained in [false, true] {
        rc.1.receive(0, rig.buffer(64)).unwrap();
        uc.1.receive(0, rig.buffer(64)).unwrap();
        peer.receive(0, rig.buffer(64)).unwrap();
        if chained {
            rc.0.chain(|chain| {
                messages(chain, to).map_err(Refused::from).and_then(|()| fetches(rig, chain, to))
            })
            .unwrap();
            uc.0.try_chain(|chain| messages(chain, uc_to)).unwrap();
            ud.try_chain(|chain| datagram(chain, &destination)).unwrap();
        } else {
            messages(&mut rc.0.qp, to).unwrap();
            fetches(rig, &mut rc.0.qp, to).unwrap();
            messages(&mut uc.0.qp, uc_to).unwrap();
            datagram(&mut ud.qp, &destination).unwrap();
        }
        let all = rc.0.finish();
        assert_eq!([all[2].fetched(), all[3].fetched()], [Some(5), Some(7)]);
        assert_eq!(contents(&all[4]), 9u64.to_ne_bytes());
        assert_eq!((ids(&uc.0.finish()), ud.finish().len()), (vec![0, 1], 0));
        for arrived in [rc.1.one(), uc.1.one(), peer.one()] {
            assert_eq!(contents(&arrived), b"sent");
        }
        assert_eq!(targets[1].load_acquire(0), Ok(5));
    }
}

/// Posts a receive in each way, and has `sender` fill them.
#[allow(unsafe_code)]
fn receive_all(
    rig: &Rig,
    queue: &mut impl PostRecv,
    cq: &mut CompletionQueue,
    sender: &mut End<Rc>,
) {
    let (inbox, mut pool) = (rig.target(3), rig.pd.pool(8).build().unwrap());
    let byte = |at| Sge::new(inbox.iova() + at, 1, inbox.lkey());
    assert_eq!(queue.refill_from(&mut pool, 1).unwrap(), 1);
    queue.receive(1, rig.buffer(8)).unwrap();
    assert_eq!(queue.refill([(2, rig.buffer(8))]).unwrap(), 1);
    queue.receive_into(3, inbox.sink(..1).unwrap()).unwrap();
    // SAFETY: the region is kept, and not read, until these have been polled.
    unsafe {
        queue.receive_raw(4, &[byte(1)]).unwrap();
        assert_eq!(queue.refill_raw([(5, byte(2))]), Ok(1));
    }
    queue.receive_empty(6).unwrap();
    assert_eq!(queue.receive_empty(7), Err(PostError::Full));

    (0..6).for_each(|n| sender.send().inline(&[n]).unwrap());
    sender.send().empty().unwrap();
    sender.finish();
    let all = take(cq, 7);
    assert!(ids(&all).into_iter().eq(0..7));
    assert!(all[..3].iter().flat_map(contents).chain(bytes_at(&inbox, 0, 3)).eq(0..6));
}

fn one_function_posts_receives_to_any_queue(rig: &Rig) {
    let (mut a, End { mut qp, mut cq }) = rig.rc(|qp| qp.recv_depth(7));
    receive_all(rig, &mut qp, &mut cq, &mut a);
    receive_all(rig, &mut qp.take_receive_queue().unwrap(), &mut cq, &mut a);

    let mut srq = rig.pd.srq(&cq).depth(7).build().unwrap();
    let (mut a, mut qp) = (rig.end::<Rc>(|qp| qp), rig.pd.rc(&cq).srq(&srq).build().unwrap());
    connect(&mut a, &mut qp);
    receive_all(rig, &mut srq, &mut cq, &mut a);
}

#[derive(Debug, PartialEq)]
enum Own {
    Post(PostError),
    ChangedMind,
}

impl From<PostError> for Own {
    fn from(error: PostError) -> Self {
        Self::Post(error)
    }
}

fn a_chain_gives_the_caller_s_own_error_and_posts_nothing(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.send_depth(4)), rig.target(8));
    let mut pool = rig.pd.pool(8).build().unwrap();
    let mut post = |a: &mut End<Rc>, count, end: Result<u64, Own>| {
        a.try_chain(|chain| {
            for id in 0..count {
                let request = chain.fetch_add(target.remote(), 1).signaled(id);
                request.into_buffer(pool.get().unwrap()).map_err(|refused| refused.error())?;
            }
            end
        })
    };
    assert_eq!(post(&mut a, 3, Err(Own::ChangedMind)), Err(Own::ChangedMind));
    assert_eq!(post(&mut a, 5, Ok(0)), Err(Own::Post(PostError::ChainTooLong)));
    assert_eq!(post(&mut a, 2, Ok(42)), Ok(42));
    assert!(a.finish().iter().map(Completion::fetched).eq([Some(0), Some(1)]));
    a.abort().unwrap();
    assert_eq!(post(&mut a, 0, Ok(0)), Err(Own::Post(PostError::WrongState(QpState::Failed))));
    assert_eq!((target.load_acquire(0), pool.stats().free), (Ok(2), pool.stats().buffers));
}

fn a_qp_that_is_pinned_to_its_thread_goes_on_as_it_was(rig: &Rig) {
    let ((End { mut qp, mut cq }, _b), target) = (rig.rc(|qp| qp.send_depth(8)), rig.target(8));
    // An odd number of doorbells, and a request that has had none.
    qp.write(target.remote()).signaled(0).empty().unwrap();
    qp.ring();
    qp.write(target.remote()).signaled(1).empty().unwrap();
    let doorbell = qp.doorbell();
    let mut qp = qp.pin_to_thread();
    qp.ring();
    assert_eq!((ids(&take(&mut cq, 2)), qp.doorbell()), (vec![0, 1], doorbell));
    for n in 0..20u64 {
        qp.write(target.remote()).signaled(n).inline(&n.to_ne_bytes()).unwrap();
        qp.ring();
        assert_eq!((one(&mut cq).id(), target.load_acquire(0)), (n, Ok(n)));
    }
    qp.write(target.remote()).buffer(rig.filled(b"x")).unwrap();
    qp.drain(&mut cq, PATIENCE, |done| assert_eq!(done.operation(), Operation::Write)).unwrap();
    qp.receive_empty(2).unwrap();
    drop(qp);
    assert_eq!(one(&mut cq).id(), 2);
}
