//! Hugging Face checkpoints as they come.

use std::fs;

use axletree::ErrorKind::{InvalidModel, NotFound, Unsupported};
use axletree::llm::{Message, ModelFile};
use serde_json::json;
use tempfile::TempDir;

use crate::support::checkpoint::Checkpoint;
use crate::support::{assert_error, inspect, logits};

#[test]
fn shards_and_each_way_of_storing_the_output_give_the_same_logits() {
    let mut both = Checkpoint::tiny();
    both.tensors.insert("lm_head.weight".into(), both.tensors["model.embed_tokens.weight"].clone());
    let untied = both.clone().with("config.json", "tie_word_embeddings", json!(false));
    let mut head_only = both.clone();
    head_only.tensors.remove("model.embed_tokens.weight");
    let dynamic = Checkpoint::tiny().with("config.json", "rope_scaling", json!({"type": "dynamic", "factor": 2}));
    for variant in [Checkpoint { shards: 3, ..Checkpoint::tiny() }, both, untied, head_only, dynamic] {
        assert_eq!(inspect(&variant, logits), inspect(&Checkpoint::tiny(), logits));
    }
}

#[test]
fn a_head_of_its_own_is_used_although_the_config_says_tied() {
    let mut tied = Checkpoint::tiny();
    let mut head = tied.tensors["model.embed_tokens.weight"].clone();
    tied.tensors.insert("lm_head.weight".into(), head.clone());
    assert_eq!(inspect(&tied, ModelFile::parameters), inspect(&Checkpoint::tiny(), ModelFile::parameters));
    // Only the last value differs.
    *head.bytes.last_mut().unwrap() ^= 0x80;
    tied.tensors.insert("lm_head.weight".into(), head);
    let untied = tied.clone().with("config.json", "tie_word_embeddings", json!(false));
    assert_eq!(inspect(&tied, logits), inspect(&untied, logits));
    assert_ne!(inspect(&tied, logits), inspect(&Checkpoint::tiny(), logits));
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_its_file() {
    let cases = [
        ("config.json", "hidden_size", json!("64"), "hidden_size"),
        ("config.json", "rope_scaling", json!({"factor": [2]}), "rope_scaling.factor"),
        ("generation_config.json", "temperature", json!("hot"), "temperature"),
        ("tokenizer_config.json", "add_bos_token", json!("true"), "add_bos_token"),
        ("tokenizer.json", "model", json!({"vocab": {"a": "4"}, "merges": []}), "model.vocab.a"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Digits", "individual_digits": 1}), "individual_digits"),
    ];
    for (file, key, value, path) in cases {
        let folder = TempDir::new().unwrap();
        Checkpoint::tiny().with(file, key, value).write(folder.path());
        let outcome = ModelFile::open(folder.path()).and_then(|model| model.tokenizer().and(model.sampler()));
        assert_error(outcome, InvalidModel, &[file, path]);
    }
}

#[test]
fn only_bpe_tokenizers_are_run_as_bpe() {
    let word_level = json!({"type": "WordLevel", "vocab": {"a": 4}, "merges": []});
    for (model, kind) in [(word_level, "WordLevel"), (json!({"vocab": [["a", 0.0]], "type": "Unigram"}), "Unigram")] {
        let checkpoint = Checkpoint::tiny().with("tokenizer.json", "model", model);
        inspect(&checkpoint, |file| assert_error(file.tokenizer(), Unsupported, &["tokenizer.json", kind]));
    }
}

#[test]
fn a_missing_shard_is_named() {
    let folder = TempDir::new().unwrap();
    Checkpoint { shards: 3, ..Checkpoint::tiny() }.write(folder.path());
    fs::remove_file(folder.path().join("model-1.safetensors")).unwrap();
    assert_error(ModelFile::open(folder.path()), NotFound, &["model-1.safetensors"]);
}

#[test]
fn bos_and_stop_tokens_are_found_wherever_they_are_named() {
    let template = json!([{"name": "default", "template": "{{ bos_token + messages[0].content + eos_token }}"}]);
    let with_template = || Checkpoint::tiny().with("tokenizer_config.json", "chat_template", template.clone());
    let named_in = |file| {
        with_template().with(file, "bos_token", json!({"content": "<s>"})).with(file, "eos_token", json!("</s>"))
    };
    let by_id = (with_template().with("tokenizer_config.json", "bos_token", json!("<s>"))).with(
        "config.json",
        "eos_token_id",
        json!(2),
    );
    for checkpoint in [named_in("tokenizer_config.json"), named_in("special_tokens_map.json"), by_id] {
        inspect(&checkpoint.with("generation_config.json", "eos_token_id", json!([5, 3])), |file| {
            let tokenizer = file.tokenizer().unwrap();
            assert_eq!(tokenizer.encode_chat(&[Message::user("ab")]).unwrap(), [1, 6, 2]);
            assert_eq!(Vec::from_iter((0..9).filter(|&token| tokenizer.is_stop(token))), [2, 3, 5]);
        });
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let folder = TempDir::new().unwrap();
    let mut files = Checkpoint::tiny().files();
    files.insert("chat_template.jinja".into(), "{% for m in messages %}\n{{ m.content }}{% endfor %}\n".into());
    for (name, bytes) in files {
        let saved = |text: &str| format!("\u{FEFF}{}", text.replace('\n', "\r\n")).into_bytes();
        fs::write(folder.path().join(name), str::from_utf8(&bytes).map_or_else(|_| bytes.clone(), saved)).unwrap();
    }
    let file = ModelFile::open(folder.path()).unwrap();
    assert_eq!(file.tokenizer().unwrap().encode_chat(&[Message::user("aba")]).unwrap(), [6, 4]);
    assert_eq!(logits(&file), inspect(&Checkpoint::tiny(), logits));
}

#[test]
fn a_damaged_checkpoint_is_explained() {
    let folder = TempDir::new().unwrap();
    let config = "\u{FEFF}{\"model_type\": \"llama\", \"num_hidden_layers\": 1, \"hidden_size\": 8,\r\n\
        \"intermediate_size\": 8, \"num_attention_heads\": 1, \"vocab_size\": 4,\r\n\
        \"max_position_embeddings\": 8, \"rms_norm_eps\": 1e-5}";
    fs::write(folder.path().join("config.json"), config).unwrap();
    assert_error(ModelFile::open(folder.path()), NotFound, &["model.safetensors"]);

    let header = br#"{"lm_head.weight":{"dtype":"F32","shape":[4,8],"data_offsets":[0,128]}}"#;
    let start = [&(header.len() as u64).to_le_bytes()[..], header].concat();
    let cases: [(&[u8], &str); 4] = [
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (&start[..30], "cut off in its header"),
        (&start, &format!("at least {}", start.len() + 128)),
        (&[start.as_slice(), &[0; 128]].concat(), "blk.0.attn_norm.weight is missing"),
    ];
    for (bytes, what) in cases {
        fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
        assert_error(ModelFile::open(folder.path()), InvalidModel, &[what]);
    }
}
