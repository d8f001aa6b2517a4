//! The rope's keys in `config.json`, in their old and new spellings.

use std::collections::BTreeMap;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::errors::{invalid_model, unsupported, warn_unknown_keys};
use crate::files::from_json_value;
use crate::rope::{DEFAULT_BASE, Rope, Scaling, YARN_BETA_FAST, YARN_BETA_SLOW, yarn_mscale};

/// Keys among the rope's parameters that count as if they stood beside them.
pub(super) const OUTER_KEYS: [&str; 2] = ["partial_rotary_factor", "mrope_section"];

#[derive(Deserialize)]
struct RopeKeys {
    original_max_position_embeddings: Option<usize>,
    partial_rotary_factor: Option<f64>,
    rope_theta: Option<f32>,
    /// The older spelling of `rope_parameters`.
    rope_scaling: Option<RopeParameters>,
    rope_parameters: Option<RopeParameters>,
}

#[derive(Default, Deserialize)]
struct RopeParameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<usize>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

pub(super) fn read_rope(json: &Value, head_dim: usize, context_len: usize) -> Result<Rope> {
    let keys: RopeKeys = from_json_value(json)?;
    let newer_base = keys.rope_parameters.as_ref().and_then(|parameters| parameters.rope_theta);
    let mut parameters = keys.rope_scaling.or(keys.rope_parameters).unwrap_or_default();
    parameters.original_max_position_embeddings =
        parameters.original_max_position_embeddings.or(keys.original_max_position_embeddings);
    let base = parameters.rope_theta.or(newer_base).or(keys.rope_theta).unwrap_or(DEFAULT_BASE);
    let dimensions = head_dim as f64 * keys.partial_rotary_factor.unwrap_or(1.0);
    let mut rope = Rope::plain(false, dimensions as usize, base);
    parameters.apply(context_len, &mut rope).map(|()| rope)
}

impl RopeParameters {
    fn apply(self, context_len: usize, rope: &mut Rope) -> Result<()> {
        // `transformers` reads neither of the first two, and the third makes no difference to text.
        let is_known =
            |key| ["attn_factor", "finetuned", "mrope_interleaved"].contains(&key) || OUTER_KEYS.contains(&key);
        let unknown = self.others.iter().filter(|(key, value)| !value.is_null() && !is_known(key.as_str()));
        warn_unknown_keys(&Vec::from_iter(unknown.map(|(key, _)| key.as_str())));
        let factor = require(self.factor, "factor");
        let original_len = self.original_max_position_embeddings.unwrap_or(context_len);
        let name = self.rope_type.or(self.old_type);
        // The first Phi-3 files call LongRoPE "yarn".
        let name = name.as_deref().map(|name| if name == "yarn" && self.long_factor.is_some() { "su" } else { name });
        rope.scaling = match name.unwrap_or("default") {
            // Dynamic scaling changes nothing within the length that the model was trained for.
            "default" | "dynamic" => Scaling::None,
            "linear" => Scaling::linear(factor?),
            "longrope" | "su" => {
                let factor = self.factor.unwrap_or(context_len as f32 / original_len as f32);
                let magnitude = (1.0 + factor.max(1.0).log(original_len as f32)).sqrt();
                rope.magnitude = self.attention_factor.unwrap_or(magnitude);
                rope.freq_factors = Some(require(self.short_factor, "short_factor")?);
                rope.long_freq_factors = Some((original_len, require(self.long_factor, "long_factor")?));
                Scaling::None
            }
            "llama3" => Scaling::Llama3 {
                factor: factor?,
                low_freq_factor: require(self.low_freq_factor, "low_freq_factor")?,
                high_freq_factor: require(self.high_freq_factor, "high_freq_factor")?,
                original_len,
            },
            "yarn" => {
                let factor = self.factor.unwrap_or(context_len as f32 / original_len as f32);
                let (over, under) = (self.mscale.zip(self.mscale_all_dim))
                    .filter(|&(over, under)| over != 0.0 && under != 0.0)
                    .unwrap_or((1.0, 0.0));
                let magnitude = yarn_mscale(factor, over) / yarn_mscale(factor, under);
                rope.magnitude = self.attention_factor.unwrap_or(magnitude);
                Scaling::Yarn {
                    factor,
                    beta_fast: self.beta_fast.filter(|&beta| beta != 0.0).unwrap_or(YARN_BETA_FAST),
                    beta_slow: self.beta_slow.filter(|&beta| beta != 0.0).unwrap_or(YARN_BETA_SLOW),
                    original_len,
                    truncate: self.truncate.unwrap_or(true),
                }
            }
            other => {
                let known = "default, dynamic, linear, llama3, longrope and yarn";
                return Err(unsupported(format!("rope_type is {other:?}; {known} work")));
            }
        };
        Ok(())
    }
}

fn require<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| invalid_model(format!("the rope parameter {key} is missing")))
}
