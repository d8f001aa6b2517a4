//! What surrounds the products of a mixture of experts: choosing them, grouping the tokens by them, and the weighted sum.

use axletree_core::{Binary, DType, Node, Op, Operand, Unary};

use super::params::{Function, Grouping, Indexed, Routing, Spans, View, WeightedSum};
use super::{Launch, Lowering, SCRATCH_ALIGNMENT};
use crate::source::Module;

pub(super) const SPAN_COLUMNS: usize = 64;
/// The kernel that groups tokens counts them in shared memory, with one more group for those that have no expert.
const MAX_GROUPED: usize = 4095;
/// The most threads in a block, and so the most experts that one ranks.
const MAX_THREADS: usize = 1024;

// The values of `Squash` in kernels/experts.cuh.
const BY_SOFTMAX: u32 = 1;
const BY_SIGMOID: u32 = 2;
const BY_SUM: u32 = 3;
const SOFTMAX: Op = Op::SoftMax { scale: 1.0 };

/// Whether a tiled kernel can find the product's columns.
pub(super) fn can_group(product: &Node) -> bool {
    *product.op() != Op::MatMulId || product.inputs()[0].layout.shape()[2] <= MAX_GROUPED
}

/// The most spans that grouping can make: every group may end in a short one.
fn most_spans(product: &Node) -> usize {
    let columns = product.output().layout.rows();
    columns / SPAN_COLUMNS + columns.min(product.inputs()[0].layout.shape()[2] + 1)
}

/// The scratch memory, from its start, that holds the spans and the order of the columns.
pub(super) fn grouping_bytes(product: &Node) -> usize {
    let bytes = 16 * most_spans(product) + 4 * product.output().layout.rows();
    if *product.op() == Op::MatMulId { bytes.next_multiple_of(SCRATCH_ALIGNMENT) } else { 0 }
}

/// Room for a copy of the weights, if the multiplication may start a weighted sum.
pub(super) fn weights_bytes(multiplication: &Node) -> usize {
    let weights = &multiplication.inputs()[1].layout;
    if weights.shape()[0] == 1 { 4 * weights.len() } else { 0 }
}

impl Spans {
    /// Of a product without experts.
    pub(super) fn in_order(out: &View) -> Spans {
        let count = out.shape[1].div_ceil(SPAN_COLUMNS as u32) * out.shape[2] * out.shape[3];
        Spans { count, sharers: 1, ..Spans::default() }
    }
}

/// A tensor as it is from one node on.
#[derive(Clone, Copy)]
struct Value<'a> {
    operand: &'a Operand,
    since: usize,
}

/// Walks along nodes that may join one launch.
#[derive(Clone, Copy)]
struct Chain<'a, 'b> {
    lowering: &'b Lowering<'a>,
    end: usize,
}

impl<'a> Chain<'a, '_> {
    /// Takes the next node if it `fits`, and its first input is `value` as these `dims`.
    fn take(&mut self, value: Value, dims: [usize; 4], fits: impl Fn(&Self, &Node) -> bool) -> Option<Value<'a>> {
        let node = self.lowering.follower(self.end)?;
        let (x, out) = (&node.inputs()[0], node.output());
        let is_plain = out.layout.is_contiguous() && matches!(out.layout.dtype(), DType::F32 | DType::I32);
        (is_plain && x.layout.shape() == dims && self.reads(x, value) && fits(self, node)).then(|| {
            self.end += 1;
            Value { operand: out, since: self.end }
        })
    }

    fn take_op(&mut self, value: Value, dims: [usize; 4], op: Op) -> Option<Value<'a>> {
        self.take(value, dims, |_, node| *node.op() == op && node.inputs().len() == 1)
    }

    /// Takes a scaling or a clamp, if one is next.
    fn take_simple(&mut self, value: Value<'a>, dims: [usize; 4]) -> (Value<'a>, Function) {
        let is_simple =
            |_: &Self, node: &Node| matches!(node.op(), Op::Unary(Unary::Affine { .. } | Unary::Clamp { .. }));
        let result = self.take(value, dims, is_simple);
        (result.unwrap_or(value), result.and_then(|_| Function::of(self.last().op())).unwrap_or_default())
    }

    fn last(&self) -> &'a Node {
        &self.lowering.program.nodes()[self.end - 1]
    }

    /// Whether an input of the next node is the whole of `value`, in any shape.
    fn reads(&self, input: &Operand, value: Value) -> bool {
        let reshaped = value.operand.layout.reshape(&input.layout.shape());
        reshaped.is_ok_and(|layout| input.coincides_with(&Operand { layout, ..*value.operand })) && self.keeps(value)
    }

    fn keeps(&self, value: Value) -> bool {
        self.lowering.program.is_intact(value.operand, value.since..self.end)
    }

    /// Whether nothing after the chain needs these nodes' results.
    fn hides(&self, mut nodes: impl Iterator<Item = usize>) -> bool {
        let program = self.lowering.program;
        nodes.all(|node| program.readers(node).is_some_and(|readers| readers.iter().all(|&reader| reader < self.end)))
    }

    /// Takes the division of the weights by their sum, if that is next.
    fn take_division(&mut self, weights: Value<'a>, dims: [usize; 4]) -> Option<(Value<'a>, Function)> {
        let (mut ahead, sums) = (*self, [1, dims[1], 1, 1]);
        let sum = ahead.take_op(weights, dims, Op::SumRows)?;
        let (sum, divisor) = ahead.take_simple(sum, sums);
        let shares = ahead.take(weights, dims, |chain, node| {
            let is_division = *node.op() == Op::Binary(Binary::Div);
            is_division && node.inputs()[1].layout.shape() == sums && chain.reads(&node.inputs()[1], sum)
        })?;
        *self = ahead;
        Some((shares, divisor))
    }
}

/// `[values, tokens]` or `[values, 1, tokens]` as the former.
fn by_token(operand: &Operand) -> Option<Operand> {
    let layout = match operand.layout.shape() {
        [_, _, 1, 1] => operand.layout,
        [_, 1, _, 1] => operand.layout.permute([0, 2, 1, 3]).ok()?,
        _ => return None,
    };
    (layout.dtype() == DType::F32).then_some(Operand { layout, ..*operand })
}

impl<'a> Lowering<'a> {
    /// The product's spans. For experts, this launches the kernel that makes them.
    pub(super) fn spans(&mut self, product: &Node) -> Spans {
        let [w, x, ids] = product.inputs() else { return Spans::in_order(&self.view(product.output())) };
        let (list, count) = (self.workspace.scratch, most_spans(product));
        let sharers = (ids.layout.shape()[0] / x.layout.shape()[1]) as u32;
        let spans = Spans { list, order: list + 16 * count as u64, count: count as u32, sharers };
        let (status, experts) = (self.workspace.status, w.layout.shape()[2] as u32);
        let grouping = Grouping { ids: self.view(ids), spans, status, experts, padding: 0 };
        self.launch(Launch::new(Module::General, "group_experts", [1, 1], 512, grouping));
        spans
    }

    /// Lowers a router, from its logits to the chosen experts' ids and weights, if one starts here. Returns its end.
    pub(super) fn routing(&mut self, start: usize) -> Option<usize> {
        let logits = Value { operand: &self.program.nodes()[start].inputs()[0], since: start };
        let all @ [experts @ ..=MAX_THREADS, tokens, 1, 1] = logits.operand.layout.shape() else { return None };
        let (mut chain, mut p) = (Chain { lowering: self, end: start }, Routing::default());

        let mut squashes = [(SOFTMAX, BY_SOFTMAX), (Op::Unary(Unary::Sigmoid), BY_SIGMOID)].into_iter();
        let squashed = squashes.find_map(|(op, kind)| Some((chain.take_op(logits, all, op)?, kind)));
        let (scores, scoring) = squashed.unwrap_or((logits, 0));
        let biased = chain.take(scores, all, |chain, node| {
            let is_bias = |bias: &Operand| {
                (bias.layout.dtype(), bias.layout.shape()) == (DType::F32, [experts, 1, 1, 1])
                    && chain.keeps(Value { operand: bias, since: start })
            };
            *node.op() == Op::Binary(Binary::Add) && is_bias(&node.inputs()[1])
        });
        let bias = biased.map(|_| &chain.last().inputs()[1]);
        let order = chain.take(biased.unwrap_or(scores), all, |_, node| {
            matches!(node.op(), Op::ArgSort { descending: true } | Op::TopK { .. })
        })?;
        let mut weights = chain.take(scores, [1, experts, tokens, 1], |_, node| {
            let is_its_start = |ids: &Operand| {
                let first = order.operand.layout.slice(0, 0..ids.layout.shape()[0]);
                first.is_ok_and(|layout| ids.coincides_with(&Operand { layout, ..*order.operand }))
            };
            *node.op() == Op::GetRows && is_its_start(&node.inputs()[1])
        })?;

        let used = weights.operand.layout.shape()[1];
        let chosen = [used, tokens, 1, 1];
        if let Some(shares) = chain.take_op(weights, chosen, SOFTMAX) {
            (weights, p.weighting) = (shares, BY_SOFTMAX);
        } else if let Some((shares, divisor)) = chain.take_division(weights, chosen) {
            (weights, p.weighting, p.divisor) = (shares, BY_SUM, divisor);
        }
        let next_shape = self.follower(chain.end).map_or(chosen, |next| next.inputs()[0].layout.shape());
        (weights, p.last) = chain.take_simple(weights, next_shape);

        // A block reads all that it needs before it writes, but it must leave other tokens' inputs alone.
        let inputs = || [logits.operand].into_iter().chain(bias).filter(|_| tokens > 1);
        let is_safe = [order, weights].iter().all(|out| !self.program.overlaps_any(out.operand, inputs()))
            && !self.program.overlap(order.operand, weights.operand);
        let (end, hidden) = (chain.end, (start..chain.end - 1).filter(|&node| node + 1 != order.since));
        if !is_safe || !chain.hides(hidden) || logits.operand.layout.dtype() != DType::F32 {
            return None;
        }
        let p = Routing {
            logits: self.view(logits.operand),
            bias: self.optional_view(bias),
            order: self.view(order.operand),
            weights: View::dense(self.view(weights.operand).address, DType::F32, &chosen),
            scoring,
            ..p
        };
        let threads = experts.next_multiple_of(self.card.warp_size);
        self.launch(Launch::new(Module::General, "route", [tokens, 1], threads, p));
        Some(end)
    }

    /// Lowers the weighting of the experts' results, their sum and one more addition, if they start here. Returns their
    /// end.
    pub(super) fn weighted_sum(&mut self, start: usize) -> Option<usize> {
        let nodes = self.program.nodes();
        let (Op::Binary(Binary::Mul), [x, weights]) = (nodes[start].op(), nodes[start].inputs()) else { return None };
        let weighted = nodes[start].output();
        let [width, used @ 2..=MAX_THREADS, tokens, 1] = x.layout.shape() else { return None };
        let is_weighting = (weights.layout.dtype(), weights.layout.shape()) == (DType::F32, [1, used, tokens, 1]);
        if !is_weighting || [x, weighted].iter().any(|operand| !self.view(operand).is_f32_quads()) {
            return None;
        }
        let term = |expert: usize| {
            by_token(&Operand { layout: weighted.layout.slice(1, expert..expert + 1).ok()?, ..*weighted })
        };
        // If the node adds something to `sum`: that, and its result.
        let addition = |index: usize, sum: &Operand| {
            let node = self.follower(index).filter(|node| *node.op() == Op::Binary(Binary::Add))?;
            let (a, b) = (by_token(&node.inputs()[0])?, by_token(&node.inputs()[1])?);
            let other = if a.coincides_with(sum) { b } else { b.coincides_with(sum).then_some(a)? };
            let is_alike = node.inputs()[0].layout.shape() == node.inputs()[1].layout.shape();
            Some((other, by_token(node.output()).filter(|_| is_alike)?))
        };
        let sum = (1..used).try_fold(term(0)?, |sum, expert| {
            let (other, out) = addition(start + expert, &sum)?;
            let is_its_term = other.coincides_with(&term(expert)?);
            (is_its_term && self.program.is_intact(weighted, start + 1..start + expert)).then_some(out)
        })?;
        let last =
            addition(start + used, &sum).filter(|(addend, _)| self.program.is_intact(addend, start..start + used));

        let ends = last.map(|(addend, out)| (Some(addend), out)).into_iter().chain([(None, sum)]);

        // Results often take the place of dead inputs. One block can allow that, as it reads before it writes.
        let quads = width / 4;
        let fits_a_block = tokens == 1 && quads <= MAX_THREADS;
        let mut choices = [true, false].into_iter().flat_map(|weighs| ends.clone().map(move |end| (weighs, end)));
        let (weighs, addend, out, end, clashes) = choices.find_map(|(weighs, (addend, out))| {
            let chain = Chain { lowering: self, end: start + used + usize::from(addend.is_some()) };
            let apart = addend.as_ref().filter(|addend| !addend.coincides_with(&out));
            let clashes = self.program.overlaps_any(&out, [if weighs { x } else { weighted }].into_iter().chain(apart));
            let is_hidden = chain.hides(start + usize::from(!weighs)..chain.end - 1);
            (is_hidden && (fits_a_block || !clashes)).then_some((weighs, addend, out, chain.end, clashes))
        })?;
        let loses_weights = weighs && self.program.overlap(&out, weights);
        let is_one_block = fits_a_block && (clashes || loses_weights);
        let threads = if is_one_block { quads.next_multiple_of(self.card.warp_size) } else { self.threads_for(quads) };
        let blocks = u16::try_from(quads.div_ceil(threads)).ok()?;
        let (addend, out) = (self.optional_view(addend.as_ref()), self.view(&out));
        let mut p = WeightedSum { x: self.view(x), weights: self.view(weights), addend, out };
        if !weighs {
            self.simple(&nodes[start]);
            (p.x, p.weights) = (self.view(weighted), View::default());
        } else if loses_weights && !is_one_block {
            let copy = View::dense(self.workspace.scratch, DType::F32, &weights.layout.shape());
            self.move_values(&weights.layout, Indexed { x: p.weights, out: copy, ..Indexed::default() });
            p.weights = copy;
        }
        self.launch(Launch::new(Module::General, "weighted_sum", [tokens, blocks.into()], threads, p));
        Some(end)
    }
}
