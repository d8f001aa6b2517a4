//! BERT's tokenizer.

use axletree::ErrorKind::InvalidInput;
use axletree::llm::{ModelFile, read_text};
use serde_json::{Value, from_value, json};

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{Gguf, Value as Key, array, number, text};
use crate::support::{assert_error, fixtures, inspect, inspect_gguf};

fn gguf(tokens: &[String], types: &[usize]) -> Gguf {
    (Gguf::tiny().with("tokenizer.ggml.model", text("bert")))
        .with("tokenizer.ggml.tokens", array(tokens.iter().map(|token| text(token)).collect()))
        .with("tokenizer.ggml.token_type", array(types.iter().copied().map(number).collect()))
}

#[test]
fn a_real_vocabulary_gives_the_ids_of_tokenizers_and_of_llama_cpp() {
    let Some(folder) = fixtures() else { return };
    let answers: Value = serde_json::from_str(&read_text(folder.join("answers.json")).unwrap()).unwrap();
    let answer = &answers["word_piece"];
    let check = |format: &str, file: &ModelFile| {
        let tokenizer = file.tokenizer().unwrap();
        for case in answer["cases"].as_array().unwrap() {
            let (text, mut expected) =
                (case["text"].as_str().unwrap(), from_value::<Vec<u32>>(case[format].clone()).unwrap());
            // Both judges double a [CLS] that the text has already.
            expected.drain(..usize::from(text.starts_with("[CLS]")));
            assert_eq!(tokenizer.encode(text).unwrap(), expected, "{format} {text:?}");
        }
        assert_eq!(tokenizer.decode(&tokenizer.encode("Unaffable  tokenizers").unwrap()), "unaffable tokenizers");
        assert_eq!(tokenizer.decode(&tokenizer.encode_plain("a[SEP]").unwrap()), "a [ sep ]");
    };
    let mut checkpoint = Checkpoint::tiny();
    checkpoint.json.insert("tokenizer.json", answer["definition"].clone());
    inspect(&checkpoint, |file| check("checkpoint", file));
    let (tokens, types): (Vec<String>, Vec<usize>) = from_value(json!([answer["tokens"], answer["types"]])).unwrap();
    inspect_gguf(&gguf(&tokens, &types), |file| check("gguf", file));
}

#[test]
fn a_gguf_file_can_keep_case_and_accents() {
    let model = gguf(&["[UNK]", "[CLS]", "[SEP]", "▁e", "▁é", "▁É", "s"].map(String::from), &[3, 3, 3, 1, 1, 1, 1])
        .with("tokenizer.ggml.unknown_token_id", number(0))
        .with("tokenizer.ggml.cls_token_id", number(1))
        .with("tokenizer.ggml.seperator_token_id", number(2));
    for (switched_off, expected) in [("nothing", 3), ("normalizer.strip_accents", 4), ("normalizer.lowercase", 5)] {
        let model = model.clone().with(&format!("tokenizer.ggml.{switched_off}"), Key(7, vec![0]));
        let tokens = inspect_gguf(&model, |file| file.tokenizer().unwrap().encode("És esx").unwrap());
        assert_eq!(tokens, [1, expected, 6, 0, 2]);
    }
}

#[test]
fn an_old_file_needs_no_type_and_an_unknown_word_needs_a_token() {
    let model = json!({"vocab": {"a": 4, "##b": 5}, "continuing_subword_prefix": "##", "max_input_chars_per_word": 3});
    inspect(&Checkpoint::tiny().with("tokenizer.json", "model", model), |file| {
        let tokenizer = file.tokenizer().unwrap();
        assert_eq!(tokenizer.encode("abb").unwrap(), [4, 5, 5]);
        ["abbb", "b"].into_iter().for_each(|word| assert_error(tokenizer.encode(word), InvalidInput, &[word]));
    });
}
