// A worker for each value of the result, which the kernel's `value_at(index)` gives.

fn work(group: u32) {
    let flat = group * WORKERS + worker;
    if flat < value_count(p.out.shape) {
        let index = unflatten(flat, p.out.shape);
        out_put{{ "" if slot.out.is_float else "_word" }}(out_at(index), value_at(index));
    }
}
