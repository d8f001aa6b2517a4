//! Formats that store each run of eight values as one or two indices into a fixed grid, plus signs.
//!
//! A span's points are looked up as packed level numbers, so that one byte covers four values. Each step then shifts
//! one of the four out of every byte, which gives the [transposed](super::Format::TRANSPOSED) order.

use axletree_core::DType;

use super::lookup::{Codebook, Tables, transpose_bytes};
use super::{Block, Shared, nibble_in_each_byte, plane, swap_middle};
use crate::isa::{Floats, Ints, Isa};

const IQ2_CODES: [i8; 16] = signed_codes([8, 25, 43, 0, 0, 0, 0, 0], 64);
const IQ3_XXS_CODES: [i8; 16] = signed_codes([4, 12, 20, 28, 36, 44, 52, 62], 64);
const IQ3_S_CODES: [i8; 16] = signed_codes([1, 3, 5, 7, 9, 11, 13, 15], 16);

/// The code of each level, and from index 8 on that of its negative.
const fn signed_codes(levels: [i8; 8], offset: i8) -> [i8; 16] {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 8 {
        (codes[index], codes[8 + index]) = (offset + levels[index], offset - levels[index]);
        index += 1;
    }
    codes
}

macro_rules! codebook {
    ($dtype:ident) => {{
        const POINTS: &[u16] = axletree_quant::codebook(DType::$dtype);
        static TABLES: Tables<{ POINTS.len() }, { 2 * POINTS.len() + 1 }> = Tables::of(POINTS);
        TABLES.codebook()
    }};
}

/// Gives a byte to each of the four fields of `width` bits at the bottom of a lane.
#[inline(always)]
unsafe fn spread<I: Ints>(fields: I, width: usize) -> I {
    let (two, one) = ((1 << (2 * width)) - 1, ((1 << width) - 1) * 0x0001_0001);
    let pairs = fields & I::splat(two) | fields.shl(16 - 2 * width) & I::splat(two << 16);
    pairs & I::splat(one) | pairs.shl(8 - width) & I::splat(one << 8)
}

/// Seven signs of a byte are stored. The eighth makes the count of negative values even.
#[inline(always)]
unsafe fn with_eighth_sign<I: Ints>(seven: I) -> I {
    const ODD: i8 = i8::MIN;
    let parities = I::table(&[0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0]);
    seven | parities.shuffle(plane(seven ^ seven.shr(4), 4, 0, 0))
}

/// Puts bits `LOW` and `HIGH` of each byte of `signs` at the top of that byte's two nibbles of level numbers.
#[inline(always)]
unsafe fn with_signs<I: Ints, const LOW: usize, const HIGH: usize>(levels: I, signs: I) -> I {
    let tops = const {
        let (mut tops, mut signs) = ([0; 16], 0);
        while signs < 16 {
            tops[signs] = ((signs >> LOW & 1) << 3 | (signs >> HIGH & 1) << 7) as i8;
            signs += 1;
        }
        tops
    };
    levels | I::table(&tops).shuffle(plane(signs, 4, 0, 0))
}

/// For each half of a span, the nibbles of steps 0 and 2 and those of steps 1 and 3. The indices of the points, and the
/// signs, came after [`swap_middle`].
#[inline(always)]
unsafe fn iq2_nibbles<S: Isa>([points, _]: [[S::I; 2]; 2], signs: S::I) -> Shared<S> {
    let (points, signs, mask) = (transpose_bytes(points), nibble_in_each_byte(signs), S::I::splat(0x3333_3333));
    let mut nibbles = [points; 2];
    for half in 0..2 {
        let (even, odd) = (points[half] & mask, points[half].shr(2) & mask);
        nibbles[half] = [with_signs::<_, 0, 2>(even, signs[half]), with_signs::<_, 1, 3>(odd, signs[half])];
    }
    nibbles
}

/// Step `step` of a span, which has eight.
#[inline(always)]
unsafe fn iq2_codes<S: Isa>(nibbles: &Shared<S>, step: usize) -> S::I {
    S::I::table(&IQ2_CODES).shuffle(plane(nibbles[step / 4][step % 2], 4, step / 2 % 2 * 4, 0))
}

/// For each half of a span, the nibbles of steps 0 and 1 and those of steps 2 and 3.
#[inline(always)]
unsafe fn iq3_nibbles<S: Isa>(mut points: [[S::I; 2]; 2], signs: S::I) -> Shared<S> {
    for ([low, high], signs) in points.iter_mut().zip(nibble_in_each_byte(swap_middle(signs))) {
        (*low, *high) = (with_signs::<_, 0, 1>(*low, signs), with_signs::<_, 2, 3>(*high, signs));
    }
    points
}

#[inline(always)]
unsafe fn iq3_codes<S: Isa>(codes: &[i8; 16], nibbles: &Shared<S>, step: usize) -> S::I {
    S::I::table(codes).shuffle(plane(nibbles[step / 4][step / 2 % 2], 4, step % 2 * 4, 0))
}

/// An IQ1 value is -1, 0 or 1, shifted up or down by an eighth. In eighths and plus 9, that is eight times its level
/// number, and 2 more if the shift is up.
#[inline(always)]
unsafe fn iq1_codes<S: Isa>([points, shifts]: &Shared<S>, step: usize) -> S::I {
    plane(points[step / 4], 2, step % 4 * 2, 3) | shifts[step / 4]
}

/// Takes a bit that is set for a shift down, and gives what the shift adds to a code, in each byte of a half.
#[inline(always)]
unsafe fn iq1_shifts<I: Ints>(bit_in_each_half: I) -> I {
    (bit_in_each_half & I::splat(0x0001_0001) ^ I::splat(0x0001_0001)).mul_halves_low(0x0202)
}

/// Every group's scale is an odd number of units.
#[inline(always)]
unsafe fn odd<S: Isa>(number: S::I) -> S::F {
    (number + number + S::I::splat(1)).to_floats()
}

/// IQ1_M's unit is spread over the top nibbles of the four 16-bit words of scales.
#[inline(always)]
unsafe fn scattered_unit<S: Isa>(block: Block<S>) -> S::F {
    let nibbles = block.word(48).shr(12) & S::I::splat(0x000f_000f) | block.word(52).shr(4) & S::I::splat(0x0f00_0f00);
    (nibbles | nibbles.shr(12)).low_f16()
}

formats! {
    block, span, lookup, points, shared, group, step, unit, min_unit;

    IQ1_S {
        fields: [(2, 1), (4, 12)],
        const OFFSET: i32 = 9,
        const LOOKUPS: usize = 1,
        units: [block.half(0) * S::F::splat(0.125); 2],
        indices: [swap_middle(block.word(2 + 4 * span)), swap_middle(spread(block.fields_from(34, 16, span), 3))],
        shared: {
            let is_down = block.bits(34, 1, 16 * span + 15);
            [transpose_bytes(points[0]), [iq1_shifts(is_down | is_down.shl(16)); 2]]
        },
        codes: iq1_codes::<S>(shared, step),
        scale: unit * odd::<S>(block.bits(34, 3, 16 * group + 12)),
    }
    IQ1_M {
        fields: [(4, 14)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 9,
        const LOOKUPS: usize = 1,
        units: [scattered_unit(block) * S::F::splat(0.125); 2],
        indices: [swap_middle(block.word(4 * span)), plane(swap_middle(spread(block.fields_from(32, 16, span), 4)), 3, 0, 0)],
        shared: {
            // The top bits of a byte's two nibbles go to the bottom of the two halves.
            let nibbles = block.bits(32, 16, 16 * span);
            let are_down = nibbles.shr(3) | nibbles.shl(9) & S::I::splat(0x0101_0000);
            [transpose_bytes(points[0]), [iq1_shifts(are_down), iq1_shifts(are_down.shr(8))]]
        },
        codes: iq1_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(48, 3, group / 4 * 16 + group % 4 * 3)),
    }
    IQ2_XXS {
        fields: [(2, 1), (4, 16)],
        const OFFSET: i32 = 64,
        const LARGE_CODES: bool = true,
        const LOOKUPS: usize = 1,
        units: [block.half(0) * S::F::splat(0.125); 2],
        indices: [swap_middle(block.word(2 + 8 * span)), S::I::splat(0)],
        shared: {
            let signs = with_eighth_sign(spread(block.word(6 + 8 * span), 7));
            iq2_nibbles::<S>(points, swap_middle(signs))
        },
        codes: iq2_codes::<S>(shared, step),
        scale: unit * odd::<S>(block.word(6 + 8 * group).shr(28)),
    }
    IQ2_XS {
        fields: [(2, 1), (4, 18)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 64,
        const LARGE_CODES: bool = true,
        const LOOKUPS: usize = 1,
        units: [block.half(0) * S::F::splat(0.125); 2],
        indices: {
            let nine_bits = S::I::splat(0x01ff_01ff);
            transpose_bytes([block.word(2 + 8 * span) & nine_bits, block.word(6 + 8 * span) & nine_bits])
        },
        shared: {
            let [_, high] = transpose_bytes([block.word(2 + 8 * span), block.word(6 + 8 * span)]);
            iq2_nibbles::<S>(points, with_eighth_sign(plane(high, 7, 1, 0)))
        },
        codes: iq2_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(66, 4, 4 * group)),
    }
    IQ2_S {
        fields: [(2, 1), (4, 20)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 64,
        const LARGE_CODES: bool = true,
        const LOOKUPS: usize = 1,
        units: [block.half(0) * S::F::splat(0.125); 2],
        indices: [swap_middle(block.word(2 + 4 * span)), swap_middle(spread(block.fields_from(66, 8, span), 2))],
        shared: iq2_nibbles::<S>(points, swap_middle(block.word(34 + 4 * span))),
        codes: iq2_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(74, 4, 4 * group)),
    }
    IQ3_XXS {
        fields: [(2, 1), (4, 24)],
        const OFFSET: i32 = 64,
        const LARGE_CODES: bool = true,
        const LOOKUPS: usize = 2,
        units: [block.half(0) * S::F::splat(0.25); 2],
        indices: [block.word(2 + 8 * span + 4 * lookup), S::I::splat(0)],
        shared: iq3_nibbles::<S>(points, with_eighth_sign(spread(block.word(66 + 4 * span), 7))),
        codes: iq3_codes::<S>(&IQ3_XXS_CODES, shared, step),
        scale: unit * odd::<S>(block.word(66 + 4 * group).shr(28)),
    }
    IQ3_S {
        fields: [(2, 1), (4, 27)],
        const OFFSET: i32 = 16,
        const LOOKUPS: usize = 2,
        units: [block.half(0); 2],
        indices: {
            // Byte `j` gets bits `j` and `4 + j` in the same places as byte 0 has bits 0 and 4.
            let ninth = block.fields_from(66, 8, span);
            let ninth = ninth & S::I::splat(0x33) | ninth.shl(14) & S::I::splat(0x0033_0000);
            [block.word(2 + 8 * span + 4 * lookup), plane(ninth | ninth.shl(7), 1, 4 * lookup, 0)]
        },
        shared: iq3_nibbles::<S>(points, block.word(74 + 4 * span)),
        codes: iq3_codes::<S>(&IQ3_S_CODES, shared, step),
        scale: unit * odd::<S>(block.bits(106, 4, 4 * group)),
    }
}
