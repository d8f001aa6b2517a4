//! Commands for Axletree's developers: `cargo xtask --help`.

mod bench;
mod kernels;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compares speed with llama-bench programs, beside the machine's ceilings
    Bench(bench::Arguments),
    /// Compiles the GPU kernels to the PTX that the CUDA backend embeds
    Kernels(kernels::Arguments),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(arguments) => bench::run(&arguments),
        Task::Kernels(arguments) => kernels::run(&arguments),
    }
}
