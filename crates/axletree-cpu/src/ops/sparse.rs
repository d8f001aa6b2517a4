//! The ops with which DeepSeek's sparse attention chooses its keys.
#![forbid(unsafe_code)]

use axletree_core::{Node, Unary};

use super::safe::RowKernel;
use crate::isa::MAX_LANES;

/// Keys that are decoded at once.
const KEYS: usize = 48;

pub(super) fn lightning_indexer(node: &Node) -> RowKernel {
    let [len, heads, ..] = node.inputs()[0].layout.shape();
    let kernel = RowKernel::spans(move |row, out| {
        let ([token, _, stream], panel) = (row.index, row.simd.panel_width());
        let (queries, weights) = (row.spare(len * heads.next_multiple_of(panel)), row.spare(heads));
        let (keys, scores) = (row.spare(KEYS * len), row.spare(KEYS * panel));
        // The heads lie along the lanes, a panel at a time.
        queries.fill(0.0);
        for (index, values) in queries.chunks_exact_mut(panel).enumerate() {
            let first = index / len * panel;
            row.gather(0, [index % len, first, token, stream], (1, 1), &mut values[..panel.min(heads - first)]);
        }
        row.gather(2, [0, token, 0, stream], (0, 1), weights);
        out.copy_from_slice(row.input(3));
        for (first, out) in row.columns.clone().step_by(KEYS).zip(out.chunks_mut(KEYS)) {
            if len == 0 || out.iter().all(|&mask| mask == f32::NEG_INFINITY) {
                continue;
            }
            let (keys, scores) = (&mut keys[..out.len() * len], &mut scores[..out.len() * panel]);
            (first..)
                .zip(keys.chunks_exact_mut(len))
                .for_each(|(key, to)| row.gather(1, [0, 0, key, stream], (0, 1), to));
            for (queries, weights) in queries.chunks_exact(len * panel).zip(weights.chunks(panel)) {
                scores.fill(0.0);
                row.simd.add_matmul(keys, queries, scores);
                row.simd.unary_in_place(Unary::Relu, scores);
                for (out, scores) in out.iter_mut().zip(scores.chunks_exact(panel)) {
                    *out += row.simd.dot(&scores[..weights.len()], weights);
                }
            }
        }
    });
    kernel.with_spare(len.saturating_mul(heads + 2 * MAX_LANES + KEYS).saturating_add(heads + 2 * MAX_LANES * KEYS))
}

pub(super) fn top_k_mask() -> RowKernel {
    RowKernel::rows(|row, out| {
        let (mask, [i1, i2, i3], [block_len, blocks, ..]) = (row.input(0), row.index, row.shape(3));
        let scores = Some(row.input(2)).filter(|scores| !scores.is_empty());
        let listed =
            |input: usize| (0..row.shape(input)[0]).map(move |column| row.integer(input, [column, i1, i2, i3]));
        out.fill(f32::NEG_INFINITY);
        let mut keep = |cell: i32| {
            if let Some(cell) = usize::try_from(cell).ok().filter(|&cell| cell < mask.len()) {
                out[cell] = mask[cell];
            }
        };
        let is_scored =
            |pick: usize| scores.is_none_or(|scores| scores.get(pick).is_some_and(|&score| score > f32::NEG_INFINITY));
        for pick in listed(1).filter(|&pick| pick >= 0 && is_scored(pick as usize)) {
            if block_len == 0 {
                keep(pick);
            } else if (pick as usize) < blocks {
                (0..block_len).for_each(|index| keep(row.integer(3, [index, pick as usize, 0, 0])));
            }
        }
        listed(4).for_each(keep);
    })
}
