//! `mlx5-direct man-pages`: the help of the command and of each subcommand, for a package to install.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where to write mlx5-direct.1 and a page for each subcommand, such as share/man/man1
    directory: PathBuf,
}

pub(crate) fn run(Args { directory }: &Args, command: clap::Command) -> Result<()> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(command, directory))
        .with_context(|| format!("cannot write to {}", directory.display()))
}
