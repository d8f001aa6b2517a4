//! `axletree perplexity`

use std::path::PathBuf;

use axletree::Cancel;
use axletree::llm::read_text;

use crate::failure::Result;
use crate::model_args::ModelArgs;
use crate::open::{Need, load, place};
use crate::output::{print_line, status};
use crate::trace::TraceArgs;
use crate::values;

const DEFAULT_CHUNK_LEN: usize = 512;
/// Enough rows at once for the output matrix to run at full speed.
const LOGIT_ROWS: usize = 128;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The text to score
    #[arg(short, long)]
    file: PathBuf,
    /// Score only this many chunks, each as long as the context (512 by default)
    #[arg(long, value_name = "N", default_value = "all", allow_negative_numbers = true)]
    #[arg(value_parser = values::positive_limit)]
    chunks: usize,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let trace = args.trace.prepare([args.file.as_os_str(), &args.model.model])?;
    let text = read_text(&args.file)?;
    let file = args.model.open(Need::WeightsAndTokenizer, cancel)?;
    let options = args.model.options(cancel).context_len(args.model.ctx_size.unwrap_or(DEFAULT_CHUNK_LEN));
    let placement = place(&file, &options.logit_rows(LOGIT_ROWS))?;
    let mut tokens = file.tokenizer()?.encode_plain(text.strip_suffix('\n').unwrap_or(&text))?;
    tokens.truncate(args.chunks.saturating_mul(placement.context_len()));

    let (chunks, mut done) = (tokens.len() / placement.context_len(), 0);
    let report = |so_far: f64| {
        done += 1;
        status(format_args!("chunk {done} of {chunks}: {so_far:.4}"));
    };
    let mut context = load(placement)?.context()?;
    let perplexity = trace.record(&mut context, |context| Ok(context.perplexity(&tokens, report)?))?;
    print_line(format_args!("PPL = {perplexity:.4}"))
}
