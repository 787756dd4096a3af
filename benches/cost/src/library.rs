//! Builds and loads the C in `c/`, at run time and for the CPU that runs it.

#![allow(unsafe_code)]

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{self, RTLD_NOW};
use mlx5_bench_loops::rings::Export;
use mlx5_bench_loops::{BATCH, ROUND};

/// A library that stays loaded.
#[derive(Clone, Copy)]
pub(crate) struct Library(&'static unix::Library);

impl Library {
    /// The paths `post_send`, `wr` and `floor`.
    pub(crate) fn verbs() -> Result<Self> {
        let sources = ["rig.c", "rings.c", "post_send.c", "wr.c", "floor.c"];
        Self::build(&sources, &["-libverbs", "-lmlx5"]).context("install gcc and libibverbs-dev")
    }

    /// The path `c`. Cargo builds its shared library beside the benchmark, as a dependency.
    pub(crate) fn interface() -> Result<Self> {
        let shared = env::current_exe()?.with_file_name("libmlx5direct.so");
        // No file there has the library's soname, so it must be loaded before its user.
        Self::load(&shared)?;
        let flags = ["-I../../../capi/include", &shared.to_string_lossy(), "-lmlx5"];
        Self::build(&["interface.c", "rings.c"], &flags)
    }

    pub(crate) fn ucx() -> Result<Self> {
        Self::build(&["ucx.c"], &["-lucp", "-luct", "-lucs"]).context("install libucx-dev")
    }

    fn build(sources: &[&str], flags: &[&str]) -> Result<Self> {
        // Not under /tmp, which may forbid execution.
        let folder = tempfile::tempdir_in(env::current_exe()?.with_file_name(""))?;
        let output = folder.path().join(sources[0]).with_extension("so");
        let host = format!("{}-unknown-linux-gnu", env::consts::ARCH);
        let mut build = cc::Build::new();
        build.host(&host).target(&host).opt_level(2).debug(false).cargo_metadata(false);
        let mut cc = build.try_get_compiler()?.to_command();
        cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/c"));
        cc.args(["-march=native", "-fno-plt", "-shared", "-o"]).arg(&output);
        if cfg!(target_arch = "x86_64") && crate::callgrind::is_counting() {
            cc.arg("-mno-avx512f"); // valgrind cannot run AVX-512.
        }
        cc.args([format!("-DROUND={ROUND}"), format!("-DBATCH={BATCH}")]);
        ensure!(cc.args(sources).args(flags).status()?.success(), "cannot build {sources:?}");
        Self::load(&output)
    }

    fn load(file: &Path) -> Result<Self> {
        // SAFETY: the library is this project's own, and safe to initialise.
        Ok(Self(Box::leak(Box::new(unsafe { unix::Library::open(Some(file), RTLD_NOW) }?))))
    }

    /// # Safety
    /// `T` must be the type of a pointer to the symbol.
    pub(crate) unsafe fn get<T: Copy>(self, name: &str) -> Result<T> {
        // SAFETY: the library stays loaded, and the caller vouches for the type.
        Ok(*unsafe { self.0.get(name.as_bytes()) }?)
    }

    pub(crate) fn export(self) -> Result<Export> {
        // SAFETY: the type is that in c/rings.c.
        unsafe { self.get("export_rings") }
    }
}
