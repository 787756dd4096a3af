//! Each trait of a device does what it says.

use std::time::Duration;

use mlx5_emulator::{Atomics, LinkLayer};
use mlx5_hwdefs::{AtomicSeg, CtrlFlags, CtrlSeg, Opcode};
use mlx5_testkit::verbs::status::{LOC_LEN_ERR, RETRY_EXC_ERR, SUCCESS};
use mlx5_testkit::verbs::{RC, UD, access, flag, op, required_masks, state};

use crate::pair::{DEFAULT, End, Request, Setup, on, pattern, paused, with_pair_on};
use crate::raw::Raw;

const LONG_ENOUGH: Duration = Duration::from_secs(1);

#[test]
fn blueflame_needs_write_combining() {
    for (write_combining, half, doorbells) in [(true, 256, (1, 1)), (false, 0, (0, 2))] {
        with_pair_on(paused().write_combining(write_combining), DEFAULT, |nic, mut a, b| {
            assert_eq!(a.verbs.call::<7>("export_qp", &[a.qp])[6], half);
            a.write(0, &pattern(60));
            a.post(Request { flags: flag::INLINE, ..a.request(op::WRITE, 60) });
            nic.run_until_idle();
            // Too large for a register.
            let [qp, qpn] = a.verbs.call("qp", &[a.pd, a.cq, 0, RC, 1, 300, 0]);
            (a.qp, a.qpn) = (qp, qpn as u32);
            a.connect(&b, state::RTS);
            a.post(Request { flags: flag::INLINE, ..a.request(op::WRITE, 300) });
            nic.run_until_idle();
            assert_eq!((nic.stats().blueflame_doorbells, nic.stats().plain_doorbells), doorbells);
            assert_eq!(b.read(0, 60), pattern(60));
        });
    }
}

#[test]
fn small_data_goes_to_the_cqe_always_or_never() {
    for (always, cqe_size, scattered) in [(true, "64", 2), (true, "128", 4), (false, "128", 0)] {
        let emulator = paused().scatter_to_cqe(always).env("MLX5_CQE_SIZE", cqe_size);
        with_pair_on(emulator, DEFAULT, |nic, a, b| {
            a.write(0, &pattern(65));
            for (slot, len) in (0..).step_by(100).zip([1, 32, 33, 64, 65]) {
                b.receive_into(0, &[b.sge(slot, 100)]);
                let before = nic.stats().scattered_cqes;
                a.start(op::SEND, len);
                nic.run_until_idle();
                let in_cqe = nic.stats().scattered_cqes > before;
                assert_eq!(b.read(slot, 1) == [0], in_cqe, "the buffer waits for the poll");
                assert_eq!(b.lengths(), [len]);
                assert_eq!(b.read(slot, len + 1), [pattern(len), vec![0]].concat());
            }
            assert_eq!(nic.stats().scattered_cqes, scattered);
        });
    }
}

#[test]
fn an_atomics_reply_in_host_order_never_goes_to_the_cqe() {
    for (atomics, scattered) in [(Atomics::HostOrder, 0), (Atomics::BigEndianAdvertised, 1)] {
        with_pair_on(
            paused().atomics(atomics),
            Setup { signal_all: true, ..DEFAULT },
            |nic, a, _b| {
                a.start(op::FETCH_ADD, 8);
                nic.run_until_idle();
                assert_eq!((a.statuses(), nic.stats().scattered_cqes), (vec![SUCCESS], scattered));
            },
        );
    }
}

#[test]
fn a_reply_goes_to_the_cqe_only_if_all_requests_are_signalled() {
    for signal_all in [true, false] {
        with_pair_on(paused(), Setup { signal_all, ..DEFAULT }, |nic, a, b| {
            b.write(0, &pattern(32));
            a.start(op::READ, 32);
            nic.run_until_idle();
            assert_eq!(
                (a.statuses(), nic.stats().scattered_cqes),
                (vec![SUCCESS], signal_all.into())
            );
            assert_eq!(a.read(0, 32), pattern(32));
        });
    }
}

#[test]
fn atomics_reply_in_the_chosen_order() {
    const OLD: u64 = 0x0102_0304_0506_0708;
    let modes = [
        (Atomics::HostOrder, 1, Some(OLD.to_ne_bytes())),
        (Atomics::BigEndian, 0, Some(OLD.to_be_bytes())),
        (Atomics::BigEndianAdvertised, 1, Some(OLD.to_be_bytes())),
        (Atomics::Absent, 0, None),
    ];
    for (mode, capability, reply) in modes {
        with_pair_on(paused().atomics(mode), DEFAULT, |nic, a, b| {
            assert_eq!(a.verbs.create("device", &[a.context]), capability);
            b.write(0, &OLD.to_ne_bytes());
            // libmlx5 posts no atomic unless the device offers them.
            let (raw, write) = (Raw::new(&a), Raw::new(&a).write(0));
            let ctrl =
                CtrlSeg::new(Opcode::ATOMIC_FA, 0, a.qpn, 4, CtrlFlags::SIGNALED, 0).to_bytes();
            raw.post(
                0,
                &[&ctrl, &write[16..32], &AtomicSeg::new(1, 0).to_bytes(), &write[32..48]].concat(),
                &ctrl[..8],
            );
            nic.run_until_idle();
            assert_eq!((nic.stats().cqes, nic.stats().error_cqes), (1, reply.is_none().into()));
            assert_eq!(a.read(0, 8), reply.unwrap_or_default());
            assert_eq!(b.read(0, 8), (OLD + u64::from(reply.is_some())).to_ne_bytes());
        });
    }
}

#[test]
fn the_largest_wqe_sets_the_inline_limits() {
    paused().max_wqe_size(256).test(|_| {
        let End { verbs, pd, cq, .. } = End::new(DEFAULT);
        for (transport, limit) in [(RC, 60), (UD, 188)] {
            let grant = |inline| {
                verbs.try_call("qp", &[pd, cq, 0, transport, 4, inline, 0]).map(|qp| qp[2])
            };
            assert_eq!((grant(limit), grant(limit + 1)), (Ok(limit), Err(libc::EINVAL)));
        }
    });
}

#[test]
fn a_message_above_the_largest_is_a_length_error() {
    with_pair_on(paused().max_message(5000), DEFAULT, |nic, a, _b| {
        assert_eq!(a.verbs.call::<4>("port", &[a.context])[3], 5000);
        [5000, 5001].into_iter().for_each(|len| a.start(op::WRITE, len));
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS, LOC_LEN_ERR]);
    });
}

#[test]
fn a_packet_above_a_ports_mtu_never_arrives() {
    paused().devices(2).device_mtu(1, 1024).test(|nic| {
        for (mtu, status) in [(1024, SUCCESS), (4096, RETRY_EXC_ERR)] {
            let (a, b) = End::pair(Setup { mtu, ..DEFAULT }, Setup { mtu, device: 1, ..DEFAULT });
            let ports = [&a, &b].map(|end| end.verbs.call("port", &[end.context]));
            assert_eq!(ports, [[4, 4096, 1], [4, 1024, 2]]);
            [1024, 4096].into_iter().for_each(|len| a.start(op::WRITE, len));
            nic.advance(LONG_ENOUGH);
            assert_eq!(a.statuses(), [SUCCESS, status]);
        }
    });
}

#[test]
fn roce_has_a_gid_table_and_needs_an_entry_of_it() {
    const LINK_LOCAL: [u64; 2] = [0xfe80 << 48, 0x0002_c9ff_fe00_0001];
    const IPV4: [u64; 2] = [0, 0xffff_c000_0201];
    paused().link_layer(LinkLayer::Roce).test(|_| {
        let mut end = End::new(DEFAULT);
        let entry = |index| end.verbs.try_call("gid", &[end.context, index]);
        for (index, ([high, low], version)) in
            (0..).zip([(LINK_LOCAL, 1), (LINK_LOCAL, 2), (IPV4, 1), (IPV4, 2)])
        {
            assert_eq!(entry(index), Ok(vec![high, low, version]));
        }
        assert_eq!(entry(4), Err(libc::ENODATA));
        for (gid, errno) in [(None, libc::EINVAL), (Some(4), libc::ENODATA)] {
            end.setup.gid = gid;
            end.new_qp();
            end.connect(&End::new(DEFAULT), state::INIT);
            assert_eq!(end.modify(state::RTR, required_masks(RC)[1]), Err(errno));
        }
    });
}

#[test]
fn only_routable_gids_of_one_version_carry_traffic() {
    paused().link_layer(LinkLayer::Roce).devices(2).routable_gids([0, 3]).test(|nic| {
        for (gids, arrives) in
            [([3, 3], true), ([0, 0], true), ([1, 1], false), ([2, 2], false), ([2, 3], false)]
        {
            for transport in [RC, UD] {
                let [a, b] = gids.map(|gid| Setup { gid: Some(gid), ..on(transport) });
                let (a, b) = End::pair(a, Setup { device: 1, ..b });
                b.receive(1);
                a.send_lengths([8]);
                nic.advance(LONG_ENOUGH);
                let status = if arrives || transport == UD { SUCCESS } else { RETRY_EXC_ERR };
                assert_eq!(
                    (a.statuses(), b.lengths().len()),
                    (vec![status], arrives.into()),
                    "{gids:?}"
                );
            }
        }
    });
}

#[test]
fn relaxed_ordering_is_taken_or_refused() {
    for (accepted, result) in [(true, Ok(())), (false, Err(libc::EINVAL))] {
        paused().relaxed_ordering(accepted).test(|nic| {
            let End { verbs, pd, buffer, .. } = End::new(DEFAULT);
            assert_eq!(
                verbs.try_call("mr", &[pd, buffer, 8, buffer, access::RELAXED_ORDERING]).map(drop),
                result
            );
            assert_eq!(nic.stats().objects.relaxed_mrs, accepted.into());
        });
    }
}

#[test]
fn a_qp_number_is_reused_at_once_only_if_asked() {
    for reuse in [true, false] {
        with_pair_on(paused().reuse_qp_numbers(reuse), DEFAULT, |nic, mut a, _b| {
            let old = a.qpn;
            // Its doorbell must not be taken for one of the new QP.
            a.start(op::WRITE, 8);
            a.verbs.run("free_qp", &[a.qp]);
            a.new_qp();
            nic.run_until_idle();
            assert_eq!((a.qpn == old, nic.stats().wqes), (reuse, 0));
        });
    }
}
