// The warp that is running, and how handlers reach its registers.
#pragma once
#include <cstring>
#include <type_traits>
#include <utility>

#include "program.h"

namespace ptx {

static struct {
    Slot* registers;
    const Slot* constants;
    const char* parameters;
    size_t parameter_size;
    // The warp's number in its block, and the lanes that this instruction is for.
    u32 warp, active;
} running;

#define EVERY_LANE for (u32 lane = 0; lane < LANES; lane++)
#define ACTIVE_LANES for (u32 left = running.active, lane; left && (lane = __builtin_ctz(left), true); left &= left - 1)

[[noreturn, gnu::cold, gnu::noinline]] inline void fault(int code, const char* what) { throw Fault{code, what}; }

inline const u32* source(int slot) { return (slot < 0 ? running.constants + ~slot : running.registers + slot)->lanes; }
inline u32* destination(int slot) { return running.registers[slot].lanes; }

template <class T>
T value_of(const u32* words, u32 lane, int unused_bits = 0) {
    if constexpr (sizeof(T) == 8) return __builtin_bit_cast(T, words[lane] | (u64)words[lane + LANES] << 32);
    else if constexpr (std::is_integral_v<T>) return (T)(words[lane] << unused_bits) >> unused_bits;
    else return __builtin_bit_cast(T, words[lane]);
}

[[gnu::noinline]] inline void blend(u32* __restrict to, const u32* __restrict from, u32 lanes) {
    EVERY_LANE to[lane] ^= (to[lane] ^ from[lane]) & -(lanes >> lane & 1);
}

inline void set(int slot, const Slot& values, u32 lanes = running.active) {
    if (lanes == ALL_LANES) running.registers[slot] = values;
    else blend(destination(slot), values.lanes, lanes);
}

inline void set_all(int slot, u32 value, u32 lanes = running.active) {
    Slot values;
    EVERY_LANE values.lanes[lane] = value;
    set(slot, values, lanes);
}

template <class Test>
u32 lanes_where(Test test) {
    u32 lanes = 0;
    EVERY_LANE lanes |= (u32)test(lane) << lane;
    return lanes;
}

inline u32 true_lanes(int predicate) {
    return lanes_where([words = source(predicate)](u32 lane) { return words[lane] & 1; });
}

// Inactive lanes are computed too, so that the loop is a few vector instructions.
template <class... Operands, class Function, size_t... INDEX>
void apply(const Instruction& instruction, Function function, std::index_sequence<INDEX...>) {
    typedef decltype(function(Operands()...)) Result;
    const u32* sources[] = {source(instruction.slots[INDEX + 1])...};
    const int unused_bits = instruction.unused_bits;
    Slot low, high;
    EVERY_LANE {
        Result result = function(value_of<Operands>(sources[INDEX], lane, unused_bits)...);
        if constexpr (sizeof(Result) == 8) {
            u64 bits = __builtin_bit_cast(u64, result);
            low.lanes[lane] = bits, high.lanes[lane] = bits >> 32;
        } else {
            low.lanes[lane] = __builtin_bit_cast(u32, result);
        }
    }
    set(instruction.slots[0], low);
    if constexpr (sizeof(Result) == 8) set(instruction.slots[0] + 1, high);
}

// The handler that sets the first operand to a function of the others.
template <class... Operands, class Function>
Handler lanewise(Function given) {
    static const Function function = given;
    return [](const Instruction& instruction) {
        apply<Operands...>(instruction, function, std::index_sequence_for<Operands...>());
    };
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

// Without branches, unlike the compiler's own conversion.
inline float from_f16(u32 bits) {
    u32 magnitude = bits & 0x7fff, is_small = -(magnitude < 0x400);
    u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    return as_float((as_bits((s32)magnitude * 0x1p-24f) & is_small) | (normal & ~is_small) | (bits & 0x8000) << 16);
}

}  // namespace ptx
