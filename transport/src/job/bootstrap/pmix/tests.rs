//! Checks the declarations against the installed `pmix.h`, by having the C compiler assert them.

use std::mem::offset_of;
use std::process::Command;

use super::*;

fn spell(rust: &str) -> String {
    match rust.split_whitespace().collect::<Vec<_>>()[..] {
        ["*const", target] => format!("const {} *", spell(target)),
        ["*mut", target] => format!("{} *", spell(target)),
        ["Proc" | "Info" | "Value"] => format!("pmix_{}_t", rust.to_lowercase()),
        ["OnDone"] => "void (*)(int, void *)".into(),
        ["OnValue"] => "void (*)(int, pmix_value_t *, void *)".into(),
        ["usize"] => "size_t".into(),
        ["u8"] => "uint8_t".into(),
        _ => rust.trim_start_matches("c_").into(),
    }
}

fn prototype(name: &str, result: &str, arguments: &[&str]) -> String {
    let arguments: Vec<_> = arguments.iter().map(|argument| spell(argument)).collect();
    let arguments = if arguments.is_empty() { "void".to_owned() } else { arguments.join(", ") };
    format!("__builtin_types_compatible_p(__typeof__({name}), {}({arguments}))", spell(result))
}

fn compile(claims: &[String]) -> Result<(), String> {
    let flags = Command::new("pkg-config").args(["--cflags", "pmix"]).output().expect("pkg-config");
    assert!(flags.status.success(), "{}", String::from_utf8_lossy(&flags.stderr));
    let flags = String::from_utf8(flags.stdout).unwrap();
    mlx5_testkit::c::static_assert("pmix.h", &flags.split_whitespace().collect::<Vec<_>>(), claims)
}

#[test]
#[ignore = "outside: needs cc, pkg-config and pmix.h"]
fn declarations_match_the_installed_header() {
    let mut claims: Vec<_> = Library::PROTOTYPES
        .iter()
        .map(|(name, result, arguments)| prototype(name, result, arguments))
        .collect();
    macro_rules! claim {
        ($($c:literal == $rust:expr,)+) => {$(claims.push(format!("{} == {}", $c, $rust));)+};
    }
    claim! {
        "sizeof(pmix_proc_t)" == size_of::<Proc>(),
        "offsetof(pmix_proc_t, rank)" == offset_of!(Proc, rank),
        "sizeof(pmix_value_t)" == size_of::<Value>(),
        "sizeof(pmix_data_type_t)" == size_of::<u16>(),
        "offsetof(pmix_value_t, type)" == offset_of!(Value, kind),
        "offsetof(pmix_value_t, data.flag)" == offset_of!(Value, data.flag),
        "offsetof(pmix_value_t, data.bo.bytes)" == offset_of!(Value, data.bo.bytes),
        "offsetof(pmix_value_t, data.bo.size)" == offset_of!(Value, data.bo.size),
        "sizeof(pmix_info_t)" == size_of::<Info>(),
        "offsetof(pmix_info_t, flags)" == offset_of!(Info, flags),
        "offsetof(pmix_info_t, value)" == offset_of!(Info, value),
        "PMIX_SUCCESS" == PMIX_SUCCESS,
        "PMIX_OPERATION_SUCCEEDED" == PMIX_OPERATION_SUCCEEDED,
        "PMIX_BOOL" == PMIX_BOOL,
        "PMIX_BYTE_OBJECT" == PMIX_BYTE_OBJECT,
        "PMIX_GLOBAL" == PMIX_GLOBAL,
    }
    claims.push(format!("__builtin_strcmp(PMIX_COLLECT_DATA, {PMIX_COLLECT_DATA:?}) == 0"));
    compile(&claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
#[ignore = "outside: needs cc, pkg-config and pmix.h"]
fn a_wrong_declaration_is_caught() {
    let errors = compile(&[prototype("PMIx_Commit", "c_int", &["usize"])]).unwrap_err();
    assert!(errors.contains("static assertion failed"));
}

#[test]
#[ignore = "outside: needs libpmix"]
fn every_symbol_resolves() {
    load().unwrap();
}
