//! How weights lie in device memory.
//!
//! Each field of a block format gets a plane of its own, in the format's order, so that kernels can use wide, aligned
//! loads. Since only bytes move, any range of the ordinary format is one range in each plane.

use std::ops::Range;

use axletree_core::{DType, Layout};

/// The kernels' widest load.
const ALIGNMENT: usize = 16;
/// Planes hold a multiple of this many blocks, which keeps them all aligned.
const CAPACITY_STEP: usize = 32;

/// Where each field starts, and where the last ends. formats.cuh and codebooks.cuh read the same fields.
fn fields(dtype: DType) -> Option<&'static [usize]> {
    Some(match dtype {
        DType::Q8_0 => &[0, 2, 18, 34],
        DType::Q4_0 | DType::IQ4_NL => &[0, 2, 18],
        DType::Q4_1 => &[0, 4, 20],
        DType::Q5_0 => &[0, 2, 6, 22],
        DType::Q5_1 => &[0, 4, 8, 24],
        DType::MXFP4 => &[0, 1, 17],
        DType::IQ4_XS => &[0, 8, 136],
        DType::Q2_K => &[0, 16, 80, 84],
        DType::Q3_K => &[0, 32, 96, 104, 108, 110],
        DType::Q4_K => &[0, 16, 144],
        DType::Q5_K => &[0, 16, 48, 176],
        DType::Q6_K => &[0, 128, 192, 208, 210],
        DType::IQ1_S => &[0, 2, 34, 50],
        DType::IQ1_M => &[0, 32, 48, 56],
        DType::IQ2_XXS => &[0, 2, 66],
        DType::IQ2_XS => &[0, 2, 66, 74],
        DType::IQ2_S => &[0, 2, 34, 66, 74, 82],
        DType::IQ3_XXS => &[0, 2, 66, 98],
        DType::IQ3_S => &[0, 2, 66, 74, 106, 110],
        _ => return None,
    })
}

/// Whether kernels can read this type as real numbers.
pub(crate) fn has_kernels(dtype: DType) -> bool {
    dtype.is_float() || fields(dtype).is_some()
}

/// A tensor's place in its buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) offset: usize,
    /// The bytes from there that it takes.
    pub(crate) size: usize,
    /// The blocks in a plane, or 0 if it is not repacked.
    pub(crate) capacity: usize,
    fields: &'static [usize],
}

/// The part of one field that a range of the ordinary format covers.
pub(crate) struct Stripe {
    /// The buffer's bytes.
    pub(crate) stored: Range<usize>,
    /// The first one's place in the range, and how many bytes of its field are left from there.
    first: (usize, usize),
    width: usize,
    block_bytes: usize,
}

impl Placement {
    pub(crate) fn of(layout: &Layout) -> Placement {
        let (offset, size) = (layout.offset(), layout.size());
        let plain = Placement { offset, size, capacity: 0, fields: &[] };
        if !layout.is_weights() || size == 0 {
            return plain;
        }
        let (offset, block_bytes) = (offset.next_multiple_of(ALIGNMENT), layout.dtype().block_bytes());
        let capacity = (size / block_bytes).next_multiple_of(CAPACITY_STEP);
        fields(layout.dtype()).map_or(Placement { offset, ..plain }, |fields| Placement {
            offset,
            size: capacity * block_bytes,
            capacity,
            fields,
        })
    }

    /// The bytes that weights take at any multiple of 8.
    pub(crate) fn padded_size(weights: &Layout) -> usize {
        if weights.is_empty() { 0 } else { Placement::of(weights).size + ALIGNMENT - 8 }
    }

    pub(crate) fn is_repacked(&self) -> bool {
        self.capacity > 0
    }

    /// Where a range of a repacked tensor's ordinary format is stored.
    pub(crate) fn stripes(&self, range: Range<usize>) -> impl Iterator<Item = Stripe> {
        let (Placement { offset, capacity, fields, .. }, block_bytes) = (*self, self.fields[self.fields.len() - 1]);
        let stripes = fields.windows(2).map(move |field| {
            let (start, width, plane) = (field[0], field[1] - field[0], offset + capacity * field[0]);
            let before = |end: usize| end / block_bytes * width + (end % block_bytes).saturating_sub(start).min(width);
            let (first, end) = (before(range.start), before(range.end));
            let place = first / width * block_bytes + start + first % width - range.start;
            Stripe { stored: plane + first..plane + end, first: (place, width - first % width), width, block_bytes }
        });
        stripes.filter(|stripe| !stripe.stored.is_empty())
    }
}

impl Stripe {
    /// Each run of adjacent bytes: its place in the range, and in the stripe.
    fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (&Stripe { first: (place, left), width, block_bytes, .. }, len) = (self, self.stored.len());
        let later = (left..len).step_by(width).zip((place + left + block_bytes - width..).step_by(block_bytes));
        [(place, 0..left.min(len))].into_iter().chain(later.map(move |(at, place)| (place, at..len.min(at + width))))
    }

    pub(crate) fn gather(&self, ordinary: &[u8], stored: &mut [u8]) {
        self.runs().for_each(|(place, run)| copy_short(&ordinary[place..][..run.len()], &mut stored[run]));
    }

    pub(crate) fn scatter(&self, stored: &[u8], ordinary: &mut [u8]) {
        self.runs().for_each(|(place, run)| copy_short(&stored[run.clone()], &mut ordinary[place..][..run.len()]));
    }
}

/// The common lengths are spelt out, because a call to `memcpy` for each field would double the time to load a model.
#[inline]
fn copy_short(from: &[u8], to: &mut [u8]) {
    match from.len() {
        2 => to[..2].copy_from_slice(&from[..2]),
        16 => to[..16].copy_from_slice(&from[..16]),
        _ => to.copy_from_slice(from),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_range_goes_to_its_fields_planes(
            dtype in prop::sample::select(DType::ALL.iter().copied().filter(|&d| fields(d).is_some()).collect::<Vec<_>>()),
            blocks in 1usize..70,
            eights in 0usize..4,
            ends in any::<[prop::sample::Index; 2]>(),
        ) {
            let layout = Layout::weights(dtype, &[dtype.block_len(), blocks])?.at(8 * eights)?;
            let (placement, [a, b]) = (Placement::of(&layout), ends.map(|end| end.index(layout.size() + 1)));
            let range = a.min(b)..a.max(b);
            let ordinary: Vec<u8> = range.clone().map(|at| (at % 251 + 1) as u8).collect();
            let mut stored = vec![0; layout.offset() + Placement::padded_size(&layout)];
            let (mut expected, mut back) = (stored.clone(), vec![0; range.len()]);
            for stripe in placement.stripes(range.clone()) {
                stripe.gather(&ordinary, &mut stored[stripe.stored.clone()]);
                stripe.scatter(&stored[stripe.stored.clone()], &mut back);
            }
            for (at, &byte) in range.zip(&ordinary) {
                let (block, within) = (at / dtype.block_bytes(), at % dtype.block_bytes());
                let field = placement.fields.windows(2).find(|field| within < field[1]).unwrap();
                let plane = placement.offset + placement.capacity * field[0];
                prop_assert!(plane.is_multiple_of(ALIGNMENT));
                expected[plane + block * (field[1] - field[0]) + within - field[0]] = byte;
            }
            prop_assert_eq!(stored, expected);
            prop_assert_eq!(back, ordinary);
        }
    }
}
