//! The one description of each op. A variant that has no entry here does not compile.

use super::description::{Axis, Cut, Description, InPlace, Indices, Output, RESULT, Sample};
use super::parameters::{Cursor, Names, Parameter, Parameters};
use super::shapes::{self, Natural};
use super::{Binary, Glu, Internal, Op, Rope, Sections, Unary, Window, layers};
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
    30 "abs" () {Op::Unary(Unary::Abs)} => UNARY, shapes::like_first, [() F32[19, 3]];
    31 "sign" () {Op::Unary(Unary::Sign)} => UNARY, shapes::like_first, [() F32[19, 3]];
    32 "step" () {Op::Unary(Unary::Step)} => UNARY, shapes::like_first, [() F32[19, 3]];
    33 "elu" () {Op::Unary(Unary::Elu)} => UNARY, shapes::like_first, [() F32[19, 3]];
    34 "gelu_erf" () {Op::Unary(Unary::GeluErf)} => UNARY, shapes::like_first, [() F32[19, 3]];
    35 "gelu_quick" () {Op::Unary(Unary::GeluQuick)} => UNARY, shapes::like_first, [() F32[19, 3]];
    36 "softplus" () {Op::Unary(Unary::Softplus)} => UNARY, shapes::like_first, [() F32[19, 3]];
    37 "exp" () {Op::Unary(Unary::Exp)} => UNARY, shapes::like_first, [() F32[19, 3]];
    38 "log" () {Op::Unary(Unary::Log)} => UNARY, shapes::like_first, [() F32[19, 3]];
    39 "sqrt" () {Op::Unary(Unary::Sqrt)} => UNARY, shapes::like_first, [() F32[19, 3]];
    40 "sin" () {Op::Unary(Unary::Sin)} => UNARY, shapes::like_first, [() F32[19, 3]];
    41 "cos" () {Op::Unary(Unary::Cos)} => UNARY, shapes::like_first, [() F32[19, 3]];
    42 "floor" () {Op::Unary(Unary::Floor)} => UNARY, shapes::like_first, [() F32[19, 3]];
    43 "ceil" () {Op::Unary(Unary::Ceil)} => UNARY, shapes::like_first, [() F32[19, 3]];
    44 "round" () {Op::Unary(Unary::Round)} => UNARY, shapes::like_first, [() F32[19, 3]];
    45 "trunc" () {Op::Unary(Unary::Trunc)} => UNARY, shapes::like_first, [() F32[19, 3]];
    46 "leaky_relu" (slope) {Op::Unary(Unary::LeakyRelu { slope })} => UNARY, shapes::like_first, [(0.1) F32[19, 3]];
    47 "glu_relu" () {Op::Glu(Glu::Relu)} => GLU, shapes::all_alike, [() F32[19, 3] F32[19, 3]];
    48 "glu_gelu_erf" () {Op::Glu(Glu::GeluErf)} => GLU, shapes::all_alike, [() F32[19, 3] F32[19, 3]];
    49 "glu_gelu_quick" () {Op::Glu(Glu::GeluQuick)} => GLU, shapes::all_alike, [() F32[19, 3] F32[19, 3]];
    50 "glu_limited_silu" (limit) {Op::Glu(Glu::LimitedSilu { limit })} => GLU, shapes::all_alike,
        [(2.5) F32[19, 3] F32[19, 3]];
    51 "cast" () {Op::Cast} => Description { cuts: UNARY.cuts, ..taking(&[|dtype| dtype.is_float() || is_i32(dtype)]) },
        |x| Ok((if x[0].dtype().is_float() { DType::I32 } else { DType::F32 }, x[0].shape())),
        [() F32[1, 40, 2], () I32[19, 3]];
    52 "fill" (start, step) {Op::Fill { start, step }} => Description { cuts: ROWS.cuts, ..UNARY }, shapes::like_first,
        [(f32::NEG_INFINITY, 0.0) F32[19, 3], (3.0, 0.5) F32[2100, 2]];
    53 "l2_norm" (eps) {Op::L2Norm { eps }} => ROWS_IN_PLACE, |x| shapes::norm(eps, x),
        [(1e-6) F32[19, 3, 2, 2], (5.0) F32[19, 3]];
    54 "cumsum" () {Op::CumSum} => ROWS_IN_PLACE, shapes::like_first, [() F32[300, 3, 2]];
    55 "top_k" (k) {Op::TopK { k }} => RANKS, |x| shapes::ranks(k as usize, x),
        [(1) F32[19, 3], (19) F32[19, 3], (7) F32[300, 3, 2, 2]];
    56 "triangle" (upper, diagonal) {Op::Triangle { upper, diagonal }} =>
        Description { cuts: UNARY.cuts.split_at(2).1, is_exact: true, ..UNARY }, shapes::like_first,
        [(true, true) F32[9, 9, 2], (true, false) F32[5, 9], (false, true) F32[9, 5], (false, false) F32[9, 9, 2]];
    57 "solve_triangular" () {Op::SolveTriangular} => Description {
        cost: Some(|x, result| times(&[x[0].shape()[0], result.len()])),
        ..taking(&[is_f32, is_f32])
    }, layers::solve_triangular, [() F32[6, 6, 2, 2] F32[70, 6, 2, 2]];
    58 "multi_rope" (rope, sections) {Op::MultiRope(rope, sections)} => ROPE, |x| shapes::rope(rope, 4, x), [
        (Rope::new(20, true, 1e2), Sections { pairs: [2, 3, 1, 1], interleaved: false }) F32[24, 2, 3, 2] I32[3, 4],
        (Rope::new(20, true, 1e2), Sections { pairs: [4, 3, 2, 0], interleaved: true }) F32[20, 2, 3] I32[3, 4] F32[10],
    ];
    59 "resample" (axis) {Op::Resample { axis }} => Description {
        indices: Some(Indices { input: 1, of: (0, axis as usize), may_skip: false }),
        ..taking(&[is_f32, is_i32, is_f32])
    }, |x| layers::resample(axis, x), [
        (0) F32[19, 3, 2] I32[4, 30] F32[4, 30],
        (1) F32[19, 5, 2] I32[2, 7] F32[2, 7],
        (3) F32[19, 2, 2, 3] I32[1, 4] F32[1, 4],
    ];
    60 "max_pool" (axis, size, stride, padding) {Op::MaxPool { axis, size, stride, padding }} =>
        Description { is_exact: true, ..taking(&[is_f32]) }, |x| layers::max_pool(axis, size, stride, padding, x),
        [(0, 3, 2, 1) F32[19, 3, 2], (1, 2, 1, 2) F32[19, 5, 2]];
    61 "im2col" (size, window) {Op::Im2Col { size, window }} =>
        Description { output: Output::Float, is_exact: true, ..taking(&[DType::is_float]) },
        |x| layers::im2col(size, window, x),
        [([3, 2], SKEWED) F32[19, 7, 5, 2], ([8, 2], Window::new([8, 2], [3, 0])) F32[19, 4, 3]];
    62 "conv2d" (window) {Op::Conv2d(window)} => Description {
        output: Output::Float,
        cost: Some(|x, result| times(&[2, x[0].len() / x[0].shape()[3].max(1), result.len()])),
        ..taking(&[DType::is_float, DType::is_float])
    }, |x| layers::conv2d(window, x), [
        (SKEWED) F32[3, 2, 5, 7] F32[19, 7, 5, 2],
        (Window::new([1, 1], [1, 1])) F32[3, 3, 1, 4] F32[40, 5, 4, 2],
        (Window::new([1, 1], [0, 0])) F32[2, 1, 70, 200] F32[4, 1, 140],
    ];
    63 "ssm_conv" () {Op::SsmConv} => taking(&[is_f32, is_f32]), layers::ssm_conv,
        [() F32[4, 300, 2] F32[4, 300], () F32[72, 19, 2] F32[3, 19]];
    64 "ssm_scan" (snapshots) {Op::SsmScan { snapshots }} => Description {
        indices: Some(Indices { input: 6, of: (0, 3), may_skip: false }),
        cost: Some(|x, _| times(&[5, x[0].shape()[0], x[1].len()])),
        ..taking(&[is_f32, is_f32, is_f32, is_f32, is_f32, is_f32, is_i32])
    }, |x| layers::ssm_scan(snapshots, x), [
        (1) F32[19, 5, 4, 3] F32[5, 4, 3, 2] F32[4, 3, 2] F32[1, 4] F32[19, 2, 3, 2] F32[19, 2, 3, 2] I32[2],
        (3) F32[9, 70, 2] F32[70, 2, 33] F32[2, 33] F32[1, 2] F32[9, 1, 33] F32[9, 1, 33] I32[1],
        (1) F32[16, 1, 140, 3] F32[1, 140, 3, 2] F32[140, 3, 2] F32[16, 140] F32[16, 2, 3, 2] F32[16, 2, 3, 2] I32[2],
        (2) F32[9, 3, 2] F32[3, 2, 33] F32[2, 33] F32[9, 2] F32[9, 1, 33] F32[9, 1, 33] I32[1],
    ];
    65 "gated_delta_net" (snapshots) {Op::GatedDeltaNet { snapshots }} => recurrence(&[is_f32 as Allows; 6]),
        |x| layers::gated_delta_net(snapshots, x), [
        (1) F32[19, 2, 3] F32[19, 2, 3] F32[19, 4, 3, 2] F32[1, 4, 3, 2] F32[1, 4, 3, 2] F32[19, 19, 4, 2],
        (2) F32[19, 2, 3] F32[19, 1, 3] F32[19, 2, 3] F32[19, 2, 3] F32[1, 2, 3] F32[19, 19, 2],
        (3) F32[70, 1, 33] F32[70, 1, 33] F32[70, 1, 33] F32[1, 1, 33] F32[1, 1, 33] F32[70, 70],
        (1) F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[1, 1, 33] F32[35, 35],
        (1) F32[5, 1, 0] F32[5, 1, 0] F32[5, 1, 0] F32[1, 1, 0] F32[1, 1, 0] F32[5, 5],
    ];

    0x1_0000 "xielu" (negative, positive, beta, eps) {Op::Internal(Internal::Xielu { negative, positive, beta, eps })} =>
        UNARY, shapes::like_first, [(0.8, 0.6, 0.5, -1e-2) F32[19, 3]];
    0x1_0001 "rwkv6" () {Op::Internal(Internal::Rwkv6)} => recurrence(&[is_f32 as Allows; 6]),
        |x| layers::linear_attention(4, x),
        [() F32[19, 2, 3, 2] F32[19, 2, 3, 2] F32[19, 2, 3, 2] F32[19, 2, 3, 2] F32[19, 2] F32[19, 19, 2, 2]];
    0x1_0002 "gated_linear_attention" (scale) {Op::Internal(Internal::GatedLinearAttention { scale })} =>
        recurrence(&[is_f32 as Allows; 5]), |x| layers::linear_attention(4, x),
        [(0.7) F32[70, 2, 3] F32[70, 2, 3] F32[70, 2, 3] F32[70, 2, 3] F32[70, 70, 2]];
    0x1_0003 "rwkv7" () {Op::Internal(Internal::Rwkv7)} => recurrence(&[is_f32 as Allows; 7]),
        |x| layers::linear_attention(6, x), [
        () F32[19, 2, 3] F32[19, 2, 3] F32[19, 2, 3] F32[19, 2, 3] F32[19, 2, 3] F32[19, 2, 3] F32[19, 19, 2],
        () F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[35, 1, 33] F32[35, 35],
    ];
    0x1_0004 "lightning_indexer" () {Op::Internal(Internal::LightningIndexer)} => Description {
        cost: Some(|x, result| times(&[2, x[0].shape()[0], x[0].shape()[1], result.len()])),
        ..taking(&[is_f32, is_real, is_f32, is_mask])
    }, layers::lightning_indexer, [() F32[32, 35, 2, 2] F32[32, 1, 50, 2] F32[35, 2, 1, 2] F32[50, 2]];
    0x1_0005 "top_k_mask" () {Op::Internal(Internal::TopKMask)} =>
        Description { is_exact: true, ..taking(&[is_mask, is_i32, is_f32, is_i32, is_i32]) }, layers::top_k_mask, [
        () F16[10, 3] I32[4, 3, 2] F32[0] I32[0] I32[0],
        () F32[10, 3] I32[4, 3, 2] F32[7, 3, 2] I32[2, 7] I32[1, 3, 2],
    ];
    0x1_0006 "sinkhorn" (size, eps, iterations) {Op::Internal(Internal::Sinkhorn { size, eps, iterations })} =>
        ROWS_IN_PLACE, |x| layers::sinkhorn(size, x), [(4, 2.0, 3) F32[16, 5]];
    0x1_0007 "col2im" (channels, stride, padding) {Op::Internal(Internal::Col2Im { channels, stride, padding })} =>
        taking(&[is_f32]), |x| layers::col2im(channels, stride, padding, x), [(3, 2, 1) F32[15, 7]];
    0x1_0008 "listed_attention" (scale, softcap) {Op::Internal(Internal::ListedAttention { scale, softcap })} =>
        Description {
            optional: 1,
            mask: Some(3),
            cuts: &[Cut { repeated: &[(0, 2), (RESULT, 1), (3, 2), (5, 0)], shared: &[(1, 2), (2, 2)] }],
            cost: Some(|x, result| times(&[2, x[1].shape()[0] + x[2].shape()[0], x[4].shape()[0], result.rows()])),
            ..taking(&[is_f32, is_real, is_real, is_mask, is_i32, is_f32])
        }, shapes::listed_attention, [
        (9.0, 0.0) F32[32, 1, 4, 3] F32[32, 10, 2] F32[32, 10, 2] F16[150, 1, 1, 3] I32[150, 3] F32[4],
        (9.0, 2.0) F32[32, 19, 2, 2] F32[32, 40, 1] F32[32, 40, 1] F16[2, 19, 1, 2] I32[2, 2],
    ];
}

/// A window that moves differently in each way.
const SKEWED: Window = Window { stride: [2, 1], padding: [2, 1], dilation: [1, 3] };

type Allows = fn(DType) -> bool;

/// Its first input has a row for each head and token, and its state is square.
const fn recurrence(inputs: &'static [Allows]) -> Description {
    Description { cost: Some(|x, _| times(&[7, x[0].shape()[0], x[2].len()])), ..taking(inputs) }
}

/// An op that needs all these inputs, has a new result of its natural type, and cannot be cut.
const fn taking(inputs: &'static [Allows]) -> Description {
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
