//! Convolution as a tiled matmul. Patches are gathered a panel at a time, so there is no im2col buffer.

use axletree_core::{Layout, Op, Window};

use super::image::Axis;
use super::safe::{Inputs, spare_bytes};
use super::{Context, Single};
use crate::isa::MAX_LANES;

/// The panels of pixels and the output channels in a work item.
const PANELS: usize = 4;
const OUTPUTS: usize = 192;
/// The taps in a panel, and the output channels whose weights are converted at once. Both stay in the L1 cache.
const DEPTH: usize = 128;
const WEIGHT_ROWS: usize = 24;

pub(super) const SCRATCH: usize = spare_bytes(2 * MAX_LANES * PANELS * (DEPTH + OUTPUTS) + WEIGHT_ROWS * DEPTH + 64);

pub(super) unsafe fn run(context: &mut Context, step: &Single) {
    let (Op::Conv2d(window), output) = (step.op, &step.output) else { unreachable!("it is a convolution") };
    let (kernel, x) = (step.inputs[0], step.inputs[1]);
    let ([kw, kh, per_group, outputs], [width, height, _, batches]) = (kernel.shape, output.shape);
    let (depth, groups, panel) = (kw * kh * per_group, x.shape[2] / per_group, 2 * context.kernels.lanes);
    let rows = kernel.layout.slice(3, 0..1).is_ok_and(|one| one.is_contiguous()).then(|| {
        let strides = [kernel.dtype.block_bytes(), kernel.strides[3], 0, 0];
        Layout::strided(kernel.dtype, [depth, outputs, 1, 1], strides, kernel.layout.offset())
    });
    let views = [kernel, x, rows.and_then(Result::ok).map_or(kernel, |rows| kernel.with(rows))];
    let (pixels, group_outputs) = (width * height, outputs / groups);
    let (tiles, blocks) = (pixels.div_ceil(PANELS * panel), group_outputs.div_ceil(OUTPUTS));
    context.each_item(&views, output, tiles * blocks * groups * batches, |item, inputs| {
        let (tile, block, plane) = (item % tiles, item / tiles % blocks, item / tiles / blocks);
        let (group, batch) = (plane % groups, plane / groups);
        let (first_output, count) =
            (group * group_outputs + block * OUTPUTS, OUTPUTS.min(group_outputs - block * OUTPUTS));
        let starts = (tile * PANELS * panel..pixels).step_by(panel).take(PANELS);
        let patches = Patches { inputs, window, size: [kw, kh], width, first_channel: group * per_group, batch };
        let (panels, weights) = (inputs.spare(PANELS * panel * DEPTH), inputs.spare(WEIGHT_ROWS * DEPTH));
        let sums = inputs.spare(PANELS * panel * count);
        sums.fill(0.0);
        for first_tap in (0..depth).step_by(DEPTH) {
            let taps = DEPTH.min(depth - first_tap);
            for (start, values) in starts.clone().zip(panels.chunks_exact_mut(panel * taps)) {
                for (tap, row) in (first_tap..).zip(values.chunks_exact_mut(panel)) {
                    patches.gather(tap, start..pixels.min(start + panel), row);
                }
            }
            for first in (0..count).step_by(WEIGHT_ROWS) {
                let weights = &mut weights[..WEIGHT_ROWS.min(count - first) * taps];
                for (output, row) in (first_output + first..).zip(weights.chunks_exact_mut(taps)) {
                    if views[2].shape[0] == depth && views[2].shape[1] == outputs && views[2].rows() == outputs {
                        inputs.gather(2, [first_tap, output, 0, 0], (0, 1), row);
                    } else {
                        for (tap, value) in (first_tap..).zip(row.chunks_mut(1)) {
                            inputs.gather(0, [tap % kw, tap / kw % kh, tap / kw / kh, output], (0, 1), value);
                        }
                    }
                }
                let tiles = panels.chunks_exact(panel * taps).zip(sums.chunks_exact_mut(panel * count));
                for (values, sums) in tiles.take(starts.len()) {
                    inputs.simd.add_matmul(weights, values, &mut sums[first * panel..][..weights.len() / taps * panel]);
                }
            }
        }
        for (start, sums) in starts.zip(sums.chunks_exact(panel * count)) {
            for (channel, sums) in (first_output..).zip(sums.chunks_exact(panel)) {
                for ([column, row], run) in runs(start..pixels.min(start + panel), width) {
                    inputs.store(&sums[run], output, [column, row, channel, batch]);
                }
            }
        }
    });
}

/// Splits pixels by the rows of their image: where each run starts there, and its place among the pixels.
fn runs(pixels: std::ops::Range<usize>, width: usize) -> impl Iterator<Item = ([usize; 2], std::ops::Range<usize>)> {
    (pixels.start / width..pixels.end.div_ceil(width)).map(move |row| {
        let (start, end) = (pixels.start.max(row * width), pixels.end.min((row + 1) * width));
        ([start - row * width, row], start - pixels.start..end - pixels.start)
    })
}

/// One group of channels of one image.
struct Patches<'a> {
    inputs: &'a Inputs<'a>,
    window: Window,
    size: [usize; 2],
    /// Of the result.
    width: usize,
    first_channel: usize,
    batch: usize,
}

impl Patches<'_> {
    /// What lies under one tap of the window at each of these pixels.
    fn gather(&self, tap: usize, pixels: std::ops::Range<usize>, values: &mut [f32]) {
        let ([kw, kh], shape) = (self.size, self.inputs.shape(1));
        let [across, down] = [0, 1].map(|axis| Axis::of(self.window, axis, shape[axis]));
        values.fill(0.0);
        for ([column, row], run) in runs(pixels, self.width) {
            let Some(y) = down.source(row, tap / kw % kh) else { continue };
            let (inside, x) = across.places_inside(column..column + run.len(), tap % kw);
            let at = [x, y, self.first_channel + tap / kw / kh, self.batch];
            self.inputs.gather(1, at, (0, across.stride), &mut values[run][inside]);
        }
    }
}
