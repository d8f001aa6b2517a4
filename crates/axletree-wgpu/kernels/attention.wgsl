// Attention with a running softmax. A group takes four queries that share a cache, and `p.span` of its cells, a key for
// each worker at a time. Masked cells are never read.

// Run by run, each of the four. In the end it holds each worker's sums instead.
var<workgroup> queries: array<mat4x4f, {{ head // 4 }}>;
var<workgroup> weights: array<vec4f, WORKERS>;

fn scores_of(key: u32) -> vec4f {
    var scores = vec4f();
    for (var i = 0u; 16 * i < p.k.shape.x; i++) {
        let run = k_run(key, i);
        scores += vec4f({% for query in range(4) %}inner(run, queries[4 * i + {{ query }}]), {% endfor %});
    }
    return vec4f({% for query in "xyzw" %}capped(scores.{{ query }}), {% endfor %});
}

fn work(group: u32) {
    let sharers = p.q.shape.z / p.k.shape.z;
    let query_count = sharers * p.q.shape.y;
    let at = unflatten(group, vec4u(p.splits, div_ceil(query_count, 4), p.k.shape.z, p.q.shape.w));
    let picks = min(4 * at.y + FOUR, vec4u(query_count - 1));
    let heads = at.z * sharers + picks % sharers;
    let tokens = picks / sharers;
    let cache = vec2u(at.z, at.w / (p.q.shape.w / p.k.shape.w));
    for (var i = worker; i / 4 * 16 < p.q.shape.x; i += WORKERS) {
        queries[i] = q_run(q_at(vec4u(0, tokens[i % 4], heads[i % 4], at.w)), i / 4) * p.scale;
    }
    workgroupBarrier();

    // For the values, workers form teams. Each member sums one run of its team's cells.
    let runs = div_ceil(p.v.shape.x, 16);
    let teams = WORKERS / runs;
    let end = min((at.x + 1) * p.span, p.k.shape.y);
    var top = vec4f(MASKED);
    var total = vec4f();
{% for query in "xyzw" %}
    var sums_{{ query }} = mat4x4f();
{% endfor %}
    for (var first = at.x * p.span; first < end; first += WORKERS) {
        let cell = first + worker;
        var logits = vec4f(MASKED);
        if cell < end {
            logits = vec4f({% for i in "xyzw" %}bias_at(vec4u(cell, tokens.{{ i }}, heads.{{ i }}, at.w)), {% endfor %});
        }
        let seen = logits > vec4f(MASKED);
        if any(seen) {
            logits += scores_of(k_at(vec4u(0, cell, cache)));
        }
        logits = select(vec4f(MASKED), logits, seen);
        let highest = group_max(logits);
        if any(highest > vec4f(MASKED)) {
            let fading = exp(top - max(top, highest));
            top = max(top, highest);
            let own = select(vec4f(), exp(logits - top), seen);
            total = total * fading + own;
            workgroupBarrier();
            weights[worker] = own;
            workgroupBarrier();
{% for query in "xyzw" %}
            sums_{{ query }} *= fading.{{ query }};
{% endfor %}
            for (var i = worker / runs; i < WORKERS && worker < teams * runs; i += teams) {
                let weight = weights[i];
                if any(weight != vec4f()) {
                    let run = v_run(v_at(vec4u(0, first + i, cache)), worker % runs);
{% for query in "xyzw" %}
                    sums_{{ query }} += run * weight.{{ query }};
{% endfor %}
                }
            }
        }
    }
    total = group_sum(total);

    for (var query = 0u; query < min(4, query_count - 4 * at.y); query++) {
        workgroupBarrier();
        queries[worker] = sums_x;
        sums_x = sums_y;
        sums_y = sums_z;
        sums_z = sums_w;
        workgroupBarrier();
        let own = vec3u(tokens[query], heads[query], at.w);
        let share = finish_query(own, at.x, top[query], total[query], worker == 0);
        for (var column = worker; column < p.v.shape.x; column += WORKERS) {
            var sum = 0.0;
            for (var team = 0u; team < teams; team++) {
                sum += queries[team * runs + column / 16][column / 4 % 4][column % 4];
            }
            put_sum(column, own, at.x, sum * share);
        }
    }
}
