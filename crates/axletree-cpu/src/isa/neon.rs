//! Arm's NEON: alone, with dot products, and with 8-bit matrix products.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Floats, Ints, Isa, TileSums, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct F(float32x4_t);

#[derive(Clone, Copy)]
pub(crate) struct I(int32x4_t);

operators!(F: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
operators!(I: Add add vaddq_s32, BitAnd bitand vandq_s32, BitOr bitor vorrq_s32, BitXor bitxor veorq_s32);

impl Floats for F {
    type Ints = I;
    intrinsics! {
        unsafe fn splat(value: f32) -> F = F(vdupq_n_f32(value));
        unsafe fn load(from: *const f32) -> F = I::load(from.cast()).as_floats();
        unsafe fn load_f16(from: *const u8) -> F = F(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))));
        unsafe fn load_bf16(from: *const u8) -> F = I(vshll_n_s16::<16>(vreinterpret_s16_u8(vld1_u8(from)))).as_floats();
        unsafe fn store(self, to: *mut f32) = self.as_ints().store(to.cast());
        unsafe fn store_f16(self, to: *mut u8) = to.cast::<float16x4_t>().write_unaligned(vcvt_f16_f32(self.0));
        fn mul_add(self, factor: F, term: F) -> F = F(vfmaq_f32(term.0, self.0, factor.0));
        fn max(self, other: F) -> F = F(vmaxq_f32(self.0, other.0));
        fn min(self, other: F) -> F = F(vminq_f32(self.0, other.0));
        fn swap_pairs(self) -> F = F(vrev64q_f32(self.0));
        fn as_ints(self) -> I = I(vreinterpretq_s32_f32(self.0));
        fn round(self) -> I = I(vcvtnq_s32_f32(self.0));
        fn sum(self) -> f32 = vaddvq_f32(self.0);
        fn largest(self) -> f32 = vmaxvq_f32(self.0);
    }
}

impl Ints for I {
    type Floats = F;
    intrinsics! {
        unsafe fn splat(value: i32) -> I = I(vdupq_n_s32(value));
        unsafe fn load(from: *const u8) -> I = I(from.cast::<int32x4_t>().read_unaligned());
        unsafe fn load_i8(from: *const u8) -> I = {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            I(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        };
        unsafe fn store(self, to: *mut u8) = to.cast::<int32x4_t>().write_unaligned(self.0);
        unsafe fn store_i8(self, to: *mut u8) = {
            let halves = vmovn_s32(self.0);
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)))))
        };
        fn shl(self, bits: usize) -> I = I(vshlq_s32(self.0, vdupq_n_s32(bits as i32)));
        fn shr(self, bits: usize) -> I =
            I(vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(self.0), vdupq_n_s32(-(bits as i32)))));
        unsafe fn table(bytes: &[i8; 16]) -> I = I::load(bytes.as_ptr().cast());
        fn shuffle(self, indices: I) -> I =
            I(vreinterpretq_s32_s8(vqtbl1q_s8(vreinterpretq_s8_s32(self.0), vreinterpretq_u8_s32(indices.0))));
        unsafe fn load_columns(first_row: *const u8, stride: usize) -> [I; 4] = {
            let (I(a), I(b)) = (I::load(first_row), I::load(first_row.add(stride)));
            let (I(c), I(d)) = (I::load(first_row.add(2 * stride)), I::load(first_row.add(3 * stride)));
            let [first, third] = transpose(I(vtrn1q_s32(a, b)), I(vtrn1q_s32(c, d)));
            let [second, fourth] = transpose(I(vtrn2q_s32(a, b)), I(vtrn2q_s32(c, d)));
            [first, second, third, fourth]
        };
        fn mul_halves_low(self, factor: u16) -> I = I(vreinterpretq_s32_u16(vmulq_n_u16(vreinterpretq_u16_s32(self.0), factor)));
        fn mul_halves_high(self, factor: u16) -> I = {
            let halves = vreinterpretq_u16_s32(self.0);
            let (low, high) = (vmull_n_u16(vget_low_u16(halves), factor), vmull_high_n_u16(halves, factor));
            I(vreinterpretq_s32_u16(vuzp2q_u16(vreinterpretq_u16_u32(low), vreinterpretq_u16_u32(high))))
        };
        fn low_f16(self) -> F = F(vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(self.0))));
        fn pinned(self) -> I = {
            let mut vector = self.0;
            asm!("/* {0:v} */", inout(vreg) vector, options(nostack, preserves_flags));
            I(vector)
        };
        fn to_floats(self) -> F = F(vcvtq_f32_s32(self.0));
        fn as_floats(self) -> F = F(vreinterpretq_f32_s32(self.0));
    }
}

/// Defines `(sums, a, b) -> sums` by an instruction whose intrinsic is not in stable Rust.
macro_rules! accumulate {
    ($($name:ident $(<$lane:ident>)? needs $feature:literal = $instruction:literal;)*) => {$(
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name$(<const $lane: usize>)?(I(mut sums): I, a: I, b: I) -> I {
            // SAFETY: it touches only these registers, and the function has its feature.
            unsafe {
                asm!(
                    $instruction, inout(vreg) sums, in(vreg) a.0, in(vreg) b.0, $(const $lane,)?
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            I(sums)
        }
    )*};
}

accumulate! {
    sdot needs "dotprod" = "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b";
    sdot_by_lane<LANE> needs "dotprod" = "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]";
    smmla needs "i8mm" = "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b";
}

/// Exchanges the high half of the first vector with the low half of the second.
#[inline(always)]
unsafe fn transpose(a: I, b: I) -> [I; 2] {
    let (a, b) = (vreinterpretq_s64_s32(a.0), vreinterpretq_s64_s32(b.0));
    [I(vreinterpretq_s32_s64(vzip1q_s64(a, b))), I(vreinterpretq_s32_s64(vzip2q_s64(a, b)))]
}

/// Loads four steps of both halves of a tile's codes.
#[inline(always)]
unsafe fn four_steps(codes: &impl Fn(usize, usize) -> *const u8, first: usize) -> [[I; 4]; 2] {
    let mut vectors = [[I::splat(0); 4]; 2];
    for step in 0..4 {
        for half in 0..2 {
            vectors[half][step] = I::load(codes(first + step, half));
        }
    }
    vectors
}

pub(crate) struct Neon;

impl Isa for Neon {
    type F = F;
    type I = I;
    const LANES: usize = 4;
    const TILE_TOKENS: usize = 6;

    #[target_feature(enable = "neon")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        // Activations are never -128, so the sum of two products fits in 16 bits.
        fn dot_codes(sums: I, codes: I, x: I) -> I = {
            let (codes, x) = (vreinterpretq_s8_s32(codes.0), vreinterpretq_s8_s32(x.0));
            I(vpadalq_s16(sums.0, vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(x)), vmull_high_s8(codes, x))))
        };
    }
}

pub(crate) struct DotProd;

impl Isa for DotProd {
    type F = F;
    type I = I;
    const LANES: usize = 4;
    const TILE_TOKENS: usize = 6;
    const HAS_DOT_TILE: bool = true;

    #[target_feature(enable = "neon,dotprod")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = sdot(sums, codes, x);
    }

    /// One load serves four steps of a token, since `sdot` can broadcast any lane.
    #[inline(always)]
    unsafe fn dot_tile(
        sums: &mut TileSums<I>,
        steps: usize,
        codes: impl Fn(usize, usize) -> *const u8,
        x: impl Fn(usize) -> *const u8,
    ) {
        for step in (0..steps).step_by(4) {
            let codes = four_steps(&codes, step);
            for token in 0..Self::TILE_TOKENS {
                let x = I::load(x(token).add(4 * step));
                for half in 0..2 {
                    let [a, b, c, d] = codes[half];
                    let early = sdot_by_lane::<1>(sdot_by_lane::<0>(sums[token][half], a, x), b, x);
                    sums[token][half] = sdot_by_lane::<3>(sdot_by_lane::<2>(early, c, x), d, x).pinned();
                }
            }
        }
    }
}

/// `smmla` multiplies eight bytes of two tokens by eight bytes of two rows, into a 2 by 2 block of sums.
pub(crate) struct I8mm;

impl Isa for I8mm {
    type F = F;
    type I = I;
    const LANES: usize = 4;
    const TILE_TOKENS: usize = 8;
    const HAS_DOT_TILE: bool = true;

    #[target_feature(enable = "neon,dotprod,i8mm")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = sdot(sums, codes, x);
        // Two steps of four rows become eight bytes of rows 0 and 1, and of rows 2 and 3.
        fn arrange_steps(codes: [I; 2]) -> [I; 2] = [I(vzip1q_s32(codes[0].0, codes[1].0)), I(vzip2q_s32(codes[0].0, codes[1].0))];
    }

    #[inline(always)]
    unsafe fn dot_tile(
        sums: &mut TileSums<I>,
        steps: usize,
        codes: impl Fn(usize, usize) -> *const u8,
        x: impl Fn(usize) -> *const u8,
    ) {
        exchange_blocks(sums);
        for step in (0..steps).step_by(4) {
            let codes = four_steps(&codes, step);
            for token in (0..Self::TILE_TOKENS).step_by(2) {
                let [early, late] = transpose(I::load(x(token).add(4 * step)), I::load(x(token + 1).add(4 * step)));
                for half in 0..2 {
                    for rows in 0..2 {
                        let block = &mut sums[token + rows][half];
                        *block = smmla(smmla(*block, early, codes[half][rows]), late, codes[half][rows + 2]).pinned();
                    }
                }
            }
        }
        exchange_blocks(sums);
    }
}

/// Turns two tokens' sums for four rows into two 2 by 2 blocks, or back.
#[inline(always)]
unsafe fn exchange_blocks(sums: &mut TileSums<I>) {
    for token in (0..I8mm::TILE_TOKENS).step_by(2) {
        for half in 0..2 {
            [sums[token][half], sums[token + 1][half]] = transpose(sums[token][half], sums[token + 1][half]);
        }
    }
}
