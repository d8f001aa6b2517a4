//! What is kept of each sequence's tokens: cells of the KV cache, which sequences can share, and recurrent states.
//!
//! Sequences are numbered by slot. The cache knows how many tokens each holds, but not which.

mod cells;
mod track;

use axletree_core::{Result, Tensor};
pub(crate) use track::TrackMap;

use crate::inventory::Track;

#[derive(Debug)]
pub(crate) struct Cache {
    lens: Vec<usize>,
    tracks: Vec<TrackMap>,
    /// The recurrent layers' tensors, each with a row for every slot.
    states: Vec<Tensor>,
}

impl Cache {
    pub(crate) fn new(slots: usize, tracks: &[Track], states: Vec<Tensor>) -> Cache {
        Cache {
            lens: vec![0; slots],
            tracks: tracks.iter().map(|&track| TrackMap::new(track, slots)).collect(),
            states,
        }
    }

    pub(crate) fn len(&self, slot: usize) -> usize {
        self.lens[slot]
    }

    pub(crate) fn tracks(&self) -> &[TrackMap] {
        &self.tracks
    }

    /// The tokens that can be added, over all sequences.
    pub(crate) fn room(&self) -> usize {
        self.tracks.iter().map(TrackMap::room).min().unwrap_or(usize::MAX)
    }

    /// Makes sure that this slot can grow to `len` without allocating.
    pub(crate) fn reserve(&mut self, slot: usize, len: usize) {
        self.tracks.iter_mut().for_each(|track| track.reserve(slot, len));
    }

    /// Whether a sequence could go on from the first `len` tokens of this one. A state has no past, and a window only
    /// a short one.
    pub(crate) fn can_resume(&self, slot: usize, len: usize) -> bool {
        let is_held = if self.states.is_empty() { len <= self.lens[slot] } else { len == self.lens[slot] };
        is_held && self.tracks.iter().all(|track| track.can_resume(slot, len))
    }

    /// Takes cells for tokens that are about to be run. There must be room.
    pub(crate) fn extend(&mut self, slot: usize, count: usize) -> Result<()> {
        if self.lens[slot] == 0 {
            self.states.iter().try_for_each(|states| row(states, slot)?.fill(0, states.layout().row_bytes(), 0))?;
        }
        self.lens[slot] += count;
        self.tracks.iter_mut().for_each(|track| track.extend(slot, count));
        Ok(())
    }

    /// Call it once those tokens have been run.
    pub(crate) fn trim(&mut self, slot: usize) {
        self.tracks.iter_mut().for_each(|track| track.trim(slot));
    }

    /// Keeps at most the first `len` tokens, or none if the sequence could not go on from there.
    pub(crate) fn rewind(&mut self, slot: usize, len: usize) {
        if len < self.lens[slot] {
            let len = if self.can_resume(slot, len) { len } else { 0 };
            self.tracks.iter_mut().for_each(|track| track.truncate(slot, len));
            self.lens[slot] = len;
        }
    }

    /// Replaces a sequence with the first `len` tokens of another, which must be able to resume there. Only states are
    /// copied. After an error it is empty.
    pub(crate) fn share(&mut self, from: usize, to: usize, len: usize) -> Result<()> {
        debug_assert!(self.can_resume(from, len));
        self.rewind(to, 0);
        self.states.iter().try_for_each(|states| row(states, to)?.copy_from(&row(states, from)?))?;
        self.tracks.iter_mut().for_each(|track| track.share(from, to, len));
        self.lens[to] = len;
        Ok(())
    }
}

fn row(matrix: &Tensor, index: usize) -> Result<Tensor> {
    matrix.buffer().tensor(matrix.layout().slice(1, index..index + 1)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLOTS: usize = 3;
    const BATCH: usize = 20;
    const TRACKS: [Track; 2] =
        [Track { window: None, cells: 256, kept: None }, Track { window: Some(9), cells: 64, kept: Some(14) }];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(5), cases: 64, ..Default::default() })]

        /// Each token is a number of its own, which is stored in its cells as keys would be.
        #[test]
        fn every_sequence_finds_its_own_tokens(
            steps in prop::collection::vec((0..5, 0..SLOTS, 0..SLOTS, 0..=BATCH), 1..150),
        ) {
            let mut cache = Cache::new(SLOTS, &TRACKS, Vec::new());
            let mut memory = TRACKS.map(|track| vec![0; track.cells]);
            let (mut sequences, mut counter) = ([const { Vec::new() }; SLOTS], 1..);
            for (action, slot, other, count) in steps {
                let (len, shorter) = (cache.len(slot), cache.len(slot).saturating_sub(count));
                match action {
                    0 => cache.rewind(slot, shorter),
                    1 if slot != other && cache.can_resume(slot, shorter) => {
                        cache.share(slot, other, shorter).unwrap();
                        sequences[other] = sequences[slot][..shorter].to_vec();
                    }
                    _ if count <= cache.room() => {
                        cache.extend(slot, count).unwrap();
                        sequences[slot].extend(counter.by_ref().take(count));
                        for (track, memory) in cache.tracks().iter().zip(&mut memory) {
                            for (&cell, &token) in track.cells(slot, len..len + count).iter().zip(&sequences[slot][len..]) {
                                memory[cell as usize] = token;
                            }
                        }
                        cache.trim(slot);
                    }
                    _ => cache.rewind(slot, 0),
                }
                for (slot, tokens) in sequences.iter_mut().enumerate() {
                    tokens.truncate(cache.len(slot));
                    for (track, memory) in cache.tracks().iter().zip(&memory) {
                        let seen = track.first_seen(tokens.len())..tokens.len();
                        let found = Vec::from_iter(track.cells(slot, seen.clone()).iter().map(|&cell| memory[cell as usize]));
                        prop_assert_eq!(&found, &tokens[seen]);
                    }
                }
                let distinct: std::collections::HashSet<_> = sequences.iter().flatten().collect();
                prop_assert_eq!(cache.room(), TRACKS[0].cells - distinct.len());
            }
        }
    }
}
