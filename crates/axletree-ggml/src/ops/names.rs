//! Each of ggml's ops by name: its parameters, its count of sources, and what it becomes.

use std::ops::RangeInclusive;

use axletree_core::{Binary, DType, Glu, Internal, Op, Unary};

use super::expansion::Views;
use super::{Meaning, Reader, attention, composed, declined, image, recurrent, rope, shapes};

type Result<T> = axletree_core::Result<T>;

/// `enum ggml_prec`: unset, F32, BF16, F16, 8 bits and 4 bits.
pub(super) const PRECISIONS: [u32; 6] = [0, 10, 15, 20, 30, 40];

pub(super) fn read(name: &str, reader: &mut Reader) -> Result<(Meaning, RangeInclusive<usize>)> {
    if let Some(meaning) = unary(name, reader) {
        // The kind, which the name has given.
        reader.word(0);
        return Ok((meaning, 1..=1));
    }
    if let Some(kind) = glu(name, reader) {
        reader.word(0);
        return Ok((shapes::glu(kind, reader.flag(1, "order of halves")?), 1..=2));
    }
    let op = |op: Op| {
        let description = op.description();
        (Meaning::Op(op), description.inputs.len() - description.optional..=description.inputs.len())
    };
    Ok(match name {
        "DUP" | "CONT" => (composed(shapes::copy), 1..=1),
        "CPY" => {
            reader.skip_source(1);
            (composed(shapes::copy), 1..=1)
        }
        "CONCAT" => op(Op::Concat { axis: reader.word(0) }),
        "REPEAT" => (composed(shapes::repeat), 1..=1),
        "SET" => (shapes::update(reader, None), 2..=2),
        "ACC" => (shapes::update(reader, Some(Binary::Add)), 2..=2),
        "DIAG" => (composed(shapes::diagonal), 1..=1),
        "FILL" => op(Op::Fill { start: reader.float(0), step: 0.0 }),
        "ARANGE" => {
            let [start, _, step] = [0, 1, 2].map(|word| reader.float(word));
            (composed(move |e, _, output| e.apply_into(Op::Fill { start, step }, &[output], output)), 0..=0)
        }
        "TRI" => {
            let kind = reader.one_of(0, "kind of triangle", &[0, 1, 2, 3])?;
            op(Op::Triangle { upper: kind < 2, diagonal: kind % 2 == 0 })
        }

        "ADD" => op(Op::Binary(Binary::Add)),
        "SUB" => op(Op::Binary(Binary::Sub)),
        "MUL" => op(Op::Binary(Binary::Mul)),
        "DIV" => op(Op::Binary(Binary::Div)),
        "SQR" => (composed(|e, x, output| e.binary(Binary::Mul, [x[0], x[0]], output)), 1..=1),
        "SQRT" => op(Op::Unary(Unary::Sqrt)),
        "LOG" => op(Op::Unary(Unary::Log)),
        "SIN" => op(Op::Unary(Unary::Sin)),
        "COS" => op(Op::Unary(Unary::Cos)),
        "SCALE" => op(Op::Unary(Unary::Affine { scale: reader.float(0), bias: reader.float(1) })),
        "CLAMP" => op(Op::Unary(Unary::Clamp { min: reader.float(0), max: reader.float(1) })),
        "LEAKY_RELU" => op(Op::Unary(Unary::LeakyRelu { slope: reader.float(0) })),

        "RMS_NORM" => op(Op::RmsNorm { eps: reader.float(0) }),
        "NORM" => op(Op::LayerNorm { eps: reader.float(0) }),
        "L2_NORM" => op(Op::L2Norm { eps: reader.float(0) }),
        "GROUP_NORM" => (shapes::group_norm(reader.word(0) as usize, reader.float(1)), 1..=1),
        "SUM_ROWS" => op(Op::SumRows),
        "SUM" => (composed(shapes::sum), 1..=1),
        "MEAN" => (composed(shapes::mean), 1..=1),
        "CUMSUM" => op(Op::CumSum),
        "ARGSORT" => op(Op::ArgSort { descending: reader.flag(0, "order")? }),
        "TOP_K" => op(Op::TopK { k: u32::try_from(reader.shape()[0]).map_err(declined)? }),
        "ARGMAX" => (composed(|e, x, output| e.apply_into(Op::TopK { k: 1 }, x, output.permute([1, 0, 2, 3])?)), 1..=1),

        "MUL_MAT" => (matmul(reader, Op::MatMul)?, 2..=2),
        "MUL_MAT_ID" => (matmul(reader, Op::MatMulId)?, 3..=3),
        "OUT_PROD" => (composed(shapes::outer_product), 2..=2),
        "SOLVE_TRI" => op(Op::SolveTriangular),
        "ADD_ID" => op(Op::AddId),
        "GET_ROWS" => op(Op::GetRows),
        "SET_ROWS" => {
            reader.skip_source(2);
            (composed(shapes::set_rows), 2..=2)
        }

        "ROPE" => (rope::read(reader, false)?, 2..=3),
        "ROPE_BACK" => (rope::read(reader, true)?, 2..=3),
        "SOFT_MAX" => (attention::softmax(reader), 1..=3),
        "FLASH_ATTN_EXT" => (attention::flash(reader)?, 3..=6),
        "LIGHTNING_INDEXER" => op(Op::Internal(Internal::LightningIndexer)),
        "TOP_K_MASK" => (composed(attention::top_k_mask), 2..=5),
        "DSV4_HC_PRE" => (attention::mix_streams(reader.float(0), reader.flag(1, "gating")?), 2..=2),
        "DSV4_HC_POST" => (composed(attention::spread_streams), 3..=4),
        "DSV4_HC_COMB" => (attention::stream_weights(reader.float(0), reader.word(1)), 3..=3),

        "SSM_CONV" => (composed(recurrent::short_conv), 2..=2),
        "SSM_SCAN" => (recurrent::scan(reader.word(0)), 7..=7),
        "GATED_DELTA_NET" => (recurrent::delta_net(reader.word(0)), 6..=6),
        "RWKV_WKV6" => (recurrent::linear_attention(Internal::Rwkv6), 6..=6),
        "RWKV_WKV7" => (recurrent::linear_attention(Internal::Rwkv7), 7..=7),
        "GATED_LINEAR_ATTN" => {
            (recurrent::linear_attention(Internal::GatedLinearAttention { scale: reader.float(0) }), 5..=5)
        }

        "IM2COL" => (image::im2col(reader)?, 2..=2),
        "CONV_2D" | "CONV_2D_DW" => op(Op::Conv2d(image::window(reader))),
        "COL2IM_1D" => (image::col2im(reader), 1..=1),
        "CONV_TRANSPOSE_1D" => (image::transposed_conv(reader)?, 2..=2),
        "POOL_1D" => (image::pool(reader, 1)?, 1..=1),
        "POOL_2D" => (image::pool(reader, 2)?, 1..=1),
        "UPSCALE" => (image::upscale(reader)?, 1..=1),
        "PAD" => (image::pad(reader)?, 1..=1),
        "PAD_REFLECT_1D" => (image::reflect(reader), 1..=1),
        "ROLL" => (image::roll(reader), 1..=1),
        _ => return Err(declined("Axletree has no such op")),
    })
}

/// The kinds of `GGML_OP_UNARY`.
fn unary(name: &str, reader: &mut Reader) -> Option<Meaning> {
    let function = match name {
        "NEG" => Unary::Affine { scale: -1.0, bias: 0.0 },
        "ABS" => Unary::Abs,
        "SGN" => Unary::Sign,
        "STEP" => Unary::Step,
        "RELU" => Unary::Relu,
        "ELU" => Unary::Elu,
        "SIGMOID" => Unary::Sigmoid,
        "SILU" => Unary::Silu,
        "GELU" => Unary::Gelu,
        "GELU_ERF" => Unary::GeluErf,
        "GELU_QUICK" => Unary::GeluQuick,
        "TANH" => Unary::Tanh,
        "EXP" => Unary::Exp,
        "SOFTPLUS" => Unary::Softplus,
        "FLOOR" => Unary::Floor,
        "CEIL" => Unary::Ceil,
        "ROUND" => Unary::Round,
        "TRUNC" => Unary::Trunc,
        "XIELU" => {
            let [negative, positive, beta, eps] = [1, 2, 3, 4].map(|word| reader.float(word));
            return Some(Meaning::Op(Op::Internal(Internal::Xielu { negative, positive, beta, eps })));
        }
        "EXPM1" => {
            return Some(composed(|e, x, output| {
                let powers = e.apply(Op::Unary(Unary::Exp), x, output.shape())?;
                e.affine(powers, 1.0, -1.0, output)
            }));
        }
        "HARDSIGMOID" | "HARDSWISH" => {
            let is_swish = name == "HARDSWISH";
            return Some(composed(move |e, x, output| {
                let line = e.apply(Op::Unary(Unary::Affine { scale: 1.0 / 6.0, bias: 0.5 }), x, output.shape())?;
                e.apply_into(
                    Op::Unary(Unary::Clamp { min: 0.0, max: 1.0 }),
                    &[line],
                    if is_swish { line } else { output },
                )?;
                if is_swish { e.binary(Binary::Mul, [x[0], line], output) } else { Ok(()) }
            }));
        }
        _ => return None,
    };
    Some(Meaning::Op(Op::Unary(function)))
}

/// The kinds of `GGML_OP_GLU`.
fn glu(name: &str, reader: &mut Reader) -> Option<Glu> {
    Some(match name {
        "REGLU" => Glu::Relu,
        "SWIGLU" => Glu::Silu,
        "GEGLU" => Glu::Gelu,
        "GEGLU_ERF" => Glu::GeluErf,
        "GEGLU_QUICK" => Glu::GeluQuick,
        "SWIGLU_OAI" => Glu::ClampedSilu { alpha: reader.float(2), limit: reader.float(3) },
        "SWIGLU_CLAMP" => Glu::LimitedSilu { limit: reader.float(3) },
        _ => return None,
    })
}

fn matmul(reader: &mut Reader, op: Op) -> Result<Meaning> {
    // Sums are in F32, which meets any demand; and a Hadamard matrix is still stored in full.
    reader.one_of(0, "precision", &PRECISIONS)?;
    reader.one_of(1, "hint", &[0, 1])?;
    let lowest = reader.one_of(3, "input precision", &PRECISIONS)?;
    Ok(composed(move |e, inputs, output| {
        // Backends may round a product's input to the precision of its matrix, which the host can forbid.
        let matrix = inputs[0].layout.dtype();
        let rounded_to = match matrix {
            DType::F32 => 10,
            DType::BF16 => 15,
            DType::F16 => 20,
            _ => 30,
        };
        if lowest != 0 && lowest < rounded_to {
            return Err(declined(format_args!("the input must keep more precision than the {matrix} matrix has")));
        }
        e.apply_into(op, inputs, output)
    }))
}
