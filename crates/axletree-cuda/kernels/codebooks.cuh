// The IQ1, IQ2 and IQ3 formats, which store each eight values as one or two points of a fixed grid.
//
// The host writes a format's grid into its module with CODEBOOK. A point has a nibble for each of its values, which
// numbers that value's level, so one permutation turns four of them into bytes.
#pragma once
#include "formats.cuh"

#define CODEBOOK(format, Point, ...)                                      \
    TABLE Point format##_points[] = {__VA_ARGS__};                        \
    struct format##_Grid {                                                \
        static DEVICE u32 at(u32 index) { return format##_points[index]; } \
    };                                                                    \
    typedef format##_On<format##_Grid> format;

// Negates the bytes that the low four bits of `signs` mark. None is zero, so nothing carries into a neighbour.
DEVICE u32 with_signs(u32 bytes, u32 signs) {
    u32 ones = spread_four(signs);
    return (bytes ^ ones * 255) + ones;
}

// Seven signs are stored. The eighth makes the count of negative values even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

DEVICE u32 byte_of(const Pack<u32, 2>& bytes, int i) { return bytes.at[i / 4] >> i % 4 * 8 & 255; }

// A unit from two scales, and `word(eight, half)` for each four of its values.
template <class Word>
DEVICE Unit in_eights(float first_scale, float second_scale, Word word) {
    Unit unit = {{}, {first_scale, second_scale}, {}};
#pragma unroll
    for (int i = 0; i < 8; i++) unit.codes[i / 4].at[i % 4] = word(i / 2, i % 2);
    return unit;
}

DEVICE u32 iq2_word(u32 point, u32 signs, int half) {
    return with_signs(pick_bytes(0x002b1908, 0, point >> 16 * half), signs >> 4 * half);
}
DEVICE float iq2_scale(u32 unit_bits, u32 code) { return from_f16(unit_bits) * 0.125f * (float)(2 * (code & 15) + 1); }

template <class Grid>
struct IQ2_XXS_On : Blocks<66, 8, 1, false> {
    struct Raw {
        Pack<u32, 2> group;
        u32 scale;
    };
    READ(block, unit) { return {block.template get<Pack<u32, 2>, 2, 64>(8 * unit), block.template get<u16, 0>()}; }
    UNPACK(raw, unit) {
        float scale = iq2_scale(raw.scale, raw.group.at[1] >> 28);
        return in_eights(scale, scale, [&](int eight, int half) {
            return iq2_word(Grid::at(byte_of(raw.group, eight)), even_signs(raw.group.at[1] >> 7 * eight), half);
        });
    }
};

template <class Grid>
struct IQ2_XS_On : Blocks<74, 8, 1, false> {
    static constexpr int GROUP = 16;
    struct Raw {
        Pack<u32, 2> codes;
        u32 groups, scale;
    };
    READ(block, unit) {
        return {block.template get<Pack<u32, 2>, 2, 64>(8 * unit), block.template get<u8, 66, 8>(unit),
                block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) {
        float first = iq2_scale(raw.scale, raw.groups), second = iq2_scale(raw.scale, raw.groups >> 4);
        return in_eights(first, second, [&](int eight, int half) {
            u32 code = raw.codes.at[eight / 2] >> eight % 2 * 16;
            return iq2_word(Grid::at(code & 511), even_signs(code >> 9), half);
        });
    }
};

template <class Grid>
struct IQ2_S_On : Blocks<82, 8, 1, false> {
    static constexpr int GROUP = 16;
    struct Raw {
        u32 low, signs, high, groups, scale;
    };
    READ(block, unit) {
        return {block.template get<u32, 2, 32>(4 * unit), block.template get<u32, 34, 32>(4 * unit),
                block.template get<u8, 66, 8>(unit), block.template get<u8, 74, 8>(unit), block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) {
        float first = iq2_scale(raw.scale, raw.groups), second = iq2_scale(raw.scale, raw.groups >> 4);
        return in_eights(first, second, [&](int eight, int half) {
            u32 index = (raw.low >> 8 * eight & 255) | (raw.high >> 2 * eight & 3) << 8;
            return iq2_word(Grid::at(index), raw.signs >> 8 * eight, half);
        });
    }
};

template <class Grid>
struct IQ3_XXS_On : Blocks<98, 8, 1, false> {
    struct Raw {
        Pack<u32, 2> indices;
        u32 group, scale;
    };
    READ(block, unit) {
        return {block.template get<Pack<u32, 2>, 2, 64>(8 * unit), block.template get<u32, 66, 32>(4 * unit),
                block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) {
        float scale = 2.0f * iq2_scale(raw.scale, raw.group >> 28);
        return in_eights(scale, scale, [&](int eight, int half) {
            u32 levels = pick_bytes(0x1c140c04, 0x3e342c24, Grid::at(byte_of(raw.indices, 2 * eight + half)));
            return with_signs(levels, even_signs(raw.group >> 7 * eight) >> 4 * half);
        });
    }
};

template <class Grid>
struct IQ3_S_On : Blocks<110, 8, 1, false> {
    struct Raw {
        Pack<u32, 2> low;
        u32 high, signs, groups, scale;
    };
    READ(block, unit) {
        return {block.template get<Pack<u32, 2>, 2, 64>(8 * unit), block.template get<u8, 66, 8>(unit),
                block.template get<u32, 74, 32>(4 * unit), block.template get<u8, 106, 4>(unit / 2),
                block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) {
        float scale = from_f16(raw.scale) * (float)(2 * (raw.groups >> unit % 2 * 4 & 15) + 1);
        return in_eights(scale, scale, [&](int eight, int half) {
            int four = 2 * eight + half;
            u32 point = Grid::at(byte_of(raw.low, four) | (raw.high >> four & 1) << 8);
            return with_signs(pick_bytes(0x07050301, 0x0f0d0b09, point), raw.signs >> 4 * four);
        });
    }
};

// IQ1's levels are -1, 0 and 1, all moved up or down by an eighth. Counted in eighths they need no bias.
DEVICE u32 iq1_word(u32 point, bool moves_down, int half) {
    return pick_bytes(moves_down ? 0x0007fff7 : 0x000901f9, 0, point >> 16 * half);
}
DEVICE float iq1_scale(u32 unit_bits, u32 code) { return iq2_scale(unit_bits, code & 7); }

template <class Grid>
struct IQ1_S_On : Blocks<50, 8, 1, false> {
    struct Raw {
        u32 low, group, scale;
    };
    READ(block, unit) {
        return {block.template get<u32, 2, 32>(4 * unit), block.template get<u16, 34, 16>(2 * unit),
                block.template get<u16, 0>()};
    }
    UNPACK(raw, unit) {
        float scale = iq1_scale(raw.scale, raw.group >> 12);
        return in_eights(scale, scale, [&](int eight, int half) {
            u32 index = (raw.low >> 8 * eight & 255) | (raw.group >> 3 * eight & 7) << 8;
            return iq1_word(Grid::at(index), raw.group >> 15, half);
        });
    }
};

template <class Grid>
struct IQ1_M_On : Blocks<56, 8, 1, false> {
    static constexpr int GROUP = 16;
    struct Raw {
        Pack<u32, 2> groups;
        u32 low, high;
    };
    READ(block, unit) {
        return {block.template get<Pack<u32, 2>, 48>(), block.template get<u32, 0, 32>(4 * unit),
                block.template get<u16, 32, 16>(2 * unit)};
    }
    UNPACK(raw, unit) {
        // The block's scale is spread over the top nibbles of four 16-bit words of group scales.
        u32 first = raw.groups.at[0], second = raw.groups.at[1];
        u32 scale = (first >> 12 & 15) | (first >> 24 & 0xf0) | (second >> 4 & 0xf00) | (second >> 16 & 0xf000);
        u32 codes = (unit < 4 ? first : second) >> (unit / 2 % 2 * 16 + unit % 2 * 6);
        return in_eights(iq1_scale(scale, codes), iq1_scale(scale, codes >> 3), [&](int eight, int half) {
            u32 extra = raw.high >> 4 * eight;
            return iq1_word(Grid::at((raw.low >> 8 * eight & 255) | (extra & 7) << 8), extra & 8, half);
        });
    }
};
