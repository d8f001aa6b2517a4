// The same ramp in every row.

fn value_at(index: vec4u) -> f32 {
    return select(p.start + p.step * f32(index.x), p.start, p.step == 0);
}
