// The instructions that a warp's lanes do together. Fragments are laid out as in NVIDIA's PTX manual, where lane
// 4g + t has "groupID" g and "threadID_in_group" t.
#pragma once
#include "transfers.h"

namespace ptx {

enum Shuffle : u8 { UP, DOWN, BUTTERFLY, INDEX };

// The operands are the result, perhaps whether its source was in range, then the value, lane, limits and members.
inline void shuffle(const Instruction& instruction) {
    const int* slots = instruction.slots + instruction.count;
    const u32 *values = source(slots[0]), *chosen = source(slots[1]), *limits = source(slots[2]);
    const u32 active = running.active, mode = instruction.variant;
    Slot from, in_range, result;
    EVERY_LANE {
        s32 by = chosen[lane] & 31, segment = limits[lane] >> 8 & 31, first = lane & segment;
        s32 limit = first | (limits[lane] & 31 & ~segment);
        s32 other = mode == UP          ? lane - by
                    : mode == DOWN      ? lane + by
                    : mode == BUTTERFLY ? lane ^ by
                                        : first | (by & ~segment);
        in_range.lanes[lane] = mode == UP ? other >= limit : other <= limit;
        from.lanes[lane] = in_range.lanes[lane] ? other : lane;
    }
    EVERY_LANE result.lanes[lane] = values[from.lanes[lane]];
    // What comes from a lane that takes no part is undefined.
    if (active != ALL_LANES) EVERY_LANE result.lanes[lane] |= (active >> from.lanes[lane] & 1) - 1;
    set(instruction.slots[0], result);
    if (instruction.count == 2) set(instruction.slots[1], in_range);
}

enum Vote : u8 { ANY, ALL, BALLOT };

inline void vote(const Instruction& instruction) {
    const u32 votes = true_lanes(instruction.slots[1]), *members = source(instruction.slots[2]);
    ACTIVE_LANES {
        u32 voters = members[lane] & running.active, ayes = votes & voters;
        destination(instruction.slots[0])[lane] = instruction.variant == BALLOT ? ayes
                                                  : instruction.variant == ALL  ? ayes == voters
                                                                                : ayes != 0;
    }
}

// Lanes 8i to 8i + 7 point at the rows of matrix i. Lane 4g + t gets columns 2t and 2t + 1 of its row g.
template <bool TRANSPOSE>
void load_matrices(const Instruction& instruction) {
    const Addresses rows(instruction, instruction.count, SHARED);
    u16 matrices[4][8][8];
    for (u32 lane = 0; lane < 8 * instruction.count; lane++)
        memcpy(matrices[lane / 8][lane % 8], memory.access<READ>(rows[lane], 16, lane), 16);
    for (int index = 0; index < instruction.count; index++) {
        u16(*fragment)[8] = (u16(*)[8])destination(instruction.slots[index]);
        for (int row = 0; row < 8; row++)
            for (int column = 0; column < 8; column++)
                fragment[row][column] = TRANSPOSE ? matrices[index][column][row] : matrices[index][row][column];
    }
}

enum Factor : u8 { F16, BF16, S8, U8 };

// A register's values, lowest first. Floats hold bytes, and the sums of 32 of their products, exactly.
inline void unpack(const u32* __restrict words, int type, float (&values)[4][LANES]) {
    for (int at = 0; at < (type >= S8 ? 4 : 2); at++) {
        float* __restrict to = values[at];
        if (type == F16) EVERY_LANE to[lane] = from_f16(words[lane] >> 16 * at);
        if (type == BF16) EVERY_LANE to[lane] = as_float(words[lane] >> 16 * at << 16);
        if (type == S8) EVERY_LANE to[lane] = (s32)(words[lane] << (24 - 8 * at)) >> 24;
        if (type == U8) EVERY_LANE to[lane] = (s32)(words[lane] >> 8 * at & 255);
    }
}

// D = A B + C, where D is 16 by 8. Each register of B covers a stretch of the depth, of which lane 4g + t has the t-th
// quarter, in column g. A has two registers for that stretch, divided likewise, for rows g and g + 8. The registers of
// C and D are (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
inline void multiply_add(const Instruction& instruction) {
    typedef float Row __attribute__((vector_size(32)));
    const int stretches = instruction.count, a_type = instruction.variant / 4, b_type = instruction.variant % 4;
    const int *d = instruction.slots, *a = d + 4, *b = a + 2 * stretches, *c = b + stretches;
    Row products[16] = {};
    for (int stretch = 0; stretch < stretches; stretch++) {
        float left[2][4][LANES], right[4][LANES];
        for (int half = 0; half < 2; half++) unpack(source(a[2 * stretch + half]), a_type, left[half]);
        unpack(source(b[stretch]), b_type, right);
        for (int at = 0; at < (a_type >= S8 ? 4 : 2); at++) {
            for (int t = 0; t < 4; t++) {
                const float* of = right[at] + t;
                const Row columns = {of[0], of[4], of[8], of[12], of[16], of[20], of[24], of[28]};
#pragma GCC unroll 16
                for (int row = 0; row < 16; row++) products[row] += left[row / 8][at][row % 8 * 4 + t] * columns;
            }
        }
    }
    Slot results[4];
    for (int index = 0; index < 4; index++) {
        // In a row-major half, (g, 2t) is at twice the lane's number.
        const float* own = (const float*)&products[index / 2 * 8] + index % 2;
        const u32* addends = source(c[index]);
        if (a_type >= S8) EVERY_LANE results[index].lanes[lane] = addends[lane] + (s32)own[2 * lane];
        else EVERY_LANE results[index].lanes[lane] = as_bits(as_float(addends[lane]) + own[2 * lane]);
    }
    for (int index = 0; index < 4; index++) set(d[index], results[index]);
}

inline Handler matrix_product(Statement& statement) {
    const int shape = statement.take_one({"m16n8k8", "m16n8k16", "m16n8k32"});
    const std::string_view sums = statement.take_type(), types[] = {statement.take_type(), statement.take_type()};
    constexpr std::string_view FACTORS[] = {"f16", "bf16", "s8", "u8"};
    auto factor = [&](int which) -> int { return std::find(FACTORS, FACTORS + 4, types[which]) - FACTORS; };
    if (shape < 0 || factor(0) > U8 || factor(1) > U8 || sums != (factor(0) >= S8 ? "s32" : "f32")) return nullptr;
    const int stretches = (8 << shape) * bits_of(types[0]) / 128;
    statement.instruction.count = stretches, statement.instruction.variant = 4 * factor(0) + factor(1);
    bool is_known = statement.groups == std::vector{4, 2 * stretches, stretches, 4} && statement.take_type() == sums;
    return is_known && statement.take("row") && statement.take("col") ? multiply_add : nullptr;
}

inline Handler collective(Statement& statement) {
    Instruction& instruction = statement.instruction;
    std::string_view name = statement.name;
    if (name == "bar" && statement.take("warp") && statement.take("sync"))
        return instruction.flow = MEMBERS, [](const Instruction&) { memory.order.warp_barrier(); };
    if (name == "shfl" && statement.take("sync") && statement.take("b32")) {
        instruction.variant = statement.take_one({"up", "down", "bfly", "idx"}),
        instruction.count = statement.groups[0];
        return instruction.flow = MEMBERS, shuffle;
    }
    if (name == "vote" && statement.take("sync")) {
        instruction.variant = statement.take_one({"any", "all", "ballot"}), statement.take_type();
        return instruction.flow = MEMBERS, vote;
    }
    if ((name != "mma" && name != "ldmatrix") || !statement.take("sync") || !statement.take("aligned")) return nullptr;
    instruction.flow = WHOLE_WARP;
    if (name == "mma") return matrix_product(statement);
    instruction.count = statement.groups[0], statement.take_one({"x1", "x2", "x4"});
    if (!statement.take("m8n8") || !statement.take("shared") || !statement.take("b16")) return nullptr;
    return statement.take("trans") ? load_matrices<true> : load_matrices<false>;
}

}  // namespace ptx
