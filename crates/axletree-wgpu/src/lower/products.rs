//! Chooses among the kernels for matrix products.

use axletree_core::{DType, Operand};

use super::{Launch, Piece, Target};
use crate::card::Matrices;
use crate::kernel::{Role, Template};

/// Up to this many tokens, most of a tile would be empty.
const MATVEC_TOKENS: usize = 12;
const MATVEC_WORKERS: u32 = 64;
const MATVEC_ROWS: usize = 4;
const TILE: usize = 64;

pub(super) fn has_few_tokens(piece: &Piece) -> bool {
    piece.inputs[1].layout.shape()[1] <= MATVEC_TOKENS
}

pub(super) fn product(piece: &Piece, target: &Target) -> Launch {
    let (w, x, output) = (&piece.inputs[0], &piece.inputs[1], &piece.output);
    if has_few_tokens(piece) {
        return matvec(x, &[(w, output)]);
    }
    let [rows, tokens, a, b] = output.layout.shape();
    let tiles = rows.div_ceil(TILE) * tokens.div_ceil(TILE) * a * b;
    // F16 has neither the precision of F32 nor the range of BF16.
    let launch = match target.abilities.matrices.filter(|_| ![DType::F32, DType::BF16].contains(&w.layout.dtype())) {
        Some(Matrices { side, widest_subgroup }) => {
            Launch::new(Template::Matrices, 4 * widest_subgroup, tiles).constant("side", side as usize)
        }
        None => Launch::new(Template::Tiles, 256, tiles),
    };
    launch.runs("w", w).runs("x", x).writes(output)
}

/// Up to three matrices, each with its result, times the same few tokens.
pub(super) fn matvec(x: &Operand, products: &[(&Operand, &Operand)]) -> Launch {
    let [_, tokens, a, b] = x.layout.shape();
    let columns = if tokens == 1 { 1 } else { 4 };
    let row_groups: usize = products.iter().map(|(w, _)| w.layout.shape()[1].div_ceil(MATVEC_ROWS)).sum();
    let launch = Launch::new(Template::Matvec, MATVEC_WORKERS, row_groups * tokens.div_ceil(columns) * a * b);
    let named = products.iter().zip([("w", "out"), ("w1", "out1"), ("w2", "out2")]);
    named
        .fold(launch, |launch, (&(w, output), names)| launch.runs(names.0, w).tensor(names.1, Role::Written, output))
        .runs("x", x)
        .count("row_groups", row_groups)
        .constant("columns", columns)
}

pub(super) fn experts(piece: &Piece) -> Launch {
    let output = &piece.output.layout;
    Launch::new(Template::Matvec, MATVEC_WORKERS, output.shape()[0].div_ceil(MATVEC_ROWS) * output.rows())
        .runs("w", &piece.inputs[0])
        .runs("x", &piece.inputs[1])
        .writes(&piece.output)
        .ids(piece)
        .constant("columns", 1)
}
