//! One op with its operands placed.

use std::fmt;

use crate::description::{Indices, Output, RESULT};
use crate::op::shapes;
use crate::{Layout, Op, Result};

/// A tensor in a [`Program`](crate::Program).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// An index into the program's buffers. It means nothing in a question to [`Device::supports`](crate::Device::supports).
    pub buffer: usize,
    /// Where the values lie in that buffer.
    pub layout: Layout,
}

/// An op whose operands' types and shapes have been checked against it.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    op: Op,
    inputs: Vec<Operand>,
    output: Operand,
    temporary: bool,
}

impl Node {
    /// Checks the operands against the op.
    pub fn new(op: Op, inputs: Vec<Operand>, output: Operand) -> Result<Node> {
        let layouts: Vec<Layout> = inputs.iter().map(|input| input.layout).collect();
        shapes::check(&op, &layouts, &output.layout)?;
        Ok(Node { op, inputs, output, temporary: false })
    }

    /// Says whether the result is of use only to later nodes of the program. If so, a backend that fuses it into
    /// its readers need not store it.
    #[must_use]
    pub fn temporary(self, temporary: bool) -> Node {
        Node { temporary, ..self }
    }

    /// The operation.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// The inputs, in the op's order.
    pub fn inputs(&self) -> &[Operand] {
        &self.inputs
    }

    /// The result.
    pub fn output(&self) -> &Operand {
        &self.output
    }

    /// See [`Node::temporary`].
    pub fn is_temporary(&self) -> bool {
        self.temporary
    }

    /// The bytes that the node must read and write.
    pub fn bytes_moved(&self) -> u64 {
        let indices = self.op.description().indices.filter(|indices| matches!(indices.of.0, 0 | RESULT));
        let bytes = |(index, Operand { layout, .. }): (usize, &Operand)| {
            let whole = (layout.row_bytes() * layout.rows()) as u64;
            let Some(Indices { input, of: (_, axis), .. }) = indices.filter(|indices| indices.of.0 == index) else {
                return whole;
            };
            // Only the entries that are named count, and the same ids may serve several planes.
            let (ids, entries) = (&self.inputs[input].layout, layout.shape()[axis].max(1));
            let named = if layout.shape()[axis + 1..].iter().all(|&len| len == 1) { ids.len() } else { ids.shape()[0] };
            whole / entries as u64 * entries.min(named) as u64
        };
        self.inputs.iter().enumerate().chain([(RESULT, &self.output)]).map(bytes).fold(0, u64::saturating_add)
    }

    /// The multiplications and additions of a product or of unmasked attention; one per value for other ops.
    pub fn operations(&self) -> u64 {
        let description = self.op.description();
        match description.cost {
            Some(cost) => cost(&self.input_layouts(), &self.output.layout),
            None if description.output == Output::Scattered => self.inputs[0].layout.len() as u64,
            None => self.output.layout.len() as u64,
        }
    }

    /// The input of this index, if it is given, or the result.
    #[doc(hidden)]
    pub fn operand(&self, index: usize) -> Option<&Operand> {
        if index == RESULT { Some(&self.output) } else { self.inputs.get(index) }
    }

    fn input_layouts(&self) -> Vec<Layout> {
        self.inputs.iter().map(|input| input.layout).collect()
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shapes::describe(&self.op, &self.input_layouts()))
    }
}
