//! Cuts a node whose tensors are larger than a binding into pieces whose tensors are not.

use std::ops::Range;

use axletree_core::description::{Axis, Cut, RESULT};
use axletree_core::{Error, ErrorKind, Layout, Node, Op, Operand, Result};

use crate::card::ALIGNMENT;

/// More than this means strides that no cut helps with.
const MAX_PIECES: usize = 1 << 12;

/// A node, or a part of one.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) op: Op,
    pub(crate) inputs: Vec<Operand>,
    pub(crate) output: Operand,
    /// The id of the first entry that this piece has of the table that its ids index, and the whole table's count.
    pub(crate) first_id: usize,
    pub(crate) id_count: usize,
}

/// A dimension of an operand that is cut along with others. The first of them has the full extent.
#[derive(Clone, Copy)]
struct Tie {
    operand: usize,
    axis: usize,
    /// If it is shorter: whether neighbours share each of its entries, rather than the whole being repeated.
    is_shared: bool,
}

/// The operand and dimension that an op's ids index.
fn table(op: &Op) -> Option<Axis> {
    op.description().indices.map(|indices| indices.of)
}

fn ties(cut: &Cut) -> Vec<Tie> {
    let tie = |is_shared| move |&(operand, axis): &Axis| Tie { operand, axis, is_shared };
    cut.repeated.iter().map(tie(false)).chain(cut.shared.iter().map(tie(true))).collect()
}

impl Piece {
    pub(crate) fn of(node: &Node) -> Piece {
        let (op, inputs, output) = (*node.op(), node.inputs().to_vec(), *node.output());
        let mut piece = Piece { op, inputs, output, first_id: 0, id_count: 0 };
        // Nothing is repacked, so weights have views like any other tensor.
        for Operand { layout, .. } in &mut piece.inputs {
            *layout =
                Layout::strided(layout.dtype(), layout.shape(), layout.strides(), layout.offset()).unwrap_or(*layout);
        }
        // A mask's spare rows are never read.
        let queries = piece.inputs[0].layout.shape()[1];
        if let Some(Operand { layout, .. }) = op.description().mask.and_then(|mask| piece.inputs.get_mut(mask)) {
            *layout = layout.slice(1, 0..queries).unwrap_or(*layout);
        }
        // Both sides of a copy take one shape if either is free to.
        if let (Op::Copy, from, to) = (op, &mut piece.inputs[0].layout, &mut piece.output.layout) {
            *to = to.reshape(&from.shape()).unwrap_or(*to);
            *from = from.reshape(&to.shape()).unwrap_or(*from);
        }
        piece.id_count = table(&op).and_then(|(operand, axis)| piece.extent(operand, axis)).unwrap_or(0);
        piece
    }

    /// The pieces, in the order in which they must run.
    pub(crate) fn cut(self, max_binding: usize) -> Result<Vec<Piece>> {
        let (mut done, mut pending) = (Vec::new(), vec![self]);
        while let Some(piece) = pending.pop() {
            // A binding may start this much before its tensor.
            let oversized = piece.operands().find(|(_, operand)| operand.layout.size() + ALIGNMENT > max_binding);
            let Some((index, &Operand { layout, .. })) = oversized else {
                done.push(piece);
                continue;
            };
            let mut axes = [3, 2, 1, 0];
            axes.sort_by_key(|&axis| {
                std::cmp::Reverse(layout.strides()[axis] * layout.shape()[axis].saturating_sub(1))
            });
            let halves =
                axes.into_iter().filter(|&axis| layout.shape()[axis] > 1).find_map(|axis| piece.halve(index, axis));
            let [first, second] = halves.filter(|_| done.len() < MAX_PIECES).ok_or_else(|| {
                let message = format_args!("{layout} cannot be cut to fit its largest binding, of {max_binding} bytes");
                Error::new(ErrorKind::Unsupported, message)
            })?;
            pending.extend([second, first]);
        }
        Ok(done)
    }

    fn operands(&self) -> impl Iterator<Item = (usize, &Operand)> {
        self.inputs.iter().enumerate().chain([(RESULT, &self.output)])
    }

    fn extent(&self, operand: usize, axis: usize) -> Option<usize> {
        Some(if operand == RESULT { &self.output } else { self.inputs.get(operand)? }.layout.shape()[axis])
    }

    fn slice(&mut self, operand: usize, axis: usize, range: Range<usize>) -> Option<()> {
        let layout = &mut if operand == RESULT { &mut self.output } else { &mut self.inputs[operand] }.layout;
        layout.slice(axis, range).ok().map(|part| *layout = part)
    }

    /// Two pieces, each with about half of this dimension of this operand.
    fn halve(&self, operand: usize, axis: usize) -> Option<[Piece; 2]> {
        let [mut first, mut second] = [self.clone(), self.clone()];
        // An id outside a piece's part of a table leaves its row to another piece. `AddId` would have to copy the row.
        if table(&self.op) == Some((operand, axis)) && self.op != Op::AddId {
            let len = self.extent(operand, axis)?;
            first.slice(operand, axis, 0..len / 2)?;
            second.slice(operand, axis, len / 2..len)?;
            second.first_id += len / 2;
            return Some([first, second]);
        }
        if self.op == Op::Copy && self.inputs[0].layout.shape() != self.output.layout.shape() {
            return None;
        }
        let mut choices = self.op.description().cuts.iter().map(ties);
        let ties = choices.find(|ties| ties.iter().any(|tie| (tie.operand, tie.axis) == (operand, axis)))?;
        let ties: Vec<(Tie, usize)> =
            ties.into_iter().filter_map(|tie| Some((tie, self.extent(tie.operand, tie.axis)?))).collect();
        let len = ties[0].1;
        // The cut must fall between whole repetitions, whole sets of sharers and whole blocks.
        let steps = ties.iter().map(|&(tie, extent)| match extent {
            _ if extent == len => {
                if tie.axis == 0 && len > 512 {
                    256
                } else {
                    1
                }
            }
            0 | 1 => 1,
            _ if tie.is_shared => len / extent,
            _ => extent,
        });
        let steps: Vec<usize> = steps.collect();
        let longest = steps.iter().copied().max()?.max(1);
        let at = (1..=(len / 2).div_ceil(longest)).rev().map(|count| count * longest);
        let at = at.filter(|&at| at < len).find(|at| steps.iter().all(|&step| at.is_multiple_of(step)))?;
        for (tie, extent) in ties {
            if extent == len || (tie.is_shared && extent > 1) {
                let at = at / (len / extent);
                first.slice(tie.operand, tie.axis, 0..at)?;
                second.slice(tie.operand, tie.axis, at..extent)?;
            }
        }
        Some([first, second])
    }
}
