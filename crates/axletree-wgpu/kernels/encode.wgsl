// Stores 32 values as a Q8_0 or Q4_0 block, rounding as ggml's quantizers do.

{% if slot.out.type in ["Q8_0", "Q4_0"] %}
var<private> pending: array<f32, 32>;

fn out_put_pending(at: u32) {
    var extreme = 0.0;
    for (var i = 0u; i < 32; i++) {
        extreme = select(extreme, pending[i], abs(pending[i]) > abs(extreme));
    }
    let scale = {{ "abs(extreme) / 127" if slot.out.type == "Q8_0" else "extreme / -8" }};
    let inverse = select(1 / scale, 0, scale == 0);
    out_put_bits(at, to_half(scale), 255);
    out_put_bits(at + 1, to_half(scale) >> 8, 255);
{% if slot.out.type == "Q8_0" %}
    for (var i = 0u; i < 32; i++) {
        let level = pending[i] * inverse;
        out_put_bits(at + 2 + i, bitcast<u32>(i32(level + sign(level) * 0.49999997)), 255);
    }
{% else %}
    for (var i = 0u; i < 16; i++) {
        let codes = min(vec2u(vec2f(pending[i], pending[i + 16]) * inverse + 8.5), vec2u(15));
        out_put_bits(at + 2 + i, codes.x | (codes.y << 4), 255);
    }
{% endif %}
}
{% endif %}
