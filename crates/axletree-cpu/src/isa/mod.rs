//! The vector operations that every kernel is written in, once for each instruction set.
//!
//! A vector can be made only by an unsafe call, whose caller promises that the CPU has the instructions and that any
//! pointer covers a whole vector. Having one is then proof enough for its safe methods.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

/// The most lanes in any tier.
pub(crate) const MAX_LANES: usize = 16;

/// The integer tile's sums: two vectors of rows for each token.
pub(crate) type TileSums<I> = [[I; 2]; 8];

/// `f32` lanes.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Ints;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn store_f16(self, to: *mut u8);
    /// `self * factor + term`
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// A NaN in `other` must come through.
    fn max(self, other: Self) -> Self;
    /// A NaN in `other` must come through.
    fn min(self, other: Self) -> Self;
    /// Exchanges lanes `2i` and `2i + 1`.
    fn swap_pairs(self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// The sum of each vector.
    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        [a.sum(), b.sum(), c.sum(), d.sum()]
    }
    /// To the nearest integer, ties to even.
    fn round(self) -> Self::Ints;
    fn as_ints(self) -> Self::Ints;
}

/// 32-bit lanes, each an integer or four bytes.
pub(crate) trait Ints:
    Copy + Add<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    type Floats;
    unsafe fn splat(value: i32) -> Self;
    unsafe fn load(from: *const u8) -> Self;
    /// One signed byte for each lane.
    unsafe fn load_i8(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);
    /// One byte from each lane, which holds a value from -128 to 127.
    unsafe fn store_i8(self, to: *mut u8);
    fn shl(self, bits: usize) -> Self;
    /// Shifts in zeros.
    fn shr(self, bits: usize) -> Self;
    /// The same 16 bytes in each quarter, half or whole of a vector.
    unsafe fn table(bytes: &[i8; 16]) -> Self;
    /// Replaces each index, a byte below 16, by that one of the 16 bytes of `self` that lie around it.
    fn shuffle(self, indices: Self) -> Self;
    /// Transposes 16 bytes of one row for each lane: vector `i` holds every row's `i`th four bytes.
    unsafe fn load_columns(first_row: *const u8, stride: usize) -> [Self; 4];
    /// The low 16 bits of each unsigned 16-bit half's product.
    fn mul_halves_low(self, factor: u16) -> Self;
    /// The high 16 bits of each unsigned 16-bit half's product.
    fn mul_halves_high(self, factor: u16) -> Self;
    /// Converts the F16 in the low half of each lane.
    fn low_f16(self) -> Self::Floats;
    fn to_floats(self) -> Self::Floats;
    fn as_floats(self) -> Self::Floats;

    /// Makes the compiler compute the value here, before any later load. Left to itself, it reorders an unrolled
    /// kernel until the registers spill.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }
}

/// [`Ints::pinned`] for floats.
#[inline(always)]
pub(crate) fn pinned<S: Isa>(floats: S::F) -> S::F {
    floats.as_ints().pinned().as_floats()
}

/// An instruction tier.
///
/// In the integer products each lane is a weight row, and `x` holds the same four signed activations in every lane.
pub(crate) trait Isa: 'static {
    type F: Floats<Ints = Self::I>;
    type I: Ints<Floats = Self::F>;
    const LANES: usize;
    /// Tokens in the integer tile, which is two vectors of rows wide. At most 8.
    const TILE_TOKENS: usize;
    /// Distant places that each thread reads weights from at once: 1 or 4. Zen 3 is fastest with four, and Zen 5
    /// with one.
    const STREAMS: usize = 4;
    /// Whether 24 vectors of sums fit in the registers beside their operands.
    const HAS_MANY_REGISTERS: bool = false;
    /// What [`Isa::bias_bytes`] adds to each weight.
    const BYTE_BIAS: i32 = 0;
    /// Whether [`Isa::dot_codes`] sums into two 16-bit halves of each lane.
    const SUMS_IN_HALVES: bool = false;
    /// Whether batches of full bytes are faster as 16-bit values, through [`Isa::widen_bytes`] and [`Isa::dot_wide`].
    const WIDENS_BYTES: bool = false;
    /// Whether batches go through [`Isa::arrange_steps`] and [`Isa::dot_tile`].
    const HAS_DOT_TILE: bool = false;
    /// Whether codebooks are read through [`Isa::permute_bytes`].
    const HAS_PERMUTE_BYTES: bool = false;
    /// Whether a block's groups are worth unrolling for a single token.
    const UNROLLS: bool = true;

    /// Runs an always-inlined `kernel` with this tier's instructions enabled.
    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R;

    /// Adds the products of unsigned codes below 128.
    fn dot_codes(sums: Self::I, codes: Self::I, x: Self::I) -> Self::I;

    /// [`Isa::dot_codes`] for two vectors of rows.
    #[inline(always)]
    fn dot_code_pair(sums: [Self::I; 2], codes: [Self::I; 2], x: Self::I) -> [Self::I; 2] {
        [Self::dot_codes(sums[0], codes[0], x).pinned(), Self::dot_codes(sums[1], codes[1], x)]
    }

    /// Turns the sums of [`Isa::dot_codes`] into one integer for each lane.
    #[inline(always)]
    fn finish_codes(sums: Self::I) -> Self::I {
        sums
    }

    /// [`Isa::dot_codes`] into whole lanes, for codes whose sums would outgrow 16 bits.
    #[inline(always)]
    fn dot_large_codes(sums: Self::I, codes: Self::I, x: Self::I) -> Self::I {
        Self::dot_codes(sums, codes, x)
    }

    /// Readies signed bytes for [`Isa::dot_bytes`].
    #[inline(always)]
    fn bias_bytes(bytes: Self::I) -> Self::I {
        bytes
    }

    /// Adds the products of full bytes.
    #[inline(always)]
    fn dot_bytes(sums: Self::I, bytes: Self::I, x: Self::I) -> Self::I {
        Self::dot_codes(sums, bytes, x)
    }

    /// The even and the odd signed bytes as 16-bit values.
    fn widen_bytes(_bytes: Self::I) -> [Self::I; 2] {
        unreachable!("only for tiers that widen bytes")
    }

    /// Adds the products of 16-bit values, for two vectors of rows.
    fn dot_wide(_sums: [Self::I; 2], _values: [Self::I; 2], _x: Self::I) -> [Self::I; 2] {
        unreachable!("only for tiers that widen bytes")
    }

    /// Readies the codes of an even step and the next for [`Isa::dot_tile`].
    #[inline(always)]
    fn arrange_steps(codes: [Self::I; 2]) -> [Self::I; 2] {
        codes
    }

    /// Adds a whole tile's products for one group, whose `steps` are a multiple of 4. `codes(step, half)` points to a
    /// vector of codes or full bytes, and `x(token)` to the token's activations.
    unsafe fn dot_tile(
        _sums: &mut TileSums<Self::I>,
        _steps: usize,
        _codes: impl Fn(usize, usize) -> *const u8,
        _x: impl Fn(usize) -> *const u8,
    ) {
        unreachable!("only for tiers that have it")
    }

    /// The low four bits of each lane, less 8.
    #[inline(always)]
    unsafe fn centred_nibbles(lanes: Self::I) -> Self::F {
        ((lanes & Self::I::splat(15)) + Self::I::splat(-8)).to_floats()
    }

    /// Looks each byte up in a table of 256 to 2048 bytes. The indices are given as their low and their high bytes.
    unsafe fn permute_bytes(_table: &[u8], _indices: [Self::I; 2]) -> Self::I {
        unreachable!("only for tiers that have it")
    }

    /// Asks for a cache line, at any address.
    #[inline(always)]
    fn prefetch(address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults, and every AArch64 CPU has it.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        let _ = address;
    }
}

/// A tier that multiplies BF16 values two to a lane. It takes subnormal values for zero.
pub(crate) trait DotsBf16: Isa {
    /// Rounds to nearest, ties to even.
    unsafe fn store_bf16(values: Self::F, to: *mut u8);
    /// Adds both products of each lane's pairs.
    unsafe fn dot_bf16(totals: Self::F, weights: Self::F, x: Self::F) -> Self::F;
}

/// Implements operators on a vector newtype, each by one intrinsic.
#[allow(unused_macros)]
macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = $vector;

            #[inline(always)]
            fn $method(self, other: $vector) -> $vector {
                // SAFETY: a vector exists only on a CPU that has its instructions.
                $vector(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

/// Defines always-inlined methods whose bodies are intrinsics.
#[allow(unused_macros)]
macro_rules! intrinsics {
    ($($($word:ident)+ ($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($word)+($($parameters)*) $(-> $result)? {
            // SAFETY: the caller, or a vector that exists, vouches for the CPU; the caller vouches for pointers.
            unsafe { $body }
        }
    )*};
}

#[allow(unused_imports)]
use {intrinsics, operators};
