// The tiled product that runs on any card, for any float types and strides.
#pragma once
#include "spans.cuh"

// A block makes 64 by 64 results, and a thread 4 by 4.
LARGE_KERNEL(gemm, 256, Gemm) {
    __shared__ Quad tiles[2][16][17];
    await_inputs();
    const Span span = p.spans.at(blockIdx.x % p.spans.count, p.w, p.out);
    if (span.count == 0) return;
    const u32 first_row = blockIdx.x / p.spans.count * 64, line = threadIdx.x / 4, depth = threadIdx.x % 4 * 4;
    const u32 len = span.i2 < p.w.shape[2] ? p.x.shape[0] : 0;
    const u64 w = p.w.row(smaller(first_row + line, p.w.shape[1] - 1), span.i2, span.i3);
    const u64 x = p.x.row(p.x.index(p.spans.column(span, smaller(line, span.count - 1)) / p.spans.sharers));
    Quad next[2], sums[4] = {};
    auto request = [&](u32 i) {
        next[0] = i < len ? p.w.get_quad(w, i) : Quad{};
        next[1] = i < len ? p.x.get_quad(x, i) : Quad{};
    };
    request(depth);
    for (u32 done = 0; done < len; done += 16) {
#pragma unroll
        for (int i = 0; i < 8; i++) tiles[i / 4][depth + i % 4][line / 4].at[line % 4] = next[i / 4].at[i % 4];
        __syncthreads();
        request(done + 16 + depth);
#pragma unroll
        for (int step = 0; step < 16; step++) {
            Quad rows = tiles[0][step][threadIdx.x % 16], columns = tiles[1][step][threadIdx.x / 16];
#pragma unroll
            for (int i = 0; i < 16; i++) sums[i / 4].at[i % 4] += columns.at[i / 4] * rows.at[i % 4];
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 row = first_row + threadIdx.x % 16 * 4, column = threadIdx.x / 16 * 4 + i;
        if (row < p.out.shape[0] && column < span.count)
            p.out.of_f32().set_quad(p.out.row(p.out.index(p.spans.column(span, column))), row, sums[i]);
    }
}
