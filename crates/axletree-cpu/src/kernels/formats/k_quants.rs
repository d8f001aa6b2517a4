//! Formats of 256 values with a small integer scale for each group of 16 or 32.

use axletree_quant::IQ4_LEVELS;

use super::{Block, full_bytes};
use crate::isa::{Floats, Ints, Isa};

impl<S: Isa> Block<S> {
    /// The two F16 values of a word: the unit of scales, and that of the minimums, which are subtracted.
    #[inline(always)]
    unsafe fn both_units(self, at: usize) -> [S::F; 2] {
        [self.word(at).low_f16(), S::F::splat(0.0) - self.word(at).shr(16).low_f16()]
    }

    /// Two bits of each code in a group of 16, moved to bit `to`.
    #[inline(always)]
    unsafe fn two_bits(self, at: usize, group: usize, step: usize, to: usize) -> S::I {
        self.plane(at + group / 8 * 32 + group % 2 * 16 + step * 4, 2, group / 2 % 4 * 2, 0).shl(to)
    }

    /// Q4_K's and Q5_K's scale (`which` 0) or minimum (1), in units.
    #[inline(always)]
    unsafe fn six_bits(self, group: usize, which: usize) -> S::F {
        let (at, byte) = (4 + 4 * which, group % 4 * 8);
        match group {
            0..4 => self.bits(at, 6, byte),
            _ => self.bits(12, 4, byte + 4 * which) | self.bits(at, 2, byte + 6).shl(4),
        }
        .to_floats()
    }
}

formats! {
    block, span, lookup, points, shared, group, step, unit, min_unit;

    Q2_K {
        fields: [(4, 21)],
        const STEPS: usize = 4,
        units: block.both_units(80),
        codes: block.two_bits(16, group, step, 0),
        scale: unit * block.bits(0, 4, 8 * group).to_floats(),
        minimum: min_unit * block.bits(0, 4, 8 * group + 4).to_floats(),
    }
    Q3_K {
        fields: [(4, 27), (2, 1)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 4,
        units: [block.half(108); 2],
        codes: block.two_bits(32, group, step, 0) | block.plane(group % 2 * 16 + 4 * step, 1, group / 2, 0).shl(2),
        scale: {
            let (low, high) = (block.bits(96, 4, group % 8 * 8 + group / 8 * 4), block.bits(104, 2, group % 4 * 8 + group / 4 * 2));
            unit * ((low | high.shl(4)) + S::I::splat(-32)).to_floats()
        },
    }
    Q4_K {
        fields: [(4, 36)],
        units: block.both_units(0),
        codes: block.plane(16 + group / 2 * 32 + 4 * step, 4, group % 2 * 4, 0),
        scale: unit * block.six_bits(group, 0),
        minimum: min_unit * block.six_bits(group, 1),
    }
    Q5_K {
        fields: [(4, 44)],
        const OFFSET: i32 = 16,
        units: block.both_units(0),
        codes: block.plane(48 + group / 2 * 32 + 4 * step, 4, group % 2 * 4, 0) | block.plane(16 + 4 * step, 1, group, 0).shl(4),
        scale: unit * block.six_bits(group, 0),
        minimum: (unit * block.six_bits(group, 0)).mul_add(S::F::splat(16.0), min_unit * block.six_bits(group, 1)),
    }
    Q6_K {
        fields: [(4, 52), (2, 1)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 32,
        // A scale is read at the top of its lane, where it has its sign.
        units: [block.half(208) * S::F::splat(1.0 / (1 << 24) as f32); 2],
        codes: block.plane(group / 8 * 64 + group % 4 * 16 + 4 * step, 4, group / 4 % 2 * 4, 0) | block.two_bits(128, group, step, 4),
        scale: unit * block.fields_from(192, 8, group).shl(24).to_floats(),
    }
    IQ4_XS {
        fields: [(4, 34)],
        const FULL_BYTES: bool = true,
        units: [block.word(0).low_f16(); 2],
        codes: full_bytes::<S>(block.nibbles(8 + 16 * group, step), &IQ4_LEVELS),
        scale: unit * ((block.bits(4, 4, 4 * group) | block.bits(0, 2, 16 + 2 * group).shl(4)) + S::I::splat(-32)).to_floats(),
    }
}
