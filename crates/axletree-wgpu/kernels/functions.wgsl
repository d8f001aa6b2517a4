// Activations. Metal compiles with fast math, so nothing here passes through an infinity.

fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(min(-x, 80)));
}

fn hyperbolic_tangent(x: f32) -> f32 {
    return 2 * sigmoid(2 * x) - 1;
}

fn gelu(x: f32) -> f32 {
    let tame = clamp(x, -20, 20);
    return x * sigmoid(1.5957691216 * tame * (1 + 0.044715 * tame * tame));
}

// By formula 7.1.26 of Abramowitz and Stegun for the error function.
fn gelu_erf(x: f32) -> f32 {
    let z = min(abs(x), 12) * 0.7071067812;
    let t = 1 / (1 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = series * exp(-z * z) / 2;
    return x * select(1 - tail, tail, x < 0);
}

// By the series of 2 atanh, as the logarithm of a sum with 1 would lose small results.
fn softplus(x: f32) -> f32 {
    let small = exp(-min(abs(x), 87));
    let z = small / (2 + small);
    let s = z * z;
    return max(x, 0) + 2 * z * (1 + s * (1.0 / 3 + s * (0.2 + s * (1.0 / 7 + s * (1.0 / 9 + s * (1.0 / 11 + s / 13))))));
}

// The error of a driver's own grows with `x`.
fn exponential(x: f32) -> f32 {
    let tame = clamp(x, -87, 88.72283);
    let twos = round(tame * 1.442695041);
    let rest = fma(twos, 2.12194440e-4, fma(twos, -0.693359375, tame));
    return select(ldexp(2 * exp(rest), i32(twos) - 1), 0, x < -87);
}

{% if function %}
fn apply(a: f32, b: f32) -> f32 {
    return {{ function }};
}
{% endif %}
