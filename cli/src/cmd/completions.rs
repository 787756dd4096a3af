//! `mlx5-direct completions`: a script with which a shell completes subcommands and flags.

use anyhow::Result;
use clap_complete::Shell;

#[derive(Debug, clap::Args)]
#[command(after_help = "Try it in bash with: source <(mlx5-direct completions bash)")]
pub(crate) struct Args {
    /// The shell that is to read the script
    shell: Shell,
}

pub(crate) fn run(args: &Args, mut command: clap::Command) -> Result<()> {
    let name = command.get_name().to_owned();
    // The generator panics if it cannot write, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    // For bash, clap_complete 4.6 spells the hyphen in our name in two ways, and so finds no flags.
    let script = String::from_utf8(script)?.replace("mlx5__subcmd__direct", "mlx5__direct");
    say!("{}", script.trim_end())
}
