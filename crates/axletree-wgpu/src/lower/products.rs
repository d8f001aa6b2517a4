//! Chooses among the kernels for matrix products.

use axletree_core::{DType, Layout, Op, Operand};

use super::launch::small;
use super::{Launch, Piece, Source, Target};
use crate::kernel::{Role, Template};

/// Up to this many tokens, most of a tile would be empty.
const MATVEC_TOKENS: usize = 12;
const MATVEC_WORKERS: usize = 128;
const TEAM_ROWS: usize = 4;
const TILE_ROWS: usize = 64;
const TILE_TOKENS: usize = 64;
/// An expert gets only a share of the tokens.
const EXPERT_TILE_TOKENS: usize = 32;
/// With fewer tokens than this for each expert, reading its matrix again for each is quicker than a tile.
const LEAST_TOKENS_FOR_EACH_EXPERT: usize = 4;
const MOST_TILED_EXPERTS: usize = 1024;

/// What the kernels call a product's matrix, its result, its addend, and its bias for each expert.
const NAMES: [[&str; 4]; 4] = [
    ["w", "out", "addend", "bias"],
    ["w1", "out1", "addend1", "bias1"],
    ["w2", "out2", "addend2", "bias2"],
    ["w3", "out3", "addend3", "bias3"],
];
pub(super) const MOST_TOGETHER: usize = NAMES.len();

/// A `MatMul` or a `MatMulId`, and what is then added to its result.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) piece: &'a Piece,
    pub(super) addend: Option<&'a Operand>,
    pub(super) output: &'a Operand,
}

impl<'a> Product<'a> {
    pub(super) fn of(piece: &'a Piece) -> Product<'a> {
        Product { piece, addend: None, output: &piece.output }
    }

    fn add_inputs(&self, launch: Launch, [w, addend, bias]: [&'static str; 3]) -> Launch {
        launch
            .runs(w, &self.piece.inputs[0])
            .reads(if self.piece.op == Op::MatMul { addend } else { bias }, self.addend)
    }

    fn add_to(&self, launch: Launch, [w, out, addend, bias]: [&'static str; 4]) -> Launch {
        self.add_inputs(launch, [w, addend, bias]).tensor(out, Role::Written, self.output)
    }
}

pub(super) fn has_few_tokens(piece: &Piece) -> bool {
    let output = &piece.output.layout;
    match piece.op {
        Op::MatMul => output.shape()[1] <= MATVEC_TOKENS,
        _ => {
            output.shape()[2] <= MATVEC_TOKENS
                || output.rows() < LEAST_TOKENS_FOR_EACH_EXPERT * piece.id_count
                || piece.inputs[0].layout.shape()[2] > MOST_TILED_EXPERTS
        }
    }
}

/// Whether values of this type may be rounded to F16, which has neither the precision of F32 nor the range of BF16.
pub(super) fn suits_matrices(operand: &Operand) -> bool {
    ![DType::F32, DType::BF16].contains(&operand.layout.dtype())
}

pub(super) fn launches(product: Product, target: &Target) -> Vec<Launch> {
    let piece = product.piece;
    let (w, x, [rows, tokens, a, b]) = (&piece.inputs[0], &piece.inputs[1], piece.output.layout.shape());
    if has_few_tokens(piece) {
        return vec![matvec(x, &[product], None, target)];
    }
    let tiles = |across: usize, tokens: usize| {
        let groups = rows.div_ceil(TILE_ROWS) * across;
        let launch = match target.abilities.matrices.filter(|_| suits_matrices(w)) {
            Some(matrices) => Launch::on_matrices(Template::Matrices, matrices, groups),
            None => Launch::new(Template::Tiles, 256, groups),
        };
        product.add_to(launch, NAMES[0]).runs("x", x).constant("tokens", tokens)
    };
    if piece.op == Op::MatMul {
        return vec![tiles(tokens.div_ceil(TILE_TOKENS) * a * b, TILE_TOKENS)];
    }
    let lists = lists(&w.layout, &piece.output.layout);
    let route = Launch::new(Template::Route, 256, 1)
        .ids(piece)
        .argument("lists", Role::Written, Source::Scratch, lists)
        .count("experts", w.layout.shape()[2])
        .constant("tokens", EXPERT_TILE_TOKENS)
        .constant("most_experts", MOST_TILED_EXPERTS)
        .slower(0);
    vec![route, tiles(lists.shape()[1], EXPERT_TILE_TOKENS).argument("lists", Role::Values, Source::Scratch, lists)]
}

/// Room for the tiles of an expert product: each expert's last one may be nearly empty, as may that of rows with none.
pub(super) fn lists(w: &Layout, output: &Layout) -> Layout {
    let count = output.rows() / EXPERT_TILE_TOKENS + output.rows().min(w.shape()[2] + 1);
    small(DType::I32, &[EXPERT_TILE_TOKENS + 2, count])
}

/// Several matrices times the same few tokens. With a gate there is one, which the gate's product then acts on.
pub(super) fn matvec(x: &Operand, products: &[Product], gate: Option<Product>, target: &Target) -> Launch {
    let (first, [len, ..]) = (products[0].piece, x.layout.shape());
    let [_, tokens, a, b] = first.output.layout.shape();
    let mut matrices = products.iter().chain(&gate).map(|product| product.piece.inputs[0].layout.dtype());
    let has_blocks = matrices.clone().any(DType::is_quantized);
    let integers = target.abilities.integer_dots && matrices.all(DType::is_quantized);
    let columns = if tokens == 1 || first.op == Op::MatMulId { 1 } else { 4 };
    let stretch = if integers { 2 * MATVEC_WORKERS } else { MATVEC_WORKERS } / columns;
    // A worker takes two runs of blocks at a time, or one of plain numbers.
    let steps = stretch.min(len.div_ceil(16)) / if has_blocks { 2 } else { 1 };
    let team = 1 << steps.clamp(4, 32).ilog2();
    let group_rows = MATVEC_WORKERS / team * TEAM_ROWS;
    let row_groups: usize = products.iter().map(|product| product.output.layout.shape()[0].div_ceil(group_rows)).sum();
    let launch = Launch::new(Template::Matvec, MATVEC_WORKERS as u32, row_groups * tokens.div_ceil(columns) * a * b);
    let launch = products.iter().zip(NAMES).fold(launch, |launch, (product, names)| product.add_to(launch, names));
    let launch =
        gate.iter().fold(launch, |launch, gate| gate.add_inputs(launch, ["w_gate", "addend_gate", "bias_gate"]));
    if first.op == Op::MatMulId { launch.ids(first) } else { launch }
        .runs("x", x)
        .count("row_groups", row_groups)
        .count("team", team)
        .constant("products", products.len())
        .constant("columns", columns)
        .constant("stretch", stretch)
        .constant("integers", integers.into())
}
