//! The models of `scripts/fixtures/encoders.py`, judged by sentence-transformers and by llama.cpp.

use std::path::PathBuf;

use axletree::llm::{ModelFile, read_text};
use axletree::{DType, ErrorKind};
use serde_json::{Value, from_value};

use crate::support::gguf::Gguf;
use crate::support::{assert_close, assert_error, fixtures, inspect_gguf, load, options};

const LEAST_COSINE: f32 = 0.9999;

/// Each checkpoint with its cases, of which the last is longer than its `max_seq_length`.
fn encoders() -> Vec<(PathBuf, Vec<Value>)> {
    let Some(folder) = fixtures() else { return Vec::new() };
    let answers: Value = serde_json::from_str(&read_text(folder.join("answers.json")).unwrap()).unwrap();
    let cases = |name: &str| (folder.join(name), from_value(answers["embeddings"][name].clone()).unwrap());
    ["bert-mean", "bert-cls", "minilm"].map(cases).into()
}

fn embed(file: &ModelFile, cases: &[Value]) -> Vec<Vec<f32>> {
    let texts = cases.iter().map(|case| case["text"].as_str().unwrap());
    load(file, &options()).embedder().unwrap().embed(texts).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn assert_aligned(ours: &[f32], theirs: &[f32], name: &str) {
    let cosine = dot(ours, theirs) / (dot(ours, ours) * dot(theirs, theirs)).sqrt();
    println!("{name}: {cosine}");
    assert!(ours.len() == theirs.len() && cosine >= LEAST_COSINE, "{name}: {cosine}");
}

#[test]
fn a_checkpoint_is_cut_pooled_and_normalized_as_by_sentence_transformers() {
    for (path, cases) in encoders() {
        for (ours, case) in embed(&ModelFile::open(&path).unwrap(), &cases).iter().zip(&cases) {
            let theirs: Vec<f32> = from_value(case["vector"].clone()).unwrap();
            assert_aligned(ours, &theirs, &path.to_string_lossy());
            assert!((dot(ours, ours) / dot(&theirs, &theirs) - 1.0).abs() < 1e-3, "{path:?} has another length");
        }
    }
}

#[test]
fn a_gguf_file_gives_llama_cpps_vectors() {
    for (path, cases) in encoders() {
        let path = path.with_extension("gguf");
        for (ours, case) in embed(&ModelFile::open(&path).unwrap(), &cases).iter().zip(&cases) {
            let theirs: Vec<f32> = from_value(case["llama_cpp"]["vector"].clone()).unwrap();
            assert_aligned(ours, &theirs, &path.to_string_lossy());
        }
    }
}

#[test]
fn a_text_gets_the_same_vector_alone_and_among_others() {
    let test = |file: &ModelFile| {
        let options = options().embeddings(true).cache_types(DType::F32, DType::F32).context_len(64).batch_len(64);
        let mut embedder = load(file, &options).embedder().unwrap();
        let texts = Vec::from_iter((1..20).map(|count| format!("{count} {}", "ab ".repeat(count % 7))));
        for (text, together) in texts.iter().zip(embedder.embed(&texts).unwrap()) {
            assert_close(&together, &embedder.embed([text]).unwrap()[0], 1e-3);
        }
        assert!(embedder.embed([""; 0]).unwrap().is_empty());
    };
    inspect_gguf(&Gguf::tiny(), test);
    for name in ["bert-mean", "gemma3.gguf", "qwen3moe.gguf"] {
        fixtures().inspect(|folder| test(&ModelFile::open(folder.join(name)).unwrap()));
    }
}

#[test]
fn a_model_does_only_what_it_was_loaded_for() {
    inspect_gguf(&Gguf::tiny(), |file| {
        assert_error(load(file, &options()).embedder(), ErrorKind::InvalidInput, &["ModelOptions::embeddings"]);
        assert_error(load(file, &options().embeddings(true)).context(), ErrorKind::Unsupported, &["not generate"]);
    });
}
