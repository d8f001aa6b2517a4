//! Turns a program into steps, fusing neighbours and sharing work between them.

use std::ops::Range;

use axletree_core::{Binary, DType, Node, Op, Operand, Program, Rope};

use crate::kernels::Kernels;
use crate::ops::{self, Epilogue, MatMuls, Part, ScratchSize, Step};
use crate::view::View;

pub(crate) struct Compiled {
    /// Each step, with the nodes that it stands for.
    pub(crate) steps: Vec<(Range<usize>, Step)>,
    pub(crate) needs: ScratchSize,
}

pub(crate) fn compile(kernels: &'static Kernels, program: &Program) -> Compiled {
    let mut compiler = Compiler { kernels, program, nodes: program.nodes(), prepared: None, angles: None };
    let (mut steps, mut needs, mut index) = (Vec::new(), ScratchSize::default(), 0);
    while let Some(node) = program.nodes().get(index) {
        if node.output().layout.is_empty() && *node.op() != Op::SetRows {
            index += 1;
            continue;
        }
        let (step, end) = compiler.step(index);
        for node in &program.nodes()[index..end] {
            needs = needs.max(ops::scratch_size(kernels, node));
            compiler.forget_what_is_overwritten(node.output());
        }
        if let Step::MatMuls(products) = &step {
            needs = needs.max(products.scratch_size());
        }
        steps.push((index..end, step));
        index = end;
    }
    Compiled { steps, needs }
}

struct Compiler<'a> {
    kernels: &'static Kernels,
    program: &'a Program,
    nodes: &'a [Node],
    /// The product whose activations the workspace still holds.
    prepared: Option<usize>,
    /// The rotation whose table of angles the workspace still holds, and the inputs that it came from.
    angles: Option<(Rope, &'a [Operand])>,
}

/// A product with what is fused onto it.
struct Chain<'a> {
    part: Part,
    /// Everything that it reads, but for the activations and ids.
    reads: [&'a Operand; 2],
    writes: &'a Operand,
    end: usize,
}

impl<'a> Compiler<'a> {
    /// The step that starts at a node, and the first node after it.
    fn step(&mut self, index: usize) -> (Step, usize) {
        let node = &self.nodes[index];
        let (mut inputs, mut output): (Vec<View>, _) =
            (node.inputs().iter().map(|input| self.view(input)).collect(), self.view(node.output()));
        let (mut end, mut reuses_angles) = (index + 1, false);
        match *node.op() {
            Op::MatMul | Op::MatMulId => return self.products(index),
            Op::RmsNorm { .. } => {
                if let Some((weights, product)) = self.fusable_operand(index, Binary::Mul)
                    && (product.layout.coincides_with(&node.inputs()[0].layout)
                        || !self.program.overlap(product, &node.inputs()[0]))
                {
                    inputs.push(self.view(weights));
                    (output, end) = (self.view(product), index + 2);
                }
            }
            Op::Rope(rope) => {
                let source = Some((rope, &node.inputs()[1..]));
                reuses_angles = std::mem::replace(&mut self.angles, source) == source;
            }
            _ => {}
        }
        (Step::Single { op: *node.op(), inputs, output, reuses_angles }, end)
    }

    fn forget_what_is_overwritten(&mut self, written: &Operand) {
        let is_intact = |operands: &[Operand]| !operands.iter().any(|operand| self.program.overlap(operand, written));
        self.prepared = self.prepared.filter(|&product| is_intact(&self.nodes[product].inputs()[1..]));
        self.angles = self.angles.filter(|(_, operands)| is_intact(operands));
    }

    /// Gathers consecutive products of one input into one parallel job.
    fn products(&mut self, first: usize) -> (Step, usize) {
        let shared = &self.nodes[first].inputs()[1..];
        let mut chains = vec![self.chain(first)];
        let mut end = chains[0].end;
        while self.nodes.get(end).is_some_and(|next| !next.output().layout.is_empty())
            && self.share_activations(first, end)
        {
            let next = self.chain(end);
            let touches = |written: &Operand, read: &[&Operand]| {
                read.iter().any(|operand| self.program.overlap(written, operand))
            };
            let depends = |earlier: &Chain| {
                let computed = &self.nodes[first..end];
                computed.iter().any(|node| shared.iter().any(|input| self.program.overlap(node.output(), input)))
                    || touches(earlier.writes, &next.reads)
                    || touches(next.writes, &earlier.reads)
                    || touches(next.writes, &[earlier.writes])
            };
            if chains.len() == 4 || chains.iter().any(depends) {
                break;
            }
            end = next.end;
            chains.push(next);
        }
        let is_prepared = self.prepared.replace(first).is_some_and(|earlier| self.share_activations(earlier, first));
        let parts = chains.into_iter().map(|chain| chain.part).collect();
        let (x, ids) = (self.view(&shared[0]), shared.get(1).map(|ids| self.view(ids)));
        (Step::MatMuls(MatMuls { parts, x, ids, is_prepared }), end)
    }

    fn chain(&self, index: usize) -> Chain<'a> {
        let node = &self.nodes[index];
        let weights = &node.inputs()[0];
        let chain = |weights: &'a Operand, epilogue, other: &'a Operand, writes: &'a Operand, end| {
            let view = self.view(weights);
            let part = Part {
                product: self.kernels.product(&view.layout),
                weights: view,
                epilogue,
                output: self.view(writes),
            };
            Chain { part, reads: [weights, other], writes, end }
        };
        if let Some((kind, [gate, up], output)) = self.fusable_gate(index) {
            return chain(gate, Epilogue::Glu(kind, self.view(up)), up, output, index + 3);
        }
        if let Some((addend, sum)) = self.fusable_operand(index, Binary::Add)
            && *node.op() == Op::MatMul
            && !self.program.overlap(sum, weights)
        {
            return chain(weights, Epilogue::Add(self.view(addend)), addend, sum, index + 2);
        }
        chain(weights, Epilogue::Store, weights, node.output(), index + 1)
    }

    /// Two products of one input that only feed a gate: its kind, the gate and up matrices, and its result.
    fn fusable_gate(&self, index: usize) -> Option<(axletree_core::Glu, [&'a Operand; 2], &'a Operand)> {
        let glu = self.nodes.get(index + 2)?;
        let &Op::Glu(kind) = glu.op() else { return None };
        let [gate, up] = [self.sole_source(index + 2, 0)?, self.sole_source(index + 2, 1)?];
        let (first, second) = (&self.nodes[index], &self.nodes[index + 1]);
        let matrices = [&self.nodes[gate].inputs()[0], &self.nodes[up].inputs()[0]];
        let fits = gate.min(up) == index
            && gate.max(up) == index + 1
            && self.share_activations(index, index + 1)
            && std::ptr::eq(self.product(index), self.product(index + 1))
            && !second.inputs().iter().any(|input| self.program.overlap(input, first.output()))
            && has_plain_rows(glu.output())
            && !matrices.iter().any(|matrix| self.program.overlap(matrix, glu.output()));
        fits.then_some((kind, matrices, glu.output()))
    }

    /// If the next node only combines this node's result with whole `f32` rows: those, and where the outcome goes.
    fn fusable_operand(&self, index: usize, kind: Binary) -> Option<(&'a Operand, &'a Operand)> {
        let next = self.nodes.get(index + 1).filter(|next| *next.op() == Op::Binary(kind))?;
        let input = (0..2).find(|&input| self.sole_source(index + 1, input) == Some(index))?;
        let (other, shape) = (&next.inputs()[1 - input], next.output().layout.shape());
        let fits = next.inputs()[input].layout.shape() == shape && other.layout.shape()[0] == shape[0];
        (fits && has_plain_rows(other) && has_plain_rows(next.output())).then_some((other, next.output()))
    }

    /// The node whose result is exactly this input, and is used for nothing else.
    fn sole_source(&self, node: usize, input: usize) -> Option<usize> {
        self.program.producer(node, input).filter(|&source| {
            self.program.readers(source) == Some(&[node])
                && self.nodes[source].output().layout.coincides_with(&self.nodes[node].inputs()[input].layout)
        })
    }

    /// Whether node `b` is a product that takes its activations just as product `a` does.
    fn share_activations(&self, a: usize, b: usize) -> bool {
        let (first, second) = (&self.nodes[a], &self.nodes[b]);
        first.op() == second.op()
            && first.inputs()[1..] == second.inputs()[1..]
            && first.inputs()[0].layout.shape()[2..] == second.inputs()[0].layout.shape()[2..]
            && self.product(a).takes_activations_like(self.product(b))
    }

    fn product(&self, node: usize) -> &'static crate::kernels::MatMulKernels {
        self.kernels.product(&self.view(&self.nodes[node].inputs()[0]).layout)
    }

    fn view(&self, operand: &Operand) -> View {
        View::new(self.program, operand)
    }
}

fn has_plain_rows(operand: &Operand) -> bool {
    operand.layout.dtype() == DType::F32 && operand.layout.has_contiguous_rows()
}
