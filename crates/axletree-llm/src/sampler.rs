//! Picks the next token from a row of logits.

use std::collections::VecDeque;

use axletree_core::Result;

use crate::Grammar;
use crate::answer::AnswerSettings;
use crate::errors::invalid_input;
use crate::grammar::Constraint;

/// Above this, trying tokens one by one against a grammar costs more than its mask.
const MAX_TRIED_TOP_K: usize = 256;

/// Anything that picks a token from logits. A closure `FnMut(&[f32]) -> u32` does.
pub trait Sample {
    /// The next token, as an index into `logits`.
    fn sample(&mut self, logits: &[f32]) -> u32;

    /// Told the whole prompt before a generation, for samplers that look back.
    fn start(&mut self, prompt: &[u32]) {
        let _ = prompt;
    }

    /// Lets a generation see a [`Sampler`]'s settings and errors.
    #[doc(hidden)]
    fn as_sampler(&mut self) -> Option<&mut Sampler> {
        None
    }
}

impl<F: FnMut(&[f32]) -> u32> Sample for F {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        self(logits)
    }
}

/// Draws a token at random, after applying the biases and penalties, and narrowing the choice by the grammar, top-k,
/// top-p and min-p, in that order.
///
/// It also tells a generation when to stop, and what to record. A clone makes the same draws until it gets another seed.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    repeat_last_n: usize,
    biases: Vec<(u32, f32)>,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) answer: AnswerSettings,
    /// The last tokens, if there is a penalty.
    recent: VecDeque<u32>,
    random: fastrand::Rng,
    /// Pairs of logit and token. These three are kept between calls to save allocating.
    candidates: Vec<(f32, u32)>,
    adjusted: Vec<f32>,
    sorted_recent: Vec<u32>,
}

// llguidance's trait objects would take these away. Its matcher turns a panic into an error.
impl std::panic::UnwindSafe for Sampler {}
impl std::panic::RefUnwindSafe for Sampler {}

impl Default for Sampler {
    /// Temperature 0.8, top-k 40, top-p 0.95, min-p 0.05, no penalty, and a random seed.
    /// [`ModelFile::sampler`](crate::ModelFile::sampler) gives a model's own settings.
    fn default() -> Self {
        Sampler {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_last_n: 64,
            biases: Vec::new(),
            constraint: None,
            answer: AnswerSettings::default(),
            recent: VecDeque::new(),
            random: fastrand::Rng::new(),
            adjusted: Vec::new(),
            sorted_recent: Vec::new(),
            candidates: Vec::new(),
        }
    }
}

impl Sampler {
    /// Always picks the likeliest token.
    pub fn greedy() -> Self {
        Sampler::default().temperature(0.0)
    }

    /// Higher is more varied; 0 always picks the likeliest token.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Sampler { temperature, ..self }
    }

    /// Keeps this many of the likeliest tokens; 0 keeps all.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Sampler { top_k, ..self }
    }

    /// Keeps the fewest tokens whose probabilities add up to this; 1 keeps all.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Sampler { top_p, ..self }
    }

    /// Drops tokens less likely than this fraction of the likeliest; 0 keeps all.
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Sampler { min_p, ..self }
    }

    /// Divides the positive logits of recent tokens by this, and multiplies the negative ones; 1 changes nothing.
    #[must_use]
    pub fn repeat_penalty(self, repeat_penalty: f32) -> Self {
        Sampler { repeat_penalty, ..self }
    }

    /// Subtracts this from the logits of recent tokens.
    #[must_use]
    pub fn presence_penalty(self, presence_penalty: f32) -> Self {
        Sampler { presence_penalty, ..self }
    }

    /// Subtracts this from the logit of a recent token for each time that it occurred.
    #[must_use]
    pub fn frequency_penalty(self, frequency_penalty: f32) -> Self {
        Sampler { frequency_penalty, ..self }
    }

    /// How many of the last tokens, the prompt's included, are recent. The default is 64.
    #[must_use]
    pub fn repeat_last_n(self, repeat_last_n: usize) -> Self {
        Sampler { repeat_last_n, ..self }
    }

    /// Makes the draws repeatable.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Sampler { random: fastrand::Rng::with_seed(seed), ..self }
    }

    /// Adds `bias` to the logit of `token`; minus infinity forbids it. Call this once for each token.
    #[must_use]
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.biases.push((token, bias));
        self
    }

    /// Picks only tokens that keep the answer within `grammar`, and ends it only where the grammar may end.
    ///
    /// If no token is left to pick, a generation gives an error, and [`Sample::sample`] a stop token.
    #[must_use]
    pub fn grammar(self, grammar: Grammar) -> Self {
        Sampler { constraint: Some(Constraint::new(grammar)), ..self }
    }

    /// Ends a generation just before this text. Call this once for each such string.
    #[must_use]
    pub fn stop_string(mut self, text: impl Into<String>) -> Self {
        self.answer.stop_strings.push(text.into());
        self
    }

    /// Ends a generation after this many tokens. Unlike `take`, it gives the text that was being held back: part of a
    /// character or of a stop string.
    #[must_use]
    pub fn max_tokens(mut self, count: usize) -> Self {
        self.answer.max_tokens = Some(count);
        self
    }

    /// Makes a generation record each token's [`LogProbability`](crate::LogProbability), with those of the
    /// `likeliest_count` likeliest tokens in its place.
    #[must_use]
    pub fn log_probabilities(mut self, likeliest_count: usize) -> Self {
        self.answer.likeliest_count = Some(likeliest_count);
        self
    }

    fn remember(&mut self, tokens: &[u32]) {
        if (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0) {
            self.recent.extend(tokens);
            self.recent.drain(..self.recent.len().saturating_sub(self.repeat_last_n));
        }
    }

    /// Applies the biases and then the penalties, as llama.cpp does.
    fn adjust(&mut self, logits: &mut [f32]) {
        for &(token, bias) in &self.biases {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        self.sorted_recent.clear();
        self.sorted_recent.extend(&self.recent);
        self.sorted_recent.sort_unstable();
        for repeats in self.sorted_recent.chunk_by(u32::eq) {
            let Some(logit) = logits.get_mut(repeats[0] as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / self.repeat_penalty } else { *logit * self.repeat_penalty };
            *logit -= self.presence_penalty + self.frequency_penalty * repeats.len() as f32;
        }
    }
}

/// Leaves the `count` highest logits of the allowed tokens in `best`, highest first.
pub(crate) fn select_best(logits: &[f32], count: usize, allows: impl Fn(u32) -> bool, best: &mut Vec<(f32, u32)>) {
    let best_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    let mut threshold = f32::NEG_INFINITY;
    best.clear();
    for (&logit, token) in logits.iter().zip(0..) {
        if logit > threshold && allows(token) {
            best.push((logit, token));
            if best.len() == count.saturating_mul(2) {
                threshold = best.select_nth_unstable_by(count - 1, best_first).1.0;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(best_first);
    best.truncate(count);
}

/// One sampler can serve several generations, which then continue its random sequence.
impl Sample for &mut Sampler {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        Sampler::sample(self, logits)
    }

    fn start(&mut self, prompt: &[u32]) {
        Sampler::start(self, prompt);
    }

    fn as_sampler(&mut self) -> Option<&mut Sampler> {
        Some(self)
    }
}

impl Sample for Sampler {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        self.pick(logits).unwrap_or_else(|_| self.constraint.as_ref().and_then(Constraint::stop_token).unwrap_or(0))
    }

    fn start(&mut self, prompt: &[u32]) {
        self.constraint.iter_mut().for_each(Constraint::restart);
        self.recent.clear();
        self.remember(prompt);
    }

    fn as_sampler(&mut self) -> Option<&mut Sampler> {
        Some(self)
    }
}

impl Sampler {
    pub(crate) fn try_sample(&mut self, logits: &[f32]) -> Result<u32> {
        if let Some((token, _)) = self.biases.iter().find(|&&(token, _)| token as usize >= logits.len()) {
            let len = logits.len();
            return Err(invalid_input(format!("a logit bias is for token {token}, outside the vocabulary of {len}")));
        }
        self.pick(logits)
    }

    pub(crate) fn has_completed_grammar(&self) -> bool {
        self.constraint.as_ref().is_some_and(Constraint::is_complete)
    }

    fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        if self.recent.is_empty() && self.biases.is_empty() {
            self.find_candidates(logits)?;
        } else {
            let mut adjusted = std::mem::take(&mut self.adjusted);
            logits.clone_into(&mut adjusted);
            self.adjust(&mut adjusted);
            self.find_candidates(&adjusted)?;
            self.adjusted = adjusted;
        }
        let token =
            self.draw().ok_or_else(|| invalid_input("the logit biases forbid every token that could come next"))?;
        self.constraint.iter_mut().try_for_each(|constraint| constraint.accept(token))?;
        self.remember(&[token]);
        Ok(token)
    }

    /// The top-k of the tokens that the grammar allows.
    fn find_candidates(&mut self, logits: &[f32]) -> Result<()> {
        let count = match self.top_k {
            _ if self.temperature <= 0.0 => 1,
            0 => usize::MAX,
            top_k => top_k,
        };
        let Sampler { constraint, candidates, .. } = self;
        let Some(constraint) = constraint else {
            select_best(logits, count, |_| true, candidates);
            return Ok(());
        };
        // A mask is dear where the grammar allows much, and there the likeliest few tokens hold enough that it allows.
        // Either way the candidates are the same.
        if count <= MAX_TRIED_TOP_K {
            let patience = |kept: usize| 3 * kept + 8;
            select_best(logits, patience(count), |_| true, candidates);
            let mut kept = 0;
            for index in 0..candidates.len() {
                if index == patience(kept) {
                    break;
                }
                candidates[kept] = candidates[index];
                kept += usize::from(constraint.allows(candidates[kept].1)?);
                if kept == count {
                    candidates.truncate(count);
                    return Ok(());
                }
            }
        }
        select_best(logits, count, constraint.mask()?, candidates);
        Ok(())
    }

    fn draw(&mut self) -> Option<u32> {
        let &(best, best_token) = self.candidates.first()?;
        let odds = |logit: f32| (logit - best).exp();
        let wanted = self.top_p * self.candidates.iter().map(|&(logit, _)| odds(logit)).sum::<f32>();
        let mut covered = 0.0;
        self.candidates.retain(|&(logit, _)| {
            let is_kept = covered < wanted && odds(logit) >= self.min_p;
            covered += odds(logit);
            is_kept
        });

        let weight = |logit: f32| ((logit - best) / self.temperature).exp();
        let mut left = self.random.f32() * self.candidates.iter().map(|&(logit, _)| weight(logit)).sum::<f32>();
        let drawn = self.candidates.iter().find(|&&(logit, _)| {
            left -= weight(logit);
            left < 0.0
        });
        Some(drawn.map_or(best_token, |&(_, token)| token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(mut sampler: Sampler) -> [f32; 4] {
        let logits = [0.1f32, 0.5, 0.01, 0.39].map(f32::ln);
        let mut shares = [0.0; 4];
        for _ in 0..20_000 {
            shares[sampler.sample(&logits) as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn draws_follow_the_narrowed_distribution() {
        let plain = || Sampler::default().seed(7).temperature(1.0).top_k(0).top_p(1.0).min_p(0.0);
        let cases = [
            (plain(), [0.1, 0.5, 0.01, 0.39]),
            (plain().top_k(2), [0.0, 0.562, 0.0, 0.438]),
            (plain().top_p(0.9), [0.101, 0.505, 0.0, 0.394]),
            (plain().min_p(0.5), [0.0, 0.562, 0.0, 0.438]),
            (plain().temperature(0.5), [0.024, 0.607, 0.0, 0.369]),
            (plain().top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
            (Sampler::greedy(), [0.0, 1.0, 0.0, 0.0]),
        ];
        for (sampler, expected) in cases {
            let shares = shares(sampler);
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{shares:?} is not {expected:?}");
        }
    }

    #[test]
    fn penalties_count_the_prompt_and_the_picks_within_their_window() {
        let picks = |mut sampler: Sampler| {
            sampler.start(&[0]);
            [(); 4].map(|()| sampler.sample(&[4.0, 3.0, 1.6, -1.0]))
        };
        assert_eq!(picks(Sampler::greedy()), [0, 0, 0, 0]);
        assert_eq!(picks(Sampler::greedy().repeat_penalty(3.0)), [1, 2, 0, 0]);
        assert_eq!(picks(Sampler::greedy().repeat_penalty(3.0).repeat_last_n(1)), [1, 0, 1, 0]);
        assert_eq!(picks(Sampler::greedy().presence_penalty(1.5)), [1, 0, 0, 0]);
        assert_eq!(picks(Sampler::greedy().frequency_penalty(1.5)), [1, 0, 2, 1]);
        assert_eq!(picks(Sampler::greedy().logit_bias(0, f32::NEG_INFINITY).logit_bias(2, 1.5)), [2, 2, 2, 2]);
    }

    #[test]
    fn the_best_are_found_among_many_and_beside_nan() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut logits: Vec<f32> = (0..5000).map(|index| index as f32).chain([f32::NAN]).collect();
        random.shuffle(&mut logits);
        let mut best = Vec::new();
        select_best(&logits, 40, |_| true, &mut best);
        assert!(best.iter().map(|&(logit, _)| logit as usize).eq((4960..5000).rev()));
    }
}
