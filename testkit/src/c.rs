//! Compiling C against the installed headers, and loading or running the result.

#![allow(unsafe_code)]

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::process::output;

/// The C compiler, with warnings as errors. `CC` names another one.
pub fn compiler() -> Command {
    static TOOL: LazyLock<cc::Tool> = LazyLock::new(|| {
        // Outside a build script, the environment has none of these settings.
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut build = cc::Build::new();
        build.target(&target).host(&target).opt_level(0).debug(false);
        build.cargo_metadata(false).cargo_warnings(false).emit_rerun_if_env_changed(false);
        build.warnings(true).extra_warnings(true).warnings_into_errors(true).get_compiler()
    });
    TOOL.to_command()
}

/// Has the compiler check constant expressions against `<header>`. The error has its diagnostics.
pub fn static_assert(header: &str, flags: &[&str], claims: &[String]) -> Result<(), String> {
    let mut text = format!("#include <stddef.h>\n#include <{header}>\n");
    text.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")));
    let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    fs::write(&source, text).unwrap();
    let mut compiler = compiler();
    compiler.args(["-fsyntax-only", "-w"]).args(flags).arg(source.path());
    let output = compiler.output().expect("a C compiler is installed");
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

/// Compiles and runs the program `text`, and returns what it prints.
pub fn run(text: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("main.c"), folder.path().join("main"));
    fs::write(&source, text).unwrap();
    output(compiler().arg(source).arg("-o").arg(&program));
    output(&mut Command::new(program))
}

/// Returns the path of a program on libibverbs and libmlx5.
///
/// The sources lie in one folder, and their paths start from the workspace's root.
pub fn program(sources: &[&str]) -> PathBuf {
    build(sources, &[])
}

/// As [`program`], for a shared library.
pub fn shared_library(sources: &[&str]) -> PathBuf {
    build(sources, &["-shared"])
}

/// Keeps the result until a C file or a header in the sources' folder changes.
fn build(sources: &[&str], flags: &[&str]) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let first = workspace.join(sources[0]);
    let files = first.parent().unwrap().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_c = |path: &PathBuf| path.extension().is_some_and(|it| it == "c" || it == "h");
    let mut files: Vec<_> = files.filter(is_c).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    (sources, flags).hash(&mut hasher);
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut hasher));

    let cache = crate::profile_dir().join("c-fixtures");
    let path =
        cache.join(format!("{}-{:x}", first.file_stem().unwrap().display(), hasher.finish()));
    if !path.exists() {
        fs::create_dir_all(&cache).unwrap();
        // Other tests may be building the same file.
        let private = tempfile::tempdir_in(cache).unwrap();
        let built = private.path().join("built");
        let mut compiler = compiler();
        compiler.current_dir(workspace).args(flags).args(sources).arg("-o").arg(&built);
        output(compiler.args(["-Wl,--as-needed", "-libverbs", "-lmlx5", "-ldl"]));
        fs::rename(built, &path).unwrap();
    }
    path
}

/// The library behind `driver::application`, which makes verbs objects as a C program would.
pub fn application() -> PathBuf {
    shared_library(&["testkit/c/application.c"])
}

/// The library for `LD_PRELOAD` that hides what the variable `LACKING` names.
pub fn lacking() -> PathBuf {
    shared_library(&["testkit/c/lacking.c"])
}

/// The library for `LD_PRELOAD` that gives the answer that the variable `ANSWER` names.
pub fn answers() -> PathBuf {
    shared_library(&["testkit/c/answers.c"])
}

/// The program behind [`VerbsProcess`](crate::VerbsProcess).
pub fn verbs_process() -> PathBuf {
    program(&["testkit/c/verbs_process.c"])
}

/// A fixture that stays loaded until the process ends.
pub struct Library(&'static libloading::Library);

impl Library {
    pub fn load(path: PathBuf) -> Self {
        // SAFETY: no fixture has an initialiser.
        Self(Box::leak(Box::new(unsafe { libloading::Library::new(path) }.unwrap())))
    }

    /// # Safety
    /// `F` must be a pointer to a function of the type that `name` has in C.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.0.get(name.as_bytes()) }.unwrap()
    }
}

/// Calls a function of a [`Library`], as in `call!(LIBRARY.add(1 => u32, 2 => u32) -> u32)`.
///
/// The types must be those of the C source, and any handles must be live.
#[macro_export]
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let function: extern "C" fn($($type),*) -> $result =
            // SAFETY: the caller of the macro vouches for the types.
            unsafe { $library.function(stringify!($name)) };
        function($($argument),*)
    }};
}
