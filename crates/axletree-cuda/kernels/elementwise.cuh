// Kernels in which a thread needs no other thread's values.
#pragma once
#include "functions.cuh"

struct Map {
    View a, b, out;
    Function function;
    u32 padding;
};

// A thread takes four neighbours. `b` repeats to fill `a`.
KERNEL(map_values, 256, Map) {
    await_inputs();
    u32 quads = div_ceil(p.a.shape[0], 4), i = thread_index() % quads * 4;
    if (thread_index() / quads >= p.a.rows()) return;
    Index at = p.a.index(thread_index() / quads);
    Quad a = p.a.get_quad(p.a.row(at), i), b = {};
    if (p.b.address) {
        u64 row = p.b.repeated_row(at);
        if (p.b.shape[0] == p.a.shape[0]) {
            b = p.b.get_quad(row, i);
        } else {
#pragma unroll
            for (int j = 0; j < 4; j++) b.at[j] = p.b.get(row, (i + j) % p.b.shape[0]);
        }
    }
#pragma unroll
    for (int j = 0; j < 4; j++) a.at[j] = p.function(a.at[j], b.at[j]);
    p.out.set_quad(p.out.row(at), i, a);
}

// A thread takes a value. Any `b` has the shape of `a`.
KERNEL(map_rare, 256, Map) {
    await_inputs();
    u32 i = thread_index() % p.a.shape[0];
    if (thread_index() / p.a.shape[0] >= p.a.rows()) return;
    Index at = p.a.index(thread_index() / p.a.shape[0]);
    float a = p.a.get(p.a.row(at), i), b = p.b.address ? p.b.get(p.b.row(at), i) : 1.0f;
    p.out.set(p.out.row(at), i, p.function.rare(a, b, i));
}

// Copies values in order into any shape, or else the rows that the ids name. A thread takes a value, a block or 16
// bytes, which the shapes then count.
DEVICE void move_one(const Indexed& p) {
    u32 to = thread_index() % p.out.shape[0], from = thread_index() % p.x.shape[0];
    if (thread_index() / p.out.shape[0] >= p.out.rows()) return;
    Index at = p.out.index(thread_index() / p.out.shape[0]);
    u64 source, target = p.out.row(at);
    if (p.ids.address) {
        u64 id = p.ids.id(p.ids.row(at.i2, at.i3, 0), at.i1);
        if (!check_index(id, p.x.shape[1], p.status)) return;
        source = p.x.row(id, at.i2, at.i3);
    } else {
        source = p.x.row(p.x.index(thread_index() / p.x.shape[0]));
    }
    if (p.x.type != p.out.type) return p.out.set(target, to, p.x.get(source, from));
    source += from * p.x.strides[0];
    target += to * p.out.strides[0];
    if (p.size == 16) store(target, load<Words>(source));
    else if (p.size == 4) store(target, load<u32>(source));
    else if (p.size == 2) store(target, load<u16>(source));
    else
        for (u32 i = 0; i < p.size; i++) store(target + i, load<u8>(source + i));
}

KERNEL(move_values, 256, Indexed) {
    await_inputs();
    move_one(p);
}

struct Concat {
    Indexed parts[2];
};

KERNEL(concat, 256, Concat) {
    await_inputs();
    if (p.parts[blockIdx.y].x.shape[0]) move_one(p.parts[blockIdx.y]);
}

struct AddId {
    View x, bias, ids, out;
    u64 status;
};

KERNEL(add_id, 256, AddId) {
    await_inputs();
    u32 i = thread_index() % p.x.shape[0];
    if (thread_index() / p.x.shape[0] >= p.x.rows()) return;
    Index at = p.x.index(thread_index() / p.x.shape[0]);
    u64 id = p.ids.id(p.ids.row(at.i2, 0, 0), at.i1);
    if (id != NO_EXPERT && !check_index(id, p.bias.shape[1], p.status)) return;
    float x = p.x.get(p.x.row(at), i);
    p.out.set(p.out.row(at), i, id == NO_EXPERT ? x : x + p.bias.get(p.bias.row(id, 0, 0), i));
}

struct Pad {
    View x, out;
    u32 before[4];
};

KERNEL(pad, 256, Pad) {
    await_inputs();
    u32 i = thread_index() % p.out.shape[0];
    if (thread_index() / p.out.shape[0] >= p.out.rows()) return;
    Index at = p.out.index(thread_index() / p.out.shape[0]);
    // Places before the start wrap around to huge ones.
    u32 i0 = i - p.before[0], i1 = at.i1 - p.before[1], i2 = at.i2 - p.before[2], i3 = at.i3 - p.before[3];
    bool inside = i0 < p.x.shape[0] && i1 < p.x.shape[1] && i2 < p.x.shape[2] && i3 < p.x.shape[3];
    p.out.set(p.out.row(at), i, inside ? p.x.get(p.x.row(i1, i2, i3), i0) : 0.0f);
}

struct Hold {
    u64 cycles;
};

// Holds a stream back while the host queues timed work behind it, so that the times leave the host out.
KERNEL(hold, 256, Hold) {
    await_inputs();
    for (u64 start = clock64(); (u64)clock64() - start < p.cycles;) {
    }
}
