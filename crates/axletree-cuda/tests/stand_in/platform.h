// What CUDA gives a kernel, made from the fibers of simt.h. The matrix instructions follow the fragment layouts of
// NVIDIA's PTX manual and of AMD's instruction set guides.
#pragma once
#include <math.h>
#include <string.h>

#include "simt.h"

#define STAND_IN
#include "platform.cuh"

#define WARP simt::warp_size
#define threadIdx simt::thread_index
#define blockIdx simt::block_index
#define blockDim simt::block_size
#define gridDim simt::grid_size
#define DEVICE inline
#define __shared__ static
#define DYNAMIC_SHARED(name) Words* name = (Words*)simt::dynamic_shared
#define KERNEL(name, threads, Parameters) REGISTERED(name, threads, Parameters)
#define LARGE_KERNEL KERNEL
#define TABLE const
#define REGISTERED(name, threads, Parameters)                                                               \
    static void name(const Parameters& p);                                                                  \
    static auto name##_entry = simt::kernels()[#name] = simt::Kernel{                                       \
        [](const void* parameters) { name(*(const Parameters*)parameters); }, sizeof(Parameters), threads}; \
    static void name(const Parameters& p)

template <class T>
T* pointer(u64 address) {
    return (T*)simt::access(address, sizeof(T));
}
inline Words load_once(u64 address) { return *pointer<Words>(address); }
inline void await_inputs() {}
inline void complete(float*) {}
inline u32 unhoisted(u32 value) { return value; }
inline void __syncthreads() { simt::block_barrier(0); }
inline int __syncthreads_or(int vote) { return simt::block_barrier(vote); }
inline void __threadfence() {}

inline u32 atomicInc(u32* word, u32 last) {
    u32 old = *word;
    *word = old >= last ? 0 : old + 1;
    return old;
}

inline u32 atomicAdd(u32* word, u32 amount) { return (*word += amount) - amount; }

inline long long clock64() {
    static long long now;
    return now += 1ll << 32;
}

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline u32 to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
inline float from_f16(u32 bits) { return __builtin_bit_cast(_Float16, (u16)bits); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
#define __popc __builtin_popcount
#define __expf expf
#define sincospif(x, sine, cosine) (*(sine) = sin(M_PI * (x)), *(cosine) = cos(M_PI * (x)))

inline int dot4(u32 a, u32 b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// Warps of 64 get AMD's permutation, in which a selector past 7 gives no byte of the inputs.
#define HAS_BYTE_SELECTORS (WARP == 64)
[[gnu::noinline]] inline u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        u32 selector = HAS_BYTE_SELECTORS ? selectors >> 8 * i & 255 : selectors >> 4 * i & 7;
        result |= (selector > 7 ? 255 : (u32)(((u64)high << 32 | low) >> 8 * selector & 255)) << 8 * i;
    }
    return result;
}

template <class Lane, void COMBINE(Lane**)>
void warp_wide(Lane& lane) {
    simt::collective(&lane, [](void** lanes) { COMBINE((Lane**)lanes); });
}

inline void sync_warp() {
    simt::collective(nullptr, [](void**) {});
}

struct Exchange {
    float given, taken;
    int lane_xor;
    static void combine(Exchange** lanes) {
        for (u32 lane = 0; lane < WARP; lane++) lanes[lane]->taken = lanes[lane ^ lanes[lane]->lane_xor]->given;
    }
};

inline float exchange(float value, int lane_xor) {
    Exchange lane = {value, 0.0f, lane_xor};
    warp_wide<Exchange, Exchange::combine>(lane);
    return lane.taken;
}

inline void copy_async(Words* to, u64 from, bool wanted) {
    simt::copy_async(to, wanted ? pointer<Words>(from) : nullptr);
}
using simt::commit_copies;
template <int UNFINISHED>
void await_copies() {
    simt::await_copies(UNFINISHED);
}

// Lane 4g + t gets columns 2t and 2t + 1 of row g of each matrix.
template <bool TRANSPOSE>
struct LoadMatrices {
    const Words* row;
    Words result;
    static void combine(LoadMatrices** lanes) {
        for (int matrix = 0; matrix < 4; matrix++) {
            auto at = [&](int row, int column) -> u32 {
                return ((const u16*)lanes[8 * matrix + (TRANSPOSE ? column : row)]->row)[TRANSPOSE ? row : column];
            };
            for (int lane = 0; lane < 32; lane++)
                lanes[lane]->result.at[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
        }
    }
};

template <bool TRANSPOSE>
Words load_matrices(const Words* row) {
    LoadMatrices<TRANSPOSE> lane = {row, {}};
    warp_wide<LoadMatrices<TRANSPOSE>, LoadMatrices<TRANSPOSE>::combine>(lane);
    return lane.result;
}

// In lane 4g + t, A's registers are at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), and B's at (2t, g) and
// (2t + 8, g). Each holds two neighbours along the depth.
template <bool IS_F16>
struct MultiplyAdd {
    Quad* sums;
    Words a;
    u32 b[2];
    static void combine(MultiplyAdd** lanes) {
        auto value = [](u32 both, int which) {
            return IS_F16 ? from_f16(both >> 16 * which) : __uint_as_float(both >> 16 * which << 16);
        };
        float a[16][16], b[16][8], products[16][8] = {};
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, t = lane % 4;
            for (int i = 0; i < 8; i++)
                a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = value(lanes[lane]->a.at[i / 2], i % 2);
            for (int i = 0; i < 4; i++) b[2 * t + i % 2 + i / 2 * 8][g] = value(lanes[lane]->b[i / 2], i % 2);
        }
        for (int row = 0; row < 16; row++)
            for (int depth = 0; depth < 16; depth++)
                for (int column = 0; column < 8; column++) products[row][column] += a[row][depth] * b[depth][column];
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++)
                lanes[lane]->sums->at[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
};

template <u32 TYPE>
void multiply_add(Quad& sums, const Words& a, u32 b0, u32 b1) {
    MultiplyAdd<TYPE == 1> lane = {&sums, a, {b0, b1}};
    warp_wide<MultiplyAdd<TYPE == 1>, MultiplyAdd<TYPE == 1>::combine>(lane);
}

// Lane 4g + t has the four bytes from 4t of each 16: of rows g and g + 8 of A in turn, and of column g of B.
template <int RUNS>
struct MultiplyAddBytes {
    Words* sums;
    u32 a[2 * RUNS], b[RUNS];
    static void combine(MultiplyAddBytes** lanes) {
        signed char a[16][16 * RUNS], b[8][16 * RUNS];
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 2 * RUNS; i++)
                memcpy(&a[lane / 4 + i % 2 * 8][i / 2 * 16 + lane % 4 * 4], &lanes[lane]->a[i], 4);
            for (int i = 0; i < RUNS; i++) memcpy(&b[lane / 4][i * 16 + lane % 4 * 4], &lanes[lane]->b[i], 4);
        }
        for (int i = 0; i < 128; i++) {
            int lane = i / 4, sum = 0;
            for (int depth = 0; depth < 16 * RUNS; depth++)
                sum += a[lane / 4 + i / 2 % 2 * 8][depth] * b[lane % 4 * 2 + i % 2][depth];
            lanes[lane]->sums->at[i % 4] += sum;
        }
    }
};

inline void multiply_add_bytes(Words& sums, const Words& a, u32 b0, u32 b1) {
    MultiplyAddBytes<2> lane = {&sums, {a.at[0], a.at[1], a.at[2], a.at[3]}, {b0, b1}};
    warp_wide<MultiplyAddBytes<2>, MultiplyAddBytes<2>::combine>(lane);
}

inline void multiply_add_bytes(Words& sums, u32 a0, u32 a1, u32 b) {
    MultiplyAddBytes<1> lane = {&sums, {a0, a1}, {b}};
    warp_wide<MultiplyAddBytes<1>, MultiplyAddBytes<1>::combine>(lane);
}

// MFMA has one word in each lane, RDNA 4's WMMA two and RDNA 3's four. Lane 16s + l has the s-th piece of row l of A and
// of column l of B, and results in column l. On RDNA 3 the halves of the warp must agree, and hold alternate rows.
template <int WORDS, int COUNT>
struct MatrixAdd {
    int* sums;
    const u32 *a, *b;
    static void combine(MatrixAdd** lanes) {
        if (WARP * COUNT != 256) simt::fault(715, "a matrix instruction of another warp size");
        signed char a[16][16], b[16][16];
        for (u32 lane = 0; lane < WARP; lane++) {
            signed char *row = &a[lane % 16][lane / 16 * 4 * WORDS % 16], *column = &b[lane % 16][row - a[lane % 16]];
            if (WORDS == 4 && lane >= 16 && (memcmp(row, lanes[lane]->a, 16) || memcmp(column, lanes[lane]->b, 16)))
                simt::fault(715, "halves of a warp with different factors");
            memcpy(row, lanes[lane]->a, 4 * WORDS), memcpy(column, lanes[lane]->b, 4 * WORDS);
        }
        for (int i = 0; i < 256; i++) {
            int lane = i / COUNT, row = WORDS == 4 ? i % COUNT * 2 + lane / 16 : lane / 16 * COUNT + i % COUNT, sum = 0;
            for (int depth = 0; depth < 16; depth++) sum += a[row][depth] * b[lane % 16][depth];
            lanes[lane]->sums[i % COUNT] += sum;
        }
    }
};

template <int WORDS, int COUNT>
void matrix_add(int (&sums)[COUNT], const u32* a, const u32* b) {
    MatrixAdd<WORDS, COUNT> lane = {sums, a, b};
    warp_wide<MatrixAdd<WORDS, COUNT>, MatrixAdd<WORDS, COUNT>::combine>(lane);
}
