// Kernels in which a block takes a row.
#pragma once
#include "functions.cuh"

#define EACH_VALUE(i, view) for (u32 i = threadIdx.x; i < view.shape[0]; i += blockDim.x)
#define EACH_QUAD(i, view) for (u32 i = 4 * threadIdx.x; i < view.shape[0]; i += 4 * blockDim.x)

// `other` is a norm's weight or a softmax's mask. `amount` is eps or the scale.
struct Rows {
    View x, other, sinks, out;
    float amount;
    // A norm's kind, or whether a sort descends.
    u32 variant;
};

DEVICE float row_sum(const View& x, u64 row) {
    float sum = 0.0f;
    EACH_VALUE (i, x) sum += x.get(row, i);
    return across_block(sum, Sum());
}

KERNEL(sum_rows, 256, Rows) {
    await_inputs();
    Index at = p.x.index(blockIdx.x);
    float sum = row_sum(p.x, p.x.row(at));
    if (threadIdx.x == 0) p.out.set(p.out.row(at), 0, sum);
}

enum Norm : u32 { RMS_NORM, LAYER_NORM, L2_NORM };

DEVICE float sum_of_squares(const View& view, u64 row, float mean) {
    float squares = 0.0f;
    EACH_QUAD (i, view) {
        Quad x = view.get_quad(row, i);
#pragma unroll
        for (int j = 0; j < 4; j++) squares += i + j < view.shape[0] ? (x.at[j] - mean) * (x.at[j] - mean) : 0.0f;
    }
    return across_block(squares, Sum());
}

DEVICE float norm_factor(const View& view, u64 row, float mean, float eps) {
    return rsqrtf(sum_of_squares(view, row, mean) / (float)view.shape[0] + eps);
}

KERNEL(normalize, 256, Rows) {
    await_inputs();
    Index at = p.x.index(blockIdx.x);
    u64 row = p.x.row(at);
    float mean = p.variant == LAYER_NORM ? row_sum(p.x, row) / (float)p.x.shape[0] : 0.0f;
    float factor = p.variant == L2_NORM ? 1.0f / fmaxf(sqrtf(sum_of_squares(p.x, row, 0.0f)), p.amount)
                                        : norm_factor(p.x, row, mean, p.amount);
    EACH_QUAD (i, p.x) {
        Quad x = p.x.get_quad(row, i),
             weight = p.other.address ? p.other.get_quad(p.other.address, i) : Quad{{1, 1, 1, 1}};
#pragma unroll
        for (int j = 0; j < 4; j++) x.at[j] = (x.at[j] - mean) * factor * weight.at[j];
        p.out.set_quad(p.out.row(at), i, x);
    }
}

KERNEL(softmax, 256, Rows) {
    await_inputs();
    Index at = p.x.index(blockIdx.x);
    u64 row = p.x.row(at), mask = p.other.address ? p.other.repeated_row(at) : 0;
    auto logit = [&](u32 i) { return p.x.get(row, i) * p.amount + (mask ? p.other.get(mask, i) : 0.0f); };
    float sink = p.sinks.address ? p.sinks.get(p.sinks.address, at.i2) : MASKED;
    float largest = fmaxf(sink, LOWEST), sum = 0.0f;
    EACH_VALUE (i, p.x) largest = fmaxf(largest, logit(i));
    largest = across_block(largest, Largest());
    EACH_VALUE (i, p.x) sum += expf(logit(i) - largest);
    sum = across_block(sum, Sum()) + expf(sink - largest);
    EACH_VALUE (i, p.x) p.out.set(p.out.row(at), i, sum == 0.0f ? 0.0f : expf(logit(i) - largest) / sum);
}

// Orders values, and ties by their index. The order is total even with NaNs.
DEVICE u64 sort_key(float value, u32 index, bool descends) {
    // Adding zero makes the two zeros a tie.
    u32 bits = __float_as_uint(value + 0.0f), ascending = bits >> 31 ? ~bits : bits | 0x80000000u;
    return (u64)(descends ? ~ascending : ascending) << 32 | index;
}

// Each value counts those that come before it. The result may hold only the first places.
KERNEL(argsort, 256, Rows) {
    await_inputs();
    Index at = p.x.index(blockIdx.x);
    auto key = [&](u32 i) { return sort_key(load<float>(p.x.row(at) + i * p.x.strides[0]), i, p.variant); };
    EACH_VALUE (i, p.x) {
        u64 own = key(i);
        u32 place = 0;
        for (u32 other = 0; other < p.x.shape[0]; other++) place += key(other) < own;
        if (place < p.out.shape[0]) store<u32>(p.out.row(at) + place * p.out.strides[0], i);
    }
}

// Writes rows as Q8_0 or Q4_0, in order or where the ids say. A thread takes 32 values at a time.
KERNEL(encode, 256, Indexed) {
    await_inputs();
    Index at = p.x.index(blockIdx.x);
    u64 row = p.x.row(at), target = at.i1;
    if (p.ids.address) {
        u64 ids = p.ids.row(at.i2 % p.ids.shape[1], at.i3 % p.ids.shape[2], 0);
        target = p.ids.id(ids, at.i1);
        if (!check_index(target, p.out.shape[1], p.status) || block_finds_repeat(p.ids, ids, at.i1)) return;
    }
    for (u32 first = 32 * threadIdx.x; first < p.x.shape[0]; first += 32 * blockDim.x) {
        u64 block = p.out.row(target, at.i2, at.i3) + first / 32 * p.out.strides[0];
        float extreme = 0.0f;
        for (u32 i = 0; i < 32; i++) {
            float value = p.x.get(row, first + i);
            if (fabsf(value) > fabsf(extreme) || value != value) extreme = value;
        }
        float scale = p.out.type == TYPE_Q8_0 ? fabsf(extreme) / 127.0f : extreme / -8.0f;
        float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;
        store<u8>(block, to_f16(scale));
        store<u8>(block + 1, to_f16(scale) >> 8);
        // The product is rounded on its own, as on the CPU.
        auto level = [&](u32 i) { return __fmul_rn(p.x.get(row, first + i), inverse); };
        auto nibble = [&](u32 i) { return smaller((int)(level(i) + 8.5f), 15); };
        if (p.out.type == TYPE_Q8_0)
            for (u32 i = 0; i < 32; i++) store<u8>(block + 2 + i, (int)roundf(level(i)));
        else
            for (u32 i = 0; i < 16; i++) store<u8>(block + 2 + i, nibble(i) | nibble(i + 16) << 4);
    }
}
