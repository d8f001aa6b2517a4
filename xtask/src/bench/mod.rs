//! Compares `axletree bench` with `llama-bench` programs, in interleaved rounds.

mod ceilings;
mod chart;
mod contestant;
mod results;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use contestant::Contestant;
use results::Results;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// GGUF files
    #[arg(short, long = "model", required = true, num_args = 1..)]
    models: Vec<PathBuf>,
    /// A llama-bench to compare with, as `[NAME=]PATH [FLAGS]`, such as "llama.cpp=bin/llama-bench -fa 1"
    ///
    /// A peer's best setting depends on the type, so give llama.cpp again with `--repack 0`, and ik_llama.cpp again with
    /// `-rtr 1`: "llama.cpp --repack 0=bin/llama-bench -fa 1 --repack 0".
    #[arg(long = "peer", value_parser = Contestant::parse)]
    peers: Vec<Contestant>,
    /// Prompt lengths; 0 skips the test
    #[arg(short = 'p', long, default_value = "512", value_delimiter = ',')]
    n_prompt: Vec<usize>,
    /// Tokens to generate; 0 skips the test
    #[arg(short, long, default_value_t = 64)]
    n_gen: usize,
    /// Tokens in the context before those are generated
    #[arg(short = 'd', long, default_value_t = 0)]
    n_depth: usize,
    /// CPU threads
    #[arg(short, long, default_value = "2")]
    threads: std::num::NonZeroUsize,
    /// Rounds, in each of which every program runs every test
    #[arg(short, long, default_value = "7")]
    rounds: std::num::NonZeroUsize,
    /// Timed runs of a test within a round; raise it for short tests
    #[arg(long, default_value_t = 1)]
    repetitions: usize,
    /// The axletree to measure, instead of a fresh release build
    #[arg(long)]
    axletree: Option<PathBuf>,
    /// Also draws the results to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let ours = Contestant::axletree(arguments.axletree.clone().map_or_else(build_release, Ok)?);
    let contestants: Vec<&Contestant> = [&ours].into_iter().chain(&arguments.peers).collect();
    let mut results = Results::new(contestants.iter().map(|contestant| contestant.name.clone()).collect());
    for round in 0..arguments.rounds.get() {
        for model in &arguments.models {
            eprintln!("round {} of {}: {}", round + 1, arguments.rounds, model.display());
            results.add_ceilings(ceilings::measure(arguments.threads.get()));
            // The order turns, so that no program always follows the same other.
            for index in (0..contestants.len()).map(|turn| (turn + round) % contestants.len()) {
                for row in contestants[index].measure(model, arguments)? {
                    results.add(model, index, &row);
                }
            }
        }
    }
    print!("{}", results.table()?);
    if let Some(path) = &arguments.chart {
        std::fs::write(path, chart::draw(&results)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn build_release() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "-p", "axletree-cli", "--message-format=json-render-diagnostics"]);
    let output = cargo.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the release build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    messages
        .flatten()
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .last()
        .context("cargo built no program")
}
