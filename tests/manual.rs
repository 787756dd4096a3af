//! The manual, held against the tree.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Opens a block of Rust that is quoted from an example, and is compiled there.
const EXCERPT: &str = "```rust,ignore\n";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// The files in `folder` and below it that have this extension.
fn files(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let all =
        entries.flat_map(|path| if path.is_dir() { files(path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn pages() -> Vec<PathBuf> {
    [files("docs", "md"), vec![root().join("README.md"), root().join("CONTRIBUTING.md")]].concat()
}

fn name(page: &Path) -> &str {
    page.strip_prefix(root()).unwrap().to_str().unwrap()
}

/// A page's text outside its fenced blocks.
fn prose(page: &Path) -> String {
    read(page).split("\n```").step_by(2).collect()
}

#[test]
fn the_readme_lists_every_page() {
    let readme = read("README.md");
    for page in files("docs", "md") {
        let link = format!("]({})", name(&page));
        assert!(readme.contains(&link), "the README lacks a link to {}", name(&page));
    }
}

#[test]
fn every_page_with_rust_in_it_is_given_to_the_compiler() {
    let sources = ["src", "transport/src"].map(|folder| files(folder, "rs"));
    let sources: String = sources.concat().iter().map(read).collect();
    let has_rust = |page: &PathBuf| read(page).replace(EXCERPT, "").contains("```rust");
    for page in pages().into_iter().filter(has_rust) {
        let end = format!("/{}\")", name(&page));
        let includes = |line: &str| line.contains("include_str!") && line.contains(&end);
        assert!(sources.lines().any(includes), "no test includes {}", name(&page));
    }
}

#[test]
fn every_excerpt_is_part_of_an_example() {
    let unindent = |code: &str| code.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let examples = unindent(&files("examples", "rs").iter().map(read).collect::<String>());
    for page in pages() {
        for rest in read(&page).split(EXCERPT).skip(1) {
            let excerpt = rest.split_once("```").unwrap().0;
            assert!(examples.contains(&unindent(excerpt)), "{}:\n{excerpt}", name(&page));
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let mut broken = Vec::new();
    for page in pages() {
        let text = prose(&page);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_part = |line: &str| line.starts_with('#') && anchor(line) == part;
            if !target.exists() || !part.is_empty() && !prose(&target).lines().any(is_part) {
                broken.push(format!("{}: {link}", name(&page)));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// Each span of code in a page's prose.
fn code_spans(page: PathBuf) -> Vec<String> {
    prose(&page).split('`').skip(1).step_by(2).map(String::from).collect()
}

#[test]
fn every_file_that_is_named_exists() {
    let is_ours = |span: &String| {
        let folder = span.split_once('/').map_or("", |(folder, _)| folder);
        folder.starts_with(char::is_alphabetic) && root().join(folder).is_dir()
    };
    // The hardware rules cite the files of other projects.
    let pages = pages().into_iter().filter(|page| !page.ends_with("hardware-rules.md"));
    let paths =
        pages.flat_map(code_spans).filter(|span| is_ours(span) && !span.contains(['*', ' ']));
    let missing: Vec<_> = paths.filter(|path| !root().join(path).exists()).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_make_target_that_is_named_exists() {
    let makefile = read("Makefile");
    let spans: Vec<_> = pages().into_iter().flat_map(code_spans).collect();
    for command in spans.iter().filter_map(|span| span.strip_prefix("make ")) {
        for target in command.split_whitespace().filter(|word| !word.contains('=')) {
            assert!(makefile.contains(&format!("\n{target}:")), "there is no `make {target}`");
        }
    }
}

#[test]
fn the_testing_page_says_what_ci_and_the_full_run_include() {
    let (page, ci, makefile) =
        (read("docs/internals/testing.md"), read(".ci/run"), read("Makefile"));
    let targets = |text: &str, start: &str| -> BTreeSet<String> {
        let words = text
            .lines()
            .filter_map(|line| line.strip_prefix(start))
            .flat_map(str::split_whitespace);
        words.filter(|word| !word.contains('=')).map(String::from).collect()
    };
    let marked = |column: usize| -> BTreeSet<String> {
        let rows = page.lines().filter_map(|row| row.strip_prefix("| `make "));
        let rows = rows.filter(|row| row.split('|').nth(column).unwrap().starts_with(" yes"));
        rows.map(|row| row.split(['`', ' ']).next().unwrap().into()).collect()
    };
    assert_eq!(marked(2), targets(&ci, "make "));
    assert_eq!(marked(3), targets(&makefile, "test-full:"));
}

#[test]
fn every_error_has_a_row() {
    let page = read("docs/guide/errors.md");
    let source: String = files("src", "rs").iter().map(read).collect();
    for name in ["ErrorKind", "PostError", "Status", "Event"] {
        let table = page.split_once(&format!("\n| `{name}` |")).unwrap().1.split("\n\n").next();
        let listed: String =
            table.unwrap().lines().filter_map(|row| row.split('|').nth(1)).collect();
        let body = source.split_once(&format!("pub enum {name} {{")).unwrap().1.split("\n}").next();
        let variants: Vec<_> = (body.unwrap().split("\n    "))
            .filter(|line| line.starts_with(char::is_uppercase))
            .filter_map(|line| line.split([',', '(', ' ']).next())
            .collect();
        assert!(!variants.is_empty(), "{name} has no variants");
        for variant in variants {
            assert!(listed.contains(&format!("`{variant}`")), "{name}::{variant} has no row");
        }
    }
}

/// `make test` skips by name, so a short test with such a name would never run there.
#[test]
fn only_ignored_tests_have_the_name_of_a_long_form() {
    let folders = ["src", "tests", "capi", "cli", "emulator", "hwdefs", "transport"];
    for file in folders.into_iter().flat_map(|folder| files(folder, "rs")) {
        let source = read(&file);
        let lines: Vec<_> = source.lines().map(str::trim).collect();
        for pair in lines.windows(2).filter(|pair| pair[1].starts_with("fn full_")) {
            let is_test = pair[0] == "#[test]" || pair[1].contains("(rig: &Rig)");
            assert!(!is_test, "{}: `{}` is not ignored", file.display(), pair[1]);
        }
    }
}

#[test]
fn the_architecture_page_names_every_file_that_allows_unsafe() {
    let page = read("docs/internals/architecture.md");
    let section = page.split_once("### Where `unsafe` is").unwrap().1.split("\n#").next().unwrap();
    let paths = section.split('`').filter(|word| word.contains("src/"));
    let table: Vec<_> = paths.map(|path| root().join(path)).collect();
    for file in ["src", "transport/src", "capi/src", "preload/src"]
        .map(|folder| files(folder, "rs"))
        .concat()
    {
        let is_named = table.iter().any(|path| file.starts_with(path));
        let is_test = file.starts_with(root().join("src/tests"));
        assert!(is_named || is_test || !read(&file).contains("allow(unsafe_code"), "{file:?}");
    }
}
