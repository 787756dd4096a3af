//! The header is what the source generates, and agrees with libibverbs.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use mlx5_testkit::c;
use mlx5_testkit::process::output;

use crate::installed::CRATE;

const HEADER: &str = "include/mlx5direct.h";

pub(crate) fn committed() -> String {
    fs::read_to_string(Path::new(CRATE).join(HEADER)).unwrap_or_default()
}

/// The functions that the header declares.
pub(crate) fn functions() -> Vec<String> {
    let header = committed();
    let declarations = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let names = declarations.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let mut names: Vec<_> = names.map(String::from).collect();
    names.sort();
    names
}

#[test]
fn the_committed_header_is_current() {
    let root = Path::new(CRATE);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    if env::var_os("REWRITE_HEADER").is_some() {
        fs::write(root.join(HEADER), &header).unwrap();
    }
    assert!(committed().as_bytes() == header, "the header is out of date: run `make header`");
}

fn check_syntax(mut command: Command, flags: &[&str], source: &str) {
    command.args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-Iinclude"]);
    output(command.args(flags).arg(source).current_dir(CRATE));
}

#[test]
fn it_stands_alone_in_old_and_strict_c() {
    assert!(!committed().contains("infiniband/"));
    check_syntax(c::compiler(), &["-xc", "-std=c99", "-pedantic"], HEADER);
}

#[test]
#[ignore = "outside: a C++ compiler"]
fn it_stands_alone_in_old_and_strict_cpp() {
    check_syntax(Command::new("c++"), &["-xc++", "-std=c++11", "-pedantic"], HEADER);
}

#[test]
fn layouts_and_codes_are_those_of_verbs_and_of_the_first_release() {
    check_syntax(c::compiler(), &[], "tests/c/abi.c");
}

#[test]
fn every_function_is_called_by_a_test() {
    let sources = crate::programs::suite_source();
    let mut untested = functions();
    assert!(untested.len() > 50);
    untested.retain(|name| !sources.contains(&format!("{name}(")));
    assert_eq!(untested, [""; 0]);
}
