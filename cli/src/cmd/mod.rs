//! The subcommands, and the exit status.

mod alltoall;
mod calc_pingpong;
mod completions;
mod decode;
mod demo;
mod emulate;
mod info;
mod man_pages;
mod perf;
mod pingpong;
mod selftest;

use std::fmt::Display;
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, CommandFactory, Parser};

use crate::common::output::warn;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// A userspace driver for ConnectX (mlx5) RDMA cards, and a software card to run it on.
#[derive(Debug, Parser)]
#[command(name = "mlx5-direct", version)]
enum Command {
    /// List devices, ports, GIDs and limits, and the back end that each device would use
    Info(info::Args),
    /// Run verified sends, writes, reads and atomics, and show their cost beside verbs
    Demo(demo::Args),
    /// Measure latency or bandwidth against a peer, which may be perftest's ib_write_bw or another of its programs
    Perf(Box<perf::Args>),
    /// Bounce messages off a peer, which may be ibv_rc_pingpong or its UC or UD equivalent
    Pingpong(pingpong::Args),
    /// Bounce a running result off a peer, through a cross-channel chain
    CalcPingpong(calc_pingpong::Args),
    /// Check every pair of ranks in a job that mpirun, srun or torchrun has started
    Alltoall(alltoall::Args),
    /// Check the device, direct against verbs, and print a report
    Selftest(selftest::Args),
    /// Explain the failed completions, and the CQE and WQE dumps, in a log
    Decode(decode::Args),
    /// Run a program on a software ConnectX, and exit with its status
    Emulate(emulate::Args),
    /// Print a script with which a shell completes this command
    Completions(completions::Args),
    /// Write this command's man pages
    #[command(hide = true)]
    ManPages(man_pages::Args),
}

/// Runs the subcommand that the process's arguments name.
pub fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Info(args)) => info::run(&args),
        Ok(Command::Demo(args)) => demo::run(&args),
        Ok(Command::Perf(args)) => match args.settle() {
            Ok(args) => perf::run(&args),
            Err(error) => return bad_usage(&error),
        },
        Ok(Command::Pingpong(args)) => pingpong::run(&args),
        Ok(Command::CalcPingpong(args)) => calc_pingpong::run(&args),
        Ok(Command::Alltoall(args)) => alltoall::run(&args),
        Ok(Command::Selftest(args)) => selftest::run(&args),
        Ok(Command::Decode(args)) => decode::run(&args),
        Ok(Command::Emulate(args)) => return emulate::run(args),
        Ok(Command::Completions(args)) => completions::run(&args, Command::command()),
        Ok(Command::ManPages(args)) => man_pages::run(&args, Command::command()),
        Err(error) => return bad_usage(&error),
    };
    outcome.map_or_else(|error| fail(FAILED, format_args!("{error:#}")), |()| ExitCode::SUCCESS)
}

/// Prints help or the version in full, and a usage error on one line.
fn bad_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    if let Some(message) = ambiguous_flag(error) {
        return fail(BAD_USAGE, message);
    }
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let words: Vec<_> = cause.split_whitespace().collect();
    fail(BAD_USAGE, format_args!("{}; see --help", words.join(" ")))
}

/// clap calls the start of several flags unexpected, and does not say that it is too short.
fn ambiguous_flag(error: &clap::Error) -> Option<String> {
    let typed = error.get(ContextKind::InvalidArg)?.to_string();
    let start = typed.strip_prefix("--").filter(|_| error.kind() == ErrorKind::UnknownArgument)?;
    let command = Command::command();
    let flags = command.find_subcommand(std::env::args_os().nth(1)?)?.get_arguments();
    let flags: Vec<_> =
        flags.filter_map(Arg::get_long).filter(|flag| flag.starts_with(start)).collect();
    (flags.len() > 1).then(|| format!("{typed} is ambiguous: use --{}", flags.join(" or --")))
}

fn fail(status: u8, message: impl Display) -> ExitCode {
    warn(format_args!("mlx5-direct: {message}"));
    ExitCode::from(status)
}
