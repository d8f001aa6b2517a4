//! Products that can be one launch, with the additions and the gate that follow them.

use std::ops::Range;

use axletree_core::{Binary, DType, Node, Op, Operand};

use super::Lowering;
use super::params::{Function, View};

pub(super) const MAX_PRODUCTS: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    /// The node whose result it now stands for.
    node: usize,
    pub(super) w: &'a Operand,
    pub(super) out: &'a Operand,
    /// For experts, it has a row for each.
    pub(super) addend: Option<&'a Operand>,
}

#[derive(Clone)]
pub(super) struct Group<'a> {
    /// The first product.
    pub(super) head: &'a Node,
    pub(super) members: Vec<Member<'a>>,
    /// If set, there are two members, and both have the gate's result as theirs.
    pub(super) gate: Option<Function>,
    pub(super) end: usize,
}

impl<'a> Group<'a> {
    /// The members, cut where one kernel cannot take the next.
    pub(super) fn launches(&self) -> impl Iterator<Item = &[Member<'a>]> {
        let kind = |member: &Member| (member.w.layout.dtype(), member.w.layout.shape()[2], member.w.layout.shape()[3]);
        self.members.chunk_by(move |a, b| kind(a) == kind(b))
    }

    /// Where each member's pieces of `rows` rows end, counting on from the member before. A piece of a gated pair has
    /// half of its rows from each.
    pub(super) fn ends(&self, members: &[Member], rows: usize) -> [u32; MAX_PRODUCTS] {
        let pieces = |member: &Member, rows| member.w.layout.shape()[1].div_ceil(rows) as u32;
        std::array::from_fn(|last| match self.gate {
            Some(_) => pieces(&members[0], rows / 2),
            None => members.iter().take(last + 1).map(|member| pieces(member, rows)).sum(),
        })
    }
}

pub(super) fn is_product(node: &Node) -> bool {
    matches!(node.op(), Op::MatMul | Op::MatMulId)
}

impl<'a> Lowering<'a> {
    /// The longest group that starts the `run` of products and their additions, and reaches at least to `least_end`.
    /// Its kernel also reads `vectors`.
    ///
    /// A group that is unsafe may become safe with its next node, which can spare a clashing result from being stored.
    pub(super) fn largest_group(&self, vectors: &[&Operand], run: Range<usize>, least_end: usize) -> Option<Group<'a>> {
        let head = &self.program.nodes()[run.start];
        let (mut group, mut best) = (Group { head, members: Vec::new(), gate: None, end: run.start }, None);
        loop {
            match self.program.nodes()[..run.end].get(group.end).filter(|node| is_product(node)) {
                Some(node) => {
                    let (w, out) = (&node.inputs()[0], node.output());
                    group.members.push(Member { node: group.end, w, out, addend: None });
                }
                None if self.absorb(&mut group).is_none() => return best,
                None => {}
            }
            group.end += 1;
            if group.end >= least_end && self.is_safe(vectors, &group) {
                best = Some(group.clone());
            }
        }
    }

    /// A member's addend, which any index of the result can read.
    pub(super) fn addend(&self, member: &Member) -> View {
        let mut view = self.optional_view(member.addend).repeating();
        view.shape[0] = member.out.layout.shape()[0] as u32;
        view
    }

    /// Takes the node at the group's end into it, if that is an addition to a product or a gate of two.
    fn absorb(&self, group: &mut Group<'a>) -> Option<()> {
        let (index, node) = (group.end, self.follower(group.end)?);
        let ([a, b], out) = (node.inputs().first_chunk()?, node.output());
        if group.gate.is_some() || [a, b, out].iter().any(|operand| operand.layout.dtype() != DType::F32) {
            return None;
        }
        let maker =
            |input| group.members.iter().position(|member| self.program.sole_source(index, input) == Some(member.node));
        let (member, addend) = match (node.op(), group.head.inputs().get(2)) {
            (Op::Binary(Binary::Add), None) => {
                let (member, addend) = maker(0).map(|member| (member, b)).or_else(|| Some((maker(1)?, a)))?;
                let mut lens = addend.layout.shape().into_iter().zip(out.layout.shape());
                lens.all(|(len, full)| len == 1 || len == full).then_some((member, addend))?
            }
            (Op::AddId, Some(ids)) => {
                let has_same_experts = b.layout.shape()[1] == group.head.inputs()[0].layout.shape()[2];
                (has_same_experts && node.inputs()[2].coincides_with(ids)).then_some((maker(0)?, b))?
            }
            (Op::Glu(_), _) if group.members.len() == 2 => {
                let [gate, up] = [maker(0)?, maker(1)?].map(|member| group.members[member]);
                let kind = |member: Member| (member.w.layout.dtype(), member.w.layout.shape());
                group.gate =
                    Some(Function::gate(node.op()).filter(|_| kind(gate) == kind(up) && gate.node != up.node)?);
                group.members = vec![Member { out, ..gate }, Member { out, ..up }];
                return Some(());
            }
            _ => return None,
        };
        let member = &mut group.members[member];
        (member.addend.is_none() && member.out.layout.shape() == out.layout.shape())
            .then(|| *member = Member { node: index, out, addend: Some(addend), ..*member })
    }

    /// Whether the group's threads, in any order, read only what none of them writes.
    fn is_safe(&self, vectors: &[&Operand], group: &Group) -> bool {
        let is_gated = group.gate.is_some();
        group.members.iter().all(|writer| {
            let others = group.members.iter().filter(|other| other.node != writer.node && !is_gated);
            let others = others.flat_map(|other| [Some(other.out), other.addend]).flatten();
            let is_by_column = group.head.inputs().len() == 2;
            let own_addend = writer.addend.filter(|addend| !(is_by_column && addend.coincides_with(writer.out)));
            let inputs = group.members.iter().map(|member| member.w).chain(vectors.iter().copied());
            !self.program.overlaps_any(writer.out, inputs.chain(own_addend).chain(others))
        })
    }
}
