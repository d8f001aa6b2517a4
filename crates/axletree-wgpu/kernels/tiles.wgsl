// Tiles without matrix hardware. A group of 256 decodes 32 columns at a time into its own memory, and each worker sums
// 4 rows for every sixteenth token.

// The weights' rows, then the tokens.
var<workgroup> staged: array<vec4f, (64 + TOKENS) * 8>;

// Neighbouring rows keep the same columns in different banks.
fn slot_of(row: u32, four: u32) -> u32 {
    return 8 * row + (four ^ (row % 8));
}

fn work(group: u32) {
    if !find_tile(group) {
        return;
    }
    let staged_row = worker / 2;
    let source = select(token_at(staged_row % 64), weights_at(staged_row), staged_row < 64);
    let own = vec2u(worker % 16, worker / 16);
    var sums = mat4x4f();
    for (var first = 0u; first < depth; first += 2) {
        let index = first + worker % 2;
        var run = mat4x4f();
        if index < depth && staged_row < 64 {
            run = w_run(source, index);
        } else if index < depth && staged_row < 64 + token_count {
            run = x_run(source, index);
        }
        workgroupBarrier();
        if staged_row < 64 + TOKENS {
{% for i in range(4) %}
            staged[slot_of(staged_row, worker % 2 * 4 + {{ i }})] = run[{{ i }}];
{% endfor %}
        }
        workgroupBarrier();
        for (var k = 0u; k < 8; k++) {
            let at = slot_of(own.x, k);
            let w = mat4x4f(staged[at], staged[at + 16 * 8], staged[at + 32 * 8], staged[at + 48 * 8]);
{% for i in range(tokens // 16) %}
            sums[{{ i }}] += staged[slot_of(own.y, k) + {{ 64 + 16 * i }} * 8] * w;
{% endfor %}
        }
    }
    var results = sums;
    for (var i = 0u; i < TOKENS / 4; i++) {
        finish(own.x + 16 * (i % 4), own.y + 16 * (i / 4), results[i / 4][i % 4]);
    }
}
