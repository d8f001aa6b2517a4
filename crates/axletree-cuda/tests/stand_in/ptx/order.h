// Which earlier accesses a thread is sure to come after, by PTX's memory model.
//
// Blocks run one after another, and a clock ticks at each barrier and fence. Within a block, only barriers order
// threads: running in one warp does not, nor does a shuffle. Between blocks it takes a fence and an atomic in the
// first, then an atomic on the same word and a fence in the second.
#pragma once
#include <algorithm>

#include "lanes.h"

namespace ptx {

// When, and by which threads of a block. The time 0 is before the launch.
struct Access {
    u32 time;
    u16 first, last;
};

class Order {
    // What one thread knows of its own block.
    struct View {
        u32 block_start, block_barrier, warp_barrier, thread;

        bool covers(Access access) const {
            if (access.time < block_start) return false;
            if (access.time < block_barrier || (access.first == thread && access.last == thread)) return true;
            return access.time < warp_barrier && access.first / LANES == thread / LANES &&
                   access.last / LANES == thread / LANES;
        }
    };

    struct Release {
        View view;
        u32 fence;
    };

    u32 clock = 0, block_start, last_barrier, last_fence;
    // The last of each that a warp has passed. It learns of the others' fences at a barrier.
    struct {
        u32 barrier, fence;
    } warps[1024 / LANES];
    // What each atomic word carries, what this block has found there, and what a fence has since made it sure of.
    std::map<u64, std::vector<Release>> released;
    std::vector<Release> found, acquired;

    View view_of(u32 thread) const { return {block_start, last_barrier, warps[thread / LANES].barrier, thread}; }

    [[gnu::noinline]] bool is_acquired(Access access) const {
        return std::any_of(acquired.begin(), acquired.end(), [=](const Release& other) {
            return access.time < other.fence && other.view.covers(access);
        });
    }

   public:
    void begin_block() {
        block_start = last_barrier = ++clock, last_fence = 0;
        for (auto& warp : warps) warp = {};
        found.clear(), acquired.clear();
    }

    void block_barrier() {
        last_barrier = ++clock;
        for (auto& warp : warps) warp.fence = last_fence;
    }

    void warp_barrier() { warps[running.warp].barrier = ++clock; }

    void fence() {
        warps[running.warp].fence = last_fence = ++clock;
        acquired.insert(acquired.end(), found.begin(), found.end());
        found.clear();
    }

    void atomic(u64 address, u32 thread) {
        if (auto word = released.find(address); word != released.end())
            found.insert(found.end(), word->second.begin(), word->second.end());
        if (u32 fence = warps[running.warp].fence) released[address].push_back({view_of(thread), fence});
    }

    Access now(u32 thread) const { return {clock, (u16)thread, (u16)thread}; }
    bool is_by_other_block(Access access) const { return access.time < block_start; }

    bool precedes(Access access, u32 thread) const {
        if (!is_by_other_block(access)) return view_of(thread).covers(access);
        return !access.time || (!acquired.empty() && is_acquired(access));
    }

    // Adds a thread to the accesses that a later one must follow. Another block's is the hardest to follow, so it
    // stays.
    void join(Access& access, u32 thread) const {
        if (precedes(access, thread)) access = now(thread);
        else if (!is_by_other_block(access))
            access = {clock, std::min<u16>(access.first, thread), std::max<u16>(access.last, thread)};
    }
};

}  // namespace ptx
