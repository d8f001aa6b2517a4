//! The operations and what they mean. All else that is known of each is in the [`table`].

pub mod description;
mod layers;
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
    /// Float `x` → I32, rounded towards zero; or I32 `x` → F32.
    Cast,
    /// Float `x`, whose values are not read → float in its shape, with `start + step * i` in column `i`.
    Fill {
        /// The first column's value.
        start: f32,
        /// What each further column adds.
        step: f32,
    },
    /// F32 `x` → each row divided by `max(sqrt(sum(x²)), eps)`.
    L2Norm {
        /// Keeps the divisor from zero.
        eps: f32,
    },
    /// F32 `x` → each row's running sums.
    CumSum,
    /// F32 `x [len, ..]` → I32 `[k, ..]`: the indices of each row's `k` largest values, as [`Op::ArgSort`] orders them.
    TopK {
        /// How many.
        k: u32,
    },
    /// Float `x` → float in its shape: one triangle of each matrix, and zeros elsewhere.
    Triangle {
        /// Keeps what is right of the diagonal, rather than left.
        upper: bool,
        /// Keeps the diagonal too.
        diagonal: bool,
    },
    /// F32 `a [n, n, ..]`, F32 `b [k, n, ..]` → F32 `x [k, n, ..]`, for which row `i` of `b` is the sum over `j ≤ i` of
    /// `a[j, i]` times row `j` of `x`.
    SolveTriangular,
    /// As [`Op::Rope`], but with I32 `positions [n, 4]`, of which each pair takes one. With `s` the pair's index modulo
    /// the sum of the sections' `pairs`, that is the section that `s` falls in. If they are `interleaved`, it is
    /// `s % 3` while `s / 3` is below that section's count, and otherwise the last.
    MultiRope(Rope, Sections),
    /// F32 `x`, I32 `ids [taps, m]`, F32 `weights [taps, m]` → `x` with `m` entries in one dimension, each the weighted
    /// sum of the entries that its ids name. That interpolates, averages, rolls or reflects.
    Resample {
        /// The dimension.
        axis: u32,
    },
    /// F32 `x` → the largest value in each window along one dimension, and at least the lowest finite F32.
    MaxPool {
        /// The dimension.
        axis: u32,
        /// Entries in a window.
        size: u32,
        /// Entries from one window to the next.
        stride: u32,
        /// How far the windows may reach past each end.
        padding: u32,
    },
    /// Float `x [W, H, C, N]` → float `[size[0] * size[1] * C, w, h, N]`: what lies under each place of the window,
    /// with zeros in the padding.
    Im2Col {
        /// The window's width and height.
        size: [u32; 2],
        /// How it moves.
        window: Window,
    },
    /// Float `kernel [kw, kh, c, outputs]`, float `x [W, H, C, N]` → float `[w, h, outputs, N]`, their correlation.
    ///
    /// Channels and outputs fall into `C / c` groups, so with `c` of 1 it is depthwise.
    Conv2d(Window),
    /// F32 `x [taps - 1 + n, channels, sequences]`, F32 `kernel [taps, channels]` → F32 `[channels, n, sequences]`: each
    /// channel's causal convolution.
    SsmConv,
    /// Mamba's scan. F32 `states [d, e, heads, cells]`, `x [e, heads, n, sequences]`, `dt [heads, n, sequences]`,
    /// `A [1 or d, heads]`, `B` and `C [d, groups, n, sequences]`, I32 `ids [sequences]` that name the first states
    /// → one F32 row: `y` in `x`'s shape, then `[d, e, heads, sequences]` for each snapshot.
    ///
    /// With `t = softplus(dt)`, each token makes row `j` of a state `s * exp(t * A) + B * t * x[j]`, and `y[j]` is
    /// `s · C`. Neighbouring heads share a group.
    SsmScan {
        /// The states after this many of the last tokens are kept, the latest first. At most `n`, or 1.
        snapshots: u32,
    },
    /// F32 `q` and `k [d, h, n, b]`, `v [d, heads, n, sequences]`, `gate [1 or d, heads, n, sequences]`,
    /// `beta [1, heads, n, sequences]`, `state [d, d, heads, sequences]` → one F32 row, packed as for [`Op::SsmScan`].
    ///
    /// Each token multiplies row `j` of the state, `s`, by `exp(gate)` and then adds `k * beta * (v[j] - s · k)`, and
    /// `y[j]` is `s · q / sqrt(d)`. The heads of `q` and `k` are repeated whole; neighbouring sequences share theirs.
    GatedDeltaNet {
        /// As for [`Op::SsmScan`].
        snapshots: u32,
    },
    /// No part of the stable interface.
    #[doc(hidden)]
    Internal(Internal),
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
    /// `|x|`
    Abs,
    /// 1, 0 or -1, as `x` is positive, zero or negative
    Sign,
    /// 1 if `x` is positive, or else 0
    Step,
    /// `x` if it is positive, or else `exp(x) - 1`
    Elu,
    /// `x` if it is positive, or else `x * slope`
    LeakyRelu {
        /// The factor.
        slope: f32,
    },
    /// `x / 2 * (1 + erf(x / sqrt(2)))`
    GeluErf,
    /// `x * sigmoid(1.702 x)`
    GeluQuick,
    /// `ln(1 + exp(x))`
    Softplus,
    /// `exp(x)`
    Exp,
    /// `ln(x)`
    Log,
    /// `sqrt(x)`
    Sqrt,
    /// `sin(x)`
    Sin,
    /// `cos(x)`
    Cos,
    /// The greatest whole number that is not above `x`
    Floor,
    /// The least whole number that is not below `x`
    Ceil,
    /// The nearest whole number, with ties away from zero
    Round,
    /// `x` without its fraction
    Trunc,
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
    /// `relu(gate) * up`
    Relu,
    /// `gelu_erf(gate) * up`
    GeluErf,
    /// `gelu_quick(gate) * up`
    GeluQuick,
    /// `silu(min(gate, limit)) * clamp(up, -limit, limit)`
    LimitedSilu {
        /// The bound on both inputs.
        limit: f32,
    },
}

/// Ops that serve one family of models. They may change in any release, and are never sent to plugins.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Internal {
    /// Apertus's activation: `positive * x² + beta * x`, or for `x ≤ 0`, `negative * (expm1(min(x, eps)) - x) + beta * x`.
    Xielu { negative: f32, positive: f32, beta: f32, eps: f32 },
    /// `k`, `v`, `r`, `decay [d, heads, n, sequences]`, `bonus [d, heads]`, `state [d, d, heads, sequences]` → packed as
    /// for [`Op::SsmScan`]. The state has a row for each key.
    Rwkv6,
    /// `k`, `v`, `q`, `decay`, `state` → as for [`Internal::Rwkv6`].
    GatedLinearAttention { scale: f32 },
    /// `r`, `decay`, `k`, `v`, `a`, `b`, `state` → as for [`Internal::Rwkv6`], but with a row for each value.
    Rwkv7,
    /// `q [d, heads, n, streams]`, real `k [d, 1, len, streams]`, `weights [heads, n, 1, streams]`, `mask [len, n, 1, s]`
    /// → `[len, n, 1, streams]`: the mask plus the weighted sum of `relu(q · k)` over the heads.
    LightningIndexer,
    /// `mask`, I32 `picks`, `scores`, I32 `blocks [cells, count]`, I32 `extra` → the mask, hidden but for the picked
    /// cells, or blocks of cells, whose scores are not hidden, and the extra cells. The last three may have no columns,
    /// and then play no part. Entries that are out of range are passed over.
    TopKMask,
    /// Rows that each hold a square matrix → its columns divided by their sums plus `eps`; then its rows and its columns
    /// again, for each further iteration.
    Sinkhorn { size: u32, eps: f32, iterations: u32 },
    /// `x [taps * channels, steps]` → `[len, channels]`: the sums of overlapping windows, less the padding at each end.
    Col2Im { channels: u32, stride: u32, padding: u32 },
    /// `q`, `k`, `v`, `mask`, I32 `rows [count, batches]`, optional `sinks` → as for [`Op::Attention`], but each batch
    /// attends to its own list of rows of one KV cache. Padding is out of range, and reads the nearest row.
    ListedAttention { scale: f32, softcap: f32 },
}

/// How a convolution's window moves, across and down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Values from one place to the next.
    pub stride: [u32; 2],
    /// Zeros on each side.
    pub padding: [u32; 2],
    /// Values from one tap to the next.
    pub dilation: [u32; 2],
}

impl Window {
    /// A window whose taps are adjacent.
    pub fn new(stride: [u32; 2], padding: [u32; 2]) -> Window {
        Window { stride, padding, dilation: [1; 2] }
    }
}

/// How [`Op::MultiRope`] shares the pairs among a token's four positions, such as its time, row and column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sections {
    /// The pairs that each position turns.
    pub pairs: [u32; 4],
    /// Whether the first three take turns, as in Qwen3-VL, rather than follow each other, as in Qwen2-VL.
    pub interleaved: bool,
}

impl Sections {
    /// Which of the four positions turns this pair.
    pub fn position(&self, pair: usize) -> usize {
        let pairs = self.pairs.map(u64::from);
        let sector = pair as u64 % pairs.iter().sum::<u64>().max(1);
        if self.interleaved {
            let turn = (sector % 3) as usize;
            return if sector / 3 < pairs[turn] { turn } else { 3 };
        }
        (0..3).find(|&section| sector < pairs[..=section].iter().sum()).unwrap_or(3)
    }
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
