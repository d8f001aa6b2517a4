// A group writes one row, unless a later row has the same id.

fn work(group: u32) {
    let row = row_index(group, p.x.shape);
    let batch = row.zw % p.ids.shape.yz;
    let id = id_at(vec4u(row.y, batch, 0));
    var repeats = 0.0;
    for (var later = row.y + 1 + worker; later < p.x.shape.y; later += WORKERS) {
        repeats += f32(id_at(vec4u(later, batch, 0)) == id);
    }
    let place = place_of(id, p.out.shape.y);
    if group_sum(vec4f(repeats)).x > 0 || place == ELSEWHERE {
        return;
    }
    const STEP = {{ slot.out.block_len }}u;
    for (var column = worker * STEP; column < p.x.shape.x; column += WORKERS * STEP) {
        let at = out_at(vec4u(column, place, row.zw));
{% if slot.out.is_float %}
        out_put(at, x_value(x_at(vec4u(column, row.yzw))));
{% else %}
        for (var i = 0u; i < STEP; i++) {
            pending[i] = x_value(x_at(vec4u(column + i, row.yzw)));
        }
        out_put_pending(at);
{% endif %}
    }
}
