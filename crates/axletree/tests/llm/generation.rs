//! Contexts and the text that they write.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axletree::llm::{Message, Model, ModelOptions, Sample, Sampler};
use axletree::{Cancel, DType, ErrorKind, Result};

use crate::support::gguf::{END_OF_TURN, Gguf, byte_token, number};
use crate::support::{assert_close, assert_error, distance, load, open, options, tokens, try_logits};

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
