//! Byte-pair encoding: neighbouring symbols join, the best-ranked pair first, until none can.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use axletree_core::{Error, Result};
use rustc_hash::FxHashMap;

use super::bytes::{parse_byte_token, unspell};
use super::pipeline::METASPACE;
use super::vocabulary::{MergeRule, Piece, PieceKind, WordOptions};
use crate::errors::{invalid_input, invalid_model};

/// A longer word is merged a window at a time, since merging takes some seventy bytes for each character.
const WINDOW_BYTES: usize = 1 << 16;

type TokenIds = FxHashMap<Box<str>, u32>;

pub(super) struct Bpe {
    ids: TokenIds,
    merges: Merges,
    byte_tokens: FxHashMap<u8, u32>,
    options: WordOptions,
    is_byte_level: bool,
    /// Whether no token reaches over the start of a SentencePiece word, so that those can be merged one by one.
    words_stay_apart: bool,
}

enum Merges {
    /// From a pair of tokens to its rank and the token it makes.
    Ranked(FxHashMap<(u32, u32), (u32, u32)>),
    /// The rank of each token. Equal scores have equal ranks.
    Scored(Vec<u32>),
}

/// A stretch of the word. It is stored at the index of its first character.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    token: Option<u32>,
    previous: Option<usize>,
    next: usize,
}

/// Ordered by rank, then from left to right.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: usize,
    end: usize,
    token: u32,
}

impl Bpe {
    pub(super) fn new(
        pieces: &[Piece<'_>],
        rule: &MergeRule<'_>,
        options: WordOptions,
        is_byte_level: bool,
    ) -> Result<Self> {
        let mut ids = TokenIds::with_capacity_and_hasher(pieces.len(), Default::default());
        let mut byte_tokens = FxHashMap::default();
        for (piece, token) in pieces.iter().zip(0..) {
            let text = &*piece.text;
            // GGUF files without token types have their byte tokens among the ordinary ones.
            if piece.kind == PieceKind::Byte || matches!(rule, MergeRule::Scored(_)) {
                byte_tokens.extend(parse_byte_token(text).map(|byte| (byte, token)));
            }
            match piece.kind {
                PieceKind::Normal => drop(ids.insert(text.into(), token)),
                // Only its spelling in the text makes a control token; merging never does.
                PieceKind::Control | PieceKind::Reasoning if text.chars().nth(1).is_some() => {}
                _ => drop(ids.entry(text.into()).or_insert(token)),
            }
        }
        let words_stay_apart = !is_byte_level
            && options.subword_prefix.is_empty()
            && options.word_suffix.is_empty()
            && ids.keys().all(|text| word_starts(text).next().is_none());
        let merges = Merges::new(rule, &ids, &options.subword_prefix)?;
        Ok(Bpe { ids, merges, byte_tokens, options, is_byte_level, words_stay_apart })
    }

    pub(super) fn encode(&self, word: &str, tokens: &mut Vec<u32>) -> Result<()> {
        if self.options.ignore_merges
            && let Some(&token) = self.ids.get(word)
        {
            tokens.push(token);
            return Ok(());
        }
        let (mut start, mut follows_unk) = (0, false);
        for end in self.words_stay_apart.then(|| word_starts(word)).into_iter().flatten().chain([word.len()]) {
            self.merge_in_windows(&word[start..end], WINDOW_BYTES, |text, token| {
                let as_bytes = || text.bytes().map(|byte| self.byte_tokens.get(&byte).copied());
                let is_unknown = token.is_none() && as_bytes().any(|token| token.is_none());
                match token {
                    Some(token) => tokens.push(token),
                    None if !is_unknown => tokens.extend(as_bytes().flatten()),
                    None if follows_unk && self.options.fuse_unk => {}
                    None => tokens.push(self.options.unk.ok_or_else(|| self.unknown(text))?),
                }
                follows_unk = is_unknown;
                Ok(())
            })?;
            start = end;
        }
        Ok(())
    }

    fn unknown(&self, symbol: &str) -> Error {
        let what = match symbol.chars().find_map(unspell).filter(|_| self.is_byte_level) {
            Some(byte) => format!("the byte 0x{byte:02X}"),
            None => format!("{symbol:?}"),
        };
        invalid_input(format!("the model's vocabulary has no token for {what}; take it out of the text"))
    }

    /// Calls `emit` with each final symbol's text and, unless it is an unknown character, its token.
    ///
    /// Tokens are a word's encoding exactly when each two neighbours are the encoding of their own text. So it is
    /// enough that a window starts with the last token that was taken from the one before.
    fn merge_in_windows(
        &self,
        word: &str,
        window: usize,
        mut emit: impl FnMut(&str, Option<u32>) -> Result<()>,
    ) -> Result<()> {
        let too_entangled =
            || invalid_input(format!("this vocabulary cannot cut a word past the limit of {window} bytes"));
        let mut last: Option<Symbol> = None;
        loop {
            let start = last.map_or(0, |last| last.start);
            let end = word.floor_char_boundary(start + window);
            let symbols = self.merge(word, start..end);
            let mut merged = std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next));
            if last.take().is_some_and(|last| merged.next().is_none_or(|first| first.end != last.end)) {
                return Err(too_entangled());
            }
            // The window's last tokens may change with what follows.
            let settled = if end == word.len() { end } else { end - window / 8 };
            for symbol in merged.take_while(|symbol| symbol.end <= settled) {
                emit(&word[symbol.start..symbol.end], symbol.token)?;
                last = Some(*symbol);
            }
            if end == word.len() {
                return Ok(());
            }
            last.ok_or_else(too_entangled)?;
        }
    }

    /// The symbols that remain are linked from the first.
    fn merge(&self, word: &str, window: Range<usize>) -> Vec<Symbol> {
        let mut symbols: Vec<Symbol> = (word[window.clone()].char_indices().enumerate())
            .map(|(index, (offset, letter))| {
                let (start, end) = (window.start + offset, window.start + offset + letter.len_utf8());
                let token = self.character_token(word, start..end);
                Symbol { start, end, token, previous: index.checked_sub(1), next: index + 1 }
            })
            .collect();
        let candidate = |symbols: &[Symbol], left: usize| {
            let (first, second) = (symbols[left], symbols.get(symbols[left].next)?);
            let (rank, token) = match &self.merges {
                Merges::Ranked(table) => *table.get(&(first.token?, second.token?))?,
                Merges::Scored(ranks) => {
                    self.ids.get(&word[first.start..second.end]).map(|&id| (ranks[id as usize], id))?
                }
            };
            Some(Reverse(Candidate { rank, left, end: second.end, token }))
        };

        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|left| candidate(&symbols, left)).collect();
        while let Some(Reverse(Candidate { left, end, token, .. })) = queue.pop() {
            let right = symbols[left].next;
            let Some(&Symbol { next, .. }) = symbols.get(right).filter(|right| right.end == end) else { continue };
            symbols[left] = Symbol { end, token: Some(token), next, ..symbols[left] };
            // With no successor, the absorbed symbol's waiting candidates are skipped.
            symbols[right].next = usize::MAX;
            if let Some(following) = symbols.get_mut(next) {
                following.previous = Some(left);
            }
            queue.extend(symbols[left].previous.and_then(|previous| candidate(&symbols, previous)));
            queue.extend(candidate(&symbols, left));
        }
        symbols
    }

    fn character_token(&self, word: &str, at: Range<usize>) -> Option<u32> {
        let prefix = if at.start > 0 { &*self.options.subword_prefix } else { "" };
        let suffix = if at.end == word.len() { &*self.options.word_suffix } else { "" };
        match (prefix, suffix) {
            ("", "") => self.ids.get(&word[at]),
            _ => self.ids.get(&*[prefix, &word[at], suffix].concat()),
        }
        .copied()
    }
}

impl Merges {
    fn new(rule: &MergeRule<'_>, ids: &TokenIds, subword_prefix: &str) -> Result<Self> {
        let pairs = match rule {
            MergeRule::Scored(scores) => return Ok(Merges::Scored(scores.iter().copied().map(rank_of).collect())),
            MergeRule::Ranked(pairs) => pairs,
        };
        let mut table = FxHashMap::with_capacity_and_hasher(pairs.len(), Default::default());
        let mut joined = String::new();
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) =
                pair.halves().map_err(|text| invalid_model(format!("the merge {text:?} is not a pair")))?;
            joined.clear();
            joined.extend([left, right.strip_prefix(subword_prefix).unwrap_or(right)]);
            if let (Some(&left), Some(&right), Some(&token)) = (ids.get(left), ids.get(right), ids.get(&*joined)) {
                table.entry((left, right)).or_insert((rank, token));
            }
        }
        Ok(Merges::Ranked(table))
    }
}

/// Where a run of spaces follows something else.
fn word_starts(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices('▁').map(|(at, _)| at).filter(|&at| at > 0 && !text[..at].ends_with(METASPACE))
}

/// A whole number that falls as the score rises.
fn rank_of(score: f32) -> u32 {
    // Adding zero turns -0 into 0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { i32::MAX as u32 - bits }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Merges one best pair at a time, with no queue.
    fn merge_plainly(word: &str, ids: &TokenIds, scores: &[f32]) -> Vec<String> {
        let mut symbols: Vec<String> = word.chars().map(String::from).collect();
        loop {
            let score = |left: usize| Some((scores[*ids.get(&*symbols[left..left + 2].concat())? as usize], left));
            let pairs = (0..symbols.len().saturating_sub(1)).rev().filter_map(score);
            let Some((_, left)) = pairs.max_by(|a, b| a.0.total_cmp(&b.0)) else { return symbols };
            let right = symbols.remove(left + 1);
            symbols[left].push_str(&right);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_queue_agrees_with_plain_merging_whole_and_in_windows(
            tokens in prop::collection::btree_map("[abé]{1,4}", -3i8..3, 0..40),
            word in "[abé]{0,300}",
        ) {
            let pieces: Vec<_> = tokens.keys().map(|text| Piece::new(text.into(), PieceKind::Normal)).collect();
            let scores: Vec<f32> = tokens.values().map(|&score| score.into()).collect();
            let bpe = Bpe::new(&pieces, &MergeRule::Scored(scores.clone()), WordOptions::default(), false).unwrap();
            let expected = merge_plainly(&word, &bpe.ids, &scores);
            for window in [WINDOW_BYTES, 200, 24] {
                let mut merged = Vec::new();
                let outcome = bpe.merge_in_windows(&word, window, |text, _| {
                    merged.push(text.to_owned());
                    Ok(())
                });
                // So small a window may refuse, but may not be wrong.
                prop_assert!(outcome.map_or(window == 24, |()| merged == expected));
            }
        }
    }
}
