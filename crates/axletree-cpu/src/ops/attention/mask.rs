//! What the mask leaves of a block of keys.

use std::ops::Range;
use std::slice::from_raw_parts;

use axletree_core::DType;

use super::{Attention, Plane, Scratch};
use crate::kernels::BLOCK_KEYS;
use crate::view::View;

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    None,
    All,
    Some,
}

impl Attention<'_> {
    /// Unless the whole block is hidden: the mask to add, if any, and the count of keys that matter.
    pub(super) unsafe fn visible(
        &self,
        plane: Plane,
        queries: Range<usize>,
        keys: &Range<usize>,
        scratch: &Scratch,
        strides: [usize; 2],
    ) -> Option<(Option<*const f32>, usize)> {
        match self.visibility(plane, queries.clone(), keys) {
            Visibility::None => None,
            Visibility::All => Some((None, keys.len())),
            Visibility::Some => Some((Some(scratch.mask), self.gather_mask(plane, queries, keys, scratch, strides))),
        }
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
}
