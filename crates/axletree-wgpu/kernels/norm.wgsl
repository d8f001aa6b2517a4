// A group normalizes one row, about its mean if `centred`, and applies `gain` and `addend` if it has them.

fn work(group: u32) {
    let row = row_index(group, p.x.shape);
    let start = x_at(row);
    let len = p.x.shape.x;
    var centre = 0.0;
{% if centred %}
    for (var i = worker; i < len; i += WORKERS) {
        centre += x_value(start + i * p.x.strides.x);
    }
    centre = group_sum(vec4f(centre)).x / f32(len);
{% endif %}
    var squares = 0.0;
    for (var i = worker; i < len; i += WORKERS) {
        let value = x_value(start + i * p.x.strides.x) - centre;
        squares += value * value;
    }
    squares = group_sum(vec4f(squares)).x;
    let scale = {{ "1 / max(sqrt(squares), p.eps)" if unit_length else "inverseSqrt(squares / f32(len) + p.eps)" }};
    for (var i = worker; i < len; i += WORKERS) {
        var value = (x_value(start + i * p.x.strides.x) - centre) * scale;
{% if slot.gain %}
        value *= gain_value(gain_at(repeated(vec4u(i, row.yzw), p.gain.shape)));
{% endif %}
{% if slot.addend %}
        value += addend_value(addend_at(repeated(vec4u(i, row.yzw), p.addend.shape)));
{% endif %}
        out_put(out_at(vec4u(i, row.yzw)), value);
    }
}
