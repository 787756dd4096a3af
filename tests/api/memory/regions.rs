//! Registering each kind of memory, and keeping it alive while the device has it.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use mlx5_direct::{
    Access, DataOrder, Device, ErrorKind, Memory, Operation, PostError, RemoteRegion, Sge, Ud,
};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_peer_reaches_a_region_at_its_iova,
    foreign_and_raw_memory_stay_with_their_owner,
    memory_can_be_cut_into_buffers,
    huge_pages_work_or_the_error_says_how_to_reserve_them,
    relaxed_ordering_is_granted,
    registering_nothing_is_refused_and_gives_the_memory_back,
    a_frozen_region_cannot_be_opened_to_writes,
    a_shared_region_copies_in_and_out_at_any_alignment,
    a_reader_that_spins_on_a_word_sees_it_change,
    a_region_may_be_dropped_while_borrowed,
    a_forked_child_may_drop_all_it_inherits,
    a_forked_child_keeps_the_heap_around_registered_memory,
    read_only_memory_is_read_and_sent,
);
cases!([direct, verbs]:
    a_dma_buf_is_reached_at_its_iova,
    a_dma_buf_takes_no_windows_and_no_skewed_iova,
    the_order_of_whole_writes_is_reported on Setup::answering("writes-in-order"),
    the_order_within_blocks_is_reported on Setup::answering("blocks-in-order"),
    an_old_libibverbs_promises_no_order on Setup::answering("no-order-query"),
    memory_is_leaked_if_a_live_device_fails_to_deregister_it on Setup::answering("dereg-fails"),
    relaxed_ordering_is_dropped_if_the_device_refuses_it on Emulator::new().relaxed_ordering(false),
    a_borrowed_region_s_key_lives_until_its_requests_are_polled,
    a_region_that_no_outstanding_request_names_loses_its_key_at_once,
    a_refused_request_borrows_no_region,
    a_dropped_region_waits_for_each_qp_that_names_it,
    a_registration_frees_every_dropped_region_before_it_fails on Emulator::new().memlock_limit(8 << 20),
    the_locked_memory_limit_is_named_and_nothing_is_lost on Emulator::new().memlock_limit(64 << 10),
);
cases!([verbs]: a_destination_is_kept_only_for_the_datagrams_that_were_posted_to_it);
cases!([softroce]: a_device_without_dma_bufs_says_so);

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Writes to the start of `remote` and reads that back.
#[track_caller]
fn round_trip(rig: &Rig, remote: RemoteRegion, bytes: &[u8]) {
    let (mut a, _b) = rig.rc(|qp| qp);
    a.write(remote).inline(bytes).unwrap();
    a.read(remote).into_buffer(rig.buffer(64), bytes.len()).unwrap();
    assert_eq!(contents(&a.finish()[0]), bytes);
}

fn a_peer_reaches_a_region_at_its_iova(rig: &Rig) {
    for iova in [0, 0x7000_0000_0000_0000] {
        let region = rig.pd.shared(Memory::zeroed(8192).unwrap().with_iova(iova), REMOTE).unwrap();
        assert_eq!((region.iova(), region.remote().addr()), (iova, iova));
        round_trip(rig, region.remote().at(4094), b"iova");

        let (mut a, _b) = rig.rc(|qp| qp);
        a.write(region.remote()).gather(&[region.slice(4094..4098).unwrap()]).unwrap();
        a.read(region.remote()).scatter(&[region.sink(4..8).unwrap()]).unwrap();
        a.finish();
        assert_eq!(bytes_at(&region, 0, 8), b"iovaiova");
    }
    let skewed = rig.pd.shared(Memory::zeroed(8).unwrap().with_iova(1), REMOTE);
    assert_error(skewed, ErrorKind::InvalidInput, &["offsets in their pages"]);
    let wrapping = rig.pd.shared(Memory::zeroed(8192).unwrap().with_iova(!4095), REMOTE);
    assert_error(wrapping, ErrorKind::Limit, &["length"]);
}

fn foreign_and_raw_memory_stay_with_their_owner(rig: &Rig) {
    let mut owned = vec![0u8; 32];
    let start = NonNull::new(owned.as_mut_ptr()).unwrap();
    // SAFETY: the two halves are not used again until both regions have been dropped.
    let (foreign, raw) = unsafe {
        let second = start.add(16).as_ptr();
        let foreign = rig.pd.shared(Memory::foreign(start, 16), REMOTE).unwrap();
        (foreign, rig.pd.register_raw(second.cast(), 16, second.addr() as u64, REMOTE).unwrap())
    };
    round_trip(rig, foreign.remote(), b"foreign");
    round_trip(rig, raw.remote(), b"raw");
    drop((foreign, raw));
    assert_eq!((&owned[..7], &owned[16..19]), (&b"foreign"[..], &b"raw"[..]));
}

fn memory_can_be_cut_into_buffers(rig: &Rig) {
    let mut memory = Memory::zeroed(11).unwrap().with_iova(1 << 40);
    memory.as_mut_slice().copy_from_slice(b"abcdefghijk");
    let mut buffers = rig.pd.buffers_in(memory, 4).unwrap();
    assert_eq!(buffers.iter().map(|buffer| buffer.capacity()).collect::<Vec<_>>(), [4, 4]);
    let (mut second, first) = (buffers.remove(1), buffers.remove(0));
    second.set_len(4).unwrap();
    assert_eq!(second.sge(), Sge::new((1 << 40) + 4, 4, first.sge().lkey));

    let (mut a, mut b) = rig.rc(|qp| qp);
    b.receive(0, first).unwrap();
    a.send().buffer(second).unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), b"efgh");
    assert_error(rig.pd.buffers_in(vec![0; 3], 4), ErrorKind::Limit, &["memory's length"]);
}

/// The VM has huge pages reserved, and a host seldom does.
fn huge_pages_work_or_the_error_says_how_to_reserve_them(rig: &Rig) {
    assert_error(Memory::huge(1 << 46), ErrorKind::OutOfMemory, &["huge pages", "vm.nr_hugepages"]);
    let pool = rig.pd.pool(4096).huge_pages().build();
    match Memory::huge(100) {
        Ok(memory) => {
            let region = rig.pd.shared(memory, REMOTE).unwrap();
            assert_eq!(region.iova() % (2 << 20), 0);
            round_trip(rig, region.remote(), b"huge");
            assert_eq!(pool.unwrap().stats().buffers, 512);
        }
        Err(error) => {
            assert_ne!(rig.variant, Variant::SoftRoce, "{error}");
            assert_mentions(error, &["reserve 1 more"]);
        }
    }
}

fn relaxed_ordering_is_granted(rig: &Rig) {
    let access = REMOTE | Access::RELAXED_ORDERING;
    let region = rig.pd.shared(Memory::zeroed(64).unwrap(), access).unwrap();
    let _pool = rig.pd.pool(64).relaxed_ordering().build().unwrap();
    assert_eq!(region.access(), access);
    round_trip(rig, region.remote(), b"relaxed");
    if rig.variant != Variant::SoftRoce {
        assert_eq!(rig.nic().stats().objects.relaxed_mrs, 2);
    }
}

fn relaxed_ordering_is_dropped_if_the_device_refuses_it(rig: &Rig) {
    let region =
        rig.pd.shared(Memory::zeroed(64).unwrap(), REMOTE | Access::RELAXED_ORDERING).unwrap();
    rig.pd.pool(64).relaxed_ordering().build().unwrap();
    assert_eq!((region.access(), rig.nic().stats().objects.relaxed_mrs), (REMOTE, 0));
    round_trip(rig, region.remote(), b"strict");
}

/// The emulator takes any file for a dma-buf.
fn stand_in_dma_buf() -> File {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    let file = unsafe {
        let fd = libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0);
        File::from_raw_fd(fd)
    };
    file.set_len(3 * 4096).unwrap();
    file
}

fn a_dma_buf_is_reached_at_its_iova(rig: &Rig) {
    assert!(rig.device.has_dmabuf().unwrap());
    let file = stand_in_dma_buf();
    // SAFETY: the file is not mapped.
    let region =
        unsafe { rig.pd.register_dmabuf(file.as_fd(), 4096, 100, 1 << 32, REMOTE) }.unwrap();
    round_trip(rig, region.remote(), b"device");

    // Nothing is mapped at the iova, so the driver would crash if it looked there.
    let (mut a, _b) = rig.rc(|qp| qp);
    a.write(region.remote().at(6)).header(b"+").gather(&[region.slice(..3).unwrap()]).unwrap();
    a.read(region.remote().at(3)).scatter(&[region.sink(10..13).unwrap()]).unwrap();
    a.finish();
    let mut bytes = [0; 13];
    file.read_exact_at(&mut bytes, 4096).unwrap();
    assert_eq!(&bytes, b"device+device");
}

fn a_dma_buf_takes_no_windows_and_no_skewed_iova(rig: &Rig) {
    let file = stand_in_dma_buf();
    // SAFETY: the file is not mapped.
    let register =
        |iova, access| unsafe { rig.pd.register_dmabuf(file.as_fd(), 0, 8, iova, access) };
    assert_error(register(0, Access::WINDOWS), ErrorKind::InvalidInput, &["Access::WINDOWS"]);
    assert_error(register(8, REMOTE), ErrorKind::InvalidInput, &["offsets in their pages"]);
}

fn read_only_memory_is_read_and_sent(rig: &Rig) {
    static CONSTANT: [u8; 8] = *b"constant";
    let start = NonNull::from(&CONSTANT).cast::<u8>();
    // SAFETY: the bytes last for ever, and their page is read-only.
    let (raw, foreign) = unsafe {
        let iova = start.addr().get() as u64;
        (
            move |access| rig.pd.register_raw(start.as_ptr().cast(), 8, iova, access),
            rig.pd.frozen(Memory::foreign(start, 8), Access::REMOTE_READ).unwrap(),
        )
    };
    assert_mentions(raw(REMOTE).unwrap_err(), &["be writable"]);
    let readable = raw(Access::REMOTE_READ | Access::RELAXED_ORDERING).unwrap();
    let (private, target) = (raw(Access::empty()).unwrap(), rig.target(32));
    let (mut a, _b) = rig.rc(|qp| qp);
    a.read(readable.remote()).scatter(&[target.sink(..8).unwrap()]).unwrap();
    a.read(foreign.remote()).scatter(&[target.sink(8..16).unwrap()]).unwrap();
    a.write(target.remote().at(16)).gather(&[private.slice(..).unwrap()]).unwrap();
    a.write(target.remote().at(24)).gather(&[foreign.slice(..).unwrap()]).unwrap();
    a.finish();
    assert_eq!(bytes_at(&target, 0, 32), CONSTANT.repeat(4));

    a.read(target.remote()).scatter(&[private.sink(..).unwrap()]).unwrap();
    assert!(a.qp.drain(&mut a.cq, PATIENCE, drop).is_err());
}

/// Returns the orders of a WRITE, a SEND and an atomic.
fn orders(rig: &Rig) -> [DataOrder; 3] {
    let (a, _b) = rig.rc(|qp| qp);
    [Operation::Write, Operation::Send, Operation::FetchAdd].map(|kind| a.data_in_order(kind))
}

fn the_order_of_whole_writes_is_reported(rig: &Rig) {
    assert_eq!(orders(rig), [DataOrder::WholeMessage, DataOrder::Unordered, DataOrder::Unordered]);
}

fn the_order_within_blocks_is_reported(rig: &Rig) {
    let blocks = DataOrder::Aligned128Bytes;
    assert_eq!(orders(rig), [blocks, blocks, DataOrder::Unordered]);
}

fn an_old_libibverbs_promises_no_order(rig: &Rig) {
    assert_eq!(orders(rig), [DataOrder::Unordered; 3]);
}

fn memory_is_leaked_if_a_live_device_fails_to_deregister_it(rig: &Rig) {
    let before = heap::bytes();
    drop(rig.pd.shared(vec![0; 1 << 20], REMOTE).unwrap());
    assert!(heap::bytes() - before >= 1 << 20);
}

fn a_device_without_dma_bufs_says_so(rig: &Rig) {
    assert!(!rig.device.has_dmabuf().unwrap());
    // SAFETY: the file is not mapped.
    let region = unsafe { rig.pd.register_dmabuf(stand_in_dma_buf().as_fd(), 0, 100, 0, REMOTE) };
    assert_error(region, ErrorKind::Unsupported, &["dma-buf"]);
}

fn registering_nothing_is_refused_and_gives_the_memory_back(rig: &Rig) {
    let kind = ErrorKind::InvalidInput;
    let refused = rig.pd.frozen(Vec::new(), Access::empty()).unwrap_err();
    assert_eq!(refused.error().kind(), kind);
    assert_error(rig.pd.shared(refused.into_memory(), REMOTE), kind, &["0 bytes"]);
    assert_error(rig.pd.shared(Memory::zeroed(0).unwrap(), REMOTE), kind, &["0 bytes"]);
    assert_error(rig.pd.buffer(0), kind, &["capacity of 0"]);
    assert_error(rig.pd.buffer(1 << 31), ErrorKind::Limit, &["buffer's size"]);
    assert_error(rig.pd.buffers(usize::MAX, 8), ErrorKind::OutOfMemory, &["allocate"]);
    assert!(rig.pd.buffers(0, 8).unwrap().is_empty());
}

fn a_frozen_region_cannot_be_opened_to_writes(rig: &Rig) {
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC, Access::from_bits_retain(1)] {
        let refused = rig.pd.frozen(b"kept".to_vec(), access).unwrap_err();
        assert_mentions(&refused, &["frozen", "shared"]);
        assert_eq!(refused.into_memory().as_mut_slice(), b"kept");
    }
    let ((mut a, _b), region) = (rig.rc(|qp| qp), rig.frozen(b"kept"));
    a.write(region.remote()).inline(b"lost").unwrap();
    assert!(a.qp.drain(&mut a.cq, PATIENCE, drop).is_err());
    assert_eq!(&region[..], b"kept");
}

fn a_shared_region_copies_in_and_out_at_any_alignment(rig: &Rig) {
    let (mut region, mut model) = (rig.target(40), [0; 40]);
    for (offset, len) in (0..9).flat_map(|offset| [0, 1, 7, 8, 9, 31].map(|len| (offset, len))) {
        let bytes = pattern((offset + len) as u64, len);
        region.write(offset, &bytes).unwrap();
        model[offset..offset + len].copy_from_slice(&bytes);
        assert_eq!(
            (bytes_at(&region, 0, 40), bytes_at(&region, offset, len)),
            (model.to_vec(), bytes)
        );
    }
    let past = PostError::OutOfBounds { len: 8, room: 7 };
    assert_eq!((region.write(33, &[0; 8]), region.read(33, &mut [0; 8])), (Err(past), Err(past)));
    assert!(region.write(usize::MAX, &[0; 8]).is_err() && region.load_acquire(40).is_err());
    assert_eq!(region.load_acquire(4), Err(PostError::Misaligned));
}

fn a_reader_that_spins_on_a_word_sees_it_change(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(72));
    for word in 1..20u64 {
        a.write(target.remote().at(64)).inline(&word.to_ne_bytes()).unwrap();
        a.ring();
        eventually(|| (target.load_acquire(64) == Ok(word)).then_some(()));
    }
}

fn a_region_may_be_dropped_while_borrowed(rig: &Rig) {
    let ((mut a, mut b), source) = (rig.rc(|qp| qp), rig.frozen(&pattern(1, 5000)));
    let (sink, readable) = (rig.target(8), rig.target(8));
    a.send().gather(&[source.slice(..).unwrap()]).unwrap();
    a.read(readable.remote()).scatter(&[sink.sink(..).unwrap()]).unwrap();
    drop((source, sink));
    let _reuse = rig.frozen(&[0; 5000]);
    b.receive(0, rig.buffer(5000)).unwrap();
    a.finish();
    assert_eq!(contents(&b.one()), pattern(1, 5000));
}

fn a_borrowed_region_s_key_lives_until_its_requests_are_polled(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    let keys = || {
        drop(rig.buffer(1));
        rig.nic().stats().objects.mrs
    };
    let (before, source) = (keys(), rig.frozen(b"lent"));
    a.write(target.remote()).signaled(0).gather(&[source.slice(..).unwrap()]).unwrap();
    drop(source);
    a.ring();
    assert_eq!(keys(), before + 1);
    a.one();
    assert_eq!(keys(), before);

    let source = rig.frozen(b"not lent");
    let refused = a.chain(|chain| {
        chain.write(target.remote()).gather(&[source.slice(..)?])?;
        Ok(chain.write(target.remote()).inline(&[0; 9])?)
    });
    assert!(refused.is_err());
    drop(source);
    assert_eq!(keys(), before);
}

fn a_region_that_no_outstanding_request_names_loses_its_key_at_once(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    let [source, unused, sliced, retired] = [(); 4].map(|()| rig.frozen(b"lent"));
    let before = rig.nic().stats().objects.mrs;
    let keys_freed = || before - rig.nic().stats().objects.mrs;
    sliced.slice(..).unwrap();
    a.write(target.remote()).gather(&[retired.slice(..).unwrap()]).unwrap();
    a.finish();
    a.write(target.remote()).gather(&[source.slice(..).unwrap()]).unwrap();
    drop((source, unused, sliced, retired));
    assert_eq!((keys_freed(), rig.pd.reclaim()), (3, 1));
    a.finish();
    assert_eq!((rig.pd.reclaim(), keys_freed()), (0, 4));
}

fn a_refused_request_borrows_no_region(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.send_depth(4).send_sges(2)), rig.target(8));
    let other = rig.device.protection_domain().unwrap();
    let foreign = other.frozen(vec![0], Access::empty()).unwrap();
    let (to, held, retired) = (target.remote(), rig.frozen(b"held"), rig.frozen(&[0; 9]));
    a.write(to).gather(&[retired.slice(..4).unwrap()]).unwrap();
    a.finish();
    a.write(to).gather(&[held.slice(..).unwrap()]).unwrap();

    let both = [&held, &retired].map(|region| region.slice(..4).unwrap());
    assert!(a.write(to).gather(&[retired.slice(..).unwrap()]).is_err());
    assert!(a.try_chain(|chain| (0..9).try_for_each(|_| chain.write(to).gather(&both))).is_err());
    for slice in both {
        let mixed = [slice, foreign.slice(..).unwrap()];
        assert_eq!(a.write(to).gather(&mixed), Err(PostError::WrongDomain));
    }
    while a.write(to).inline(b"fill").is_ok() {}
    assert_eq!(a.write(to).gather(&both), Err(PostError::Full));
    drop(retired);
    assert_eq!(rig.pd.reclaim(), 0);
    drop(held);
    assert_eq!(rig.pd.reclaim(), 1);
    a.finish();
    assert_eq!(rig.pd.reclaim(), 0);
}

fn a_dropped_region_waits_for_each_qp_that_names_it(rig: &Rig) {
    let (target, source) = (rig.target(8), rig.frozen(b"to all"));
    let mut pairs = Vec::from_iter((0..6).map(|_| rig.rc(|qp| qp.send_depth(4).recv_depth(1))));
    for (a, _) in &mut pairs {
        a.write(target.remote()).gather(&[source.slice(..).unwrap()]).unwrap();
    }
    drop(source);
    for nth in [5, 0, 3, 1, 4, 2] {
        assert_eq!(rig.pd.reclaim(), 1);
        pairs[nth].0.finish();
    }
    assert_eq!(rig.pd.reclaim(), 0);
}

fn a_registration_frees_every_dropped_region_before_it_fails(rig: &Rig) {
    let [(mut idle, _b), (mut busy, _d)] = [(); 2].map(|()| rig.rc(|qp| qp.send_depth(128)));
    let (to, large) = (rig.target(8), || rig.frozen(&vec![0; 5 << 20]));
    for _ in 0..40 {
        idle.write(to.remote()).gather(&[rig.frozen(b"x").slice(..).unwrap()]).unwrap();
    }
    for _ in 0..3 {
        busy.write(to.remote()).gather(&[large().slice(..8).unwrap()]).unwrap();
        busy.finish();
    }
    assert_eq!(rig.pd.reclaim(), 40);
}

fn a_destination_is_kept_only_for_the_datagrams_that_were_posted_to_it(rig: &Rig) {
    let mut ud = rig.end::<Ud>(|qp| qp);
    let [held, retired, unused] = [(); 3].map(|()| ud.destination(&ud.address()).unwrap());
    ud.send_to(&retired).empty().unwrap();
    ud.finish();
    ud.send_to(&held).empty().unwrap();
    for to in [&held, &retired, &unused] {
        assert!(ud.send_to(to).inline_with(8, |_| 9).is_err());
        let undone =
            ud.try_chain(|chain| chain.send_to(to).empty().and(Err::<(), _>(PostError::Full)));
        assert!(undone.is_err());
        drop(ud.send_to(to));
    }
    // This takes the place of the last request that was dropped.
    ud.send_to(&held).empty().unwrap();
    drop((retired, unused));
    assert_eq!(rig.pd.reclaim(), 0);
    drop(held);
    assert_eq!(rig.pd.reclaim(), 1);
    ud.finish();
    assert_eq!(rig.pd.reclaim(), 0);
}

fn the_locked_memory_limit_is_named_and_nothing_is_lost(rig: &Rig) {
    let (kind, limit) = (ErrorKind::OutOfMemory, "RLIMIT_MEMLOCK is 65536 bytes");
    let mut cq = rig.cq(8);
    let mut qp = looped(rig.pd.rc(&cq).send_depth(4).recv_depth(4));
    let objects = rig.nic().stats().objects;

    assert_error(rig.device.completion_queue(4096), kind, &[limit, "4096 entries", "524288 bytes"]);
    assert_error(rig.pd.rc(&cq).send_depth(4096).build(), kind, &[limit, "ulimit -l"]);
    assert_error(rig.pd.srq(&cq).depth(4096).build(), kind, &[limit]);
    let refused = rig.pd.frozen(vec![7; 1 << 20], Access::empty()).unwrap_err();
    assert_mentions(&refused, &[limit, "1048576 bytes"]);
    assert_eq!(refused.into_memory().as_mut_slice()[..], vec![7; 1 << 20]);
    assert_eq!(rig.nic().stats().objects.locked_bytes, objects.locked_bytes);

    let mut pool = rig.pd.pool(1024).chunk(4).build().unwrap();
    let mut held: Vec<_> = std::iter::from_fn(|| pool.get().ok()).collect();
    assert_error(pool.get(), kind, &[limit, "4096 bytes"]);
    assert_eq!((pool.stats().buffers, pool.stats().refusals), (held.len(), 2));
    qp.receive(0, held.pop().unwrap()).unwrap();
    qp.send().inline(b"still").unwrap();
    qp.ring();
    assert_eq!(contents(&one(&mut cq)), b"still");
}

fn a_forked_child_may_drop_all_it_inherits(rig: &Rig) {
    Device::prepare_for_fork().unwrap();
    let ((mut a, mut b), mut target) = (rig.rc(|qp| qp), rig.target(8));
    let (mut srq, mut pool) = (rig.pd.srq(&a.cq).build().unwrap(), rig.pd.pool(8).build().unwrap());
    srq.refill_from(&mut pool, 2).unwrap();
    b.receive(1, rig.buffer(8)).unwrap();
    a.nop().signaled(2).post().unwrap();
    a.ring();
    let mut datagrams = rig.end::<mlx5_direct::Ud>(|qp| qp);
    let to = datagrams.destination(&datagrams.address()).unwrap();
    datagrams.send_to(&to).inline(b"unsignalled").unwrap();
    datagrams.ring();
    rig.settle();

    // SAFETY: the child only drops what it has, and exits. No other thread of ours is running.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            drop((to, datagrams, a, b, srq, pool, target));
            libc::_exit(0);
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);

    // A page that was copied on this write would no longer be the one that the device has.
    target.write(0, b"pa").unwrap();
    a.write(target.remote().at(2)).inline(b"rent").unwrap();
    a.send().gather(&[target.slice(..2).unwrap()]).unwrap();
    assert_eq!((ids(&a.finish()), contents(&b.one())), (vec![2], b"pa".to_vec()));
    assert_eq!(bytes_at(&target, 0, 6), b"parent");
}

fn a_forked_child_keeps_the_heap_around_registered_memory(rig: &Rig) {
    Device::prepare_for_fork().unwrap();
    let (mut neighbours, mut memory) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        neighbours.push(vec![1u8; 320]);
        memory.push(Memory::from(pattern(1, 320)));
    }
    let mut next = || memory.pop().unwrap();
    let mut skewed = next();
    let iova = (skewed.as_mut_slice().as_ptr().addr() as u64 & 0xffff) + (1 << 40);
    let shared = rig.pd.shared(skewed.with_iova(iova), REMOTE).unwrap();
    let frozen = rig.pd.frozen(next(), Access::empty()).unwrap();
    let buffers = rig.pd.buffers_in(next(), 320).unwrap();
    let small = rig.pd.shared(Memory::zeroed(8).unwrap(), REMOTE).unwrap();

    // SAFETY: the child only drops what it has, and exits. No other thread of ours is running.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let is_intact = neighbours.concat() == [1; 4 * 320];
            drop((neighbours, memory, shared, frozen, buffers, small));
            libc::_exit((!is_intact).into());
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!((status, shared.iova()), (0, iova));
    assert_eq!([frozen.to_vec(), bytes_at(&shared, 0, 320)], [(); 2].map(|()| pattern(1, 320)));
    round_trip(rig, shared.remote(), b"parent");
}
