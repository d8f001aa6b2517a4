// What the matmul kernels share.

// The index of the matrix, in a stack of this shape, that a batch of `x` uses.
fn matrix_for(batch: vec2u, stack: vec4u) -> vec2u {
    return batch / (p.x.shape.zw / stack.zw);
}

fn finish(index: vec4u, value: f32) {
    if all(index.xy < p.out.shape.xy) {
{% if slot.addend %}
        out_put(out_at(index), value + addend_value(addend_at(index % p.addend.shape)));
{% else %}
        out_put(out_at(index), value);
{% endif %}
    }
}

{% if not columns %}
// A tile is 64 rows by 64 tokens. Groups that run together share its weights.
fn tile_corner(group: u32) -> vec4u {
    let tiles = vec4u(div_ceil(p.out.shape.y, 64), div_ceil(p.out.shape.x, 64), p.out.shape.zw);
    return unflatten(group, tiles).yxzw * vec4u(64, 64, 1, 1);
}

// The addresses of a tile's row of weights and its token, each the last one if it lies past the edge.
fn tile_rows(corner: vec4u, row: u32) -> vec2u {
    let rows = min(corner.xy + row, p.out.shape.xy - 1);
    return vec2u(w_at(vec4u(0, rows.x, matrix_for(corner.zw, p.w.shape))), x_at(vec4u(0, rows.y, corner.zw)));
}
{% endif %}
