// Prepares the vectors of a prompt's products.
#pragma once
#include "rows.cuh"

struct Narrow {
    View x, other, out;
    // A float for each row of a dense product.
    u64 scales;
    // Unless it is SAME, `other` is the gate's second input. Otherwise it is a weight for each column, if anything.
    Function gate;
    u32 normalizes;
    float eps;
    u32 padding;

    DEVICE u64 other_row(Index at) const { return other.address ? other.repeated_row(at) : 0; }
    DEVICE Quad quad(u64 row, u64 other_row, u32 i, float factor) const {
        Quad four = x.get_quad(row, i), second = other_row ? other.get_quad(other_row, i) : Quad{{1, 1, 1, 1}};
#pragma unroll
        for (int j = 0; j < 4; j++)
            four.at[j] = gate.kind == SAME ? four.at[j] * factor * second.at[j] : gate.gate(four.at[j], second.at[j]);
        return four;
    }
};

// Writes the vectors of a tiled product as bytes, in the slices of tiles.cuh, after a norm or a gate. `out` is just
// their address. Eight lanes share a scale, and the blocks of one column of the grid share a vector.
KERNEL(quantize, 256, Narrow) {
    await_inputs();
    const Index at = p.x.index(blockIdx.x);
    const u64 row = p.x.row(at), other = p.other_row(at);
    const float factor = p.normalizes ? norm_factor(p.x, row, 0.0f, p.eps) : 1.0f;
    const u32 slices = div_ceil(p.x.shape[0], 128);
    for (u32 first = 4 * blockIdx.y * blockDim.x; first < 128 * slices; first += 4 * gridDim.y * blockDim.x) {
        const u32 i = first + 4 * threadIdx.x;
        Quad four = {};
        if (i < p.x.shape[0]) four = p.quad(row, other, i, factor);
        float largest = 0.0f;
#pragma unroll
        for (int j = 0; j < 4; j++) largest = fmaxf(largest, four.at[j] == four.at[j] ? fabsf(four.at[j]) : -MASKED);
        largest = across_lanes(largest, 8, Largest());
        // An infinity or a NaN makes the scale a NaN.
        const float inverse = largest > 1e-36f ? 127.0f / largest : 0.0f;
        const float scale = largest * (1.0f / 127.0f) + 0.0f * largest;
        u32 codes = 0;
#pragma unroll
        for (int j = 0; j < 4; j++) codes |= nearest_byte(four.at[j], inverse) << 8 * j;
        const float sum = across_lanes((float)dot4(codes, 0x01010101, 0), 8, Sum());
        if (i >= 128 * slices) continue;
        const u64 slice = p.out.address + 160 * ((u64)blockIdx.x * slices + i / 128);
        store(slice + i % 128, codes);
        if (i % 32 == 0) store(slice + 128 + i % 128 / 4, Pair{{scale, scale * sum}});
    }
}

// Writes the input of a dense product as F16 or BF16, after a norm or a gate. The rare row that is too large or small
// for F16 is written again, divided by a power of two that `rescale` puts back into the results.
KERNEL(narrow, 256, Narrow) {
    await_inputs();
    u64 row = p.x.row(blockIdx.x, 0, 0), other = p.other_row({blockIdx.x, 0, 0});
    float factor = p.normalizes ? norm_factor(p.x, row, 0.0f, p.eps) : 1.0f, scale = 1.0f;
    for (int attempt = 0; attempt < 2; attempt++) {
        float largest = 0.0f, inverse = 1.0f / scale;
        EACH_QUAD (i, p.x) {
            Quad x = p.quad(row, other, i, factor);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                x.at[j] *= inverse;
                largest = fmaxf(largest, fabsf(x.at[j]));
            }
            p.out.set_quad(p.out.row(blockIdx.x, 0, 0), i, x);
        }
        largest = across_block(largest, Largest());
        bool misfits = (largest > 32768.0f && largest < -LOWEST) || (largest < 1.0f / 256 && largest > 1e-30f);
        if (attempt == 1 || !misfits) break;
        scale = __uint_as_float(__float_as_uint(largest) & 0x7f800000) / 16384.0f;
    }
    if (threadIdx.x == 0) store<float>(p.scales + 4ull * blockIdx.x, scale);
}

struct Rescale {
    View out;
    u64 scales;
};

KERNEL(rescale, 256, Rescale) {
    await_inputs();
    float scale = load<float>(p.scales + 4ull * blockIdx.x);
    u64 row = p.out.row(blockIdx.x, 0, 0);
    if (scale != 1.0f)
        EACH_VALUE (i, p.out) p.out.set(row, i, p.out.get(row, i) * scale);
}
