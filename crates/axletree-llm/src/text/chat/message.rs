//! What a chat template is given: the messages, and the options beside them.

use serde_json::{Map, Value};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
    pub(super) fields: Map<String, Value>,
}

impl Message {
    pub(super) const ASSISTANT: &str = "assistant";

    fn new(role: &'static str, content: impl Into<String>) -> Self {
        Message { role, content: content.into(), fields: Map::new() }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Message::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Message::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Message::new(Self::ASSISTANT, content)
    }

    /// What a tool that the model called gave back.
    pub fn tool(content: impl Into<String>) -> Self {
        Message::new("tool", content)
    }

    /// Adds another key for the template to read, as in `transformers`: `tool_calls`, `tool_call_id` or
    /// `reasoning_content`, say. Its strings stay text, as the content does.
    #[must_use]
    pub fn field(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.fields.insert(name.into(), value.into());
        self
    }

    /// `system`, `user`, `assistant` or `tool`.
    pub fn role(&self) -> &str {
        self.role
    }

    /// What it says.
    pub fn content(&self) -> &str {
        &self.content
    }
}

/// What [`Tokenizer::encode_chat_with`](crate::Tokenizer::encode_chat_with) gives the template beside the messages.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    pub(super) variables: Map<String, Value>,
    pub(super) started_answer: String,
    pub(super) skips_reasoning: bool,
}

impl ChatOptions {
    /// The tools that the model may call, each as `{"type": "function", "function": {"name", "description",
    /// "parameters"}}`. A template that knows no tools ignores them.
    #[must_use]
    pub fn tools(self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.variable("tools", Value::from_iter(tools))
    }

    /// Sets one of the template's variables, such as `enable_thinking`. In `tools` and `documents`, the spelling of a
    /// control token stays text. In the others it is that token.
    #[must_use]
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Makes a reasoning model go straight to its answer, which is where a [`Grammar`](crate::Grammar) belongs.
    ///
    /// It sets `enable_thinking` to false, closes a `<think>` that the template leaves open, and opens gpt-oss's final
    /// channel. It does nothing if you set `enable_thinking` to true.
    #[must_use]
    pub fn skip_reasoning(self) -> Self {
        ChatOptions { skips_reasoning: true, ..self }
    }

    /// Puts the first words into the model's mouth. They end the prompt, so a generation gives only what follows.
    #[must_use]
    pub fn started_answer(self, text: impl Into<String>) -> Self {
        ChatOptions { started_answer: text.into(), ..self }
    }
}
