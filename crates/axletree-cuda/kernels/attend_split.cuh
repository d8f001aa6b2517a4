// Attention for a few tokens, split along the cache so that every multiprocessor has work.
//
// A block takes one token, up to four heads that share keys, and one split of the cache. Its threads form teams that
// each hold one key at a time, eight values to a thread. The last block to finish merges the splits.
#pragma once
#include "attention.cuh"

#define SPLIT_THREADS 128
#define SPLIT_HEADS 4
// The keys that a team has in flight.
#ifndef SPLIT_DEPTH
#define SPLIT_DEPTH 4
#endif

// The ways to hold eight values of a cache. All the reads of a round come first, and then each is settled.

// Of an aligned F16 cache, kept packed until they are used.
struct PackedEight {
    Words words;
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
        words = wanted && i < view.shape[0] ? load<Words>(row + 2 * i) : Words{};
    }
    DEVICE void settle(const View&, u32) {}
    DEVICE float operator[](int i) const { return from_f16(words.at[i / 2] >> i % 2 * 16); }
};

// Of that, or of a quantized one.
struct PackedOrBlockEight : PackedEight {
    BlockEight block;
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
        block.read(view, row, i, wanted && view.type != TYPE_F16);
        PackedEight::read(view, row, i, wanted && view.type == TYPE_F16);
    }
    DEVICE void settle(const View& view, u32 i) {
        if (view.type != TYPE_F16) words = block.halves(view, i);
    }
};

// Of floats with any strides.
struct FloatEight {
    Quad quads[2];
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
#pragma unroll
        for (int j = 0; j < 2; j++)
            quads[j] = wanted && i + 4 * j < view.shape[0] ? view.get_quad(row, i + 4 * j) : Quad{};
    }
    DEVICE float operator[](int i) const { return quads[i / 4].at[i % 4]; }
};

struct AnyEight : FloatEight {
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
        if (!is_in_blocks(view)) return FloatEight::read(view, row, i, wanted);
        BlockEight block;
        block.read(view, row, i, wanted);
        const PackedEight packed = {block.halves(view, i)};
#pragma unroll
        for (int j = 0; j < 8; j++) quads[j / 4].at[j % 4] = packed[j];
    }
    DEVICE void settle(const View&, u32) {}
};

// A thread holds EIGHTS times eight values of each of DEPTH keys, for HEADS heads.
template <class Eight, int DEPTH, int HEADS = SPLIT_HEADS, int EIGHTS = 1>
DEVICE void attend_split(const Attention& p) {
    __shared__ Quad team_sums[HEADS][2 * EIGHTS * SPLIT_THREADS];
    __shared__ Pair team_weights[HEADS][SPLIT_THREADS / 4];
    await_inputs();
    u32 lanes = 4;
    while (8 * EIGHTS * lanes < p.k.shape[0] || 8 * EIGHTS * lanes < p.v.shape[0]) lanes *= 2;
    const u32 teams = SPLIT_THREADS / lanes, team = threadIdx.x / lanes;
    auto start_of = [&](int eight) { return 8 * (eight * lanes + threadIdx.x % lanes); };
    const u32 sharers = p.q.shape[2] / p.k.shape[2], chunks = div_ceil(sharers, p.heads_per_block);
    const u32 first_sharer = blockIdx.x % chunks * p.heads_per_block,
              heads = smaller(p.heads_per_block, sharers - first_sharer);
    const u32 group = blockIdx.x / chunks % p.k.shape[2], first_head = group * sharers + first_sharer;
    const u32 query = blockIdx.x / chunks / p.k.shape[2], token = query % p.q.shape[1], batch = query / p.q.shape[1];
    const u32 start = blockIdx.y * p.keys_per_split, end = smaller(start + p.keys_per_split, p.k.shape[1]);
    const u64 keys = p.k.row(0, group, p.cache_of(batch)), values = p.v.row(0, group, p.cache_of(batch));
    const u64 mask = p.mask.address ? p.mask.repeated_row({token, first_head, batch}) : 0;
    auto bias_of = [&](u32 key) { return key >= end ? MASKED : mask ? p.mask.get(mask, key) : 0.0f; };

    float next_bias[DEPTH], largest[HEADS], total[HEADS] = {}, sums[HEADS][8 * EIGHTS] = {};
    FloatEight q[HEADS][EIGHTS];
#pragma unroll
    for (int step = 0; step < DEPTH; step++) next_bias[step] = bias_of(start + step * teams + team);
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
#pragma unroll
        for (int i = 0; i < EIGHTS; i++)
            q[head][i].read(p.q.of_f32(), p.q.row(token, first_head + head, batch), start_of(i), head < heads);
        largest[head] = LOWEST;
    }

    for (u32 first_key = start; first_key < end; first_key += DEPTH * teams) {
        Eight k[DEPTH][EIGHTS], v[DEPTH][EIGHTS];
        float bias[DEPTH], seen = MASKED;
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            u32 key = first_key + step * teams + team;
            bias[step] = next_bias[step];
#pragma unroll
            for (int i = 0; i < EIGHTS; i++) {
                const u32 first = EIGHTS > 1 ? unhoisted(start_of(i)) : start_of(i);
                k[step][i].read(p.k, keys + key * p.k.strides[1], first, bias[step] != MASKED);
                v[step][i].read(p.v, values + key * p.v.strides[1], first, bias[step] != MASKED);
            }
            next_bias[step] = bias_of(key + DEPTH * teams);
            if (bias[step] != MASKED) seen = 0.0f;
        }
        if (across_lanes(seen, WARP, Largest()) == MASKED) continue;
#pragma unroll
        for (int i = 0; i < DEPTH * EIGHTS; i++) {
            k[i / EIGHTS][i % EIGHTS].settle(p.k, start_of(i % EIGHTS));
            v[i / EIGHTS][i % EIGHTS].settle(p.v, start_of(i % EIGHTS));
        }
#pragma unroll
        for (int head = 0; head < HEADS; head++) {
            if (head >= heads) break;
            float scores[DEPTH] = {}, top = largest[head];
#pragma unroll
            for (int i = 0; i < 8 * EIGHTS * DEPTH; i++) {
                const int step = i / (8 * EIGHTS), eight = i / 8 % EIGHTS;
                scores[step] += q[head][eight][i % 8] * k[step][eight][i % 8];
            }
            for (u32 distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
                for (int step = 0; step < DEPTH; step++) scores[step] += exchange(scores[step], distance);
            }
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                scores[step] = p.score(scores[step]) + bias[step];
                top = fmaxf(top, scores[step]);
            }
            float shrink = __expf(largest[head] - top);
            largest[head] = top;
            total[head] *= shrink;
#pragma unroll
            for (int i = 0; i < 8 * EIGHTS; i++) sums[head][i] *= shrink;
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                float weight = __expf(scores[step] - top);
                total[head] += weight;
#pragma unroll
                for (int i = 0; i < 8 * EIGHTS; i++) sums[head][i] += weight * v[step][i / 8][i % 8];
            }
        }
    }

#pragma unroll
    for (int head = 0; head < HEADS; head++) {
#pragma unroll
        for (int i = 0; i < 8 * EIGHTS; i++)
            team_sums[head][2 * EIGHTS * lanes * team + start_of(i / 8) / 4 + i / 4 % 2].at[i % 4] = sums[head][i];
        if (threadIdx.x % lanes == 0) team_weights[head][team] = {{largest[head], total[head]}};
    }
    __syncthreads();

    const u32 quads = div_ceil(p.v.shape[0], 4), splits = gridDim.y;
    // A split's record for one head: its quads, and then its weights.
    auto record = [&](u32 head, u32 split) {
        return p.partials + 16ull * (quads + 1) * ((blockIdx.x * SPLIT_HEADS + head) * splits + split);
    };
    for (u32 item = threadIdx.x; item < heads * quads; item += SPLIT_THREADS) {
        u32 head = item / quads, quad = item % quads;
        Partial merged = {{}, LOWEST, 0.0f};
        for (u32 other = 0; other < teams; other++)
            merged.merge(team_sums[head][2 * EIGHTS * lanes * other + quad], team_weights[head][other]);
        if (splits == 1) {
            merged.finish(p, {first_head + head, token, batch}, quad);
        } else {
            store<Quad>(record(head, blockIdx.y) + 16 * quad, merged.sums);
            if (quad == 0) store<Pair>(record(head, blockIdx.y) + 16 * quads, {{merged.largest, merged.total}});
        }
    }
    if (splits == 1 || !is_last_split(p.counters)) return;
    for (u32 item = threadIdx.x; item < heads * quads; item += SPLIT_THREADS) {
        u32 head = item / quads, quad = item % quads;
        Partial merged = {{}, LOWEST, 0.0f};
#pragma unroll 8
        for (u32 split = 0; split < splits; split++)
            merged.merge(load<Quad>(record(head, split) + 16 * quad), load<Pair>(record(head, split) + 16 * quads));
        merged.finish(p, {first_head + head, token, batch}, quad);
    }
}

KERNEL(attend_split_f16, SPLIT_THREADS, Attention) { attend_split<PackedEight, SPLIT_DEPTH>(p); }
LARGE_KERNEL(attend_split_blocks, SPLIT_THREADS, Attention) { attend_split<PackedOrBlockEight, SPLIT_DEPTH>(p); }
LARGE_KERNEL(attend_split_any, SPLIT_THREADS, Attention) { attend_split<AnyEight, 1>(p); }
LARGE_KERNEL(attend_split_wide, SPLIT_THREADS, Attention) { attend_split<AnyEight, 1, 2, 3>(p); }
