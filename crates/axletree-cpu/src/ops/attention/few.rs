//! A few queries, as in generation: a work item takes them through a part of the cache, and the parts are merged.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Attention, Plane, Scratch, blocks, padded};
use crate::isa::MAX_LANES;
use crate::kernels::{BLOCK_KEYS, Running};
use crate::ops::Context;

/// The fewest keys in a part of the cache, and the most parts.
const PART_KEYS: usize = 256;
pub(super) const MAX_PARTS: usize = 16;

/// A part's state for one query: its sums, its peak and its total.
pub(super) fn partial_len(value_len: usize) -> usize {
    padded(value_len) + MAX_LANES
}

impl Attention<'_> {
    pub(super) unsafe fn run_in_parts(&self, context: &mut Context, queries: usize, planes: usize) {
        let len = self.inputs[1].shape[1];
        let part_keys = len.div_ceil(MAX_PARTS).next_multiple_of(BLOCK_KEYS).max(PART_KEYS);
        let (parts, partial_len, partials) =
            (len.div_ceil(part_keys).max(1), partial_len(self.output.shape[0]), context.partial_results);
        let partial = |plane: usize, part: usize| partials.add((plane * parts + part) * queries * partial_len);
        let merge = |plane: usize| {
            for query in 0..queries {
                self.merge(
                    self.plane(plane),
                    query,
                    (0..parts).map(|part| partial(plane, part).add(query * partial_len)),
                );
            }
        };
        context.threads.each_item(planes * parts, |item, scratch| {
            let (plane, part) = (item / parts, item % parts);
            let keys = part * part_keys..len.min((part + 1) * part_keys);
            self.few_queries(self.plane(plane), queries, keys, partial(plane, part), &self.divide(scratch));
            if parts == 1 {
                merge(plane);
            }
        });
        if parts > 1 {
            context.threads.each_row(planes, queries * parts * partial_len, |plane, _| merge(plane));
        }
    }

    unsafe fn few_queries(
        &self,
        plane: Plane,
        queries: usize,
        keys: Range<usize>,
        partials: *mut f32,
        scratch: &Scratch,
    ) {
        let (key_len, value_len) = (padded(self.lens().0), padded(self.lens().1));
        scratch.queries.write_bytes(0, queries * key_len);
        partials.write_bytes(0, queries * partial_len(value_len));
        let state = |query: usize| {
            let sums = partials.add(query * partial_len(value_len));
            Running {
                queries: scratch.queries.add(query * key_len),
                peaks: sums.add(value_len),
                totals: sums.add(value_len + 1),
                sums,
            }
        };
        let states = &std::array::from_fn::<_, MAX_LANES, _>(|query| state(query.min(queries - 1)))[..queries];
        for (query, state) in states.iter().enumerate() {
            self.load_query(plane, query, state.queries.cast_mut(), 1);
            state.peaks.write(f32::MIN);
        }
        for keys in blocks(keys, BLOCK_KEYS) {
            let Some((mask, count)) = self.visible(plane, 0..queries, &keys, scratch, [BLOCK_KEYS, 1]) else {
                continue;
            };
            (self.kernels.attend_few)(
                &self.load_block(plane, &(keys.start..keys.start + count), scratch, true),
                states,
                mask,
            );
        }
    }

    /// Folds each part's state for a query into the first's, and stores the result.
    unsafe fn merge(&self, plane: Plane, query: usize, mut parts: impl Iterator<Item = *mut f32>) {
        let len = padded(self.lens().1);
        let Some(first) = parts.next() else { return };
        let (mut peak, mut total) = (*first.add(len), *first.add(len + 1));
        for part in parts.filter(|part| *part.add(len + 1) != 0.0) {
            let higher = peak.max(*part.add(len));
            let (kept, added) = ((peak - higher).exp(), (*part.add(len) - higher).exp());
            (peak, total) = (higher, total * kept + *part.add(len + 1) * added);
            from_raw_parts_mut(first, len)
                .iter_mut()
                .zip(from_raw_parts(part, len))
                .for_each(|(sum, more)| *sum = *sum * kept + more * added);
        }
        self.store(plane, query, peak, total, first, 1);
    }
}
