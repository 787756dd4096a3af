//! Indirect keys: their access flags, limits and lifetimes. [`super::layouts`] checks the bytes.

use mlx5_direct::{Access, ErrorKind, Layout, Operation, PostError, Rc, RemoteRegion, Status};
use mlx5_testkit::driver::*;

use super::private;
use super::windows::{DENIED, poke};

cases!([direct]:
    a_key_can_be_used_by_the_very_next_request,
    peers_have_only_the_access_and_the_range_of_the_mapping,
    an_invalidated_key_opens_nothing_until_it_is_mapped_again,
    an_alias_shifts_the_address_and_a_list_puts_it_back,
    the_longest_layouts_fit_anywhere_in_the_ring,
    bad_layouts_are_refused_and_change_nothing,
    a_frozen_piece_can_be_read_but_never_written,
    a_region_is_let_go_once_a_later_mapping_has_succeeded,
    a_flushed_mapping_leaves_the_old_regions_registered,
    everything_drops_in_every_order_with_work_in_flight,
);

const WRITE: Access = Access::REMOTE_WRITE;

fn pair(rig: &Rig) -> (End<Rc>, End<Rc>) {
    rig.rc(|qp| qp.indirect_keys(4))
}

fn a_key_can_be_used_by_the_very_next_request(rig: &Rig) {
    let ((mut a, mut b), mut key) = (pair(rig), rig.pd.indirect_key(2).unwrap());
    let (first, second) = (rig.frozen(b"..hello"), private(rig, b" world.."));
    assert_eq!(key.slice(..1).unwrap_err(), PostError::OutOfBounds { len: 1, room: 0 });
    b.receive(0, rig.buffer(16)).unwrap();
    let pieces = [first.piece(2..).unwrap(), first.piece(..0).unwrap(), second.piece(..6).unwrap()];
    a.map(&mut key, Layout::list(&pieces), Access::empty()).signaled(1).post().unwrap();
    a.ring();
    a.send().gather(&[key.slice(..).unwrap()]).unwrap();
    let mapped = a.finish().remove(0);
    assert_eq!((mapped.id(), mapped.operation(), key.len()), (1, Operation::Map, 11));
    assert_eq!(contents(&b.one()), b"hello world");
}

fn peers_have_only_the_access_and_the_range_of_the_mapping(rig: &Rig) {
    let (region, mut key) = (rig.target(8), rig.pd.indirect_key(1).unwrap());
    for (access, offset, expected) in
        [(WRITE, 3, None), (WRITE, 4, DENIED), (Access::REMOTE_READ, 0, DENIED)]
    {
        let (mut a, mut b) = pair(rig);
        a.map(&mut key, Layout::list(&[region.piece(2..6).unwrap()]), access).post().unwrap();
        a.finish();
        assert_eq!(poke(&mut b, RemoteRegion::new(offset, 1, key.remote().rkey())), expected);
    }
    assert_eq!(bytes_at(&region, 0, 8), [0, 0, 0, 0, 0, 0xee, 0, 0]);
}

fn an_invalidated_key_opens_nothing_until_it_is_mapped_again(rig: &Rig) {
    let ((mut a, _b), region, mut key) =
        (pair(rig), private(rig, &[0]), rig.pd.indirect_key(1).unwrap());
    let pieces = [region.piece(..).unwrap()];
    a.map(&mut key, Layout::list(&pieces), WRITE).post().unwrap();
    let token = key.remote();
    a.invalidate(&mut key).post().unwrap();
    a.finish();
    assert_eq!((key.len(), poke(&mut pair(rig).0, token)), (0, DENIED));
    a.map(&mut key, Layout::list(&pieces), WRITE).post().unwrap();
    a.finish();
    assert_eq!(poke(&mut pair(rig).0, key.remote()), None);
    let token = key.remote();
    drop(key);
    assert_eq!(poke(&mut pair(rig).0, token), DENIED);
}

fn an_alias_shifts_the_address_and_a_list_puts_it_back(rig: &Rig) {
    let ((mut a, mut b), region, mut key) =
        (pair(rig), private(rig, &[0; 24]), rig.pd.indirect_key(1).unwrap());
    let piece = region.piece(8..).unwrap();
    a.map(&mut key, Layout::alias(piece, 4096), Access::REMOTE_ATOMIC).post().unwrap();
    a.finish();
    assert_eq!((key.remote().addr(), key.len()), (region.iova() + 8 + 4096, 16));
    b.fetch_add(key.remote().at(8), 5).into_buffer(rig.buffer(8)).unwrap();
    b.finish();

    a.map(&mut key, Layout::list(&[piece]), WRITE).post().unwrap();
    a.finish();
    assert_eq!((key.remote().addr(), poke(&mut b, key.remote())), (0, None));
    assert_eq!((bytes_at(&region, 8, 1), region.load_acquire(16)), (vec![0xee], Ok(5)));
}

fn the_longest_layouts_fit_anywhere_in_the_ring(rig: &Rig) {
    assert_error(rig.pd.indirect_key(52), ErrorKind::Limit, &["52", "51"]);
    assert_error(rig.pd.rc(rig.cq(512)).indirect_keys(52).build(), ErrorKind::Limit, &["52", "51"]);
    let (mut a, mut b) = rig.rc(|qp| qp.indirect_keys(51).send_depth(2));
    let (bytes, mut key) = (pattern(1, 102), rig.pd.indirect_key(51).unwrap());
    let region = rig.frozen(&bytes);
    let pieces: Vec<_> = (0..51).rev().map(|n| region.piece(2 * n..2 * n + 2).unwrap()).collect();
    let strided: Vec<_> = pieces.iter().map(|piece| piece.strided(1, 1)).collect();
    let pairs = || bytes.chunks(2).rev();
    let listed: Vec<u8> = pairs().flatten().copied().collect();
    let interleaved: Vec<u8> =
        [0, 1].iter().flat_map(|&n| pairs().map(move |pair| pair[n])).collect();
    for round in 0..40 {
        let (layout, expected) = match round % 3 {
            0 => (Layout::list(&pieces), &listed),
            _ => (Layout::interleaved(&strided, 2), &interleaved),
        };
        a.map(&mut key, layout, Access::REMOTE_READ).post().unwrap();
        a.finish();
        b.read(key.remote()).into_buffer(rig.buffer(102), 102).unwrap();
        assert_eq!(&contents(&b.finish()[0]), expected);
    }
}

fn bad_layouts_are_refused_and_change_nothing(rig: &Rig) {
    let ((mut a, mut b), other) = (pair(rig), rig.again());
    let (region, foreign) = (private(rig, &[0; 100]), private(&other, &[0; 8]));
    let (mut key, piece) = (rig.pd.indirect_key(3).unwrap(), region.piece(..).unwrap());
    // The last cycle needs only its bytes, and not its whole stride.
    a.map(&mut key, Layout::interleaved(&[piece.strided(10, 30)], 4), WRITE).post().unwrap();
    let before = key.remote();
    for (layout, complaint) in [
        (Layout::list(&[]), "0 bytes"),
        (Layout::list(&[region.piece(5..5).unwrap()]), "0 bytes"),
        (Layout::list(&[piece; 4]), "limit of 3"),
        (Layout::list(&[piece, foreign.piece(..).unwrap()]), "another protection domain"),
        (Layout::interleaved(&[], 1), "0 bytes"),
        (Layout::interleaved(&[piece.strided(1, 1)], 0), "0 bytes"),
        (Layout::interleaved(&[piece.strided(0, 1)], 1), "from 1 byte"),
        (Layout::interleaved(&[piece.strided(2, 1)], 1), "whole stride"),
        (Layout::interleaved(&[piece.strided(11, 30)], 4), "101 bytes do not fit in the 100"),
        (Layout::interleaved(&[piece.strided(1, u16::MAX)], u32::MAX), "do not fit"),
        (Layout::alias(piece, u64::MAX), "address space"),
        (Layout::alias(piece, u64::MAX - region.iova() - 50), "address space"),
    ] {
        assert_mentions(a.map(&mut key, layout, WRITE).post().unwrap_err(), &[complaint]);
    }
    let refused =
        a.map(&mut rig.pd.indirect_key(8).unwrap(), Layout::list(&[piece; 5]), WRITE).post();
    assert_mentions(refused.unwrap_err(), &["5 pieces", "limit of 4"]);
    a.finish();
    assert_eq!((key.remote(), poke(&mut b, before.at(39))), (before, None));
    assert_eq!(bytes_at(&region, 99, 1), [0xee]);
}

fn a_frozen_piece_can_be_read_but_never_written(rig: &Rig) {
    let ((mut a, mut b), mut key) = (pair(rig), rig.pd.indirect_key(2).unwrap());
    let (frozen, shared) = (rig.frozen(&[1]), private(rig, &[2]));
    let pieces = [frozen.piece(..).unwrap(), shared.piece(..).unwrap()];
    for access in [WRITE, Access::REMOTE_ATOMIC] {
        assert_mentions(
            a.map(&mut key, Layout::list(&pieces), access).post().unwrap_err(),
            &["frozen"],
        );
    }
    // The token of a mapping that could be written must not write the next.
    a.map(&mut key, Layout::list(&pieces[1..]), WRITE).post().unwrap();
    let writable = key.remote();
    a.map(&mut key, Layout::list(&pieces), Access::REMOTE_READ).post().unwrap();
    a.finish();
    assert_mentions(key.sink(..).unwrap_err(), &["frozen"]);
    b.read(key.remote()).into_buffer(rig.buffer(2), 2).unwrap();
    assert_eq!(contents(&b.finish()[0]), [1, 2]);
    assert_eq!((poke(&mut b, writable), frozen[0]), (DENIED, 1));
}

fn regions(rig: &Rig) -> usize {
    rig.pd.reclaim();
    rig.nic().stats().objects.mrs
}

fn a_region_is_let_go_once_a_later_mapping_has_succeeded(rig: &Rig) {
    let ((mut a, _b), mut key) = (pair(rig), rig.pd.indirect_key(1).unwrap());
    let before = regions(rig);
    for _ in 0..3 {
        a.map(&mut key, Layout::alias(private(rig, &[0]).piece(..).unwrap(), 0), WRITE)
            .post()
            .unwrap();
    }
    key.reclaim();
    assert_eq!(regions(rig), before + 3);
    a.finish();
    key.reclaim();
    assert_eq!(regions(rig), before + 1);
    a.invalidate(&mut key).post().unwrap();
    a.finish();
    key.reclaim();
    assert_eq!(regions(rig), before);
}

fn a_flushed_mapping_leaves_the_old_regions_registered(rig: &Rig) {
    let ((mut a, _b), mut key) = (pair(rig), rig.pd.indirect_key(1).unwrap());
    a.map(&mut key, Layout::list(&[private(rig, b"old").piece(..).unwrap()]), Access::REMOTE_READ)
        .post()
        .unwrap();
    a.finish();
    let old = key.remote();
    a.write(rig.deregistered()).inline(b"x").unwrap();
    a.map(&mut key, Layout::list(&[private(rig, b"new").piece(..).unwrap()]), Access::REMOTE_READ)
        .id(2)
        .post()
        .unwrap();
    a.ring();
    assert_eq!(outcomes(&a.take(2)), [(0, DENIED), (2, Some(Status::Flushed))]);
    key.reclaim();
    rig.pd.reclaim();

    let (mut c, _d) = pair(rig);
    c.read(old).into_buffer(rig.buffer(3), 3).unwrap();
    assert_eq!(contents(&c.finish()[0]), b"old");
}

fn everything_drops_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let ((End { mut qp, cq }, b), region) = (pair(rig), private(rig, &[0; 8]));
        let mut key = rig.pd.indirect_key(1).unwrap();
        qp.map(&mut key, Layout::alias(region.piece(..).unwrap(), 8), WRITE).post().unwrap();
        // It finds no receive, and stays in flight.
        qp.send().gather(&[key.slice(..).unwrap()]).unwrap();
        qp.ring();
        [Box::new(qp), Box::new(b), Box::new(cq), Box::new(region), Box::new(key)]
    });
}
