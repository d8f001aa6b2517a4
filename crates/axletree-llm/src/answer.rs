//! All that is known of one answer while it is written. It needs only rows of logits, from whatever cache.

use axletree_core::Result;

use crate::errors::invalid_input;
use crate::sampler::select_best;
use crate::text::StopStrings;
use crate::{Sample, TextStream, Tokenizer};

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The model wrote a stop token, or completed its grammar.
    Finished,
    /// It wrote a [stop string](crate::Sampler::stop_string).
    StopString,
    /// It reached the [most tokens](crate::Sampler::max_tokens) allowed.
    MaxTokens,
    /// There was no room for another token.
    ContextFull,
}

/// How likely the model found a token that it wrote, before any of the sampler's settings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbability {
    /// The token.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub value: f32,
    /// The likeliest tokens in its place, each with that logarithm, likeliest first.
    pub likeliest: Vec<(u32, f32)>,
}

impl LogProbability {
    fn new(token: u32, logits: &[f32], likeliest_count: usize) -> Self {
        let mut best = Vec::new();
        select_best(logits, likeliest_count.max(1), |_| true, &mut best);
        let highest = best.first().map_or(0.0, |&(logit, _)| logit);
        let log_sum = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
        let value_of = |token: u32| logits[token as usize] - highest - log_sum;
        let likeliest = best.iter().take(likeliest_count).map(|&(_, token)| (token, value_of(token))).collect();
        LogProbability { token, value: value_of(token), likeliest }
    }
}

/// The settings of a [`Sampler`](crate::Sampler) that concern the answer, and not the choice of a token.
#[derive(Clone, Debug, Default)]
pub(crate) struct AnswerSettings {
    pub(crate) stop_strings: Vec<String>,
    pub(crate) max_tokens: Option<usize>,
    /// `None` records no log-probabilities at all.
    pub(crate) likeliest_count: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Answer<S> {
    sampler: S,
    max_tokens: Option<usize>,
    likeliest_count: Option<usize>,
    /// Whether a space at the start of the next token is the tokenizer's padding.
    drops_space: bool,
    characters: TextStream,
    stop_strings: StopStrings,
    tokens: Vec<u32>,
    log_probabilities: Vec<LogProbability>,
    ending: Option<Ending>,
}

/// What one row of logits adds to an answer.
pub(crate) struct Advance {
    /// `None` for a stop token, which is no part of the answer.
    pub(crate) token: Option<u32>,
    pub(crate) text: String,
}

impl<S: Sample> Answer<S> {
    pub(crate) fn new(tokenizer: &Tokenizer, mut sampler: S, prompt: &[u32]) -> Result<Self> {
        let follows_control = prompt.last().is_some_and(|&token| tokenizer.token_bytes(token).is_empty());
        let (mut drops_space, mut settings) =
            (follows_control && tokenizer.pads_with_space(), AnswerSettings::default());
        if let Some(sampler) = sampler.as_sampler() {
            settings = sampler.answer.clone();
            if let Some(constraint) = &sampler.constraint {
                constraint.check(tokenizer)?;
                // The grammar has the say on every byte.
                drops_space = false;
            }
        }
        let AnswerSettings { stop_strings, max_tokens, likeliest_count } = settings;
        if stop_strings.iter().any(String::is_empty) {
            return Err(invalid_input("a stop string is empty; leave it out"));
        }
        sampler.start(prompt);
        Ok(Answer {
            sampler,
            max_tokens,
            likeliest_count,
            drops_space,
            characters: TextStream::default(),
            stop_strings: StopStrings::new(stop_strings),
            tokens: Vec::new(),
            log_probabilities: Vec::new(),
            ending: (max_tokens == Some(0)).then_some(Ending::MaxTokens),
        })
    }

    /// Picks the next token. The answer must not have ended.
    pub(crate) fn advance(&mut self, tokenizer: &Tokenizer, logits: &[f32]) -> Result<Advance> {
        let (token, completes_grammar) = match self.sampler.as_sampler() {
            Some(sampler) => (sampler.try_sample(logits)?, sampler.has_completed_grammar()),
            None => (self.sampler.sample(logits), false),
        };
        if tokenizer.is_stop(token) {
            return Ok(Advance { token: None, text: self.end(Ending::Finished) });
        }
        self.tokens.push(token);
        self.log_probabilities.extend(self.likeliest_count.map(|count| LogProbability::new(token, logits, count)));

        let mut bytes = tokenizer.token_bytes(token);
        if std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let (mut text, has_stop_string) = self.stop_strings.push(self.characters.push(bytes));
        if has_stop_string {
            self.ending = Some(Ending::StopString);
        } else if completes_grammar {
            text += &self.end(Ending::Finished);
        } else if Some(self.tokens.len()) == self.max_tokens {
            text += &self.end(Ending::MaxTokens);
        }
        Ok(Advance { token: Some(token), text })
    }

    /// Ends the answer, unless it has ended, and gives the text that was held back.
    pub(crate) fn end(&mut self, ending: Ending) -> String {
        if self.ending.is_some() {
            return String::new();
        }
        self.ending = Some(ending);
        self.stop_strings.finish() + &self.characters.finish()
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        self.ending
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn log_probabilities(&self) -> &[LogProbability] {
        &self.log_probabilities
    }
}
