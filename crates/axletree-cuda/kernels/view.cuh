// Tensors as kernels see them, and the helpers that most kernels share.
#pragma once
#include "platform.cuh"

// The ids of GGUF files.
enum Type : u32 { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q4_0 = 2, TYPE_Q8_0 = 8, TYPE_I64 = 27, TYPE_BF16 = 30 };

#define LOWEST (-3.402823466e38f)
#define MASKED (__uint_as_float(0xff800000u))

template <class T>
DEVICE T load(u64 address) {
    return *pointer<T>(address);
}
template <class T>
DEVICE void store(u64 address, T value) {
    *pointer<T>(address) = value;
}
DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The four bytes, out of eight, that the low four nibbles of `selectors` number.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
    if (HAS_BYTE_SELECTORS) {
        selectors = (selectors & 0xff) | (selectors & 0xff00) << 8;
        selectors = (selectors | selectors << 4) & 0x07070707;
    }
    return permute(low, high, selectors);
}

// Floats near 1.5 * 2^23 are one apart, so adding a whole number to this one's bits adds it to its value.
#define WHOLE_FLOAT 12582912.0f
#define WHOLE_FLOAT_BITS 0x4b400000

DEVICE u32 nearest_byte(float value, float factor) { return __float_as_uint(fmaf(value, factor, WHOLE_FLOAT)) & 255; }

DEVICE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }
DEVICE u32 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE float from_half(u32 type, u32 bits) { return type == TYPE_F16 ? from_f16(bits) : from_bf16(bits); }
DEVICE u32 to_half(u32 type, float value) { return type == TYPE_F16 ? to_f16(value) : to_bf16(value); }

DEVICE u32 to_halves(u32 type, float low, float high) {
#if defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 800
    u32 both;
    if (type == TYPE_F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return to_half(type, low) | to_half(type, high) << 16;
#endif
}

// A row's place in the three outer dimensions.
struct Index {
    u32 i1, i2, i3;
};

// An absent tensor has the address 0. The fields are those of `View` in params.rs.
struct View {
    u64 address;
    u64 strides[4];
    u32 shape[4];
    u32 type;
    // Whether every row is whole, adjacent and aligned groups of four values.
    u32 in_quads;

    DEVICE Index index(u32 row) const {
        u32 plane = row / shape[1];
        return {row % shape[1], plane % shape[2], plane / shape[2]};
    }
    DEVICE u32 rows() const { return shape[1] * shape[2] * shape[3]; }
    DEVICE u64 row(u32 i1, u32 i2, u32 i3) const {
        return address + i1 * strides[1] + i2 * strides[2] + i3 * strides[3];
    }
    DEVICE u64 row(Index at) const { return row(at.i1, at.i2, at.i3); }
    DEVICE u64 repeated_row(Index at) const { return row(at.i1 % shape[1], at.i2 % shape[2], at.i3 % shape[3]); }

    DEVICE float get(u64 row, u32 i) const {
        u64 at = row + i * strides[0];
        return type == TYPE_F32 ? load<float>(at) : from_half(type, load<u16>(at));
    }
    DEVICE void set(u64 row, u32 i, float value) const {
        u64 at = row + i * strides[0];
        if (type == TYPE_F32) store<float>(at, value);
        else store<u16>(at, to_half(type, value));
    }

    // The same view, for a kernel that knows its type and need not carry code for the others.
    DEVICE View of_f32() const {
        View known = *this;
        known.type = TYPE_F32;
        return known;
    }

    // The four values from `i`, which is a multiple of four inside the row. Those past the end are zeros.
    DEVICE Quad get_quad(u64 row, u32 i) const {
        if (in_quads && type == TYPE_F32) return load<Quad>(row + 4ull * i);
        Quad quad = {};
        if (in_quads) {
            Pack<u16, 4> bits = load<Pack<u16, 4>>(row + 2ull * i);
#pragma unroll
            for (int j = 0; j < 4; j++) quad.at[j] = from_half(type, bits.at[j]);
        } else {
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (i + j < shape[0]) quad.at[j] = get(row, i + j);
        }
        return quad;
    }
    DEVICE void set_quad(u64 row, u32 i, Quad quad) const {
        if (!in_quads) {
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (i + j < shape[0]) set(row, i + j, quad.at[j]);
        } else if (type == TYPE_F32) {
            store<Quad>(row + 4ull * i, quad);
        } else {
            Pack<u32, 2> bits = {{to_halves(type, quad.at[0], quad.at[1]), to_halves(type, quad.at[2], quad.at[3])}};
            store(row + 2ull * i, bits);
        }
    }

    // An I32 or I64 value. Negative ones come out huge, and so fail any check of range.
    DEVICE u64 id(u64 row, u32 i) const {
        u64 at = row + i * strides[0];
        return type == TYPE_I64 ? load<u64>(at) : (u64)(long long)load<int>(at);
    }
};

// The operands of a lookup or a write of rows. Without ids, rows keep their places.
struct Indexed {
    View x, ids, out;
    u64 status;
    // For moving values, the bytes in one. For decoding, the blocks in a plane of `x` if it is repacked.
    u64 size;
};

// An expert id that stands for no expert.
#define NO_EXPERT (~0ull)

// Says whether an index is below its limit, and if not tells the host through the word at `status`.
DEVICE bool check_index(u64 index, u32 limit, u64 status) {
    if (index >= limit) store<u32>(status, 1);
    return index < limit;
}

// Whether a later id repeats the one at `position`, whose row must then not be written. The whole block calls it.
DEVICE bool block_finds_repeat(const View& ids, u64 row, u32 position) {
    u64 id = ids.id(row, position);
    int found = 0;
    for (u32 later = position + 1 + threadIdx.x; later < ids.shape[0]; later += blockDim.x)
        found |= ids.id(row, later) == id;
    return __syncthreads_or(found);
}

// Whether every other block of this column of the grid has stored its share, so that this one can merge them. The whole
// block calls it. Each column has a word of `counters`, which wraps to zero for the next launch.
DEVICE bool is_last_split(u64 counters) {
    __threadfence();
    __syncthreads();
    u32 last = gridDim.y - 1;
    bool is_last = threadIdx.x == 0 && atomicInc(pointer<u32>(counters + 4 * blockIdx.x), last) == last;
    __threadfence();
    return __syncthreads_or(is_last);
}

DEVICE Quad operator+(Quad a, Quad b) {
#pragma unroll
    for (int i = 0; i < 4; i++) a.at[i] += b.at[i];
    return a;
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Largest {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the values of each aligned group of `lanes` lanes, and gives all of them the result.
template <class Combine>
DEVICE float across_lanes(float value, int lanes, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 64; distance *= 2)
        if (distance < lanes) value = combine(value, exchange(value, distance));
    return value;
}

template <class Combine>
DEVICE float across_block(float value, Combine combine) {
    __shared__ float of_warp[32];
    value = across_lanes(value, WARP, combine);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (u32 warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}
