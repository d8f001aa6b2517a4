//! Turns a program's nodes into launches of kernels. Nothing here needs a device.

mod attention;
mod function;
mod fusion;
mod launch;
mod pieces;
mod products;
mod recurrence;
mod simple;

use axletree_core::{Error, ErrorKind, Layout, Node, Op, Program, Result};

pub(crate) use launch::{Argument, Launch, Source};
pub(crate) use pieces::Piece;

use crate::card::Abilities;

/// Kernels count values in 32 bits. They count weights only by rows and runs.
const MAX_VALUES: usize = (1 << 31) - 1;
/// Finding repeated ids, sorting and solving take time that grows with the square of these.
const MAX_WRITTEN_ROWS: usize = 1 << 15;
const MAX_SORTED: usize = 1 << 13;
const MAX_UNKNOWNS: usize = 1 << 8;

pub(crate) struct Target {
    pub(crate) abilities: Abilities,
    pub(crate) max_binding: usize,
    pub(crate) fuses: bool,
}

pub(crate) fn lower(program: &Program, target: &Target) -> Result<Vec<Launch>> {
    let pieces =
        |node: &Node| if node.does_nothing() { Ok(Vec::new()) } else { Piece::of(node).cut(target.max_binding) };
    let cut = program.nodes().iter().map(pieces).collect::<Result<Vec<_>>>()?;
    let mut launches = Vec::new();
    let mut first = 0;
    while first < cut.len() {
        let fused = target.fuses.then(|| fusion::fuse(program, &cut, first, target)).flatten();
        let (count, group) = match fused {
            Some((count, launch)) => (count, vec![launch]),
            None => (1, cut[first].iter().flat_map(|piece| alone(piece, target)).collect()),
        };
        let nodes = first..first + count;
        let operations = program.nodes()[nodes.clone()].iter().map(Node::operations).fold(0, u64::saturating_add);
        let (operations, subgroups) = (operations / group.len().max(1) as u64, target.abilities.subgroups);
        let group = group.into_iter().filter(|launch| launch.groups > 0);
        launches.extend(group.map(|launch| Launch { nodes: nodes.clone(), operations, subgroups, ..launch }));
        first += count;
    }
    Ok(launches)
}

fn alone(piece: &Piece, target: &Target) -> Vec<Launch> {
    match piece.op {
        Op::MatMul => vec![products::product(piece, target)],
        Op::MatMulId => vec![products::experts(piece)],
        Op::Attention { scale, softcap } => attention::launches(piece, scale, softcap),
        Op::SsmScan { snapshots } | Op::GatedDeltaNet { snapshots } => vec![recurrence::launch(piece, snapshots)],
        Op::Concat { axis } => simple::concat(piece, axis as usize),
        _ => simple::launch(piece).into_iter().collect(),
    }
}

/// Why the node cannot run, if it cannot.
pub(crate) fn refusal(node: &Node, max_binding: usize) -> Option<String> {
    check(node).and_then(|()| Piece::of(node).cut(max_binding)).err().map(|error| error.to_string())
}

fn check(node: &Node) -> Result<()> {
    let (first, output) = (&node.inputs()[0].layout, &node.output().layout);
    for layout in node.inputs().iter().map(|input| &input.layout).chain([output]) {
        let count = if layout.is_weights() { layout.rows() } else { layout.len() };
        let is_countable = layout.shape().into_iter().chain([count]).all(|len| len <= MAX_VALUES);
        require(is_countable, format_args!("{layout} has more values than its kernels can count"))?;
    }
    let encodes = |layout: &Layout| {
        let dtype = layout.dtype();
        require(axletree_quant::can_encode(dtype), format_args!("it cannot write {dtype}"))
    };
    let at_most = |count: usize, limit: usize, what: &str| {
        require(count <= limit, format_args!("it takes at most {limit} {what}"))
    };
    match node.op() {
        Op::Copy if first.dtype() == output.dtype() => Ok(()),
        Op::Copy => {
            require(
                !first.dtype().is_quantized() || output.dtype().is_float(),
                "it cannot turn blocks into other blocks",
            )?;
            encodes(output)
        }
        Op::SetRows => encodes(output).and(at_most(first.shape()[1], MAX_WRITTEN_ROWS, "rows to write")),
        Op::ArgSort { .. } | Op::TopK { .. } => at_most(first.shape()[0], MAX_SORTED, "values to sort"),
        Op::Attention { .. } => {
            at_most(first.shape()[0].max(output.shape()[0]), attention::MAX_HEAD, "values in a head")
        }
        Op::SsmScan { .. } | Op::GatedDeltaNet { .. } => {
            require(first.shape()[0] > 0, "the state is empty")?;
            at_most(first.shape()[0], recurrence::MAX_KEYS, "values in a row of a state")
        }
        Op::SolveTriangular => at_most(first.shape()[0], MAX_UNKNOWNS, "unknowns"),
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::L2Norm { .. } | Op::SoftMax { .. } => Ok(()),
        Op::SumRows | Op::CumSum | Op::Pad { .. } | Op::Concat { .. } | Op::Resample { .. } | Op::SsmConv => Ok(()),
        Op::Cast | Op::Fill { .. } | Op::Triangle { .. } | Op::Rope(_) | Op::MultiRope(..) => Ok(()),
        Op::MatMul | Op::MatMulId | Op::AddId | Op::GetRows => Ok(()),
        op => require(function::Function::of(op).is_some(), "it does not know this op"),
    }
}

fn require(holds: bool, reason: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, reason)) }
}

/// Enough for the node at this size and any smaller one.
pub(crate) fn scratch_size(node: &Node) -> usize {
    match node.op() {
        Op::Attention { .. } => attention::scratch_size(&node.inputs()[1].layout, &node.output().layout),
        _ => 0,
    }
}
