// A prompt's products and attention on tensor cores.
#include "attention.cuh"
#include "mma.cuh"

// The host gives each stage 32 KiB of shared memory.
#define GEMM_STAGES 3

// A block makes 128 by 128 results and a warp 64 by 64, while the next two slices of the factors are on their way.
template <u32 TYPE>
DEVICE void gemm_mma(const Gemm& p) {
    typedef Tile<128, 64> Slice;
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

LARGE_KERNEL(gemm_mma_F16, MMA_THREADS, Gemm) { gemm_mma<TYPE_F16>(p); }
LARGE_KERNEL(gemm_mma_BF16, MMA_THREADS, Gemm) { gemm_mma<TYPE_BF16>(p); }

// Attention works on tiles of 64 tokens by 64 keys. Most tiles of a causal mask hide everything or nothing.
enum TileClass : u8 { HIDDEN, OPEN, MIXED };

// The classes of one row of tiles.
DEVICE u64 classes_of(const Attention& p, u32 token_tile, u32 head, u32 batch) {
    u32 plane = batch % p.mask.shape[3] * p.mask.shape[2] + head % p.mask.shape[2];
    return p.scratch + ((u64)plane * div_ceil(p.q.shape[1], 64) + token_tile) * div_ceil(p.k.shape[1], 64);
}

KERNEL(classify_mask, 256, Attention) {
    await_inputs();
    const u32 key_tiles = div_ceil(p.k.shape[1], 64), token_tiles = div_ceil(p.q.shape[1], 64);
    const u32 key = blockIdx.x % key_tiles * 64 + threadIdx.x % 64,
              first_token = blockIdx.x / key_tiles % token_tiles * 64;
    const u32 plane = blockIdx.x / key_tiles / token_tiles;
    int shows = 0, biases = 0;
#pragma unroll 4
    for (u32 token = first_token + threadIdx.x / 64; token < smaller(first_token + 64, p.q.shape[1]); token += 4) {
        float bias = key < p.k.shape[1]
                         ? p.mask.get(p.mask.row(token, plane % p.mask.shape[2], plane / p.mask.shape[2]), key)
                         : MASKED;
        shows |= bias != MASKED;
        biases |= bias != 0.0f;
    }
    shows = __syncthreads_or(shows);
    biases = __syncthreads_or(biases);
    if (threadIdx.x == 0) store<u8>(p.scratch + blockIdx.x, !shows ? HIDDEN : biases ? MIXED : OPEN);
}

// A block takes 64 tokens of one head, and a warp 16 of them. Values arrive while the scores are made, and the next
// keys while the values are summed.
template <int LEN>
DEVICE void attend_mma(const Attention& p) {
    typedef Tile<64, LEN> Cache;
    __shared__ Words memory[2 * Cache::SIZE];
    await_inputs();
    const Cache keys = {memory}, values = {memory + Cache::SIZE};
    const u32 head = blockIdx.x % p.q.shape[2], batch = blockIdx.x / p.q.shape[2], len = p.k.shape[1],
              tiles = div_ceil(len, 64);
    // Late tokens see the most keys, so they start first.
    const u32 token_tile = gridDim.y - 1 - blockIdx.y, lane = threadIdx.x % 32, pair = lane % 4 * 2;
    const u32 first_token = 64 * token_tile + threadIdx.x / 32 * 16 + lane / 4;
    auto token = [&](int half) { return smaller(first_token + 8 * half, p.q.shape[1] - 1); };
    const u64 key_base = p.k.row(0, p.group_of(head), p.cache_of(batch)),
              value_base = p.v.row(0, p.group_of(head), p.cache_of(batch));
    const u64 classes = p.mask.address ? classes_of(p, token_tile, head, batch) : 0;
    auto class_of = [&](u32 tile) -> u32 {
        return classes ? load<u8>(classes + tile) : 64 * tile + 64 > len ? MIXED : OPEN;
    };
    auto request_keys_from = [&](u32 tile) {
        while (tile < tiles && class_of(tile) == HIDDEN) tile++;
        if (tile < tiles) keys.request(p.k, key_base, 64 * tile, 0);
        commit_copies();
        return tile;
    };
    u32 tile = request_keys_from(0);

    Words q[LEN / 16];
#pragma unroll
    for (int i = 0; i < LEN / 4; i++) {
        Pair two = load<Pair>(p.q.row(token(i % 2), head, batch) + 4 * (i / 2 * 8 + pair));
        q[i / 4].at[i % 4] = to_halves(TYPE_F16, two.at[0], two.at[1]);
    }
    Quad sums[LEN / 8] = {};
    float largest[2] = {LOWEST, LOWEST}, total[2] = {};

    while (tile < tiles) {
        await_copies<0>();
        __syncthreads();
        values.request(p.v, value_base, 64 * tile, 0);
        commit_copies();
        Quad scores[8] = {};
#pragma unroll
        for (int i = 0; i < LEN / 4; i++)
            multiply_add_both<TYPE_F16>(&scores[i % 4 * 2], q[i / 4], keys.right_factors(i % 4 * 16, i / 4 * 16));
        await_copies<0>();
        __syncthreads();
        const u32 next = request_keys_from(tile + 1);

        if (p.softcap == 0.0f) {
#pragma unroll
            for (int i = 0; i < 32; i++) scores[i / 4].at[i % 4] *= p.scale;
        } else {
#pragma unroll
            for (int i = 0; i < 32; i++) scores[i / 4].at[i % 4] = p.score(scores[i / 4].at[i % 4]);
        }
        const bool mixed = class_of(tile) == MIXED;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto score = [&](int i) -> float& { return scores[i / 2].at[2 * half + i % 2]; };
            if (mixed) {
                u64 mask = classes ? p.mask.repeated_row({token(half), head, batch}) : 0;
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    u32 key = 64 * tile + i / 2 * 8 + pair + i % 2;
                    float bias = key >= len ? MASKED : mask ? p.mask.get(mask, key) : 0.0f;
                    score(i) = bias == MASKED ? MASKED : score(i) + bias;
                }
            }
            float top = largest[half];
#pragma unroll
            for (int i = 0; i < 16; i++) top = fmaxf(top, score(i));
            top = across_lanes(top, 4, Largest());
            float shrink = __expf(largest[half] - top);
            largest[half] = top;
            total[half] *= shrink;
#pragma unroll
            for (int i = 0; i < 16; i++) total[half] += score(i) = __expf(score(i) - top);
#pragma unroll
            for (int i = 0; i < LEN / 4; i++) sums[i / 2].at[2 * half + i % 2] *= shrink;
        }
#pragma unroll
        for (int depth = 0; depth < 4; depth++) {
            // The scores' fragments are already those of a left factor.
            Words weights;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Quad& four = scores[2 * depth + i / 2];
                weights.at[i] = to_halves(TYPE_F16, four.at[i % 2 * 2], four.at[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int i = 0; i < LEN / 16; i++)
                multiply_add_both<TYPE_F16>(&sums[2 * i], weights, values.template square<true>(16 * depth, 16 * i));
        }
        tile = next;
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float factor = p.final_factor(head, largest[half], across_lanes(total[half], 4, Sum()));
        if (first_token + 8 * half >= p.q.shape[1]) continue;
#pragma unroll
        for (int i = 0; i < LEN / 8; i++) {
            Pair two = {{sums[i].at[2 * half] * factor, sums[i].at[2 * half + 1] * factor}};
            store(p.out.row(head, token(half), batch) + 4 * (8 * i + pair), two);
        }
    }
}

LARGE_KERNEL(attend_mma_64, MMA_THREADS, Attention) { attend_mma<64>(p); }
LARGE_KERNEL(attend_mma_128, MMA_THREADS, Attention) { attend_mma<128>(p); }
