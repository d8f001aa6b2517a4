// The functions of one and two values. The numbers and fields are those of `Function` in params.rs.
#pragma once
#include "view.cuh"

enum Kind : u32 {
    SAME,
    ADD,
    SUB,
    MUL,
    DIV,
    AFFINE,
    CLAMP,
    RELU,
    SIGMOID,
    SILU,
    GELU,
    TANH,
    SILU_GATE,
    GELU_GATE,
    CLAMPED_GATE
};

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
// 1 + tanh(y) is 2 sigmoid(2y), which does not cancel for negative y.
DEVICE float gelu(float x) { return x * sigmoid(1.5957691216f * x * (1.0f + 0.044715f * x * x)); }

struct Function {
    u32 kind;
    float first, second;

    DEVICE float gate(float a, float b) const {
        if (kind == SILU_GATE) return a * sigmoid(a) * b;
        if (kind == GELU_GATE) return gelu(a) * b;
        float bounded = fminf(a, second);
        return bounded * sigmoid(first * bounded) * (fmaxf(fminf(b, second), -second) + 1.0f);
    }

    DEVICE float operator()(float a, float b) const {
        switch (kind) {
            case SAME: return a;
            case ADD: return a + b;
            case SUB: return a - b;
            case MUL: return a * b;
            case DIV: return a / b;
            case AFFINE: return a * first + second;
            case CLAMP: return fmaxf(fminf(a, second), first);
            case RELU: return fmaxf(a, 0.0f);
            case SIGMOID: return sigmoid(a);
            case SILU: return a * sigmoid(a);
            case GELU: return gelu(a);
            case TANH: return tanhf(a);
            default: return gate(a, b);
        }
    }
};
