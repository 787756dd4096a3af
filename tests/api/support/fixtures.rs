//! Building the C libraries in `tests/fixtures`, once for each version of their source.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub(super) fn application() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> =
        LazyLock::new(|| build("application", include_str!("../../fixtures/application.c")));
    &LIBRARY
}

pub(super) fn dc_peer() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> =
        LazyLock::new(|| build("dc_peer", include_str!("../../fixtures/dc_peer.c")));
    &LIBRARY
}

pub(super) fn lacking() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> =
        LazyLock::new(|| build("lacking", include_str!("../../fixtures/lacking.c")));
    &LIBRARY
}

fn build(name: &str, source: &str) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let library =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:x}.so", hasher.finish()));
    if !library.exists() {
        // Another process may be building it too.
        let draft = library.with_extension(std::process::id().to_string());
        let status = Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-O1", "-shared", "-fPIC", "-o"])
            .arg(&draft)
            .arg(format!("{}/tests/fixtures/{name}.c", env!("CARGO_MANIFEST_DIR")))
            .args(["-Wl,--as-needed", "-libverbs", "-lmlx5", "-ldl"])
            .status();
        let built = status.is_ok_and(|status| status.success());
        assert!(built, "cannot build {name}.c: install gcc and libibverbs-dev");
        std::fs::rename(draft, &library).unwrap();
    }
    library
}
