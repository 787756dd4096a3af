//! Shell completions, man pages, and the help that they are made from.

use std::process::Command;

use mlx5_testkit::process::run;

use crate::PROGRAM;

/// What bash offers for the last word of `line`.
fn offers(line: &str) -> String {
    let script = r#"
        source <("$0" completions bash)
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        function=$(complete -p mlx5-direct) function=${function#*-F }
        "${function%% *}" "$1" "${@: -1}" "${@: -2:1}"
        echo -n "${COMPREPLY[*]}""#;
    let output = Command::new("bash").args(["-c", script, PROGRAM]).args(line.split(' ')).output();
    let output = output.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "outside: bash"]
fn bash_completes_subcommands_flags_and_values() {
    assert_eq!(offers("mlx5-direct calc"), "calc-pingpong");
    assert_eq!(offers("mlx5-direct calc-pingpong --bi"), "--bind");
    assert_eq!(offers("mlx5-direct perf write_"), "write_lat write_bw");
    assert_eq!(offers("mlx5-direct perf send_bw --backend v"), "verbs");
}

#[test]
fn other_shells_get_a_script() {
    for (shell, start) in [
        ("zsh", "#compdef mlx5-direct"),
        ("fish", "complete -c mlx5-direct"),
        ("elvish", "arg-completer[mlx5-direct]"),
        ("powershell", "-CommandName 'mlx5-direct'"),
    ] {
        run(&format!("mlx5-direct completions {shell}")).says(&[start, "report_gbits"]);
    }
    run("mlx5-direct completions csh").refuses(2, "bash, elvish, fish, powershell, zsh");
}

#[test]
fn every_server_takes_an_address_and_a_time_out() {
    for server in ["perf", "pingpong", "calc-pingpong"] {
        run(&format!("mlx5-direct {server} --help"))
            .says(&["--bind <ADDRESS>", "--timeout <SECONDS>"]);
    }
}

#[test]
fn each_subcommand_has_a_man_page() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("man/man1");
    run(&format!("mlx5-direct man-pages {}", dir.display())).says(&[]);
    let page = |name: &str| std::fs::read_to_string(dir.join(format!("mlx5-direct{name}.1")));
    assert!(page("").unwrap().contains(r"mlx5\-direct\-calc\-pingpong(1)"));
    assert!(page("-perf").unwrap().contains(r"\-\-report_gbits"));
    assert!(page("-man-pages").is_err() && page("-help").is_err());
    run("mlx5-direct man-pages /dev/null/man1").refuses(1, "cannot write to /dev/null/man1");
}
