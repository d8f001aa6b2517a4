// A function of one value, or of two. With `ids`, the second is in the row of `b` that an id names.

fn work(group: u32) {
    let flat = group * WORKERS + worker;
    if flat >= value_count(p.out.shape) {
        return;
    }
    let index = unflatten(flat, p.out.shape);
    var b = 0.0;
{% if slot.ids %}
    let id = id_at(vec4u(index.yz, 0, 0));
    if id != NO_EXPERT && place_of(id, p.b.shape.y) != ELSEWHERE {
        b = b_value(b_at(vec4u(index.x, id, 0, 0)));
    }
{% elif slot.b %}
    var repeated = index;
    if any(index >= p.b.shape) {
        repeated %= p.b.shape;
    }
    b = b_value(b_at(repeated));
{% endif %}
    out_put(out_at(index), apply(x_value(x_at(index)), b));
}
