//! Finds the tokens that are matched whole before merging, such as `<|im_end|>`.

use std::fmt::Write;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use axletree_core::Result;

use super::vocabulary::{Piece, PieceKind};
use crate::errors::invalid_model;

/// Of all markers together. Finding them takes tens of times as much memory.
const MAX_BYTES: usize = 2 << 20;
/// Unicode noncharacters, which enclose the number of a hidden marker.
const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';

pub(super) struct Markers {
    finder: AhoCorasick,
    markers: Vec<(u32, Piece<'static>)>,
}

pub(super) enum Fragment<'t> {
    Text(&'t str),
    Marker(u32),
}

impl Markers {
    pub(super) fn new(pieces: &[Piece<'_>]) -> Result<Self> {
        let markers = ((0..).zip(pieces))
            .filter(|(_, piece)| matches!(piece.kind, PieceKind::Control | PieceKind::Added) && !piece.text.is_empty());
        let bytes: usize = markers.clone().map(|(_, piece)| piece.text.len()).sum();
        if bytes > MAX_BYTES {
            return Err(invalid_model(format!(
                "the special tokens have {bytes} bytes, above the limit of {MAX_BYTES}"
            )));
        }
        let markers: Vec<_> =
            markers.map(|(token, piece)| (token, Piece { text: piece.text.to_string().into(), ..*piece })).collect();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(markers.iter().map(|(_, piece)| piece.text.as_bytes()))
            .map_err(|error| invalid_model(format!("the special tokens are not usable: {error}")))?;
        Ok(Markers { finder, markers })
    }

    /// Cuts `text` at its markers. Fragments of text are never empty.
    pub(super) fn split<'t>(&self, text: &'t str) -> Vec<Fragment<'t>> {
        let is_space = |letter: char| letter.is_ascii() && letter.is_whitespace();
        let mut fragments = Vec::new();
        let mut rest = text;
        while let Some(found) = self.finder.find(rest) {
            let (token, piece) = &self.markers[found.pattern()];
            let (before, after) = (&rest[..found.start()], &rest[found.end()..]);
            let before = if piece.trims_before { before.trim_end_matches(is_space) } else { before };
            fragments.extend([Fragment::Text(before), Fragment::Marker(*token)]);
            rest = if piece.trims_after { after.trim_start_matches(is_space) } else { after };
        }
        fragments.push(Fragment::Text(rest));
        fragments.retain(|fragment| !matches!(fragment, Fragment::Text("")));
        fragments
    }

    /// Disguises the control markers in `text`, so that [`Self::split`] leaves them as text.
    pub(super) fn hide_controls(&self, text: &str) -> String {
        let text = text.replace(OPEN, &String::from_iter([OPEN, CLOSE]));
        let mut hidden = String::with_capacity(text.len());
        self.finder.replace_all_with(&text, &mut hidden, |found, spelling, hidden| {
            match self.markers[found.pattern()].1.kind {
                PieceKind::Control => write!(hidden, "{OPEN}{}{CLOSE}", found.pattern().as_usize()),
                _ => hidden.write_str(spelling),
            }
            .is_ok()
        });
        hidden
    }

    /// Undoes [`Self::hide_controls`].
    pub(super) fn reveal_controls(&self, text: &str) -> String {
        let mut parts = text.split(OPEN);
        let mut revealed = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (number, rest) = part.split_once(CLOSE).unwrap_or(("", part));
            match number.parse().ok().and_then(|index: usize| self.markers.get(index)) {
                Some((_, piece)) => revealed.push_str(&piece.text),
                None => revealed.push(OPEN),
            }
            revealed.push_str(rest);
        }
        revealed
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
            let markers = Markers::new(&[Piece::new("<e>".into(), PieceKind::Control)]).unwrap();
            let hidden = markers.hide_controls(&text);
            prop_assert!(markers.split(&hidden).iter().all(|fragment| matches!(fragment, Fragment::Text(_))));
            prop_assert_eq!(markers.reveal_controls(&hidden), text);
        }
    }
}
