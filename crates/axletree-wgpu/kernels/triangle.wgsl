// Keeps one triangle of each matrix.

fn value_at(index: vec4u) -> f32 {
    let is_kept = select((index.x > index.y) == (p.upper != 0), p.diagonal != 0, index.x == index.y);
    return select(0, x_value(x_at(index)), is_kept);
}
