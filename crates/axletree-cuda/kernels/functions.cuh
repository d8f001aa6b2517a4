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
    CLAMPED_GATE,
    // Only `map_rare` has code for the rest.
    RELU_GATE,
    GELU_ERF_GATE,
    GELU_QUICK_GATE,
    LIMITED_GATE,
    ABS,
    SIGN,
    STEP,
    ELU,
    LEAKY_RELU,
    GELU_ERF,
    GELU_QUICK,
    SOFTPLUS,
    EXP,
    LOG,
    SQRT,
    SIN,
    COS,
    FLOOR,
    CEIL,
    ROUND,
    TRUNC,
    RAMP
};

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
// 1 + tanh(y) is 2 sigmoid(2y), which does not cancel for negative y.
DEVICE float gelu(float x) { return x * sigmoid(1.5957691216f * x * (1.0f + 0.044715f * x * x)); }
DEVICE float gelu_erf(float x) { return 0.5f * x * erfcf(-0.70710678119f * x); }
DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

DEVICE double within_a_turn(double half_turns) { return half_turns - 2.0 * rint(0.5 * half_turns); }

DEVICE Pair sine_and_cosine_pi(double half_turns) {
    float sine, cosine;
    sincospif((float)within_a_turn(half_turns), &sine, &cosine);
    return {{sine, cosine}};
}

// In F32 a large angle would keep few bits of its fraction of a turn.
DEVICE Pair sine_and_cosine(double radians) { return sine_and_cosine_pi(radians * 0.31830988618379067); }

// Right for any float, without the local memory that `sinf` takes. 1/pi is in pieces of 29 bits, so each product is exact.
DEVICE double half_turns_of(float radians) {
    const double x = radians;
    return within_a_turn(x * 0.31830988451838493) + within_a_turn(x * 1.6654057369280828e-09) +
           within_a_turn(x * 1.1380050303674165e-18) + within_a_turn(x * 6.171781631153255e-27) +
           within_a_turn(x * 1.1191965415417832e-35) + within_a_turn(x * 1.3102015890144196e-44);
}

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

    // `b` is 1 if there is no second input.
    DEVICE float rare(float a, float b, u32 column) const {
        switch (kind) {
            case RELU_GATE: return fmaxf(a, 0.0f) * b;
            case GELU_ERF:
            case GELU_ERF_GATE: return gelu_erf(a) * b;
            case GELU_QUICK:
            case GELU_QUICK_GATE: return a * sigmoid(1.702f * a) * b;
            case LIMITED_GATE: return fminf(a, first) * sigmoid(fminf(a, first)) * fmaxf(fminf(b, first), -first);
            case ABS: return fabsf(a);
            case SIGN: return (float)(a > 0.0f) - (float)(a < 0.0f);
            case STEP: return a > 0.0f;
            case ELU: return a > 0.0f ? a : expm1f(a);
            case LEAKY_RELU: return a > 0.0f ? a : a * first;
            case SOFTPLUS: return softplus(a);
            case EXP: return expf(a);
            case LOG: return logf(a);
            case SQRT: return sqrtf(a);
            case SIN:
            case COS: {
                Pair both = sine_and_cosine_pi(half_turns_of(a));
                return kind == SIN ? both.at[0] : both.at[1];
            }
            case FLOOR: return floorf(a);
            case CEIL: return ceilf(a);
            case ROUND: return roundf(a);
            case TRUNC: return truncf(a);
            default: return fmaf(second, (float)column, first);
        }
    }
};
