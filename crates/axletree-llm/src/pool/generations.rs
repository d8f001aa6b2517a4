//! Generates many answers at once.

use std::collections::{BTreeMap, VecDeque};

use axletree_core::Result;

use super::{Pool, Sequence};
use crate::answer::{Advance, Answer};
use crate::generation::chat_options;
use crate::{Ending, LogProbability, Message, Sample, Sampler};

/// The text of many answers, which a [`Pool`] computes together. Each item is what one token adds to one of them.
///
/// Answers can be added and cancelled between items. It yields nothing once all have ended. After an error from a
/// step it can be asked again, while an answer whose own logits or grammar failed is dropped.
#[derive(Debug)]
pub struct Generations<S = Sampler> {
    pool: Pool,
    answers: BTreeMap<Sequence, Answer<S>>,
    /// Those that have logits or have ended, and have not been yielded since.
    due: VecDeque<Sequence>,
}

/// What one token adds to one answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Whose it is.
    pub sequence: Sequence,
    /// It may be empty.
    pub text: String,
    /// `None` if the answer ended in its place.
    pub token: Option<u32>,
    /// If the sampler [asks for them](Sampler::log_probabilities).
    pub log_probability: Option<LogProbability>,
    /// Set in an answer's last piece.
    pub ending: Option<Ending>,
}

impl Pool {
    /// Generates text in this pool. Sequences that it holds stay, as prefixes for the answers to share.
    pub fn generations<S: Sample>(self) -> Generations<S> {
        Generations { pool: self, answers: BTreeMap::new(), due: VecDeque::new() }
    }
}

impl<S: Sample> Generations<S> {
    /// Starts to continue `prompt`.
    pub fn generate(&mut self, prompt: &[u32], sampler: S) -> Result<Sequence> {
        let answer = Answer::new(self.pool.model().tokenizer()?, sampler, prompt)?;
        let sequence = self.pool.add(prompt)?;
        self.due.extend(answer.ending().map(|_| sequence));
        self.answers.insert(sequence, answer);
        Ok(sequence)
    }

    /// Starts the model's next turn in a conversation, as [`Context::reply`](crate::Context::reply) does.
    pub fn reply(&mut self, messages: &[Message], mut sampler: S) -> Result<Sequence> {
        let prompt = self.pool.model().tokenizer()?.encode_chat_with(messages, &chat_options(&mut sampler))?;
        self.generate(&prompt, sampler)
    }

    /// Drops an answer, of which no more is yielded. The others go on.
    pub fn cancel(&mut self, sequence: Sequence) {
        self.answers.remove(&sequence);
        self.pool.remove(sequence);
    }

    fn advance(&mut self, sequence: Sequence) -> Result<Option<Piece>> {
        let Some(answer) = self.answers.get_mut(&sequence) else { return Ok(None) };
        let Advance { token, mut text } = match answer.ending() {
            Some(_) => Advance { token: None, text: String::new() },
            None => answer.advance(self.pool.model().tokenizer()?, self.pool.logits(sequence)?)?,
        };
        if self.pool.tokens(sequence)?.len() == self.pool.model().placement().context_len() {
            text += &answer.end(Ending::ContextFull);
        }
        let (ending, log_probability) = (answer.ending(), token.and(answer.log_probabilities().last()).cloned());
        match token {
            Some(token) if ending.is_none() => self.pool.push(sequence, &[token])?,
            _ => self.cancel(sequence),
        }
        Ok(Some(Piece { sequence, text, token, log_probability, ending }))
    }
}

impl<S: Sample> Iterator for Generations<S> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        while !self.answers.is_empty() {
            let Some(sequence) = self.due.pop_front() else {
                match self.pool.step() {
                    Ok(ready) => self.due.extend(ready),
                    Err(error) => return Some(Err(error)),
                }
                continue;
            };
            if let Some(item) = self.advance(sequence).inspect_err(|_| self.cancel(sequence)).transpose() {
                return Some(item);
            }
        }
        None
    }
}
