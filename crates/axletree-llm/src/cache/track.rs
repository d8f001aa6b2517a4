//! Where each sequence's keys lie in the layers of one track.

use std::ops::Range;

use super::cells::Cells;
use crate::inventory::Track;

#[derive(Debug)]
pub(crate) struct TrackMap {
    track: Track,
    cells: Cells,
    /// For each slot.
    histories: Vec<History>,
}

#[derive(Clone, Debug, Default)]
struct History {
    /// By position.
    cells: Vec<u32>,
    /// Those before this position have been given back.
    first: usize,
}

impl TrackMap {
    pub(super) fn new(track: Track, slots: usize) -> TrackMap {
        TrackMap { track, cells: Cells::new(track.cells), histories: vec![History::default(); slots] }
    }

    /// The cells of these positions, which must still be held.
    pub(crate) fn cells(&self, slot: usize, positions: Range<usize>) -> &[u32] {
        debug_assert!(positions.start >= self.histories[slot].first);
        &self.histories[slot].cells[positions]
    }

    /// The first position that the token at this one attends to.
    pub(crate) fn first_seen(&self, position: usize) -> usize {
        self.track.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The tokens that can be added. A track that forgets was sized for any batch.
    pub(super) fn room(&self) -> usize {
        if self.track.kept.is_some() { usize::MAX } else { self.cells.free() }
    }

    pub(super) fn reserve(&mut self, slot: usize, len: usize) {
        self.histories[slot].cells.reserve(len);
    }

    /// Whether it still holds all that a token after the first `len` would attend to.
    pub(super) fn can_resume(&self, slot: usize, len: usize) -> bool {
        self.histories[slot].first <= self.first_seen(len)
    }

    pub(super) fn extend(&mut self, slot: usize, count: usize) {
        let cells = &mut self.histories[slot].cells;
        for _ in 0..count {
            cells.push(self.cells.take(cells.last().copied()));
        }
    }

    pub(super) fn truncate(&mut self, slot: usize, len: usize) {
        let History { cells, first } = &mut self.histories[slot];
        self.cells.release(&cells[len.max(*first)..]);
        cells.truncate(len);
        *first = len.min(*first);
    }

    /// Gives back what has left the window.
    pub(super) fn trim(&mut self, slot: usize) {
        let History { cells, first } = &mut self.histories[slot];
        // One cell is left for the next token, which a batch need not count.
        let start = self.track.kept.map_or(0, |kept| (cells.len() + 1).saturating_sub(kept)).max(*first);
        self.cells.release(&cells[*first..start]);
        *first = start;
    }

    /// Makes an empty slot hold the first `len` tokens of another.
    pub(super) fn share(&mut self, from: usize, to: usize, len: usize) {
        let [source, history] = self.histories.get_disjoint_mut([from, to]).expect("the slots differ");
        history.cells.extend_from_slice(&source.cells[..len]);
        history.first = source.first;
        self.cells.share(&history.cells[history.first..]);
    }
}
