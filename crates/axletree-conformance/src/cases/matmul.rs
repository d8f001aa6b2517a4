//! Matrix products: every type, shapes across the edges of tiles and cache blocks, and values that saturate.

use axletree_core::DType::{self, BF16, F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};
use axletree_core::Op;

use super::{Cases, STRIDED, real_types, row_len};
use crate::reference::view::{decode, encode};
use crate::trial::Form::{self, Dense, Gapped, Permuted, Transposed, Weights};
use crate::trial::Trial;

pub(super) fn add(cases: &mut Cases) {
    for dtype in real_types() {
        let (k, block) = (row_len(dtype), dtype.block_len());
        for form in [Weights, Dense] {
            for tokens in [1, 2, 3, 5, 8, 17, 70] {
                product(cases, dtype, form, [k, 37, tokens]);
            }
            product(cases, dtype, form, [block, 1, 1]);
            product(cases, dtype, form, [768, 128, 1]);
            saturating(cases, dtype, form);
        }
        // Backends may leave a matrix as it lies where padding its rows would cost much, as with 37 but not 62.
        for tokens in [1, 3, 9] {
            product(cases, dtype, Weights, [k, 62, tokens]);
        }
        for shape in [[2304, 21, 2], [2304, 21, 10]] {
            product(cases, dtype, Dense, shape);
        }
        for shape in [[k, 67, 261], [256, 64, 4], [256, 48, 16], [256, 96, 32], [2304, 31, 1], [2304, 31, 13]] {
            product(cases, dtype, Weights, shape);
        }
        activations(cases, dtype);
    }
    for dtype in [F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K] {
        let k = row_len(dtype);
        for shape in [[8448, 35, 1], [8448, 35, 27], [256, 1031, 1], [256, 1031, 35], [256, 19, 530]] {
            product(cases, dtype, Weights, shape);
        }
        for shape in [[k, 0, 3], [k, 5, 0], [0, 5, 3]] {
            product(cases, dtype, Weights, shape);
            product(cases, dtype, Dense, shape);
        }
        layouts(cases, dtype);
    }
    for dtype in [F32, F16, BF16, DType::F8_E4M3] {
        let shapes = [[3, 5, 2], [67, 37, 1], [67, 37, 19], [67, 62, 1], [70, 62, 19]];
        for (form, shape) in shapes.into_iter().flat_map(|shape| [(Weights, shape), (Dense, shape)]) {
            product(cases, dtype, form, shape);
        }
    }
}

fn product(cases: &mut Cases, dtype: DType, form: Form, [k, m, n]: [usize; 3]) {
    cases.trial(format!("matmul/{dtype}/{form:?}/{k}x{m}x{n}"), move |t| {
        let inputs = [t.random(form, dtype, &[k, m]), t.floats(&[k, n])];
        t.apply(Op::MatMul, &inputs)
    });
}

fn layouts(cases: &mut Cases, dtype: DType) {
    let k = row_len(dtype);
    for tokens in [1, 19] {
        for (form, [a, b]) in [Weights, Dense].into_iter().flat_map(|form| [[1, 1], [2, 1], [6, 2]].map(|n| (form, n)))
        {
            cases.trial(format!("matmul/{dtype}/{form:?}/batched/{a}x{b}_for_6x2/{tokens}"), move |t| {
                let inputs = [t.random(form, dtype, &[k, 31, a, b]), t.floats(&[k, tokens, 6, 2])];
                t.apply(Op::MatMul, &inputs)
            });
        }
        let strided_w = STRIDED.into_iter().filter(|&form| form != Transposed || dtype.is_float());
        let strided_w = strided_w.map(|form| [form, Dense, Dense]);
        let others = STRIDED.into_iter().flat_map(|form| [[Weights, form, Dense], [Weights, Dense, form]]);
        for [w, x, output] in strided_w.chain(others).chain([[Permuted, Permuted, Gapped]]) {
            cases.trial(format!("matmul/{dtype}/{w:?}/by_{x:?}_into_{output:?}/{tokens}"), move |t| {
                let inputs = [t.random(w, dtype, &[k, 21, 2]), t.random(x, F32, &[k, tokens, 4])];
                t.apply_as(output, Op::MatMul, &inputs)
            });
        }
        for x_type in [F16, BF16] {
            cases.trial(format!("matmul/{dtype}/Weights/by_{x_type}/{tokens}"), move |t| {
                let inputs = [t.random(Weights, dtype, &[k, 21]), t.random(Dense, x_type, &[k, tokens])];
                t.apply(Op::MatMul, &inputs)
            });
        }
    }
}

/// Blocks whose codes and group scales are all at one end of their range.
fn extreme_blocks(t: &mut Trial, dtype: DType) -> Vec<Vec<u8>> {
    if dtype.is_float() {
        return [1.0, -1.0].map(|value| encode(dtype, &[value])).into();
    }
    if dtype == DType::F8_E4M3 {
        return vec![vec![0x7e], vec![0xfe], vec![0x01]];
    }
    // The scales' bytes are found by trial: they alone follow the magnitude.
    let seed = t.rng.u64(..);
    let [sane, other] =
        [1.0, 77.7].map(|magnitude| Trial::new(seed, 8).random_bytes(dtype, dtype.block_len(), magnitude));
    let with =
        |byte: u8| sane.iter().zip(&other).map(|(&sane, &other)| if sane == other { byte } else { sane }).collect();
    let blocks: [Vec<u8>; 6] = [0x00, 0xff, 0x7f, 0x80, 0x77, 0x81].map(with);
    blocks.into_iter().filter(|block| decode(dtype, block).iter().all(|value| value.abs() < 100.0)).collect()
}

/// Every product has one sign and the largest size, which overflows 16-bit partial sums.
fn saturating(cases: &mut Cases, dtype: DType, form: Form) {
    const K: usize = 1024;
    for tokens in [1, 18] {
        cases.trial(format!("matmul/{dtype}/{form:?}/saturating/{tokens}"), move |t| {
            let blocks = extreme_blocks(t, dtype);
            let rows: Vec<_> =
                blocks.iter().cycle().take(18).map(|block| block.repeat(K / dtype.block_len())).collect();
            let w = t.packed(form, dtype, &[K, rows.len()], &rows.concat());
            // Tokens are all high, all low, or alternate by value or by pair.
            let negative = |i: usize| [0, 1, i % 2, i / 2 % 2][i / K % 4] == 1;
            let x = t.values(Dense, F32, &[K, tokens], |i, _| if negative(i) { -127.0 } else { 127.0 });
            t.apply(Op::MatMul, &[w, x])
        });
    }
}

fn activations(cases: &mut Cases, dtype: DType) {
    for tokens in [1, 18] {
        // Rounding in blocks that are too long would lose the small values, which alone meet non-zero weights.
        cases.trial(format!("matmul/{dtype}/Weights/outliers/{tokens}"), move |t| {
            let (k, loud) = (512, dtype.block_len().max(32));
            let mut w = t.random_bytes(dtype, k * 19, 1.0);
            let [row, silent] = [k, loud].map(|len| len / dtype.block_len() * dtype.block_bytes());
            w.chunks_mut(row).for_each(|row| row[..silent].fill(0));
            let w = t.packed(Weights, dtype, &[k, 19], &w);
            let size = |i: usize| if i % k < loud { 1.0 } else { 1e-3 };
            let x = t.values(Dense, F32, &[k, tokens], |i, rng| size(i) * f64::from(rng.i16(..)) / 99.0);
            t.apply(Op::MatMul, &[w, x])
        });
    }
    // The results of the loudest tokens are beyond F16, and a silent token has no scale to divide by.
    cases.trial(format!("matmul/{dtype}/Weights/loud_and_silent_tokens"), move |t| {
        let size = |i: usize| [0.0, 1e-7, 1e-3, 0.05][i / 256 % 4];
        let x = t.values(Dense, F32, &[256, 18], |i, rng| size(i) * f64::from(rng.i16(..)));
        let w = t.scaled(Weights, dtype, &[256, 19], 30.0);
        t.apply(Op::MatMul, &[w, x])
    });
}
