// Rope and writes to a cache. One launch turns the queries, turns and stores the keys, and stores the values.
#pragma once
#include "functions.cuh"

// `x` is [values, heads, tokens, batches]. With `ids`, which is [tokens, heads, batches] and repeats, they name the
// third index of `out`.
struct Rotation {
    View x, out, ids, positions, factors;
    // A float for each pair that turns.
    u64 frequencies;
    u32 turning_pairs, halves;
    float magnitude;
    u32 heads_per_block;
    // If a token has four positions: the pairs that each turns, and whether the first three take turns.
    u32 sections[4], interleaves, padding;

    DEVICE u32 section_of(u32 pair) const {
        if (positions.shape[1] == 1) return 0;
        const u32 all = sections[0] + sections[1] + sections[2] + sections[3], sector = all ? pair % all : 0;
        if (interleaves) return sector / 3 < sections[sector % 3] ? sector % 3 : 3;
        return (sector >= sections[0]) + (sector >= sections[0] + sections[1]) + (sector >= all - sections[3]);
    }
};

struct Rotate {
    Rotation jobs[3];
    u64 status;
};

KERNEL(rotate, 256, Rotate) {
    await_inputs();
    const Rotation& job = p.jobs[blockIdx.y];
    u32 groups = div_ceil(job.x.shape[1], job.heads_per_block), first_head = blockIdx.x % groups * job.heads_per_block;
    u32 token = blockIdx.x / groups % job.x.shape[2], batch = blockIdx.x / groups / job.x.shape[2];
    if (batch >= job.x.shape[3]) return;
    u64 target = token;
    if (job.ids.address) {
        u64 ids = job.ids.row(first_head % job.ids.shape[1], batch % job.ids.shape[2], 0);
        target = job.ids.id(ids, token);
        if (!check_index(target, job.out.shape[2], p.status) || block_finds_repeat(job.ids, ids, token)) return;
    }
    u32 len = job.x.shape[0], pairs = div_ceil(len, 2),
        heads = smaller(job.heads_per_block, job.x.shape[1] - first_head);
    for (u32 item = threadIdx.x; item < heads * pairs; item += blockDim.x) {
        u32 pair = item % pairs, head = first_head + item / pairs;
        bool turns = pair < job.turning_pairs, apart = turns && job.halves;
        u32 first = apart ? pair : 2 * pair, second = apart ? pair + job.turning_pairs : first + 1;
        u64 source = job.x.row(head, token, batch), destination = job.out.row(head, target, batch);
        float a = job.x.get(source, first), b = second < len ? job.x.get(source, second) : 0.0f;
        if (turns) {
            float frequency = load<float>(job.frequencies + 4 * pair);
            if (job.factors.address) frequency /= job.factors.get(job.factors.address, pair);
            int position = load<int>(job.positions.row(job.section_of(pair), 0, 0) + token * job.positions.strides[0]);
            const Pair both = sine_and_cosine((double)position * frequency);
            const float sine = both.at[0], cosine = both.at[1];
            float turned = (a * cosine - b * sine) * job.magnitude;
            b = (a * sine + b * cosine) * job.magnitude;
            a = turned;
        }
        job.out.set(destination, first, a);
        if (second < len) job.out.set(destination, second, b);
    }
}
