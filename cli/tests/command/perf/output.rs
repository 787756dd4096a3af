//! The JSON, the plots, the lists of samples and the progress line.

use std::fs;
use std::process::{Command, Stdio};

use mlx5_emulator::Emulator;
use serde_json::Value;

use super::{PATIENT, call, pair, perftest, rows, serve};
use crate::PROGRAM;

fn keys(object: &Value) -> Vec<&String> {
    object.as_object().unwrap().keys().collect()
}

#[test]
#[ignore = "outside: perftest"]
fn the_json_has_the_keys_of_perftest() {
    Emulator::new().pedantic(true).test(|_| {
        let folder = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["ours", "theirs"].map(|name| folder.path().join(name));
        for test in ["write_bw", "send_lat"] {
            let flags = |file: &std::path::Path| {
                format!("{test} -n 10 --out_json --out_json_file {}", file.display())
            };
            let [server, _] =
                pair(&format!("{PATIENT} {} --json", flags(&ours)), &perftest(&flags(&theirs)));
            assert_eq!(fs::read_to_string(&ours).unwrap(), server.stdout);
            let report: Value = serde_json::from_str(&server.stdout).unwrap();
            assert_eq!((&report["format"], &report["emulated"]), (&1.into(), &true.into()));
            assert_eq!(report["results"], report["runs"][0]["results"][0]);
            crate::stored::assert_keeps_its_keys(&format!("perf-{test}"), &report);

            // Older versions leave out quotes, so theirs is read as text.
            let theirs = fs::read_to_string(&theirs).unwrap().replace('"', "");
            let theirs = |key: &str| {
                let value = theirs.lines().find_map(|line| line.strip_prefix(&format!("{key}: ")));
                value.unwrap_or_else(|| panic!("no {key} in {theirs}")).trim_end_matches(',')
            };
            for key in keys(&report["results"]) {
                assert!(theirs(key).parse::<f64>().is_ok() && report["results"][key].is_number());
            }
            for key in ["test", "Device", "Number_of_qps", "Connection_type", "Mtu", "Link_type"] {
                assert_eq!(report["test_info"][key].to_string().trim_matches('"'), theirs(key));
            }
        }
    });
}

#[test]
fn json_sent_to_a_log_keeps_what_is_there() {
    Emulator::new().pedantic(true).test(|_| {
        let folder = tempfile::tempdir().unwrap();
        let [log, link] = ["log", "link"].map(|name| folder.path().join(name));
        fs::write(&log, "yesterday\n").unwrap();
        // This is all that /dev/stdout is.
        std::os::unix::fs::symlink("/proc/self/fd/1", &link).unwrap();
        let line = format!("{PATIENT} write_bw -s 8 -n 10");
        let (server, port) = serve(&line);
        let mut client = Command::new(PROGRAM);
        client.args(call(&line, port).split(' ').skip(1)).arg("--out_json_file").arg(link);
        let output = fs::File::options().append(true).open(&log).unwrap();
        assert!(client.stdout(output).status().unwrap().success());
        server.finish().says(&[]);

        let log = fs::read_to_string(log).unwrap();
        let (table, json) = log.split_at(log.find('{').unwrap());
        assert!(table.starts_with("yesterday\n") && table.contains("#bytes"), "{log}");
        assert_eq!(serde_json::from_str::<Value>(json).unwrap()["results"]["MsgSize"], 8);
    });
}

#[test]
fn plots() {
    Emulator::new().pedantic(true).test(|_| {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("plot.svg"), folder.path().join("link.svg"));
        fs::write(&file, "old").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        for (flags, phrases, dots) in [
            (
                "send_bw -c UD -a -n 5 --compare",
                ["message size", "BW average [MiB/sec]", "verbs"],
                24,
            ),
            ("send_lat -c UD -a -n 5", ["message size", "t_typical [usec]", "4K"], 12),
            ("read_lat -n 200", ["percentile", "Latency Test, 2 bytes", "99.9"], 0),
            (
                "atomic_bw -n 5 --report_gbits",
                ["FETCH_AND_ADD", "BW average [Gb/sec]", "direct"],
                0,
            ),
        ] {
            let line = format!("{PATIENT} {flags}");
            pair(&line, &format!("{line} --plot {}", link.display()));
            let svg = fs::read_to_string(&file).unwrap();
            assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"), "{svg}");
            assert!(phrases.iter().all(|phrase| svg.contains(phrase)), "{phrases:?} in {svg}");
            assert!(svg.contains("Emulated device") && !svg.contains("NaN"), "{svg}");
            assert_eq!(svg.matches("<circle").count(), dots, "{flags}");
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    });
}

#[test]
fn lists_of_samples() {
    Emulator::new().pedantic(true).test(|_| {
        let line = format!("{PATIENT} atomic_lat -n 30 -U -H");
        let [_, client] = pair(&line, &line);
        let sample = |line: &str| line.split_once(", ")?.1.parse().ok();
        let mut samples: Vec<f64> = client.stdout.lines().filter_map(sample).collect();
        let (unsorted, sorted) = samples.split_at_mut(29);
        unsorted.sort_by(f64::total_cmp);
        assert_eq!(unsorted, sorted);
        let row = &rows(&client)[0];
        assert!((row[2] - sorted[0]).abs() < 0.006 && (row[3] - sorted[26]).abs() < 0.006);
    });
}

#[test]
#[ignore = "outside: script, from util-linux"]
fn progress_shows_only_on_a_terminal() {
    Emulator::new().pedantic(true).test(|_| {
        let line = format!("{PATIENT} send_bw -s 8 -D 1.5");
        let (server, port) = serve(&line);
        let client = call(&line, port).replace("mlx5-direct", &format!("'{PROGRAM}'"));
        let mut script = Command::new("script");
        let output =
            script.args(["-qec", &client, "/dev/null"]).stdin(Stdio::null()).output().unwrap();
        let screen = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && screen.contains("\x1b[K send_bw of 8 bytes: "),
            "{screen:?}"
        );
        assert!(screen.contains(" messages\r\x1b[K 8 "), "{screen:?}");
        assert_eq!(server.finish().says(&[]).stderr, "");
    });
}
