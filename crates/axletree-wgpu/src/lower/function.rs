//! Arithmetic, activations and gates, as WGSL.

use axletree_core::{Binary, Glu, Op, Unary};

use super::Launch;

/// An op of one or two values, as an expression in `a`, `b` and two parameters.
pub(super) struct Function(&'static str, [f32; 2]);

impl Function {
    pub(super) fn of(op: &Op) -> Option<Function> {
        let plain = |text| Function(text, [0.0; 2]);
        Some(match *op {
            Op::Binary(Binary::Add) | Op::AddId => plain("a + b"),
            Op::Binary(Binary::Sub) => plain("a - b"),
            Op::Binary(Binary::Mul) => plain("a * b"),
            Op::Binary(Binary::Div) => plain("a / b"),
            Op::Unary(Unary::Affine { scale, bias }) => Function("a * p.first + p.second", [scale, bias]),
            Op::Unary(Unary::Clamp { min, max }) => Function("max(min(a, p.second), p.first)", [min, max]),
            Op::Unary(Unary::Relu) => plain("max(a, 0)"),
            Op::Unary(Unary::Sigmoid) => plain("sigmoid(a)"),
            Op::Unary(Unary::Silu) => plain("a * sigmoid(a)"),
            Op::Unary(Unary::Gelu) => plain("gelu(a)"),
            Op::Unary(Unary::Tanh) => plain("hyperbolic_tangent(a)"),
            Op::Unary(Unary::Abs) => plain("abs(a)"),
            Op::Unary(Unary::Sign) => plain("sign(a)"),
            Op::Unary(Unary::Step) => plain("f32(a > 0)"),
            Op::Unary(Unary::Elu) => plain("select(exp(clamp(a, -80, 0)) - 1, a, a > 0)"),
            Op::Unary(Unary::LeakyRelu { slope }) => Function("select(a * p.first, a, a > 0)", [slope, 0.0]),
            Op::Unary(Unary::GeluErf) => plain("gelu_erf(a)"),
            Op::Unary(Unary::GeluQuick) => plain("a * sigmoid(1.702 * a)"),
            Op::Unary(Unary::Softplus) => plain("softplus(a)"),
            // WGSL cannot spell an infinity or a NaN, and promises neither as a result.
            Op::Unary(Unary::Exp) => Function("select(exponential(a), p.first, a > 88.72283)", [f32::INFINITY, 0.0]),
            Op::Unary(Unary::Log) => {
                Function("select(select(p.second, p.first, a == 0), log(a), a > 0)", [f32::NEG_INFINITY, f32::NAN])
            }
            Op::Unary(Unary::Sqrt) => Function("select(sqrt(a), p.first, a < 0)", [f32::NAN, 0.0]),
            Op::Unary(Unary::Sin) => plain("direction(to_quarters(a)).y"),
            Op::Unary(Unary::Cos) => plain("direction(to_quarters(a)).x"),
            Op::Unary(Unary::Floor) => plain("floor(a)"),
            Op::Unary(Unary::Ceil) => plain("ceil(a)"),
            Op::Unary(Unary::Round) => plain("trunc(a + sign(a) * 0.49999997)"),
            Op::Unary(Unary::Trunc) => plain("trunc(a)"),
            Op::Glu(Glu::Relu) => plain("max(a, 0) * b"),
            Op::Glu(Glu::GeluErf) => plain("gelu_erf(a) * b"),
            Op::Glu(Glu::GeluQuick) => plain("a * sigmoid(1.702 * a) * b"),
            Op::Glu(Glu::LimitedSilu { limit }) => {
                Function("min(a, p.first) * sigmoid(min(a, p.first)) * max(min(b, p.first), -p.first)", [limit, 0.0])
            }
            Op::Glu(Glu::Silu) => plain("a * sigmoid(a) * b"),
            Op::Glu(Glu::Gelu) => plain("gelu(a) * b"),
            Op::Glu(Glu::ClampedSilu { alpha, limit }) => Function(
                "min(a, p.second) * sigmoid(p.first * min(a, p.second)) * (max(min(b, p.second), -p.second) + 1)",
                [alpha, limit],
            ),
            _ => return None,
        })
    }

    pub(super) fn add_to(self, launch: Launch) -> Launch {
        let Function(text, [first, second]) = self;
        Launch { function: Some(text), ..launch }.real("first", first).real("second", second)
    }
}
