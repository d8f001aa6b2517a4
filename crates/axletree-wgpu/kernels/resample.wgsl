// Weighted sums of the entries of one dimension that `ids` name.

fn value_at(index: vec4u) -> f32 {
    var sum = 0.0;
    for (var tap = vec4u(0, index[p.axis], 0, 0); tap.x < p.ids.shape.x; tap.x++) {
        let entry = place_of(id_at(tap), p.x.shape[p.axis]);
        if entry != ELSEWHERE {
            sum += w_value(w_at(tap)) * x_value(x_at(select(index, vec4u(entry), FOUR == vec4u(p.axis))));
        }
    }
    return sum;
}
