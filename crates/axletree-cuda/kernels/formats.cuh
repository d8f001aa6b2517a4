// One unpacker for each block format.
//
// A thread takes a *unit* of 32 values: two *runs* of 16 neighbours, which lie wherever the format's packing puts them.
// `read` fetches a unit's bytes and `unpack` turns them into signed bytes, so that many reads can be in flight at once.
// Every field that `read` names must also be in the table in repack.rs.
#pragma once
#include "view.cuh"

// A kernel's name ends in its format's.
#define JOIN(kernel, format) kernel##_##format
#define NAMED(kernel, format) JOIN(kernel, format)

// Each value is `code * scale + bias`.
struct Unit {
    Words codes[2];
    float scale[2], bias[2];
};

// A block of repacked weights. Each field of the format has a plane to itself, so neighbouring threads read
// neighbouring, aligned bytes.
struct Planar {
    u64 base;
    // The blocks in each plane.
    u64 capacity;
    u64 block;

    template <class T, int START, int LEN = sizeof(T)>
    DEVICE T get(u32 offset = 0) const {
        u64 address = base + capacity * START + block * LEN + offset;
        if constexpr (sizeof(T) == 16 && LEN >= 16) return load_once(address);
        else return load<T>(address);
    }
    // For 16 bytes that other units read too.
    template <int START, int LEN = 16>
    DEVICE Words get_common(u32 offset = 0) const {
        return load<Words>(base + capacity * START + block * LEN + offset);
    }
};

// A block as files store it, at any address. Wide fields are cut from the aligned words that they touch.
struct Packed {
    u64 address;

    template <class T, int START, int LEN = sizeof(T)>
    DEVICE T get(u32 offset = 0) const {
        const u64 first = address + START + offset;
        if constexpr (sizeof(T) == 1) {
            return load<u8>(first);
        } else if constexpr (sizeof(T) == 2) {
            return load<u8>(first) | load<u8>(first + 1) << 8;
        } else {
            constexpr int COUNT = sizeof(T) / 4;
            u32 words[COUNT + 1], shift = (u32)first % 4 * 8;
#pragma unroll
            for (int i = 0; i < COUNT; i++) words[i] = load<u32>((first & ~3ull) + 4 * i);
            words[COUNT] = load<u32>((first + sizeof(T) - 1) & ~3ull);
#pragma unroll
            for (int i = 0; i < COUNT; i++) words[i] = __funnelshift_r(words[i], words[i + 1], shift);
            if constexpr (COUNT == 4) return {{words[0], words[1], words[2], words[3]}};
            else if constexpr (COUNT == 2) return {{words[0], words[1]}};
            else return words[0];
        }
    }
    template <int START, int LEN = 16>
    DEVICE Words get_common(u32 offset = 0) const {
        return get<Words, START>(offset);
    }
};

// `bits` bits of each of 16 bytes, from bit `shift`.
DEVICE Words bit_field(Words bytes, u32 shift, u32 bits) {
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.at[i] = bytes.at[i] >> shift & 0x01010101u * ((1u << bits) - 1);
    return bytes;
}

DEVICE Words with_high_bits(Words low, Words high, u32 shift) {
#pragma unroll
    for (int i = 0; i < 4; i++) low.at[i] |= high.at[i] << shift;
    return low;
}

// One byte for each of the low four bits.
DEVICE u32 spread_four(u32 bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }

// One byte for each of the low 16 bits.
DEVICE Words spread_bits(u32 bits) {
    Words bytes;
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.at[i] = spread_four(bits >> 4 * i);
    return bytes;
}

DEVICE Unit uniform(Words first, Words second, float scale, float bias) {
    return {{first, second}, {scale, scale}, {bias, bias}};
}

// Looks the low nibbles (first run) and high nibbles (second run) up in a table of 16 signed bytes.
DEVICE Unit look_up(Words nibbles, Words table, float scale) {
    Unit unit = uniform({}, {}, scale, 0.0f);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 levels[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // With a byte for each selector a lookup takes the four codes of one run, and otherwise two of each.
            const u32 ones = HAS_BYTE_SELECTORS ? 0x01010101 : 0x1111, order = HAS_BYTE_SELECTORS ? 0x03020100 : 0x3210;
            u32 four = nibbles.at[i] >> (HAS_BYTE_SELECTORS ? 4 : 16) * half;
            u32 low = permute(table.at[0], table.at[1], four & 7 * ones);
            u32 high = permute(table.at[2], table.at[3], four & 7 * ones);
            levels[half] = permute(low, high, order | (four & 8 * ones) >> 1);
        }
        unit.codes[0].at[i] = HAS_BYTE_SELECTORS ? levels[0] : permute(levels[0], levels[1], 0x6420);
        unit.codes[1].at[i] = HAS_BYTE_SELECTORS ? levels[1] : permute(levels[0], levels[1], 0x7531);
    }
    return unit;
}

#define IQ4_LEVELS (Words{{0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u}})
#define FP4_LEVELS (Words{{0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu}})

// What a format says about itself. A unit's second run lies `GAP` runs after its first.
template <int BYTES_, int UNITS_, int GAP_, bool BIASED_>
struct Blocks {
    static constexpr bool QUANTIZED = true, BIASED = BIASED_;
    static constexpr int BYTES = BYTES_, UNITS = UNITS_, GAP = GAP_, UNIT_VALUES = 32;
    // The neighbours that share a scale.
    static constexpr int GROUP = 32;
    // If set, the bias is always minus this many times the scale, so it can be taken from the codes instead.
    static constexpr int CENTRE = 0;
    // Counts runs from the start of the row, or of any block before the unit.
    static DEVICE u32 run(u32 unit, u32 half) { return unit / GAP * 2 * GAP + unit % GAP + half * GAP; }
};

#define READ(block, unit)  \
    template <class Block> \
    static DEVICE Raw read(Block block, u32 unit)
#define UNPACK(raw, unit) static DEVICE Unit unpack(const Raw& raw, u32 unit)

struct Q8_0 : Blocks<34, 1, 1, false> {
    struct Raw {
        Words first, second;
        u32 scale;
    };
    READ(block, unit) {
        return {block.template get<Words, 2>(), block.template get<Words, 18>(), block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) { return uniform(raw.first, raw.second, from_f16(raw.scale), 0.0f); }
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int BITS, bool MINIMUM>
struct Nibbles : Blocks<2 + 2 * MINIMUM + 4 * BITS, 1, 1, true> {
    static constexpr int HEADER = 2 + 2 * MINIMUM, CENTRE = MINIMUM ? 0 : 1 << (BITS - 1);
    struct Raw {
        Words low;
        u32 header, fifth;
    };
    READ(block, unit) {
        Raw raw = {block.template get<Words, HEADER + 4 * (BITS - 4)>(), 0, 0};
        if constexpr (MINIMUM) raw.header = block.template get<u32, 0>();
        else raw.header = block.template get<u16, 0>();
        if constexpr (BITS == 5) raw.fifth = block.template get<u32, HEADER>();
        return raw;
    }
    UNPACK(raw, unit) {
        float scale = from_f16(raw.header);
        return uniform(with_high_bits(bit_field(raw.low, 0, 4), spread_bits(raw.fifth), 4),
                       with_high_bits(bit_field(raw.low, 4, 4), spread_bits(raw.fifth >> 16), 4), scale,
                       MINIMUM ? from_f16(raw.header >> 16) : scale * -(float)CENTRE);
    }
};
typedef Nibbles<4, false> Q4_0;
typedef Nibbles<4, true> Q4_1;
typedef Nibbles<5, false> Q5_0;
typedef Nibbles<5, true> Q5_1;

struct IQ4_NL : Blocks<18, 1, 1, false> {
    struct Raw {
        Words nibbles;
        u32 scale;
    };
    READ(block, unit) { return {block.template get<Words, 2>(), block.template get<u16, 0>()}; }
    UNPACK(raw, unit) { return look_up(raw.nibbles, IQ4_LEVELS, from_f16(raw.scale)); }
};

struct MXFP4 : Blocks<17, 1, 1, false> {
    struct Raw {
        Words nibbles;
        u32 exponent;
    };
    READ(block, unit) { return {block.template get<Words, 1>(), block.template get<u8, 0>()}; }
    UNPACK(raw, unit) {
        // Half the E8M0 scale, since the levels are doubled. The two smallest are subnormal.
        u32 bits = raw.exponent < 2 ? 0x200000u << raw.exponent : (raw.exponent - 1) << 23;
        return look_up(raw.nibbles, FP4_LEVELS, __uint_as_float(bits));
    }
};

struct IQ4_XS : Blocks<136, 8, 1, false> {
    struct Raw {
        Words nibbles;
        Pack<u32, 2> header;
    };
    READ(block, unit) { return {block.template get<Words, 8, 128>(16 * unit), block.template get<Pack<u32, 2>, 0>()}; }
    UNPACK(raw, unit) {
        int code = (raw.header.at[1] >> 4 * unit & 15) | (raw.header.at[0] >> (16 + 2 * unit) & 3) << 4;
        return look_up(raw.nibbles, IQ4_LEVELS, from_f16(raw.header.at[0]) * (float)(code - 32));
    }
};

// Q4_K and Q5_K.
template <int BITS>
struct Minimums : Blocks<16 + 32 * BITS, 8, 2, true> {
    struct Raw {
        // The low four bits, and then any fifth.
        Words codes[BITS - 3], header;
    };
    READ(block, unit) {
        Raw raw = {{block.template get<Words, 16 + 32 * (BITS - 4), 128>(16 * unit)}, block.template get_common<0>()};
        if constexpr (BITS == 5) raw.codes[1] = block.template get_common<16, 32>(unit % 2 * 16);
        return raw;
    }
    UNPACK(raw, unit) {
        // The last four 6-bit scales and minimums borrow the top bits of the first four.
        u32 scales = raw.header.at[1], minimums = raw.header.at[2], rest = raw.header.at[3];
        scales = unit < 4 ? scales : (rest & 0x0f0f0f0f) | (scales >> 2 & 0x30303030);
        minimums = unit < 4 ? minimums : (rest >> 4 & 0x0f0f0f0f) | (minimums >> 2 & 0x30303030);
        float scale = from_f16(raw.header.at[0]), minimum = -from_f16(raw.header.at[0] >> 16);
        Unit result;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            u32 group = (unit & 6) + half;
            result.codes[half] = bit_field(raw.codes[0], 4 * half, 4);
            if constexpr (BITS == 5)
                result.codes[half] = with_high_bits(result.codes[half], bit_field(raw.codes[1], group, 1), 4);
            result.scale[half] = scale * (float)(scales >> group % 4 * 8 & 63);
            result.bias[half] = minimum * (float)(minimums >> group % 4 * 8 & 63);
        }
        return result;
    }
};
typedef Minimums<4> Q4_K;
typedef Minimums<5> Q5_K;
static_assert(sizeof(Q4_K::Raw) == 32, "any more would halve what the matrix-vector kernel has in flight");

// Q2_K, Q3_K and Q6_K keep four runs of 2-bit codes in each 16 bytes of one field.
DEVICE u32 two_bit_offset(u32 unit) { return unit / 4 * 32 + unit % 2 * 16; }
DEVICE Words two_bits(Words bytes, u32 unit, u32 half) { return bit_field(bytes, (unit & 2) + 4 * half, 2); }

struct Q2_K : Blocks<84, 8, 4, true> {
    static constexpr int GROUP = 16;
    struct Raw {
        Words codes;
        Pack<u32, 2> groups;
        u32 header;
    };
    READ(block, unit) {
        return {block.template get_common<16, 64>(two_bit_offset(unit)),
                block.template get<Pack<u32, 2>, 0, 16>(unit / 4 * 8), block.template get<u32, 80>()};
    }
    UNPACK(raw, unit) {
        Unit result;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            u32 group = raw.groups.at[half] >> unit % 4 * 8;
            result.codes[half] = two_bits(raw.codes, unit, half);
            result.scale[half] = from_f16(raw.header) * (float)(group & 15);
            result.bias[half] = -from_f16(raw.header >> 16) * (float)(group >> 4 & 15);
        }
        return result;
    }
};

struct Q3_K : Blocks<110, 8, 4, true> {
    static constexpr int GROUP = 16, CENTRE = 4;
    struct Raw {
        Words low, third;
        Pack<u32, 2> low_scales;
        u32 high_scales, scale;
    };
    READ(block, unit) {
        return {block.template get_common<32, 64>(two_bit_offset(unit)),
                block.template get_common<0, 32>(unit % 2 * 16), block.template get<Pack<u32, 2>, 96>(),
                block.template get<u32, 104>(), block.template get<u16, 108>()};
    }
    UNPACK(raw, unit) {
        Unit result;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            u32 group = run(unit, half), byte = unit % 4 * 8;
            int code = (raw.low_scales.at[half] >> (byte + (unit & 4)) & 15) |
                       (raw.high_scales >> (byte + group / 4 * 2) & 3) << 4;
            result.codes[half] = with_high_bits(two_bits(raw.low, unit, half), bit_field(raw.third, group / 2, 1), 2);
            result.scale[half] = from_f16(raw.scale) * (float)(code - 32);
            result.bias[half] = -CENTRE * result.scale[half];
        }
        return result;
    }
};

struct Q6_K : Blocks<210, 8, 4, true> {
    static constexpr int GROUP = 16, CENTRE = 32;
    struct Raw {
        Words low, high;
        Pack<u32, 2> groups;
        u32 scale;
    };
    READ(block, unit) {
        return {block.template get<Words, 0, 128>(16 * unit), block.template get_common<128, 64>(two_bit_offset(unit)),
                block.template get<Pack<u32, 2>, 192, 16>(unit / 4 * 8), block.template get<u16, 208>()};
    }
    UNPACK(raw, unit) {
        Unit result;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            result.codes[half] = with_high_bits(bit_field(raw.low, 4 * half, 4), two_bits(raw.high, unit, half), 4);
            result.scale[half] = from_f16(raw.scale) * (float)(signed char)(raw.groups.at[half] >> unit % 4 * 8);
            result.bias[half] = -CENTRE * result.scale[half];
        }
        return result;
    }
};

// Plain numbers, for the matrix-vector kernel alone. A unit is eight neighbours, and a run is four.
template <u32 TYPE>
struct Floats {
    static constexpr bool QUANTIZED = false;
    static constexpr int BYTES = TYPE == TYPE_F32 ? 32 : 16, UNITS = 1, UNIT_VALUES = 8;
    struct Raw {
        Words words[BYTES / 16];
    };
    static DEVICE Raw read(Planar block, u32) {
        if constexpr (TYPE == TYPE_F32) return {{block.get_common<0, 32>(), block.get_common<0, 32>(16)}};
        else return {{block.get<Words, 0>()}};
    }
    static DEVICE float value(const Raw& raw, int i) {
        if constexpr (TYPE == TYPE_F32) return __uint_as_float(raw.words[i / 4].at[i % 4]);
        else return from_half(TYPE, raw.words[0].at[i / 2] >> i % 2 * 16);
    }
};
typedef Floats<TYPE_F32> F32;
typedef Floats<TYPE_F16> F16;
typedef Floats<TYPE_BF16> BF16;
