//! Generates text, one token at a time.

use axletree_core::Result;

use crate::answer::{Advance, Answer};
use crate::{ChatOptions, Context, Ending, LogProbability, Message, Sample};

/// The text that a model writes. Each item is what one token adds, which may be nothing.
///
/// It ends at a stop token, which it does not yield, at an error, or for another [`Ending`]. Until then, nothing else
/// can change its context:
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
    answer: Answer<S>,
    has_failed: bool,
    computed_prompt_len: usize,
}

impl Context {
    /// Continues `prompt`, which replaces what the context held. The start that both share is not computed again.
    pub fn generate<S: Sample>(&mut self, prompt: &[u32], sampler: S) -> Result<Generation<'_, S>> {
        let answer = Answer::new(self.model().tokenizer()?, sampler, prompt)?;
        let shared = self.tokens().iter().zip(prompt).take_while(|(old, new)| old == new).count();
        let kept = shared.min(prompt.len().saturating_sub(1));
        self.truncate(kept);
        self.advance(&prompt[kept..])?;
        Ok(Generation { context: self, answer, has_failed: false, computed_prompt_len: prompt.len() - kept })
    }

    /// Writes the model's next turn in a conversation. With a grammar, it [skips](ChatOptions::skip_reasoning) reasoning.
    pub fn reply<S: Sample>(&mut self, messages: &[Message], mut sampler: S) -> Result<Generation<'_, S>> {
        let prompt = self.model().tokenizer()?.encode_chat_with(messages, &chat_options(&mut sampler))?;
        self.generate(&prompt, sampler)
    }
}

/// How a conversation is laid out for `sampler`, unless the caller says otherwise.
pub(crate) fn chat_options(sampler: &mut impl Sample) -> ChatOptions {
    let has_grammar = sampler.as_sampler().is_some_and(|sampler| sampler.constraint.is_some());
    if has_grammar { ChatOptions::default().skip_reasoning() } else { ChatOptions::default() }
}

impl<S: Sample> Generation<'_, S> {
    /// How many tokens of the prompt the context did not hold already.
    pub fn computed_prompt_len(&self) -> usize {
        self.computed_prompt_len
    }

    /// Whether it ended for lack of room, rather than because the model had finished.
    pub fn filled_context(&self) -> bool {
        self.ending() == Some(Ending::ContextFull)
    }

    /// Why it ended. `None` while it goes on, and after an error.
    pub fn ending(&self) -> Option<Ending> {
        self.answer.ending()
    }

    /// The tokens that it has written.
    pub fn tokens(&self) -> &[u32] {
        self.answer.tokens()
    }

    /// One for each of those tokens, if the sampler [asks](crate::Sampler::log_probabilities) for them.
    pub fn log_probabilities(&self) -> &[LogProbability] {
        self.answer.log_probabilities()
    }

    fn step(&mut self) -> Result<Advance> {
        // A token is run only once another is asked for.
        if let Some(&token) = self.answer.tokens().last() {
            if self.context.tokens().len() >= self.context.capacity() {
                return Ok(Advance { token: None, text: self.answer.end(Ending::ContextFull) });
            }
            self.context.advance(&[token])?;
        }
        self.answer.advance(self.context.model().tokenizer()?, self.context.last_logits()?)
    }
}

impl<S: Sample> Iterator for Generation<'_, S> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        if self.has_failed || self.ending().is_some() {
            return None;
        }
        let step = self.step().inspect_err(|_| self.has_failed = true);
        step.map(|Advance { token, text }| (token.is_some() || !text.is_empty()).then_some(text)).transpose()
    }
}
