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

// Eight values of an aligned F16 cache, kept packed until they are used.
struct PackedEight {
    Words words;
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
        words = wanted && i < view.shape[0] ? load<Words>(row + 2 * i) : Words{};
    }
    DEVICE float operator[](int i) const { return from_f16(words.at[i / 2] >> i % 2 * 16); }
};

struct AnyEight {
    Quad quads[2];
    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
#pragma unroll
        for (int j = 0; j < 2; j++)
            quads[j] = wanted && i + 4 * j < view.shape[0] ? view.get_quad(row, i + 4 * j) : Quad{};
    }
    DEVICE float operator[](int i) const { return quads[i / 4].at[i % 4]; }
};

// Four sums weighted by exp(score - largest), and the total of the weights.
struct Partial {
    Quad sums;
    float largest, total;

    DEVICE void merge(Quad other, Pair weights) {
        float both = fmaxf(largest, weights.at[0]), own = __expf(largest - both), theirs = __expf(weights.at[0] - both);
#pragma unroll
        for (int i = 0; i < 4; i++) sums.at[i] = sums.at[i] * own + other.at[i] * theirs;
        total = total * own + weights.at[1] * theirs;
        largest = both;
    }
};

template <class Eight, int DEPTH>
DEVICE void attend_split(const Attention& p) {
    __shared__ Quad team_sums[SPLIT_HEADS][2 * SPLIT_THREADS];
    __shared__ Pair team_weights[SPLIT_HEADS][SPLIT_THREADS / 4];
    await_inputs();
    u32 lanes = 4;
    while (8 * lanes < p.k.shape[0] || 8 * lanes < p.v.shape[0]) lanes *= 2;
    const u32 teams = SPLIT_THREADS / lanes, team = threadIdx.x / lanes, first_value = threadIdx.x % lanes * 8;
    const u32 sharers = p.q.shape[2] / p.k.shape[2], chunks = div_ceil(sharers, p.heads_per_block);
    const u32 first_sharer = blockIdx.x % chunks * p.heads_per_block,
              heads = smaller(p.heads_per_block, sharers - first_sharer);
    const u32 group = blockIdx.x / chunks % p.k.shape[2], first_head = group * sharers + first_sharer;
    const u32 query = blockIdx.x / chunks / p.k.shape[2], token = query % p.q.shape[1], batch = query / p.q.shape[1];
    const u32 start = blockIdx.y * p.keys_per_split, end = smaller(start + p.keys_per_split, p.k.shape[1]);
    const u64 keys = p.k.row(0, group, p.cache_of(batch)), values = p.v.row(0, group, p.cache_of(batch));
    const u64 mask = p.mask.address ? p.mask.repeated_row({token, first_head, batch}) : 0;
    auto bias_of = [&](u32 key) { return key >= end ? MASKED : mask ? p.mask.get(mask, key) : 0.0f; };

    float next_bias[DEPTH], largest[SPLIT_HEADS], total[SPLIT_HEADS] = {}, sums[SPLIT_HEADS][8] = {};
    AnyEight q[SPLIT_HEADS];
#pragma unroll
    for (int step = 0; step < DEPTH; step++) next_bias[step] = bias_of(start + step * teams + team);
#pragma unroll
    for (int head = 0; head < SPLIT_HEADS; head++) {
        q[head].read(p.q, p.q.row(token, first_head + head, batch), first_value, head < heads);
        largest[head] = LOWEST;
    }

    for (u32 first_key = start; first_key < end; first_key += DEPTH * teams) {
        Eight k[DEPTH], v[DEPTH];
        float bias[DEPTH], seen = MASKED;
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            u32 key = first_key + step * teams + team;
            bias[step] = next_bias[step];
            k[step].read(p.k, keys + key * p.k.strides[1], first_value, bias[step] != MASKED);
            v[step].read(p.v, values + key * p.v.strides[1], first_value, bias[step] != MASKED);
            next_bias[step] = bias_of(key + DEPTH * teams);
            if (bias[step] != MASKED) seen = 0.0f;
        }
        if (across_lanes(seen, WARP, Largest()) == MASKED) continue;
#pragma unroll
        for (int head = 0; head < SPLIT_HEADS; head++) {
            if (head >= heads) break;
            float scores[DEPTH] = {}, top = largest[head];
#pragma unroll
            for (int i = 0; i < 8 * DEPTH; i++) scores[i / 8] += q[head][i % 8] * k[i / 8][i % 8];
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
            for (int i = 0; i < 8; i++) sums[head][i] *= shrink;
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                float weight = __expf(scores[step] - top);
                total[head] += weight;
#pragma unroll
                for (int i = 0; i < 8; i++) sums[head][i] += weight * v[step][i];
            }
        }
    }

#pragma unroll
    for (int head = 0; head < SPLIT_HEADS; head++) {
#pragma unroll
        for (int i = 0; i < 8; i++) team_sums[head][2 * threadIdx.x + i / 4].at[i % 4] = sums[head][i];
        if (first_value == 0) team_weights[head][team] = {{largest[head], total[head]}};
    }
    __syncthreads();

    const u32 quads = div_ceil(p.v.shape[0], 4), splits = gridDim.y;
    // A split's record for one head: its quads, and then its weights.
    auto record = [&](u32 head, u32 split) {
        return p.scratch + 16ull * (quads + 1) * ((blockIdx.x * SPLIT_HEADS + head) * splits + split);
    };
    auto finish = [&](u32 head, u32 quad, Partial merged) {
        float factor = p.final_factor(first_head + head, merged.largest, merged.total);
#pragma unroll
        for (int i = 0; i < 4; i++) merged.sums.at[i] *= factor;
        p.out.set_quad(p.out.row(first_head + head, token, batch), 4 * quad, merged.sums);
    };
    for (u32 item = threadIdx.x; item < heads * quads; item += SPLIT_THREADS) {
        u32 head = item / quads, quad = item % quads;
        Partial merged = {{}, LOWEST, 0.0f};
        for (u32 other = 0; other < teams; other++)
            merged.merge(team_sums[head][2 * other * lanes + quad], team_weights[head][other]);
        if (splits == 1) {
            finish(head, quad, merged);
        } else {
            store<Quad>(record(head, blockIdx.y) + 16 * quad, merged.sums);
            if (quad == 0) store<Pair>(record(head, blockIdx.y) + 16 * quads, {{merged.largest, merged.total}});
        }
    }
    if (splits == 1) return;

    __threadfence();
    __syncthreads();
    // The count wraps to zero with the last split, ready for the next launch.
    bool is_last = threadIdx.x == 0 && atomicInc(pointer<u32>(p.counters + 4 * blockIdx.x), splits - 1) == splits - 1;
    __threadfence();
    if (!__syncthreads_or(is_last)) return;
    for (u32 item = threadIdx.x; item < heads * quads; item += SPLIT_THREADS) {
        u32 head = item / quads, quad = item % quads;
        Partial merged = {{}, LOWEST, 0.0f};
#pragma unroll 8
        for (u32 split = 0; split < splits; split++)
            merged.merge(load<Quad>(record(head, split) + 16 * quad), load<Pair>(record(head, split) + 16 * quads));
        finish(head, quad, merged);
    }
}

KERNEL(attend_split_f16, SPLIT_THREADS, Attention) { attend_split<PackedEight, SPLIT_DEPTH>(p); }
KERNEL(attend_split_any, SPLIT_THREADS, Attention) { attend_split<AnyEight, 1>(p); }
