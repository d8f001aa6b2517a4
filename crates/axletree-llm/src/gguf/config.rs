//! Reads a model's configuration from GGUF keys. A key for a feature that is not implemented is refused, and an
//! unknown one is ignored, as in llama.cpp, with a warning.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

use axletree_core::Result;

use super::metadata::{FromValue, Metadata, PerLayer};
use super::reader::Value;
use crate::architectures::Architecture;
use crate::config::Config;
use crate::errors::{missing_tensor, unsupported, warn_unknown_keys};
use crate::hyperparameters::Hyperparameters;
use crate::rope::{DEFAULT_BASE, Rope, Scaling, YARN_BETA_FAST, YARN_BETA_SLOW, yarn_mscale};
use crate::stored::StoredTensors;
use crate::weights::EMBEDDINGS;

/// Keys that do not change the logits. llama.cpp applies none of the YaRN ones to these architectures.
const DESCRIPTIVE_KEYS: [&str; 15] = [
    "attention.layer_norm_epsilon",
    "classifier.output_labels",
    "embedding_length_out",
    "expert_feed_forward_length",
    "expert_group_count",
    "expert_group_used_count",
    "feed_forward_length",
    "full_attention_interval",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "tensor_data_layout",
    "vocab_size",
];

/// Keys for features that are not implemented, with the values that switch each one off.
const NEUTRAL_VALUES: [(&str, &[f32]); 11] = [
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_count", &[0.0]),
    ("expert_used_count", &[0.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
];

/// Also takes the rope's divisors out of `tensors`, since they are configuration, and the MTP layers, which only
/// speculative decoding runs.
pub(crate) fn read_config(metadata: &Metadata<'_>, tensors: &mut StoredTensors) -> Result<Config> {
    let name: Cow<'_, str> = metadata.require("general.architecture")?;
    let architecture = Architecture::from_gguf(&name)?;
    if metadata.get::<i64>("prism.hadamard.version")?.is_some() {
        return Err(unsupported(
            "the key prism.hadamard.version says that the weights are rotated, which is not supported",
        ));
    }
    let keys = Keys { metadata, prefix: format!("{name}."), read: RefCell::new(DESCRIPTIVE_KEYS.to_vec()) };

    let width: usize = keys.require("embedding_length")?;
    let PerLayer(heads) = keys.require("attention.head_count")?;
    let head_dim = keys.get("attention.key_length")?.or(width.checked_div(heads)).unwrap_or(0);
    if keys.get("attention.value_length")?.is_some_and(|len: usize| len != head_dim) {
        return Err(unsupported(format!("{name}.attention.value_length must equal the key length, {head_dim}")));
    }
    let trained_context_len = keys.require("context_length")?;
    let dimensions = keys.get("rope.dimension_count")?.unwrap_or(head_dim);
    let base = keys.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    let mut rope = Rope::plain(architecture.permutes_rope, dimensions, base);
    read_scaling(&keys, tensors, trained_context_len, &mut rope)?;

    let usual_scale = (head_dim as f32).sqrt().recip();
    if let Some(scale) = keys.get::<f32>("attention.scale")?
        && scale != 0.0
        && (scale / usual_scale - 1.0).abs() > 1e-5
    {
        return Err(unsupported(format!("the key {name}.attention.scale = {scale} is not supported")));
    }
    let blocks: usize = keys.require("block_count")?;
    let layers = blocks.saturating_sub(keys.get("nextn_predict_layers")?.unwrap_or(0));
    let block_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<usize>().ok();
    tensors.retain(|name, _| block_of(name).is_none_or(|block| !(layers..blocks).contains(&block)));

    let hyperparameters = Hyperparameters {
        architecture,
        model_type: None,
        layers,
        width,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.map_or(heads, |PerLayer(count)| count),
        head_dim,
        vocabulary_len: tensors
            .get(EMBEDDINGS)
            .and_then(|embeddings| embeddings.shape.first().copied())
            .ok_or_else(|| missing_tensor(EMBEDDINGS))?,
        trained_context_len,
        sliding_window: keys.get("attention.sliding_window")?.filter(|&window| window > 0),
        rope: Arc::new(rope),
        find: &|key| keys.get(key).ok().flatten(),
    };
    let config = hyperparameters.describe()?;
    keys.check_unread().map(|()| config)
}

fn read_scaling(keys: &Keys<'_, '_>, tensors: &mut StoredTensors, context_len: usize, rope: &mut Rope) -> Result<()> {
    // Phi's files have LongRoPE's factors, but do not name it.
    let unnamed = if tensors.contains_key("rope_factors_short.weight") { "longrope" } else { "linear" };
    let mut divisors = |name: &str| tensors.remove(name).map(|stored| stored.rope_factors()).transpose();
    rope.freq_factors = divisors("rope_freqs.weight")?;
    let factor = keys.get("rope.scaling.factor")?.or(keys.get("rope.scale_linear")?);
    let factor = factor.filter(|&factor: &f32| factor != 0.0).unwrap_or(1.0);
    let original_len = keys.get("rope.scaling.original_context_length")?.unwrap_or(context_len);
    let beta_fast = keys.get("rope.scaling.yarn_beta_fast")?.unwrap_or(YARN_BETA_FAST);
    let beta_slow = keys.get("rope.scaling.yarn_beta_slow")?.unwrap_or(YARN_BETA_SLOW);
    let truncate = keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true);
    rope.magnitude = keys.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
    rope.scaling = match keys.get::<Cow<'_, str>>("rope.scaling.type")?.as_deref().unwrap_or(unnamed) {
        "none" => Scaling::None,
        "linear" => Scaling::linear(factor),
        "longrope" => {
            let mut require = |name| divisors(name)?.ok_or_else(|| missing_tensor(name));
            rope.freq_factors = Some(require("rope_factors_short.weight")?);
            rope.long_freq_factors = Some((original_len, require("rope_factors_long.weight")?));
            Scaling::linear(factor)
        }
        "yarn" => {
            rope.magnitude *= yarn_mscale(factor, 1.0);
            Scaling::Yarn { factor, beta_fast, beta_slow, original_len, truncate }
        }
        other => {
            let prefix = &keys.prefix;
            return Err(unsupported(format!(
                "{prefix}rope.scaling.type is {other:?}; none, linear, longrope and yarn work"
            )));
        }
    };
    Ok(())
}

/// The keys under the architecture's name, with a record of those that were read.
struct Keys<'m, 'a> {
    metadata: &'m Metadata<'a>,
    prefix: String,
    read: RefCell<Vec<&'static str>>,
}

impl<'a> Keys<'_, 'a> {
    fn get<T: FromValue<'a>>(&self, key: &'static str) -> Result<Option<T>> {
        self.read.borrow_mut().push(key);
        self.metadata.get(&format!("{}{key}", self.prefix))
    }

    fn require<T: FromValue<'a>>(&self, key: &'static str) -> Result<T> {
        self.read.borrow_mut().push(key);
        self.metadata.require(&format!("{}{key}", self.prefix))
    }

    fn check_unread(&self) -> Result<()> {
        let mut unknown = Vec::new();
        for (full_key, value) in self.metadata.entries() {
            let Some(key) = full_key.strip_prefix(&self.prefix).filter(|key| !self.read.borrow().contains(key)) else {
                continue;
            };
            let number = match value {
                Value::Bool(flag) => Some(f32::from(flag)),
                _ => f32::from_value(value),
            };
            match NEUTRAL_VALUES.iter().find(|(name, _)| *name == key) {
                Some((_, neutral)) if number.is_some_and(|number| neutral.contains(&number)) => {}
                Some(_) => return Err(unsupported(format!("the key {full_key} = {value} is not supported"))),
                None => unknown.push(full_key),
            }
        }
        warn_unknown_keys(&unknown);
        Ok(())
    }
}
