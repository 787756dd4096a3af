//! Standard output and error, and the fields that the JSON reports share.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use mlx5_emulator::is_emulated;
use serde::Serialize;

/// Like `println!`, but returns an error if the output is closed or full.
macro_rules! say {
    ($($format:tt)*) => {
        $crate::common::output::print(format_args!("{}\n", format_args!($($format)*)))
    };
}

/// Writes `text` to standard output and flushes it, so that a pipe sees each result at once.
pub(crate) fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = write!(stdout, "{text}").and_then(|()| stdout.flush());
    written.context("cannot write to standard output")
}

/// Writes a line to standard error. A failure is ignored, since there is nowhere to report it.
pub(crate) fn warn(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Returns a device's name, marked if the device is the emulator.
pub(crate) fn device_label(name: &str) -> String {
    format!("{name}{}", if is_emulated() { " (emulated)" } else { "" })
}

/// A JSON report: the shared keys, and then those of `body`.
#[derive(Serialize)]
pub(crate) struct Json<T> {
    /// Goes up when a key is removed or changes its meaning, but not when one is added.
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<&'static str>,
    emulated: bool,
    #[serde(flatten)]
    body: T,
}

impl<T: Serialize> Json<T> {
    pub(crate) fn new(format: u32, body: T) -> Self {
        Self { format, version: None, emulated: is_emulated(), body }
    }

    pub(crate) fn with_version(self, version: &'static str) -> Self {
        Self { version: Some(version), ..self }
    }

    pub(crate) fn print(&self) -> Result<()> {
        say!("{}", serde_json::to_string_pretty(self)?)
    }
}
