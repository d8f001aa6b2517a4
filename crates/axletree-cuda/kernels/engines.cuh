// The ways in which a warp multiplies 16 rows of signed bytes by 16 columns, two runs of 16 deep.
//
// Each lane ends with ROWS by COLUMNS of the sums, whose places `row` and `column` give. `left` and `right` load the
// factors from shared memory, where each row or column is `stride` chunks after the one before it. `add<RUNS>` adds the
// products of that many runs, from `run` on.
#pragma once
#include "view.cuh"

template <int WORDS>
struct Fragment {
    u32 at[WORDS];
};

// The places of NVIDIA's tensor cores.
struct InQuads {
    static constexpr int LANES = 32, ROWS = 2, COLUMNS = 4;
    static DEVICE u32 row(int i) { return threadIdx.x % 32 / 4 + 8 * i; }
    static DEVICE u32 column(int j) { return threadIdx.x % 4 * 2 + j % 2 + j / 2 * 8; }
};

// Four bytes at a time, on any card. No lane needs another, so a warp of 64 acts as two.
struct Dp4a : InQuads {
    typedef Fragment<8 * ROWS> Left;
    typedef Fragment<8 * COLUMNS> Right;

    template <int LINES, class Place>
    static DEVICE Fragment<8 * LINES> lines(const Words* first, u32 stride, Place place) {
        Fragment<8 * LINES> fragment;
#pragma unroll
        for (int run = 0; run < 2 * LINES; run++) {
            Words words = first[place(run / 2) * stride + run % 2];
#pragma unroll
            for (int i = 0; i < 4; i++) fragment.at[4 * run + i] = words.at[i];
        }
        return fragment;
    }
    static DEVICE Left left(const Words* first, u32 stride) {
        return lines<ROWS>(first, stride, [](int i) { return row(i); });
    }
    static DEVICE Right right(const Words* first, u32 stride) {
        return lines<COLUMNS>(first, stride, [](int j) { return column(j); });
    }

    template <int RUNS>
    static DEVICE void add(int (&sums)[ROWS * COLUMNS], const Left& a, const Right& b, int run) {
#pragma unroll
        for (int word = 0; word < 4 * RUNS; word++) {
#pragma unroll
            for (int i = 0; i < ROWS * COLUMNS; i++)
                sums[i] = dot4(a.at[i / COLUMNS * 8 + 4 * run + word], b.at[i % COLUMNS * 8 + 4 * run + word], sums[i]);
        }
    }
};

#if defined(STAND_IN) || (defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 800)
#include "mma.cuh"

struct Mma : InQuads {
    // The first eight lines and then the last eight, of each run.
    typedef Words Left, Right;

    static DEVICE Words left(const Words* first, u32 stride) {
        return load_matrices<false>(first + threadIdx.x % 16 * stride + threadIdx.x % 32 / 16);
    }
    static DEVICE Words right(const Words* first, u32 stride) { return left(first, stride); }

    template <int RUNS>
    static DEVICE void add(int (&sums)[ROWS * COLUMNS], const Words& a, const Words& b, int run) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Words four;
#pragma unroll
            for (int i = 0; i < 4; i++) four.at[i] = sums[i / 2 * COLUMNS + 2 * half + i % 2];
            if constexpr (RUNS == 2) multiply_add_bytes(four, a, b.at[half], b.at[2 + half]);
            else multiply_add_bytes(four, a.at[2 * run], a.at[2 * run + 1], b.at[2 * run + half]);
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i / 2 * COLUMNS + 2 * half + i % 2] = four.at[i];
        }
    }
};
#endif

#if defined(VENDOR_HIP)
template <int COUNT>
using Vector = int __attribute__((ext_vector_type(COUNT)));

// Adds a 16 by 16 by 16 product of signed bytes. Each lane brings WORDS of one line of `a`, and of one of `b`.
template <int WORDS, int COUNT>
DEVICE void matrix_add(int (&sums)[COUNT], const u32* a, const u32* b) {
    Vector<COUNT> all;
    Vector<WORDS> left, right;
#pragma unroll
    for (int i = 0; i < COUNT; i++) all[i] = sums[i];
#pragma unroll
    for (int i = 0; i < WORDS; i++) left[i] = a[i], right[i] = b[i];
#if defined(__GFX12__)
    all = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left, true, right, all, false);
#elif defined(__GFX11__)
    all = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, left, true, right, all, false);
#elif defined(__gfx942__) || defined(__gfx950__)
    // These have only the product that is twice as deep.
    all = __builtin_amdgcn_mfma_i32_16x16x32_i8((long)(u32)left[0], (long)(u32)right[0], all, 0, 0, 0);
#elif defined(__gfx908__) || defined(__gfx90a__)
    all = __builtin_amdgcn_mfma_i32_16x16x16i8(left[0], right[0], all, 0, 0, 0);
#else
    static_assert(WORDS == 0, "this chip has no matrix instructions");
#endif
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] = all[i];
}
#endif

#if defined(STAND_IN) || defined(VENDOR_HIP)
// AMD's matrix instructions. A lane holds several results for one line of their second factor, so that is the weights.
template <int LANES_, int WORDS>
struct Matrices {
    static constexpr int LANES = LANES_, ROWS = 1, COLUMNS = 256 / LANES;
    typedef Fragment<2 * WORDS> Left, Right;

    static DEVICE u32 sixteenth() { return threadIdx.x % LANES / 16; }
    static DEVICE u32 row(int) { return threadIdx.x % 16; }
    static DEVICE u32 column(int j) { return WORDS == 4 ? 2 * j + sixteenth() : COLUMNS * sixteenth() + j; }

    static DEVICE Left left(const Words* first, u32 stride) {
        Left fragment;
#pragma unroll
        for (int run = 0; run < 2; run++) {
            auto words = ((const Pack<u32, WORDS>*)(first + row(0) * stride + run))[sixteenth() % (4 / WORDS)];
#pragma unroll
            for (int i = 0; i < WORDS; i++) fragment.at[WORDS * run + i] = words.at[i];
        }
        return fragment;
    }
    static DEVICE Right right(const Words* first, u32 stride) { return left(first, stride); }

    template <int RUNS>
    static DEVICE void add(int (&sums)[COLUMNS], const Left& a, const Right& b, int run) {
#pragma unroll
        for (int i = 0; i < RUNS; i++) matrix_add<WORDS>(sums, &b.at[WORDS * (run + i)], &a.at[WORDS * (run + i)]);
    }
};
// CDNA, RDNA 3 and RDNA 4.
typedef Matrices<64, 1> Mfma;
typedef Matrices<32, 4> Wmma;
typedef Matrices<32, 2> Wmma12;
#endif
