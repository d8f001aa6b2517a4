//! AVX-512 with VNNI, and with BF16 or VBMI too.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{DotsBf16, Floats, Ints, Isa, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct F(__m512);

#[derive(Clone, Copy)]
pub(crate) struct I(__m512i);

operators!(F: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(I: Add add _mm512_add_epi32, BitAnd bitand _mm512_and_si512, BitOr bitor _mm512_or_si512, BitXor bitxor _mm512_xor_si512);

impl Floats for F {
    type Ints = I;
    intrinsics! {
        unsafe fn splat(value: f32) -> F = F(_mm512_set1_ps(value));
        unsafe fn load(from: *const f32) -> F = F(_mm512_loadu_ps(from));
        unsafe fn load_f16(from: *const u8) -> F = F(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        unsafe fn load_bf16(from: *const u8) -> F = I(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))).shl(16).as_floats();
        unsafe fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        unsafe fn store_f16(self, to: *mut u8) = _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        fn mul_add(self, factor: F, term: F) -> F = F(_mm512_fmadd_ps(self.0, factor.0, term.0));
        fn max(self, other: F) -> F = F(_mm512_max_ps(self.0, other.0));
        fn min(self, other: F) -> F = F(_mm512_min_ps(self.0, other.0));
        fn swap_pairs(self) -> F = F(_mm512_permute_ps::<0b10_11_00_01>(self.0));
        fn as_ints(self) -> I = I(_mm512_castps_si512(self.0));
        fn round(self) -> I = I(_mm512_cvtps_epi32(self.0));
        fn sum(self) -> f32 = _mm512_reduce_add_ps(self.0);
        fn sums(vectors: [F; 4]) -> [f32; 4] =
            super::avx2::sums(fold(vectors[0]), fold(vectors[1]), fold(vectors[2]), fold(vectors[3]));
        fn largest(self) -> f32 = _mm512_reduce_max_ps(self.0);
    }
}

impl Ints for I {
    type Floats = F;
    intrinsics! {
        unsafe fn splat(value: i32) -> I = I(_mm512_set1_epi32(value));
        unsafe fn load(from: *const u8) -> I = I(_mm512_loadu_si512(from.cast()));
        unsafe fn load_i8(from: *const u8) -> I = I(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        unsafe fn store(self, to: *mut u8) = _mm512_storeu_si512(to.cast(), self.0);
        unsafe fn store_i8(self, to: *mut u8) = _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(self.0));
        fn shl(self, bits: usize) -> I = I(_mm512_sllv_epi32(self.0, _mm512_set1_epi32(bits as i32)));
        fn shr(self, bits: usize) -> I = I(_mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32)));
        unsafe fn table(bytes: &[i8; 16]) -> I = I(_mm512_broadcast_i32x4(_mm_loadu_si128(bytes.as_ptr().cast())));
        fn shuffle(self, indices: I) -> I = I(_mm512_shuffle_epi8(self.0, indices.0));
        unsafe fn load_columns(first_row: *const u8, stride: usize) -> [I; 4] = {
            let (a, b) = (every_fourth_row(first_row, stride), every_fourth_row(first_row.add(stride), stride));
            let c = every_fourth_row(first_row.add(2 * stride), stride);
            let d = every_fourth_row(first_row.add(3 * stride), stride);
            let (ab, cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
            let (late_ab, late_cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
            [
                I(_mm512_unpacklo_epi64(ab, cd)),
                I(_mm512_unpackhi_epi64(ab, cd)),
                I(_mm512_unpacklo_epi64(late_ab, late_cd)),
                I(_mm512_unpackhi_epi64(late_ab, late_cd)),
            ]
        };
        fn mul_halves_low(self, factor: u16) -> I = I(_mm512_mullo_epi16(self.0, _mm512_set1_epi16(factor as i16)));
        fn mul_halves_high(self, factor: u16) -> I = I(_mm512_mulhi_epu16(self.0, _mm512_set1_epi16(factor as i16)));
        fn low_f16(self) -> F = F(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0)));
        fn pinned(self) -> I = I(pin(self.0));
        fn to_floats(self) -> F = F(_mm512_cvtepi32_ps(self.0));
        fn as_floats(self) -> F = F(_mm512_castsi512_ps(self.0));
    }
}

/// Loads 16 bytes of each. Pinning keeps the compiler from trading the cheap inserts for shuffles.
#[inline(always)]
unsafe fn every_fourth_row(first: *const u8, stride: usize) -> __m512i {
    let mut rows = _mm512_castsi128_si512(_mm_loadu_si128(first.cast()));
    rows = pin(_mm512_inserti32x4::<1>(rows, _mm_loadu_si128(first.add(4 * stride).cast())));
    rows = pin(_mm512_inserti32x4::<2>(rows, _mm_loadu_si128(first.add(8 * stride).cast())));
    pin(_mm512_inserti32x4::<3>(rows, _mm_loadu_si128(first.add(12 * stride).cast())))
}

/// Adds the upper half to the lower.
#[inline(always)]
unsafe fn fold(F(vector): F) -> __m256 {
    let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(vector)));
    _mm256_add_ps(_mm512_castps512_ps256(vector), upper)
}

#[target_feature(enable = "avx512f")]
#[inline]
fn pin(mut vector: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

pub(crate) struct Avx512Vnni;

impl Isa for Avx512Vnni {
    type F = F;
    type I = I;
    const LANES: usize = 16;
    const TILE_TOKENS: usize = 6;
    const STREAMS: usize = 1;
    const HAS_MANY_REGISTERS: bool = true;
    const BYTE_BIAS: i32 = 128;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = I(_mm512_dpbusd_epi32(sums.0, codes.0, x.0));
        fn bias_bytes(bytes: I) -> I = I(_mm512_xor_si512(bytes.0, _mm512_set1_epi8(-128)));
        unsafe fn centred_nibbles(lanes: I) -> F =
            F(_mm512_permutexvar_ps(lanes.0, _mm512_setr_ps(-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.)));
    }
}

/// Only for reading codebook formats: the tier shares its other kernels with [`Avx512Vnni`].
pub(crate) struct Avx512Vbmi;

impl Isa for Avx512Vbmi {
    type F = F;
    type I = I;
    const LANES: usize = Avx512Vnni::LANES;
    const TILE_TOKENS: usize = Avx512Vnni::TILE_TOKENS;
    const STREAMS: usize = Avx512Vnni::STREAMS;
    const HAS_MANY_REGISTERS: bool = true;
    const BYTE_BIAS: i32 = Avx512Vnni::BYTE_BIAS;
    const HAS_PERMUTE_BYTES: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = Avx512Vnni::dot_codes(sums, codes, x);
        fn bias_bytes(bytes: I) -> I = Avx512Vnni::bias_bytes(bytes);
        unsafe fn permute_bytes(table: &[u8], indices: [I; 2]) -> I = permute_bytes(table, indices);
    }
}

/// Permutes each 128 bytes of a table by the indices' low seven bits, and lets each higher bit halve the candidates.
#[inline(always)]
unsafe fn permute_bytes(table: &[u8], [I(low), I(high)]: [I; 2]) -> I {
    let (mut found, is_upper) = ([low; 8], _mm512_movepi8_mask(low));
    for (found, page) in found.iter_mut().zip(table.as_chunks::<256>().0) {
        let [a, b, c, d] = page.as_ptr().cast::<[__m512i; 4]>().read_unaligned();
        let (lower, upper) = (_mm512_permutex2var_epi8(a, low, b), _mm512_permutex2var_epi8(c, low, d));
        *found = pin(_mm512_mask_blend_epi8(is_upper, lower, upper));
    }
    for bit in 0..3 {
        let is_set = _mm512_test_epi8_mask(high, _mm512_set1_epi8(1 << bit));
        for index in 0..4 {
            if index < table.len() >> (9 + bit) {
                found[index] = _mm512_mask_blend_epi8(is_set, found[2 * index], found[2 * index + 1]);
            }
        }
    }
    I(found[0])
}

/// Only for BF16 weights: the tier shares its other kernels with [`Avx512Vnni`].
pub(crate) struct Avx512Bf16;

impl Isa for Avx512Bf16 {
    type F = F;
    type I = I;
    const LANES: usize = Avx512Vnni::LANES;
    const TILE_TOKENS: usize = Avx512Vnni::TILE_TOKENS;
    const STREAMS: usize = Avx512Vnni::STREAMS;
    const HAS_MANY_REGISTERS: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni,avx512bf16")]
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        fn dot_codes(sums: I, codes: I, x: I) -> I = Avx512Vnni::dot_codes(sums, codes, x);
    }
}

impl DotsBf16 for Avx512Bf16 {
    intrinsics! {
        unsafe fn store_bf16(values: F, to: *mut u8) = to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(values.0));
        unsafe fn dot_bf16(totals: F, weights: F, x: F) -> F =
            F(_mm512_dpbf16_ps(totals.0, transmute::<__m512, __m512bh>(weights.0), transmute::<__m512, __m512bh>(x.0)));
    }
}
