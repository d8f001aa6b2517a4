//! The plain interpreter that every backend is compared with.

mod device;
mod layers;
pub(crate) mod ops;
pub(crate) mod products;
mod recurrences;
pub(crate) mod view;

use std::time::Instant;

use axletree_core::{Error, Layout, Node, Result, RunOptions, Support};
pub use device::{reference, reference_backend};
use view::{RowIndex, View};

/// A node's result, computed but not yet stored, so that it may lie on an input.
#[derive(Default)]
pub(crate) struct Computed {
    pub(crate) rows: Vec<RowIndex>,
    pub(crate) packed: Vec<u8>,
}

impl Computed {
    /// `bytes` is the layout's [span](view::span).
    pub(crate) fn store(&self, layout: &Layout, bytes: &mut [u8]) {
        view::scatter(layout, self.rows.iter().copied(), &self.packed, bytes);
    }
}

/// Whether the node moves values without changing their type, and so keeps every bit.
pub(crate) fn only_moves(node: &Node) -> bool {
    ops::moves(node.op()) && node.inputs()[0].layout.dtype() == node.output().layout.dtype()
}

pub(crate) fn supports(node: &Node) -> Support {
    let dtype = node.output().layout.dtype();
    if only_moves(node) || dtype.is_integer() || axletree_quant::can_encode(dtype) {
        return Support::Yes;
    }
    Support::No(format!("{dtype} has no encoder"))
}

pub(crate) fn compute(node: &Node, inputs: &[View]) -> Result<Computed> {
    let (op, result) = (node.op(), node.output().layout);
    if node.does_nothing() {
        return Ok(Computed::default());
    }
    let packed = if only_moves(node) {
        ops::moved_rows(op, inputs, result.shape(), View::packed_row)?
    } else {
        view::encode(result.dtype(), &ops::evaluate(op, inputs, result.shape())?)
    };
    Ok(Computed { rows: ops::rows_written(op, inputs, result.shape())?, packed })
}

/// Calls `run` for each node, honouring the options' cancellation and timing.
pub(crate) fn each_node(nodes: &[Node], options: &RunOptions, mut run: impl FnMut(&Node) -> Result<()>) -> Result<()> {
    for (index, node) in nodes.iter().enumerate() {
        if options.is_cancelled() {
            return Err(Error::cancelled());
        }
        let start = Instant::now();
        run(node)?;
        options.record(index..index + 1, start..Instant::now());
    }
    Ok(())
}
