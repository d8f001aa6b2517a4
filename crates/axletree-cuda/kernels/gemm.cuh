// The tiled product that runs on any card, for any float types and strides.
#pragma once
#include "view.cuh"

// A block makes 64 by 64 results, and a thread 4 by 4.
LARGE_KERNEL(gemm, 256, Gemm) {
    __shared__ Quad tiles[2][16][17];
    await_inputs();
    u32 row_tiles = div_ceil(p.w.shape[1], 64), column_tiles = div_ceil(p.x.shape[1], 64);
    u32 first_column = blockIdx.x % column_tiles * 64, first_row = blockIdx.x / column_tiles % row_tiles * 64;
    u32 batch = blockIdx.x / column_tiles / row_tiles, i2 = batch % p.x.shape[2], i3 = batch / p.x.shape[2];
    u32 line = threadIdx.x / 4, depth = threadIdx.x % 4 * 4, len = p.x.shape[0];
    u64 w = p.w.row(smaller(first_row + line, p.w.shape[1] - 1), i2 / (p.x.shape[2] / p.w.shape[2]),
                    i3 / (p.x.shape[3] / p.w.shape[3]));
    u64 x = p.x.row(smaller(first_column + line, p.x.shape[1] - 1), i2, i3);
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
        u32 row = first_row + threadIdx.x % 16 * 4, column = first_column + threadIdx.x / 16 * 4 + i;
        if (row < p.out.shape[0] && column < p.out.shape[1]) p.out.set_quad(p.out.row(column, i2, i3), row, sums[i]);
    }
}
