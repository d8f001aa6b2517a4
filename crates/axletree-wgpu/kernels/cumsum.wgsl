// A group takes one row, and each worker a stretch of it.

var<workgroup> totals: array<f32, WORKERS>;

fn work(group: u32) {
    let row = row_index(group, p.x.shape).yzw;
    let ends = min((worker + vec2u(0, 1)) * div_ceil(p.x.shape.x, WORKERS), vec2u(p.x.shape.x));
    var sum = 0.0;
    for (var i = ends.x; i < ends.y; i++) {
        sum += x_value(x_at(vec4u(i, row)));
    }
    totals[worker] = sum;
    workgroupBarrier();
    sum = 0;
    for (var earlier = 0u; earlier < worker; earlier++) {
        sum += totals[earlier];
    }
    for (var i = ends.x; i < ends.y; i++) {
        sum += x_value(x_at(vec4u(i, row)));
        out_put(out_at(vec4u(i, row)), sum);
    }
}
