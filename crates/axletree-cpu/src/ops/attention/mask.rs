//! What the mask leaves of a block of keys.

use std::ops::Range;
use std::slice::from_raw_parts;

use axletree_core::DType;

use super::{Attention, Plane, Scratch, blocks};
use crate::kernels::BLOCK_KEYS;
use crate::ops::Context;
use crate::view::View;

/// Bits of the summary: some key in the block may be seen, and the mask may change some score.
const SEEN: u8 = 1;
const BIASED: u8 = 2;

impl Attention<'_> {
    /// Reads the mask once for all the heads, to tell where a block can be skipped, or the mask can.
    pub(super) unsafe fn summarize_mask(&self, context: &mut Context) {
        const HIDDEN_F16: [[u8; 2]; BLOCK_KEYS] = [half::f16::NEG_INFINITY.to_le_bytes(); BLOCK_KEYS];
        const HIDDEN_F32: [[u8; 4]; BLOCK_KEYS] = [f32::NEG_INFINITY.to_le_bytes(); BLOCK_KEYS];
        let (Some(mask), len) = (self.inputs.get(3), self.inputs[1].shape[1]) else { return };
        let hidden = if mask.dtype == DType::F16 { HIDDEN_F16.as_flattened() } else { HIDDEN_F32.as_flattened() };
        let is_contiguous = mask.strides[0] == mask.dtype.block_bytes();
        context.threads.each_row(mask.rows(), len, |row, _| {
            for keys in blocks(0..len, BLOCK_KEYS) {
                let bytes = || from_raw_parts(mask.column(mask.row(row), keys.start), keys.len() * mask.strides[0]);
                self.summary_at(row, keys.start).write(match () {
                    () if is_contiguous && [0; 4 * BLOCK_KEYS].starts_with(bytes()) => SEEN,
                    () if is_contiguous && hidden.starts_with(bytes()) => BIASED,
                    () => SEEN | BIASED,
                });
            }
        });
    }

    /// The count of keys, less the blocks at the end that the mask hides from every query.
    pub(super) unsafe fn keys_in_use(&self) -> usize {
        let (len, Some(mask)) = (self.inputs[1].shape[1], self.inputs.get(3)) else { return self.inputs[1].shape[1] };
        let is_seen =
            |&block: &usize| (0..mask.rows()).any(|row| *self.summary_at(row, block * BLOCK_KEYS) & SEEN != 0);
        (0..len.div_ceil(BLOCK_KEYS)).rfind(is_seen).map_or(0, |block| len.min((block + 1) * BLOCK_KEYS))
    }

    unsafe fn summary_at(&self, row: usize, key: usize) -> *mut u8 {
        self.mask_summary.add(row * self.inputs[1].shape[1].div_ceil(BLOCK_KEYS) + key / BLOCK_KEYS)
    }

    /// Unless the whole block is hidden: the mask to add, if any, and the count of keys that matter.
    pub(super) unsafe fn visible(
        &self,
        plane: Plane,
        queries: Range<usize>,
        keys: &Range<usize>,
        scratch: &Scratch,
        strides: [usize; 2],
    ) -> Option<(Option<*const f32>, usize)> {
        let summary = self.inputs.get(3).map_or(SEEN, |mask| {
            let rows = queries.clone().map(|query| self.mask_row(mask, plane, query));
            rows.fold(0, |bits, row| bits | *self.summary_at(row, keys.start))
        });
        match summary {
            BIASED => None,
            SEEN => Some((None, keys.len())),
            _ => Some((Some(scratch.mask), self.gather_mask(plane, queries, keys, scratch, strides))),
        }
    }

    fn mask_row(&self, mask: &View, plane: Plane, query: usize) -> usize {
        let ((token, head), [_, tokens, heads, batches]) = (self.place(plane, query), mask.shape);
        if heads * batches == 1 { token } else { token + tokens * (head % heads + heads * (plane.batch % batches)) }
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
            let start = mask.column(mask.row(self.mask_row(mask, plane, query)), keys.start);
            let row = mask.read(self.kernels, start, keys.len(), scratch.row);
            let row = from_raw_parts(row, keys.len());
            row.iter()
                .enumerate()
                .for_each(|(key, &value)| scratch.mask.add(index * strides[0] + key * strides[1]).write(value));
            count += row[count..].iter().rposition(|&value| value != f32::NEG_INFINITY).map_or(0, |last| last + 1);
        }
        count
    }
}
