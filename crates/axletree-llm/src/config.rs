//! The numbers that define a model's mathematics, whichever format they came from.

use axletree_core::Result;

use crate::errors::{invalid_model, unsupported};
use crate::rope::Rope;
use crate::text::vocabulary::MAX_TOKENS;

const MAX_LAYERS: usize = 1024;
const MAX_WIDTH: usize = 1 << 22;
const MAX_HEADS: usize = 1024;
const MAX_HEAD_DIM: usize = 1024;
pub(crate) const MAX_CONTEXT_LEN: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
}

impl Architecture {
    const ALL: [Architecture; 3] = [Architecture::Llama, Architecture::Qwen2, Architecture::Qwen3];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Architecture::Llama => "llama",
            Architecture::Qwen2 => "qwen2",
            Architecture::Qwen3 => "qwen3",
        }
    }

    /// `key` is where the name was found.
    pub(crate) fn from_name(key: &str, name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|architecture| architecture.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            unsupported(format!("{key} is {name:?}, an architecture that is not supported; these are: {known}"))
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) architecture: Architecture,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    pub(crate) ffn_width: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary_len: usize,
    pub(crate) trained_context_len: usize,
    pub(crate) norm_epsilon: f32,
    /// How many tokens, itself included, a token attends to.
    pub(crate) sliding_window: Option<usize>,
    pub(crate) rope: Rope,
}

impl Config {
    pub(crate) fn checked(self) -> Result<Self> {
        let sizes = [
            ("number of layers", self.layers, MAX_LAYERS),
            ("embedding width", self.width, MAX_WIDTH),
            ("feed-forward width", self.ffn_width, MAX_WIDTH),
            ("number of heads", self.heads, MAX_HEADS),
            ("number of key and value heads", self.kv_heads, self.heads),
            ("head length", self.head_dim, MAX_HEAD_DIM),
            ("number of rotated dimensions", self.rope.dimensions, self.head_dim),
            ("vocabulary size", self.vocabulary_len, MAX_TOKENS),
            ("context length", self.trained_context_len, MAX_CONTEXT_LEN),
        ];
        if let Some((what, size, limit)) = sizes.into_iter().find(|&(_, size, limit)| !(1..=limit).contains(&size)) {
            return Err(invalid_model(format!("the {what} is {size}, but must be from 1 to {limit}")));
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            let Config { heads, kv_heads, .. } = self;
            return Err(invalid_model(format!("{heads} heads cannot share {kv_heads} key and value heads evenly")));
        }
        if !(self.norm_epsilon.is_finite() && self.norm_epsilon >= 0.0) {
            return Err(invalid_model(format!("the norm's epsilon cannot be {}", self.norm_epsilon)));
        }
        self.rope.check()?;
        Ok(self)
    }
}
