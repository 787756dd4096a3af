//! The set-ups of real machines: few UAR pages, two ports, and GID tables of every shape.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use mlx5_emulator::{Emulator, Gid, LinkLayer, Nic};
use mlx5_testkit::VerbsProcess;
use mlx5_testkit::verbs::status::{RETRY_EXC_ERR, SUCCESS};
use mlx5_testkit::verbs::{RC, UD, event, required_masks, state};

use crate::pair::{DEFAULT, End, Setup, on, paused};

fn roce() -> Emulator {
    paused().link_layer(LinkLayer::Roce).devices(2)
}

/// Whether a message gets from one end to the other, and on RC is acknowledged.
fn arrives(nic: &Nic, from: &End, to: &End) -> bool {
    to.receive(1);
    from.send_lengths([8]);
    nic.advance(Duration::from_secs(5));
    let arrived = to.lengths() == [8];
    let status = if arrived || from.setup.transport == UD { SUCCESS } else { RETRY_EXC_ERR };
    assert_eq!(from.statuses(), [status]);
    arrived
}

/// The results of taking a new QP to RTR and of making an address handle, towards `other`.
fn address(setup: Setup, other: &End) -> [Result<(), i32>; 2] {
    let mut end = End::new(setup);
    end.connect(other, state::INIT);
    let ah = end.verbs.try_call("ah", &[&[end.pd][..], &end.peer.path].concat());
    [end.modify(state::RTR, required_masks(RC)[1]), ah.map(drop)]
}

#[test]
fn the_processes_of_a_device_share_its_uar_pages() {
    paused().devices(2).uar_pages(4).test(|nic| {
        // A context takes a page for its CQs, and its first QP another.
        let first = End::new(DEFAULT);
        assert_eq!(nic.stats().objects.uars, 2);
        let second = VerbsProcess::spawn();
        let pd = second.create("pd", &[second.create("open", &[0])]);
        // A page has two registers.
        let domain = || second.try_call("thread_domain", &[pd]).map(drop);
        assert_eq!([domain(), domain(), domain()], [Ok(()), Ok(()), Err(libc::ENOMEM)]);
        let qp = || first.verbs.try_call("qp", &[first.pd, first.cq, 0, RC, 1, 0, 0]).map(drop);
        assert_eq!([qp(), qp()], [Ok(()), Err(libc::ENOMEM)]);
        let late = second.create("open", &[0]);
        assert_eq!(second.try_call("cq", &[late, 1, 0]), Err(libc::EINVAL));
        assert_eq!(nic.stats().objects.uars, 4);

        // The other device has pages of its own. From the fifth QP on, each asks for one.
        let mut other = End::new(Setup { device: 1, ..DEFAULT });
        (0..4).for_each(|_| other.new_qp());
        assert_eq!(nic.stats().objects.uars, 8);
        let sixth = other.verbs.try_call("qp", &[other.pd, other.cq, 0, RC, 1, 0, 0]);
        assert_eq!(sixth, Err(libc::ENOMEM));
        first.verbs.run("close", &[first.context]);
        assert_eq!(domain(), Ok(()));
    });
}

#[test]
fn each_port_has_its_own_addresses_and_link() {
    for (emulator, gid, lids) in [(paused(), None, [1, 65]), (roce(), Some(3), [0, 0])] {
        emulator.ports(2).down_port(1).test(|nic| {
            let pair = |transport, ports: [u64; 2]| {
                let [a, b] = ports.map(|port| Setup { port, gid, ..on(transport) });
                End::pair(a, b)
            };
            let (a, b) = pair(RC, [1, 2]);
            let ports = [&a, &b].map(|end| end.verbs.call("port", &[end.context]));
            assert_eq!(ports, [[1, 4096, lids[0]], [4, 4096, lids[1]]]);
            assert_ne!(a.peer.path, b.peer.path);
            for (transport, ports, works) in
                [(RC, [2, 2], true), (UD, [2, 2], true), (RC, [2, 1], false), (UD, [1, 2], false)]
            {
                let (from, to) = pair(transport, ports);
                assert_eq!(arrives(nic, &from, &to), works, "{ports:?}");
            }
            nic.set_port(0, 1, true);
            assert!(arrives(nic, &a, &b));
            nic.set_port(0, 2, false);
            assert!(!arrives(nic, &a, &b));
            assert_eq!(a.events(), [(event::PORT_ACTIVE, 1), (event::PORT_ERR, 2)]);

            // A path must be of its QP's port, and a port must exist.
            let mut end = End::new(a.setup);
            end.connect(&b, state::INIT);
            end.verbs.run("use_port", &[2]);
            assert_eq!(end.modify(state::RTR, required_masks(RC)[1]), Err(libc::EINVAL));
            end.verbs.run("use_port", &[3]);
            assert_eq!(end.modify(state::INIT, required_masks(RC)[0]), Err(libc::EINVAL));
        });
    }
}

#[test]
fn a_port_that_needs_a_grh_refuses_an_address_without_one() {
    for (required, refusal) in [(false, Ok(())), (true, Err(libc::EINVAL))] {
        paused().grh_required(required).test(|nic| {
            let global = Setup { gid: Some(0), ..DEFAULT };
            let (a, b) = End::pair(global, global);
            assert_eq!(a.verbs.call::<6>("port", &[a.context])[5], required.into());
            assert!(arrives(nic, &a, &b));
            assert_eq!(address(DEFAULT, &b), [refusal; 2]);
        });
    }
}

#[test]
fn a_gid_table_may_be_sparse_and_have_both_families() {
    let gids = [(2, Gid::LinkLocalV2), (5, Gid::Ipv4V2), (6, Gid::Ipv4V1), (11, Gid::Ipv6V2)];
    roce().gids(gids).test(|nic| {
        let at = |gid| Setup { gid: Some(gid), ..DEFAULT };
        let (a, mut b) = End::pair(at(11), Setup { device: 1, ..at(11) });
        assert_eq!(a.verbs.try_call("gid_table", &[a.context, 4]), Ok(vec![2, 5, 6, 11]));
        assert_eq!(a.verbs.try_call("gid_table", &[a.context, 3]), Err(libc::EINVAL));
        let entry = |index| a.verbs.try_call("gid", &[a.context, index]);
        assert_eq!(entry(11), Ok(vec![0x2001_0db8 << 32, 1, 2]));
        assert_eq!((entry(15), entry(16)), (Err(libc::ENODATA), Err(libc::EINVAL)));
        assert!(arrives(nic, &a, &b));

        // Only from RoCE v1 to a link-local address does the kernel not ask the IP stack.
        let refused = Err(libc::EINVAL);
        for (source, dest, result) in
            [(5, 11, refused), (11, 5, refused), (5, 2, refused), (6, 2, Ok(()))]
        {
            b.setup.gid = Some(dest);
            assert_eq!(address(at(source), &b), [result; 2], "from {source} to {dest}");
        }
    });
}

#[test]
fn a_gid_that_returns_at_another_index_serves_only_new_addresses() {
    for transport in [RC, UD] {
        roce().test(|nic| {
            let setup = Setup { gid: Some(3), ..on(transport) };
            let (mut a, mut b) = End::pair(setup, Setup { device: 1, ..setup });
            assert!(arrives(nic, &a, &b));
            let file = |index| {
                let root = std::env::var("SYSFS_PATH").unwrap();
                let path = format!("{root}/class/infiniband/mlx5_0/ports/1/gids/{index}");
                std::fs::read_to_string(path).unwrap()
            };
            let (full, empty) = (file(3), file(4));

            nic.set_gid(0, 1, 3, None);
            let add = |index| {
                catch_unwind(AssertUnwindSafe(|| nic.set_gid(0, 1, index, Some(Gid::Ipv4V2))))
            };
            assert!(add(3).is_err(), "the QP or its address handle holds the index");
            assert!(add(4).is_ok() && add(5).is_err());
            assert_eq!((a.events(), b.events()), (vec![(event::GID_CHANGE, 1); 2], vec![]));
            assert_eq!((file(3), file(4)), (empty, full));
            assert_eq!(address(Setup { transport: RC, ..setup }, &b), [Err(libc::ENODATA); 2]);
            assert!(!arrives(nic, &a, &b));

            a.setup.gid = Some(4);
            [&a, &b].into_iter().for_each(|end| end.move_to(state::RESET));
            a.connect(&b, state::RTS);
            b.connect(&a, state::RTS);
            assert!(arrives(nic, &a, &b));
        });
    }
}

#[test]
fn a_controlled_q_key_needs_a_privilege_that_no_program_has() {
    paused().test(|_| {
        for (qkey, result) in [(1 << 31, Err(libc::EPERM)), ((1 << 31) - 1, Ok(()))] {
            let end = End::new(Setup { qkey, ..on(UD) });
            assert_eq!(end.modify(state::INIT, required_masks(UD)[0]), result);
        }
    });
}
