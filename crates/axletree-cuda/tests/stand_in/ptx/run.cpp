// Runs a launch: blocks one after another, each warp as far as the next barrier, and both in a shuffled order.
#include <numeric>

#include "arithmetic.h"
#include "collectives.h"

namespace ptx {

namespace {

// A kernel that waits for a later block would otherwise hang the test.
constexpr u32 MAX_JUMPS = 1 << 22;

// Lanes that are at the same instruction.
struct Path {
    u32 at, lanes;
    bool is_waiting;
};

struct Warp {
    std::vector<Slot> registers;
    std::vector<Path> paths;
    u32 live;
};

Warp warps[1024 / LANES];
// The instruction that is running.
u32 at;

// Takes the earliest lanes that can go on, which is how those that parted meet again.
u32 take_path(Warp& warp) {
    at = ~0u;
    for (Path path : warp.paths)
        if (!path.is_waiting) at = std::min(at, path.at);
    if (at == ~0u) at = warp.paths[0].at, fault(LAUNCH_FAILED, "lanes that wait for each other forever");
    u32 lanes = 0;
    auto joins = [&](Path path) { return path.at == at && (lanes |= path.lanes); };
    warp.paths.erase(std::remove_if(warp.paths.begin(), warp.paths.end(), joins), warp.paths.end());
    return lanes;
}

u32 awaited_lanes(const Instruction& instruction, u32 lanes, u32 live) {
    if (instruction.flow != MEMBERS) return instruction.flow == BARRIER ? live : ALL_LANES;
    const u32* members = source(instruction.slots[instruction.operands - 1]);
    if (lanes & ~lanes_where([=](u32 lane) { return members[lane] >> lane & 1; }))
        fault(LAUNCH_FAILED, "a lane that is not in its own mask");
    return members[__builtin_ctz(lanes)] & live;
}

// Gives whether the warp has stopped `at` a barrier, and has not ended.
bool run_warp(const Instruction* code, Warp& warp) {
    u32 jumps = 0;
    while (warp.live) {
        const u32 lanes = take_path(warp);
        u32 meeting = ~0u;
        for (Path other : warp.paths)
            if (other.at > at) meeting = std::min(meeting, other.at);
        for (;; at++) {
            if (at == meeting) {
                warp.paths.push_back({at, lanes});
                break;
            }
            const Instruction& instruction = code[at];
            u32 active = lanes;
            if (instruction.is_guarded) active &= true_lanes(instruction.guard) ^ -(u32)instruction.guard_is_negated;
            if (!(running.active = active)) continue;
            if (instruction.flow == NEXT) {
                instruction.run(instruction);
                continue;
            }
            if (instruction.flow == BRANCH) {
                if (++jumps == MAX_JUMPS) fault(LAUNCH_FAILED, "a loop that does not end");
                if (active == warp.live) {
                    at = instruction.offsets[0] - 1;
                    continue;
                }
                warp.paths.push_back({(u32)instruction.offsets[0], active});
            } else if (instruction.flow == EXIT) {
                warp.live &= ~active;
                for (Path& path : warp.paths) path.is_waiting = false;
            } else if (awaited_lanes(instruction, active, warp.live) & ~active) {
                warp.paths.push_back({at, active, true});
            } else if (instruction.flow == BARRIER) {
                return warp.paths.push_back({at + 1, active}), true;
            } else {
                instruction.run(instruction);
                continue;
            }
            if (active != lanes) warp.paths.push_back({at + 1, lanes & ~active});
            break;
        }
    }
    return false;
}

void select(u32 warp) { running.warp = warp, running.registers = warps[warp].registers.data(); }

// The same from run to run.
void shuffle(std::vector<u32>& items) {
    static u32 state = 1;
    for (size_t len = items.size(); len > 1; len--)
        state = state * 1664525 + 1013904223, std::swap(items[len - 1], items[(state >> 8) % len]);
}

void run_block(const Program& program, const Launch& launch, u32 block) {
    std::vector<u32> ready((launch.threads + LANES - 1) / LANES), stopped;
    std::iota(ready.begin(), ready.end(), 0);
    memory.begin_block();
    for (u32 index : ready) {
        Warp& warp = warps[index];
        if (warp.registers.size() < program.slots) warp.registers.resize(program.slots);
        warp.live = low_bits<u32>(launch.threads - index * LANES), warp.paths = {{0, warp.live}};
        select(index), running.active = ALL_LANES, copies[index].started.clear();
        EVERY_LANE destination(THREAD)[lane] = index * LANES + lane, destination(LANE)[lane] = lane;
        set_all(BLOCK_X, block % launch.grid.x), set_all(BLOCK_Y, block / launch.grid.x);
        set_all(THREADS, launch.threads), set_all(BLOCKS_X, launch.grid.x), set_all(BLOCKS_Y, launch.grid.y);
    }
    for (; !ready.empty(); ready.swap(stopped), stopped.clear()) {
        shuffle(ready);
        u32 barrier = 0, votes = 0;
        for (u32 index : ready) {
            if (select(index); !run_warp(program.code.data(), warps[index])) continue;
            if (!stopped.empty() && barrier != at) fault(LAUNCH_FAILED, "warps at different barriers");
            barrier = at, stopped.push_back(index);
            if (program.code[at].variant) votes |= true_lanes(program.code[at].slots[2]) & warps[index].live;
        }
        memory.order.block_barrier();
        for (u32 index : stopped)
            if (select(index); program.code[barrier].variant)
                set_all(program.code[barrier].slots[0], votes != 0, ALL_LANES);
    }
}

// A barrier's variant says whether it also finds if any thread's predicate is true.
bool control(Statement& statement) {
    Instruction& instruction = statement.instruction;
    if (statement.name == "bra") return statement.take("uni"), instruction.flow = BRANCH, true;
    if (statement.name == "ret" || statement.name == "exit") return instruction.flow = EXIT, true;
    if (statement.name != "bar" || statement.modifiers.empty() || statement.modifiers[0] == "warp") return false;
    instruction.flow = BARRIER, instruction.variant = statement.take("red");
    if (!instruction.variant) return statement.take("sync") && instruction.operands == 1;
    return statement.take("or") && statement.take("pred") && instruction.operands == 3;
}

// Time flies, so that a kernel that waits for it ends.
void read_clock(const Instruction& instruction) {
    static u32 now;
    set_all(instruction.slots[0], 0), set_all(instruction.slots[0] + 1, ++now);
}

}  // namespace

bool decode(Statement& statement) {
    Instruction& instruction = statement.instruction;
    if (control(statement)) return true;
    if (statement.name == "mov" && instruction.slots[1] == CLOCK && statement.take("u64"))
        return instruction.run = read_clock, true;
    for (Handler (*family)(Statement&) : {transfers, collective, arithmetic})
        if ((instruction.run = family(statement))) return true;
    return false;
}

void run(const Kernel& kernel, const Launch& launch) {
    const Program& program = *kernel.program;
    running.constants = program.constants.data();
    running.parameters = (const char*)launch.parameters, running.parameter_size = kernel.parameter_size;
    memory.begin_launch(program, launch);
    std::vector<u32> blocks(launch.grid.x * launch.grid.y);
    std::iota(blocks.begin(), blocks.end(), 0);
    shuffle(blocks);
    for (u32 block : blocks) {
        try {
            run_block(program, launch, block);
        } catch (Fault& fault) {
            fault.message += ", in warp " + std::to_string(running.warp) + " of block " + std::to_string(block) +
                             ", at instruction " + std::to_string(at) + ": " + std::string(program.lines[at]);
            throw;
        }
    }
}

}  // namespace ptx
