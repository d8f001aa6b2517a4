// What the attention kernels share. A query is given by its token, head and batch.
//
// With `records`, the cache is split among groups. Each leaves its sums, top and total there, for merge.wgsl.

fn capped(score: f32) -> f32 {
    if p.softcap == 0 {
        return score;
    }
    return p.softcap * hyperbolic_tangent(score / p.softcap);
}

fn put_sum(column: u32, query: vec3u, split: u32, sum: f32) {
{% if slot.records %}
    records_put(records_at(vec4u(column, split, (query.z * p.q.shape.y + query.x) * p.q.shape.z + query.y, 0)), sum);
{% else %}
    out_put(out_at(vec4u(column, query.yxz)), sum);
{% endif %}
}

// Gives what the query's sums are to be multiplied by. One worker leads for each query and split.
fn finish_query(query: vec3u, split: u32, top: f32, total: f32, leads: bool) -> f32 {
{% if slot.records %}
    if leads {
        put_sum(p.v.shape.x, query, split, top);
        put_sum(p.v.shape.x + 1, query, split, total);
    }
    return 1;
{% else %}
    return normalizer(top, total, query.y);
{% endif %}
}
