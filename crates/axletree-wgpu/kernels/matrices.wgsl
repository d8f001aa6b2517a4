// Products for many tokens, on cooperative (simdgroup) matrices of `side` F16 values a side with F32 sums. Each of four
// subgroups takes a quarter of a tile.

{% set parts = range(32 // side) %}
{% set matrix = "coop_mat" ~ side ~ "x" ~ side %}
const SIDE = {{ side }}u;
const PITCH = 40u;
const LARGEST_HALF = 65504.0;

var<workgroup> w_staged: array<f16, 64 * PITCH>;
var<workgroup> x_staged: array<f16, 64 * PITCH>;
var<workgroup> results: array<f32, 64 * 64>;
// The largest magnitude in each token's even runs and in its odd ones.
var<workgroup> peaks: array<f32, 128>;
var<workgroup> gains: array<f32, 64>;

fn stage(corner: vec4u, first: u32, job: u32) {
    let rows = tile_rows(corner, job / 2);
    let index = first + job % 2;
    var w = mat4x4f();
    var x = mat4x4f();
    if 16 * index < p.x.shape.x {
        w = w_run(rows.x, index);
        x = x_run(rows.y, index);
    }
    let peak = max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
    peaks[job] = max(peaks[job], max(max(peak.x, peak.y), max(peak.z, peak.w)));
    x *= gains[job / 2];
    let at = job / 2 * PITCH + job % 2 * 16;
{% for i in range(16) %}
    w_staged[at + {{ i }}] = f16(w[{{ i // 4 }}][{{ i % 4 }}]);
    x_staged[at + {{ i }}] = f16(x[{{ i // 4 }}][{{ i % 4 }}]);
{% endfor %}
}

fn multiply(corner: vec4u) {
    // The sums start from zeros in memory, as Metal does not say what an empty matrix holds.
    for (var i = worker; i < SIDE * SIDE; i += WORKERS) {
        results[i] = 0;
    }
    workgroupBarrier();
    let zeros = coopLoadT<{{ matrix }}<f32, C>>(&results[0], SIDE);
{% for t in parts %}{% for r in parts %}
    var sum{{ t }}{{ r }} = zeros;
{% endfor %}{% endfor %}
    // If the driver chose narrow subgroups, the spare ones repeat the work: matrices allow no branch on the subgroup.
    let own = 32 * vec2u(subgroup % 2, subgroup / 2 % 2);
    for (var first = 0u; 16 * first < p.x.shape.x; first += 2) {
        workgroupBarrier();
        for (var job = worker; job < 128; job += WORKERS) {
            stage(corner, first, job);
        }
        workgroupBarrier();
        for (var k = 0u; k < min(32, p.x.shape.x - 16 * first); k += SIDE) {
{% for i in parts %}
            let w{{ i }} = coopLoad<{{ matrix }}<f16, B>>(&w_staged[(own.x + {{ i }} * SIDE) * PITCH + k], PITCH);
            let x{{ i }} = coopLoadT<{{ matrix }}<f16, A>>(&x_staged[(own.y + {{ i }} * SIDE) * PITCH + k], PITCH);
{% endfor %}
{% for t in parts %}{% for r in parts %}
            sum{{ t }}{{ r }} = coopMultiplyAdd(x{{ t }}, w{{ r }}, sum{{ t }}{{ r }});
{% endfor %}{% endfor %}
        }
    }
    workgroupBarrier();
{% for t in parts %}{% for r in parts %}
    coopStoreT(sum{{ t }}{{ r }}, &results[(own.y + {{ t }} * SIDE) * 64 + own.x + {{ r }} * SIDE], 64u);
{% endfor %}{% endfor %}
    workgroupBarrier();
}

fn work(group: u32) {
    let corner = tile_corner(group);
    for (var token = worker; token < 64; token += WORKERS) {
        gains[token] = 1;
        peaks[2 * token] = 0;
        peaks[2 * token + 1] = 0;
    }
    // The rare tile with a token beyond F16's range is done again, with that token scaled down.
    for (var attempt = 0u; attempt < 2; attempt++) {
        multiply(corner);
        var loudest = 0.0;
        for (var token = worker; token < 64; token += WORKERS) {
            let peak = max(peaks[2 * token], peaks[2 * token + 1]);
            gains[token] = select(1, LARGEST_HALF / 2 / peak, peak > LARGEST_HALF);
            loudest = max(loudest, peak);
        }
        if group_max(vec4f(loudest)).x <= LARGEST_HALF {
            break;
        }
    }
    workgroupBarrier();
    for (var i = worker; i < 64 * 64; i += WORKERS) {
        finish(corner + vec4u(i % 64, i / 64, 0, 0), results[i] / gains[i / 64]);
    }
}
