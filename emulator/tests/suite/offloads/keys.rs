//! Memory windows and indirect keys.

use mlx5_emulator::{Nic, Rule};
use mlx5_hwdefs::Opcode;
use mlx5_testkit::verbs::status::*;
use mlx5_testkit::verbs::{ALL_ACCESS, access, op};

use crate::pair::{End, Request, pattern, paused};

const ZERO_BASED: u64 = 1 << 5;

fn with_pair(body: impl FnOnce(&Nic, End, End)) {
    paused().test(|nic| {
        let (a, b) = End::dv_pair();
        body(nic, a, b);
    });
}

/// The status of a request from `a` to `remote`. After a failure the ends have new QPs.
fn reach(nic: &Nic, a: &mut End, b: &mut End, opcode: u64, remote: [u64; 2], len: u64) -> u64 {
    a.post(Request { remote, ..a.request(opcode, len) });
    let status = a.outcome(nic);
    if status != SUCCESS {
        a.reconnect_dv(b);
    }
    status
}

/// Binds a window to 100 bytes at offset 50, and returns its key and the status.
fn bind(nic: &Nic, end: &End, window: u64, flags: u64) -> (u64, u64) {
    let key = end.verbs.create("bind", &[end.qp, window, end.mr, end.buffer + 50, 100, flags]);
    (key, end.outcome(nic))
}

/// A new key with a list of SGEs, or with `interleave` the cycles and entries.
fn lay_out(nic: &Nic, end: &End, command: &str, layout: &[u64]) -> u64 {
    let [mkey, key] = end.verbs.call("mkey", &[end.pd, 8]);
    end.verbs.run(command, &[&[end.qp, mkey, ALL_ACCESS], layout].concat());
    assert_eq!(end.outcome(nic), SUCCESS);
    key
}

#[test]
fn a_window_grants_its_range_and_access_under_its_latest_key() {
    with_pair(|nic, mut a, mut b| {
        let (window, start) = (b.verbs.create("mw", &[b.pd, 1]), b.buffer + 50);
        let (stale, _) = bind(nic, &b, window, access::REMOTE_WRITE);
        let (key, _) = bind(nic, &b, window, access::REMOTE_WRITE);
        a.write(0, &pattern(101));
        for (opcode, remote, len, status) in [
            (op::WRITE, [start, stale], 100, REM_ACCESS_ERR),
            (op::WRITE, [start - 1, key], 100, REM_ACCESS_ERR),
            (op::WRITE, [start, key], 101, REM_ACCESS_ERR),
            (op::READ, [start, key], 100, REM_ACCESS_ERR),
            (op::WRITE, [start, key], 100, SUCCESS),
        ] {
            assert_eq!(b.read(49, 102), [0; 102]);
            assert_eq!(reach(nic, &mut a, &mut b, opcode, remote, len), status);
        }
        assert_eq!((b.read(50, 100), nic.stats().objects.mws), (pattern(100), 1));
        b.verbs.run("free_mw", &[window]);
        assert_eq!(reach(nic, &mut a, &mut b, op::WRITE, [start, key], 1), REM_ACCESS_ERR);
    });
}

#[test]
fn a_type_2_window_belongs_to_one_qp_until_it_is_invalidated() {
    with_pair(|nic, mut a, mut b| {
        let flags = access::REMOTE_WRITE | ZERO_BASED;
        for (by_peer, opcode) in [(false, op::LOCAL_INV), (true, op::SEND_WITH_INV)] {
            let window = b.verbs.create("mw", &[b.pd, 2]);
            for _ in 0..2 {
                let (key, status) = bind(nic, &b, window, flags);
                assert_eq!(status, SUCCESS);
                assert_eq!(reach(nic, &mut a, &mut b, op::WRITE, [0, key], 100), SUCCESS);
                let end = if by_peer { &a } else { &b };
                b.receive(by_peer.into());
                end.verbs.run("invalidate", &[end.qp, opcode, key]);
                assert_eq!(end.outcome(nic), SUCCESS);
                // The process takes the word for an immediate, which is in network order.
                let reported = b.poll().pop().map(|wc| u64::from((wc.immediate as u32).to_be()));
                assert_eq!(reported, by_peer.then_some(key));
                assert_eq!(reach(nic, &mut a, &mut b, op::WRITE, [0, key], 1), REM_ACCESS_ERR);
            }
        }
        let window = b.verbs.create("mw", &[b.pd, 2]);
        let (key, _) = bind(nic, &b, window, flags);
        assert_eq!(bind(nic, &b, window, flags).1, MW_BIND_ERR, "it is not free");
        a.reconnect_dv(&mut b);
        assert_eq!(reach(nic, &mut a, &mut b, op::WRITE, [0, key], 1), REM_ACCESS_ERR);
        b.verbs.run("invalidate", &[b.qp, op::LOCAL_INV, key]);
        assert_eq!(b.outcome(nic), MW_BIND_ERR, "another QP bound it");
    });
}

#[test]
fn a_region_and_a_type_1_window_cannot_be_invalidated_by_a_peer() {
    with_pair(|nic, mut a, mut b| {
        let (window, _) = bind(nic, &b, b.verbs.create("mw", &[b.pd, 1]), access::REMOTE_WRITE);
        for key in [b.key, window] {
            b.receive(1);
            a.verbs.run("invalidate", &[a.qp, op::SEND_WITH_INV, key]);
            assert_eq!((a.outcome(nic), b.outcome(nic)), (REM_INV_REQ_ERR, WR_FLUSH_ERR));
            a.reconnect_dv(&mut b);
        }
        b.verbs.run("invalidate", &[b.qp, op::LOCAL_INV, b.key]);
        assert_eq!(b.outcome(nic), MW_BIND_ERR);
    });
}

/// A key of random shape over the start of an end's buffer, and the offset behind each of its bytes.
fn random_key(nic: &Nic, end: &End, rng: &mut fastrand::Rng, depth: u32) -> (u64, Vec<usize>) {
    let (inner, base, behind) = match depth {
        0 => (end.key, end.buffer, (0..4096).collect()),
        _ => {
            let (key, behind) = random_key(nic, end, rng, depth - 1);
            (key, 0, behind)
        }
    };
    // Each entry has a lane of the inner key to itself, so no two bytes are the same.
    let count = rng.usize(1..=4).min(behind.len());
    let lane = behind.len() / count;
    let cycles = if rng.bool() { rng.usize(1..=lane.min(9)) } else { 0 };
    let mut entries: Vec<_> = (0..count)
        .map(|nth| {
            let stride = lane / cycles.max(1);
            (nth * lane, rng.usize(stride.div_ceil(2)..=stride), stride)
        })
        .collect();
    rng.shuffle(&mut entries);
    let mut layout = Vec::from_iter((cycles > 0).then_some(cycles as u64));
    for &(start, len, stride) in &entries {
        layout.extend([base + start as u64, len as u64]);
        layout.extend((cycles > 0).then_some((stride - len) as u64).into_iter().chain([inner]));
    }
    let pieces = (0..cycles.max(1)).flat_map(|cycle| {
        entries.iter().map(move |(start, len, stride)| (start + cycle * stride, *len))
    });
    let offsets = pieces.flat_map(|(start, len)| behind[start..][..len].to_vec()).collect();
    (lay_out(nic, end, if cycles > 0 { "interleave" } else { "list" }, &layout), offsets)
}

#[test]
fn a_transfer_between_any_layouts_is_the_copy_that_they_describe() {
    with_pair(|nic, a, b| {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..36 {
            let [(a_key, a_map), (b_key, b_map)] =
                [&a, &b].map(|end| random_key(nic, end, &mut rng, round % 4));
            let len = rng.usize(1..=a_map.len().min(b_map.len()));
            let (a_at, b_at) = (rng.usize(..=a_map.len() - len), rng.usize(..=b_map.len() - len));
            let opcode = [op::WRITE, op::READ, op::SEND][round as usize % 3];
            let (mut from, mut to) = ((&a, &a_map[a_at..]), (&b, &b_map[b_at..]));
            if opcode == op::READ {
                (from, to) = (to, from);
            }
            let (source, mut expected) = (pattern(4096), vec![0; 4096]);
            from.0.write(0, &source);
            to.0.write(0, &expected);
            (0..len).for_each(|nth| expected[to.1[nth]] = source[from.1[nth]]);

            if opcode == op::SEND {
                b.receive_into(0, &[[b_at as u64, len as u64, b_key]]);
            }
            let (remote, sges) = ([b_at as u64, b_key], vec![[a_at as u64, len as u64, a_key]]);
            a.post(Request { remote, sges, ..a.request(opcode, 0) });
            assert_eq!(a.outcome(nic), SUCCESS, "round {round}");
            b.poll();
            assert_eq!(to.0.read(0, 4096), expected, "round {round}");
        }
    });
}

#[test]
fn a_list_is_bounded_and_checked_when_it_is_used() {
    with_pair(|nic, mut a, mut b| {
        let [_, free] = b.verbs.call("mkey", &[b.pd, 4]);
        let nest = |key, _| lay_out(nic, &b, "list", &[0, 8, key]);
        let deepest = (1..4).fold(lay_out(nic, &b, "list", &b.sge(0, 8)), nest);
        let too_deep = nest(deepest, 0);
        let [mkey, looped] = b.verbs.call("mkey", &[b.pd, 4]);
        b.verbs.run("list", &[b.qp, mkey, ALL_ACCESS, 0, 8, looped]);
        assert_eq!(b.outcome(nic), SUCCESS);
        let [_, unwritable] = b.verbs.call("mr", &[b.pd, b.buffer, 8, b.buffer, 0]);
        let read_only = lay_out(nic, &b, "list", &[b.buffer, 8, unwritable]);
        let split = lay_out(nic, &b, "list", &[b.sge(0, 4), b.sge(8, 4)].concat());
        for (opcode, key, len, status) in [
            (op::WRITE, free, 8, REM_ACCESS_ERR),
            (op::FETCH_ADD, deepest, 8, SUCCESS),
            (op::WRITE, deepest, 9, REM_ACCESS_ERR),
            (op::WRITE, too_deep, 8, REM_ACCESS_ERR),
            (op::WRITE, looped, 8, REM_ACCESS_ERR),
            (op::READ, read_only, 8, SUCCESS),
            (op::WRITE, read_only, 8, REM_ACCESS_ERR),
            (op::FETCH_ADD, split, 8, REM_INV_REQ_ERR),
        ] {
            assert_eq!(reach(nic, &mut a, &mut b, opcode, [0, key], len), status, "{key:#x}");
        }

        // One byte, again and again, would otherwise be a gigabyte of pieces.
        let endless = lay_out(nic, &a, "interleave", &[1 << 30, a.buffer, 1, 0xffff, a.key]);
        a.post(Request { sges: vec![[0, 1 << 30, endless]], ..a.request(op::SEND, 0) });
        assert_eq!(a.outcome(nic), LOC_PROT_ERR);
        // With its header, this list has five entries.
        let entries = [[b.buffer, 8, 0, b.key]; 4];
        b.verbs.run("interleave", &[&[b.qp, mkey, 1, 1], entries.as_flattened()].concat());
        assert_eq!(b.outcome(nic), MW_BIND_ERR);
        let before = nic.stats().objects.mkeys;
        b.verbs.run("free_mkey", &[mkey]);
        assert_eq!(nic.stats().objects.mkeys, before - 1);
    });
}

#[test]
fn the_wqe_after_a_pending_umr_needs_a_fence() {
    with_pair(|nic, a, _b| {
        let [mkey, key] = a.verbs.call("mkey", &[a.pd, 4]);
        let umr = || a.verbs.run("list", &[&[a.qp, mkey, 1][..], &a.sge(0, 8)].concat());
        // libmlx5 fences by itself, except for a raw WQE.
        umr();
        a.post(Request { sges: vec![[0, 8, key]], ..a.request(op::WRITE, 0) });
        umr();
        nic.run_until_idle();
        a.post_raw(Opcode::NOP, 0, &[]);
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS; 4]);
        nic.expect_breach(Rule::UmrFence, || {
            umr();
            a.post_raw(Opcode::NOP, 0, &[]);
        });
    });
}
