// Reads rows in runs of 16 values, the longest that have one scale in every format. Blocks stay as a file has them, so
// a mapped model needs no copy.

// The values are `codes * scale + shift`, and each code is a signed byte.
struct Packed { codes: vec4u, scale: f32, shift: f32 }

fn inner(a: mat4x4f, b: mat4x4f) -> f32 {
    return dot(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], vec4f(1));
}

// The largest magnitude, or a NaN if there is one.
fn peak_of(run: mat4x4f) -> f32 {
{% for i in range(4) %}
    let size{{ i }} = bitcast<vec4u>(run[{{ i }}]) & vec4u(0x7fffffff);
{% endfor %}
    let sizes = max(max(size0, size1), max(size2, size3));
    return bitcast<f32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
}

{% for s in slots if s.runs %}
{% set n = s.name %}
{% if s.alignment == 16 %}
fn {{ n }}_quad(at: u32) -> vec4u {
    return {{ n }}_words[at / 16];
}
{% elif s.block_len > 1 %}
fn {{ n }}_quad(at: u32) -> vec4u {
    let low = vec4u({{ n }}_word(at), {{ n }}_word(at + 4), {{ n }}_word(at + 8), {{ n }}_word(at + 12));
{% if s.alignment == 4 %}
    return low;
{% else %}
    let high = vec4u(low.yzw, {{ n }}_word(at + 15));
    let skip = vec4u(at % 4 * 8);
    return (low >> skip) | ((high << (31 - skip)) << vec4u(1));
{% endif %}
}
{% endif %}

{% if s.block_len > 1 %}
fn {{ n }}_codes(q: vec4u) -> mat4x4f {
    return mat4x4f({% for i in range(4) %}vec4f(unpack4x{{ "I" if s.signed else "U" }}8(q[{{ i }}])), {% endfor %});
}
{% endif %}

// Run `index` of the row at address `row`. Values past the row's end are zero.
fn {{ n }}_run(row: u32, index: u32) -> mat4x4f {
{% if s.block_len > 1 %}
    let packed = {{ n }}_packed(row, index / 2, index % 2);
    let shift = vec4f(packed.shift);
    return {{ n }}_codes(packed.codes) * packed.scale + mat4x4f(shift, shift, shift, shift);
{% elif s.alignment != 16 %}
    var values: mat4x4f;
    for (var i = 0u; i < 4; i++) {
        let columns = 16 * index + 4 * i + FOUR;
        let at = row + min(columns, vec4u(p.{{ n }}.shape.x - 1)) * p.{{ n }}.strides.x;
        let four = vec4f({{ n }}_value(at.x), {{ n }}_value(at.y), {{ n }}_value(at.z), {{ n }}_value(at.w));
        values[i] = select(vec4f(), four, columns < vec4u(p.{{ n }}.shape.x));
    }
    return values;
{% elif s.type == "F32" %}
    let at = row + 64 * index;
    return mat4x4f({% for i in range(4) %}bitcast<vec4f>({{ n }}_quad(at + {{ 16 * i }})), {% endfor %});
{% elif s.type == "F8_E4M3" %}
    let q = {{ n }}_quad(row + 16 * index);
    return mat4x4f({% for i in range(4) %}from_e4m3(unpack4xU8(q[{{ i }}])), {% endfor %});
{% else %}
    let a = {{ n }}_quad(row + 32 * index);
    let b = {{ n }}_quad(row + 32 * index + 16);
    return mat4x4f(
{% for pair in ["a.xy", "a.zw", "b.xy", "b.zw"] %}
{% if s.type == "F16" %}
        vec4f(unpack2x16float({{ pair }}.x), unpack2x16float({{ pair }}.y)),
{% else %}
        bitcast<vec4f>(({{ pair }}.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000)),
{% endif %}
{% endfor %}
    );
{% endif %}
}
{% endfor %}
