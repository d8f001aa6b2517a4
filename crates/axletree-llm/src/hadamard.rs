//! The rotation that goes with a quantized KV cache.
//!
//! Keys have a few channels far larger than the rest, and a block's one scale would round the rest away. A Hadamard
//! transform spreads them over the head. It is orthogonal, so rotating the queries too keeps every score, and it is
//! its own inverse, so rotating attention's result undoes the rotation of the values.

/// Larger ones cost more and spread no better.
const MAX_ORDER: usize = 128;

/// The size of the transform for heads of this size: a power of two that divides it.
pub(crate) fn order(head_dim: usize) -> usize {
    (1 << head_dim.trailing_zeros()).min(MAX_ORDER)
}

/// Sylvester's matrix, normalized.
pub(crate) fn matrix(order: usize) -> Vec<f32> {
    let scale = (order as f32).sqrt().recip();
    let entry = |row: usize, column: usize| if (row & column).count_ones().is_multiple_of(2) { scale } else { -scale };
    (0..order * order).map(|index| entry(index / order, index % order)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_matrix_is_its_own_inverse() {
        assert_eq!([64, 96, 128, 256].map(order), [64, 32, 128, 128]);
        let matrix = matrix(32);
        for (row, column) in (0..32 * 32).map(|index| (index / 32, index % 32)) {
            let product: f32 = (0..32).map(|k| matrix[row * 32 + k] * matrix[k * 32 + column]).sum();
            assert!((product - f32::from(row == column)).abs() < 1e-6);
        }
    }
}
