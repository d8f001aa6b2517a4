//! Formats that store each run of eight values as one or two indices into a fixed grid, plus signs.
//!
//! A span's points are looked up as packed level numbers, so that one byte covers four values. Each step then shifts
//! one of the four out of every byte, which gives the [transposed](super::Format::TRANSPOSED) order.

use axletree_core::DType;

use super::{Block, Shared, full_bytes, nibble_in_each_byte, plane, swap_middle};
use crate::isa::{Codebook, Floats, Ints, Isa, transpose_bytes};

/// Each level, and from index 8 on its negative.
const IQ2_LEVELS: [i8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0];
const IQ3_XXS_LEVELS: [i8; 16] = [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
/// The odd numbers to 15 and their negatives, plus 16.
const IQ3_S_CODES: [i8; 16] = [17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1];

macro_rules! codebook {
    ($dtype:ident) => {{
        const POINTS: &[u16] = axletree_quant::codebook(DType::$dtype);
        const PLANES: &Planes<{ POINTS.len() }> = &Planes::of(POINTS);
        Codebook { points: POINTS, planes: [&PLANES.0[0], &PLANES.0[1]] }
    }};
}

#[repr(align(64))]
struct Planes<const POINTS: usize>([[u8; POINTS]; 2]);

impl<const POINTS: usize> Planes<POINTS> {
    const fn of(points: &[u16]) -> Self {
        let (mut planes, mut index) = ([[0; POINTS]; 2], 0);
        while index < POINTS {
            [planes[0][index], planes[1][index]] = points[index].to_le_bytes();
            index += 1;
        }
        Planes(planes)
    }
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

/// The two 16-bit points of each half of a span. The indices come after [`swap_middle`].
#[inline(always)]
unsafe fn runs_of_eight<S: Isa>(codebook: Codebook, indices: [S::I; 2]) -> [S::I; 2] {
    transpose_bytes(S::look_up(codebook, indices))
}

/// The indices and the signs come after [`swap_middle`].
#[inline(always)]
unsafe fn iq2_span<S: Isa>(codebook: Codebook, indices: [S::I; 2], signs: S::I) -> Shared<S> {
    let points = runs_of_eight::<S>(codebook, indices);
    [points, points, nibble_in_each_byte(signs)]
}

/// Step `step` of a span, which has eight.
#[inline(always)]
unsafe fn iq2_codes<S: Isa>([points, _, signs]: &Shared<S>, step: usize) -> S::I {
    full_bytes::<S>(plane(points[step / 4], 2, step % 4 * 2, 0) | plane(signs[step / 4], 1, step % 4, 3), &IQ2_LEVELS)
}

#[inline(always)]
unsafe fn iq3_span<S: Isa>(codebook: Codebook, [first, second]: [[S::I; 2]; 2], signs: S::I) -> Shared<S> {
    [S::look_up(codebook, first), S::look_up(codebook, second), nibble_in_each_byte(swap_middle(signs))]
}

/// The level number, with the sign above it.
#[inline(always)]
unsafe fn iq3_nibbles<S: Isa>(shared: &Shared<S>, step: usize) -> S::I {
    plane(shared[step / 4][step / 2 % 2], 3, step % 2 * 4, 0) | plane(shared[2][step / 4], 1, step % 4, 3)
}

/// An IQ1 value is -1, 0 or 1, shifted up or down by an eighth. In eighths and plus 9, that is eight times its level
/// number, and 2 more if the shift is up.
#[inline(always)]
unsafe fn iq1_codes<S: Isa>([points, _, shifts]: &Shared<S>, step: usize) -> S::I {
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
    block, span, shared, group, step, unit, min_unit;

    IQ1_S {
        fields: [(2, 1), (4, 12)],
        const OFFSET: i32 = 9,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0) * S::F::splat(0.125); 2],
        shared: {
            let extra = block.bits(34, 16, 16 * span);
            let indices = [swap_middle(block.word(2 + 4 * span)), swap_middle(spread(extra, 3))];
            let points = runs_of_eight::<S>(codebook!(IQ1_S), indices);
            [points, points, [iq1_shifts(extra.shr(15) | extra.shl(1) & S::I::splat(0x0001_0000)); 2]]
        },
        codes: iq1_codes::<S>(shared, step),
        scale: unit * odd::<S>(block.bits(34, 3, 16 * group + 12)),
    }
    IQ1_M {
        fields: [(4, 14)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 9,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [scattered_unit(block) * S::F::splat(0.125); 2],
        shared: {
            let extra = swap_middle(spread(block.fields_from(32, 16, span), 4));
            let points = runs_of_eight::<S>(codebook!(IQ1_M), [swap_middle(block.word(4 * span)), plane(extra, 3, 0, 0)]);
            [points, points, [iq1_shifts(extra.shr(3)), iq1_shifts(extra.shr(11))]]
        },
        codes: iq1_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(48, 3, group / 4 * 16 + group % 4 * 3)),
    }
    IQ2_XXS {
        fields: [(2, 1), (4, 16)],
        const FULL_BYTES: bool = true,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0) * S::F::splat(0.125); 2],
        shared: {
            let signs = swap_middle(with_eighth_sign(spread(block.word(6 + 8 * span), 7)));
            iq2_span::<S>(codebook!(IQ2_XXS), [swap_middle(block.word(2 + 8 * span)), S::I::splat(0)], signs)
        },
        codes: iq2_codes::<S>(shared, step),
        scale: unit * odd::<S>(block.word(6 + 8 * group).shr(28)),
    }
    IQ2_XS {
        fields: [(2, 1), (4, 18)],
        const STEPS: usize = 4,
        const FULL_BYTES: bool = true,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0) * S::F::splat(0.125); 2],
        shared: {
            let [low, high] = transpose_bytes([block.word(2 + 8 * span), block.word(6 + 8 * span)]);
            iq2_span::<S>(codebook!(IQ2_XS), [low, plane(high, 1, 0, 0)], with_eighth_sign(plane(high, 7, 1, 0)))
        },
        codes: iq2_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(66, 4, 4 * group)),
    }
    IQ2_S {
        fields: [(2, 1), (4, 20)],
        const STEPS: usize = 4,
        const FULL_BYTES: bool = true,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0) * S::F::splat(0.125); 2],
        shared: {
            let indices = [swap_middle(block.word(2 + 4 * span)), swap_middle(spread(block.fields_from(66, 8, span), 2))];
            iq2_span::<S>(codebook!(IQ2_S), indices, swap_middle(block.word(34 + 4 * span)))
        },
        codes: iq2_codes::<S>(shared, group % 2 * 4 + step),
        scale: unit * odd::<S>(block.bits(74, 4, 4 * group)),
    }
    IQ3_XXS {
        fields: [(2, 1), (4, 24)],
        const FULL_BYTES: bool = true,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0) * S::F::splat(0.25); 2],
        shared: {
            let indices = [[block.word(2 + 8 * span), S::I::splat(0)], [block.word(6 + 8 * span), S::I::splat(0)]];
            iq3_span::<S>(codebook!(IQ3_XXS), indices, with_eighth_sign(spread(block.word(66 + 4 * span), 7)))
        },
        codes: full_bytes::<S>(iq3_nibbles::<S>(shared, step), &IQ3_XXS_LEVELS),
        scale: unit * odd::<S>(block.word(66 + 4 * group).shr(28)),
    }
    IQ3_S {
        fields: [(2, 1), (4, 27)],
        const OFFSET: i32 = 16,
        const TRANSPOSED: bool = true,
        const UNROLLS: bool = false,
        units: [block.half(0); 2],
        shared: {
            // Byte `j` gets bits `j` and `4 + j` in the same places as byte 0 has bits 0 and 4.
            let ninth = block.bits(66, 8, 8 * span);
            let ninth = ninth & S::I::splat(0x33) | ninth.shl(14) & S::I::splat(0x0033_0000);
            let ninth = ninth | ninth.shl(7);
            let indices = [[block.word(2 + 8 * span), plane(ninth, 1, 0, 0)], [block.word(6 + 8 * span), plane(ninth, 1, 4, 0)]];
            iq3_span::<S>(codebook!(IQ3_S), indices, block.word(74 + 4 * span))
        },
        codes: S::I::table(&IQ3_S_CODES).shuffle(iq3_nibbles::<S>(shared, step)),
        scale: unit * odd::<S>(block.bits(106, 4, 4 * group)),
    }
}
