// Joins the records that attention left for each part of a split cache.

fn work(group: u32) {
    let flat = group * WORKERS + worker;
    if flat >= value_count(p.out.shape) {
        return;
    }
    let index = unflatten(flat, p.out.shape);
    let width = p.out.shape.x;
    var top = MASKED;
    for (var split = 0u; split < p.records.shape.y; split++) {
        top = max(top, records_value(records_at(vec4u(width, split, flat / width, 0))));
    }
    var sums = vec2f();
    for (var split = 0u; split < p.records.shape.y; split++) {
        let at = records_at(vec4u(0, split, flat / width, 0)) + 4 * vec3u(index.x, width + 1, width);
        sums += vec2f(records_value(at.x), records_value(at.y)) * exp(records_value(at.z) - top);
    }
    out_put(out_at(index), sums.x * normalizer(top, sums.y, index.y));
}
