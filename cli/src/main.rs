//! The `mlx5-direct` command.

mod emulate;

use std::process::ExitCode;

use clap::Parser;

/// A userspace driver for ConnectX (mlx5) RDMA cards, and a software card to run it on.
#[derive(Debug, Parser)]
#[command(name = "mlx5-direct", version)]
enum Command {
    /// Run a program on a software ConnectX, and exit with its status
    Emulate(emulate::Args),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Emulate(args) => emulate::run(args),
    }
}
