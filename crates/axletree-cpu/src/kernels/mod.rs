//! Every kernel, written once over [`Isa`] and gathered into one table for each tier.
//!
//! # Safety
//! Each kernel is unsafe throughout: its caller promises that the CPU has the tier, and that the pointers cover what
//! the arguments describe. Everything below an entry must be inlined into it, or it loses the tier's instructions.
#![allow(unsafe_op_in_unsafe_fn)]

/// A table entry: a function whose body is compiled with the tier's instructions.
macro_rules! kernel {
    ($isa:ident, |$($argument:ident),*| $body:expr) => {
        // SAFETY: the entry's type is an unsafe function, whose caller makes the module's promises.
        |$($argument),*| unsafe { $isa::enter(#[inline(always)] move || $body) }
    };
}

mod activations;
mod attention;
mod convert;
mod float;
mod formats;
mod integer;
mod math;
mod matmul;
mod rows;

pub(crate) use attention::{BLOCK_KEYS, KeyBlock, Rows, Running};
use axletree_core::{Binary, DType, Glu, Layout, Unary};
pub(crate) use matmul::{BLOCK_ROWS, Call, MATMUL_SCRATCH, MatMulKernels, Matrix, PANELS, even_chunk};

use crate::isa::{DotsBf16, Isa};
use crate::pack::Packing;

/// One tier's kernels.
pub(crate) struct Kernels {
    pub(crate) lanes: usize,
    pub(crate) streams: usize,
    repacked: [(DType, MatMulKernels); 16],
    bf16_pairs: Option<MatMulKernels>,
    plain: MatMulKernels,
    pub(crate) decode: unsafe fn(DType, *const u8, usize, &mut [f32]),
    pub(crate) encode: unsafe fn(DType, &[f32], *mut u8, usize),
    pub(crate) binary: unsafe fn(Binary, *const f32, *const f32, *mut f32, usize),
    pub(crate) unary: unsafe fn(Unary, *const f32, *mut f32, usize),
    pub(crate) glu: unsafe fn(Glu, *const f32, *const f32, *mut f32, usize),
    pub(crate) sum: unsafe fn(*const f32, usize) -> f32,
    pub(crate) rms_norm: unsafe fn(f32, *const f32, Option<*const f32>, *mut f32, usize),
    pub(crate) exponentiate: unsafe fn(*mut f32, usize, f32) -> (f32, f32),
    pub(crate) rotate: unsafe fn(bool, *const f32, *const f32, *mut f32, usize),
    pub(crate) decode_rows: unsafe fn(&Matrix, *mut f32, usize),
    pub(crate) attend_many: unsafe fn(&KeyBlock, Running, Option<*const f32>),
    pub(crate) attend_few: unsafe fn(&KeyBlock, &[Running], Option<*const f32>),
}

impl Kernels {
    pub(crate) const fn of<S: Isa>() -> Kernels {
        macro_rules! repacked {
            ($($format:ident)*) => {[
                (DType::F32, float::repacked_product::<S, f32>()),
                (DType::F16, float::repacked_product::<S, half::f16>()),
                (DType::BF16, float::repacked_product::<S, half::bf16>()),
                $((DType::$format, integer::product::<S, formats::$format>()),)*
            ]};
        }
        Kernels {
            lanes: S::LANES,
            streams: S::STREAMS,
            repacked: repacked!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS),
            bf16_pairs: None,
            plain: float::plain_product::<S>(),
            decode: kernel!(S, |dtype, from, stride, values| convert::decode::<S>(dtype, from, stride, values)),
            encode: kernel!(S, |dtype, values, to, stride| convert::encode::<S>(dtype, values, to, stride)),
            binary: kernel!(S, |kind, a, b, out, len| rows::binary::<S>(kind, a, b, out, len)),
            unary: kernel!(S, |kind, x, out, len| rows::unary::<S>(kind, x, out, len)),
            glu: kernel!(S, |kind, gate, up, out, len| rows::glu::<S>(kind, gate, up, out, len)),
            sum: kernel!(S, |x, len| rows::sum::<S>(x, len)),
            rms_norm: kernel!(S, |eps, x, weights, out, len| rows::rms_norm::<S>(eps, x, weights, out, len)),
            exponentiate: kernel!(S, |logits, len, floor| rows::exponentiate::<S>(logits, len, floor)),
            rotate: kernel!(S, |halves, x, table, out, dims| rows::rotate::<S>(halves, x, table, out, dims)),
            decode_rows: kernel!(S, |rows, to, padded| attention::decode_rows::<S>(rows, to, padded)),
            attend_many: kernel!(S, |block, state, mask| attention::many_queries::<S>(block, state, mask)),
            attend_few: kernel!(S, |block, states, mask| attention::few_queries::<S>(block, states, mask)),
        }
    }

    /// The same kernels, but with BF16 weights multiplied as they are.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(crate) const fn with_bf16_dots<S: DotsBf16>(self) -> Kernels {
        Kernels { bf16_pairs: Some(float::repacked_product::<S, float::Bf16Pair>()), ..self }
    }

    /// The kernels that multiply by a matrix with this layout.
    pub(crate) fn product(&self, matrix: &Layout) -> &MatMulKernels {
        if let Some(pairs) = &self.bf16_pairs
            && matrix.dtype() == DType::BF16
            && matrix.is_weights()
            && matrix.shape()[0].is_multiple_of(2)
        {
            return pairs;
        }
        let repacked = self.repacked.iter().find(|(dtype, _)| matrix.is_weights() && *dtype == matrix.dtype());
        repacked.map_or(&self.plain, |(_, product)| product)
    }

    /// How a tensor is repacked, if it is.
    pub(crate) fn packing(&self, layout: &Layout) -> Option<Packing> {
        self.product(layout).fields.map(|fields| Packing::new(self.lanes, fields, layout))
    }
}
