//! `f32` to blocks, rounding as ggml's reference quantizers do.

use half::{f16, slice::HalfFloatSliceExt};

use crate::{DType, Error, IQ4_LEVELS, error::check_lengths};

type Encoder = fn(&[f32], &mut [u8]);

/// Whether [`encode`] takes this type: F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
pub fn can_encode(dtype: DType) -> bool {
    encoder(dtype).is_some()
}

/// Encodes whole blocks of values into exactly the bytes they take.
///
/// A block holding an infinity or NaN, or too large for its F16 scale, decodes to values that are not finite.
pub fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) -> Result<(), Error> {
    let encoder = encoder(dtype).ok_or(Error::unsupported(dtype))?;
    check_lengths(dtype, values.len(), bytes.len())?;
    encoder(values, bytes);
    Ok(())
}

fn encoder(dtype: DType) -> Option<Encoder> {
    Some(match dtype {
        DType::F32 => |values, bytes| blocks(values, bytes, |[value], raw| *raw = value.to_le_bytes()),
        DType::F16 => halves,
        DType::BF16 => |values, bytes| blocks(values, bytes, |[value], raw| *raw = brain_half(*value).to_le_bytes()),
        DType::Q8_0 => |values, bytes| blocks(values, bytes, q8_0),
        DType::Q4_0 => |values, bytes| blocks(values, bytes, symmetric::<18, 4>),
        DType::Q5_0 => |values, bytes| blocks(values, bytes, symmetric::<22, 5>),
        DType::Q4_1 => |values, bytes| blocks(values, bytes, with_minimum::<20, 4>),
        DType::Q5_1 => |values, bytes| blocks(values, bytes, with_minimum::<24, 5>),
        DType::IQ4_NL => |values, bytes| blocks(values, bytes, iq4_nl),
        _ => return None,
    })
}

fn blocks<const BYTES: usize, const LEN: usize>(
    values: &[f32],
    bytes: &mut [u8],
    encode_block: impl Fn(&[f32; LEN], &mut [u8; BYTES]),
) {
    for (values, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
        encode_block(values, block);
    }
}

/// Goes through an aligned copy, because only the slice conversion uses vector instructions.
fn halves(values: &[f32], bytes: &mut [u8]) {
    let mut aligned = [f16::ZERO; 128];
    for (values, raw) in values.chunks(aligned.len()).zip(bytes.chunks_mut(size_of_val(&aligned))) {
        let aligned = &mut aligned[..values.len()];
        aligned.convert_from_f32_slice(values);
        raw.copy_from_slice(bytemuck::cast_slice(aligned));
    }
}

/// Rounds to nearest even. `half`'s conversion branches on the dropped bits, which makes it many times slower.
#[inline]
fn brain_half(value: f32) -> u16 {
    let bits = value.to_bits();
    ((if value.is_nan() { bits | 0x0040_0000 } else { bits + 0x7fff + (bits >> 16 & 1) }) >> 16) as u16
}

fn q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let inverse = put_scale(block, largest_magnitude(values) / 127.0);
    for (code, value) in block[2..].iter_mut().zip(values) {
        // Adding the float just under a half, then flooring, rounds ties away from zero.
        let magnitude = floor((value * inverse).abs() + 0.5f32.next_down());
        *code = if *value < 0.0 { magnitude.wrapping_neg() } else { magnitude } as u8;
    }
}

/// The first value of the largest magnitude becomes code zero, which reaches one step further than the top code.
fn symmetric<const BYTES: usize, const BITS: u32>(values: &[f32; 32], block: &mut [u8; BYTES]) {
    let middle = (1 << (BITS - 1)) as f32;
    let inverse = put_scale(block, extreme(values) / -middle);
    pack::<BITS>(values, &mut block[2..], |value| value * inverse + (middle + 0.5));
}

/// The extreme value becomes the lowest level. The scale is then fitted by least squares, in favour of large values.
fn iq4_nl(values: &[f32; 32], block: &mut [u8; 18]) {
    let extreme = extreme(values);
    if extreme.abs() < 1e-15 {
        return block.fill(0);
    }
    let inverse = 1.0 / (extreme / f32::from(IQ4_LEVELS[0]));
    let code = |value: f32| {
        let middles = IQ4_LEVELS.windows(2).map(|pair| (f32::from(pair[0]) + f32::from(pair[1])) / 2.0);
        middles.filter(|&middle| value * inverse >= middle).count()
    };
    let (mut products, mut squares) = (0.0, 0.0);
    for &value in values {
        let level = f32::from(IQ4_LEVELS[code(value)]);
        products += value * value * level * value;
        squares += value * value * level * level;
    }
    put_scale(block, products / squares);
    pack::<4>(values, &mut block[2..], |value| code(value) as f32);
}

/// The first value of the largest magnitude.
#[inline]
fn extreme(values: &[f32; 32]) -> f32 {
    let magnitude = largest_magnitude(values);
    values.iter().copied().find(|value| value.abs() == magnitude && magnitude > 0.0).unwrap_or(magnitude)
}

fn with_minimum<const BYTES: usize, const BITS: u32>(values: &[f32; 32], block: &mut [u8; BYTES]) {
    // The total order puts a NaN of either sign at one end, so it reaches the scale.
    let min = values.iter().copied().min_by(f32::total_cmp).unwrap_or_default();
    let max = values.iter().copied().max_by(f32::total_cmp).unwrap_or_default();
    let inverse = put_scale(block, (max - min) / ((1 << BITS) - 1) as f32);
    block[2..4].copy_from_slice(&f16::from_f32(min).to_le_bytes());
    pack::<BITS>(values, &mut block[4..], |value| (value - min) * inverse + 0.5);
}

/// Writes the fifth bits, if any, and then the low nibbles.
#[inline]
fn pack<const BITS: u32>(values: &[f32; 32], packed: &mut [u8], level: impl Fn(f32) -> f32) {
    let mut codes = [0; 32];
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = (floor(level(value)) as u8).min((1 << BITS) - 1);
    }
    let (fifth_bits, nibbles) = packed.split_at_mut(packed.len() - 16);
    for (byte, codes) in fifth_bits.iter_mut().zip(codes.chunks_exact(8)) {
        *byte = codes.iter().rfold(0, |bits, code| bits << 1 | code >> 4);
    }
    for (i, byte) in nibbles.iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Stores the scale and returns its inverse, taken before rounding to F16 as ggml does.
#[inline]
fn put_scale(block: &mut [u8], scale: f32) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Compares bit patterns, which vectorizes and lets a NaN through.
#[inline]
fn largest_magnitude(values: &[f32; 32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

/// The floor of a value in `0..2^22`. Unlike `f32::floor` and `as`, this vectorizes on baseline x86-64.
#[inline]
fn floor(value: f32) -> i32 {
    // The sum has no fraction bits left, so its low bits are the nearest whole number.
    const SHIFT: f32 = (1 << 23) as f32;
    let shifted = value + SHIFT;
    (shifted.to_bits() & 0x3f_ffff) as i32 - i32::from(shifted - SHIFT > value)
}
