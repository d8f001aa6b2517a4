//! Ops that move values without arithmetic.

use std::ops::Range;

use axletree_core::Op;

use super::context::{ITEM_VALUES, SPAN, SPARE_ROWS};
use super::{Context, Single};
use crate::view::View;

/// Bytes for each thread.
pub(super) const SCRATCH: usize = 4 * SPARE_ROWS * SPAN;
/// Rows shorter than this cost more to start than to copy.
const SHORT_ROW: usize = 32;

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
    if let Some([source, output]) = as_scattered_values(source, output) {
        return copy_in_tiles(context, &source, &output);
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

/// Both views in one shape, if they hold plain numbers of one type that cannot be moved in long runs.
unsafe fn as_scattered_values(source: &View, output: &View) -> Option<[View; 2]> {
    let in_shape = |view: &View, shape: [usize; 4]| {
        if view.shape == shape { Some(*view) } else { Some(view.with(view.layout.reshape(&shape).ok()?)) }
    };
    let has_runs = |view: &View| view.layout.has_contiguous_rows() && view.shape[0] >= SHORT_ROW;
    let fits =
        source.dtype == output.dtype && !source.dtype.is_quantized() && matches!(source.dtype.block_bytes(), 2 | 4);
    if !fits || (has_runs(source) && has_runs(output)) {
        return None;
    }
    in_shape(output, source.shape)
        .map(|output| [*source, output])
        .or_else(|| Some([in_shape(source, output.shape)?, *output]))
}

/// Each tile spans the dimension in which the result is densest and that in which the source is, to use whole lines.
unsafe fn copy_in_tiles(context: &mut Context, source: &View, output: &View) {
    let shape = output.shape;
    let mut axes = [0, 1, 2, 3];
    axes.sort_by_key(|&axis| (shape[axis] == 1, output.strides[axis]));
    axes[1..].sort_by_key(|&axis| (shape[axis] == 1, source.strides[axis]));
    let [a, b, c, d] = axes;
    let height = shape[b].min(ITEM_VALUES / shape[a].min(64));
    let width = shape[a].min(ITEM_VALUES / height);
    let (across, down) = (shape[a].div_ceil(width), shape[b].div_ceil(height));
    let (tiles, per_item) = (across * down * shape[c] * shape[d], ITEM_VALUES / (width * height));
    context.threads.each_item(tiles.div_ceil(per_item), |item, _| {
        for tile in item * per_item..tiles.min((item + 1) * per_item) {
            let plane = tile / across / down;
            let index = [tile % across * width, tile / across % down * height, plane % shape[c], plane / shape[c]];
            let place = |view: &View| {
                let offset: usize = index.iter().zip(axes).map(|(index, axis)| index * view.strides[axis]).sum();
                (view.data.add(offset), [view.strides[a], view.strides[b]])
            };
            let lens = [width.min(shape[a] - index[0]), height.min(shape[b] - index[1])];
            match output.dtype.block_bytes() {
                2 => copy_matrix::<u16>(place(source), place(output), lens),
                _ => copy_matrix::<f32>(place(source), place(output), lens),
            }
        }
    });
}

/// The address of a matrix's first value, and its strides in bytes.
type Place = (*mut u8, [usize; 2]);

pub(super) unsafe fn copy_matrix<T: Copy>(
    (from, mut from_strides): Place,
    (to, mut to_strides): Place,
    mut lens: [usize; 2],
) {
    let is_run = |axis: usize| [from_strides[axis], to_strides[axis]] == [size_of::<T>(); 2] && lens[axis] >= 16;
    // The inner loop is a run if there is one, or else long.
    if !is_run(0) && (is_run(1) || (lens[0] < 16 && lens[1] > lens[0])) {
        [&mut from_strides, &mut to_strides, &mut lens].into_iter().for_each(|pair| pair.swap(0, 1));
    }
    let line = |outer: usize| (from.add(outer * from_strides[1]), to.add(outer * to_strides[1]));
    if [from_strides[0], to_strides[0]] == [size_of::<T>(); 2] {
        return (0..lens[1])
            .map(line)
            .for_each(|(from, to)| to.copy_from_nonoverlapping(from, lens[0] * size_of::<T>()));
    }
    // Strides are often powers of two, and then few lines fit in the cache at once.
    let strip = if from_strides[0].max(to_strides[0]) < 512 { lens[0].max(1) } else { 8 };
    for first in (0..lens[0]).step_by(strip) {
        for (from, to) in (0..lens[1]).map(line) {
            for inner in first..lens[0].min(first + strip) {
                to.add(inner * to_strides[0]).cast::<T>().write(from.add(inner * from_strides[0]).cast::<T>().read());
            }
        }
    }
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
