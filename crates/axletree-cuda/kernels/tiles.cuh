// Quantized matrices times many vectors, as 8-bit integers, straight from the blocks.
//
// A block makes 128 rows of up to 64 columns, a *slice* of 128 values deep at a time. Each of its four warps unpacks 32
// rows into shared memory of its own, and multiplies them while their next slice travels to its registers. The vectors,
// which `quantize` has rounded, arrive in two alternating buffers. If that makes too few blocks, the depth is split too.
#pragma once
#include "engines.cuh"
#include "formats.cuh"
#include "functions.cuh"
#include "spans.cuh"

#define TILE_ROWS 128
// A slice of a vector is eight chunks of codes, and then a scale and a scaled sum for each 32 of them.
#define SLICE_CHUNKS 10
// In shared memory an odd stride spreads eight lines over all the banks.
#define LINE_CHUNKS 11
// The results pass through shared memory too, with this many quads from one column to the next.
#define RESULT_QUADS 33

struct TiledProduct {
    View w;
    // The blocks in a plane of repacked weights, or else 0.
    u64 capacity;
    // With ids, the addend has a row for each expert.
    View out, addend;
};

struct Tiles {
    TiledProduct products[3];
    Spans spans;
    u64 vectors;
    // If the depth is split: a tile of results for each block, and a zeroed word for each tile.
    u64 partials, counters;
    // Where each product's tiles of rows end.
    u32 tile_ends[3];
    // Unless it is SAME, a tile is 64 rows of the first product and the same of the second.
    Function gate;
    u32 slices_per_split, padding;
};

// Where the rows of a tile, from `offset` on, lie among the products.
struct TileRows {
    u32 product, first;

    DEVICE TileRows(const Tiles& p, u32 offset) {
        u32 tile = blockIdx.x / p.spans.count;
        if (p.gate.kind != SAME) {
            product = offset / (TILE_ROWS / 2), first = tile * (TILE_ROWS / 2) + offset % (TILE_ROWS / 2);
        } else {
            product = (tile >= p.tile_ends[0]) + (tile >= p.tile_ends[1]);
            first = (tile - (product ? p.tile_ends[product - 1] : 0)) * TILE_ROWS + offset;
        }
    }
};

// A slice of a row in shared memory: eight chunks of codes, and then each group's scale and any bias.
template <int GROUP, bool BIASED_>
struct Line {
    static constexpr bool BIASED = BIASED_;
    // Of each 32 values.
    static constexpr int GROUPS = 32 / GROUP, FACTORS = GROUPS * (1 + BIASED);
    static constexpr int CHUNKS = FACTORS == 4 ? 12 : LINE_CHUNKS;
};
template <class Format>
using LineOf = Line<Format::GROUP, Format::BIASED && !Format::CENTRE>;

// Four neighbouring lanes read the four units of a slice. Past the row's end they read its last, which meets zeros.
template <class Format>
DEVICE u32 own_unit(const View& w, u32 slice) {
    return smaller(4 * slice + threadIdx.x % 4, w.shape[0] / 32 - 1);
}

// `rows` are the first blocks' numbers if the weights are repacked, and otherwise their addresses.
template <class Format, int COUNT>
DEVICE void request_units(const TiledProduct& product, const u64 (&rows)[COUNT], u32 slice,
                          typename Format::Raw (&raw)[COUNT]) {
    const u32 unit = own_unit<Format>(product.w, slice), block = unit / Format::UNITS, within = unit % Format::UNITS;
    if (product.capacity) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            raw[i] = Format::read(Planar{product.w.address, product.capacity, rows[i] + block}, within);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++) raw[i] = Format::read(Packed{rows[i] + block * product.w.strides[0]}, within);
    }
}

template <class Format>
DEVICE void stage_unit(const typename Format::Raw& raw, u32 within, Words* line) {
    Unit unit = Format::unpack(raw, within);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const u32 run = Format::run(threadIdx.x % 4, half), group = run / (Format::GROUP / 16);
        if constexpr (Format::CENTRE != 0) {
#pragma unroll
            for (u32& word : unit.codes[half].at) word = (word + 0x01010101u * (128 - Format::CENTRE)) ^ 0x80808080u;
        }
        line[run] = unit.codes[half];
        if (run % (Format::GROUP / 16) != 0) continue;
        if constexpr (LineOf<Format>::BIASED) ((Pair*)(line + 8))[group] = {{unit.scale[half], unit.bias[half]}};
        else ((float*)(line + 8))[group] = unit.scale[half];
    }
}

// A lane's results, in squares of 16 by 16.
template <class Engine>
struct Squares {
    static constexpr int COUNT = Engine::ROWS * Engine::COLUMNS;
    float at[2][SPAN_COLUMNS / 16][COUNT];

    // Integer sums start from a float's bits, so one fused multiply-add both converts and scales them. It is exact
    // because no scale has more than 22 significant bits.
    template <int RUNS>
    static DEVICE void dots(int (&sums)[COUNT], const typename Engine::Left& a, const typename Engine::Right& b,
                            int run) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) sums[i] = WHOLE_FLOAT_BITS;
        Engine::template add<RUNS>(sums, a, b, run);
    }
    static DEVICE float scaled(int dot, float scale) { return fmaf(__uint_as_float(dot), scale, -WHOLE_FLOAT * scale); }

    // Adds the products of one slice.
    template <class Line>
    DEVICE void add(const Words* rows, const Words* vectors, u32 columns) {
#pragma unroll 1
        for (u32 step = 0; step < 4; step++) {
            typename Engine::Left left[2];
            Pack<float, Line::FACTORS> factors[2][Engine::ROWS];
#pragma unroll
            for (int down = 0; down < 2; down++) {
                const Words* first = rows + 16 * down * Line::CHUNKS;
                left[down] = Engine::left(first + 2 * step, Line::CHUNKS);
#pragma unroll
                for (int i = 0; i < Engine::ROWS; i++)
                    factors[down][i] =
                        ((const Pack<float, Line::FACTORS>*)(first + Engine::row(i) * Line::CHUNKS + 8))[step];
            }
#pragma unroll
            for (int across = 0; across < SPAN_COLUMNS / 16; across++) {
                // The last two go together, so that the compiler can overlap them, if there are registers for that.
                if (across > 0 && (across < 3 || Line::FACTORS == 4) && columns <= 16 * across) break;
                add_step<Line>(left, factors, vectors + 16 * across * LINE_CHUNKS, step, across);
            }
        }
    }

    template <class Line, class Factors>
    DEVICE void add_step(const typename Engine::Left (&left)[2], const Factors& factors, const Words* vectors, u32 step,
                         int across) {
        constexpr int RUNS = 2 / Line::GROUPS;
        const typename Engine::Right right = Engine::right(vectors + 2 * step, LINE_CHUNKS);
        Pair of_column[Engine::COLUMNS];
#pragma unroll
        for (int j = 0; j < Engine::COLUMNS; j++)
            of_column[j] = ((const Pair*)(vectors + Engine::column(j) * LINE_CHUNKS + 8))[step];
#pragma unroll
        for (int group = 0; group < Line::GROUPS; group++) {
            // The vectors bring sums of 32 values. Those of 16 are products with ones.
            int run_sums[COUNT];
            if constexpr (Line::BIASED && RUNS == 1) {
                typename Engine::Left ones;
#pragma unroll
                for (u32& word : ones.at) word = 0x01010101;
                dots<RUNS>(run_sums, ones, right, group);
            }
#pragma unroll
            for (int down = 0; down < 2; down++) {
                int sums[COUNT];
                dots<RUNS>(sums, left[down], right, group);
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    const float* of_row = &factors[down][i / Engine::COLUMNS].at[group * (1 + Line::BIASED)];
                    const Pair& column = of_column[i % Engine::COLUMNS];
                    float& sum = at[down][across][i];
                    sum = fmaf(scaled(sums[i], of_row[0]), column.at[0], sum);
                    if constexpr (Line::BIASED && RUNS == 1)
                        sum = fmaf(scaled(run_sums[i], of_row[1]), column.at[0], sum);
                    else if constexpr (Line::BIASED) sum = fmaf(of_row[1], column.at[1], sum);
                }
                complete(at[down][across]);
            }
        }
    }

    // Writes them where each column's rows are adjacent.
    DEVICE void put(float* first_row) const {
#pragma unroll
        for (int square = 0; square < SPAN_COLUMNS / 8; square++) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                u32 row = square % 2 * 16 + Engine::row(i / Engine::COLUMNS);
                u32 column = square / 2 * 16 + Engine::column(i % Engine::COLUMNS);
                first_row[column * 4 * RESULT_QUADS + row] = at[square % 2][square / 2][i];
            }
        }
    }
};

// Adds up the splits' results in their order, so that the sums do not depend on which block came last.
DEVICE bool merge_tile(const Tiles& p, u32 columns, Quad* results) {
    constexpr u32 QUADS = TILE_ROWS / 4;
    auto partial = [&](u32 split, u32 item) {
        return p.partials + 16ull * ((blockIdx.x * gridDim.y + split) * SPAN_COLUMNS * QUADS + item);
    };
    auto result = [&](u32 item) -> Quad& { return results[item / QUADS * RESULT_QUADS + item % QUADS]; };
#pragma unroll 1
    for (u32 item = threadIdx.x; item < columns * QUADS; item += blockDim.x)
        store(partial(blockIdx.y, item), result(item));
    if (!is_last_split(p.counters)) return false;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < columns * QUADS; item += blockDim.x) {
        Quad sum = {};
#pragma unroll 4
        for (u32 split = 0; split < gridDim.y; split++) sum = sum + load<Quad>(partial(split, item));
        result(item) = sum;
    }
    __syncthreads();
    return true;
}

// Adds the addends, applies the gate, and stores. A thread takes four rows of a column at a time.
DEVICE void finish_tile(const Tiles& p, const Span& span, const Quad* results) {
    const bool is_gated = p.gate.kind != SAME, has_matrix = span.i2 < p.products[0].w.shape[2];
    const u32 quads = is_gated ? TILE_ROWS / 8 : TILE_ROWS / 4, quad = threadIdx.x % quads;
    const TileRows rows(p, 4 * quad);
    const View out = p.products[rows.product].out.of_f32();
    if (rows.first >= out.shape[0]) return;
#pragma unroll 1
    for (u32 column = threadIdx.x / quads; column < span.count; column += blockDim.x / quads) {
        const Index at = out.index(p.spans.column(span, column));
        auto sums = [&](u32 second) {
            const View addend = p.products[rows.product + second].addend.of_f32();
            Quad four = results[column * RESULT_QUADS + second * quads + quad];
            if (!addend.address || !has_matrix) return four;
            return four + addend.get_quad(addend.row(p.spans.list ? Index{span.i2, 0, 0} : at), rows.first);
        };
        Quad four = sums(0);
        if (is_gated) {
            Quad up = sums(1);
#pragma unroll
            for (int i = 0; i < 4; i++) four.at[i] = p.gate.gate(four.at[i], up.at[i]);
        }
        out.set_quad(out.row(at), rows.first, four);
    }
}

// Two threads copy each column. Those that are multiplied only to fill a square get zeros.
DEVICE void request_vectors(u64 slice, u32 columns, Words* buffer) {
    const u32 column = threadIdx.x / 2;
    if (column < (columns <= 16 ? 16 : columns <= 32 ? 32 : SPAN_COLUMNS)) {
#pragma unroll
        for (int i = 0; i < SLICE_CHUNKS; i += 2) {
            u32 chunk = i + threadIdx.x % 2;
            copy_async(buffer + column * LINE_CHUNKS + chunk, slice + 16 * chunk, column < columns);
        }
    }
    commit_copies();
}

template <class Format, class Engine>
DEVICE void multiply_tiles(const Tiles& p) {
    typedef LineOf<Format> Line;
    // The units of a slice that a lane unpacks, and the rows from one of them to the next.
    constexpr int UNITS = 128 / Engine::LANES, APART = Engine::LANES / 4;
    DYNAMIC_SHARED(memory);
    await_inputs();
    // Neighbouring blocks share weights, which then come from memory once.
    const Span span = p.spans.at(blockIdx.x % p.spans.count, p.products[0].w, p.products[0].out);
    if (span.count == 0) return;
    const u32 warp = threadIdx.x / Engine::LANES, first_line = threadIdx.x % Engine::LANES / 4;
    const TileRows rows(p, 32 * warp);
    const TiledProduct& product = p.products[rows.product];
    const View& w = product.w;
    const u32 slices = div_ceil(w.shape[0], 128), start = blockIdx.y * p.slices_per_split;
    const u32 end = span.i2 < w.shape[2] ? smaller(start + p.slices_per_split, slices) : start;
    const bool has_rows = rows.first < w.shape[1];

    u64 starts[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++) {
        starts[i] = w.row(smaller(rows.first + first_line + APART * i, w.shape[1] - 1), span.i2, span.i3);
        if (product.capacity) starts[i] = (starts[i] - w.address) / Format::BYTES;
    }
    const u32 source = p.spans.column(span, smaller(threadIdx.x / 2, span.count - 1)) / p.spans.sharers;
    const u64 vector = p.vectors + 16ull * SLICE_CHUNKS * slices * source;
    Words* own_rows = memory + 32 * warp * Line::CHUNKS;
    auto buffer = [&](u32 slice) { return memory + TILE_ROWS * Line::CHUNKS + slice % 2 * SPAN_COLUMNS * LINE_CHUNKS; };

    Squares<Engine> squares = {};
    typename Format::Raw raw[UNITS] = {};
    // Each round asks for `next`, and multiplies the slice before it.
#pragma unroll 1
    for (u32 next = start; next <= end; next++) {
        const bool multiplies = has_rows && next > start;
        sync_warp();
        if (multiplies) {
            const u32 within = own_unit<Format>(w, next - 1) % Format::UNITS;
#pragma unroll
            for (int i = 0; i < UNITS; i++)
                stage_unit<Format>(raw[i], within, own_rows + (first_line + APART * i) * Line::CHUNKS);
        }
        if (has_rows && next < end) request_units<Format>(product, starts, next, raw);
        await_copies<0>();
        __syncthreads();
        if (next < end) request_vectors(vector + 16 * SLICE_CHUNKS * next, span.count, buffer(next));
        if (multiplies) squares.template add<Line>(own_rows, buffer(next - 1), span.count);
    }
    __syncthreads();
    squares.put((float*)memory + 32 * warp);
    __syncthreads();
    if (gridDim.y == 1 || merge_tile(p, span.count, (Quad*)memory)) finish_tile(p, span, (Quad*)memory);
}

#define TILE_KERNEL(name, Format, Engine) \
    LARGE_KERNEL(name, 4 * Engine::LANES, Tiles) { multiply_tiles<Format, Engine>(p); }
