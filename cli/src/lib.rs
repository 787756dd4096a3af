//! The implementation of the `mlx5-direct` command. This library has no API: run the program.
//!
//! The source has three layers, and each imports only from those before it:
//!
//! | Layer | Contents |
//! |---|---|
//! | `scan` | The parser of error messages and of CQE and WQE dumps. It needs no device. |
//! | `common` | What subcommands share: output, waits, endpoints, flags, sockets and handshakes. |
//! | `cmd` | One module for each subcommand. No subcommand imports another. |
//!
//! A build with `--cfg fuzzing` has only `scan`, so that the fuzz targets compile quickly.

mod scan;

#[cfg(not(fuzzing))]
#[macro_use]
mod common;

#[cfg(not(fuzzing))]
mod cmd;

#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use cmd::main;

/// Returns each dump in `log` as text and as JSON, or the reason why it cannot be decoded.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn decode(log: &[u8]) -> impl Iterator<Item = Result<(String, serde_json::Value), String>> {
    scan::Scanner::new(log).map(|outcome| match outcome.expect("a slice is always readable") {
        Ok(finding) => Ok((finding.to_string(), finding.to_json())),
        Err(damage) => Err(damage.to_string()),
    })
}
