//! Ops that work row by row: norms, rotation, softmax, sorting, sums and padding.

use axletree_core::DType::{self, F16, F32, I32};
use axletree_core::{Op, Operand, Rope};

use super::{AWKWARD, Cases, SHAPES, STRIDED, named};
use crate::trial::Form::{self, Dense, Gapped};
use crate::trial::Trial;

pub(super) fn add(cases: &mut Cases) {
    for op in [Op::RmsNorm { eps: 1e-5 }, Op::LayerNorm { eps: 1e-5 }] {
        common(cases, op.name(), op, true);
        // At the small end, `eps` decides the result.
        for magnitude in [0.0, 1e-3, 1e-20, 1e15] {
            cases.trial(format!("{}/magnitude_{magnitude:e}", op.name()), move |t| {
                let x = t.scaled(Dense, F32, &[200, 3], magnitude);
                t.apply(op, &[x])
            });
        }
        cases.trial(format!("{}/far_from_zero", op.name()), move |t| {
            let x = t.values(Dense, F32, &[200, 3], |_, rng| 300.0 + f64::from(rng.i32(-1000..1000)) / 1e3);
            t.apply(op, &[x])
        });
    }
    common(cases, "sum_rows", Op::SumRows, false);
    common(cases, "pad/after", Op::Pad { before: [0; 4], after: [5, 2, 0, 0] }, false);
    common(cases, "pad/around", Op::Pad { before: [3, 1, 0, 1], after: [2, 0, 1, 0] }, false);
    for (name, descending) in [("argsort/ascending", false), ("argsort/descending", true)] {
        common(cases, name, Op::ArgSort { descending }, false);
        cases.trial(format!("{name}/ties"), move |t| {
            let levels = [f64::NEG_INFINITY, -2.0, 0.0, 0.5, 3.0, f64::INFINITY];
            let x = t.values(Dense, F32, &[130, 3], |_, rng| levels[rng.u8(..6) as usize]);
            t.apply(Op::ArgSort { descending }, &[x])
        });
    }
    softmax(cases);
    rope(cases);
}

fn common(cases: &mut Cases, name: &str, op: Op, may_overwrite: bool) {
    for (form, shape) in SHAPES.map(|shape| (Dense, shape)).into_iter().chain(STRIDED.map(|form| (form, AWKWARD))) {
        cases.trial(format!("{name}/{form:?}/{}", named(shape)), move |t| {
            let x = t.scaled(form, F32, &shape, 4.0);
            t.apply(op, &[x])
        });
    }
    for form in STRIDED {
        cases.trial(format!("{name}/into_{form:?}"), move |t| {
            let x = t.floats(&AWKWARD);
            t.apply_as(form, op, &[x])
        });
    }
    for form in [Dense, Gapped].into_iter().filter(|_| may_overwrite) {
        cases.trial(format!("{name}/in_place/{form:?}"), move |t| {
            let x = t.random(form, F32, &[1027, 9]);
            t.apply_into(op, &[x], x)
        });
    }
}

/// Which keys a query may see.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mask {
    /// The queries are the last of the keys, and each sees those up to itself.
    Causal,
    /// Causal, but only the latest few.
    Window,
    /// Causal in the first third of the cache; the rest is unused.
    Prefix,
    /// Finite biases with holes, and nothing at all for the second query.
    Scattered,
}

impl Mask {
    /// A mask of `shape` for `queries` queries, which may have more rows than that.
    pub(super) fn build(self, t: &mut Trial, form: Form, dtype: DType, shape: [usize; 4], queries: usize) -> Operand {
        let [keys, rows, ..] = shape;
        t.values(form, dtype, &shape, |i, rng| {
            let (key, query) = (i % keys, i / keys % rows);
            let own = (if matches!(self, Mask::Prefix) { keys / 3 } else { keys } + query).saturating_sub(queries);
            let (visible, bias) = match self {
                Mask::Causal | Mask::Prefix => (key <= own, 0.0),
                Mask::Window => (key <= own && own - key < 20, 0.0),
                Mask::Scattered => (query != 1 && rng.u8(..4) > 0, f64::from(rng.i8(..)) / 64.0),
            };
            if visible { bias } else { f64::NEG_INFINITY }
        })
    }
}

fn softmax(cases: &mut Cases) {
    let op = Op::SoftMax { scale: 0.7 };
    common(cases, "softmax", op, true);
    cases.trial("softmax/huge_logits", move |t| {
        let x = t.values(Dense, F32, &[67, 4], |i, rng| [-3e3, -150.0, 150.0, 3e3][i / 67] + f64::from(rng.i8(..)));
        t.apply(op, &[x])
    });
    let masks = [(Mask::Causal, [67, 5, 1, 1]), (Mask::Scattered, [67, 8, 1, 1]), (Mask::Scattered, [67, 5, 2, 2])];
    for (dtype, (mask, shape)) in [F16, F32].into_iter().flat_map(|dtype| masks.map(|mask| (dtype, mask))) {
        for (form, count, name) in [(Dense, 2, "mask"), (Gapped, 2, "gapped_mask"), (Dense, 3, "sinks")] {
            cases.trial(format!("softmax/{name}/{dtype}/{mask:?}/{}", named(shape)), move |t| {
                let x = t.scaled(Dense, F32, &[67, 5, 4, 2], 4.0);
                let inputs = [x, mask.build(t, form, dtype, shape, 5), t.scaled(Dense, F32, &[4], 6.0)];
                t.apply(op, &inputs[..count])
            });
        }
    }
}

fn rope(cases: &mut Cases) {
    let positions = |t: &mut Trial, form, count: usize| {
        t.values(form, I32, &[count], |i, rng| [0, 1, -3, 100_000].get(i).copied().unwrap_or(rng.i32(0..4096)).into())
    };
    for (name, halves) in [("rope/pairs", false), ("rope/halves", true)] {
        let plain = move |dims| Rope::new(dims, halves, 10_000.0);
        let shapes = [[64, 3, 5, 2], [128, 9, 70, 1], [2, 1, 1, 1], [86, 2, 3, 1], [64, 3, 0, 1]];
        let dense = shapes.map(|shape| (F32, Dense, shape));
        let others = STRIDED.map(|form| (F32, form, shapes[0])).into_iter().chain([(F16, Dense, shapes[0])]);
        for (dtype, form, shape) in dense.into_iter().chain(others) {
            cases.trial(format!("{name}/{dtype}/{form:?}/{}", named(shape)), move |t| {
                let inputs = [t.random(form, dtype, &shape), positions(t, form, shape[2])];
                t.apply(Op::Rope(plain(shape[0] as u32)), &inputs)
            });
        }
        let yarn = Rope { scale: 0.25, magnitude: 1.139, extrapolation: 1.0, ramp: [7.0, 22.0], ..plain(80) };
        let variants = [
            ("partial", Rope { magnitude: 1.25, ..plain(22) }, 2),
            ("linear", Rope { scale: 0.125, base: 1e6, ..plain(80) }, 2),
            ("yarn", yarn, 2),
            ("factors", plain(80), 3),
            ("partial_with_factors", plain(32), 3),
        ];
        for (variant, rope, count) in variants {
            for in_place in [false, true] {
                cases.trial(format!("{name}/{variant}{}", if in_place { "/in_place" } else { "" }), move |t| {
                    let factors = t.values(Dense, F32, &[40], |i, _| 1.0 + i as f64 / 5.0);
                    let inputs = [t.floats(&[80, 3, 9]), positions(t, Dense, 9), factors];
                    let output = if in_place { inputs[0] } else { t.blank(Dense, F32, &[80, 3, 9]) };
                    t.apply_into(Op::Rope(rope), &inputs[..count], output)
                });
            }
        }
        for (dtype, form) in [(F16, Dense), (F32, Gapped)] {
            cases.trial(format!("{name}/into_{form:?}_{dtype}"), move |t| {
                let (inputs, output) =
                    ([t.floats(&shapes[0]), positions(t, Dense, 5)], t.blank(form, dtype, &shapes[0]));
                t.apply_into(Op::Rope(plain(48)), &inputs, output)
            });
        }
    }
}
