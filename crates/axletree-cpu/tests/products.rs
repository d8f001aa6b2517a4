//! What the conformance suite cannot ask of every backend's matrix products, on every tier that this CPU runs.

use axletree_core::{DType, Device, Layout, Node, Op, Operand, Program, Registry, RunOptions, Tensor};
use axletree_cpu::CpuBackend;

const COLUMNS: usize = 512;
const ROWS: usize = 32;

fn devices() -> impl Iterator<Item = (&'static str, Device)> {
    CpuBackend::tiers()
        .into_iter()
        .map(|tier| (tier, Registry::new().with(CpuBackend::with_tier(tier)).best().unwrap()))
}

fn real_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_integer())
}

/// Each token's results.
fn multiply(device: &Device, matrix: Layout, bytes: &[u8], x: &[f32]) -> Vec<Vec<f32>> {
    let floats = |len: usize| Layout::new(DType::F32, &[len, x.len() / COLUMNS]).unwrap();
    let tensors = [matrix, floats(COLUMNS), floats(ROWS)].map(|layout| device.buffer_type().tensor(layout).unwrap());
    tensors[0].write(bytes).unwrap();
    tensors[1].write(x).unwrap();
    let operand = |buffer: usize| Operand { buffer, layout: *tensors[buffer].layout() };
    let node = Node::new(Op::MatMul, vec![operand(0), operand(1)], operand(2)).unwrap();
    let program = Program::new(tensors.iter().map(Tensor::buffer).cloned().collect(), vec![node]).unwrap();
    let stream = device.stream().unwrap();
    stream.run(&stream.compile(&program).unwrap(), &RunOptions::new().threads(1)).unwrap().wait().unwrap();
    tensors[2].to_vec().unwrap().chunks(ROWS).map(<[f32]>::to_vec).collect()
}

#[test]
fn a_nan_among_the_activations_reaches_all_of_its_token_and_no_other() {
    for ((tier, device), dtype) in devices().flat_map(|device| real_types().map(move |dtype| (device.clone(), dtype))) {
        let matrix = Layout::weights(dtype, &[COLUMNS, ROWS]).unwrap();
        let mut bytes = vec![0; matrix.size()];
        axletree_quant::fill_random(dtype, 1, 1.0, &mut bytes).unwrap();
        for (tokens, column) in [(1, 0), (1, 300), (3, 31), (9, 5), (9, 273), (9, COLUMNS - 1)] {
            let mut x: Vec<f32> = (0..tokens * COLUMNS).map(|index| (index % 23) as f32 - 11.0).collect();
            x[tokens / 2 * COLUMNS + column] = f32::NAN;
            for (token, results) in multiply(&device, matrix, &bytes, &x).into_iter().enumerate() {
                let is_right = results.iter().all(|result| result.is_nan() == (token == tokens / 2));
                assert!(is_right, "{tier}, {dtype}, column {column}, token {token} of {tokens}: {results:?}");
            }
        }
    }
}

#[test]
fn every_eight_bit_float_keeps_its_value() {
    for ((tier, device), tokens) in devices().flat_map(|device| [(device.clone(), 1), (device, 9)]) {
        for first in (0..=u8::MAX).step_by(ROWS) {
            let (codes, mut bytes): (Vec<u8>, _) = ((first..=u8::MAX).take(ROWS).collect(), vec![0; COLUMNS * ROWS]);
            codes.iter().enumerate().for_each(|(row, &code)| bytes[row * COLUMNS + row] = code);
            let mut values = [0.0; ROWS];
            axletree_quant::decode(DType::F8_E4M3, &codes, &mut values).unwrap();
            let matrix = Layout::weights(DType::F8_E4M3, &[COLUMNS, ROWS]).unwrap();
            for (ours, value) in multiply(&device, matrix, &bytes, &vec![1.0; tokens * COLUMNS])[0].iter().zip(values) {
                assert!(*ours == value || ours.is_nan() && value.is_nan(), "{tier}: {ours} should be {value}");
            }
        }
    }
}

#[test]
fn repacking_adds_at_most_a_twentieth() {
    for ((tier, device), dtype) in devices().flat_map(|device| real_types().map(move |dtype| (device.clone(), dtype))) {
        for rows in 1..700 {
            let matrix = Layout::weights(dtype, &[COLUMNS, rows, 3]).unwrap();
            assert!(20 * device.buffer_type().padded_size(&matrix) <= 21 * matrix.size(), "{tier}: {matrix}");
        }
    }
}
