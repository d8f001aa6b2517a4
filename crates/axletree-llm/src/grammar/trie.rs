//! A vocabulary as llguidance walks it. It is built once for a tokenizer.

use std::sync::Arc;

use axletree_core::Result;
use llguidance::ParserFactory;
use llguidance::api::ParserLimits;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};

use super::refusal;
use crate::Tokenizer;

/// The trie cannot be much deeper. A grammar never picks a longer token.
const MAX_TOKEN_BYTES: usize = 255;

pub(crate) struct TokenTrie {
    pub(super) factory: ParserFactory,
    /// The number of real tokens, which is also the id of a made-up one that stands for all the stop tokens.
    pub(super) end: u32,
    pub(super) stops: Vec<u32>,
}

impl TokenTrie {
    pub(crate) fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let end = tokenizer.token_count() as u32;
        let stops: Vec<u32> = (0..end).filter(|&token| tokenizer.is_stop(token)).collect();
        let word = |token: u32| match tokenizer.token_bytes(token) {
            bytes if (1..=MAX_TOKEN_BYTES).contains(&bytes.len()) && !stops.contains(&token) => bytes.to_vec(),
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
        };
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &Vec::from_iter((0..=end).map(word)));
        // With this environment no token is forced, so the model chooses among all that fit.
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        // Slices speed up masks within strings, which are seldom needed here, and would multiply the time to build.
        let mut factory = ParserFactory::new(&environment, InferenceCapabilities::default(), &[]).map_err(refusal)?;
        *factory.quiet().limits_mut() = ParserLimits {
            // A GBNF grammar takes a step of the parser for each character, where a schema takes one for each value.
            max_items_in_row: 50_000,
            step_max_items: 50_000_000,
            // Only a mask refills this, and an answer may go far without one.
            step_lexer_fuel: 50_000_000,
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(TokenTrie { factory, end, stops })
    }

    /// Whether each token means the same to `tokenizer`, judging by their number and by a sample.
    pub(super) fn fits(&self, tokenizer: &Tokenizer) -> bool {
        let trie = self.factory.tok_env().tok_trie();
        let agrees = |token| trie.is_special_token(token) || trie.token(token) == tokenizer.token_bytes(token);
        tokenizer.token_count() == self.end as usize && (0..self.end).step_by(self.end as usize / 256 + 1).all(agrees)
    }
}
