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

{% if function %}
fn apply(a: f32, b: f32) -> f32 {
    return {{ function }};
}
{% endif %}
