//! Special tokens are neither lost nor doubled, and no text vanishes.

use axletree::ErrorKind::InvalidInput;
use axletree::llm::{Message, ModelFile};
use serde_json::json;

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{Gguf, Value, byte_token, number, text};
use crate::support::{assert_error, inspect, inspect_gguf};

/// GGUF's token types.
const NORMAL: usize = 1;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
/// Tokens for bytes that no test uses.
const SPARE: u32 = 10;
const BOS: u32 = 1;

fn chat(file: &ModelFile, messages: &[Message]) -> Vec<u32> {
    file.tokenizer().unwrap().encode_chat(messages).unwrap()
}

fn count(tokens: &[u32], wanted: u32) -> usize {
    tokens.iter().filter(|&&token| token == wanted).count()
}

#[test]
fn stop_tokens_are_known_by_name_or_by_key() {
    let stops = |model: Gguf| inspect_gguf(&model, |file| file.tokenizer().unwrap().is_stop(SPARE));
    for name in ["<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "</s>", "<|return|>", "[EOT]", "<|end|>"] {
        assert!(
            [NORMAL, CONTROL].into_iter().all(|kind| stops(Gguf::tiny().with_tokens(&[(SPARE, name, kind)]))),
            "{name}"
        );
    }
    assert!(stops(Gguf::tiny().with("tokenizer.ggml.fim_sep_token_id", number(SPARE as usize))));
    assert!(!stops(Gguf::tiny().with_tokens(&[(SPARE, "<|fim_prefix|>", CONTROL)])));
    let harmony = [(SPARE, "<|end|>", CONTROL), (SPARE + 1, "<|return|>", CONTROL), (SPARE + 2, "<|call|>", CONTROL)];
    assert!(!stops(Gguf::tiny().with_tokens(&harmony)));
}

#[test]
fn reasoning_tokens_are_printed_and_come_back_only_in_the_models_turns() {
    for name in ["<think>", "</think>", "[THINK]", "[/THINK]", "<seed:think>", "<|channel|>"] {
        inspect_gguf(&Gguf::tiny().with_tokens(&[(SPARE, name, CONTROL)]), |file| {
            assert_eq!(file.tokenizer().unwrap().token_bytes(SPARE), name.as_bytes());
            assert_eq!(count(&chat(file, &[Message::assistant(name)]), SPARE), 1);
            assert_eq!(count(&chat(file, &[Message::user(name)]), SPARE), 0);
        });
    }
    inspect_gguf(&Gguf::tiny(), |file| assert_eq!(file.tokenizer().unwrap().token_bytes(3), b""));
}

#[test]
fn there_is_one_bos_on_every_path() {
    for kind in [CONTROL, NORMAL, USER_DEFINED] {
        for template in ["{{ bos_token }}a", "a", "\n{{ bos_token }}a"] {
            let model = Gguf::tiny().with_tokens(&[(BOS, "<s>", kind)]).with("tokenizer.chat_template", text(template));
            inspect_gguf(&model, |file| {
                let tokenizer = file.tokenizer().unwrap();
                let raw = ["a", "<s>a"].map(|prompt| tokenizer.encode(prompt).unwrap());
                for tokens in raw.iter().chain([&chat(file, &[Message::user("")])]) {
                    assert_eq!(
                        (count(tokens, BOS), count(tokens, byte_token(b'<'))),
                        (1, 0),
                        "{kind} {template:?} {tokens:?}"
                    );
                }
            });
        }
    }
    inspect_gguf(&Gguf::tiny().with("tokenizer.ggml.add_eos_token", Value(7, vec![1])), |file| {
        assert!(["a", "a</s>"].iter().all(|prompt| count(&file.tokenizer().unwrap().encode(prompt).unwrap(), 2) == 1));
    });
}

#[test]
fn a_template_can_write_every_token_that_the_files_name() {
    let template = "{{ bos_token is defined }}{{ pad_token }}{{ unk_token }}{{ image_token }}<late>";
    let vocab = json!({"a": 4, "<pad>": 5, "<unk>": 6, "<img>": 7, "F": 9, "l": 10, "s": 11, "e": 12});
    let checkpoint = (Checkpoint::tiny().with("tokenizer.json", "model", json!({"vocab": vocab, "merges": []})))
        .with("tokenizer_config.json", "chat_template", json!(template))
        .with("tokenizer_config.json", "pad_token", json!("<pad>"))
        .with("tokenizer_config.json", "extra_special_tokens", json!({"image_token": "<img>"}))
        .with("tokenizer_config.json", "added_tokens_decoder", json!({"8": {"content": "<late>", "special": true}}))
        .with("special_tokens_map.json", "unk_token", json!({"content": "<unk>"}));
    assert_eq!(inspect(&checkpoint, |file| chat(file, &[Message::user("")])), [9, 4, 10, 11, 12, 5, 6, 7, 8]);
}

#[test]
fn text_that_the_vocabulary_lacks_is_unk_or_an_error() {
    inspect(&Checkpoint::tiny(), |file| {
        assert_error(file.tokenizer().unwrap().encode("abc"), InvalidInput, &["\"c\""])
    });
    let byte_level = Checkpoint::tiny().with("tokenizer.json", "pre_tokenizer", json!({"type": "ByteLevel"}));
    inspect(&byte_level, |file| assert_error(file.tokenizer().unwrap().encode("a\x04"), InvalidInput, &["0x04"]));
    inspect_gguf(&Gguf::tiny().with_tokens(&[(byte_token(b'z'), "y", NORMAL)]), |file| {
        assert_eq!(file.tokenizer().unwrap().encode("az").unwrap(), [BOS, 262, 0]);
    });
}
