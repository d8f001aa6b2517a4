//! Each op's division into work items, over the kernels of a tier.
//!
//! # Safety
//! Light ops are safe Rust, over [`safe`]. The others' `run` is unsafe throughout: its views must be the operands of a
//! checked node whose indices are in range, during a run, and its context must have the node's [`scratch_size`].
#![allow(unsafe_op_in_unsafe_fn)]

mod attention;
mod context;
mod conv;
mod copy;
mod elementwise;
mod image;
mod indexed;
mod matmul;
mod recurrence;
mod rope;
mod rowwise;
mod safe;
mod short_conv;
mod solve;
mod sparse;

use axletree_core::description::{Indices, RESULT};
use axletree_core::{Error, ErrorKind, Internal, Node, Op, Result};
pub(crate) use context::{Context, ScratchSize, Workspace};
pub(crate) use matmul::{Epilogue, MatMuls, Part};
pub(crate) use recurrence::{Recurrence, Roles};
use safe::RowKernel;
pub(crate) use short_conv::ShortConv;

use crate::kernels::Kernels;
use crate::view::View;

pub(crate) const COPY: Kernel = Kernel::Raw(copy::run, copy::SCRATCH);
pub(crate) const CONV2D: Kernel = Kernel::Raw(conv::run, conv::SCRATCH);

/// The kernel that runs a node by itself, unless it has a [`Step`] of its own kind or the CPU cannot run it.
pub(crate) fn kernel(node: &Node) -> Option<Kernel> {
    use Kernel::{Raw, Rows};
    Some(match *node.op() {
        Op::Copy => COPY,
        Op::Concat { .. } => Raw(copy::concat, copy::SCRATCH),
        Op::Binary(kind) => Rows(elementwise::binary(kind)?),
        Op::Unary(kind) => Rows(elementwise::unary(kind)?),
        Op::Glu(kind) => Rows(elementwise::glu(kind)?),
        Op::AddId => Rows(elementwise::add_id()),
        Op::RmsNorm { eps } => Rows(rowwise::rms_norm(eps)),
        Op::LayerNorm { eps } => Rows(rowwise::layer_norm(eps)),
        Op::SoftMax { scale } => Rows(rowwise::softmax(scale)),
        Op::ArgSort { descending } => Rows(rowwise::argsort(descending)),
        Op::SumRows => Rows(rowwise::sum()),
        Op::Pad { before, .. } => Rows(rowwise::pad(before)),
        Op::GetRows => Raw(indexed::get_rows, copy::SCRATCH),
        Op::SetRows => Raw(indexed::set_rows, copy::SCRATCH),
        Op::Rope(_) | Op::MultiRope(..) => Raw(rope::run, 0),
        Op::Attention { .. } | Op::Internal(Internal::ListedAttention { .. }) => Raw(attend, 0),
        Op::Cast => Rows(elementwise::cast(node.output().layout.dtype())),
        Op::Fill { start, step } => Rows(elementwise::fill(start, step)),
        Op::Triangle { upper, diagonal } => Rows(elementwise::triangle(upper, diagonal)),
        Op::L2Norm { eps } => Rows(rowwise::l2_norm(eps)),
        Op::CumSum => Rows(rowwise::cumsum()),
        Op::TopK { .. } => Rows(rowwise::argsort(true)),
        Op::SolveTriangular => Raw(solve::run, solve::scratch_size(node)),
        Op::Resample { axis } => Rows(image::resample(axis as usize)),
        Op::MaxPool { axis, size, stride, padding } => Rows(image::max_pool(axis as usize, size, stride, padding)),
        Op::Im2Col { size, window } => Rows(image::im2col(size, window)),
        Op::Conv2d(_) => CONV2D,
        Op::Internal(Internal::Xielu { negative, positive, beta, eps }) => {
            Rows(elementwise::xielu(negative, positive, beta, eps))
        }
        Op::Internal(Internal::LightningIndexer) => Rows(sparse::lightning_indexer(node)),
        Op::Internal(Internal::TopKMask) => Rows(sparse::top_k_mask()),
        Op::Internal(Internal::Sinkhorn { size, eps, iterations }) => {
            Rows(rowwise::sinkhorn(size as usize, eps, iterations))
        }
        Op::Internal(Internal::Col2Im { channels, stride, padding }) => Rows(image::col2im(channels, stride, padding)),
        _ => return None,
    })
}

pub(crate) enum Kernel {
    Rows(RowKernel),
    /// A hot kernel, or one that moves blocks of any type, and its bytes of scratch for each thread.
    Raw(unsafe fn(&mut Context, &Single), usize),
}

#[allow(clippy::large_enum_variant, reason = "steps are built once and never moved")]
pub(crate) enum Step {
    MatMuls(MatMuls),
    Recurrence(Recurrence),
    ShortConv(ShortConv),
    Single(Single),
}

/// A node, with whatever is fused onto it as further inputs.
pub(crate) struct Single {
    pub(crate) op: Op,
    pub(crate) kernel: Kernel,
    pub(crate) inputs: Vec<View>,
    pub(crate) output: View,
    /// Whether an earlier rope left this one's angles in the workspace.
    pub(crate) reuses_angles: bool,
}

impl Step {
    pub(crate) unsafe fn run(&self, context: &mut Context) -> Result<()> {
        match self {
            Step::MatMuls(matmuls) => matmuls.run(context),
            Step::Recurrence(recurrence) => recurrence.run(context),
            Step::ShortConv(conv) => {
                conv.run(context);
                Ok(())
            }
            Step::Single(single) => single.run(context),
        }
    }
}

impl Single {
    unsafe fn run(&self, context: &mut Context) -> Result<()> {
        if let Some(Indices { input, of: (table, axis), may_skip }) = self.op.description().indices {
            let table = if table == RESULT { &self.output } else { &self.inputs[table] };
            check_ids(&self.inputs[input], table.shape[axis], may_skip)?;
        }
        match &self.kernel {
            Kernel::Rows(kernel) => kernel.run(context, &self.inputs, &self.output),
            Kernel::Raw(run, _) => run(context, self),
        }
        Ok(())
    }
}

unsafe fn attend(context: &mut Context, step: &Single) {
    match step.op {
        Op::Attention { scale, softcap } => attention::run(context, scale, softcap, &step.inputs, None, &step.output),
        Op::Internal(Internal::ListedAttention { scale, softcap }) => {
            // The cache passes for one that has only the listed rows.
            let [q, mut k, mut v, mask, list] = std::array::from_fn(|index| step.inputs[index]);
            (k.shape[1], v.shape[1]) = (list.shape[0], list.shape[0]);
            let inputs = [q, k, v, mask, step.inputs[step.inputs.len() - 1]];
            attention::run(context, scale, softcap, &inputs[..step.inputs.len() - 1], Some(&list), &step.output);
        }
        _ => unreachable!("only attention has this kernel"),
    }
}

/// Why the CPU cannot run a node, if it cannot.
pub(crate) fn refusal(node: &Node) -> Option<String> {
    let (input, output) = (node.inputs()[0].layout.dtype(), node.output().layout.dtype());
    match node.op() {
        Op::Copy | Op::SetRows if input != output && !axletree_quant::can_encode(output) => {
            Some(format!("{output} can be read but not written"))
        }
        Op::MatMul | Op::MatMulId | Op::SsmConv => None,
        op if Roles::of(op).is_some() => None,
        op => kernel(node).is_none().then(|| format!("this version has no kernel for {}", op.name())),
    }
}

/// The scratch memory that a node needs.
pub(crate) fn scratch_size(kernels: &Kernels, node: &Node) -> ScratchSize {
    let first = &node.inputs()[0].layout;
    let per_thread = |bytes: usize| ScratchSize { per_thread: bytes, ..ScratchSize::default() };
    match (node.op(), kernel(node)) {
        (Op::MatMul | Op::MatMulId, _) => matmul::scratch_size(kernels.product(first), first, &node.output().layout),
        (Op::Attention { .. } | Op::Internal(Internal::ListedAttention { .. }), _) => {
            attention::scratch_size(node.inputs())
        }
        (Op::SsmConv, _) => per_thread(short_conv::scratch_size(node)),
        // It may become a convolution.
        (Op::Im2Col { .. }, Some(Kernel::Rows(kernel))) => per_thread(kernel.scratch_size(node).max(conv::SCRATCH)),
        (Op::Rope(rope) | Op::MultiRope(rope, _), _) => rope::scratch_size(rope, first),
        (_, Some(Kernel::Rows(kernel))) => per_thread(kernel.scratch_size(node)),
        (_, Some(Kernel::Raw(_, bytes))) => per_thread(bytes),
        (op, None) => per_thread(Roles::of(op).map_or(0, |roles| roles.scratch_size(node))),
    }
}

/// Checks every id, so that nothing is written if one is bad.
unsafe fn check_ids(ids: &View, count: usize, are_experts: bool) -> Result<()> {
    for outer in (0..ids.rows()).map(|row| ids.indices(row)) {
        for id in (0..ids.shape[0]).map(|column| ids.integer(column, outer)) {
            if !are_experts || id != NO_EXPERT {
                checked_index(id, count, if are_experts { "expert" } else { "row" })?;
            }
        }
    }
    Ok(())
}

/// An id as an index below `count`.
fn checked_index(id: i64, count: usize, what: &str) -> Result<usize> {
    usize::try_from(id).ok().filter(|&index| index < count).ok_or_else(|| {
        Error::new(ErrorKind::BadIndex, format_args!("{what} {id} does not exist: there are {count}, counted from 0"))
    })
}

/// The expert id that stands for no expert.
const NO_EXPERT: i64 = -1;
