// Copies a tensor into the midst of zeros.

fn value_at(index: vec4u) -> f32 {
    // An index before the start wraps around, and so is past the end.
    let inside = index - vec4u(p.before0, p.before1, p.before2, p.before3);
    if all(inside < p.x.shape) {
        return x_value(x_at(inside));
    }
    return 0;
}
