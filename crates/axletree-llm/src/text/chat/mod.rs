//! Chat templates: the Jinja programs with which models lay out a conversation.
//!
//! They are written for `transformers`, so the modules here make MiniJinja behave as Python's Jinja does there.

mod arguments;
mod filters;
mod json;
mod message;
mod methods;
mod python;

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use axletree_core::{Error, Result};
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, ErrorKind, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

pub use self::message::{ChatOptions, Message};
use crate::errors::{invalid_input, invalid_model, unsupported};

/// A template comes from a downloaded file, so it gets a bounded number of steps.
const MAX_STEPS: u64 = 5_000_000;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// What it may write besides the user's text twice.
const MAX_ADDED_BYTES: usize = 1 << 20;
/// The variables that hold data, rather than settings.
const DATA: [&str; 2] = ["tools", "documents"];
/// In the Harmony format of gpt-oss, this channel holds the answer and others the reasoning.
const FINAL_CHANNEL: &str = "<|channel|>final";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";

/// `{% generation %}` and its end mark the model's words for training. Like `with`, they only render their body.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid"));

/// A template with all that it needs, which can be sent to another process. This serves the `axletree` command.
#[derive(Debug, Deserialize, Serialize)]
pub struct ChatJob {
    /// The template's source.
    pub template: Option<String>,
    /// Its variables, the messages among them.
    variables: Map<String, Json>,
    closes_reasoning: bool,
    started_answer: String,
    /// Of the strings in the messages and the data.
    text_bytes: usize,
}

impl ChatJob {
    /// `hide` disguises the control tokens in a text, and is told whether the model wrote it.
    pub(super) fn new(
        template: Option<&str>,
        named_tokens: &[(String, String)],
        messages: &[Message],
        options: &ChatOptions,
        hide: impl Fn(&str, bool) -> String,
    ) -> Self {
        let mut text_bytes = 0;
        let mut hide = |text: &str, is_answer| {
            let hidden = hide(text, is_answer);
            text_bytes += hidden.len();
            hidden
        };
        // The first of a name wins.
        let mut variables =
            Map::from_iter(named_tokens.iter().rev().map(|(name, text)| (name.clone(), text.as_str().into())));
        // Templates tell none from undefined.
        variables.extend(DATA.map(|name| (name.into(), Json::Null)));
        variables.insert("add_generation_prompt".into(), true.into());
        for (name, value) in &options.variables {
            let is_data = DATA.contains(&name.as_str());
            variables.insert(
                name.clone(),
                if is_data { map_strings(value, &mut |text| hide(text, false)) } else { value.clone() },
            );
        }
        let closes_reasoning =
            options.skips_reasoning && *variables.entry("enable_thinking").or_insert(false.into()) != true;
        let has_channels = template.is_some_and(|source| source.contains(FINAL_CHANNEL));
        let messages = messages.iter().map(|message| {
            let is_answer = message.role() == Message::ASSISTANT;
            let content = if is_answer && has_channels { final_channel(message.content()) } else { message.content() };
            let mut entries = serde_json::json!({"role": message.role(), "content": hide(content, is_answer)});
            for (name, value) in &message.fields {
                entries[name] = map_strings(value, &mut |text| hide(text, false));
            }
            entries
        });
        variables.insert("messages".into(), messages.collect());
        let mut started_answer = hide(&options.started_answer, true);
        if has_channels && (closes_reasoning || !started_answer.is_empty()) && !started_answer.contains(CHANNEL) {
            started_answer = [FINAL_CHANNEL, MESSAGE, &started_answer].concat();
        }
        ChatJob { template: template.map(String::from), variables, closes_reasoning, started_answer, text_bytes }
    }

    /// The conversation, followed by the start of the model's next turn.
    pub fn render(&self) -> Result<String> {
        let source = (self.template.as_ref())
            .ok_or_else(|| unsupported("the model has no chat template; give it a raw prompt (--raw)"))?;
        if source.len() > MAX_SOURCE_BYTES {
            return Err(invalid_model(format!(
                "the chat template is longer than the limit of {MAX_SOURCE_BYTES} bytes"
            )));
        }
        // Jinja reads every line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = GENERATION_TAG.replace_all(&source, "${1}with${2}");
        let variables = Value::from_pairs(self.variables.iter().map(|(name, value)| (&**name, json::to_value(value))));

        let limit = MAX_ADDED_BYTES + 2 * self.text_bytes;
        let mut text = Cursor::new(vec![0; limit].into_boxed_slice());
        let render = || environment()?.template_from_str(&source)?.render_captured_to(variables, &mut text).map(drop);
        match catch_unwind(AssertUnwindSafe(render)).map_err(|_| failed("it asks for something impossible"))? {
            Ok(()) => {
                let text = String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]);
                let must_close = self.closes_reasoning && text.trim_end().ends_with("<think>");
                Ok([&*text, if must_close { "\n</think>\n\n" } else { "" }, &self.started_answer].concat())
            }
            Err(error) => Err(match error.kind() {
                ErrorKind::WriteFailure => {
                    invalid_model(format!("the chat template wrote past the limit of {limit} bytes"))
                }
                ErrorKind::OutOfFuel => {
                    invalid_model(format!("the chat template ran past the limit of {MAX_STEPS} steps"))
                }
                _ => failed(error),
            }),
        }
    }
}

/// Changes every string, keys too.
fn map_strings(value: &Json, change: &mut impl FnMut(&str) -> String) -> Json {
    match value {
        Json::String(text) => change(text).into(),
        Json::Array(items) => items.iter().map(|item| map_strings(item, change)).collect(),
        Json::Object(entries) => entries.iter().map(|(key, value)| (change(key), map_strings(value, change))).collect(),
        other => other.clone(),
    }
}

/// A Harmony template refuses an earlier answer as the model wrote it, and takes only this part.
fn final_channel(answer: &str) -> &str {
    match answer.rsplit_once(FINAL_CHANNEL) {
        Some((_, rest)) => rest.split_once(MESSAGE).map_or("", |(_, text)| text),
        None if answer.starts_with(CHANNEL) => "",
        None => answer,
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    invalid_input(format!("the model's chat template failed: {cause}; a raw prompt (--raw) avoids it"))
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
    environment.set_unknown_method_callback(methods::call);
    filters::add_to(&mut environment);

    // Python cannot iterate over none, and Qwen3-Coder's template relies on that.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_test("callable", |value: &Value| {
        value.kind() == ValueKind::Plain || value.get_attr("arguments").is_ok_and(|list| list.kind() == ValueKind::Seq)
    });
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(arguments::invalid(message)));
    environment.add_function("strftime_now", |format: String| {
        use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        BrokenDownTime::from(jiff::Zoned::now().datetime())
            .to_string_with_config(&config, format)
            .map_err(arguments::invalid)
    });
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let named_tokens = [("bos_token".into(), "<s>".into())];
        ChatJob::new(Some(source), &named_tokens, &[Message::user(content)], &ChatOptions::default(), |text, _| {
            text.into()
        })
        .render()
    }

    #[test]
    fn python_habits_work_and_content_stays_text() {
        let source = "{{ bos_token }}\r\n  {% for m in messages %}\n{{ m['content'].strip() }}{% break %}{% endfor %}";
        assert_eq!(render(source, " {{ 1 + 1 }} <b> ").unwrap(), "<s>\n{{ 1 + 1 }} <b>");
    }

    #[test]
    fn training_marks_render_their_body_and_there_are_no_tools() {
        let source = "a {%- generation -%} b {% endgeneration %}\n{{ tools is none }}";
        assert_eq!(render(source, "").unwrap(), "ab True");
    }

    #[test]
    fn json_is_as_transformers_writes_it() {
        let source = "{{ messages | tojson }} {{ {'b': [1.0], 'a': 'é'} | tojson(true, 1, sort_keys=true) }}";
        let expected = "[{\"role\": \"user\", \"content\": \"<é'>\"}] {\n \"a\": \"\\u00e9\",\n \"b\": [\n  1.0\n ]\n}";
        assert_eq!(render(source, "<é'>").unwrap(), expected);
    }

    #[test]
    fn the_date_can_be_asked_for() {
        assert!(render("{{ strftime_now('%Y') }}", "").unwrap().parse::<u32>().unwrap() > 2020);
    }

    #[test]
    fn a_template_that_refuses_or_runs_wild_is_an_error() {
        let cases = [
            ("{{ raise_exception('no users') }}", "no users"),
            ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "5000000 steps"),
            ("{{ 'x' * 2000000 }}", "1048576 bytes"),
            ("{{ 'x' | center(9999999999) }}", "5000000 steps"),
            ("{% for a in [1] %}{{ loop.cycle() }}{% endfor %}", "impossible"),
            ("{% set n = namespace() %}{% set n.s = n %}{{ n }}", "nests deeper"),
            ("{% set n = namespace() %}{% set n.s = n %}{{ n | tojson }}", "nests deeper"),
        ];
        for (source, cause) in cases {
            let message = render(source, "").unwrap_err().to_string();
            assert!(message.contains(cause), "{source}: {message}");
        }
    }
}
