//! What holds for every type, without an outside oracle.

use axletree_quant::{DType, can_decode, can_encode, decode, encode, fill_random};

const LEN: usize = 16 * 1024;

fn random(dtype: DType, seed: u64, magnitude: f32) -> Vec<u8> {
    let mut bytes = vec![0; dtype.row_bytes(LEN).unwrap()];
    fill_random(dtype, seed, magnitude, &mut bytes).unwrap();
    bytes
}

fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    decode(dtype, bytes, &mut values).unwrap();
    values
}

/// Encodes to an odd address and decodes from there.
fn round_trip(dtype: DType, values: &[f32]) -> Vec<f32> {
    let mut bytes = vec![0; 1 + dtype.row_bytes(values.len()).unwrap()];
    encode(dtype, values, &mut bytes[1..]).unwrap();
    decoded(dtype, &bytes[1..])
}

#[test]
fn random_blocks_are_seeded_and_of_the_asked_size() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| can_decode(dtype)) {
        assert_eq!(random(dtype, 1, 1.0), random(dtype, 1, 1.0));
        assert_ne!(random(dtype, 1, 1.0), random(dtype, 2, 1.0));
        for magnitude in [0.01, 1.0, 100.0] {
            let values = decoded(dtype, &random(dtype, 3, magnitude));
            assert!(values.iter().all(|value| value.abs() <= 2.0 * magnitude), "{dtype} at {magnitude}");
            assert!(values.iter().any(|value| value.abs() >= 0.5 * magnitude), "{dtype} at {magnitude}");
            assert!((values.iter().sum::<f32>() / LEN as f32).abs() < 0.1 * magnitude, "{dtype} is not centred");
        }
    }
}

#[test]
fn a_round_trip_at_an_odd_address_stays_within_a_step() {
    let values = decoded(DType::F32, &random(DType::F32, 4, 1.0));
    let steps = [
        (DType::F32, 0.0),
        (DType::F16, 1.0 / 4096.0),
        (DType::BF16, 1.0 / 512.0),
        (DType::Q8_0, 1.0 / 127.0),
        (DType::Q5_0, 1.01 / 16.0),
        (DType::Q5_1, 2.0 / 31.0),
        (DType::Q4_0, 1.01 / 8.0),
        (DType::Q4_1, 2.0 / 15.0),
        (DType::IQ4_NL, 24.0 / 127.0),
    ];
    assert_eq!(steps.len(), DType::ALL.iter().filter(|&&dtype| can_encode(dtype)).count());
    for (dtype, step) in steps {
        let values = &values[..LEN - dtype.block_len()];
        assert!(round_trip(dtype, values).iter().zip(values).all(|(a, b)| (a - b).abs() <= step), "{dtype}");
    }
}

#[test]
fn values_that_are_not_finite_stay_visible_and_tiny_ones_vanish() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| can_encode(dtype)) {
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut values = [1.0; 32];
            values[7] = bad;
            assert!(!round_trip(dtype, &values)[7].is_finite(), "{dtype} hid {bad}");
        }
        assert!(round_trip(dtype, &[1e-42; 32]).iter().all(|value| value.abs() < 1e-40), "{dtype}");
    }
}

#[test]
fn one_and_two_bit_codes_run_from_the_low_bits_up() {
    let mut block = [0; 18];
    block[..4].copy_from_slice(&[0x00, 0x38, 0b1110_0100, 0b0000_0001]);
    assert_eq!(decoded(DType::Q1_0, &block)[..10], [-0.5, -0.5, 0.5, -0.5, -0.5, 0.5, 0.5, 0.5, 0.5, -0.5]);
    assert_eq!(decoded(DType::Q2_0, &block)[..6], [-0.5, 0.0, 0.5, 1.0, 0.0, -0.5]);
}

#[test]
fn eight_bit_floats_have_subnormals_and_nans_but_no_infinity() {
    let values = decoded(DType::F8_E4M3, &[0x00, 0x01, 0x08, 0x38, 0xbc, 0x78, 0x7e, 0xfe, 0x7f, 0xff]);
    assert_eq!(values[..8], [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, -1.5, 256.0, 448.0, -448.0]);
    assert!(values[8..].iter().all(|value| value.is_nan()));
}

#[test]
fn bad_requests_are_refused() {
    for (result, cause) in [
        (decode(DType::Q4_0, &[0; 18], &mut [0.0; 31]), "32 values in 18 bytes"),
        (encode(DType::Q8_0, &[0.0; 32], &mut [0; 68]), "32 values and 68 bytes"),
        (fill_random(DType::Q8_0, 0, 1.0, &mut [0; 35]), "and 35 bytes"),
        (encode(DType::Q4_K, &[0.0; 256], &mut [0; 144]), "Q4_K can be decoded but not encoded"),
        (decode(DType::I32, &[0; 4], &mut [0.0]), "I32 holds whole numbers"),
        (fill_random(DType::I64, 0, 1.0, &mut [0; 8]), "I64 holds whole numbers"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    decode(DType::Q6_K, &[], &mut []).unwrap();
}
