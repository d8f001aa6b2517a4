// What the two attention kernels share.
#pragma once
#include "view.cuh"

struct Attention {
    View q, k, v, mask, sinks, out;
    // The splits' partial results, or the classes of the mask's tiles.
    u64 scratch;
    // A zeroed word for each set of splits.
    u64 counters;
    float scale, softcap;
    u32 heads_per_block, keys_per_split;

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
