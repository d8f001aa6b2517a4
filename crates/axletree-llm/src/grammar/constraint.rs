//! Follows one answer through its grammar.

use std::fmt;

use axletree_core::{Error, Result};
use llguidance::Matcher;

use super::{Grammar, refusal};
use crate::Tokenizer;
use crate::errors::invalid_input;

#[derive(Clone)]
pub(crate) struct Constraint {
    grammar: Grammar,
    /// `None` before the first token.
    matcher: Option<Matcher>,
}

impl Constraint {
    pub(crate) fn new(grammar: Grammar) -> Self {
        Constraint { grammar, matcher: None }
    }

    pub(crate) fn restart(&mut self) {
        self.matcher = None;
    }

    pub(crate) fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        let other_model = || invalid_input("the grammar is for another tokenizer; compile it with this model's");
        self.grammar.trie.fits(tokenizer).then_some(()).ok_or_else(other_model)
    }

    /// Whether the text obeys the grammar, and nothing more can follow.
    pub(crate) fn is_complete(&self) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| matcher.is_stopped() && !matcher.is_error())
    }

    pub(crate) fn stop_token(&self) -> Option<u32> {
        self.grammar.trie.stops.first().copied()
    }

    /// Whether `token` may come next. This costs far less than a whole [`Self::mask`].
    pub(crate) fn allows(&mut self, token: u32) -> Result<bool> {
        let trie = &self.grammar.trie;
        if trie.stops.contains(&token) {
            return Ok(self.is_complete() || self.matcher().is_accepting().map_err(stuck)?);
        }
        Ok(token < trie.end && self.matcher().validate_tokens(&[token]).map_err(stuck)? == 1)
    }

    /// [`Self::allows`] for every token.
    pub(crate) fn mask(&mut self) -> Result<impl Fn(u32) -> bool + use<>> {
        let mut mask = self.matcher().compute_mask_or_eos().map_err(stuck)?;
        for token in self.grammar.trie.stops.clone() {
            mask.set(token as usize, self.allows(token)?);
        }
        let end = self.grammar.trie.end;
        Ok(move |token| token < end && mask.is_allowed(token))
    }

    pub(crate) fn accept(&mut self, token: u32) -> Result<()> {
        if self.grammar.trie.stops.contains(&token) {
            Ok(())
        } else {
            self.matcher().consume_token(token).map_err(stuck)
        }
    }

    fn matcher(&mut self) -> &mut Matcher {
        // A shallow clone would share a lock, and any failure, with other answers.
        self.matcher.get_or_insert_with(|| self.grammar.start.deep_clone())
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").field("is_complete", &self.is_complete()).finish_non_exhaustive()
    }
}

fn stuck(error: impl fmt::Display) -> Error {
    refusal(error).context("the answer cannot go on within its grammar")
}
