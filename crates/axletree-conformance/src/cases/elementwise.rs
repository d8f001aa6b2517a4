//! Ops that work value by value: arithmetic, activations, gates and copies.

use axletree_core::DType::{self, F16, F32, I32, I64};
use axletree_core::description::samples;
use axletree_core::{Op, Operand};

use super::{AWKWARD, Cases, FLOATS, SHAPES, STRIDED, encodable_types, named, real_types, row_len};
use crate::trial::Form::{self, Dense, Gapped};
use crate::trial::{Trial, view};

/// Where `exp` overflows, `tanh` saturates and F16 runs out.
const EXTREMES: [f64; 13] = [0.0, 1e-30, 1e-6, 0.5, 7.0, 11.0, 20.0, 45.0, 87.0, 89.0, 200.0, 7e4, 1e12];

pub(super) fn add(cases: &mut Cases) {
    let ops = || samples().into_iter().map(|sample| sample.op);
    for op in ops().filter(|op| matches!(op, Op::Binary(_))) {
        common(cases, op.name(), op, 2);
        broadcasts(cases, op);
    }
    ops().filter(|op| matches!(op, Op::Unary(_))).for_each(|op| common(cases, op.name(), op, 1));
    for op in ops() {
        let Op::Glu(kind) = op else { continue };
        let name = format!("glu/{kind:?}");
        let name = name.split(' ').next().unwrap_or_default();
        common(cases, name, op, 2);
        cases.trial(format!("{name}/halves_of_one_tensor"), move |t| {
            let both = t.scaled(Dense, F32, &[2 * 72, 5], 4.0);
            t.apply(Op::Glu(kind), &[0..72, 72..144].map(|half| view(both, |both| both.slice(0, half))))
        });
    }
    common(cases, "copy", Op::Copy, 1);
    copies(cases);
}

/// Values of both signs that stay clear of zero, so that they can divide.
fn operand(t: &mut Trial, form: Form, dtype: DType, shape: [usize; 4]) -> Operand {
    t.values(form, dtype, &shape, |_, rng| f64::from(rng.i32(1000..1 << 16)) / if rng.bool() { 16e3 } else { -16e3 })
}

fn common(cases: &mut Cases, name: &str, op: Op, count: usize) {
    let inputs = move |t: &mut Trial, form, dtype, shape| -> Vec<Operand> {
        (0..count).map(|_| operand(t, form, dtype, shape)).collect()
    };
    let dense = SHAPES.map(|shape| (F32, Dense, shape)).into_iter();
    let others = FLOATS[1..].iter().map(|&dtype| (dtype, Dense, AWKWARD));
    for (dtype, form, shape) in dense.chain(others).chain(STRIDED.map(|form| (F32, form, AWKWARD))) {
        cases.trial(format!("{name}/{dtype}/{form:?}/{}", named(shape)), move |t| {
            let inputs = inputs(t, form, dtype, shape);
            t.apply(op, &inputs)
        });
    }
    for form in STRIDED {
        cases.trial(format!("{name}/into_{form:?}"), move |t| {
            let inputs = inputs(t, Dense, F32, AWKWARD);
            t.apply_as(form, op, &inputs)
        });
    }
    for (form, input) in [Dense, Gapped].into_iter().flat_map(|form| (0..count).map(move |input| (form, input))) {
        cases.trial(format!("{name}/in_place/{form:?}/input_{input}"), move |t| {
            let inputs = inputs(t, form, F32, [1027, 9, 1, 1]);
            t.apply_into(op, &inputs, inputs[input])
        });
    }
    for (from, to) in [(F32, F16), (F16, F32)] {
        cases.trial(format!("{name}/{from}_into_{to}"), move |t| {
            let (inputs, output) = (inputs(t, Dense, from, AWKWARD), t.blank(Dense, to, &AWKWARD));
            t.apply_into(op, &inputs, output)
        });
    }
    cases.trial(format!("{name}/extremes"), move |t| {
        let shape = [2 * EXTREMES.len(), 3, 1, 1];
        let signed = |i: usize| EXTREMES[i / 2 % EXTREMES.len()] * if i.is_multiple_of(2) { 1.0 } else { -1.0 };
        let inputs = [t.values(Dense, F32, &shape, |i, _| signed(i)), operand(t, Dense, F32, shape)];
        t.apply(op, &inputs[..count])
    });
}

fn broadcasts(cases: &mut Cases, op: Op) {
    const WHOLE: [usize; 4] = [70, 6, 4, 2];
    let name = op.name();
    for small in [[1; 4], [70, 1, 1, 1], [1, 6, 1, 1], [1, 6, 4, 2], [70, 1, 4, 1], [35, 3, 2, 1], [2, 2, 1, 2]] {
        for form in [Dense, Gapped] {
            cases.trial(format!("{name}/broadcast/{form:?}/{}", named(small)), move |t| {
                let inputs = [operand(t, form, F32, WHOLE), operand(t, form, F32, small)];
                t.apply(op, &inputs)
            });
        }
    }
    for (a, b) in [(F32, F16), (F16, F32)] {
        cases.trial(format!("{name}/{a}_with_{b}"), move |t| {
            let inputs = [operand(t, Dense, a, WHOLE), operand(t, Dense, b, [70, 1, 1, 1])];
            t.apply(op, &inputs)
        });
    }
    cases.trial(format!("{name}/with_itself_in_place"), move |t| {
        let x = operand(t, Dense, F32, WHOLE);
        t.apply_into(op, &[x, x], x)
    });
    cases.trial(format!("{name}/zero_stride"), move |t| {
        let (x, row) = (operand(t, Dense, F32, WHOLE), operand(t, Dense, F32, [70, 1, 1, 1]));
        let repeated = view(row, |row| axletree_core::Layout::strided(F32, WHOLE, [4, 0, 0, 0], row.offset()));
        t.apply(op, &[repeated, x])
    });
}

fn copies(cases: &mut Cases) {
    let mut convert = |from: DType, to: DType, form: Form| {
        cases.trial(format!("copy/{from}_to_{to}/{form:?}"), move |t| {
            let shape = [row_len(from).max(row_len(to)), 5, 3, 2];
            let (x, output) = (t.random(form, from, &shape), t.blank(form, to, &shape));
            t.apply_into(Op::Copy, &[x], output)
        });
    };
    for form in [Dense, Gapped] {
        real_types().for_each(|dtype| convert(dtype, F32, form));
        encodable_types().filter(|&dtype| dtype != F32).for_each(|dtype| convert(F32, dtype, form));
        [F16, DType::BF16, DType::Q8_0, DType::Q4_K, I32, I64].into_iter().for_each(|same| convert(same, same, form));
        convert(F16, DType::BF16, form);
        convert(DType::BF16, F16, form);
        convert(F16, DType::Q8_0, form);
        convert(DType::Q4_0, F16, form);
    }
    for (dtype, from, to) in [F32, F16, I32].into_iter().flat_map(|dtype| STRIDED.map(|form| (dtype, form, Gapped))) {
        cases.trial(format!("copy/reshaped/{dtype}/{from:?}"), move |t| {
            let (x, output) = (t.random(from, dtype, &[6, 35, 2, 3]), t.blank(to, dtype, &[21, 4, 15]));
            t.apply_into(Op::Copy, &[x], output)
        });
    }
    cases.trial("copy/reshaped/F32_to_Q8_0", |t| {
        let (x, output) = (t.random(Gapped, F32, &[24, 8]), t.blank(Dense, DType::Q8_0, &[64, 3]));
        t.apply_into(Op::Copy, &[x], output)
    });
    for to in [F16, DType::BF16] {
        cases.trial(format!("copy/F32_to_{to}/ties_and_limits"), move |t| {
            let limits = [f64::NEG_INFINITY, f64::INFINITY, 65504.0, -65519.0, 1e-7, -6e-5, 0.0, 2e-8];
            let x = t.values(Dense, F32, &[4104], |i, _| *limits.get(i).unwrap_or(&(1.0 + i as f64 / 4096.0)));
            let output = t.blank(Dense, to, &[4104]);
            t.apply_into(Op::Copy, &[x], output)
        });
    }
}
