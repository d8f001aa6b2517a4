//! `axletree run`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use axletree::Cancel;
use axletree::llm::{Context, Message, Sampler, Tokenizer, decode_text, read_text};

use crate::escapes::unescape;
use crate::failure::{Failure, Result};
use crate::model_args::ModelArgs;
use crate::open::{Need, load, place};
use crate::output::{device_names, notice, print, status};
use crate::sampling_args::SamplingArgs;
use crate::template::{Template, TemplateArgs};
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
    /// Read \n, \r, \t, \', \", \\ and \xHH in the prompts as escapes
    #[arg(short, long, overrides_with = "no_escape")]
    escape: bool,
    /// Keep backslashes as they are, which is the default
    #[arg(long)]
    no_escape: bool,
    /// The most tokens to generate
    #[arg(short, long, alias = "predict", value_name = "N", default_value = "all")]
    #[arg(value_parser = values::token_limit, allow_negative_numbers = true)]
    n_predict: usize,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Args {
    fn unescaped(&self, text: String) -> Result<String> {
        if self.escape { unescape(&text) } else { Ok(text) }
    }
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let texts = [&args.file, &args.system_prompt_file, &args.template.chat_template_file];
    let trace = args.trace.prepare(texts.into_iter().flatten().map(AsRef::as_ref).chain([&*args.model.model]))?;
    let text = prompt_text(args)?.map(|text| args.unescaped(text)).transpose()?;
    let system_prompt = args.system_prompt_file.as_ref().map(read_text).transpose()?.map(without_last_line_break);
    let system_prompt = system_prompt.or(args.system_prompt.clone()).map(|text| args.unescaped(text)).transpose()?;
    let template = args.template.read()?;
    let file = args.model.open(Need::WeightsAndTokenizer, cancel)?;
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
    let chats = text.is_none() || (args.conversation && !args.single_turn);
    if chats && (args.raw || !template.exists(tokenizer)) {
        return Err(Failure::Error(
            "there is no chat without a chat template; give a prompt with -p or -f, and no -cnv".into(),
        ));
    }
    let mut chat = Chat::new(tokenizer, &template, system_prompt);
    let prompt = match text {
        Some(text) if !args.raw && (template.exists(tokenizer) || chat.first_turn > 0) => Some(chat.say(text)?),
        Some(text) => {
            if !args.raw {
                notice("the model has no chat template, so it continues the prompt as with --raw");
            }
            Some(tokenizer.encode(&text)?)
        }
        None => None,
    };
    prompt.iter().try_for_each(|prompt| placement.check_prompt_len(prompt.len()))?;

    let sampler = args.sampling.apply(file.sampler()?);
    trace.record(&mut load(placement)?.context()?, |context| {
        let mut speaker = Speaker { context, sampler, limit: args.n_predict };
        if let Some(prompt) = prompt {
            chat.messages.push(Message::assistant(speaker.answer(&prompt)?));
        }
        if chats { chat.converse(args, &mut speaker) } else { Ok(()) }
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

struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    template: &'a Template,
    messages: Vec<Message>,
    /// The index of the first message after the system prompt.
    first_turn: usize,
}

impl<'a> Chat<'a> {
    fn new(tokenizer: &'a Tokenizer, template: &'a Template, system_prompt: Option<String>) -> Self {
        let messages = Vec::from_iter(system_prompt.map(Message::system));
        Chat { tokenizer, template, first_turn: messages.len(), messages }
    }

    fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.template.encode(self.tokenizer, messages)
    }

    /// Adds the user's message, and gives the prompt for its answer.
    fn say(&mut self, text: String) -> Result<Vec<u32>> {
        self.messages.push(Message::user(text));
        self.encode(&self.messages)
    }

    /// Answers each line of standard input.
    fn converse(&mut self, args: &Args, speaker: &mut Speaker<'_>) -> Result {
        status("Type a message, or Ctrl-D to end.");
        loop {
            let _ = write!(io::stderr(), "\n> ");
            let Some(line) = io::stdin().lines().next().transpose()? else { return Ok(()) };
            if line.trim().is_empty() {
                continue;
            }
            let line = args.unescaped(line)?;
            // A message that cannot fit even alone must not cost the conversation.
            let alone = self.encode(&[&self.messages[..self.first_turn], &[Message::user(&line)]].concat())?;
            if let Err(error) = speaker.context.model().placement().check_prompt_len(alone.len()) {
                notice(error);
                continue;
            }
            let mut prompt = self.say(line)?;
            // A quarter of the context is kept for the answer.
            while prompt.len() > speaker.context.capacity() / 4 * 3 && self.messages.len() > self.first_turn + 1 {
                notice("the context is nearly full, so the oldest exchange is forgotten");
                self.messages.drain(self.first_turn..self.first_turn + 2);
                prompt = self.encode(&self.messages)?;
            }
            self.messages.push(Message::assistant(speaker.answer(&prompt)?));
            if args.single_turn {
                return Ok(());
            }
        }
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
