// A worker turns one pair, or copies two of the values that do not turn. For each pair, `rates` holds its quarter
// turns per position, and below that which of a token's positions it takes.

fn work(group: u32) {
    let pairs = vec4u(div_ceil(p.x.shape.x, 2), p.x.shape.yzw);
    let flat = group * WORKERS + worker;
    if flat >= value_count(pairs) {
        return;
    }
    let at = unflatten(flat, pairs);
    let turns = at.x < p.rates.shape.x;
    var columns = min(2 * at.x + vec2u(0, 1), vec2u(p.x.shape.x - 1));
    if turns && p.halves != 0 {
        columns = at.x + vec2u(0, p.rates.shape.x);
    }
    var pair = vec2f(x_value(x_at(vec4u(columns.x, at.yzw))), x_value(x_at(vec4u(columns.y, at.yzw))));
    if turns {
        var rate = rates_value(rates_at(vec4u(at.x, 0, 0, 0)));
{% if slot.factors %}
        rate /= factors_value(factors_at(vec4u(at.x, 0, 0, 0)));
{% endif %}
        let section = u32(rates_value(rates_at(vec4u(at.x, 1, 0, 0))));
        let position = bitcast<i32>(positions_word(positions_at(vec4u(at.z, section, 0, 0))));
        let turn = direction(f32(position) * rate) * p.magnitude;
        pair = pair.x * turn + pair.y * vec2f(-turn.y, turn.x);
    }
    out_put(out_at(vec4u(columns.x, at.yzw)), pair.x);
    out_put(out_at(vec4u(columns.y, at.yzw)), pair.y);
}
