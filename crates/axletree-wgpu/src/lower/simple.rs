//! The ops that work value by value or row by row.

use axletree_core::{DType, Layout, Op, Operand};

use super::function::Function;
use super::heads::{self, Passage};
use super::{Launch, Piece};
use crate::kernel::{Role, Template};

/// `None` for an op that the device has declined.
pub(super) fn launch(piece: &Piece) -> Option<Launch> {
    let (x, output, input) = (&piece.inputs[0], &piece.output, |index: usize| piece.inputs.get(index));
    let by_rows = |template| Launch::by_rows(template, &x.layout).reads("x", x).writes(output);
    let by_values = |template| Launch::for_each(template, output.layout.len()).reads("x", x).writes(output);
    Some(match piece.op {
        Op::Copy => transfer(x, output),
        Op::GetRows => copy(x, output).ids(piece),
        Op::SetRows => by_rows(Template::SetRows).ids(piece),
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::L2Norm { .. } => norm(piece, output),
        Op::SoftMax { scale } => {
            by_rows(Template::Softmax).reads("mask", input(1)).reads("sinks", input(2)).real("scale", scale)
        }
        Op::SumRows => by_rows(Template::SumRows),
        Op::ArgSort { .. } | Op::TopK { .. } => Launch::for_each(Template::Argsort, x.layout.len())
            .reads("x", x)
            .writes(output)
            .count("descending", (piece.op != Op::ArgSort { descending: false }).into()),
        Op::CumSum => by_rows(Template::CumSum),
        Op::Cast => by_values(Template::Cast),
        Op::Fill { start, step } => {
            Launch::for_each(Template::Fill, output.layout.len()).writes(output).real("start", start).real("step", step)
        }
        Op::Triangle { upper, diagonal } => {
            by_values(Template::Triangle).count("upper", upper.into()).count("diagonal", diagonal.into())
        }
        Op::SolveTriangular => Launch::for_each(Template::Solve, output.layout.len() / output.layout.shape()[1])
            .reads("x", x)
            .reads("b", input(1))
            .writes(output),
        Op::SsmConv => short_conv(piece, output),
        Op::Resample { axis } => {
            by_values(Template::Resample).reads("w", input(2)).count("axis", axis as usize).ids(piece)
        }
        Op::Pad { before, .. } => ["before0", "before1", "before2", "before3"]
            .into_iter()
            .zip(before)
            .fold(by_values(Template::Pad), |launch, (name, zeros)| launch.count(name, zeros as usize)),
        Op::Rope(_) | Op::MultiRope(..) => heads::launch(&[Passage::of_rope(piece)]),
        Op::AddId => Function::of(&piece.op)?.add_to(by_values(Template::Elementwise)).reads("b", input(1)).ids(piece),
        _ => Function::of(&piece.op)?.add_to(elementwise(piece)),
    })
}

fn elementwise(piece: &Piece) -> Launch {
    let len = piece.output.layout.len();
    let mut operands: Vec<Operand> = [&piece.output].into_iter().chain(&piece.inputs).copied().collect();
    let in_one_row = |operand: &Operand| {
        let layout = operand.layout.reshape(&[len]).ok()?;
        Some(Operand { layout, ..*operand })
    };
    if let Some(rows) = operands.iter().map(in_one_row).collect() {
        operands = rows;
    }
    Launch::for_each(Template::Elementwise, len)
        .reads("x", &operands[1])
        .reads("b", operands.get(2))
        .writes(&operands[0])
}

/// Copies each input to its part of the result.
pub(super) fn concat(piece: &Piece, axis: usize) -> Vec<Launch> {
    let (output, joint) = (piece.output, piece.inputs[0].layout.shape()[axis]);
    let parts = [0..joint, joint..output.layout.shape()[axis]].map(|range| Operand {
        layout: output.layout.slice(axis, range).expect("the inputs are whole blocks"),
        ..output
    });
    piece.inputs.iter().zip(&parts).map(|(x, part)| transfer(x, part)).collect()
}

fn transfer(x: &Operand, output: &Operand) -> Launch {
    let [x, output] = as_words([*x, *output]).unwrap_or([*x, *output]);
    copy(&x, &output)
}

/// Both sides of a copy as plain words, if that is all that it moves.
fn as_words([from, to]: [Operand; 2]) -> Option<[Operand; 2]> {
    let words = |operand: Operand| {
        let layout = &operand.layout;
        let is_whole = layout.dtype() == to.layout.dtype() && layout.is_contiguous() && layout.size().is_multiple_of(4);
        let layout = Layout::new(DType::I32, &[layout.size() / 4]).and_then(|words| words.at(layout.offset()));
        Some(Operand { layout: layout.ok().filter(|_| is_whole)?, ..operand })
    };
    Some([words(from)?, words(to)?])
}

fn copy(x: &Operand, output: &Operand) -> Launch {
    let (from, to) = (x.layout.dtype(), output.layout.dtype());
    let (role, step) =
        if from.is_quantized() && from != to { (Role::Runs, 16) } else { (Role::Values, to.block_len()) };
    Launch::for_each(Template::Copy, output.layout.len() / step)
        .tensor("x", role, x)
        .writes(output)
        .constant("step", step)
}

pub(super) fn norm(piece: &Piece, output: &Operand) -> Launch {
    let (Op::RmsNorm { eps } | Op::LayerNorm { eps } | Op::L2Norm { eps }) = piece.op else {
        unreachable!("it is called only for norms")
    };
    let x = &piece.inputs[0];
    Launch::by_rows(Template::Norm, &x.layout)
        .reads("x", x)
        .writes(output)
        .real("eps", eps)
        .constant("centred", matches!(piece.op, Op::LayerNorm { .. }).into())
        .constant("unit_length", matches!(piece.op, Op::L2Norm { .. }).into())
}

pub(super) fn short_conv(piece: &Piece, output: &Operand) -> Launch {
    let launch = Launch::for_each(Template::ShortConv, output.layout.len());
    launch.reads("x", &piece.inputs[0]).reads("w", &piece.inputs[1]).writes(output)
}
