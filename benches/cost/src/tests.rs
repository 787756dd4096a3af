use clap::Parser;
use mlx5_bench_loops::meter::{Meter, Rig};
use mlx5_bench_loops::{ROUND, cases};
use mlx5_emulator::{Emulator, LinkLayer};
use serde_json::Value;

use crate::callgrind::Count;
use crate::device::{Device, open};
use crate::engine::rig::EngineRig;
use crate::engine::{self, Header, Step};
use crate::library::Library;
use crate::report::{MORE_PATHS, Measurement, Report};
use crate::suite::{self, Case, Suite};
use crate::{ENVIRONMENT, Options, budgets, chart, timing, transport};

fn emulator() -> Emulator {
    let emulator = Emulator::new().link_layer(LinkLayer::Roce);
    ENVIRONMENT.iter().fold(emulator, |emulator, (name, value)| emulator.env(name, value))
}

fn output(arguments: &[&str]) -> anyhow::Result<String> {
    Options::try_parse_from([&["cost", "--seconds", "0"], arguments].concat())?.run()
}

/// Runs every case but the slowest to set up, and returns the number of measurements.
fn run_cases(device: &str) -> usize {
    let names = suite::choose(&[]).unwrap().into_iter().filter_map(|(name, case)| match case {
        Case::Transport(_) => transport::FEW.contains(&name).then_some(name),
        _ => (name != "poll_qps1000").then_some(name),
    });
    let names: Vec<_> = names.collect();
    let json = output(&[&names[..], &["--json"]].concat()).unwrap();
    let lines: Vec<Value> = json.lines().map(|line| line.parse().unwrap()).collect();
    let cases_of = |path: &str| -> Vec<_> {
        let lines = lines.iter().filter(|line| line["path"] == path);
        lines.map(|line| line["case"].as_str().unwrap()).collect()
    };
    assert_eq!(cases_of("direct"), names);
    assert_eq!(cases_of("ucx"), transport::FEW);
    let baselines = ["post_send", "wr", "ucx"].map(cases_of).concat();
    assert!(names.iter().all(|name| baselines.contains(name) || *name == "poll_compressed"));
    let engines = engine::cases::CASES.len();
    assert!(cases_of("c").starts_with(&names[..engines + 3]));
    for path in ["raw", "post_send", "wr", "fallback"].into_iter().chain(MORE_PATHS) {
        assert!(cases_of(path).starts_with(&names[..engines]), "{path}");
    }
    for line in &lines {
        assert!(line["device"] == device && line["version"] == 1, "{line}");
        assert!(["ns", "ns_median", "ns_p99"].map(|key| line[key].as_f64().unwrap()).is_sorted());
    }
    assert_eq!(lines.iter().filter(|line| line["bytes_per_wqe"].is_u64()).count(), 2);
    lines.len()
}

#[test]
#[ignore = "outside: needs cc, rdma-core's headers and UCX"]
fn every_path_does_its_work_on_a_paused_device() {
    emulator().paused(true).strict(false).test(|_| {
        run_cases("paused emulator");
    });
}

#[test]
#[ignore = "long: sets up UCX for each of the transport's cases"]
fn full_every_transport_case_has_its_twin_on_ucx() {
    emulator().paused(true).strict(false).test(|_| {
        let json = output(&["am_", "tag_", "progress_idle", "--json"]).unwrap();
        let twins = json.lines().filter(|line| line.contains(r#""path":"ucx""#));
        assert_eq!(twins.count(), transport::CASES.len());
    });
}

/// This is the mode for a card. The strict emulator judges the floor's WQEs too.
#[test]
#[ignore = "outside: needs cc, rdma-core's headers and UCX"]
fn a_running_device_takes_the_doorbells_and_writes_the_cqes() {
    emulator().test(|nic| {
        let measurements = run_cases("running emulator");
        assert!(nic.stats().cqes > 1000 * measurements as u64 && nic.stats().compressed_cqes > 0);
    });
}

#[test]
#[ignore = "outside: needs cc and rdma-core's headers"]
fn a_path_that_does_other_work_than_its_case_fails() {
    let fails = |rig: &mut dyn Rig, words: &str| {
        let error = rig.round(&mut Meter { is_checking: true, ..Meter::default() }).unwrap_err();
        assert!(error.to_string().starts_with(words), "{error}");
    };
    emulator().paused(true).strict(false).test(|_| {
        let suite = Suite::new(Device::Paused, &[], true).unwrap();
        let named = |name| cases::all::<ROUND>().into_iter().find(|it| it.name == name).unwrap();
        for (case, does) in
            [("inline64", "inline32"), ("gather4", "send_pointer"), ("post_batch16", "signal64")]
        {
            let case = Case::Loop(cases::Case { post: named(does).post, ..named(case) });
            fails(&mut *suite.rig(&case, "direct").unwrap().unwrap(), "message 0 is wrong");
        }

        let verbs = Library::verbs().unwrap();
        for path in ["direct", "raw", "post_send", "wr"] {
            let rig = |name| {
                let case = engine::cases::CASES.into_iter().find(|it| it.name == name).unwrap();
                EngineRig::new(verbs, path, open(path).unwrap(), &case, true).unwrap().unwrap()
            };
            let mut signals_too_few = rig("rpc_srq16");
            signals_too_few.case.signal_every = 32;
            fails(&mut signals_too_few, "message 31 is wrong");
            let mut sends_too_many = rig("rpc_ud1");
            sends_too_many.engine.run(Step::Send, &[Header { id: 0, len: 8 }], 1).unwrap();
            fails(&mut sends_too_many, "message 0 is wrong");
        }
    });
}

#[test]
fn bad_arguments_are_named() {
    emulator().paused(true).test(|_| {
        for (arguments, words) in [
            (&["nonesuch"][..], "there are rpc_ud16, "),
            (&["--fast"], "Usage:"),
            (&["--check-budgets", "poll16"], "cannot be used with"),
        ] {
            let error = output(arguments).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    });
    for seconds in ["--seconds", "--seconds=-1", "--seconds=soon", "--seconds=inf"] {
        let error = Options::try_parse_from(["cost", seconds]).err().unwrap();
        assert!(error.to_string().contains("--seconds"), "{error}");
    }
}

#[test]
fn a_whole_name_chooses_one_case_and_a_part_chooses_several() {
    let chosen = |filter: &str| suite::choose(&[filter.into()]).unwrap().len();
    assert_eq!([chosen("poll_qps1"), chosen("poll_qps"), chosen("tag_send")], [1, 3, 1]);
}

fn counts(cases: &[(&str, f64)]) -> Vec<Count> {
    cases.iter().map(|&(case, count)| (format!("{case} direct"), count)).collect()
}

#[test]
fn a_budget_allows_five_percent_and_no_more() {
    let file = budgets::render(&counts(&[("post", 100.0), ("poll", 20.0)]), "rustc 1.0.0");
    let compare = |cases: &[_]| budgets::compare(&file, &counts(cases), "rustc 2.0.0");
    assert!(compare(&[("post", 104.9), ("poll", 20.9)]).is_ok());
    assert!(compare(&[("post", 50.0), ("poll", 20.0)]).unwrap().contains("make budgets"));

    let error = |cases| compare(cases).unwrap_err().to_string();
    for words in ["poll direct takes 21.1", "rustc 1.0.0", "rustc 2.0.0", "make budgets"] {
        assert!(error(&[("post", 100.0), ("poll", 21.1)]).contains(words), "{words}");
    }
    assert!(error(&[("post", 100.0)]).contains("poll direct was not counted"));
    let with_new = [("post", 100.0), ("poll", 20.0), ("new", 1.0)];
    assert!(error(&with_new).contains("new direct has no budget"));
}

#[test]
fn a_percentile_is_the_sample_of_its_rank() {
    let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
    assert_eq!(timing::percentiles(samples), [1.0, 100.0, 198.0]);
    assert_eq!(timing::percentiles(vec![7.0]), [7.0; 3]);
}

fn report() -> Report {
    let measurement = |(path, ns)| Measurement {
        version: 1,
        case: "post_ring",
        path,
        ns,
        ns_median: ns + 1.0,
        ns_p99: ns + 2.0,
        instructions: None,
        bytes_per_qp: None,
        bytes_per_wqe: None,
        device: Device::Running,
        cpu: "a CPU".into(),
        software: "a compiler".into(),
    };
    Report(
        [("direct", 2.0), ("post_send", 20.0), ("wr", 15.0), ("preload", 9.0)]
            .map(measurement)
            .into(),
    )
}

#[test]
fn the_tables_have_only_what_was_measured() {
    let expected = "\
CPU cost of one message on a CPU, with a compiler.
Emulated: a running emulator takes the doorbells and writes the CQEs. This is not latency.

| Fastest, ns       | direct | post_send |    wr | speedup |
| ----------------- | -----: | --------: | ----: | ------: |
| `post_ring`       |   2.00 |     20.00 | 15.00 |     7.5 |

| Median / 99th, ns |    direct |   post_send |          wr |
| ----------------- | --------: | ----------: | ----------: |
| `post_ring`       | 3.0 / 4.0 | 21.0 / 22.0 | 16.0 / 17.0 |

| Preloaded, ns     |         post_send |
| ----------------- | ----------------: |
| `post_ring`       | 9.0 / 20.0 = 0.45 |
";
    assert_eq!(report().tables(), expected);
}

#[test]
fn the_chart_says_that_it_is_emulated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    chart::draw(&report(), file.path()).unwrap();
    let svg = std::fs::read_to_string(file).unwrap();
    assert!(svg.contains("on the emulator") && svg.contains("Write 8 bytes inline"), "{svg}");
    assert!(chart::draw(&Report(Vec::new()), "unused.svg".as_ref()).is_err());
}
