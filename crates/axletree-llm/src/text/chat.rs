//! Chat templates: the Jinja programs with which models lay out a conversation.

use std::io::Cursor;
use std::sync::LazyLock;

use axletree_core::Result;
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};

use crate::errors::{invalid_input, invalid_model};

/// A template comes from a downloaded file, so it gets a bounded number of steps.
const MAX_STEPS: u64 = 5_000_000;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// What it may write besides each message twice.
const MAX_ADDED_BYTES: usize = 1 << 20;

/// `{% generation %}` and its end mark the model's words for training. Like `with`, they only render their body.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]? *(?:end)?)generation( *[-+]?%\})").expect("the pattern is valid"));

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) role: &'static str,
    pub(super) content: String,
}

impl Message {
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
        Message { role: "assistant", content: content.into() }
    }
}

pub(super) struct ChatTemplate {
    pub(super) source: String,
    pub(super) begin: String,
    pub(super) end: String,
}

impl ChatTemplate {
    /// The conversation, followed by the start of the model's next turn.
    pub(super) fn render(&self, messages: Vec<Message>) -> Result<String> {
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(invalid_model(format!(
                "the chat template is longer than the limit of {MAX_SOURCE_BYTES} bytes"
            )));
        }
        let limit = MAX_ADDED_BYTES + 2 * messages.iter().map(|message| message.content.len()).sum::<usize>();
        let variables = context! {
            messages => Value::from_iter(messages.into_iter().map(|Message { role, content }| context! { role, content })),
            // Templates tell none from undefined.
            tools => (),
            documents => (),
            add_generation_prompt => true,
            bos_token => self.begin.as_str(),
            eos_token => self.end.as_str(),
        };
        let source = GENERATION_TAG.replace_all(&self.source, "${1}with${2}");
        let mut text = Cursor::new(vec![0; limit].into_boxed_slice());
        environment()
            .and_then(|environment| {
                environment.template_from_str(&source)?.render_captured_to(variables, &mut text).map(drop)
            })
            .map_err(|error| match error.kind() {
                ErrorKind::WriteFailure => {
                    invalid_model(format!("the chat template wrote past the limit of {limit} bytes"))
                }
                ErrorKind::OutOfFuel => {
                    invalid_model(format!("the chat template ran past the limit of {MAX_STEPS} steps"))
                }
                _ => {
                    invalid_input(format!("the model's chat template failed: {error}; a raw prompt (--raw) avoids it"))
                }
            })?;
        Ok(String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]).into_owned())
    }
}

/// Set up as the `transformers` package does, which is what templates are written for.
fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // Python cannot iterate over none, and Qwen3-Coder's template relies on that.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now())
            .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let template = ChatTemplate { source: source.into(), begin: "<s>".into(), end: "</s>".into() };
        template.render(vec![Message::user(content)])
    }

    #[test]
    fn python_habits_work_and_content_stays_text() {
        let source = "{{ bos_token }}\n  {% for m in messages %}\n{{ m['content'].strip() }}{% break %}{% endfor %}";
        assert_eq!(render(source, " {{ 1 + 1 }} <b> ").unwrap(), "<s>\n{{ 1 + 1 }} <b>");
    }

    #[test]
    fn training_marks_render_their_body_and_there_are_no_tools() {
        let source = "a {%- generation -%} b {% endgeneration %}\n{{ tools is none }}";
        assert_eq!(render(source, "").unwrap().to_lowercase(), "ab true");
    }

    #[test]
    fn the_date_can_be_asked_for() {
        assert!(render("{{ strftime_now('%Y') }}", "").unwrap().parse::<u32>().unwrap() > 2020);
    }

    #[test]
    fn a_refusal_and_an_endless_loop_are_errors() {
        assert!(render("{{ raise_exception('no users') }}", "").unwrap_err().to_string().contains("no users"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless, "").unwrap_err().to_string().contains("5000000 steps"));
        assert!(render("{{ 'x' * 2000000 }}", "").unwrap_err().to_string().contains("1048576 bytes"));
    }
}
