// Products for a few tokens. A group takes four rows and `columns` tokens. Neighbouring workers read neighbouring runs,
// and each load of a token serves all four rows.
//
// With `gate`, it is two products and their gate. With `w1` and `w2`, it is several products of the same tokens.

const COLUMNS = {{ columns }}u;

{% for s in slots if s.runs and s.name != "x" %}
{% set w = s.name %}
// The worker's own result: row `worker % 4` of token `worker / 4`.
fn {{ w }}_product(first_row: u32, matrix: vec2u, tokens: vec4u) -> f32 {
    let start = {{ w }}_at(vec4u(0, 0, matrix));
    let rows = start + min(first_row + FOUR, vec4u(p.{{ w }}.shape.y - 1)) * p.{{ w }}.strides.y;
    var sums = mat4x4f();
    for (var i = worker; 16 * i < p.x.shape.x; i += WORKERS) {
{% for row in "xyzw" %}
        let r{{ row }} = {{ w }}_run(rows.{{ row }}, i);
{% endfor %}
{% for column in range(columns) %}
        {
            let x = x_run(tokens[{{ column }}], i);
            let dots = vec4f(inner(rx, x), inner(ry, x), inner(rz, x), inner(rw, x));
            sums[{{ column }}] += dots;
        }
{% endfor %}
    }
    var own = vec4f();
{% for column in range(columns) %}
    own = select(own, group_sum(sums[{{ column }}]), worker / 4 == {{ column }});
{% endfor %}
    return own[worker % 4];
}
{% endfor %}

{% if slot.ids %}
fn work(group: u32) {
    let at = unflatten(group, vec4u(div_ceil(p.out.shape.x, 4), p.out.shape.yzw));
    let id = id_at(vec4u(at.yz, 0, 0));
    var value = 0.0;
    if id != NO_EXPERT {
        let expert = place_of(id, p.w.shape.z);
        if expert == ELSEWHERE {
            return;
        }
        value = w_product(4 * at.x, vec2u(expert, 0), vec4u(x_at(vec4u(0, at.y % p.x.shape.y, at.z, 0))));
    }
    if worker < 4 {
        finish(vec4u(4 * at.x + worker, at.yzw), value);
    }
}
{% else %}
fn work(group: u32) {
    let at = unflatten(group, vec4u(div_ceil(p.x.shape.y, COLUMNS), p.row_groups, p.x.shape.zw));
    let tokens = x_at(vec4u(0, 0, at.zw)) + min(COLUMNS * at.x + FOUR, vec4u(p.x.shape.y - 1)) * p.x.strides.y;
    let token = COLUMNS * at.x + worker / 4;
    var row = 4 * at.y;
{% for i in [2, 1] if slot["w" ~ i] %}
    if row < p.w{{ i }}.shape.y {
        let value = w{{ i }}_product(row, matrix_for(at.zw, p.w{{ i }}.shape), tokens);
        let index = vec4u(row + worker % 4, token, at.zw);
        if worker < 4 * COLUMNS && all(index.xy < p.out{{ i }}.shape.xy) {
            out{{ i }}_put(out{{ i }}_at(index), value);
        }
        return;
    }
    row -= 4 * div_ceil(p.w{{ i }}.shape.y, 4);
{% endfor %}
    var value = w_product(row, matrix_for(at.zw, p.w.shape), tokens);
{% if slot.gate %}
    value = apply(gate_product(row, matrix_for(at.zw, p.gate.shape), tokens), value);
{% endif %}
    if worker < 4 * COLUMNS {
        finish(vec4u(row + worker % 4, token, at.zw), value);
    }
}
{% endif %}
