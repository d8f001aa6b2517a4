//! How well a model predicts a text.

use axletree_core::Result;

use crate::Context;
use crate::errors::invalid_input;

impl Context {
    /// The perplexity of `tokens`, as llama.cpp scores it: they are cut into chunks as long as the context, and the
    /// second half of each whole chunk is scored. `report` gets the figure so far after each chunk.
    pub fn perplexity(&mut self, tokens: &[u32], mut report: impl FnMut(f64)) -> Result<f64> {
        let len = self.capacity();
        if len < 3 {
            return Err(invalid_input("perplexity needs a context of at least 3 tokens"));
        }
        if tokens.len() < len {
            let count = tokens.len();
            return Err(invalid_input(format!("the text has {count} tokens, fewer than one context of {len}")));
        }
        let bos = self.model().tokenizer()?.added_bos();
        let (mut total, mut count) = (0.0, 0u32);
        for chunk in tokens.chunks_exact(len) {
            let mut chunk = chunk.to_vec();
            chunk[0] = bos.unwrap_or(chunk[0]);
            self.truncate(0);
            self.eval_each(&chunk, len / 2, |index, logits| {
                if let Some(&next) = chunk.get(index + 1) {
                    total += negative_log_likelihood(logits, next);
                    count += 1;
                }
            })?;
            report((total / f64::from(count)).exp());
        }
        Ok((total / f64::from(count)).exp())
    }
}

fn negative_log_likelihood(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    sum.ln() - f64::from(logits[token as usize] - largest)
}
