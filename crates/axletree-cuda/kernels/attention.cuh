// What the two attention kernels share.
#pragma once
#include "view.cuh"

struct Attention {
    View q, k, v, mask, sinks, out;
    // The splits' partial results, and the classes of the mask's tiles if they were found.
    u64 partials, classes;
    // A zeroed word for each set of splits.
    u64 counters;
    float scale, softcap;
    u32 heads_per_block, keys_per_split;
    // Whether each value is the start of its key, as in latent attention. `v` is then `k`.
    u32 is_latent, padding;

    DEVICE float score(float dot) const {
        return softcap == 0.0f ? dot * scale : softcap * tanhf(dot * scale / softcap);
    }
    DEVICE u32 group_of(u32 head) const { return head / (q.shape[2] / k.shape[2]); }
    DEVICE u32 cache_of(u32 batch) const { return batch / (q.shape[3] / k.shape[3]); }

    // What turns sums weighted by exp(score - largest) into the result.
    DEVICE float final_factor(u32 head, float largest, float total) const {
        if (sinks.address) total += __expf(sinks.get(sinks.address, head) - largest);
        return total == 0.0f ? 0.0f : 1.0f / total;
    }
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

    DEVICE void finish(const Attention& p, Index at, u32 quad) {
        float factor = p.final_factor(at.i1, largest, total);
#pragma unroll
        for (int i = 0; i < 4; i++) sums.at[i] *= factor;
        p.out.of_f32().set_quad(p.out.row(at), 4 * quad, sums);
    }
};

// `(code - centre) * scale` in F16, for two of the four unsigned bytes of `codes`.
DEVICE u32 scale_two(u32 codes, int which, u32 centre, u32 scale_bits) {
#if defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 800
    // With 0x64 as its high byte, a code is the F16 of 1,024 more than itself.
    u32 two = permute(codes, 0x64646464, which ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(two) : "r"((0x6400 + centre) * 0x10001));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(two) : "r"(scale_bits * 0x10001));
    return two;
#else
    auto value = [&](int i) { return (float)((int)(codes >> 8 * (2 * which + i) & 255) - (int)centre); };
    return to_halves(TYPE_F16, value(0) * from_f16(scale_bits), value(1) * from_f16(scale_bits));
#endif
}

DEVICE bool is_in_blocks(const View& cache) { return cache.type == TYPE_Q8_0 || cache.type == TYPE_Q4_0; }

// Eight values of a Q8_0 or Q4_0 cache at an even address. `read` only loads, so that many can be in flight.
struct BlockEight {
    u32 codes[4], scale;

    DEVICE void read(const View& view, u64 row, u32 i, bool wanted) {
        const u64 block = row + i / 32 * view.strides[0], first = block + 2 + i % (view.type == TYPE_Q8_0 ? 32 : 16);
        *this = {};
        if (!wanted || i >= view.shape[0]) return;
        scale = load<u16>(block);
#pragma unroll
        for (int j = 0; j < 4; j++) codes[j] = load<u16>(first + 2 * j);
    }

    DEVICE Words halves(const View& view, u32 i) const {
        const bool is_bytes = view.type == TYPE_Q8_0;
        Words words;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            u32 four = codes[j / 2 * 2] | codes[j / 2 * 2 + 1] << 16;
            four = is_bytes ? four ^ 0x80808080u : four >> i % 32 / 16 * 4 & 0x0f0f0f0f;
            words.at[j] = scale_two(four, j % 2, is_bytes ? 128 : 8, scale);
        }
        return words;
    }
};
