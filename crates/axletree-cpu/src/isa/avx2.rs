//! AVX2 with FMA and F16C, and the same with AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Floats, Ints, Isa, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct F(__m256);

#[derive(Clone, Copy)]
pub(crate) struct I(__m256i);

operators!(F: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(I: Add add _mm256_add_epi32, BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256, BitXor bitxor _mm256_xor_si256);

impl Floats for F {
    type Ints = I;
    intrinsics! {
        unsafe fn splat(value: f32) -> F = F(_mm256_set1_ps(value));
        unsafe fn load(from: *const f32) -> F = F(_mm256_loadu_ps(from));
        unsafe fn load_f16(from: *const u8) -> F = F(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        unsafe fn load_bf16(from: *const u8) -> F = I(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))).shl(16).as_floats();
        unsafe fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        unsafe fn store_f16(self, to: *mut u8) = _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        fn mul_add(self, factor: F, term: F) -> F = F(_mm256_fmadd_ps(self.0, factor.0, term.0));
        fn max(self, other: F) -> F = F(_mm256_max_ps(self.0, other.0));
        fn min(self, other: F) -> F = F(_mm256_min_ps(self.0, other.0));
        fn swap_pairs(self) -> F = F(_mm256_permute_ps::<0b10_11_00_01>(self.0));
        fn as_ints(self) -> I = I(_mm256_castps_si256(self.0));
        fn round(self) -> I = I(_mm256_cvtps_epi32(self.0));
        fn sum(self) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn sums(vectors: [F; 4]) -> [f32; 4] = sums(vectors[0].0, vectors[1].0, vectors[2].0, vectors[3].0);
        fn largest(self) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
    }
}

impl Ints for I {
    type Floats = F;
    intrinsics! {
        unsafe fn splat(value: i32) -> I = I(_mm256_set1_epi32(value));
        unsafe fn load(from: *const u8) -> I = I(_mm256_loadu_si256(from.cast()));
        unsafe fn load_i8(from: *const u8) -> I = I(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        unsafe fn store(self, to: *mut u8) = _mm256_storeu_si256(to.cast(), self.0);
        unsafe fn store_i8(self, to: *mut u8) = {
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(halves, halves))
        };
        fn shl(self, bits: usize) -> I = I(_mm256_sllv_epi32(self.0, _mm256_set1_epi32(bits as i32)));
        fn shr(self, bits: usize) -> I = I(_mm256_srlv_epi32(self.0, _mm256_set1_epi32(bits as i32)));
        unsafe fn table(bytes: &[i8; 16]) -> I = I(_mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast())));
        fn shuffle(self, indices: I) -> I = I(_mm256_shuffle_epi8(self.0, indices.0));
        unsafe fn load_columns(first_row: *const u8, stride: usize) -> [I; 4] = {
            let (a, b) = (every_fourth_row(first_row, stride), every_fourth_row(first_row.add(stride), stride));
            let c = every_fourth_row(first_row.add(2 * stride), stride);
            let d = every_fourth_row(first_row.add(3 * stride), stride);
            let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let (late_ab, late_cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            [
                I(_mm256_unpacklo_epi64(ab, cd)),
                I(_mm256_unpackhi_epi64(ab, cd)),
                I(_mm256_unpacklo_epi64(late_ab, late_cd)),
                I(_mm256_unpackhi_epi64(late_ab, late_cd)),
            ]
        };
        fn mul_halves_low(self, factor: u16) -> I = I(_mm256_mullo_epi16(self.0, _mm256_set1_epi16(factor as i16)));
        fn mul_halves_high(self, factor: u16) -> I = I(_mm256_mulhi_epu16(self.0, _mm256_set1_epi16(factor as i16)));
        fn low_f16(self) -> F = {
            let halves = _mm256_and_si256(self.0, _mm256_set1_epi32(0xffff));
            F(_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))))
        };
        fn pinned(self) -> I = I(pin(self.0));
        fn to_floats(self) -> F = F(_mm256_cvtepi32_ps(self.0));
        fn as_floats(self) -> F = F(_mm256_castsi256_ps(self.0));
    }
}

/// Loads 16 bytes of each.
#[inline(always)]
unsafe fn every_fourth_row(first: *const u8, stride: usize) -> __m256i {
    pin(_mm256_loadu2_m128i(first.add(4 * stride).cast(), first.cast()))
}

/// Sums four vectors at once, by transposing as it adds.
#[inline(always)]
pub(super) unsafe fn sums(a: __m256, b: __m256, c: __m256, d: __m256) -> [f32; 4] {
    let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    let all = _mm256_add_ps(_mm256_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm256_shuffle_ps::<0b11_10_11_10>(ab, cd));
    std::mem::transmute(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
}

#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

pub(crate) struct Avx2;

impl Isa for Avx2 {
    type F = F;
    type I = I;
    const LANES: usize = 8;
    const TILE_TOKENS: usize = 4;
    const SUMS_IN_HALVES: bool = true;
    const WIDENS_BYTES: bool = true;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        // The halves may wrap on the way: once a format's offset is taken off, a group's sum fits.
        fn dot_codes(sums: I, codes: I, x: I) -> I = I(_mm256_add_epi16(sums.0, _mm256_maddubs_epi16(codes.0, x.0)));
        fn finish_codes(sums: I) -> I = I(_mm256_madd_epi16(sums.0, _mm256_set1_epi16(1)));
        fn dot_large_codes(sums: I, codes: I, x: I) -> I = sums + Self::finish_codes(I(_mm256_maddubs_epi16(codes.0, x.0)));
        // The sign moves to the activations, which are never -128, so no pair saturates.
        fn dot_bytes(sums: I, bytes: I, x: I) -> I =
            sums + Self::finish_codes(I(_mm256_maddubs_epi16(_mm256_abs_epi8(bytes.0), _mm256_sign_epi8(x.0, bytes.0))));
        fn widen_bytes(bytes: I) -> [I; 2] =
            [I(_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes.0))), I(_mm256_srai_epi16::<8>(bytes.0))];
        // In the pairs both products come before both sums, which keeps the sums off the multipliers' ports.
        fn dot_code_pair(sums: [I; 2], codes: [I; 2], x: I) -> [I; 2] = {
            let products = [pin(_mm256_maddubs_epi16(codes[0].0, x.0)), pin(_mm256_maddubs_epi16(codes[1].0, x.0))];
            [I(_mm256_add_epi16(sums[0].0, products[0])), I(_mm256_add_epi16(sums[1].0, products[1]))]
        };
        fn dot_wide(sums: [I; 2], values: [I; 2], x: I) -> [I; 2] = {
            let products = [pin(_mm256_madd_epi16(values[0].0, x.0)), pin(_mm256_madd_epi16(values[1].0, x.0))];
            [sums[0] + I(products[0]), sums[1] + I(products[1])]
        };
    }
}

pub(crate) struct AvxVnni;

impl Isa for AvxVnni {
    type F = F;
    type I = I;
    const LANES: usize = 8;
    const TILE_TOKENS: usize = 6;
    const BYTE_BIAS: i32 = 128;

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = I(_mm256_dpbusd_avx_epi32(sums.0, codes.0, x.0));
        fn bias_bytes(bytes: I) -> I = I(_mm256_xor_si256(bytes.0, _mm256_set1_epi8(-128)));
    }
}
