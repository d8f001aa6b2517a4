// Loads, stores, atomics, fences and asynchronous copies.
#pragma once
#include "memory.h"

namespace ptx {

// An instruction's `variant`. Generic addresses are global ones, or lie in the shared window.
enum Space : u8 { GENERIC, SHARED };

class Addresses {
    const u32* words;
    s64 offset;
    bool is_shared;

   public:
    // `which` counts the instruction's addresses.
    Addresses(const Instruction& instruction, int operand, int space, int which = 0)
        : words(source(instruction.slots[operand])), offset(instruction.offsets[which]), is_shared(space == SHARED) {}

    u64 operator[](u32 lane) const {
        return is_shared ? SHARED_WINDOW | (u32)(words[lane] + offset) : value_of<u64>(words, lane) + offset;
    }
};

// Values are extended to the width of their registers.
template <class T, Use USE>
void load(const Instruction& instruction) {
    const int count = instruction.count;
    const Addresses addresses(instruction, count, instruction.variant);
    ACTIVE_LANES {
        const T* values = (const T*)memory.access<USE>(addresses[lane], count * sizeof(T), lane);
        for (int index = 0; index < count; index++) {
            u32* words = destination(instruction.slots[index]);
            words[lane] = values[index];
            if (instruction.wide & 1) words[lane + LANES] = (s64)values[index] >> 32;
        }
    }
}

// Nearly always, every lane wants the same parameter.
template <class T>
void load_parameter(const Instruction& instruction) {
    const u32* addresses = source(instruction.slots[instruction.count]);
    for (u32 left = running.active, lanes; left; left &= ~lanes) {
        const u32 base = addresses[__builtin_ctz(left)], offset = base + instruction.offsets[0];
        lanes = left & lanes_where([=](u32 lane) { return addresses[lane] == base; });
        if (offset + instruction.count * sizeof(T) > running.parameter_size)
            fault(ILLEGAL_ADDRESS, "an access outside the parameter");
        for (int index = 0; index < instruction.count; index++) {
            s64 value = ((const T*)(running.parameters + offset))[index];
            set_all(instruction.slots[index], value, lanes);
            if (instruction.wide & 1) set_all(instruction.slots[index] + 1, value >> 32, lanes);
        }
    }
}

template <class T>
void store(const Instruction& instruction) {
    const Addresses addresses(instruction, 0, instruction.variant);
    ACTIVE_LANES {
        T values[4];
        for (int index = 0; index < instruction.count; index++)
            values[index] =
                value_of<std::conditional_t<sizeof(T) == 8, u64, u32>>(source(instruction.slots[index + 1]), lane);
        std::copy_n(values, instruction.count,
                    (T*)memory.access<WRITE>(addresses[lane], instruction.count * sizeof(T), lane, values));
    }
}

template <class T>
Handler transfer(Statement& statement) {
    if (statement.name == "st") return store<std::make_unsigned_t<T>>;
    if (statement.take("param")) return load_parameter<T>;
    return statement.take("nc") ? load<T, READ_CONSTANT> : load<T, READ>;
}

// The operands are the old value, the address, and one or two more.
template <u32 UPDATE(u32 old, u32 a, u32 b)>
void atomic(const Instruction& instruction) {
    const Addresses addresses(instruction, 1, instruction.variant);
    const u32 *a = source(instruction.slots[2]), *b = source(instruction.slots[instruction.operands - 1]);
    ACTIVE_LANES {
        u32& word = *(u32*)memory.access<ATOMIC>(addresses[lane], 4, lane);
        memory.order.atomic(addresses[lane], running.warp * LANES + lane);
        destination(instruction.slots[0])[lane] = std::exchange(word, UPDATE(word, a[lane], b[lane]));
    }
}

inline u32 incremented(u32 old, u32 last, u32) { return old >= last ? 0 : old + 1; }
inline u32 added(u32 old, u32 a, u32) { return old + a; }

inline Handler atomic(Statement& statement) {
    if (statement.take_one({"u32", "s32"}) < 0) return nullptr;
    return statement.take("inc") ? atomic<incremented> : statement.take("add") ? atomic<added> : nullptr;
}

// A warp's unfinished copies. Their bytes arrive at once, since any use before the wait is a fault.
struct Copies {
    struct Copy {
        u64 to;
        u32 size, lane, group;
    };
    std::vector<Copy> started;
    u32 committed[LANES];
};
static Copies copies[1024 / LANES];

// The operands are the destination, the source, the size, and how much of that is read. The rest is zeros.
inline void start_copy(const Instruction& instruction) {
    const Addresses to(instruction, 0, SHARED), from(instruction, 1, GENERIC, 1);
    const u32 size = *source(instruction.slots[2]), *wanted = source(instruction.slots[instruction.operands - 1]);
    Copies& own = copies[running.warp];
    ACTIVE_LANES {
        char bytes[16] = {};
        if (wanted[lane] > size) fault(LAUNCH_FAILED, "cp.async reads more than it copies");
        if (wanted[lane] && from[lane] % size) fault(MISALIGNED, "a misaligned access");
        for (u32 piece = 16, done = 0; piece; piece /= 2)
            if (wanted[lane] & piece)
                memcpy(bytes + done, memory.access<READ>(from[lane] + done, piece, lane), piece), done += piece;
        memcpy(memory.access<COPY>(to[lane], size, lane, bytes), bytes, size);
        own.started.push_back({to[lane], size, lane, own.committed[lane]});
    }
}

inline void commit_copies(const Instruction&) { ACTIVE_LANES copies[running.warp].committed[lane]++; }

inline void await_copies(const Instruction& instruction) {
    Copies& own = copies[running.warp];
    auto ends = [&, unfinished = *source(instruction.slots[0])](const Copies::Copy& copy) {
        if (!(running.active >> copy.lane & 1) || copy.group + unfinished >= own.committed[copy.lane]) return false;
        return memory.access<COPIED>(copy.to, copy.size, copy.lane), true;
    };
    own.started.erase(std::remove_if(own.started.begin(), own.started.end(), ends), own.started.end());
}

inline Handler copy(Statement& statement) {
    if (statement.take("commit_group")) return commit_copies;
    if (statement.take("wait_group")) return await_copies;
    statement.take_one({"L2::64B", "L2::128B", "L2::256B"});
    bool is_plain = statement.take_one({"ca", "cg"}) >= 0 && statement.take("shared") && statement.take("global");
    return is_plain ? start_copy : nullptr;
}

inline Handler transfers(Statement& statement) {
    std::string_view name = statement.name;
    const Handler nothing = [](const Instruction&) {};
    if (name == "cp" && statement.take("async")) return copy(statement);
    if (name == "membar" && statement.take("gl")) return [](const Instruction&) { memory.order.fence(); };
    if (name == "griddepcontrol" && statement.take("launch_dependents")) return nothing;
    if (name == "griddepcontrol" && statement.take("wait"))
        return [](const Instruction&) { memory.early_warps &= ~(1u << running.warp); };
    if (name != "ld" && name != "st" && name != "atom" && name != "cvta" && name != "prefetch") return nullptr;

    const bool is_shared = statement.take_one({"shared", "global", "const"}) == 0;
    statement.instruction.variant = is_shared ? SHARED : GENERIC;
    if (name == "atom") return atomic(statement);
    if (name == "prefetch") return statement.take("L2") ? nothing : nullptr;
    if (name == "cvta") {
        const u64 window = is_shared ? SHARED_WINDOW : 0;
        statement.append(statement.take("to") ? -window : window);
        return statement.take("u64") ? lanewise<u64, u64>([](u64 address, u64 by) { return address + by; }) : nullptr;
    }
    // Hints to the caches.
    statement.take_one({"L1::no_allocate", "ca", "cg", "cs"}), statement.take_one({"L2::64B", "L2::128B", "L2::256B"});
    statement.instruction.count = 1 << (1 + statement.take_one({"v2", "v4"}));
    std::string_view type = statement.take_type();
    switch (const bool is_signed = type[0] == 's'; bits_of(type)) {
        case 8: return is_signed ? transfer<int8_t>(statement) : transfer<u8>(statement);
        case 16: return is_signed ? transfer<int16_t>(statement) : transfer<u16>(statement);
        case 32: return is_signed ? transfer<s32>(statement) : transfer<u32>(statement);
        case 64: return transfer<u64>(statement);
        default: return nullptr;
    }
}

}  // namespace ptx
