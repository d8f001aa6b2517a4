//! Turns a program's nodes into launches of kernels. Nothing here needs a device.

mod attention;
mod function;
mod fusion;
mod heads;
mod launch;
mod pieces;
mod products;
mod recurrence;
mod simple;

use axletree_core::{Error, ErrorKind, Layout, Node, Op, Program, Result};

pub(crate) use launch::{Argument, Launch, Source};
pub(crate) use pieces::Piece;

use self::fusion::{Fused, Search};
use crate::card::Abilities;

/// Kernels count values in 32 bits. They count weights only by rows and runs.
const MAX_VALUES: usize = (1 << 31) - 1;
/// Finding repeated ids, sorting and solving take time that grows with the square of these.
const MAX_WRITTEN_ROWS: usize = 1 << 15;
const MAX_SORTED: usize = 1 << 13;
const MAX_UNKNOWNS: usize = 1 << 8;
/// Moving a byte takes a GPU about as long as this many operations.
const BYTE_COST: u64 = 16;

pub(crate) struct Target {
    pub(crate) abilities: Abilities,
    pub(crate) max_binding: usize,
    pub(crate) fuses: bool,
}

pub(crate) fn lower(program: &Program, target: &Target) -> Result<Vec<Launch>> {
    let pieces =
        |node: &Node| if node.does_nothing() { Ok(Vec::new()) } else { Piece::of(node).cut(target.max_binding) };
    let cut = program.nodes().iter().map(pieces).collect::<Result<Vec<_>>>()?;
    let (mut launches, mut done) = (Vec::new(), vec![false; cut.len()]);
    for first in 0..cut.len() {
        if done[first] {
            continue;
        }
        let fused = target.fuses.then(|| Search { program, cut: &cut, done: &done, target }.fuse(first)).flatten();
        let Fused { nodes, launches: group } = fused.unwrap_or_else(|| Fused {
            nodes: vec![first],
            launches: cut[first].iter().flat_map(|piece| alone(piece, target)).collect(),
        });
        nodes.iter().for_each(|&node| done[node] = true);
        let total = |measure: fn(&Node) -> u64| {
            let all = nodes.iter().map(|&node| measure(&program.nodes()[node])).fold(0, u64::saturating_add);
            all / group.iter().filter(|launch| launch.slowness > 0).count().max(1) as u64
        };
        let (operations, traffic) = (total(Node::operations), total(Node::bytes_moved).saturating_mul(BYTE_COST));
        // A profile can name only neighbours.
        let neighbours = first..first + (first..).take_while(|node| nodes.contains(node)).count();
        launches.extend(group.into_iter().filter(|launch| launch.groups > 0).map(|launch| Launch {
            nodes: neighbours.clone(),
            cost: if launch.slowness > 0 { operations.saturating_mul(launch.slowness).max(traffic) } else { 0 },
            subgroups: target.abilities.subgroups,
            ..launch
        }));
    }
    Ok(launches)
}

fn alone(piece: &Piece, target: &Target) -> Vec<Launch> {
    match piece.op {
        Op::MatMul | Op::MatMulId => products::launches(products::Product::of(piece), target),
        Op::Attention { scale, softcap } => attention::launches(piece, scale, softcap, target),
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
        Op::MatMulId => products::lists(&node.inputs()[0].layout, &node.output().layout).size(),
        _ => 0,
    }
}
