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

/// Runs a body for each vector of a row, with `$left` values to go. The tail is apart, to keep the loop tight.
macro_rules! each_vector {
    ($len:expr, |$at:ident, $left:ident| $body:expr) => {{
        let mut $at = 0;
        while $at + S::LANES <= $len {
            let $left = S::LANES;
            $body;
            $at += S::LANES;
        }
        if $at < $len {
            let $left = $len - $at;
            $body;
        }
    }};
}

mod activations;
mod attention;
mod convert;
mod float;
mod formats;
mod integer;
mod math;
mod matmul;
mod recurrence;
mod rows;
mod simd;

pub(crate) use attention::{BLOCK_KEYS, KeyBlock, Rows, Running, reads_in_place};
use axletree_core::{Binary, DType, Glu, Layout, Unary};
pub(crate) use matmul::{BLOCK_ROWS, Call, MATMUL_SCRATCH, MatMulKernels, Matrix, PANELS, even_chunk};
pub(crate) use recurrence::{Decay, Update};
pub(crate) use simd::Simd;

use crate::isa::{DotsBf16, Isa};
use crate::pack::Packing;

const TYPE_IDS: usize = DType::ALL[DType::ALL.len() - 1].ggml_id() as usize + 1;

/// A type's kernels, for each way in which its matrices may lie.
#[derive(Clone, Copy)]
struct Products {
    plain: MatMulKernels,
    repacked: MatMulKernels,
    /// For floats that are not adjacent in their rows, which only a batch kernel gathers.
    strided: MatMulKernels,
}

impl Products {
    const fn new([plain, repacked]: [MatMulKernels; 2]) -> Option<Products> {
        Some(Products { plain, repacked, strided: MatMulKernels { direct_tokens: 0, ..plain } })
    }
}

/// Enters the integer kernels of some formats in a table. See [`integer::products`] for the two tiers.
macro_rules! add_formats {
    ($products:expr, $tier:ident, $reader:ident: $($format:ident)*) => {
        $($products[DType::$format as usize] = Products::new(integer::products::<$tier, $reader, formats::$format>());)*
    };
}

/// One tier's kernels.
pub(crate) struct Kernels {
    pub(crate) lanes: usize,
    pub(crate) streams: usize,
    /// Each real type's products, at its ggml id.
    products: [Option<Products>; TYPE_IDS],
    bf16_pairs: Option<Products>,
    pub(crate) decode: unsafe fn(DType, *const u8, usize, &mut [f32]),
    pub(crate) encode: unsafe fn(DType, &[f32], *mut u8, usize),
    pub(crate) binary: unsafe fn(Binary, *const f32, *const f32, *mut f32, usize),
    pub(crate) unary: unsafe fn(Unary, *const f32, *mut f32, usize),
    pub(crate) glu: unsafe fn(Glu, *const f32, *const f32, *mut f32, usize),
    pub(crate) sum: unsafe fn(*const f32, usize) -> f32,
    dot: unsafe fn(*const f32, *const f32, usize) -> f32,
    add_products: unsafe fn(*mut f32, *const f32, *const f32, usize),
    add_matmul: unsafe fn(&[f32], &[f32], *mut f32),
    /// The values of a recurrent state that one thread takes at once.
    pub(crate) state_width: usize,
    update_by_key: unsafe fn(*mut f32, &Update, *mut f32, *mut f32),
    update_by_value: unsafe fn(*mut f32, &Update, *mut f32, *mut f32),
    pub(crate) rms_norm: unsafe fn(f32, *const f32, Option<*const f32>, *mut f32, usize),
    pub(crate) exponentiate: unsafe fn(*mut f32, usize, f32) -> (f32, f32),
    pub(crate) rotate: unsafe fn(bool, *const f32, *const f32, *mut f32, usize),
    pub(crate) decode_rows: unsafe fn(&Matrix, *mut f32, usize),
    pub(crate) attend_many: unsafe fn(&KeyBlock, Running, Option<*const f32>),
    pub(crate) attend_few: unsafe fn(&KeyBlock, Running, [usize; 2], Option<*const f32>),
}

impl Kernels {
    pub(crate) const fn of<S: Isa>() -> Kernels {
        let mut products = [None; TYPE_IDS];
        products[DType::F32 as usize] = Products::new(float::products::<S, f32>());
        products[DType::F16 as usize] = Products::new(float::products::<S, half::f16>());
        products[DType::BF16 as usize] = Products::new(float::products::<S, half::bf16>());
        products[DType::F8_E4M3 as usize] = Products::new([float::plain_product::<S, convert::F8>(); 2]);
        add_formats!(products, S, S: Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_0 Q1_0 IQ4_NL MXFP4 NVFP4 TQ1_0 TQ2_0);
        add_formats!(products, S, S: Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS);
        Kernels {
            lanes: S::LANES,
            streams: S::STREAMS,
            products,
            bf16_pairs: None,
            decode: kernel!(S, |dtype, from, stride, values| convert::decode::<S>(dtype, from, stride, values)),
            encode: kernel!(S, |dtype, values, to, stride| convert::encode::<S>(dtype, values, to, stride)),
            binary: kernel!(S, |kind, a, b, out, len| rows::binary::<S>(kind, a, b, out, len)),
            unary: kernel!(S, |kind, x, out, len| rows::unary::<S>(kind, x, out, len)),
            glu: kernel!(S, |kind, gate, up, out, len| rows::glu::<S>(kind, gate, up, out, len)),
            sum: kernel!(S, |x, len| rows::sum::<S>(x, len)),
            dot: kernel!(S, |a, b, len| rows::dot::<S>(a, b, len)),
            add_products: kernel!(S, |sums, a, b, len| rows::add_products::<S>(sums, a, b, len)),
            add_matmul: kernel!(S, |a, panel, sums| rows::add_matmul::<S>(a, panel, sums)),
            state_width: recurrence::tile_vectors::<S>() * S::LANES,
            update_by_key: kernel!(S, |state, update, read, probed| recurrence::update_by_key::<S>(
                state, update, read, probed
            )),
            update_by_value: kernel!(S, |state, update, read, probed| recurrence::update_by_value::<S>(
                state, update, read, probed
            )),
            rms_norm: kernel!(S, |eps, x, weights, out, len| rows::rms_norm::<S>(eps, x, weights, out, len)),
            exponentiate: kernel!(S, |logits, len, floor| rows::exponentiate::<S>(logits, len, floor)),
            rotate: kernel!(S, |halves, x, table, out, dims| rows::rotate::<S>(halves, x, table, out, dims)),
            decode_rows: kernel!(S, |rows, to, padded| attention::decode_rows::<S>(rows, to, padded)),
            attend_many: kernel!(S, |block, state, mask| attention::many_queries::<S>(block, state, mask)),
            attend_few: kernel!(S, |block, state, sizes, mask| attention::few_queries::<S>(block, state, sizes, mask)),
        }
        .with_codebooks::<S, S>()
    }

    /// The same kernels of tier `S`, but with codebook formats read by `R`, which may have more instructions.
    pub(crate) const fn with_codebooks<S: Isa, R: Isa<F = S::F, I = S::I>>(mut self) -> Kernels {
        add_formats!(self.products, S, R: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S);
        self
    }

    /// The same kernels, but with BF16 weights multiplied as they are.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(crate) const fn with_bf16_dots<S: DotsBf16>(self) -> Kernels {
        Kernels { bf16_pairs: Products::new(float::products::<S, float::Bf16Pair>()), ..self }
    }

    /// The kernels that multiply by a matrix with this layout.
    pub(crate) fn product(&self, matrix: &Layout) -> &MatMulKernels {
        let (dtype, [columns, rows, ..]) = (matrix.dtype(), matrix.shape());
        let pairs = self.bf16_pairs.as_ref().filter(|_| dtype == DType::BF16 && columns.is_multiple_of(2));
        let products = pairs.or(self.products[dtype as usize].as_ref()).expect("every real type has products");
        match () {
            () if matrix.is_weights() && Packing::is_compact(self.lanes, rows) => &products.repacked,
            () if matrix.strides()[0] == dtype.block_bytes() => &products.plain,
            () => &products.strided,
        }
    }

    /// How a tensor is repacked, if it is.
    pub(crate) fn packing(&self, layout: &Layout) -> Option<Packing> {
        let fields = layout.is_weights().then(|| self.product(layout).fields)??;
        Some(Packing::new(self.lanes, fields, layout))
    }
}
