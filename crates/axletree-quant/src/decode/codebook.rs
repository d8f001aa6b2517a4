//! Formats that store each run of eight values as one or two indices into a fixed grid, plus signs.

use half::f16;

use super::{field, grids, half_at, nibble, u16_at, u32_at};

const IQ2_LEVELS: [f32; 4] = [8.0, 25.0, 43.0, 0.0];
const IQ3_XXS_LEVELS: [f32; 8] = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0];
const IQ3_S_LEVELS: [f32; 8] = [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0];
const IQ1_SHIFT: f32 = 0.125;

fn runs(out: &mut [f32; 256]) -> impl Iterator<Item = (usize, &mut [f32; 8])> {
    out.as_chunks_mut().0.iter_mut().enumerate()
}

/// Seven signs are stored; the eighth makes the count of negative values even.
fn even_signs(seven: u8) -> u8 {
    seven | (seven.count_ones() as u8) << 7
}

fn index(low: u8, high: u8) -> usize {
    usize::from(low) | usize::from(high) << 8
}

#[inline]
fn signed_run(out: &mut [f32; 8], scale: f32, signs: u8, magnitude: impl Fn(usize) -> f32) {
    for (i, value) in out.iter_mut().enumerate() {
        *value = f32::from_bits((scale * magnitude(i)).to_bits() ^ u32::from(field(signs, 1, i)) << 31);
    }
}

#[inline]
fn iq2_run(out: &mut [f32; 8], unit: f32, scale: u8, signs: u8, point: u16) {
    signed_run(out, unit * (0.5 + f32::from(scale)) * 0.25, signs, |i| IQ2_LEVELS[usize::from(field(point, 2, i))]);
}

#[inline]
fn iq3_run(out: &mut [f32; 8], scale: f32, signs: u8, points: [u16; 2], levels: &[f32; 8]) {
    signed_run(out, scale, signs, |i| levels[usize::from(field(points[i / 4], 4, i % 4) & 7)]);
}

#[inline]
fn iq1_run(out: &mut [f32; 8], unit: f32, scale: u8, shift_down: bool, point: u16) {
    let (scale, shift) = (unit * f32::from(2 * scale + 1), if shift_down { -IQ1_SHIFT } else { IQ1_SHIFT });
    for (i, value) in out.iter_mut().enumerate() {
        *value = scale * (f32::from(field(point, 2, i)) - 1.0 + shift);
    }
}

pub(super) fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let group = &block[2 + run / 4 * 8..];
        let (point, word) = (grids::IQ2_XXS[usize::from(group[run % 4])], u32_at(group, 4));
        iq2_run(out, unit, field(word, 4, 7), even_signs(field(word, 7, run % 4)), point);
    }
}

pub(super) fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let word = u16_at(block, 2 + 2 * run);
        let point = grids::IQ2_XS[usize::from(word & 511)];
        iq2_run(out, unit, nibble(&block[66..], run / 2), even_signs((word >> 9) as u8), point);
    }
}

pub(super) fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let point = grids::IQ2_S[index(block[2 + run], field(block[66 + run / 4], 2, run % 4))];
        iq2_run(out, unit, nibble(&block[74..], run / 2), block[34 + run], point);
    }
}

pub(super) fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let word = u32_at(block, 66 + run / 4 * 4);
        let scale = unit * (0.5 + f32::from(field(word, 4, 7))) * 0.5;
        let points = [0, 1].map(|half| grids::IQ3_XXS[usize::from(block[2 + 2 * run + half])]);
        iq3_run(out, scale, even_signs(field(word, 7, run % 4)), points, &IQ3_XXS_LEVELS);
    }
}

pub(super) fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let scale = unit * f32::from(2 * nibble(&block[106..], run / 4) + 1);
        let points =
            [2 * run, 2 * run + 1].map(|n| grids::IQ3_S[index(block[2 + n], field(block[66 + n / 8], 1, n % 8))]);
        iq3_run(out, scale, block[74 + run], points, &IQ3_S_LEVELS);
    }
}

pub(super) fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (run, out) in runs(out) {
        let word = u16_at(block, 34 + run / 4 * 2);
        let point = grids::IQ1[index(block[2 + run], field(word, 3, run % 4))];
        iq1_run(out, unit, field(word, 3, 4), word >> 15 == 1, point);
    }
}

pub(super) fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    // The unit is spread over the top nibbles of the four words of scales.
    let words = [48, 50, 52, 54].map(|at| u16_at(block, at));
    let unit = f16::from_bits(words.iter().rfold(0, |bits, word| bits << 4 | word >> 12)).to_f32();
    for (run, out) in runs(out) {
        let extra = nibble(&block[32..], run);
        let point = grids::IQ1[index(block[run], extra & 7)];
        iq1_run(out, unit, field(words[run / 8], 3, run / 2 % 4), extra >> 3 == 1, point);
    }
}
