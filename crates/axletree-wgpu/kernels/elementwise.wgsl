// A function of one value, or of two. With `ids`, the second is in the row of `b` that an id names.

fn value_at(index: vec4u) -> f32 {
    var b = 0.0;
{% if slot.ids %}
    let id = id_at(vec4u(index.yz, 0, 0));
    if id != NO_EXPERT && place_of(id, p.b.shape.y) != ELSEWHERE {
        b = b_value(b_at(vec4u(index.x, id, 0, 0)));
    }
{% elif slot.b %}
    b = b_value(b_at(repeated(index, p.b.shape)));
{% endif %}
    return apply(x_value(x_at(index)), b);
}
