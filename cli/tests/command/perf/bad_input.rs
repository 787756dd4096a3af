//! Flags that make no sense, or that the device cannot meet. Each is refused before a peer is involved.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use mlx5_emulator::Emulator;
use mlx5_testkit::process::run;

use super::OURS;

#[test]
fn bad_flags() {
    for (flags, code, phrase) in [
        ("", 2, "<TEST>"),
        ("write", 2, "send_lat, send_bw, write_lat"),
        ("send_bw -c XRC", 2, "RC, UC, UD"),
        ("send_bw -s 0", 2, "1 or more"),
        ("send_bw -s 4096M", 2, "less than 4096M"),
        ("send_bw -a -D 1", 2, "cannot be used with"),
        ("send_bw -f 1", 2, "--duration"),
        ("send_bw --compare --backend verbs", 2, "cannot be used with"),
        ("send_bw --plot bw.png", 2, "ends in .svg"),
        ("send_bw 127.0.0.1 --bind 127.0.0.1", 2, "cannot be used with"),
        ("send_bw -n 4", 1, "use 5 or more"),
        ("send_lat -n 100000001", 1, "keeps each sample"),
        ("send_bw -D 2 -f 1", 1, "less than half"),
        ("send_bw -q 16385", 1, "16384 or less"),
        ("send_bw -l 200", 1, "use 128 or less"),
        ("send_bw -l 8 -Q 3", 1, "not a multiple"),
        ("send_bw -r 4 --recv_post_list 5", 1, "use 4 or less"),
        ("send_bw -R -c UD", 1, "use -c RC"),
        ("send_bw -T 96", 1, "--tclass"),
        ("read_bw -c UC", 1, "UC cannot run read_bw"),
        ("write_lat -c UD", 1, "UD cannot run write_lat"),
        ("atomic_bw -s 16", 1, "-s does not apply to atomic_bw"),
        ("atomic_lat -a", 1, "-a does not apply"),
        ("read_lat -b", 1, "-b does not apply"),
        ("write_lat -e", 1, "-e does not apply"),
        ("write_bw --report", 2, "--report is ambiguous: use --report_gbits or --report-histogram"),
        ("write_bw --use_cuda=0", 2, "unexpected argument '--use_cuda'"),
        ("write_bw --output=peak", 2, "bandwidth, message_rate, latency"),
        ("write_bw --limit_bw nan", 2, "not negative"),
        ("write_bw --run_infinitely --out_json", 2, "cannot be used with"),
        ("write_bw --output=latency", 1, "--output=latency does not apply"),
        ("read_lat --output=bandwidth", 1, "--output=bandwidth does not apply"),
        ("read_lat --run_infinitely", 1, "--run_infinitely does not apply"),
        ("send_bw --run_infinitely -b", 1, "with -b does not apply"),
        ("write_bw -C", 1, "-C does not apply"),
        ("write_bw -H", 1, "-H does not apply"),
        ("write_bw --use-srq", 1, "--use-srq does not apply"),
    ] {
        run(&format!("{OURS} {flags}")).refuses(code, phrase);
    }
}

#[test]
fn files_that_cannot_be_written() {
    let folder = tempfile::tempdir().unwrap();
    let kept = folder.path().join("kept.svg");
    fs::write(&kept, "old").unwrap();
    fs::set_permissions(&kept, Permissions::from_mode(0o444)).unwrap();
    let folder = folder.path().display();
    let server = format!("{OURS} send_bw --bind 127.0.0.1 -p 0");
    for flags in [
        format!("--plot {folder}/missing/plot.svg"),
        format!("--out_json_file {folder}"),
        format!("--out_json_file {folder}/missing/"),
        format!("--plot {folder}/kept.svg"),
    ] {
        run(&format!("{server} {flags}")).refuses(1, &format!("cannot write {folder}"));
    }
    run(&format!("{server} --out_json_file {folder}/a.svg --plot {folder}/./a.svg"))
        .refuses(1, "the plot would replace the JSON");
}

#[test]
fn what_the_device_lacks() {
    Emulator::new().pedantic(true).mtu(1024).max_message(1 << 20).test(|_| {
        for (flags, phrase) in [
            ("send_bw -d mlx5_9", "choose mlx5_0"),
            ("send_bw -i 2", "has no port 2"),
            ("send_bw -x 5", "no GID at index 5"),
            ("send_bw -m 2048", "use 1024 or less"),
            ("send_bw -c UD -s 1025", "use -s 1024 or less"),
            ("write_bw -a", "use -s 1048576 or less"),
            ("write_bw -I 4000", "inline"),
            ("write_bw -u 32", "31"),
            ("write_bw --retry_count 8", "7"),
            ("write_bw --flow_label 0x100000", "flow"),
            ("write_bw --force-link=Ethernet", "the link layer of port 1 is IB"),
            ("write_bw -n 4000000000 -t 4000000000", "-t"),
        ] {
            run(&format!("{OURS} {flags} --bind 127.0.0.1 -p 0")).refuses(1, phrase);
        }
    });
}
