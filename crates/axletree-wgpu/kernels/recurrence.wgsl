// The gated delta net or, with `ids`, Mamba's scan. A team keeps one row of a head's state in its registers while it
// goes through the tokens. Member `m` has keys `m`, `m + p.team` and so on.

const ENTRIES = {{ entries }}u;

var<private> row: array<f32, ENTRIES>;

fn key_of(entry: u32) -> u32 {
    return entry * p.team + worker % p.team;
}

// Updates the row, and gives its output. `at` is the value, head, token and sequence.
fn advance(at: vec4u) -> f32 {
    let value = v_value(v_at(at));
    var dots = vec4f();
{% if slot.ids %}
    let time = softplus(dt_value(dt_at(vec4u(at.yzw, 0))));
    let shared_row = vec3u(at.y / (p.v.shape.y / p.k.shape.y), at.zw);
    var decay = exp(time * gate_value(gate_at(vec4u(0, at.y, 0, 0))));
    for (var i = 0u; i < ENTRIES; i++) {
        let key = key_of(i);
        if key < p.state.shape.x {
            if p.gate.shape.x > 1 {
                decay = exp(time * gate_value(gate_at(vec4u(key, at.y, 0, 0))));
            }
            row[i] = row[i] * decay + k_value(k_at(vec4u(key, shared_row))) * (time * value);
            dots.x += row[i] * q_value(q_at(vec4u(key, shared_row)));
        }
    }
    return team_sum(dots, p.team).x;
{% else %}
{% for n in "qk" %}
    let {{ n }}_row = {{ n }}_at(vec4u(0, at.y % p.{{ n }}.shape.y, at.z, at.w / (p.v.shape.w / p.{{ n }}.shape.w)));
{% endfor %}
    var decay = exp(gate_value(gate_at(vec4u(0, at.yzw))));
    var keys = array<f32, ENTRIES>();
    for (var i = 0u; i < ENTRIES; i++) {
        let key = key_of(i);
        if key < p.state.shape.x {
            if p.gate.shape.x > 1 {
                decay = exp(gate_value(gate_at(vec4u(key, at.yzw))));
            }
            row[i] *= decay;
            keys[i] = k_value(k_row + key * p.k.strides.x);
            let query = q_value(q_row + key * p.q.strides.x);
            dots += vec4f(row[i] * keys[i], row[i] * query, keys[i] * query, 0);
        }
    }
    // The new row's product with the query follows from the old one's, which spares a second reduction.
    dots = team_sum(dots, p.team);
    let delta = beta_value(beta_at(vec4u(0, at.yzw))) * (value - dots.x);
    for (var i = 0u; i < ENTRIES; i++) {
        row[i] += delta * keys[i];
    }
    return (dots.y + delta * dots.z) * inverseSqrt(f32(p.state.shape.x));
{% endif %}
}

fn put(flat: u32, value: f32) {
    out_put(out_at(vec4u(flat, 0, 0, 0)), value);
}

fn work(group: u32) {
    let shape = vec4u(p.v.shape.xy, 1, p.v.shape.w);
    let rows = value_count(shape);
    // Spare teams repeat the last row, as reductions need every worker.
    let flat = (group * WORKERS + worker) / p.team;
    var at = unflatten(min(flat, rows - 1), shape);
{% if slot.ids %}
    let cell = place_of(id_at(vec4u(at.w, 0, 0, 0)), p.state.shape.w);
{% else %}
    let cell = at.w;
{% endif %}
    let is_live = flat < rows && cell < p.state.shape.w;
    let keys = select(0, p.state.shape.x, is_live);
    for (var i = 0u; i < ENTRIES; i++) {
        row[i] = 0;
        if key_of(i) < keys {
            row[i] = state_value(state_at(vec4u(key_of(i), at.xy, cell)));
        }
    }
    let tokens = p.v.shape.z;
    for (; at.z <= tokens; at.z++) {
        if tokens - at.z < p.snapshots {
            for (var i = 0u; i < ENTRIES; i++) {
                if key_of(i) < keys {
                    put(rows * tokens + ((tokens - at.z) * rows + flat) * keys + key_of(i), row[i]);
                }
            }
        }
        if at.z < tokens {
            let output = advance(at);
            if is_live && worker % p.team == 0 {
                put(((at.w * tokens + at.z) * shape.y + at.y) * shape.x + at.x, output);
            }
        }
    }
}
