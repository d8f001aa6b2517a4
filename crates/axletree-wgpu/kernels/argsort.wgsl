// A worker finds one value's rank by counting those that come before it.

// An integer in the order wanted. Both zeros get the same one, and even NaNs get distinct ranks.
fn key_of(index: vec4u) -> i32 {
    let bits = x_word(x_at(index));
    let size = i32(bits & 0x7fffffff);
    return select(size, -size, bits >> 31 != p.descending);
}

fn work(group: u32) {
    let flat = group * WORKERS + worker;
    if flat >= value_count(p.x.shape) {
        return;
    }
    let index = unflatten(flat, p.x.shape);
    let own = key_of(index);
    var rank = 0u;
    for (var i = 0u; i < p.x.shape.x; i++) {
        let other = key_of(vec4u(i, index.yzw));
        rank += u32(other < own || (other == own && i < index.x));
    }
    if rank < p.out.shape.x {
        out_put_word(out_at(vec4u(rank, index.yzw)), index.x);
    }
}
