//! Decoding and encoding against ggml's `gguf` Python package, bit for bit.
//!
//! `AXLETREE_TEST_PYTHON` names a Python that has the package.

use std::{env, fs, path::Path, process::Command};

use axletree_quant::{DType, can_decode, can_encode, decode, encode, fill_random};
use tempfile::TempDir;

/// Runs the package over the files that `write_inputs` makes, or reports a skip.
fn ask_oracle(write_inputs: impl FnOnce(&Path)) -> Option<TempDir> {
    let Some(python) = env::var_os("AXLETREE_TEST_PYTHON") else {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_TEST_PYTHON to a Python that has the gguf package");
        eprintln!("skipped: AXLETREE_TEST_PYTHON does not name a Python that has the gguf package");
        return None;
    };
    let folder = TempDir::new().unwrap();
    write_inputs(folder.path());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gguf_oracle.py");
    assert!(Command::new(python).arg(script).arg(folder.path()).status().unwrap().success());
    Some(folder)
}

fn types(keep: fn(DType) -> bool) -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(move |&dtype| keep(dtype))
}

/// The package has no decoder for Q1_0, Q2_0 and F8_E4M3, which have known answers in `properties.rs` instead.
fn both_decode(dtype: DType) -> bool {
    can_decode(dtype) && !matches!(dtype, DType::Q1_0 | DType::Q2_0 | DType::F8_E4M3)
}

/// Sane blocks, then arbitrary bytes: enough to reach every grid point, and subnormal, infinite and NaN scales.
fn blocks(dtype: DType) -> Vec<u8> {
    let mut bytes = vec![0; 4096 * dtype.block_bytes()];
    let (sane, arbitrary) = bytes.split_at_mut(512 * dtype.block_bytes());
    fill_random(dtype, 1, 1.0, sane).unwrap();
    fastrand::Rng::with_seed(2).fill(arbitrary);
    bytes
}

/// Blocks of many magnitudes, of exact ties, with equal extremes of both signs, constant and zero.
fn values() -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut values = vec![0.0; 32];
    for block in 0..6000 {
        let magnitude = 2f32.powi(rng.i32(-24..12));
        let steps = [8, 15, 16, 31, 127][block % 5];
        let start = values.len();
        values.extend((0..32).map(|_| match block % 3 {
            0 => magnitude * (rng.f32() - 0.5),
            1 => magnitude * rng.i32(-2 * steps..=2 * steps) as f32 / 2.0,
            _ => magnitude * rng.i32(0..=2 * steps) as f32 / 2.0,
        }));
        if block % 3 != 0 {
            values[start + rng.usize(..32)] = magnitude * steps as f32;
        }
    }
    values.extend([-1.5; 32]);
    values
}

#[test]
fn every_type_the_package_decodes_is_decoded_identically() {
    let write = |folder: &Path| {
        for dtype in types(both_decode) {
            fs::write(folder.join(format!("{dtype}.blocks")), blocks(dtype)).unwrap();
        }
    };
    let Some(folder) = ask_oracle(write) else { return };

    let ours: Vec<_> =
        types(both_decode).map(|t| format!("{t} {} {} {}", t.ggml_id(), t.block_len(), t.block_bytes())).collect();
    for line in fs::read_to_string(folder.path().join("types.txt")).unwrap().lines() {
        assert!(ours.iter().any(|our_line| our_line == line), "the table lacks `{line}`");
    }
    for dtype in types(both_decode) {
        let expected = fs::read(folder.path().join(format!("{dtype}.decoded"))).unwrap();
        let mut values = vec![0.0; expected.len() / 4];
        decode(dtype, &blocks(dtype), &mut values).unwrap();
        for (i, (ours, theirs)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            let theirs = f32::from_le_bytes(*theirs);
            let same = ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan();
            assert!(same, "{dtype} value {i}: {ours} should be {theirs}");
        }
    }
}

/// The package cannot encode IQ4_NL.
fn both_encode(dtype: DType) -> bool {
    can_encode(dtype) && dtype != DType::IQ4_NL
}

#[test]
fn encoding_equals_the_package() {
    let values = values();
    let write = |folder: &Path| {
        for dtype in types(both_encode) {
            fs::write(folder.join(format!("{dtype}.values")), bytemuck::cast_slice(&values)).unwrap();
        }
    };
    let Some(folder) = ask_oracle(write) else { return };

    for dtype in types(both_encode) {
        let expected = fs::read(folder.path().join(format!("{dtype}.encoded"))).unwrap();
        let mut bytes = vec![0xaa; expected.len()];
        encode(dtype, &values, &mut bytes).unwrap();
        let size = dtype.block_bytes();
        for (i, (ours, theirs)) in bytes.chunks(size).zip(expected.chunks(size)).enumerate() {
            assert_eq!(ours, theirs, "{dtype} block {i}");
        }
    }
}
