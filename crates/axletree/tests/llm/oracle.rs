//! Answers judged by llama.cpp, `tokenizers` and Jinja2, as `scripts/setup-fixtures` recorded them.

use std::path::{Path, PathBuf};

use axletree::llm::{Message, ModelFile, Placement, Sampler, read_text};
use axletree::{DType, Result};
use serde_json::{Value, from_value};

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{Gguf, Value as Key, array, number, text};
use crate::support::{distance, fixtures, inspect, load, open, options, registry};

/// The recorded answers of one kind, with each model's path.
pub fn answers(kind: &str) -> Vec<(PathBuf, Value)> {
    let Some(folder) = fixtures() else { return Vec::new() };
    let all: Value = serde_json::from_str(&read_text(folder.join("answers.json")).unwrap()).unwrap();
    let answers = all[kind].as_object().filter(|answers| answers.len() >= 4).unwrap();
    answers.iter().map(|(name, answer)| (folder.join(name), answer.clone())).collect()
}

fn both_formats(checkpoint: &Path) -> [(&'static str, ModelFile); 2] {
    [("gguf", checkpoint.with_extension("gguf")), ("checkpoint", checkpoint.to_owned())]
        .map(|(format, path)| (format, ModelFile::open(path).unwrap()))
}

#[test]
fn token_ids_are_the_same() {
    for (path, cases) in answers("tokens") {
        for (format, file) in both_formats(&path) {
            for case in cases.as_array().unwrap() {
                let (text, mut expected) = (case["text"].as_str().unwrap(), ids(&case[format]));
                // Both judges double a BOS that the text has already.
                if text.starts_with("<|im_start|>") && expected[0] == expected[1] {
                    expected.remove(0);
                }
                assert_eq!(file.tokenizer().unwrap().encode(text).unwrap(), expected, "{path:?} {format} {text:?}");
            }
        }
    }
}

fn ids(recorded: &Value) -> Vec<u32> {
    from_value(recorded.clone()).unwrap()
}

/// The name of the case and both answers, if they differ.
fn mistake(name: &Path, file: &ModelFile, case: &Value) -> Option<String> {
    let ours = file.tokenizer().and_then(|tokenizer| tokenizer.encode(case["text"].as_str().unwrap()));
    (ours.as_ref().ok() != Some(&ids(&case["ids"])))
        .then(|| format!("{:?}: {ours:?} for {}", name.file_name(), case["ids"]))
}

#[test]
fn every_step_and_option_of_tokenizer_json_gives_the_same_ids() {
    let mut wrong = Vec::new();
    for (name, answer) in answers("pipelines") {
        let mut checkpoint = Checkpoint::tiny();
        checkpoint.json.insert("tokenizer.json", answer["definition"].clone());
        inspect(&checkpoint, |file| {
            wrong.extend(answer["cases"].as_array().unwrap().iter().filter_map(|case| mistake(&name, file, case)))
        });
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_pre_tokenizer_name_gives_the_same_ids() {
    let texts =
        |list: &Value| array(list.as_array().unwrap().iter().map(|item| text(item.as_str().unwrap())).collect());
    let mut wrong = Vec::new();
    for (name, answer) in answers("names") {
        let mut model = Gguf::tiny()
            .with("tokenizer.ggml.model", text("gpt2"))
            .with("tokenizer.ggml.pre", text(name.file_name().unwrap().to_str().unwrap()))
            .with("tokenizer.ggml.tokens", texts(&answer["tokens"]))
            .with("tokenizer.ggml.merges", texts(&answer["merges"]))
            .with("tokenizer.ggml.bos_token_id", number(0));
        model.keys.remove("tokenizer.ggml.token_type");
        let (file, _folder) = open(&model);
        wrong.extend(mistake(&name, &file.unwrap(), &answer));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_run_of_spaces_is_encoded_up_to_its_limit() {
    let Some(folder) = fixtures() else { return };
    let file = ModelFile::open(folder.join("llama3.gguf")).unwrap();
    let encode = |len| file.tokenizer().unwrap().encode(&(" ".repeat(len) + "a"));
    assert!(encode(100_000).is_ok());
    assert!(encode(1_100_000).unwrap_err().to_string().contains("limit"));
}

#[test]
fn plain_text_comes_back_from_its_tokens() {
    for (path, cases) in answers("tokens") {
        for (_, file) in both_formats(&path) {
            let tokenizer = file.tokenizer().unwrap();
            // Composing changes a lone accent, and SentencePiece puts a space after a marker.
            let texts = cases
                .as_array()
                .unwrap()
                .iter()
                .map(|case| case["text"].as_str().unwrap().replace(['\u{301}', 'k'], ""));
            for text in texts {
                let tokens = tokenizer.encode_plain(&text).unwrap();
                let bytes = tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect();
                let decoded = String::from_utf8(bytes).unwrap();
                assert!(decoded == text || decoded == format!(" {text}"), "{path:?}: {decoded:?} is not {text:?}");
            }
        }
    }
}

#[test]
fn chat_templates_and_their_filters_render_as_in_python() {
    let message = |message: &Value| {
        let content = message["content"].as_str().unwrap();
        match message["role"].as_str().unwrap() {
            "system" => Message::system(content),
            "user" => Message::user(content),
            _ => Message::assistant(content),
        }
    };
    let mut wrong = Vec::new();
    for (name, answer) in answers("templates") {
        // This vocabulary gives every byte its own token, so equal tokens mean equal text.
        let model = Gguf::tiny()
            .with("tokenizer.chat_template", text(answer["source"].as_str().unwrap()))
            .with("tokenizer.ggml.unknown_token_id", number(0))
            .with("tokenizer.ggml.add_bos_token", Key(7, vec![0]));
        let (file, _folder) = open(&model);
        let file = file.unwrap();
        let tokenizer = file.tokenizer().unwrap();
        for case in answer["cases"].as_array().unwrap() {
            let messages: Vec<_> = case["messages"].as_array().unwrap().iter().map(message).collect();
            let ours = tokenizer.encode_chat(&messages);
            let agrees = match (&ours, case["text"].as_str()) {
                (Ok(ours), Some(text)) => *ours == tokenizer.encode(text).unwrap(),
                (Err(error), None) => error.to_string().contains(case["refusal"].as_str().unwrap()),
                _ => false,
            };
            let printed = |tokens: Vec<u32>| {
                String::from_utf8(tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect())
            };
            wrong.extend((!agrees).then(|| format!("{name:?}: {:?} for {}", ours.map(printed), case["text"])));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_architecture_and_rope_scaling_gives_the_same_logits() {
    for (path, answer) in answers("logits") {
        let tokens: Vec<u32> = from_value(answer["tokens"].clone()).unwrap();
        let expected: Vec<f32> = from_value(answer["logits"].clone()).unwrap();
        for (format, file) in both_formats(&path) {
            // As F32, like llama.cpp's copy, so that only the F16 cache rounds.
            let mut context = load(&file, &options().quantize(DType::F32)).context().unwrap();
            let (prompt, last) = tokens.split_at(tokens.len() - 1);
            context.eval(prompt).unwrap();
            let distance = distance(context.eval(last).unwrap(), &expected);
            println!("{path:?} {format}: {distance}");
            assert!(distance < 3e-3, "{path:?} {format} is {distance} away");
        }
    }
}

#[test]
fn perplexity_is_within_one_percent() {
    for (path, answer) in answers("perplexity") {
        let file = ModelFile::open(&path).unwrap();
        let tokens =
            file.tokenizer().unwrap().encode_plain(&read_text(path.with_file_name("text.txt")).unwrap()).unwrap();
        let mut context = load(&file, &options().context_len(512).logit_rows(128)).context().unwrap();
        let ours = context.perplexity(&tokens[..512], |_| {}).unwrap();
        let theirs = answer["perplexity"].as_f64().unwrap();
        println!("{path:?}: {ours} against {theirs}");
        assert!((ours / theirs - 1.0).abs() < 0.01, "{path:?}: {ours} against {theirs}");
    }
}

#[test]
fn the_arena_is_no_larger_than_the_compute_buffer() {
    for (path, answer) in answers("perplexity") {
        let options = options().context_len(512).batch_len(512).logit_rows(128);
        let placement = Placement::new(&registry(&[]), &ModelFile::open(&path).unwrap(), &options).unwrap();
        let cpu = &placement.devices()[0];
        let (ours, theirs) =
            ((cpu.arena + cpu.scratch) as f64 / f64::from(1 << 20), answer["compute_mib"].as_f64().unwrap());
        println!("{path:?}: {ours} MiB against {theirs}");
        assert!(ours <= theirs, "{path:?}: {ours} MiB against {theirs}");
    }
}

#[test]
fn a_real_model_answers_and_stops() {
    let Some(folder) = fixtures() else { return };
    for (format, file) in both_formats(&folder.join("smollm2")) {
        let mut context = load(&file, &options().quantize(DType::Q8_0).context_len(128)).context().unwrap();
        // Without the second sentence, whether this small model stops or rambles turns on rounding.
        let question = Message::user("What is the capital of France? Answer in one word.");
        let mut reply = context.reply(&[question], Sampler::greedy()).unwrap();
        let text = reply.by_ref().collect::<Result<String>>().unwrap();
        assert!(text.contains("Paris") && !text.contains("<|") && !reply.filled_context(), "{format}: {text}");
    }
}
