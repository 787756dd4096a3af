//! `decode`. The logs are made up, in the forms that each printer's source gives.

mod messages;

use std::io::{Read, Write};
use std::process::Stdio;
use std::{fs, thread};

use mlx5_testkit::process::{Outcome, command, run};
use serde_json::{Value, json};

const LIBMLX5: &str = include_str!("../../fixtures/dumps/libmlx5.txt");
const KERNEL: &str = include_str!("../../fixtures/dumps/kernel.txt");
const DPDK: &str = include_str!("../../fixtures/dumps/dpdk.txt");
const UCX: &str = include_str!("../../fixtures/dumps/ucx.txt");
const LOGS: [&str; 4] = [LIBMLX5, KERNEL, DPDK, UCX];

fn decode(log: impl AsRef<[u8]>, flags: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, log).unwrap();
    run(&format!("mlx5-direct decode {} {flags}", file.path().display()))
}

fn entries(outcome: &Outcome) -> Vec<Value> {
    serde_json::from_str(&outcome.stdout).unwrap()
}

/// The values of `keys` in each entry of a log that must be whole.
#[track_caller]
fn values(log: impl AsRef<[u8]>, keys: &[&str]) -> Value {
    let of = |entry: &Value| keys.iter().map(|key| entry[key].clone()).collect::<Value>();
    entries(&decode(log, "--json").says(&[])).iter().map(of).collect()
}

#[track_caller]
fn fields(log: impl AsRef<[u8]>) -> Value {
    values(log, &["side", "syndrome", "vendor_syndrome", "operation", "qpn", "wqe_counter"])
}

/// libmlx5's five lines, for a QP of this number.
fn dump(qpn: u32) -> Vec<String> {
    let lines = LIBMLX5.lines().skip(1).take(5);
    lines.map(|line| line.replace("00c3f1", &format!("{qpn:06x}")) + "\n").collect()
}

#[test]
fn the_json_keeps_its_keys() {
    let entries = entries(&decode(KERNEL, "--json").says(&[]));
    crate::stored::assert_keeps_its_keys("decode", &entries.into());
}

#[test]
fn each_printers_form_gives_its_values() {
    let libmlx5 = json!([
        ["requester", 0x12, 0x8a, "SEND", 0xc3f1, 0x2b7],
        ["requester", 0x12, 0x8a, null, null, null]
    ]);
    assert_eq!(fields(LIBMLX5), libmlx5);
    let kernel = json!([
        ["requester", 4, 0x51, "SEND", 0x10e4, 0x21],
        [null, null, null, "SEND", 0x10e4, 0x21],
        ["responder", 1, 0xd7, null, 0x19c, 7],
    ]);
    assert_eq!(fields(KERNEL), kernel);
    let dpdk =
        json!([["requester", 4, 0x52, "SEND", 0x1234, 1], [null, null, null, "SEND", 0x1234, 1]]);
    assert_eq!(fields(DPDK), dpdk);
    let ucx = json!([
        ["requester", 0x15, 0x81, "RDMA_READ", 0x2f0d, 300],
        ["responder", 1, 0xd7, null, 0x51a, 12],
    ]);
    assert_eq!(fields(UCX), ucx);
    assert_eq!(
        values(KERNEL, &["format", "line", "kind", "message_bytes"]),
        json!([[1, 1, "error_cqe", null], [1, 6, "wqe", 1514], [1, 11, "error_cqe", null]])
    );
}

#[test]
fn an_error_is_explained_for_its_side() {
    let phrases =
        ["line 2: error CQE, requester: remote invalid request", "0x00c3f1", "qp_access_flags"];
    decode(LIBMLX5, "").says(&phrases);
    decode(KERNEL, "").says(&["read as raw Ethernet", "len=1514", "post larger receives"]);
    decode(LIBMLX5.replace("8a12", "8a77"), "").says(&["0x77", "no public source names"]);
}

#[test]
fn a_debug_builds_wqes_and_good_cqes_are_read() {
    let log = "dump wqe at 0x7f00\n00000508 00012303 00000008 00000000\n\
        00007f00 00001000 0000abcd 00000000\n80000002 68690000 00000000 00000000\n\
        mlx5_get_next_cqe:564: dump cqe for cqn 0x4:\n";
    let zeros = "00000000 00000000 00000000 00000000\n".repeat(3);
    let log = format!("{log}{zeros}00000000 00000000 08000123 00050000\n");
    assert_eq!(
        values(&log, &["kind", "transport", "qpn", "wqe_counter"]),
        json!([["wqe", "RC", 0x123, 5], ["cqe", null, 0x123, 5]])
    );
    decode(log, "").says(&["rkey=0xabcd", "inline len=2 6869", "CQE, no error"]);
}

#[test]
fn rows_need_no_heading() {
    assert_eq!(values(dump(9)[1..].concat(), &["qpn"]), json!([[9]]));
    assert_eq!(values(dump(9).concat().replace('\n', " "), &["qpn"]), json!([[9]]));
}

#[test]
fn prefixes_change_nothing() {
    let prefixes: [fn(usize) -> String; 9] = [
        |_| "[1,12]<stderr>:".into(),
        |_| "12: ".into(),
        |_| "> > ".into(),
        |_| "\x1b[31m[rank3]:\x1b[0m ".into(),
        |n| format!("2026-03-01T10:00:{n:02}.123456Z "),
        |n| format!("Mar  1 10:00:{n:02} node1 app[77]: "),
        |n| format!("[{}.{n:06}] ", 1_700_000_000 + n),
        |n| format!("{} ", 20_260_301 + n),
        |n| format!("{n}\t"),
    ];
    for log in LOGS {
        let expected = fields(log);
        for prefix in prefixes {
            let lines = log.lines().enumerate().map(|(n, line)| format!("{}{line}\n", prefix(n)));
            assert_eq!(fields(lines.collect::<String>()), expected, "after {:?}", prefix(0));
        }
    }
}

#[test]
fn case_line_ends_and_encodings_change_nothing() {
    let log = LOGS.concat();
    let marked = format!("\u{feff}{}", log.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    let forms: [Vec<u8>; 9] = [
        log.to_uppercase().into(),
        log.to_lowercase().into(),
        log.replace('\n', "\r").into(),
        log.replace(' ', "\u{a0}").into(),
        log.trim_end().into(),
        marked.clone().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        log.lines().flat_map(|line| [b"\xc3\xff\0 ", line.as_bytes(), b"\n"].concat()).collect(),
    ];
    let expected = entries(&decode(&log, "--json"));
    assert_eq!(expected.len(), 9);
    for (number, form) in forms.into_iter().enumerate() {
        assert_eq!(entries(&decode(form, "--json").says(&[])), expected, "form {number}");
    }
    assert_eq!(fields(json!({ "log": log }).to_string()), fields(log));
}

#[test]
fn ranks_may_print_between_each_other() {
    let prefixes: [fn(usize, usize) -> String; 3] = [
        |rank, _| format!("[1,{rank}]<stderr>:"),
        |rank, step| format!("10:00:{step:02}.5 {rank}: "),
        |_, _| String::new(),
    ];
    for prefix in prefixes {
        for lag in 0..3 {
            let mut log = String::new();
            for (step, rank) in (0..12usize).flat_map(|step| (0..4).map(move |rank| (step, rank))) {
                let lines = dump(rank as u32 + 1);
                if let Some(line) = step.checked_sub(rank * lag).and_then(|at| lines.get(at)) {
                    log += &(prefix(rank, step) + line);
                }
            }
            assert_eq!(values(&log, &["qpn"]), json!([[1], [2], [3], [4]]), "{log}");
        }
    }
}

#[test]
fn a_dump_that_is_cut_anywhere_is_said_to_be() {
    let whole = dump(1).concat();
    for end in (dump(1)[0].len()..whole.len() - 1).step_by(7) {
        let outcome = decode(&whole[..end], "--json").refuses(1, "at line 1 is cut off");
        assert_eq!(outcome.stdout, "[]\n");
    }
    for (log, lines) in [(KERNEL, 4), (KERNEL, 8), (DPDK, 4)] {
        decode(log.lines().take(lines).collect::<Vec<_>>().join("\n"), "").refuses(1, "cut off");
    }
    for (log, lost) in [(LIBMLX5, 4), (KERNEL, 13), (UCX, 1)] {
        decode(log.lines().skip(lost).collect::<Vec<_>>().join("\n"), "").refuses(1, "cut off");
    }
}

#[test]
fn whole_dumps_are_explained_beside_one_that_is_cut_off() {
    for kept in 1..5 {
        let log = [&dump(1), &dump(2)[..kept], &dump(3)].concat().concat();
        let outcome = decode(log, "--json").refuses(1, "at line 6 is cut off");
        let found: Vec<_> =
            entries(&outcome).iter().map(|e| json!([e["qpn"], e["line"]])).collect();
        assert_eq!(found, [json!([1, 1]), json!([3, 6 + kept])]);
    }
}

#[test]
fn no_dump_and_no_file_are_errors() {
    let table = "12345678 23456789 34567890 45678901\n".repeat(5);
    let packet = "packet at [0x1000], len=64\n".to_owned()
        + &DPDK.lines().skip(2).take(4).collect::<Vec<_>>().join("\n");
    for log in ["", "all is well\n", &table, &packet] {
        assert_eq!(decode(log, "--json").refuses(1, "no dump").stdout, "[]\n");
    }
    run("mlx5-direct decode").refuses(1, "no dump");
    run("mlx5-direct decode /no/such/log").refuses(1, "cannot read /no/such/log");
    run("mlx5-direct decode /").refuses(1, "cannot read /");
}

#[test]
fn other_hex_dumps_are_not_cqes() {
    let cqe: Vec<_> = KERNEL.lines().skip(1).take(4).collect();
    let titled = |title: &str| cqe.join("\n").replace("] ", &format!("] {title}")) + "\n";
    assert_eq!(values(titled(""), &["qpn"]), json!([[0x10e4]]));
    let fields_alone = format!("{}\n", KERNEL.lines().next().unwrap());
    for title in ["skb headroom: ", "skb linear:   ", "skb tailroom: ", "raw data ", "iu: "] {
        decode(titled(title), "").refuses(1, "no dump");
        let last_row = titled(title).lines().last().unwrap().to_owned();
        decode(last_row, "").refuses(1, "no dump");
        let log = fields_alone.clone() + &titled(title);
        assert_eq!(values(log, &["kind", "wqe_counter"]), json!([["failed_completion", null]]));
    }
    // Any bytes, a third of them zero, as bytes and as words.
    let mut state = 1_u64;
    let mut byte = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        if (state >> 40).is_multiple_of(3) { 0 } else { (state >> 56) as u8 }
    };
    let mut log = String::new();
    for _ in 0..150 {
        for offset in (0..64).step_by(16) {
            let bytes = [(); 16].map(|()| format!("{:02x}", byte()));
            log += &format!("{offset:08x}: {}\n", bytes.join(" "));
        }
        for _ in 0..4 {
            let words = [(); 4].map(|()| [(); 4].map(|()| format!("{:02x}", byte())).concat());
            log += &(words.join(" ") + "\n");
        }
    }
    assert_eq!(decode(log, "--json").refuses(1, "no dump").stdout, "[]\n");
}

#[test]
fn it_streams_in_constant_memory_and_ends_with_its_reader() {
    let mut child =
        command("mlx5-direct decode").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let status = format!("/proc/{}/status", child.id());
    let mut peak_after = |filler: &[u8]| -> u64 {
        input.write_all(&[filler, b"\n", dump(1).concat().as_bytes()].concat()).unwrap();
        // The answer comes while the input is still open.
        let mut answer = Vec::new();
        while !answer.ends_with(b"both MTUs\n") {
            answer.push(0);
            output.read_exact(answer.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        let status = fs::read_to_string(&status).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let before = peak_after(b"");
    let grown = peak_after(&vec![b'x'; 6 << 20]) - before;
    assert!(grown < 2048, "a line of 6 MiB took {grown} KiB");

    drop(output);
    let writer = thread::spawn(move || while input.write_all(LIBMLX5.as_bytes()).is_ok() {});
    assert!(child.wait().unwrap().success());
    writer.join().unwrap();
}

#[test]
fn it_reads_what_upstream_libmlx5_prints() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let provoke = "mlx5-direct emulate -- mlx5-direct selftest --timeout 900 --only bad-rkey";
    run(&format!("MLX5_DEBUG_FILE={} {provoke}", log.path().display())).says(&[]);
    let found = values(fs::read(&log).unwrap(), &["side", "syndrome", "operation", "wqe_counter"]);
    // It is the requester on two of the four paths.
    let refused = json!(["requester", 0x13, "RDMA_WRITE", 0]);
    assert_eq!(found, json!([refused, refused]));
}
