// A group takes one row.

fn logit(index: vec4u) -> f32 {
    let bias = bias_at(index);
    return select(MASKED, x_value(x_at(index)) * p.scale + bias, bias > MASKED);
}

fn weight(index: vec4u, top: f32) -> f32 {
    let own = logit(index);
    return select(0, exp(own - top), own > MASKED);
}

fn work(group: u32) {
    let row = row_index(group, p.x.shape).yzw;
    var top = MASKED;
    for (var i = worker; i < p.x.shape.x; i += WORKERS) {
        top = max(top, logit(vec4u(i, row)));
    }
    top = group_max(vec4f(top)).x;
    var total = 0.0;
    for (var i = worker; i < p.x.shape.x; i += WORKERS) {
        total += weight(vec4u(i, row), top);
    }
    let share = normalizer(top, group_sum(vec4f(total)).x, row.y);
    for (var i = worker; i < p.x.shape.x; i += WORKERS) {
        out_put(out_at(vec4u(i, row)), weight(vec4u(i, row), top) * share);
    }
}
