// Products for many tokens. A group of 256 decodes 32 columns of a tile at a time into its own memory, and each worker
// sums 4 rows for 4 tokens.

// One more than a row's vectors, so that neighbouring rows lie in different banks.
const PITCH = 9u;
// The weights' rows, then the tokens.
var<workgroup> staged: array<vec4f, 128 * PITCH>;

fn work(group: u32) {
    let corner = tile_corner(group);
    let rows = tile_rows(corner, worker / 2 % 64);
    let own = vec2u(worker % 16, worker / 16);
    var sums = mat4x4f();
    for (var first = 0u; 16 * first < p.x.shape.x; first += 2) {
        let index = first + worker % 2;
        var run = mat4x4f();
        if 16 * index < p.x.shape.x {
            if worker < 128 {
                run = w_run(rows.x, index);
            } else {
                run = x_run(rows.y, index);
            }
        }
        workgroupBarrier();
{% for i in range(4) %}
        staged[worker / 2 * PITCH + worker % 2 * 4 + {{ i }}] = run[{{ i }}];
{% endfor %}
        workgroupBarrier();
        for (var k = 0u; k < 8; k++) {
            let at = own.x * PITCH + k;
            let w = mat4x4f(staged[at], staged[at + 16 * PITCH], staged[at + 32 * PITCH], staged[at + 48 * PITCH]);
{% for i in range(4) %}
            sums[{{ i }}] += staged[(own.y + {{ 64 + 16 * i }}) * PITCH + k] * w;
{% endfor %}
        }
    }
    var results = sums;
    for (var i = 0u; i < 16; i++) {
        finish(corner + vec4u(own + 16 * vec2u(i % 4, i / 4), 0, 0), results[i / 4][i % 4]);
    }
}
