//! One small unpacker for each block format, over a [panel](crate::pack) of rows.

use std::marker::PhantomData;

use axletree_core::DType;
use axletree_quant::{FP4_LEVELS, IQ4_LEVELS};

use crate::isa::{Floats, Ints, Isa};
use crate::pack::Field;

/// A block format, seen as groups of values that equal `scale * (code - OFFSET) + minimum`.
///
/// For a group's sum to fit in 16-bit halves, `|code - OFFSET|` is at most 16 in groups of 32, or 32 in groups of 16.
pub(super) trait Format: 'static {
    const DTYPE: DType;
    const FIELDS: &[Field];
    /// Vectors of four codes in a group.
    const STEPS: usize = 8;
    const OFFSET: i32 = 0;
    /// Whether codes are instead full signed bytes.
    const FULL_BYTES: bool = false;
    const HAS_MINIMUM: bool = false;
    const GROUPS: usize = Self::DTYPE.block_len() / (4 * Self::STEPS);

    unsafe fn codes<S: Isa>(block: Block<S>, group: usize, step: usize) -> S::I;

    unsafe fn scale<S: Isa>(block: Block<S>, group: usize) -> S::F;

    #[inline(always)]
    unsafe fn minimum<S: Isa>(_block: Block<S>, _group: usize) -> S::F {
        S::F::splat(0.0)
    }
}

/// One block of each row of a panel. Offsets are those of the ordinary block.
pub(super) struct Block<S>(*const u8, PhantomData<S>);

impl<S> Clone for Block<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Block<S> {}

impl<S: Isa> Block<S> {
    #[inline(always)]
    pub(super) fn at(start: *const u8) -> Self {
        Block(start, PhantomData)
    }

    #[inline(always)]
    unsafe fn half(self, at: usize) -> S::F {
        S::F::load_f16(self.0.add(at * S::LANES))
    }

    #[inline(always)]
    unsafe fn signed_byte(self, at: usize) -> S::I {
        S::I::load_i8(self.0.add(at * S::LANES))
    }

    #[inline(always)]
    unsafe fn word(self, at: usize) -> S::I {
        S::I::load(self.0.add(at * S::LANES))
    }

    /// `width` bits, from bit `from` of each of four bytes, moved to bit `to`.
    #[inline(always)]
    unsafe fn plane(self, at: usize, width: usize, from: usize, to: usize) -> S::I {
        let word = self.word(at);
        let moved = if from >= to { word.shr(from - to) } else { word.shl(to - from) };
        moved & S::I::splat(0x0101_0101 * (((1 << width) - 1) << to))
    }

    /// `width` bits, from bit `from` of the single byte `at`, in a field of words that starts at a multiple of 4.
    #[inline(always)]
    unsafe fn bits(self, at: usize, width: usize, from: usize) -> S::I {
        self.word(at / 4 * 4).shr(at % 4 * 8 + from) & S::I::splat((1 << width) - 1)
    }

    /// The usual 16 bytes of 32 codes: low nibbles first.
    #[inline(always)]
    unsafe fn nibbles(self, at: usize, step: usize) -> S::I {
        self.plane(at + step % 4 * 4, 4, step / 4 * 4, 0)
    }

    /// K-quants' plane of 2-bit codes, for a group of 16.
    #[inline(always)]
    unsafe fn two_bits(self, at: usize, group: usize, step: usize, to: usize) -> S::I {
        self.plane(at + group / 8 * 32 + group % 2 * 16 + step * 4, 2, group / 2 % 4 * 2, to)
    }

    /// Q4_K's and Q5_K's scale (`which` 0) or minimum (1): a unit times six bits.
    #[inline(always)]
    unsafe fn six_bit_scale(self, group: usize, which: usize) -> S::F {
        let code = match group {
            0..4 => self.bits(4 + 4 * which + group, 6, 0),
            _ => self.bits(8 + group, 4, 4 * which) | self.bits(4 * which + group, 2, 6).shl(4),
        };
        self.half(2 * which) * code.to_floats()
    }
}

/// Declares a format. `$b`, `$g` and `$s` name the block, group and step in its expressions.
macro_rules! formats {
    ($b:ident, $g:ident, $s:ident; $($name:ident {
        fields: $fields:expr, $(const $constant:ident: $type:ty = $value:expr,)*
        codes: $codes:expr, scale: $scale:expr, $(minimum: $minimum:expr,)?
    })*) => {$(
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(super) struct $name;

        #[allow(unused_variables)]
        impl Format for $name {
            const DTYPE: DType = DType::$name;
            const FIELDS: &[Field] = &$fields;
            $(const $constant: $type = $value;)*

            #[inline(always)]
            unsafe fn codes<S: Isa>($b: Block<S>, $g: usize, $s: usize) -> S::I {
                $codes
            }

            #[inline(always)]
            unsafe fn scale<S: Isa>($b: Block<S>, $g: usize) -> S::F {
                $scale
            }

            $(
                const HAS_MINIMUM: bool = true;

                #[inline(always)]
                unsafe fn minimum<S: Isa>($b: Block<S>, $g: usize) -> S::F {
                    $minimum
                }
            )?
        }
    )*};
}

const FP4_CODES: [i8; 16] = {
    let (mut codes, mut index) = (FP4_LEVELS, 0);
    while index < 16 {
        codes[index] += MXFP4::OFFSET as i8;
        index += 1;
    }
    codes
};

formats! {
    block, group, step;

    Q8_0 {
        fields: [(2, 1), (4, 8)],
        const FULL_BYTES: bool = true,
        codes: block.word(2 + 4 * step),
        scale: block.half(0),
    }
    Q4_0 {
        fields: [(2, 1), (4, 4)],
        const OFFSET: i32 = 8,
        codes: block.nibbles(2, step),
        scale: block.half(0),
    }
    Q4_1 {
        fields: [(2, 2), (4, 4)],
        codes: block.nibbles(4, step),
        scale: block.half(0),
        minimum: block.half(2),
    }
    Q5_0 {
        fields: [(2, 1), (4, 1), (4, 4)],
        const OFFSET: i32 = 16,
        codes: block.nibbles(6, step) | block.plane(2, 1, step, 4),
        scale: block.half(0),
    }
    Q5_1 {
        fields: [(2, 2), (4, 1), (4, 4)],
        const OFFSET: i32 = 16,
        codes: block.nibbles(8, step) | block.plane(4, 1, step, 4),
        scale: block.half(0),
        minimum: block.half(0).mul_add(S::F::splat(16.0), block.half(2)),
    }
    IQ4_NL {
        fields: [(2, 1), (4, 4)],
        const FULL_BYTES: bool = true,
        codes: block.nibbles(2, step).lookup(&IQ4_LEVELS),
        scale: block.half(0),
    }
    MXFP4 {
        fields: [(1, 1), (4, 4)],
        const OFFSET: i32 = 12,
        codes: block.nibbles(1, step).lookup(&FP4_CODES),
        scale: block.signed_byte(0).shl(24).shr(1).as_floats() * S::F::splat(0.5),
    }
    Q2_K {
        fields: [(4, 20), (2, 2)],
        const STEPS: usize = 4,
        codes: block.two_bits(16, group, step, 0),
        scale: block.half(80) * block.bits(group, 4, 0).to_floats(),
        minimum: S::F::splat(0.0) - block.half(82) * block.bits(group, 4, 4).to_floats(),
    }
    Q3_K {
        fields: [(4, 27), (2, 1)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 4,
        codes: block.two_bits(32, group, step, 0) | block.plane(group % 2 * 16 + 4 * step, 1, group / 2, 2),
        scale: {
            let code = block.bits(96 + group % 8, 4, group / 8 * 4) | block.bits(104 + group % 4, 2, group / 4 * 2).shl(4);
            block.half(108) * (code + S::I::splat(-32)).to_floats()
        },
    }
    Q4_K {
        fields: [(2, 2), (4, 35)],
        codes: block.plane(16 + group / 2 * 32 + 4 * step, 4, group % 2 * 4, 0),
        scale: block.six_bit_scale(group, 0),
        minimum: S::F::splat(0.0) - block.six_bit_scale(group, 1),
    }
    Q5_K {
        fields: [(2, 2), (4, 43)],
        const OFFSET: i32 = 16,
        codes: block.plane(48 + group / 2 * 32 + 4 * step, 4, group % 2 * 4, 0) | block.plane(16 + 4 * step, 1, group, 4),
        scale: block.six_bit_scale(group, 0),
        minimum: block.six_bit_scale(group, 0) * S::F::splat(16.0) - block.six_bit_scale(group, 1),
    }
    Q6_K {
        fields: [(4, 48), (1, 16), (2, 1)],
        const STEPS: usize = 4,
        const OFFSET: i32 = 32,
        codes: block.plane(group / 8 * 64 + group % 4 * 16 + 4 * step, 4, group / 4 % 2 * 4, 0) | block.two_bits(128, group, step, 4),
        scale: block.half(208) * block.signed_byte(192 + group).to_floats(),
    }
    IQ4_XS {
        fields: [(2, 1), (1, 2), (4, 33)],
        const FULL_BYTES: bool = true,
        codes: block.nibbles(8 + 16 * group, step).lookup(&IQ4_LEVELS),
        scale: {
            let high = block.signed_byte(2 + group / 4).shr(group % 4 * 2) & S::I::splat(3);
            block.half(0) * ((block.bits(4 + group / 2, 4, group % 2 * 4) | high.shl(4)) + S::I::splat(-32)).to_floats()
        },
    }
}
