// Axletree's plugin ABI. Licensed under MIT or Apache-2.0. Generated from the Rust source: do not edit.
//
// A plugin is a shared library that defines axletree_backend_init. The host checks every shape and range, and orders
// all reads and writes, before it calls the plugin. The plugin in turn promises:
//
// - Any thread may call any function at any time, except that one thread uses a stream at a time.
// - No exception or longjmp leaves a function, and no bytes in a tensor make a kernel misbehave.
// - A function that fails leaves nothing of its own work in flight.
// - It stays within the buffer for every node that it supports, and weights stay within their padded_size.
//
// A struct that starts with `size` may grow in a later minor version. Set it to sizeof the struct, and leave what you
// do not implement zero. Read a field of the host's that a later minor version adds only if `size` reaches it. Nothing
// else changes within a major version, and no number is ever reused: a new meaning is a new op. A field is required
// unless it says that it is optional. Strings are UTF-8. A pointer from the host lives for the call, unless the
// function says otherwise.
//
// In the ops, shapes are innermost first. "Float" is F32, F16 or BF16, and "real" is any type but I32 and I64. An input
// broadcasts when each of its dimensions divides the result's, and is repeated whole.

#ifndef AXLETREE_H
#define AXLETREE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define AXLETREE_EXPORT __declspec(dllexport)
#else
#define AXLETREE_EXPORT __attribute__((visibility("default")))
#endif

// The element types. Their ids and block formats are those of GGUF files.
#define AXLETREE_TYPE_F32 0 // 1 in 4 bytes
#define AXLETREE_TYPE_F16 1 // 1 in 2 bytes
#define AXLETREE_TYPE_Q4_0 2 // 32 in 18 bytes
#define AXLETREE_TYPE_Q4_1 3 // 32 in 20 bytes
#define AXLETREE_TYPE_Q5_0 6 // 32 in 22 bytes
#define AXLETREE_TYPE_Q5_1 7 // 32 in 24 bytes
#define AXLETREE_TYPE_Q8_0 8 // 32 in 34 bytes
#define AXLETREE_TYPE_Q2_K 10 // 256 in 84 bytes
#define AXLETREE_TYPE_Q3_K 11 // 256 in 110 bytes
#define AXLETREE_TYPE_Q4_K 12 // 256 in 144 bytes
#define AXLETREE_TYPE_Q5_K 13 // 256 in 176 bytes
#define AXLETREE_TYPE_Q6_K 14 // 256 in 210 bytes
#define AXLETREE_TYPE_IQ2_XXS 16 // 256 in 66 bytes
#define AXLETREE_TYPE_IQ2_XS 17 // 256 in 74 bytes
#define AXLETREE_TYPE_IQ3_XXS 18 // 256 in 98 bytes
#define AXLETREE_TYPE_IQ1_S 19 // 256 in 50 bytes
#define AXLETREE_TYPE_IQ4_NL 20 // 32 in 18 bytes
#define AXLETREE_TYPE_IQ3_S 21 // 256 in 110 bytes
#define AXLETREE_TYPE_IQ2_S 22 // 256 in 82 bytes
#define AXLETREE_TYPE_IQ4_XS 23 // 256 in 136 bytes
#define AXLETREE_TYPE_I32 26 // 1 in 4 bytes
#define AXLETREE_TYPE_I64 27 // 1 in 8 bytes
#define AXLETREE_TYPE_IQ1_M 29 // 256 in 56 bytes
#define AXLETREE_TYPE_BF16 30 // 1 in 2 bytes
#define AXLETREE_TYPE_TQ1_0 34 // 256 in 54 bytes
#define AXLETREE_TYPE_TQ2_0 35 // 256 in 66 bytes
#define AXLETREE_TYPE_MXFP4 39 // 32 in 17 bytes
#define AXLETREE_TYPE_NVFP4 40 // 64 in 36 bytes
#define AXLETREE_TYPE_Q1_0 41 // 128 in 18 bytes
#define AXLETREE_TYPE_Q2_0 42 // 64 in 18 bytes
#define AXLETREE_TYPE_F8_E4M3 43 // 1 in 1 bytes

// The ops. Inputs in brackets are optional.

// `x` -> its values in order, in any shape of the same count. Real types convert; integer types stay.
#define AXLETREE_OP_COPY 1

// Float `a`, float `b` that broadcasts -> float in `a`'s shape.
// `a + b`
#define AXLETREE_OP_ADD 2

// Float `a`, float `b` that broadcasts -> float in `a`'s shape.
// `a - b`
#define AXLETREE_OP_SUB 3

// Float `a`, float `b` that broadcasts -> float in `a`'s shape.
// `a * b`
#define AXLETREE_OP_MUL 4

// Float `a`, float `b` that broadcasts -> float in `a`'s shape.
// `a / b`
#define AXLETREE_OP_DIV 5

// Float `x` -> float in its shape.
// `x * scale + bias`
// Reals: scale, bias.
#define AXLETREE_OP_AFFINE 6

// Float `x` -> float in its shape.
// `x.min(max).max(min)`
// Reals: min, max.
#define AXLETREE_OP_CLAMP 7

// Float `x` -> float in its shape.
// `max(x, 0)`
#define AXLETREE_OP_RELU 8

// Float `x` -> float in its shape.
// `1 / (1 + exp(-x))`
#define AXLETREE_OP_SIGMOID 9

// Float `x` -> float in its shape.
// `x * sigmoid(x)`
#define AXLETREE_OP_SILU 10

// Float `x` -> float in its shape.
// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))`
#define AXLETREE_OP_GELU 11

// Float `x` -> float in its shape.
// `tanh(x)`
#define AXLETREE_OP_TANH 12

// Float `gate`, float `up` of the same shape -> float in that shape.
// `silu(gate) * up`
#define AXLETREE_OP_GLU_SILU 13

// Float `gate`, float `up` of the same shape -> float in that shape.
// `gelu(gate) * up`
#define AXLETREE_OP_GLU_GELU 14

// Float `gate`, float `up` of the same shape -> float in that shape.
// gpt-oss's: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, where `g = min(gate, limit)`.
// Reals: alpha, limit.
#define AXLETREE_OP_GLU_CLAMPED_SILU 15

// F32 `x` -> each row divided by `sqrt(mean(x^2) + eps)`.
// Reals: eps.
#define AXLETREE_OP_RMS_NORM 16

// F32 `x` -> each row less its mean, divided by `sqrt(variance + eps)`.
// Reals: eps.
#define AXLETREE_OP_LAYER_NORM 17

// Real `w [k, m, a, b]`, float `x [k, n, A, B]` -> F32 `[m, n, A, B]`, the dot products of their rows.
//
// `a` divides `A`, and batch `i` uses matrix `i / (A / a)`; likewise `b`. A backend may round `x` to `w`'s
// precision: to 8 bits in blocks if `w` is quantized.
#define AXLETREE_OP_MATMUL 18

// Real `w [k, m, experts]`, F32 `x [k, used or 1, n]`, I32 `ids [used, n]` -> F32 `[m, used, n]`: each row of
// `x` times the matrix that its id names. An id of -1 gives a row of zeros.
#define AXLETREE_OP_MATMUL_ID 19

// F32 `x [k, used, n]`, F32 `bias [k, experts]`, I32 `ids [used, n]` -> `x` plus the rows that the ids name.
// An id of -1 adds nothing.
#define AXLETREE_OP_ADD_ID 20

// `table [k, rows, a, b]`, I32 `ids [n, a, b]` -> F32 `[k, n, a, b]`. An integer table keeps its type.
#define AXLETREE_OP_GET_ROWS 21

// F32 `x [k, n, A, B]`, I32 or I64 `ids [n, a, b]` that broadcasts -> the named rows of a real result
// `[k, rows, A, B]`, whose other rows are kept. Of repeated ids, the last wins.
#define AXLETREE_OP_SET_ROWS 22

// Float `x [d, heads, n, b]`, I32 `positions [n]`, [F32 `factors [dims / 2]` that divide the frequencies]
// -> `x` with its first `dims` values turned in pairs, which are `(i, i + dims / 2)` if `halves` and otherwise
// `(2i, 2i + 1)`. Pair `i` turns by `position * base^(-2i / dims) * (scale * (1 - e) + e) / factors[i]` and is
// multiplied by `magnitude`, where `e = extrapolation * (1 - clamp((i - low) / max(high - low, 0.001), 0, 1))`
// and `ramp` is `[low, high]`.
// Reals: base, scale, magnitude, extrapolation, ramp[0], ramp[1].
// Integers: dims, halves.
#define AXLETREE_OP_ROPE 23

// F32 `x [k, n, A, B]`, [F16 or F32 `mask [k, n or more, a, b]` that broadcasts], [F32 `sinks [A]`]
// -> the softmax of each row of `x * scale + mask`.
//
// A sink is one more logit, whose share is dropped. A row that is wholly masked gives zeros.
// Reals: scale.
#define AXLETREE_OP_SOFTMAX 24

// F32 `q [d, n, heads, B]`, real `k [d, len, groups, b]`, real `v [e, len, groups, b]`,
// [F16 or F32 `mask [len, n or more, a, c]` that broadcasts], [F32 `sinks [heads]`] -> F32 `[e, heads, n, B]`.
//
// Heads share keys as batches share matrices in `MatMul`. Masks and sinks act as in `SoftMax`.
// Reals: scale, softcap.
#define AXLETREE_OP_ATTENTION 25

// F32 `x` -> I32 in its shape: each row's indices in the order of its values. Ties keep their order.
// Integers: descending.
#define AXLETREE_OP_ARGSORT 26

// F32 `x [k, ..]` -> F32 `[1, ..]`.
#define AXLETREE_OP_SUM_ROWS 27

// F32 `x` -> `x` with zeros around it.
// Integers: before[0], before[1], before[2], before[3], after[0], after[1], after[2], after[3].
#define AXLETREE_OP_PAD 28

// `a`, `b` of its type and of its shape in the other dimensions -> `a` followed by `b`.
// Integers: axis.
#define AXLETREE_OP_CONCAT 29

// Float `x` -> float in its shape.
// `|x|`
#define AXLETREE_OP_ABS 30

// Float `x` -> float in its shape.
// 1, 0 or -1, as `x` is positive, zero or negative
#define AXLETREE_OP_SIGN 31

// Float `x` -> float in its shape.
// 1 if `x` is positive, or else 0
#define AXLETREE_OP_STEP 32

// Float `x` -> float in its shape.
// `x` if it is positive, or else `exp(x) - 1`
#define AXLETREE_OP_ELU 33

// Float `x` -> float in its shape.
// `x / 2 * (1 + erf(x / sqrt(2)))`
#define AXLETREE_OP_GELU_ERF 34

// Float `x` -> float in its shape.
// `x * sigmoid(1.702 x)`
#define AXLETREE_OP_GELU_QUICK 35

// Float `x` -> float in its shape.
// `ln(1 + exp(x))`
#define AXLETREE_OP_SOFTPLUS 36

// Float `x` -> float in its shape.
// `exp(x)`
#define AXLETREE_OP_EXP 37

// Float `x` -> float in its shape.
// `ln(x)`
#define AXLETREE_OP_LOG 38

// Float `x` -> float in its shape.
// `sqrt(x)`
#define AXLETREE_OP_SQRT 39

// Float `x` -> float in its shape.
// `sin(x)`
#define AXLETREE_OP_SIN 40

// Float `x` -> float in its shape.
// `cos(x)`
#define AXLETREE_OP_COS 41

// Float `x` -> float in its shape.
// The greatest whole number that is not above `x`
#define AXLETREE_OP_FLOOR 42

// Float `x` -> float in its shape.
// The least whole number that is not below `x`
#define AXLETREE_OP_CEIL 43

// Float `x` -> float in its shape.
// The nearest whole number, with ties away from zero
#define AXLETREE_OP_ROUND 44

// Float `x` -> float in its shape.
// `x` without its fraction
#define AXLETREE_OP_TRUNC 45

// Float `x` -> float in its shape.
// `x` if it is positive, or else `x * slope`
// Reals: slope.
#define AXLETREE_OP_LEAKY_RELU 46

// Float `gate`, float `up` of the same shape -> float in that shape.
// `relu(gate) * up`
#define AXLETREE_OP_GLU_RELU 47

// Float `gate`, float `up` of the same shape -> float in that shape.
// `gelu_erf(gate) * up`
#define AXLETREE_OP_GLU_GELU_ERF 48

// Float `gate`, float `up` of the same shape -> float in that shape.
// `gelu_quick(gate) * up`
#define AXLETREE_OP_GLU_GELU_QUICK 49

// Float `gate`, float `up` of the same shape -> float in that shape.
// `silu(min(gate, limit)) * clamp(up, -limit, limit)`
// Reals: limit.
#define AXLETREE_OP_GLU_LIMITED_SILU 50

// Float `x` -> I32, rounded towards zero; or I32 `x` -> F32.
#define AXLETREE_OP_CAST 51

// Float `x`, whose values are not read -> float in its shape, with `start + step * i` in column `i`.
// Reals: start, step.
#define AXLETREE_OP_FILL 52

// F32 `x` -> each row divided by `max(sqrt(sum(x^2)), eps)`.
// Reals: eps.
#define AXLETREE_OP_L2_NORM 53

// F32 `x` -> each row's running sums.
#define AXLETREE_OP_CUMSUM 54

// F32 `x [len, ..]` -> I32 `[k, ..]`: the indices of each row's `k` largest values, as `ArgSort` orders them.
// Integers: k.
#define AXLETREE_OP_TOP_K 55

// Float `x` -> float in its shape: one triangle of each matrix, and zeros elsewhere.
// Integers: upper, diagonal.
#define AXLETREE_OP_TRIANGLE 56

// F32 `a [n, n, ..]`, F32 `b [k, n, ..]` -> F32 `x [k, n, ..]`, for which row `i` of `b` is the sum over `j <= i` of
// `a[j, i]` times row `j` of `x`.
#define AXLETREE_OP_SOLVE_TRIANGULAR 57

// As `Rope`, but with I32 `positions [n, 4]`, of which each pair takes one. With `s` the pair's index modulo
// the sum of the sections' `pairs`, that is the section that `s` falls in. If they are `interleaved`, it is
// `s % 3` while `s / 3` is below that section's count, and otherwise the last.
// Reals: base, scale, magnitude, extrapolation, ramp[0], ramp[1].
// Integers: dims, halves, pairs[0], pairs[1], pairs[2], pairs[3], interleaved.
#define AXLETREE_OP_MULTI_ROPE 58

// F32 `x`, I32 `ids [taps, m]`, F32 `weights [taps, m]` -> `x` with `m` entries in one dimension, each the weighted
// sum of the entries that its ids name. That interpolates, averages, rolls or reflects.
// Integers: axis.
#define AXLETREE_OP_RESAMPLE 59

// F32 `x` -> the largest value in each window along one dimension, and at least the lowest finite F32.
// Integers: axis, size, stride, padding.
#define AXLETREE_OP_MAX_POOL 60

// Float `x [W, H, C, N]` -> float `[size[0] * size[1] * C, w, h, N]`: what lies under each place of the window,
// with zeros in the padding.
// Integers: size[0], size[1], stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1].
#define AXLETREE_OP_IM2COL 61

// Float `kernel [kw, kh, c, outputs]`, float `x [W, H, C, N]` -> float `[w, h, outputs, N]`, their correlation.
//
// Channels and outputs fall into `C / c` groups, so with `c` of 1 it is depthwise.
// Integers: stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1].
#define AXLETREE_OP_CONV2D 62

// F32 `x [taps - 1 + n, channels, sequences]`, F32 `kernel [taps, channels]` -> F32 `[channels, n, sequences]`: each
// channel's causal convolution.
#define AXLETREE_OP_SSM_CONV 63

// Mamba's scan. F32 `states [d, e, heads, cells]`, `x [e, heads, n, sequences]`, `dt [heads, n, sequences]`,
// `A [1 or d, heads]`, `B` and `C [d, groups, n, sequences]`, I32 `ids [sequences]` that name the first states
// -> one F32 row: `y` in `x`'s shape, then `[d, e, heads, sequences]` for each snapshot.
//
// With `t = softplus(dt)`, each token makes row `j` of a state `s * exp(t * A) + B * t * x[j]`, and `y[j]` is
// `s . C`. Neighbouring heads share a group.
// Integers: snapshots.
#define AXLETREE_OP_SSM_SCAN 64

// F32 `q` and `k [d, h, n, b]`, `v [d, heads, n, sequences]`, `gate [1 or d, heads, n, sequences]`,
// `beta [1, heads, n, sequences]`, `state [d, d, heads, sequences]` -> one F32 row, packed as for `SsmScan`.
//
// Each token multiplies row `j` of the state, `s`, by `exp(gate)` and then adds `k * beta * (v[j] - s . k)`, and
// `y[j]` is `s . q / sqrt(d)`. The heads of `q` and `k` are repeated whole; neighbouring sequences share theirs.
// Integers: snapshots.
#define AXLETREE_OP_GATED_DELTA_NET 65

// A host loads only plugins of its own major version.
#define AXLETREE_ABI_MAJOR 1

// Any minor version loads in any other.
#define AXLETREE_ABI_MINOR 1

// Success. With any other status, write the cause and the remedy into the message.
#define AXLETREE_OK 0

// The backend or its driver failed. An unknown status means this too.
#define AXLETREE_FAILED 1

// An argument makes no sense.
#define AXLETREE_INVALID_INPUT 2

// A file, device or name does not exist.
#define AXLETREE_NOT_FOUND 3

// Reading or writing a file or connection failed.
#define AXLETREE_IO 4

// The request is valid, but the backend cannot do it.
#define AXLETREE_UNSUPPORTED 5

// Memory ran out.
#define AXLETREE_OUT_OF_MEMORY 6

// The run's is_cancelled returned true.
#define AXLETREE_CANCELLED 7

// A row or expert index in a tensor's data is out of range.
#define AXLETREE_BAD_INDEX 8

// The device is gone and must be opened again.
#define AXLETREE_DEVICE_LOST 9

// A GPU with its own memory.
#define AXLETREE_KIND_GPU 1

// A GPU that shares the host's memory.
#define AXLETREE_KIND_INTEGRATED_GPU 2

// The host's processors.
#define AXLETREE_KIND_CPU 3

// A helper for a few ops beside the CPU.
#define AXLETREE_KIND_ACCELERATOR 4

// An emulated GPU, used only when named. An unknown kind means this too.
#define AXLETREE_KIND_SOFTWARE 5

// The device cannot run the node, and the message says why. An unknown answer means this too.
#define AXLETREE_SUPPORT_NO 0

// The device can run the node.
#define AXLETREE_SUPPORT_YES 1

// It can, and fast enough to be worth copying weights from the host for.
#define AXLETREE_SUPPORT_OFFLOAD 2

// A name and a value that describe a build or a device. A list of them ends with a null name.
typedef struct AxletreeFeature {
    const char *name;
    const char *value;
} AxletreeFeature;

// AXLETREE_OK, or the kind of failure.
typedef int32_t AxletreeStatus;

// Room for a cause and its remedy, in UTF-8 that ends with a zero. It starts empty.
typedef struct AxletreeMessage {
    char text[1024];
} AxletreeMessage;

// Where a tensor's values lie in a buffer.
typedef struct AxletreeLayout {
    // An AXLETREE_TYPE.
    uint32_t dtype;
    // A contiguous matrix that its buffer may repack. It is only read, whole, as the first input of a product or a
    // row lookup.
    bool weights;
    // Innermost first: a matrix is {columns, rows, 1, 1}. Any may be 0.
    size_t shape[4];
    // Bytes from one index to the next. The first is from block to block.
    size_t strides[4];
    // Bytes from the start of the buffer to the first value.
    size_t offset;
} AxletreeLayout;

// A kind of memory.
typedef struct AxletreeBufferType {
    size_t size;
    // Passed to the functions below.
    void *context;
    const char *name;
    // The host starts each tensor that it allocates at a multiple of this, or of 64 if it is 0. Views start anywhere.
    size_t alignment;
    // The bytes in the largest buffer, or 0 for no limit.
    size_t max_size;
    // Whether all its buffers have host_memory.
    bool is_host;
    // Makes a buffer of len zero bytes. len may be 0, but the buffer is never null.
    AxletreeStatus (*allocate)(void *context, size_t len, void **buffer, struct AxletreeMessage *error);
    // Optional. The bytes that weights take once repacked.
    size_t (*padded_size)(void *context, const struct AxletreeLayout *weights);
    // Optional. Makes a buffer of host memory without a copy. The memory lives until the buffer is released.
    AxletreeStatus (*wrap)(void *context,
                           uint8_t *start,
                           size_t len,
                           bool read_only,
                           void **buffer,
                           struct AxletreeMessage *error);
} AxletreeBufferType;

// A layout in a buffer. In a question about a node, all but the layout is zero.
typedef struct AxletreeTensor {
    struct AxletreeLayout layout;
    // What this backend's allocate or wrap gave, or null if the memory is another owner's.
    void *buffer;
    // The start of the buffer, or null if the CPU cannot address it.
    uint8_t *host;
    // The bytes in the buffer.
    size_t buffer_size;
    // Whether the bytes at host must not be changed.
    bool read_only;
} AxletreeTensor;

// An op whose operands' types and shapes have been checked against it.
typedef struct AxletreeNode {
    size_t size;
    // An AXLETREE_OP.
    uint32_t op;
    // Only later nodes of the program read the result, so a backend that fuses it into them need not store it.
    bool temporary;
    // The op's parameters. The rest are 0.
    float reals[8];
    uint32_t integers[8];
    // In the op's order. Optional inputs are left off the end.
    const struct AxletreeTensor *inputs;
    size_t input_count;
    // It overlaps an input only if the op works value by value or row by row, and then their layouts coincide.
    struct AxletreeTensor output;
    // Since 1.1: the parameters after the first eight of each kind.
    float more_reals[24];
    uint32_t more_integers[24];
} AxletreeNode;

// Something that computes.
typedef struct AxletreeDevice {
    size_t size;
    // Passed to the functions below.
    void *context;
    // Such as "Acme0".
    const char *name;
    // Optional. The maker's name for it.
    const char *description;
    // Optional. What two backends would both call this hardware, such as "0000:01:00.0".
    const char *physical_id;
    // Optional.
    const struct AxletreeFeature *features;
    // Its memory in bytes, or 0 if that is unknown.
    uint64_t total_memory;
    // An AXLETREE_KIND.
    uint32_t kind;
    // Whether its streams return before their work is done.
    bool asynchronous;
    // The kinds of memory that it owns, the default first, and then null.
    const struct AxletreeBufferType *const *buffer_types;
    // Gives an AXLETREE_SUPPORT. Decline every op and type that you do not know. A node that is supported must be at
    // every smaller size too.
    uint32_t (*supports)(void *context, const struct AxletreeNode *node, struct AxletreeMessage *reason);
    // Optional. Opens a stream. Without it every stream is the context, which several threads may then use at once.
    AxletreeStatus (*open)(void *context, void **stream, struct AxletreeMessage *error);
    // Optional. Gives the bytes that can be allocated now, or AXLETREE_UNSUPPORTED. It may create a context.
    AxletreeStatus (*free_memory)(void *context, uint64_t *bytes, struct AxletreeMessage *error);
    // Optional. Host memory that it copies to and from quickly.
    const struct AxletreeBufferType *pinned_buffer_type;
    // Optional. Whether its kernels can read and write plain tensors in another buffer type of this backend or, if
    // that is null, in other owners' host memory.
    bool (*can_use)(void *context, const struct AxletreeBufferType *memory);
    // Optional. The bytes of its own memory that a stream needs to run the node.
    size_t (*scratch_size)(void *context, const struct AxletreeNode *node);
} AxletreeDevice;

// What can be done to a buffer. Offsets count from the start of the tensor, in its ordinary format, even if the buffer
// repacks it. Repacking must keep every bit, and zeros as zeros. Each call has finished when it returns.
typedef struct AxletreeBufferTable {
    size_t size;
    // Optional.
    void (*release)(void *buffer);
    // Stores len bytes.
    AxletreeStatus (*write)(void *buffer,
                            const struct AxletreeLayout *tensor,
                            size_t offset,
                            const uint8_t *data,
                            size_t len,
                            struct AxletreeMessage *error);
    // Fetches len bytes.
    AxletreeStatus (*read)(void *buffer,
                           const struct AxletreeLayout *tensor,
                           size_t offset,
                           uint8_t *data,
                           size_t len,
                           struct AxletreeMessage *error);
    // Optional, unless the buffer type is_host. The buffer's bytes, aligned to 8, or null if the CPU cannot address
    // them. Asked once.
    uint8_t *(*host_memory)(void *buffer);
    // Optional. Told of each tensor before it is used, perhaps more than once.
    AxletreeStatus (*init_tensor)(void *buffer, const struct AxletreeLayout *tensor, struct AxletreeMessage *error);
    // Optional. Told that the tensors so far are no longer used. Their bytes stay.
    AxletreeStatus (*reset)(void *buffer, struct AxletreeMessage *error);
    // Optional. Sets len bytes to value.
    AxletreeStatus (*fill)(void *buffer,
                           const struct AxletreeLayout *tensor,
                           size_t offset,
                           size_t len,
                           uint8_t value,
                           struct AxletreeMessage *error);
    // Optional. Sets every byte to value. Without it, they are written as one I32 tensor, whose layout may be up to
    // three bytes longer than the buffer.
    AxletreeStatus (*clear)(void *buffer, uint8_t value, struct AxletreeMessage *error);
    // Optional. Copies a contiguous tensor of the same type and shape from a buffer of this backend. After
    // AXLETREE_UNSUPPORTED the host reads and writes instead.
    AxletreeStatus (*copy_from)(void *buffer,
                                const struct AxletreeLayout *tensor,
                                const struct AxletreeTensor *source,
                                struct AxletreeMessage *error);
} AxletreeBufferTable;

// Nodes to run in order. A later node may reuse any memory.
typedef struct AxletreeProgram {
    size_t size;
    const struct AxletreeNode *const *nodes;
    size_t node_count;
} AxletreeProgram;

// The settings of one run. Any thread may call its functions.
typedef struct AxletreeRun {
    size_t size;
    // The CPU threads to use, the caller's among them, or 0 for the backend's default.
    size_t threads;
    // Ask between nodes, and stop with AXLETREE_CANCELLED if it is true.
    bool (*is_cancelled)(const struct AxletreeRun *run);
    // The host's clock, in nanoseconds.
    uint64_t (*now)(void);
    // Null unless a profile is wanted. Notes when count nodes from the index first ran. A backend that notes nothing
    // is timed as a whole.
    void (*record)(const struct AxletreeRun *run, size_t first, size_t count, uint64_t start, uint64_t end);
} AxletreeRun;

// What can be done to a stream: a queue whose work happens in order, now or later. One thread uses it at a time.
typedef struct AxletreeStreamTable {
    size_t size;
    // Optional. Its work has finished.
    void (*release)(void *stream);
    // Starts a run. The executable is null without compile. It, the program, the buffers and the settings live until
    // the next fence is released, or until signal gives none. After a cancelled or failed run the next one must be
    // correct, or fail with AXLETREE_DEVICE_LOST.
    AxletreeStatus (*run)(void *stream,
                          void *executable,
                          const struct AxletreeProgram *program,
                          const struct AxletreeRun *run,
                          struct AxletreeMessage *error);
    // Optional. Prepares a program whose nodes the device supports, in memory that it can use. The program and its
    // buffers live until the executable is released.
    AxletreeStatus (*compile)(void *stream,
                              const struct AxletreeProgram *program,
                              void **executable,
                              struct AxletreeMessage *error);
    // Optional. It may come from any thread, and after the stream's own release.
    void (*release_executable)(void *executable);
    // Optional, if all work has finished when its call returns. Gives a fence behind all work so far, or null if that
    // has finished. Called after each run and copy that succeeds.
    AxletreeStatus (*signal)(void *stream, void **fence, struct AxletreeMessage *error);
    // Optional. Makes later work wait for a fence from another stream of this backend, without blocking the host. The
    // fence may be released as soon as it has passed. After AXLETREE_UNSUPPORTED the host waits instead.
    AxletreeStatus (*wait)(void *stream, void *fence, struct AxletreeMessage *error);
    // Optional. Starts a copy between contiguous tensors of one type and shape, each in a buffer of this backend or in
    // host memory. The bytes live until the next fence has passed, but the two structs only for the call. After
    // AXLETREE_UNSUPPORTED the host copies instead.
    AxletreeStatus (*copy)(void *stream,
                           const struct AxletreeTensor *source,
                           const struct AxletreeTensor *destination,
                           struct AxletreeMessage *error);
} AxletreeStreamTable;

// What can be done to a fence: a point in a stream.
typedef struct AxletreeFenceTable {
    size_t size;
    // Optional. The fence has passed. Its stream may have been released.
    void (*release)(void *fence);
    // Blocks until the work before it has ended, even if that failed. It may be called again.
    AxletreeStatus (*wait)(void *fence, struct AxletreeMessage *error);
    // Optional. Whether wait would return at once. False is always a correct answer.
    bool (*poll)(void *fence);
} AxletreeFenceTable;

// A family of devices. It, and all that it points to, stays unchanged until it is released.
typedef struct AxletreeBackend {
    // These three fields come first in every major version.
    size_t size;
    uint32_t abi_major;
    uint32_t abi_minor;
    // Passed to the functions below.
    void *context;
    // Such as "Acme".
    const char *name;
    // Optional.
    const struct AxletreeFeature *features;
    // Forbids unloading the library, as threads of its own that outlive release must.
    bool keep_loaded;
    // Counts the devices, usable or not, without creating a context or compiling anything.
    size_t (*device_count)(void *context);
    // Gives a device, which stays unchanged until the backend is released, or says why it cannot be used.
    AxletreeStatus (*device)(void *context,
                             size_t index,
                             const struct AxletreeDevice **device,
                             struct AxletreeMessage *error);
    const struct AxletreeBufferTable *buffer;
    const struct AxletreeStreamTable *stream;
    // Optional, unless streams have signal.
    const struct AxletreeFenceTable *fence;
    // Optional. Called last, once for each init, unless the process ends first. The library may then be unloaded.
    void (*release)(void *context);
} AxletreeBackend;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Starts the backend, or gives null and says why not. It may be called more than once. The host itself refuses
// another major version, so a plugin need check the host's version only if it relies on a later minor one.
AXLETREE_EXPORT
extern const struct AxletreeBackend *axletree_backend_init(uint32_t host_major,
                                                           uint32_t host_minor,
                                                           struct AxletreeMessage *error);

// Optional. How well this build suits the machine: of a backend's builds the highest is loaded, and 0 never is.
// It is called before init, and must be safe on any machine, as loading the library must.
AXLETREE_EXPORT
extern uint32_t axletree_backend_score(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* AXLETREE_H */
