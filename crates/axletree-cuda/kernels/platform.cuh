// Everything that differs between CUDA, HIP and MUSA. The host defines WARP, the lanes in a warp.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
    T at[N];
};
typedef Pack<u32, 4> Words;
typedef Pack<float, 4> Quad;
typedef Pack<float, 2> Pair;

// The tests' stand-in driver brings its own version of the rest.
#ifndef STAND_IN

#define DEVICE __device__ __forceinline__
// A kernel takes one parameter, `p`, and blocks of at most `threads`.
#define KERNEL(name, threads, Parameters) extern "C" __global__ void __launch_bounds__(threads) name(const Parameters p)
// The same, but the assembler must not give up registers to fit more blocks on a multiprocessor.
#define LARGE_KERNEL(name, threads, Parameters) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const Parameters p)
#define DYNAMIC_SHARED(name) extern __shared__ Words name[]
#define TABLE __device__ const

#if defined(VENDOR_HIP)

template <class T>
DEVICE T* pointer(u64 address) {
    return (T*)(__attribute__((address_space(1))) T*)address;
}
DEVICE float exchange(float value, int lane_xor) { return __shfl_xor(value, lane_xor); }
DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// AMD's permutation has a byte for each selector. HIP's `__byte_perm` imitates NVIDIA's through scratch memory.
#define HAS_BYTE_SELECTORS true
DEVICE u32 permute(u32 low, u32 high, u32 selectors) { return __builtin_amdgcn_perm(high, low, selectors); }

#else

#if defined(VENDOR_CUDA)
template <class T>
DEVICE T* pointer(u64 address) {
    return (T*)__cvta_global_to_generic(address);
}
#else
template <class T>
DEVICE T* pointer(u64 address) {
    return (T*)address;
}
#endif
DEVICE float exchange(float value, int lane_xor) { return __shfl_xor_sync(0xffffffffu, value, lane_xor, WARP); }
DEVICE void sync_warp() { __syncwarp(); }

#define HAS_BYTE_SELECTORS false
DEVICE u32 permute(u32 low, u32 high, u32 selectors) { return __byte_perm(low, high, selectors); }

#endif

#if defined(VENDOR_CUDA)

DEVICE float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}
DEVICE u32 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#else

DEVICE float from_f16(u32 bits) { return (float)__builtin_bit_cast(_Float16, (u16)bits); }
DEVICE u32 to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#endif

// `sum` plus the dot product of four signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) {
#if defined(VENDOR_CUDA)
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || \
    defined(__gfx950__) || defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (int)(signed char)(a >> shift) * (int)(signed char)(b >> shift);
    return sum;
#endif
}

// Loads bytes that this block will not want again, past the first-level cache. The rest of their line comes as far as
// the second.
DEVICE Words load_once(u64 address) {
#if defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 800
    Words words;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(address));
    return words;
#else
    return *pointer<Words>(address);
#endif
}

#if defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 800

DEVICE u32 shared_address(const Words* at) { return (u32)__cvta_generic_to_shared(at); }

// Starts to copy 16 bytes to shared memory, or to write 16 zeros.
DEVICE void copy_async(Words* to, u64 from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int UNFINISHED>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

#else

DEVICE void copy_async(Words* to, u64 from, bool wanted) {
    // A choice between two values would go through AMD's scratch memory.
    if (wanted) *to = *pointer<Words>(from);
    else *to = {};
}
DEVICE void commit_copies() {}
template <int UNFINISHED>
DEVICE void await_copies() {}

#endif

// Makes AMD's compiler finish these values before it starts more work, of which it would start too much for its registers.
template <int COUNT>
DEVICE void complete(float (&values)[COUNT]) {
#if defined(VENDOR_HIP)
#pragma unroll
    for (float& value : values) asm volatile("" : "+v"(value)::"memory");
    __builtin_amdgcn_sched_barrier(0);
#endif
}

// The same number. AMD's compiler would keep every address that depends on it in registers, from before a loop.
DEVICE u32 unhoisted(u32 value) {
#if defined(VENDOR_HIP)
    asm volatile("" : "+v"(value));
#endif
    return value;
}

// With the `overlap` setting, a kernel starts before the one before it has ended. So every kernel calls this before it
// touches anything but weights.
DEVICE void await_inputs() {
#if defined(VENDOR_CUDA) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
