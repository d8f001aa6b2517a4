// Masks and sinks, for softmax and attention.

// Stands for minus infinity, which fast math does not keep.
const MASKED = -1e38f;

// The index is of a key, a query, a head and a batch.
fn bias_at(index: vec4u) -> f32 {
{% if slot.mask %}
    return mask_value(mask_at(vec4u(index.xy, index.zw % p.mask.shape.zw)));
{% else %}
    return 0;
{% endif %}
}

// What turns `exp(logit - top)` into a share, given the sum of them all.
fn normalizer(top: f32, total: f32, head: u32) -> f32 {
    if total == 0 {
        return 0;
    }
{% if slot.sinks %}
    let sink = max(sinks_value(sinks_at(vec4u(head, 0, 0, 0))), MASKED);
    let weights = exp(vec2f(top, sink) - max(top, sink));
    return weights.x / (total * weights.x + weights.y);
{% else %}
    return 1 / total;
{% endif %}
}
