// Tiles on cooperative (simdgroup) matrices of F16 values with F32 sums. Each of four subgroups takes a quarter of a
// tile. If the driver chose narrow subgroups, the spare ones only help to stage.

{% set down, across = tokens // 2 // M, 32 // N %}
{% set at_once = 256 // (M * N) %}
const PITCH = 40u;

var<workgroup> w_staged: array<f16, 64 * PITCH>;
var<workgroup> x_staged: array<f16, TOKENS * PITCH>;
// Each subgroup hands over 256 of its sums at a time.
var<workgroup> results: array<f32, 4 * 256>;
// The bits of each token's largest magnitude, if that is beyond F16, and last the largest of them.
var<workgroup> peaks: array<atomic<u32>, TOKENS + 1>;

// What scales a token into F16's range.
fn gain_of(token: u32) -> f32 {
    let peak = bitcast<f32>(atomicLoad(&peaks[token]));
    return select(1, LARGEST_HALF / 2 / peak, peak > LARGEST_HALF);
}

// In a group of 256, half stage the weights and half the tokens.
fn token_job() -> u32 {
    return WORKERS - 1 - worker;
}

fn stage(sources: vec2u, gain: f32, first: u32) {
    if worker < 128 {
        var w = mat4x4f();
        if first + worker % 2 < depth {
            w = w_run(sources.x, first + worker % 2);
        }
{% for i in range(16) %}
        w_staged[worker / 2 * PITCH + worker % 2 * 16 + {{ i }}] = f16(w[{{ i // 4 }}][{{ i % 4 }}]);
{% endfor %}
    }
    let job = token_job();
    if job < 2 * TOKENS {
        var x = mat4x4f();
        if first + job % 2 < depth && job / 2 < token_count {
            x = x_run(sources.y, first + job % 2);
        }
        let peak = peak_of(x);
        if peak > LARGEST_HALF {
            atomicMax(&peaks[job / 2], bitcast<u32>(peak));
            atomicMax(&peaks[TOKENS], bitcast<u32>(peak));
        }
{% for i in range(16) %}
        x_staged[job / 2 * PITCH + job % 2 * 16 + {{ i }}] = f16(gain * x[{{ i // 4 }}][{{ i % 4 }}]);
{% endfor %}
    }
}

// The first row and token of a subgroup's quarter.
fn quarter(index: u32) -> vec2u {
    return vec2u(index % 2 * 32, index / 2 % 2 * (TOKENS / 2));
}

// Stores the matrices that the subgroups have handed over, from their number `first`.
fn collect(first: u32) {
    for (var i = worker; i < 4 * 256; i += WORKERS) {
        let matrix = first + i % 256 / {{ M * N }};
        let within = vec2u(matrix % {{ across }} * {{ N }} + i % {{ N }}, matrix / {{ across }} * {{ M }} + i / {{ N }} % {{ M }});
        let at = quarter(i / 256) + within;
        finish(at.x, at.y, results[i] / gain_of(at.y));
    }
}

fn work(group: u32) {
    if find_tile(group) {
        multiply();
    }
}

fn multiply() {
    // The sums start from zeros in memory, as Metal does not say what an empty matrix holds.
    for (var i = worker; i < 256; i += WORKERS) {
        results[i] = 0;
        if i <= TOKENS {
            atomicStore(&peaks[i], 0u);
        }
    }
    let sources = vec2u(weights_at(worker / 2), token_at(token_job() / 2));
    let own = quarter(subgroup);
    let has_work = subgroup < 4 && own.y < token_count;
    workgroupBarrier();
    let zeros = coopLoadT<Sums>(&results[0], {{ N }}u);
{% for i in range(down * across) %}
    var sum{{ i }} = zeros;
{% endfor %}
    // The rare tile with a token beyond F16's range is done again, with that token scaled down.
    for (var attempts = 1u; ; attempts++) {
        let gain = gain_of(min(token_job() / 2, TOKENS - 1));
        for (var first = 0u; first < depth; first += 2) {
            workgroupBarrier();
            stage(sources, gain, first);
            workgroupBarrier();
            for (var k = 0u; k < select(0u, 32, has_work); k += {{ K }}) {
{% for r in range(across) %}
                let w{{ r }} = coopLoad<Right>(&w_staged[(own.x + {{ r * N }}) * PITCH + k], PITCH);
{% endfor %}
{% for t in range(down) %}
                let x{{ t }} = coopLoadT<Left>(&x_staged[(own.y + {{ t * M }}) * PITCH + k], PITCH);
{% for r in range(across) %}
                sum{{ t * across + r }} = coopMultiplyAdd(x{{ t }}, w{{ r }}, sum{{ t * across + r }});
{% endfor %}
{% endfor %}
            }
        }
        if attempts == 2 || atomicLoad(&peaks[TOKENS]) == 0 {
            break;
        }
{% for i in range(down * across) %}
        sum{{ i }} = zeros;
{% endfor %}
    }
    for (var first = 0u; first < {{ down * across }}; first += {{ at_once }}) {
        workgroupBarrier();
{% for first in range(0, down * across, at_once) %}
        if has_work && first == {{ first }} {
{% for i in range(at_once) %}
            coopStoreT(sum{{ first + i }}, &results[256 * subgroup + {{ i * M * N }}], {{ N }}u);
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        collect(first);
    }
}
