//! `mlx5-direct alltoall` under mpirun, and with the other launchers' variables.

use std::net::TcpListener;

use mlx5_emulator::Emulator;
use mlx5_testkit::net::taken_master_port;
use mlx5_testkit::process::{Outcome, Process, run, wait_for};
use serde_json::Value;

/// What Open MPI needs to run as root, and with more ranks than cores.
const OPEN_MPI: &str = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe";
const RIGHT: &str = "every tagged message, strided put and atomic was right";
const SMALL: &str = "--bytes 9000 --rounds 1";

fn mpirun(faults: &str, arguments: &str) -> Outcome {
    run(&format!("{OPEN_MPI} mlx5-direct emulate {faults} -- mpirun {arguments}"))
}

fn eight_ranks_on_each_link(flags: &str) {
    for (faults, link) in [("", "rc"), ("", "dc"), ("", "ud"), ("--loss 0.05", "ud")] {
        let over = format!("over {link}, in emulated MB/s");
        mpirun(faults, &format!("-n 8 mlx5-direct alltoall --link {link} {flags}")).says(&[
            "8 rank(s) joined (launcher: mpirun)",
            &over,
            "slowest pair: rank ",
            RIGHT,
        ]);
    }
}

#[test]
#[ignore = "outside: mpirun"]
fn eight_ranks_pass_under_mpirun() {
    eight_ranks_on_each_link(SMALL);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_eight_ranks_pass_under_mpirun() {
    eight_ranks_on_each_link("");
    mpirun("", "-n 8 mlx5-direct alltoall").says(&[RIGHT]);
    mpirun("--link-layer roce --mtu 1024", "-n 3 mlx5-direct alltoall --bytes 5000001")
        .says(&[RIGHT]);
}

#[test]
#[ignore = "outside: mpirun"]
fn the_json_has_the_matrix_and_its_slowest_pair() {
    let outcome =
        mpirun("", "-n 3 mlx5-direct alltoall --bytes 1 --backend verbs --json").says(&[]);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    crate::stored::assert_keeps_its_keys("alltoall", &report);
    let rates: Vec<Vec<f64>> = serde_json::from_value(report["rates"].clone()).unwrap();
    assert!(
        rates.len() == 3
            && rates.iter().all(|row| row.len() == 3 && row.iter().all(|&rate| rate > 0.0))
    );
    let [from, to] = ["from", "to"].map(|key| report["slowest"][key].as_u64().unwrap() as usize);
    assert!(from != to && report["slowest"]["rate"] == rates[from][to]);
    assert!(
        (0..9).all(|pair| pair / 3 == pair % 3 || rates[pair / 3][pair % 3] >= rates[from][to])
    );
    let rest = ["format", "emulated", "ranks", "links", "bytes", "rounds", "errors"]
        .map(|key| report[key].to_string());
    assert_eq!(rest, ["1", "true", "3", "[\"rc\"]", "1", "4", "[]"]);
}

#[test]
fn a_lone_process_checks_itself() {
    run("mlx5-direct emulate -- mlx5-direct alltoall")
        .says(&["1 rank(s) joined (launcher: none)", RIGHT]);
}

/// Starts a rank for each of `flags`, in a job of `size`, while `MASTER_PORT` is taken.
fn start(names: [&str; 2], size: usize, flags: &[&str]) -> (TcpListener, Vec<Process>) {
    let ((listener, port), [rank_name, size_name]) = (taken_master_port(), names);
    let job = format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {size_name}={size}");
    let start = |(rank, flags)| {
        Process::start(&format!("{job} {rank_name}={rank} mlx5-direct alltoall {flags}"))
    };
    (listener, flags.iter().enumerate().map(start).collect())
}

const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];

fn finish(names: [&str; 2], size: usize, flags: &[&str]) -> Vec<Outcome> {
    let (_taken, ranks) = start(names, size, flags);
    ranks.into_iter().map(Process::finish).collect()
}

/// Only rank 0 prints.
fn pass(names: [&str; 2], flags: &[&str], phrase: &str) {
    let mut outcomes = finish(names, flags.len(), flags).into_iter();
    outcomes.next().unwrap().says(&[phrase, RIGHT]);
    outcomes.for_each(|outcome| assert_eq!(outcome.says(&[]).stdout, ""));
}

#[test]
fn torchruns_and_sruns_variables_work_with_the_port_taken() {
    Emulator::new().pedantic(true).test(|_| {
        pass(TORCHRUN, &[SMALL; 4], "4 rank(s) joined (launcher: torchrun)");
        pass(["SLURM_PROCID", "SLURM_NTASKS"], &[SMALL; 3], "3 rank(s) joined (launcher: srun)");
    });
}

pub(crate) fn two_ranks_on_soft_roce() {
    for link in ["rc", "ud"] {
        pass(
            TORCHRUN,
            &[&format!("--link {link} {SMALL}")[..]; 2],
            &format!("over {link}, in MB/s"),
        );
    }
    run("mlx5-direct alltoall --link dc").refuses(1, "dc");
}

#[test]
#[ignore = "outside: mpirun"]
fn a_wrong_byte_is_reported_and_fails_the_run() {
    let outcome = mpirun(
        "",
        &format!("-n 2 mlx5-direct alltoall {SMALL} : -n 1 mlx5-direct alltoall {SMALL} --seed 1"),
    );
    let wrong = |pair: &str| {
        outcome.stdout.contains(&format!("WRONG: {pair}, round 1: the tagged message: byte "))
    };
    assert!(outcome.code == Some(1) && !outcome.stdout.contains(RIGHT), "{outcome:#?}");
    assert!(
        wrong("rank 2 to rank 0") && wrong("rank 1 to rank 2") && !wrong("rank 0 to rank 1"),
        "{outcome:#?}"
    );
}

#[test]
#[ignore = "outside: mpirun"]
fn a_rank_that_never_joins_is_named_through_pmix() {
    let outcome = mpirun("", "-n 2 mlx5-direct alltoall --timeout 3 : -n 1 sleep 1000");
    assert!(
        outcome.code == Some(1) && outcome.stderr.contains("rank 2 of 3 never joined"),
        "{outcome:#?}"
    );
}

#[test]
fn a_rank_that_never_joins_is_named_at_the_masters_address() {
    Emulator::new().pedantic(true).test(|_| {
        for outcome in finish(TORCHRUN, 3, &["--timeout 4"; 2]) {
            outcome.refuses(1, "rank 2 of 3 never joined");
        }
    });
}

#[test]
fn a_rank_that_dies_is_named_by_all_the_others() {
    Emulator::new().pedantic(true).test(|_| {
        let flags = ["rc", "dc", "ud"]
            .map(|link| format!("--link {link} --bytes 100 --rounds 4000000000 --timeout 10"));
        let jobs = flags.map(|flags| {
            let (taken, mut ranks) = start(TORCHRUN, 3, &[&flags[..]; 3]);
            wait_for("the ranks to join", || {
                ranks[0].assert_running();
                ranks[0].stdout().contains("joined").then_some(())
            });
            drop(ranks.remove(1));
            (taken, ranks)
        });
        for rank in jobs.into_iter().flat_map(|(_, ranks)| ranks) {
            rank.finish().refuses(1, "rank 1 was lost");
        }
    });
}

#[test]
fn ranks_with_other_flags_are_told_so() {
    Emulator::new().pedantic(true).test(|_| {
        for outcome in finish(TORCHRUN, 2, &["--rounds 1", "--rounds 2"]) {
            outcome.refuses(1, "start all alike");
        }
    });
}

#[test]
fn bad_flags_and_variables_are_refused_before_any_device_is_opened() {
    run("mlx5-direct alltoall --bytes 0").refuses(2, "from 1 to 268435456");
    run("mlx5-direct alltoall --bytes 268435457").refuses(2, "from 1 to 268435456");
    run("mlx5-direct alltoall --rounds 0").refuses(2, "1 or more");
    run("mlx5-direct alltoall --link uc").refuses(2, "rc, dc, ud");
    run("RANK=1 mlx5-direct alltoall").refuses(1, "RANK is set but WORLD_SIZE is not");
    run("RANK=2 WORLD_SIZE=2 mlx5-direct alltoall").refuses(1, "from 0 to 1");
    run("SLURM_PROCID=0 SLURM_NTASKS=2 mlx5-direct alltoall").refuses(1, "srun --mpi=pmix");
}
