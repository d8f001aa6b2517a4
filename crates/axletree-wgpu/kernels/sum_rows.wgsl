// A group sums one row.

fn work(group: u32) {
    let row = row_index(group, p.x.shape);
    var sum = 0.0;
    for (var i = worker; i < p.x.shape.x; i += WORKERS) {
        sum += x_value(x_at(vec4u(i, row.yzw)));
    }
    sum = group_sum(vec4f(sum)).x;
    if worker == 0 {
        out_put(out_at(row), sum);
    }
}
