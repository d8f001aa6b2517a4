//! A few queries, as in generation: a work item takes them through a part of the KV cache.

use std::ops::Range;

use super::parts::{Parts, partial_len};
use super::{Attention, BLOCK_QUERIES, Scratch, blocks, padded};
use crate::kernels::{BLOCK_KEYS, Running};
use crate::ops::Context;
use crate::view::View;

impl Attention<'_> {
    pub(super) unsafe fn run_few(&self, context: &mut Context, parts: &Parts) {
        // Where a cache row holds all its heads, an item that takes them all can ask for memory in order.
        let groups = self.inputs[1].shape[2];
        let holds_all_heads =
            |view: &View| view.strides[2] == view.layout.row_bytes() && view.strides[1] == groups * view.strides[2];
        let takes_all_heads = self.inputs[1..3].iter().all(holds_all_heads)
            && groups * parts.queries <= BLOCK_QUERIES
            && parts.planes / groups * parts.count >= 2 * context.threads.count();
        let together = if takes_all_heads { groups } else { 1 };
        context.threads.each_item(parts.planes / together * parts.count, |item, scratch| {
            let (first, part) = (item / parts.count * together, item % parts.count);
            self.few_queries(parts, first..first + together, part, &self.divide(scratch));
            for plane in (first..first + together).filter(|_| parts.count == 1) {
                (0..parts.queries).for_each(|query| self.merge(parts, plane, query));
            }
        });
    }

    unsafe fn few_queries(&self, parts: &Parts, planes: Range<usize>, part: usize, scratch: &Scratch) {
        let (queries, key_len, value_len) = (parts.queries, padded(self.lens().0), padded(self.lens().1));
        let state = |plane: usize, query: usize| {
            let sums = parts.partial(plane, part, query);
            Running {
                queries: scratch.queries.add(((plane - planes.start) * queries + query) * key_len),
                peaks: sums.add(value_len),
                totals: sums.add(value_len + 1),
                sums,
            }
        };
        for plane in planes.clone() {
            state(plane, 0).queries.cast_mut().write_bytes(0, queries * key_len);
            state(plane, 0).sums.write_bytes(0, queries * partial_len(value_len));
            for query in 0..queries {
                self.load_query(self.plane(plane), query, state(plane, query).queries.cast_mut(), 1);
                state(plane, query).peaks.write(f32::MIN);
            }
        }
        for keys in blocks(parts.keys(part), BLOCK_KEYS) {
            for index in planes.clone() {
                let plane = self.plane(index);
                let Some((mask, count)) = self.visible(plane, 0..queries, &keys, scratch, [BLOCK_KEYS, 1]) else {
                    continue;
                };
                let mut block = self.load_block(plane, &(keys.start..keys.start + count), scratch, true);
                for (rows, view) in [&mut block.keys, &mut block.values].into_iter().zip(&self.inputs[1..3]) {
                    if planes.len() > 1 && rows.ahead_stride != 0 {
                        // Each head asks for its share of the next block's bytes, whichever heads those belong to.
                        rows.ahead = rows.ahead.wrapping_add((BLOCK_KEYS - 1) * plane.group * view.strides[2]);
                        rows.ahead_stride = view.strides[2];
                    }
                }
                (self.kernels.attend_few)(&block, state(index, 0), [queries, partial_len(value_len)], mask);
            }
        }
    }
}
