//! Formats with one level of scales.

use axletree_quant::{FP4_LEVELS, IQ4_LEVELS};

use super::{Block, full_bytes, nibble_in_each_byte, plane, swap_middle};
use crate::isa::{Floats, Ints, Isa};

const FP4_OFFSET: i32 = 12;

#[inline(always)]
unsafe fn fp4_codes<I: Ints>(nibbles: I) -> I {
    const CODES: [i8; 16] = {
        let (mut codes, mut index) = (FP4_LEVELS, 0);
        while index < 16 {
            codes[index] += FP4_OFFSET as i8;
            index += 1;
        }
        codes
    };
    I::table(&CODES).shuffle(nibbles)
}

/// An unsigned E4M3 byte, by way of no subnormal `f32`. ggml reads the NaN pattern as zero.
#[inline(always)]
unsafe fn unsigned_e4m3<S: Isa>(byte: S::I) -> S::F {
    let if_normal = ((byte & S::I::splat(0x7f)).shl(20) + S::I::splat(120 << 23)).as_floats();
    let if_subnormal = if_normal + if_normal - S::F::splat(1.0 / 64.0);
    if_normal.min(if_subnormal) * (byte ^ S::I::splat(0x7f)).to_floats().min(S::F::splat(1.0))
}

/// A byte is a fixed-point fraction. Multiplying by a power of 3 brings one of its base-3 digits to the top.
#[inline(always)]
unsafe fn ternary_digits<I: Ints>(bytes: I, digit: usize) -> I {
    let power = [1, 3, 9, 27, 81, 0, 0, 0][digit % 8];
    let (even, odd) = (bytes.mul_halves_low(power << 8), (bytes & I::splat(!0x00ff_00ff)).mul_halves_low(power));
    even.mul_halves_high(3) | odd.mul_halves_high(3).shl(8)
}

formats! {
    block, span, lookup, points, shared, group, step, unit, min_unit;

    Q8_0 {
        fields: [(2, 1), (4, 8)],
        const FULL_BYTES: bool = true,
        units: [block.half(0); 2],
        codes: S::bias_bytes(block.word(2 + 4 * step)),
        scale: unit,
    }
    Q4_0 {
        fields: [(2, 1), (4, 4)],
        const OFFSET: i32 = 8,
        units: [block.half(0); 2],
        codes: block.nibbles(2, step),
        scale: unit,
    }
    Q4_1 {
        fields: [(2, 2), (4, 4)],
        units: [block.half(0), block.half(2)],
        codes: block.nibbles(4, step),
        scale: unit,
        minimum: min_unit,
    }
    Q5_0 {
        fields: [(2, 1), (4, 1), (4, 4)],
        const OFFSET: i32 = 16,
        units: [block.half(0); 2],
        codes: block.nibbles(6, step) | block.plane(2, 1, step, 4),
        scale: unit,
    }
    Q5_1 {
        fields: [(2, 2), (4, 1), (4, 4)],
        const OFFSET: i32 = 16,
        units: [block.half(0), block.half(2)],
        codes: block.nibbles(8, step) | block.plane(4, 1, step, 4),
        scale: unit,
        minimum: unit.mul_add(S::F::splat(16.0), min_unit),
    }
    Q2_0 {
        fields: [(2, 1), (4, 4)],
        const OFFSET: i32 = 1,
        const TRANSPOSED: bool = true,
        units: [block.half(0); 2],
        codes: block.plane(2 + 8 * group + step / 4 * 4, 2, step % 4 * 2, 0),
        scale: unit,
    }
    Q1_0 {
        fields: [(2, 1), (4, 4)],
        const OFFSET: i32 = 1,
        const TRANSPOSED: bool = true,
        units: [block.half(0); 2],
        shared: [nibble_in_each_byte(swap_middle(block.word(2 + 4 * span))); 2],
        codes: plane(shared[0][step / 4], 1, step % 4, 1),
        scale: unit,
    }
    IQ4_NL {
        fields: [(2, 1), (4, 4)],
        const FULL_BYTES: bool = true,
        units: [block.half(0); 2],
        codes: full_bytes::<S>(block.nibbles(2, step), &IQ4_LEVELS),
        scale: unit,
    }
    MXFP4 {
        fields: [(1, 1), (4, 4)],
        const OFFSET: i32 = FP4_OFFSET,
        units: [block.signed_byte(0).shl(24).shr(1).as_floats() * S::F::splat(0.5); 2],
        codes: fp4_codes(block.nibbles(1, step)),
        scale: unit,
    }
    NVFP4 {
        fields: [(4, 9)],
        const STEPS: usize = 4,
        const OFFSET: i32 = FP4_OFFSET,
        units: [S::F::splat(0.5); 2],
        codes: fp4_codes(block.plane(4 + 8 * group + step % 2 * 4, 4, step / 2 * 4, 0)),
        scale: unit * unsigned_e4m3::<S>(block.bits(0, 8, 8 * group)),
    }
    TQ1_0 {
        fields: [(4, 13), (2, 1)],
        const OFFSET: i32 = 1,
        units: [block.half(52); 2],
        codes: {
            // Runs of 32, 16 and 4 bytes each give all their first digits, then all their second ones, and so on.
            let (at, digit) = match 2 * group + step / 4 {
                0..10 => (4 * step, group),
                sixteen @ 10..15 => (32 + step % 4 * 4, sixteen - 10),
                _ => (48, step % 4),
            };
            ternary_digits(block.word(at), digit)
        },
        scale: unit,
    }
    TQ2_0 {
        fields: [(4, 16), (2, 1)],
        const OFFSET: i32 = 1,
        units: [block.half(64); 2],
        codes: block.plane(group / 4 * 32 + 4 * step, 2, group % 4 * 2, 0),
        scale: unit,
    }
}
