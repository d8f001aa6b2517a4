//! Divides the KV cache among work items, and merges their results.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Attention, padded};
use crate::isa::MAX_LANES;
use crate::kernels::BLOCK_KEYS;

/// A cache of up to this many keys is not divided.
const SHORT_CACHE: usize = 192;
pub(super) const MAX_PARTS: usize = 16;

/// A part's state for one query: its sums, its peak and its total.
pub(super) fn partial_len(value_len: usize) -> usize {
    padded(value_len) + MAX_LANES
}

pub(super) struct Parts {
    pub(super) count: usize,
    pub(super) planes: usize,
    /// In each plane.
    pub(super) queries: usize,
    keys: usize,
    part_keys: usize,
    partial_len: usize,
    partials: *mut f32,
}

impl Parts {
    pub(super) fn keys(&self, part: usize) -> Range<usize> {
        part * self.part_keys..self.keys.min((part + 1) * self.part_keys)
    }

    pub(super) unsafe fn partial(&self, plane: usize, part: usize, query: usize) -> *mut f32 {
        self.partials.add(((plane * self.count + part) * self.queries + query) * self.partial_len)
    }
}

impl Attention<'_> {
    pub(super) unsafe fn parts(&self, most: usize, planes: usize, queries: usize, partials: *mut f32) -> Parts {
        let (keys, partial_len) = (self.keys_in_use(), partial_len(self.lens().1));
        let part_keys =
            if keys <= SHORT_CACHE { SHORT_CACHE } else { keys.div_ceil(most).next_multiple_of(BLOCK_KEYS) };
        Parts { count: keys.div_ceil(part_keys).max(1), planes, queries, keys, part_keys, partial_len, partials }
    }

    /// Folds each part's state for a query into the first's, and stores the result.
    pub(super) unsafe fn merge(&self, parts: &Parts, plane: usize, query: usize) {
        let (len, first) = (padded(self.lens().1), parts.partial(plane, 0, query));
        let (mut peak, mut total) = (*first.add(len), *first.add(len + 1));
        let others = (1..parts.count).map(|part| parts.partial(plane, part, query));
        for part in others.filter(|part| *part.add(len + 1) != 0.0) {
            let higher = peak.max(*part.add(len));
            let (kept, added) = ((peak - higher).exp(), (*part.add(len) - higher).exp());
            (peak, total) = (higher, total * kept + *part.add(len + 1) * added);
            from_raw_parts_mut(first, len)
                .iter_mut()
                .zip(from_raw_parts(part, len))
                .for_each(|(sum, more)| *sum = *sum * kept + more * added);
        }
        self.store(self.plane(plane), query, peak, total, first, 1);
    }
}
