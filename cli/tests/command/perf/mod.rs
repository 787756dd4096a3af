//! `perf` against upstream perftest, against itself, and against bad flags and bad peers.

mod bad_input;
mod bad_peer;
mod ours;
mod output;
pub(crate) mod perftest;
mod rdma_cm;
mod scripts;

use mlx5_testkit::process::{Outcome, Process, cm_listens, run, wait_for};

const OURS: &str = "mlx5-direct perf";
/// For runs that must succeed, however loaded the machine is.
const PATIENT: &str = "mlx5-direct perf --timeout 120";
const TESTS: [&str; 8] = [
    "send_lat",
    "send_bw",
    "write_lat",
    "write_bw",
    "read_lat",
    "read_bw",
    "atomic_lat",
    "atomic_bw",
];

fn perftest(test_and_flags: &str) -> String {
    format!("ib_{test_and_flags} -F")
}

fn serve(line: &str) -> (Process, u16) {
    match line.starts_with("ib_") {
        true if line.contains(" -R") || line.contains(" -z") => {
            let mut server = Process::start(&format!("{line} --source_ip 127.0.0.1"));
            wait_for("the server to listen", || {
                server.assert_running();
                cm_listens().then_some(())
            });
            (server, 18515)
        }
        true => Process::serve(&format!("{line} --source_ip 127.0.0.1")),
        false => Process::serve(line),
    }
}

fn call(line: &str, port: u16) -> String {
    format!("{line} -p {port} 127.0.0.1")
}

/// Returns the server's outcome and the client's, which must both be successes.
#[track_caller]
fn pair(server: &str, client: &str) -> [Outcome; 2] {
    let (server, port) = serve(server);
    let client = run(&call(client, port)).says(&[]);
    [server.finish().says(&[]), client]
}

/// The lines that hold only numbers, as a script would find them.
fn rows(outcome: &Outcome) -> Vec<Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().map(|word| word.parse().ok()).collect();
    outcome.stdout.lines().filter_map(numbers).filter(|row: &Vec<f64>| !row.is_empty()).collect()
}

/// The table has a row for each size, of `iterations` unless that is `None`, whose columns agree.
#[track_caller]
fn check_table(outcome: &Outcome, sizes: &[u32], iterations: Option<u32>) {
    let rows = rows(outcome);
    assert!(rows.iter().map(|row| row[0] as u32).eq(sizes.iter().copied()), "{outcome:#?}");
    let unit = if outcome.stdout.contains("Gb/sec") { 125.0 } else { 1.048576 };
    for row in rows {
        assert!(
            iterations.map_or(row[1] > 0.0, |count| row[1] == f64::from(count)),
            "{outcome:#?}"
        );
        let agree = match row[..] {
            [size, _, peak, average, rate] => {
                let rounding = 0.011 + size * 1e-6;
                rate > 0.0 && peak >= 0.0 && (average - size * rate / unit).abs() < rounding
            }
            [_, _, min, max, typical, average, _, p99, p99_9] => {
                min > 0.0
                    && [min, typical, p99, p99_9].is_sorted()
                    && [min, average, max].is_sorted()
            }
            // One leg or two of each round trip.
            [_, _, average, rate] => {
                [0.5, 1.0].iter().any(|legs| (average * rate / 1e6 / legs - 1.0).abs() < 0.05)
            }
            _ => false,
        };
        assert!(agree, "{row:?} in {outcome:#?}");
    }
}

fn sweep(largest: u32) -> Vec<u32> {
    (1..=largest.ilog2()).map(|power| 1 << power).collect()
}
