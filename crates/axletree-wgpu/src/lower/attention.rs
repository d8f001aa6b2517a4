//! Fused attention. When there are too few queries to fill a GPU, the cache is split among groups too.

use axletree_core::{DType, Layout};

use super::launch::small;
use super::{Launch, Piece, Source};
use crate::kernel::{Role, Template};

const WORKERS: usize = 64;
const QUERIES: usize = 4;
/// The room for queries is one of these, so that usual heads leave room for more groups.
const USUAL_HEAD: usize = 256;
pub(super) const MAX_HEAD: usize = 576;
/// Splitting stops at this many groups.
const ENOUGH_GROUPS: usize = 512;

/// A record is a query's sums over one part of the cache, its top logit and its total.
fn record_len(output: &Layout) -> usize {
    output.shape()[0] + 2
}

pub(super) fn scratch_size(keys: &Layout, output: &Layout) -> usize {
    let records = output.rows().saturating_mul(keys.shape()[1].div_ceil(WORKERS));
    4 * record_len(output) * records.min(ENOUGH_GROUPS * QUERIES)
}

pub(super) fn launches(piece: &Piece, scale: f32, softcap: f32) -> Vec<Launch> {
    let ([width, tokens, heads, batches], [_, cells, caches, _]) =
        (piece.inputs[0].layout.shape(), piece.inputs[1].layout.shape());
    let (output, sinks) = (&piece.output, piece.inputs.get(4));
    let groups = (tokens * heads / caches).div_ceil(QUERIES) * caches * batches;
    let span = cells.div_ceil((ENOUGH_GROUPS / groups).max(1)).max(1).next_multiple_of(WORKERS);
    let splits = cells.div_ceil(span).max(1);
    let attend = Launch::new(Template::Attention, WORKERS as u32, groups * splits)
        .runs("q", &piece.inputs[0])
        .runs("k", &piece.inputs[1])
        .runs("v", &piece.inputs[2])
        .reads("mask", piece.inputs.get(3))
        .real("scale", scale)
        .real("softcap", softcap)
        .constant("head", if width > USUAL_HEAD { MAX_HEAD } else { USUAL_HEAD })
        .count("span", span)
        .count("splits", splits);
    if splits == 1 {
        return vec![attend.reads("sinks", sinks).writes(output)];
    }
    let records = small(DType::F32, &[record_len(&output.layout), splits, output.layout.rows()]);
    let merge = Launch::for_each(Template::Merge, output.layout.len()).reads("sinks", sinks).writes(output);
    vec![
        attend.argument("records", Role::Written, Source::Scratch, records),
        merge.argument("records", Role::Values, Source::Scratch, records),
    ]
}
