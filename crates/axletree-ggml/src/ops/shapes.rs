//! ggml's ops that are ours over other views of their operands.

use axletree_core::{Binary, DType, Glu, Op, Operand, Result};

use super::expansion::Views;
use super::{Expansion, Meaning, Reader, composed, declined};

const TRANSPOSE: [usize; 4] = [1, 0, 2, 3];

pub(super) fn copy(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let (from, to) = (inputs[0].layout.dtype(), output.layout.dtype());
    if from.is_integer() == to.is_integer() {
        check_rounding(from, to)?;
        return e.apply_into(Op::Copy, inputs, output);
    }
    let x = if inputs[0].shape() == output.shape() {
        inputs[0]
    } else {
        e.contiguous(inputs[0])?.reshape(&output.shape())?
    };
    e.apply_into(Op::Cast, &[x], output)
}

pub(super) fn set_rows(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let rows = e.as_f32(inputs[0])?;
    e.apply_into(Op::SetRows, &[rows, inputs[1]], output)
}

fn check_rounding(from: DType, to: DType) -> Result<()> {
    if matches!(from, DType::F16 | DType::BF16) && to.is_quantized() {
        return Err(declined("16-bit values often lie halfway between two codes, which the host rounds its own way"));
    }
    Ok(())
}

/// A GLU's two inputs may be the halves of each row.
pub(super) fn glu(kind: Glu, swapped: bool) -> Meaning {
    composed(move |e, inputs, output| {
        let &[both] = inputs else { return e.apply_into(Op::Glu(kind), inputs, output) };
        let len = both.shape()[0] / 2;
        let [gate, up] = if swapped { [len, 0] } else { [0, len] }.map(|start| both.slice(0, start..start + len));
        e.apply_into(Op::Glu(kind), &[gate?, up?], output)
    })
}

/// Copies through strides of zero: once for each longer dimension that repeats, and once for all that have one index.
pub(super) fn repeat(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let (mut x, to) = (inputs[0], output.shape());
    for axis in 0..4 {
        let mut shape = x.shape();
        if shape[axis] <= 1 || shape[axis] == to[axis] {
            continue;
        }
        let (times, dense) = (to[axis] / shape[axis], e.contiguous(x)?);
        let rows = dense.reshape(&[shape[..=axis].iter().product(), 1, shape[axis + 1..].iter().product()])?;
        shape[axis] *= times;
        let is_last = shape == to && output.layout.is_contiguous();
        x = if is_last { output } else { e.reserve(x.layout.dtype(), &shape)? };
        let source = stretched(rows, [rows.shape()[0], times, rows.shape()[2], 1])?;
        e.copy(source, x.reshape(&source.shape())?)?;
        if is_last {
            return Ok(());
        }
    }
    e.copy(stretched(x, to)?, output)
}

/// `x` with its dimensions of one index stretched to this shape.
pub(super) fn stretched(x: Operand, shape: [usize; 4]) -> Result<Operand> {
    if (0..4).any(|axis| x.shape()[axis] != 1 && x.shape()[axis] != shape[axis]) {
        return Err(declined(format_args!("{} cannot be repeated to fill {shape:?}", x.layout)));
    }
    x.restride(
        shape,
        std::array::from_fn(|axis| if x.shape()[axis] == shape[axis] { x.layout.strides()[axis] } else { 0 }),
        0,
    )
}

/// `SET` and `ACC`: the first input, with the second stored in or combined with a view of it.
pub(super) fn update(reader: &mut Reader, combination: Option<Binary>) -> Meaning {
    // The last says whether it is in place, which the addresses show.
    let [row, plane, volume, offset, _] = [0, 1, 2, 3, 4].map(|word| reader.word(word) as usize);
    composed(move |e, inputs, output| {
        let part =
            output.restride(inputs[1].shape(), [output.layout.dtype().block_bytes(), row, plane, volume], offset)?;
        e.copy(inputs[0], output)?;
        combination.map_or(Ok(()), |kind| e.binary(kind, [part, inputs[1]], part))?;
        if combination.is_none() { e.copy(inputs[1], part) } else { Ok(()) }
    })
}

pub(super) fn diagonal(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let [across, down, plane, volume] = output.layout.strides();
    e.apply_into(Op::Fill { start: 0.0, step: 0.0 }, &[output], output)?;
    e.copy(inputs[0], output.restride(inputs[0].shape(), [across + down, 0, plane, volume], 0)?)
}

/// A layer norm over groups of planes, of which the last may be smaller.
pub(super) fn group_norm(groups: usize, eps: f32) -> Meaning {
    composed(move |e, inputs, output| {
        let (x, [width, height, channels, batches]) = (e.contiguous(inputs[0])?, output.shape());
        let size = channels.div_ceil(groups.max(1));
        let whole = channels / size * size;
        for (start, size, count) in [(0, size, whole / size), (whole, channels - whole, 1)] {
            let rows = |operand: Operand| {
                let [value, _, plane, volume] =
                    operand.reshape(&[width * height, 1, channels, batches])?.layout.strides();
                operand.restride(
                    [width * height * size, count, batches, 1],
                    [value, plane * size, volume, 0],
                    start * plane,
                )
            };
            if size > 0 {
                e.apply_into(Op::LayerNorm { eps }, &[rows(x)?], rows(output)?)?;
            }
        }
        Ok(())
    })
}

pub(super) fn sum(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let (x, [_, rows @ ..]) = (e.as_f32(inputs[0])?, inputs[0].shape());
    let sums = e.apply(Op::SumRows, &[x], [1, rows[0], rows[1], rows[2]])?.reshape(&[x.layout.rows()])?;
    e.through_f32(output, |e, output| e.apply_into(Op::SumRows, &[sums], output))
}

pub(super) fn mean(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    e.apply_into(Op::SumRows, inputs, output)?;
    e.affine(output, (inputs[0].shape()[0] as f32).recip(), 0.0, output)
}

pub(super) fn outer_product(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let [a, b] = [e.as_f32(inputs[0])?.permute(TRANSPOSE)?, inputs[1].permute(TRANSPOSE)?];
    let a = e.contiguous(a)?;
    e.apply_into(Op::MatMul, &[a, b], output)
}
