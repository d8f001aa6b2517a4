//! Products with their addends and, for a few tokens, with their norm, their gate and each other.

use axletree_core::{Binary, Op, Operand};

use super::{Chain, Fused, REACH, Search};
use crate::lower::function::Function;
use crate::lower::products::{self, MOST_TOGETHER, Product, has_few_tokens};
use crate::lower::{Launch, Piece};

/// How products get their tokens.
struct Feed<'a> {
    x: &'a Operand,
    /// The nodes of an RMS norm on the way, its gain and its `eps`.
    norm: Option<(Chain<'a>, &'a Operand, f32)>,
}

impl<'a> Search<'a> {
    /// A norm that only a few products read.
    pub(super) fn normed_products(&self, first: usize) -> Option<Fused> {
        let norm = self.norm_with_gain(first)?;
        let (last, normed) = (norm.0.last(), norm.0.output);
        let readers = self.program.readers(last).filter(|readers| (1..=MOST_TOGETHER).contains(&readers.len()))?;
        let multiplies = |&reader: &usize| {
            let suits = |piece: &Piece| piece.op == Op::MatMul && has_few_tokens(piece);
            self.whole(reader).is_some_and(|piece| suits(piece) && piece.inputs[1].coincides_with(normed))
                && self.program.producer(reader, 1) == Some(last)
                && reader <= last + REACH
        };
        let feed = Feed { x: &self.whole(first)?.inputs[0], norm: Some(norm) };
        readers.iter().all(multiplies).then(|| self.together(&feed, readers))?
    }

    pub(super) fn products(&self, first: usize) -> Option<Fused> {
        let piece = self.whole(first)?;
        if !has_few_tokens(piece) {
            let (chain, product) = self.product(first, true)?;
            return self.accept(chain.nodes, products::launches(product, self.target));
        }
        let is_like = |&later: &usize| {
            self.whole(later).is_some_and(|own| own.id_count == piece.id_count)
                && self.program.multiply_one_input(first, later)
        };
        let like: Vec<usize> = (first..=first + REACH).filter(is_like).take(MOST_TOGETHER).collect();
        let feed = Feed { x: &piece.inputs[1], norm: None };
        (1..=like.len()).rev().find_map(|count| self.together(&feed, &like[..count]))
    }

    /// The product that this node is, and if it `adds`, whatever is then added to it.
    fn product(&self, node: usize, adds: bool) -> Option<(Chain<'a>, Product<'a>)> {
        let (piece, mut chain) = (self.whole(node)?, self.chain(node)?);
        let has_same_experts = |other: &Piece| {
            other.op == Op::AddId
                && other.inputs[2].coincides_with(&piece.inputs[2])
                && other.id_count == piece.id_count
        };
        let addend = match piece.op {
            _ if !adds => None,
            Op::MatMul => self.epilogue(&mut chain, Binary::Add),
            _ => self.follow(&mut chain, has_same_experts).map(|other| &other.inputs[1]),
        };
        let output = chain.output;
        Some((chain, Product { piece, addend, output }))
    }

    /// One launch for all these products, with as much of what follows them as it can take.
    fn together(&self, feed: &Feed, members: &[usize]) -> Option<Fused> {
        [true, false].into_iter().find_map(|adds| {
            let found = members.iter().map(|&node| self.product(node, adds)).collect::<Option<Vec<_>>>()?;
            let nodes = found.iter().map(|(chain, _)| chain).chain(feed.norm.iter().map(|norm| &norm.0));
            let nodes: Vec<usize> = nodes.flat_map(|chain| chain.nodes.clone()).collect();
            let accept = |launch: Launch, gate: Option<usize>| {
                let launch =
                    feed.norm.iter().fold(launch, |launch, norm| launch.runs("gain", norm.1).real("eps", norm.2));
                self.accept(nodes.iter().copied().chain(gate).collect(), vec![launch])
            };
            self.gated(feed, &found).and_then(|(gate, launch)| accept(launch, Some(gate))).or_else(|| {
                let products: Vec<Product> = found.iter().map(|found| found.1).collect();
                // A group of experts' rows serves only one result.
                let fits = products.len() == 1 || products[0].piece.op == Op::MatMul;
                fits.then(|| accept(products::matvec(feed.x, &products, None, self.target), None))?
            })
        })
    }

    /// If two products feed only one gate: that node, and the launch for all three.
    fn gated(&self, feed: &Feed, found: &[(Chain, Product)]) -> Option<(usize, Launch)> {
        let [a, b] = found else { return None };
        let (node, glu) = self.reader(&a.0).filter(|(_, piece)| matches!(piece.op, Op::Glu(_)))?;
        let (gate, up) = match [self.program.sole_use(a.0.last(), node)?, self.program.sole_use(b.0.last(), node)?] {
            [0, 1] => (a.1, b.1),
            _ => (b.1, a.1),
        };
        let launch = products::matvec(feed.x, &[Product { output: &glu.output, ..up }], Some(gate), self.target);
        Some((node, Function::of(&glu.op)?.add_to(launch)))
    }
}
