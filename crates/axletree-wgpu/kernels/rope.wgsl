// A worker turns one pair, or copies two of the values that do not turn. `rates` holds quarter turns per position.

// The cosine and sine, by their series about the nearest quarter turn. Vulkan promises only 11 bits for its own.
fn direction(quarters: f32) -> vec2f {
    let nearest = round(quarters);
    let x = (quarters - nearest) * 1.5707963268;
    let s = x * x;
    let near = vec2f(
        1 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s / 40320))),
        x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s / 362880))),
    );
    let quadrant = i32(nearest - 4 * floor(nearest / 4));
    return select(near, vec2f(-near.y, near.x), (quadrant & 1) != 0) * select(1.0, -1.0, (quadrant & 2) != 0);
}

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
        let position = bitcast<i32>(positions_word(positions_at(vec4u(at.z, 0, 0, 0))));
        let turn = direction(f32(position) * rate) * p.magnitude;
        pair = pair.x * turn + pair.y * vec2f(-turn.y, turn.x);
    }
    out_put(out_at(vec4u(columns.x, at.yzw)), pair.x);
    out_put(out_at(vec4u(columns.y, at.yzw)), pair.y);
}
