// Adds several tensors in order, such as the results of a token's experts.

fn value_at(index: vec4u) -> f32 {
    var sum = 0.0;
{% for s in slots if not s.written %}
    sum += {{ s.name }}_value({{ s.name }}_at(repeated(index, p.{{ s.name }}.shape)));
{% endfor %}
    return sum;
}
