//! The one description of each op. A variant that has no entry here does not compile.

use super::description::{Axis, Cut, Description, InPlace, Indices, Output, RESULT, Sample};
use super::parameters::{Cursor, Names, Parameter, Parameters};
use super::shapes::{self, Natural};
use super::{Binary, Glu, Op, Rope, Unary};
use crate::error::ensure;
use crate::{DType, Layout};

/// An entry is: the id, the name, the parameters in the order of their encoding, and the variant; then its
/// [`Description`], its shape rule, and its samples, each of which gives the parameters and the inputs.
macro_rules! ops {
    ($(
        $id:literal $name:literal ($($parameter:ident),*) {$($op:tt)*} => $description:expr, $shape:expr,
        [$(($($value:expr),*) $($dtype:ident[$($len:expr),*])+),+ $(,)?];
    )*) => {
        #[allow(unused_variables, reason = "not every part of an entry needs the parameters")]
        impl Op {
            /// See [`Description`].
            #[doc(hidden)]
            pub fn description(&self) -> Description {
                match *self {$($($op)* => {
                    Description { id: $id, name: $name, ..$description }
                })*}
            }

            /// See [`Parameters`].
            #[doc(hidden)]
            pub fn parameters(&self) -> Parameters {
                let mut cursor = Cursor::default();
                match *self {$($($op)* => { $($parameter.write(&mut cursor);)* })*}
                cursor.parameters
            }

            /// The names of the reals among its [`Parameters`], and of the integers.
            #[doc(hidden)]
            pub fn parameter_names(&self) -> [Vec<String>; 2] {
                let mut names = Names::default();
                match *self {$($($op)* => { $($parameter.name(stringify!($parameter), &mut names);)* })*}
                [names.reals, names.integers]
            }

            /// The op with this id, if there is one.
            #[doc(hidden)]
            pub fn from_id(id: u32, parameters: Parameters) -> Option<Op> {
                let mut cursor = Cursor { parameters, ..Cursor::default() };
                match id {
                    $($id => {
                        $(let $parameter = Parameter::read(&mut cursor);)*
                        Some($($op)*)
                    })*
                    _ => None,
                }
            }

            /// The inputs' count and types have been checked.
            pub(super) fn natural_result(&self, inputs: &[Layout]) -> Natural {
                fn apply(rule: impl Fn(&[Layout]) -> Natural, inputs: &[Layout]) -> Natural {
                    rule(inputs)
                }
                match *self {$($($op)* => apply($shape, inputs),)*}
            }
        }

        /// At least one node of every op, in the table's order.
        pub fn samples() -> Vec<Sample> {
            let mut samples = Vec::new();
            $(
                let op = |($($parameter,)*)| $($op)*;
                samples.extend([$(Sample::new(op(($($value,)*)), &[$((DType::$dtype, &[$($len),*])),+])),+]);
            )*
            samples
        }
    };
}

ops! {
    1 "copy" () {Op::Copy} => COPY, shapes::like_first, [() F32[19, 3, 2, 2]];
    2 "add" () {Op::Binary(Binary::Add)} => BINARY, shapes::broadcast, [() F32[19, 4, 2] F32[19, 2]];
    3 "sub" () {Op::Binary(Binary::Sub)} => BINARY, shapes::broadcast, [() F32[19, 4, 2] F32[1, 4]];
    4 "mul" () {Op::Binary(Binary::Mul)} => BINARY, shapes::broadcast, [() F32[19, 4, 2] F32[19]];
    5 "div" () {Op::Binary(Binary::Div)} => BINARY, shapes::broadcast, [() F32[19, 4] F32[19, 4]];
    6 "affine" (scale, bias) {Op::Unary(Unary::Affine { scale, bias })} => UNARY, shapes::like_first,
        [(-1.75, 0.3) F32[19, 3]];
    7 "clamp" (min, max) {Op::Unary(Unary::Clamp { min, max })} => UNARY, shapes::like_first, [(-0.5, 1.25) F32[19, 3]];
    8 "relu" () {Op::Unary(Unary::Relu)} => UNARY, shapes::like_first, [() F32[19, 3]];
    9 "sigmoid" () {Op::Unary(Unary::Sigmoid)} => UNARY, shapes::like_first, [() F32[19, 3]];
    10 "silu" () {Op::Unary(Unary::Silu)} => UNARY, shapes::like_first, [() F32[19, 3]];
    11 "gelu" () {Op::Unary(Unary::Gelu)} => UNARY, shapes::like_first, [() F32[19, 3]];
    12 "tanh" () {Op::Unary(Unary::Tanh)} => UNARY, shapes::like_first, [() F32[19, 3]];
    13 "glu_silu" () {Op::Glu(Glu::Silu)} => GLU, shapes::all_alike, [() F32[19, 3] F32[19, 3]];
    14 "glu_gelu" () {Op::Glu(Glu::Gelu)} => GLU, shapes::all_alike, [() F32[19, 3] F32[19, 3]];
    15 "glu_clamped_silu" (alpha, limit) {Op::Glu(Glu::ClampedSilu { alpha, limit })} => GLU, shapes::all_alike,
        [(1.702, 2.5) F32[19, 3] F32[19, 3]];
    16 "rms_norm" (eps) {Op::RmsNorm { eps }} => ROWS_IN_PLACE, |x| shapes::norm(eps, x), [(1e-2) F32[19, 3, 2, 2]];
    17 "layer_norm" (eps) {Op::LayerNorm { eps }} => ROWS_IN_PLACE, |x| shapes::norm(eps, x), [(1e-2) F32[19, 3, 2, 2]];
    18 "matmul" () {Op::MatMul} => Description {
        takes_weights: true,
        cuts: &const { [
            cut(&[(RESULT, 0), (0, 1)]),
            cut(&[(RESULT, 1), (1, 1)]),
            Cut { repeated: &[(RESULT, 2), (1, 2)], shared: &[(0, 2)] },
            Cut { repeated: &[(RESULT, 3), (1, 3)], shared: &[(0, 3)] },
        ] },
        cost: Some(matmul_cost),
        ..taking(&[is_real, DType::is_float])
    }, shapes::matmul, [() F32[32, 5, 2] F32[32, 3, 4, 2]];
    19 "matmul_id" () {Op::MatMulId} => Description {
        takes_weights: true,
        indices: Some(Indices { input: 2, of: (0, 2), may_skip: true }),
        cuts: &const { [
            cut(&[(RESULT, 0), (0, 1)]),
            cut(&[(RESULT, 1), (1, 1), (2, 0)]),
            cut(&[(RESULT, 2), (1, 2), (2, 1)]),
        ] },
        cost: Some(matmul_cost),
        ..taking(&[is_real, is_f32, is_i32])
    }, shapes::matmul_id, [() F32[32, 5, 4] F32[32, 1, 3] I32[1, 3]];
    20 "add_id" () {Op::AddId} => Description {
        in_place: InPlace::First,
        indices: Some(Indices { input: 2, of: (1, 1), may_skip: true }),
        cuts: &const { [cut(&[(RESULT, 1), (0, 1), (2, 0)]), cut(&[(RESULT, 2), (0, 2), (2, 1)])] },
        ..taking(&[is_f32, is_f32, is_i32])
    }, shapes::add_id, [() F32[19, 2, 3] F32[19, 4] I32[2, 3]];
    21 "get_rows" () {Op::GetRows} => Description {
        takes_weights: true,
        indices: Some(Indices { input: 1, of: (0, 1), may_skip: false }),
        cuts: &const { [
            cut(&[(RESULT, 1), (1, 0)]),
            cut(&[(RESULT, 2), (0, 2), (1, 1)]),
            cut(&[(RESULT, 3), (0, 3), (1, 2)]),
        ] },
        is_exact: true,
        ..taking(&[is_any, is_i32])
    }, shapes::get_rows, [() F32[19, 5, 2, 2] I32[3, 2, 2]];
    22 "set_rows" () {Op::SetRows} => Description {
        output: Output::Scattered,
        indices: Some(Indices { input: 1, of: (RESULT, 1), may_skip: false }),
        cuts: &const { [
            cut(&[(0, 1), (1, 0)]),
            cut(&[(RESULT, 2), (0, 2), (1, 1)]),
            cut(&[(RESULT, 3), (0, 3), (1, 2)]),
        ] },
        is_exact: true,
        ..taking(&[is_f32, DType::is_integer])
    }, shapes::set_rows, [() F32[19, 5, 2, 2] I32[5, 2]];
    23 "rope" (rope) {Op::Rope(rope)} => ROPE, |x| shapes::rope(rope, 1, x),
        [(Rope::new(12, true, 1e4)) F32[16, 2, 3, 2] I32[3]];
    24 "softmax" (scale) {Op::SoftMax { scale }} => Description {
        optional: 2,
        in_place: InPlace::First,
        mask: Some(1),
        cuts: &const { [
            cut(&[(RESULT, 1), (0, 1), (1, 1)]),
            cut(&[(RESULT, 2), (0, 2), (1, 2), (2, 0)]),
            cut(&[(RESULT, 3), (0, 3), (1, 3)]),
        ] },
        ..taking(&[is_f32, is_mask, is_f32])
    }, shapes::softmax, [(0.7) F32[19, 3, 2, 2] F32[19, 3] F32[2]];
    25 "attention" (scale, softcap) {Op::Attention { scale, softcap }} => Description {
        optional: 2,
        mask: Some(3),
        cuts: &const { [
            cut(&[(0, 1), (RESULT, 2), (3, 1)]),
            Cut { repeated: &[(0, 2), (RESULT, 1), (3, 2), (4, 0)], shared: &[(1, 2), (2, 2)] },
            Cut { repeated: &[(0, 3), (RESULT, 3), (3, 3)], shared: &[(1, 3), (2, 3)] },
        ] },
        cost: Some(|x, result| times(&[2, x[1].shape()[0] + x[2].shape()[0], x[1].shape()[1], result.rows()])),
        ..taking(&[is_f32, is_real, is_real, is_mask, is_f32])
    }, shapes::attention, [(0.3, 0.0) F32[32, 3, 4] F32[32, 7, 2] F32[32, 7, 2]];
    26 "argsort" (descending) {Op::ArgSort { descending }} => RANKS, |x| shapes::ranks(x[0].shape()[0], x),
        [(true) F32[19, 3, 2, 2]];
    27 "sum_rows" () {Op::SumRows} => ROWS, |x| shapes::resized(x, |axis, len| if axis == 0 { 1 } else { len }),
        [() F32[19, 3, 2, 2]];
    28 "pad" (before, after) {Op::Pad { before, after }} => Description { is_exact: true, ..taking(&[is_f32]) },
        |x| shapes::resized(x, |axis, len| len + before[axis] as usize + after[axis] as usize),
        [([3, 1, 0, 1], [2, 0, 1, 0]) F32[19, 3, 2]];
    29 "concat" (axis) {Op::Concat { axis }} => Description { is_exact: true, ..taking(&[is_any, is_any]) }, |x| {
        let ([a, b], joined) = (shapes::shapes(x), axis as usize);
        ensure!(joined < 4, "there is no dimension {axis}");
        let alike = x[0].dtype() == x[1].dtype() && (0..4).all(|other| other == joined || a[other] == b[other]);
        ensure!(alike, "the types and the other dimensions must be equal");
        shapes::resized(x, |own, len| if own == joined { len + b[own] } else { len })
    }, [
        (0) F32[3, 70, 2] F32[40, 70, 2],
        (1) I64[19, 3, 2] I64[19, 0, 2],
        (2) F16[19, 3, 1, 2] F16[19, 3, 2, 2],
        (3) I32[19, 3, 2, 1] I32[19, 3, 2, 2],
    ];
}

/// An op that needs all these inputs, has a new result of its natural type, and cannot be cut.
const fn taking(inputs: &'static [fn(DType) -> bool]) -> Description {
    Description {
        id: 0,
        name: "",
        inputs,
        optional: 0,
        takes_weights: false,
        output: Output::Natural,
        in_place: InPlace::Never,
        indices: None,
        mask: None,
        cuts: &[],
        cost: None,
        is_exact: false,
    }
}

const fn cut(repeated: &'static [Axis]) -> Cut {
    Cut { repeated, shared: &[] }
}

const UNARY: Description = Description {
    output: Output::Float,
    in_place: InPlace::Any,
    cuts: &[
        cut(&[(RESULT, 0), (0, 0), (1, 0)]),
        cut(&[(RESULT, 1), (0, 1), (1, 1)]),
        cut(&[(RESULT, 2), (0, 2), (1, 2)]),
        cut(&[(RESULT, 3), (0, 3), (1, 3)]),
    ],
    ..taking(&[DType::is_float])
};
const COPY: Description = Description { inputs: &[is_any], output: Output::Converted, is_exact: true, ..UNARY };
const GLU: Description = Description { inputs: &[DType::is_float, DType::is_float], ..UNARY };
const BINARY: Description = Description { in_place: InPlace::AnyUnlessBroadcast, ..GLU };

/// Each row of the result comes from that row of one input.
const ROWS: Description = Description {
    cuts: &[cut(&[(RESULT, 1), (0, 1)]), cut(&[(RESULT, 2), (0, 2)]), cut(&[(RESULT, 3), (0, 3)])],
    ..taking(&[is_f32])
};
const ROWS_IN_PLACE: Description = Description { in_place: InPlace::First, ..ROWS };
const RANKS: Description = Description { is_exact: true, ..ROWS };
const ROPE: Description = Description {
    optional: 1,
    output: Output::Float,
    in_place: InPlace::First,
    cuts: &[cut(&[(RESULT, 1), (0, 1)]), cut(&[(RESULT, 2), (0, 2), (1, 0)]), cut(&[(RESULT, 3), (0, 3)])],
    ..taking(&[DType::is_float, is_i32, is_f32])
};

fn matmul_cost(inputs: &[Layout], result: &Layout) -> u64 {
    times(&[2, inputs[0].shape()[0], result.len()])
}

fn times(factors: &[usize]) -> u64 {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor as u64))
}

fn is_any(_: DType) -> bool {
    true
}

fn is_f32(dtype: DType) -> bool {
    dtype == DType::F32
}

fn is_i32(dtype: DType) -> bool {
    dtype == DType::I32
}

fn is_real(dtype: DType) -> bool {
    !dtype.is_integer()
}

fn is_mask(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::F32)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_op_has_its_own_name_and_survives_encoding() {
        let mut ids = HashMap::new();
        for Sample { op, .. } in samples() {
            let Description { id, name, .. } = op.description();
            assert_eq!(*ids.entry(name).or_insert(id), id, "{name}");
            assert_eq!(Op::from_id(id, op.parameters()), Some(op));
        }
    }

    #[test]
    fn each_cut_leaves_a_valid_node() {
        for (sample, cut) in
            samples().iter().flat_map(|sample| sample.op.description().cuts.iter().map(move |cut| (sample, cut)))
        {
            let (mut inputs, mut output) = (sample.inputs.clone(), sample.output);
            for &(operand, axis) in cut.repeated.iter().chain(cut.shared) {
                if let Some(layout) = if operand == RESULT { Some(&mut output) } else { inputs.get_mut(operand) } {
                    *layout = layout.slice(axis, 0..1).unwrap();
                }
            }
            shapes::check(&sample.op, &inputs, &output).unwrap();
        }
    }

    #[test]
    fn only_integers_index() {
        for Sample { op, inputs, .. } in samples() {
            assert!(
                op.description().indices.is_none_or(|indices| inputs[indices.input].dtype().is_integer()),
                "{op:?}"
            );
        }
    }
}
