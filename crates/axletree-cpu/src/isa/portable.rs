//! Plain Rust, for any CPU.

use std::array::from_fn;

use half::f16;

use super::{Floats, Ints, Isa, intrinsics};

const LANES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct F([f32; LANES]);

#[derive(Clone, Copy)]
pub(crate) struct I([i32; LANES]);

macro_rules! lane_by_lane {
    ($vector:ident: $($operator:ident $method:ident $scalar:path),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = $vector;

            #[inline(always)]
            fn $method(self, other: $vector) -> $vector {
                $vector(from_fn(|i| $scalar(self.0[i], other.0[i])))
            }
        }
    )*};
}
lane_by_lane!(F: Add add f32::add, Sub sub f32::sub, Mul mul f32::mul, Div div f32::div);
lane_by_lane!(I: Add add i32::wrapping_add, BitAnd bitand i32::bitand, BitOr bitor i32::bitor, BitXor bitxor i32::bitxor);

#[inline(always)]
unsafe fn read<T>(from: *const u8) -> [T; LANES] {
    from.cast::<[T; LANES]>().read_unaligned()
}

#[inline(always)]
unsafe fn write<T>(to: *mut u8, lanes: [T; LANES]) {
    to.cast::<[T; LANES]>().write_unaligned(lanes);
}

impl Floats for F {
    type Ints = I;
    intrinsics! {
        unsafe fn splat(value: f32) -> F = F([value; LANES]);
        unsafe fn load(from: *const f32) -> F = F(read(from.cast()));
        unsafe fn load_f16(from: *const u8) -> F = I(read::<u16>(from).map(i32::from)).low_f16();
        unsafe fn load_bf16(from: *const u8) -> F = I(read::<u16>(from).map(i32::from)).shl(16).as_floats();
        unsafe fn store(self, to: *mut f32) = write(to.cast(), self.0);
        unsafe fn store_f16(self, to: *mut u8) = write(to, self.0.map(f16::from_f32_const));
        fn mul_add(self, factor: F, term: F) -> F = self * factor + term;
        fn max(self, other: F) -> F = F(from_fn(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] }));
        fn min(self, other: F) -> F = F(from_fn(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }));
        fn swap_pairs(self) -> F = F(from_fn(|i| self.0[i ^ 1]));
        fn as_ints(self) -> I = I(self.0.map(|value| value.to_bits() as i32));
        fn round(self) -> I = I(self.0.map(|value| value.round_ties_even() as i32));
        fn sum(self) -> f32 = self.0.iter().sum();
        fn largest(self) -> f32 = self.0.into_iter().fold(f32::NEG_INFINITY, f32::max);
    }
}

impl Ints for I {
    type Floats = F;
    intrinsics! {
        unsafe fn splat(value: i32) -> I = I([value; LANES]);
        unsafe fn load(from: *const u8) -> I = I(read(from));
        unsafe fn load_i8(from: *const u8) -> I = I(read::<i8>(from).map(i32::from));
        unsafe fn store(self, to: *mut u8) = write(to, self.0);
        unsafe fn store_i8(self, to: *mut u8) = write(to, self.0.map(|value| value as i8));
        fn shl(self, bits: usize) -> I = I(self.0.map(|lane| lane << bits));
        fn shr(self, bits: usize) -> I = I(self.0.map(|lane| (lane as u32 >> bits) as i32));
        fn to_floats(self) -> F = F(self.0.map(|lane| lane as f32));
        fn as_floats(self) -> F = F(self.0.map(|lane| f32::from_bits(lane as u32)));
        unsafe fn table(bytes: &[i8; 16]) -> I = I::load(bytes.as_ptr().cast());
    }

    #[inline(never)]
    fn shuffle(self, indices: I) -> I {
        let bytes = self.0.map(i32::to_le_bytes);
        let entry = |index: u8| bytes.as_flattened()[usize::from(index & 15)];
        I(indices.0.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(entry))))
    }

    #[inline(never)]
    unsafe fn load_columns(first_row: *const u8, stride: usize) -> [I; 4] {
        let rows: [[i32; 4]; LANES] = from_fn(|row| read(first_row.add(row * stride)));
        from_fn(|column| I(rows.map(|row| row[column])))
    }

    #[inline(never)]
    fn mul_halves_low(self, factor: u16) -> I {
        self.map_halves(|half| half.wrapping_mul(factor))
    }

    #[inline(never)]
    fn mul_halves_high(self, factor: u16) -> I {
        self.map_halves(|half| ((u32::from(half) * u32::from(factor)) >> 16) as u16)
    }

    #[inline(never)]
    fn low_f16(self) -> F {
        F(self.0.map(|lane| f16::from_bits(lane as u16).to_f32_const()))
    }
}

impl I {
    fn map_halves(self, change: impl Fn(u16) -> u16) -> I {
        I(self.0.map(|lane| i32::from(change(lane as u16)) | i32::from(change((lane >> 16) as u16)) << 16))
    }
}

pub(crate) struct Portable;

impl Isa for Portable {
    type F = F;
    type I = I;
    const LANES: usize = LANES;
    const TILE_TOKENS: usize = 2;
    const UNROLLS: bool = false;

    unsafe fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    // Inlining this into every unrolled kernel would multiply the crate's build time.
    #[inline(never)]
    fn dot_codes(sums: I, codes: I, x: I) -> I {
        let (mut sums, x) = (sums.0, x.0[0].to_le_bytes().map(|value| i32::from(value as i8)));
        for (sum, codes) in sums.iter_mut().zip(codes.0) {
            let code = |index: usize| codes << (24 - 8 * index) >> 24;
            *sum = sum.wrapping_add(code(0) * x[0] + code(1) * x[1] + code(2) * x[2] + code(3) * x[3]);
        }
        I(sums)
    }
}
