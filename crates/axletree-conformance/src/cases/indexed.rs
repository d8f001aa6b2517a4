//! Ops whose data holds indices: row lookups, row writes and experts, with repeated and bad indices.

use axletree_core::DType::{self, F16, F32, I32, I64, Q4_0, Q8_0};
use axletree_core::{Op, Operand};

use super::{Cases, STRIDED, encodable_types, real_types, row_len};
use crate::trial::Form::{self, Dense, Gapped, Permuted, Weights};
use crate::trial::Trial;

pub(super) fn add(cases: &mut Cases) {
    get_rows(cases);
    set_rows(cases);
    experts(cases);
    bad_indices(cases);
}

fn get_rows(cases: &mut Cases) {
    for dtype in real_types() {
        for form in [Dense, Weights] {
            cases.trial(format!("get_rows/{dtype}/{form:?}"), move |t| {
                let ids = t.values(Dense, I32, &[41], |i, _| (i * 7 % 62) as f64);
                let table = t.random(form, dtype, &[row_len(dtype), 62]);
                t.apply(Op::GetRows, &[table, ids])
            });
        }
    }
    for (dtype, len) in [(F32, 1), (F32, 67), (F16, 67), (I32, 5), (I64, 5), (Q4_0, 64)] {
        for form in
            [Dense, Gapped, Permuted, Weights].into_iter().filter(|&form| form != Weights || !dtype.is_integer())
        {
            cases.trial(format!("get_rows/batched/{dtype}/{form:?}/{len}"), move |t| {
                let id_form = if form == Weights { Dense } else { form };
                let inputs = [t.random(form, dtype, &[len, 19, 3, 2]), t.ids(id_form, &[5, 3, 2], 19)];
                t.apply(Op::GetRows, &inputs)
            });
        }
    }
    for (form, count) in [(Dense, 0), (Dense, 1), (Dense, 700), (Gapped, 9), (Form::Transposed, 9)] {
        cases.trial(format!("get_rows/{count}_into_{form:?}"), move |t| {
            let inputs = [t.random(Weights, Q8_0, &[64, 300]), t.ids(Dense, &[count], 300)];
            t.apply_as(form, Op::GetRows, &inputs)
        });
    }
}

fn set_rows(cases: &mut Cases) {
    let distinct = |t: &mut Trial, form, dtype, dims: &[usize]| t.values(form, dtype, dims, |i, _| (i * 7 % 23) as f64);
    for dtype in encodable_types() {
        for (index_type, form) in [(I32, Dense), (I64, Dense), (I64, Gapped)] {
            cases.trial(format!("set_rows/{dtype}/{index_type}/{form:?}"), move |t| {
                let inputs = [t.random(form, F32, &[96, 9]), distinct(t, form, index_type, &[9])];
                let cache = t.random(form, dtype, &[96, 23]);
                t.apply_into(Op::SetRows, &inputs, cache)
            });
        }
        cases.trial(format!("set_rows/{dtype}/repeated_ids"), move |t| {
            let (inputs, cache) = ([t.floats(&[256, 300]), t.ids(Dense, &[300], 3)], t.random(Dense, dtype, &[256, 5]));
            t.apply_into(Op::SetRows, &inputs, cache)
        });
    }
    for (len, count) in [(1, 20), (67, 1), (67, 0)] {
        cases.trial(format!("set_rows/F16/{count}_rows_of_{len}"), move |t| {
            let inputs = [t.floats(&[len, count]), distinct(t, Dense, I64, &[count])];
            let cache = t.random(Dense, F16, &[len, 23]);
            t.apply_into(Op::SetRows, &inputs, cache)
        });
    }
    for ([a, b], form) in [[1, 1], [2, 1], [4, 2]].into_iter().zip(STRIDED).chain([([2, 2], Dense)]) {
        cases.trial(format!("set_rows/batched/{form:?}/ids_{a}x{b}"), move |t| {
            let inputs = [t.random(form, F32, &[35, 5, 4, 2]), distinct(t, Dense, I32, &[5, a, b])];
            let cache = t.random(form, F16, &[35, 23, 4, 2]);
            t.apply_into(Op::SetRows, &inputs, cache)
        });
    }
}

fn experts(cases: &mut Cases) {
    let mut product = |dtype: DType, form: Form, [rows, count]: [usize; 2], [shared, used, tokens]: [usize; 3]| {
        let name = format!("matmul_id/{dtype}/{form:?}/{rows}_rows/{used}_of_{count}/{shared}x{tokens}");
        cases.trial(name, move |t| {
            let (k, plain) = (row_len(dtype), if form == Weights { Dense } else { form });
            let w = t.random(form, dtype, &[k, rows, count]);
            let inputs = [w, t.random(plain, F32, &[k, shared, tokens]), t.ids(plain, &[used, tokens], count)];
            t.apply_as(plain, Op::MatMulId, &inputs)
        });
    };
    for dtype in real_types() {
        product(dtype, Weights, [62, 4], [1, 2, 1]);
        product(dtype, Weights, [32, 4], [2, 2, 19]);
        product(dtype, Dense, [37, 4], [1, 2, 5]);
    }
    for dtype in [F16, Q4_0] {
        product(dtype, Gapped, [37, 4], [3, 3, 5]);
        product(dtype, Weights, [70, 3], [1, 2, 150]);
        product(dtype, Weights, [5, 130], [8, 8, 3]);
        product(dtype, Weights, [16, 1], [1, 1, 2]);
        product(dtype, Weights, [16, 4], [1, 2, 0]);
    }
    for (dtype, tokens) in [(F16, 1), (F16, 40), (Q4_0, 1), (Q4_0, 40)] {
        cases.trial(format!("matmul_id/{dtype}/skipped_slots/{tokens}"), move |t| {
            let ids = t.values(Dense, I32, &[2, tokens], |i, _| (i % 5) as f64 - 1.0);
            let inputs = [t.random(Weights, dtype, &[96, 37, 4]), t.floats(&[96, 1, tokens]), ids];
            t.apply(Op::MatMulId, &inputs)
        });
    }
    cases.trial("add_id/skipped_slots", |t| {
        let ids = t.values(Dense, I32, &[2, 4], |i, _| (i % 5) as f64 - 1.0);
        let inputs = [t.floats(&[67, 2, 4]), t.floats(&[67, 4]), ids];
        t.apply(Op::AddId, &inputs)
    });
    for (form, in_place) in [(Dense, false), (Dense, true), (Gapped, false), (Gapped, true), (Form::Transposed, false)]
    {
        cases.trial(format!("add_id/{form:?}{}", if in_place { "/in_place" } else { "" }), move |t| {
            let inputs = [t.random(form, F32, &[67, 3, 9]), t.random(form, F32, &[67, 8]), t.ids(form, &[3, 9], 8)];
            let output = if in_place { inputs[0] } else { t.blank(Dense, F32, &[67, 3, 9]) };
            t.apply_into(Op::AddId, &inputs, output)
        });
    }
}

/// Each must end in a `BadIndex` error that harms nothing else.
fn bad_indices(cases: &mut Cases) {
    const COUNT: usize = 19;
    fn ids(t: &mut Trial, dtype: DType, dims: &[usize], bad: f64) -> Operand {
        let last = dims.iter().product::<usize>() - 1;
        t.values(Dense, dtype, dims, |i, _| if i == last { bad } else { (i % COUNT) as f64 })
    }
    for bad in [COUNT as f64, -1.0, i32::MAX.into(), i32::MIN.into()] {
        // An expert id of -1 has a meaning.
        let bad_expert = if bad == -1.0 { -2.0 } else { bad };
        for (dtype, form) in [(F32, Dense), (Q8_0, Weights)] {
            cases.trial(format!("bad_index/get_rows/{dtype}/{bad}"), move |t| {
                let inputs = [t.random(form, dtype, &[64, COUNT]), ids(t, I32, &[5], bad)];
                t.apply(Op::GetRows, &inputs)
            });
            for tokens in [1, 40] {
                cases.trial(format!("bad_index/matmul_id/{dtype}/{tokens}_tokens/{bad_expert}"), move |t| {
                    let w = t.random(form, dtype, &[64, 16, COUNT]);
                    let inputs = [w, t.floats(&[64, 1, tokens]), ids(t, I32, &[2, tokens], bad_expert)];
                    t.apply(Op::MatMulId, &inputs)
                });
            }
        }
        cases.trial(format!("bad_index/add_id/{bad_expert}"), move |t| {
            let inputs = [t.floats(&[64, 2, 3]), t.floats(&[64, COUNT]), ids(t, I32, &[2, 3], bad_expert)];
            t.apply(Op::AddId, &inputs)
        });
    }
    // The last is in range if its high half is ignored.
    for (dtype, bad) in [(I32, COUNT as f64), (I32, -1.0), (I64, COUNT as f64), (I64, -1.0), (I64, 4_294_967_297.0)] {
        cases.trial(format!("bad_index/set_rows/{dtype}/{bad}"), move |t| {
            let (inputs, cache) = ([t.floats(&[64, 5]), ids(t, dtype, &[5], bad)], t.random(Dense, F16, &[64, COUNT]));
            t.apply_into(Op::SetRows, &inputs, cache)
        });
    }
}
