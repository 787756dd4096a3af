//! The command on a kernel RDMA stack.

use mlx5_testkit::process::run;
use mlx5_testkit::softroce;

use crate::pingpong::{Match, PLAIN};

const REASON: &str = "rxe0 is not an mlx5 device";

#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn info_and_demo() {
    softroce::test(|| {
        run("mlx5-direct info")
            .says(&[&format!("verbs: {REASON}"), "192.0.2.1 (RoCE v2, default)"]);
        run("mlx5-direct demo").says(&["verbs path", "atomics  ok", "post, 16 to a doorbell"]);
    });
}

#[test]
#[ignore = "outside: the Soft-RoCE VM and ibverbs-utils"]
fn pingpong() {
    softroce::test(|| {
        run("mlx5-direct pingpong --backend direct").refuses(1, REASON);
        let rxe = Match { transports: &["rc", "ud"], upstream: "-e -g 1", ..PLAIN };
        Match { ours: "--backend verbs -g 1", path: "rxe0, verbs (the program", ..rxe }
            .play(1024, 50);
        Match { ours: "--backend auto -e", path: "mlx5 device), sleeping", ..rxe }.play(60, 50);
    });
}

#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn calc_pingpong() {
    softroce::test(|| {
        for mode in ["", "-w -e"] {
            let flags = format!("-c add -t int64 -o 1,2 -n 50 {mode}");
            crate::calc_pingpong::passes(&flags, &["rxe0, verbs", "host\n"], ["199", "201"]);
        }
    });
}

#[test]
#[ignore = "outside: the Soft-RoCE VM and perftest"]
fn perf() {
    softroce::test(crate::perf::perftest::on_soft_roce);
}

#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn alltoall() {
    softroce::test(crate::alltoall::two_ranks_on_soft_roce);
}

#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn selftest() {
    softroce::test(crate::selftest::on_soft_roce);
}
