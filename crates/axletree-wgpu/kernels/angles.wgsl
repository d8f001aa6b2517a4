// Sines and cosines.

// The cosine and sine, by their series about the nearest quarter turn. Vulkan promises only 11 bits for its own.
fn direction(quarters: f32) -> vec2f {
    let nearest = round(quarters);
    let x = (quarters - nearest) * 1.5707963268;
    let s = x * x;
    let near = vec2f(
        1 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s / 40320))),
        x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s / 362880))),
    );
    let quadrant = i32(nearest - 4 * floor(nearest / 4));
    return select(near, vec2f(-near.y, near.x), (quadrant & 1) != 0) * select(1.0, -1.0, (quadrant & 2) != 0);
}

// An angle in quarter turns, less whole turns. Those are dropped in fixed point, so that no angle is too large.
fn to_quarters(radians: f32) -> f32 {
    // The binary digits of 1 / 2π, from 32 places before the point.
    var digits = array(0u, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410);
    let bits = bitcast<u32>(max(abs(radians), 1));
    let mantissa = (bits & 0x7fffff) | 0x800000;
    let skip = (bits >> 23) - 118;
    let words = vec3u(digits[skip / 32], digits[skip / 32 + 1], digits[skip / 32 + 2]);
    let window = (words.xy << vec2u(skip % 32)) | ((words.yz >> vec2u(31 - skip % 32)) >> vec2u(1));
    let turns = mantissa * window.x + u32(f32(mantissa) * f32(window.y) * 0x1p-32f);
    return select(sign(radians) * f32(bitcast<i32>(turns)) * 0x1p-30f, radians * 0.6366197724, abs(radians) < 1);
}
