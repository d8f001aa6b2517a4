//! `axletree run`

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::thread;

use axletree::Cancel;
use axletree::llm::{Message, Sampler, decode_text, read_text};
use clap::builder::NonEmptyStringValueParser;

use crate::chat::Chat;
use crate::escapes::unescape;
use crate::failure::{Failure, Result};
use crate::grammar_args::GrammarArgs;
use crate::model_args::ModelArgs;
use crate::open::{Need, load, place};
use crate::output::notice;
use crate::sampling_args::SamplingArgs;
use crate::speaker::Speaker;
use crate::template::TemplateArgs;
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
    /// A file that holds them (-sysf)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "system_prompt"])]
    system_prompt_file: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template (-no-cnv)
    #[arg(long)]
    raw: bool,
    /// Chat, with a message on each line of standard input; a prompt is the first (-cnv)
    #[arg(long, conflicts_with = "raw")]
    conversation: bool,
    /// End a chat after its first answer (-st)
    #[arg(long)]
    single_turn: bool,
    /// Read \n, \r, \t, \', \", \\ and \xHH in the prompts and reverse prompts as escapes
    #[arg(short, long, overrides_with = "no_escape")]
    escape: bool,
    /// Keep backslashes as they are, which is the default
    #[arg(long)]
    no_escape: bool,
    /// The most tokens to generate
    #[arg(short, long, alias = "predict", value_name = "N", default_value = "all")]
    #[arg(value_parser = values::token_limit, allow_negative_numbers = true)]
    n_predict: usize,
    /// End an answer just before this text; may be given several times
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    reverse_prompt: Vec<String>,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    grammar: GrammarArgs,
}

impl Args {
    fn unescaped(&self, text: String) -> Result<String> {
        if self.escape { unescape(&text) } else { Ok(text) }
    }
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let texts = [
        &args.file,
        &args.system_prompt_file,
        &args.template.chat_template_file,
        &args.grammar.json_schema_file,
        &args.grammar.grammar_file,
    ];
    let trace = args.trace.prepare(texts.into_iter().flatten().map(AsRef::as_ref).chain([&*args.model.model]))?;
    let text = prompt_text(args)?.map(|text| args.unescaped(text)).transpose()?;
    let system_prompt = args.system_prompt_file.as_ref().map(read_text).transpose()?.map(without_last_line_break);
    let system_prompt = system_prompt.or(args.system_prompt.clone()).map(|text| args.unescaped(text)).transpose()?;
    let grammar = args.grammar.read()?;
    let has_grammar = grammar.is_some();
    let template = args.template.read(has_grammar)?;
    let file = args.model.open(Need::WeightsAndTokenizer, cancel)?;
    // Building the tokenizer and waking a GPU can each take a tenth of a second.
    let placement = thread::scope(|scope| {
        let _ = thread::Builder::new().spawn_scoped(scope, || file.tokenizer());
        place(&file, &args.model.options(cancel))
    })?;
    let tokenizer = file.tokenizer()?;
    let grammar = grammar.map(|source| source.compile(tokenizer)).transpose()?;
    if let Some(bytes) =
        text.as_ref().map(String::len).filter(|bytes| bytes / MAX_TOKEN_BYTES > placement.context_len())
    {
        let len = placement.context_len();
        return Err(Failure::Error(format!(
            "the prompt has {bytes} bytes, but the context holds {len} tokens; shorten it or raise the context size (-c)"
        )));
    }
    let chats = text.is_none() || (args.conversation && !args.single_turn);
    if chats && (args.raw || !template.exists(tokenizer)) {
        return Err(Failure::Error(
            "there is no chat without a chat template; give a prompt with -p or -f, and no -cnv".into(),
        ));
    }
    let chat = Chat {
        tokenizer,
        template: &template,
        system_prompt: system_prompt.map(Message::system),
        reads_escapes: args.escape,
        is_single_turn: args.single_turn,
    };
    let prompt = match &text {
        Some(text) if !args.raw && (template.exists(tokenizer) || chat.system_prompt.is_some()) => {
            Some(chat.prompt(&[], text)?)
        }
        Some(text) => {
            if !args.raw {
                notice("the model has no chat template, so it continues the prompt as with --raw");
            }
            Some(tokenizer.encode(text)?)
        }
        None => None,
    };
    prompt.iter().try_for_each(|prompt| placement.check_prompt_len(prompt.len()))?;

    let mut sampler =
        grammar.into_iter().fold(args.sampling.apply(&file)?.max_tokens(args.n_predict), Sampler::grammar);
    for stop in &args.reverse_prompt {
        sampler = sampler.stop_string(args.unescaped(stop.clone())?);
    }
    trace.record(&mut load(placement)?.context()?, |context| {
        let mut speaker = Speaker { context, sampler, has_grammar };
        match prompt {
            Some(prompt) if !chats => speaker.answer(&prompt, &mut String::new()),
            _ => chat.converse(text, &mut speaker, cancel),
        }
    })
}

/// `None` if the first message is yet to be typed.
fn prompt_text(args: &Args) -> Result<Option<String>> {
    let saved = match (&args.prompt, &args.file) {
        (Some(prompt), _) => return Ok(Some(prompt.clone())),
        (None, Some(path)) => read_text(path)?,
        (None, None) if args.conversation || io::stdin().is_terminal() => return Ok(None),
        (None, None) => decode_text(io::stdin()).map_err(|error| error.context("standard input"))?,
    };
    if saved.is_empty() {
        return Err(Failure::Error("the prompt is empty; give one with -p or -f".into()));
    }
    Ok(Some(without_last_line_break(saved)))
}

fn without_last_line_break(mut text: String) -> String {
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    text
}
