// A kernel as it is run: decoded once, with each register turned into a place that holds a whole warp's values.
#pragma once
#include <deque>
#include <string_view>
#include <vector>

#include "../ptx.h"

namespace ptx {

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t s32;
typedef int64_t s64;

enum { INVALID_PTX = 218, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, MISALIGNED = 716, LAUNCH_FAILED = 719 };

constexpr u32 LANES = 32, ALL_LANES = ~0u;

// 32 bits for each lane. A 64-bit value takes two slots, the low half first. Bits above a narrower value are rubbish,
// and a predicate is bit 0.
struct alignas(64) Slot {
    u32 lanes[LANES];
};

// The first slots of each warp. Dimensions that are absent here are constants.
enum Special {
    THREAD,
    LANE,
    BLOCK_X,
    BLOCK_Y,
    THREADS,
    BLOCKS_X,
    BLOCKS_Y,
    CLOCK,
    CLOCK_HIGH,
    SINK,
    SPECIALS = SINK + 2
};

// Each shared variable has a range of addresses to itself, so that one cannot overflow into the next.
constexpr int SHARED_OFFSET_BITS = 20;
constexpr u32 DYNAMIC_SHARED = 1;
constexpr u64 SHARED_WINDOW = 0xffffffffull << 32;

enum Flow : u8 {
    NEXT,
    BRANCH,
    EXIT,
    // These wait for the lanes that the last operand names, for all 32, and for the block.
    MEMBERS,
    WHOLE_WARP,
    BARRIER
};

struct Instruction;
typedef void (*Handler)(const Instruction&);

struct Instruction {
    Handler run;
    Flow flow;
    // The bits of a slot above an integer operand's.
    u8 unused_bits;
    u8 operands;
    bool is_guarded, guard_is_negated;
    // What these mean is up to the handler.
    u8 variant, count;
    // A bit for each operand of 64 bits.
    u16 wide;
    // A negative slot is the complement of a constant's.
    int guard, slots[14];
    // Those of its addresses. A branch has its target here.
    s32 offsets[2];
    // What `run` calls, if that only sets the rounding.
    Handler rounded;
};

struct Program {
    std::string name, text;
    std::vector<Instruction> code;
    // Each instruction's part of `text`.
    std::vector<std::string_view> lines;
    std::vector<Slot> constants;
    int slots;
    // The size of each static shared variable.
    std::vector<size_t> shared;
    // The bytes of its tables in global and constant memory.
    std::deque<std::vector<char>> tables;

    // The slot of a constant.
    int constant(u64 value);

   private:
    std::map<u64, int> known_constants;
};

// An instruction whose operands have been read, and whose opcode is still text.
struct Statement {
    Program& program;
    Instruction& instruction;
    std::string_view name;
    std::vector<std::string_view> modifiers;
    // How many registers each operand has: more than one for {a, b} and a|b.
    std::vector<int> groups;
    int result_bits;

    // Removes this modifier if it is there. One that is left in the end makes the instruction unknown.
    bool take(std::string_view modifier);
    // Removes the first of these that is there, and gives its position in the list, or -1.
    int take_one(std::initializer_list<std::string_view> choices);
    // Removes the first type, such as "f32".
    std::string_view take_type();
    // Gives the handler one more operand.
    void append(u64 constant);
};

int bits_of(std::string_view type);

// Sets the handler and the flow, unless the instruction is unknown.
bool decode(Statement& statement);

}  // namespace ptx
