//! Ops as ids and parameters.

use axletree_core::{Binary, Glu, Op, Rope, Unary};

use crate::raw::*;

pub(crate) struct Encoded {
    pub(crate) id: u32,
    pub(crate) reals: [f32; 8],
    pub(crate) integers: [u32; 8],
}

/// `None` for an op that has no id.
pub(crate) fn encode(op: &Op) -> Option<Encoded> {
    let with = |id, reals: &[f32], integers: &[u32]| {
        let mut encoded = Encoded { id, reals: [0.0; 8], integers: [0; 8] };
        encoded.reals[..reals.len()].copy_from_slice(reals);
        encoded.integers[..integers.len()].copy_from_slice(integers);
        encoded
    };
    let plain = |id| with(id, &[], &[]);
    Some(match *op {
        Op::Copy => plain(AXLETREE_OP_COPY),
        Op::Binary(Binary::Add) => plain(AXLETREE_OP_ADD),
        Op::Binary(Binary::Sub) => plain(AXLETREE_OP_SUB),
        Op::Binary(Binary::Mul) => plain(AXLETREE_OP_MUL),
        Op::Binary(Binary::Div) => plain(AXLETREE_OP_DIV),
        Op::Unary(Unary::Affine { scale, bias }) => with(AXLETREE_OP_AFFINE, &[scale, bias], &[]),
        Op::Unary(Unary::Clamp { min, max }) => with(AXLETREE_OP_CLAMP, &[min, max], &[]),
        Op::Unary(Unary::Relu) => plain(AXLETREE_OP_RELU),
        Op::Unary(Unary::Sigmoid) => plain(AXLETREE_OP_SIGMOID),
        Op::Unary(Unary::Silu) => plain(AXLETREE_OP_SILU),
        Op::Unary(Unary::Gelu) => plain(AXLETREE_OP_GELU),
        Op::Unary(Unary::Tanh) => plain(AXLETREE_OP_TANH),
        Op::Glu(Glu::Silu) => plain(AXLETREE_OP_GLU_SILU),
        Op::Glu(Glu::Gelu) => plain(AXLETREE_OP_GLU_GELU),
        Op::Glu(Glu::ClampedSilu { alpha, limit }) => with(AXLETREE_OP_GLU_CLAMPED_SILU, &[alpha, limit], &[]),
        Op::RmsNorm { eps } => with(AXLETREE_OP_RMS_NORM, &[eps], &[]),
        Op::LayerNorm { eps } => with(AXLETREE_OP_LAYER_NORM, &[eps], &[]),
        Op::MatMul => plain(AXLETREE_OP_MATMUL),
        Op::MatMulId => plain(AXLETREE_OP_MATMUL_ID),
        Op::AddId => plain(AXLETREE_OP_ADD_ID),
        Op::GetRows => plain(AXLETREE_OP_GET_ROWS),
        Op::SetRows => plain(AXLETREE_OP_SET_ROWS),
        Op::Rope(Rope { dims, halves, base, scale, magnitude, extrapolation, ramp: [low, high] }) => {
            with(AXLETREE_OP_ROPE, &[base, scale, magnitude, extrapolation, low, high], &[dims, halves.into()])
        }
        Op::SoftMax { scale } => with(AXLETREE_OP_SOFTMAX, &[scale], &[]),
        Op::Attention { scale, softcap } => with(AXLETREE_OP_ATTENTION, &[scale, softcap], &[]),
        Op::ArgSort { descending } => with(AXLETREE_OP_ARGSORT, &[], &[descending.into()]),
        Op::SumRows => plain(AXLETREE_OP_SUM_ROWS),
        Op::Pad { before, after } => with(AXLETREE_OP_PAD, &[], [before, after].as_flattened()),
        _ => return None,
    })
}

/// `None` for an id of a later version.
pub(crate) fn decode(Encoded { id, reals, integers }: Encoded) -> Option<Op> {
    let [first, second, ..] = reals;
    Some(match id {
        AXLETREE_OP_COPY => Op::Copy,
        AXLETREE_OP_ADD => Op::Binary(Binary::Add),
        AXLETREE_OP_SUB => Op::Binary(Binary::Sub),
        AXLETREE_OP_MUL => Op::Binary(Binary::Mul),
        AXLETREE_OP_DIV => Op::Binary(Binary::Div),
        AXLETREE_OP_AFFINE => Op::Unary(Unary::Affine { scale: first, bias: second }),
        AXLETREE_OP_CLAMP => Op::Unary(Unary::Clamp { min: first, max: second }),
        AXLETREE_OP_RELU => Op::Unary(Unary::Relu),
        AXLETREE_OP_SIGMOID => Op::Unary(Unary::Sigmoid),
        AXLETREE_OP_SILU => Op::Unary(Unary::Silu),
        AXLETREE_OP_GELU => Op::Unary(Unary::Gelu),
        AXLETREE_OP_TANH => Op::Unary(Unary::Tanh),
        AXLETREE_OP_GLU_SILU => Op::Glu(Glu::Silu),
        AXLETREE_OP_GLU_GELU => Op::Glu(Glu::Gelu),
        AXLETREE_OP_GLU_CLAMPED_SILU => Op::Glu(Glu::ClampedSilu { alpha: first, limit: second }),
        AXLETREE_OP_RMS_NORM => Op::RmsNorm { eps: first },
        AXLETREE_OP_LAYER_NORM => Op::LayerNorm { eps: first },
        AXLETREE_OP_MATMUL => Op::MatMul,
        AXLETREE_OP_MATMUL_ID => Op::MatMulId,
        AXLETREE_OP_ADD_ID => Op::AddId,
        AXLETREE_OP_GET_ROWS => Op::GetRows,
        AXLETREE_OP_SET_ROWS => Op::SetRows,
        AXLETREE_OP_ROPE => {
            let ([base, scale, magnitude, extrapolation, low, high, ..], [dims, halves, ..]) = (reals, integers);
            Op::Rope(Rope { dims, halves: halves != 0, base, scale, magnitude, extrapolation, ramp: [low, high] })
        }
        AXLETREE_OP_SOFTMAX => Op::SoftMax { scale: first },
        AXLETREE_OP_ATTENTION => Op::Attention { scale: first, softcap: second },
        AXLETREE_OP_ARGSORT => Op::ArgSort { descending: integers[0] != 0 },
        AXLETREE_OP_SUM_ROWS => Op::SumRows,
        AXLETREE_OP_PAD => Op::Pad { before: *integers.first_chunk()?, after: *integers.last_chunk()? },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A round trip would not notice two ids or parameters that were swapped in both directions.
    #[test]
    fn ids_and_the_order_of_parameters_are_frozen() {
        let op =
            |id| decode(Encoded { id, reals: [1., 2., 3., 4., 5., 6., 7., 8.], integers: [8, 1, 2, 3, 4, 5, 6, 7] });
        let expected = "Copy|Binary(Add)|Binary(Sub)|Binary(Mul)|Binary(Div)|Unary(Affine { scale: 1.0, bias: 2.0 })|\
            Unary(Clamp { min: 1.0, max: 2.0 })|Unary(Relu)|Unary(Sigmoid)|Unary(Silu)|Unary(Gelu)|Unary(Tanh)|\
            Glu(Silu)|Glu(Gelu)|Glu(ClampedSilu { alpha: 1.0, limit: 2.0 })|RmsNorm { eps: 1.0 }|\
            LayerNorm { eps: 1.0 }|MatMul|MatMulId|AddId|GetRows|SetRows|Rope(Rope { dims: 8, halves: true, base: 1.0, \
            scale: 2.0, magnitude: 3.0, extrapolation: 4.0, ramp: [5.0, 6.0] })|SoftMax { scale: 1.0 }|\
            Attention { scale: 1.0, softcap: 2.0 }|ArgSort { descending: true }|SumRows|\
            Pad { before: [8, 1, 2, 3], after: [4, 5, 6, 7] }";
        for (id, expected) in (1..).zip(expected.split('|')) {
            let op = op(id).unwrap();
            assert_eq!(format!("{op:?}"), expected);
            assert_eq!(decode(encode(&op).unwrap()), Some(op));
        }
        assert_eq!((op(0), op(29)), (None, None));
    }
}
