// Forward substitution. A worker finds one column of the result, from the top.

fn work(group: u32) {
    let columns = vec4u(p.out.shape.x, 1, p.out.shape.zw);
    let flat = group * WORKERS + worker;
    if flat >= value_count(columns) {
        return;
    }
    for (var at = unflatten(flat, columns); at.y < p.out.shape.y; at.y++) {
        var known = 0.0;
        for (var j = 0u; j < at.y; j++) {
            known += x_value(x_at(vec4u(j, at.yzw))) * out_value(out_at(vec4u(at.x, j, at.zw)));
        }
        out_put(out_at(at), (b_value(b_at(at)) - known) / x_value(x_at(at.yyzw)));
    }
}
