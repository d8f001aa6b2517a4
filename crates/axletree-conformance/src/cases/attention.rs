//! Fused attention: long and masked caches, grouped heads, sinks, soft-capping and quantized caches.

use axletree_core::DType::{self, BF16, F16, F32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use axletree_core::Op;

use super::Cases;
use super::rows::Mask;
use crate::trial::Form::{self, Dense, Gapped, Permuted, Transposed};

#[derive(Clone, Copy)]
struct Attention {
    types: [DType; 2],
    /// Of a key, and of a value.
    widths: [usize; 2],
    tokens: usize,
    cells: usize,
    /// Of the queries, the cache and the mask.
    heads: [usize; 3],
    batches: [usize; 3],
    /// Of the queries, keys, values, mask and result.
    forms: [Form; 5],
    mask: Option<(Mask, DType)>,
    /// Whether each value is the start of its key.
    is_latent: bool,
    sinks: bool,
    softcap: f32,
    /// The size of the queries: at 6, a few keys get most of the weight.
    sharpness: f32,
}

/// As a transformer lays it out.
const USUAL: Attention = Attention {
    types: [F16; 2],
    widths: [64; 2],
    tokens: 5,
    cells: 83,
    heads: [6, 2, 1],
    batches: [1; 3],
    forms: [Permuted, Permuted, Permuted, Dense, Dense],
    mask: Some((Mask::Causal, F16)),
    is_latent: false,
    sinks: false,
    softcap: 0.0,
    sharpness: 6.0,
};

pub(super) fn add(cases: &mut Cases) {
    for dtype in [F16, Q8_0, F32, BF16] {
        let sizes = [(1, 1), (1, 37), (3, 37), (2, 256), (8, 64), (17, 17), (70, 131), (1, 2051), (5, 1100)];
        for (tokens, cells) in sizes {
            let name = format!("{dtype}/head_64/{tokens}_tokens/{cells}_cells");
            Attention { types: [dtype; 2], tokens, cells, ..USUAL }.add(cases, &name);
        }
    }
    Attention { tokens: 261, cells: 300, heads: [2, 1, 1], ..USUAL }.add(cases, "F16/long_prompt");
    Attention { tokens: 1, cells: 8200, heads: [2, 1, 1], sinks: true, ..USUAL }
        .add(cases, "F16/long_cache_with_sinks");
    for dtype in [F16, Q8_0, Q4_0] {
        let deep = Attention { types: [dtype; 2], tokens: 1, cells: 2100, heads: [8, 2, 8], ..USUAL };
        Attention { widths: [96; 2], mask: Some((Mask::Scattered, F32)), ..deep }
            .add(cases, &format!("{dtype}/deep_grouped_heads"));
        for queries in [11, 20, 40] {
            Attention { widths: [288, 256], cells: 530, heads: [queries, 1, 1], is_latent: true, ..deep }
                .add(cases, &format!("{dtype}/latent/{queries}_heads"));
        }
    }
    Attention { tokens: 0, ..USUAL }.add(cases, "F16/no_tokens");
    Attention { cells: 0, ..USUAL }.add(cases, "F16/no_cells");
    // Backends often have one kernel for a single token, and another for many.
    for tokens in [1, 35] {
        let usual = Attention { tokens, ..USUAL };
        for dtype in [F16, Q8_0] {
            features(cases, Attention { types: [dtype; 2], ..usual });
        }
        for types @ [k, v] in [[Q4_0; 2], [Q4_1; 2], [Q5_0; 2], [Q5_1; 2], [Q8_0, F16], [F16, Q8_0], [Q8_0, Q4_0]] {
            Attention { types, ..usual }.add(cases, &format!("{k}_keys_{v}_values/{tokens}"));
        }
        for widths @ [k, v] in [[1, 1], [40, 40], [67, 35], [80, 80]] {
            Attention { widths, ..usual }.add(cases, &format!("F16/widths_{k}_and_{v}/{tokens}"));
        }
        for forms in [[Transposed, Dense, Dense, Transposed, Transposed], [Dense, Dense, Transposed, Dense, Permuted]] {
            Attention { forms, ..usual }
                .add(cases, &format!("F16/{:?}_queries_{:?}_values/{tokens}", forms[0], forms[2]));
        }
    }
}

fn features(cases: &mut Cases, usual: Attention) {
    let mut add = |name: &str, case: Attention| case.add(cases, &format!("{}/{name}/{}", usual.types[0], usual.tokens));
    let scattered = Attention { mask: Some((Mask::Scattered, F16)), ..usual };
    for widths @ [k, v] in [[32, 32], [96, 96], [128, 128], [256, 256], [192, 128]] {
        add(&format!("widths_{k}_and_{v}"), Attention { widths, heads: [2, 1, 1], ..usual });
    }
    for [queries, groups] in [[1, 1], [3, 3], [4, 2], [7, 1], [8, 2], [20, 1]] {
        add(&format!("{queries}_heads_in_{groups}_groups"), Attention { heads: [queries, groups, 1], ..usual });
    }
    for mask in [Mask::Window, Mask::Prefix, Mask::Scattered] {
        add(&format!("{mask:?}_mask"), Attention { mask: Some((mask, F16)), cells: 600, heads: [2, 1, 1], ..usual });
    }
    add("no_mask", Attention { mask: None, ..usual });
    add("F32_mask", Attention { mask: Some((Mask::Scattered, F32)), ..usual });
    add("mask_for_each_head", Attention { heads: [6, 2, 6], ..scattered });
    add("mask_repeated_over_heads", Attention { heads: [6, 2, 2], ..scattered });
    add("batches", Attention { batches: [2, 2, 2], ..scattered });
    add("batches_sharing_a_cache", Attention { batches: [4, 2, 1], heads: [2, 1, 1], ..scattered });
    add("sinks", Attention { sinks: true, ..scattered });
    add("softcap", Attention { softcap: 2.5, ..scattered });
    add("softcap_and_sinks", Attention { softcap: 30.0, sinks: true, sharpness: 60.0, ..usual });
    add("huge_scores", Attention { sharpness: 400.0, ..usual });
    add("equal_scores", Attention { sharpness: 0.0, ..usual });
    add("Dense", Attention { forms: [Dense; 5], ..scattered });
    add("Gapped", Attention { forms: [Gapped; 5], ..scattered });
}

impl Attention {
    fn add(self, cases: &mut Cases, name: &str) {
        let Attention { types, widths, tokens, cells, heads, batches, forms, .. } = self;
        cases.trial(format!("attention/{name}"), move |t| {
            let mut inputs = vec![t.scaled(forms[0], F32, &[widths[0], tokens, heads[0], batches[0]], self.sharpness)];
            inputs.extend([0, 1].map(|i| t.random(forms[1 + i], types[i], &[widths[i], cells, heads[1], batches[1]])));
            if self.is_latent {
                inputs[2] = inputs[1];
                inputs[2].layout = inputs[1].layout.slice(0, 0..widths[1]).expect("values are no longer than keys");
            }
            let mask_shape = [cells, tokens.next_multiple_of(4), heads[2], batches[2]];
            inputs.extend(self.mask.map(|(mask, dtype)| mask.build(t, forms[3], dtype, mask_shape, tokens)));
            inputs.extend(self.sinks.then(|| t.values(Dense, F32, &[heads[0]], |head, _| 6.0 - 2.0 * head as f64)));
            let op = Op::Attention { scale: 1.0 / (widths[0] as f32).sqrt(), softcap: self.softcap };
            t.apply_as(forms[4], op, &inputs)
        });
    }
}
