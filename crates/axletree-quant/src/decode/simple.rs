//! Formats with one level of scales.

use super::{FP4_LEVELS, IQ4_LEVELS, field, fill, half_at, scaled_levels, split_nibbles, u32_at};

pub(super) fn q1_0(block: &[u8; 18], out: &mut [f32; 128]) {
    let scale = half_at(block, 0);
    fill(out, |i| if field(block[2 + i / 8], 1, i % 8) == 1 { scale } else { -scale });
}

pub(super) fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = half_at(block, 0);
    fill(out, |i| scale * f32::from(field(block[2 + i / 4], 2, i % 4) as i8 - 1));
}

pub(super) fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    split_nibbles(&block[2..], out, |_, code| scale * f32::from(code as i8 - 8));
}

pub(super) fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, min) = (half_at(block, 0), half_at(block, 2));
    split_nibbles(&block[4..], out, |_, code| scale * f32::from(code) + min);
}

pub(super) fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let (scale, fifth_bits) = (half_at(block, 0), u32_at(block, 2));
    split_nibbles(&block[6..], out, |i, low| scale * f32::from((low | field(fifth_bits, 1, i) << 4) as i8 - 16));
}

pub(super) fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, min, fifth_bits) = (half_at(block, 0), half_at(block, 2), u32_at(block, 4));
    split_nibbles(&block[8..], out, |i, low| scale * f32::from(low | field(fifth_bits, 1, i) << 4) + min);
}

pub(super) fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (value, &code) in out.iter_mut().zip(&block[2..]) {
        *value = scale * f32::from(code as i8);
    }
}

pub(super) fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    scaled_levels(&block[2..], out, half_at(block, 0), &IQ4_LEVELS);
}

pub(super) fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    // 2^(exponent - 128): half the E8M0 scale, since the levels are doubled. The two smallest are subnormal.
    let exponent = u32::from(block[0]);
    let scale = f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 });
    scaled_levels(&block[1..], out, scale, &FP4_LEVELS);
}

pub(super) fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    for (group, out) in out.chunks_exact_mut(16).enumerate() {
        scaled_levels(&block[4 + 8 * group..][..8], out, 0.5 * unsigned_e4m3(block[group]), &FP4_LEVELS);
    }
}

pub(super) fn f8_e4m3(&[byte]: &[u8; 1], [value]: &mut [f32; 1]) {
    let magnitude = if byte & 0x7f == 0x7f { f32::NAN } else { unsigned_e4m3(byte) };
    *value = f32::from_bits(magnitude.to_bits() | u32::from(byte >> 7) << 31);
}

/// ggml reads the NaN pattern as zero.
fn unsigned_e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (u32::from(byte >> 3 & 15), u32::from(byte & 7));
    match (byte, exponent) {
        (0x7f, _) => 0.0,
        (_, 0) => mantissa as f32 / 512.0,
        _ => f32::from_bits((exponent + 120) << 23 | mantissa << 20),
    }
}

/// A byte is a fixed-point fraction whose base-3 digits are the codes; tripling shifts the next digit to the top.
pub(super) fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = half_at(block, 52);
    let mut values = out.iter_mut();
    for (packed, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for power in &[1, 3, 9, 27, 81][..digits] {
            for (byte, value) in packed.iter().zip(&mut values) {
                *value = scale * f32::from(((i16::from(byte.wrapping_mul(*power)) * 3) >> 8) - 1);
            }
        }
    }
}

pub(super) fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = half_at(block, 64);
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        for (value, &byte) in out.iter_mut().zip(&block[group / 4 * 32..]) {
            *value = scale * f32::from(field(byte, 2, group % 4) as i8 - 1);
        }
    }
}
