//! The list of commands.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::backends;
use crate::commands::{bench, check, devices, metadata, perplexity, plan, plugin, run};

/// llama.cpp's short flags of several letters, which clap would read as several flags.
const LONG_SHORT_FLAGS: [(&str, &str); 11] = [
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-dev", "--device"),
    ("-hf", "--model"),
    ("-mg", "--main-gpu"),
    ("-ngl", "--n-gpu-layers"),
    ("-ot", "--override-tensor"),
    ("-sm", "--split-mode"),
    ("-sys", "--system-prompt"),
    ("-ts", "--tensor-split"),
    ("-ub", "--batch-size"),
];
const FREE_TEXT_FLAGS: [&str; 3] = ["-p", "--prompt", "--system-prompt"];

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
    Run(run::Args),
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
    /// Print the commands that run llama.cpp on Axletree
    Plugin(plugin::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Load one library, in order to see whether it crashes or hangs
    #[command(hide = true)]
    Probe { library: PathBuf },
}

pub(crate) fn expand_short_flags(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut expanded: Vec<OsString> = Vec::new();
    for argument in arguments {
        let is_text = expanded.last().is_some_and(|previous| FREE_TEXT_FLAGS.iter().any(|flag| previous == flag));
        let long = LONG_SHORT_FLAGS.iter().filter(|_| !is_text).find_map(|(short, long)| {
            let rest = argument.to_str()?.strip_prefix(short)?;
            (rest.is_empty() || rest.starts_with('=')).then(|| format!("{long}{rest}"))
        });
        expanded.push(long.map_or(argument, OsString::from));
    }
    expanded
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_prompt_is_not_taken_for_a_flag() {
        let expanded = expand_short_flags(["-ts", "3,1", "-ngl=3", "-p", "-ts"].map(OsString::from));
        assert_eq!(expanded, ["--tensor-split", "3,1", "--n-gpu-layers=3", "-p", "-ts"]);
    }
}
