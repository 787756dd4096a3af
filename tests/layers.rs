//! Imports point one way. In each folder below, the root file declares the modules from the lowest
//! layer to the highest, and a module may name only those declared before it.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The paths that start at `tokens`: one, or several where a `use` has braces.
fn paths_at(tokens: &[TokenTree]) -> Vec<Vec<String>> {
    use TokenTree::{Group, Ident, Punct};
    match tokens {
        [Ident(name), Punct(a), Punct(b), rest @ ..] if [a, b].map(|c| c.as_char()) == [':'; 2] => {
            let tails = paths_at(rest).into_iter();
            tails.map(|tail| [vec![name.to_string()], tail].concat()).collect()
        }
        [Ident(name), ..] => vec![vec![name.to_string()]],
        [Group(list), ..] if list.delimiter() == Delimiter::Brace => {
            let items: Vec<_> = list.stream().into_iter().collect();
            let items = items.split(|token| token.to_string() == ",");
            items.filter(|item| !item.is_empty()).flat_map(paths_at).collect()
        }
        _ => vec![vec!["*".into()]],
    }
}

/// Each path in `code` that starts with `crate` or `super`, from the crate's root.
fn imports(code: TokenStream, module: &[String]) -> Vec<Vec<String>> {
    let tokens: Vec<_> = code.into_iter().collect();
    let word = |at: usize| tokens.get(at).map(ToString::to_string).unwrap_or_default();
    let mut found = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let (second_last, last) = (at.wrapping_sub(2), at.wrapping_sub(1));
        match token {
            // A unit test may use any layer.
            TokenTree::Group(_) if word(second_last) == "mod" && word(last) == "tests" => {}
            TokenTree::Group(group) if word(second_last) == "mod" => {
                found.extend(imports(group.stream(), &[module, &[word(last)]].concat()));
            }
            TokenTree::Group(group) => found.extend(imports(group.stream(), module)),
            TokenTree::Ident(name)
                if (name == "crate" || name == "super") && word(at + 1) == ":" =>
            {
                let paths =
                    paths_at(&tokens[at..]).into_iter().filter(|_| word(second_last) != ":");
                found.extend(paths.map(
                    |path| match path.iter().rposition(|name| name == "super") {
                        Some(up) => [&module[..module.len() - up - 1], &path[up + 1..]].concat(),
                        None => path[1..].to_vec(),
                    },
                ));
            }
            _ => {}
        }
    }
    found
}

/// The imports of `module` and of its children, but for their unit tests.
fn imports_under(src: &Path, module: &[String]) -> Vec<(String, Vec<String>)> {
    let code = source(src, module);
    let own = imports(code.parse().unwrap(), module).into_iter();
    let children = declared(&code).into_iter().filter(|name| name != "tests");
    own.map(|path| (module.join("::"), path))
        .chain(children.flat_map(|name| imports_under(src, &[module, &[name]].concat())))
        .collect()
}

fn source(src: &Path, module: &[String]) -> String {
    let path = src.join(module.join("/"));
    let files = ["mod.rs", "lib.rs", "main.rs"].map(|name| path.join(name));
    let mut files = files.into_iter().chain([path.with_extension("rs")]);
    files.find_map(|file| fs::read_to_string(file).ok()).expect("a declared module has a file")
}

fn declared(code: &str) -> Vec<String> {
    let name = |line: &str| Some(line.split_once("mod ")?.1.strip_suffix(';')?.to_owned());
    code.lines()
        .filter(|line| line.starts_with("mod ") || line.starts_with("pub"))
        .filter_map(name)
        .collect()
}

/// What is wrong with the imports among the children of `parent`.
fn faults(src: &Path, parent: &[&str]) -> Vec<String> {
    let parent: Vec<String> = parent.iter().map(|&name| name.into()).collect();
    let layers = declared(&source(src, &parent));
    assert!(layers.len() > 1, "{} declares no layers", src.display());
    let mut faults = Vec::new();
    for (level, layer) in layers.iter().enumerate().filter(|(_, layer)| *layer != "tests") {
        for (from, path) in imports_under(src, &[&parent[..], std::slice::from_ref(layer)].concat())
        {
            let Some([target, ..]) = path.strip_prefix(&parent[..]) else { continue };
            let fault = match layers.iter().position(|layer| layer == target) {
                Some(other) if other <= level => continue,
                Some(_) => "upward",
                None => "through the root",
            };
            faults.push(format!("{from} imports {} {fault}", path.join("::")));
        }
    }
    faults
}

macro_rules! layered {
    ($($name:ident: $src:literal $parent:expr,)+) => {$(
        #[test]
        fn $name() {
            let faults = faults(&Path::new(env!("CARGO_MANIFEST_DIR")).join($src), &$parent);
            assert!(faults.is_empty(), "\n{}", faults.join("\n"));
        }
    )+};
}

layered! {
    driver: "src" [],
    transport: "transport/src" [],
    transport_links: "transport/src" ["links"],
    c_interface: "capi/src" [],
    preloaded_library: "preload/src" [],
    emulator: "emulator/src" [],
    emulator_nic: "emulator/src" ["nic"],
    command: "cli/src" [],
    command_common: "cli/src" ["common"],
}

#[test]
fn an_upward_import_and_one_through_the_root_are_found() {
    let src = tempfile::tempdir().unwrap();
    for (file, code) in [
        ("lib.rs", "mod low;\n\npub mod high;\npub use low::Low;"),
        ("low.rs", "fn f() { super::high::g() }\nmod tests { use crate::high; }"),
        ("high.rs", "use crate::{low::{self, f}, Low};"),
    ] {
        fs::write(src.path().join(file), code).unwrap();
    }
    let expected = ["low imports high::g upward", "high imports Low through the root"];
    assert_eq!(faults(src.path(), &[]), expected);
}
