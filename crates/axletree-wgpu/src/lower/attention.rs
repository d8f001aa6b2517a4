//! Fused attention. When there are too few queries to fill a GPU, the cache is split among groups too.

use axletree_core::{DType, Layout};

use super::launch::small;
use super::products::suits_matrices;
use super::{Launch, Piece, Source, Target};
use crate::kernel::{Role, Template};

/// Both kernels go through this many cells at a time.
const CELLS: usize = 64;
/// A group's queries, without matrices and with them.
const QUERIES: usize = 4;
const MATRIX_QUERIES: usize = 32;
/// The room for queries is one of these, so that usual heads leave room for more groups.
const USUAL_HEAD: usize = 256;
pub(super) const MAX_HEAD: usize = 576;
/// The columns of values whose sums fit the registers of a group with matrices.
const WIDEST_SLICE: usize = 256;
/// Splitting stops at this many groups, or at this many records.
const ENOUGH_GROUPS: usize = 512;
const MOST_RECORDS: usize = 4096;

/// A record is a query's sums over one part of the cache, its top logit and its total.
fn record_len(output: &Layout) -> usize {
    output.shape()[0] + 2
}

pub(super) fn scratch_size(keys: &Layout, output: &Layout) -> usize {
    let records = output.rows().saturating_mul(keys.shape()[1].div_ceil(CELLS));
    4 * record_len(output) * records.min(MOST_RECORDS)
}

pub(super) fn launches(piece: &Piece, scale: f32, softcap: f32, target: &Target) -> Vec<Launch> {
    let ([q, k, v], output, sinks) = ([0, 1, 2].map(|input| &piece.inputs[input]), &piece.output, piece.inputs.get(4));
    let ([key_len, tokens, heads, batches], [value_len, cells, caches, _]) = (q.layout.shape(), v.layout.shape());
    let sharers = tokens * heads / caches;
    let fills_matrices = sharers >= MATRIX_QUERIES / 2 && suits_matrices(k) && suits_matrices(v);
    let attend = match target.abilities.matrices.filter(|_| fills_matrices) {
        Some(matrices) => {
            let slice = value_len.next_power_of_two().clamp(64, WIDEST_SLICE);
            let groups = sharers.div_ceil(MATRIX_QUERIES) * value_len.div_ceil(slice) * caches * batches;
            Launch::on_matrices(Template::AttentionMatrices, matrices, groups).constant("slice", slice).slower(2)
        }
        None => Launch::new(Template::Attention, CELLS as u32, sharers.div_ceil(QUERIES) * caches * batches)
            .constant("head", if key_len > USUAL_HEAD { MAX_HEAD } else { USUAL_HEAD })
            .slower(8),
    };
    let wanted = (ENOUGH_GROUPS / attend.groups as usize).min(MOST_RECORDS / output.layout.rows());
    let span = cells.div_ceil(wanted.max(1)).max(1).next_multiple_of(CELLS);
    let splits = cells.div_ceil(span).max(1);
    let attend = Launch { groups: attend.groups * splits as u32, ..attend }
        .runs("q", q)
        .runs("k", k)
        .runs("v", v)
        .reads("mask", piece.inputs.get(3))
        .real("scale", scale)
        .real("softcap", softcap)
        .count("span", span)
        .count("splits", splits);
    if splits == 1 {
        return vec![attend.reads("sinks", sinks).writes(output)];
    }
    let records = small(DType::F32, &[record_len(&output.layout), splits, output.layout.rows()]);
    let merge = Launch::for_each(Template::Merge, output.layout.len()).reads("sinks", sinks).writes(output).slower(0);
    vec![
        attend.argument("records", Role::Written, Source::Scratch, records),
        merge.argument("records", Role::Values, Source::Scratch, records),
    ]
}
