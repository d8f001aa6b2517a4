// Each channel's causal convolution, with its bias and activation if it has them.

fn value_at(index: vec4u) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < p.w.shape.x; tap++) {
        sum += w_value(w_at(vec4u(tap, index.x, 0, 0))) * x_value(x_at(vec4u(index.y + tap, index.xz, 0)));
    }
{% if slot.addend %}
    sum += addend_value(addend_at(repeated(index, p.addend.shape)));
{% endif %}
    return {{ "apply(sum, 0)" if function else "sum" }};
}
