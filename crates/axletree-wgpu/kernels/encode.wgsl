// Stores 32 values as a block, rounding as ggml's quantizers do.

{% if slot.out.block_len == 32 and slot.x.type != slot.out.type %}
{% set type = slot.out.type %}
var<private> pending: array<f32, 32>;

fn out_put_short(at: u32, bits: u32) {
    out_put_bits(at, bits, 255);
    out_put_bits(at + 1, bits >> 8, 255);
}

{% if type == "IQ4_NL" %}
// The nearest level's code, and the level.
fn nearest_level(value: f32) -> vec2f {
    var nearest = vec2f(0, {{ slot.out.levels[0] }});
{% for level in slot.out.levels[1:] %}
    nearest = select(nearest, vec2f({{ loop.index }}, {{ level }}), 2 * value >= {{ level + slot.out.levels[loop.index0] }});
{% endfor %}
    return nearest;
}
{% endif %}

fn out_put_pending(at: u32) {
    var extreme = 0.0;
    var range = vec2f(pending[0]);
    for (var i = 0u; i < 32; i++) {
        extreme = select(extreme, pending[i], abs(pending[i]) > abs(extreme));
        range = vec2f(min(range.x, pending[i]), max(range.y, pending[i]));
    }
{% set steps = 32 if type in ["Q5_0", "Q5_1"] else 16 %}
{% if type == "Q8_0" %}
    var scale = abs(extreme) / 127;
{% elif type == "IQ4_NL" %}
    var scale = select(extreme / {{ slot.out.levels[0] }}, 0, abs(extreme) < 1e-15);
{% elif type in ["Q4_1", "Q5_1"] %}
    var scale = (range.y - range.x) / {{ steps - 1 }};
    out_put_short(at + 2, to_half(range.x));
{% else %}
    var scale = extreme / -{{ steps // 2 }};
{% endif %}
    let inverse = select(1 / scale, 0, scale == 0);
{% if type == "Q8_0" %}
    for (var i = 0u; i < 32; i++) {
        let level = pending[i] * inverse;
        out_put_bits(at + 2 + i, bitcast<u32>(i32(level + sign(level) * 0.49999997)), 255);
    }
{% else %}
    var fifth_bits = 0u;
    var fit = vec2f();
    for (var i = 0u; i < 16; i++) {
        let both = vec2f(pending[i], pending[i + 16]);
{% if type == "IQ4_NL" %}
        let nearest = vec4f(nearest_level(both.x * inverse), nearest_level(both.y * inverse));
        let codes = vec2u(nearest.xz);
        let weighted = both * both * nearest.yw;
        fit += vec2f(dot(weighted, both), dot(weighted, nearest.yw));
{% elif type in ["Q4_1", "Q5_1"] %}
        let codes = min(vec2u((both - range.x) * inverse + 0.5), vec2u({{ steps - 1 }}));
{% else %}
        let codes = min(vec2u(both * inverse + {{ steps // 2 }}.5), vec2u({{ steps - 1 }}));
{% endif %}
        fifth_bits |= ((codes.x >> 4) | ((codes.y >> 4) << 16)) << i;
        out_put_bits(at + {{ slot.out.block_bytes - 16 }} + i, (codes.x & 15) | (codes.y << 4), 255);
    }
{% if type == "IQ4_NL" %}
    // Least squares, in favour of large values.
    scale = select(fit.x / fit.y, 0, scale == 0);
{% elif steps == 32 %}
    out_put_short(at + {{ slot.out.block_bytes - 20 }}, fifth_bits);
    out_put_short(at + {{ slot.out.block_bytes - 18 }}, fifth_bits >> 16);
{% endif %}
{% endif %}
    out_put_short(at, to_half(scale));
}
{% endif %}
