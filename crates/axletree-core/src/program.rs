//! What a backend is handed: checked nodes over real buffers.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::description::Output;
use crate::error::{ensure, invalid};
use crate::order::Footprint;
use crate::{Buffer, Node, Op, Operand, Result, Tensor};

/// Nodes to run in order, with concrete shapes and addresses.
///
/// A backend can rely on this: every operand lies inside its buffer, results lie in writable buffers, and a result
/// overlaps an input of its node only if the op works value by value or row by row and the two layouts
/// [coincide](crate::Layout::coincides_with). A later node may reuse any memory, so a backend that fuses or reorders
/// nodes must ask [`Program::overlap`].
///
/// Its methods panic if given a node, input or operand that it does not have.
#[derive(Clone, Debug)]
pub struct Program(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    buffers: Vec<Buffer>,
    nodes: Vec<Node>,
    flow: Vec<Flow>,
    footprints: Vec<Arc<Footprint>>,
}

#[derive(Clone, Debug, Default)]
struct Flow {
    producers: Vec<Option<usize>>,
    readers: Vec<usize>,
    /// A later node wrote between this result's values, so `readers` may be incomplete.
    untracked: bool,
}

impl Program {
    /// Checks the nodes against the buffers, which must all differ.
    pub fn new(buffers: Vec<Buffer>, nodes: Vec<Node>) -> Result<Program> {
        let distinct: std::collections::HashSet<&Buffer> = buffers.iter().collect();
        ensure!(distinct.len() == buffers.len(), "a program must list each buffer once");
        let mut inner = Inner { buffers, nodes, flow: Vec::new(), footprints: Vec::new() };
        for (index, node) in inner.nodes.iter().enumerate() {
            inner.check(node).map_err(|error| error.context(format_args!("node {index}, {node}")))?;
        }
        inner.flow = inner.trace_flow();
        inner.footprints = inner.footprints();
        Ok(Program(Arc::new(inner)))
    }

    /// The program of `nodes` with each operand moved to the tensor that `place` gives for it.
    pub(crate) fn over(nodes: &[Node], mut place: impl FnMut(&Operand) -> Result<Tensor>) -> Result<Program> {
        let mut builder = ProgramBuilder::default();
        for node in nodes {
            let tensors = node.inputs().iter().chain([node.output()]).map(&mut place);
            builder.push(*node.op(), tensors, node.is_temporary())?;
        }
        builder.finish()
    }

    /// The buffers that operands name by index.
    pub fn buffers(&self) -> &[Buffer] {
        &self.0.buffers
    }

    /// The nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.0.nodes
    }

    /// The earlier node that wrote all of this input of `node`, if one did.
    pub fn producer(&self, node: usize, input: usize) -> Option<usize> {
        self.0.flow[node].producers[input]
    }

    /// Everything that reads this node's result: a later node for each input that overlaps it. `None` if the result
    /// must be stored whoever reads it.
    pub fn readers(&self, node: usize) -> Option<&[usize]> {
        let flow = &self.0.flow[node];
        (self.0.nodes[node].is_temporary() && !flow.untracked).then_some(&flow.readers)
    }

    /// Whether two operands may share bytes.
    pub fn overlap(&self, a: &Operand, b: &Operand) -> bool {
        self.0.overlap(a, b)
    }

    pub(crate) fn footprints(&self) -> impl Iterator<Item = (&Buffer, &Arc<Footprint>)> {
        self.0.buffers.iter().zip(&self.0.footprints)
    }
}

/// Makes a program from nodes over tensors, numbering their buffers as they appear.
#[derive(Default)]
pub(crate) struct ProgramBuilder {
    buffers: Vec<Buffer>,
    indices: HashMap<Buffer, usize>,
    nodes: Vec<Node>,
}

impl ProgramBuilder {
    /// `tensors` are the inputs, and last the result.
    pub(crate) fn push(
        &mut self,
        op: Op,
        tensors: impl Iterator<Item = Result<Tensor>>,
        temporary: bool,
    ) -> Result<()> {
        let mut operands = Vec::new();
        for tensor in tensors {
            let tensor = tensor?;
            let buffer = *self.indices.entry(tensor.buffer().clone()).or_insert_with(|| {
                self.buffers.push(tensor.buffer().clone());
                self.buffers.len() - 1
            });
            operands.push(Operand { buffer, layout: *tensor.layout() });
        }
        let output = operands.pop().expect("the result is the last operand");
        self.nodes.push(Node::new(op, operands, output)?.temporary(temporary));
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Program> {
        Program::new(self.buffers, self.nodes)
    }
}

impl Inner {
    fn span(&self, operand: &Operand) -> Range<usize> {
        self.buffers[operand.buffer].span(&operand.layout)
    }

    fn overlap(&self, a: &Operand, b: &Operand) -> bool {
        a.buffer == b.buffer && crate::order::intersect(&self.span(a), &self.span(b))
    }

    fn check(&self, node: &Node) -> Result<()> {
        let output = node.output();
        for operand in node.inputs().iter().chain([output]) {
            let buffer = self.buffers.get(operand.buffer).ok_or_else(|| invalid!("no buffer {}", operand.buffer))?;
            buffer.check_holds(&operand.layout)?;
        }
        self.buffers[output.buffer].check_writable()?;
        for (index, input) in node.inputs().iter().enumerate() {
            let in_place = node.op().may_overwrite(index) && input.layout.coincides_with(&output.layout);
            ensure!(in_place || !self.overlap(input, output), "the result overlaps input {index}");
        }
        Ok(())
    }

    /// Follows the last writer of each byte range through the program.
    fn trace_flow(&self) -> Vec<Flow> {
        let mut flow = vec![Flow::default(); self.nodes.len()];
        let mut writers = vec![BTreeMap::<usize, (usize, usize)>::new(); self.buffers.len()];
        let within = |writers: &BTreeMap<usize, (usize, usize)>, span: &Range<usize>| -> Vec<(Range<usize>, usize)> {
            let earlier = writers.range(..span.end).rev().map(|(&start, &(end, node))| (start..end, node));
            earlier.take_while(|(range, _)| crate::order::intersect(range, span)).collect()
        };
        for (index, node) in self.nodes.iter().enumerate() {
            for input in node.inputs() {
                let span = self.span(input);
                let found = within(&writers[input.buffer], &span);
                found.iter().for_each(|&(_, writer)| flow[writer].readers.push(index));
                flow[index].producers.push(match found.as_slice() {
                    [(range, writer)] if range.start <= span.start && span.end <= range.end => Some(*writer),
                    _ => None,
                });
            }
            let (span, writers) = (self.span(node.output()), &mut writers[node.output().buffer]);
            let leaves_gaps =
                node.op().description().output == Output::Scattered || !node.output().layout.is_contiguous();
            for (range, writer) in within(writers, &span) {
                flow[writer].untracked |= leaves_gaps;
                writers.remove(&range.start);
                for rest in [range.start..span.start, span.end..range.end] {
                    if !rest.is_empty() {
                        writers.insert(rest.start, (rest.end, writer));
                    }
                }
            }
            if !span.is_empty() {
                writers.insert(span.start, (span.end, index));
            }
        }
        flow
    }

    fn footprints(&self) -> Vec<Arc<Footprint>> {
        let mut ranges = vec![(Vec::new(), Vec::new()); self.buffers.len()];
        for node in &self.nodes {
            node.inputs().iter().for_each(|input| ranges[input.buffer].0.push(self.span(input)));
            ranges[node.output().buffer].1.push(self.span(node.output()));
        }
        ranges.into_iter().map(|(reads, writes)| Arc::new(Footprint::new(reads, writes))).collect()
    }
}
