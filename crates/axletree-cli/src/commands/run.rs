//! `axletree run`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use axletree::Cancel;
use axletree::llm::{Context, Message, Sampler, Tokenizer, decode_text, read_text};

use crate::failure::{Failure, Result};
use crate::model_args::ModelArgs;
use crate::open::{load, open, place};
use crate::output::{device_names, notice, print, status};
use crate::trace::TraceArgs;
use crate::values;

/// A prompt with more bytes than this for each slot of the context is refused without the wait of tokenizing it.
const MAX_TOKEN_BYTES: usize = 256;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The prompt. Without one, it is read from standard input, or a chat starts if that is a terminal
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "file")]
    #[arg(value_parser = values::text)]
    prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Instructions that come before the conversation (-sys)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    #[arg(value_parser = values::text)]
    system_prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(short, long, alias = "predict", value_name = "N", default_value = "all")]
    #[arg(value_parser = values::limit, allow_negative_numbers = true)]
    n_predict: usize,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingArgs {
    /// Higher is more varied; 0 always picks the likeliest token
    #[arg(long, alias = "temperature", value_name = "T", default_value_t = 0.8, value_parser = values::non_negative)]
    temp: f32,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 40)]
    top_k: usize,
    /// Keep the fewest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", default_value_t = 0.95, value_parser = values::fraction)]
    top_p: f32,
    /// Drop tokens less likely than this fraction of the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.05, value_parser = values::fraction)]
    min_p: f32,
    /// Make the answer repeatable
    #[arg(short, long, value_name = "N", value_parser = values::seed, allow_negative_numbers = true)]
    seed: Option<u64>,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let trace = args.trace.create()?;
    let text = prompt_text(args)?;
    let file = open(&args.model.model, cancel)?;
    // Building the tokenizer and waking a GPU can each take a tenth of a second.
    let placement = thread::scope(|scope| {
        let _ = thread::Builder::new().spawn_scoped(scope, || file.tokenizer());
        place(&file, &args.model.options(cancel))
    })?;
    let tokenizer = file.tokenizer()?;
    if let Some(bytes) =
        text.as_ref().map(String::len).filter(|bytes| bytes / MAX_TOKEN_BYTES > placement.context_len())
    {
        let len = placement.context_len();
        return Err(Failure::Error(format!(
            "the prompt has {bytes} bytes, but the context holds {len} tokens; shorten it or raise the context size (-c)"
        )));
    }
    let prompt = text.map(|text| encode(args, tokenizer, text)).transpose()?;
    match &prompt {
        Some(prompt) => placement.check_prompt_len(prompt.len())?,
        None if args.raw || !tokenizer.has_chat_template() => {
            return Err(Failure::Error("there is no chat without a chat template; give a prompt with -p or -f".into()));
        }
        None => {}
    }

    let SamplingArgs { temp, top_k, top_p, min_p, seed } = args.sampling;
    let sampler = Sampler::default().temperature(temp).top_k(top_k).top_p(top_p).min_p(min_p);
    let sampler = seed.into_iter().fold(sampler, Sampler::seed);
    trace.record(&mut load(placement)?.context()?, |context| {
        let mut speaker = Speaker { context, sampler, limit: args.n_predict };
        match prompt {
            Some(prompt) => speaker.answer(&prompt).map(drop),
            None => chat(args, tokenizer, &mut speaker),
        }
    })
}

fn prompt_text(args: &Args) -> Result<Option<String>> {
    let mut saved = match (&args.prompt, &args.file) {
        (Some(prompt), _) => return Ok(Some(prompt.clone())),
        (None, Some(path)) => read_text(path)?,
        (None, None) if io::stdin().is_terminal() => return Ok(None),
        (None, None) => decode_text(io::stdin()).map_err(|error| error.context("standard input"))?,
    };
    if saved.is_empty() {
        return Err(Failure::Error("the prompt is empty; give one with -p or -f".into()));
    }
    saved.truncate(saved.strip_suffix('\n').unwrap_or(&saved).len());
    Ok(Some(saved))
}

fn encode(args: &Args, tokenizer: &Tokenizer, text: String) -> Result<Vec<u32>> {
    if !args.raw && (tokenizer.has_chat_template() || args.system_prompt.is_some()) {
        let messages: Vec<_> = args.system_prompt.iter().map(Message::system).chain([Message::user(text)]).collect();
        return Ok(tokenizer.encode_chat(&messages)?);
    }
    if !args.raw {
        notice("the model has no chat template, so it continues the prompt as with --raw");
    }
    Ok(tokenizer.encode(&text)?)
}

fn chat(args: &Args, tokenizer: &Tokenizer, speaker: &mut Speaker<'_>) -> Result {
    let mut messages: Vec<_> = args.system_prompt.iter().map(Message::system).collect();
    let first_turn = messages.len();
    status("Type a message, or Ctrl-D to end.");
    loop {
        let _ = write!(io::stderr(), "\n> ");
        let Some(line) = io::stdin().lines().next().transpose()? else { return Ok(()) };
        if line.trim().is_empty() {
            continue;
        }
        // A message that cannot fit even alone must not cost the conversation.
        let alone = tokenizer.encode_chat(&[&messages[..first_turn], &[Message::user(&line)]].concat())?;
        if let Err(error) = speaker.context.model().placement().check_prompt_len(alone.len()) {
            notice(error);
            continue;
        }
        messages.push(Message::user(line));
        let mut prompt = tokenizer.encode_chat(&messages)?;
        // A quarter of the context is kept for the answer.
        while prompt.len() > speaker.context.capacity() / 4 * 3 && messages.len() > first_turn + 1 {
            notice("the context is nearly full, so the oldest exchange is forgotten");
            messages.drain(first_turn..first_turn + 2);
            prompt = tokenizer.encode_chat(&messages)?;
        }
        messages.push(Message::assistant(speaker.answer(&prompt)?));
    }
}

struct Speaker<'a> {
    context: &'a mut Context,
    sampler: Sampler,
    limit: usize,
}

impl Speaker<'_> {
    /// Streams the answer, and then says where and how fast it was made.
    fn answer(&mut self, prompt: &[u32]) -> Result<String> {
        let start = Instant::now();
        let mut generation = self.context.generate(prompt, &mut self.sampler)?;
        let (prompt_time, computed) = (start.elapsed(), generation.computed_prompt_len());
        let (mut answer, mut count) = (String::new(), 0);
        for text in generation.by_ref().take(self.limit) {
            let text = text?;
            print(&text)?;
            answer += &text;
            count += 1;
        }
        let answer_time = start.elapsed() - prompt_time;
        print("\n")?;
        if generation.filled_context() {
            notice("the context is full; -c makes it larger");
        }
        // The first token comes with the prompt, so only the steps after it are timed.
        let steps = self.context.tokens().len() - prompt.len();
        let speed = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        let (devices, reading, writing) =
            (device_names(self.context.model().placement()), speed(computed, prompt_time), speed(steps, answer_time));
        status(format_args!("{devices}: read {computed} tokens{reading}, wrote {count}{writing}"));
        Ok(answer)
    }
}
