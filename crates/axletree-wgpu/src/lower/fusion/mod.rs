//! Finds nodes that one launch can do. They need not be neighbours: later ones are brought forward where that is safe.

mod heads;
mod products;
mod values;

use axletree_core::{Binary, Op, Operand, Program};

use super::{Argument, Launch, Piece, Source, Target};
use crate::kernel::{Role, Template};

/// How far ahead a launch looks for its nodes.
const REACH: usize = 16;

pub(super) struct Fused {
    pub(super) nodes: Vec<usize>,
    pub(super) launches: Vec<Launch>,
}

pub(super) struct Search<'a> {
    pub(super) program: &'a Program,
    /// Each node's pieces, and whether an earlier launch has done it.
    pub(super) cut: &'a [Vec<Piece>],
    pub(super) done: &'a [bool],
    pub(super) target: &'a Target,
}

/// Nodes that each feed only the next, and what the last of them writes.
#[derive(Clone)]
struct Chain<'a> {
    nodes: Vec<usize>,
    output: &'a Operand,
}

impl Chain<'_> {
    fn last(&self) -> usize {
        self.nodes[self.nodes.len() - 1]
    }
}

impl<'a> Search<'a> {
    /// `first` is the earliest node that is not done.
    pub(super) fn fuse(&self, first: usize) -> Option<Fused> {
        let fused = match self.whole(first)?.op {
            Op::RmsNorm { .. } => {
                self.normed_products(first).or_else(|| self.heads(first)).or_else(|| self.norm(first))
            }
            Op::LayerNorm { .. } => self.norm(first),
            Op::MatMul | Op::MatMulId => self.products(first),
            Op::Rope(_) | Op::MultiRope(..) | Op::SetRows => self.heads(first),
            Op::Binary(Binary::Add) => self.sum(first),
            Op::SsmConv => self.short_conv(first),
            _ => None,
        };
        fused.filter(|fused| fused.nodes.len() > 1)
    }

    /// A node that is still to be done, if it is a single piece.
    fn whole(&self, node: usize) -> Option<&'a Piece> {
        match self.cut.get(node)?.as_slice() {
            [piece] if !self.done[node] => Some(piece),
            _ => None,
        }
    }

    fn chain(&self, node: usize) -> Option<Chain<'a>> {
        Some(Chain { nodes: vec![node], output: &self.whole(node)?.output })
    }

    /// The only node that reads the chain's result.
    fn reader(&self, chain: &Chain) -> Option<(usize, &'a Piece)> {
        let &[reader] = self.program.readers(chain.last())? else { return None };
        Some((reader, self.whole(reader).filter(|_| reader <= chain.last() + REACH)?))
    }

    /// Lengthens the chain if its result is exactly the first input of a node that `suits`, and of nothing else.
    fn follow(&self, chain: &mut Chain<'a>, suits: impl Fn(&Piece) -> bool) -> Option<&'a Piece> {
        let (reader, piece) = self.reader(chain)?;
        (suits(piece) && self.program.sole_use(chain.last(), reader) == Some(0)).then(|| {
            chain.nodes.push(reader);
            chain.output = &piece.output;
            piece
        })
    }

    /// Lengthens the chain if its result is only added to or multiplied, and gives the other operand.
    fn epilogue(&self, chain: &mut Chain<'a>, kind: Binary) -> Option<&'a Operand> {
        let (reader, piece) = self.reader(chain)?;
        let operand = self.program.epilogue_operand(chain.last(), reader, kind)?;
        chain.nodes.push(reader);
        chain.output = &piece.output;
        Some(operand)
    }

    /// Accepts launches that do these nodes now, in the place of the earliest, unless that would change a result.
    fn accept(&self, mut nodes: Vec<usize>, launches: Vec<Launch>) -> Option<Fused> {
        nodes.sort_unstable();
        let is_sound = nodes.is_sorted_by(|a, b| a < b)
            && nodes.iter().all(|&node| self.can_bring_forward(node, &nodes))
            && launches.iter().all(|launch| self.keeps_apart(launch));
        is_sound.then_some(Fused { nodes, launches })
    }

    /// Whether the node is independent of all those that it would overtake.
    fn can_bring_forward(&self, node: usize, group: &[usize]) -> bool {
        let (program, own) = (self.program, &self.program.nodes()[node]);
        let overtaken = (group[0]..node).filter(|other| !self.done[*other] && !group.contains(other));
        overtaken.map(|other| &program.nodes()[other]).all(|other| {
            !program.overlaps_any(other.output(), own.inputs().iter().chain([own.output()]))
                && !program.overlaps_any(own.output(), other.inputs())
        })
    }

    /// Groups run in any order, so a result may lie only on an input that the same worker reads at the same place.
    fn keeps_apart(&self, launch: &Launch) -> bool {
        let tensors = launch.arguments.iter().filter_map(|argument| match argument.source {
            Source::Buffer(buffer) => Some((argument, Operand { buffer, layout: argument.layout })),
            _ => None,
        });
        let is_read_in_step = |input: &Argument, result: &Argument| {
            let stem = result.name.strip_prefix("out").and_then(|number| input.name.strip_suffix(number));
            match launch.template {
                Template::Sum | Template::Norm => true,
                Template::Heads => stem == Some("x"),
                _ => stem == Some("addend"),
            }
        };
        tensors.clone().filter(|(argument, _)| argument.role == Role::Written).all(|(result, written)| {
            tensors.clone().filter(|(other, _)| other.name != result.name).all(|(other, place)| {
                !self.program.overlap(&written, &place)
                    || written.coincides_with(&place) && is_read_in_step(other, result)
            })
        })
    }

    /// An RMS norm with one gain for each column: its chain, its gain and its `eps`.
    fn norm_with_gain(&self, node: usize) -> Option<(Chain<'a>, &'a Operand, f32)> {
        let (Op::RmsNorm { eps }, mut chain) = (self.whole(node)?.op, self.chain(node)?) else { return None };
        let gain = self.epilogue(&mut chain, Binary::Mul)?;
        (gain.layout.shape() == [chain.output.layout.shape()[0], 1, 1, 1]).then_some((chain, gain, eps))
    }
}
