#include "simt.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

namespace simt {

std::vector<Allocation> allocations(1);
Dimensions thread_index, block_index, block_size, grid_size;
unsigned warp_size;
int device;
void* dynamic_shared;

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

namespace {

// The odd part keeps the stacks' tops in different cache sets.
constexpr size_t MAX_THREADS = 1024, STACK_BYTES = (64 << 10) + 320, GUARD_BYTES = 4096;

struct Copy {
    void* to;
    const void* from;
    unsigned group;
};

// The builtin jumps stand in for swapcontext, which makes a system call each time.
typedef void* Place[5];

struct Thread {
    Place start, paused;
    bool exists, has_begun;
    unsigned committed;
    std::vector<Copy> copies;
};

struct Warp {
    unsigned arrived;
    void* brought[64];
    void (*combine)(void**);
};

Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
Place host;
// The top of this stack runs next, so a warp gets as far ahead of the others as the kernel lets it.
std::vector<unsigned> ready, at_barrier;
unsigned unfinished;
int votes, verdict, status;
std::minstd_rand shuffler;
const Kernel* kernel;
const void* parameters;

[[noreturn, gnu::noinline]] void jump(Place place) { __builtin_longjmp(place, 1); }

[[noreturn]] void run_next() {
    if (ready.empty() && !at_barrier.empty() && at_barrier.size() == unfinished) {
        verdict = votes, votes = 0;
        ready.swap(at_barrier);
        std::shuffle(ready.begin(), ready.end(), shuffler);
    }
    if (ready.empty()) {
        if (unfinished) fault(719, "threads that wait for each other forever");
        jump(host);
    }
    Thread& thread = threads[thread_index.x = ready.back()];
    ready.pop_back();
    jump(std::exchange(thread.has_begun, true) ? thread.paused : thread.start);
}

[[gnu::noinline]] void pause() {
    if (!__builtin_setjmp(threads[thread_index.x].paused)) run_next();
}

void fiber() {
    if (!__builtin_setjmp(threads[thread_index.x].start)) jump(host);
    kernel->run(parameters);
    unfinished--;
    run_next();
}

[[gnu::noinline]] void create(unsigned index) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    threads[thread_index.x = index].exists = true;
    if (!__builtin_setjmp(host)) setcontext(&context);
}

[[gnu::noinline]] void run_block() {
    if (!__builtin_setjmp(host)) run_next();
}

}  // namespace

void fault(int code, const char* what) {
    fprintf(stderr, "stand-in: thread %u of block (%u, %u): %s\n", thread_index.x, block_index.x, block_index.y, what);
    status = code;
    jump(host);
}

int block_barrier(int vote) {
    votes |= vote != 0;
    at_barrier.push_back(thread_index.x);
    pause();
    return verdict;
}

void collective(void* brought, void (*combine)(void**)) {
    unsigned lane = thread_index.x % warp_size, first = thread_index.x - lane;
    Warp& warp = warps[first / warp_size];
    if (warp.arrived && warp.combine != combine) fault(719, "lanes at different warp-wide instructions");
    warp.brought[lane] = brought;
    warp.combine = combine;
    if (++warp.arrived == warp_size) {
        warp.arrived = 0;
        combine(warp.brought);
        unsigned mask = shuffler() % warp_size;
        for (unsigned other = 0; other < warp_size; other++) ready.push_back(first + (other ^ mask));
    }
    pause();
}

void copy_async(void* to, const void* from) {
    memset(to, 0xff, 16);
    threads[thread_index.x].copies.push_back({to, from, threads[thread_index.x].committed});
}

void commit_copies() { threads[thread_index.x].committed++; }

void await_copies(unsigned left) {
    Thread& thread = threads[thread_index.x];
    auto end = thread.copies.begin();
    for (; end != thread.copies.end() && end->group + left < thread.committed; end++)
        end->from ? memcpy(end->to, end->from, 16) : memset(end->to, 0, 16);
    thread.copies.erase(thread.copies.begin(), end);
}

int launch(const Kernel& chosen, const void* given, Dimensions grid, unsigned count, size_t shared_bytes) {
    kernel = &chosen, parameters = given, grid_size = grid, block_size = {count, 1, 1}, status = 0;
    std::vector<unsigned> blocks(grid.x * grid.y);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), shuffler);
    std::vector<unsigned char> shared(shared_bytes + GUARD_BYTES);
    dynamic_shared = shared.data();
    for (unsigned block : blocks) {
        std::fill(shared.begin(), shared.end(), 0xff);
        ready.clear(), at_barrier.clear(), votes = 0, unfinished = count;
        for (unsigned index = 0; index < count; index++) {
            if (!threads[index].exists) create(index);
            threads[index].has_begun = false;
            threads[index].copies.clear();
            warps[index / warp_size].arrived = 0;
            ready.push_back(index);
        }
        std::shuffle(ready.begin(), ready.end(), shuffler);
        block_index = {block % grid.x, block / grid.x, 0};
        run_block();
        if (status) return status;
        if (std::count(shared.begin() + shared_bytes, shared.end(), 0xff) != GUARD_BYTES) return 700;
    }
    return 0;
}

}  // namespace simt
