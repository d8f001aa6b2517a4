//! Ops that move values without arithmetic.

use std::ops::Range;

use axletree_core::Op;

use super::context::SPAN;
use super::{Context, Single};
use crate::view::View;

pub(super) unsafe fn run(context: &mut Context, step: &Single) {
    copy(context, &step.inputs[0], &step.output);
}

pub(super) unsafe fn concat(context: &mut Context, step: &Single) {
    let (Op::Concat { axis }, mut start) = (step.op, 0) else { unreachable!("it is a concat") };
    for input in &step.inputs {
        let range = start..start + input.shape[axis as usize];
        start = range.end;
        copy(context, input, &step.output.slice(axis as usize, range));
    }
}

pub(super) unsafe fn copy(context: &mut Context, source: &View, output: &View) {
    if output.layout.is_empty() || (source.data == output.data && source.layout.coincides_with(&output.layout)) {
        return;
    }
    let kernels = context.kernels;
    context.threads.each_span(output, |row, columns, spare| {
        let (to, first) = (output.column(output.row(row), columns.start), row * output.shape[0] + columns.start);
        if source.dtype == output.dtype {
            return pieces(source, first, columns.len()).for_each(|(from, piece, done)| {
                copy_blocks(source, source.column(from, piece.start), output, output.column(to, done), piece.len());
            });
        }
        output.write(kernels, to, columns.len(), spare[0], |out| {
            for (from, piece, done) in pieces(source, first, columns.len()) {
                let decode = |columns: Range<usize>, to| {
                    let values = std::slice::from_raw_parts_mut(to, columns.len());
                    (kernels.decode)(source.dtype, source.column(from, columns.start), source.strides[0], values);
                };
                let block = source.dtype.block_len();
                if piece.start.is_multiple_of(block) && piece.end.is_multiple_of(block) {
                    decode(piece, out.add(done));
                } else {
                    // The result's rows cut through blocks, so decode all that the piece touches.
                    let start = piece.start - piece.start % block;
                    let blocks = spare[0].add(SPAN);
                    decode(start..piece.end.next_multiple_of(block), blocks);
                    out.add(done).copy_from_nonoverlapping(blocks.add(piece.start - start), piece.len());
                }
            }
        });
    });
}

/// Splits `len` values from the `first` into parts of rows: the row, its columns, and how many values came before.
fn pieces(view: &View, first: usize, len: usize) -> impl Iterator<Item = (*mut u8, Range<usize>, usize)> {
    let width = view.shape[0];
    (first / width..(first + len).div_ceil(width)).map(move |row| {
        let (start, end) = (first.max(row * width), (first + len).min((row + 1) * width));
        (view.row(row), start - row * width..end - row * width, start - first)
    })
}

/// Copies `len` values between views of one type, bit for bit.
pub(super) unsafe fn copy_blocks(source: &View, from: *const u8, output: &View, to: *mut u8, len: usize) {
    let (bytes, blocks) = (source.dtype.block_bytes(), len / source.dtype.block_len());
    if source.strides[0] == bytes && output.strides[0] == bytes {
        return to.copy_from_nonoverlapping(from, blocks * bytes);
    }
    let each = (0..blocks)
        .map(|block| (from.wrapping_add(block * source.strides[0]), to.wrapping_add(block * output.strides[0])));
    match bytes {
        2 => each.for_each(|(from, to)| to.copy_from_nonoverlapping(from, 2)),
        4 => each.for_each(|(from, to)| to.copy_from_nonoverlapping(from, 4)),
        _ => each.for_each(|(from, to)| to.copy_from_nonoverlapping(from, bytes)),
    }
}
