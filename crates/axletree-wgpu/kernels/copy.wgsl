// Moves values in order, `step` for each worker. With `ids`, they come from the rows that those name.

fn source_index(flat: u32) -> vec4u {
{% if slot.ids %}
    let index = unflatten(flat, p.out.shape);
    return vec4u(index.x, place_of(id_at(vec4u(index.yzw, 0)), p.x.shape.y), index.zw);
{% else %}
    return unflatten(flat, p.x.shape);
{% endif %}
}

fn destination(flat: u32) -> u32 {
    return out_at(unflatten(flat, p.out.shape));
}

fn work(group: u32) {
    if group * WORKERS + worker >= value_count(p.out.shape) / {{ step }} {
        return;
    }
    let flat = (group * WORKERS + worker) * {{ step }};
    let index = source_index(flat);
    if index.y >= p.x.shape.y {
        return;
    }
{% if slot.x.type == slot.out.type %}
    let at = vec2u(x_at(index), destination(flat));
{% if slot.out.atomic %}
    for (var i = 0u; i < {{ slot.x.block_bytes }}; i++) {
        out_put_bits(at.y + i, x_byte(at.x + i), 255);
    }
{% else %}
    for (var i = 0u; i < {{ slot.x.block_bytes }}; i += 4) {
        out_put_word(at.y + i, x_word(at.x + i));
    }
{% endif %}
{% elif slot.x.runs %}
    var run = x_run(x_at(vec4u(0, index.yzw)), index.x / 16);
    for (var i = 0u; i < 16; i++) {
        out_put(destination(flat + i), run[i / 4][i % 4]);
    }
{% elif slot.out.is_float %}
    out_put(destination(flat), x_value(x_at(index)));
{% else %}
    for (var i = 0u; i < 32; i++) {
        pending[i] = x_value(x_at(source_index(flat + i)));
    }
    out_put_pending(destination(flat));
{% endif %}
}
