// Products for a few tokens. A group stages a stretch of its `columns` tokens at a time, rounded to 8 bits if
// `integers`. Each team of `p.team` workers multiplies four rows by that, with neighbours on neighbouring blocks.
//
// With `gain`, the tokens pass through an RMS norm first. With `w_gate`, it is two products and their gate. With `w1`
// and on, it is several products of the same tokens. With `ids`, a group's one token chooses the matrix.

const COLUMNS = {{ columns }}u;
// The runs of each token that are staged at a time.
const STRETCH = {{ stretch }}u;
const SLOTS = COLUMNS * STRETCH;

{% if integers %}
var<workgroup> staged: array<vec4u, SLOTS>;
{% else %}
var<workgroup> staged: array<vec4f, 4 * SLOTS>;
{% endif %}
// Each run's scale, and the sum of its values.
var<workgroup> factors: array<vec2f, SLOTS>;

// Odd runs follow the even ones, so that workers who take pairs read from different banks.
fn slot_of(pair: u32, side: u32) -> u32 {
    return side * (STRETCH / 2) + pair;
}

// Gives the sum of the squares of what this worker staged, all of which is from one token.
fn stage(token: u32, first: u32, count: u32) -> f32 {
    var squares = 0.0;
    for (var i = worker / COLUMNS; i < count; i += WORKERS / COLUMNS) {
        var x = x_run(token, first + i);
{% if slot.gain %}
        squares += inner(x, x);
        let gain = gain_run(p.gain.start, first + i);
        x = mat4x4f(x[0] * gain[0], x[1] * gain[1], x[2] * gain[2], x[3] * gain[3]);
{% endif %}
        let slot = worker % COLUMNS * STRETCH + slot_of(i / 2, i % 2);
{% if integers %}
        let scale = peak_of(x) / 127;
        x *= 1 / max(scale, 1e-36);
        x = mat4x4f(round(x[0]), round(x[1]), round(x[2]), round(x[3]));
        staged[slot] = vec4u({% for i in range(4) %}pack4xI8(vec4i(x[{{ i }}])), {% endfor %});
{% else %}
        let scale = 1.0;
{% for i in range(4) %}
        staged[{{ i }} * SLOTS + slot] = x[{{ i }}];
{% endfor %}
{% endif %}
        factors[slot] = scale * vec2f(1, dot(x[0] + x[1] + x[2] + x[3], vec4f(1)));
    }
    return squares;
}

{% if integers %}
fn product(w: vec4u, x: vec4u) -> f32 {
    return f32(dot4I8Packed(w.x, x.x) + dot4I8Packed(w.y, x.y) + dot4I8Packed(w.z, x.z) + dot4I8Packed(w.w, x.w));
}

fn staged_run(slot: u32) -> vec4u {
    return staged[slot];
}
{% else %}
fn product(w: mat4x4f, x: mat4x4f) -> f32 {
    return inner(w, x);
}

fn staged_run(slot: u32) -> mat4x4f {
    return mat4x4f(staged[slot], staged[SLOTS + slot], staged[2 * SLOTS + slot], staged[3 * SLOTS + slot]);
}
{% endif %}

{% for s in slots if s.name[0] == "w" %}
{% set w = s.name %}
{% set sides = 2 if s.block_len > 1 else 1 %}
// This worker's share of the staged stretch: for each token, four rows' sums.
fn {{ w }}_products(corner: vec4u, first: u32, count: u32) -> mat4x4f {
    let start = {{ w }}_at(vec4u(0, 0, matrix_for(corner.zw, p.{{ w }}.shape)));
    let rows = start + min(corner.x + FOUR, vec4u(p.{{ w }}.shape.y - 1)) * p.{{ w }}.strides.y;
    var sums = mat4x4f();
    for (var i = worker & (p.team - 1); {{ sides }} * i < count; i += p.team) {
{% for side in range(sides) %}
        {
{% for row in "xyzw" %}
{% if sides == 1 %}
            let codes_{{ row }} = {{ w }}_run(rows.{{ row }}, first + i);
{% else %}
            let r{{ row }} = {{ w }}_packed(rows.{{ row }}, first / 2 + i, {{ side }});
            let codes_{{ row }} = {{ "" if integers else w ~ "_codes" }}(r{{ row }}.codes);
{% endif %}
{% endfor %}
{% for column in range(columns) %}
            {
                let slot = {{ column }} * STRETCH + slot_of({{ "i / 2, i % 2" if sides == 1 else "i, " ~ side }});
                let x = staged_run(slot);
                var dots = vec4f({% for row in "xyzw" %}product(codes_{{ row }}, x), {% endfor %});
{% if sides == 2 %}
                dots *= vec4f(rx.scale, ry.scale, rz.scale, rw.scale){{ " * factors[slot].x" if integers }};
                dots += vec4f(rx.shift, ry.shift, rz.shift, rw.shift) * factors[slot].y;
{% endif %}
                sums[{{ column }}] += dots;
            }
{% endfor %}
        }
{% endfor %}
    }
    return sums;
}
{% endfor %}

fn gathered(sums: mat4x4f, scales: vec4f) -> mat4x4f {
    var totals = mat4x4f();
{% for column in range(columns) %}
    totals[{{ column }}] = team_sum(sums[{{ column }}], p.team) * scales[{{ column }}];
{% endfor %}
    return totals;
}

{% set others = ["1", "2", "3"][:products - 1] %}
fn work(group: u32) {
    let group_rows = WORKERS / p.team * 4;
    var runs = div_ceil(p.x.shape.x, 16);
    // The team's first row, the first token, and the batch.
{% if slot.ids %}
    var corner = unflatten(group, vec4u(p.row_groups, p.out.shape.yzw));
    let token = x_at(vec4u(0, corner.y % p.x.shape.y, corner.z, 0));
    expert = id_at(vec4u(corner.yz, 0, 0));
    if expert == NO_EXPERT {
        runs = 0;
    } else {
        expert = place_of(expert, p.w.shape.z);
        if expert == ELSEWHERE {
            return;
        }
    }
{% else %}
    var corner = unflatten(group, vec4u(div_ceil(p.x.shape.y, COLUMNS), p.row_groups, p.x.shape.zw)).yxzw;
    corner.y *= COLUMNS;
    let token = x_at(vec4u(0, min(corner.y + worker % COLUMNS, p.x.shape.y - 1), corner.zw));
{% endif %}
    var which = 0u;
{% for i in others %}
    let groups_before{{ i }} = div_ceil(p.w{{ loop.index0 or "" }}.shape.y, group_rows);
    if which == {{ loop.index0 }} && corner.x >= groups_before{{ i }} {
        corner.x -= groups_before{{ i }};
        which++;
    }
{% endfor %}
    corner.x = corner.x * group_rows + worker / p.team * 4;

    var sums = mat4x4f();
    var gate_sums = mat4x4f();
    var squares = 0.0;
    for (var first = 0u; first < runs; first += STRETCH) {
        let count = min(STRETCH, runs - first);
        workgroupBarrier();
        squares += stage(token, first, count);
        workgroupBarrier();
{% for i in [""] + others %}
        if which == {{ loop.index0 }} {
            sums += w{{ i }}_products(corner, first, count);
        }
{% endfor %}
{% if slot.w_gate %}
        gate_sums += w_gate_products(corner, first, count);
{% endif %}
    }
{% if slot.gain %}
    let all_squares = group_sum(select(vec4f(), vec4f(squares), FOUR == vec4u(worker % COLUMNS)));
    let scales = inverseSqrt(all_squares / f32(p.x.shape.x) + p.eps);
{% else %}
    let scales = vec4f(1);
{% endif %}
    var totals = gathered(sums, scales);
{% if slot.w_gate %}
    var gate_totals = gathered(gate_sums, scales);
{% endif %}

    for (var i = worker & (p.team - 1); i < 4 * COLUMNS; i += p.team) {
        let index = corner + vec4u(i % 4, i / 4, 0, 0);
{% for i in [""] + others %}
        if which == {{ loop.index0 }} && all(index.xy < p.out{{ i }}.shape.xy) {
            var value = with_addend{{ i }}(index, totals[i / 4][i % 4]);
{% if slot.w_gate %}
            value = apply(with_addend_gate(index, gate_totals[i / 4][i % 4]), value);
{% endif %}
            out{{ i }}_put(out{{ i }}_at(index), value);
        }
{% endfor %}
    }
}
