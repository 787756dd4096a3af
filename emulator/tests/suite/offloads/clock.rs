//! The core clock and completion timestamps.

use std::time::{Duration, UNIX_EPOCH};

use mlx5_testkit::verbs::{op, state};

use crate::pair::{DEFAULT, End, paused};

#[test]
fn a_completion_is_stamped_with_the_clock_that_programs_read() {
    paused().test(|nic| {
        let (mut a, mut b) = (End::new(DEFAULT), End::new(DEFAULT));
        a.cq = a.verbs.create("dv_cq", &[a.context, 16, 64, 0, 1]);
        a.new_qp();
        a.connect(&b, state::RTS);
        b.connect(&a, state::RTS);
        let [_, khz] = a.verbs.call("caps", &[a.context]);
        let time =
            |cycles| Duration::from_nanos(a.verbs.create("nanoseconds", &[a.context, cycles]));
        let mut last = a.verbs.create("cycles", &[a.context]);
        let started = UNIX_EPOCH.elapsed().unwrap().checked_sub(time(last));
        assert!(started.is_some_and(|ago| ago < Duration::from_secs(600)), "{started:?}");

        // The longer waits see the conversion published anew, and the old stamp then lies behind it.
        for millis in [4, 2500, 400, 500_000] {
            let (before, wait) = (time(last), Duration::from_millis(millis));
            nic.advance(wait);
            a.start(op::WRITE, 8);
            nic.run_until_idle();
            let stamp = a.verbs.create("poll_timestamp", &[a.cq]);
            assert_eq!(stamp, last + millis * khz);
            assert_eq!(stamp, b.verbs.create("cycles", &[b.context]));
            assert!(time(last).abs_diff(before) <= Duration::from_nanos(1));
            let error = (time(stamp) - before).abs_diff(wait);
            assert!(error <= wait / 100_000_000 + Duration::from_nanos(1), "{error:?} in {wait:?}");
            last = stamp;
        }
    });
}

#[test]
fn uar_pages_never_overlap_the_clock() {
    paused().test(|_| {
        let end = End::new(DEFAULT);
        let read = || {
            let cycles = end.verbs.create("cycles", &[end.context]);
            (cycles, end.verbs.create("nanoseconds", &[end.context, cycles]))
        };
        let before = read();
        (0..240).for_each(|_| end.verbs.run("thread_domain", &[end.pd]));
        assert_eq!(read(), before);
    });
}
