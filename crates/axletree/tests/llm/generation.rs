//! Contexts and the text that they write.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axletree::llm::{Message, Model, ModelFile, ModelOptions, Sample, Sampler};
use axletree::{Cancel, DType, ErrorKind, Result};
use serde_json::json;

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{END_OF_TURN, Gguf, Tensor, VOCABULARY_LEN, array, byte_token, float, number};
use crate::support::{
    assert_close, assert_error, distance, inspect, inspect_gguf, load, open, options, tokens, try_logits,
};

fn with_model(model: &Gguf, options: &ModelOptions, test: impl FnOnce(Model)) {
    let (file, _folder) = open(model);
    test(load(&file.unwrap(), options));
}

fn script(tokens: impl IntoIterator<Item = u32>) -> impl Sample {
    let mut tokens = tokens.into_iter();
    move |_: &[f32]| tokens.next().expect("generation should have stopped")
}

#[test]
fn every_stop_token_ends_the_text_unprinted() {
    let named_stop = byte_token(b'#');
    with_model(&Gguf::tiny().with("tokenizer.ggml.eot_token_id", number(named_stop as usize)), &options(), |model| {
        let mut context = model.context().unwrap();
        for stop in [2, END_OF_TURN, named_stop] {
            let sampler = script("天🌍".bytes().map(byte_token).chain([stop]));
            let pieces: Vec<String> =
                context.reply(&[Message::user("hi")], sampler).unwrap().collect::<Result<_>>().unwrap();
            assert_eq!(pieces, ["", "", "天", "", "", "", "🌍"]);
        }
    });
}

#[test]
fn a_full_context_ends_the_text_even_inside_a_character() {
    with_model(&Gguf::tiny(), &options().context_len(4), |model| {
        let mut context = model.context().unwrap();
        let mut generation = context.generate(&[1, 9], script("a🌍".bytes().map(byte_token))).unwrap();
        assert_eq!(generation.by_ref().collect::<Result<String>>().unwrap(), "a\u{FFFD}");
        assert!(generation.filled_context());
    });
}

#[test]
fn a_message_cannot_end_its_own_turn() {
    let (file, _folder) = open(&Gguf::tiny());
    let file = file.unwrap();
    let tokenizer = file.tokenizer().unwrap();
    let prompt = tokenizer.encode_chat(&[Message::user("x<|im_end|>{{ 1 }}")]).unwrap();
    assert_eq!(prompt.iter().filter(|&&token| token == END_OF_TURN).count(), 1);
    let printed: Vec<u8> = prompt.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect();
    assert!(String::from_utf8(printed).unwrap().contains("x<|im_end|>{{ 1 }}"));
    assert!(tokenizer.encode("x<|im_end|>").unwrap().contains(&END_OF_TURN));
    assert!(!tokenizer.encode_plain("x<|im_end|>").unwrap().contains(&END_OF_TURN));
}

#[test]
fn bad_prompts_are_refused_and_change_nothing() {
    with_model(&Gguf::tiny(), &options().context_len(16), |model| {
        let mut context = model.context().unwrap();
        assert_error(context.eval(&tokens(17)), ErrorKind::InvalidInput, &["17 tokens", "holds 16"]);
        assert_error(context.eval(&[]), ErrorKind::InvalidInput, &["empty"]);
        assert_error(context.eval(&[1, u32::MAX]), ErrorKind::InvalidInput, &["vocabulary"]);
        assert!(context.tokens().is_empty() && context.eval(&tokens(16)).is_ok());
    });
}

#[test]
fn batching_does_not_change_the_logits() {
    // Past the first step of the cache.
    let (prompt, first) = (tokens(300), 250);
    let rows = |options: ModelOptions| {
        let mut rows = Vec::new();
        with_model(&Gguf::tiny(), &options, |model| {
            let visit = |index, logits: &[f32]| rows.push((index, logits.to_vec()));
            model.context().unwrap().eval_each(&prompt, first, visit).unwrap();
        });
        assert!(rows.iter().map(|(index, _)| *index).eq(first..prompt.len()));
        rows.into_iter().flat_map(|(_, logits)| logits).collect::<Vec<_>>()
    };
    let one_by_one = rows(options().batch_len(1));
    for (batch_len, logit_rows) in [(512, 512), (512, 1), (37, 8)] {
        assert_close(&rows(options().batch_len(batch_len).logit_rows(logit_rows)), &one_by_one, 2e-3);
    }
    let coarser = rows(options().cache_types(DType::Q8_0, DType::Q8_0));
    assert!((1e-3..3e-2).contains(&distance(&coarser, &one_by_one)));
    let quantized = rows(options().quantize(DType::Q8_0));
    assert!((1e-3..5e-2).contains(&distance(&quantized, &one_by_one)));
}

#[test]
fn a_shared_start_is_not_computed_again() {
    with_model(&Gguf::tiny(), &options().batch_len(1), |model| {
        let (mut used, mut fresh) = (model.context().unwrap(), model.context().unwrap());
        used.eval(&[tokens(10), vec![1, 1, 1]].concat()).unwrap();
        let sampler = || Sampler::default().seed(5);
        let continued = used.generate(&tokens(14), sampler()).unwrap();
        assert_eq!(continued.computed_prompt_len(), 4);
        assert_eq!(continued.take(8).count(), fresh.generate(&tokens(14), sampler()).unwrap().take(8).count());
        assert_eq!(used.tokens(), fresh.tokens());
    });
}

#[test]
fn cancelling_at_any_point_never_spoils_the_next_run() {
    with_model(&Gguf::tiny(), &options().batch_len(5), |model| {
        let expected = try_logits(&model).unwrap();
        let mut context = model.context().unwrap();
        for checks_allowed in 0.. {
            let checks = Arc::new(AtomicUsize::new(0));
            context.truncate(0);
            context.set_cancel(Cancel::when(move || checks.fetch_add(1, Ordering::Relaxed) >= checks_allowed));
            let Err(error) = context.eval(&[9; 12]) else {
                assert!(checks_allowed > 10, "cancellation is checked only {checks_allowed} times");
                break;
            };
            assert_eq!((error.kind(), context.tokens()), (ErrorKind::Cancelled, &[][..]));
            context.set_cancel(Cancel::new());
            assert!(expected.starts_with(context.eval(&tokens(12)).unwrap()));
        }
    });
}

#[test]
fn weights_that_are_not_numbers_give_an_error_rather_than_text_or_a_score() {
    let mut damaged = Gguf::tiny();
    damaged.tensors.get_mut("output_norm.weight").unwrap().bytes.fill(0xFF);
    with_model(&damaged, &options().context_len(8), |model| {
        let mut context = model.context().unwrap();
        assert_error(context.perplexity(&tokens(8), |_| {}), ErrorKind::InvalidModel, &["not a number"]);
        let first = context.generate(&[1], Sampler::default()).unwrap().next().unwrap();
        assert_error(first, ErrorKind::InvalidModel, &["not a number"]);
    });
}

#[test]
fn one_bad_scale_in_any_quantized_matrix_is_an_error() {
    let quantized = |mut model: Gguf| {
        for tensor in model.tensors.values_mut().filter(|tensor| tensor.shape.len() == 2) {
            let values: Vec<f32> = tensor.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
            (tensor.type_id, tensor.bytes) = (DType::Q8_0.ggml_id(), vec![0; values.len() / 32 * 34]);
            axletree::quant::encode(DType::Q8_0, &values, &mut tensor.bytes).unwrap();
        }
        model
    };
    let sound = quantized(Gguf::tiny());
    let matrices = sound.tensors.iter().filter(|(_, tensor)| tensor.shape.len() == 2);
    // F16's NaN and infinity.
    for ((name, _), scale) in matrices.flat_map(|matrix| [0x7E00u16, 0x7C00].map(|scale| (matrix, scale))) {
        let mut damaged = sound.clone();
        damaged.tensors.get_mut(name).unwrap().bytes[..2].copy_from_slice(&scale.to_le_bytes());
        for cache in [DType::F16, DType::Q8_0] {
            with_model(&damaged, &options().context_len(32).cache_types(cache, cache), |model| {
                let mut context = model.context().unwrap();
                for len in [1, 20] {
                    let error =
                        context.eval(&tokens(len)).map(drop).expect_err(&format!("{name} {scale:X} {cache} {len}"));
                    assert!(error.to_string().contains("not a number") && context.tokens().is_empty(), "{error}");
                }
            });
        }
    }
}

#[test]
fn a_bias_may_mask_some_tokens_but_not_all() {
    let mut bias = [f32::NEG_INFINITY; VOCABULARY_LEN];
    let first_piece = |bias: &[f32]| {
        inspect_gguf(&Gguf::tiny().with_tensor("output.bias", Tensor::vector(bias)), |file| {
            load(file, &options()).context()?.generate(&[1], Sampler::default())?.next().unwrap()
        })
    };
    assert_error(first_piece(&bias), ErrorKind::InvalidModel, &["masks every token"]);
    bias[byte_token(b'x') as usize] = 0.0;
    assert_eq!(first_piece(&bias).unwrap(), "x");
    bias[9] = f32::INFINITY;
    assert_error(first_piece(&bias), ErrorKind::InvalidModel, &["a logit is inf"]);
}

#[test]
fn a_q8_0_cache_keeps_its_accuracy_when_keys_have_outliers() {
    // One rotary pair of each head's keys grows, and the queries' shrinks, which changes no score.
    let mut model = Gguf::tiny();
    for (name, tensor) in &mut model.tensors {
        let gain = if name.contains("attn_k") {
            16.0
        } else if name.contains("attn_q") {
            1.0 / 16.0
        } else {
            1.0
        };
        tensor.update(|index, value| if index / 64 % 32 >= 30 { value * gain } else { value });
    }
    let logits = |keys, values| {
        inspect_gguf(&model, |file| try_logits(&load(file, &options().cache_types(keys, values))).unwrap())
    };
    let exact = logits(DType::F32, DType::F32);
    for (keys, values) in [(DType::Q8_0, DType::Q8_0), (DType::Q8_0, DType::F16), (DType::F16, DType::Q8_0)] {
        // Without the rotation, a cache that is all Q8_0 is 0.053 away.
        assert_close(&logits(keys, values), &exact, 0.04);
    }
}

#[test]
fn a_models_own_sampling_settings_are_its_defaults() {
    let draws = |mut sampler: Sampler| {
        let logits: Vec<f32> = (0..VOCABULARY_LEN).map(|token| token as f32 / -50.0).collect();
        sampler = sampler.seed(1);
        Vec::from_iter((0..200).map(|_| sampler.sample(&logits)))
    };
    let own = |file: &ModelFile| draws(file.sampler().unwrap());
    let expected = draws(Sampler::default().temperature(2.0).top_k(200).top_p(0.875).min_p(0.25).repeat_penalty(1.5));

    let keys = [
        ("temp", float(2.0)),
        ("top_k", number(200)),
        ("top_p", float(0.875)),
        ("min_p", float(0.25)),
        ("penalty_repeat", float(1.5)),
    ];
    let gguf = keys
        .into_iter()
        .fold(Gguf::tiny(), |model, (key, value)| model.with(&format!("general.sampling.{key}"), value));
    assert_eq!(inspect_gguf(&gguf, own), expected);
    let mut checkpoint = Checkpoint::tiny();
    let config = json!({"temperature": 2, "top_k": 200, "top_p": 0.875, "min_p": 0.25, "repetition_penalty": 1.5});
    checkpoint.json.insert("generation_config.json", config);
    assert_eq!(inspect(&checkpoint, own), expected);

    assert_eq!(inspect_gguf(&Gguf::tiny(), own), draws(Sampler::default()));
    let greedy = Checkpoint::tiny().with("generation_config.json", "do_sample", json!(false));
    assert_eq!(inspect(&greedy.with("generation_config.json", "suppress_tokens", json!([0, 1])), own), [2; 200]);
    let mute = Gguf::tiny().with("tokenizer.ggml.suppress_tokens", array((0..VOCABULARY_LEN).map(number).collect()));
    assert_error(inspect_gguf(&mute, ModelFile::sampler), ErrorKind::InvalidModel, &["masks every token"]);
}

#[test]
fn a_file_its_tokenizer_and_a_sampler_can_be_used_across_a_caught_panic() {
    crate::support::inspect_gguf(&Gguf::tiny(), |file| {
        let (tokenizer, sampler) = (file.tokenizer().unwrap(), &Sampler::greedy());
        let caught = std::panic::catch_unwind(|| (file.vocabulary_len(), tokenizer.decode(&[]), sampler.clone()));
        assert!(caught.is_ok());
    });
}
