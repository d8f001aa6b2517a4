//! The questions that a backend asks of a program before it fuses nodes.
//!
//! For Axletree's own backends, and no part of the stable interface.

use std::ops::Range;

use crate::description::Output;
use crate::{Binary, Node, Op, Operand, Program};

#[doc(hidden)]
impl Operand {
    /// Whether both put every index at the same address.
    pub fn coincides_with(&self, other: &Operand) -> bool {
        self.buffer == other.buffer && self.layout.coincides_with(&other.layout)
    }
}

#[doc(hidden)]
impl Node {
    /// Whether it neither writes a value nor has an index to check.
    pub fn does_nothing(&self) -> bool {
        // Rows that are to be written to an empty KV cache still have ids, which are all bad.
        let scatters = self.op().description().output == Output::Scattered;
        if scatters { &self.inputs()[0] } else { self.output() }.layout.is_empty()
    }
}

#[doc(hidden)]
impl Program {
    /// The node whose result is exactly this input and is used for nothing else, so that it need not be stored.
    pub fn sole_source(&self, node: usize, input: usize) -> Option<usize> {
        self.producer(node, input).filter(|&source| {
            self.readers(source) == Some(&[node])
                && self.nodes()[source].output().coincides_with(&self.nodes()[node].inputs()[input])
        })
    }

    /// The input of `reader` that has `writer` as its [sole source](Program::sole_source).
    pub fn sole_use(&self, writer: usize, reader: usize) -> Option<usize> {
        (0..self.nodes().get(reader)?.inputs().len()).find(|&input| self.sole_source(reader, input) == Some(writer))
    }

    /// If `reader` only adds to or multiplies the result of `writer`, as an epilogue can: its other operand.
    pub fn epilogue_operand(&self, writer: usize, reader: usize, kind: Binary) -> Option<&Operand> {
        let (input, node) = (self.sole_use(writer, reader)?, &self.nodes()[reader]);
        let keeps_shape = node.inputs()[input].layout.shape() == node.output().layout.shape();
        (*node.op() == Op::Binary(kind) && keeps_shape).then(|| &node.inputs()[1 - input])
    }

    /// Whether both nodes are matmuls of the same activations and expert ids, which no node between them changes.
    pub fn multiply_one_input(&self, first: usize, later: usize) -> bool {
        let (a, Some(b)) = (&self.nodes()[first], self.nodes().get(later)) else { return false };
        let is_shared = |(a, b): (&Operand, &Operand)| a.coincides_with(b) && self.is_intact(a, first..later);
        matches!(a.op(), Op::MatMul | Op::MatMulId)
            && a.op() == b.op()
            && !b.does_nothing()
            && a.inputs().iter().zip(b.inputs()).skip(1).all(is_shared)
    }

    /// Whether none of these nodes writes to the operand.
    pub fn is_intact(&self, operand: &Operand, nodes: Range<usize>) -> bool {
        !self.overlaps_any(operand, self.nodes()[nodes].iter().map(Node::output))
    }

    /// Whether the operand may share bytes with one of the others.
    pub fn overlaps_any<'a>(&self, operand: &Operand, others: impl IntoIterator<Item = &'a Operand>) -> bool {
        others.into_iter().any(|other| self.overlap(operand, other))
    }
}
