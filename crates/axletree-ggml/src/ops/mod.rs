//! What ggml's ops mean in Axletree's terms.
//!
//! ggml gives new meaning to parameter words and source slots that used to be empty. So a node is declined unless
//! every word and source that is set has been read here.

mod reader;
#[cfg(test)]
mod tests;

use axletree_core::{Binary, DType, Error, ErrorKind, Glu, Layout, Node, Op, Operand, Result, Rope, Unary};

use crate::abi::Tensor;
use reader::Reader;

/// Whether an op of this name only describes memory.
pub(crate) fn is_view(name: &str) -> bool {
    matches!(name, "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
}

/// The node that computes `tensor`, whose op has this name, or `None` if there is nothing to compute.
pub(crate) fn translate(
    name: &str,
    tensor: &Tensor,
    mut place: impl FnMut(&Tensor) -> Result<Operand>,
) -> Result<Option<Node>> {
    if is_view(name) {
        return Ok(None);
    }
    let mut reader = Reader::new(tensor);
    let (op, sources) = read_op(name, &mut reader)?;
    reader.finish()?;
    if tensor.is_empty() || (op == Op::SetRows && sources[0].is_empty()) {
        return Ok(None);
    }
    let mut inputs = sources.into_iter().map(&mut place).collect::<Result<Vec<_>>>()?;
    let output = place(tensor)?;
    let is_quantized = output.layout.dtype().is_quantized();
    match (name, op) {
        ("SQR", _) => inputs.push(inputs[0]),
        ("REPEAT", _) => inputs[0].layout = broadcast(&inputs[0].layout, &output.layout)?,
        (_, Op::Glu(_)) if inputs.len() == 1 => inputs = halves(inputs[0], tensor.parameters[1] != 0)?,
        (_, Op::MatMul | Op::MatMulId) => check_precision(tensor.parameters[3], inputs[0].layout.dtype())?,
        (_, Op::Copy) if matches!(inputs[0].layout.dtype(), DType::F16 | DType::BF16) && is_quantized => {
            return Err(declined(
                "16-bit values often lie halfway between two codes, which the host rounds its own way",
            ));
        }
        _ => {}
    }
    Node::new(op, inputs, output).map(Some)
}

/// `enum ggml_prec`: unset, F32, BF16, F16, 8 bits and 4 bits.
const PRECISIONS: [u32; 6] = [0, 10, 15, 20, 30, 40];

fn read_op<'a>(name: &str, reader: &mut Reader<'a>) -> Result<(Op, Vec<&'a Tensor>)> {
    let (op, sources) = match name {
        "DUP" | "CONT" | "REPEAT" => (Op::Copy, 1..=1),
        "CPY" => {
            reader.skip_destination(1);
            (Op::Copy, 1..=1)
        }
        "CONCAT" => (Op::Concat { axis: reader.word(0) }, 2..=2),
        "ADD" => (Op::Binary(Binary::Add), 2..=2),
        "SUB" => (Op::Binary(Binary::Sub), 2..=2),
        "MUL" => (Op::Binary(Binary::Mul), 2..=2),
        "DIV" => (Op::Binary(Binary::Div), 2..=2),
        "SQR" => (Op::Binary(Binary::Mul), 1..=1),
        "SCALE" => (Op::Unary(Unary::Affine { scale: reader.float(0), bias: reader.float(1) }), 1..=1),
        "CLAMP" => (Op::Unary(Unary::Clamp { min: reader.float(0), max: reader.float(1) }), 1..=1),
        "NEG" => (unary(reader, Unary::Affine { scale: -1.0, bias: 0.0 }), 1..=1),
        "RELU" => (unary(reader, Unary::Relu), 1..=1),
        "SIGMOID" => (unary(reader, Unary::Sigmoid), 1..=1),
        "SILU" => (unary(reader, Unary::Silu), 1..=1),
        "GELU" => (unary(reader, Unary::Gelu), 1..=1),
        "TANH" => (unary(reader, Unary::Tanh), 1..=1),
        "SWIGLU" => (gate(reader, Glu::Silu)?, 1..=2),
        "GEGLU" => (gate(reader, Glu::Gelu)?, 1..=2),
        "SWIGLU_OAI" => {
            let glu = Glu::ClampedSilu { alpha: reader.float(2), limit: reader.float(3) };
            (gate(reader, glu)?, 1..=2)
        }
        "RMS_NORM" => (Op::RmsNorm { eps: reader.float(0) }, 1..=1),
        "NORM" => (Op::LayerNorm { eps: reader.float(0) }, 1..=1),
        "MUL_MAT" => (product(reader, Op::MatMul)?, 2..=2),
        "MUL_MAT_ID" => (product(reader, Op::MatMulId)?, 3..=3),
        "ADD_ID" => (Op::AddId, 3..=3),
        "GET_ROWS" => (Op::GetRows, 2..=2),
        "SET_ROWS" => {
            reader.skip_destination(2);
            (Op::SetRows, 2..=2)
        }
        "ROPE" => (Op::Rope(rope(reader)?), 2..=3),
        "SOFT_MAX" => {
            reader.one_of(1, "ALiBi bias", &[0])?;
            (Op::SoftMax { scale: reader.float(0) }, 1..=3)
        }
        "FLASH_ATTN_EXT" => {
            reader.one_of(1, "ALiBi bias", &[0])?;
            reader.one_of(3, "precision", &PRECISIONS)?;
            // A bound on the unmasked keys of a row, which cannot change the result.
            reader.word(4);
            (Op::Attention { scale: reader.float(0), softcap: reader.float(2) }, 3..=5)
        }
        "ARGSORT" => (Op::ArgSort { descending: reader.one_of(0, "order", &[0, 1])? == 1 }, 1..=1),
        "SUM_ROWS" => (Op::SumRows, 1..=1),
        "PAD" => {
            let [before, after] = [0, 1].map(|side| std::array::from_fn(|axis| reader.word(2 * axis + side)));
            (Op::Pad { before, after }, 1..=1)
        }
        _ => return Err(declined("Axletree has no such op")),
    };
    Ok((op, reader.sources(sources)?))
}

fn unary(reader: &mut Reader, function: Unary) -> Op {
    // The kind, which the name has given.
    reader.word(0);
    Op::Unary(function)
}

fn gate(reader: &mut Reader, glu: Glu) -> Result<Op> {
    // The kind, which the name has given.
    reader.word(0);
    reader.one_of(1, "order of halves", &[0, 1])?;
    Ok(Op::Glu(glu))
}

fn product(reader: &mut Reader, op: Op) -> Result<Op> {
    // Sums are in F32, which meets any demand; and a Hadamard matrix is still stored in full.
    reader.one_of(0, "precision", &PRECISIONS)?;
    reader.one_of(1, "hint", &[0, 1])?;
    reader.one_of(3, "input precision", &PRECISIONS)?;
    Ok(op)
}

/// Backends may round a product's input to the precision of its matrix, which the host can forbid.
fn check_precision(lowest: u32, matrix: DType) -> Result<()> {
    let rounded_to = match matrix {
        DType::F32 => 10,
        DType::BF16 => 15,
        DType::F16 => 20,
        _ => 30,
    };
    if lowest != 0 && lowest < rounded_to {
        return Err(declined(format_args!("the input must keep more precision than the {matrix} matrix has")));
    }
    Ok(())
}

fn rope(reader: &mut Reader) -> Result<Rope> {
    let mut rope = Rope::new(reader.word(1), reader.one_of(2, "mode", &[0, 2])? == 2, reader.float(5));
    (rope.scale, rope.extrapolation, rope.magnitude) = (reader.float(6), reader.float(7), reader.float(8));
    let [low, high] = rope.yarn_ramp(reader.word(4) as f32, reader.float(9), reader.float(10));
    let rounded = reader.one_of(3, "rounding", &[0, 1])? == 0;
    if rope.extrapolation != 0.0 {
        let [low, high] = if rounded { [low.floor(), high.ceil()] } else { [low, high] };
        rope.ramp = [low.max(0.0), high.min(rope.dims as f32 - 1.0)];
        rope.magnitude *= 1.0 + 0.1 * rope.scale.recip().ln();
    }
    Ok(rope)
}

/// A gate's two inputs, when they are the halves of each row.
fn halves(both: Operand, swapped: bool) -> Result<Vec<Operand>> {
    let len = both.layout.shape()[0] / 2;
    let half = |start: usize| Ok(Operand { layout: both.layout.slice(0, start..start + len)?, ..both });
    if swapped { [len, 0] } else { [0, len] }.into_iter().map(half).collect()
}

/// `source` with its dimensions of one index stretched to `result`'s.
fn broadcast(source: &Layout, result: &Layout) -> Result<Layout> {
    let (from, to) = (source.shape(), result.shape());
    if source.is_weights() || (0..4).any(|axis| from[axis] != 1 && from[axis] != to[axis]) {
        return Err(declined("only a plain tensor's dimensions of size 1 can be repeated"));
    }
    let strides = std::array::from_fn(|axis| if from[axis] == to[axis] { source.strides()[axis] } else { 0 });
    Layout::strided(source.dtype(), to, strides, source.offset())
}

fn declined(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, reason)
}
