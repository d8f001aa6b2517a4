// Products for many tokens go by tiles of 64 rows by `tokens` tokens. Groups that run together share their weights.
//
// With `lists`, the matrices are experts. Each list names a tile's tokens, and ends with their count and their expert.

const TOKENS = {{ tokens }}u;

// The first row, the first token or the list, and the batch.
var<private> corner: vec4u;
var<private> token_count: u32;
// The runs in a row.
var<private> depth: u32;

// Says whether there is anything in it.
fn find_tile(group: u32) -> bool {
    depth = div_ceil(p.x.shape.x, 16);
{% if slot.lists %}
    corner = vec4u(group / p.lists.shape.y * 64, group % p.lists.shape.y, 0, 0);
    token_count = lists_word(lists_at(vec4u(TOKENS, corner.y, 0, 0)));
    expert = lists_word(lists_at(vec4u(TOKENS + 1, corner.y, 0, 0)));
    depth = select(depth, 0, expert == NO_EXPERT);
{% else %}
    let tiles = vec4u(div_ceil(p.out.shape.y, TOKENS), div_ceil(p.out.shape.x, 64), p.out.shape.zw);
    corner = unflatten(group, tiles).yxzw * vec4u(64, TOKENS, 1, 1);
    token_count = min(TOKENS, p.out.shape.y - corner.y);
{% endif %}
    return token_count > 0;
}

// Which row of the result one of the tile's tokens has.
fn result_row(token: u32) -> vec3u {
{% if slot.lists %}
    return row_index(lists_word(lists_at(vec4u(token, corner.y, 0, 0))), p.out.shape).yzw;
{% else %}
    return vec3u(corner.y + token, corner.zw);
{% endif %}
}

// The addresses of a row of weights and of a token, each the last one if it lies past the edge.
fn weights_at(row: u32) -> u32 {
    return w_at(vec4u(0, min(corner.x + row, p.out.shape.x - 1), matrix_for(corner.zw, p.w.shape)));
}

fn token_at(token: u32) -> u32 {
    return x_at(repeated(vec4u(0, result_row(min(token, token_count - 1))), max(p.x.shape, vec4u(1))));
}

fn finish(row: u32, token: u32, value: f32) {
    if corner.x + row < p.out.shape.x && token < token_count {
        let index = vec4u(corner.x + row, result_row(token));
        out_put(out_at(index), with_addend(index, value));
    }
}
