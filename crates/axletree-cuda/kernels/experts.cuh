// What surrounds the products of a mixture of experts: choosing them, grouping the tokens by them, and the weighted sum.
#pragma once
#include "rows.cuh"
#include "spans.cuh"

#define MAX_GROUPS 4096

struct Grouping {
    View ids;
    Spans spans;
    u64 status;
    u32 experts, padding;
};

// Sorts the columns by expert, and cuts each expert's into spans. It is one block. Columns without an expert come last.
// The order within a group varies from run to run, but no result depends on it.
KERNEL(group_experts, 512, Grouping) {
    __shared__ u32 counts[MAX_GROUPS], cursors[MAX_GROUPS];
    await_inputs();
    const u32 used = p.ids.shape[0], columns = used * p.ids.shape[1];
    auto group_of = [&](u32 column) -> u32 {
        u64 id = p.ids.id(p.ids.row(column / used, 0, 0), column % used);
        return id != NO_EXPERT && check_index(id, p.experts, p.status) ? id : p.experts;
    };
    for (u32 group = threadIdx.x; group <= p.experts; group += blockDim.x) counts[group] = 0;
    for (u32 span = threadIdx.x; span < p.spans.count; span += blockDim.x) store(p.spans.list + 16ull * span, Span{});
    __syncthreads();
    for (u32 column = threadIdx.x; column < columns; column += blockDim.x) atomicAdd(&counts[group_of(column)], 1u);
    __syncthreads();
    for (u32 group = threadIdx.x; group <= p.experts; group += blockDim.x) {
        u32 first = 0, span = 0;
        for (u32 earlier = 0; earlier < group; earlier++)
            first += counts[earlier], span += div_ceil(counts[earlier], SPAN_COLUMNS);
        cursors[group] = first;
#pragma unroll 1
        for (u32 done = 0; done < counts[group]; done += SPAN_COLUMNS, span++)
            store(p.spans.list + 16ull * span, Span{group, 0, first + done, smaller(SPAN_COLUMNS, counts[group] - done)});
    }
    __syncthreads();
    for (u32 column = threadIdx.x; column < columns; column += blockDim.x)
        store<u32>(p.spans.order + 4ull * atomicAdd(&cursors[group_of(column)], 1u), column);
}

#define MAX_ROUTED 1024

enum Squash : u32 { NO_SQUASH, BY_SOFTMAX, BY_SIGMOID, BY_SUM };

struct Routing {
    // The bias is added for the ranking alone. `order` takes the first ranks, and `weights` the chosen experts' scores.
    View logits, bias, order, weights;
    // What turns logits into scores, and what then turns the chosen scores into weights.
    u32 scoring, weighting;
    // What is done to the chosen scores' sum before they are divided by it, and to the weights at the end.
    Function divisor, last;
};

// A block takes a token, and a thread an expert. Everything is read before anything is written.
KERNEL(route, MAX_ROUTED, Routing) {
    __shared__ u64 keys[MAX_ROUTED];
    await_inputs();
    const u32 expert = threadIdx.x, experts = p.logits.shape[0];
    auto softmax = [](float value, bool counts) {
        float largest = across_block(counts ? value : LOWEST, Largest()), share = counts ? expf(value - largest) : 0.0f;
        float total = across_block(share, Sum());
        return total == 0.0f ? 0.0f : share / total;
    };
    auto simple = [](const Function& function, float x) {
        if (function.kind == CLAMP) return fmaxf(fminf(x, function.second), function.first);
        return function.kind == AFFINE ? x * function.first + function.second : x;
    };
    const bool exists = expert < experts;
    float score = exists ? load<float>(p.logits.row(blockIdx.x, 0, 0) + expert * p.logits.strides[0]) : 0.0f;
    const float bias = exists && p.bias.address ? load<float>(p.bias.address + expert * p.bias.strides[0]) : 0.0f;
    if (p.scoring == BY_SOFTMAX) score = softmax(score, exists);
    if (p.scoring == BY_SIGMOID) score = sigmoid(score);
    const u64 key = keys[expert] = sort_key(score + bias, expert, true);
    __syncthreads();
    u32 rank = 0;
#pragma unroll 8
    for (u32 other = 0; other < experts; other++) rank += keys[other] < key;
    const bool is_chosen = exists && rank < p.weights.shape[0];
    if (p.weighting == BY_SOFTMAX) score = softmax(score, is_chosen);
    if (p.weighting == BY_SUM) score /= simple(p.divisor, across_block(is_chosen ? score : 0.0f, Sum()));
    if (exists && rank < p.order.shape[0]) store(p.order.row(blockIdx.x, 0, 0) + rank * p.order.strides[0], expert);
    if (is_chosen) store(p.weights.row(blockIdx.x, 0, 0) + rank * p.weights.strides[0], simple(p.last, score));
}

struct WeightedSum {
    // `x` is [values, experts, tokens] and `weights` [1, experts, tokens]. The other two are [values, tokens].
    View x, weights, addend, out;
};

// A thread takes four values of a token. A block reads everything before it writes.
KERNEL(weighted_sum, 1024, WeightedSum) {
    await_inputs();
    const View x = p.x.of_f32(), addend = p.addend.of_f32(), out = p.out.of_f32();
    const u32 token = blockIdx.x, i = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    Quad sum = {};
    if (i < x.shape[0]) {
#pragma unroll 4
        for (u32 expert = 0; expert < x.shape[1]; expert++) {
            Quad four = load<Quad>(x.row(expert, token, 0) + 4ull * i);
            float weight = p.weights.address ? load<float>(p.weights.row(expert, token, 0)) : 1.0f;
#pragma unroll
            for (int j = 0; j < 4; j++) sum.at[j] += four.at[j] * weight;
        }
        if (addend.address) sum = sum + addend.get_quad(addend.row(token, 0, 0), i);
    }
    __syncthreads();
    if (i < x.shape[0]) out.set_quad(out.row(token, 0, 0), i, sum);
}
