//! Launches of the matrix-vector kernel, with the additions or the gate that follow the products.

use std::ops::Range;

use axletree_core::{Binary, DType, Layout, Op, Operand};

use super::params::{Function, Matvec, Product, View};
use super::products::Source;
use super::{Launch, Lowering};
use crate::gpu::Card;
use crate::repack::Placement;
use crate::source::Module;

pub(super) const MAX_PRODUCTS: usize = 3;
const MAX_COLUMNS: usize = 4;

fn staged_bytes(w: &Layout) -> usize {
    if w.dtype().is_quantized() { w.shape()[0] * 3 / 2 } else { w.shape()[0] * 4 }
}

/// How many vectors a block can hold for this matrix. With none, the kernel cannot be used.
pub(super) fn columns(card: &Card, w: &Layout) -> usize {
    if w.shape()[0].is_multiple_of(16) { (card.shared_bytes / staged_bytes(w).max(1)).min(MAX_COLUMNS) } else { 0 }
}

/// The bytes that the kernel counts rows in: a block, or eight floats.
fn step_bytes(dtype: DType) -> usize {
    dtype.block_bytes() * if dtype.is_float() { 8 } else { 1 }
}

pub(super) fn can_read(w: &Layout, view: &View) -> bool {
    let ([_, rows, a, b], [_, row, plane, volume]) = (w.shape(), w.strides());
    let is_evenly_stacked = (a == 1 || plane == rows * row) && (b == 1 || volume == a * rows * row);
    let is_aligned = view.in_quads == 1 && view.address.is_multiple_of(16) && row.is_multiple_of(step_bytes(w.dtype()));
    w.is_weights() || (is_aligned && is_evenly_stacked)
}

#[derive(Clone, Copy)]
struct Member<'a> {
    node: usize,
    w: &'a Operand,
    out: &'a Operand,
    addend: Option<&'a Operand>,
}

#[derive(Clone)]
struct Group<'a> {
    members: Vec<Member<'a>>,
    /// If set, there are two members, and both have the gate's result as theirs.
    gate: Option<Function>,
    end: usize,
}

impl<'a> Lowering<'a> {
    /// Lowers as many of the products as can run at once, or else all or none, and returns the end of what it took.
    pub(super) fn matvec(&mut self, source: Source<'a>, products: Range<usize>, needs_all: bool) -> Option<usize> {
        let is_direct =
            [Some(source.x), source.other].into_iter().flatten().all(|operand| self.view(operand).is_f32_quads());
        if needs_all && (!is_direct || source.gate.is_some()) {
            return None;
        }
        let group = self.largest_group(source, products, needs_all)?;
        let head = &self.program.nodes()[group.members[0].node];
        let mut x = self.view(source.x);
        if !is_direct {
            let copy = View::dense(self.workspace.scratch, DType::F32, &source.x.layout.shape());
            self.map(x, View::default(), copy, Function::default());
            x = copy;
        }
        let ids = head.inputs().get(2);
        // Each slot of each token is a batch of one vector.
        let by_slot = |view: View| if ids.is_some() { view.permuted([0, 3, 1, 2]) } else { view };
        if let Some(ids) = ids {
            x = by_slot(x.repeating());
            x.shape[2] = ids.layout.shape()[0] as u32;
        }
        let common = Matvec {
            x,
            weight: self.optional_view(source.other),
            ids: self.optional_view(ids),
            status: self.workspace.status,
            gate: group.gate.unwrap_or_default(),
            normalizes: source.eps.is_some().into(),
            eps: source.eps.unwrap_or(0.0),
            ..Matvec::default()
        };
        let kind = |member: &Member| (member.w.layout.dtype(), member.w.layout.shape()[2], member.w.layout.shape()[3]);
        for members in group.members.chunk_by(|a, b| kind(a) == kind(b)) {
            let mut parameters = common;
            for (slot, member) in parameters.products.iter_mut().zip(members) {
                let w = &member.w.layout;
                *slot = Product {
                    weights: self.view(member.w).address,
                    capacity: Placement::of(w).capacity as u64,
                    row_blocks: (w.strides()[1] / step_bytes(w.dtype())) as u64,
                    out: by_slot(self.view(member.out)),
                    addend: self.optional_view(member.addend).repeating(),
                };
            }
            parameters.constant = (ids.is_none() && members.iter().all(|member| member.w.layout.is_weights())).into();
            self.launch_matvec(parameters, &members[0].w.layout, group.gate.is_some());
        }
        Some(group.end)
    }

    fn launch_matvec(&mut self, mut parameters: Matvec, w: &Layout, is_gated: bool) {
        let mut pairs = 0;
        for (end, product) in parameters.pair_ends.iter_mut().zip(&parameters.products) {
            pairs = if is_gated { w.shape()[1] } else { pairs + (product.out.shape[0] as usize).div_ceil(2) };
            *end = pairs as u32;
        }
        let (card, [_, tokens, a, b]) = (self.card, parameters.x.shape.map(|len| len as usize));
        let columns = columns(card, w).min(tokens);
        parameters.columns_per_block = columns as u32;
        parameters.matrices = [w.shape()[2] as u32, w.shape()[3] as u32];
        let batches = tokens.div_ceil(columns) * a * b;
        let workers = (card.multiprocessors * card.tuning.matvec_blocks / batches).clamp(1, pairs);
        let (name, threads) = (if columns == 1 { "matvec" } else { "matvec4" }, 64 * card.tuning.matvec_threads_64);
        let launch = Launch::new(Module::Weights(w.dtype()), name, [batches, workers], threads, parameters);
        self.launch(Launch { shared_bytes: (columns * staged_bytes(w)) as u32, ..launch });
    }

    /// A group that is unsafe may become safe with its next node, which can spare a clashing result from being stored.
    fn largest_group(&self, source: Source<'a>, products: Range<usize>, needs_all: bool) -> Option<Group<'a>> {
        let (mut group, mut best) = (Group { members: Vec::new(), gate: None, end: products.start }, None);
        loop {
            if group.end < products.end {
                let node = &self.program.nodes()[group.end];
                group.members.push(Member { node: group.end, w: &node.inputs()[0], out: node.output(), addend: None });
            } else if self.absorb(&mut group).is_none() {
                return best;
            }
            group.end += 1;
            if (!needs_all || group.end >= products.end) && self.is_safe(source, &group) {
                best = Some(group.clone());
            }
        }
    }

    /// Takes the node at the group's end into it, if that is an addition to a product or a gate of two.
    fn absorb(&self, group: &mut Group<'a>) -> Option<()> {
        let (index, node) = (group.end, self.follower(group.end)?);
        let ([a, b], out) = (node.inputs().first_chunk()?, node.output());
        let is_plain = *self.program.nodes()[group.members[0].node].op() == Op::MatMul && group.gate.is_none();
        if !is_plain || [a, b, out].iter().any(|operand| operand.layout.dtype() != DType::F32) {
            return None;
        }
        let maker = |input| {
            let makes = |member: &Member| self.program.sole_source(index, input) == Some(member.node);
            group.members.iter().position(|member| member.addend.is_none() && makes(member))
        };
        match node.op() {
            Op::Binary(Binary::Add) => {
                let (member, addend) = maker(0).map(|member| (member, b)).or_else(|| Some((maker(1)?, a)))?;
                let (member, shape) = (&mut group.members[member], out.layout.shape());
                let repeats_simply =
                    addend.layout.shape().into_iter().zip(shape).all(|(len, full)| len == 1 || len == full);
                (repeats_simply && member.out.layout.shape() == shape)
                    .then(|| (member.out, member.addend) = (out, Some(addend)))
            }
            Op::Glu(_) if group.members.len() == 2 => {
                let [gate, up] = [maker(0)?, maker(1)?].map(|member| group.members[member]);
                let alike =
                    (gate.w.layout.dtype(), gate.w.layout.shape()) == (up.w.layout.dtype(), up.w.layout.shape());
                (alike && gate.node != up.node).then(|| {
                    (group.members, group.gate) =
                        (vec![Member { out, ..gate }, Member { out, ..up }], Function::of(node.op()));
                })
            }
            _ => None,
        }
    }

    /// Whether the group's threads, in any order, read only what none of them writes.
    fn is_safe(&self, source: Source, group: &Group) -> bool {
        let writers = &group.members[..if group.gate.is_some() { 1 } else { group.members.len() }];
        writers.iter().all(|writer| {
            let others = writers
                .iter()
                .filter(|other| other.node != writer.node)
                .flat_map(|other| [Some(other.out), other.addend]);
            let own_addend = writer.addend.filter(|addend| !addend.coincides_with(writer.out));
            let matrices = group.members.iter().map(|member| Some(member.w));
            let mut touched =
                [Some(source.x), source.other, own_addend].into_iter().chain(matrices).chain(others).flatten();
            touched.all(|operand| !self.program.overlap(operand, writer.out))
        })
    }
}
