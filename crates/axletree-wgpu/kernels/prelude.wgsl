// What every kernel starts with. A kernel defines `work(group)`, which each worker of each group runs.

{% if matrices %}
enable f16;
enable wgpu_cooperative_matrix;

// A product of matrices is `M` by `K` times `K` by `N`, whatever size their types are spelled with.
{% set M, N, K = matrices.shape %}
{% set square = "coop_mat" ~ matrices.side ~ "x" ~ matrices.side %}
alias Left = {{ square }}<f16, A>;
alias Right = {{ square }}<f16, B>;
alias Sums = {{ square }}<f32, C>;
const LARGEST_HALF = 65504.0;
{% endif %}

const WORKERS = {{ workers }}u;
const FOUR = vec4u(0, 1, 2, 3);

// Strides and addresses are bytes within a binding. The first stride is from block to block.
struct View { shape: vec4u, strides: vec4u, start: u32 }

struct Parameters {
{% for s in slots %}
    {{ s.name }}: View,
{% endfor %}
{% for number in numbers %}
    {{ number.name }}: {{ number.type }},
{% endfor %}
    // A long launch is dispatched in parts.
    first_group: u32,
    groups: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;

var<private> worker: u32;
{% if subgroups %}
var<private> lane: u32;
var<private> subgroup: u32;
var<private> subgroup_count: u32;
{% endif %}

@compute @workgroup_size(WORKERS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) local: u32,
{% if subgroups %}
    @builtin(subgroup_invocation_id) own_lane: u32,
    @builtin(subgroup_id) own_subgroup: u32,
    @builtin(num_subgroups) count: u32,
{% endif %}
) {
    worker = local;
{% if subgroups %}
    lane = own_lane;
    subgroup = own_subgroup;
    subgroup_count = count;
{% endif %}
    let group = id.y * grid.x + id.x;
    if group < p.groups {
        work(p.first_group + group);
    }
}

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1) / size;
}

fn value_count(shape: vec4u) -> u32 {
    return shape.x * shape.y * shape.z * shape.w;
}

fn unflatten(flat: u32, shape: vec4u) -> vec4u {
    // Contiguous tensors arrive as one row, and need no division.
    if flat < shape.x {
        return vec4u(flat, 0, 0, 0);
    }
    let row = flat / shape.x;
    let matrix = row / shape.y;
    return vec4u(flat - row * shape.x, row - matrix * shape.y, matrix % shape.z, matrix / shape.z);
}

// The index in a tensor of this shape that broadcasts.
fn repeated(index: vec4u, shape: vec4u) -> vec4u {
    // Division is slow, and most dimensions are either whole or 1.
    let near = select(index, vec4u(), shape == vec4u(1));
    if all(near < shape) {
        return near;
    }
    return near % shape;
}

// The index of a row's first value.
fn row_index(row: u32, shape: vec4u) -> vec4u {
    return unflatten(row, vec4u(1, shape.yzw));
}
