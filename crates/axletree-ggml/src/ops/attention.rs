//! Attention with ALiBi or listed rows, and what DeepSeek puts around its layers.

use axletree_core::{Binary, DType, Internal, Layout, Op, Operand, Result, Unary};

use super::expansion::Views;
use super::names::PRECISIONS;
use super::shapes::stretched;
use super::{CONSTANTS, Expansion, Meaning, Reader, composed};

pub(super) fn softmax(reader: &mut Reader) -> Meaning {
    let (op, max_bias) = (Op::SoftMax { scale: reader.float(0) }, reader.float(1));
    composed(move |e, inputs, output| with_alibi(e, op, max_bias, inputs, output))
}

pub(super) fn flash(reader: &mut Reader) -> Result<Meaning> {
    reader.one_of(3, "precision", &PRECISIONS)?;
    // A bound on the unmasked keys of a row, which cannot change the result.
    reader.word(4);
    let (scale, max_bias, softcap) = (reader.float(0), reader.float(1), reader.float(2));
    Ok(composed(move |e, inputs, output| match *inputs {
        [q, k, v, mask, sinks, rows] => {
            let (op, inputs) =
                (Op::Internal(Internal::ListedAttention { scale, softcap }), [q, k, v, mask, rows, sinks]);
            with_alibi(e, op, max_bias, &inputs[..6 - usize::from(sinks.layout.is_empty())], output)
        }
        _ => with_alibi(e, Op::Attention { scale, softcap }, max_bias, inputs, output),
    }))
}

/// ALiBi scales the mask differently for each head. Taking the heads in turn needs room for only one such mask.
fn with_alibi(e: &mut Expansion, op: Op, max_bias: f32, inputs: &[Operand], output: Operand) -> Result<()> {
    let (description, mut inputs, [_, tokens, heads, _]) = (op.description(), inputs.to_vec(), inputs[0].shape());
    let Some(mask) = description.mask.filter(|&mask| mask < inputs.len()) else {
        return e.apply_into(op, &inputs, output);
    };
    if inputs[mask].buffer == CONSTANTS {
        // There are sinks but no mask.
        let keys = if mask == 1 { inputs[0].shape()[0] } else { inputs[1].shape()[1] };
        inputs[mask] = stretched(e.constant(DType::F32, &vec![0f32; keys], &[keys])?, [keys, tokens, 1, 1])?;
    }
    if max_bias <= 0.0 {
        return e.apply_into(op, &inputs, output);
    }
    let [keys, _, _, batches] = inputs[mask].shape();
    let (scaled, even) = (e.reserve(DType::F32, &[keys, tokens, 1, batches])?, 1 << heads.ilog2());
    let cut = description.cuts.iter().find(|cut| cut.repeated.contains(&(0, 2))).expect("attention can be cut by head");
    for head in 0..heads {
        let (mut inputs, mut output) = (inputs.clone(), output);
        for (&(operand, axis), is_shared) in cut.repeated.iter().zip([false; 5]).chain(cut.shared.iter().zip([true; 2]))
        {
            let operand =
                if operand == axletree_core::description::RESULT { Some(&mut output) } else { inputs.get_mut(operand) };
            let Some(operand) = operand else { continue };
            let len = operand.shape()[axis].max(1);
            *operand = operand.entry(axis, if is_shared { head * len / heads } else { head % len })?;
        }
        let steps = if head < even { 2 * (head + 1) } else { 2 * (head - even) + 1 };
        e.affine(
            inputs[mask].slice(1, 0..tokens)?,
            (-max_bias * steps as f32 / (2 * even) as f32).exp2(),
            0.0,
            scaled,
        )?;
        inputs[mask] = scaled;
        e.apply_into(op, &inputs, output)?;
    }
    Ok(())
}

pub(super) fn top_k_mask(e: &mut Expansion, given: &[Operand], output: Operand) -> Result<()> {
    let mut inputs = given[..2].to_vec();
    for (index, dtype) in [(2, DType::F32), (3, DType::I32), (4, DType::I32)] {
        let absent = Operand { buffer: CONSTANTS, layout: Layout::new(dtype, &[0])? };
        inputs.push(given.get(index).copied().filter(|input| input.buffer != CONSTANTS).unwrap_or(absent));
    }
    e.apply_into(Op::Internal(Internal::TopKMask), &inputs, output)
}

/// Hyper-connections: a layer's input is a weighted sum of the residual streams `[width, streams, tokens]`.
pub(super) fn mix_streams(scale: f32, is_gated: bool) -> Meaning {
    composed(move |e, inputs, output| {
        let (x, output) = (inputs[0], output.permute([0, 2, 1, 3])?);
        let weights = if is_gated { inputs[1] } else { inputs[1].permute([2, 0, 1, 3])? };
        let term = e.reserve(DType::F32, &output.shape())?;
        for stream in 0..x.shape()[1] {
            let (mut weight, to) = (weights.entry(1, stream)?, if stream == 0 { output } else { term });
            if is_gated {
                e.apply_into(Op::Unary(Unary::Sigmoid), &[std::mem::replace(&mut weight, to)], to)?;
            }
            e.binary(Binary::Mul, [x.entry(1, stream)?, weight], to)?;
            if stream > 0 {
                e.binary(Binary::Add, [output, term], output)?;
            }
        }
        if scale == 1.0 { Ok(()) } else { e.affine(output, scale, 0.0, output) }
    })
}

/// Each stream gets its share of a layer's output, and of each old stream or else its own.
pub(super) fn spread_streams(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let (x, residual) = (stretched(inputs[0].permute([0, 2, 1, 3])?, output.shape())?, inputs[1]);
    e.binary(Binary::Mul, [x, inputs[2].permute([2, 0, 1, 3])?], output)?;
    let Some(shares) = inputs.get(3) else { return e.binary(Binary::Add, [output, residual], output) };
    let term = e.reserve(DType::F32, &output.shape())?;
    (0..residual.shape()[1]).try_for_each(|stream| {
        let old = stretched(residual.entry(1, stream)?, output.shape())?;
        e.binary(Binary::Mul, [old, shares.entry(1, stream)?.permute([1, 0, 2, 3])?], term)?;
        e.binary(Binary::Add, [output, term], output)
    })
}

/// Those shares of the old streams: a doubly stochastic matrix for each token.
pub(super) fn stream_weights(eps: f32, iterations: u32) -> Meaning {
    composed(move |e, inputs, output| {
        let [size, _, tokens, _] = output.shape();
        let (rows, own) = (output.reshape(&[size * size, tokens])?, 2 * size..(2 + size) * size);
        e.binary(Binary::Mul, [inputs[0].slice(0, own.clone())?, inputs[1].entry(0, 2)?], rows)?;
        e.binary(Binary::Add, [rows, inputs[2].slice(0, own)?], rows)?;
        e.apply_into(Op::SoftMax { scale: 1.0 }, &[output], output)?;
        e.affine(output, 1.0, eps, output)?;
        e.apply_into(Op::Internal(Internal::Sinkhorn { size: size as u32, eps, iterations }), &[rows], rows)
    })
}
