//! Registration.

use mlx5_testkit::verbs::status::{LOC_PROT_ERR, REM_ACCESS_ERR, SUCCESS};
use mlx5_testkit::verbs::{ALL_ACCESS, access, op};

use crate::pair::{BUFFER, DEFAULT, End, Request, pattern, paused, with_pair};

#[test]
fn registration_refuses_what_the_kernel_refuses() {
    paused().test(|_| {
        let End { verbs, pd, buffer, .. } = End::new(DEFAULT);
        let (read_only, holed) =
            (verbs.create("map", &[4096, 1]), verbs.create("map", &[3 << 16, 3]));
        verbs.run("unmap", &[holed + (1 << 16), 1 << 16]);
        let register = |addr, len, iova, access| {
            verbs.try_call("mr", &[pd, addr, len, iova, access]).map(drop)
        };
        assert_eq!(register(buffer, 0, buffer, ALL_ACCESS), Err(libc::EINVAL));
        assert_eq!(register(buffer, u64::MAX, buffer, ALL_ACCESS), Err(libc::EINVAL));
        assert_eq!(register(buffer, 8, buffer, access::REMOTE_WRITE), Err(libc::EINVAL));
        assert_eq!(register(buffer, 8, 1, ALL_ACCESS), Err(libc::EINVAL));
        assert_eq!(register(holed, 3 << 16, holed, 0), Err(libc::EFAULT));
        assert_eq!(register(read_only, 8, read_only, access::LOCAL_WRITE), Err(libc::EFAULT));
        assert_eq!(register(read_only, 8, read_only, 0), Ok(()));
    });
}

#[test]
fn the_null_mr_reads_as_zeros_and_drops_what_is_written() {
    with_pair(DEFAULT, |nic, a, b| {
        let [_, key] = a.verbs.call("null_mr", &[a.pd]);
        let sges = vec![[0, 100, key], a.sge(0, 100)];
        b.write(0, &pattern(200));
        a.post(Request { sges: sges.clone(), ..a.request(op::READ, 0) });
        a.post(Request { sges, ..a.request(op::WRITE, 0) });
        a.post(Request { remote: [0, key], ..a.request(op::WRITE, 8) });
        nic.run_until_idle();
        assert_eq!(a.statuses(), [SUCCESS, SUCCESS, REM_ACCESS_ERR]);
        assert_eq!(b.read(0, 200), [&[0; 100], &pattern(200)[100..]].concat());
    });
}

#[test]
fn an_iova_or_a_dma_buf_is_addressed_as_it_was_registered() {
    const IOVA: u64 = 0x7000_0010;
    for dmabuf in [false, true] {
        with_pair(DEFAULT, |nic, a, b| {
            let [addr, fd] = b.verbs.call("map", &[8192, 3]);
            let [_, key] = match dmabuf {
                true => b.verbs.call("dmabuf_mr", &[b.pd, 0x10, 100, IOVA, fd, ALL_ACCESS]),
                false => b.verbs.call("mr", &[b.pd, addr + 0x10, 100, IOVA, ALL_ACCESS]),
            };
            a.write(0, &pattern(90));
            a.post(Request { remote: [IOVA + 10, key], ..a.request(op::WRITE, 90) });
            a.post(Request {
                remote: [IOVA + 11, key],
                sges: vec![a.sge(200, 89)],
                ..a.request(op::READ, 0)
            });
            a.post(Request { remote: [IOVA + 11, key], ..a.request(op::WRITE, 90) });
            nic.run_until_idle();
            assert_eq!(a.statuses(), [SUCCESS, SUCCESS, REM_ACCESS_ERR]);
            assert_eq!(b.verbs.peek(addr + 0x1a, 91), [pattern(90), vec![0]].concat());
            assert_eq!(a.read(200, 89), pattern(90)[1..]);
            assert_eq!(
                b.verbs.try_call("dmabuf_mr", &[b.pd, 0, 8193, 0, fd, 0]),
                Err(libc::EINVAL)
            );
        });
    }
}

#[test]
fn a_dma_buf_gets_no_right_that_its_descriptor_lacks() {
    paused().test(|_| {
        let End { verbs, pd, .. } = End::new(DEFAULT);
        let [_, fd] = verbs.call("map", &[4096, 3]);
        let fd = verbs.create("read_only", &[fd]);
        let register = |access| verbs.try_call("dmabuf_mr", &[pd, 0, 8, 0, fd, access]).map(drop);
        assert_eq!(register(access::LOCAL_WRITE), Err(libc::EACCES));
        assert_eq!(register(0), Ok(()));
    });
}

#[test]
fn an_iova_keeps_its_page_offset_and_a_dma_buf_takes_no_window() {
    const MW_BIND: u64 = 1 << 4;
    paused().test(|_| {
        let End { verbs, pd, .. } = End::new(DEFAULT);
        let [addr, fd] = verbs.call("map", &[4096, 3]);
        let (refused, granted) = (Err(libc::EINVAL), Ok(()));
        let cases = [(8, 0, [granted; 2]), (9, 0, [refused; 2]), (8, MW_BIND, [granted, refused])];
        for (offset, access, results) in cases {
            let iova = (1 << 32) + offset;
            let plain = verbs.try_call("mr", &[pd, addr + 8, 8, iova, access]);
            let dmabuf = verbs.try_call("dmabuf_mr", &[pd, 8, 8, iova, fd, access]);
            assert_eq!([plain.map(drop), dmabuf.map(drop)], results, "{offset} {access}");
        }
    });
}

#[test]
fn memory_unmapped_under_a_region_harms_nothing_else() {
    with_pair(DEFAULT, |nic, a, b| {
        b.verbs.run("unmap", &[b.buffer, BUFFER / 2]);
        a.write(0, &pattern(8));
        a.start(op::WRITE, 8);
        a.post(Request { remote: [b.buffer + BUFFER / 2, b.key], ..a.request(op::WRITE, 8) });
        b.start(op::WRITE, 8);
        nic.run_until_idle();
        assert_eq!((a.statuses(), b.statuses()), (vec![SUCCESS; 2], vec![LOC_PROT_ERR]));
        assert_eq!(b.read(BUFFER / 2, 8), pattern(8));
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn a_limit_that_a_program_lowers_for_itself_holds() {
    paused().test(|_| {
        let script = "ulimit -S -l 16 && exec ibv_rc_pingpong -p 0 -s 100000";
        let output = std::process::Command::new("sh").args(["-c", script]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains("Couldn't register MR"), "{stderr}");
    });
}

#[test]
fn the_locked_memory_limit_holds_for_each_process() {
    paused().memlock_limit(BUFFER + (256 << 10)).test(|nic| {
        let (End { verbs, context, pd, buffer, mr, .. }, _other) = End::pair(DEFAULT, DEFAULT);
        let before = nic.stats().objects;
        let register = || verbs.try_call("mr", &[pd, buffer, BUFFER / 2, buffer, 0]).map(drop);
        assert_eq!(register(), Err(libc::ENOMEM));
        assert_eq!(verbs.try_call("cq", &[context, 4096, 0]), Err(libc::ENOMEM));
        assert_eq!(nic.stats().objects, before);
        verbs.run("free_mr", &[mr]);
        assert_eq!(register(), Ok(()));
    });
    paused().memlock_limit(16 << 10).test(|_| {
        let limit = std::process::Command::new("sh").args(["-c", "ulimit -l"]).output().unwrap();
        assert_eq!(limit.stdout, b"16\n");
    });
}

#[test]
fn a_program_sees_a_memlock_limit_above_its_hard_one() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const LIMIT: u64 = 1 << 40;
    paused().memlock_limit(LIMIT).test(|_| {
        let limit = getrlimit(Resource::Memlock);
        assert_eq!(limit.current, Some(LIMIT));
        let lowered = Rlimit { current: Some(4096), ..limit };
        setrlimit(Resource::Memlock, lowered).unwrap();
        assert_eq!(getrlimit(Resource::Memlock), lowered);
    });
}
