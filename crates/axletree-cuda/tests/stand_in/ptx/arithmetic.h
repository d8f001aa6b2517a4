// The instructions in which each lane works alone, on its registers.
#pragma once
#include <fenv.h>
#include <math.h>

#include <limits>

#include "lanes.h"

namespace ptx {

// A comparison is the set of outcomes for which it holds.
enum Outcome : u32 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T>
Handler comparison(Statement& statement) {
    // In the order of their sets.
    int outcomes = 1 + statement.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu",
                                           "neu", "geu"});
    if (!outcomes || statement.groups[0] != 1) return nullptr;
    statement.append(outcomes);
    return lanewise<T, T, u32>([](T a, T b, u32 wanted) -> u32 {
        u32 outcome = (a < b) * LESS | (a == b) * EQUAL | (a > b) * GREATER;
        return ((outcome ? outcome : UNORDERED) & wanted) != 0;
    });
}

inline u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        u32 selector = selectors >> 4 * i, byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
        // The top bit of a selector asks for the byte's sign.
        result |= (selector & 8 ? -(byte >> 7) & 255 : byte) << 8 * i;
    }
    return result;
}

// The masks are -1 for signed bytes and 255 for unsigned ones.
inline u32 dot4(u32 a, u32 b, u32 sum, u32 a_mask, u32 b_mask) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8)
        sum += ((s32)(a << shift) >> 24 & a_mask) * ((s32)(b << shift) >> 24 & b_mask);
    return sum;
}

template <class T>
T low_bits(u32 count) {
    return count >= 8 * sizeof(T) ? ~T() : (T(1) << count) - 1;
}

// Those whose result is the same for signed and unsigned operands.
template <class T>
Handler bitwise(Statement& statement) {
    constexpr u32 BITS = 8 * sizeof(T);
    std::string_view name = statement.name;
    if (name == "mov") return lanewise<T>([](T a) { return a; });
    if (name == "selp") return lanewise<T, T, u32>([](T a, T b, u32 first) { return first & 1 ? a : b; });
    if (name == "add") return lanewise<T, T>([](T a, T b) { return a + b; });
    if (name == "sub") return lanewise<T, T>([](T a, T b) { return a - b; });
    if (name == "neg") return lanewise<T>([](T a) { return -a; });
    if (name == "mul" && statement.take("lo")) return lanewise<T, T>([](T a, T b) { return a * b; });
    if (name == "mad" && statement.take("lo")) return lanewise<T, T, T>([](T a, T b, T c) { return a * b + c; });
    if (name == "and") return lanewise<T, T>([](T a, T b) { return a & b; });
    if (name == "or") return lanewise<T, T>([](T a, T b) { return a | b; });
    if (name == "xor") return lanewise<T, T>([](T a, T b) { return a ^ b; });
    if (name == "not") return lanewise<T>([](T a) { return ~a; });
    if (name == "shl") return lanewise<T, u32>([](T a, u32 by) { return by < BITS ? a << (T)by : 0; });
    if (name == "popc") return lanewise<T>([](T a) { return __builtin_popcountll(a); });
    if (name == "clz") return lanewise<T>([](T a) { return a ? __builtin_clzll(a) - (64 - BITS) : BITS; });
    if (name == "bfi")
        return lanewise<T, T, u32, u32>([](T field, T base, u32 at, u32 len) {
            T mask = low_bits<T>((at & 255) + (len & 255)) & ~low_bits<T>(at & 255);
            return (base & ~mask) | (field << at % BITS & mask);
        });
    return nullptr;
}

// Doubles divide 32-bit integers exactly, and many at once. Division by zero is unspecified, and does not trap.
template <class T>
T quotient(T a, T b) {
    if constexpr (sizeof(T) == 4) return (T)(s64)((double)a / (double)(b ? b : 1));
    else return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? T(0 - (u64)a) : a / b;
}

template <class T>
Handler integer(Statement& statement, int bits) {
    typedef std::make_unsigned_t<T> Unsigned;
    constexpr u32 BITS = 8 * sizeof(T);
    std::string_view name = statement.name;
    if (Handler handler = bitwise<Unsigned>(statement)) return handler;
    if (name == "setp") return comparison<T>(statement);
    if (name == "min") return lanewise<T, T>([](T a, T b) { return a < b ? a : b; });
    if (name == "max") return lanewise<T, T>([](T a, T b) { return a > b ? a : b; });
    if (name == "abs") return lanewise<T>([](T a) { return a < 0 ? -(Unsigned)a : a; });
    if (name == "div") return lanewise<T, T>([](T a, T b) { return quotient(a, b); });
    if (name == "rem") return lanewise<T, T>([](T a, T b) { return a - (Unsigned)quotient(a, b) * b; });
    if (name == "shr")
        return lanewise<T, u32>([](T a, u32 by) { return by < BITS ? a >> (T)by : a >> (BITS - 1) >> 1; });
    if (name == "bfe")
        return lanewise<T, u32, u32>([](T a, u32 at, u32 len) -> Unsigned {
            Unsigned mask = low_bits<Unsigned>(len & 255), field = (at & 255) < BITS ? a >> (T)at % BITS : -(a < 0);
            return std::is_signed_v<T> && field & mask & ~(mask >> 1) ? field | ~mask : field & mask;
        });
    if (name == "mul" && statement.take("hi")) {
        statement.append(bits);
        typedef std::conditional_t<BITS == 64, __int128, s64> Product;
        return lanewise<T, T, u32>([](T a, T b, u32 bits) { return T((Product)a * b >> bits); });
    }
    if constexpr (BITS == 32) {
        if (name == "mul" && statement.take("wide")) {
            if (bits == 16) return lanewise<T, T>([](T a, T b) { return a * b; });
            return lanewise<T, T>([](T a, T b) { return (u64)a * (u64)b; });
        }
    }
    return nullptr;
}

// Those that exist for 32 bits only.
inline Handler word(Statement& statement, std::string_view type) {
    std::string_view name = statement.name;
    if (name == "prmt") return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 c) { return permute(a, b, c); });
    if (name == "dp4a") {
        for (std::string_view bytes : {type, statement.take_type()}) statement.append(bytes == "s32" ? -1 : 255);
        return lanewise<u32, u32, u32, u32, u32>([](auto... operands) { return dot4(operands...); });
    }
    if (name == "brev")
        return lanewise<u32>([](u32 a) { return lanes_where([=](u32 bit) { return a >> (31 - bit) & 1; }); });
    if (name == "bfind" && type == "u32" && statement.take("shiftamt"))
        return lanewise<u32>([](u32 a) { return a ? __builtin_clz(a) : -1; });
    if (name == "shf" && statement.take("wrap")) {
        statement.append(statement.take_one({"r", "l"}));
        return lanewise<u32, u32, u32, u32>([](u32 low, u32 high, u32 by, u32 is_left) -> u32 {
            return ((u64)high << 32 | low) >> (is_left ? 32 - by % 32 : by % 32);
        });
    }
    return nullptr;
}

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

template <float FUNCTION(float)>
Handler approximation(Statement& statement) {
    statement.take("approx");
    if (statement.take("ftz")) return lanewise<float>([](float a) { return flushed(FUNCTION(flushed(a))); });
    return lanewise<float>([](float a) { return FUNCTION(a); });
}

inline float reciprocal(float a) { return 1 / a; }
inline float reciprocal_root(float a) { return 1 / sqrtf(a); }

template <class T>
Handler floating(Statement& statement) {
    std::string_view name = statement.name;
    if (name == "setp") return comparison<T>(statement);
    if (name == "add") return lanewise<T, T>([](T a, T b) { return a + b; });
    if (name == "sub") return lanewise<T, T>([](T a, T b) { return a - b; });
    if (name == "mul") return lanewise<T, T>([](T a, T b) { return a * b; });
    if (name == "fma") return lanewise<T, T, T>([](T a, T b, T c) { return std::fma(a, b, c); });
    if constexpr (sizeof(T) == 4) {
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        if (name == "div" && statement.take("approx"))
            return lanewise<T, T>([](T a, T b) { return a * flushed(1 / b); });
        if (name == "div") return lanewise<T, T>([](T a, T b) { return a / b; });
        if (name == "neg") return lanewise<T>([](T a) { return -a; });
        if (name == "abs") return lanewise<T>([](T a) { return fabsf(a); });
        if (name == "copysign") return lanewise<T, T>([](T sign, T a) { return copysignf(a, sign); });
        if (name == "min") return lanewise<T, T>([](T a, T b) { return (a < b) | (b != b) ? a : b; });
        if (name == "max") return lanewise<T, T>([](T a, T b) { return (a > b) | (b != b) ? a : b; });
        if (name == "ex2") return approximation<exp2f>(statement);
        if (name == "lg2") return approximation<log2f>(statement);
        if (name == "sqrt") return approximation<sqrtf>(statement);
        if (name == "rcp") return approximation<reciprocal>(statement);
        if (name == "rsqrt") return approximation<reciprocal_root>(statement);
    }
    return nullptr;
}

inline u32 to_f16(float value) { return value != value ? 0x7fff : __builtin_bit_cast(u16, (_Float16)value); }
inline u32 to_bf16(float value) {
    return value != value ? 0x7fff : (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
}

// A float has enough bits that rounding twice does no harm.
template <class Function>
Handler on_pairs(Function) {
    return lanewise<u32, u32>([](u32 a, u32 b) {
        return to_f16(Function()(from_f16(a >> 16), from_f16(b >> 16))) << 16 |
               to_f16(Function()(from_f16(a), from_f16(b)));
    });
}

inline Handler f16_pairs(std::string_view name) {
    return name == "sub" ? on_pairs(std::minus<float>()) : name == "mul" ? on_pairs(std::multiplies<float>()) : nullptr;
}

template <class To>
Handler to_integer() {
    return lanewise<float>([](float a) -> To {
        typedef std::numeric_limits<To> Limits;
        return a != a                      ? 0
               : a >= (float)Limits::max() ? Limits::max()
               : a <= Limits::min()        ? Limits::min()
                                           : (To)rintf(a);
    });
}

template <class From>
Handler from_integer(std::string_view to) {
    if (to == "f32") return lanewise<From>([](From a) { return (float)a; });
    if (to == "f64") return lanewise<From>([](From a) { return (double)a; });
    if (to == "u64" || to == "s64") return lanewise<From>([](From a) { return (u64)a; });
    return to[0] == 'u' || to[0] == 's' ? lanewise<From>([](From a) { return (u32)a; }) : nullptr;
}

inline Handler conversion(Statement& statement, std::string_view to, bool to_whole, bool to_nearest) {
    std::string_view from = statement.take_type();
    if (statement.result_bits > bits_of(to)) return nullptr;
    if (from == "u64") return from_integer<u64>(to);
    if (from == "s64") return from_integer<s64>(to);
    if (from[0] == 'u' || from[0] == 's') {
        statement.instruction.unused_bits = 32 - bits_of(from);
        return from[0] == 'u' ? from_integer<u32>(to) : from_integer<s32>(to);
    }
    statement.instruction.unused_bits = 0;
    if (from == "f16" && to == "f32") return lanewise<u32>([](u32 a) { return from_f16(a); });
    if (from == "f64" && to == "f32") return lanewise<double>([](double a) { return (float)a; });
    if (from == "f64" && to == "f64" && to_whole) return lanewise<double>([](double a) { return rint(a); });
    if (from != "f32") return nullptr;
    if (to == "f64") return lanewise<float>([](float a) { return (double)a; });
    if (to == "s32") return to_integer<s32>();
    if (to == "u32") return to_integer<u32>();
    if (to == "f32" && to_whole) return lanewise<float>([](float a) { return rintf(a); });
    if (to == "f32" && statement.take("sat")) return lanewise<float>([](float a) { return a > 1 ? 1 : a > 0 ? a : 0; });
    if (!to_nearest) return nullptr;
    if (to == "f16") return lanewise<float>([](float a) { return to_f16(a); });
    if (to == "f16x2")
        return lanewise<float, float>([](float high, float low) { return to_f16(high) << 16 | to_f16(low); });
    if (to == "bf16x2")
        return lanewise<float, float>([](float high, float low) { return to_bf16(high) << 16 | to_bf16(low); });
    return nullptr;
}

// mov between a register and its halves, as in `mov.b64 {low, high}, whole`.
inline Handler halves(Statement& statement, int bits) {
    if (statement.groups == std::vector{1, 2}) {
        if (bits == 64) return lanewise<u32, u32>([](u32 low, u32 high) { return (u64)high << 32 | low; });
        return lanewise<u32, u32>([](u32 low, u32 high) { return high << 16 | (low & 0xffff); });
    }
    if (statement.groups != std::vector{2, 1}) return nullptr;
    statement.instruction.variant = bits;
    return [](const Instruction& instruction) {
        const u32* whole = source(instruction.slots[2]);
        Slot low, high;
        EVERY_LANE low.lanes[lane] = whole[lane];
        EVERY_LANE high.lanes[lane] = instruction.variant == 64 ? whole[lane + LANES] : whole[lane] >> 16;
        set(instruction.slots[0], low), set(instruction.slots[1], high);
    };
}

inline Handler unrounded(Statement& statement, bool to_whole, bool to_nearest) {
    std::string_view type = statement.take_type();
    int bits = bits_of(type);
    if (statement.name == "cvt") return conversion(statement, type, to_whole, to_nearest);
    if (statement.name == "mov" && statement.instruction.operands > 2) return halves(statement, bits);
    if (statement.name == "mov" || statement.name == "selp")
        return bits == 64 ? bitwise<u64>(statement) : bitwise<u32>(statement);
    if (type == "f32") return floating<float>(statement);
    if (type == "f64") return floating<double>(statement);
    if (type == "f16x2") return f16_pairs(statement.name);
    if (!bits || type.find('f') != type.npos) return nullptr;
    if (bits == 64) return type[0] == 's' ? integer<s64>(statement, bits) : integer<u64>(statement, bits);
    statement.instruction.unused_bits = 32 - bits;
    if (Handler handler = word(statement, type)) return handler;
    return type[0] == 's' ? integer<s32>(statement, bits) : integer<u32>(statement, bits);
}

inline Handler arithmetic(Statement& statement) {
    int mode = statement.take_one({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
    bool to_nearest = mode < 0 || mode % 4 == 0;
    Handler handler = unrounded(statement, mode >= 4, to_nearest);
    if (to_nearest || !handler) return handler;
    statement.instruction.rounded = handler, statement.instruction.variant = mode % 4;
    return [](const Instruction& instruction) {
        constexpr int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
        fesetround(MODES[instruction.variant]);
        instruction.rounded(instruction);
        fesetround(FE_TONEAREST);
    };
}

}  // namespace ptx
