//! Formats of 256 values with a small integer scale for each group of 16 or 32.

use super::{IQ4_LEVELS, field, fill, half_at, nibble, scaled_levels, u16_at};

/// Reads a plane of 2-bit codes, where 32 bytes hold four runs of 32 values.
#[inline]
fn two_bits(plane: &[u8], group_of_16: usize, i: usize) -> u8 {
    field(plane[group_of_16 / 8 * 32 + group_of_16 % 2 * 16 + i], 2, group_of_16 / 2 % 4)
}

pub(super) fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale_unit, min_unit) = (half_at(block, 80), half_at(block, 82));
    for (group, out) in out.chunks_exact_mut(16).enumerate() {
        let (scale, min) = (scale_unit * f32::from(block[group] & 15), min_unit * f32::from(block[group] >> 4));
        fill(out, |i| scale * f32::from(two_bits(&block[16..], group, i)) - min);
    }
}

pub(super) fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = half_at(block, 108);
    for (group, out) in out.chunks_exact_mut(16).enumerate() {
        let code = field(block[96 + group % 8], 4, group / 8) | field(block[104 + group % 4], 2, group / 4) << 4;
        let scale = unit * f32::from(code as i8 - 32);
        fill(out, |i| {
            let third_bit = field(block[group % 2 * 16 + i], 1, group / 2);
            scale * f32::from((two_bits(&block[32..], group, i) | third_bit << 2) as i8 - 4)
        });
    }
}

/// Q4_K and Q5_K share a 16-byte header: two units, then eight 6-bit scales and eight 6-bit minimums.
#[inline]
fn with_minimums(header: &[u8], out: &mut [f32; 256], code: impl Fn(usize, usize) -> u8) {
    let (scale_unit, min_unit, packed) = (half_at(header, 0), half_at(header, 2), &header[4..16]);
    let six_bits = |group: usize, which: usize| match group {
        0..4 => packed[4 * which + group] & 63,
        _ => field(packed[group + 4], 4, which) | packed[4 * which + group - 4] >> 6 << 4,
    };
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        let (scale, min) = (scale_unit * f32::from(six_bits(group, 0)), min_unit * f32::from(six_bits(group, 1)));
        fill(out, |i| scale * f32::from(code(group, i)) - min);
    }
}

pub(super) fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    with_minimums(block, out, |group, i| field(block[16 + group / 2 * 32 + i], 4, group % 2));
}

pub(super) fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    with_minimums(block, out, |group, i| {
        field(block[48 + group / 2 * 32 + i], 4, group % 2) | field(block[16 + i], 1, group) << 4
    });
}

pub(super) fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let unit = half_at(block, 208);
    for (group, out) in out.chunks_exact_mut(16).enumerate() {
        let scale = unit * f32::from(block[192 + group] as i8);
        fill(out, |i| {
            let low = field(block[group / 8 * 64 + group % 4 * 16 + i], 4, group / 4 % 2);
            scale * f32::from((low | two_bits(&block[128..], group, i) << 4) as i8 - 32)
        });
    }
}

pub(super) fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let (unit, high_bits) = (half_at(block, 0), u16_at(block, 2));
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        let code = nibble(&block[4..], group) | field(high_bits, 2, group) << 4;
        scaled_levels(&block[8 + 16 * group..][..16], out, unit * f32::from(code as i8 - 32), &IQ4_LEVELS);
    }
}
