//! ggml's rope, in all its modes and in both directions.

use axletree_core::{Binary, DType, Op, Operand, Result, Rope, Sections};

use super::expansion::Views;
use super::{Expansion, Meaning, Reader, composed, declined};

/// `GGML_ROPE_TYPE`
const NORMAL: u32 = 0;
const NEOX: u32 = 2;
const MROPE: u32 = 8;
const VISION: u32 = 24;
const IMROPE: u32 = 40;

pub(super) fn read(reader: &mut Reader, is_inverse: bool) -> Result<Meaning> {
    let mode = reader.one_of(2, "mode", &[NORMAL, NEOX, MROPE, VISION, IMROPE])?;
    let mut rope = Rope::new(reader.word(1), mode != NORMAL, reader.float(5));
    (rope.scale, rope.extrapolation, rope.magnitude) = (reader.float(6), reader.float(7), reader.float(8));
    let [low, high] = rope.yarn_ramp(reader.word(4) as f32, reader.float(9), reader.float(10));
    let is_rounded = !reader.flag(3, "rounding")?;
    if rope.extrapolation != 0.0 {
        let [low, high] = if is_rounded { [low.floor(), high.ceil()] } else { [low, high] };
        rope.ramp = [low.max(0.0), high.min(rope.dims as f32 - 1.0)];
        rope.magnitude *= 1.0 + 0.1 * rope.scale.recip().ln();
    }
    if mode == VISION {
        // Here ggml counts pairs, not values.
        (rope.dims, rope.base) = (rope.dims.saturating_mul(2), rope.base * rope.base);
    }
    let sections = Sections { pairs: [11, 12, 13, 14].map(|word| reader.word(word)), interleaved: mode == IMROPE };
    let offset = reader.word(15) as usize;
    Ok(composed(move |e, inputs, output| {
        let (mut inputs, [len, _, tokens, _]) = (inputs.to_vec(), output.shape());
        if offset + rope.dims as usize > len {
            return Err(declined("it turns more values than a row has"));
        }
        if mode == VISION || is_inverse {
            let restarts = (mode == VISION).then_some(sections);
            let factors = divisors(e, rope, restarts, is_inverse, inputs.get(2))?;
            inputs.splice(2.., [factors]);
        }
        if offset > 0 {
            e.copy(inputs[0].slice(0, 0..offset)?, output.slice(0, 0..offset)?)?;
            inputs[0] = inputs[0].slice(0, offset..len)?;
        }
        let output = output.slice(0, offset..len)?;
        if mode & MROPE == 0 {
            return e.apply_into(Op::Rope(rope), &inputs, output);
        }
        inputs[1] = inputs[1].reshape(&[tokens, 4])?;
        if e.is_ollama && sections.interleaved && (0..rope.dims as usize / 2).any(|pair| sections.position(pair) == 3) {
            // There, the pairs that are left over take the first position, not the last.
            let positions = e.reserve(DType::I32, &[tokens, 4])?;
            e.apply_into(Op::Concat { axis: 1 }, &[inputs[1].slice(1, 0..3)?, inputs[1].entry(1, 0)?], positions)?;
            inputs[1] = positions;
        }
        e.apply_into(Op::MultiRope(rope, sections), &inputs, output)
    }))
}

/// Factors that turn the other way, or make each section start again from the highest frequency, times any given ones.
fn divisors(
    e: &mut Expansion,
    rope: Rope,
    restarts: Option<Sections>,
    is_inverse: bool,
    given: Option<&Operand>,
) -> Result<Operand> {
    let (pairs, plain, mut started) = (rope.dims as usize / 2, Rope::new(rope.dims, true, rope.base), [0; 4]);
    let factor = |pair: usize| {
        let Some(sections) = restarts else { return 1.0 };
        let start = |section: usize| sections.pairs[..section].iter().map(|&count| count as usize).sum::<usize>();
        // After an empty section, ggml restarts only that one.
        if let Some(section) = (0..4).find(|&section| pair % start(4).max(1) == start(section)) {
            started[section] = pair;
        }
        plain.frequency(started[sections.position(pair)])
    };
    let values: Vec<f32> = (0..pairs).map(factor).map(|factor| if is_inverse { -factor } else { factor }).collect();
    let factors = e.constant(DType::F32, &values, &[pairs])?;
    given.map_or(Ok(factors), |given| {
        e.apply(Op::Binary(Binary::Mul), &[factors, given.slice(0, 0..pairs)?], factors.shape())
    })
}
