//! `axletree metadata`

use std::path::PathBuf;

use axletree::llm::gguf_metadata;

use crate::failure::Result;
use crate::output::print_line;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, which need not be one that can be run
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result {
    gguf_metadata(&args.model)?.iter().try_for_each(|(key, value)| print_line(format_args!("{key} = {value}")))
}
