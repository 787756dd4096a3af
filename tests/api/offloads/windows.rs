//! Memory windows: binding, the two ways to invalidate, and the fence.

use mlx5_direct::WqeTrace;
use mlx5_direct::{Access, Operation, PostError, Rc, RemoteRegion, Status, Uc};
use mlx5_hwdefs::CtrlFlags;
use mlx5_testkit::driver::*;

use super::private;

cases!([direct, verbs, softroce]:
    a_window_lends_a_range_and_its_token_may_follow_at_once,
    a_window_grants_only_its_access_within_its_region,
    an_invalidation_revokes_it,
    the_peer_can_invalidate_it,
    an_old_token_opens_nothing_after_the_next_binding,
    it_can_be_bound_more_times_than_it_has_keys,
    dropping_it_revokes_it,
    binding_it_twice_fails,
    bad_bindings_are_refused,
    it_keeps_its_region_registered,
    a_window_works_on_uc,
);
cases!([direct, verbs]:
    a_window_grants_only_its_range,
    it_serves_only_the_peer_of_its_qp,
    a_region_cannot_be_invalidated_from_afar,
    it_is_with_one_qp_at_a_time,
    everything_drops_in_every_order_with_work_in_flight,
);
cases!([direct]: the_request_after_a_binding_is_fenced_however_late_it_comes);

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn pair(rig: &Rig) -> (End<Rc>, End<Rc>) {
    rig.rc(|qp| qp.windows())
}

/// Writes one byte, and returns the status if that fails.
#[track_caller]
pub(super) fn poke(peer: &mut End<Rc>, remote: RemoteRegion) -> Option<Status> {
    peer.write(remote).signaled(0).inline(&[0xee]).unwrap();
    peer.ring();
    status(&peer.one())
}

pub(super) const DENIED: Option<Status> = Some(Status::RemoteAccess);

fn a_window_lends_a_range_and_its_token_may_follow_at_once(rig: &Rig) {
    let ((mut a, mut b), bytes) = (pair(rig), pattern(1, 64));
    let (region, mut window) = (private(rig, &bytes), rig.pd.window().unwrap());
    assert!(window.remote().is_empty());
    b.receive(0, rig.buffer(64)).unwrap();
    let access = BOTH | Access::REMOTE_ATOMIC;
    a.bind(&mut window, region.piece(8..40).unwrap(), access).signaled(1).post().unwrap();
    a.send().inline(&window.remote().to_bytes()).unwrap();
    a.ring();

    let token = RemoteRegion::from_bytes(&contents(&b.one())).unwrap();
    assert_eq!((token.addr(), token.len()), (region.iova() + 8, 32));
    b.read(token).into_buffer(rig.buffer(32), 32).unwrap();
    assert_eq!(contents(&b.finish()[0]), bytes[8..40]);
    b.write(token.at(24)).inline(&40u64.to_ne_bytes()).unwrap();
    b.fetch_add(token.at(24), 2).into_buffer(rig.buffer(8)).unwrap();
    b.finish();
    assert_eq!(region.load_acquire(32), Ok(42));
    let bound = a.finish().remove(0);
    assert_eq!((bound.id(), bound.operation(), bound.result()), (1, Operation::Bind, Ok(0)));
}

fn a_window_grants_only_its_access_within_its_region(rig: &Rig) {
    assert_denies(rig, [(Access::REMOTE_READ, 8), (BOTH, 24)]);
}

/// Soft-RoCE holds an access against the region's range, and not the window's.
fn a_window_grants_only_its_range(rig: &Rig) {
    assert_denies(rig, [(BOTH, 7), (BOTH, 16)]);
}

/// Binds bytes 8 to 15 of 24 with each access, and writes at its offset.
fn assert_denies(rig: &Rig, writes: [(Access, u64); 2]) {
    let (region, denied) = (private(rig, &[0; 24]), writes.map(|write| (write, DENIED)));
    for ((access, offset), expected) in denied.into_iter().chain([((BOTH, 15), None)]) {
        let ((mut a, mut b), mut window) = (pair(rig), rig.pd.window().unwrap());
        a.bind(&mut window, region.piece(8..16).unwrap(), access).post().unwrap();
        a.finish();
        let remote = RemoteRegion::new(region.iova() + offset, 1, window.remote().rkey());
        assert_eq!(poke(&mut b, remote), expected, "{access:?} at {offset}");
    }
    assert_eq!(bytes_at(&region, 0, 24), [&[0; 15][..], &[0xee], &[0; 8]].concat());
}

fn an_invalidation_revokes_it(rig: &Rig) {
    let ((mut a, mut b), region, mut window) =
        (pair(rig), private(rig, &[0]), rig.pd.window().unwrap());
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    let token = window.remote();
    a.invalidate(&mut window).signaled(2).post().unwrap();
    let done = a.finish().remove(0);
    assert_eq!((done.id(), done.operation(), window.remote().len()), (2, Operation::Invalidate, 0));
    assert_eq!((poke(&mut b, token), bytes_at(&region, 0, 1)), (DENIED, vec![0]));
}

fn the_peer_can_invalidate_it(rig: &Rig) {
    let ((mut a, mut b), region, mut window) =
        (pair(rig), private(rig, &[0; 4]), rig.pd.window().unwrap());
    let mut token = window.remote();
    for round in 0..4 {
        a.receive(0, rig.buffer(64)).unwrap();
        a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
        a.finish();
        token = window.remote();
        b.write(token.at(round)).inline(&[1]).unwrap();
        let request = b.send_invalidating(token);
        match round {
            0 => request.inline(b"done").unwrap(),
            1 => request.solicited().buffer(rig.filled(b"done")).unwrap(),
            2 => request.header(b"do").buffer(rig.filled(b"ne")).unwrap(),
            _ => request.inline_pieces(&[b"d", b"one"]).unwrap(),
        }
        b.finish();
        let got = a.one();
        assert_eq!(
            (contents(&got), got.invalidated(), got.immediate()),
            (b"done".into(), Some(token.rkey()), None)
        );
    }
    a.receive_empty(0).unwrap();
    b.send().immediate(5).empty().unwrap();
    b.finish();
    assert_eq!(a.one().invalidated(), None);
    assert_eq!((poke(&mut b, token), bytes_at(&region, 0, 4)), (DENIED, vec![1; 4]));
}

fn an_old_token_opens_nothing_after_the_next_binding(rig: &Rig) {
    let ((mut a, mut b), region, mut window) =
        (pair(rig), private(rig, &[0]), rig.pd.window().unwrap());
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    let old = window.remote();
    a.invalidate(&mut window).post().unwrap();
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    a.finish();
    assert_eq!((poke(&mut b, window.remote()), poke(&mut b, old)), (None, DENIED));
}

/// In a short ring, where a binding's three blocks start at every place.
fn it_can_be_bound_more_times_than_it_has_keys(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.windows().send_depth(3));
    let (region, mut window) = (private(rig, &[0; 300]), rig.pd.window().unwrap());
    for at in 0..300 {
        a.bind(&mut window, region.piece(at..=at).unwrap(), BOTH).post().unwrap();
        a.finish();
        assert_eq!(poke(&mut b, window.remote()), None);
        a.invalidate(&mut window).post().unwrap();
    }
    a.finish();
    assert_eq!(bytes_at(&region, 0, 300), [0xee; 300]);
}

fn dropping_it_revokes_it(rig: &Rig) {
    let ((mut a, mut b), region, mut window) =
        (pair(rig), private(rig, &[0]), rig.pd.window().unwrap());
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    a.finish();
    let token = window.remote();
    drop(window);
    assert_eq!(poke(&mut b, token), DENIED);
}

fn binding_it_twice_fails(rig: &Rig) {
    let ((mut a, _b), region, mut window) =
        (pair(rig), private(rig, &[0]), rig.pd.window().unwrap());
    (1..3).for_each(|id| {
        a.bind(&mut window, region.piece(..).unwrap(), BOTH).signaled(id).post().unwrap()
    });
    a.ring();
    let done = a.take(2);
    assert_eq!(outcomes(&done), [(1, None), (2, Some(Status::MemoryWindowBind))]);
    assert_mentions(done[1].result().unwrap_err(), &["bind 2", "bound already"]);
}

fn bad_bindings_are_refused(rig: &Rig) {
    let ((mut a, mut b), other) = (pair(rig), rig.again());
    let (region, plain, foreign) = (private(rig, &[0; 8]), rig.target(8), private(&other, &[0; 8]));
    let frozen = rig.pd.frozen(vec![0; 8], Access::WINDOWS).unwrap();
    let (mut window, whole) = (rig.pd.window().unwrap(), region.piece(..).unwrap());
    let before = window.remote();
    for (piece, access, complaint) in [
        (plain.piece(..), BOTH, "Access::WINDOWS"),
        (frozen.piece(..), BOTH, "frozen"),
        (frozen.piece(..), Access::REMOTE_ATOMIC, "frozen"),
        (region.piece(4..4), BOTH, "0 bytes"),
        (Ok(whole), Access::RELAXED_ORDERING, "only remote"),
        (foreign.piece(..), BOTH, "another protection domain"),
    ] {
        assert_mentions(
            a.bind(&mut window, piece.unwrap(), access).post().unwrap_err(),
            &[complaint],
        );
    }
    assert_eq!(region.piece(4..9).unwrap_err(), PostError::OutOfBounds { len: 5, room: 4 });
    let refused = a.bind(&mut other.pd.window().unwrap(), whole, BOTH).post();
    assert_eq!((refused, window.remote()), (Err(PostError::WrongDomain), before));

    a.bind(&mut window, frozen.piece(..).unwrap(), Access::REMOTE_READ).post().unwrap();
    a.assert_reaches(&mut b);
}

fn it_keeps_its_region_registered(rig: &Rig) {
    let ((mut a, mut b), mut window) = (pair(rig), rig.pd.window().unwrap());
    a.bind(&mut window, private(rig, b"kept").piece(..).unwrap(), BOTH).post().unwrap();
    a.finish();
    rig.pd.reclaim();
    b.read(window.remote()).into_buffer(rig.buffer(4), 4).unwrap();
    assert_eq!(contents(&b.finish()[0]), b"kept");
}

fn a_window_works_on_uc(rig: &Rig) {
    let (mut a, mut b) = rig.pair::<Uc>(|qp| qp.windows());
    let (region, mut window) = (private(rig, &[0; 2]), rig.pd.window().unwrap());
    a.receive_empty(0).unwrap();
    a.bind(&mut window, region.piece(1..).unwrap(), Access::REMOTE_WRITE).post().unwrap();
    a.finish();
    b.write(window.remote()).immediate(0).inline(&[7]).unwrap();
    b.finish();
    assert_eq!((a.one().result(), bytes_at(&region, 0, 2)), (Ok(1), vec![0, 7]));
}

fn it_serves_only_the_peer_of_its_qp(rig: &Rig) {
    let ((mut a, mut b), (_c, mut d)) = (pair(rig), pair(rig));
    let (region, mut window) = (private(rig, &[0]), rig.pd.window().unwrap());
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    a.finish();
    assert_eq!((poke(&mut d, window.remote()), poke(&mut b, window.remote())), (DENIED, None));
}

fn a_region_cannot_be_invalidated_from_afar(rig: &Rig) {
    let ((mut a, mut b), region) = (pair(rig), rig.target(8));
    a.receive_empty(0).unwrap();
    b.send_invalidating(region.remote()).empty().unwrap();
    b.ring();
    assert_eq!(status(&b.one()), Some(Status::RemoteInvalidRequest));
    assert_eq!(poke(&mut pair(rig).0, region.remote()), None);
}

fn it_is_with_one_qp_at_a_time(rig: &Rig) {
    let ((mut a, _b), (mut c, mut d)) = (pair(rig), pair(rig));
    let (region, mut window) = (private(rig, &[0]), rig.pd.window().unwrap());
    let piece = region.piece(..).unwrap();
    a.bind(&mut window, piece, BOTH).post().unwrap();
    a.invalidate(&mut window).post().unwrap();
    assert_mentions(c.bind(&mut window, piece, BOTH).post().unwrap_err(), &["another QP", "drain"]);
    a.finish();
    c.bind(&mut window, piece, BOTH).post().unwrap();
    c.finish();
    assert_eq!(poke(&mut d, window.remote()), None);
}

fn everything_drops_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let ((End { mut qp, cq }, b), region) = (pair(rig), private(rig, &[0; 8]));
        let [mut bound, mut waiting] = [(); 2].map(|()| rig.pd.window().unwrap());
        qp.bind(&mut bound, region.piece(..).unwrap(), BOTH).post().unwrap();
        // It finds no receive, and holds the second binding up.
        qp.send().empty().unwrap();
        qp.bind(&mut waiting, region.piece(..).unwrap(), BOTH).post().unwrap();
        qp.ring();
        [Box::new((qp, b)), Box::new(cq), Box::new(region), Box::new(bound), Box::new(waiting)]
    });
}

fn the_request_after_a_binding_is_fenced_however_late_it_comes(rig: &Rig) {
    let ((mut a, _b), region, mut window) =
        (pair(rig), private(rig, &[0]), rig.pd.window().unwrap());
    rig.nic().pause();
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    a.ring();
    // A chain that is called off does not use the fence up.
    let called_off =
        a.chain(|chain| Ok(chain.nop().post().and_then(|()| chain.send().inline(&[0; 999]))?));
    assert!(called_off.is_err());
    a.chain(|chain| Ok(chain.nop().post().and_then(|()| chain.nop().post())?)).unwrap();
    a.invalidate(&mut window).post().unwrap();
    a.nop().fence().post().unwrap();
    a.bind(&mut window, region.piece(..).unwrap(), BOTH).post().unwrap();
    a.signal_tail().unwrap();
    a.ring();

    let fence = |wqe: &WqeTrace| ctrl(wqe).flags.difference(CtrlFlags::SIGNALED);
    let fences: Vec<_> = a.outstanding_wqes().iter().map(fence).collect();
    let (none, small, full) = (CtrlFlags::empty(), CtrlFlags::SMALL_FENCE, CtrlFlags::FENCE);
    assert_eq!(fences, [none, small, none, none, full, none, small]);
    rig.nic().resume();
    a.finish();
}
