//! Chat templates: the Jinja programs with which models lay out a conversation.

use axletree_core::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};

use crate::errors::invalid_input;

/// A template comes from a downloaded file, so it gets a bounded number of steps.
const MAX_STEPS: u64 = 5_000_000;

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
    pub(super) fn render(&self, messages: impl Iterator<Item = Message>) -> Result<String> {
        let messages: Value = messages.map(|Message { role, content }| context! { role, content }).collect();
        let variables = context! {
            messages,
            add_generation_prompt => true,
            bos_token => self.begin.as_str(),
            eos_token => self.end.as_str(),
        };
        environment()
            .and_then(|environment| environment.render_str(&self.source, variables))
            .map_err(|error| invalid_input(format!("the model's chat template failed: {error}")))
    }
}

/// Set up as the `transformers` package does, which is what templates are written for.
fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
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
        template.render([Message::user(content)].into_iter())
    }

    #[test]
    fn python_habits_work_and_content_stays_text() {
        let source = "{{ bos_token }}\n  {% for m in messages %}\n{{ m['content'].strip() }}{% break %}{% endfor %}";
        assert_eq!(render(source, " {{ 1 + 1 }} <b> ").unwrap(), "<s>\n{{ 1 + 1 }} <b>");
    }

    #[test]
    fn the_date_can_be_asked_for() {
        assert!(render("{{ strftime_now('%Y') }}", "").unwrap().parse::<u32>().unwrap() > 2020);
    }

    #[test]
    fn a_refusal_and_an_endless_loop_are_errors() {
        assert!(render("{{ raise_exception('no users') }}", "").unwrap_err().to_string().contains("no users"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{{ b }}{% endfor %}{% endfor %}";
        assert!(render(endless, "").unwrap_err().to_string().contains("fuel"));
    }
}
