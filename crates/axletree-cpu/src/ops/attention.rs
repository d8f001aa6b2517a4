//! Fused attention. The queries that share a head of keys are handled together, so the cache is read once for them.
//!
//! Many queries are divided into blocks. A few are divided along the cache instead, and merged afterwards. Neither
//! division depends on the number of threads, so neither do the results.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use axletree_core::{DType, Shape};

use super::{Context, Needs};
use crate::isa::MAX_LANES;
use crate::kernels::{BLOCK_KEYS, Kernels, KeyBlock, Matrix, Rows, Running};
use crate::view::View;

/// Queries in a work item, which share the cost of decoding keys and values.
const BLOCK_QUERIES: usize = 128;
/// The fewest keys in a part of the cache, and the most parts.
const PART_KEYS: usize = 256;
const MAX_PARTS: usize = 16;

fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
}

/// A part's state for one query: its sums, its peak and its total.
fn partial_len(value_len: usize) -> usize {
    padded(value_len) + MAX_LANES
}

pub(super) fn needs([key_len, tokens, heads, batches]: Shape, [value_len, _, groups, _]: Shape) -> Needs {
    let (widths, few_queries) =
        (padded(key_len) + padded(value_len), (tokens * heads).min(groups.saturating_mul(MAX_LANES)));
    Needs {
        partial_results: (few_queries * batches).saturating_mul(4 * MAX_PARTS * partial_len(value_len)),
        per_thread: 4
            * ((BLOCK_KEYS + BLOCK_QUERIES + 1) * widths + 2 * BLOCK_QUERIES + (2 * MAX_LANES + 1) * BLOCK_KEYS),
        ..Needs::default()
    }
}

pub(super) unsafe fn run(context: &mut Context, scale: f32, softcap: f32, inputs: &[View], output: &View) {
    let ([_, tokens, heads, batches], [_, len, groups, _]) = (inputs[0].shape, inputs[1].shape);
    let (kernels, sharing) = (context.kernels, heads / groups);
    let attention = Attention { kernels, inputs, output, scale, softcap, sharing };
    let (queries, planes) = (tokens * sharing, groups * batches);
    let plane = |index: usize| Plane { group: index % groups, batch: index / groups };
    if queries > kernels.lanes {
        let blocks = queries.div_ceil(BLOCK_QUERIES);
        return context.threads.each_item(planes * blocks, |item, scratch| {
            let first = item % blocks * BLOCK_QUERIES;
            attention.many_queries(
                plane(item / blocks),
                first..queries.min(first + BLOCK_QUERIES),
                &attention.divide(scratch),
            );
        });
    }
    let part_keys = len.div_ceil(MAX_PARTS).next_multiple_of(BLOCK_KEYS).max(PART_KEYS);
    let (parts, partial_len, partials) =
        (len.div_ceil(part_keys).max(1), partial_len(output.shape[0]), context.partial_results);
    let partial = |plane: usize, part: usize| partials.add((plane * parts + part) * queries * partial_len);
    let merge = |plane_index: usize| {
        for query in 0..queries {
            attention.merge(
                plane(plane_index),
                query,
                (0..parts).map(|part| partial(plane_index, part).add(query * partial_len)),
            );
        }
    };
    context.threads.each_item(planes * parts, |item, scratch| {
        let (index, part) = (item / parts, item % parts);
        let keys = part * part_keys..len.min((part + 1) * part_keys);
        attention.few_queries(plane(index), queries, keys, partial(index, part), &attention.divide(scratch));
        if parts == 1 {
            merge(index);
        }
    });
    if parts > 1 {
        context.threads.each_row(planes, queries * parts * partial_len, |index, _| merge(index));
    }
}

/// One head of keys in one batch. Its queries are numbered by token, and within a token by head.
#[derive(Clone, Copy)]
struct Plane {
    group: usize,
    batch: usize,
}

/// A thread's scratch.
struct Scratch {
    keys: *mut f32,
    values: *mut f32,
    queries: *mut f32,
    sums: *mut f32,
    peaks: *mut f32,
    totals: *mut f32,
    mask: *mut f32,
    row: *mut f32,
}

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    None,
    All,
    Some,
}

struct Attention<'a> {
    kernels: &'a Kernels,
    inputs: &'a [View],
    output: &'a View,
    scale: f32,
    softcap: f32,
    /// Heads of queries for each head of keys.
    sharing: usize,
}

impl Attention<'_> {
    fn lens(&self) -> (usize, usize) {
        (self.inputs[1].shape[0], self.inputs[2].shape[0])
    }

    unsafe fn divide(&self, scratch: *mut u8) -> Scratch {
        let ((key_len, value_len), mut next) = (self.lens(), scratch.cast::<f32>());
        let mut take = |rows: usize, len: usize| {
            next = next.add(rows * padded(len));
            next.sub(rows * padded(len))
        };
        let (keys, values) = (take(BLOCK_KEYS, key_len), take(BLOCK_KEYS, value_len));
        if key_len != padded(key_len) || value_len != padded(value_len) {
            keys.write_bytes(0, BLOCK_KEYS * (padded(key_len) + padded(value_len)));
        }
        Scratch {
            keys,
            values,
            queries: take(BLOCK_QUERIES, key_len),
            sums: take(BLOCK_QUERIES, value_len),
            peaks: take(1, BLOCK_QUERIES),
            totals: take(1, BLOCK_QUERIES),
            mask: take(2 * MAX_LANES, BLOCK_KEYS),
            row: take(1, key_len.max(value_len).max(BLOCK_KEYS)),
        }
    }

    /// A query's token and head.
    fn place(&self, plane: Plane, query: usize) -> (usize, usize) {
        (query / self.sharing, plane.group * self.sharing + query % self.sharing)
    }

    /// Stores a scaled query at every `stride`th place.
    unsafe fn load_query(&self, plane: Plane, query: usize, to: *mut f32, stride: usize) {
        let (queries, (token, head)) = (&self.inputs[0], self.place(plane, query));
        let from = queries.at([token, head, plane.batch]);
        for index in 0..queries.shape[0] {
            to.add(index * stride).write(from.add(index * queries.strides[0]).cast::<f32>().read() * self.scale);
        }
    }

    /// Decodes a block into the scratch, unless it may and can be read where it lies.
    unsafe fn load_block(&self, plane: Plane, keys: &Range<usize>, scratch: &Scratch, may_stay: bool) -> KeyBlock {
        let batch = plane.batch / (self.inputs[0].shape[3] / self.inputs[1].shape[3]);
        let can_stay =
            |view: &View| view.dtype == DType::F16 && view.strides[0] == 2 && view.shape[0] == padded(view.shape[0]);
        let is_decoded = !(may_stay && self.inputs[1..3].iter().all(can_stay));
        let load = |view: &View, to: *mut f32| {
            let (data, len) = (view.at([keys.start, plane.group, batch]), padded(view.shape[0]));
            if !is_decoded {
                return Rows { data, len, stride_bytes: view.strides[1] };
            }
            let strides = [view.strides[0], view.strides[1]];
            (self.kernels.decode_rows)(
                &Matrix { data, dtype: view.dtype, columns: view.shape[0], rows: keys.len(), strides },
                to,
                len,
            );
            Rows { data: to.cast(), len, stride_bytes: 4 * len }
        };
        let (count, keys, values) =
            (keys.len(), load(&self.inputs[1], scratch.keys), load(&self.inputs[2], scratch.values));
        KeyBlock { keys, values, is_decoded, count, softcap: self.softcap }
    }

    fn mask_at(&self, mask: &View, plane: Plane, query: usize, key: usize) -> *const u8 {
        let (token, head) = self.place(plane, query);
        let outer = if mask.shape[2..] == [1, 1] {
            [token, 0, 0]
        } else {
            [token, head % mask.shape[2], plane.batch % mask.shape[3]]
        };
        mask.column(mask.at(outer), key)
    }

    /// Tells from the mask's bytes whether a block can be skipped, or the mask can.
    unsafe fn visibility(&self, plane: Plane, queries: Range<usize>, keys: &Range<usize>) -> Visibility {
        const HIDDEN_F16: [[u8; 2]; BLOCK_KEYS] = [half::f16::NEG_INFINITY.to_le_bytes(); BLOCK_KEYS];
        const HIDDEN_F32: [[u8; 4]; BLOCK_KEYS] = [f32::NEG_INFINITY.to_le_bytes(); BLOCK_KEYS];
        let Some(mask) = self.inputs.get(3) else { return Visibility::All };
        if !mask.layout.has_contiguous_rows() {
            return Visibility::Some;
        }
        let hidden = if mask.dtype == DType::F16 { HIDDEN_F16.as_flattened() } else { HIDDEN_F32.as_flattened() };
        let len = keys.len() * mask.strides[0];
        let all_equal = |pattern: &[u8]| {
            queries
                .clone()
                .all(|query| from_raw_parts(self.mask_at(mask, plane, query, keys.start), len) == &pattern[..len])
        };
        match () {
            () if all_equal(&[0; 4 * BLOCK_KEYS]) => Visibility::All,
            () if all_equal(hidden) => Visibility::None,
            () => Visibility::Some,
        }
    }

    unsafe fn many_queries(&self, plane: Plane, queries: Range<usize>, scratch: &Scratch) {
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
        for keys in blocks(0..self.inputs[1].shape[1], BLOCK_KEYS) {
            let mut block = None;
            for bundle in blocks(queries.clone(), width) {
                let (mask, count) = match self.visibility(plane, bundle.clone(), &keys) {
                    Visibility::None => continue,
                    Visibility::All => (None, keys.len()),
                    Visibility::Some => (
                        Some(scratch.mask.cast_const()),
                        self.gather_mask(plane, bundle.clone(), &keys, scratch, [1, width]),
                    ),
                };
                let block = block.get_or_insert_with(|| self.load_block(plane, &keys, scratch, false));
                block.count = count;
                (self.kernels.attend_many)(block, state(bundle.start - queries.start), mask);
            }
        }
        for (index, query) in queries.enumerate() {
            let Running { peaks, totals, sums, .. } = state(index);
            self.store(plane, query, *peaks, *totals, sums, width);
        }
    }

    /// Copies the mask into the scratch, with these strides from query to query and from key to key. Returns the
    /// count of keys up to the last that any query sees.
    unsafe fn gather_mask(
        &self,
        plane: Plane,
        queries: Range<usize>,
        keys: &Range<usize>,
        scratch: &Scratch,
        strides: [usize; 2],
    ) -> usize {
        let (mask, mut count) = (&self.inputs[3], 0);
        for (index, query) in queries.enumerate() {
            let row = mask.read(self.kernels, self.mask_at(mask, plane, query, keys.start), keys.len(), scratch.row);
            let row = from_raw_parts(row, keys.len());
            row.iter()
                .enumerate()
                .for_each(|(key, &value)| scratch.mask.add(index * strides[0] + key * strides[1]).write(value));
            count += row[count..].iter().rposition(|&value| value != f32::NEG_INFINITY).map_or(0, |last| last + 1);
        }
        count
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
            let (mask, count) = match self.visibility(plane, 0..queries, &keys) {
                Visibility::None => continue,
                Visibility::All => (None, keys.len()),
                Visibility::Some => (
                    Some(scratch.mask.cast_const()),
                    self.gather_mask(plane, 0..queries, &keys, scratch, [BLOCK_KEYS, 1]),
                ),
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

    unsafe fn store(&self, plane: Plane, query: usize, peak: f32, total: f32, sums: *const f32, stride: usize) {
        let (token, head) = self.place(plane, query);
        let sink =
            self.inputs.get(4).map_or(0.0, |sinks| (sinks.column(sinks.data, head).cast::<f32>().read() - peak).exp());
        let (factor, to) =
            (if total == 0.0 { 0.0 } else { (total + sink).recip() }, self.output.at([head, token, plane.batch]));
        for index in 0..self.output.shape[0] {
            to.add(index * self.output.strides[0]).cast::<f32>().write(sums.add(index * stride).read() * factor);
        }
    }
}

fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |first| first..range.end.min(first + size))
}
