//! Reads a model's configuration from GGUF keys, and refuses any key whose effect is not implemented.

use std::borrow::Cow;

use axletree_core::Result;

use super::metadata::{FromValue, Metadata};
use super::reader::Value;
use crate::config::{Architecture, Config};
use crate::errors::{missing_tensor, unsupported};
use crate::rope::{DEFAULT_BASE, Rope, Scaling, YARN_FAST_TURNS, YARN_SLOW_TURNS, yarn_magnitude};
use crate::stored::StoredTensors;
use crate::weights::EMBEDDINGS;

/// Keys that describe the model without changing what it computes.
const DESCRIPTIVE_KEYS: [&str; 5] =
    ["vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned", "attention.layer_norm_epsilon"];

/// Keys for features that are not implemented, with the value that switches each one off.
const NEUTRAL_VALUES: [(&str, f64); 15] = [
    ("attention.causal", 1.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("expert_count", 0.0),
    ("expert_used_count", 0.0),
    ("final_logit_softcapping", 0.0),
    ("logit_scale", 1.0),
    ("nextn_predict_layers", 0.0),
    ("residual_scale", 1.0),
    ("rope.scaling.yarn_attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

/// Also takes the rope's divisors out of `tensors`, since they are configuration.
pub(crate) fn read_config(metadata: &Metadata<'_>, tensors: &mut StoredTensors) -> Result<Config> {
    let name: Cow<'_, str> = metadata.require("general.architecture")?;
    let architecture = Architecture::from_name("general.architecture", &name)?;
    let mut keys = Keys { metadata, prefix: format!("{name}."), read: DESCRIPTIVE_KEYS.to_vec() };

    let width: usize = keys.require("embedding_length")?;
    let heads = keys.require("attention.head_count")?;
    let head_len = keys.get("attention.key_length")?.or(width.checked_div(heads)).unwrap_or(0);
    if keys.get("attention.value_length")?.is_some_and(|len: usize| len != head_len) {
        return Err(unsupported(format!("{name}.attention.value_length must equal the key length, {head_len}")));
    }
    let trained_context_len = keys.require("context_length")?;
    let dimensions = keys.get("rope.dimension_count")?.unwrap_or(head_len);
    let base = keys.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    let mut rope = Rope::plain(architecture == Architecture::Llama, dimensions, base);
    read_scaling(&mut keys, tensors, trained_context_len, &mut rope)?;

    let config = Config {
        architecture,
        layers: keys.require("block_count")?,
        width,
        feed_forward_width: keys.require("feed_forward_length")?,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.unwrap_or(heads),
        head_len,
        vocabulary_len: tensors
            .get(EMBEDDINGS)
            .and_then(|embeddings| embeddings.shape.first().copied())
            .ok_or_else(|| missing_tensor(EMBEDDINGS))?,
        trained_context_len,
        norm_epsilon: keys.require("attention.layer_norm_rms_epsilon")?,
        sliding_window: keys.get("attention.sliding_window")?.filter(|&window| window > 0),
        rope,
    };
    keys.refuse_unread()?;
    config.checked()
}

fn read_scaling(
    keys: &mut Keys<'_, '_>,
    tensors: &mut StoredTensors,
    context_len: usize,
    rope: &mut Rope,
) -> Result<()> {
    let mut divisors = |name: &str| tensors.remove(name).map(|stored| stored.small_vector()).transpose();
    rope.stored_divisors = divisors("rope_freqs.weight")?;
    let factor = keys.get("rope.scaling.factor")?.or(keys.get("rope.scale_linear")?);
    let factor = factor.filter(|&factor: &f32| factor != 0.0).unwrap_or(1.0);
    let original_len = keys.get("rope.scaling.original_context_length")?.unwrap_or(context_len);
    let fast_turns = keys.get("rope.scaling.yarn_beta_fast")?.unwrap_or(YARN_FAST_TURNS);
    let slow_turns = keys.get("rope.scaling.yarn_beta_slow")?.unwrap_or(YARN_SLOW_TURNS);
    rope.magnitude = keys.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
    rope.scaling = match keys.get::<Cow<'_, str>>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
        "none" => Scaling::None,
        "linear" => Scaling::linear(factor),
        "longrope" => {
            let mut require = |name| divisors(name)?.ok_or_else(|| missing_tensor(name));
            rope.stored_divisors = Some(require("rope_factors_short.weight")?);
            rope.long_divisors = Some((original_len, require("rope_factors_long.weight")?));
            Scaling::linear(factor)
        }
        "yarn" => {
            rope.magnitude *= yarn_magnitude(factor, 1.0);
            Scaling::Yarn { factor, fast_turns, slow_turns, original_len, truncate: true }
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
    read: Vec<&'static str>,
}

impl<'a> Keys<'_, 'a> {
    fn get<T: FromValue<'a>>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.read.push(key);
        self.metadata.get(&format!("{}{key}", self.prefix))
    }

    fn require<T: FromValue<'a>>(&mut self, key: &'static str) -> Result<T> {
        self.read.push(key);
        self.metadata.require(&format!("{}{key}", self.prefix))
    }

    fn refuse_unread(&self) -> Result<()> {
        for (full_key, value) in self.metadata.entries() {
            let Some(key) = full_key.strip_prefix(&self.prefix) else { continue };
            let number = match value {
                Value::Bool(flag) => Some(f32::from(flag)),
                _ => f32::from_value(value),
            };
            let is_neutral = number.is_some_and(|number| NEUTRAL_VALUES.contains(&(key, number.into())));
            if !is_neutral && !self.read.contains(&key) {
                return Err(unsupported(format!("the key {full_key} = {value} is not supported")));
            }
        }
        Ok(())
    }
}
