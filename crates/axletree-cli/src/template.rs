//! Renders chat templates in a child process. They are programs from downloaded files, and there one can crash, hang
//! or eat memory and do no harm.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{self, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use axletree::llm::{ChatJob, ChatOptions, Message, Tokenizer, read_text};
use serde_json::{Map, Value};

use crate::failure::{Failure, INTERRUPTED, Result};
use crate::output::{notice, print};
use crate::values;

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// The child's exit status when its output is an error's message, and when it ran out of time.
const REFUSED: i32 = 87;
const TIMED_OUT: i32 = 88;

#[derive(Debug, clap::Args)]
pub(crate) struct TemplateArgs {
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub(crate) chat_template_file: Option<PathBuf>,
    /// Variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = values::json_object, conflicts_with = "raw")]
    chat_template_kwargs: Option<Map<String, Value>>,
}

pub(crate) struct Template {
    source: Option<String>,
    options: ChatOptions,
}

impl TemplateArgs {
    pub(crate) fn read(&self, skips_reasoning: bool) -> Result<Template> {
        let source = self.chat_template_file.as_ref().map(read_text).transpose()?;
        let variables = self.chat_template_kwargs.clone().into_iter().flatten();
        let options = variables.fold(ChatOptions::default(), |options, (name, value)| options.variable(name, value));
        Ok(Template { source, options: if skips_reasoning { options.skip_reasoning() } else { options } })
    }
}

impl Template {
    pub(crate) fn exists(&self, tokenizer: &Tokenizer) -> bool {
        self.source.is_some() || tokenizer.has_chat_template()
    }

    /// As [`Tokenizer::encode_chat`].
    pub(crate) fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let mut job = tokenizer.chat_job(messages, &self.options);
        job.template = self.source.clone().or(job.template);
        Ok(tokenizer.encode_rendered(&render(&job)?)?)
    }
}

fn render(job: &ChatJob) -> Result<String> {
    let output = match run_child(job) {
        Ok(output) => output,
        Err(error) => {
            notice(format_args!(
                "the chat template runs unguarded, since no process could be started for it ({error})"
            ));
            return Ok(job.render()?);
        }
    };
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    let fault = match output.status.code() {
        Some(0) => return Ok(text),
        Some(REFUSED) => return Err(Failure::Error(text)),
        Some(code) if code == i32::from(INTERRUPTED) => return Err(Failure::Interrupted),
        Some(TIMED_OUT) => format!("ran past the limit of {} s", TIME_LIMIT.as_secs()),
        _ => format!("went past the limit of its stack or memory ({})", output.status),
    };
    Err(Failure::Error(format!("the chat template {fault}; use --chat-template-file, or a raw prompt (--raw)")))
}

fn run_child(job: &ChatJob) -> io::Result<Output> {
    let job = serde_json::to_vec(job)?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.arg("render").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    // If it ends without reading, its status says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(&job));
    child.wait_with_output()
}

/// Reads a job from standard input, and prints the result.
pub(crate) fn child() -> Result {
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let job: ChatJob = serde_json::from_slice(&input).map_err(io::Error::from)?;
    thread::Builder::new().spawn(|| {
        thread::sleep(TIME_LIMIT);
        process::exit(TIMED_OUT)
    })?;
    #[cfg(unix)]
    limit_memory(input.len() as u64);
    match job.render() {
        Ok(text) => print(text),
        Err(error) => print(error).map(|()| process::exit(REFUSED)),
    }
}

/// Linux obeys this. Elsewhere only the template's steps bound its memory.
#[cfg(unix)]
fn limit_memory(job_bytes: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    for (resource, limit) in [(Resource::Data, (192 << 20) + 16 * job_bytes), (Resource::Core, 0)] {
        let current = Some(getrlimit(resource).current.unwrap_or(limit).min(limit));
        let _ = setrlimit(resource, Rlimit { current, maximum: current });
    }
}
