// The tensor-core instructions of compute capability 8.0 and later, and tiles laid out for them.
//
// In the fragments of a 16 by 8 result, lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8.
#pragma once
#include "view.cuh"

#ifndef STAND_IN

// Loads four 8 by 8 matrices, whose rows lanes 8i to 8i + 7 point at.
template <bool TRANSPOSE>
DEVICE Words load_matrices(const Words* row) {
    Words m;
#define LDMATRIX(modifier)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])                   \
                 : "r"(shared_address(row))                                                     \
                 : "memory")
    if constexpr (TRANSPOSE) LDMATRIX(".trans");
    else LDMATRIX("");
    return m;
}

// Adds a 16 by 16 matrix times a 16 by 8 one.
template <u32 TYPE>
DEVICE void multiply_add(Quad& sums, const Words& a, u32 b0, u32 b1) {
#define MMA(type)                                                                \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                    \
        "{%0, %1, %2, %3};"                                                      \
        : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3]) \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
    if constexpr (TYPE == TYPE_F16) MMA("f16");
    else MMA("bf16");
}

// Adds 16 rows of 32 signed bytes times 8 columns of them.
DEVICE void multiply_add_bytes(Words& sums, const Words& a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums.at[0]), "+r"(sums.at[1]), "+r"(sums.at[2]), "+r"(sums.at[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

// The same, 16 bytes deep.
DEVICE void multiply_add_bytes(Words& sums, u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums.at[0]), "+r"(sums.at[1]), "+r"(sums.at[2]), "+r"(sums.at[3])
        : "r"(a0), "r"(a1), "r"(b));
}

#endif

// Rows of 16-bit values in shared memory. Each row's 16-byte chunks are shuffled so that eight rows hit eight banks.
template <int ROWS, int LEN, int THREADS>
struct Tile {
    static constexpr int CHUNKS = LEN / 8, SIZE = ROWS * CHUNKS, ROUNDS = SIZE / THREADS;
    Words* chunks;

    DEVICE Words* at(u32 row, u32 chunk) const { return chunks + row * CHUNKS + (chunk ^ row % 8); }

    // The chunk that this thread fills in a round.
    static DEVICE u32 own_row(int round) {
        return THREADS % CHUNKS ? (round * THREADS + threadIdx.x) / CHUNKS
                                : round * (THREADS / CHUNKS) + threadIdx.x / CHUNKS;
    }
    static DEVICE u32 own_chunk(int round) { return (round * THREADS % CHUNKS + threadIdx.x) % CHUNKS; }

    // Starts to copy a part of the matrix at `base`, with zeros past its edges.
    DEVICE void request(const View& view, u64 base, u32 first_row, u32 first_value) const {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            u32 row = first_row + own_row(round), value = first_value + 8 * own_chunk(round);
            bool inside = row < view.shape[1] && value < view.shape[0];
            copy_async(at(own_row(round), own_chunk(round)), inside ? base + row * view.strides[1] + 2 * value : base,
                       inside);
        }
    }

    // The 16 by 16 square at these multiples of 16, as the left factor. Transposed, it is two right factors whose
    // depth runs down the rows.
    template <bool TRANSPOSE = false>
    DEVICE Words square(u32 row, u32 value) const {
        u32 lane = threadIdx.x % 32;
        return load_matrices<TRANSPOSE>(at(row + lane % 16, value / 8 + lane / 16));
    }

    // The same square as two right factors of eight rows each, whose depth runs along the rows.
    DEVICE Words right_factors(u32 row, u32 value) const {
        u32 lane = threadIdx.x % 32;
        return load_matrices<false>(at(row + lane % 8 + lane / 16 * 8, value / 8 + lane / 8 % 2));
    }
};

template <u32 TYPE>
DEVICE void multiply_add_both(Quad* sums, const Words& left, const Words& right) {
    multiply_add<TYPE>(sums[0], left, right.at[0], right.at[1]);
    multiply_add<TYPE>(sums[1], left, right.at[2], right.at[3]);
}
