//! Rotary position embedding. One table of angles serves every head, and every layer that turns alike.

use axletree_core::{Layout, Op, Rope};

use super::context::SPARE_ROWS;
use super::{Context, ScratchSize, Single};

pub(super) fn scratch_size(rope: &Rope, x: &Layout) -> ScratchSize {
    let [len, _, tokens, _] = x.shape();
    // A row of frequencies, then a row of cosines and one of sines for each token.
    let angles = (tokens + 1).saturating_mul(8 * rope.dims as usize);
    ScratchSize { angles, per_thread: len.saturating_mul(4 * SPARE_ROWS), ..ScratchSize::default() }
}

pub(super) unsafe fn run(context: &mut Context, step: &Single) {
    let Single { inputs, output, reuses_angles, .. } = step;
    let (rope, sections) = match step.op {
        Op::Rope(rope) => (rope, None),
        Op::MultiRope(rope, sections) => (rope, Some(sections)),
        _ => unreachable!("it is a rope"),
    };
    let (kernels, x, dims) = (context.kernels, &inputs[0], rope.dims as usize);
    let (frequencies, [len, heads, tokens, batches]) = (context.angles, x.shape);
    let table = |token: usize| frequencies.add((token + 1) * 2 * dims);
    if !reuses_angles {
        for pair in 0..dims / 2 {
            frequencies.add(pair).write(rope.frequency(pair));
        }
        context.threads.each_row(tokens, 16 * dims, |token, _| {
            let table = table(token);
            for pair in 0..dims / 2 {
                let position =
                    inputs[1].integer(token, [sections.map_or(0, |sections| sections.position(pair)), 0, 0]) as f64;
                let factor =
                    inputs.get(2).map_or(1.0, |factors| factors.column(factors.data, pair).cast::<f32>().read());
                let (sine, cosine) = (position * f64::from(*frequencies.add(pair)) / f64::from(factor)).sin_cos();
                let places = if rope.halves { [pair, dims / 2 + pair] } else { [2 * pair, 2 * pair + 1] };
                for (place, sine) in places.into_iter().zip([-sine, sine]) {
                    table.add(place).write(cosine as f32 * rope.magnitude);
                    table.add(dims + place).write(sine as f32 * rope.magnitude);
                }
            }
        });
    }
    context.threads.each_row(tokens * batches, len * heads, |index, [spare, ..]| {
        let (token, batch) = (index % tokens, index / tokens);
        for head in 0..heads {
            let x = x.read(kernels, x.at([head, token, batch]), len, spare);
            output.write(kernels, output.at([head, token, batch]), len, spare.add(len), |out| {
                (kernels.rotate)(rope.halves, x, table(token), out, dims);
                if dims < len {
                    out.add(dims).copy_from(x.add(dims), len - dims);
                }
            });
        }
    });
}
