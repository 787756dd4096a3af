//! The paths that run libmlx5's two C engines under the preloaded library, or with locks.
//!
//! Both libraries read their settings when a context is opened. So the benchmark changes the
//! environment for each rig, and the paths still take turns in one process.

#![allow(unsafe_code)]

use std::env;

use anyhow::Result;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// What a path's name says.
#[derive(Clone, Copy)]
pub(crate) struct Variant<'p> {
    /// The path whose code runs.
    pub code: &'p str,
    pub is_preloaded: bool,
    pub is_locked: bool,
}

impl<'p> Variant<'p> {
    pub(crate) fn of(path: &'p str) -> Self {
        let name = path.trim_end_matches("_locked");
        let code = match name {
            "preload" => "post_send",
            "preload_wr" => "wr",
            other => other,
        };
        Self { code, is_preloaded: code != name, is_locked: name != path }
    }
}

/// Has the effect of `LD_PRELOAD`, if libibverbs is not yet loaded. Cargo builds the library beside
/// the benchmark, as a dependency.
pub(crate) fn load() -> Result<()> {
    let file = env::current_exe()?.with_file_name("libmlx5direct_verbs.so");
    // SAFETY: the library is this project's own, and safe to initialise.
    unsafe { Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) }?.into_raw();
    Ok(())
}

pub(crate) fn with_variable<T>(name: &str, value: &str, run: impl FnOnce() -> T) -> T {
    let before = env::var_os(name);
    // SAFETY: no other thread of the benchmark reads the environment.
    unsafe {
        env::set_var(name, value);
        let result = run();
        before.map_or_else(|| env::remove_var(name), |before| env::set_var(name, before));
        result
    }
}
