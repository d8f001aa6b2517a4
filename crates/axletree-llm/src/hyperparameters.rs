//! What a file says about a model, in either format, for an architecture to make a [`Config`] of.

use std::sync::Arc;

use axletree_core::{Glu, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::architectures::Architecture;
use crate::config::{Attention, Config, Experts, FeedForward, Layer, Norm};
use crate::errors::invalid_model;
use crate::rope::Rope;
use crate::text::vocabulary::MAX_TOKENS;

const MAX_LAYERS: usize = 1024;
const MAX_WIDTH: usize = 1 << 22;
pub(crate) const MAX_HEADS: usize = 1024;
pub(crate) const MAX_HEAD_DIM: usize = 1024;
const MAX_EXPERTS: usize = 1024;
pub(crate) const MAX_CONTEXT_LEN: usize = 1 << 24;

/// A setting's name in a GGUF file, after the architecture's, and in `config.json`. It is empty where there is none.
pub(crate) type Key = (&'static str, &'static str);

pub(crate) const RMS_EPSILON: Key = ("attention.layer_norm_rms_epsilon", "rms_norm_eps");
pub(crate) const FEED_FORWARD_WIDTH: Key = ("feed_forward_length", "intermediate_size");
pub(crate) const EXPERT_WIDTH: Key = ("expert_feed_forward_length", "moe_intermediate_size");
pub(crate) const EXPERT_COUNT: Key = ("expert_count", "num_experts");

/// What every architecture has, and a way to the keys that only some do.
pub(crate) struct Hyperparameters<'a> {
    pub(crate) architecture: &'static Architecture,
    /// `None` for a GGUF file.
    pub(crate) model_type: Option<&'a str>,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary_len: usize,
    pub(crate) trained_context_len: usize,
    pub(crate) sliding_window: Option<usize>,
    pub(crate) rope: Arc<Rope>,
    /// The value under this format's name for a key.
    pub(crate) find: &'a dyn Fn(&'static str) -> Option<Value>,
}

impl Hyperparameters<'_> {
    pub(crate) fn describe(&self) -> Result<Config> {
        let sizes = [
            ("the number of layers", self.layers, MAX_LAYERS),
            ("the embedding width", self.width, MAX_WIDTH),
            ("the number of heads", self.heads, MAX_HEADS),
            ("the number of key and value heads", self.kv_heads, self.heads),
            ("the head length", self.head_dim, MAX_HEAD_DIM),
            ("the number of rotated dimensions", self.rope.dimensions, self.head_dim),
            ("the vocabulary size", self.vocabulary_len, MAX_TOKENS),
            ("the context length", self.trained_context_len, MAX_CONTEXT_LEN),
        ];
        sizes.into_iter().try_for_each(|(what, size, limit)| check_size(what, size, limit))?;
        if !self.heads.is_multiple_of(self.kv_heads) {
            let Hyperparameters { heads, kv_heads, .. } = self;
            return Err(invalid_model(format!("{heads} heads cannot share {kv_heads} key and value heads evenly")));
        }
        let config = (self.architecture.describe)(self)?;
        let (Norm::Rms { epsilon } | Norm::Layer { epsilon }) = config.norm;
        if !(epsilon.is_finite() && epsilon >= 0.0) {
            return Err(invalid_model(format!("the norm's epsilon cannot be {epsilon}")));
        }
        config.attentions().filter_map(|attention| attention.rope.as_deref()).try_for_each(Rope::check)?;
        Ok(config)
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.model_type.is_none()
    }

    /// Llama's attention, over the whole context.
    pub(crate) fn attention(&self) -> Attention {
        Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            scale: (self.head_dim as f32).sqrt().recip(),
            window: None,
            rope: Some(self.rope.clone()),
            has_qk_norm: false,
            has_sinks: false,
            has_gate: false,
        }
    }

    pub(crate) fn gated(&self, glu: Glu) -> Result<FeedForward> {
        Ok(FeedForward::Gated { width: self.width_at(FEED_FORWARD_WIDTH)?, glu })
    }

    /// Mixtral's experts, whose width is under this key.
    pub(crate) fn experts(&self, width: Key) -> Result<Experts> {
        let count = self.size(EXPERT_COUNT, MAX_EXPERTS)?;
        let used = self.size(("expert_used_count", "num_experts_per_tok"), count)?;
        let width = self.width_at(width)?;
        Ok(Experts { count, used, width, glu: Glu::Silu, renormalizes: true, shared_width: None })
    }

    /// A model that predicts tokens, with RMS norms.
    pub(crate) fn decoder(&self, layer: impl Fn(usize) -> Layer) -> Result<Config> {
        let epsilon = self.require(RMS_EPSILON)?;
        Ok(self.model(Norm::Rms { epsilon }, layer))
    }

    pub(crate) fn model(&self, norm: Norm, layer: impl Fn(usize) -> Layer) -> Config {
        Config {
            architecture: self.architecture.name,
            width: self.width,
            vocabulary_len: self.vocabulary_len,
            trained_context_len: self.trained_context_len,
            norm,
            embedding_scale: None,
            is_encoder: false,
            layers: (0..self.layers).map(layer).collect(),
            logit_softcap: None,
        }
    }

    /// A flag for each layer, from the first of these keys that the file has. That is a list, in which
    /// `full_attention` is false, or else a period, in which only the last layer is false.
    pub(crate) fn pattern(&self, keys: &[Key], default_period: u64) -> Result<Vec<bool>> {
        let every = |period: u64| (1..=self.layers as u64).map(|number| !number.is_multiple_of(period)).collect();
        let Some((key, value)) = keys.iter().find_map(|&key| Some((key, self.value(key)?))) else {
            return Ok(every(default_period));
        };
        let is_set = |flag: &Value| *flag != false && *flag != 0 && flag != "full_attention";
        let listed = || Some(value.as_array()?.get(..self.layers)?.iter().map(is_set).collect());
        value.as_u64().map(every).or_else(listed).ok_or_else(|| {
            invalid_model(format!("{} must be a period, or list each of the {} layers", self.name(key), self.layers))
        })
    }

    pub(crate) fn width_at(&self, key: Key) -> Result<usize> {
        self.size(key, MAX_WIDTH)
    }

    /// From 1 to `limit`. A GGUF file may repeat it for each layer.
    pub(crate) fn size(&self, key: Key, limit: usize) -> Result<usize> {
        let size = match self.require::<Vec<usize>>(key) {
            Ok(sizes) if sizes.first().is_some_and(|first| sizes.iter().all(|size| size == first)) => sizes[0],
            Ok(_) => return Err(invalid_model(format!("{} must be the same for every layer", self.name(key)))),
            Err(_) => self.require(key)?,
        };
        check_size(&self.name(key), size, limit).map(|()| size)
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: Key) -> Result<T> {
        self.get(key)?.ok_or_else(|| invalid_model(format!("the key {} is missing", self.name(key))))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: Key) -> Result<Option<T>> {
        let convert = |value| T::deserialize(value).map_err(|error| invalid_model(error).context(self.name(key)));
        self.value(key).map(convert).transpose()
    }

    fn value(&self, (gguf, checkpoint): Key) -> Option<Value> {
        Some(if self.is_gguf() { gguf } else { checkpoint }).filter(|name| !name.is_empty()).and_then(self.find)
    }

    fn name(&self, (gguf, checkpoint): Key) -> String {
        if self.is_gguf() { format!("{}.{gguf}", self.architecture.name) } else { checkpoint.to_owned() }
    }
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if (1..=limit).contains(&size) {
        return Ok(());
    }
    Err(invalid_model(format!("{what} is {size}, but must be from 1 to {limit}")))
}
