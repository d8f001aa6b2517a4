// Copies a tensor into the midst of zeros.

fn work(group: u32) {
    let flat = group * WORKERS + worker;
    if flat >= value_count(p.out.shape) {
        return;
    }
    let index = unflatten(flat, p.out.shape);
    // An index before the start wraps around, and so is past the end.
    let inside = index - vec4u(p.before0, p.before1, p.before2, p.before3);
    var word = 0u;
    if all(inside < p.x.shape) {
        word = x_word(x_at(inside));
    }
    out_put_word(out_at(index), word);
}
