//! RoPE, and the steps around it that the same kernel can do for queries, keys and values at once.

use axletree_core::{DType, Op, Operand};

use super::launch::small;
use super::{Launch, Piece, Source};
use crate::kernel::{Role, Template};

const NAMES: [[&str; 6]; 3] = [
    ["x0", "gain0", "eps0", "turns0", "ids0", "out0"],
    ["x1", "gain1", "eps1", "turns1", "ids1", "out1"],
    ["x2", "gain2", "eps2", "turns2", "ids2", "out2"],
];
pub(super) const MOST_TOGETHER: usize = NAMES.len();

/// What happens to a tensor of shape `[len, heads, tokens, batches]`.
#[derive(Clone, Copy)]
pub(super) struct Passage<'a> {
    pub(super) x: Operand,
    /// An RMS norm's gain and its `eps`.
    pub(super) norm: Option<(&'a Operand, f32)>,
    pub(super) rope: Option<&'a Piece>,
    /// If there are any, the output is a cache with cells in the place of tokens.
    pub(super) ids: Option<&'a Operand>,
    pub(super) output: Operand,
}

impl<'a> Passage<'a> {
    pub(super) fn of_rope(piece: &'a Piece) -> Passage<'a> {
        Passage { x: piece.inputs[0], norm: None, rope: Some(piece), ids: None, output: piece.output }
    }
}

/// The passages that turn all do so alike.
pub(super) fn launch(passages: &[Passage]) -> Launch {
    let mut launch = Launch::new(Template::Heads, 64, passages.iter().map(|passage| passage.x.layout.rows()).sum());
    for (passage, [x, gain, eps, turns, ids, out]) in passages.iter().zip(NAMES) {
        launch = launch.reads(x, &passage.x).reads(ids, passage.ids).tensor(out, Role::Written, &passage.output);
        launch = launch.constant(turns, passage.rope.is_some().into());
        if let Some(norm) = passage.norm {
            launch = launch.reads(gain, norm.0).real(eps, norm.1);
        }
    }
    if passages.iter().any(|passage| passage.ids.is_some()) {
        launch = launch.status();
    }
    passages.iter().find_map(|passage| passage.rope).into_iter().fold(launch, with_rope)
}

fn with_rope(launch: Launch, piece: &Piece) -> Launch {
    let (rope, sections) = match piece.op {
        Op::Rope(rope) => (rope, None),
        Op::MultiRope(rope, sections) => (rope, Some(sections)),
        _ => unreachable!("it is called only for RoPE"),
    };
    let pairs = rope.dims as usize / 2;
    let rates = (0..pairs).map(|pair| (f64::from(rope.frequency(pair)) * std::f64::consts::FRAC_2_PI) as f32);
    let rates = rates.chain((0..pairs).map(|pair| sections.map_or(0, |sections| sections.position(pair)) as f32));
    launch
        .reads("positions", &piece.inputs[1])
        .reads("factors", piece.inputs.get(2))
        .argument("rates", Role::Values, Source::Table(rates.collect()), small(DType::F32, &[pairs, 2]))
        .real("magnitude", rope.magnitude)
        .count("halves", rope.halves.into())
}
