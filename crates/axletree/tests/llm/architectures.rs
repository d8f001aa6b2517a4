//! The models of `scripts/fixtures/decoders.py` in both formats, judged by transformers and by llama.cpp.

use std::path::Path;

use axletree::DType;
use axletree::llm::{ModelFile, ModelOptions};
use serde_json::{Value, from_value};

use crate::oracle::answers;
use crate::support::{distance, load, options};

/// Every mistake that the models are shaped to expose moves their logits at least twenty times as far.
const TOLERANCE: f32 = 1e-3;
/// llama.cpp looks GELU up in a table of F16.
const LLAMA_CPP_TOLERANCE: f32 = 3e-3;
/// What is multiplied by MXFP4 is first rounded to 8 bits, here as in llama.cpp.
const MXFP4_TOLERANCE: f32 = 4e-2;

struct Judges {
    tokens: Vec<u32>,
    /// The indices of the tokens after which transformers' logits were recorded. The last is the last token's.
    positions: Vec<usize>,
    /// Which of the logits were.
    sample: Vec<usize>,
    transformers: Vec<Vec<f32>>,
    /// All the logits after the last token, unless llama.cpp is known to get this model wrong.
    llama_cpp: Option<Vec<f32>>,
}

impl Judges {
    fn new(answer: &Value) -> Judges {
        Judges {
            tokens: from_value(answer["tokens"].clone()).unwrap(),
            positions: from_value(answer["positions"].clone()).unwrap(),
            sample: from_value(answer["sample"].clone()).unwrap(),
            transformers: from_value(answer["transformers"].clone()).unwrap(),
            llama_cpp: from_value(answer["llama_cpp"].clone()).unwrap(),
        }
    }

    /// Our logits at the recorded positions, when the tokens are appended in pieces of `piece_len`.
    fn our_logits(&self, file: &ModelFile, options: &ModelOptions, piece_len: usize) -> Vec<Vec<f32>> {
        let mut context = load(file, options).context().unwrap();
        let mut rows = Vec::new();
        for piece in self.tokens.chunks(piece_len) {
            let start = context.tokens().len();
            let keep = |index: usize, logits: &[f32]| {
                rows.extend(self.positions.contains(&(start + index)).then(|| logits.to_vec()));
            };
            context.eval_each(piece, 0, keep).unwrap();
        }
        assert_eq!(rows.len(), self.positions.len());
        rows
    }

    /// How far each judge is from `ours`, and how far it may be.
    fn distances(&self, ours: &[Vec<f32>], is_gguf: bool) -> Vec<(String, f32, f32)> {
        let mut distances = Vec::new();
        for ((position, ours), theirs) in self.positions.iter().zip(ours).zip(&self.transformers) {
            let sampled: Vec<_> = self.sample.iter().map(|&token| ours[token]).collect();
            distances.push((format!("transformers at {position}"), distance(&sampled, theirs), TOLERANCE));
        }
        if let Some(theirs) = self.llama_cpp.as_ref().filter(|_| is_gguf) {
            distances.push(("llama.cpp".to_owned(), distance(ours.last().unwrap(), theirs), LLAMA_CPP_TOLERANCE));
        }
        distances
    }
}

/// What is wrong with the logits of the model at `path`, however its prompt is divided.
fn mistakes(path: &Path, judges: &Judges) -> Vec<String> {
    let name = path.file_name().unwrap().to_str().unwrap();
    let file = ModelFile::open(path).unwrap_or_else(|error| panic!("{name}: {error}"));
    // Nothing rounds, and LongRoPE's choice of factors is the judges'.
    let exact = options().quantize(DType::F32).cache_types(DType::F32, DType::F32).context_len(512);
    let ways = [
        ("at once", exact.clone().logit_rows(16), usize::MAX),
        // Shorter than any window and no divisor of one, so that windows wrap within a batch.
        ("in batches", exact.clone().batch_len(7).logit_rows(7), usize::MAX),
        ("token by token", exact.batch_len(1), 1),
    ];
    let mut wrong = Vec::new();
    for (way, options, piece_len) in ways {
        let ours = judges.our_logits(&file, &options, piece_len);
        for (judge, distance, tolerance) in judges.distances(&ours, path.is_file()) {
            let verdict = format!("{name} {way} is {distance:.1e} from {judge}");
            println!("{verdict}");
            let is_close = distance <= if name.contains("mxfp4") { MXFP4_TOLERANCE } else { tolerance };
            wrong.extend((!is_close).then_some(verdict));
        }
    }
    wrong
}

/// Judges every model whose name starts with `family`.
fn judge(family: &str) {
    let mut models = answers("architectures");
    if models.is_empty() {
        return;
    }
    models.retain(|(path, _)| path.file_name().unwrap().to_str().unwrap().starts_with(family));
    assert!(!models.is_empty(), "the fixtures have no {family}");
    let mut wrong = Vec::new();
    for (checkpoint, answer) in models {
        let judges = Judges::new(&answer);
        if answer["gguf"] == true {
            wrong.extend(mistakes(&checkpoint.with_extension("gguf"), &judges));
        }
        wrong.extend(mistakes(&checkpoint, &judges));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn gemma3_scales_rope_only_in_global_layers_and_its_27b_has_its_own_attention_scale() {
    judge("gemma3");
}

#[test]
fn qwen3moe_renormalizes_its_experts_unless_a_checkpoint_says_not_to() {
    judge("qwen3moe");
}

#[test]
fn qwen35_pairs_value_heads_with_key_heads_as_each_format_does() {
    judge("qwen35");
}

#[test]
fn gpt_oss_has_sinks_and_clamps_and_rounds_yarn_only_if_told_to() {
    judge("gpt-oss");
}

#[test]
fn phi_has_fused_projections_longrope_and_a_window() {
    judge("phi");
}

#[test]
fn smollm3_has_layers_without_rope() {
    judge("smollm3");
}

#[test]
fn mixtral_routes_among_its_experts() {
    judge("mixtral");
}
