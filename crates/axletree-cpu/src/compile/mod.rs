//! Turns a program into steps, fusing neighbours and sharing work between them.

mod hybrid;

use std::collections::HashMap;
use std::ops::Range;

use axletree_core::{Binary, DType, Node, Op, Operand, Program, Result};

use crate::kernels::Kernels;
use crate::ops::{self, Epilogue, Kernel, MatMuls, Part, Roles, ScratchSize, Single, Step};
use crate::view::View;

pub(crate) struct Compiled {
    /// Each step, with the nodes that it stands for.
    pub(crate) steps: Vec<(Range<usize>, Step)>,
    pub(crate) needs: ScratchSize,
}

pub(crate) fn compile(kernels: &'static Kernels, program: &Program) -> Result<Compiled> {
    let mut compiler = Compiler {
        kernels,
        program,
        nodes: program.nodes(),
        prepared: None,
        angles: None,
        moved_inputs: HashMap::new(),
    };
    let (mut steps, mut needs, mut index) = (Vec::new(), ScratchSize::default(), 0);
    while let Some(node) = program.nodes().get(index) {
        if node.does_nothing() {
            index += 1;
            continue;
        }
        let (group, end) = compiler.steps(index)?;
        for node in &program.nodes()[index..end] {
            needs = needs.max(ops::scratch_size(kernels, node));
            compiler.forget_overwritten_angles(node.output());
        }
        for step in group {
            if let Step::MatMuls(products) = &step {
                needs = needs.max(products.scratch_size());
            }
            steps.push((index..end, step));
        }
        index = end;
    }
    Ok(Compiled { steps, needs })
}

struct Compiler<'a> {
    kernels: &'static Kernels,
    program: &'a Program,
    nodes: &'a [Node],
    /// The last matmul, whose activations the workspace still holds.
    prepared: Option<usize>,
    /// The rotation whose table of angles the workspace still holds, and the inputs that it came from.
    angles: Option<(Op, &'a [Operand])>,
    /// Nodes whose first input an earlier step has left elsewhere, perhaps in two parts.
    moved_inputs: HashMap<usize, Vec<Operand>>,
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
    /// The steps that start at a node, and the first node after them.
    fn steps(&mut self, index: usize) -> Result<(Vec<Step>, usize)> {
        let node = &self.nodes[index];
        let fused = match *node.op() {
            Op::GetRows => self.recurrence_fed_by(index).map(|_| (Vec::new(), index + 1)),
            Op::Concat { axis: 0 } => self.join_tokens(index).map(|copies| (copies, index + 1)),
            Op::Im2Col { size, window } => self.convolution(index, size, window).map(|step| (vec![step], index + 2)),
            _ => None,
        };
        let (step, end) = match (fused, ops::kernel(node), Roles::of(node.op())) {
            (Some(fused), ..) => return Ok(fused),
            (_, Some(kernel), _) => self.with_kernel(index, kernel),
            (.., Some(roles)) => self.recurrence(index, roles)?,
            _ if *node.op() == Op::SsmConv => self.short_conv(index)?,
            _ => self.products(index),
        };
        Ok((vec![step], end))
    }

    fn with_kernel(&mut self, index: usize, kernel: Kernel) -> (Step, usize) {
        let node = &self.nodes[index];
        let mut inputs = self.moved_inputs.remove(&index).unwrap_or_else(|| node.inputs().to_vec());
        let (mut output, mut end, mut reuses_angles) = (*node.output(), index + 1, false);
        match *node.op() {
            Op::RmsNorm { .. } | Op::LayerNorm { .. } => {
                for kind in [Binary::Mul, Binary::Add] {
                    let is_safe = |&(operand, result): &(&Operand, &Operand)| {
                        let x = &node.inputs()[0];
                        (result.coincides_with(x) || !self.program.overlap(result, x))
                            && !self.program.overlaps_any(result, inputs[1..].iter().chain([operand]))
                    };
                    let Some((operand, result)) = self.fusable_operand(end - 1, kind).filter(is_safe) else { break };
                    inputs.push(*operand);
                    (output, end) = (*result, end + 1);
                }
            }
            op @ (Op::Rope(_) | Op::MultiRope(..)) => {
                let source = Some((op, &node.inputs()[1..]));
                reuses_angles = std::mem::replace(&mut self.angles, source) == source;
            }
            Op::Binary(_) | Op::Unary(_) | Op::Glu(_) => join_rows(&mut inputs, &mut output),
            _ => {}
        }
        let (inputs, output) = (self.views(&inputs), self.view(&output));
        (Step::Single(Single { op: *node.op(), kernel, inputs, output, reuses_angles }), end)
    }

    fn single(&self, op: Op, kernel: Kernel, inputs: &[Operand], output: &Operand) -> Step {
        Step::Single(Single { op, kernel, inputs: self.views(inputs), output: self.view(output), reuses_angles: false })
    }

    fn forget_overwritten_angles(&mut self, written: &Operand) {
        self.angles = self.angles.filter(|&(_, operands)| !self.program.overlaps_any(written, operands));
    }

    /// Gathers consecutive products of one input into one parallel job.
    fn products(&mut self, first: usize) -> (Step, usize) {
        let shared = &self.nodes[first].inputs()[1..];
        let mut chains = vec![self.chain(first)];
        let mut end = chains[0].end;
        while self.share_activations(first, end) {
            let next = self.chain(end);
            let touches =
                |written: &Operand, read: &[&Operand]| self.program.overlaps_any(written, read.iter().copied());
            let depends = |earlier: &Chain| {
                touches(earlier.writes, &next.reads)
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
        let [gate, up] = [self.program.sole_source(index + 2, 0)?, self.program.sole_source(index + 2, 1)?];
        let (first, second) = (&self.nodes[index], &self.nodes[index + 1]);
        let matrices = [&self.nodes[gate].inputs()[0], &self.nodes[up].inputs()[0]];
        let fits = gate.min(up) == index
            && gate.max(up) == index + 1
            && self.share_activations(index, index + 1)
            && std::ptr::eq(self.product(index), self.product(index + 1))
            && !self.program.overlaps_any(first.output(), second.inputs())
            && has_plain_rows(glu.output())
            && !self.program.overlaps_any(glu.output(), matrices);
        fits.then_some((kind, matrices, glu.output()))
    }

    /// If the next node only combines this node's result with whole `f32` rows: those, and where the outcome goes.
    fn fusable_operand(&self, index: usize, kind: Binary) -> Option<(&'a Operand, &'a Operand)> {
        let other = self.program.epilogue_operand(index, index + 1, kind)?;
        let output = self.nodes[index + 1].output();
        let fits = other.layout.shape()[0] == output.layout.shape()[0];
        (fits && has_plain_rows(other) && has_plain_rows(output)).then_some((other, output))
    }

    /// Whether node `b` is a matmul that takes its activations just as matmul `a` does.
    fn share_activations(&self, a: usize, b: usize) -> bool {
        let batches = |node: usize| self.nodes[node].inputs()[0].layout.shape().split_at(2).1.to_vec();
        self.program.multiply_one_input(a, b)
            && batches(a) == batches(b)
            && self.product(a).takes_activations_like(self.product(b))
    }

    fn product(&self, node: usize) -> &'static crate::kernels::MatMulKernels {
        self.kernels.product(&self.view(&self.nodes[node].inputs()[0]).layout)
    }

    fn views(&self, operands: &[Operand]) -> Vec<View> {
        operands.iter().map(|operand| self.view(operand)).collect()
    }

    fn view(&self, operand: &Operand) -> View {
        View::new(self.program, operand)
    }
}

fn has_plain_rows(operand: &Operand) -> bool {
    operand.layout.dtype() == DType::F32 && operand.layout.has_contiguous_rows()
}

/// Makes the operands of an elementwise op one long row each, if they can be, since short rows are slow.
fn join_rows(inputs: &mut [Operand], output: &mut Operand) {
    let shape = output.layout.shape();
    let joined = |operand: &Operand| {
        // Repeating the joined values repeats the operand only if it is whole up to its last dimension.
        let own = operand.layout.shape();
        let whole = own.iter().rposition(|&len| len != 1).unwrap_or(0);
        operand.layout.reshape(&[operand.layout.len()]).ok().filter(|_| own[..whole] == shape[..whole])
    };
    let is_short = shape[0] < 256 || inputs.iter().all(|input| input.layout.shape() == shape);
    if is_short && inputs.iter().chain([&*output]).all(|operand| joined(operand).is_some()) {
        inputs
            .iter_mut()
            .chain([output])
            .for_each(|operand| operand.layout = joined(operand).unwrap_or(operand.layout));
    }
}
