//! Rewrites a node as steps whose operands lie as ggml needs them, by copying the others through scratch memory.

use axletree_core::{DType, Layout, Node, Op, Operand, Result};

use super::device::Hardware;
use super::{declined, rules};

/// The buffer index that stands for the stream's scratch.
pub(super) const SCRATCH: usize = usize::MAX;

#[derive(Default)]
pub(super) struct Expansion {
    /// Each keeps the rules, and becomes one of ggml's ops.
    pub(super) steps: Vec<Node>,
    pub(super) scratch_size: usize,
}

impl Expansion {
    pub(super) fn of(hardware: &Hardware, node: &Node) -> Result<Expansion> {
        let mut expansion = Expansion::default();
        if node.does_nothing() {
            return Ok(expansion);
        }
        rules::check(hardware, node)?;
        let (op, matrix) = (*node.op(), &node.inputs()[0].layout);
        let is_plain_blocks = matrix.dtype().is_quantized() && !matrix.is_weights();
        if matches!(op, Op::MatMul | Op::MatMulId) && is_plain_blocks && hardware.room_for(matrix) > matrix.size() {
            return Err(declined("the backend reads past the end of this matrix; store it as weights"));
        }
        let mut operands = Vec::new();
        for (index, &operand) in node.inputs().iter().chain([node.output()]).enumerate() {
            let (dtype, arrangement) = rules::form(node, index);
            let alignment = if hardware.memory.is_host { 1 } else { hardware.memory.alignment };
            if operand.layout.dtype() == dtype && arrangement.admits(&operand.layout, alignment) {
                operands.push(operand);
            } else if dtype.is_quantized() || dtype == DType::I64 || operand.layout.is_weights() {
                return Err(declined(format_args!("ggml needs {} to be contiguous and aligned", operand.layout)));
            } else if index < node.inputs().len() {
                let staged = expansion.reserve(hardware, dtype, &operand)?;
                expansion.steps.push(Node::new(Op::Copy, vec![operand], staged)?);
                operands.push(staged);
            } else if op == Op::SetRows {
                return Err(declined("ggml stores only rows that are contiguous and aligned"));
            } else {
                operands.push(expansion.reserve(hardware, dtype, &operand)?);
            }
        }
        let mut result = operands.pop().expect("the result is the last operand");
        if !matches!(op, Op::Copy | Op::SetRows) {
            let room = hardware.room_for_result(&Node::new(op, operands.clone(), result)?)?;
            if room > result.layout.size() {
                if result.buffer != SCRATCH {
                    result = expansion.reserve(hardware, result.layout.dtype(), &result)?;
                }
                expansion.scratch_size = result.layout.offset() + room;
            }
        }
        expansion.steps.push(Node::new(op, operands, result)?);
        if result.buffer == SCRATCH {
            expansion.steps.push(Node::new(Op::Copy, vec![result], *node.output())?);
        }
        Ok(expansion)
    }

    /// A dense tensor of the operand's shape, behind all that the scratch holds so far.
    fn reserve(&mut self, hardware: &Hardware, dtype: DType, operand: &Operand) -> Result<Operand> {
        let offset = self.scratch_size.next_multiple_of(hardware.memory.alignment);
        let layout = Layout::new(dtype, &operand.layout.shape())?.at(offset)?;
        self.scratch_size = offset + layout.size();
        Ok(Operand { buffer: SCRATCH, layout })
    }
}
