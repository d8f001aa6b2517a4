//! The operations and what they mean. All else that is known of each is in the [`table`].

pub mod description;
mod parameters;
pub(crate) mod shapes;
mod table;

use description::InPlace;

/// An operation. Shapes are innermost first, and inputs in brackets are optional.
///
/// "Float" means F32, F16 or BF16. An input *broadcasts* when each of its dimensions divides the result's and is
/// repeated whole. A new meaning is always a new variant, and a backend declines any variant that it does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// `x` → its values in order, in any shape of the same count. Real types convert; integer types stay.
    Copy,
    /// Float `a`, float `b` that broadcasts → float in `a`'s shape.
    Binary(Binary),
    /// Float `x` → float in its shape.
    Unary(Unary),
    /// Float `gate`, float `up` of the same shape → float in that shape.
    Glu(Glu),
    /// F32 `x` → each row divided by `sqrt(mean(x²) + eps)`.
    RmsNorm {
        /// Keeps the divisor from zero.
        eps: f32,
    },
    /// F32 `x` → each row less its mean, divided by `sqrt(variance + eps)`.
    LayerNorm {
        /// Keeps the divisor from zero.
        eps: f32,
    },
    /// Real `w [k, m, a, b]`, float `x [k, n, A, B]` → F32 `[m, n, A, B]`, the dot products of their rows.
    ///
    /// `a` divides `A`, and batch `i` uses matrix `i / (A / a)`; likewise `b`. A backend may round `x` to `w`'s
    /// precision: to 8 bits in blocks if `w` is quantized.
    MatMul,
    /// Real `w [k, m, experts]`, F32 `x [k, used or 1, n]`, I32 `ids [used, n]` → F32 `[m, used, n]`: each row of
    /// `x` times the matrix that its id names. An id of -1 gives a row of zeros.
    MatMulId,
    /// F32 `x [k, used, n]`, F32 `bias [k, experts]`, I32 `ids [used, n]` → `x` plus the rows that the ids name.
    /// An id of -1 adds nothing.
    AddId,
    /// `table [k, rows, a, b]`, I32 `ids [n, a, b]` → F32 `[k, n, a, b]`. An integer table keeps its type.
    GetRows,
    /// F32 `x [k, n, A, B]`, I32 or I64 `ids [n, a, b]` that broadcasts → the named rows of a real result
    /// `[k, rows, A, B]`, whose other rows are kept. Of repeated ids, the last wins.
    SetRows,
    /// Float `x [d, heads, n, b]`, I32 `positions [n]`, \[F32 `factors [dims / 2]` that divide the frequencies\]
    /// → `x` with its first `dims` values turned in pairs, which are `(i, i + dims / 2)` if `halves` and otherwise
    /// `(2i, 2i + 1)`. Pair `i` turns by `position * base^(-2i / dims) * (scale * (1 - e) + e) / factors[i]` and is
    /// multiplied by `magnitude`, where `e = extrapolation * (1 - clamp((i - low) / max(high - low, 0.001), 0, 1))`
    /// and `ramp` is `[low, high]`.
    Rope(Rope),
    /// F32 `x [k, n, A, B]`, \[F16 or F32 `mask [k, n or more, a, b]` that broadcasts\], \[F32 `sinks [A]`\]
    /// → the softmax of each row of `x * scale + mask`.
    ///
    /// A sink is one more logit, whose share is dropped. A row that is wholly masked gives zeros.
    SoftMax {
        /// Multiplies `x`.
        scale: f32,
    },
    /// F32 `q [d, n, heads, B]`, real `k [d, len, groups, b]`, real `v [e, len, groups, b]`,
    /// \[F16 or F32 `mask [len, n or more, a, c]` that broadcasts\], \[F32 `sinks [heads]`\] → F32 `[e, heads, n, B]`.
    ///
    /// Heads share keys as batches share matrices in [`Op::MatMul`]. Masks and sinks act as in [`Op::SoftMax`].
    Attention {
        /// Multiplies `q · k`.
        scale: f32,
        /// Unless 0, a scaled score `s` becomes `softcap * tanh(s / softcap)` before the mask is added.
        softcap: f32,
    },
    /// F32 `x` → I32 in its shape: each row's indices in the order of its values. Ties keep their order.
    ArgSort {
        /// Largest first.
        descending: bool,
    },
    /// F32 `x [k, ..]` → F32 `[1, ..]`.
    SumRows,
    /// F32 `x` → `x` with zeros around it.
    Pad {
        /// Zeros before each dimension.
        before: [u32; 4],
        /// Zeros after each dimension.
        after: [u32; 4],
    },
    /// `a`, `b` of its type and of its shape in the other dimensions → `a` followed by `b`.
    Concat {
        /// The dimension in which they are joined.
        axis: u32,
    },
}

/// Arithmetic on two values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
    /// `a / b`
    Div,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unary {
    /// `x * scale + bias`
    Affine {
        /// The factor.
        scale: f32,
        /// The term.
        bias: f32,
    },
    /// `x.min(max).max(min)`
    Clamp {
        /// The least result.
        min: f32,
        /// The greatest result.
        max: f32,
    },
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `x * sigmoid(x)`
    Silu,
    /// `x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 x³)))`
    Gelu,
    /// `tanh(x)`
    Tanh,
}

/// A gate.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Glu {
    /// `silu(gate) * up`
    Silu,
    /// `gelu(gate) * up`
    Gelu,
    /// gpt-oss's: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, where `g = min(gate, limit)`.
    ClampedSilu {
        /// The sigmoid's slope.
        alpha: f32,
        /// The bound on both inputs.
        limit: f32,
    },
}

/// Rotary position embedding.
///
/// Pair `i` turns by `position * frequency(i) / factors[i]` and is multiplied by `magnitude`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many values of each row turn; the rest are copied.
    pub dims: u32,
    /// Pairs `(i, i + dims / 2)`, as in NeoX and Qwen, rather than `(2i, 2i + 1)`.
    pub halves: bool,
    /// The base of the frequencies, such as 10,000.
    pub base: f32,
    /// Multiplies frequencies: `1 / factor` for linear and YaRN scaling.
    pub scale: f32,
    /// Multiplies the results. It includes YaRN's `1 + 0.1 ln(factor)`.
    pub magnitude: f32,
    /// YaRN: how far the fast pairs escape `scale`, from 0 (off) to 1.
    pub extrapolation: f32,
    /// YaRN: the pair indices between which that escape fades out.
    pub ramp: [f32; 2],
}

impl Rope {
    /// Unscaled rotation.
    pub fn new(dims: u32, halves: bool, base: f32) -> Rope {
        Rope { dims, halves, base, scale: 1.0, magnitude: 1.0, extrapolation: 0.0, ramp: [0.0; 2] }
    }

    /// YaRN's unrounded [`ramp`](Rope::ramp) for a model trained on `context` positions.
    pub fn yarn_ramp(&self, context: f32, beta_fast: f32, beta_slow: f32) -> [f32; 2] {
        [beta_fast, beta_slow]
            .map(|turns| self.dims as f32 * (context / (turns * std::f32::consts::TAU)).ln() / (2.0 * self.base.ln()))
    }

    /// Radians per position of this pair.
    pub fn frequency(&self, pair: usize) -> f32 {
        let [low, high] = self.ramp.map(f64::from);
        let escape =
            (1.0 - ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)) * f64::from(self.extrapolation);
        let plain = f64::from(self.base).powf(-2.0 * pair as f64 / f64::from(self.dims));
        (plain * (f64::from(self.scale) * (1.0 - escape) + escape)) as f32
    }
}

impl Op {
    /// A short name for messages and profiles.
    pub fn name(&self) -> &'static str {
        if matches!(self, Op::Glu(_)) { "glu" } else { self.description().name }
    }

    /// Whether the result may lie exactly on this input. No other overlap is ever allowed.
    pub fn may_overwrite(&self, input: usize) -> bool {
        match self.description().in_place {
            InPlace::Never => false,
            InPlace::First => input == 0,
            InPlace::Any | InPlace::AnyUnlessBroadcast => true,
        }
    }
}
