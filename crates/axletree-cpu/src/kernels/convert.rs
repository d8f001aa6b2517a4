//! Rows of any real type to `f32`, and back.

use axletree_core::DType;
use half::{bf16, f16};

use super::formats::{Q4_0, Q8_0};
use crate::isa::{Floats, Ints, Isa, MAX_LANES};

/// A float type that vectors can be loaded from.
pub(super) trait Element: Copy + Into<f32> + 'static {
    const BYTES: usize = size_of::<Self>();
    unsafe fn load<S: Isa>(from: *const u8) -> S::F;
    /// One of the values in each lane's four bytes.
    unsafe fn from_word<S: Isa>(word: S::I, index: usize) -> S::F;
}

macro_rules! elements {
    ($from:ident, $word:ident, $index:ident; $($type:ty: $load:expr, $from_word:expr;)*) => {$(
        #[allow(unused_variables)]
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<S: Isa>($from: *const u8) -> S::F {
                $load
            }

            #[inline(always)]
            unsafe fn from_word<S: Isa>($word: S::I, $index: usize) -> S::F {
                $from_word
            }
        }
    )*};
}

elements! {
    from, word, index;
    f32: S::F::load(from.cast()), word.as_floats();
    f16: S::F::load_f16(from), word.shr(16 * index).low_f16();
    bf16: S::F::load_bf16(from), word.shr(16 * index).shl(16).as_floats();
    F8: F8::widen::<S>(S::I::load_i8(from).shl(7) & S::I::splat(0xbf80)), {
        let byte = word.shr(8 * index);
        F8::widen::<S>(byte.shl(7) & S::I::splat(0x3f80) | byte.shl(8) & S::I::splat(0x8000))
    };
}

/// An E4M3 number.
#[derive(Clone, Copy)]
pub(super) struct F8(u8);

impl F8 {
    /// Takes its bits in the places of an F16's sign, lower four exponent bits and upper mantissa. That F16 is 256
    /// times smaller, subnormal or not. Only the NaN pattern carries into the free exponent bit, and so stays a NaN.
    #[inline(always)]
    unsafe fn widen<S: Isa>(bits: S::I) -> S::F {
        (bits | (bits + S::I::splat(0x80)) & S::I::splat(0x4000)).low_f16() * S::F::splat(256.0)
    }
}

impl From<F8> for f32 {
    fn from(F8(byte): F8) -> f32 {
        let mut value = [0.0];
        axletree_quant::decode(DType::F8_E4M3, &[byte], &mut value).expect("one value of a real type");
        value[0]
    }
}

/// A type of KV cache, seen as pieces of a row that share a scale.
pub(super) trait Cached {
    const LEN: usize = 32;
    const BYTES: usize;

    #[inline(always)]
    unsafe fn scale<S: Isa>(piece: *const u8) -> S::F {
        S::F::load_f16([piece.cast::<u16>().read_unaligned(); MAX_LANES].as_ptr().cast())
    }

    unsafe fn load<S: Isa>(piece: *const u8, scale: S::F, at: usize) -> S::F;
}

impl<E: Element> Cached for E {
    const LEN: usize = MAX_LANES;
    const BYTES: usize = MAX_LANES * E::BYTES;

    #[inline(always)]
    unsafe fn scale<S: Isa>(_: *const u8) -> S::F {
        S::F::splat(1.0)
    }

    #[inline(always)]
    unsafe fn load<S: Isa>(piece: *const u8, _: S::F, at: usize) -> S::F {
        E::load::<S>(piece.add(at * E::BYTES))
    }
}

impl Cached for Q8_0 {
    const BYTES: usize = DType::Q8_0.block_bytes();

    #[inline(always)]
    unsafe fn load<S: Isa>(piece: *const u8, scale: S::F, at: usize) -> S::F {
        S::I::load_i8(piece.add(2 + at)).to_floats() * scale
    }
}

impl Cached for Q4_0 {
    const BYTES: usize = DType::Q4_0.block_bytes();

    #[inline(always)]
    unsafe fn load<S: Isa>(piece: *const u8, scale: S::F, at: usize) -> S::F {
        S::centred_nibbles(S::I::load_i8(piece.add(2 + at % 16)).shr(at / 16 * 4)) * scale
    }
}

/// Decodes whole blocks that are `stride` bytes apart.
#[inline(always)]
pub(super) unsafe fn decode<S: Isa>(dtype: DType, from: *const u8, stride: usize, values: &mut [f32]) {
    match dtype {
        DType::F32 => decode_floats::<S, f32>(from, stride, values),
        DType::F16 => decode_floats::<S, f16>(from, stride, values),
        DType::BF16 => decode_floats::<S, bf16>(from, stride, values),
        DType::F8_E4M3 => decode_floats::<S, F8>(from, stride, values),
        DType::Q8_0 => decode_blocks::<S, Q8_0>(from, values),
        DType::Q4_0 => decode_blocks::<S, Q4_0>(from, values),
        _ => {
            let bytes = std::slice::from_raw_parts(from, values.len() / dtype.block_len() * dtype.block_bytes());
            axletree_quant::decode(dtype, bytes, values).expect("whole blocks of a real type");
        }
    }
}

#[inline(always)]
unsafe fn decode_blocks<S: Isa, C: Cached>(from: *const u8, values: &mut [f32]) {
    for (index, values) in values.chunks_exact_mut(C::LEN).enumerate() {
        let block = from.add(index * C::BYTES);
        let scale = C::scale::<S>(block);
        for at in (0..C::LEN / S::LANES).map(|vector| vector * S::LANES) {
            C::load::<S>(block, scale, at).store(values.as_mut_ptr().add(at));
        }
    }
}

#[inline(always)]
unsafe fn decode_floats<S: Isa, E: Element>(from: *const u8, stride: usize, values: &mut [f32]) {
    let mut at = 0;
    while stride == E::BYTES && at + S::LANES <= values.len() {
        E::load::<S>(from.add(at * E::BYTES)).store(values.as_mut_ptr().add(at));
        at += S::LANES;
    }
    for (at, value) in values.iter_mut().enumerate().skip(at) {
        *value = from.add(at * stride).cast::<E>().read().into();
    }
}

/// Encodes whole blocks, `stride` bytes apart, of a type that can be encoded.
#[inline(always)]
pub(super) unsafe fn encode<S: Isa>(dtype: DType, values: &[f32], to: *mut u8, stride: usize) {
    let mut done = 0;
    while dtype == DType::F16 && stride == 2 && done + S::LANES <= values.len() {
        S::F::load(values.as_ptr().add(done)).store_f16(to.add(2 * done));
        done += S::LANES;
    }
    let rest = values.iter().enumerate().skip(done).map(|(at, &value)| (to.wrapping_add(at * stride), value));
    match dtype {
        DType::F32 if stride == 4 => to.cast::<f32>().copy_from_nonoverlapping(values.as_ptr(), values.len()),
        DType::F32 => rest.for_each(|(to, value)| to.cast::<f32>().write(value)),
        DType::F16 => rest.for_each(|(to, value)| to.cast::<f16>().write(f16::from_f32(value))),
        DType::BF16 => rest.for_each(|(to, value)| to.cast::<bf16>().write(bf16::from_f32(value))),
        _ => {
            let bytes = std::slice::from_raw_parts_mut(to, values.len() / dtype.block_len() * dtype.block_bytes());
            axletree_quant::encode(dtype, values, bytes).expect("whole blocks of a type that the device accepted");
        }
    }
}
