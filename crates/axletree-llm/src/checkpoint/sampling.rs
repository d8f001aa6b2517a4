//! Reads a model's sampling defaults from `generation_config.json`.

use std::path::Path;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::read_optional_json;
use crate::sampling_defaults::{SamplingDefaults, warn_ignored};

/// Settings that are not implemented, with the value that switches each one off.
const NEUTRAL_VALUES: [(&str, f64); 5] = [
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("typical_p", 1.0),
];

#[derive(Default, Deserialize)]
struct GenerationConfig {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    suppress_tokens: Option<Vec<i64>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(crate) fn read_sampling(folder: &Path) -> Result<SamplingDefaults> {
    let file: GenerationConfig = read_optional_json(&folder.join("generation_config.json"))?;
    warn_ignored(&NEUTRAL_VALUES, |key| Ok(file.others.get(key).and_then(Value::as_f64)))?;
    Ok(SamplingDefaults {
        temperature: if file.do_sample == Some(false) { Some(0.0) } else { file.temperature },
        top_k: file.top_k,
        top_p: file.top_p,
        min_p: file.min_p,
        repeat_penalty: file.repetition_penalty,
        repeat_last_n: None,
        presence_penalty: file.presence_penalty,
        frequency_penalty: file.frequency_penalty,
        suppressed: file.suppress_tokens.unwrap_or_default(),
    })
}
