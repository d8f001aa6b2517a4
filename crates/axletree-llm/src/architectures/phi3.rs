//! Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and a rope that may cover only part of a head.

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, Layer, Mixer};
use crate::hyperparameters::Hyperparameters;

const DEFAULTS: &str =
    r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}"#;

pub(super) static PHI3: Architecture = Architecture {
    name: "phi3",
    permutes_rope: false,
    describe,
    checkpoint: Checkpoint {
        model_types: &[("phi3", DEFAULTS)],
        features: &["partial_rotary_factor"],
        names: &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
        ..Checkpoint::LIKE_LLAMA
    },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    // llama.cpp leaves the window out, with a warning that the answers may suffer.
    let attention = Attention { window: model.sliding_window, ..model.attention() };
    let feed_forward = model.gated(Glu::Silu)?;
    model.decoder(|_| Layer::pre_norm(Mixer::Attention(attention.clone()), feed_forward))
}
