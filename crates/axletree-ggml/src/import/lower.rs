//! Makes ggml's tensors and ops with its own constructors, since their numbers differ between versions.

use std::ffi::c_int;
use std::sync::Arc;

use axletree_core::{Binary, Glu, Layout, Node, Op, Operand, Result, Unary};

use super::api::{Api, Handle, Raw};
use super::declined;
use crate::abi::{ContextParameters, MAX_SOURCES};

/// The inputs and a result.
pub(super) const TENSORS_PER_NODE: usize = MAX_SOURCES + 1;

/// `GGML_PREC_F32`
const SUM_IN_F32: c_int = 10;
/// `GGML_ROPE_TYPE_NEOX`
const ROTATE_HALVES: c_int = 2;

/// Holds the descriptions of tensors and of a graph, but no values.
pub(super) struct Context {
    api: Arc<Api>,
    pub(super) handle: Handle,
}

impl Context {
    /// ggml aborts when a context is full, so the counts must cover all that will be made.
    pub(super) fn new(api: &Arc<Api>, tensors: usize, graph_len: usize) -> Context {
        // SAFETY: these take only numbers.
        let handle = unsafe {
            let graph = if graph_len > 0 { (api.graph_overhead_custom)(graph_len, false) } else { 0 };
            (api.init)(ContextParameters::without_data(tensors * (api.tensor_overhead)() + graph))
        };
        Context { api: api.clone(), handle }
    }

    /// A tensor that lies nowhere yet. This ggml must have its type.
    pub(super) fn tensor(&self, layout: &Layout) -> Raw {
        let tensor = self.dense(layout.dtype().ggml_id(), layout.shape());
        // SAFETY: the tensor is new.
        unsafe { (*tensor.0).strides = strides(layout) };
        tensor
    }

    pub(super) fn dense(&self, type_id: u32, shape: [usize; 4]) -> Raw {
        // SAFETY: the context is alive, and has room.
        unsafe { (self.api.new_tensor)(self.handle, type_id, 4, &shape.map(|len| len as i64)) }
    }

    /// The op for a step of an [`Expansion`](super::expand::Expansion), over the tensors that `place` gives.
    pub(super) fn lower(&self, step: &Node, mut place: impl FnMut(&Operand) -> Result<Raw>) -> Result<Raw> {
        let mut inputs = [Raw::NONE; MAX_SOURCES];
        for (tensor, input) in inputs.iter_mut().zip(step.inputs()) {
            *tensor = place(input)?;
        }
        let (api, context, [a, b, c, d, e, ..]) = (&self.api, self.handle, inputs);
        // SAFETY: the tensors are alive, and an expansion's steps meet all that these constructors assert.
        unsafe {
            Ok(match *step.op() {
                Op::Copy => (api.cpy)(context, a, place(step.output())?),
                Op::Binary(Binary::Add) => (api.add)(context, a, b),
                Op::Binary(Binary::Sub) => (api.sub)(context, a, b),
                Op::Binary(Binary::Mul) => (api.mul)(context, a, b),
                Op::Binary(Binary::Div) => (api.div)(context, a, b),
                Op::Unary(Unary::Affine { scale, bias }) => (api.scale_bias)(context, a, scale, bias),
                Op::Unary(Unary::Clamp { min, max }) => (api.clamp)(context, a, min, max),
                Op::Unary(Unary::Relu) => (api.relu)(context, a),
                Op::Unary(Unary::Sigmoid) => (api.sigmoid)(context, a),
                Op::Unary(Unary::Silu) => (api.silu)(context, a),
                Op::Unary(Unary::Gelu) => (api.gelu)(context, a),
                Op::Unary(Unary::Tanh) => (api.tanh)(context, a),
                Op::Glu(Glu::Silu) => (api.swiglu_split)(context, a, b),
                Op::Glu(Glu::Gelu) => (api.geglu_split)(context, a, b),
                Op::Glu(Glu::ClampedSilu { alpha, limit }) => (api.swiglu_oai)(context, a, b, alpha, limit),
                Op::RmsNorm { eps } => (api.rms_norm)(context, a, eps),
                Op::LayerNorm { eps } => (api.norm)(context, a, eps),
                Op::MatMul => {
                    let product = (api.mul_mat)(context, a, b);
                    (api.set_product_precision)(product, SUM_IN_F32);
                    product
                }
                Op::MatMulId => (api.mul_mat_id)(context, a, b, c),
                Op::AddId => (api.add_id)(context, a, b, c),
                Op::GetRows => (api.get_rows)(context, a, b),
                Op::SetRows => (api.set_rows)(context, place(step.output())?, a, b),
                Op::Rope(rope) => {
                    let (dims, mode) = (rope.dims as c_int, if rope.halves { ROTATE_HALVES } else { 0 });
                    // YaRN is off, so its context length and two betas only have to keep its arithmetic finite.
                    let (base, scale, magnitude) = (rope.base, rope.scale, rope.magnitude);
                    (api.rope_ext)(context, a, b, c, dims, mode, 4096, base, scale, 0.0, magnitude, 32.0, 1.0)
                }
                Op::SoftMax { scale } => {
                    let softmax = (api.soft_max_ext)(context, a, b, scale, 0.0);
                    (api.soft_max_add_sinks)(softmax, c);
                    softmax
                }
                Op::Attention { scale, softcap } => {
                    let attention = (api.flash_attn_ext)(context, a, b, c, d, scale, 0.0, softcap);
                    (api.flash_attn_ext_add_sinks)(attention, e);
                    (api.set_attention_precision)(attention, SUM_IN_F32);
                    attention
                }
                Op::SumRows => (api.sum_rows)(context, a),
                Op::Pad { before: [b0, b1, b2, b3], after: [a0, a1, a2, a3] } => {
                    (api.pad_ext)(context, a, b0, a0, b1, a1, b2, a2, b3, a3)
                }
                _ => return Err(declined("this op is not passed on to ggml's backends")),
            })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing that was made in it is used again.
        unsafe { (self.api.free)(self.handle) }
    }
}

/// ggml compares strides to tell how a tensor lies, so a dimension of one index gets the stride that it expects.
fn strides(layout: &Layout) -> [usize; 4] {
    let (dtype, mut counts) = (layout.dtype(), layout.shape());
    counts[0] /= dtype.block_len();
    let mut extent = dtype.block_bytes();
    std::array::from_fn(|axis| {
        let stride = if counts[axis] == 1 { extent } else { layout.strides()[axis] };
        extent = extent.max(stride * counts[axis]);
        stride
    })
}

#[cfg(test)]
mod tests {
    use axletree_core::DType;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn strides_keep_every_address_and_are_ggmls_own_for_a_contiguous_view(
            dims in prop::array::uniform4(1usize..4),
            order in Just([0, 1, 2, 3]).prop_shuffle(),
        ) {
            let view = Layout::new(DType::F16, &dims).unwrap().permute(order).unwrap();
            prop_assert!(Layout::strided(DType::F16, view.shape(), strides(&view), 0).unwrap().coincides_with(&view));
            let dense = Layout::new(DType::F16, &view.shape()).unwrap();
            prop_assert_eq!(strides(&view) == dense.strides(), view.is_contiguous());
        }
    }
}
