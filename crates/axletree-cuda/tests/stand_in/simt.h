// Runs CUDA kernels on one CPU thread: each GPU thread is a fiber, and blocks and threads start in a shuffled order.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace simt {

struct Dimensions {
    unsigned x, y, z;
};

struct Kernel {
    void (*run)(const void* parameters);
    size_t parameter_size;
    unsigned max_threads;
};
std::map<std::string, Kernel>& kernels();

// Device addresses are not the host's: the top bits number an allocation, and numbers are never reused.
constexpr int OFFSET_BITS = 32;
struct Allocation {
    char* bytes;
    uint64_t size;
    int device;
};
extern std::vector<Allocation> allocations;

extern Dimensions thread_index, block_index, block_size, grid_size;
extern unsigned warp_size;
extern int device;
extern void* dynamic_shared;

// Gives 0, or the driver's code for what the kernel did wrong.
int launch(const Kernel& kernel, const void* parameters, Dimensions grid, unsigned threads, size_t shared_bytes);

// The rest is for kernels.
[[noreturn]] void fault(int code, const char* what);
int block_barrier(int vote);
// Waits for the whole warp. Its last thread then calls `combine` on what each lane brought.
void collective(void* brought, void (*combine)(void** lanes));
// Copies take effect as late as they may, and leave rubbish until then.
void copy_async(void* to, const void* from);
void commit_copies();
void await_copies(unsigned unfinished);

inline char* find(uint64_t address, uint64_t size) {
    uint64_t number = address >> OFFSET_BITS, offset = address - (number << OFFSET_BITS);
    bool inside = number < allocations.size() && offset + size <= allocations[number].size;
    return inside && allocations[number].bytes ? allocations[number].bytes + offset : nullptr;
}

inline void* access(uint64_t address, uint64_t size) {
    char* bytes = find(address, size);
    if (!bytes || allocations[address >> OFFSET_BITS].device != device)
        fault(700, "an access outside the device's memory");
    if (address % size) fault(716, "a misaligned access");
    return bytes;
}

}  // namespace simt
