// The layout of each quantized format. All work is on four bytes of a word at once.

{% if reads_blocks %}
const ONES = vec4u(0x01010101);

// The `index`th field of `width` bits in each of 16 bytes.
fn fields(q: vec4u, width: u32, index: u32) -> vec4u {
    return (q >> vec4u(width * index)) & vec4u(((1u << width) - 1) * 0x01010101);
}

// Gives each of 16 bits a byte.
fn spread(bits: u32) -> vec4u {
    return (((vec4u(bits) >> (4 * FOUR)) & vec4u(15)) * 0x00204081) & ONES;
}

// Negates each byte for which `signs` has a 1.
fn negated(sizes: vec4u, signs: vec4u) -> vec4u {
    return ((sizes ^ (signs * 0x7f)) + signs) ^ (signs << vec4u(7));
}
{% endif %}

{% for s in slots if s.runs and s.block_len > 1 %}
{% set n = s.name %}
fn {{ n }}_long(at: u32) -> u32 {
    return {% if s.alignment >= 4 %}{{ n }}_word(at){% else %}{{ n }}_short(at) | ({{ n }}_short(at + 2) << 16){% endif %};
}

{% if s.levels %}
// Each bit of a code halves the choice of levels, so that the table needs no memory.
fn {{ n }}_levels(q: vec4u) -> vec4u {
{% for level in s.levels %}
    const choice16_{{ loop.index0 }} = vec4u({{ (level + 256) % 256 * 16843009 }});
{% endfor %}
{% for left in [8, 4, 2, 1] %}
    let odd{{ left }} = ((q >> vec4u({{ loop.index0 }})) & ONES) * 255;
{% for i in range(left) %}
{% set from = "choice" ~ 2 * left ~ "_" %}
    let choice{{ left }}_{{ i }} = ({{ from }}{{ 2 * i }} & ~odd{{ left }}) | ({{ from }}{{ 2 * i + 1 }} & odd{{ left }});
{% endfor %}
{% endfor %}
    return choice1_0;
}
{% elif s.type in ["MXFP4", "NVFP4"] %}
// Twice each E2M1 value: the three low bits count up to 4, and then stand for 6, 8 and 12.
fn {{ n }}_levels(q: vec4u) -> vec4u {
    let large = (q >> vec4u(2)) & ONES;
    let larger = large & (q >> vec4u(1));
    return negated((q & (7 * ONES)) + (large & q) + 2 * (larger + (larger & q)), (q >> vec4u(3)) & ONES);
}
{% elif s.type in ["Q2_K", "Q3_K", "Q6_K", "TQ2_0"] %}
fn {{ n }}_two_bits(plane: u32, part: u32, side: u32) -> vec4u {
    return fields({{ n }}_quad(plane + part / 4 * 32 + side * 16), 2, part % 4);
}
{% elif s.type in ["IQ3_XXS", "IQ3_S"] %}
// Four points of four values, from the four low bytes of their indices and the bits above those.
fn {{ n }}_points(low: u32, high: vec4u) -> vec4u {
    let at = {{ s.codebook }} + (unpack4xU8(low) | (high << vec4u(8)));
    return vec4u({% for i in "xyzw" %}codebooks_words[at.{{ i }}], {% endfor %});
}
{% elif s.codebook is not none %}
// Two points of eight values.
fn {{ n }}_points(low: u32, high: vec2u) -> vec4u {
    let at = {{ s.codebook }} + 2 * (vec2u(low & 255, low >> 8) | (high << vec2u(8)));
    return vec4u(codebooks_words[at.x], codebooks_words[at.x + 1], codebooks_words[at.y], codebooks_words[at.y + 1]);
}
{% endif %}

{% if s.type in ["IQ2_XXS", "IQ2_XS", "IQ3_XXS"] %}
// Of each eight signs, seven are stored. The last makes the count of negative values even.
fn {{ n }}_signs(stored: vec2u) -> vec4u {
    let seven = stored & vec2u(127);
    let eight = seven | ((countOneBits(seven) & vec2u(1)) << vec2u(7));
    return spread(eight.x | (eight.y << 8));
}
{% endif %}

// Run `2 * pair + side` of a row. A caller that takes both sides pays once for what they share.
fn {{ n }}_packed(row: u32, pair: u32, side: u32) -> Packed {
    let block = row + pair / {{ s.block_len // 32 }} * {{ s.block_bytes }};
    let part = pair % {{ s.block_len // 32 }};
    let run = 2 * part + side;
{% if s.type == "Q8_0" %}
    return Packed({{ n }}_quad(block + 2 + 16 * side), {{ n }}_half(block), 0);
{% elif s.type == "Q4_0" %}
    let scale = {{ n }}_half(block);
    return Packed(fields({{ n }}_quad(block + 2), 4, side), scale, -8 * scale);
{% elif s.type == "Q4_1" %}
    return Packed(fields({{ n }}_quad(block + 4), 4, side), {{ n }}_half(block), {{ n }}_half(block + 2));
{% elif s.type == "Q5_0" %}
    let codes = fields({{ n }}_quad(block + 6), 4, side) | (16 * spread({{ n }}_short(block + 2 + 2 * side)));
    let scale = {{ n }}_half(block);
    return Packed(codes, scale, -16 * scale);
{% elif s.type == "Q5_1" %}
    let codes = fields({{ n }}_quad(block + 8), 4, side) | (16 * spread({{ n }}_short(block + 4 + 2 * side)));
    return Packed(codes, {{ n }}_half(block), {{ n }}_half(block + 2));
{% elif s.type == "Q1_0" %}
    let scale = {{ n }}_half(block);
    return Packed(spread({{ n }}_short(block + 2 + 2 * run)), 2 * scale, -scale);
{% elif s.type == "Q2_0" %}
    let bytes = unpack4xU8({{ n }}_long(block + 2 + 4 * run));
    let nibbles = bytes | (bytes << vec4u(12));
    let scale = {{ n }}_half(block);
    return Packed((nibbles | (nibbles << vec4u(6))) & (3 * ONES), scale, -scale);
{% elif s.type == "TQ2_0" %}
    let scale = {{ n }}_half(block + 64);
    return Packed({{ n }}_two_bits(block, part, side), scale, -scale);
{% elif s.type == "TQ1_0" %}
    // A byte is a fraction whose digits in base 3 are codes. Planes of 32 and 16 bytes hold five each, and the last four.
    let digit = select(part, run - 10, part >= 5);
    let power = select(extractBits(0x1b090301u, digit % 4 * 8, 8), 81, digit == 4);
    let powers = select(vec4u(power), vec4u(1, 3, 9, 27), run == 15);
    let q = select({{ n }}_quad(block + select(16 * side, 32, part >= 5)), vec4u({{ n }}_long(block + 48)), run == 15);
    const EVEN = vec4u(0x00ff00ff);
    let even = (((q & EVEN) * powers) & EVEN) * 3;
    let odd = ((((q >> vec4u(8)) & EVEN) * powers) & EVEN) * 3;
    let scale = {{ n }}_half(block + 52);
    return Packed(((even >> vec4u(8)) & EVEN) | (odd & ~EVEN), scale, -scale);
{% elif s.type == "MXFP4" %}
    // Half the block's power of two, since the levels are doubled.
    let exponent = {{ n }}_byte(block);
    let scale = bitcast<f32>(select((exponent - 1) << 23, 0x200000u << (exponent & 1), exponent < 2));
    return Packed({{ n }}_levels({{ n }}_quad(block + 1) >> vec4u(4 * side)), scale, 0);
{% elif s.type == "NVFP4" %}
    let q = vec2u({{ n }}_long(block + 4 + 8 * run), {{ n }}_long(block + 8 + 8 * run));
    let scale = {{ n }}_byte(block + run);
    return Packed({{ n }}_levels(vec4u(q, q >> vec2u(4))), select(e4m3_sizes(vec4u(scale)).x / 2, 0, scale == 127), 0);
{% elif s.type == "IQ4_NL" %}
    return Packed({{ n }}_levels({{ n }}_quad(block + 2) >> vec4u(4 * side)), {{ n }}_half(block), 0);
{% elif s.type == "IQ4_XS" %}
    let low = extractBits({{ n }}_long(block + 4), 4 * part, 4);
    let high = extractBits({{ n }}_short(block + 2), 2 * part, 2);
    let codes = {{ n }}_levels({{ n }}_quad(block + 8 + 16 * part) >> vec4u(4 * side));
    return Packed(codes, {{ n }}_half(block) * (f32(low | (high << 4)) - 32), 0);
{% elif s.type == "Q2_K" %}
    let both = extractBits({{ n }}_short(block + 2 * part), 8 * side, 8);
    let codes = {{ n }}_two_bits(block + 16, part, side);
    return Packed(codes, {{ n }}_half(block + 80) * f32(both & 15), -{{ n }}_half(block + 82) * f32(both >> 4));
{% elif s.type == "Q3_K" %}
    let low = extractBits({{ n }}_short(block + 96 + part % 4 * 2), 8 * side + part / 4 * 4, 4);
    let high = extractBits({{ n }}_short(block + 104 + part % 2 * 2), 8 * side + part / 2 * 2, 2);
    let scale = {{ n }}_half(block + 108) * (f32(low | (high << 4)) - 32);
    let third_bits = fields({{ n }}_quad(block + 16 * side), 1, part);
    return Packed({{ n }}_two_bits(block + 32, part, side) | (third_bits << vec4u(2)), scale, -4 * scale);
{% elif s.type in ["Q4_K", "Q5_K"] %}
    // The header is two units, then eight scales and eight minimums of 6 bits each.
    let header = {{ n }}_quad(block);
    let own = header.yzw >> vec3u(part % 4 * 8);
    let late = ((own.zz >> vec2u(0, 4)) & vec2u(15)) | ((own.xy >> vec2u(2)) & vec2u(48));
    let factors = unpack2x16float(header.x) * vec2f(select(own.xy & vec2u(63), late, part >= 4));
    var codes = fields({{ n }}_quad(block + {{ s.block_bytes - 128 }} + part / 2 * 32 + 16 * side), 4, part % 2);
{% if s.type == "Q5_K" %}
    codes |= fields({{ n }}_quad(block + 16 + 16 * side), 1, part) << vec4u(4);
{% endif %}
    return Packed(codes, factors.x, -factors.y);
{% elif s.type == "Q6_K" %}
    let scale = {{ n }}_half(block + 208) * f32(extractBits(i32({{ n }}_short(block + 192 + 2 * part)), 8 * side, 8));
    let low = fields({{ n }}_quad(block + part / 4 * 64 + part % 2 * 32 + 16 * side), 4, part / 2 % 2);
    return Packed(low | ({{ n }}_two_bits(block + 128, part, side) << vec4u(4)), scale, -32 * scale);
{% elif s.type == "IQ2_XXS" %}
    let extras = {{ n }}_long(block + 6 + 8 * part);
    let sizes = {{ n }}_points({{ n }}_short(block + 2 + 8 * part + 2 * side), vec2u());
    let signs = {{ n }}_signs(vec2u(extras) >> (14 * side + vec2u(0, 7)));
    return Packed(negated(sizes, signs), {{ n }}_half(block) * (0.5 + f32(extras >> 28)) / 4, 0);
{% elif s.type == "IQ2_XS" %}
    let both = vec2u({{ n }}_short(block + 2 + 4 * run), {{ n }}_short(block + 4 + 4 * run));
    let sizes = {{ n }}_points((both.x & 255) | ((both.y & 255) << 8), (both >> vec2u(8)) & vec2u(1));
    let scale = extractBits({{ n }}_byte(block + 66 + part), 4 * side, 4);
    return Packed(negated(sizes, {{ n }}_signs(both >> vec2u(9))), {{ n }}_half(block) * (0.5 + f32(scale)) / 4, 0);
{% elif s.type == "IQ2_S" %}
    let high = (vec2u({{ n }}_byte(block + 66 + part)) >> (4 * side + vec2u(0, 2))) & vec2u(3);
    let codes = negated({{ n }}_points({{ n }}_short(block + 2 + 2 * run), high), spread({{ n }}_short(block + 34 + 2 * run)));
    let scale = extractBits({{ n }}_byte(block + 74 + part), 4 * side, 4);
    return Packed(codes, {{ n }}_half(block) * (0.5 + f32(scale)) / 4, 0);
{% elif s.type == "IQ3_XXS" %}
    let extras = {{ n }}_long(block + 66 + 4 * part);
    let sizes = {{ n }}_points({{ n }}_long(block + 2 + 4 * run), vec4u());
    let signs = {{ n }}_signs(vec2u(extras) >> (14 * side + vec2u(0, 7)));
    return Packed(negated(sizes, signs), {{ n }}_half(block) * (0.5 + f32(extras >> 28)) / 2, 0);
{% elif s.type == "IQ3_S" %}
    let high = (vec4u({{ n }}_byte(block + 66 + part)) >> (4 * side + FOUR)) & vec4u(1);
    let codes = negated({{ n }}_points({{ n }}_long(block + 2 + 4 * run), high), spread({{ n }}_short(block + 74 + 2 * run)));
    let scale = extractBits({{ n }}_byte(block + 106 + part / 2), part % 2 * 4, 4);
    return Packed(codes, {{ n }}_half(block) * f32(2 * scale + 1), 0);
{% elif s.type == "IQ1_S" %}
    let extras = {{ n }}_short(block + 34 + 2 * part);
    let high = (vec2u(extras) >> (6 * side + vec2u(0, 3))) & vec2u(7);
    let scale = {{ n }}_half(block) * f32(2 * extractBits(extras, 12, 3) + 1);
    return Packed({{ n }}_points({{ n }}_short(block + 2 + 2 * run), high), scale, scale * select(-0.875, -1.125, extras > 0x7fff));
{% elif s.type == "IQ1_M" %}
    // The unit is in the top nibbles of the scales. Each point has a shift of its own, so codes count in eighths.
    let scales = vec2u({{ n }}_long(block + 48), {{ n }}_long(block + 52));
    let nibbles = ((scales >> vec2u(12)) & vec2u(15)) | ((scales >> vec2u(24)) & vec2u(240));
    let own = extractBits(select(scales.x, scales.y, part >= 4), part / 2 % 2 * 16 + run % 4 * 3, 3);
    let scale = unpack2x16float(nibbles.x | (nibbles.y << 8)).x * f32(2 * own + 1) / 8;
    let extras = vec2u({{ n }}_byte(block + 32 + run)) >> vec2u(0, 4);
    let raised = select(2 * ONES, vec4u(), (extras.xxyy & vec4u(8)) != vec4u());
    return Packed(8 * {{ n }}_points({{ n }}_short(block + 2 * run), extras & vec2u(7)) + raised, scale, -9 * scale);
{% endif %}
}
{% endfor %}
