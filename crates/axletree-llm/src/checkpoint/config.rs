//! Reads `config.json`, and refuses any key whose effect is not implemented.

use std::collections::BTreeMap;
use std::path::Path;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Architecture, Config};
use crate::errors::{invalid_model, unsupported, warn_unknown_keys};
use crate::files::{from_json_value, read_json};
use crate::rope::{DEFAULT_BASE, Rope, Scaling, YARN_BETA_FAST, YARN_BETA_SLOW, yarn_mscale};

/// What `transformers` assumes for a Llama whose file leaves these out.
const DEFAULT_CONTEXT_LEN: usize = 2048;
const DEFAULT_EPSILON: f32 = 1e-6;
/// And for a Qwen.
const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

#[derive(Deserialize)]
struct ConfigFile {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    /// The first Llama's spelling. Some files have both.
    max_sequence_length: Option<usize>,
    original_max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    /// Qwen's window applies to the layers from this one on.
    max_window_layers: Option<usize>,
    tie_word_embeddings: Option<bool>,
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

/// The configuration, and whether the output matrix is the embedding table.
pub(crate) fn read_config(folder: &Path) -> Result<(Config, bool)> {
    let path = folder.join("config.json");
    parse(read_json(&path)?).map_err(|error| error.context(path.display()))
}

fn parse(json: Value) -> Result<(Config, bool)> {
    let model_type =
        json["model_type"].as_str().ok_or_else(|| invalid_model("the key model_type is missing or not text"))?;
    // Mistral is Llama with a sliding window.
    let is_mistral = model_type == "mistral";
    let architecture = Architecture::from_name("model_type", if is_mistral { "llama" } else { model_type })?;
    refuse_unimplemented(&json)?;

    let file: ConfigFile = from_json_value(&json)?;
    let heads = file.num_attention_heads;
    let head_dim = file.head_dim.or(file.hidden_size.checked_div(heads)).unwrap_or(0);
    let context_len = file.max_position_embeddings.or(file.max_sequence_length).unwrap_or(DEFAULT_CONTEXT_LEN);
    let sliding_window = file.sliding_window.filter(|&window| window > 0);
    let sliding_window = match file.max_window_layers.unwrap_or(DEFAULT_MAX_WINDOW_LAYERS) {
        _ if is_mistral => sliding_window,
        _ if architecture == Architecture::Llama || file.use_sliding_window != Some(true) => None,
        0 => sliding_window,
        first if first >= file.num_hidden_layers || sliding_window.is_none() => None,
        first => {
            return Err(unsupported(format!(
                "use_sliding_window is set from layer {first} on; it works for all or none"
            )));
        }
    };
    let mut parameters = file.rope_scaling.or(file.rope_parameters).unwrap_or_default();
    parameters.original_max_position_embeddings =
        parameters.original_max_position_embeddings.or(file.original_max_position_embeddings);
    let base = (parameters.rope_theta)
        .or(json["rope_parameters"]["rope_theta"].as_f64().map(|base| base as f32))
        .or(file.rope_theta);
    let mut rope = Rope::plain(false, head_dim, base.unwrap_or(DEFAULT_BASE));
    parameters.apply(context_len, &mut rope)?;
    let config = Config {
        architecture,
        layers: file.num_hidden_layers,
        width: file.hidden_size,
        ffn_width: file.intermediate_size,
        heads,
        kv_heads: file.num_key_value_heads.unwrap_or(heads),
        head_dim,
        vocabulary_len: file.vocab_size,
        trained_context_len: context_len,
        norm_epsilon: file.rms_norm_eps.unwrap_or(DEFAULT_EPSILON),
        sliding_window,
        rope,
    };
    Ok((config.checked()?, file.tie_word_embeddings.unwrap_or(false)))
}

/// Each of these keys must be absent, null, or have the value that switches its feature off.
fn refuse_unimplemented(json: &Value) -> Result<()> {
    let neutral_values = [
        ("hidden_act", json!(if json["hidden_act"] == "swish" { "swish" } else { "silu" })),
        ("is_causal", json!(true)),
        ("partial_rotary_factor", json!(1.0)),
        ("quantization_config", Value::Null),
        ("rope_interleaved", json!(false)),
    ];
    for (key, neutral) in neutral_values {
        let value = &json[key];
        if !value.is_null() && *value != neutral && value.as_f64().is_none_or(|number| neutral != number) {
            return Err(unsupported(format!("the key {key} = {value} is not supported")));
        }
    }
    match json["layer_types"].as_array().into_iter().flatten().find(|kind| *kind != "full_attention") {
        Some(kind) => Err(unsupported(format!("the key layer_types holds {kind}, which is not supported"))),
        None => Ok(()),
    }
}

impl RopeParameters {
    fn apply(self, context_len: usize, rope: &mut Rope) -> Result<()> {
        let mut unknown = Vec::new();
        for (key, value) in self.others.iter().filter(|(_, value)| !value.is_null()) {
            match key.as_str() {
                // `transformers` reads neither.
                "attn_factor" | "finetuned" => {}
                "partial_rotary_factor" if value.as_f64() == Some(1.0) => {}
                "partial_rotary_factor" | "mrope_section" => {
                    return Err(unsupported(format!("the rope parameter {key} = {value} is not supported")));
                }
                key => unknown.push(key),
            }
        }
        warn_unknown_keys(&unknown);
        let factor = require(self.factor, "factor");
        let original_len = self.original_max_position_embeddings.unwrap_or(context_len);
        rope.scaling = match self.rope_type.or(self.old_type).as_deref().unwrap_or("default") {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with(extra: Value) -> Result<Config> {
        let mut json = json!({
            "model_type": "qwen2", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96,
            "num_attention_heads": 4, "vocab_size": 100, "max_position_embeddings": 512, "rms_norm_eps": 1e-6,
            "sliding_window": 16, "use_sliding_window": false, "partial_rotary_factor": 1,
        });
        json.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        parse(json).map(|(config, _)| config)
    }

    #[test]
    fn old_and_new_spellings_agree() {
        let old = parse_with(json!({"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4}})).unwrap();
        let new = parse_with(json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "yarn", "factor": 4}}));
        assert_eq!(format!("{old:?}"), format!("{:?}", new.unwrap()));
        assert_eq!((old.rope.base, old.sliding_window), (5e5, None));
        assert!(old.rope.magnitude > 1.13 && old.rope.magnitude < 1.14);
    }

    #[test]
    fn keys_that_transformers_ignores_change_nothing() {
        let read = |extra| format!("{:?}", parse_with(extra).unwrap());
        let yarn = read(json!({"rope_scaling": {"type": "yarn", "factor": 4}}));
        assert_eq!(read(json!({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.88, "new": 1}})), yarn);
        assert_eq!(
            read(json!({"use_sliding_window": true, "max_window_layers": 2, "hidden_act": "swish"})),
            read(json!({}))
        );
        let windowed = parse_with(json!({"use_sliding_window": true, "max_window_layers": 0})).unwrap();
        assert_eq!(windowed.sliding_window, Some(16));
    }

    #[test]
    fn the_first_llamas_keys_are_read() {
        let read = |extra| parse_with(extra).map(|config| (config.trained_context_len, config.norm_epsilon)).unwrap();
        assert_eq!(read(json!({"max_sequence_length": 64})), (512, 1e-6));
        assert_eq!(read(json!({"max_sequence_length": 64, "max_position_embeddings": null})), (64, 1e-6));
        assert_eq!(read(json!({"max_position_embeddings": null, "rms_norm_eps": null})), (2048, 1e-6));
    }

    #[test]
    fn longrope_follows_the_size_of_the_context() {
        let scaling = json!({"type": "su", "short_factor": vec![2; 8], "long_factor": vec![3; 8]});
        let rope = parse_with(json!({"rope_scaling": scaling, "original_max_position_embeddings": 64})).unwrap().rope;
        assert_eq!([rope.divisors(64), rope.divisors(65)], [Some(vec![2.0; 8]), Some(vec![3.0; 8])]);
        assert!((rope.magnitude - 1.5f32.sqrt()).abs() < 1e-6);
    }

    #[test]
    fn unimplemented_keys_are_named() {
        let cases = [
            (json!({"model_type": "gemma"}), "gemma"),
            (json!({"hidden_act": "gelu"}), "hidden_act"),
            (json!({"use_sliding_window": true, "max_window_layers": 1}), "use_sliding_window"),
            (json!({"hidden_size": "64"}), "hidden_size: invalid type"),
            (json!({"rope_scaling": {"type": "yarn", "factor": "4"}}), "rope_scaling.factor: invalid type"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
            (json!({"layer_types": ["sliding_attention"]}), "layer_types"),
            (json!({"rope_scaling": {"type": "proportional"}}), "proportional"),
            (json!({"rope_scaling": {"type": "longrope", "short_factor": [1]}}), "long_factor"),
            (json!({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}), "each pair"),
            (json!({"rope_scaling": {"mrope_section": [1]}}), "mrope_section"),
            (json!({"num_attention_heads": 0}), "heads"),
        ];
        for (extra, name) in cases {
            let message = parse_with(extra).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}
