//! Which nodes the kernels can run, and the scratch memory that each needs.

use axletree_core::{Binary, DType, Layout, Node, Op};

use super::params::Function;
use super::{attention, experts, hybrid, matvec, products, simple};
use crate::gpu::Card;
use crate::repack;

/// Kernels count values in 32 bits, and weights by their rows and 32s.
const MAX_VALUES: usize = (1 << 31) - 1;
const MAX_WEIGHTS: u64 = 1 << 35;
/// Finding repeated ids, and sorting, take time that grows with the square of these.
const MAX_WRITTEN_ROWS: usize = 1 << 15;
const MAX_SORTED: usize = 1 << 13;

/// Why the node cannot run, if it cannot.
pub(crate) fn refusal(card: &Card, node: &Node) -> Option<String> {
    let (first, output) = (&node.inputs()[0].layout, &node.output().layout);
    let is_verbatim = matches!(node.op(), Op::Copy | Op::Concat { .. }) && first.dtype() == output.dtype();
    for layout in node.inputs().iter().map(|input| &input.layout).chain([output]) {
        let dtype = layout.dtype();
        if dtype == DType::F8_E4M3 || (dtype.is_quantized() && !repack::has_kernels(dtype) && !is_verbatim) {
            return Some(format!("it has no kernels for {dtype}"));
        }
        let fits = if layout.is_weights() { layout.len() as u64 <= MAX_WEIGHTS } else { layout.len() <= MAX_VALUES };
        if !fits || layout.rows() > MAX_VALUES || layout.shape().iter().any(|&len| len > MAX_VALUES) {
            return Some(format!("{layout} has more values than its kernels can count"));
        }
    }
    let unless = |holds: bool, reason: &str| (!holds).then(|| reason.to_owned());
    let encodes = |layout: &Layout| {
        let can_encode = matches!(layout.dtype(), DType::Q8_0 | DType::Q4_0) || layout.dtype().is_float();
        unless(can_encode, "the only blocks that it writes are Q8_0 and Q4_0")
    };
    match node.op() {
        Op::Copy if is_verbatim || (first.dtype().is_float() && output.dtype().is_float()) => None,
        Op::Copy => {
            unless(first.dtype().is_float() || output.dtype().is_float(), "it cannot turn blocks into other blocks")
                .or_else(|| encodes(output))
                .or_else(|| unless(simple::in_one_shape(first, output).is_some(), "it cannot reshape strided blocks"))
        }
        Op::SetRows => encodes(output).or_else(|| {
            (first.shape()[1] > MAX_WRITTEN_ROWS).then(|| format!("it writes at most {MAX_WRITTEN_ROWS} rows at once"))
        }),
        Op::ArgSort { .. } | Op::TopK { .. } => {
            (first.shape()[0] > MAX_SORTED).then(|| format!("it sorts rows of at most {MAX_SORTED} values"))
        }
        Op::MatMul | Op::MatMulId => {
            let suits_matvec = first.is_weights() && matvec::columns(card, first) > 0;
            let reason = "with so many experts, or so little shared memory, it needs short rows stored as weights";
            unless(suits_matvec || !products::needs_matvec(card, node), reason)
        }
        Op::SsmScan { .. } | Op::GatedDeltaNet { .. } => (!(1..=hybrid::MAX_ENTRIES).contains(&first.shape()[0]))
            .then(|| format!("a row of its states holds 1 to {} values", hybrid::MAX_ENTRIES)),
        Op::Attention { .. } => {
            let widest = node.inputs()[1].layout.shape()[0].max(output.shape()[0]);
            (widest > attention::MAX_HEAD).then(|| format!("its heads hold at most {} values", attention::MAX_HEAD))
        }
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::SoftMax { .. } | Op::SumRows | Op::Pad { .. } => None,
        Op::AddId | Op::GetRows | Op::Rope(_) | Op::MultiRope(..) => None,
        Op::Concat { .. } | Op::L2Norm { .. } | Op::SsmConv => None,
        op => unless(Function::of(op).is_some(), "it does not know this op"),
    }
}

/// Enough for the node at this size and any smaller one, wherever its operands lie.
pub(crate) fn scratch_size(card: &Card, node: &Node) -> usize {
    match node.op() {
        Op::MatMul | Op::MatMulId => products::scratch_size(card, node),
        Op::Attention { .. } => attention::scratch_size(card, node),
        Op::Binary(Binary::Mul) => experts::weights_bytes(node),
        _ => 0,
    }
}
