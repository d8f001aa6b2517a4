// Loads and stores. Each tensor of a kernel gets functions named after it, made for its type and alignment.

{% for s in slots %}
{% set n = s.name %}
{% set element = "atomic<u32>" if s.atomic else "vec4u" if s.alignment == 16 else "u32" %}
@group(0) @binding({{ loop.index }}) var<storage, {{ s.access }}> {{ n }}_words: array<{{ element }}>;

fn {{ n }}_at(index: vec4u) -> u32 {
    return p.{{ n }}.start + dot(vec4u(index.x / {{ s.block_len }}, index.yzw), p.{{ n }}.strides);
}

{% if s.atomic %}
// Other workers may be writing the rest of the word.
fn {{ n }}_put_bits(at: u32, bits: u32, mask: u32) {
    atomicAnd(&{{ n }}_words[at / 4], ~(mask << (at % 4 * 8)));
    atomicOr(&{{ n }}_words[at / 4], (bits & mask) << (at % 4 * 8));
}
{% elif s.written %}
fn {{ n }}_put_word(at: u32, word: u32) {
    {{ n }}_words[at / 4] = word;
}
{% endif %}

{% if s.written and s.is_float %}
fn {{ n }}_put(at: u32, value: f32) {
{% if s.type == "F32" %}
    {{ n }}_put_word(at, bitcast<u32>(value));
{% elif s.type == "F16" %}
    {{ n }}_put_bits(at, to_half(value), 0xffff);
{% else %}
    {{ n }}_put_bits(at, to_brain_half(value), 0xffff);
{% endif %}
}
{% endif %}

{% if not s.atomic %}
fn {{ n }}_word(at: u32) -> u32 {
    return {{ n }}_words{{ "[at / 16][at / 4 % 4]" if s.alignment == 16 else "[at / 4]" }};
}

{% if s.type != "F32" %}
fn {{ n }}_byte(at: u32) -> u32 {
    return extractBits({{ n }}_word(at), at % 4 * 8, 8);
}

fn {{ n }}_short(at: u32) -> u32 {
{% if s.alignment == 1 %}
    return {{ n }}_byte(at) | ({{ n }}_byte(at + 1) << 8);
{% else %}
    return extractBits({{ n }}_word(at), at % 4 * 8, 16);
{% endif %}
}

fn {{ n }}_half(at: u32) -> f32 {
    return unpack2x16float({{ n }}_short(at)).x;
}
{% endif %}

{% if s.is_float or s.type == "F8_E4M3" %}
fn {{ n }}_value(at: u32) -> f32 {
{% if s.type == "F32" %}
    return bitcast<f32>({{ n }}_word(at));
{% elif s.type == "F16" %}
    return {{ n }}_half(at);
{% elif s.type == "F8_E4M3" %}
    return from_e4m3(vec4u({{ n }}_byte(at))).x;
{% else %}
    return bitcast<f32>({{ n }}_short(at) << 16);
{% endif %}
}
{% endif %}
{% endif %}
{% endfor %}

{% if slots | selectattr("type", "in", ["F8_E4M3", "NVFP4"]) | list %}
fn e4m3_sizes(bytes: vec4u) -> vec4f {
    let bits = bytes & vec4u(127);
    return select(bitcast<vec4f>((bits + 960) << vec4u(20)), vec4f(bits) / 512, bits < vec4u(8));
}

fn from_e4m3(bytes: vec4u) -> vec4f {
    let sizes = select(bitcast<vec4u>(e4m3_sizes(bytes)), vec4u(0x7fc00000), (bytes & vec4u(127)) == vec4u(127));
    return bitcast<vec4f>(sizes | ((bytes >> vec4u(7)) << vec4u(31)));
}
{% endif %}

{% if writes_bits %}
// To nearest even. The rounding of `pack2x16float` is the driver's choice.
fn to_half(value: f32) -> u32 {
    let bits = bitcast<u32>(value) & 0x7fffffff;
    let sign = (bitcast<u32>(value) >> 16) & 0x8000;
    if bits > 0x7f800000 {
        return sign | 0x7e00;
    }
    if bits < 0x38800000 {
        return sign | u32(round(abs(value) * 0x1p24f));
    }
    return sign | min((bits - 0x38000000 + 0xfff + ((bits >> 13) & 1)) >> 13, 0x7c00);
}

fn to_brain_half(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits + 0x7fff + ((bits >> 16) & 1), bits | 0x400000, (bits & 0x7fffffff) > 0x7f800000) >> 16;
}
{% endif %}
