//! Ops that slide a window over an image or a signal.
#![forbid(unsafe_code)]

use std::ops::Range;

use axletree_core::{Shape, Window};

use super::safe::{Row, RowKernel};

/// How a window moves along one dimension of its input.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) stride: usize,
    padding: usize,
    dilation: usize,
    len: usize,
}

impl Axis {
    pub(super) fn of(window: Window, axis: usize, len: usize) -> Axis {
        let [stride, padding, dilation] =
            [window.stride, window.padding, window.dilation].map(|all| all[axis] as usize);
        Axis { stride, padding, dilation, len }
    }

    /// The index under a tap of the window at a place, unless it is in the padding.
    pub(super) fn source(&self, place: usize, tap: usize) -> Option<usize> {
        (place * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|&index| index < self.len)
    }

    /// Which of these places, counted from the first, put this tap inside the input; and the first one's index there.
    pub(super) fn places_inside(&self, places: Range<usize>, tap: usize) -> (Range<usize>, usize) {
        self.inside(places.start * self.stride + tap * self.dilation, self.stride, places.len())
    }

    /// Of `count` padded indices, `step` apart from `start`: those that are inside the input, and the first's index.
    fn inside(&self, start: usize, step: usize, count: usize) -> (Range<usize>, usize) {
        let before = |index: usize| index.saturating_sub(start).div_ceil(step).min(count);
        let first = before(self.padding);
        (first..before(self.padding + self.len), (start + first * step).saturating_sub(self.padding))
    }
}

pub(super) fn im2col(size: [u32; 2], window: Window) -> RowKernel {
    let [kw, kh] = size.map(|len| len as usize);
    RowKernel::rows(move |row, out| {
        let ([column, line, batch], shape @ [_, _, channels, _]) = (row.index, row.shape(0));
        let ([across, down], spare) = ([0, 1].map(|axis| Axis::of(window, axis, shape[axis])), row.spare(channels));
        let (taps, x) = across.inside(column * across.stride, across.dilation, kw);
        out.fill(0.0);
        for (ky, y) in (0..kh).filter_map(|ky| Some((ky, down.source(line, ky)?))) {
            // Each gather takes the longer of the two runs.
            for channel in (0..channels).filter(|_| kw >= channels) {
                let run = &mut out[(channel * kh + ky) * kw..][taps.clone()];
                row.gather(0, [x, y, channel, batch], (0, across.dilation), run);
            }
            for kx in taps.clone().filter(|_| kw < channels) {
                row.gather(0, [x + (kx - taps.start) * across.dilation, y, 0, batch], (2, 1), spare);
                out[ky * kw + kx..].iter_mut().step_by(kw * kh).zip(&*spare).for_each(|(out, &value)| *out = value);
            }
        }
    })
}

/// The row of the first input that has this entry in an outer dimension, and is otherwise the result's.
fn entry<'a>(row: &'a Row, axis: usize, entry: usize, spare: &'a mut [f32]) -> &'a [f32] {
    let mut index = row.index;
    index[axis - 1] = entry;
    row.read(0, index, row.columns.clone(), spare)
}

pub(super) fn resample(axis: usize) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let taps = |entry: usize| {
            let tap = move |at: Shape| (row.integer(1, at) as usize, row.value(2, at));
            (0..row.shape(1)[0]).map(move |index| tap([index, entry, 0, 0]))
        };
        if axis == 0 {
            let x = row.input(0);
            return out
                .iter_mut()
                .enumerate()
                .for_each(|(i, out)| *out = taps(i).map(|(id, weight)| x[id] * weight).sum());
        }
        let spare = row.spare(out.len());
        out.fill(0.0);
        for (id, weight) in taps(row.index[axis - 1]) {
            out.iter_mut().zip(entry(row, axis, id, spare)).for_each(|(out, x)| *out += x * weight);
        }
    })
}

pub(super) fn max_pool(axis: usize, size: u32, stride: u32, padding: u32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let along = Axis::of(Window::new([stride; 2], [padding; 2]), 0, row.shape(0)[axis]);
        let window = |place: usize| {
            let (taps, first) = along.inside(place * along.stride, 1, size as usize);
            if taps.is_empty() { 0..0 } else { first..first + taps.len() }
        };
        if axis == 0 {
            let x = row.input(0);
            return out
                .iter_mut()
                .enumerate()
                .for_each(|(i, out)| *out = x[window(i)].iter().fold(f32::MIN, |a, &b| a.max(b)));
        }
        let spare = row.spare(out.len());
        out.fill(f32::MIN);
        for index in window(row.index[axis - 1]) {
            out.iter_mut().zip(entry(row, axis, index, spare)).for_each(|(out, &x)| *out = out.max(x));
        }
    })
}

pub(super) fn col2im(channels: u32, stride: u32, padding: u32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let [len, steps, ..] = row.shape(0);
        let (taps, along) = (len / channels as usize, Axis::of(Window::new([stride; 2], [padding; 2]), 0, out.len()));
        let (first, spare) = (row.index[0] * taps, row.spare(taps));
        out.fill(0.0);
        for step in 0..steps {
            let (inside, time) = along.inside(step * along.stride, 1, taps);
            let values = row.read(0, [step, 0, 0], first + inside.start..first + inside.end, spare);
            out.iter_mut().skip(time).zip(values).for_each(|(out, value)| *out += value);
        }
    })
}
