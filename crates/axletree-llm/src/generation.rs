//! Generates text, one token at a time.

use axletree_core::Result;

use crate::{Context, Message, Sample, TextStream};

/// The text that a model writes. Each item is what one token adds, which may be nothing; `take` limits the tokens.
///
/// It ends at a stop token, which it does not yield, at an error, or when the context is full. Until then, nothing
/// else can change its context:
///
/// ```compile_fail,E0499
/// fn misuse(context: &mut axletree_llm::Context) -> axletree_core::Result<usize> {
///     let generation = context.generate(&[1], axletree_llm::Sampler::greedy())?;
///     context.truncate(0);
///     Ok(generation.count())
/// }
/// ```
#[derive(Debug)]
pub struct Generation<'c, S> {
    context: &'c mut Context,
    sampler: S,
    text: TextStream,
    state: State,
    drops_space: bool,
    computed_prompt_len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    HasLogits,
    /// This token has been yielded, but is run only when another is asked for.
    Pending(u32),
    Ended,
    ContextFull,
}

impl Context {
    /// Continues `prompt`, which replaces what the context held. The start that both share is not computed again.
    pub fn generate<S: Sample>(&mut self, prompt: &[u32], mut sampler: S) -> Result<Generation<'_, S>> {
        let tokenizer = self.model().tokenizer()?;
        let follows_control = prompt.last().is_some_and(|&token| tokenizer.token_bytes(token).is_empty());
        let drops_space = follows_control && tokenizer.pads_with_space();
        let shared = self.tokens().iter().zip(prompt).take_while(|(old, new)| old == new).count();
        let kept = shared.min(prompt.len().saturating_sub(1));
        self.truncate(kept);
        self.advance(&prompt[kept..])?;
        sampler.start(prompt);
        Ok(Generation {
            context: self,
            sampler,
            text: TextStream::default(),
            state: State::HasLogits,
            drops_space,
            computed_prompt_len: prompt.len() - kept,
        })
    }

    /// Writes the model's next turn in a conversation.
    pub fn reply<S: Sample>(&mut self, messages: &[Message], sampler: S) -> Result<Generation<'_, S>> {
        let prompt = self.model().tokenizer()?.encode_chat(messages)?;
        self.generate(&prompt, sampler)
    }
}

impl<S: Sample> Generation<'_, S> {
    /// How many tokens of the prompt the context did not hold already.
    pub fn computed_prompt_len(&self) -> usize {
        self.computed_prompt_len
    }

    /// Whether it ended for lack of room, rather than because the model had finished.
    pub fn filled_context(&self) -> bool {
        self.state == State::ContextFull
    }

    fn step(&mut self) -> Result<Option<String>> {
        match std::mem::replace(&mut self.state, State::Ended) {
            State::HasLogits => {}
            State::Pending(token) if self.context.tokens().len() < self.context.capacity() => {
                self.context.advance(&[token])?;
            }
            State::Pending(_) | State::ContextFull => {
                self.state = State::ContextFull;
                return Ok(self.rest());
            }
            State::Ended => return Ok(None),
        }
        let token = self.sampler.sample(self.context.last_logits()?);
        let tokenizer = self.context.model().tokenizer()?;
        if tokenizer.is_stop(token) {
            return Ok(self.rest());
        }
        let mut bytes = tokenizer.token_bytes(token);
        if std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.state = State::Pending(token);
        Ok(Some(self.text.push(bytes)))
    }

    fn rest(&mut self) -> Option<String> {
        Some(self.text.finish()).filter(|rest| !rest.is_empty())
    }
}

impl<S: Sample> Iterator for Generation<'_, S> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.step().transpose()
    }
}
