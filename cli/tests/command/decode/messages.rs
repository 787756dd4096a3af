//! Error messages that have fields and no hex, and what mail and log collectors make of a log.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use mlx5_testkit::process::command;
use serde_json::{Value, json};

use super::{KERNEL, LOGS, decode, values};

/// Each message, and then its side, status, syndrome, vendor syndrome, QP, WQE counter and opcode.
const SAMPLES: &str = include_str!("../../fixtures/dumps/messages.txt");
const KEYS: [&str; 7] =
    ["side", "status", "syndrome", "vendor_syndrome", "qpn", "wqe_counter", "operation"];

fn samples() -> impl Iterator<Item = (&'static str, Value)> {
    SAMPLES.split("\n\n").map(|sample| {
        let (message, expected) = sample.split_once("=> ").unwrap();
        let value = |word: &str| match (word.strip_prefix("0x"), word.parse::<u32>()) {
            (Some(digits), _) => u32::from_str_radix(digits, 16).unwrap().into(),
            (_, Ok(number)) => number.into(),
            _ if word == "-" => Value::Null,
            _ => word.into(),
        };
        (message, expected.split_whitespace().map(value).collect())
    })
}

fn log() -> String {
    samples().map(|(message, _)| message).collect()
}

/// Checks what `change` makes of a log with every message and every dump.
#[track_caller]
fn survives(changes: &[&dyn Fn(&str) -> String]) {
    let log = LOGS.concat() + &log();
    let expected = values(&log, &KEYS);
    for change in changes {
        let changed = change(&log);
        let found = values(&changed, &KEYS);
        let (found, expected) = (found.as_array().unwrap(), expected.as_array().unwrap());
        let wrong = found.iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
        assert_eq!((wrong, found.len()), (None, expected.len()), "{changed}");
    }
}

fn each_line(log: &str, change: impl Fn(usize, &str) -> String) -> String {
    log.lines().enumerate().map(|(number, line)| change(number, line) + "\n").collect()
}

fn wrapped(log: &str, width: usize, quote: &str) -> String {
    each_line(log, |_, line| {
        let mut lines = vec![quote.to_owned()];
        for word in line.split(' ') {
            if lines.last().unwrap().len() + word.len() > width {
                lines.push(quote.to_owned());
            }
            lines.last_mut().unwrap().extend([word, " "]);
        }
        lines.join("\n")
    })
}

#[test]
fn each_message_gives_its_values() {
    let found = values(log(), &KEYS);
    for (number, (message, expected)) in samples().enumerate() {
        assert_eq!(found[number], expected, "{message}");
    }
    assert_eq!(found.as_array().unwrap().len(), samples().count());
}

#[test]
fn a_message_is_explained_with_what_it_has() {
    let mut messages = samples().map(|(message, _)| message);
    let kernel = decode(messages.next().unwrap(), "").says(&[
        "line 1: failed completion, requester: transport retries exceeded",
        "12 (IBV_WC_RETRY_EXC_ERR)",
        "0x81",
        "the peer never answered",
    ]);
    assert!(!kernel.stdout.contains("WQE counter"), "{kernel:?}");
    let nccl = messages.next().unwrap();
    decode(nccl, "").says(&["remote access error", "0x13", "0x88", "refused the rkey"]);
    assert_eq!(values(nccl, &["kind", "line"]), json!([["failed_completion", 1]]));
    decode(nccl.replace("=10", "=21"), "").says(&["general error", "kernel's log"]);
    decode(nccl.replace("=10", "=99"), "").says(&["unknown error", "99 (not in verbs.h)"]);
    decode("Failed status local length error (1)", "").says(&["or a send than the port allows"]);
}

#[test]
fn wrapped_lines_are_joined() {
    survives(&[&|log| wrapped(log, 72, ""), &|log| wrapped(log, 76, "> > "), &|log| {
        wrapped(&each_line(log, |_, line| format!("Mar  1 10:00:00 node1 kernel: {line}")), 78, ">")
    }]);
}

#[test]
fn a_line_may_be_wrapped_at_any_blank() {
    let expected: Value = samples().map(|(_, expected)| expected).collect();
    assert_eq!(values(wrapped(&log(), 0, "> "), &KEYS), expected);
    let words = super::dump(9).concat().replace(" 0", "\n0");
    assert_eq!(values(words, &["qpn", "line"]), json!([[9, 1]]));
}

#[test]
fn escapes_are_undone() {
    let printable = |_, line: &str| {
        let escaped = line.replace('=', "=3D");
        let pieces: Vec<_> = escaped.as_bytes().chunks(75).map(String::from_utf8_lossy).collect();
        pieces.join("=\r\n")
    };
    survives(&[
        &|log| format!("Mar  1 10:00:00 node1 app[7]: {}", log.replace('\n', "#015#012")),
        &|log| log.replace(" 0x", " #033[1m0x").replace("status", "^[[31mstatus^[[0m"),
        &|log| each_line(log, printable),
    ]);
}

#[test]
fn a_collectors_records_are_read() {
    let docker = |number, line: &str| {
        let time = format!("2026-03-01T10:00:00.{number:09}Z");
        let record = json!({"log": format!("{line}\n"), "stream": "stderr", "time": time});
        record.to_string().replace('<', r"\u003c").replace('>', r"\u003e")
    };
    let journal = |number, line: &str| {
        json!({"CURSOR": format!("i={number:x}"), "MESSAGE": line, "_PID": "7"}).to_string()
    };
    let cri = |number, line: &str| format!("2026-03-01T10:00:00.{number:09}Z stderr F {line}");
    survives(&[&|log| each_line(log, docker), &|log| each_line(log, journal), &|log| {
        each_line(log, cri)
    }]);
}

#[test]
fn prefixes_and_long_lines_change_nothing() {
    survives(&[
        &|log| each_line(log, |_, line| format!("\x1b[31m[1,12]<stderr>:\x1b[0m{line}")),
        &|log| each_line(log, |number, line| format!("{number}\t{line}")),
        &|log| each_line(log, |_, line| format!("worker: {line}")),
    ]);
    let (message, expected) = samples().nth(1).unwrap();
    for before in (3950..4100).step_by(50) {
        let log = "word ".repeat(before / 5) + message.trim_end() + &" word".repeat(2000);
        assert_eq!(values(log, &KEYS), json!([expected]));
    }
}

#[test]
fn ranks_may_print_between_a_messages_two_lines() {
    let log = "\
        1: Completion with error at client\n\
        2: Completion with error at server\n\
        [n:7:0:7] ib_mlx5_log.c:177 Bad response on mlx5_0:1/IB (synd 0x10 vend 0x1 hw_synd 0/0)\n\
        [n:8:0:8] ib_mlx5_log.c:177 Local access on mlx5_0:1/IB (synd 0x11 vend 0x2 hw_synd 0/0)\n\
        2: Failed status 4: wr_id 0 syndrom 0x33\n\
        [n:8:0:8] ib_mlx5_log.c:177 SRQ QP 0x8 wqe[1]: next_wqe 2 desc 0x1000 -\n\
        1: Failed status 4: wr_id 0 syndrom 0x52\n\
        [n:7:0:7] ib_mlx5_log.c:177 RC QP 0x7 wqe[1]: SEND s--\n";
    let expected = json!([
        [1, "requester", 0x52, null],
        [2, "responder", 0x33, null],
        [3, "requester", 1, 7],
        [4, "responder", 2, 8],
    ]);
    assert_eq!(values(log, &["line", "side", "vendor_syndrome", "qpn"]), expected);
}

#[test]
fn devices_may_print_between_a_messages_two_lines() {
    let log = "\
        infiniband mlx5_2: mlx5_poll_one:527:(pid 0): Requestor error cqe on cqn 0x51a:\n\
        infiniband mlx5_3: mlx5_poll_one:527:(pid 0): Responder error cqe on cqn 0x51b:\n\
        infiniband mlx5_3: mlx5_poll_one:530:(pid 0): syndrome 0x1, vendor syndrome 0xd7\n\
        infiniband mlx5_2: mlx5_poll_one:530:(pid 0): syndrome 0x15, vendor syndrome 0x81\n";
    assert_eq!(values(log, &["side", "syndrome"]), json!([["requester", 0x15], ["responder", 1]]));
}

#[test]
fn a_part_of_a_number_is_not_taken_for_the_whole() {
    let nccl = "Got completion from peer a<1> with status=12 opcode=0 len=0 vendor err";
    for log in [
        format!("{nccl} 1\n29 (Send) hca mlx5_3\n"),
        format!("{nccl}\n 3: another line\n"),
        "syndrome 0x15, vendor syndrome 0x8\n1\n".into(),
        "Failed status 4: wr_id 0 syndrom 0x5\na\n".into(),
    ] {
        decode(log, "").refuses(1, "message at line 1 is cut off");
    }
    assert_eq!(values(format!("{nccl} 1\n29 more\n"), &["vendor_syndrome"]), json!([[1]]));
}

#[test]
fn a_line_that_is_wrapped_in_a_number_gives_no_wrong_value() {
    for (message, expected) in samples() {
        let is_in_number = |at: &usize| {
            let pair = &message.as_bytes()[at - 1..=*at];
            pair.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'x')
        };
        let breaks = (1..message.len()).filter(is_in_number);
        let logs: Vec<_> = breaks.map(|at| [&message[..at], &message[at..]].join("\n")).collect();
        let found = decode(logs.join("-\n"), "--json").stdout;
        for finding in serde_json::from_str::<Vec<Value>>(&found).unwrap() {
            for (key, right) in KEYS.iter().zip(expected.as_array().unwrap()) {
                assert!([right, &Value::Null].contains(&&finding[key]), "{message}{finding}");
            }
        }
    }
}

#[test]
fn the_kernels_fields_and_its_dump_are_one_error() {
    let lines: Vec<_> = KERNEL.lines().collect();
    let pick = |numbers: &[usize]| numbers.iter().map(|&at| format!("{}\n", lines[at])).collect();
    let found = |log: String| values(log, &["line", "syndrome", "wqe_counter"]);
    let two_cpus = pick(&[0, 10, 11, 1, 12, 2, 3, 13, 14, 4]);
    assert_eq!(found(two_cpus), json!([[1, 4, 0x21], [2, 1, 7]]));
    assert_eq!(found(pick(&[10, 0, 1, 2, 3, 4])), json!([[1, 1, null], [2, 4, 0x21]]));
}

#[test]
fn a_message_without_its_cause_is_said_to_be_cut_off() {
    for line in [
        "infiniband mlx5_2: mlx5_poll_one:527:(pid 0): Requestor error cqe on cqn 0x51a:",
        "NCCL WARN NET/IB : Got completion from peer 198.51.100.4<40000> with status=1",
        "NCCL WARN NET/IB : Got completion from peer 198.51.100.4<40000> with status=1\n0 opcode=0",
        "got completion with err: syndrome=0x1",
        "mlx5_core 0000:01:00.0 eth0: Error cqe on cqn 0x40a, ci 0x3, qn",
        " Completion with error at client",
    ] {
        decode(line, "").refuses(1, "message at line 1 is cut off");
    }
}

#[test]
fn other_lines_in_like_words_are_not_failures() {
    let log = "\
        Request failed with status Not Found (404)\n\
        job failed with status general error (1)\n\
        Failed status success (0) for wr_id 1\n\
        NCCL TRACE Got completion from peer a<1> with status=0 opcode=0 len=8 wr_id=1 r=0x1 type=1\n\
        mlx5_core 0000:01:00.0: CREATE_QP(0x500) failed, status bad parameter(0x3), syndrome (0x1a2b)\n\
        Failed to create QP. DevX error, syndrome=0x15\n\
        Subject: transport retry counter exceeded\n\
        Failed status 1200: wr_id 0 syndrom 0x81\n";
    assert_eq!(decode(log, "--json").refuses(1, "no line that reports").stdout, "[]\n");
}

#[test]
fn a_message_is_explained_before_the_next_line_comes() {
    let mut child = command("timeout 60 mlx5-direct decode")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    for (message, _) in samples().take(3) {
        write!(input, "a line that may go on: QP\n{message}").unwrap();
        assert!(output.any(|line| line.unwrap().contains("what to do")));
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn lines_whose_second_never_comes_are_all_explained_in_order() {
    let first = |rank| format!("[n:{rank}:0:1] x.c:1 Generic (synd 0x4 vend 0x51 hw_synd 0/0)\n");
    let lines: Value = (1..=1100).map(|line| json!([line])).collect();
    assert_eq!(values((0..1100).map(first).collect::<String>(), &["line"]), lines);
}
