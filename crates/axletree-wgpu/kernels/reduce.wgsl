// Reductions over a group, whatever the width of its subgroups. Every worker must call them, and gets the result.

var<workgroup> partial: array<vec4f, WORKERS>;

{% for name, across, both in [("sum", "subgroupAdd", "a + b"), ("max", "subgroupMax", "max(a, b)")] %}
fn {{ name }}_of_two(a: vec4f, b: vec4f) -> vec4f {
    return {{ both }};
}

fn group_{{ name }}(value: vec4f) -> vec4f {
{% if subgroups %}
    var result = {{ across }}(value);
    if subgroup_count > 1 {
        workgroupBarrier();
        if lane == 0 {
            partial[subgroup] = result;
        }
        workgroupBarrier();
        result = partial[0];
        for (var i = 1u; i < subgroup_count; i++) {
            result = {{ name }}_of_two(result, partial[i]);
        }
    }
    return result;
{% else %}
    workgroupBarrier();
    partial[worker] = value;
    workgroupBarrier();
    for (var reach = WORKERS / 2; reach > 0; reach /= 2) {
        if worker < reach {
            partial[worker] = {{ name }}_of_two(partial[worker], partial[worker + reach]);
        }
        workgroupBarrier();
    }
    return partial[0];
{% endif %}
}
{% endfor %}

// The sum over each team of `size` neighbouring workers, a power of two.
fn team_sum(value: vec4f, size: u32) -> vec4f {
    var sum = value;
{% if subgroups %}
    let width = min(size, WORKERS / subgroup_count);
    for (var reach = 1u; reach < width; reach *= 2) {
        sum += subgroupShuffleXor(sum, reach);
    }
{% else %}
    let width = 1u;
{% endif %}
    if width < size {
        workgroupBarrier();
        partial[worker] = sum;
        workgroupBarrier();
        sum = vec4f();
        for (var member = 0u; member < size; member += width) {
            sum += partial[(worker & ~(size - 1)) + member];
        }
    }
    return sum;
}
