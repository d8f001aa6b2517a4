// Products of floats, and attention, on NVIDIA's tensor cores.
#include "attend_mma.cuh"
#include "spans.cuh"

// The host gives each stage 32 KiB of shared memory.
#define GEMM_STAGES 3
#define GEMM_THREADS 128

// A block makes 128 by 128 results and a warp 64 by 64, while the next two slices of the factors are on their way.
template <u32 TYPE>
DEVICE void gemm_mma(const Gemm& p) {
    typedef Tile<128, 64, GEMM_THREADS> Slice;
    DYNAMIC_SHARED(memory);
    await_inputs();
    // Neighbouring blocks share weights, which then come from memory once.
    const u32 column_tiles = div_ceil(p.x.shape[1], 128), slices = div_ceil(p.x.shape[0], 64);
    const u32 first_column = blockIdx.x % column_tiles * 128, first_row = blockIdx.x / column_tiles * 128;
    const u32 lane = threadIdx.x % 32, warp_column = threadIdx.x / 64 * 64, warp_row = threadIdx.x / 32 % 2 * 64;
    auto tile = [&](u32 slice, u32 factor) { return Slice{memory + (slice % GEMM_STAGES * 2 + factor) * Slice::SIZE}; };
    auto request = [&](u32 slice) {
        if (slice < slices) {
            tile(slice, 0).request(p.x, p.x.address, first_column, 64 * slice);
            tile(slice, 1).request(p.w, p.w.address, first_row, 64 * slice);
        }
        commit_copies();
    };
    Quad sums[4][8] = {};
#pragma unroll 1
    for (u32 slice = 0; slice < GEMM_STAGES - 1; slice++) request(slice);
    for (u32 slice = 0; slice < slices; slice++) {
        await_copies<GEMM_STAGES - 2>();
        __syncthreads();
        request(slice + GEMM_STAGES - 1);
#pragma unroll
        for (int depth = 0; depth < 64; depth += 16) {
            Words x[4], w[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                x[i] = tile(slice, 0).square(warp_column + 16 * i, depth);
                w[i] = tile(slice, 1).right_factors(warp_row + 16 * i, depth);
            }
#pragma unroll
            for (int i = 0; i < 16; i++) multiply_add_both<TYPE>(&sums[i / 4][i % 4 * 2], x[i / 4], w[i % 4]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 column = first_column + warp_column + 8 * i + lane / 4;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            u32 row = first_row + warp_row + 8 * j + lane % 4 * 2;
            Pair pair = {{sums[i / 2][j].at[i % 2 * 2], sums[i / 2][j].at[i % 2 * 2 + 1]}};
            if (column >= p.out.shape[1] || row >= p.out.shape[0]) continue;
            u64 address = p.out.row(column, 0, 0) + row * p.out.strides[0];
            if (p.out.in_quads) {
                store(address, pair);
            } else {
                store(address, pair.at[0]);
                if (row + 1 < p.out.shape[0]) store(address + p.out.strides[0], pair.at[1]);
            }
        }
    }
}

LARGE_KERNEL(gemm_mma_F16, GEMM_THREADS, Gemm) { gemm_mma<TYPE_F16>(p); }
LARGE_KERNEL(gemm_mma_BF16, GEMM_THREADS, Gemm) { gemm_mma<TYPE_BF16>(p); }
