//! The benchmark's own tests, which `tests/cost.rs` runs.

use mlx5_emulator::{Emulator, LinkLayer};

use super::callgrind::Count;
use super::cases::{CASES, Case};
use super::figures::{Figure, VERSION, rows};
use super::meter::{self, Contender, Meter};
use super::rig::Rig;
use super::{
    Device, ENVIRONMENT, Options, baselines, budgets, chart, engine, publish, run, suite, table,
};

fn emulator() -> Emulator {
    let emulator = Emulator::new().link_layer(LinkLayer::Roce);
    ENVIRONMENT.iter().fold(emulator, |emulator, (name, value)| emulator.env(name, value))
}

fn output(arguments: &[&str]) -> super::Result<String> {
    let arguments = [arguments, &["--seconds", "0"]].concat().into_iter().map(String::from);
    let mut out = Vec::new();
    run(&Options::parse(arguments)?, &mut out)?;
    Ok(String::from_utf8(out)?)
}

/// Runs every case but the slowest to set up, and gives the number of figures.
fn run_cases(device: Device) -> usize {
    let names: Vec<_> = suite::names().into_iter().filter(|&name| name != "poll_qps1000").collect();
    let json = output(&[&names[..], &["--json"]].concat()).unwrap();
    let figures: Vec<Figure> =
        json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows(&figures).map(|row| row.case).collect::<Vec<_>>(), names);
    assert!(rows(&figures).all(|row| row.ours().is_some() && row.rival().is_some()));
    assert!(figures.iter().all(|figure| figure.device == device && figure.version == 1));
    let engines = engine::cases::CASES.len();
    assert!(rows(&figures).take(engines + 3).all(|row| row.path("c").is_some()));
    for path in ["raw", "post_send", "wr", "fallback"] {
        assert!(rows(&figures).take(engines).all(|row| row.path(path).is_some()), "{path}");
    }
    assert!(figures.iter().all(|it| Some(it.ns) <= it.ns_median && it.ns_median <= it.ns_p99));
    let ucx = figures.iter().filter(|figure| figure.path == "ucx");
    assert_eq!(ucx.map(|figure| &figure.case).collect::<Vec<_>>(), ["am_rc", "am_ud", "tag_send"]);
    figures.len()
}

#[test]
fn every_path_does_its_work_on_a_paused_device() {
    emulator().paused(true).strict(false).test(|_| {
        run_cases(Device::Paused);
    });
}

/// It is the mode for a card, and has the strict emulator judge the floor's WQEs too.
#[test]
fn a_running_device_takes_the_doorbells_and_writes_the_cqes() {
    emulator().test(|nic| {
        let figures = run_cases(Device::Running);
        assert!(nic.stats().cqes > 1000 * figures as u64 && nic.stats().compressed_cqes > 0);
        assert!(output(&["poll16"]).unwrap().contains("Emulated: a running emulator"));
    });
}

#[test]
fn a_path_that_does_other_work_than_its_case_fails() {
    emulator().paused(true).strict(false).test(|_| {
        let library = baselines::library().unwrap();
        let named = |name| *CASES.iter().find(|case| case.name == name).unwrap();
        for (case, does) in
            [("inline64", "inline32"), ("gather4", "send_pointer"), ("post_batch16", "signal64")]
        {
            let case = Case { post: named(does).post, ..named(case) };
            let mut rig = Rig::new(library, Device::Paused, &case, "direct").unwrap().unwrap();
            let error = rig.round(&mut Meter::Checking).unwrap_err().to_string();
            assert!(error.starts_with("message 1 is wrong"), "{error}");
        }
    });
}

#[test]
fn an_engine_that_does_other_work_than_its_case_fails() {
    emulator().paused(true).strict(false).test(|_| {
        let library = baselines::library().unwrap();
        for path in ["direct", "raw", "post_send", "wr"] {
            let fails = |name, words: &str, stray: fn(&mut engine::rig::Rig)| {
                let case = engine::cases::CASES.iter().find(|case| case.name == name).unwrap();
                let rig = engine::rig::Rig::new(library, Device::Paused, case, path);
                let mut rig = rig.unwrap().unwrap();
                stray(&mut rig);
                let error = rig.round(&mut Meter::Checking).unwrap_err().to_string();
                assert!(error.starts_with(words), "{path}: {error}");
            };
            fails("rpc_srq16", "message 31 is wrong", |rig| rig.case.signal_every = 32);
            fails("rpc_ud1", "message 0 is wrong", |rig| {
                rig.engine.send(engine::Header { id: 0, len: 8 }).unwrap();
            });
        }
    });
}

#[test]
fn bad_arguments_are_named() {
    emulator().paused(true).test(|_| {
        for (argument, cure) in
            [("nonesuch", "there are rpc_ud16, "), ("--fast", "usage:"), ("--seconds", "a number")]
        {
            let error = output(&[argument]).unwrap_err().to_string();
            assert!(error.contains(cure), "{error}");
        }
    });
}

fn counts(cases: &[(&str, f64)]) -> Vec<Count> {
    let count = |&(case, instructions): &(&str, f64)| Count {
        case: case.into(),
        path: "direct".into(),
        instructions,
    };
    cases.iter().map(count).collect()
}

#[test]
fn a_budget_allows_five_percent_and_no_more() {
    let file = budgets::render(&counts(&[("post", 100.0), ("poll", 20.0)]), "rustc 1.0.0");
    let compare = |cases: &[_]| budgets::compare(&file, &counts(cases), "rustc 2.0.0");
    assert!(compare(&[("post", 104.9), ("poll", 20.9)]).is_ok());
    assert!(compare(&[("post", 50.0), ("poll", 20.0)]).unwrap().contains("make budgets"));

    let error = compare(&[("post", 100.0), ("poll", 21.1)]).unwrap_err().to_string();
    for words in ["poll direct takes 21.1", "rustc 1.0.0", "rustc 2.0.0", "make budgets"] {
        assert!(error.contains(words), "{error}");
    }
    assert!(
        compare(&[("post", 100.0)])
            .unwrap_err()
            .to_string()
            .contains("poll direct was not counted")
    );
    let error = compare(&[("post", 100.0), ("poll", 20.0), ("new", 1.0)]).unwrap_err();
    assert!(error.to_string().contains("new direct has no budget"));
}

fn figures(case: &str, paths: &[(&str, f64, f64)]) -> Vec<Figure> {
    let figure = |&(path, ns, instructions): &(&str, f64, f64)| Figure {
        version: VERSION,
        case: case.into(),
        path: path.into(),
        ns,
        ns_median: Some(ns + 1.0),
        ns_p99: Some(ns + 2.0),
        instructions: Some(instructions),
        bookkeeping: None,
        device: Device::Paused,
        cpu: "R&D <1>".into(),
        software: String::new(),
    };
    paths.iter().map(figure).collect()
}

#[test]
fn a_percentile_is_the_turn_of_its_rank() {
    let turns: Vec<_> = (1..=200).rev().map(f64::from).collect();
    assert_eq!(meter::percentiles(turns), [1.0, 100.0, 198.0]);
    assert_eq!(meter::percentiles(vec![7.0]), [7.0; 3]);
}

#[test]
fn publishing_replaces_only_the_tables() {
    let figures = ["post_ring", "poll_receive"]
        .map(|case| figures(case, &[("direct", 2.0, 30.0), ("wr", 15.0, 130.0)]))
        .concat();
    let old = "a\n<!-- figures -->\nold\n<!-- end -->\nb\n<!-- savings -->\nold\n<!-- end -->\nc\n";
    let page = publish::page(old, &figures).unwrap();
    assert!(page.starts_with("a\n") && page.contains("\nb\n") && page.ends_with("\nc\n"));
    assert!(!page.contains("old"), "{page}");
    assert!(
        [" 7.5 |", " 3.0 / 4.0 |", " 52 ns saved", " 2.6% |"].iter().all(|it| page.contains(it)),
        "{page}"
    );
    assert_eq!(publish::page(&page, &figures).unwrap(), page);
    assert!(publish::page("no marks", &figures).is_err());
    assert!(chart::draw(&figures).contains("R&amp;D &lt;1>"));
}

#[test]
fn figures_without_percentiles_are_still_read() {
    let json =
        r#"{"version":1,"case":"a","path":"wr","ns":2,"device":"card","cpu":"","software":""}"#;
    let tables = table::tables(&publish::parse(json).unwrap());
    assert!(tables.contains(" 2.00 |") && !tables.contains("Median"), "{tables}");
}

#[test]
fn figures_of_another_version_are_refused() {
    let figure = Figure { version: 2, ..figures("poll16", &[("wr", 1.0, 1.0)]).remove(0) };
    let error = publish::parse(&serde_json::to_string(&figure).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "its version is 2, not 1");
}
