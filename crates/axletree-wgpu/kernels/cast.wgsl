// Between real numbers and whole ones.

{% if slot.out.is_float %}
fn value_at(index: vec4u) -> f32 {
    return f32(bitcast<i32>(x_word(x_at(index))));
}
{% else %}
fn value_at(index: vec4u) -> u32 {
    return bitcast<u32>(i32(x_value(x_at(index))));
}
{% endif %}
