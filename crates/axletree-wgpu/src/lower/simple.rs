//! The ops that work value by value or row by row.

use axletree_core::{Binary, DType, Glu, Layout, Op, Operand, Rope, Unary};

use super::launch::small;
use super::{Launch, Piece, Source};
use crate::kernel::{Role, Template};

/// An op of one or two values, as an expression in `a`, `b` and two parameters.
pub(super) struct Function(&'static str, [f32; 2]);

impl Function {
    pub(super) fn of(op: &Op) -> Option<Function> {
        let plain = |text| Function(text, [0.0; 2]);
        Some(match *op {
            Op::Binary(Binary::Add) | Op::AddId => plain("a + b"),
            Op::Binary(Binary::Sub) => plain("a - b"),
            Op::Binary(Binary::Mul) => plain("a * b"),
            Op::Binary(Binary::Div) => plain("a / b"),
            Op::Unary(Unary::Affine { scale, bias }) => Function("a * p.first + p.second", [scale, bias]),
            Op::Unary(Unary::Clamp { min, max }) => Function("max(min(a, p.second), p.first)", [min, max]),
            Op::Unary(Unary::Relu) => plain("max(a, 0)"),
            Op::Unary(Unary::Sigmoid) => plain("sigmoid(a)"),
            Op::Unary(Unary::Silu) => plain("a * sigmoid(a)"),
            Op::Unary(Unary::Gelu) => plain("gelu(a)"),
            Op::Unary(Unary::Tanh) => plain("hyperbolic_tangent(a)"),
            Op::Glu(Glu::Silu) => plain("a * sigmoid(a) * b"),
            Op::Glu(Glu::Gelu) => plain("gelu(a) * b"),
            Op::Glu(Glu::ClampedSilu { alpha, limit }) => Function(
                "min(a, p.second) * sigmoid(p.first * min(a, p.second)) * (max(min(b, p.second), -p.second) + 1)",
                [alpha, limit],
            ),
            _ => return None,
        })
    }

    pub(super) fn add_to(self, launch: Launch) -> Launch {
        let Function(text, [first, second]) = self;
        Launch { function: Some(text), ..launch }.real("first", first).real("second", second)
    }
}

/// `None` for an op that the device has declined.
pub(super) fn launch(piece: &Piece) -> Option<Launch> {
    let (x, output, input) = (&piece.inputs[0], &piece.output, |index: usize| piece.inputs.get(index));
    let by_rows = |template| Launch::by_rows(template, &x.layout).reads("x", x).writes(output);
    let by_values = |template| Launch::for_each(template, output.layout.len()).reads("x", x).writes(output);
    Some(match piece.op {
        Op::Copy => {
            let [x, output] = as_words([*x, *output]).unwrap_or([*x, *output]);
            copy(&x, &output)
        }
        Op::GetRows => copy(x, output).ids(piece),
        Op::SetRows => by_rows(Template::SetRows).ids(piece),
        Op::RmsNorm { .. } | Op::LayerNorm { .. } => norm(piece, output),
        Op::SoftMax { scale } => {
            by_rows(Template::Softmax).reads("mask", input(1)).reads("sinks", input(2)).real("scale", scale)
        }
        Op::SumRows => by_rows(Template::SumRows),
        Op::ArgSort { descending } => by_values(Template::Argsort).count("descending", descending.into()),
        Op::Pad { before, .. } => ["before0", "before1", "before2", "before3"]
            .into_iter()
            .zip(before)
            .fold(by_values(Template::Pad), |launch, (name, zeros)| launch.count(name, zeros as usize)),
        Op::Rope(rope) => rotate(piece, &rope),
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
    let (centred, eps) = match piece.op {
        Op::LayerNorm { eps } => (1, eps),
        Op::RmsNorm { eps } => (0, eps),
        _ => unreachable!("it is called only for norms"),
    };
    let x = &piece.inputs[0];
    Launch::by_rows(Template::Norm, &x.layout)
        .reads("x", x)
        .writes(output)
        .real("eps", eps)
        .constant("centred", centred)
}

fn rotate(piece: &Piece, rope: &Rope) -> Launch {
    let (x, pairs) = (&piece.inputs[0], rope.dims as usize / 2);
    let rates = (0..pairs).map(|pair| (f64::from(rope.frequency(pair)) * std::f64::consts::FRAC_2_PI) as f32);
    Launch::for_each(Template::Rope, x.layout.shape()[0].div_ceil(2) * x.layout.rows())
        .reads("x", x)
        .reads("positions", &piece.inputs[1])
        .reads("factors", piece.inputs.get(2))
        .argument("rates", Role::Values, Source::Table(rates.collect()), small(DType::F32, &[pairs]))
        .writes(&piece.output)
        .real("magnitude", rope.magnitude)
        .count("halves", rope.halves.into())
}
