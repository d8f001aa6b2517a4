//! One op with its operands placed.

use std::fmt;

use crate::{Layout, Op, Result, typing};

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
        typing::check(&op, &layouts, &output.layout)?;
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
        let dense = |layout: &Layout| (layout.row_bytes() * layout.rows()) as u64;
        let (first, output) = (&self.inputs[0].layout, &self.output.layout);
        let rest: u64 = self.inputs[1..].iter().map(|input| dense(&input.layout)).sum();
        rest + match self.op {
            Op::GetRows => {
                (first.row_bytes() as u64).saturating_mul(output.rows() as u64).saturating_add(dense(output))
            }
            Op::SetRows => dense(first) + (output.row_bytes() * first.rows()) as u64,
            Op::MatMulId => {
                let experts = first.shape()[2].max(1);
                dense(first) / experts as u64 * experts.min(output.rows()) as u64 + dense(output)
            }
            _ => dense(first) + dense(output),
        }
    }

    /// The multiplications and additions of a product or of unmasked attention; one per value for other ops.
    pub fn operations(&self) -> u64 {
        let shape = |input: usize| self.inputs[input].layout.shape().map(|len| len as u64);
        let output = &self.output.layout;
        match self.op {
            Op::MatMul | Op::MatMulId => (2 * shape(0)[0]).saturating_mul(output.len() as u64),
            Op::Attention { .. } => {
                (2 * (shape(1)[0] + shape(2)[0])).saturating_mul(shape(1)[1]).saturating_mul(output.rows() as u64)
            }
            Op::SetRows => self.inputs[0].layout.len() as u64,
            _ => output.len() as u64,
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layouts: Vec<Layout> = self.inputs.iter().map(|input| input.layout).collect();
        f.write_str(&typing::describe(&self.op, &layouts))
    }
}
