//! On-demand paging.

use mlx5_emulator::Feature;
use mlx5_testkit::verbs::access::ON_DEMAND;
use mlx5_testkit::verbs::status::{LOC_PROT_ERR, REM_ACCESS_ERR, SUCCESS};
use mlx5_testkit::verbs::{ALL_ACCESS, op};

use crate::pair::{BUFFER, DEFAULT, End, Request, pattern, paused, with_pair, with_pair_on};

const PAGE: u64 = 4096;

impl End {
    fn on_demand(&self, addr: u64, len: u64, access: u64) -> Result<u64, i32> {
        Ok(self.verbs.try_call("mr", &[self.pd, addr, len, addr, access | ON_DEMAND])?[1])
    }

    /// A key for the whole address space.
    fn implicit(&self) -> u64 {
        self.on_demand(0, u64::MAX, ALL_ACCESS).unwrap()
    }
}

#[test]
fn an_implicit_mr_reaches_memory_that_is_mapped_later_and_pins_none() {
    with_pair_on(paused().memlock_limit(2 * BUFFER), DEFAULT, |nic, a, b| {
        let pinned = nic.stats().objects.locked_bytes;
        let keys = [a.implicit(), b.implicit()];
        a.on_demand(a.buffer, 64 * BUFFER, ALL_ACCESS).unwrap();
        assert_eq!(nic.stats().objects.locked_bytes, pinned);

        let [from, to] = [&a, &b].map(|end| end.verbs.create("map", &[PAGE, 3]));
        a.verbs.poke(from, &pattern(100));
        let sges = vec![[from, 100, keys[0]]];
        a.post(Request { remote: [to, keys[1]], sges, ..a.request(op::WRITE, 0) });
        nic.run_until_idle();
        assert_eq!((a.statuses(), b.verbs.peek(to, 100)), (vec![SUCCESS], pattern(100)));
    });
}

#[test]
fn a_page_fault_that_cannot_be_served_fails_the_request() {
    let (read_only, unmapped) = (Some(1), None);
    for (opcode, is_local, protection, status) in [
        (op::WRITE, false, unmapped, REM_ACCESS_ERR),
        (op::WRITE, false, read_only, REM_ACCESS_ERR),
        (op::READ, false, read_only, SUCCESS),
        (op::READ, true, read_only, LOC_PROT_ERR),
        (op::WRITE, true, unmapped, LOC_PROT_ERR),
    ] {
        with_pair(DEFAULT, |nic, a, b| {
            let end = if is_local { &a } else { &b };
            let (key, addr) =
                (end.implicit(), end.verbs.create("map", &[2 * PAGE, protection.unwrap_or(3)]));
            if protection == unmapped {
                end.verbs.run("unmap", &[addr + PAGE, PAGE]);
            }
            let request = a.request(opcode, PAGE + 1);
            a.post(match is_local {
                true => Request { sges: vec![[addr, PAGE + 1, key]], ..request },
                false => Request { remote: [addr, key], ..request },
            });
            nic.run_until_idle();
            assert_eq!(a.statuses(), [status], "{opcode} {is_local} {protection:?}");
        });
    }
}

#[test]
fn a_prefetch_is_checked_as_in_linux() {
    const PREFETCH: u64 = 0;
    const FOR_WRITE: u64 = 1;
    const NO_FAULT: u64 = 2;
    paused().test(|_| {
        let end = End::new(DEFAULT);
        let (key, other_pd) =
            (end.on_demand(end.buffer, BUFFER, 0).unwrap(), end.verbs.create("pd", &[end.context]));
        end.verbs.run("unmap", &[end.buffer + PAGE, PAGE]);
        for (pd, advice, waits, offset, key, result) in [
            (end.pd, PREFETCH, 1, 0, key, Ok(())),
            (end.pd, PREFETCH, 1, PAGE, key, Err(libc::EFAULT)),
            (end.pd, PREFETCH, 1, BUFFER, key, Err(libc::EFAULT)),
            (end.pd, PREFETCH, 0, PAGE, key, Ok(())),
            (end.pd, NO_FAULT, 1, PAGE, key, Ok(())),
            (end.pd, FOR_WRITE, 1, 0, key, Err(libc::EPERM)),
            (other_pd, PREFETCH, 1, 0, key, Err(libc::EPERM)),
            (end.pd, PREFETCH, 1, 0, end.key, Err(libc::ENOENT)),
        ] {
            let args = [pd, advice, waits, end.buffer + offset, PAGE, key];
            assert_eq!(end.verbs.try_call("advise", &args).map(drop), result, "{args:x?}");
        }
    });
    paused().without(Feature::OnDemandPaging).test(|_| {
        let end = End::new(DEFAULT);
        assert_eq!(end.on_demand(end.buffer, PAGE, 0), Err(libc::EOPNOTSUPP));
    });
}
