//! The grids of the IQ1, IQ2 and IQ3 formats in one table, with a byte for each coordinate.

use std::sync::LazyLock;

use axletree_core::DType;
use axletree_quant::codebook;

const IQ2_LEVELS: &[u8] = &[8, 25, 43];

/// Each grid, with the coordinates of a point and what their level numbers stand for.
const GRIDS: [(DType, usize, &[u8]); 6] = [
    (DType::IQ1_S, 8, &[0, 1, 2]),
    (DType::IQ2_XXS, 8, IQ2_LEVELS),
    (DType::IQ2_XS, 8, IQ2_LEVELS),
    (DType::IQ2_S, 8, IQ2_LEVELS),
    (DType::IQ3_XXS, 4, &[4, 12, 20, 28, 36, 44, 52, 62]),
    (DType::IQ3_S, 4, &[1, 3, 5, 7, 9, 11, 13, 15]),
];

pub(crate) static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let grids = GRIDS.into_iter().flat_map(|(dtype, len, levels)| {
        let bits = 16 / len;
        let level = move |point: u16, i: usize| levels[usize::from(point) >> (bits * i) & ((1 << bits) - 1)];
        codebook(dtype).iter().flat_map(move |&point| (0..len).map(move |i| level(point, i)))
    });
    grids.collect()
});

/// The word of the table at which this type's grid starts, if it has one.
pub(crate) fn start(dtype: DType) -> Option<usize> {
    let owner = if dtype == DType::IQ1_M { DType::IQ1_S } else { dtype };
    let earlier = &GRIDS[..GRIDS.iter().position(|grid| grid.0 == owner)?];
    Some(earlier.iter().map(|&(dtype, len, _)| codebook(dtype).len() * len / 4).sum())
}
