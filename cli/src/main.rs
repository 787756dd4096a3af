//! The `mlx5-direct` command.

fn main() -> std::process::ExitCode {
    mlx5_direct_cli::main()
}
