//! On-demand paging.
#![allow(unsafe_code)]

use mlx5_direct::{Access, ErrorKind, Feature, Memory, QpState, Rc, Status};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

const LIMIT: usize = 8 << 20;

cases!([direct, verbs]:
    a_region_beyond_the_memlock_limit_pins_nothing on Emulator::new().memlock_limit(LIMIT as u64),
    an_implicit_region_reaches_any_address_that_is_mapped,
    a_page_fault_on_an_srq_fails_no_qp on Emulator::new().harsh(true),
    a_device_without_it_says_so on Emulator::new().without(mlx5_emulator::Feature::OnDemandPaging),
);

fn a_region_beyond_the_memlock_limit_pins_nothing(rig: &Rig) {
    rig.device.require(Feature::OnDemandPaging).unwrap();
    let (mut a, _b) = rig.rc(|qp| qp);
    let pinned = rig.nic().stats().objects.locked_bytes;
    // With an iova, verbs registers the memory twice.
    let memory = Memory::zeroed(2 * LIMIT).unwrap().with_iova(1 << 32);
    let target = rig.pd.shared(memory, Access::ON_DEMAND | Access::REMOTE_WRITE).unwrap();
    let source = rig.pd.frozen(pattern(1, 5000), Access::ON_DEMAND).unwrap();
    assert_eq!(rig.nic().stats().objects.locked_bytes, pinned);

    source.prefetch(..).and(target.prefetch(LIMIT..)).unwrap();
    assert_error(source.prefetch(..5001), ErrorKind::InvalidInput, &["5001"]);
    assert_error(rig.target(8).prefetch(..), ErrorKind::InvalidInput, &["ON_DEMAND"]);
    a.write(target.remote().at(LIMIT as u64)).gather(&[source.slice(..).unwrap()]).unwrap();
    a.finish();
    assert_eq!(bytes_at(&target, LIMIT, 5000), pattern(1, 5000));
}

fn an_implicit_region_reaches_any_address_that_is_mapped(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(5000));
    // SAFETY: the device only reads, and what it reads outlives the requests.
    let all =
        unsafe { rig.pd.register_raw(std::ptr::null_mut(), usize::MAX, 0, Access::ON_DEMAND) };
    let (all, bytes) = (all.unwrap(), pattern(2, 5000));
    let (mapped, unmapped) = (bytes.as_ptr().addr()..bytes.as_ptr().addr() + 5000, 8..16);
    all.prefetch(mapped.clone()).unwrap();
    assert_mentions(all.prefetch(unmapped.clone()).unwrap_err(), &["must be mapped"]);
    for (id, range) in [(1, mapped), (2, unmapped)] {
        a.write(target.remote()).signaled(id).gather(&[all.slice(range).unwrap()]).unwrap();
    }
    a.ring();
    assert_eq!(outcomes(&a.take(2)), [(1, None), (2, Some(Status::LocalProtection))]);
    assert_eq!(bytes_at(&target, 0, 5000), bytes);
}

fn a_page_fault_on_an_srq_fails_no_qp(rig: &Rig) {
    let mut cq = rig.cq(256);
    let mut srq = rig.pd.srq(&cq).depth(4).build().unwrap();
    let (mut a, mut b) = (rig.end::<Rc>(|qp| qp), rig.pd.rc(&cq).srq(&srq).build().unwrap());
    connect(&mut a, &mut b);
    let region = rig.pd.shared(Memory::zeroed(100).unwrap(), Access::ON_DEMAND).unwrap();
    srq.receive_into(1, region.sink(..).unwrap()).unwrap();
    a.send().buffer(rig.filled(&[7; 100])).unwrap();
    a.ring();
    // On verbs, libmlx5 posts the receive again by itself.
    if rig.variant == Variant::Direct {
        assert_eq!(outcomes(&take(&mut cq, 1)), [(1, Some(Status::RemoteAborted))]);
        srq.receive_into(1, region.sink(..).unwrap()).unwrap();
    }
    assert_eq!((ids(&take(&mut cq, 1)), bytes_at(&region, 0, 100)), (vec![1], vec![7; 100]));
    a.finish();
    assert_eq!((b.state(), rig.nic().stats().error_cqes), (QpState::Ready, 1));
}

fn a_device_without_it_says_so(rig: &Rig) {
    assert!(!rig.device.has(Feature::OnDemandPaging));
    let refused = rig.pd.shared(vec![0; 8], Access::ON_DEMAND);
    assert_error(refused, ErrorKind::Unsupported, &["on-demand paging", "mlx5_0"]);
}
