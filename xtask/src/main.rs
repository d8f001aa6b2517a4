//! Commands for Axletree's developers: `cargo xtask --help`.

mod api;
mod bench;
mod kernels;
mod workspace;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Records the public API of each library in api/
    Api(api::Arguments),
    /// Compares speed with llama-bench programs, beside the machine's ceilings
    Bench(bench::Arguments),
    /// Compiles the GPU kernels to the PTX that the CUDA backend embeds
    Kernels(kernels::Arguments),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Api(arguments) => api::run(&arguments),
        Task::Bench(arguments) => bench::run(&arguments),
        Task::Kernels(arguments) => kernels::run(&arguments),
    }
}
