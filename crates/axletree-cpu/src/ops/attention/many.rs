//! Many queries, as in a prompt: a work item takes a block of them through the KV cache, or a part of it.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::parts::Parts;
use super::{Attention, BLOCK_QUERIES, Scratch, blocks, padded};
use crate::kernels::{BLOCK_KEYS, Running};
use crate::ops::Context;

impl Attention<'_> {
    pub(super) unsafe fn run_many(&self, context: &mut Context, parts: &Parts) {
        let blocks = parts.queries.div_ceil(BLOCK_QUERIES);
        context.threads.each_item(parts.planes * blocks * parts.count, |item, scratch| {
            let (block, part) = (item / parts.count, item % parts.count);
            let first = block % blocks * BLOCK_QUERIES;
            let queries = first..parts.queries.min(first + BLOCK_QUERIES);
            self.many_queries(parts, block / blocks, part, queries, &self.divide(scratch));
        });
    }

    unsafe fn many_queries(
        &self,
        parts: &Parts,
        plane_index: usize,
        part: usize,
        queries: Range<usize>,
        scratch: &Scratch,
    ) {
        let plane = self.plane(plane_index);
        let (width, (key_len, value_len)) = (2 * self.kernels.lanes, self.lens());
        let room = queries.len().next_multiple_of(width);
        scratch.queries.write_bytes(0, room * padded(key_len));
        scratch.sums.write_bytes(0, room * padded(value_len));
        scratch.totals.write_bytes(0, room);
        from_raw_parts_mut(scratch.peaks, room).fill(f32::MIN);
        let state = |index: usize| {
            let (first, lane) = (index - index % width, index % width);
            Running {
                queries: scratch.queries.add(first * padded(key_len) + lane),
                peaks: scratch.peaks.add(index),
                totals: scratch.totals.add(index),
                sums: scratch.sums.add(first * padded(value_len) + lane),
            }
        };
        for (index, query) in queries.clone().enumerate() {
            self.load_query(plane, query, state(index).queries.cast_mut(), width);
        }
        for keys in blocks(parts.keys(part), BLOCK_KEYS) {
            let mut block = None;
            for bundle in blocks(queries.clone(), width) {
                let Some((mask, count)) = self.visible(plane, bundle.clone(), &keys, scratch, [1, width]) else {
                    continue;
                };
                let block = block.get_or_insert_with(|| self.load_block(plane, &keys, scratch, false));
                block.count = count;
                (self.kernels.attend_many)(block, state(bundle.start - queries.start), mask);
            }
        }
        for (index, query) in queries.enumerate() {
            let Running { peaks, totals, sums, .. } = state(index);
            if parts.count == 1 {
                self.store(plane, query, *peaks, *totals, sums, width);
                continue;
            }
            let (partial, len) = (parts.partial(plane_index, part, query), padded(value_len));
            (0..len).for_each(|at| partial.add(at).write(*sums.add(at * width)));
            (*partial.add(len), *partial.add(len + 1)) = (*peaks, *totals);
        }
    }
}
