//! Language models against the CPU backend.

use std::sync::atomic::Ordering::Relaxed;

use axletree_core::{DType, ErrorKind, Registry};
use axletree_llm::{Context, ModelFile, ModelOptions, Placement, SplitMode};

use super::{Disguise, assert_mentions, context, dispatches, in_child, name, on_device, plain, registry, tools};
use crate::settings::Settings;

const LAYERS: usize = 4;

fn on(devices: &[&str]) -> ModelOptions {
    ModelOptions::default().context_len(64).batch_len(64).threads(1).devices(devices.iter().copied())
}

fn two_devices(settings: Settings) -> Registry {
    registry(Settings { virtual_devices: Some(2), ..settings })
}

fn place(registry: &Registry, dtype: DType, options: &ModelOptions) -> Placement {
    Placement::new(registry, &ModelFile::random("tiny", dtype).unwrap(), options).unwrap()
}

fn start(registry: &Registry, dtype: DType, options: &ModelOptions) -> Context {
    place(registry, dtype, options).load().unwrap().context().unwrap()
}

/// Each backend rounds activations its own way: to 8 bits, to 11, or not at all.
#[track_caller]
fn assert_like_cpu(registry: &Registry, dtype: DType, options: &ModelOptions) {
    let mut contexts = [options, &on(&["CPU"])].map(|options| start(registry, dtype, options));
    for len in [35, 3, 1, 1] {
        let tokens: Vec<u32> = (len..2 * len).map(|index| index * 37 % 512).collect();
        let [ours, theirs] = contexts.each_mut().map(|context| context.eval(&tokens).unwrap());
        let (error, size) =
            ours.iter().zip(theirs).fold((0f32, 0f32), |(error, size), (a, b)| (error.hypot(a - b), size.hypot(*b)));
        assert!(error < size * if dtype.is_float() { 0.003 } else { 0.05 }, "{dtype}, {len} tokens: {error} of {size}");
    }
}

#[test]
fn every_placement_gives_the_cpus_logits() {
    on_device(|| {
        let [first, second] = [name(0), name(1)];
        for unified in [false, true] {
            let registry = two_devices(Disguise { unified: Some(unified), ..Disguise::default() }.settings());
            assert!(place(&registry, DType::Q4_K, &on(&[&first])).fallbacks().is_empty());
            assert_like_cpu(&registry, DType::Q4_K, &on(&[&first]).cache_types(DType::Q8_0, DType::Q8_0));
            for dtype in [DType::F16, DType::Q8_0, DType::Q4_K] {
                assert_like_cpu(&registry, dtype, &on(&[&first]).gpu_layers(LAYERS / 2));
            }
            for mode in [SplitMode::Layer, SplitMode::Row] {
                assert_like_cpu(&registry, DType::F16, &on(&[&first, &second]).split_mode(mode));
            }
        }
    });
}

#[test]
fn a_model_larger_than_a_buffer_runs_and_a_tensor_larger_than_one_goes_to_the_cpu() {
    on_device(|| {
        let registry = registry(
            Disguise { max_buffer: Some(256 << 10), max_binding: Some(64 << 10), ..Disguise::default() }.settings(),
        );
        let options = on(&[&name(0)]);
        assert_mentions(
            place(&registry, DType::F32, &options).notices().concat(),
            &["kept on the CPU", "ffn_gate.weight", "largest buffer"],
        );
        assert_like_cpu(&registry, DType::F32, &options);
    });
}

#[test]
fn a_token_takes_seven_dispatches_a_layer_and_the_memory_that_was_planned() {
    on_device(|| {
        let registry = registry(plain());
        let device = registry.device(&name(0)).unwrap();
        let placement = place(&registry, DType::Q8_0, &on(&[&name(0)]));
        let planned = placement.devices()[0].total();
        let mut model = placement.load().unwrap().context().unwrap();
        model.eval(&[1; 60]).unwrap();
        // The others are three lookups, and the output with its norm.
        assert_eq!(dispatches(&device, || _ = model.eval(&[1]).unwrap()).0, 7 * LAYERS + 4);
        let used = context(&device).used.load(Relaxed);
        assert!((planned / 2..=planned).contains(&used), "{used} of {planned}");
    });
}

#[test]
fn an_abandoned_command_buffer_gives_an_error_and_the_next_run_is_right() {
    on_device(|| {
        let registry = registry(plain());
        let [mut model, mut fresh] = [(); 2].map(|()| start(&registry, DType::Q8_0, &on(&[&name(0)])));
        context(&registry.device(&name(0)).unwrap()).abandons_next.store(true, Relaxed);
        let error = model.eval(&[1, 2, 3]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Backend);
        assert_mentions(error, &[&name(0), "abandoned a command buffer", "fewer layers"]);
        assert_eq!(model.eval(&[1, 2, 3]).unwrap(), fresh.eval(&[1, 2, 3]).unwrap());
    });
}

/// The CPU is no reference for quantized weights: its 8-bit activations, like ggml's, move so short a text's score by 2%.
#[test]
#[ignore = "it takes minutes on lavapipe"]
fn smollm2_has_the_exact_perplexity() {
    let Some(fixtures) = tools("AXLETREE_FIXTURES", "scripts/setup-fixtures") else { return };
    in_child(8, "", || {
        let (registry, [first, second]) = (two_devices(Settings::default()), [name(0), name(1)]);
        let read = |name| std::fs::read_to_string(fixtures.join(name)).unwrap();
        let answers: serde_json::Value = serde_json::from_str(&read("answers.json")).unwrap();
        let by_row = || on(&[&first, &second]).split_mode(SplitMode::Row);
        for (model, how, options) in [
            ("smollm2-q8_0.gguf", "whole", on(&[&first])),
            ("smollm2-q8_0.gguf", "by row", by_row()),
            ("smollm2-q4_k_m.gguf", "whole", on(&[&first])),
            ("smollm2-q4_k_m.gguf", "by row", by_row()),
            ("smollm2.gguf", "half", on(&[&first]).gpu_layers(15)),
        ] {
            let file = ModelFile::open(fixtures.join(model)).unwrap();
            let tokens = file.tokenizer().unwrap().encode(&read("text.txt")).unwrap();
            let placement = Placement::new(&registry, &file, &options.context_len(128).logit_rows(64)).unwrap();
            assert!(placement.fallbacks().is_empty());
            let actual = placement.load().unwrap().context().unwrap().perplexity(&tokens[..128], |_| {}).unwrap();
            let exact = answers["exact_perplexity"][model].as_f64().unwrap();
            println!("{model}, {how}: {actual:.3} against {exact:.3}");
            assert!((actual / exact - 1.0).abs() < 0.003);
        }
    });
}
