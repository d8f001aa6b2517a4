//! Convolutions, pooling and the parts of sparse attention, value by value.

use axletree_core::{Shape, Window};

use super::view::{View, row_indices};

/// A tensor's values, to be read by index.
pub(super) struct Table {
    pub(super) shape: Shape,
    values: Vec<f64>,
}

impl Table {
    pub(super) fn all<const COUNT: usize>(inputs: &[View]) -> [Table; COUNT] {
        std::array::from_fn(|index| Table { shape: inputs[index].shape(), values: inputs[index].values() })
    }

    /// Dimensions broadcast.
    pub(super) fn at(&self, index: Shape) -> f64 {
        self.values[(0..4).rfold(0, |outer, axis| outer * self.shape[axis] + index[axis] % self.shape[axis])]
    }

    /// The value under a window's tap, or 0 in the padding.
    fn under(&self, window: Window, place: [usize; 2], tap: [usize; 2], [channel, batch]: [usize; 2]) -> f64 {
        let along = |axis: usize| {
            let padded = place[axis] * window.stride[axis] as usize + tap[axis] * window.dilation[axis] as usize;
            padded.checked_sub(window.padding[axis] as usize).filter(|&index| index < self.shape[axis])
        };
        along(0).zip(along(1)).map_or(0.0, |(x, y)| self.at([x, y, channel, batch]))
    }
}

fn tabulate(shape: Shape, value: impl Fn(Shape) -> f64) -> Vec<f64> {
    let indices = row_indices(shape).flat_map(|[a, b, c]| (0..shape[0]).map(move |column| [column, a, b, c]));
    indices.map(value).collect()
}

fn replaced(mut index: Shape, axis: u32, entry: usize) -> Shape {
    index[axis as usize] = entry;
    index
}

pub(super) fn solve_triangular(inputs: &[View], result: Shape) -> Vec<f64> {
    let ([a, b], [width, len, ..]) = (Table::all(inputs), result);
    let mut x: Vec<f64> = Vec::new();
    for [row, i2, i3] in row_indices(result) {
        let matrix = (i3 * result[2] + i2) * len * width;
        for column in 0..width {
            let known: f64 = (0..row).map(|j| a.at([j, row, i2, i3]) * x[matrix + j * width + column]).sum();
            x.push((b.at([column, row, i2, i3]) - known) / a.at([row, row, i2, i3]));
        }
    }
    x
}

/// The ids have been checked.
pub(super) fn resample(axis: u32, inputs: &[View], result: Shape) -> Vec<f64> {
    let [x, ids, weights] = Table::all(inputs);
    tabulate(result, |index| {
        let taps = (0..ids.shape[0]).map(|tap| [tap, index[axis as usize], 0, 0]);
        taps.map(|tap| weights.at(tap) * x.at(replaced(index, axis, ids.at(tap) as usize))).sum()
    })
}

pub(super) fn max_pool(axis: u32, [size, stride, padding]: [u32; 3], inputs: &[View], result: Shape) -> Vec<f64> {
    let [x] = Table::all(inputs);
    tabulate(result, |index| {
        let start = index[axis as usize] * stride as usize;
        let entries = (start..start + size as usize).filter_map(|padded| padded.checked_sub(padding as usize));
        let inside = entries.filter(|&entry| entry < x.shape[axis as usize]);
        inside.map(|entry| x.at(replaced(index, axis, entry))).fold(f32::MIN.into(), f64::max)
    })
}

pub(super) fn im2col(size: [u32; 2], window: Window, inputs: &[View], result: Shape) -> Vec<f64> {
    let ([x], [kw, kh]) = (Table::all(inputs), size.map(|len| len as usize));
    tabulate(result, |[tap, ox, oy, batch]| {
        x.under(window, [ox, oy], [tap % kw, tap / kw % kh], [tap / kw / kh, batch])
    })
}

pub(super) fn conv2d(window: Window, inputs: &[View], result: Shape) -> Vec<f64> {
    let [w, x] = Table::all(inputs);
    let [kw, kh, per_group, outputs] = w.shape;
    tabulate(result, |[ox, oy, output, batch]| {
        let first = output / (outputs / (x.shape[2] / per_group)) * per_group;
        let terms = row_indices([1, kw, kh, per_group]).map(|[kx, ky, channel]| {
            w.at([kx, ky, channel, output]) * x.under(window, [ox, oy], [kx, ky], [first + channel, batch])
        });
        terms.sum()
    })
}

pub(super) fn col2im(stride: u32, padding: u32, inputs: &[View], result: Shape) -> Vec<f64> {
    let [x] = Table::all(inputs);
    let taps = x.shape[0] / result[1];
    tabulate(result, |[time, channel, ..]| {
        let tap = |step: usize| (time + padding as usize).checked_sub(step * stride as usize).filter(|&tap| tap < taps);
        (0..x.shape[1]).filter_map(|step| Some(x.at([channel * taps + tap(step)?, step, 0, 0]))).sum()
    })
}

pub(super) fn ssm_conv(inputs: &[View], result: Shape) -> Vec<f64> {
    let [x, w] = Table::all(inputs);
    tabulate(result, |[channel, token, sequence, _]| {
        (0..w.shape[0]).map(|tap| w.at([tap, channel, 0, 0]) * x.at([token + tap, channel, sequence, 0])).sum()
    })
}

pub(super) fn lightning_indexer(inputs: &[View], result: Shape) -> Vec<f64> {
    let [q, k, weights, mask] = Table::all(inputs);
    tabulate(result, |[key, token, _, stream]| {
        let score = |head: usize| -> f64 {
            (0..q.shape[0]).map(|i| q.at([i, head, token, stream]) * k.at([i, 0, key, stream])).sum()
        };
        let heads = (0..q.shape[1]).map(|head| score(head).max(0.0) * weights.at([head, token, 0, stream]));
        heads.sum::<f64>() + mask.at([key, token, 0, stream])
    })
}

pub(super) fn top_k_mask(inputs: &[View], result: Shape) -> Vec<f64> {
    let [mask, picks, scores, blocks, extra] = Table::all(inputs);
    tabulate(result, |index @ [cell, i1, i2, i3]| {
        let entries = |table: &Table, row: [usize; 3]| -> Vec<f64> {
            (0..table.shape[0]).map(|column| table.at([column, row[0], row[1], row[2]])).collect()
        };
        let (row, cell) = ([i1, i2, i3], cell as f64);
        let keeps = |&pick: &f64| {
            let is_scored = entries(&scores, row).get(pick as usize).is_some_and(|&score| score > f64::NEG_INFINITY);
            let is_block = (pick as usize) < blocks.shape[1] && entries(&blocks, [pick as usize, 0, 0]).contains(&cell);
            pick >= 0.0
                && (scores.shape[0] == 0 || is_scored)
                && if blocks.shape[0] == 0 { pick == cell } else { is_block }
        };
        let is_kept = entries(&picks, row).iter().any(keeps) || entries(&extra, row).contains(&cell);
        if is_kept { mask.at(index) } else { f64::NEG_INFINITY }
    })
}

pub(super) fn sinkhorn(size: usize, eps: f64, iterations: u32, mut cells: Vec<f64>) -> Vec<f64> {
    for pass in 1..2 * iterations {
        let line = |cell: usize| if pass % 2 == 1 { cell % size } else { cell / size };
        let total =
            |own: usize| (0..cells.len()).filter(|&cell| line(cell) == own).map(|cell| cells[cell]).sum::<f64>();
        cells = (0..cells.len()).map(|cell| cells[cell] / (total(line(cell)) + eps)).collect();
    }
    cells
}
