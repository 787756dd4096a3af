//! `cargo bench --bench cost`

use clap::Parser;

fn main() -> anyhow::Result<()> {
    for (name, value) in mlx5_bench::ENVIRONMENT {
        #[allow(unsafe_code)]
        // SAFETY: there is no other thread.
        unsafe {
            std::env::set_var(name, value)
        };
    }
    print!("{}", mlx5_bench::Options::parse().run()?);
    Ok(())
}
