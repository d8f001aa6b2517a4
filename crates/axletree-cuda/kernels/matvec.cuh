// Matrices times a few vectors: nearly all of a generation step.
//
// The grid has about one block for each multiprocessor. A block first asks for weights, and while they travel it
// rounds the vectors to 8 bits into shared memory. Each warp then walks pairs of rows. One launch can take the norm
// before the product, three matrices that share the vectors, and the additions and the gate after it.
#pragma once
#include "formats.cuh"
#include "functions.cuh"

// The most threads in a block. It caps a thread's registers, and so what it can have in flight.
#ifndef MATVEC_THREADS
#define MATVEC_THREADS 512
#endif
// The units of each of its two rows that a thread has in flight.
#ifndef MATVEC_DEPTH
#define MATVEC_DEPTH 4
#endif

struct Product {
    u64 weights;
    // The blocks in a plane of repacked weights, and from one row to the next.
    u64 capacity, row_blocks;
    // With ids, the addend has a row for each expert.
    View out, addend;
};

struct Matvec {
    Product products[3];
    // The vectors; a vector that scales them; and each batch's matrix, if it is chosen by id.
    View x, weight, ids;
    u64 status;
    // Where each product's pairs of rows end.
    u32 pair_ends[3];
    // Unless it is SAME, a pair is one row of the first product and one of the second.
    Function gate;
    // The matrices along each dimension of batches.
    u32 matrices[2];
    u32 columns_per_block, normalizes;
    float eps;
    // Whether no kernel can be writing the matrices.
    u32 constant;
};

// One vector in shared memory: the first runs of all units, then the second runs, then likewise their factors.
template <class Format>
struct Staged {
    Words* runs;
    u32 units;

    DEVICE Staged(Words* memory, u32 units, u32 column)
        : runs(memory + column * units * (Format::QUANTIZED ? 3 : 2)), units(units) {}
    // A run's scale, and the sum of its rounded values.
    DEVICE Pair* factors() const { return (Pair*)(runs + 2 * units); }

    // The first of the 16 values that make up a piece.
    DEVICE u32 start(u32 piece) const {
        if constexpr (Format::QUANTIZED)
            return 16 * (piece < units ? Format::run(piece, 0) : Format::run(piece - units, 1));
        else return 16 * piece;
    }

    DEVICE void put(u32 piece, const Quad (&values)[4]) const {
        if constexpr (Format::QUANTIZED) {
            float largest = 0.0f, poison = 0.0f;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                largest = fmaxf(largest, fabsf(values[i / 4].at[i % 4]));
                poison += 0.0f * values[i / 4].at[i % 4];
            }
            float inverse = largest > 1e-36f ? 127.0f / largest : 0.0f, scale = largest * (1.0f / 127.0f) + poison;
            Words codes = {};
            int sum = 0;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                codes.at[i / 4] |= nearest_byte(values[i / 4].at[i % 4], inverse) << i % 4 * 8;
                if (i % 4 == 3) sum = dot4(codes.at[i / 4], 0x01010101, sum);
            }
            runs[piece] = codes;
            factors()[piece] = {{scale, scale * (float)sum}};
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++) ((Quad*)runs)[i % 2 * units + 2 * piece + i / 2] = values[i];
        }
    }
};

template <class Format, int COLUMNS>
DEVICE void accumulate(const typename Format::Raw (&raw)[2], Words* memory, u32 units, u32 unit, u32 columns,
                       float (&sums)[COLUMNS][2]) {
    Unit unpacked[2];
    if constexpr (Format::QUANTIZED) {
#pragma unroll
        for (int row = 0; row < 2; row++) unpacked[row] = Format::unpack(raw[row], threadIdx.x % Format::UNITS);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
        if (column > 0 && column >= columns) break;
        Staged<Format> staged(memory, units, column);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if constexpr (Format::QUANTIZED) {
                Words x = staged.runs[half * units + unit];
                Pair factors = staged.factors()[half * units + unit];
#pragma unroll
                for (int row = 0; row < 2; row++) {
                    int dot = 0;
#pragma unroll
                    for (int i = 0; i < 4; i++) dot = dot4(unpacked[row].codes[half].at[i], x.at[i], dot);
                    sums[column][row] += (float)dot * factors.at[0] * unpacked[row].scale[half];
                    if constexpr (Format::BIASED) sums[column][row] += factors.at[1] * unpacked[row].bias[half];
                }
            } else {
                Quad x = ((Quad*)staged.runs)[half * units + unit];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    sums[column][i / 4] += Format::value(raw[i / 4], 4 * half + i % 4) * x.at[i % 4];
            }
        }
    }
}

// Stages one vector, and returns this thread's share of the sum of its squares.
template <class Format>
DEVICE float stage(const Matvec& p, u64 row, Staged<Format> staged) {
    float squares = 0.0f;
    for (u32 piece = threadIdx.x; piece < p.x.shape[0] / 16; piece += blockDim.x) {
        u32 start = staged.start(piece);
        Quad values[4], weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = load<Quad>(row + 4 * start + 16 * i);
            weights[i] = p.weight.address ? load<Quad>(p.weight.address + 4 * start + 16 * i) : Quad{{1, 1, 1, 1}};
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            squares += values[i / 4].at[i % 4] * values[i / 4].at[i % 4];
            values[i / 4].at[i % 4] *= weights[i / 4].at[i % 4];
        }
        staged.put(piece, values);
    }
    return squares;
}

// One of the two rows that a warp works on.
struct Row {
    u32 product, index;

    DEVICE Row(const Matvec& p, u32 pair, u32 which) {
        product = p.gate.kind != SAME ? which : (pair >= p.pair_ends[0]) + (pair >= p.pair_ends[1]);
        index = p.gate.kind != SAME ? pair : 2 * (pair - (product ? p.pair_ends[product - 1] : 0)) + which;
    }
};

template <class Format, int COLUMNS, int DEPTH>
DEVICE void matvec(const Matvec& p) {
    DYNAMIC_SHARED(memory);
    __shared__ float squares[COLUMNS][32];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const u32 units = p.x.shape[0] / Format::UNIT_VALUES, pairs = p.pair_ends[2];
    const u32 column_groups = div_ceil(p.x.shape[1], p.columns_per_block), batch = blockIdx.x / column_groups;
    const u32 i2 = batch % p.x.shape[2], i3 = batch / p.x.shape[2];
    const u32 first_column = blockIdx.x % column_groups * p.columns_per_block;
    const u32 columns = COLUMNS == 1 ? 1 : smaller(p.columns_per_block, p.x.shape[1] - first_column);

    if (!p.constant) await_inputs();
    u32 matrix = 0;
    if (p.ids.address) {
        u64 id = p.ids.id(p.ids.row(i3, 0, 0), i2);
        if (id == NO_EXPERT) {
#pragma unroll 1
            for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < 2 * pairs; i += gridDim.y * blockDim.x) {
                Row row(p, i / 2, i % 2);
                const View& out = p.products[row.product].out;
                if (row.index < out.shape[0] && (p.gate.kind == SAME || i % 2 == 0))
                    store<float>(out.row(0, i2, i3) + row.index * out.strides[0], 0.0f);
            }
            return;
        }
        if (!check_index(id, p.matrices[0], p.status)) return;
        matrix = id;
    } else if (batch) {
        matrix = i2 / (p.x.shape[2] / p.matrices[0]) + i3 / (p.x.shape[3] / p.matrices[1]) * p.matrices[0];
    }

    // Neighbouring pairs go to different blocks, so that a last, partial round is spread over all of them.
    u32 pair = warp * gridDim.y + blockIdx.y, first_unit = 0;
    typename Format::Raw raw[DEPTH][2];
    auto request = [&] {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            Row row(p, pair, which);
            const Product& product = p.products[row.product];
            u32 rows = product.out.shape[0];
            u64 block = ((u64)matrix * rows + smaller(row.index, rows - 1)) * product.row_blocks +
                        (first_unit + lane) / Format::UNITS;
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                Planar place = {product.weights, product.capacity, block + step * (WARP / Format::UNITS)};
                if (first_unit + lane + step * WARP < units)
                    raw[step][which] = Format::read(place, lane % Format::UNITS);
            }
        }
    };
    if (pair < pairs) request();
    if (p.constant) await_inputs();

#pragma unroll 1
    for (u32 column = 0; column < columns; column++) {
        float share = stage(p, p.x.row(first_column + column, i2, i3), Staged<Format>(memory, units, column));
        if (p.normalizes) share = across_lanes(share, WARP, Sum());
        if (lane == 0) squares[column][warp] = share;
    }
    __syncthreads();
    // Rounding does not depend on a vector's scale, so the norm's divisor can wait for the results. Lanes 2c and
    // 2c + 1 write column c.
    const u32 own_column = lane / 2;
    float factor = 1.0f;
    if (p.normalizes && own_column < columns) {
        float total = 0.0f;
        for (u32 other = 0; other < warps; other++) total += squares[own_column][other];
        factor = rsqrtf(total / (float)p.x.shape[0] + p.eps);
    }

    float sums[COLUMNS][2] = {};
    while (pair < pairs) {
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            u32 unit = first_unit + lane + step * WARP;
            if (unit < units) accumulate<Format, COLUMNS>(raw[step], memory, units, unit, columns, sums);
        }
        const u32 finished = pair;
        first_unit += DEPTH * WARP;
        if (first_unit >= units) first_unit = 0, pair += warps * gridDim.y;
        if (pair < pairs) request();
        if (first_unit != 0) continue;

        float results[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * COLUMNS; i++) {
            if (i / 2 >= columns) break;
            float total = across_lanes(sums[i / 2][i % 2], WARP, Sum());
            if (own_column == i / 2) results[i % 2] = total * factor;
            sums[i / 2][i % 2] = 0.0f;
        }
        Row row(p, finished, lane % 2);
        const Product& product = p.products[row.product];
        const bool is_result = own_column < columns && row.index < product.out.shape[0];
        const Index at = {first_column + own_column, i2, i3};
        float result = lane % 2 ? results[1] : results[0];
        if (is_result && product.addend.address) {
            u64 addend = product.addend.row(p.ids.address ? Index{matrix, 0, 0} : at);
            result += load<float>(addend + row.index * product.addend.strides[0]);
        }
        if (p.gate.kind != SAME) result = p.gate.gate(result, exchange(result, 1));
        if (is_result && (p.gate.kind == SAME || lane % 2 == 0))
            store<float>(product.out.row(at) + row.index * product.out.strides[0], result);
    }
}
