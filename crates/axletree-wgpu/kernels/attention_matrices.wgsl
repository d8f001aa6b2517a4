// Attention on cooperative matrices, with a running softmax. A group takes 32 queries that share a cache, `p.span` of
// its cells, and up to `slice` columns of the values. It goes through 64 cells at a time, which it decodes 32 columns
// at a time. Cells that none of its queries see are never read.
//
// A team of neighbours owns each query's softmax and sums.

{% set team = workers // 32 %}
{% set fours = range(8 // team) %}
{% set chunks = range(slice // 32) %}
const TEAM = {{ team }}u;
const CELL_PITCH = 40u;
const QUERY_PITCH = 72u;
const PRODUCT_PITCH = 68u;

// Keys, then values.
var<workgroup> cells: array<f16, 64 * CELL_PITCH>;
// Queries, then their weights for the cells.
var<workgroup> queries: array<f16, 32 * QUERY_PITCH>;
// Scores, then weighted values.
var<workgroup> products: array<f32, 32 * PRODUCT_PITCH>;
// A bit for each cell.
var<workgroup> seen: array<atomic<u32>, 2>;

// The token, head and batch of this worker's query, and the head and batch of its cache.
var<private> query: vec3u;
var<private> cache: vec2u;
// What scales the query into F16's range.
var<private> gain: f32;
var<private> top: f32;
var<private> total: f32;
// Member `m` of a team has cells `m`, `m + TEAM` and so on, and likewise columns.
var<private> logits: array<f32, 64 / TEAM>;
{% for chunk in chunks %}{% for four in fours %}
var<private> sums{{ chunk }}_{{ four }}: vec4f;
{% endfor %}{% endfor %}

{% for name, both in [("sum", "result + other"), ("max", "max(result, other)")] %}
fn query_{{ name }}(value: f32) -> f32 {
    var result = value;
    for (var reach = 1u; reach < TEAM; reach *= 2) {
        let other = subgroupShuffleXor(result, reach);
        result = {{ both }};
    }
    return result;
}
{% endfor %}

// Starts the logits from the mask, and says whether any query sees any of the cells.
fn read_mask(first: u32, end: u32) -> bool {
    var bits = vec2u();
    for (var i = 0u; i < 64 / TEAM; i++) {
        let cell = i * TEAM + worker % TEAM;
        logits[i] = MASKED;
        if first + cell < end {
            logits[i] = bias_at(vec4u(first + cell, query));
        }
        bits |= select(vec2u(), vec2u(u32(logits[i] > MASKED) << (cell % 32)), vec2u(0, 1) == vec2u(cell / 32));
    }
    workgroupBarrier();
    if worker < 2 {
        atomicStore(&seen[worker], 0u);
    }
    workgroupBarrier();
    atomicOr(&seen[0], bits.x);
    atomicOr(&seen[1], bits.y);
    workgroupBarrier();
    return (atomicLoad(&seen[0]) | atomicLoad(&seen[1])) != 0;
}

{% for n in "kv" %}
fn stage_{{ n }}(first: u32, first_run: u32) {
    if worker < 128 {
        let cell = worker / 2;
        let index = first_run + worker % 2;
        var run = mat4x4f();
        if extractBits(atomicLoad(&seen[cell / 32]), cell % 32, 1) != 0 && 16 * index < p.{{ n }}.shape.x {
            run = {{ n }}_run({{ n }}_at(vec4u(0, first + cell, cache)), index);
        }
{% for i in range(16) %}
        cells[cell * CELL_PITCH + worker % 2 * 16 + {{ i }}] = f16(run[{{ i // 4 }}][{{ i % 4 }}]);
{% endfor %}
    }
}
{% endfor %}

fn stage_q(first_run: u32) {
    let member = worker % TEAM;
    if member < 2 {
        var run = mat4x4f();
        if 16 * (first_run + member) < p.q.shape.x {
            run = q_run(q_at(vec4u(0, query)), first_run + member) * gain;
        }
{% for i in range(16) %}
        queries[worker / TEAM * QUERY_PITCH + 16 * member + {{ i }}] = f16(run[{{ i // 4 }}][{{ i % 4 }}]);
{% endfor %}
    }
}

// Each of four subgroups scores 16 cells.
fn score(first: u32, zeros: Sums) {
{% for i in range(32 // M) %}{% for j in range(16 // N) %}
    var sum{{ i }}{{ j }} = zeros;
{% endfor %}{% endfor %}
    for (var run = 0u; 16 * run < p.k.shape.x; run += 2) {
        workgroupBarrier();
        stage_k(first, run);
        stage_q(run);
        workgroupBarrier();
        for (var k = 0u; k < select(0u, 32, subgroup < 4); k += {{ K }}) {
{% for j in range(16 // N) %}
            let keys{{ j }} = coopLoad<Right>(&cells[(16 * subgroup + {{ j * N }}) * CELL_PITCH + k], CELL_PITCH);
{% endfor %}
{% for i in range(32 // M) %}
            let rows{{ i }} = coopLoadT<Left>(&queries[{{ i * M }} * QUERY_PITCH + k], QUERY_PITCH);
{% for j in range(16 // N) %}
            sum{{ i }}{{ j }} = coopMultiplyAdd(rows{{ i }}, keys{{ j }}, sum{{ i }}{{ j }});
{% endfor %}
{% endfor %}
        }
    }
    if subgroup < 4 {
{% for i in range(32 // M) %}{% for j in range(16 // N) %}
        coopStoreT(sum{{ i }}{{ j }}, &products[{{ i * M }} * PRODUCT_PITCH + 16 * subgroup + {{ j * N }}], PRODUCT_PITCH);
{% endfor %}{% endfor %}
    }
    workgroupBarrier();
}

// Turns the scores into weights, and gives what earlier sums must be multiplied by.
fn weigh() -> f32 {
    var highest = top;
    for (var i = 0u; i < 64 / TEAM; i++) {
        let score = capped(products[worker / TEAM * PRODUCT_PITCH + i * TEAM + worker % TEAM] * (p.scale / gain));
        logits[i] = select(MASKED, logits[i] + score, logits[i] > MASKED);
        highest = max(highest, logits[i]);
    }
    highest = query_max(highest);
    let fading = exp(max(top - highest, -100));
    top = highest;
    total *= fading;
    for (var i = 0u; i < 64 / TEAM; i++) {
        let weight = select(0, exp(logits[i] - top), logits[i] > MASKED);
        total += weight;
        queries[worker / TEAM * QUERY_PITCH + i * TEAM + worker % TEAM] = f16(weight);
    }
    return fading;
}

// Each of four subgroups sums 16 of the staged columns for 16 queries.
fn blend(zeros: Sums) {
    let own = 16 * vec2u(subgroup % 2, subgroup / 2);
{% for i in range(16 // M) %}{% for j in range(16 // N) %}
    var sum{{ i }}{{ j }} = zeros;
{% endfor %}{% endfor %}
    for (var k = 0u; k < 64; k += {{ K }}) {
{% for j in range(16 // N) %}
        let values{{ j }} = coopLoadT<Right>(&cells[k * CELL_PITCH + own.x + {{ j * N }}], CELL_PITCH);
{% endfor %}
{% for i in range(16 // M) %}
        let weights{{ i }} = coopLoadT<Left>(&queries[(own.y + {{ i * M }}) * QUERY_PITCH + k], QUERY_PITCH);
{% for j in range(16 // N) %}
        sum{{ i }}{{ j }} = coopMultiplyAdd(weights{{ i }}, values{{ j }}, sum{{ i }}{{ j }});
{% endfor %}
{% endfor %}
    }
{% for i in range(16 // M) %}{% for j in range(16 // N) %}
    coopStoreT(sum{{ i }}{{ j }}, &products[(own.y + {{ i * M }}) * PRODUCT_PITCH + own.x + {{ j * N }}], PRODUCT_PITCH);
{% endfor %}{% endfor %}
}

fn attend(first: u32, columns: vec2u, zeros: Sums) {
    score(first, zeros);
    let fading = weigh();
    for (var chunk = 0u; columns.x + 32 * chunk < columns.y; chunk++) {
        stage_v(first, columns.x / 16 + 2 * chunk);
        workgroupBarrier();
        if subgroup < 4 {
            blend(zeros);
        }
        workgroupBarrier();
{% for four in fours %}
        let at{{ four }} = worker / TEAM * PRODUCT_PITCH + ({{ 4 * four }} + FOUR) * TEAM + worker % TEAM;
        let new{{ four }} = vec4f({% for i in "xyzw" %}products[at{{ four }}.{{ i }}], {% endfor %});
{% endfor %}
        // An index that is not a constant would move the sums out of registers.
{% for chunk in chunks %}
        if chunk == {{ chunk }} {
{% for four in fours %}
            sums{{ chunk }}_{{ four }} = sums{{ chunk }}_{{ four }} * fading + new{{ four }};
{% endfor %}
        }
{% endfor %}
    }
}

fn put_four(first_column: u32, split: u32, four: vec4f) {
    for (var i = 0u; i < 4; i++) {
        let column = first_column + i * TEAM + worker % TEAM;
        if column < p.v.shape.x {
            put_sum(column, query, split, four[i]);
        }
    }
}

fn work(group: u32) {
    let sharers = p.q.shape.z / p.k.shape.z;
    let query_count = sharers * p.q.shape.y;
    let slices = div_ceil(p.v.shape.x, {{ slice }});
    let at = unflatten(group, vec4u(slices * p.splits, div_ceil(query_count, 32), p.k.shape.z, p.q.shape.w));
    let pick = min(32 * at.y + worker / TEAM, query_count - 1);
    let split = at.x / slices;
    let columns = min((at.x % slices + vec2u(0, 1)) * {{ slice }}, vec2u(p.v.shape.x));
    query = vec3u(pick / sharers, at.z * sharers + pick % sharers, at.w);
    cache = vec2u(at.z, at.w / (p.q.shape.w / p.k.shape.w));

    var peak = 0.0;
    for (var i = worker % TEAM; 16 * i < p.q.shape.x; i += TEAM) {
        peak = max(peak, peak_of(q_run(q_at(vec4u(0, query)), i)));
    }
    gain = LARGEST_HALF / max(query_max(peak), LARGEST_HALF);
    top = MASKED;
    // The sums start from zeros in memory, as Metal does not say what an empty matrix holds.
    for (var i = worker; i < 256; i += WORKERS) {
        products[i] = 0;
    }
    workgroupBarrier();
    let zeros = coopLoadT<Sums>(&products[0], {{ N }}u);
    let end = min((split + 1) * p.span, p.k.shape.y);
    for (var first = split * p.span; first < end; first += 64) {
        if read_mask(first, end) {
            attend(first, columns, zeros);
        }
    }

    total = query_sum(total);
    if 32 * at.y + worker / TEAM < query_count {
        let share = finish_query(query, split, top, total, columns.x == 0 && worker % TEAM == 0);
{% for chunk in chunks %}{% for four in fours %}
        put_four(columns.x + {{ 32 * chunk + 4 * four * team }}, split, sums{{ chunk }}_{{ four }} * share);
{% endfor %}{% endfor %}
    }
}
