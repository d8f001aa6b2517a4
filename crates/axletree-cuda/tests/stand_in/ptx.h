// An interpreter for PTX, so that the tests run what NVIDIA's cards are given. It fails on an instruction that it does
// not know, an access out of bounds, and a race. Approximate instructions, such as ex2.approx, are computed exactly.
#pragma once
#include <memory>
#include <string>

#include "simt.h"

namespace ptx {

// With the driver's code for it.
struct Fault {
    int code;
    std::string message;
};

struct Program;

struct Kernel {
    std::shared_ptr<const Program> program;
    size_t parameter_size = 0, static_shared_bytes = 0;
    unsigned max_threads = 1024;
};

struct Launch {
    const void* parameters;
    simt::Dimensions grid;
    unsigned threads;
    size_t shared_bytes;
    // Whether it may start before the kernel before it has ended.
    bool overlaps;
};

// Both throw a Fault. The kernel is for `simt::device`.
Kernel parse(const std::string& module, const std::string& name);
void run(const Kernel& kernel, const Launch& launch);

}  // namespace ptx
