//! Multicast groups.

use mlx5_direct::{Address, ErrorKind, Feature, Route, Ud};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

cases!([direct, verbs]:
    a_group_on_infiniband,
    a_group_on_each_kind_of_roce_gid on ethernet(),
    a_group_needs_a_multicast_gid_and_lid,
    a_device_without_it_says_so on Emulator::new().without(mlx5_emulator::Feature::Multicast),
);

fn group(gid: &str) -> Address {
    Address::multicast(gid.parse().unwrap())
}

fn a_group_on_infiniband(rig: &Rig) {
    rig.device.require(Feature::Multicast).unwrap();
    reaches_each_member(rig, Route::new(), group("ff12::1").with_lid(0xc001));
}

fn a_group_on_each_kind_of_roce_gid(rig: &Rig) {
    reaches_each_member(rig, Route::new(), group("::ffff:239.0.0.1"));
    reaches_each_member(rig, Route::new(), group("ff0e::1"));
    reaches_each_member(rig, Route::new().gid_index(2), group("ff0e::ffff:239.0.0.1"));
}

fn reaches_each_member(rig: &Rig, route: Route, group: Address) {
    let mut ends = [(); 3].map(|()| rig.end::<Ud>(|qp| qp.route(route)));
    for end in &mut ends {
        end.attach_multicast(&group).and(end.attach_multicast(&group)).unwrap();
    }
    ends[1].reset().unwrap();
    ends[2].detach_multicast(&group).unwrap();
    assert_error(ends[2].detach_multicast(&group), ErrorKind::InvalidInput, &["not attached"]);
    for end in &mut ends {
        (0..2).for_each(|id| end.receive(id, rig.buffer(64)).unwrap());
    }
    let to = ends[0].destination(&group).unwrap();
    ends[0].send_to(&to).inline(b"to all").unwrap();
    ends[0].ring();
    for end in &mut ends[..2] {
        assert_eq!(contents(&end.one()), b"to all");
    }
    ends.iter_mut().for_each(|end| rig.assert_idle(&mut end.cq));
}

fn a_group_needs_a_multicast_gid_and_lid(rig: &Rig) {
    let mut end = rig.end::<Ud>(|qp| qp);
    for (address, fix) in [(end.address(), "ff00::/8"), (group("ff12::1"), "0xc000")] {
        assert_error(end.attach_multicast(&address), ErrorKind::InvalidInput, &[fix]);
    }
}

fn a_device_without_it_says_so(rig: &Rig) {
    assert!(!rig.device.has(Feature::Multicast));
    let refused = rig.end::<Ud>(|qp| qp).attach_multicast(&group("ff12::1").with_lid(0xc001));
    assert_error(refused, ErrorKind::Unsupported, &["multicast", "mlx5_0"]);
}
