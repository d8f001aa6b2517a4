//! A model spread over several devices gives the same answers, and fails cleanly.

use axletree::llm::{ModelFile, ModelOptions, Placement, SplitMode};
use axletree::{DType, Result};
use axletree_conformance::{Fault, Simulator};

use crate::support::gguf::Gguf;
use crate::support::{assert_close, fixtures, gpu, gpus, logits, open, options, registry, tokens, try_logits};

fn spread(gpus: &[Simulator], file: &ModelFile, options: &ModelOptions) -> Result<Vec<f32>> {
    try_logits(&Placement::new(&registry(gpus), file, options)?.load()?)
}

fn by_layer() -> ModelOptions {
    options().context_len(16).tensor_split([1.0, 1.0, 1.0]).strict(true)
}

fn by_row(shares: &[f32]) -> ModelOptions {
    by_layer().split_mode(SplitMode::Row).tensor_split(shares.to_vec())
}

#[test]
fn smollm2_is_the_same_on_the_cpu_by_layer_and_by_row() {
    let Some(folder) = fixtures() else { return };
    let file = ModelFile::open(folder.join("smollm2.gguf")).unwrap();
    let expected = logits(&file);
    for (options, shares) in [(by_layer(), [0.33, 0.33, 0.33]), (by_row(&[0.6, 0.4]), [0.6, 0.4, 0.0])] {
        let gpus = gpus([gpu(), gpu(), gpu()]);
        // F16 operands round by 2⁻¹¹ each, in 211 products one after another.
        assert_close(&spread(&gpus, &file, &options).unwrap(), &expected, 211f32.sqrt() / 2048.0);
        let all: u64 = gpus.iter().map(Simulator::peak_bytes).sum();
        for (gpu, share) in gpus.iter().zip(shares) {
            let actual = gpu.peak_bytes() as f64 / all as f64;
            assert!((actual - share).abs() < 0.04, "{actual} of the bytes, not {share}");
        }
    }
}

#[test]
fn a_row_split_with_a_zero_share_equals_one_device() {
    let (gpus, file) = (gpus([gpu(), gpu(), gpu()]), ModelFile::random("tiny", DType::Q4_K).unwrap());
    let split = spread(&gpus, &file, &by_row(&[2.0, 0.0, 1.0]).main_gpu(2)).unwrap();
    assert!(gpus[0].peak_bytes() > 0 && gpus[1].peak_bytes() == 0 && gpus[2].peak_bytes() > 0);
    assert_eq!(split, spread(&gpus, &file, &options().context_len(16)).unwrap());
    let with_override = by_row(&[1.0, 1.0]).override_tensor("ffn_up", "Sim1").override_tensor("ffn_gate", "Sim0");
    assert_eq!(split, spread(&gpus, &file, &with_override).unwrap());
}

#[test]
fn a_rotated_kv_cache_works_by_layer_and_by_row() {
    let file = ModelFile::random("tiny", DType::F32).unwrap();
    let rotated = |options: ModelOptions| {
        spread(&gpus([gpu(), gpu(), gpu()]), &file, &options.cache_types(DType::Q8_0, DType::Q8_0)).unwrap()
    };
    let on_one_device = rotated(options().context_len(16).strict(true));
    assert_close(&on_one_device, &logits(&file), 0.04);
    assert!(rotated(by_layer()) == on_one_device && rotated(by_row(&[1.0, 1.0])) == on_one_device);
}

#[test]
fn each_failure_in_turn_is_an_error_that_leaks_nothing_and_spoils_nothing() {
    let (file, _folder) = open(&Gguf::tiny());
    let file = file.unwrap();
    for options in [by_layer().tensor_split([1.0, 1.0]), by_row(&[1.0, 1.0])] {
        let gpus = gpus([gpu().scratch(1000), gpu().pinned(false)]);
        let expected = spread(&gpus, &file, &options).unwrap();
        for (gpu, fault) in
            gpus.iter().flat_map(|gpu| [Fault::Allocation, Fault::Copy, Fault::Run].map(|fault| (gpu, fault)))
        {
            let mut failures = 0;
            for nth in 0.. {
                gpu.fail(fault, nth);
                let outcome = spread(&gpus, &file, &options);
                let has_fired = !gpu.heal();
                assert!(gpus.iter().all(|gpu| gpu.used_bytes() == 0), "{fault:?} {nth} leaked");
                match outcome {
                    // Only pinned memory can be done without.
                    Ok(logits) => {
                        assert!(logits == expected && (!has_fired || fault == Fault::Allocation), "{fault:?} {nth}")
                    }
                    Err(_) => failures += 1,
                }
                if !has_fired {
                    break;
                }
            }
            assert!(failures > 0, "{fault:?} never failed on {:?}", gpu.device());
        }
    }
}

#[test]
fn a_context_goes_on_after_a_failed_run() {
    let (file, _folder) = open(&Gguf::tiny());
    let file = file.unwrap();
    for options in [by_layer().tensor_split([1.0, 1.0]), by_row(&[1.0, 1.0])] {
        let gpus = gpus([gpu(), gpu()]);
        let model = Placement::new(&registry(&gpus), &file, &options.batch_len(5)).unwrap().load().unwrap();
        let (expected, mut context) = (try_logits(&model).unwrap(), model.context().unwrap());
        for (gpu, fault) in gpus.iter().flat_map(|gpu| [(gpu, Fault::Copy), (gpu, Fault::Run)]) {
            for nth in 0.. {
                context.truncate(0);
                gpu.fail(fault, nth);
                let failed = context.eval(&[9; 12]).is_err();
                assert_eq!(failed, !gpu.heal(), "{fault:?} {nth}");
                if !failed {
                    break;
                }
                assert!(expected.starts_with(context.eval(&tokens(12)).unwrap()), "{fault:?} {nth}");
            }
        }
    }
}
