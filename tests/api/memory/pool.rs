//! The pool, and the buffers that it hands out.

use std::io::Write;

use mlx5_direct::{Buffer, ErrorKind, PostError};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_pool_grows_by_chunks_up_to_its_quota,
    shrinking_frees_the_chunks_that_have_no_buffer_in_use,
    buffers_are_aligned_at_the_offset_and_never_overlap,
    the_initializer_runs_once_and_headers_go_in_the_headroom,
    a_dropped_buffer_finds_its_way_back_from_any_thread,
    buffers_outlive_their_pool,
    a_buffer_never_grows_past_its_room,
    meaningless_pool_settings_are_named,
);

fn a_pool_grows_by_chunks_up_to_its_quota(rig: &Rig) {
    let mut pool = rig.pd.pool(128).chunk(4).quota(10).build().unwrap();
    let mut held: Vec<Buffer> = std::iter::from_fn(|| pool.try_get()).collect();
    assert_eq!((held.len(), pool.stats().chunks), (4, 1));
    held.extend((0..6).map(|_| pool.get().unwrap()));
    assert_error(pool.get(), ErrorKind::Limit, &["all 10 buffers", "quota"]);
    let stats = pool.stats();
    assert_eq!(
        (stats.buffers, stats.free, stats.chunks, stats.bytes, stats.refusals),
        (10, 0, 3, 1280, 1)
    );

    let mut list = rig.buffer(8);
    held.into_iter().for_each(|buffer| list.link(buffer));
    pool.put(list);
    assert_eq!((pool.stats().free, pool.get().unwrap().list().count()), (10, 1));
}

fn shrinking_frees_the_chunks_that_have_no_buffer_in_use(rig: &Rig) {
    let mut pool = rig.pd.pool(128).chunk(4).quota(16).build().unwrap();
    let mut held: Vec<Buffer> = (0..16).map(|_| pool.get().unwrap()).collect();
    held.truncate(1);
    let mut shrink = |keep| {
        pool.shrink(keep);
        let stats = pool.stats();
        (stats.buffers, stats.free, stats.chunks, stats.bytes)
    };
    assert_eq!(shrink(12), (16, 15, 4, 2048));
    assert_eq!(shrink(4), (8, 7, 2, 1024));
    assert_eq!(shrink(0), (4, 3, 1, 512));
    held.extend((1..16).map(|_| pool.get().unwrap()));
    assert_error(pool.get(), ErrorKind::Limit, &["all 16 buffers"]);
}

fn buffers_are_aligned_at_the_offset_and_never_overlap(rig: &Rig) {
    for (capacity, headroom, align, offset) in
        [(1, 0, 1, 0), (100, 0, 64, 40), (100, 24, 64, 0), (4096, 7, 4096, 5000), (64, 64, 8, 3)]
    {
        let builder = rig.pd.pool(capacity).headroom(headroom).align(align, offset).chunk(3);
        let mut pool = builder.build().unwrap();
        let mut buffers: Vec<Buffer> = (0..7).map(|_| pool.get().unwrap()).collect();
        assert_eq!(pool.stats().buffers, 9);
        for (n, buffer) in (0..).zip(&mut buffers) {
            assert_eq!(
                ((buffer.as_ptr().addr() + offset) % align, buffer.capacity()),
                (0, capacity)
            );
            buffer.extend_from_slice(&vec![n; capacity]).unwrap();
            buffer.prepend(&vec![n; headroom]).unwrap();
        }
        assert!((0..).zip(&buffers).all(|(n, buffer)| buffer[..] == vec![n; headroom + capacity]));
    }
}

fn the_initializer_runs_once_and_headers_go_in_the_headroom(rig: &Rig) {
    let mut serial = 0;
    let builder = rig.pd.pool(16).headroom(4).chunk(1).initializer(move |whole| {
        assert_eq!(whole.len(), 20);
        serial += 1;
        whole[0] = serial;
    });
    let mut pool = builder.build().unwrap();
    let (first, mut second) = (pool.get().unwrap(), pool.get().unwrap());
    assert_eq!((first.headroom()[0], second.headroom()[0]), (1, 2));

    let (mut a, mut b) = rig.rc(|qp| qp);
    second.extend_from_slice(b"body").unwrap();
    second.prepend(b"hd:").unwrap();
    b.receive(0, first).unwrap();
    a.send().buffer(second).unwrap();
    pool.put(a.finish().remove(0).into_buffer().unwrap());
    let mut received = b.one().into_buffer().unwrap();
    assert_eq!((received.headroom()[0], &received[..]), (1, &b"hd:body"[..]));
    received.advance(3);
    assert_eq!(&received[..], b"body");

    let again = pool.get().unwrap();
    assert_eq!((again.headroom(), again.len()), (&b"\x02hd:"[..], 0));
}

fn a_dropped_buffer_finds_its_way_back_from_any_thread(rig: &Rig) {
    let mut pool = rig.pd.pool(8).quota(2).build().unwrap();
    let mut other = rig.pd.pool(8).quota(1).build().unwrap();
    for _ in 0..3 {
        let (mut far, misplaced) = (pool.get().unwrap(), pool.get().unwrap());
        assert!(far.is_empty());
        far.extend_from_slice(b"used").unwrap();
        std::thread::spawn(move || drop(far)).join().unwrap();
        other.put(misplaced);
        assert_eq!((pool.stats().free, other.stats().free), (2, 1));
    }
}

fn buffers_outlive_their_pool(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    b.refill_from(&mut rig.pd.pool(8).build().unwrap(), 1).unwrap();
    a.send().inline(b"orphan").unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), b"orphan");
}

fn a_buffer_never_grows_past_its_room(rig: &Rig) {
    let mut buffer = rig.pd.pool(8).headroom(2).build().unwrap().get().unwrap();
    let past = |len, room| Err(PostError::OutOfBounds { len, room });
    buffer.extend_from_slice(b"12345").unwrap();
    assert_eq!(buffer.extend_from_slice(b"6789"), past(4, 3));
    assert_eq!(buffer.prepend(b"abc"), past(3, 2));
    assert_eq!((buffer.set_len(9), buffer.set_len(1 << 32)), (past(9, 8), past(1 << 32, 8)));
    assert_eq!(&buffer[..], b"12345");

    assert_eq!(buffer.write(b"6789").unwrap(), 3);
    buffer.advance(usize::MAX);
    assert_eq!((buffer.len(), buffer.set_len(1)), (0, past(1, 0)));
    buffer.clear();
    assert_eq!((buffer.set_len(8), &buffer[..]), (Ok(()), &b"12345678"[..]));
}

fn meaningless_pool_settings_are_named(rig: &Rig) {
    let (pool, kind) = (|| rig.pd.pool(8), ErrorKind::InvalidInput);
    assert_error(rig.pd.pool(0).build(), kind, &["capacity"]);
    for align in [0, 3, 8192] {
        assert_error(pool().align(align, 0).build(), kind, &["alignment"]);
    }
    assert_error(pool().chunk(0).build(), kind, &["chunk"]);
    assert_error(pool().quota(0).build(), kind, &["quota"]);
    assert_error(pool().headroom(usize::MAX).build(), ErrorKind::Limit, &["size"]);
    assert_error(pool().chunk(usize::MAX).build(), ErrorKind::OutOfMemory, &["allocate"]);
}
