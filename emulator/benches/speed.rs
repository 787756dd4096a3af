//! How fast the emulator moves small messages, and what it costs while idle.
//!
//!     cargo bench -p mlx5-emulator --bench speed [-- OTHER [ARGUMENT...]]
//!
//! `OTHER` is any command that runs a program on some other emulated device. It is measured in the
//! same run, turn and turn about.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mlx5_emulator::{Emulator, Error};

const WRITE_BW: &str = "ib_write_bw -F -s 8 -n 500000";
const TURNS: usize = 7;
const IDLE_TIME: Duration = Duration::from_secs(5);
/// Makes this program run the server and the client, under whichever emulator started it.
const PAIR: &str = "--pair";

/// Millions of messages a second, from the line of results that starts with the size.
fn message_rate(output: &str) -> f64 {
    let results = output.lines().find(|line| line.split_whitespace().next() == Some("8"));
    let rate = results.and_then(|line| line.split_whitespace().last()?.parse().ok());
    rate.unwrap_or_else(|| panic!("no result in:\n{output}"))
}

/// One run, under `other` or else under ours.
fn measure(other: &[String]) -> f64 {
    let (mut log, this) =
        (tempfile::NamedTempFile::new().unwrap(), std::env::current_exe().unwrap());
    let mut words = other.iter().map(AsRef::as_ref).chain([this.as_os_str(), PAIR.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdout(log.reopen().unwrap());
    let status = if other.is_empty() {
        Emulator::new().run(command).unwrap()
    } else {
        command.status().unwrap()
    };
    assert!(status.success(), "{WRITE_BW}: {status}");
    let mut output = String::new();
    log.read_to_string(&mut output).unwrap();
    message_rate(&output)
}

/// The CPU time of this process, which holds the emulator's thread.
fn cpu_seconds() -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

/// The share of a core that the emulator takes under a server with 16 QPs and no client.
fn idle_share() -> f64 {
    let mut server = Command::new("ibv_srq_pingpong");
    server.args(["-p", "0"]).stdout(Stdio::null());
    let (started, before) = (Instant::now(), cpu_seconds());
    let result = Emulator::new().timeout(IDLE_TIME).run(server);
    assert!(matches!(result, Err(Error::TimedOut(_))), "the server did not wait: {result:?}");
    (cpu_seconds() - before) / started.elapsed().as_secs_f64()
}

fn main() {
    let mut other: Vec<String> = std::env::args().skip(1).collect();
    if other == [PAIR] {
        let [server, client] = mlx5_testkit::process::pair(WRITE_BW, WRITE_BW);
        return print!("{}{}", client.stdout, server.says(&[]).stdout);
    } else if other.pop_if(|last| last == "--bench").is_none() {
        // `cargo test --all-targets` runs benchmarks too.
        return;
    }

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        ours.push(measure(&[]));
        theirs.extend((!other.is_empty()).then(|| measure(&other)));
    }
    println!("{WRITE_BW}, emulated, in millions of messages a second over {TURNS} runs");
    let report = |name: &str, mut rates: Vec<f64>| {
        rates.sort_by(f64::total_cmp);
        let (best, median) = (rates[TURNS - 1], rates[TURNS / 2]);
        println!("  {name:<24} best {best:.2}  median {median:.2}");
        (best, median)
    };
    let ours = report("mlx5-emulator", ours);
    if !other.is_empty() {
        let theirs = report(&other.join(" "), theirs);
        println!(
            "  {:<24} best {:.2}  median {:.2}",
            "ratio",
            ours.0 / theirs.0,
            ours.1 / theirs.1
        );
    }
    println!("idle: {:.1}% of a core", 100.0 * idle_share());
}
