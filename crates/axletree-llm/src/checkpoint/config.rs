//! Reads `config.json`, and refuses any key whose effect is not implemented.

use std::path::Path;
use std::sync::Arc;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::rope::{OUTER_KEYS, read_rope};
use crate::architectures::Architecture;
use crate::config::Config;
use crate::errors::{invalid_model, unsupported};
use crate::files::{from_json_value, parse_json, read_json};
use crate::hyperparameters::Hyperparameters;

/// What `transformers` assumes for a Llama whose file leaves these out.
const LLAMA_DEFAULTS: &str = r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu"}"#;

/// A key, and another name for it that counts where the key is missing.
const ALIASES: [(&str, &str); 3] = [
    ("max_position_embeddings", "max_sequence_length"),
    ("num_experts", "num_local_experts"),
    ("hidden_act", "hidden_activation"),
];

#[derive(Deserialize)]
struct CommonKeys {
    num_hidden_layers: usize,
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    tie_word_embeddings: Option<bool>,
}

pub(crate) struct ConfigFile {
    pub(crate) architecture: &'static Architecture,
    pub(crate) config: Config,
    /// Whether the output matrix is the embedding table.
    pub(crate) is_tied: bool,
}

pub(crate) fn read_config(folder: &Path) -> Result<ConfigFile> {
    let path = folder.join("config.json");
    parse(read_json(&path)?).map_err(|error| error.context(path.display()))
}

fn parse(json: Value) -> Result<ConfigFile> {
    let model_type =
        json["model_type"].as_str().ok_or_else(|| invalid_model("the key model_type is missing or not text"))?;
    let (architecture, defaults) = Architecture::from_model_type(model_type)?;
    let defaults = flatten([parse_json(defaults)?, parse_json(LLAMA_DEFAULTS)?]);
    // A model that also sees images keeps its text model's keys apart.
    let json = flatten([normalized(&json["text_config"]), normalized(&json), defaults.clone()]);
    refuse_unimplemented(&json, &defaults, architecture.checkpoint.features)?;

    let keys: CommonKeys = from_json_value(&json)?;
    let heads = keys.num_attention_heads;
    let head_dim = keys.head_dim.or(keys.hidden_size.checked_div(heads)).unwrap_or(0);
    let hyperparameters = Hyperparameters {
        architecture,
        model_type: Some(model_type),
        layers: keys.num_hidden_layers,
        width: keys.hidden_size,
        heads,
        kv_heads: keys.num_key_value_heads.unwrap_or(heads),
        head_dim,
        vocabulary_len: keys.vocab_size,
        trained_context_len: keys.max_position_embeddings,
        sliding_window: keys.sliding_window.filter(|&window| window > 0),
        rope: Arc::new(read_rope(&json, head_dim, keys.max_position_embeddings)?),
        find: &|key| json.get(key).cloned(),
    };
    let is_tied = keys.tie_word_embeddings.unwrap_or(false);
    Ok(ConfigFile { architecture, config: hyperparameters.describe()?, is_tied })
}

/// The keys of all these objects. The first value that is not null counts.
fn flatten(objects: impl IntoIterator<Item = Value>) -> Value {
    let mut all = Map::new();
    for object in objects {
        for (key, value) in object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            all.entry(key).or_insert_with(|| value.clone());
        }
    }
    all.into()
}

/// With each setting under one name, whichever version of `transformers` wrote it.
fn normalized(json: &Value) -> Value {
    let rope = &json["rope_parameters"];
    let ropes_by_layer = json!({"rope_parameters": rope["full_attention"], "rope_local_base_freq": rope["sliding_attention"]["rope_theta"]});
    let outer = |name: &str| Value::from_iter(OUTER_KEYS.map(|key| (key, json[name][key].clone())));
    let aliases = Value::from_iter(ALIASES.map(|(key, alias)| (key, json[alias].clone())));
    flatten([ropes_by_layer, outer("rope_scaling"), outer("rope_parameters"), json.clone(), aliases])
}

/// Each of these keys must be absent, switch its feature off, or be among the architecture's `features`.
fn refuse_unimplemented(json: &Value, defaults: &Value, features: &[&str]) -> Result<()> {
    let is_swish = json["hidden_act"] == "swish" && defaults["hidden_act"] == "silu";
    let neutral_values = [
        ("hidden_act", if is_swish { json!("swish") } else { defaults["hidden_act"].clone() }),
        ("decoder_sparse_step", json!(1)),
        ("is_causal", json!(true)),
        ("mlp_only_layers", json!([])),
        ("mrope_section", Value::Null),
        ("partial_rotary_factor", json!(1.0)),
        ("position_embedding_type", json!("absolute")),
        ("quantization_config", Value::Null),
        ("rope_interleaved", json!(false)),
        ("use_bidirectional_attention", json!(false)),
    ];
    let is_feature = |value: &Value| features.iter().any(|feature| value == feature);
    for (key, neutral) in neutral_values {
        let value = &json[key];
        let is_neutral = value.is_null() || *value == neutral || value.as_f64().is_some_and(|number| neutral == number);
        if !(is_neutral || features.contains(&key) || is_feature(&value["quant_method"])) {
            return Err(unsupported(format!("the key {key} = {value} is not supported")));
        }
    }
    let mut kinds = json["layer_types"].as_array().into_iter().flatten();
    match kinds.find(|kind| *kind != "full_attention" && !is_feature(kind)) {
        Some(kind) => Err(unsupported(format!("the key layer_types holds {kind}, which is not supported"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Norm;
    use crate::rope::Rope;

    fn parse_with(extra: Value) -> Result<Config> {
        let mut json = json!({
            "model_type": "qwen2", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96,
            "num_attention_heads": 4, "vocab_size": 100, "max_position_embeddings": 512, "rms_norm_eps": 1e-6,
            "sliding_window": 16, "use_sliding_window": false, "partial_rotary_factor": 1,
        });
        json.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        parse(json).map(|file| file.config)
    }

    fn rope(config: &Config) -> &Rope {
        config.attentions().next().unwrap().rope.as_ref().unwrap()
    }

    fn windows(config: &Config) -> Vec<Option<usize>> {
        config.attentions().map(|attention| attention.window).collect()
    }

    #[test]
    fn old_and_new_spellings_agree() {
        let old = parse_with(json!({"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4}})).unwrap();
        let new = parse_with(json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "yarn", "factor": 4}}));
        assert_eq!(format!("{old:?}"), format!("{:?}", new.unwrap()));
        assert_eq!((rope(&old).base, windows(&old)), (5e5, vec![None; 2]));
        assert!(rope(&old).magnitude > 1.13 && rope(&old).magnitude < 1.14);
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
        let windowed = parse_with(json!({"use_sliding_window": true, "max_window_layers": 1})).unwrap();
        assert_eq!(windows(&windowed), [None, Some(16)]);
    }

    #[test]
    fn the_first_llamas_keys_are_read() {
        let read = |extra| parse_with(extra).map(|config| (config.trained_context_len, config.norm)).unwrap();
        let norm = Norm::Rms { epsilon: 1e-6 };
        assert_eq!(read(json!({"max_sequence_length": 64})), (512, norm));
        assert_eq!(read(json!({"max_sequence_length": 64, "max_position_embeddings": null})), (64, norm));
        assert_eq!(read(json!({"max_position_embeddings": null, "rms_norm_eps": null})), (2048, norm));
    }

    #[test]
    fn longrope_follows_the_size_of_the_context() {
        let scaling = json!({"type": "su", "short_factor": vec![2; 8], "long_factor": vec![3; 8]});
        let config = parse_with(json!({"rope_scaling": scaling, "original_max_position_embeddings": 64})).unwrap();
        let rope = rope(&config);
        assert_eq!([rope.divisors(64), rope.divisors(65)], [Some(vec![2.0; 8]), Some(vec![3.0; 8])]);
        assert!((rope.magnitude - 1.5f32.sqrt()).abs() < 1e-6);
    }

    #[test]
    fn unimplemented_keys_are_named() {
        let cases = [
            (json!({"model_type": "gemma"}), "gemma"),
            (json!({"hidden_act": "gelu"}), "hidden_act"),
            (json!({"model_type": "qwen3_moe", "mlp_only_layers": [0]}), "mlp_only_layers"),
            (json!({"model_type": "qwen3_moe", "num_experts": 4}), "num_experts_per_tok is 8"),
            (json!({"model_type": "smollm3", "no_rope_layers": [1]}), "no_rope_layers"),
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
