//! Each op's division into work items, over the kernels of a tier.
//!
//! # Safety
//! Every `run` here is unsafe throughout: its views must be the operands of a checked node, during a run, and its
//! context must meet the node's [`scratch_size`].
#![allow(unsafe_op_in_unsafe_fn)]

mod attention;
mod context;
mod copy;
mod elementwise;
mod indexed;
mod matmul;
mod rope;
mod rowwise;

use axletree_core::{Binary, Error, ErrorKind, Glu, Node, Op, Result, Unary};
pub(crate) use context::{Context, ScratchSize, Workspace};
pub(crate) use matmul::{Epilogue, MatMuls, Part};

use crate::kernels::Kernels;
use crate::view::View;

#[allow(clippy::large_enum_variant, reason = "steps are built once and never moved")]
pub(crate) enum Step {
    MatMuls(MatMuls),
    /// An `RmsNorm` may have a second input, which multiplies its result.
    Single {
        op: Op,
        inputs: Vec<View>,
        output: View,
        reuses_angles: bool,
    },
}

impl Step {
    pub(crate) unsafe fn run(&self, context: &mut Context) -> Result<()> {
        let (op, inputs, output, reuses_angles) = match self {
            Step::MatMuls(products) => return products.run(context),
            Step::Single { op, inputs, output, reuses_angles } => (op, inputs.as_slice(), output, *reuses_angles),
        };
        match *op {
            Op::Copy => copy::copy(context, &inputs[0], output),
            Op::Pad { before, .. } => copy::pad(context, &inputs[0], before.map(|zeros| zeros as usize), output),
            Op::Binary(kind) => elementwise::binary(context, kind, &inputs[0], &inputs[1], output),
            Op::Unary(kind) => elementwise::unary(context, kind, &inputs[0], output),
            Op::Glu(kind) => elementwise::glu(context, kind, &inputs[0], &inputs[1], output),
            Op::RmsNorm { eps } => rowwise::rms_norm(context, eps, &inputs[0], inputs.get(1), output),
            Op::LayerNorm { eps } => rowwise::layer_norm(context, eps, &inputs[0], output),
            Op::SoftMax { scale } => rowwise::softmax(context, scale, inputs, output),
            Op::ArgSort { descending } => rowwise::argsort(context, descending, &inputs[0], output),
            Op::SumRows => rowwise::sum(context, &inputs[0], output),
            Op::Rope(rope) => rope::run(context, &rope, inputs, output, reuses_angles),
            Op::Attention { scale, softcap } => attention::run(context, scale, softcap, inputs, output),
            Op::GetRows => return indexed::get_rows(context, &inputs[0], &inputs[1], output),
            Op::SetRows => return indexed::set_rows(context, &inputs[0], &inputs[1], output),
            Op::AddId => return indexed::add_rows(context, &inputs[0], &inputs[1], &inputs[2], output),
            _ => unreachable!("the device declines {}", op.name()),
        }
        Ok(())
    }
}

/// Why the CPU cannot run a node, if it cannot.
pub(crate) fn refusal(node: &Node) -> Option<String> {
    let (input, output) = (node.inputs()[0].layout.dtype(), node.output().layout.dtype());
    match node.op() {
        Op::Copy | Op::SetRows if input != output && !axletree_quant::can_encode(output) => {
            Some(format!("{output} can be read but not written"))
        }
        Op::Copy
        | Op::Pad { .. }
        | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
        | Op::Unary(
            Unary::Affine { .. }
            | Unary::Clamp { .. }
            | Unary::Relu
            | Unary::Sigmoid
            | Unary::Silu
            | Unary::Gelu
            | Unary::Tanh,
        )
        | Op::Glu(Glu::Silu | Glu::Gelu | Glu::ClampedSilu { .. })
        | Op::RmsNorm { .. }
        | Op::LayerNorm { .. }
        | Op::SoftMax { .. }
        | Op::ArgSort { .. }
        | Op::SumRows
        | Op::Rope(_)
        | Op::Attention { .. }
        | Op::GetRows
        | Op::SetRows
        | Op::AddId
        | Op::MatMul
        | Op::MatMulId => None,
        op => Some(format!("this version has no kernel for {}", op.name())),
    }
}

/// The scratch memory that a node needs.
pub(crate) fn scratch_size(kernels: &Kernels, node: &Node) -> ScratchSize {
    let first = &node.inputs()[0].layout;
    let rows =
        ScratchSize { per_thread: first.shape()[0].saturating_mul(4 * context::SPARE_ROWS), ..ScratchSize::default() };
    match node.op() {
        Op::MatMul | Op::MatMulId => matmul::scratch_size(kernels.product(first), first, &node.output().layout),
        Op::Attention { .. } => attention::scratch_size(node.inputs()),
        Op::Rope(rope) => ScratchSize { angles: rope::table_bytes(rope, first.shape()[2]), ..rows },
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::SoftMax { .. } | Op::ArgSort { .. } | Op::SumRows => rows,
        _ => ScratchSize { per_thread: 4 * context::SPARE_ROWS * context::SPAN, ..ScratchSize::default() },
    }
}

/// An id as an index below `count`.
fn checked_index(id: i64, count: usize, what: &str) -> Result<usize> {
    usize::try_from(id).ok().filter(|&index| index < count).ok_or_else(|| {
        Error::new(ErrorKind::BadIndex, format_args!("{what} {id} does not exist: there are {count}, counted from 0"))
    })
}

/// The expert id that stands for no expert.
const NO_EXPERT: i64 = -1;
