//! `axletree embed`

use std::path::PathBuf;

use axletree::Cancel;
use axletree::llm::read_text;
use clap::ValueEnum;

use crate::failure::{Failure, Result};
use crate::model_args::ModelArgs;
use crate::open::{Need, load, place};
use crate::output::print_line;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("texts").required(true))]
pub(crate) struct Args {
    /// One text
    #[arg(short, long, value_name = "TEXT", group = "texts", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with a text on each line
    #[arg(short, long, group = "texts")]
    file: Option<PathBuf>,
    /// The format of the vectors
    #[arg(short, long, default_value = "text", ignore_case = true)]
    output: Format,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    /// A line of numbers for each
    Text,
    /// A list of objects, with the keys index and embedding
    Json,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let lines = args.file.as_ref().map(read_text).transpose()?.unwrap_or_default();
    let texts: Vec<&str> = args.prompt.as_deref().into_iter().chain(lines.lines()).collect();
    if texts.is_empty() {
        return Err(Failure::Error("the file is empty; put a text on each line".into()));
    }
    let file = args.model.open(Need::WeightsAndTokenizer, cancel)?;
    let model = load(place(&file, &args.model.options(cancel).embeddings(true))?)?;
    let vectors = model.embedder()?.embed(&texts)?;

    for (index, vector) in vectors.iter().enumerate() {
        // A JSON value would widen each number to twice the digits, and take eight times the memory.
        let numbers = Vec::from_iter(vector.iter().map(f32::to_string));
        let (before, after) = (if index == 0 { "[" } else { " " }, if index + 1 == vectors.len() { "]" } else { "," });
        match args.output {
            Format::Text => print_line(numbers.join(" ")),
            Format::Json => print_line(format_args!(
                r#"{before}{{"index": {index}, "embedding": [{}]}}{after}"#,
                numbers.join(", ")
            )),
        }?;
    }
    Ok(())
}
