//! Chat templates: the Jinja programs with which models lay out a conversation.
//!
//! They are written for `transformers`, so the modules here make MiniJinja behave as Python's Jinja does there.

mod arguments;
mod filters;
mod json;
mod methods;
mod python;

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use axletree_core::{Error, Result};
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, ErrorKind, Value, context};
use serde::{Deserialize, Serialize};

use crate::errors::{invalid_input, invalid_model, unsupported};

/// A template comes from a downloaded file, so it gets a bounded number of steps.
const MAX_STEPS: u64 = 5_000_000;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// What it may write besides each message twice.
const MAX_ADDED_BYTES: usize = 1 << 20;

/// `{% generation %}` and its end mark the model's words for training. Like `with`, they only render their body.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid"));

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) role: &'static str,
    pub(super) content: String,
}

impl Message {
    pub(super) const ASSISTANT: &str = "assistant";

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Message { role: "system", content: content.into() }
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Message { role: "user", content: content.into() }
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Message { role: Self::ASSISTANT, content: content.into() }
    }
}

/// A template with all that it needs, which can be sent to another process. This serves the `axletree` command.
#[derive(Debug, Deserialize, Serialize)]
pub struct ChatJob {
    /// The template's source.
    pub template: Option<String>,
    /// Its variables, beside the messages.
    pub variables: serde_json::Map<String, serde_json::Value>,
    /// Each role and content.
    messages: Vec<(String, String)>,
}

impl ChatJob {
    pub(super) fn new(
        template: Option<String>,
        messages: Vec<(String, String)>,
        named_tokens: &[(String, String)],
    ) -> Self {
        // The first of a name wins.
        let tokens = named_tokens.iter().rev().map(|(name, text)| (&**name, text.as_str().into()));
        // Templates tell none from undefined.
        let settings = [("tools", ().into()), ("documents", ().into()), ("add_generation_prompt", true.into())];
        let variables = tokens.chain(settings).map(|(name, value)| (name.to_owned(), value)).collect();
        ChatJob { template, variables, messages }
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
        let messages =
            self.messages.iter().map(|(role, content)| context! { role => role.as_str(), content => content.as_str() });
        let variables = self.variables.iter().map(|(name, value)| (&**name, json::to_value(value)));
        let variables = Value::from_pairs(variables.chain([("messages", messages.collect())]));

        let limit = MAX_ADDED_BYTES + 2 * self.messages.iter().map(|(_, content)| content.len()).sum::<usize>();
        let mut text = Cursor::new(vec![0; limit].into_boxed_slice());
        let render = || environment()?.template_from_str(&source)?.render_captured_to(variables, &mut text).map(drop);
        match catch_unwind(AssertUnwindSafe(render)).map_err(|_| failed("it asks for something impossible"))? {
            Ok(()) => Ok(String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]).into_owned()),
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
        ChatJob::new(Some(source.into()), vec![("user".into(), content.into())], &named_tokens).render()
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
