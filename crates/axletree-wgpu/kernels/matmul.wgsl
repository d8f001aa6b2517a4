// What the matmul kernels share.

// The expert that the group multiplies by, if the matrices are experts.
var<private> expert: u32;

// The index of the matrix, in a stack of this shape, that a batch of `x` uses.
fn matrix_for(batch: vec2u, stack: vec4u) -> vec2u {
{% if slot.ids or slot.lists %}
    return vec2u(expert, 0);
{% else %}
    return batch / (p.x.shape.zw / stack.zw);
{% endif %}
}

// Each product may have an `addend` that broadcasts, or a `bias` with a row for each expert.
{% for i in ["", "1", "2", "3", "_gate"] if slot["w" ~ i] %}
fn with_addend{{ i }}(index: vec4u, value: f32) -> f32 {
{% if slot["addend" ~ i] %}
    return value + addend{{ i }}_value(addend{{ i }}_at(repeated(index, p.addend{{ i }}.shape)));
{% else %}
{% if slot["bias" ~ i] %}
    if expert != NO_EXPERT {
        return value + bias{{ i }}_value(bias{{ i }}_at(vec4u(index.x, expert, 0, 0)));
    }
{% endif %}
    return value;
{% endif %}
}
{% endfor %}
