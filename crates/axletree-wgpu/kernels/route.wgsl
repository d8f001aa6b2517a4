// One group sorts the rows of an expert product by expert, into the lists that tiling.wgsl reads. Rows with no expert
// get lists too, after the others, so that their results are zeroed.

const TOKENS = {{ tokens }}u;
const BUCKETS = {{ most_experts + 1 }}u;

var<workgroup> counts: array<atomic<u32>, BUCKETS>;
// Where each expert's next row goes, counting through all lists.
var<workgroup> cursors: array<atomic<u32>, BUCKETS>;

fn bucket_of(row: u32) -> u32 {
    let id = id_at(unflatten(row, p.ids.shape));
    if id == NO_EXPERT {
        return p.experts;
    }
    return place_of(id, p.experts);
}

fn put(list: u32, entry: u32, word: u32) {
    lists_put_word(lists_at(vec4u(entry, list, 0, 0)), word);
}

fn work(group: u32) {
    let rows = value_count(p.ids.shape);
    for (var bucket = worker; bucket <= p.experts; bucket += WORKERS) {
        atomicStore(&counts[bucket], 0u);
    }
    workgroupBarrier();
    for (var row = worker; row < rows; row += WORKERS) {
        let bucket = bucket_of(row);
        if bucket != ELSEWHERE {
            atomicAdd(&counts[bucket], 1u);
        }
    }
    workgroupBarrier();
    for (var bucket = worker; bucket <= p.experts; bucket += WORKERS) {
        var list = 0u;
        for (var earlier = 0u; earlier < bucket; earlier++) {
            list += div_ceil(atomicLoad(&counts[earlier]), TOKENS);
        }
        atomicStore(&cursors[bucket], list * TOKENS);
        var left = atomicLoad(&counts[bucket]);
        // The last bucket also marks the spare lists as empty.
        for (; left > 0 || (bucket == p.experts && list < p.lists.shape.y); list++) {
            put(list, TOKENS, min(left, TOKENS));
            put(list, TOKENS + 1, select(bucket, NO_EXPERT, bucket == p.experts));
            left -= min(left, TOKENS);
        }
    }
    workgroupBarrier();
    for (var row = worker; row < rows; row += WORKERS) {
        let bucket = bucket_of(row);
        if bucket != ELSEWHERE {
            let place = atomicAdd(&cursors[bucket], 1u);
            put(place / TOKENS, place % TOKENS, row);
        }
    }
}
