//! Norms, and the nodes that are never fused with those after them.

use axletree_core::{Binary, DType, Layout, Node, Op, Operand};

use super::params::{AddId, Concat, Function, Indexed, Map, Pad, Rows, View};
use super::{Launch, Lowering, THREADS};
use crate::repack::Placement;
use crate::source::Module;

/// The two sides of a copy as views of one shape.
pub(super) fn in_one_shape(from: &Layout, to: &Layout) -> Option<(Layout, Layout)> {
    if from.shape() == to.shape() {
        return Some((*from, *to));
    }
    let reshaped = to.reshape(&from.shape()).map(|to| (*from, to));
    reshaped.or_else(|_| from.reshape(&to.shape()).map(|from| (from, *to))).ok()
}

impl<'a> Lowering<'a> {
    /// The vector that the norm at `index` is then multiplied by, if the two can be one step.
    pub(super) fn norm_weight(&self, index: usize) -> Option<(&'a Operand, &'a Node)> {
        let (normed, next) = (self.program.nodes()[index].output(), self.follower(index + 1)?);
        let weight = self.program.epilogue_operand(index, index + 1, Binary::Mul)?;
        (weight.layout.shape() == [normed.layout.shape()[0], 1, 1, 1]).then_some((weight, next))
    }

    pub(super) fn norm(&mut self, index: usize) -> usize {
        let node = &self.program.nodes()[index];
        let x = &node.inputs()[0];
        let fused = self.norm_weight(index).filter(|(weight, mul)| {
            let apart = |input| !self.program.overlap(input, mul.output());
            apart(weight) && (apart(x) || x.coincides_with(mul.output()))
        });
        let (amount, variant) = match *node.op() {
            Op::LayerNorm { eps } => (eps, 1),
            Op::RmsNorm { eps } => (eps, 0),
            Op::L2Norm { eps } => (eps, 2),
            _ => unreachable!("it is a norm"),
        };
        let (other, out) =
            (self.optional_view(fused.map(|(weight, _)| weight)), fused.map_or(node, |(_, mul)| mul).output());
        let rows = Rows { x: self.view(x), other, out: self.view(out), amount, variant, ..Rows::default() };
        self.launch_rows("normalize", x.layout.rows(), x.layout.shape()[0].div_ceil(4), rows);
        index + 1 + usize::from(fused.is_some())
    }

    pub(super) fn simple(&mut self, node: &Node) {
        let (first, output) = (&node.inputs()[0], node.output());
        let input = |index| self.optional_view(node.inputs().get(index));
        let (x, second, third, out) = (input(0), input(1), input(2), self.view(output));
        let (status, len) = (self.workspace.status, output.layout.len());
        let rows = Rows { x, other: second, sinks: third, out, ..Rows::default() };
        let (count, width) = (first.layout.rows(), first.layout.shape()[0]);
        match *node.op() {
            Op::Copy => self.copy(first, output),
            Op::GetRows if first.layout.dtype().is_quantized() => self.decode(first, second, out),
            Op::GetRows => self.move_values(&first.layout, Indexed { x, ids: second, out, status, size: 0 }),
            Op::Concat { axis } => self.concat(node, axis as usize),
            Op::SetRows => self.encode(x, second, out),
            Op::SoftMax { scale } => self.launch_rows("softmax", count, width, Rows { amount: scale, ..rows }),
            Op::SumRows => self.launch_rows("sum_rows", count, width, rows),
            Op::ArgSort { descending } => {
                self.launch_rows("argsort", count, width, Rows { variant: descending.into(), ..rows })
            }
            Op::TopK { .. } => self.launch_rows("argsort", count, width, Rows { variant: 1, ..rows }),
            Op::AddId => self.launch(Launch::over(
                Module::General,
                "add_id",
                len,
                AddId { x, bias: second, ids: third, out, status },
            )),
            Op::Pad { before, .. } => self.launch(Launch::over(Module::General, "pad", len, Pad { x, out, before })),
            ref op => self.map(x, second, out, Function::of(op).expect("the node is supported")),
        }
    }

    pub(super) fn map(&mut self, a: View, b: View, out: View, function: Function) {
        let (name, each) = if function.is_rare() { ("map_rare", 1) } else { ("map_values", 4) };
        let items = a.shape[0].div_ceil(each) as usize * rows_of(&a);
        self.launch(Launch::over(Module::General, name, items, Map { a, b, out, function, padding: 0 }));
    }

    /// Writes blocks as floats.
    pub(super) fn decode(&mut self, blocks: &Operand, ids: View, out: View) {
        let size = Placement::of(&blocks.layout).capacity as u64;
        let parameters = Indexed { x: self.view(blocks), ids, out, status: self.workspace.status, size };
        let units = out.shape[0] as usize / 32 * rows_of(&out);
        self.launch(Launch::over(Module::Weights(blocks.layout.dtype()), "decode", units, parameters));
    }

    fn encode(&mut self, x: View, ids: View, out: View) {
        let parameters = Indexed { x, ids, out, status: self.workspace.status, size: 0 };
        self.launch_rows("encode", rows_of(&x), (x.shape[0] / 32).max(ids.shape[0] / 8) as usize, parameters);
    }

    fn copy(&mut self, from: &Operand, to: &Operand) {
        let (dtype, none) = (from.layout.dtype(), View::default());
        if dtype == to.layout.dtype() || (dtype.is_float() && to.layout.dtype().is_float()) {
            let parameters = Indexed { x: self.view(from), out: self.view(to), ..Indexed::default() };
            return self.move_values(&from.layout, parameters);
        }
        let layouts = in_one_shape(&from.layout, &to.layout).expect("the node is supported");
        let (from, out) = (Operand { layout: layouts.0, ..*from }, self.view(&Operand { layout: layouts.1, ..*to }));
        if dtype.is_float() { self.encode(self.view(&from), none, out) } else { self.decode(&from, none, out) }
    }

    pub(super) fn move_values(&mut self, source: &Layout, parameters: Indexed) {
        let (parameters, pieces) = in_pieces(source.dtype(), parameters);
        self.launch(Launch::over(Module::General, "move_values", pieces, parameters));
    }

    fn concat(&mut self, node: &Node, axis: usize) {
        let (whole, dtype) = (self.view(node.output()), node.output().layout.dtype());
        let before = node.inputs()[0].layout.shape()[axis] / if axis == 0 { dtype.block_len() } else { 1 };
        let parts = [0, 1].map(|part| {
            let (x, address) =
                (self.view(&node.inputs()[part]), whole.address + (part * before) as u64 * whole.strides[axis]);
            in_pieces(dtype, Indexed { x, out: View { address, shape: x.shape, ..whole }, ..Indexed::default() })
        });
        let grid = [parts[0].1.max(parts[1].1).div_ceil(THREADS), 2];
        self.launch(Launch::new(Module::General, "concat", grid, THREADS, Concat { parts: parts.map(|part| part.0) }));
    }
}

/// A move with its rows counted in what one thread takes, which is 16 bytes or else a block, and how many there are.
fn in_pieces(dtype: DType, mut parameters: Indexed) -> (Indexed, usize) {
    let (block_len, block_bytes) = (dtype.block_len() as u64, dtype.block_bytes() as u64);
    let bytes = |view: &View| u64::from(view.shape[0]) / block_len * block_bytes;
    let is_wide = [parameters.x, parameters.out].iter().all(|view| {
        view.is(dtype) && view.strides[0] == block_bytes && bytes(view).is_multiple_of(16) && view.rows_are_aligned(16)
    });
    parameters.size = if is_wide { 16 } else { block_bytes };
    for view in [&mut parameters.x, &mut parameters.out] {
        view.shape[0] = (bytes(view) / parameters.size) as u32;
        view.strides[0] = if is_wide { 16 } else { view.strides[0] };
    }
    (parameters, parameters.out.shape[0] as usize * rows_of(&parameters.out))
}

fn rows_of(view: &View) -> usize {
    view.shape[1..].iter().map(|&len| len as usize).product()
}
