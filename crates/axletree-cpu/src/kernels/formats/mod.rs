//! One small unpacker for each block format, over a [panel](crate::pack) of rows.

/// Declares formats. The first names are those that their expressions give to the arguments of [`Format`]'s methods.
macro_rules! formats {
    ($block:ident, $span:ident, $lookup:ident, $points:ident, $shared:ident, $group:ident, $step:ident, $unit:ident, $min_unit:ident; $($name:ident {
        fields: $fields:expr, $(const $constant:ident: $type:ty = $value:expr,)*
        units: $units:expr, $(indices: $indices:expr,)?
        $(shared: $share:expr,)? codes: $codes:expr, scale: $scale:expr, $(minimum: $minimum:expr,)?
    })*) => {$(
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(in crate::kernels) struct $name;

        #[allow(unused_variables)]
        impl super::Format for $name {
            const DTYPE: axletree_core::DType = axletree_core::DType::$name;
            const FIELDS: &[crate::pack::Field] = &$fields;
            $(const $constant: $type = $value;)*

            #[inline(always)]
            unsafe fn units<S: Isa>($block: Block<S>) -> [S::F; 2] {
                $units
            }

            $(
                const CODEBOOK: Codebook = codebook!($name);

                #[inline(always)]
                unsafe fn indices<S: Isa>($block: Block<S>, $span: usize, $lookup: usize) -> [S::I; 2] {
                    $indices
                }
            )?

            $(
                #[inline(always)]
                unsafe fn shared<S: Isa>($block: Block<S>, $span: usize, $points: [[S::I; 2]; 2]) -> super::Shared<S> {
                    $share
                }
            )?

            #[inline(always)]
            unsafe fn codes<S: Isa>($block: Block<S>, $shared: &super::Shared<S>, $group: usize, $step: usize) -> S::I {
                $codes
            }

            #[inline(always)]
            unsafe fn scale<S: Isa>($block: Block<S>, [$unit, _]: [S::F; 2], $group: usize) -> S::F {
                $scale
            }

            $(
                const HAS_MINIMUM: bool = true;

                #[inline(always)]
                unsafe fn minimum<S: Isa>($block: Block<S>, [$unit, $min_unit]: [S::F; 2], $group: usize) -> S::F {
                    $minimum
                }
            )?
        }
    )*};
}

mod codebook;
mod k_quants;
mod lookup;
mod simple;

use std::marker::PhantomData;

use axletree_core::DType;

use self::lookup::Codebook;
pub(super) use self::{
    codebook::*,
    k_quants::*,
    lookup::{LookupSlots, Lookups},
    simple::*,
};
use crate::isa::{Floats, Ints, Isa};
use crate::pack::Field;

/// Values in a span: one group of 32, or two of 16.
pub(super) const SPAN: usize = 32;

/// What a format works out once for all the steps of a span.
pub(super) type Shared<S> = [[<S as Isa>::I; 2]; 2];

/// A block format, seen as groups of values that equal `scale * (code - OFFSET) + minimum`.
///
/// For a group's sum to fit in 16-bit halves, `|code - OFFSET|` is at most 16 in groups of 32, or 32 in groups of 16.
pub(super) trait Format: 'static {
    const DTYPE: DType;
    const FIELDS: &[Field];
    /// Vectors of four codes in a group.
    const STEPS: usize = 8;
    const OFFSET: i32 = 0;
    /// Whether codes are instead full signed bytes, after [`Isa::bias_bytes`].
    const FULL_BYTES: bool = false;
    /// Whether codes, which are still below 128, are too far from the offset for sums in 16-bit halves.
    const LARGE_CODES: bool = false;
    const HAS_MINIMUM: bool = false;
    const CODEBOOK: Codebook = Codebook::NONE;
    /// Vectors of indices into the codebook in a span: at most 2.
    const LOOKUPS: usize = 0;
    /// Whether each four steps hold 16 values column by column: step `s` has values `s`, `4 + s`, `8 + s` and `12 + s`.
    const TRANSPOSED: bool = Self::LOOKUPS > 0;
    const SPANS: usize = Self::DTYPE.block_len() / SPAN;
    const SPAN_GROUPS: usize = SPAN / (4 * Self::STEPS);

    /// The block's factors for scales and for minimums.
    unsafe fn units<S: Isa>(block: Block<S>) -> [S::F; 2];

    /// Four indices into the codebook for each row, as their low bytes and their high bytes.
    unsafe fn indices<S: Isa>(_block: Block<S>, _span: usize, _lookup: usize) -> [S::I; 2] {
        unreachable!("only for formats that have a codebook")
    }

    /// Takes the points of each lookup, as their low bytes and their high bytes.
    #[inline(always)]
    unsafe fn shared<S: Isa>(_block: Block<S>, _span: usize, _points: [[S::I; 2]; 2]) -> Shared<S> {
        [[S::I::splat(0); 2]; 2]
    }

    unsafe fn codes<S: Isa>(block: Block<S>, shared: &Shared<S>, group: usize, step: usize) -> S::I;

    unsafe fn scale<S: Isa>(block: Block<S>, units: [S::F; 2], group: usize) -> S::F;

    #[inline(always)]
    unsafe fn minimum<S: Isa>(_block: Block<S>, _units: [S::F; 2], _group: usize) -> S::F {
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
        plane(self.word(at), width, from, to)
    }

    /// The `index`th field of `width` bits in the words from `at` on, in the low bits and with later fields above it.
    #[inline(always)]
    unsafe fn fields_from(self, at: usize, width: usize, index: usize) -> S::I {
        self.word(at + width * index / 32 * 4).shr(width * index % 32)
    }

    /// `width` bits, from bit `from` of the words from `at` on.
    #[inline(always)]
    unsafe fn bits(self, at: usize, width: usize, from: usize) -> S::I {
        self.fields_from(at, 1, from) & S::I::splat((1 << width) - 1)
    }

    /// The usual 16 bytes of 32 codes: low nibbles first.
    #[inline(always)]
    unsafe fn nibbles(self, at: usize, step: usize) -> S::I {
        self.plane(at + step % 4 * 4, 4, step / 4 * 4, 0)
    }
}

/// `width` bits, from bit `from` of each byte, moved to bit `to`.
#[inline(always)]
unsafe fn plane<I: Ints>(bytes: I, width: usize, from: usize, to: usize) -> I {
    let moved = if from >= to { bytes.shr(from - to) } else { bytes.shl(to - from) };
    moved & I::splat(0x0101_0101 * (((1 << width) - 1) << to))
}

/// Replaces each 4-bit code by its level, as a full byte.
#[inline(always)]
unsafe fn full_bytes<S: Isa>(codes: S::I, levels: &[i8; 16]) -> S::I {
    S::bias_bytes(S::I::table(levels)).shuffle(codes)
}

/// Exchanges the second and third bytes of each lane, so that its even bytes are the first two.
#[inline(always)]
unsafe fn swap_middle<I: Ints>(bytes: I) -> I {
    bytes.shuffle(I::table(&[0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15]))
}

/// Takes a bit for each of 32 values, after [`swap_middle`]. For each 16, gives a nibble at the bottom of each byte.
#[inline(always)]
unsafe fn nibble_in_each_byte<I: Ints>(bits: I) -> [I; 2] {
    let (first, second) = (bits & I::splat(0x00ff_00ff), bits.shr(8) & I::splat(0x00ff_00ff));
    [first | first.shl(4), second | second.shl(4)]
}
