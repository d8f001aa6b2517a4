// Reads rows in runs of 16 values, the longest that have one scale in every format. Blocks stay as a file has them, so
// a mapped model needs no copy.

// The values are `codes * scale + shift`.
struct Run { codes: mat4x4f, scale: f32, shift: f32 }

fn values(run: Run) -> mat4x4f {
    let shift = vec4f(run.shift);
    return run.codes * run.scale + mat4x4f(shift, shift, shift, shift);
}

fn inner(a: mat4x4f, b: mat4x4f) -> f32 {
    return dot(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], vec4f(1));
}

{% for name, unpack in [("bytes", "unpack4xU8"), ("signed_bytes", "unpack4xI8")] %}
fn {{ name }}(q: vec4u) -> mat4x4f {
    return mat4x4f({% for i in range(4) %}vec4f({{ unpack }}(q[{{ i }}])), {% endfor %});
}
{% endfor %}

// The `index`th field of `width` bits in each of 16 bytes.
fn fields(q: vec4u, width: u32, index: u32) -> vec4u {
    return (q >> vec4u(width * index)) & vec4u(((1u << width) - 1) * 0x01010101);
}

{% for s in slots if s.runs %}
{% set n = s.name %}
{% if s.alignment == 16 %}
fn {{ n }}_quad(at: u32) -> vec4u {
    return {{ n }}_words[at / 16];
}
{% elif not s.is_float %}
fn {{ n }}_quad(at: u32) -> vec4u {
    let low = vec4u({{ n }}_word(at), {{ n }}_word(at + 4), {{ n }}_word(at + 8), {{ n }}_word(at + 12));
    let high = vec4u(low.yzw, {{ n }}_word(at + 15));
    let skip = vec4u(at % 4 * 8);
    return (low >> skip) | ((high << (31 - skip)) << vec4u(1));
}
{% endif %}

{% if s.type in ["Q5_0", "Q5_1"] %}
// Moves each of 16 bits to the fifth bit of a byte.
fn {{ n }}_fifth_bits(at: u32) -> vec4u {
    return (((vec4u({{ n }}_short(at)) >> (4 * FOUR)) & vec4u(15)) * 0x02040810) & vec4u(0x10101010);
}
{% elif s.levels %}
// The table stays in registers, a byte for each level.
fn {{ n }}_levels(q: vec4u) -> mat4x4f {
    const TABLE = vec4u({{ s.levels }});
    var levels: mat4x4f;
{% for i in range(4) %}
    {
        let code = unpack4xU8(q[{{ i }}]);
        let odd = (code & vec4u(4)) != vec4u();
        let word = select(select(TABLE.xxxx, TABLE.yyyy, odd), select(TABLE.zzzz, TABLE.wwww, odd), code > vec4u(7));
        levels[{{ i }}] = vec4f(bitcast<vec4i>(word << (24 - code % 4 * 8)) >> vec4u(24));
    }
{% endfor %}
    return levels;
}
{% elif s.type in ["Q2_K", "Q3_K", "Q6_K"] %}
fn {{ n }}_two_bits(plane: u32, part: u32) -> vec4u {
    return fields({{ n }}_quad(plane + part / 8 * 32 + part % 2 * 16), 2, part / 2 % 4);
}
{% endif %}

// Run `index` of the row at address `row`. Values past the row's end are zero.
fn {{ n }}_run(row: u32, index: u32) -> Run {
{% if s.is_float and s.alignment != 16 %}
    var codes: mat4x4f;
    for (var i = 0u; i < 4; i++) {
        let columns = 16 * index + 4 * i + FOUR;
        let at = row + min(columns, vec4u(p.{{ n }}.shape.x - 1)) * p.{{ n }}.strides.x;
        let four = vec4f({{ n }}_value(at.x), {{ n }}_value(at.y), {{ n }}_value(at.z), {{ n }}_value(at.w));
        codes[i] = select(vec4f(), four, columns < vec4u(p.{{ n }}.shape.x));
    }
    return Run(codes, 1, 0);
{% elif s.type == "F32" %}
    let at = row + 64 * index;
    return Run(mat4x4f({% for i in range(4) %}bitcast<vec4f>({{ n }}_quad(at + {{ 16 * i }})), {% endfor %}), 1, 0);
{% elif s.is_float %}
    let a = {{ n }}_quad(row + 32 * index);
    let b = {{ n }}_quad(row + 32 * index + 16);
    return Run(mat4x4f(
{% for pair in ["a.xy", "a.zw", "b.xy", "b.zw"] %}
{% if s.type == "F16" %}
        vec4f(unpack2x16float({{ pair }}.x), unpack2x16float({{ pair }}.y)),
{% else %}
        bitcast<vec4f>(({{ pair }}.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000)),
{% endif %}
{% endfor %}
    ), 1, 0);
{% else %}
    let block = row + index / {{ s.block_len // 16 }} * {{ s.block_bytes }};
    let part = index % {{ s.block_len // 16 }};
{% if s.type == "Q8_0" %}
    return Run(signed_bytes({{ n }}_quad(block + 2 + 16 * part)), {{ n }}_half(block), 0);
{% elif s.type == "Q4_0" %}
    let scale = {{ n }}_half(block);
    return Run(bytes(fields({{ n }}_quad(block + 2), 4, part)), scale, -8 * scale);
{% elif s.type == "Q4_1" %}
    return Run(bytes(fields({{ n }}_quad(block + 4), 4, part)), {{ n }}_half(block), {{ n }}_half(block + 2));
{% elif s.type == "Q5_0" %}
    let codes = fields({{ n }}_quad(block + 6), 4, part) | {{ n }}_fifth_bits(block + 2 + 2 * part);
    let scale = {{ n }}_half(block);
    return Run(bytes(codes), scale, -16 * scale);
{% elif s.type == "Q5_1" %}
    let codes = fields({{ n }}_quad(block + 8), 4, part) | {{ n }}_fifth_bits(block + 4 + 2 * part);
    return Run(bytes(codes), {{ n }}_half(block), {{ n }}_half(block + 2));
{% elif s.type == "IQ4_NL" %}
    return Run({{ n }}_levels(fields({{ n }}_quad(block + 2), 4, part)), {{ n }}_half(block), 0);
{% elif s.type == "MXFP4" %}
    // Half the block's power of two, since the levels are doubled.
    let exponent = {{ n }}_byte(block);
    let scale = bitcast<f32>(select((exponent - 1) << 23, 0x200000u << (exponent & 1), exponent < 2));
    return Run({{ n }}_levels(fields({{ n }}_quad(block + 1), 4, part)), scale, 0);
{% elif s.type == "IQ4_XS" %}
    let low = extractBits({{ n }}_byte(block + 4 + part / 4), part / 2 % 2 * 4, 4);
    let high = extractBits({{ n }}_short(block + 2), part / 2 * 2, 2);
    let codes = fields({{ n }}_quad(block + 8 + part / 2 * 16), 4, part % 2);
    return Run({{ n }}_levels(codes), {{ n }}_half(block) * (f32(low | (high << 4)) - 32), 0);
{% elif s.type == "Q2_K" %}
    let both = {{ n }}_byte(block + part);
    let codes = {{ n }}_two_bits(block + 16, part);
    return Run(bytes(codes), {{ n }}_half(block + 80) * f32(both & 15), -{{ n }}_half(block + 82) * f32(both >> 4));
{% elif s.type == "Q3_K" %}
    let low = extractBits({{ n }}_byte(block + 96 + part % 8), part / 8 * 4, 4);
    let high = extractBits({{ n }}_byte(block + 104 + part % 4), part / 4 * 2, 2);
    let scale = {{ n }}_half(block + 108) * (f32(low | (high << 4)) - 32);
    let third_bits = fields({{ n }}_quad(block + part % 2 * 16), 1, part / 2);
    return Run(bytes({{ n }}_two_bits(block + 32, part) | (third_bits << vec4u(2))), scale, -4 * scale);
{% elif s.type in ["Q4_K", "Q5_K"] %}
    // The header is two units, then eight scales and eight minimums of 6 bits each.
    let header = {{ n }}_quad(block);
    let packed = header.yzw >> vec3u(part / 2 % 4 * 8);
    let late = ((packed.zz >> vec2u(0, 4)) & vec2u(15)) | ((packed.xy >> vec2u(2)) & vec2u(48));
    let factors = unpack2x16float(header.x) * vec2f(select(packed.xy & vec2u(63), late, part >= 8));
    let nibbles = {{ n }}_quad(block + {{ s.block_bytes - 128 }} + part / 4 * 32 + part % 2 * 16);
    var codes = fields(nibbles, 4, part / 2 % 2);
{% if s.type == "Q5_K" %}
    codes |= fields({{ n }}_quad(block + 16 + part % 2 * 16), 1, part / 2) << vec4u(4);
{% endif %}
    return Run(bytes(codes), factors.x, -factors.y);
{% elif s.type == "Q6_K" %}
    let scale = {{ n }}_half(block + 208) * f32(unpack4xI8({{ n }}_byte(block + 192 + part)).x);
    let low = fields({{ n }}_quad(block + part / 8 * 64 + part % 4 * 16), 4, part / 4 % 2);
    return Run(bytes(low | ({{ n }}_two_bits(block + 128, part) << vec4u(4))), scale, -32 * scale);
{% endif %}
{% endif %}
}
{% endfor %}
