// Shared and global memory, with each byte's last writer and its readers since.
#pragma once
#include "order.h"

namespace ptx {

enum Use : u8 {
    READ,
    // Through the cache that does not see this kernel's writes: ld.global.nc.
    READ_CONSTANT,
    WRITE,
    ATOMIC,
    // The destination of cp.async, when the copy starts and when it has been waited for.
    COPY,
    COPIED
};

struct History {
    Access write, reads;
    Use written_by;
};

// One history stands for as many bytes as the page's narrowest access so far.
struct Page {
    static constexpr u32 BYTES = 512;
    std::vector<History> histories;
    u32 shift = 9;

    [[gnu::noinline]] void refine(u32 finer) {
        std::vector<History> split(BYTES >> finer);
        for (size_t at = 0; at < split.size() && !histories.empty(); at++) split[at] = histories[at >> (shift - finer)];
        histories.swap(split), shift = finer;
    }
};

// An allocation or a shared variable.
struct Region {
    char* bytes = nullptr;
    size_t size = 0;
    std::vector<Page> pages;

    Region() = default;
    Region(char* bytes, size_t size) : bytes(bytes), size(size), pages(size / Page::BYTES + 1) {}

    // The histories of an aligned range, whose size is a power of two.
    std::pair<History*, History*> histories(u32 offset, u32 size) {
        Page& page = pages[offset / Page::BYTES];
        if (size >> page.shift == 0) page.refine(__builtin_ctz(size));
        History* first = &page.histories[offset % Page::BYTES >> page.shift];
        return {first, first + (size >> page.shift)};
    }
};

class Memory {
    // By the number of the allocation, for this launch and the one before.
    std::map<u32, Region> global, previous;
    std::pair<u32, Region*> recent;
    std::vector<Region> shared;
    std::vector<size_t> shared_sizes;
    std::vector<char> shared_bytes;
    bool overlaps;

    [[gnu::noinline]] void find(u32 number) {
        if (number >= simt::allocations.size() || simt::allocations[number].device != simt::device)
            fault(ILLEGAL_ADDRESS, "an access outside the device's memory");
        const simt::Allocation& allocation = simt::allocations[number];
        recent = {number, &global.try_emplace(number, allocation.bytes, allocation.size).first->second};
    }

    [[gnu::noinline]] void check_early(u32 number, u32 offset, u32 size, Use use) {
        if (use >= WRITE) fault(LAUNCH_FAILED, "a race with the kernel before: a write before griddepcontrol.wait");
        if (!previous.count(number)) return;
        for (auto [history, end] = previous[number].histories(offset, size); history != end; history++)
            if (history->write.time)
                fault(LAUNCH_FAILED, "a race with the kernel before: its result is read before griddepcontrol.wait");
    }

    [[noreturn, gnu::cold, gnu::noinline]] void race(const char* what, Access earlier, u32 thread) {
        std::string who = "thread " + std::to_string(earlier.first);
        if (earlier.last != earlier.first) who += " to " + std::to_string(earlier.last);
        bool is_between = order.is_by_other_block(earlier);
        throw Fault{LAUNCH_FAILED, std::string(is_between ? "a race between blocks" : "a race within a block") +
                                       ": thread " + std::to_string(thread) + " " + what + " " + who};
    }

    template <Use USE>
    void note(History& history, u32 thread, bool changes) {
        if (USE == COPIED) return history.write = order.now(thread), history.written_by = WRITE, void();
        if (history.written_by == COPY && changes) fault(LAUNCH_FAILED, "a use of a copy that was not waited for");
        if (USE == READ_CONSTANT && history.write.time) fault(LAUNCH_FAILED, "ld.global.nc of what this kernel wrote");
        // Atomics do not disturb each other, nor do writes of one value.
        bool commutes = !changes || (USE == ATOMIC && history.written_by == ATOMIC);
        if (!commutes && !order.precedes(history.write, thread))
            race(USE < WRITE ? "reads a write of" : "overwrites a write of", history.write, thread);
        if (USE < WRITE) return order.join(history.reads, thread);
        if (!order.precedes(history.reads, thread)) race("overwrites what was read by", history.reads, thread);
        order.join(history.write, thread), history.written_by = USE;
    }

   public:
    Order order;
    // A bit for each warp that may still be running beside the kernel before.
    u32 early_warps;

    void begin_launch(const Program& program, const Launch& launch) {
        previous = std::move(global), global.clear();
        order = {}, overlaps = launch.overlaps, recent = {0, nullptr};
        shared_sizes = {0, launch.shared_bytes};
        shared_sizes.insert(shared_sizes.end(), program.shared.begin(), program.shared.end());
    }

    void begin_block() {
        size_t total = 0;
        for (size_t size : shared_sizes) total += size;
        shared_bytes.assign(total, -1), shared.clear();
        for (size_t size : shared_sizes) shared.emplace_back(shared_bytes.data() + (total -= size), size);
        order.begin_block(), early_warps = overlaps ? ~0u : 0;
    }

    // Checks and notes an access, and gives its bytes. A write brings its `value`, and the caller stores it.
    template <Use USE>
    [[gnu::noinline]] char* access(u64 address, u32 size, u32 lane, const void* value = nullptr) {
        const u32 number = address >> simt::OFFSET_BITS, thread = running.warp * LANES + lane;
        const bool is_shared = address >= SHARED_WINDOW;
        u32 offset = address, variable = offset >> SHARED_OFFSET_BITS;
        if (is_shared) offset -= variable << SHARED_OFFSET_BITS;
        else if (!recent.second || recent.first != number) find(number);
        Region& region = is_shared ? shared[variable < shared.size() ? variable : 0] : *recent.second;
        if ((u64)offset + size > region.size)
            fault(ILLEGAL_ADDRESS,
                  is_shared ? "an access outside a shared variable" : "an access outside an allocation");
        if (offset & (size - 1)) fault(MISALIGNED, "a misaligned access");
        if (early_warps >> running.warp & 1 && !is_shared) check_early(number, offset, size, USE);
        const bool changes = (USE != WRITE && USE != COPY) || memcmp(region.bytes + offset, value, size);
        for (auto [history, end] = region.histories(offset, size); history != end; history++)
            note<USE>(*history, thread, changes);
        return region.bytes + offset;
    }
};

static Memory memory;

}  // namespace ptx
