//! `selftest`, on emulators that are sound, lacking and broken.

use std::collections::BTreeSet;

use mlx5_testkit::process::{Outcome, run};
use serde_json::{Value, json};

/// The checks that break a rule which the emulator enforces.
const VIOLATIONS: &str = "doorbell-page,blueflame-copy,blueflame-half,wqe-size,wqe-reserved";
/// The checks that need more than a plain emulator has, or a flag.
const SPECIAL: &str = "dc-target/bond uar-pages gid-index ethernet-without-roce data-order \
    iova/large-pages dma-buf hot-unplug dead-card compressed-sends gid-family/scope dc-source \
    atomic-order";
/// The checks that no device runs.
const NEVER: [&str; 12] = [
    "blueflame-copy/pieces",
    "blueflame-owner",
    "wqe-fence/others",
    "address-vector",
    "srq-link",
    "cqe-owner",
    "cqe-timestamp",
    "umr-fence",
    "eth-loopback/sniffer",
    "cross-wait/wrap",
    "tm-match",
    "tm-spares",
];

fn selftest(emulator: &str, flags: &str) -> Outcome {
    run(&format!("mlx5-direct emulate {emulator} -- mlx5-direct selftest --timeout 900 {flags}"))
}

struct Report(Value);

impl Report {
    fn new(outcome: Outcome) -> Self {
        Self(serde_json::from_str(&outcome.stdout).unwrap())
    }

    #[track_caller]
    fn passing(emulator: &str, flags: &str) -> Self {
        Self::new(selftest(emulator, &format!("--json {flags}")).says(&[]))
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    fn names(&self, outcome: &str) -> BTreeSet<&str> {
        let checks = self.checks().filter(|check| check["outcome"] == outcome);
        checks.map(|check| check["name"].as_str().unwrap()).collect()
    }

    fn check(&self, name: &str) -> &Value {
        self.checks().find(|check| check["name"] == name).unwrap()
    }

    #[track_caller]
    fn says(&self, details: &[(&str, &str)]) {
        for (name, phrase) in details {
            let detail = self.check(name)["detail"].as_str().unwrap();
            assert!(detail.contains(phrase), "{name}: {detail}");
        }
    }

    /// Nothing else was skipped, but for what always is.
    #[track_caller]
    fn lacks(&self, names: &str) {
        let skipped = [names, SPECIAL].into_iter().flat_map(str::split_whitespace);
        let skipped = skipped.chain(VIOLATIONS.split(',')).chain(NEVER);
        assert_eq!(self.names("skipped"), skipped.collect());
    }
}

#[test]
fn it_passes_on_infiniband() {
    let report = Report::passing("--cross-channel", "");
    report.lacks(
        "raw-ethernet checksum-offload tso multi-packet-send eth-loopback \
        flow-rule flow-rule/priority gid-family",
    );
    // Each is what the emulator is documented to do.
    report.says(&[
        ("bad-lkey", "LocalProtection"),
        ("doorbell-needed", "waited for its doorbell"),
        ("wqe-state", "only after a doorbell"),
        ("inline-reply", "syndrome 0x02"),
        ("datagram-size", "success, and nothing arrived"),
        ("atomic-alignment", "syndrome 0x12"),
        ("cqe-scatter", "32 of 32"),
        ("cq-overrun", "256 entries held 255"),
        ("cq-arm/behind", "fired at once"),
        ("cq-arm/stale", "ignored"),
        ("dc-vector", "syndrome 0x13"),
        ("cross-rights", "success"),
        ("tm-failure", "Cancelled"),
        ("umr-fence", "software cannot observe"),
        ("dc-longest-read", "27 SGEs"),
        ("uar-pages", "pass --exhaust"),
        ("hot-unplug", "it needs the card to be removed"),
    ]);
    let runs = report.check("rc-send")["runs"].as_array().unwrap().iter();
    let paths: Value = runs.map(|run| json!([run["requester"], run["responder"]])).collect();
    let (direct, verbs) = ("direct", "verbs");
    assert_eq!(paths, json!([[direct, direct], [direct, verbs], [verbs, direct], [verbs, verbs]]));

    crate::stored::assert_keeps_its_keys("selftest", &report.0);
    let Value::Object(top) = &report.0 else { panic!() };
    assert_eq!(
        [&top["format"], &top["emulated"], &top["failed"]],
        [&json!(1), &json!(true), &json!(0)]
    );
    assert_eq!(top["passed"], report.names("passed").len());
    assert_eq!(top["device"]["link_layer"], "InfiniBand");
    assert!(top["device"]["firmware"].is_string());
    assert!(top["system"].as_object().unwrap().values().all(Value::is_string));

    let names: Vec<_> = report.checks().map(|check| check["name"].as_str().unwrap()).collect();
    let rules = include_str!("../../../docs/internals/hardware-rules.md").lines();
    for rule in rules.filter(|line| line.starts_with("| `") && line.contains("**Unconfirmed")) {
        let rule = rule.split('`').nth(1);
        assert!(names.iter().any(|name| name.split('/').next() == rule), "no check of {rule:?}");
    }
    let manual = include_str!("../../../docs/reference/command.md");
    assert_eq!(names.iter().find(|name| !manual.contains(&format!("`{name}`"))), None);
}

#[test]
fn it_passes_on_roce() {
    let report = Report::passing("--link-layer roce --mtu 1024", "");
    report.lacks(
        "tag-matching tm-phase tm-failure cross-channel cross-wait cross-enable cross-calc cross-operand",
    );
    report.says(&[("ud-send", "0 to 1024 bytes"), ("cross-rights", "syndrome 0x02")]);
}

#[test]
fn what_a_device_lacks_is_skipped_with_the_reason() {
    let lacking = "--no-write-combining --atomics none --without dc,windows --scatter-to-cqe never \
        --max-wqe-size 256 --max-message 5000";
    let only = "--only operations,dc,windows,blueflame-copy,cqe-scatter,wqe-size/limit";
    let report = Report::passing(lacking, only);
    assert_eq!(report.names("skipped"), ["rc-atomics", "dc", "windows", "blueflame-copy"].into());
    report.says(&[
        ("rc-atomics", "no atomics"),
        ("blueflame-copy", "no BlueFlame"),
        ("cqe-scatter", "0 of 32"),
        ("rc-send", "0 to 4097 bytes"),
    ]);
}

/// The set-ups that the emulator can play, each with the checks that need it.
const SETUPS: [(&str, &str); 4] = [
    ("--uar-pages 16", "uar-pages"),
    ("--link-layer roce --no-roce 0", "ethernet-without-roce,flow-rule,flow-rule/priority"),
    ("--link-layer roce --cautious", "gid-family,flow-rule,datagram-nop"),
    ("--compress-sends", "compressed-sends"),
];

#[test]
fn a_check_of_a_set_up_passes_there_and_fails_on_corrupted_data() {
    for (emulator, names) in SETUPS {
        let flags = format!("--json --exhaust --only {names}");
        let report = Report::new(selftest(emulator, &flags).says(&[]));
        assert_eq!(report.names("passed"), names.split(',').collect());
        let report = Report::new(selftest(&format!("{emulator} --corrupt 1"), &flags));
        assert_eq!(report.names("failed"), names.split(',').collect());
    }
    let report = Report::passing("--link-layer roce --bond", "--only dc-target,dc-target/bond");
    assert_eq!(report.names("passed"), ["dc-target/bond"].into());
    Report::passing(SETUPS[1].0, "--only rc-send").says(&[("rc-send", "RoCE is off")]);
}

/// The address comes from a GID, or with RoCE off from the port's network interface.
#[test]
fn ethernet_passes_on_a_port_that_loops_back_only_its_own_address() {
    let names = "raw-ethernet,checksum-offload,tso,multi-packet-send,eth-loopback";
    for flags in ["", "--no-roce 0"] {
        let emulator = format!("--link-layer roce --cautious {flags}");
        let report = Report::passing(&emulator, &format!("--only {names}"));
        assert_eq!(report.names("passed"), names.split(',').collect());
    }
}

#[test]
fn a_check_of_an_assumption_fails_where_verbs_answers_otherwise() {
    let library = mlx5_testkit::c::answers();
    for (answer, name, phrase) in [
        ("dereg-does-nothing", "dropped-region", "still works"),
        ("pins-for-writing", "read-only", "Bad address"),
        ("hides-sq-sig-all", "sq-sig-all", "request 3 completed in place of 0"),
        ("takes-a-lower-qkey", "qkey-controlled", "a wrong Q_Key arrived"),
        ("never-fails-a-qp", "last-wqe", "had not finished"),
        ("fork-seems-disabled", "fork", "the child lacked its heap"),
        ("ends-land-first", "data-order", "came before the rest"),
    ] {
        let preload = format!("env LD_PRELOAD={} ANSWER={answer}", library.display());
        let timeout = if name == "last-wqe" { 0.2 } else { 900.0 };
        let command = format!("mlx5-direct selftest --json --timeout {timeout} --only {name}");
        let outcome = run(&format!("mlx5-direct emulate -- {preload} {command}"));
        Report::new(outcome.refuses(1, name)).says(&[(name, phrase)]);
    }
}

#[test]
fn the_violations_break_the_rules_that_they_name() {
    let outcome = selftest("--lenient", &format!("--json --only {VIOLATIONS}")).says(&[]);
    for rule in ["doorbell-page", "blueflame-copy", "wqe-size", "wqe-reserved"] {
        assert!(
            outcome.stderr.contains(&format!("broke rule {rule} ")),
            "{rule}: {}",
            outcome.stderr
        );
    }
    let report = Report::new(outcome);
    assert_eq!(report.names("passed"), VIOLATIONS.split(',').collect());
    report.says(&[("wqe-size", "syndrome 0x02")]);
}

#[test]
fn corrupted_data_fails_every_check_that_moves_any() {
    let outcome =
        selftest("--corrupt 1", "--only rc-send,no-receive").refuses(1, "failed: rc-send\n");
    for phrase in ["FAILED   rc-send", "at 1 bytes: the data is wrong", "1 passed, 1 failed"] {
        assert!(outcome.stdout.contains(phrase), "{}", outcome.stdout);
    }
    let emulators = [
        ("--cross-channel", "tag-matching,cross-channel,cross-calc,dc,windows,indirect-keys"),
        ("--link-layer roce", "raw-ethernet,checksum-offload,tso,multi-packet-send,ud-send"),
        ("", "rc-write,rc-read,uc-send,uc-write,inline,lists,unsignalled,ring-wrap,srq,wqe-fence"),
        ("", "dc-target,dc-longest-read,dc-read-depth,shared-register,datagram-nop,iova"),
        ("", "compressed-srq,cqe-compression-reset"),
    ];
    for (emulator, names) in emulators {
        let outcome =
            selftest(&format!("{emulator} --corrupt 1"), &format!("--json --only {names}"));
        let report = Report::new(outcome.refuses(1, "these checks failed"));
        assert_eq!(report.names("failed"), names.split(',').collect());
    }
    selftest("--corrupt 0.001", "--only counter-wrap").refuses(1, "counter-wrap");
}

#[test]
#[ignore = "slow: waits out several time-outs of 10 s"]
fn a_device_that_answers_nothing_is_given_up() {
    let only = "--only rc-send,rc-write,rc-read,inline";
    // With atomics, each opening of the device would wait for a probe of the masked ones.
    let line = format!(
        "mlx5-direct emulate --paused --atomics none -- mlx5-direct selftest --json --timeout 0.01 {only}"
    );
    let report = Report::new(run(&line).refuses(1, "failed: rc-send, rc-write, rc-read\n"));
    report.says(&[
        ("rc-read", "had not finished after 10ms"),
        ("inline", "3 checks in a row timed out"),
    ]);
}

#[test]
fn mistakes_are_refused_before_any_check() {
    selftest("", "--only rc-sned").refuses(2, "operations, rings");
    assert_eq!(selftest("", "-d nosuch").refuses(1, "nosuch").stdout, "");
    assert_eq!(selftest("--link-layer roce", "-g 6").refuses(1, "GID").stdout, "");
}

pub(crate) fn on_soft_roce() {
    let report = Report::new(run("mlx5-direct selftest --json --timeout 900").says(&[]));
    assert_eq!([&report.0["emulated"], &report.0["device"]["direct"]], [false; 2]);
    let passed = report.names("passed");
    for check in
        report.checks().filter(|check| check["group"] == "operations" || check["group"] == "errors")
    {
        assert!(passed.contains(check["name"].as_str().unwrap()), "{check}");
    }
    assert!(passed.is_superset(&["ring-wrap", "srq", "wake-up", "windows", "host-chains"].into()));
    report.says(&[("counter-wrap", "not an mlx5 device")]);
}
