// Which vectors a block of a tiled product takes, and the matrix that they share.
//
// A *column* is one vector and its row of the result, numbered as the result's rows are.
#pragma once
#include "view.cuh"

#define SPAN_COLUMNS 64

struct alignas(16) Span {
    // The matrix. If `i2` is past the last expert, the columns have none.
    u32 i2, i3;
    // The columns' places in the order. There may be none.
    u32 first, count;
};

struct Spans {
    // What `group_experts` wrote. Without them, the columns keep their order and each batch has its own spans.
    u64 list, order;
    u32 count;
    // The neighbouring columns that multiply one vector.
    u32 sharers;

    DEVICE Span at(u32 index, const View& w, const View& out) const {
        if (list) return load<Span>(list + 16ull * index);
        u32 each = div_ceil(out.shape[1], SPAN_COLUMNS), batch = index / each, first = index % each * SPAN_COLUMNS;
        return {batch % out.shape[2] / (out.shape[2] / w.shape[2]), batch / out.shape[2] / (out.shape[3] / w.shape[3]),
                batch * out.shape[1] + first, smaller(SPAN_COLUMNS, out.shape[1] - first)};
    }
    DEVICE u32 column(const Span& span, u32 i) const {
        return list ? load<u32>(order + 4ull * (span.first + i)) : span.first + i;
    }
};

// The operands of a product of floats.
struct Gemm {
    View w, x, out;
    Spans spans;
};
