//! Stop strings, token limits, logit biases and log-probabilities.

use axletree::ErrorKind::{InvalidInput, NotFound};
use axletree::Result;
use axletree::llm::{self, Context, Ending, Grammar, Sampler};
use tempfile::TempDir;

use crate::support::gguf::{END_OF_TURN, Gguf, VOCABULARY_LEN, byte_token};
use crate::support::{assert_error, load, open, options};

fn with_context(test: impl FnOnce(&mut Context)) {
    let (file, _folder) = open(&Gguf::tiny());
    test(&mut load(&file.unwrap(), &options().context_len(32)).context().unwrap());
}

fn write(context: &mut Context, sampler: Sampler) -> Result<(String, Option<Ending>)> {
    let mut generation = context.generate(&[1], sampler)?;
    Ok((generation.by_ref().collect::<Result<_>>()?, generation.ending()))
}

#[test]
fn each_ending_gives_exactly_the_text_before_it() {
    with_context(|context| {
        let tokenizer = context.model().tokenizer().unwrap();
        let saying = |rule| Sampler::greedy().grammar(Grammar::gbnf(tokenizer, &format!("root ::= {rule}")).unwrap());
        let (short, endless) = (saying(r#""one→two→→ten""#), saying(r#""x"{99}"#));
        let cases = [
            (short.clone().stop_string("tent"), "one→two→→ten", Ending::Finished),
            (short.clone().stop_string("ten").stop_string("→→"), "one→two", Ending::StopString),
            (short.clone().stop_string("one"), "", Ending::StopString),
            (short.clone().stop_string("→→").max_tokens(6), "one→", Ending::MaxTokens),
            (short.clone().max_tokens(4), "one\u{FFFD}", Ending::MaxTokens),
            (short.max_tokens(0), "", Ending::MaxTokens),
            (endless.stop_string("xxy"), &"x".repeat(32), Ending::ContextFull),
            (Sampler::default().logit_bias(END_OF_TURN, 99.0), "", Ending::Finished),
            (Sampler::default().logit_bias(byte_token(b'z'), f32::INFINITY).max_tokens(2), "zz", Ending::MaxTokens),
        ];
        for (sampler, text, ending) in cases {
            assert_eq!(write(context, sampler).unwrap(), (text.to_owned(), Some(ending)));
        }
    });
}

#[test]
fn impossible_settings_are_errors() {
    with_context(|context| {
        let forbid = |sampler: Sampler, token| sampler.logit_bias(token, f32::NEG_INFINITY);
        let only_x = Grammar::gbnf(context.model().tokenizer().unwrap(), r#"root ::= "x""#).unwrap();
        for (sampler, cause) in [
            (Sampler::default().stop_string(""), "empty"),
            (Sampler::default().logit_bias(VOCABULARY_LEN as u32, 1.0), "outside the vocabulary"),
            ((0..VOCABULARY_LEN as u32).fold(Sampler::default(), forbid), "forbid every token"),
            (forbid(Sampler::default().grammar(only_x), byte_token(b'x')), "forbid every token"),
        ] {
            assert_error(write(context, sampler), InvalidInput, &[cause]);
        }
    });
}

#[test]
fn log_probabilities_are_the_models_own() {
    with_context(|context| {
        let sampler =
            Sampler::default().seed(1).logit_bias(100, 50.0).max_tokens(3).log_probabilities(VOCABULARY_LEN + 1);
        let mut generation = context.generate(&[1], sampler).unwrap();
        assert_eq!((generation.by_ref().count(), generation.tokens()), (3, &[100; 3][..]));
        let recorded = generation.log_probabilities().to_vec();
        assert_eq!(recorded.len(), 3);
        context.truncate(0);
        for (entry, previous) in recorded.iter().zip([1, 100, 100]) {
            let logits = context.eval(&[previous]).unwrap();
            let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            for &(token, value) in entry.likeliest.iter().chain([&(entry.token, entry.value)]) {
                assert!((logits[token as usize] - log_sum - value).abs() < 1e-4);
            }
            assert!(entry.likeliest.len() == VOCABULARY_LEN && entry.likeliest.is_sorted_by(|a, b| a.1 >= b.1));
        }
    });
}

#[test]
fn a_model_loads_by_path_and_a_path_is_never_a_name_on_the_hub() {
    let folder = TempDir::new().unwrap();
    let options = options().devices(["CPU"]);
    let model = llm::load_path(Gguf::tiny().write(folder.path(), "tiny.gguf"), &options).unwrap();
    assert_eq!(model.file().vocabulary_len(), VOCABULARY_LEN);
    assert_error(llm::load_path("owner/name", &options), NotFound, &["owner/name"]);
}
