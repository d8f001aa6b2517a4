// Attention on tensor cores.
//
// A *query* is one head of one token. The heads that share keys are numbered together, token by token, so that even one
// token fills a tile and its keys are read once. A block takes some queries and one split of the cache.
#pragma once
#include "attention.cuh"
#include "mma.cuh"

// The mask is classified in tiles of 64 tokens by 64 keys. Most tiles of a causal or windowed mask hide everything or
// change nothing.
enum TileClass : u8 { SHOWS = 1, BIASES = 2 };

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
    if (threadIdx.x == 0) store<u8>(p.classes + blockIdx.x, (shows ? SHOWS : 0) | (biases ? BIASES : 0));
}

// The row of classes that a token is in.
DEVICE u64 classes_of(const Attention& p, u32 token, u32 head, u32 batch) {
    u32 plane = batch % p.mask.shape[3] * p.mask.shape[2] + head % p.mask.shape[2];
    return p.classes + ((u64)plane * div_ceil(p.q.shape[1], 64) + token / 64) * div_ceil(p.k.shape[1], 64);
}

// A split's record for one row of the result: its sums, and then its largest score and total weight.
DEVICE u64 record_of(const Attention& p, u32 row, u32 split) {
    return p.partials + 4ull * (p.out.shape[0] + 4) * (row * div_ceil(p.k.shape[1], p.keys_per_split) + split);
}

#define MERGE_THREADS 512

// A block takes a row of the result. Its threads form teams that each merge some of the splits.
KERNEL(merge_splits, MERGE_THREADS, Attention) {
    __shared__ Partial of_thread[MERGE_THREADS];
    await_inputs();
    const u32 quads = p.out.shape[0] / 4, quad = threadIdx.x % quads, team = threadIdx.x / quads;
    const u32 splits = div_ceil(p.k.shape[1], p.keys_per_split), teams = smaller(MERGE_THREADS / quads, splits);
    Partial merged = {{}, LOWEST, 0.0f};
#pragma unroll 4
    for (u32 split = team < teams ? team : splits; split < splits; split += teams) {
        const u64 record = record_of(p, blockIdx.x, split);
        merged.merge(load<Quad>(record + 16 * quad), load<Pair>(record + 16 * quads));
    }
    of_thread[threadIdx.x] = merged;
    __syncthreads();
    if (team > 0) return;
#pragma unroll 1
    for (u32 other = 1; other < teams; other++) {
        const Partial& theirs = of_thread[other * quads + quad];
        merged.merge(theirs.sums, {{theirs.largest, theirs.total}});
    }
    merged.finish(p, p.out.index(blockIdx.x), quad);
}

// Starts to copy F16 rows of a cache into a tile, or converts quantized ones at once.
template <class Cache>
DEVICE void fetch(const Cache& tile, const View& view, u64 base, u32 first_key) {
    if (view.type == TYPE_F16) return tile.request(view, base, first_key, 0);
    constexpr int BATCH = Cache::ROUNDS % 4 ? 3 : 4;
#pragma unroll 1
    for (int first = 0; first < Cache::ROUNDS; first += BATCH) {
        BlockEight eights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            u32 key = first_key + tile.own_row(first + i);
            eights[i].read(view, base + key * view.strides[1], 8 * tile.own_chunk(first + i), key < view.shape[1]);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            u32 chunk = tile.own_chunk(first + i);
            *tile.at(tile.own_row(first + i), chunk) = eights[i].halves(view, 8 * chunk);
        }
    }
}

// Adds the mask's `rows` to a lane's scores. The type is fixed, so that all the loads are in flight together.
template <class Bias, int COUNT>
DEVICE void add_biases(Quad (&scores)[COUNT], const View& mask, const u64 (&rows)[2], u32 own_key) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) {
        const u32 key = smaller(own_key + i / 4 * 8 + i % 2, mask.shape[0] - 1);
        const Bias stored = load<Bias>(rows[i / 2 % 2] + key * mask.strides[0]);
        const float bias = sizeof(Bias) == 2 ? from_f16(stored) : stored;
        float& score = scores[i / 4].at[i % 4];
        score = bias == MASKED ? MASKED : score + bias;
    }
}

// Each 16 queries belong to PARTS warps. A part makes the scores over DEPTH values of a key, adds up those of all the
// parts, and sums WIDTH columns of the values; so a wide head needs no more registers than one of 128. Narrower heads
// are padded with zeros. Values arrive while the scores are made, and the next keys while the values are summed.
template <int DEPTH, int WIDTH, int PARTS, int WARPS, int KEYS>
DEVICE void attend_mma(const Attention& p) {
    typedef Tile<KEYS, DEPTH * PARTS, 32 * WARPS> Cache;
    constexpr int QUERIES = 16 * WARPS / PARTS;
    DYNAMIC_SHARED(memory);
    await_inputs();
    Cache keys = {memory}, spare = {memory + Cache::SIZE};
    Quad* shares = (Quad*)(memory + 2 * Cache::SIZE);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = warp % PARTS, pair = lane % 4 * 2;
    const u32 sharers = p.heads_per_block, sets = p.q.shape[2] / sharers, queries = sharers * p.q.shape[1];
    const u32 first_head = blockIdx.x % sets * sharers, batch = blockIdx.x / sets % p.q.shape[3];
    // Late tokens see the most keys, so they start first.
    const u32 first_query = (gridDim.x - 1 - blockIdx.x) / sets / p.q.shape[3] * QUERIES;
    const u32 own_query = first_query + warp / PARTS * 16 + lane / 4;
    const bool has_queries = first_query + warp / PARTS * 16 < queries;
    auto place_of = [&](u32 query) -> Index {
        query = smaller(query, queries - 1);
        return {query / sharers, first_head + query % sharers, batch};
    };
    const u32 len = p.k.shape[1], end = smaller((blockIdx.y + 1) * p.keys_per_split, len);
    const u64 key_base = p.k.row(0, p.group_of(first_head), p.cache_of(batch));
    const u64 value_base = p.v.row(0, p.group_of(first_head), p.cache_of(batch));

    u64 classes[2] = {}, masks[2] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (p.classes) classes[i] = classes_of(p, place_of(first_query + i * (QUERIES - 1)).i1, first_head, batch);
        if (p.mask.address) {
            Index at = place_of(own_query + 8 * i);
            masks[i] = p.mask.row(at.i1, first_head % p.mask.shape[2], batch % p.mask.shape[3]);
        }
    }
    auto class_of = [&](u32 key) -> u32 {
        if (p.classes) return load<u8>(classes[0] + key / 64) | load<u8>(classes[1] + key / 64);
        return SHOWS | BIASES;
    };
    auto next_shown = [&](u32 key) {
        while (key < end && !(class_of(key) & SHOWS)) key += KEYS;
        return key;
    };
    u32 first_key = next_shown(blockIdx.y * p.keys_per_split);
    if (first_key < end) fetch(keys, p.k, key_base, first_key);
    commit_copies();

    Words q[DEPTH / 16];
    const u64 q_rows[2] = {p.q.row(place_of(own_query)), p.q.row(place_of(own_query + 8))};
#pragma unroll
    for (int i = 0; i < DEPTH / 4; i++) {
        const u32 value = part * DEPTH + i / 2 * 8 + pair;
        Pair two = {};
        if (value < p.q.shape[0]) two = load<Pair>(q_rows[i % 2] + 4 * value);
        q[i / 4].at[i % 4] = to_halves(TYPE_F16, two.at[0], two.at[1]);
    }
    Quad sums[WIDTH / 8] = {};
    float largest[2] = {LOWEST, LOWEST}, total[2] = {};

    while (first_key < end) {
        const u32 next = next_shown(first_key + KEYS), spare_key = p.is_latent ? next : first_key;
        await_copies<0>();
        __syncthreads();
        if (spare_key < end) fetch(spare, p.v, value_base, spare_key);
        commit_copies();
        Quad scores[KEYS / 8] = {};
        if (has_queries) {
#pragma unroll
            for (int i = 0; i < DEPTH / 16 * (KEYS / 16); i++) {
                const int step = i / (KEYS / 16), square = i % (KEYS / 16);
                multiply_add_both<TYPE_F16>(&scores[2 * square], q[step],
                                            keys.right_factors(16 * square, part * DEPTH + 16 * step));
            }
            if constexpr (PARTS > 1) {
#pragma unroll
                for (int i = 0; i < KEYS / 8; i++) shares[(warp * (KEYS / 8) + i) * 32 + lane] = scores[i];
            }
        }
        if (!p.is_latent) await_copies<0>();
        __syncthreads();
        const Cache values = p.is_latent ? keys : spare;
        if (p.is_latent) keys = spare, spare = values;
        else if (next < end) fetch(keys, p.k, key_base, next);
        commit_copies();
        const u32 own_key = first_key + pair;
        const bool is_biased = class_of(first_key) & BIASES;
        first_key = next;
        if (!has_queries) continue;

#pragma unroll
        for (int i = 0; i < KEYS / 8 * (PARTS - 1); i++) {
            const u32 other = warp ^ (1 + i / (KEYS / 8));
            scores[i % (KEYS / 8)] = scores[i % (KEYS / 8)] + shares[(other * (KEYS / 8) + i % (KEYS / 8)) * 32 + lane];
        }
        if (p.softcap == 0.0f) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++) scores[i / 4].at[i % 4] *= p.scale;
        } else {
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++) scores[i / 4].at[i % 4] = p.score(scores[i / 4].at[i % 4]);
        }
        if (is_biased && p.mask.address) {
            if (p.mask.type == TYPE_F32) add_biases<float>(scores, p.mask, masks, own_key);
            else add_biases<u16>(scores, p.mask, masks, own_key);
        }
        if (own_key + KEYS > len) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                if (own_key + i / 4 * 8 + i % 2 >= len) scores[i / 4].at[i % 4] = MASKED;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto score = [&](int i) -> float& { return scores[i / 2].at[2 * half + i % 2]; };
            float top = largest[half];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, score(i));
            top = across_lanes(top, 4, Largest());
            float shrink = __expf(largest[half] - top);
            largest[half] = top;
            total[half] *= shrink;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) total[half] += score(i) = __expf(score(i) - top);
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) sums[i / 2].at[2 * half + i % 2] *= shrink;
        }
#pragma unroll
        for (int depth = 0; depth < KEYS / 16; depth++) {
            // The scores' fragments are already those of a left factor.
            Words weights;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Quad& four = scores[2 * depth + i / 2];
                weights.at[i] = to_halves(TYPE_F16, four.at[i % 2 * 2], four.at[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int i = 0; i < WIDTH / 16; i++)
                multiply_add_both<TYPE_F16>(&sums[2 * i], weights,
                                            values.template square<true>(16 * depth, part * WIDTH + 16 * i));
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float all = across_lanes(total[half], 4, Sum());
        if (own_query + 8 * half >= queries) continue;
        const Index at = place_of(own_query + 8 * half);
        u64 row = p.out.row(at.i2, at.i1, batch);
        float factor = 1.0f;
        if (gridDim.y == 1) {
            factor = p.final_factor(at.i2, largest[half], all);
        } else {
            row = record_of(p, (batch * p.q.shape[1] + at.i1) * p.q.shape[2] + at.i2, blockIdx.y);
            if (part == 0 && pair == 0) store(row + 4 * p.out.shape[0], Pair{{largest[half], all}});
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 8; i++) {
            const u32 value = part * WIDTH + 8 * i + pair;
            Pair two = {{sums[i].at[2 * half] * factor, sums[i].at[2 * half + 1] * factor}};
            if (value < p.out.shape[0]) store(row + 4 * value, two);
        }
    }
}

// The host has a table of these.
LARGE_KERNEL(attend_mma_64, 128, Attention) { attend_mma<64, 64, 1, 4, 64>(p); }
LARGE_KERNEL(attend_mma_128, 128, Attention) { attend_mma<128, 128, 1, 4, 64>(p); }
LARGE_KERNEL(attend_mma_256, 256, Attention) { attend_mma<128, 128, 2, 8, 64>(p); }
LARGE_KERNEL(attend_mma_576, 256, Attention) { attend_mma<144, 128, 4, 8, 32>(p); }
