//! Versions, statuses, kinds and op ids. A number is never reused.

/// A host loads only plugins of its own major version.
pub const AXLETREE_ABI_MAJOR: u32 = 1;
/// Any minor version loads in any other.
pub const AXLETREE_ABI_MINOR: u32 = 0;

/// Success. With any other status, write the cause and the remedy into the message.
pub const AXLETREE_OK: i32 = 0;
/// The backend or its driver failed. An unknown status means this too.
pub const AXLETREE_FAILED: i32 = 1;
/// An argument makes no sense.
pub const AXLETREE_INVALID_INPUT: i32 = 2;
/// A file, device or name does not exist.
pub const AXLETREE_NOT_FOUND: i32 = 3;
/// Reading or writing a file or connection failed.
pub const AXLETREE_IO: i32 = 4;
/// The request is valid, but the backend cannot do it.
pub const AXLETREE_UNSUPPORTED: i32 = 5;
/// Memory ran out.
pub const AXLETREE_OUT_OF_MEMORY: i32 = 6;
/// The run's is_cancelled returned true.
pub const AXLETREE_CANCELLED: i32 = 7;
/// A row or expert index in a tensor's data is out of range.
pub const AXLETREE_BAD_INDEX: i32 = 8;
/// The device is gone and must be opened again.
pub const AXLETREE_DEVICE_LOST: i32 = 9;

/// A GPU with its own memory.
pub const AXLETREE_KIND_GPU: u32 = 1;
/// A GPU that shares the host's memory.
pub const AXLETREE_KIND_INTEGRATED_GPU: u32 = 2;
/// The host's processors.
pub const AXLETREE_KIND_CPU: u32 = 3;
/// A helper for a few ops beside the CPU.
pub const AXLETREE_KIND_ACCELERATOR: u32 = 4;
/// An emulated GPU, used only when named. An unknown kind means this too.
pub const AXLETREE_KIND_SOFTWARE: u32 = 5;

/// The device cannot run the node, and the message says why. An unknown answer means this too.
pub const AXLETREE_SUPPORT_NO: u32 = 0;
/// The device can run the node.
pub const AXLETREE_SUPPORT_YES: u32 = 1;
/// It can, and fast enough to be worth copying weights from the host for.
pub const AXLETREE_SUPPORT_OFFLOAD: u32 = 2;

/// x -> its values in order, in any shape of the same count. Real types convert; integer types stay.
pub const AXLETREE_OP_COPY: u32 = 1;
/// Float a, float b that broadcasts -> a + b.
pub const AXLETREE_OP_ADD: u32 = 2;
/// As ADD -> a - b.
pub const AXLETREE_OP_SUB: u32 = 3;
/// As ADD -> a * b.
pub const AXLETREE_OP_MUL: u32 = 4;
/// As ADD -> a / b.
pub const AXLETREE_OP_DIV: u32 = 5;
/// Float x -> x * scale + bias. Reals: scale, bias.
pub const AXLETREE_OP_AFFINE: u32 = 6;
/// Float x -> fmax(fmin(x, max), min). Reals: min, max.
pub const AXLETREE_OP_CLAMP: u32 = 7;
/// Float x -> fmax(x, 0).
pub const AXLETREE_OP_RELU: u32 = 8;
/// Float x -> 1 / (1 + exp(-x)).
pub const AXLETREE_OP_SIGMOID: u32 = 9;
/// Float x -> x * sigmoid(x).
pub const AXLETREE_OP_SILU: u32 = 10;
/// Float x -> x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))).
pub const AXLETREE_OP_GELU: u32 = 11;
/// Float x -> tanh(x).
pub const AXLETREE_OP_TANH: u32 = 12;
/// Float gate, float up of the same shape -> silu(gate) * up.
pub const AXLETREE_OP_GLU_SILU: u32 = 13;
/// As GLU_SILU -> gelu(gate) * up.
pub const AXLETREE_OP_GLU_GELU: u32 = 14;
/// As GLU_SILU -> g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1), where g = fmin(gate, limit).
/// Reals: alpha, limit.
pub const AXLETREE_OP_GLU_CLAMPED_SILU: u32 = 15;
/// F32 x -> each row divided by sqrt(mean(x^2) + eps). Reals: eps.
pub const AXLETREE_OP_RMS_NORM: u32 = 16;
/// F32 x -> each row less its mean, divided by sqrt(variance + eps). Reals: eps.
pub const AXLETREE_OP_LAYER_NORM: u32 = 17;
/// Real `w [k, m, a, b]`, float `x [k, n, A, B]` -> F32 `[m, n, A, B]`, the dot products of their rows. Batch i uses
/// matrix i / (A / a); likewise b. x may be rounded to w's precision: to 8 bits in blocks if w is quantized.
pub const AXLETREE_OP_MATMUL: u32 = 18;
/// Real `w [k, m, experts]`, F32 `x [k, used or 1, n]`, I32 `ids [used, n]` -> F32 `[m, used, n]`: each row of x times
/// the matrix that its id names. An id of -1 gives zeros.
pub const AXLETREE_OP_MATMUL_ID: u32 = 19;
/// F32 `x [k, used, n]`, F32 `bias [k, experts]`, I32 `ids [used, n]` -> x plus the named rows. -1 adds nothing.
pub const AXLETREE_OP_ADD_ID: u32 = 20;
/// `table [k, rows, a, b]`, I32 `ids [n, a, b]` -> F32 `[k, n, a, b]`. An integer table keeps its type.
pub const AXLETREE_OP_GET_ROWS: u32 = 21;
/// F32 `x [k, n, A, B]`, I32 or I64 `ids [n, a, b]` that broadcasts -> the named rows of a real result
/// `[k, rows, A, B]`, whose other rows are kept. Of repeated ids, the last wins.
pub const AXLETREE_OP_SET_ROWS: u32 = 22;
/// Float `x [d, heads, n, b]`, I32 `positions [n]`, optional F32 `factors [dims / 2]` -> x with its first dims values
/// turned in pairs, which are (i, i + dims / 2) if halves is 1 and otherwise (2i, 2i + 1). Pair i turns by
/// `position * base^(-2i / dims) * (scale * (1 - e) + e) / factors[i]` and is multiplied by magnitude, where
/// e = extrapolation * (1 - clamp((i - low) / fmax(high - low, 0.001), 0, 1)).
/// Reals: base, scale, magnitude, extrapolation, low, high. Integers: dims, halves.
pub const AXLETREE_OP_ROPE: u32 = 23;
/// F32 `x [k, n, A, B]`, optional F16 or F32 `mask [k, n or more, a, b]` that broadcasts, optional F32 `sinks [A]`
/// -> the softmax of each row of x * scale + mask. A sink is one more logit, whose share is dropped. A wholly masked
/// row gives zeros. Reals: scale.
pub const AXLETREE_OP_SOFTMAX: u32 = 24;
/// F32 `q [d, n, heads, B]`, real `k [d, len, groups, b]`, real `v [e, len, groups, b]`, optional mask and sinks as in
/// SOFTMAX -> F32 `[e, heads, n, B]`. Heads share keys as batches share matrices in MATMUL. Unless softcap is 0, a
/// scaled score s becomes softcap * tanh(s / softcap) before the mask is added. Reals: scale, softcap.
pub const AXLETREE_OP_ATTENTION: u32 = 25;
/// F32 x -> I32: each row's indices in the order of its values. Ties keep their order. Integers: descending.
pub const AXLETREE_OP_ARGSORT: u32 = 26;
/// F32 `x [k, ..]` -> F32 `[1, ..]`.
pub const AXLETREE_OP_SUM_ROWS: u32 = 27;
/// F32 x -> x with zeros around it. Integers: the zeros before each dimension, then those after each.
pub const AXLETREE_OP_PAD: u32 = 28;
