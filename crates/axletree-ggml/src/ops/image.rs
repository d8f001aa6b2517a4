//! ggml's ops on images and signals. Most are separable, and become a resampling of each dimension in turn.

use axletree_core::{DType, Internal, Op, Operand, Result, Window};

use super::expansion::Views;
use super::{Expansion, Meaning, Reader, composed, declined};

pub(super) fn window(reader: &mut Reader) -> Window {
    let [stride, padding, dilation] = [0, 2, 4].map(|word| [reader.word(word), reader.word(word + 1)]);
    Window { stride, padding, dilation }
}

pub(super) fn im2col(reader: &mut Reader) -> Result<Meaning> {
    let (mut window, is_2d, [width, height, ..]) = (window(reader), reader.flag(6, "rank")?, reader.shape_only(0)?);
    let size = [width, if is_2d { height } else { 1 }].map(|len| len as u32);
    if !is_2d {
        (window.stride[1], window.padding[1], window.dilation[1]) = (1, 0, 1);
    }
    Ok(composed(move |e, inputs, output| {
        let (x, output) =
            if is_2d { (inputs[1], output) } else { (inputs[1].permute([0, 3, 1, 2])?, output.permute([0, 1, 3, 2])?) };
        e.apply_into(Op::Im2Col { size, window }, &[x], output)
    }))
}

pub(super) fn col2im(reader: &mut Reader) -> Meaning {
    let op =
        Op::Internal(Internal::Col2Im { stride: reader.word(0), channels: reader.word(1), padding: reader.word(2) });
    composed(move |e, inputs, output| {
        let columns = e.as_f32(inputs[0])?;
        e.through_f32(output, |e, output| e.apply_into(op, &[columns], output))
    })
}

pub(super) fn transposed_conv(reader: &mut Reader) -> Result<Meaning> {
    let stride = reader.word(0);
    reader.one_of(2, "dilation", &[1])?;
    Ok(composed(move |e, inputs, output| {
        let ([taps, channels, sources, _], steps) = (inputs[0].shape(), inputs[1].shape()[0]);
        let kernel = e.contiguous(inputs[0].reshape(&[taps * channels, sources])?.permute([1, 0, 2, 3])?)?;
        let columns =
            e.apply(Op::MatMul, &[kernel, inputs[1].permute([1, 0, 2, 3])?], [taps * channels, steps, 1, 1])?;
        e.apply_into(
            Op::Internal(Internal::Col2Im { channels: channels as u32, stride, padding: 0 }),
            &[columns],
            output,
        )
    }))
}

/// For each entry of the result along one dimension: entries of the input, with their weights.
type Taps = Vec<Vec<(usize, f32)>>;

/// Applies a step to each of these dimensions in turn. The last one writes the result.
fn separably(
    e: &mut Expansion,
    x: Operand,
    output: Operand,
    axes: Vec<usize>,
    step: impl Fn(&mut Expansion, usize, Operand, Operand) -> Result<()>,
) -> Result<()> {
    let mut x = e.as_f32(x)?;
    e.through_f32(output, |e, output| {
        for (index, &axis) in axes.iter().enumerate() {
            let mut shape = x.shape();
            shape[axis] = output.shape()[axis];
            let to = if index + 1 == axes.len() { output } else { e.reserve(x.layout.dtype(), &shape)? };
            step(e, axis, std::mem::replace(&mut x, to), to)?;
        }
        if axes.is_empty() { e.copy(x, output) } else { Ok(()) }
    })
}

/// `taps(axis, len, new_len, entry)` gives the [`Taps`] of one entry. Dimensions that it leaves as they are cost nothing.
fn resampled(taps: impl Fn(usize, usize, usize, usize) -> Vec<(usize, f32)> + 'static) -> Meaning {
    composed(move |e, inputs, output| {
        let (from, to) = (inputs[0].shape(), output.shape());
        if inputs[0].layout.is_empty() {
            return Err(declined("there is nothing to resample"));
        }
        let all: [Taps; 4] =
            std::array::from_fn(|axis| (0..to[axis]).map(|entry| taps(axis, from[axis], to[axis], entry)).collect());
        let changes = |&axis: &usize| {
            from[axis] != to[axis] || all[axis].iter().zip(0..).any(|(taps, entry)| taps != &[(entry, 1.0)])
        };
        separably(e, inputs[0], output, (0..4).filter(changes).collect(), |e, axis, x, output| {
            let most = all[axis].iter().map(Vec::len).max().unwrap_or(0);
            let padded = all[axis].iter().flat_map(|taps| {
                (0..most).map(|tap| taps.get(tap).copied().unwrap_or((taps.first().map_or(0, |tap| tap.0), 0.0)))
            });
            let (ids, weights): (Vec<i32>, Vec<f32>) = padded.map(|(id, weight)| (id as i32, weight)).unzip();
            let inputs = [
                x,
                e.constant(DType::I32, &ids, &[most, to[axis]])?,
                e.constant(DType::F32, &weights, &[most, to[axis]])?,
            ];
            e.apply_into(Op::Resample { axis: axis as u32 }, &inputs, output)
        })
    })
}

pub(super) fn pool(reader: &mut Reader, rank: usize) -> Result<Meaning> {
    let is_mean = reader.flag(0, "kind of pooling")?;
    let mut windows = [[1, 1, 0]; 4];
    (0..rank).for_each(|axis| windows[axis] = [0, 1, 2].map(|field| reader.word(1 + field * rank + axis)));
    if !is_mean {
        return Ok(composed(move |e, inputs, output| {
            let axes = (0..rank).filter(|&axis| windows[axis] != [1, 1, 0]).collect();
            separably(e, inputs[0], output, axes, |e, axis, x, output| {
                let [size, stride, padding] = windows[axis];
                e.apply_into(Op::MaxPool { axis: axis as u32, size, stride, padding }, &[x], output)
            })
        }));
    }
    Ok(resampled(move |axis, len, _, entry| {
        let [size, stride, padding] = windows[axis].map(|field| field as usize);
        let inside = (entry * stride).saturating_sub(padding)..(entry * stride + size).saturating_sub(padding).min(len);
        // In two dimensions, ggml counts the padding too.
        let weight = (if rank == 1 { inside.len() } else { size } as f32).recip();
        inside.map(|index| (index, weight)).collect()
    }))
}

pub(super) fn upscale(reader: &mut Reader) -> Result<Meaning> {
    const ALIGN_CORNERS: u32 = 1 << 8;
    const ANTIALIAS: u32 = 1 << 9;
    let flags = reader.word(0);
    let (mode, aligns, antialiases) =
        (flags & !(ALIGN_CORNERS | ANTIALIAS), flags & ALIGN_CORNERS != 0, flags & ANTIALIAS != 0);
    if mode > 2 || (antialiases && mode != 1) {
        return Err(declined("its mode is not supported"));
    }
    Ok(resampled(move |axis, len, new_len, entry| {
        let corners = usize::from(aligns && axis < 2 && len > 1 && new_len > 1);
        let (factor, centre) = ((new_len - corners) as f32 / (len - corners) as f32, if aligns { 0.0 } else { 0.5 });
        let (place, clamped) = ((entry as f32 + centre) / factor, |index: f32| (index.max(0.0) as usize).min(len - 1));
        let (below, fraction) = ((place - centre).floor(), place - centre - (place - centre).floor());
        match mode {
            _ if mode == 0 || axis >= 2 => vec![(clamped(entry as f32 / factor), 1.0)],
            1 if antialiases => {
                let reach = factor.recip().max(1.0);
                let near = (place - reach + centre).max(0.0) as usize..((place + reach + centre) as usize).min(len);
                let weight = |index: usize| (1.0 - ((index as f32 - place + centre) / reach).abs()).max(0.0);
                let total: f32 = near.clone().map(weight).sum();
                near.filter(|&index| weight(index) > 0.0).map(|index| (index, weight(index) / total)).collect()
            }
            1 => vec![(clamped(below), 1.0 - fraction), (clamped(below + 1.0), fraction)],
            _ => [-1.0, 0.0, 1.0, 2.0].map(|step| (clamped(below + step), cubic((step - fraction).abs()))).into(),
        }
    }))
}

/// Keys' cubic convolution kernel, with PyTorch's parameter.
fn cubic(distance: f32) -> f32 {
    const A: f32 = -0.75;
    if distance <= 1.0 {
        (A + 2.0) * distance.powi(3) - (A + 3.0) * distance.powi(2) + 1.0
    } else {
        A * (distance - 1.0) * (distance - 2.0).powi(2)
    }
}

pub(super) fn pad(reader: &mut Reader) -> Result<Meaning> {
    let [before, after] = [0, 1].map(|side| std::array::from_fn(|axis| reader.word(2 * axis + side)));
    if reader.flag(8, "kind of padding")? {
        return Ok(shifted(before.map(i64::from)));
    }
    Ok(composed(move |e, inputs, output| {
        let x = e.as_f32(inputs[0])?;
        e.through_f32(output, |e, output| e.apply_into(Op::Pad { before, after }, &[x], output))
    }))
}

pub(super) fn roll(reader: &mut Reader) -> Meaning {
    shifted([0, 1, 2, 3].map(|axis| (reader.word(axis) as i32).into()))
}

/// The input, repeated without end, and moved on by these counts.
fn shifted(shifts: [i64; 4]) -> Meaning {
    resampled(move |axis, len, _, entry| vec![((entry as i64 - shifts[axis]).rem_euclid(len as i64) as usize, 1.0)])
}

pub(super) fn reflect(reader: &mut Reader) -> Meaning {
    let [before, _] = [0, 1].map(|side| reader.word(side) as usize);
    resampled(move |axis, len, _, entry| {
        let index = if axis == 0 { (len - 1).abs_diff(entry.abs_diff(before).abs_diff(len - 1)) } else { entry };
        vec![(index, 1.0)]
    })
}
