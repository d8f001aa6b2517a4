//! Fused attention. The queries that share a head of keys are handled together, so the cache is read once for them.
//!
//! Many queries are divided into blocks. Where that gives few work items, the cache is divided too, and its parts are
//! merged afterwards. Neither division depends on the number of threads, so neither do the results.

mod few;
mod many;
mod mask;
mod parts;

use std::ops::Range;

use axletree_core::{DType, Operand};

use self::parts::{MAX_PARTS, partial_len};
use super::{Context, ScratchSize};
use crate::isa::MAX_LANES;
use crate::kernels::{BLOCK_KEYS, Kernels, KeyBlock, Matrix, Rows, reads_in_place};
use crate::view::View;

/// Queries in a work item, which share the cost of decoding keys and values.
const BLOCK_QUERIES: usize = 128;
/// The most queries in a plane that count as few. They fit the scratch's mask.
const MAX_FEW: usize = MAX_LANES * 3 / 2;
/// From this length of head on, summing across lanes costs less than leaving lanes idle.
const LONG_HEAD: usize = 256;

fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
}

pub(super) fn scratch_size(inputs: &[Operand]) -> ScratchSize {
    let ([key_len, tokens, heads, batches], [value_len, _, groups, _]) =
        (inputs[0].layout.shape(), inputs[2].layout.shape());
    let widths = padded(key_len) + padded(value_len);
    let divided_queries = (tokens * heads * batches).min((groups * batches).saturating_mul(MAX_FEW).max(BLOCK_QUERIES));
    ScratchSize {
        mask_summary: inputs
            .get(3)
            .map_or(0, |mask| mask.layout.rows().saturating_mul(mask.layout.shape()[0].div_ceil(BLOCK_KEYS))),
        partial_results: divided_queries.saturating_mul(4 * MAX_PARTS * partial_len(value_len)),
        per_thread: 4
            * ((BLOCK_KEYS + BLOCK_QUERIES + 1) * widths + 2 * BLOCK_QUERIES + (2 * MAX_LANES + 1) * BLOCK_KEYS),
        ..ScratchSize::default()
    }
}

pub(super) unsafe fn run(
    context: &mut Context,
    scale: f32,
    softcap: f32,
    inputs: &[View],
    list: Option<&View>,
    output: &View,
) {
    let ([_, tokens, heads, batches], [_, _, groups, _]) = (inputs[0].shape, inputs[1].shape);
    let (kernels, sharing) = (context.kernels, heads / groups);
    let attention =
        Attention { kernels, inputs, list, output, scale, softcap, sharing, mask_summary: context.mask_summary };
    attention.summarize_mask(context);
    let (queries, planes) = (tokens * sharing, groups * batches);
    let is_few = queries <= if attention.lens().0 < LONG_HEAD { kernels.lanes } else { kernels.lanes * 3 / 2 };
    let most_parts = if is_few { MAX_PARTS } else { (MAX_PARTS / (planes * queries.div_ceil(BLOCK_QUERIES))).max(1) };
    let parts = attention.parts(most_parts, planes, queries, context.partial_results);
    if is_few {
        attention.run_few(context, &parts);
    } else {
        attention.run_many(context, &parts);
    }
    if parts.count > 1 {
        let values = parts.count * partial_len(output.shape[0]);
        context
            .threads
            .each_row(planes * queries, values, |row, _| attention.merge(&parts, row / queries, row % queries));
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

struct Attention<'a> {
    kernels: &'a Kernels,
    inputs: &'a [View],
    /// Each batch's rows of the cache, if they are not simply all of them.
    list: Option<&'a View>,
    output: &'a View,
    scale: f32,
    softcap: f32,
    /// Heads of queries for each head of keys.
    sharing: usize,
    /// For each row of the mask, a byte for each block of keys.
    mask_summary: *mut u8,
}

impl Attention<'_> {
    fn lens(&self) -> (usize, usize) {
        (self.inputs[1].shape[0], self.inputs[2].shape[0])
    }

    fn plane(&self, index: usize) -> Plane {
        let groups = self.inputs[1].shape[2];
        Plane { group: index % groups, batch: index / groups }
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

    /// The first cache row of these keys, a step, and how many of them follow at that step. Sequences that generate
    /// together take rows in turn, so even theirs are evenly spaced.
    unsafe fn even_run(&self, plane: Plane, keys: Range<usize>) -> (usize, usize, usize) {
        let Some(list) = self.list else { return (keys.start, 1, keys.len()) };
        let last = self.inputs[1].layout.shape()[1] - 1;
        let row = |key: usize| (list.integer(keys.start + key, [plane.batch, 0, 0]).max(0) as usize).min(last);
        let (first, step) = (row(0), if keys.len() > 1 { row(1).saturating_sub(row(0)) } else { 1 });
        (first, step, (1..keys.len()).find(|&key| row(key) != first + key * step).unwrap_or(keys.len()))
    }

    /// Decodes a block into the scratch, unless it may and can be read where it lies.
    unsafe fn load_block(&self, plane: Plane, keys: &Range<usize>, scratch: &Scratch, may_stay: bool) -> KeyBlock {
        let batch = plane.batch / (self.inputs[0].shape[3] / self.inputs[1].shape[3]);
        let first_run = self.even_run(plane, keys.clone());
        let load = |view: &View, to: *mut f32| {
            let (dtype, len) = (view.dtype, padded(view.shape[0]));
            let matrix = |(first, step, rows): (usize, usize, usize)| {
                let (data, strides) = (view.at([first, plane.group, batch]), [view.strides[0], step * view.strides[1]]);
                Matrix { data, dtype, columns: view.shape[0], rows, strides }
            };
            let mut run = matrix(first_run);
            let (data, [value_stride, stride], is_whole) = (run.data, run.strides, run.rows == keys.len());
            if may_stay
                && is_whole
                && reads_in_place(dtype)
                && value_stride == dtype.block_bytes()
                && view.shape[0] == len
            {
                let ahead = data.wrapping_add(BLOCK_KEYS.wrapping_mul(stride));
                return Rows { data, dtype, len, stride_bytes: stride, ahead, ahead_stride: stride };
            }
            let mut done = 0;
            loop {
                (self.kernels.decode_rows)(&run, to.add(done * len), len);
                done += run.rows;
                if done == keys.len() {
                    break;
                }
                run = matrix(self.even_run(plane, keys.start + done..keys.end));
            }
            Rows { data: to.cast(), dtype: DType::F32, len, stride_bytes: 4 * len, ahead: to.cast(), ahead_stride: 0 }
        };
        let (k, v, count) = (&self.inputs[1], &self.inputs[2], keys.len());
        let keys = load(k, scratch.keys);
        // In latent attention each value is the start of its key.
        let is_latent = (k.data, k.dtype, k.strides) == (v.data, v.dtype, v.strides) && v.shape[0] <= k.shape[0];
        let values = match is_latent {
            true => Rows { len: padded(v.shape[0]), ..keys.without_prefetch() },
            false => load(v, scratch.values),
        };
        KeyBlock { keys, values, count, softcap: self.softcap }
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
