// Checks indices that come from a tensor's data.

{% if slot.ids %}
const NO_EXPERT = 0xffffffffu;
const ELSEWHERE = 0xffffffffu;

fn id_at(index: vec4u) -> u32 {
    let at = ids_at(index);
{% if slot.ids.type == "I64" %}
    return select(ELSEWHERE, ids_word(at), ids_word(at + 4) == 0);
{% else %}
    return ids_word(at);
{% endif %}
}

// A table too large for one binding is visited in windows. This one has `len` of its `p.id_count` entries, from
// `p.first_id`. The result is the id's place in the window, if it has one.
fn place_of(id: u32, len: u32) -> u32 {
    if id >= p.id_count {
        status_put_word(p.status.start, 1);
    }
    return select(ELSEWHERE, id - p.first_id, id - p.first_id < len);
}
{% endif %}
