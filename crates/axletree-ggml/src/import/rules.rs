//! What ggml's constructors and kernels take for granted.
//!
//! `supports_op` is no guard: the CPU backend's says yes to much that makes it abort, and the RPC backend's to all.

use axletree_core::DType::{self, F16, F32, I64, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use axletree_core::{Glu, Layout, Node, Op, Result, Unary};

use super::declined;
use super::device::Hardware;

/// Declines what no arrangement of the operands would make safe, or give our meaning.
pub(super) fn check(hardware: &Hardware, node: &Node) -> Result<()> {
    let api = &hardware.api;
    let demand = |holds: bool, reason: &str| if holds { Ok(()) } else { Err(declined(reason)) };
    for layout in node.inputs().iter().chain([node.output()]).map(|operand| &operand.layout) {
        if !api.has_type(layout.dtype()) {
            return Err(declined(format_args!("ggml {} has no type {}", api.host.version(), layout.dtype())));
        }
        demand(!layout.is_empty(), "ggml cannot compute a result from an empty input")?;
        let count = if layout.is_weights() { layout.rows().max(layout.shape()[0]) } else { layout.len() };
        demand(i32::try_from(count).is_ok(), "ggml's kernels count in 32 bits")?;
    }
    let input = |index: usize| &node.inputs()[index].layout;
    let (first, output, count) = (input(0), &node.output().layout, node.inputs().len());
    match *node.op() {
        Op::Copy => {
            let (from, to) = (first.dtype(), output.dtype());
            let converts = from == to || to == F32 || (from.is_float() && to.is_float()) || (from == F32 && stores(to));
            demand(converts && from != I64, "ggml cannot copy between these types")?;
            let has_blocks = from.is_quantized() || to.is_quantized();
            demand(!has_blocks || first.shape() == output.shape(), "ggml cannot reshape blocks")
        }
        Op::Unary(Unary::Gelu) | Op::Glu(Glu::Gelu) => {
            // A server does not say what its device is.
            let may_be_cpu = hardware.memory.is_host || hardware.gate.is_remote();
            demand(!may_be_cpu, "ggml's CPU backend takes GELU from a table of 16-bit values")
        }
        Op::GetRows => demand(first.dtype() != I64, "ggml cannot look up I64 rows"),
        Op::SetRows => demand(stores(output.dtype()), "ggml cannot store rows as this type"),
        Op::Rope(rope) => {
            demand(rope.extrapolation == 0.0, "ggml derives YaRN's ramp itself; give the frequencies as factors")?;
            demand(rope.dims > 0 && first.shape()[0].is_multiple_of(2), "ggml rotates only rows of whole pairs")
        }
        Op::SoftMax { .. } => demand(count != 2, "ggml's softmax gives NaN for a row that is wholly masked"),
        Op::Attention { .. } => {
            demand(stores(input(1).dtype()) && stores(input(2).dtype()), "ggml has no attention over this type")?;
            demand(input(1).shape()[3] == first.shape()[3], "ggml's attention cannot share a cache among batches")?;
            demand(count < 4 || input(3).dtype() == F16, "ggml's attention takes only an F16 mask")?;
            demand(count < 4 || api.takes_unpadded_masks, "this early ggml 0.9 wants padded masks; use a later one")
        }
        Op::ArgSort { .. } => Err(declined("ggml's sort does not keep ties in order")),
        _ => Ok(()),
    }
}

/// The types that all of ggml's backends can make from F32.
fn stores(dtype: DType) -> bool {
    dtype.is_float() || matches!(dtype, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0)
}

/// How an operand's values must lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrangement {
    Any,
    /// Rows are contiguous, apart from each other, and aligned for vector loads.
    Rows,
    Dense,
}

impl Arrangement {
    /// `alignment` is where the backend expects a tensor to start.
    pub(super) fn admits(self, layout: &Layout, alignment: usize) -> bool {
        let row_alignment = if layout.dtype().is_quantized() { 1 } else { alignment.min(16) };
        let parts_rows = |axis: usize| {
            let stride = layout.strides()[axis];
            layout.shape()[axis] == 1 || (stride >= layout.row_bytes() && stride.is_multiple_of(row_alignment))
        };
        let has_rows = self == Arrangement::Rows && layout.has_contiguous_rows() && (1..4).all(parts_rows);
        self == Arrangement::Any || (layout.offset().is_multiple_of(alignment) && (layout.is_contiguous() || has_rows))
    }
}

/// The type and arrangement that ggml needs of an input or, after the last of those, of the result.
pub(super) fn form(node: &Node, operand: usize) -> (DType, Arrangement) {
    let dtype = node.inputs().get(operand).unwrap_or(node.output()).layout.dtype();
    match (node.op(), operand) {
        (Op::Copy, _) if [&node.inputs()[0], node.output()].iter().all(|end| !end.layout.dtype().is_quantized()) => {
            (dtype, Arrangement::Any)
        }
        (Op::SetRows, 0 | 2) | (Op::Attention { .. }, 0..=2) => (dtype, Arrangement::Rows),
        (Op::Copy, _) | (Op::MatMul | Op::MatMulId | Op::GetRows, 0) | (Op::Attention { .. }, 3) => {
            (dtype, Arrangement::Dense)
        }
        _ if dtype.is_float() => (F32, Arrangement::Dense),
        _ => (dtype, Arrangement::Dense),
    }
}
