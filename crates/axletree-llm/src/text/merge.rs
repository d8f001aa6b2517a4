//! Byte-pair merging: neighbouring symbols join, the most eager pair first, until none can.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use axletree_core::Result;
use rustc_hash::FxHashMap;

use super::vocabulary::MergeRule;
use crate::errors::invalid_model;

pub(super) type TokenIds = FxHashMap<Box<str>, u32>;

pub(super) enum Merges {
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

impl Merges {
    pub(super) fn new(rule: &MergeRule<'_>, ids: &TokenIds) -> Result<Self> {
        let pairs = match rule {
            MergeRule::Scored(scores) => return Ok(Merges::Scored(scores.iter().copied().map(rank_of).collect())),
            MergeRule::Ranked(pairs) => pairs,
        };
        let mut table = FxHashMap::with_capacity_and_hasher(pairs.len(), Default::default());
        let mut joined = String::new();
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) =
                pair.split_once(' ').ok_or_else(|| invalid_model(format!("the merge {pair:?} is not a pair")))?;
            joined.clear();
            joined.extend([left, right]);
            if let (Some(&left), Some(&right), Some(&token)) = (ids.get(left), ids.get(right), ids.get(&*joined)) {
                table.entry((left, right)).or_insert((rank, token));
            }
        }
        Ok(Merges::Ranked(table))
    }

    /// Calls `emit` with each final symbol's text and, unless it is an unknown character, its token.
    pub(super) fn apply(&self, word: &str, ids: &TokenIds, mut emit: impl FnMut(&str, Option<u32>)) {
        let mut symbols: Vec<Symbol> = (word.char_indices().enumerate())
            .map(|(index, (start, letter))| {
                let end = start + letter.len_utf8();
                let token = ids.get(&word[start..end]).copied();
                Symbol { start, end, token, previous: index.checked_sub(1), next: index + 1 }
            })
            .collect();
        let candidate = |symbols: &[Symbol], left: usize| {
            let (first, second) = (symbols[left], symbols.get(symbols[left].next)?);
            let (rank, token) = match self {
                Merges::Ranked(table) => *table.get(&(first.token?, second.token?))?,
                Merges::Scored(ranks) => ids.get(&word[first.start..second.end]).map(|&id| (ranks[id as usize], id))?,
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

        for symbol in std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next)) {
            emit(&word[symbol.start..symbol.end], symbol.token);
        }
    }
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
        fn the_queue_agrees_with_plain_merging(
            tokens in prop::collection::btree_map("[abé]{1,4}", -3i8..3, 0..40),
            word in "[abé]{0,30}",
        ) {
            let ids: TokenIds = tokens.keys().map(|text| text.as_str().into()).zip(0..).collect();
            let scores: Vec<f32> = tokens.values().map(|&score| score.into()).collect();
            let mut merged = Vec::new();
            let merges = Merges::new(&MergeRule::Scored(scores.clone()), &ids).unwrap();
            merges.apply(&word, &ids, |text, _| merged.push(text.to_owned()));
            prop_assert_eq!(merged, merge_plainly(&word, &ids, &scores));
        }
    }
}
