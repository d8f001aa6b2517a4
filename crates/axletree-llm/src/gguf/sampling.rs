//! Reads a model's sampling defaults from GGUF keys.

use axletree_core::Result;

use super::metadata::Metadata;
use crate::sampling_defaults::{SamplingDefaults, warn_ignored};

/// Settings that are not implemented, with the value that switches each one off.
const NEUTRAL_VALUES: [(&str, f64); 2] =
    [("general.sampling.mirostat", 0.0), ("general.sampling.xtc_probability", 0.0)];

pub(crate) fn read_sampling(metadata: &Metadata<'_>) -> Result<SamplingDefaults> {
    warn_ignored(&NEUTRAL_VALUES, |key| Ok(metadata.get::<f32>(key)?.map(f64::from)))?;
    Ok(SamplingDefaults {
        temperature: metadata.get("general.sampling.temp")?,
        top_k: metadata.get("general.sampling.top_k")?,
        top_p: metadata.get("general.sampling.top_p")?,
        min_p: metadata.get("general.sampling.min_p")?,
        repeat_penalty: metadata.get("general.sampling.penalty_repeat")?,
        repeat_last_n: metadata.get("general.sampling.penalty_last_n")?,
        presence_penalty: None,
        frequency_penalty: None,
        suppressed: metadata.get("tokenizer.ggml.suppress_tokens")?.unwrap_or_default(),
    })
}
