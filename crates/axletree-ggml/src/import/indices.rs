//! Checks the data that names rows and experts before ggml, which would abort or stray, can see it.
//!
//! Two valid cases are irregular, because ggml would get them wrong: an expert id of -1, and a row that is stored twice.

use std::collections::HashMap;

use axletree_core::description::RESULT;
use axletree_core::{DType, Error, ErrorKind, Layout, Node, Op, Operand, Result};

use super::graph::Buffers;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Meaning {
    Lookup,
    Store,
    Expert,
}

/// An input that holds indices, each below `count`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Indices {
    pub(super) operand: Operand,
    count: usize,
    meaning: Meaning,
}

impl Indices {
    pub(super) fn of(node: &Node) -> Option<Indices> {
        let indices = node.op().description().indices.filter(|_| !node.does_nothing())?;
        let (table, axis) = indices.of;
        let meaning = match (table, indices.may_skip) {
            (RESULT, _) => Meaning::Store,
            (_, true) => Meaning::Expert,
            (_, false) => Meaning::Lookup,
        };
        Some(Indices {
            operand: node.inputs()[indices.input],
            count: node.operand(table)?.layout.shape()[axis],
            meaning,
        })
    }

    /// Whether ggml can be given them as they are now. One that is out of range is an error.
    pub(super) fn are_regular(&self, buffers: &Buffers) -> Result<bool> {
        let ids = self.read(buffers)?;
        Ok(match self.meaning {
            Meaning::Lookup => true,
            Meaning::Expert => !ids.contains(&-1),
            Meaning::Store => {
                let mut lists = ids.chunks(self.operand.layout.shape()[0]);
                lists.all(|list| winners(list).into_iter().eq(0..list.len()))
            }
        })
    }

    fn read(&self, buffers: &Buffers) -> Result<Vec<i64>> {
        let bytes = gather(buffers, &self.operand)?;
        let ids: Vec<i64> = match self.operand.layout.dtype() {
            DType::I64 => bytes.as_chunks().0.iter().map(|&id| i64::from_ne_bytes(id)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&id| i32::from_ne_bytes(id).into()).collect(),
        };
        let (least, things) = if self.meaning == Meaning::Expert { (-1, "experts") } else { (0, "rows") };
        match ids.iter().find(|id| !(least..self.count as i64).contains(id)) {
            Some(id) => {
                let message = format_args!("the index {id} is out of range: there are {} {things}", self.count);
                Err(Error::new(ErrorKind::BadIndex, message))
            }
            None => Ok(ids),
        }
    }
}

/// For each place in the list, the last place with the same id.
fn winners(ids: &[i64]) -> Vec<usize> {
    let last: HashMap<i64, usize> = ids.iter().copied().zip(0..).collect();
    ids.iter().map(|id| last[id]).collect()
}

/// How to get the right result from ggml for a node with irregular indices.
pub(super) struct Detour {
    /// The input to replace, and the dense values that take its place.
    pub(super) input: usize,
    pub(super) values: Vec<u8>,
    /// Rows of the result to overwrite afterwards, by their number.
    rows: Vec<(usize, Vec<u8>)>,
}

impl Detour {
    pub(super) fn around(node: &Node, indices: &Indices, buffers: &Buffers) -> Result<Detour> {
        let (ids, first) = (indices.read(buffers)?, &node.inputs()[0]);
        let row_len = if *node.op() == Op::MatMulId { node.output().layout } else { first.layout }.row_bytes();
        if indices.meaning == Meaning::Store {
            // Writers that race for a row are all given the last one's values.
            let (rows, [count, a, b, _]) = (gather(buffers, first)?, indices.operand.layout.shape());
            let (lists, planes): (Vec<_>, _) = (ids.chunks(count).map(winners).collect(), first.layout.shape()[2]);
            let mut values = Vec::with_capacity(rows.len());
            for (plane, rows) in rows.chunks(count * row_len).enumerate() {
                let winners = &lists[plane % planes % a + plane / planes % b * a];
                winners.iter().for_each(|winner| values.extend_from_slice(&rows[winner * row_len..][..row_len]));
            }
            return Ok(Detour { input: 0, values, rows: Vec::new() });
        }
        // An empty slot is given the first expert, and its row is put right afterwards.
        let kept = if *node.op() == Op::AddId { gather(buffers, first)? } else { vec![0; ids.len() * row_len] };
        let empty = kept.chunks(row_len).enumerate().filter(|&(row, _)| ids[row] == -1);
        let values = ids.iter().flat_map(|&id| (id.max(0) as i32).to_ne_bytes()).collect();
        Ok(Detour { input: 2, values, rows: empty.map(|(row, bytes)| (row, bytes.to_vec())).collect() })
    }

    pub(super) fn finish(&self, result: &Operand, buffers: &Buffers) -> Result<()> {
        let (layout, allocation) = (&result.layout, buffers.of(result));
        let ([len, ..], size) = (layout.shape(), layout.dtype().block_bytes());
        let piece = if layout.has_contiguous_rows() { len } else { 1 };
        self.rows.iter().try_for_each(|(row, bytes)| {
            let mut pieces = bytes.chunks(piece * size).enumerate();
            pieces.try_for_each(|(i, bytes)| allocation.write(layout, offset_of(layout, row * len + i * piece), bytes))
        })
    }
}

/// The values of an operand of plain numbers, in order.
fn gather(buffers: &Buffers, operand: &Operand) -> Result<Vec<u8>> {
    let (layout, size) = (&operand.layout, operand.layout.dtype().block_bytes());
    let mut span = vec![0; layout.size()];
    buffers.of(operand).read(layout, 0, &mut span)?;
    Ok((0..layout.len()).flat_map(|index| &span[offset_of(layout, index)..][..size]).copied().collect())
}

/// The bytes from a layout's first value to the one with this number.
fn offset_of(layout: &Layout, mut index: usize) -> usize {
    let steps = layout.shape().into_iter().zip(layout.strides());
    steps.fold(0, |offset, (len, stride)| {
        let along = index % len;
        index /= len;
        offset + along * stride
    })
}
