//! Blocks to `f32`. Each format multiplies in ggml's order, so results match it bit for bit.

mod codebook;
mod grids;
mod k_quants;
mod simple;

use half::{f16, slice::HalfFloatSliceExt};

use crate::{DType, Error, error::check_lengths};

/// What each 4-bit code of `IQ4_NL` and `IQ4_XS` stands for, before scaling.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the E2M1 value of each 4-bit code of `MXFP4` and `NVFP4`.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The grid that the indices of an IQ1, IQ2 or IQ3 type point into. It is empty for other types.
///
/// A point lists its coordinates' level numbers from the low bits up: eight of 2 bits, or for IQ3 four of 4 bits.
pub const fn codebook(dtype: DType) -> &'static [u16] {
    match dtype {
        DType::IQ1_S | DType::IQ1_M => &grids::IQ1,
        DType::IQ2_XXS => &grids::IQ2_XXS,
        DType::IQ2_XS => &grids::IQ2_XS,
        DType::IQ2_S => &grids::IQ2_S,
        DType::IQ3_XXS => &grids::IQ3_XXS,
        DType::IQ3_S => &grids::IQ3_S,
        _ => &[],
    }
}

/// Whether [`decode`] takes this type: every type of real values.
pub const fn can_decode(dtype: DType) -> bool {
    !dtype.is_integer()
}

/// Decodes whole blocks into exactly as many values as they hold.
pub fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) -> Result<(), Error> {
    check_lengths(dtype, values.len(), bytes.len())?;
    match dtype {
        DType::I32 | DType::I64 => return Err(Error::unsupported(dtype)),
        DType::F32 => blocks(bytes, values, |raw, [value]| *value = f32::from_le_bytes(*raw)),
        DType::F16 => halves(bytes, values),
        DType::BF16 => {
            blocks(bytes, values, |raw, [value]| *value = f32::from_bits(u32::from(u16::from_le_bytes(*raw)) << 16))
        }
        DType::F8_E4M3 => blocks(bytes, values, simple::f8_e4m3),
        DType::Q1_0 => blocks(bytes, values, simple::q1_0),
        DType::Q2_0 => blocks(bytes, values, simple::q2_0),
        DType::Q4_0 => blocks(bytes, values, simple::q4_0),
        DType::Q4_1 => blocks(bytes, values, simple::q4_1),
        DType::Q5_0 => blocks(bytes, values, simple::q5_0),
        DType::Q5_1 => blocks(bytes, values, simple::q5_1),
        DType::Q8_0 => blocks(bytes, values, simple::q8_0),
        DType::IQ4_NL => blocks(bytes, values, simple::iq4_nl),
        DType::MXFP4 => blocks(bytes, values, simple::mxfp4),
        DType::NVFP4 => blocks(bytes, values, simple::nvfp4),
        DType::TQ1_0 => blocks(bytes, values, simple::tq1_0),
        DType::TQ2_0 => blocks(bytes, values, simple::tq2_0),
        DType::Q2_K => blocks(bytes, values, k_quants::q2_k),
        DType::Q3_K => blocks(bytes, values, k_quants::q3_k),
        DType::Q4_K => blocks(bytes, values, k_quants::q4_k),
        DType::Q5_K => blocks(bytes, values, k_quants::q5_k),
        DType::Q6_K => blocks(bytes, values, k_quants::q6_k),
        DType::IQ4_XS => blocks(bytes, values, k_quants::iq4_xs),
        DType::IQ1_S => blocks(bytes, values, codebook::iq1_s),
        DType::IQ1_M => blocks(bytes, values, codebook::iq1_m),
        DType::IQ2_XXS => blocks(bytes, values, codebook::iq2_xxs),
        DType::IQ2_XS => blocks(bytes, values, codebook::iq2_xs),
        DType::IQ2_S => blocks(bytes, values, codebook::iq2_s),
        DType::IQ3_XXS => blocks(bytes, values, codebook::iq3_xxs),
        DType::IQ3_S => blocks(bytes, values, codebook::iq3_s),
    }
    Ok(())
}

fn blocks<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode_block: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    for (block, out) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode_block(block, out);
    }
}

/// Goes through an aligned copy, because only the slice conversion uses vector instructions.
fn halves(bytes: &[u8], values: &mut [f32]) {
    let mut aligned = [f16::ZERO; 128];
    for (raw, out) in bytes.chunks(size_of_val(&aligned)).zip(values.chunks_mut(aligned.len())) {
        let aligned = &mut aligned[..out.len()];
        bytemuck::cast_slice_mut(aligned).copy_from_slice(raw);
        aligned.convert_to_f32_slice(out);
    }
}

#[inline]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from(u16_at(block, at)) | u32::from(u16_at(block, at + 2)) << 16
}

#[inline]
fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}

/// The `index`th field of `width` bits in `word`, counting from the low end.
#[inline]
fn field(word: impl Into<u32>, width: usize, index: usize) -> u8 {
    (word.into() >> (width * index) & ((1 << width) - 1)) as u8
}

/// The `index`th nibble of `bytes`, low nibble first.
#[inline]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    field(bytes[index / 2], 4, index % 2)
}

#[inline]
fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    for (i, out) in out.iter_mut().enumerate() {
        *out = value(i);
    }
}

/// Unpacks the usual layout of 4-bit codes: the low nibbles are the first half of the values, the high ones the second.
#[inline]
fn split_nibbles(packed: &[u8], out: &mut [f32], value: impl Fn(usize, u8) -> f32) {
    let (low, high) = out.split_at_mut(packed.len());
    fill(low, |i| value(i, packed[i] & 15));
    fill(high, |i| value(i + packed.len(), packed[i] >> 4));
}

#[inline]
fn scaled_levels(packed: &[u8], out: &mut [f32], scale: f32, levels: &[i8; 16]) {
    split_nibbles(packed, out, |_, code| scale * f32::from(levels[usize::from(code)]));
}
