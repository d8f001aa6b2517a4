//! Finds the special tokens, such as `<|im_end|>`, which are matched whole before merging.

use std::borrow::Cow;
use std::fmt::Write;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Match, MatchKind};
use axletree_core::Result;

use super::vocabulary::{Piece, PieceKind};
use crate::errors::invalid_model;

/// Of all special tokens together. Finding them takes tens of times as much memory.
const MAX_BYTES: usize = 2 << 20;
/// Unicode noncharacters, which enclose the number of a hidden token.
const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';

/// A template must pass these on as they are, or the token's spelling is lost.
pub(super) fn is_hiding_mark(letter: char) -> bool {
    letter == OPEN || letter == CLOSE
}

pub(super) struct SpecialTokens {
    finder: AhoCorasick,
    tokens: Vec<(u32, Piece<'static>)>,
}

pub(super) enum Fragment<'t> {
    Text(&'t str),
    Token(u32),
}

impl SpecialTokens {
    /// The special ones of `pieces`, with their ids.
    pub(super) fn among(pieces: &[Piece<'_>]) -> Result<Vec<(u32, Piece<'static>)>> {
        let special = (0..).zip(pieces).filter(|(_, piece)| {
            matches!(piece.kind, PieceKind::Control | PieceKind::Reasoning | PieceKind::Added) && !piece.text.is_empty()
        });
        check_len(special.clone().map(|(_, piece)| piece))?;
        Ok(special.map(|(token, piece)| (token, Piece { text: piece.text.to_string().into(), ..*piece })).collect())
    }

    pub(super) fn new(tokens: Vec<(u32, Piece<'static>)>) -> Result<Self> {
        check_len(tokens.iter().map(|(_, piece)| piece))?;
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|(_, piece)| piece.text.as_bytes()))
            .map_err(|error| invalid_model(format!("the special tokens are not usable: {error}")))?;
        Ok(SpecialTokens { finder, tokens })
    }

    /// Cuts `text` at its special tokens. Fragments of text are never empty.
    pub(super) fn split<'t>(&self, text: &'t str) -> impl Iterator<Item = Fragment<'t>> {
        let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        let counts = move |found: &Match| {
            !self.tokens[found.pattern()].1.matching.single_word
                || !(text[..found.start()].ends_with(is_in_word) || text[found.end()..].starts_with(is_in_word))
        };
        let mut done = 0;
        let fragments = self.finder.find_iter(text).filter(counts).map(Some).chain([None]).flat_map(move |found| {
            let Some(found) = found else { return [Fragment::Text(&text[done..]), Fragment::Text("")] };
            let (token, Piece { matching, .. }) = &self.tokens[found.pattern()];
            let (before, after) = (&text[done.min(found.start())..found.start()], &text[found.end()..]);
            done = text.len() - if matching.rstrip { after.trim_start() } else { after }.len();
            [Fragment::Text(if matching.lstrip { before.trim_end() } else { before }), Fragment::Token(*token)]
        });
        fragments.filter(|fragment| !matches!(fragment, Fragment::Text("")))
    }

    /// Disguises the control tokens in `text`, so that [`Self::split`] leaves them as text.
    pub(super) fn hide_controls(&self, text: &str, keeps_reasoning: bool) -> String {
        let text = text.replace(OPEN, &String::from_iter([OPEN, CLOSE]));
        let mut hidden = String::with_capacity(text.len());
        self.finder.replace_all_with(&text, &mut hidden, |found, spelling, hidden| {
            match self.tokens[found.pattern()].1.kind {
                PieceKind::Added => hidden.write_str(spelling),
                PieceKind::Reasoning if keeps_reasoning => hidden.write_str(spelling),
                _ => write!(hidden, "{OPEN}{}{CLOSE}", found.pattern().as_usize()),
            }
            .is_ok()
        });
        hidden
    }

    /// Undoes [`Self::hide_controls`].
    pub(super) fn reveal_controls<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let mut parts = text.split(OPEN);
        let mut revealed = Cow::from(parts.next().unwrap_or_default());
        for part in parts {
            let (number, rest) = part.split_once(CLOSE).unwrap_or(("", part));
            match number.parse().ok().and_then(|index: usize| self.tokens.get(index)) {
                Some((_, piece)) => revealed.to_mut().push_str(&piece.text),
                None => revealed.to_mut().push(OPEN),
            }
            revealed.to_mut().push_str(rest);
        }
        revealed
    }
}

fn check_len<'p>(pieces: impl Iterator<Item = &'p Piece<'p>>) -> Result<()> {
    match pieces.map(|piece| piece.text.len()).sum() {
        ..=MAX_BYTES => Ok(()),
        bytes => Err(invalid_model(format!("the special tokens have {bytes} bytes, above the limit of {MAX_BYTES}"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(2), ..Default::default() })]

        #[test]
        fn hidden_controls_stay_text_and_come_back(text in "(<e>|<|e|>|0|\u{FDD0}|\u{FDD1}){0,12}") {
            let special = SpecialTokens::new(vec![(0, Piece::new("<e>".into(), PieceKind::Control))]).unwrap();
            let hidden = special.hide_controls(&text, false);
            prop_assert!(special.split(&hidden).all(|fragment| matches!(fragment, Fragment::Text(_))));
            prop_assert_eq!(special.reveal_controls(&hidden), text);
        }
    }
}
