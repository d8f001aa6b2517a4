//! BERT's WordPiece: a word is cut from the left, each time at the longest token that fits.

use axletree_core::Result;
use rustc_hash::FxHashMap;

use super::vocabulary::{Piece, PieceKind, WordOptions};
use crate::errors::invalid_input;

/// Each cut tries every length up to the longest token's, so a longer token is never used.
const MAX_TOKEN_BYTES: usize = 1 << 10;

pub(super) struct WordPiece {
    first: FxHashMap<Box<str>, u32>,
    /// Without their prefix.
    later: FxHashMap<Box<str>, u32>,
    longest_token: usize,
    max_word_chars: usize,
    unk: Option<u32>,
}

impl WordPiece {
    pub(super) fn new(pieces: &[Piece<'_>], options: &WordOptions, max_word_chars: usize) -> Self {
        let usable = pieces.iter().zip(0..).filter(|(piece, _)| {
            matches!(piece.kind, PieceKind::Normal | PieceKind::Added) && piece.text.len() <= MAX_TOKEN_BYTES
        });
        let after = |prefix: &str| {
            usable.clone().filter_map(|(piece, token)| Some((piece.text.strip_prefix(prefix)?.into(), token))).collect()
        };
        WordPiece {
            first: after(""),
            later: after(&options.subword_prefix),
            longest_token: usable.clone().map(|(piece, _)| piece.text.len()).max().unwrap_or(0),
            max_word_chars,
            unk: options.unk,
        }
    }

    pub(super) fn encode(&self, word: &str, tokens: &mut Vec<u32>) -> Result<()> {
        let before = tokens.len();
        if word.chars().count() > self.max_word_chars || self.cut(word, tokens).is_none() {
            tokens.truncate(before);
            tokens.push(self.unk.ok_or_else(|| {
                invalid_input(format!("the model's vocabulary cannot spell \"{word:.40}\"; take it out of the text"))
            })?);
        }
        Ok(())
    }

    fn cut(&self, mut rest: &str, tokens: &mut Vec<u32>) -> Option<()> {
        let mut ids = &self.first;
        while !rest.is_empty() {
            let mut lens = (1..=rest.len().min(self.longest_token)).rev();
            let (len, token) = lens.find_map(|len| Some((len, *ids.get(rest.get(..len)?)?)))?;
            tokens.push(token);
            (rest, ids) = (&rest[len..], &self.later);
        }
        Some(())
    }
}
