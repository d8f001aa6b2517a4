// The layers of hybrid models: a short convolution, and two recurrences.
//
// In a recurrence each row of a head's state is on its own. A team of lanes keeps one row in registers through all the
// tokens, 16 entries to a lane, and asks for the next token's inputs while it works on this one's.
#include "functions.cuh"

#define CONV_TOKENS 8

struct ShortConv {
    View x, taps, bias, out;
    u32 applies_silu, padding;
};

// A thread takes a few tokens of one channel, so that it uses the whole of each line that it reads.
KERNEL(ssm_conv, 256, ShortConv) {
    await_inputs();
    const View x = p.x.of_f32(), taps = p.taps.of_f32(), bias = p.bias.of_f32(), out = p.out.of_f32();
    const u32 channel = thread_index() % out.shape[0], parts = div_ceil(out.shape[1], CONV_TOKENS);
    const u32 first = thread_index() / out.shape[0] % parts * CONV_TOKENS;
    const u32 sequence = thread_index() / out.shape[0] / parts;
    if (sequence >= out.shape[2]) return;
    float sums[CONV_TOKENS] = {};
#pragma unroll 2
    for (u32 tap = 0; tap < taps.shape[0]; tap++) {
        float weight = taps.get(taps.row(channel, 0, 0), tap);
#pragma unroll
        for (int i = 0; i < CONV_TOKENS; i++)
            sums[i] += weight * x.get(x.row(channel, sequence, 0), smaller(first + i, out.shape[1] - 1) + tap);
    }
    const float term = bias.address ? bias.get(bias.address, channel) : 0.0f;
#pragma unroll
    for (int i = 0; i < CONV_TOKENS; i++) {
        float sum = sums[i] + term;
        if (first + i < out.shape[1])
            out.set(out.row(first + i, sequence, 0), channel, p.applies_silu ? sum * sigmoid(sum) : sum);
    }
}

#define RECURRENCE_THREADS 128

struct Recurrence {
    // Each is [entries, heads, tokens, sequences], but for the state. `keys` is what is written along a row, `queries`
    // what reads it, and `rates` how strongly a token writes. A decay has one entry, or one for each of a row's.
    View state, ids, keys, queries, values, decays, rates, out;
    // The states after the last tokens, the latest first: [entries, values * heads, sequences, snapshots].
    View snapshots;
    u64 status;
    u32 lanes, padding;
};

// A lane's share of a row.
struct Sixteen {
    Quad quads[4];

    static DEVICE u32 start(int quad, u32 lanes) { return 4 * (quad * lanes + threadIdx.x % lanes); }
    DEVICE float& operator[](int i) { return quads[i / 4].at[i % 4]; }
    DEVICE void read(const View& any, u64 row, u32 lanes) {
        const View view = any.of_f32();
        if (view.in_quads && view.shape[0] == 16 * lanes) {
#pragma unroll
            for (int i = 0; i < 4; i++) quads[i] = load<Quad>(row + 4 * start(i, lanes));
        } else {
#pragma unroll
            for (int i = 0; i < 16; i++) {
                u32 entry = unhoisted(start(i / 4, lanes)) + i % 4;
                (*this)[i] = entry < view.shape[0] ? view.get(row, entry) : 0.0f;
            }
        }
    }
    DEVICE float dot(Sixteen& other, u32 lanes) {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) sums[i % 4] += (*this)[i] * other[i];
        return across_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), lanes, Sum());
    }
};

template <bool IS_DELTA_NET>
DEVICE void recur(const Recurrence& p) {
    await_inputs();
    const View &v = p.values, snapshots = p.snapshots.of_f32();
    const u32 lanes = p.lanes, heads = v.shape[1], tokens = v.shape[2], rows = v.shape[0] * heads * v.shape[3];
    // Spare teams repeat the last row, since every lane of a warp must take part in a sum.
    const u32 team = blockIdx.x * (RECURRENCE_THREADS / lanes) + threadIdx.x / lanes, row = smaller(team, rows - 1);
    const u32 value = row % v.shape[0], head = row / v.shape[0] % heads, sequence = row / v.shape[0] / heads;
    u64 cell = sequence;
    if constexpr (!IS_DELTA_NET) cell = p.ids.id(p.ids.address, sequence);
    const bool is_valid = check_index(cell, p.state.shape[3], p.status), writes = is_valid && team < rows;
    auto shared_row = [&](const View& view) {
        u32 own_head = IS_DELTA_NET ? head % view.shape[1] : head / (heads / view.shape[1]);
        return view.row(own_head, 0, sequence / (v.shape[3] / view.shape[3]));
    };
    const u64 keys = shared_row(p.keys), queries = shared_row(p.queries);
    const bool decays_evenly = p.decays.shape[0] == 1;

    struct Token {
        Sixteen key, query;
        float value, decay, rate;
    } next = {};
    auto request = [&](u32 token) {
        next.key.read(p.keys, keys + token * p.keys.strides[2], lanes);
        next.query.read(p.queries, queries + token * p.queries.strides[2], lanes);
        next.value = load<float>(v.row(head, token, sequence) + value * v.strides[0]);
        next.rate = load<float>(p.rates.row(head, token, sequence));
        next.decay = load<float>(p.decays.row(head, token, sequence));
    };
    Sixteen state = {};
    if (writes) state.read(p.state, p.state.row(value, head, cell), lanes);
    const float query_scale = IS_DELTA_NET ? 1.0f / sqrtf((float)v.shape[0]) : 1.0f;

    // Each round asks for the token `done`, after it has taken in the one before.
#pragma unroll 1
    for (u32 done = 0; done <= tokens; done++) {
        Token now = next;
        if (done < tokens) request(done);
        if (done > 0) {
            const float step = IS_DELTA_NET ? 1.0f : softplus(now.rate);
            if (decays_evenly) {
                const float decay = expf(step * now.decay);
#pragma unroll
                for (int i = 0; i < 16; i++) state[i] *= decay;
            } else {
                Sixteen decays;
                decays.read(p.decays, p.decays.row(head, done - 1, sequence), lanes);
#pragma unroll
                for (int i = 0; i < 16; i++) state[i] *= expf(step * decays[i]);
            }
            const float amount = IS_DELTA_NET ? now.rate * (now.value - state.dot(now.key, lanes)) : step * now.value;
#pragma unroll
            for (int i = 0; i < 16; i++) state[i] += amount * now.key[i];
            const float output = state.dot(now.query, lanes) * query_scale;
            if (writes && threadIdx.x % lanes == 0)
                store(p.out.row(head, done - 1, sequence) + value * p.out.strides[0], output);
        }
        if (!writes || tokens - done >= snapshots.shape[3]) continue;
        const u64 snapshot = snapshots.row(value + v.shape[0] * head, sequence, tokens - done);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (state.start(i, lanes) < snapshots.shape[0])
                snapshots.set_quad(snapshot, state.start(i, lanes), state.quads[i]);
    }
}

LARGE_KERNEL(delta_net, RECURRENCE_THREADS, Recurrence) { recur<true>(p); }
LARGE_KERNEL(ssm_scan, RECURRENCE_THREADS, Recurrence) { recur<false>(p); }
