// Turns blocks back into plain numbers.
#pragma once
#include "formats.cuh"

DEVICE Quad quad_of(const Unit& unit, int half, int word) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < 4; i++)
        quad.at[i] = fmaf((float)(signed char)(unit.codes[half].at[word] >> 8 * i), unit.scale[half], unit.bias[half]);
    return quad;
}

#define EXPAND_THREADS 256

struct Expand {
    u64 weights, capacity, first_block, out;
    u32 units, padding;
};

// Writes adjacent rows of repacked weights as F16, for a dense product. A thread takes a unit. The values pass
// through shared memory so that a warp's stores are adjacent.
template <class Format>
DEVICE void expand(const Expand& p) {
    __shared__ Words eights[4 * EXPAND_THREADS];
    auto slot = [](u32 eight) { return eight ^ (eight >> 3 & 7); };
    await_inputs();
    if (thread_index() < p.units) {
        u32 within = threadIdx.x % Format::UNITS;
        Planar block = {p.weights, p.capacity, p.first_block + thread_index() / Format::UNITS};
        Unit unit = Format::unpack(Format::read(block, within), within);
#pragma unroll
        for (int eight = 0; eight < 4; eight++) {
            Words words;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Quad quad = quad_of(unit, eight / 2, eight % 2 * 2 + i / 2);
                words.at[i] = to_halves(TYPE_F16, quad.at[i % 2 * 2], quad.at[i % 2 * 2 + 1]);
            }
            eights[slot(2 * Format::run(threadIdx.x, eight / 2) + eight % 2)] = words;
        }
    }
    __syncthreads();
#pragma unroll
    for (u32 round = 0; round < 4; round++) {
        u32 eight = round * EXPAND_THREADS + threadIdx.x;
        u64 index = 4ull * EXPAND_THREADS * blockIdx.x + eight;
        if (index < 4ull * p.units) store<Words>(p.out + 16 * index, eights[slot(eight)]);
    }
}

// Writes every row, or those that the ids name, in any layout. A thread takes a unit.
template <class Format>
DEVICE void decode(const Indexed& p) {
    await_inputs();
    u32 units = p.out.shape[0] / 32, unit = thread_index() % units, within = unit % Format::UNITS;
    if (thread_index() / units >= p.out.rows()) return;
    Index at = p.out.index(thread_index() / units);
    u64 row = p.ids.address ? p.ids.id(p.ids.row(at.i2, at.i3, 0), at.i1) : at.i1;
    if (!check_index(row, p.x.shape[1], p.status)) return;
    u64 address = p.x.row(row, at.i2, at.i3) + unit / Format::UNITS * Format::BYTES;
    Planar planar = {p.x.address, p.size, (address - p.x.address) / Format::BYTES};
    // NVRTC 12.0 never finishes compiling a `?:` between the two reads.
    Unit values;
    if (p.size) values = Format::unpack(Format::read(planar, within), within);
    else values = Format::unpack(Format::read(Packed{address}, within), within);
#pragma unroll
    for (int i = 0; i < 8; i++)
        p.out.set_quad(p.out.row(at), 16 * Format::run(unit, i / 4) + i % 4 * 4, quad_of(values, i / 4, i % 4));
}
