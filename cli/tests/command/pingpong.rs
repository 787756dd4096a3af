//! `pingpong` as client and as server, against the upstream programs and against itself.

use std::env;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use mlx5_emulator::{Emulator, LinkLayer, Nic};
use mlx5_testkit::process::{LIMIT, pair, run};

const TRANSPORTS: &[&str] = &["rc", "uc", "ud"];
/// Both sides of each edge: data in a CQE, one WQEBB, BlueFlame's 256 bytes, our inline limit.
const EDGES: [u32; 14] = [1, 12, 13, 28, 29, 32, 33, 44, 45, 64, 65, 236, 256, 257];
/// Past the wrap of every 16-bit counter.
const MANY_ROUNDS: u32 = 70_000;

/// How to run both ends.
#[derive(Clone, Copy)]
pub(crate) struct Match<'a> {
    pub(crate) transports: &'a [&'a str],
    /// Settings for both, as `NAME=value`.
    pub(crate) env: &'a str,
    /// Flags for both, for ours and for the upstream program.
    pub(crate) both: &'a str,
    pub(crate) ours: &'a str,
    pub(crate) upstream: &'a str,
    /// What ours must print about its path.
    pub(crate) path: &'a str,
}

/// The upstream program sleeps, or it would spin on one of the cores that the emulator and we need.
pub(crate) const PLAIN: Match = Match {
    transports: TRANSPORTS,
    env: "",
    both: "-c",
    ours: "",
    upstream: "-e",
    path: "direct (BlueFlame, 64-byte CQEs), polling",
};
const WIDE_CQES: Match = Match { env: "MLX5_CQE_SIZE=128", path: "128-byte CQEs", ..PLAIN };
const NO_BLUEFLAME: Match =
    Match { env: "MLX5_SHUT_UP_BF=1", path: "direct (8-byte doorbell", ..PLAIN };

impl Match<'_> {
    /// Plays each transport with ours as the server, then as the client.
    pub(crate) fn play(&self, size: u32, rounds: u32) {
        let Self { env, both, ours, upstream, path, .. } = self;
        let both = format!("{both} -s {size} -n {rounds}");
        let total = format!("{} bytes in", 2 * u64::from(size) * u64::from(rounds));
        let checked = format!("{rounds} messages checked");
        for transport in self.transports {
            let ours = format!(
                "{env} mlx5-direct pingpong --timeout 60 --transport {transport} {both} {ours}"
            );
            let upstream = format!("{env} ibv_{transport}_pingpong {both} {upstream}");
            let [our_server, upstream_client] = pair(&ours, &upstream);
            let [upstream_server, our_client] = pair(&upstream, &ours);
            our_server.says(&[path, &total]);
            our_client.says(&[path, &total, &checked]);
            upstream_client.says(&[&total]);
            // With -c, an upstream server reports bad data and still exits with 0.
            let upstream_server = upstream_server.says(&[&total]);
            assert!(!upstream_server.stdout.contains("invalid data"), "{upstream_server:#?}");
        }
    }

    fn edges(&self) {
        EDGES.into_iter().for_each(|size| self.play(size, 20));
    }

    /// 20 rounds wrap the send ring at every size.
    fn every_size(&self) {
        (1..=300).for_each(|size| self.play(size, 20));
    }
}

fn on_emulator(body: impl FnOnce(&Nic)) {
    Emulator::new().pedantic(true).test(body);
}

/// Runs one long test at a time.
fn sweep(body: impl FnOnce()) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Emulator::new().pedantic(true).timeout(2 * LIMIT).test(|_| body());
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn sizes_at_each_edge() {
    on_emulator(|nic| {
        PLAIN.edges();
        assert!(nic.stats().scattered_cqes > 0);
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn the_defaults_are_the_upstream_programs() {
    on_emulator(|_| {
        for (transport, total) in [("rc", "8192000 bytes"), ("ud", "2048000 bytes")] {
            let ours = format!("mlx5-direct pingpong --transport {transport}");
            for end in pair(&format!("ibv_{transport}_pingpong -e"), &ours) {
                end.says(&[total, "1000 iters"]);
            }
        }
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn either_end_may_check_or_not() {
    on_emulator(|_| {
        let unchecked = Match { both: "", transports: &["rc"], ..PLAIN };
        for (ours, upstream) in [("", "-e"), ("-c", "-e"), ("", "-c -e")] {
            Match { ours, upstream, ..unchecked }.play(9000, 3);
        }
        PLAIN.play(1, 1);
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn extreme_sizes_and_depths() {
    on_emulator(|_| {
        Match { transports: &["rc", "uc"], both: "-c -m 4096 -l 3", ..PLAIN }.play(5 << 20, 3);
        Match { ours: "-r 1", ..PLAIN }.play(4096, 20);
        Match { ours: "-r 1", ..PLAIN }.play(8, 20);
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn an_upstream_program_that_spins() {
    on_emulator(|_| Match { upstream: "", ..PLAIN }.play(100, 20));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn wide_cqes() {
    on_emulator(|_| [32, 33, 64, 65].into_iter().for_each(|size| WIDE_CQES.play(size, 20)));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn blueflame_shut_up() {
    on_emulator(|_| [8, 300].into_iter().for_each(|size| NO_BLUEFLAME.play(size, 20)));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn a_device_with_little_inline_room_and_no_blueflame() {
    Emulator::new().pedantic(true).max_wqe_size(256).write_combining(false).test(|nic| {
        Match { path: "direct (8-byte doorbell", ..PLAIN }.play(250, 20);
        assert_eq!(nic.stats().blueflame_doorbells, 0);
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn roce_and_a_grh_on_infiniband() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).routable_gids([3]).test(|_| {
        Match { upstream: "-e -g 3", ..PLAIN }.play(1000, 20);
        Match { both: "-c -g 3", ..PLAIN }.play(8, 20);
    });
    on_emulator(|_| Match { both: "-c -g 0", ..PLAIN }.play(8, 20));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn two_devices() {
    let apart = Match { ours: "-d mlx5_1 -i 1", upstream: "-e -d mlx5_0", path: "mlx5_1", ..PLAIN };
    Emulator::new().pedantic(true).devices(2).test(|_| apart.play(64, 20));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn events_on_both_back_ends() {
    for (ours, path) in [
        ("-e --backend direct", "direct (BlueFlame, 64-byte CQEs), sleeping on events"),
        ("-e --backend verbs", "verbs (the program asks for verbs), sleeping on events"),
    ] {
        on_emulator(|nic| {
            let ours = format!("mlx5-direct pingpong -n 200 {ours}");
            for end in pair(&ours, &ours) {
                end.says(&[path]);
            }
            assert!(nic.stats().cq_events > 0);
        });
        on_emulator(|_| Match { ours, path, ..PLAIN }.play(500, 100));
    }
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn forced_verbs() {
    on_emulator(|_| {
        let verbs = Match { ours: "--backend verbs", path: ", verbs (", ..PLAIN };
        [1, 257].into_iter().for_each(|size| verbs.play(size, 20));
        Match { ours: "", env: "MLX5_DIRECT_BACKEND=verbs", ..verbs }.play(64, 20);
    });
}

#[test]
fn two_of_ours_check_each_other() {
    on_emulator(|_| {
        for (transport, size) in TRANSPORTS.iter().flat_map(|name| [(name, 0), (name, 4096)]) {
            let ours = format!("mlx5-direct pingpong -c -n 50 -s {size} --transport {transport}");
            for end in pair(&format!("{ours} --backend verbs"), &ours) {
                end.says(&["50 messages checked"]);
            }
        }
    });
}

#[test]
#[ignore = "needs another rdma-core: run by make test-rdma-core RDMA_CORE=DIR"]
fn another_rdma_core() {
    let prefix = env::var("RDMA_CORE").expect("RDMA_CORE names an installation's prefix");
    let (lib, bin) = (format!("{prefix}/lib"), format!("{prefix}/bin"));
    for file in [format!("{lib}/libmlx5.so.1"), format!("{bin}/ibv_rc_pingpong")] {
        assert!(Path::new(&file).exists(), "there is no {file}");
    }
    let path = format!("{bin}:{}", env::var("PATH").unwrap());
    Emulator::new()
        .pedantic(true)
        .env("LD_LIBRARY_PATH", &lib)
        .env("PATH", path)
        .timeout(LIMIT)
        .test(|_| {
            let loads = run("LD_DEBUG=libs mlx5-direct info").says(&["direct"]).stderr;
            assert!(loads.contains(&format!("calling init: {lib}/libibverbs.so.1")), "{loads}");
            PLAIN.edges();
            WIDE_CQES.play(64, 600);
            NO_BLUEFLAME.play(8, 600);
            Match { ours: "-e", path: "sleeping on events", ..PLAIN }.play(1024, 100);
            Match { ours: "--backend verbs", path: ", verbs (", ..PLAIN }.play(1024, 100);
            run("mlx5-direct demo").says(&["direct path", "poll, 16 at a time"]);
        });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_every_size() {
    sweep(|| PLAIN.every_size());
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_every_size_with_wide_cqes() {
    sweep(|| WIDE_CQES.every_size());
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_blueflame_shut_up() {
    sweep(|| NO_BLUEFLAME.edges());
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_many_rounds() {
    sweep(|| PLAIN.play(100, MANY_ROUNDS));
}

/// These are for an InfiniBand mlx5 device that is there already, and ask nothing of its events.
mod installed_device {
    use super::*;

    #[test]
    #[ignore = "needs an mlx5 device on InfiniBand"]
    fn every_size() {
        Match { upstream: "", ..PLAIN }.every_size();
    }

    #[test]
    #[ignore = "needs an mlx5 device on InfiniBand"]
    fn settings() {
        [PLAIN, WIDE_CQES, NO_BLUEFLAME]
            .iter()
            .for_each(|kind| Match { upstream: "", ..*kind }.edges());
    }

    #[test]
    #[ignore = "needs an mlx5 device on InfiniBand"]
    fn many_rounds() {
        Match { upstream: "", ..PLAIN }.play(100, MANY_ROUNDS);
    }
}
