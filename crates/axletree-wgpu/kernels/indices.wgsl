// Checks indices that come from a tensor's data.

const NO_EXPERT = 0xffffffffu;
const ELSEWHERE = 0xffffffffu;

{% for s in slots if s.name[:3] == "ids" %}
{% set n = s.name %}
fn id{{ n[3:] }}_at(index: vec4u) -> u32 {
    let at = {{ n }}_at(index);
{% if s.type == "I64" %}
    return select(ELSEWHERE, {{ n }}_word(at), {{ n }}_word(at + 4) == 0);
{% else %}
    return {{ n }}_word(at);
{% endif %}
}
{% endfor %}

{% if slot.status %}
// Tells the host if it is not.
fn is_in_range(id: u32, count: u32) -> bool {
    if id >= count {
        status_put_word(p.status.start, 1);
    }
    return id < count;
}
{% endif %}

{% if slot.ids %}
// A table too large for one binding is visited in windows. This one has `len` of its `p.id_count` entries, from
// `p.first_id`. The result is the id's place in the window, if it has one.
fn place_of(id: u32, len: u32) -> u32 {
    return select(ELSEWHERE, id - p.first_id, is_in_range(id, p.id_count) && id - p.first_id < len);
}
{% endif %}
