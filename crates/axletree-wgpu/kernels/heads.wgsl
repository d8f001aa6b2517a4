// Takes up to three tensors of heads from their projections to attention. A group takes one head of one token, and a
// worker two of its values at a time. For tensor 0, and likewise the others, the steps are:
//
// - with `gain0`, an RMS norm;
// - if `turns0`, RoPE. For each pair, `rates` holds its quarter turns per position, and below that which of a token's
//   positions it takes;
// - with `ids0`, a store to those cells of a cache, unless a later token has the same one.

{% if slot.rates %}
fn turned(pair: vec2f, index: u32, token: u32) -> vec2f {
    var rate = rates_value(rates_at(vec4u(index, 0, 0, 0)));
{% if slot.factors %}
    rate /= factors_value(factors_at(vec4u(index, 0, 0, 0)));
{% endif %}
    let section = u32(rates_value(rates_at(vec4u(index, 1, 0, 0))));
    let position = bitcast<i32>(positions_word(positions_at(vec4u(token, section, 0, 0))));
    let turn = direction(f32(position) * rate) * p.magnitude;
    return pair.x * turn + pair.y * vec2f(-turn.y, turn.x);
}
{% endif %}

{% for turns in [turns0, turns1, turns2] if turns is defined %}
{% set i = loop.index0 %}
fn pass_head{{ i }}(row: vec3u) {
    let len = p.x{{ i }}.shape.x;
    var place = row;
{% if slot["ids" ~ i] %}
    place.y = id{{ i }}_at(vec4u(row.y, 0, 0, 0));
    var repeats = 0.0;
    for (var later = row.y + 1 + worker; later < p.x{{ i }}.shape.z; later += WORKERS) {
        repeats += f32(id{{ i }}_at(vec4u(later, 0, 0, 0)) == place.y);
    }
    if group_sum(vec4f(repeats)).x > 0 || !is_in_range(place.y, p.out{{ i }}.shape.z) {
        return;
    }
{% endif %}
{% if slot["gain" ~ i] %}
    var squares = 0.0;
    for (var column = worker; column < len; column += WORKERS) {
        let value = x{{ i }}_value(x{{ i }}_at(vec4u(column, row)));
        squares += value * value;
    }
    let scale = inverseSqrt(group_sum(vec4f(squares)).x / f32(len) + p.eps{{ i }});
{% endif %}
    for (var index = worker; 2 * index < len; index += WORKERS) {
        var columns = min(2 * index + vec2u(0, 1), vec2u(len - 1));
{% if turns %}
        let turns = index < p.rates.shape.x;
        columns = select(columns, index + vec2u(0, p.rates.shape.x), turns && p.halves != 0);
{% endif %}
        var pair = vec2f({% for c in "xy" %}x{{ i }}_value(x{{ i }}_at(vec4u(columns.{{ c }}, row))), {% endfor %});
{% if slot["gain" ~ i] %}
        pair *= scale * vec2f({% for c in "xy" %}gain{{ i }}_value(gain{{ i }}_at(vec4u(columns.{{ c }}, 0, 0, 0))), {% endfor %});
{% endif %}
{% if turns %}
        if turns {
            pair = turned(pair, index, row.y);
        }
{% endif %}
        out{{ i }}_put(out{{ i }}_at(vec4u(columns.x, place)), pair.x);
        out{{ i }}_put(out{{ i }}_at(vec4u(columns.y, place)), pair.y);
    }
}
{% endfor %}

fn work(group: u32) {
    var row = group;
{% for i in range(3) if slot["x" ~ i] %}
    let rows{{ i }} = value_count(vec4u(1, p.x{{ i }}.shape.yzw));
    if row < rows{{ i }} {
        pass_head{{ i }}(row_index(row, p.x{{ i }}.shape).yzw);
        return;
    }
    row -= rows{{ i }};
{% endfor %}
}
