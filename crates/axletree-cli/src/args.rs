//! The list of commands.

use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{bench, check, devices, embed, exec, metadata, perplexity, plan, plugin, run};
use crate::{backends, llama_flags};

/// Runs language models on whatever hardware this machine has.
#[derive(Debug, Parser)]
#[command(name = "axletree", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) backends: backends::Args,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Stream a model's answer, or chat with it
    Run(Box<run::Args>),
    /// Turn texts into vectors
    Embed(embed::Args),
    /// List the devices, the plugins, and the backends that were skipped
    Devices(devices::Args),
    /// Show where a model would go and why, without reading its weights
    Plan(plan::Args),
    /// Measure tokens a second
    Bench(bench::Args),
    /// Score how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Test that devices compute correctly
    Check(check::Args),
    /// List the keys of a GGUF file
    Metadata(metadata::Args),
    /// Put Axletree into llama.cpp, Ollama and other ggml programs
    Plugin(plugin::Args),
    /// Run llama.cpp or another ggml program on Axletree
    Exec(exec::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Say whether the ggml program in a folder would use Axletree, which runs that program's libraries
    #[command(hide = true)]
    ProbeHost { folder: PathBuf },
    /// Load one library, in order to see whether it crashes or hangs
    #[command(hide = true)]
    Probe { library: PathBuf },
    /// Render one chat template, for the process that started this one
    #[command(hide = true)]
    Render,
}

pub(crate) fn definition() -> clap::Command {
    let mut command = Cli::command();
    command.build();
    command
}

/// Ends the process on bad usage.
pub(crate) fn parse() -> Cli {
    match llama_flags::translate(&definition(), std::env::args_os()) {
        Ok(arguments) => Cli::parse_from(arguments),
        Err(refusal) => clap::Error::raw(clap::error::ErrorKind::UnknownArgument, refusal + "\n").exit(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }
}
