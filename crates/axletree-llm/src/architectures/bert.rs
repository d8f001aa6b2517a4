//! BERT: learned positions, attention in both directions, and a layer norm after each sum.

use axletree_core::{Result, Unary};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, FeedForward, Layer, Mixer, Norm, Norms};
use crate::errors::unsupported;
use crate::hyperparameters::{FEED_FORWARD_WIDTH, Hyperparameters};

const DEFAULTS: &str = r#"{"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "hidden_act": "gelu"}"#;

pub(super) static BERT: Architecture = Architecture {
    name: "bert",
    permutes_rope: false,
    describe,
    checkpoint: Checkpoint {
        model_types: &[("bert", DEFAULTS)],
        names: &[
            ("embeddings.word_embeddings", "token_embd"),
            ("embeddings.position_embeddings", "position_embd"),
            ("embeddings.token_type_embeddings", "token_types"),
            ("embeddings.LayerNorm", "token_embd_norm"),
            ("attention.self.query", "attn_q"),
            ("attention.self.key", "attn_k"),
            ("attention.self.value", "attn_v"),
            ("attention.output.dense", "attn_output"),
            ("attention.output.LayerNorm", "attn_output_norm"),
            ("intermediate.dense", "ffn_up"),
            ("output.dense", "ffn_down"),
            ("output.LayerNorm", "layer_output_norm"),
        ],
        ..Checkpoint::LIKE_LLAMA
    },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    if model.get(("attention.causal", "is_decoder"))? == Some(true) {
        return Err(unsupported("a causal BERT is not supported"));
    }
    let layer = Layer {
        mixer: Mixer::Attention(Attention { rope: None, ..model.attention() }),
        mixer_norms: Norms::after_sum("attn_output_norm"),
        feed_forward: FeedForward::Plain { width: model.width_at(FEED_FORWARD_WIDTH)?, activation: Unary::GeluErf },
        feed_forward_norms: Norms::after_sum("layer_output_norm"),
    };
    let norm = Norm::Layer { epsilon: model.require(("attention.layer_norm_epsilon", "layer_norm_eps"))? };
    Ok(Config { is_encoder: true, ..model.model(norm, |_| layer.clone()) })
}
